//! Launches attention, through the KV cache or within segments.

use jumar_graph::{Error, Value};

use super::paging::Pager;
use super::run::{Ran, Run};
use crate::device::{Attention, Operation, Tensor};
use crate::lower::{Action, Store};
use crate::weights::Vector;

/// The 310P and the 910 accept more segments than this in a call, and then fail to launch it.
const MOST_SEGMENTS: usize = 2000;

impl Run<'_> {
    pub fn paged_attention(
        &mut self,
        (stores, reach): ([usize; 2], usize),
        (attention, scales): (Attention, &[Vector]),
        qkv_out: [Tensor; 4],
    ) -> Ran {
        self.write_cache(&stores, reach, &qkv_out[1..3])?;
        let ([q, _, _, out], [keys, values]) =
            (by_head(attention, qkv_out), stores.map(|it| self.store(it)));
        for call in &self.pagings[&reach].calls {
            let [q, out] = [q, out].map(|it| it.rows(call.rows.clone()));
            let mut inputs = vec![q, keys, values, call.table, call.lengths.tensor()];
            let is_flat = self.backend.chip.family.is_nz() || call.queries.is_some();
            inputs.extend(call.mask.map(|mask| {
                if is_flat { mask } else { mask.shaped(&[mask.dim(0), 1, mask.dim(1)]) }
            }));
            inputs.extend(call.queries.iter().map(|queries| queries.tensor()));
            inputs.extend(scales.iter().map(|it| it.within(self.weights.memory)));
            let operation = match call.mask.is_some() {
                _ if call.queries.is_some() => Operation::Chunk(attention),
                is_masked if !scales.is_empty() => Operation::Int8Decode { attention, is_masked },
                true => Operation::MaskedDecode(attention),
                false => Operation::Decode(attention),
            };
            self.stream.launch(operation, &inputs, &[out])?;
        }
        Ok(())
    }

    /// The kernel needs as many queries as keys, and a slice may end inside a segment. So each
    /// slice computes the whole of the segments that start in it, in tensors of the whole pass.
    pub fn segment_attention(
        &mut self,
        node: &str,
        segments: Value,
        attention: Attention,
        qkv_out: [Tensor; 4],
        space: Tensor,
    ) -> Ran {
        let all = self.routine.graph.node(segments).shape.rows;
        let first = all.within(self.step.spans).start;
        let (bounds, mut starting) = (self.indices(segments).as_chunks::<2>().0, Vec::new());
        let mut row = first;
        for run in bounds.chunk_by(|a, b| a == b) {
            let [start, end] = run[0].map(|bound| bound as usize);
            if start.max(first) != row || end.min(first + bounds.len()) != row + run.len() {
                return Err(Error::at(node, "its segments do not divide its rows").into());
            }
            starting.extend((start == row).then_some(start..end));
            row += run.len();
        }
        // A warm-up runs only the first slice of each stage, and what lies beyond it could overflow.
        let before = &self.state.spans[self.step.stage - 1];
        let known = if before.is_empty() { 0 } else { all.within(before).end };
        let unknown = known..starting.last().map_or(known, |last| last.end.max(known));
        qkv_out[..3]
            .iter()
            .try_for_each(|it| self.stream.zero(it.rows(unknown.clone()).region()))?;

        for group in starting.chunks(MOST_SEGMENTS) {
            let rows = group[0].start..group[group.len() - 1].end;
            let [q, k, v, out] = by_head(attention, qkv_out.map(|it| it.rows(rows.clone())));
            let lengths: Vec<_> = group.iter().map(|segment| segment.len() as i32).collect();
            let on_device = space.rows(0..lengths.len());
            self.upload(&lengths, on_device)?;
            let inputs = [q, k, v, on_device.with_host(&lengths)];
            self.stream.launch(Operation::Segments(attention), &inputs, &[out])?;
        }
        Ok(())
    }

    /// A mask only adds to the scores, so a token that is not finite spoils the earlier ones of its
    /// chunk too. The step must then fail, or the prefix cache would hand those to other requests.
    /// A single row that is `kept` is checked by its logits, so a step of decodes does not wait here.
    pub fn check_chunks(&mut self, x: Tensor, kept: Option<Value>) -> Ran {
        let is_kept = |row: usize| kept.is_some_and(|it| self.indices(it).contains(&(row as u32)));
        let (mut last_rows, mut end) = (Vec::new(), 0);
        for rows in self.step.sequences.iter().map(|sequence| sequence.positions.len()) {
            end += rows;
            last_rows
                .extend((rows > 1 || rows == 1 && !is_kept(end - 1)).then(|| x.rows(end - 1..end)));
        }
        let bits = if last_rows.is_empty() { Vec::new() } else { self.download(&last_rows)? };
        Ok(x.half().check(&bits)?)
    }

    /// Overwrites all that the step may have put in the cache with zeros. Left there, a number that
    /// is not finite could reach the next request to be given that block.
    pub fn erase_step(&mut self) -> Ran {
        for instruction in &self.routine.stages[self.step.stage] {
            let (stores, reach) = match instruction.action {
                Action::PagedAttention { stores, reach, .. }
                | Action::Int8Latents { stores, reach, .. } => (stores.to_vec(), reach),
                Action::LatentAttention { store, reach, .. }
                | Action::Indexer { store, reach, .. } => (vec![store], reach),
                _ => continue,
            };
            let new = instruction.reads[1..=stores.len()].iter();
            let new = Vec::from_iter(new.map(|&slot| self.spanned(slot)));
            new.iter().try_for_each(|rows| self.stream.zero(rows.region()))?;
            self.write_cache(&stores, reach, &new)?;
        }
        Ok(())
    }

    /// Writes `rows` to one store or two. The first layer of a reach also makes its paging.
    pub fn write_cache(&mut self, stores: &[usize], number: usize, rows: &[Tensor]) -> Ran {
        let is_entries = matches!(self.routine.stores[stores[0]], Store::Entries(_));
        if is_entries && self.backend.chip.family.is_nz() {
            return self.copy_entries(stores[0], rows[0]);
        }
        if !self.pagings.contains_key(&number) {
            let (reach, masks) = &self.routine.reaches[number];
            let masks =
                masks.as_ref().map(|(masks, table)| (*masks, table.within(self.weights.memory)));
            let (stream, memory) = (&mut *self.stream, &mut self.paging);
            let mut pager = Pager { stream, cache: self.cache, memory, reach: *reach, masks };
            self.pagings.insert(number, pager.page(self.step.sequences, self.routine.has_chunks)?);
        }
        let (operation, heads) = match self.routine.stores[stores[0]] {
            Store::Heads { heads, .. } => (Operation::WriteCache, heads),
            Store::Strips(..) => (Operation::WriteStrips, 1),
            _ => (Operation::WriteKeys, 1),
        };
        let caches: Vec<_> = stores.iter().map(|&store| self.store(store)).collect();
        let rows = rows.iter().map(|it| it.shaped(&[it.dim(0), heads, it.dim(1) / heads]));
        let inputs: Vec<_> =
            rows.chain(caches.iter().copied()).chain([self.pagings[&number].slots]).collect();
        Ok(self.stream.launch(operation, &inputs, &caches)?)
    }
}

/// Queries, keys, values and the result, each as `[rows, heads, size]`.
fn by_head(attention: Attention, [q, k, v, out]: [Tensor; 4]) -> [Tensor<'static>; 4] {
    let size = q.dim(1) / attention.heads;
    [q, k, v, out].map(|it| it.shaped(&[it.dim(0), it.dim(1) / size, size]))
}
