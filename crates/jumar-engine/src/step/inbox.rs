//! How other threads reach a step loop.

use std::sync::mpsc::{Receiver, Sender, channel};

use super::choice::Choice;

pub enum Message {
    /// The answers to one request.
    Request(Vec<Choice>),
    /// A grammar's mask is ready, so a paused sequence may be able to go on.
    MaskReady,
    /// No more requests will come.
    Closed,
}

/// The way in for requests. When it is dropped, the loop finishes those that it has, and ends.
pub struct Inbox(Sender<Message>);

impl Inbox {
    pub(super) fn open() -> (Self, Receiver<Message>) {
        let (sender, messages) = channel();
        (Self(sender), messages)
    }

    /// A function that wakes the loop when a mask is ready.
    pub(super) fn mask_waker(&self) -> impl Fn() + Clone + Send + use<> {
        let sender = self.0.clone();
        move || _ = sender.send(Message::MaskReady)
    }

    /// False if the loop has ended.
    pub fn send(&self, choices: Vec<Choice>) -> bool {
        self.0.send(Message::Request(choices)).is_ok()
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        let _ = self.0.send(Message::Closed);
    }
}
