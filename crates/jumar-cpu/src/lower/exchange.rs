//! The instructions that exchange rows or heads with other ranks.

use jumar_graph::{Exchanged, Interleave, LatentAttention, Node, Op, Redistribution, Value};

use super::{Lowering, Slot};
use crate::kernels::experts::{Mixture, Work};
use crate::kernels::routing::Router;
use crate::simd::Simd;

#[derive(Clone, Debug)]
pub enum Exchanging {
    Redistribute {
        x: Slot,
        how: Redistribution,
        out: Slot,
    },
    /// `work` has room for the picks of all ranks.
    Experts {
        x: Slot,
        logits: Slot,
        layer: usize,
        mixture: Mixture,
        work: Work<Slot>,
        out: Slot,
    },
    Attention(Interleaved),
}

/// Attention over the positions that this rank holds.
#[derive(Clone, Debug)]
pub struct Interleaved {
    pub interleave: Interleave,
    pub form: Attending,
    pub layer: usize,
    /// This rank's query heads.
    pub heads: usize,
    /// The parts of the queries, each with room for those of all the ranks.
    pub queries: Vec<[Slot; 2]>,
    /// The two parts of the new entries, each with room for those that this rank holds.
    pub entries: [[Slot; 2]; 2],
    /// An indexer's result, with room for the places of the positions that this rank holds.
    pub chosen: Option<[Slot; 2]>,
    /// Room for the results of all those queries, and for their weights.
    pub partial: [Slot; 2],
    pub out: Slot,
}

#[derive(Clone, Copy, Debug)]
pub enum Attending {
    Paged { scale: f64 },
    Latent(LatentAttention),
}

impl Exchanging {
    /// Its name in a profile.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Redistribute { .. } => "collective",
            Self::Experts { .. } => "experts",
            Self::Attention(_) => "attention",
        }
    }

    /// What it reads, and what it writes.
    pub fn slots(&self) -> (Vec<Slot>, Vec<Slot>) {
        match *self {
            Self::Redistribute { x, out, .. } => (vec![x], vec![out]),
            Self::Experts { x, logits, work, out, .. } => {
                (vec![x, logits], std::iter::once(out).chain(work.all()).collect())
            }
            Self::Attention(Interleaved {
                ref queries,
                ref entries,
                ref chosen,
                partial,
                out,
                ..
            }) => {
                let pairs = queries.iter().chain(entries).chain(chosen);
                let rooms = pairs.clone().map(|&[_, room]| room).chain(partial);
                (pairs.map(|&[x, _]| x).collect(), std::iter::once(out).chain(rooms).collect())
            }
        }
    }
}

impl Lowering<'_> {
    /// For a node whose op [exchanges](Op::exchanges).
    pub(super) fn exchanging<S: Simd>(&mut self, node: &Node, out: Slot) -> Exchanging {
        let at = |value: Value| self.slots[value.index()];
        let (queries, entries, form, heads, layer) = match node.op {
            Op::Redistribute { x, ref how } => {
                return Exchanging::Redistribute { x: at(x), how: how.clone(), out };
            }
            Op::Experts { x, logits, ref experts } => {
                let (x, logits) = (at(x), at(logits));
                let Exchanged { layer, all } = experts.exchanged.expect("it exchanges");
                let router = Router::new(experts, |bias| self.catalogue.parameter(bias));
                let mixture = Mixture::new::<S>(experts, router, |it| self.catalogue.matrix(it));
                let picks = all.dim.times(all.times * experts.chosen);
                let work = mixture.widths.map(|width| self.buffer(picks, width, None));
                return Exchanging::Experts { x, logits, layer, mixture, work, out };
            }
            Op::PagedAttention { q, k, v, attention, layer } => {
                let form = Attending::Paged { scale: attention.scale };
                (vec![at(q)], [k, v].map(at), form, attention.heads.query, layer)
            }
            Op::LatentAttention { inputs, attention, layer } => {
                let (queries, form) =
                    ([inputs.q_latent, inputs.q_rope], Attending::Latent(attention));
                (
                    queries.map(at).into(),
                    [inputs.latent, inputs.k_rope].map(at),
                    form,
                    attention.heads,
                    layer,
                )
            }
            _ => unreachable!("no other op exchanges"),
        };
        let chosen = match node.op {
            Op::LatentAttention { inputs, .. } => inputs.chosen.map(at),
            _ => None,
        };
        let interleave = node.op.interleave().expect("it exchanges");
        let mut room = |width: usize| self.buffer(out.rows, width, None);
        Exchanging::Attention(Interleaved {
            queries: queries.into_iter().map(|q| [q, room(interleave.ranks * q.width)]).collect(),
            entries: entries.map(|part| [part, room(part.width)]),
            chosen: chosen.map(|lists| [lists, room(lists.width)]),
            partial: [out.width, heads].map(|width| room(interleave.ranks * width)),
            interleave,
            form,
            layer,
            heads,
            out,
        })
    }
}
