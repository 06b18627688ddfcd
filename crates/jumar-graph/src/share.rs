//! Divides a graph among ranks. Builders know nothing of this, because the graph shows how.
//!
//! A *block* is some projections, then ops that keep heads or columns apart, then one more
//! projection. Each rank takes some of the heads or inner columns: those rows of the first
//! projections, and those columns of the last. The last then gives partial sums, which an all-reduce
//! adds up. Partial sums that are added to each other, as those of routed and shared experts are,
//! share one all-reduce. Embedding tables and the head are divided by vocabulary. Every rank repeats the ops whose
//! [rule](Split) says so, and any block with fewer heads or columns than there are ranks. Heads that
//! cannot be divided for another reason are an error.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use crate::split::{Split, keep_rows};
use crate::{
    Axis, Error, Expert, Graph, Interleave, Mesh, Node, Op, Result, Setting, Share, Value,
};

/// What a rank computes of a node's result.
#[derive(Clone)]
enum Part {
    /// These columns, for the next node of a block.
    Columns(Range<usize>),
    /// These columns of a norm of whole rows, and whether an earlier rank has them too.
    Normed(Range<usize>, bool),
    /// All of it, but from operands that are partial sums.
    Partial,
    /// The terms of each sum that come from these columns of a product's input, or these rows of
    /// a table.
    Terms(Range<usize>),
    /// The terms from these experts, and from these of their inner columns.
    Experts(Range<usize>, Range<usize>),
    /// These columns, which are then gathered.
    Gathered(Range<usize>),
}

/// A rank's part of a value: the runs `own`, if its columns are cut into `of` equal runs.
#[derive(Clone, PartialEq)]
pub(crate) struct Portion {
    own: Range<usize>,
    of: usize,
    /// Whether an earlier rank has the same.
    is_copy: bool,
}

struct Division<'a> {
    graph: &'a Graph,
    share: Share,
    readers: Vec<usize>,
    parts: HashMap<Value, Part>,
    /// The partial sums whose reader is reduced in their place.
    deferred: HashSet<Value>,
}

impl Graph {
    /// One rank's graph. Its extents, stages, inputs and outputs are the same, in number and in
    /// content, though not as [`Value`]s. Its steps need [`peers`](crate::Step::peers).
    pub fn share(&self, share: Share) -> Result<Self> {
        let (Share { rank, mesh }, ranks) = (share, share.mesh.ranks());
        let Mesh { data, context, tensor, sequence, expert_groups, exchanges } = mesh;
        let divides = |part: usize, all: usize| part > 0 && all.is_multiple_of(part);
        let with_rows = if exchanges { ranks } else { tensor };
        if rank >= ranks
            || !divides(expert_groups, with_rows)
            || !divides(sequence, tensor)
            || data.min(context) > 1
        {
            return Err(Error::at(format!("rank {rank}"), format!("it has no place in {mesh:?}")));
        }
        let (parts, deferred) = Default::default();
        let mut division =
            Division { graph: self, share, readers: self.readers(), parts, deferred };
        if tensor > 1 {
            self.nodes().for_each(|(value, _)| division.divide(value));
            division.check()?;
        }

        let (mut own, mut renamed) = (self.without_nodes(), Vec::<Value>::new());
        own.share = Some(share);
        for (value, node) in self.nodes() {
            let part = division.parts.remove(&value);
            let mut op = match (&node.op, &part) {
                (&Op::Experts { x, logits, ref experts }, Some(Part::Experts(numbers, inner))) => {
                    let held = experts.held[numbers.clone()].iter();
                    let held = held.map(|expert| narrow_expert(expert, inner)).collect();
                    Op::Experts { x, logits, experts: experts.holding(numbers.start, held) }
                }
                (op, _) => op.clone(),
            };
            op.operands_mut().into_iter().for_each(|operand| *operand = renamed[operand.0]);
            own.interleave(&mut op, &node.name)?;
            let node = Node { name: node.name.clone(), op, ..*node };
            own.push_part(node, part, division.deferred.contains(&value));
            renamed.push(Value(own.nodes.len() - 1));
        }
        own.outputs.iter_mut().for_each(|output| *output = renamed[output.0]);
        Ok(own)
    }

    /// Deals the positions of a layer's full cache to neighbours that would each hold the same. An
    /// indexer chooses among all positions, so every rank keeps all its keys.
    fn interleave(&mut self, op: &mut Op, name: &str) -> Result<()> {
        let ((rank, ranks), tensor) =
            (self.shared().place(Axis::Sequence), self.shared().mesh.tensor);
        let interleave = Some(Interleave { rank, ranks });
        let (heads, kv) = match op {
            _ if ranks == 1 => return Ok(()),
            Op::PagedAttention { attention, layer, .. } if attention.window.is_none() => {
                attention.interleave = interleave;
                self.kv_layers[*layer - self.first_kv_layer].interleave = interleave;
                (attention.heads.query, attention.heads.kv)
            }
            Op::LatentAttention { attention, .. } => {
                attention.interleave = interleave;
                (attention.heads, 1)
            }
            _ => return Ok(()),
        };
        let problem = if !tensor.is_multiple_of(kv * ranks) {
            format!(
                "it divides the cache of ranks that have the same KV head, and {name} has {kv}, so \
                 it needs a multiple of {} ranks, not {tensor}",
                kv * ranks
            )
        } else if !heads.is_multiple_of(tensor) {
            format!("it needs equally many heads on each of {tensor} ranks, but {name} has {heads}")
        } else {
            return Ok(());
        };
        Err(Error::of_setting(Setting::DecodeContextParallelSize, problem))
    }

