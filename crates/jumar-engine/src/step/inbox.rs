//! How other threads reach a step loop.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use jumar_graph::{LowRank, Result};

use super::choice::Choice;
use crate::fault::Fault;
use crate::status::Status;

pub enum Message {
    /// The answers to one request.
    Request(Vec<Choice>),
    /// A grammar's mask is ready or a block has moved, so a sequence may be able to go on.
    Wake,
    /// Layers for a slot of the device's adapters, and where to say how writing them went.
    Adapter(usize, Arc<Vec<LowRank>>, Sender<Result<()>>),
    /// No more requests will come.
    Closed,
}

/// The way in for requests. When it is dropped, the loop finishes those that it has, and ends.
pub struct Inbox(Sender<Message>);

/// The way in for adapters.
pub struct AdapterWriter(Sender<Message>, Arc<Status>);

impl Inbox {
    pub(super) fn open() -> (Self, Receiver<Message>) {
        let (sender, messages) = channel();
        (Self(sender), messages)
    }

    /// A function that wakes the loop.
    pub(super) fn waker(&self) -> impl Fn() + Clone + Send + Sync + use<> {
        let sender = self.0.clone();
        move || _ = sender.send(Message::Wake)
    }

    pub fn adapter_writer(&self, status: &Arc<Status>) -> AdapterWriter {
        AdapterWriter(self.0.clone(), Arc::clone(status))
    }

    /// False if the loop has ended.
    pub fn send(&self, choices: Vec<Choice>) -> bool {
        self.0.send(Message::Request(choices)).is_ok()
    }
}

impl AdapterWriter {
    /// Waits until the device has written `layers` to `slot`, between two of its steps.
    pub fn write(&self, slot: usize, layers: &Arc<Vec<LowRank>>) -> Result<(), Fault> {
        let (reply, outcome) = channel();
        _ = self.0.send(Message::Adapter(slot, Arc::clone(layers), reply));
        let outcome = outcome.recv().map_err(|_| self.1.ending())?;
        outcome.map_err(|error| Fault::Failed(error.to_string()))
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        let _ = self.0.send(Message::Closed);
    }
}
