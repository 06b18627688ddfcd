//! Runs one instruction.

use jumar_graph::{NormKind, Scatter, Value};

use super::run::{Ran, Run};
use crate::device::{Operation, Strided, Tensor, Type};
use crate::lower::{Action, Instruction, Routing};

impl Run<'_> {
    /// With `is_timed`, it returns only when the device has finished.
    pub fn execute(&mut self, instruction: &Instruction, is_timed: bool) -> Ran {
        let Instruction { action, reads, writes, name } = instruction;
        let (result, memory) = (writes.first().or(reads.first()), self.weights.memory);
        let is_empty = result.is_some_and(|result| result.rows.within(self.step.spans).is_empty());
        if is_empty && !action.is_awaited() {
            return Ok(());
        }
        let mut inputs: Vec<_> = reads.iter().map(|&slot| self.spanned(slot)).collect();
        let outputs: Vec<_> = writes.iter().map(|&slot| self.spanned(slot)).collect();
        match (action, &inputs[..], &outputs[..]) {
            (&Action::Feed(source), [], &[out]) => self.feed(source, out)?,
            (Action::Launch { operation, constants }, ..) => {
                inputs.extend(constants.iter().map(|it| it.within(memory)));
                self.stream.launch(*operation, &inputs, &outputs)?;
            }
            (&Action::Norm(number), &[x], &[out]) => self.norm(number, x, out)?,
            (&Action::Quantize(number), &[x], space) => self.quantize((number, 0), x, space)?,
            (&Action::Accumulate(number), &[x, _], &[sum]) => self.accumulate(number, x, sum)?,
            (Action::AddWide, &[x, _], &[sum]) => self.add_wide(sum, x)?,
            (&Action::Linear(number), x, &[out]) => self.linear((number, 0), x, out)?,
            (&Action::Adapter(number), &[x], &[out]) => {
                self.adapter(number, reads[0].rows, [x, out])?
            }
            (&Action::HeadLinear(number), &[x], &[out, ..]) => {
                self.head_linear(number, [x, out], outputs.get(1).copied())?;
            }
            (Action::Select { grain, indices }, &[x], &[out]) => {
                let [x, out] =
                    [x, out].map(|it| it.shaped(&[it.dim(0), it.dim(1) / grain, *grain]));
                self.stream.launch(
                    Operation::Gather { axis: 1 },
                    &[x, indices.within(memory)],
                    &[out],
                )?;
            }
            (&Action::Concatenate { runs }, parts, &[out]) => self.concatenate(runs, parts, out)?,
            (Action::Rope, &[q, k, cos, sin, count], _) => {
                let rows = [q.dim(0) as i32];
                let inputs = [q, k, cos, sin, count.rows(0..1).with_host(&rows)];
                self.stream.launch(Operation::Rope, &inputs, &outputs)?;
            }
            (&Action::Scatter { rows, mode }, &[x, source], &[out]) => {
                self.scatter([x, source, out], rows, mode)?;
            }
            (Action::PagedAttention { stores, reach, attention, scales }, &[q, k, v], &[out]) => {
                self.paged_attention((*stores, *reach), (*attention, scales), [q, k, v, out])?;
            }
            (
                Action::Int8Latents { stores, reach, attention, scales },
                &[q, latent, k_rope, q_rope],
                &[out],
            ) => {
                self.write_cache(stores, *reach, &[latent, k_rope])?;
                self.int8_latents((*stores, *reach), (*attention, scales), [q, q_rope, out])?;
            }
            (&Action::LatentAttention { store, reach, attention }, &[q, k, ..], &[out]) => {
                self.latent_attention(
                    [store, reach],
                    attention,
                    [q, k, out],
                    inputs.get(2).copied(),
                )?;
            }
            (&Action::Indexer { store, reach, indexer }, &[q, k, weights], &[out]) => {
                self.index([store, reach], indexer, [q, k, weights, out])?;
            }
            (Action::Convolution { store, kernel }, &[x], &[terms]) => {
                self.convolve(*store, [x, kernel.within(memory), terms])?;
            }
            (Action::LogDecay { bias, rate }, &[a], &[out]) => {
                self.log_decay([a, bias.within(memory), rate.within(memory), out])?;
            }
            (Action::GatedDelta(delta), &[q, k, v, strengths, decays], &[out]) => {
                self.gated_delta(delta, [q, k, v, strengths, decays], out)?;
            }
            (&Action::SegmentAttention { segments, attention }, ..) => {
                let all = [reads[0], reads[1], reads[2], writes[0]].map(|slot| self.all(slot));
                let lengths = self.all(writes[1]);
                self.segment_attention(name, segments, attention, all, lengths)?;
            }
            (&Action::CheckChunks { kept }, &[x], []) => self.check_chunks(x, kept)?,
            (&Action::Route { value, logits }, &[x], &[rows, experts, ends, places, shares]) => {
                self.route(value, (x, logits), Routing { rows, experts, ends, places, shares })?;
            }
            (&Action::ExpertLinear(number), &[x, ends, experts], [out, space @ ..]) => {
                self.expert_linear(number, [x, ends, experts, *out], space)?;
            }
            (&Action::SumTerms(count), &[terms], &[out]) => self.sum_terms(count, terms, out)?,
            (Action::AllReduce, &[x], &[out]) => self.all_reduce(name, x, out)?,
            (&Action::Redistribute { value, columns }, &[x], &[out]) => {
                self.redistribute(value, columns, [x, out])?
            }
            (
                &Action::Dispatch { value, columns: [a, b] },
                &[x, logits],
                &[sorted, experts, ends, shares],
            ) => {
                self.dispatch(value, [(x, a), (logits, b)], [sorted, experts, ends, shares])?;
            }
            (&Action::Combine { chosen, columns }, &[results], &[terms]) => {
                self.combine(chosen, columns, [results, terms])?
            }
            (&Action::Interleaved(what), reads, &[out, queries, partial]) => {
                self.interleaved(name, what, reads, [out, queries, partial])?
            }
            (Action::Output { value, from }, &[x], []) if instruction.reads[0].ty == Type::F32 => {
                let bits = self.download(&[x])?;
                let mut padded = vec![0.0; bits.len() / 2];
                bytemuck::cast_slice_mut(&mut padded).copy_from_slice(&bits);
                let rows = from.columns.runs(&padded).flatten().copied().collect();
                self.state.outputs.insert(*value, rows);
            }
            (Action::Output { value, from }, &[x], []) => {
                let rows = self.gather(name, &[x], from)?;
                self.state.outputs.insert(*value, rows);
            }
            (Action::Sample { value, from, zero }, &[logits], &[indices, values, copy]) => {
                let zero = zero.within(memory);
                self.sample(*value, (logits, from), [indices, values, copy, zero])?;
            }
            (Action::OpenWatch, ..) => self.open_watch()?,
            (Action::CloseWatch, ..) => self.close_watch()?,
            (Action::Wait, ..) => _ = self.download(&[])?,
            _ => unreachable!("lowering gives each action its operands"),
        }
        if self.step.audit && !is_empty {
            for &slot in result.into_iter().chain(instruction.may_overflow().iter().skip(1)) {
                let Type::Half(half) = slot.ty else { continue };
                half.check(&self.download(&[self.spanned(slot)])?)?;
            }
        }
        if is_timed {
            self.stream.wait()?;
        }
        Ok(())
    }

    /// Ends a step that has failed. With `is_poisoned`, it may have written numbers to the cache
    /// that are not finite.
    ///
    /// Any further fault is ignored here. If it loses the device, the stream says so.
    pub fn abandon(&mut self, is_poisoned: bool) {
        if self.stream.is_lost() {
            return;
        }
        if is_poisoned {
            _ = self.erase_step();
        }
        // ATB reports a lost device as a failed launch, and only a wait tells the two apart. With
        // other ranks that wait could block, so it is left to the next step.
        if self.communicator.is_none() {
            _ = self.stream.wait();
        }
    }

    fn norm(&mut self, number: usize, x: Tensor, out: Tensor) -> Ran {
        let (gains, memory) = (&self.weights.catalogue.norms[number], self.weights.memory);
        let (gain, bias, width) =
            (gains.gain.within(memory), gains.bias.within(memory), gains.columns.padded());
        let [x, out] = [x, out].map(|it| it.shaped(&[it.dim(0) * it.dim(1) / width, width]));
        let epsilon = gains.norm.epsilon * gains.density();
        if gains.norm.kind == NormKind::Layer {
            return Ok(self.stream.launch(
                Operation::LayerNorm { epsilon },
                &[x, gain, bias],
                &[out],
            )?);
        }
        self.stream.launch(Operation::RmsNorm { epsilon }, &[x, gain], &[out])?;
        if gains.has_bias {
            self.add(out, bias.shaped(&[1, width]))?;
        }
        Ok(())
    }

    fn concatenate(&mut self, runs: usize, parts: &[Tensor], out: Tensor) -> Ran {
        let by_run = |it: Tensor| Strided::from(it).split(1, &[runs, it.dim(1) / runs]);
        let mut end = 0;
        for &part in parts {
            let start = end;
            end = start + part.dim(1) / runs;
            self.copy(by_run(part), by_run(out).narrow(2, start..end))?;
        }
        Ok(())
    }

    /// The rows of a picture are consecutive, so each run of them is one copy or one sum.
    fn scatter(&mut self, [x, source, out]: [Tensor; 3], rows: Value, mode: Scatter) -> Ran {
        self.stream.copy(x.region(), out.region())?;
        let (targets, mut done) = (self.indices(rows).to_vec(), 0);
        for run in targets.chunk_by(|a, b| a + 1 == *b) {
            let (first, from) = (run[0] as usize, source.rows(done..done + run.len()));
            let to = out.rows(first..first + run.len());
            match mode {
                Scatter::Replace => self.stream.copy(from.region(), to.region())?,
                Scatter::Add => self.stream.launch(Operation::Add, &[to, from], &[to])?,
            }
            done += run.len();
        }
        Ok(())
    }
}