    /// Adds `part` of a node, and the collective that makes it whole if it needs one now.
    fn push_part(&mut self, mut node: Node, part: Option<Part>, is_deferred: bool) {
        let (x, whole) = (Value(self.nodes.len()), node.shape);
        let collective = match part {
            None => None,
            Some(Part::Columns(own)) => {
                self.keep_columns(&mut node, &own);
                None
            }
            Some(Part::Normed(own, is_copy)) => {
                let Op::Norm { x, norm } = node.op else { unreachable!("it is a norm's part") };
                node.shape.width = own.len();
                node.op = Op::SplitNorm { x, norm, own, is_copy };
                None
            }
            Some(Part::Partial | Part::Experts(..)) => Some(Op::AllReduce { x }),
            Some(Part::Gathered(own)) => {
                self.keep_columns(&mut node, &own);
                Some(Op::AllGather { x, own })
            }
            Some(Part::Terms(own)) => {
                match &mut node.op {
                    Op::Linear { matrix, .. } => matrix.columns = own,
                    Op::Embed { table, .. } => keep_rows(&mut table.rows, &own),
                    _ => unreachable!("only products and look-ups are divided by terms"),
                }
                Some(Op::AllReduce { x })
            }
        };
        let (name, stage) = (node.name.clone(), node.stage);
        self.nodes.push(node);
        let collective = collective.filter(|_| !is_deferred);
        self.nodes.extend(collective.map(|op| Node { name, op, shape: whole, stage }));
    }
}

impl Division<'_> {
    fn divide(&mut self, value: Value) {
        let (rank, ranks) = self.share.place(Axis::Tensor);
        let expert_groups = self.share.mesh.expert_groups;
        let part = match self.graph.split(value) {
            Split::Table(table) => cut(table.outputs(), rank, ranks).map(Part::Terms),
            Split::Product(x, matrix) => self.block(x).map(Part::Terms).or_else(|| {
                let is_head = self.graph.outputs.contains(&value)
                    || self.graph.sampled_logits() == Some(value);
                cut(matrix.outputs(), rank, ranks).filter(|_| is_head).map(Part::Gathered)
            }),
            // `Graph::spread` deals those whose rows are exchanged.
            Split::Experts(_) if self.share.mesh.exchanges => None,
            Split::Experts(experts) => {
                let (group, width) = (ranks / expert_groups, experts.held[0].up.outputs());
                let numbers = deal(experts.held.len(), rank / group, expert_groups);
                numbers.zip(cut(width, rank % group, group)).map(|(n, i)| Part::Experts(n, i))
            }
            Split::Linear(operands) => {
                let is_partial = |x: &Value| {
                    let part = self.parts.get(x).filter(|_| self.readers[x.0] == 1);
                    matches!(part, Some(Part::Terms(_) | Part::Experts(..) | Part::Partial))
                };
                operands.iter().all(is_partial).then(|| {
                    self.deferred.extend(operands);
                    Part::Partial
                })
            }
            // Runs and heads are divided with the product that ends their block.
            Split::Whole | Split::RowNorm(_) | Split::Runs(_) | Split::Heads(..) => None,
        };
        self.parts.extend(part.map(|part| (value, part)));
    }

    /// Refuses heads that are enough for all ranks, and were projected, but are in no block.
    fn check(&self) -> Result<()> {
        let is_input = |&(x, _): &(Value, usize)| matches!(self.graph.node(x).op, Op::Input);
        for (value, node) in self.graph.nodes() {
            if let Split::Heads(runs, groups) = self.graph.split(value)
                && share_heads(runs.count, groups, self.share.place(Axis::Tensor)).is_some()
                && !self.parts.contains_key(&value)
                && !runs.operands.iter().any(is_input)
            {
                let problem =
                    format!("its heads cannot be divided among {} ranks", self.share.mesh.tensor);
                let error = Error::unsupported(&node.name, problem);
                return Err(error.with_advice("lower", Setting::TensorParallelSize));
            }
        }
        Ok(())
    }

    /// If `middle` is the middle of a block, divides all up to there and gives this rank's columns.
    fn block(&mut self, middle: Value) -> Option<Range<usize>> {
        let ((rank, ranks), node) = (self.share.place(Axis::Tensor), self.graph.node(middle));
        let portion = match (self.heads_behind(middle), &node.op) {
            (Some((heads, groups)), _) => {
                share_heads(heads, groups, self.share.place(Axis::Tensor))?
            }
            (None, Op::Activate { .. } | Op::Glu { .. }) => {
                Portion::new(cut(node.shape.width, rank, ranks)?, node.shape.width)
            }
            (None, _) => return None,
        };
        let own = portion.columns(node.shape.width);
        self.parts.extend(self.trace(middle, portion)?);
        Some(own)
    }

    /// The heads, and their groups, that `value` is computed from with no product in between.
    fn heads_behind(&self, value: Value) -> Option<(usize, usize)> {
        match self.graph.split(value) {
            Split::Heads(runs, groups) => Some((runs.count, groups)),
            Split::Runs(runs) => runs.operands.iter().find_map(|&(x, _)| self.heads_behind(x)),
            _ => None,
        }
    }

    /// Follows a `portion` of `middle` back to projections. It fails if anything on the way needs
    /// the other columns.
    fn trace(&self, middle: Value, portion: Portion) -> Option<Vec<(Value, Part)>> {
        // What is wanted of each node, and by how many of its readers. The latest comes first, so
        // that all its readers in the block have been seen.
        let (mut wanted, mut parts) = (BTreeMap::from([(middle.0, (portion, 1))]), Vec::new());
        while let Some((index, (portion, readers))) = wanted.pop_last() {
            let value = Value(index);
            if readers != self.readers[index] || self.parts.contains_key(&value) {
                return None;
            }
            let own = portion.columns(self.graph.node(value).shape.width);
            let (part, operands) = match self.graph.split(value) {
                Split::Product(..) => (Part::Columns(own), Vec::new()),
                Split::RowNorm(x) => (Part::Normed(own, portion.is_copy), vec![(x, portion.of)]),
                Split::Runs(runs) | Split::Heads(runs, _)
                    if runs.count.is_multiple_of(portion.of) =>
                {
                    (Part::Columns(own), runs.operands)
                }
                _ => return None,
            };
            parts.push((value, part));
            // Every rank needs the whole of an operand that is a single run.
            for (operand, runs) in operands.into_iter().filter(|&(_, runs)| runs > 1) {
                let portion = portion.among(runs);
                let (earlier, readers) = wanted.entry(operand.0).or_insert((portion.clone(), 0));
                *readers += usize::from(*earlier == portion);
            }
        }
        Some(parts)
    }
}

