//! Calls into the program, with a panic in a kernel treated as one more error.

use std::panic::{AssertUnwindSafe, catch_unwind};

use jumar_graph::{
    BlockCopy, Data, Error, LowRank, Program, Result, Sampled, SamplingRow, SequenceRows, Step,
};
use jumar_models::decoder::{self, BODY, HEAD, TOKENS};
use jumar_models::{Graphs, Role};

use crate::turns::Seat;

pub struct Device {
    program: Box<dyn Program>,
    seat: Seat,
    pub graphs: Graphs,
    profiled: bool,
    /// Why the program is of no more use. It is not called again after that.
    lost: Option<Error>,
    /// The bodies that have begun, and can still be finished.
    begun: usize,
}

/// What to do with a step of a body.
#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    Run,
    /// Run it, and fail at the first node whose result is not finite.
    Audit,
    /// Send it into the pipeline.
    Begin,
    /// Take it out again. It must be the oldest there.
    Finish,
}

impl Device {
    pub fn new(program: Box<dyn Program>, seat: Seat, graphs: Graphs, profiled: bool) -> Self {
        Self { program, seat, graphs, profiled, lost: None, begun: 0 }
    }

    /// Counts work from here on, if it is to be profiled.
    pub fn start_profile(&mut self) {
        if self.profiled {
            self.program.profile();
        }
    }

    /// Logs the work since the start or the last call, if it is being profiled.
    pub fn log_profile(&mut self) {
        if let Some(profile) = self.profiled.then(|| self.program.profile())
            && !profile.is_empty()
        {
            tracing::info!("since the engine was last idle:");
            profile.to_string().lines().for_each(|line| tracing::info!("{line}"));
        }
    }

    /// Runs a step of the graph that plays `role`.
    pub fn run(&mut self, role: Role, step: Step) -> Result<()> {
        let graph = self.graphs.number(role);
        self.call(|program| program.run(&Step { graph, ..step }))
    }

    /// Runs the body of the decoder or of the drafter.
    pub fn body(
        &mut self,
        role: Role,
        inputs: &decoder::Inputs,
        sequences: &[SequenceRows],
        audit: bool,
    ) -> Result<()> {
        self.call_body(role, inputs, sequences, if audit { Call::Audit } else { Call::Run })
    }

    /// Like [`body`](Self::body). Only the decoder's can begin and finish apart.
    pub fn call_body(
        &mut self,
        role: Role,
        inputs: &decoder::Inputs,
        sequences: &[SequenceRows],
        call: Call,
    ) -> Result<()> {
        let (spans, adapters, inputs) = (&inputs.spans(), &inputs.adapters[..], &inputs.data());
        let audit = call == Call::Audit;
        let step =
            Step { stage: BODY, spans, inputs, sequences, adapters, audit, ..Step::default() };
        match call {
            Call::Run | Call::Audit => {
                self.begun = 0;
                self.run(role, step)
            }
            Call::Begin => {
                self.begun += 1;
                self.call(|program| program.begin(&step))
            }
            Call::Finish => {
                self.begun -= 1;
                self.call(|program| program.finish(&step))
            }
        }
    }

    /// See [`Program::pipeline_stages`].
    pub fn stages(&self) -> usize {
        self.program.pipeline_stages()
    }

    /// Whether a body has begun since the last one was run, and has not been finished.
    pub fn has_begun(&self) -> bool {
        self.begun > 0
    }

    /// Samples some of the `rows` that the body kept when it ran these `inputs`.
    pub fn head(
        &mut self,
        role: Role,
        inputs: &decoder::Inputs,
        rows: &[u32],
        sampling: &[SamplingRow],
    ) -> Result<&[Sampled]> {
        let (spans, inputs) = (&inputs.head_spans(rows.len()), &[Data::Indices(rows)]);
        self.run(role, Step { stage: HEAD, spans, inputs, sampling, ..Step::default() })?;
        Ok(Sampled::rows(self.output(role, TOKENS)))
    }

    pub fn write_adapter(&mut self, slot: usize, layers: &[LowRank]) -> Result<()> {
        self.call(|program| layers.iter().try_for_each(|it| program.write_adapter(slot, it)))
    }

    pub fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<()> {
        self.call(|program| program.copy_blocks(copies))
    }

    pub fn expert_load(&self) -> Option<jumar_graph::SharedLoad> {
        self.program.expert_load()
    }

    /// Why no step can succeed any more, if that is so.
    pub fn lost(&mut self) -> Option<&Error> {
        if self.lost.is_none() {
            self.lost = self.program.is_lost();
        }
        self.lost.as_ref()
    }

    pub fn call(&mut self, work: impl FnOnce(&mut dyn Program) -> Result<()>) -> Result<()> {
        if let Some(cause) = &self.lost {
            return Err(cause.clone());
        }
        let turn = self.seat.take();
        let done = guarded("backend", || work(&mut *self.program)).flatten();
        drop(turn);
        done.map_err(|error| self.lost().cloned().unwrap_or(error))
    }

    /// The most rows that one step of a head takes.
    pub fn logit_rows(&self) -> usize {
        let graph = &self.graphs[Role::Decoder];
        graph.extents()[graph.node(graph.outputs()[0]).shape.rows.dim.index()].most
    }

    /// Output number `output` of the latest step in `role`. It is empty if the graph has no such output.
    pub fn output(&self, role: Role, output: usize) -> &[f32] {
        let value = self.graphs[role].outputs().get(output);
        value.map_or(&[], |&value| self.program.output(self.graphs.number(role), value))
    }
}

/// Runs `work`, which is being done for some requests only, and makes a panic their error.
pub fn guarded<T>(place: &str, work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .map_err(|panic| Error::at(place, jumar_graph::panic_message(&*panic)))
}
