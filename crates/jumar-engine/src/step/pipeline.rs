//! The runner's steps in flight, on a device that is a pipeline.
//!
//! A step is *begun* when it is planned, which takes its body through the first stage, and *finished*
//! when the engine wants its tokens. A step that fails is run again a chunk at a time, as on any device.
//! The later steps may have read what it failed to write, so they are then run again too, in order.

use std::collections::VecDeque;

use super::device::Call;
use super::runner::{Flight, Runner, StepOutput};
use super::task::Task;

#[derive(Default)]
pub struct InFlight {
    /// Oldest first. All of `finished` come before these.
    begun: VecDeque<Flight>,
    finished: VecDeque<StepOutput>,
}

impl Runner {
    pub fn begin(&mut self, tasks: Vec<Task>) {
        let mut flight = self.admit(tasks);
        let batch = flight.batch();
        // An error here is the loss of a stage, which finishing the step will meet again.
        if !batch.is_empty() {
            _ = self.body(&batch, Call::Begin);
        }
        drop(batch);
        self.in_flight.begun.push_back(flight);
    }

    /// What has become of the oldest step that was begun.
    pub fn finish(&mut self) -> StepOutput {
        if self.in_flight.finished.is_empty() {
            self.finish_next();
        }
        if !self.device.has_begun() {
            self.drain();
        }
        self.in_flight.finished.pop_front().expect("a step was begun")
    }

    /// Finishes all the steps in flight, so that other work comes after them on every stage.
    pub fn drain(&mut self) {
        while !self.in_flight.begun.is_empty() {
            self.finish_next();
        }
    }

    fn finish_next(&mut self) {
        if let Some(flight) = self.in_flight.begun.pop_front() {
            let call = if self.device.has_begun() { Call::Finish } else { Call::Run };
            let output = self.complete(flight, call);
            self.in_flight.finished.push_back(output);
        }
    }
}
