//! Calls into the program, with a panic in a kernel treated as one more error.

use std::panic::{AssertUnwindSafe, catch_unwind};

use jumar_graph::{Error, Graph, Program, Result, Step};

pub struct Device {
    program: Box<dyn Program>,
    pub graphs: Vec<Graph>,
    profiled: bool,
    /// Why the program is of no more use. It is not called again after that.
    lost: Option<Error>,
}

impl Device {
    pub fn new(program: Box<dyn Program>, graphs: Vec<Graph>, profiled: bool) -> Self {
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
            tracing::info!("since the engine was last idle:\n{profile}");
        }
    }

    pub fn run(&mut self, step: &Step) -> Result<()> {
        self.call(|program| program.run(step))
    }

    pub fn copy_blocks(&mut self, copies: &[(u32, u32)]) -> Result<()> {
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

    /// Output number `output` of the latest step of `graph`.
    pub fn output(&self, graph: usize, output: usize) -> &[f32] {
        self.program.output(graph, self.graphs[graph].outputs()[output])
    }
}

/// Runs `work`, which is being done for some requests only, and makes a panic their error.
pub fn guarded<T>(place: &str, work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .map_err(|panic| Error::at(place, jumar_graph::panic_message(&*panic)))
}
