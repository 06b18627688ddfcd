//! The traffic of the ops that move rows or heads between ranks. It is the same for every backend,
//! which brings the values to the host as floats.

mod attention;
mod experts;
mod layout;

use std::cell::RefCell;
use std::ops::Range;

pub use self::experts::Dispatch;
pub use self::layout::ExpertLayout;
use crate::{Collective, Deal, Graph, Interleave, Node, Op, Redistribution, Result, Share};

/// What such ops need to know of a step, beyond the rank's own rows.
#[derive(Debug)]
pub struct Exchange<'a> {
    /// The other ranks.
    pub peers: &'a dyn Collective,
    /// This rank's place among them.
    pub share: Share,
    /// For each dimension whose rows are dealt along [`Axis::Rows`](crate::Axis::Rows), the group
    /// that has each row.
    pub owners: &'a [Vec<usize>],
    /// Where the experts of each [exchanged](crate::Exchanged) layer are.
    pub layouts: &'a [ExpertLayout],
    /// It differs from step to step, so that the copies of an expert take turns.
    pub turn: usize,
    /// Where messages are packed.
    pub buffers: &'a RefCell<Buffers>,
}

/// A rank's memory for its exchanges.
#[derive(Debug, Default)]
pub struct Buffers {
    outgoing: Vec<f32>,
    incoming: Vec<f32>,
    /// On rank 0, the layers that have been dispatched, each with the rows that came to each slot.
    pub dispatched: Vec<(usize, Vec<u64>)>,
}

impl Buffers {
    /// Those for any step of a rank's `graphs`.
    pub fn new(graphs: &[Graph]) -> Self {
        let [outgoing, incoming] = Self::floats(graphs).map(Vec::with_capacity);
        Self { outgoing, incoming, dispatched: Vec::new() }
    }

    /// The memory that those take.
    pub fn bytes(graphs: &[Graph]) -> u64 {
        4 * Self::floats(graphs).iter().sum::<usize>() as u64
    }

    fn floats(graphs: &[Graph]) -> [usize; 2] {
        let each = graphs.iter().flat_map(|it| it.nodes().map(move |(_, node)| traffic(it, node)));
        each.fold([0, 0], |most, own| [most[0].max(own[0]), most[1].max(own[1])])
    }
}

/// The most floats that `node` packs for sending, and that it receives.
fn traffic(graph: &Graph, node: &Node) -> [usize; 2] {
    let (mesh, shape) = (graph.shared().mesh, node.shape);
    let rows = graph.extents()[shape.rows.dim.index()].most * shape.rows.times;
    let widths = match &node.op {
        Op::Redistribute { how, .. } => {
            let all = |deal: &Deal| match deal {
                Deal::Rows(_) => how.width,
                Deal::Columns(columns) => columns.iter().map(Range::len).sum(),
            };
            [if is_uniform(&how.to) { how.width } else { all(&how.to) }, all(&how.from)]
        }
        Op::Experts { experts, .. } if experts.exchanged.is_some() => {
            let (slices, sent) = (mesh.ranks() / mesh.expert_groups, rows.div_ceil(mesh.tensor));
            let taken = rows * experts.chosen.min(experts.held.len());
            return [sent * experts.chosen * slices, taken].map(|rows| rows * shape.width);
        }
        // A head's result comes with its weight, and is no narrower than either part of its query.
        op => match Interleave::ranks_of(op.interleave()) {
            1 => [0, 0],
            ranks => {
                let widths = op.operands().into_iter().map(|x| graph.node(x).shape.width);
                [2 * ranks * widths.max().unwrap_or(0); 2]
            }
        },
    };
    widths.map(|width| rows * width)
}

/// Whether all ranks have the same.
fn is_uniform(deal: &Deal) -> bool {
    matches!(deal, Deal::Columns(columns) if columns.iter().all(|it| *it == columns[0]))
}

impl Exchange<'_> {
    /// Fills `out` with what this rank gets, given the `x` that it has.
    pub fn redistribute(&self, how: &Redistribution, x: &[f32], out: &mut [f32]) -> Result<()> {
        let ((own, members), Redistribution { from, to, .. }) = (self.share.place(how.axis), how);
        let count = match from {
            Deal::Rows(dim) => self.owners[dim.index()].len(),
            Deal::Columns(columns) => x.len() / columns[own].len(),
        };
        let has = |deal: &Deal, member: usize, row: usize| match deal {
            Deal::Rows(dim) => self.owners[dim.index()][row] == member,
            Deal::Columns(_) => true,
        };
        // Where in this rank's part under `ours` are the elements that `member` has under `theirs`.
        let common = |ours: &Deal, theirs: &Deal, member: usize| {
            let (mine, wanted) = (how.columns(ours, own), how.columns(theirs, member));
            let start = mine.start.max(wanted.start);
            let len = mine.end.min(wanted.end).saturating_sub(start);
            let rows = (0..count).filter(|&row| has(ours, own, row)).enumerate();
            let rows = rows.filter(|&(_, row)| len > 0 && has(theirs, member, row));
            let firsts = rows.map(|(place, _)| place * mine.len() + start - mine.start);
            firsts.map(|first| first..first + len).collect::<Vec<_>>()
        };

        let Buffers { outgoing, incoming, .. } = &mut *self.buffers.borrow_mut();
        let mut messages: Vec<Range<usize>> = Vec::new();
        outgoing.clear();
        for member in 0..members {
            let start = outgoing.len();
            if member > 0 && is_uniform(to) {
                messages.push(0..start);
                continue;
            }
            common(from, to, member).into_iter().for_each(|run| outgoing.extend(&x[run]));
            messages.push(start..outgoing.len());
        }
        let places: Vec<_> = (0..members).map(|member| common(to, from, member)).collect();
        let lengths = places.iter().map(|runs| runs.iter().map(Range::len).sum());
        let sent: Vec<_> = messages.into_iter().map(|message| &outgoing[message]).collect();
        self.peers.along(how.axis).all_to_all(&sent, &mut parts(incoming, lengths))?;
        let mut rest = &incoming[..];
        for run in places.into_iter().flatten() {
            let own;
            (own, rest) = rest.split_at(run.len());
            out[run].copy_from_slice(own);
        }
        Ok(())
    }
}

/// Makes `buffer` as long as all the `lengths`, and cuts it into those.
fn parts(buffer: &mut Vec<f32>, lengths: impl Iterator<Item = usize> + Clone) -> Vec<&mut [f32]> {
    buffer.resize(lengths.clone().sum(), 0.0);
    let mut rest = &mut buffer[..];
    lengths.map(|len| rest.split_off_mut(..len).expect("the lengths were added up")).collect()
}
