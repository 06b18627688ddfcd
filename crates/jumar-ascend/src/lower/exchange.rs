//! Lowers the ops that exchange rows or heads with other ranks. Their traffic goes through the host.

use jumar_graph::{Interleave, Value};

use super::emitter::Placed;
use super::{Action, Lowering, Slot, Store};
use crate::device::Type;

/// The floats that follow a head's partial result. The first two tell its weight, and the rest keep
/// the next result aligned.
pub const FIGURES: usize = 16;

/// Attention over the positions that this rank holds, with one KV head.
#[derive(Clone, Copy)]
pub struct Interleaved {
    pub interleave: Interleave,
    /// Those of the keys and of the values. A latent's are the same.
    pub stores: [usize; 2],
    /// This rank's query heads.
    pub heads: usize,
    pub scale: f32,
    /// How many keys an indexer chooses, if a row sees only those.
    pub chosen: Option<usize>,
}

impl Lowering<'_> {
    pub(super) fn redistribute(&mut self, value: Value, x: Value) -> Placed {
        let (x, rows, columns) =
            (self.e.any(x), self.e.graph.node(value).shape.rows, self.layout(value));
        let (out, columns) = (self.e.place(rows, columns), [x.columns, columns]);
        self.e.emit(Action::Redistribute { value, columns }, &[x.slot], &[out.slot]);
        out
    }

    /// `reads` are the queries, and then the new rows of each store. `chosen` is an indexer's result.
    pub(super) fn interleaved(
        &mut self,
        interleave: Interleave,
        (heads, scale): (usize, f32),
        reads: &[Slot],
        chosen: Option<Placed>,
        out: Placed,
    ) -> Placed {
        let (ranks, q) = (interleave.ranks, reads[0]);
        let store = |new: &Slot| self.store(Store::Interleaved { size: new.width, ranks });
        let stores: Vec<_> = reads[1..].iter().map(store).collect();
        let reads = &Vec::from_iter(reads.iter().copied().chain(chosen.map(|it| it.slot)));
        let (stores, chosen) =
            ([stores[0], stores[stores.len() - 1]], chosen.map(|it| it.columns.width()));
        let what = Interleaved { interleave, stores, heads, scale, chosen };
        let [queries, partial] = [q.width, out.slot.width + heads * FIGURES]
            .map(|width| self.e.slot(q.rows, ranks * width, Type::F32));
        self.e.emit(Action::Interleaved(what), reads, &[out.slot, queries, partial]);
        out
    }
}
