//! Lowers attention: through the KV cache, over latents, and within segments.

use bytemuck::cast_slice;
use jumar_graph::{Heads, Indexer, LatentAttention, LatentInputs, Result, Value};

use super::emitter::Placed;
use super::{Action, Lowering, Reach, Slot, Store};
use crate::columns::Columns;
use crate::device::{Attention, Type};
use crate::mask::{Layout, Masks};

/// The attention kernels take no larger head than this.
const LARGEST_HEAD: usize = 256;
/// Nor does that of latent attention take a larger entry than this.
const LARGEST_ENTRY: usize = 576;
/// The keys that an indexer chooses for a row are attended to in pages of this size.
pub const CHOSEN_PAGE: usize = 128;

impl Lowering<'_> {
    pub(super) fn paged_attention(
        &mut self,
        value: Value,
        qkv: [Value; 3],
        form: jumar_graph::Attention,
    ) -> Result<Placed> {
        let (mut qkv, out, attention) = self.attention(qkv, form.heads, form.scale)?;
        if let Some(interleave) = form.interleave {
            return Ok(self.interleaved(
                interleave,
                (attention.heads, attention.scale),
                &qkv,
                None,
                out,
            ));
        }
        let scales = match self.calibration.heads.remove(&value) {
            Some(scales) => self.int8_heads(&mut qkv, layouts(form.heads)[1], &scales),
            None => Vec::new(),
        };
        let (ty, heads, size) = (qkv[1].ty, form.heads.kv, Columns::head(form.heads.size).padded());
        let stores =
            [(); 2].map(|()| self.store(Store::Heads { pool: form.pool(), ty, heads, size }));
        let reach = self.reach(Reach { window: form.window, chosen: None });
        self.e.emit(Action::PagedAttention { stores, reach, attention, scales }, &qkv, &[out.slot]);
        Ok(out)
    }

    pub(super) fn segment_attention(
        &mut self,
        qkv: [Value; 3],
        heads: Heads,
        segments: Value,
    ) -> Result<Placed> {
        let (qkv, out, attention) =
            self.attention(qkv, heads, (heads.size as f64).sqrt().recip())?;
        let writes = [out.slot, self.e.slot(out.slot.rows, 1, Type::I32)];
        self.e.emit(Action::SegmentAttention { segments, attention }, &qkv, &writes);
        Ok(out)
    }

    /// The kernel takes each head's two parts side by side, as the cache holds them.
    pub(super) fn latent_attention(
        &mut self,
        inputs: LatentInputs,
        LatentAttention { heads, rank, rope, scale, interleave, .. }: LatentAttention,
    ) -> Result<Placed> {
        let (latent, turned) = (Columns::plain(rank), Columns::head(rope));
        let size = latent.padded() + turned.padded();
        if size > LARGEST_ENTRY {
            let problem = format!("its latents of {rank} + {rope} are beyond {LARGEST_ENTRY}");
            return Err(self.e.refuse(&problem));
        }
        let e = &mut self.e;
        let mut join = |a, b, runs| {
            let parts =
                [(a, latent), (b, turned)].map(|(x, run)| e.laid_out(x, run.repeat(runs)).slot);
            let out = e.slot(parts[0].rows, runs * size, e.half());
            e.emit(Action::Concatenate { runs }, &parts, &[out]);
            out
        };
        let (q, k) =
            (join(inputs.q_latent, inputs.q_rope, heads), join(inputs.latent, inputs.k_rope, 1));
        let chosen = inputs.chosen.map(|chosen| self.e.values[&chosen]);
        if let Some(interleave) = interleave {
            let out = self.e.place(q.rows, latent.repeat(heads));
            return Ok(self.interleaved(interleave, (heads, scale as f32), &[q, k], chosen, out));
        }
        let reach = self.reach(Reach { window: None, chosen: chosen.map(|it| it.columns.width()) });
        let (store, out) =
            (self.store(Store::Entries(size)), self.e.place(q.rows, latent.repeat(heads)));
        let attention = Attention { heads, kv_heads: 1, scale: scale as f32 };
        let reads: Vec<_> = [q, k].into_iter().chain(chosen.map(|it| it.slot)).collect();
        self.e.emit(Action::LatentAttention { store, reach, attention }, &reads, &[out.slot]);
        Ok(out)
    }

    /// Its result lists places in the cache, which are the same for every layer.
    pub(super) fn indexer(
        &mut self,
        [q, k, weights]: [Value; 3],
        indexer: Indexer,
    ) -> Result<Placed> {
        let (Indexer { heads, size, keys }, e) = (indexer, &mut self.e);
        let head = Columns::head(size);
        let reads = [(q, head.repeat(heads)), (k, head), (weights, Columns::plain(heads))]
            .map(|(x, columns)| e.laid_out(x, columns).slot);
        let slot = e.slot(reads[0].rows, keys.next_multiple_of(CHOSEN_PAGE), Type::I32);
        let store = self.store(Store::Entries(head.padded()));
        let reach = self.reach(Reach { window: None, chosen: Some(keys) });
        self.e.emit(Action::Indexer { store, reach, indexer }, &reads, &[slot]);
        Ok(Placed { slot, columns: Columns::dense(keys) })
    }

    /// The operands of attention, its result and its parameters.
    fn attention(
        &mut self,
        qkv: [Value; 3],
        of: Heads,
        scale: f64,
    ) -> Result<([Slot; 3], Placed, Attention)> {
        if of.size > LARGEST_HEAD {
            let problem = format!("its heads of {} are larger than {LARGEST_HEAD}", of.size);
            return Err(self.e.refuse(&problem));
        }
        // An operand is laid out in its own stage, since a slice attends to the rows of others.
        let e = &mut self.e;
        let [q, k, v] = [0, 1, 2].map(|at| {
            let own = std::mem::replace(&mut e.stage, e.graph.node(qkv[at]).stage);
            let placed = e.laid_out(qkv[at], layouts(of)[at]);
            e.stage = own;
            placed
        });
        let attention = Attention { heads: of.query, kv_heads: of.kv, scale: scale as f32 };
        Ok(([q.slot, k.slot, v.slot], self.e.like(q), attention))
    }

    /// The number of `reach` among the routine's. A new one gets the table of its masks.
    pub(super) fn reach(&mut self, reach: Reach) -> usize {
        if let Some(known) = self.reaches.iter().position(|(own, _)| *own == reach) {
            return known;
        }
        let layout = match (self.e.backend.chip.family.is_nz(), self.has_chunks) {
            (false, _) => Layout::Rows,
            (true, true) => Layout::Strips,
            (true, false) => Layout::Tiles,
        };
        let masks = (self.has_chunks || reach.window.is_some()).then(|| {
            let masks = Masks { window: reach.window, layout, half: self.e.backend.half() };
            (
                masks,
                self.e.catalogue.add_constant(Type::Half(masks.half), cast_slice(&masks.table())),
            )
        });
        self.reaches.push((reach, masks));
        self.reaches.len() - 1
    }
}

/// The layouts of queries, keys and values.
pub fn layouts(heads: Heads) -> [Columns; 3] {
    [heads.query, heads.kv, heads.kv].map(|count| Columns::head(heads.size).repeat(count))
}
