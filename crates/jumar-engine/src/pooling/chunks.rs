//! A decoder's steps. Its inputs are prompts that get no answer, so the scheduler reads them in chunks,
//! and the documents of one query find their common start in the prefix cache.

use std::collections::BTreeMap;
use std::time::Duration;

use jumar_graph::{Result, SequenceRows, TokenId};
use jumar_models::decoder::Inputs;
use jumar_models::{Role, TextConfig};
use jumar_scheduler::{Chunk, Limits, Policy, Prompt, Scheduler, SequenceId};

use super::queue::{Origin, Queue};
use super::{Finished, Reader, isolating_faults};
use crate::status::Stats;
use crate::step::Device;

pub struct Chunks {
    config: TextConfig,
    scheduler: Scheduler,
    /// The inputs that the scheduler has. They are no more than can run, and the rest stay queued.
    origins: BTreeMap<SequenceId, Origin>,
}

impl Chunks {
    pub fn new(config: TextConfig, limits: Limits) -> Self {
        let scheduler = Scheduler::new(limits, Policy::default());
        Self { config, scheduler, origins: BTreeMap::new() }
    }

    fn admit(&mut self, queue: &mut Queue) {
        for (id, _) in self.origins.extract_if(.., |_, origin| !queue.has(*origin)) {
            self.scheduler.remove(id);
        }
        // Inputs leave the fair queue only two steps ahead, or a query would wait behind all of them.
        let limits = *self.scheduler.limits();
        let sequences = self.origins.keys().map(|&id| &self.scheduler[id]);
        let mut unread: usize = sequences.map(|it| it.tokens().len() - it.computed()).sum();
        while (unread < 2 * limits.max_step_tokens || self.origins.len() < 2)
            && self.origins.len() < limits.places()
            && let Some((origin, input)) = queue.take(usize::MAX)
        {
            unread += input.tokens.len();
            let (tenant, salt) = queue.owner(origin);
            let tokens = TokenId::slice(&input.tokens).into();
            let prompt = Prompt {
                tokens,
                max_tokens: Some(0),
                reuse: true,
                salt,
                tenant,
                ..Prompt::default()
            };
            self.origins.insert(self.scheduler.add(prompt, Duration::ZERO), origin);
        }
    }

    fn is_last(&self, chunk: &Chunk) -> bool {
        chunk.positions.end == self.scheduler[chunk.id].tokens().len()
    }

    /// For each chunk, the state of its input's last token, or nothing if it does not reach that.
    fn run(&self, device: &mut Device, chunks: &[Chunk], audit: bool) -> Result<Vec<Vec<f32>>> {
        let (mut inputs, mut sequences) = (Inputs::default(), Vec::new());
        for chunk @ Chunk { id, positions, tables, .. } in chunks {
            let tokens =
                TokenId::numbers(&self.scheduler[*id].tokens()[positions.clone()]).to_vec();
            let own = Inputs::new(&self.config, tokens, positions.clone().map(|at| [at as u32; 3]));
            let kept = Vec::from_iter(self.is_last(chunk).then(|| positions.len() as u32 - 1));
            inputs.append(&Inputs { kept, ..own });
            sequences.push(SequenceRows { positions: positions.clone(), tables });
        }
        device.body(Role::Decoder, &inputs, &sequences, audit)?;
        let mut rows = device.output(Role::Decoder, 0).chunks_exact(self.config.hidden);
        let row =
            |chunk| self.is_last(chunk).then(|| rows.next()).flatten().unwrap_or_default().to_vec();
        Ok(chunks.iter().map(row).collect())
    }
}

impl Reader for Chunks {
    fn step(&mut self, device: &mut Device, queue: &mut Queue, stats: &mut Stats) -> Vec<Finished> {
        self.admit(queue);
        let batch = self.scheduler.schedule(Duration::ZERO, |_, _| usize::MAX);
        stats.preemptions += batch.preempted.len() as u64;
        let (chunks, mut finished) = (batch.chunks, Vec::new());
        let tokens = chunks.iter().map(|chunk| chunk.positions.len() as u64).sum();
        stats.count_step(tokens);
        stats.computed_prompt_tokens += tokens;

        let run =
            &mut |device: &mut Device, chunks: &[Chunk], audit| self.run(device, chunks, audit);
        let results = if tokens > 0 { isolating_faults(device, &chunks, run) } else { Vec::new() };
        for (chunk, pooled) in chunks.iter().zip(results) {
            let (id, cached_tokens) = (chunk.id, self.scheduler[chunk.id].cached());
            if pooled.is_err() {
                self.scheduler.discard(id);
            } else {
                self.scheduler.advance(chunk, &[]);
                if !self.is_last(chunk) {
                    continue;
                }
                stats.prompt_tokens += chunk.positions.end as u64;
                stats.cached_tokens += cached_tokens as u64;
                self.scheduler.remove(id);
            }
            let origin = self.origins.remove(&id).expect("it was admitted");
            finished.push(Finished { origin, cached_tokens, pooled });
        }
        stats.used_blocks = self.scheduler.used_blocks()[self.scheduler.limits().kv_pool] as u64;
        finished
    }
}
