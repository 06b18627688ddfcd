//! Runs a batch through the decoder, and gives each answer its logits.
//!
//! When a batch fails, its chunks are run again one by one. A chunk gives the same bits alone as
//! in company, so only the one at fault notices.

use std::ops::Range;

use jumar_graph::{Data, Error, Result, Sequence, Step};
use jumar_scheduler::Chunk;

use super::Loop;
use super::device::guarded;
use crate::plan::{BODY, HEAD};
use crate::sampling::logits::all_finite;

/// What became of a chunk.
pub enum Outcome {
    /// The sequence goes on, with these further tokens if the chunk reached its end.
    Chose(Vec<u32>),
    Finished,
    /// Its logits were not finite, for a reason still to be found.
    Garbled,
    Failed(Error),
}

impl Loop {
    pub(super) fn forward(&mut self, chunks: &[Chunk]) -> Vec<Outcome> {
        let owners = match (self.body(chunks, false), chunks) {
            (Ok(owners), _) => owners,
            (Err(error), [Chunk { id, positions }]) => {
                // A guess may be at fault, and the request is not to blame for that.
                let known = positions.start..positions.end.min(self.scheduler[*id].tokens().len());
                if known == *positions {
                    return vec![Outcome::Failed(error)];
                }
                return self.forward(&[Chunk { id: *id, positions: known }]);
            }
            (Err(_), _) => return chunks.chunks(1).flat_map(|alone| self.forward(alone)).collect(),
        };
        self.device.output(BODY, 0).clone_into(&mut self.hidden);

        let mut outcomes: Vec<_> = chunks.iter().map(|_| Outcome::Chose(Vec::new())).collect();
        let most = self.device.graphs[HEAD].extents()[0].most;
        for first in (0..owners.len()).step_by(most) {
            self.head(first..owners.len().min(first + most), (chunks, &owners), &mut outcomes);
        }
        outcomes
    }

    /// Runs a garbled chunk again to find the first node whose result is not finite.
    pub(super) fn diagnose(&mut self, chunk: &Chunk) -> Error {
        self.body(std::slice::from_ref(chunk), true).err().unwrap_or_else(|| {
            let head = &self.device.graphs[HEAD];
            Error::at(&head.node(head.outputs()[0]).name, "its result is not finite")
        })
    }

    /// Runs the body. Returns, for each row that it kept, the number of its chunk.
    fn body(&mut self, chunks: &[Chunk], audit: bool) -> Result<Vec<usize>> {
        self.inputs.clear();
        let mut owners = Vec::new();
        for (index, chunk) in chunks.iter().enumerate() {
            self.add_inputs(chunk);
            owners.resize(self.inputs.kept.len(), index);
        }
        let sequence = |chunk: &Chunk| Sequence {
            positions: chunk.positions.clone(),
            blocks: self.scheduler[chunk.id].blocks(),
        };
        self.device.run(&Step {
            graph: BODY,
            stage: 0,
            spans: &self.inputs.spans(),
            inputs: &self.inputs.data(),
            sequences: &chunks.iter().map(sequence).collect::<Vec<_>>(),
            audit,
            peers: None,
        })?;
        Ok(owners)
    }

    fn add_inputs(&mut self, Chunk { id, positions }: &Chunk) {
        let (inputs, choice, config) = (&mut self.inputs, &self.choices[id], &self.config);
        let first_row = inputs.tokens.len();
        let row = |position: usize| (first_row + position - positions.start) as u32;
        let sequence = &self.scheduler[*id];
        let tokens = sequence.tokens()[positions.start..].iter().chain(sequence.draft());
        inputs.tokens.extend(tokens.take(positions.len()));
        inputs.kept.extend((choice.wants_from().max(positions.start)..positions.end).map(row));

        inputs.angles.resize(inputs.tokens.len() * config.heads.size, 0.0);
        let angles = inputs.angles.chunks_exact_mut(config.heads.size).skip(first_row);
        for (position, out) in positions.clone().zip(angles) {
            config.rope.angles(choice.prompt.positions.at(position), out);
        }

        let pictures = choice.prompt.pictures_from(positions.start).iter();
        for picture in pictures.take_while(|picture| picture.tokens.start < positions.end) {
            let Range { start, end } = picture.tokens;
            let shown = start.max(positions.start)..end.min(positions.end);
            inputs.visual.extend(shown.clone().map(row));
            let features =
                self.encoder.as_ref().and_then(|encoder| encoder.features(&picture.view));
            let features = features.expect("only tokens whose features are ready are scheduled");
            let rows = (shown.start - start) * config.hidden..(shown.end - start) * config.hidden;
            for (input, output) in inputs.features.iter_mut().zip(features) {
                input.extend(&output[rows.clone()]);
            }
        }
    }

    /// Turns some of the kept rows into logits, and hands each to the chunk that owns it.
    fn head(&mut self, rows: Range<usize>, batch: (&[Chunk], &[usize]), outcomes: &mut [Outcome]) {
        let ((chunks, owners), width) = (batch, self.config.hidden);
        let ran = self.device.run(&Step {
            graph: HEAD,
            spans: std::slice::from_ref(&(0..rows.len())),
            inputs: &[Data::Floats(&self.hidden[rows.start * width..rows.end * width])],
            ..Step::default()
        });
        if ran.is_err() && rows.len() > 1 {
            return rows.for_each(|row| self.head(row..row + 1, batch, outcomes));
        }

        let vocabulary = self.config.vocabulary;
        for (row, &owner) in owners[rows].iter().enumerate() {
            let (id, outcome) = (chunks[owner].id, &mut outcomes[owner]);
            let (Outcome::Chose(chosen), Some(choice)) = (&mut *outcome, self.choices.get_mut(&id))
            else {
                continue;
            };
            // The rows after a wrong guess are of no use.
            if !self.scheduler[id].draft().starts_with(chosen) {
                continue;
            }
            let (cached, scratch, stats) =
                (self.scheduler[id].cached(), &mut self.scratch, &mut self.stats);
            let read = || {
                let logits = &self.device.output(HEAD, 0)[row * vocabulary..][..vocabulary];
                if !all_finite(logits) {
                    return Some(Outcome::Garbled);
                }
                if !choice.has_begun() {
                    if choice.score(logits, scratch) {
                        return None;
                    }
                    stats.prompt_tokens += choice.prompt.tokens.len() as u64;
                    stats.cached_tokens += cached as u64;
                    if !choice.begin(cached) {
                        return Some(Outcome::Finished);
                    }
                }
                stats.generated_tokens += 1;
                let token = choice.sample(logits, scratch);
                chosen.extend(token);
                token.is_none().then_some(Outcome::Finished)
            };
            match ran.clone().and_then(|()| guarded("sampling", read)) {
                Ok(None) => {}
                Ok(Some(end)) => *outcome = end,
                Err(error) => *outcome = Outcome::Failed(error),
            }
        }
    }
}
