//! Counts the time and the work of each instruction, for `--profile`.

use std::collections::HashMap;

use jumar_graph::{Profile, Work};

use super::Loaded;
use super::cache::Pools;
use super::execute::Execution;
use crate::kernels::matmul::Finish;
use crate::kernels::{entries, indexer, recurrent};
use crate::lower::{Instruction, Products};
use crate::simd::Simd;

/// Calls and their work, by graph, stage and instruction.
#[derive(Default)]
pub struct Meter(HashMap<[usize; 3], (u64, Work)>);

impl Meter {
    pub fn add(&mut self, place: [usize; 3], work: Work) {
        let (calls, sum) = self.0.entry(place).or_default();
        *calls += 1;
        *sum += work;
    }

    pub fn read(self, graphs: &[Loaded]) -> Profile {
        let mut profile = Profile::default();
        for ([graph, stage, index], (calls, work)) in self.0 {
            let routine = &graphs[graph].routine;
            let instruction = &routine.stages[stage][index];
            profile.add(routine.name(instruction), instruction.kind(), calls, work);
        }
        profile
    }
}

impl<S: Simd> Execution<'_, S> {
    /// The bytes that an instruction must move, and its multiplications.
    pub fn work(&self, instruction: &Instruction, cache: &Pools) -> [usize; 2] {
        let rows = |slot: crate::lower::Slot| slot.rows.within(self.step.spans).len();
        let (mut slots, written) = instruction.slots();
        slots.dedup();
        let values: usize =
            slots.iter().chain(&written).map(|&slot| 4 * rows(slot) * slot.width).sum();
        let (bytes, products) = match *instruction {
            Instruction::MatMul(Products { ref targets, .. }) => {
                let terms = targets.iter().flat_map(|target| match target.finish {
                    Finish::Gate(_, gate) => vec![target.term, gate],
                    _ => vec![target.term],
                });
                let layouts: Vec<_> =
                    terms.map(|term| self.weights.matrix(term.matrix).layout).collect();
                let weights: usize =
                    layouts.iter().map(|layout| layout.inputs * layout.outputs).sum();
                (layouts.iter().map(|layout| layout.bytes_read()).sum(), rows(written[0]) * weights)
            }
            Instruction::PagedAttention { q, attention, layer, .. } => {
                let chunks = self.step.sequences.iter().map(|sequence| sequence.positions.clone());
                let cached =
                    chunks.clone().map(|chunk| chunk.end - attention.seen(chunk.start).start);
                let keys = chunks.flatten().map(|position| attention.seen(position).len());
                (
                    cached.sum::<usize>() * cache.tile(layer).token_bytes(),
                    2 * q.x.width * keys.sum::<usize>(),
                )
            }
            Instruction::HeadLinear { x, ref linear, .. } => {
                let layout = self.weights.matrix(linear.heads[0].matrix).layout;
                (linear.heads.len() * layout.bytes_read(), rows(x) * x.width * layout.outputs)
            }
            Instruction::LatentAttention { chosen, attention, layer, .. } => {
                let (cached, keys) = self.keys_seen(chosen.map_or(usize::MAX, |it| it.width));
                let each = attention.heads * (2 * attention.rank + attention.rope);
                (cached * cache.latent(attention, layer).token_bytes(), keys * each)
            }
            Instruction::Indexer { q, indexer, .. } => {
                let (cached, keys) = self.keys_seen(usize::MAX);
                (cached * indexer::token_bytes(indexer), keys * q.width)
            }
            Instruction::GatedDelta { heads, out, .. } => {
                let slots = self
                    .step
                    .sequences
                    .iter()
                    .map(|sequence| 1 + sequence.tables.state_writes.len());
                let state = recurrent::state_len(heads);
                (4 * state * slots.sum::<usize>(), 4 * state * rows(out))
            }
            Instruction::SegmentAttention { q, segments, .. } => {
                let segments = self.read(segments);
                let keys = (0..rows(q)).map(|row| segments.index(row, 1) - segments.index(row, 0));
                (0, 2 * q.width * keys.sum::<usize>())
            }
            Instruction::Experts { x, ref mixture, .. } => {
                // At most: the rows may have chosen the same experts, or ones not held here.
                let layouts = mixture.held[0].map(|part| self.weights.matrix(part.matrix).layout);
                let (picks, each) = (rows(x) * mixture.router.chosen, layouts.all());
                let bytes: usize = each.iter().map(|layout| layout.bytes_read()).sum();
                (picks.min(mixture.held.len()) * bytes, picks * 3 * x.width * layouts.up.outputs)
            }
            _ => (0, 0),
        };
        [values + bytes, products]
    }

    /// The fewest entries that the step must read if a row sees up to `most`, and how many its rows
    /// see in all.
    fn keys_seen(&self, most: usize) -> (usize, usize) {
        let sequences = self.step.sequences;
        let cached = sequences.iter().map(|sequence| sequence.positions.end.min(most));
        let keys = entries::places(sequences).map(|(position, _)| (position + 1).min(most));
        (cached.sum(), keys.sum())
    }
}
