//! Calls into the program, with a panic in a kernel treated as one more error.

use std::panic::{AssertUnwindSafe, catch_unwind};

use jumar_graph::{BlockCopy, Error, Program, Result, Step};
use jumar_models::{Graphs, Role};

pub struct Device {
    program: Box<dyn Program>,
    pub graphs: Graphs,
    profiled: bool,
    /// Why the program is of no more use. It is not called again after that.
    lost: Option<Error>,
}

impl Device {
    pub fn new(program: Box<dyn Program>, graphs: Graphs, profiled: bool) -> Self {
        Self { program, graphs, profiled, lost: None }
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
        self.call(|program| program.run(&Step { graph: role.number(), ..step }))
    }

    pub fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<()> {
        self.call(|program| program.copy_blocks(copies))
    }

    /// Why no step can succeed any more, if that is so.
    pub fn lost(&mut self) -> Option<&Error> {
        if self.lost.is_none() {
            self.lost = self.program.is_lost();
        }
        self.lost.as_ref()
    }

    fn call(&mut self, work: impl FnOnce(&mut dyn Program) -> Result<()>) -> Result<()> {
        if let Some(cause) = &self.lost {
            return Err(cause.clone());
        }
        let done = guarded("backend", || work(&mut *self.program)).flatten();
        done.map_err(|error| self.lost().cloned().unwrap_or(error))
    }

    /// The most rows that one step of the decoder's head takes.
    pub fn logit_rows(&self) -> usize {
        let graph = &self.graphs[Role::Decoder];
        graph.extents()[graph.node(graph.outputs()[0]).shape.rows.dim.index()].most
    }

    /// Output number `output` of the latest step in `role`.
    pub fn output(&self, role: Role, output: usize) -> &[f32] {
        self.program.output(role.number(), self.graphs[role].outputs()[output])
    }
}

/// Runs `work`, which is being done for some requests only, and makes a panic their error.
pub fn guarded<T>(place: &str, work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .map_err(|panic| Error::at(place, jumar_graph::panic_message(&*panic)))
}
