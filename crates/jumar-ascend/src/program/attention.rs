//! Launches attention, through the KV cache or within segments.

use jumar_graph::{Error, Value};

use super::paging::Pager;
use super::run::{Failure, Ran, Run};
use crate::device::{Attention, Operation, Tensor};
use crate::lower::Action;

/// The 310P and the 910 accept more segments than this in a call, and then fail to launch it.
const MOST_SEGMENTS: usize = 2000;

impl Run<'_> {
    pub fn paged_attention(
        &mut self,
        layer: usize,
        attention: Attention,
        qkv_out: [Tensor; 4],
    ) -> Ran {
        let [q, k, v, out] = by_head(attention, qkv_out);
        let (paging, [keys, values]) = (self.write_cache(layer, [k, v])?, self.cache.layer(layer));
        for call in &self.pagings[paging].1.calls {
            let [q, out] = [q, out].map(|it| it.rows(call.rows.clone()));
            let (table, lengths) = (call.table, call.lengths.tensor());
            match &call.chunks {
                None => self.stream.launch(
                    Operation::Decode(attention),
                    &[q, keys, values, table, lengths],
                    &[out],
                ),
                Some((mask, queries)) => {
                    let inputs = [q, keys, values, table, lengths, *mask, queries.tensor()];
                    self.stream.launch(Operation::Chunk(attention), &inputs, &[out])
                }
            }?;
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
        let first = self.routine.graph.node(segments).shape.rows.within(self.step.spans).start;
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
        if self.half().are_finite(&bits) { Ok(()) } else { Err(Failure::NotFinite) }
    }

    /// Overwrites all that the step may have put in the cache with zeros. Left there, a number that
    /// is not finite could reach the next request to be given that block.
    pub fn erase_step(&mut self) -> Ran {
        for instruction in &self.routine.stages[self.step.stage] {
            if let Action::PagedAttention { layer, attention } = instruction.action {
                let k = self.spanned(instruction.reads[1]);
                self.stream.zero(k.region())?;
                self.write_cache(
                    layer,
                    [k.shaped(&[k.dim(0), attention.kv_heads, k.dim(1) / attention.kv_heads]); 2],
                )?;
            }
        }
        Ok(())
    }

    /// Writes a layer's keys and values, and gives the number of its paging.
    fn write_cache(&mut self, layer: usize, [k, v]: [Tensor; 2]) -> Ran<usize> {
        let window = self.routine.graph.kv_layers()[layer].window;
        let known = self.pagings.iter().position(|(own, _)| *own == window);
        if known.is_none() {
            let (half, is_nz) = (self.half(), self.backend.chip.family.is_nz());
            let (stream, memory) = (&mut *self.stream, &mut self.paging);
            let mut pager = Pager { stream, cache: self.cache, memory, window, half, is_nz };
            self.pagings.push((window, pager.page(self.step.sequences, self.routine.has_chunks)?));
        }
        let (paging, [keys, values]) =
            (known.unwrap_or(self.pagings.len() - 1), self.cache.layer(layer));
        let inputs = [k, v, keys, values, self.pagings[paging].1.slots];
        self.stream.launch(Operation::WriteCache, &inputs, &[keys, values])?;
        Ok(paging)
    }
}

/// Queries, keys, values and the result, each as `[rows, heads, size]`.
fn by_head(attention: Attention, [q, k, v, out]: [Tensor; 4]) -> [Tensor<'static>; 4] {
    let size = q.dim(1) / attention.heads;
    [q, k, v, out].map(|it| it.shaped(&[it.dim(0), it.dim(1) / size, size]))
}