impl Portion {
    fn new(own: Range<usize>, of: usize) -> Self {
        Self { own, of, is_copy: false }
    }

    pub fn columns(&self, width: usize) -> Range<usize> {
        self.own.start * width / self.of..self.own.end * width / self.of
    }

    /// The least that covers it, if a value can only be cut into so many `runs`.
    pub fn among(&self, runs: usize) -> Self {
        if runs.is_multiple_of(self.of) {
            return self.clone();
        }
        let own = self.own.start * runs / self.of..(self.own.end * runs).div_ceil(self.of);
        let is_copy = self.is_copy || !(self.own.start * runs).is_multiple_of(self.of);
        Self { own, of: runs, is_copy }
    }
}

/// Number `part` of `parts` runs of `0..count` that differ by at most one, if none is empty.
pub(crate) fn deal(count: usize, part: usize, parts: usize) -> Option<Range<usize>> {
    (count >= parts).then(|| (part * count).div_ceil(parts)..((part + 1) * count).div_ceil(parts))
}

/// Like [`deal`], but cut at the roundest numbers that leave runs nearly equal. Kernels take runs of
/// 16 or 64 columns, and weights are quantized in groups of up to 128.
pub(crate) fn cut(width: usize, part: usize, parts: usize) -> Option<Range<usize>> {
    let suits = |&unit: &usize| width.is_multiple_of(unit * parts) || width >= 16 * unit * parts;
    let unit = [128, 64, 16].into_iter().find(suits).unwrap_or(1);
    let units = deal(width.div_ceil(unit), part, parts)?;
    Some(units.start * unit..width.min(units.end * unit))
}

/// A rank's heads. It takes whole groups if there are enough. Otherwise several ranks each keep a
/// copy of one group's keys, and divide its heads.
pub(crate) fn share_heads(
    heads: usize,
    groups: usize,
    (rank, ranks): (usize, usize),
) -> Option<Portion> {
    let size = heads / groups;
    if let Some(own) = deal(groups, rank, ranks) {
        return Some(Portion::new(own, groups));
    }
    let group = rank * groups / ranks;
    let keepers = deal(ranks, group, groups).filter(|_| ranks.div_ceil(groups) <= size)?;
    let own = deal(size, rank - keepers.start, keepers.len())?;
    Some(Portion::new(group * size + own.start..group * size + own.end, heads))
}

/// An expert with only these of its `inner` columns.
pub(crate) fn narrow_expert(expert: &Expert, inner: &Range<usize>) -> Expert {
    let mut expert = expert.clone();
    keep_rows(&mut expert.gate.rows, inner);
    keep_rows(&mut expert.up.rows, inner);
    expert.down.columns = inner.clone();
    expert
}
