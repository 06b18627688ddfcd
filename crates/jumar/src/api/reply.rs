//! What comes back.

use std::sync::mpsc::Receiver;

use jumar_frontend::{Event, EventKind, Fault};
use tokio::task::JoinHandle;

use super::{Error, Model};

/// A whole answer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Reply {
    /// What the model wrote.
    pub text: String,
    /// Why it ends there.
    pub finish: Finish,
    /// The length of the prompt, with its template and its pictures.
    pub prompt_tokens: usize,
    /// The length of the answer.
    pub completion_tokens: usize,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it, or a stop string did.
    Stop,
    /// It reached `max_tokens`, or the end of the context.
    Length,
}

/// A further part of an answer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// Whole characters, and never the start of a stop string.
    pub text: String,
}

/// An answer that is being written, as an iterator of [`Piece`]s. Dropping it stops the work.
#[derive(Debug)]
#[must_use]
pub struct Stream {
    events: Receiver<Result<Event, Fault>>,
    so_far: Reply,
    ended: Option<Result<(), Error>>,
    task: JoinHandle<()>,
    /// Its runtime runs the task.
    _model: Model,
}

impl Stream {
    pub(super) fn new(
        model: Model,
        task: JoinHandle<()>,
        events: Receiver<Result<Event, Fault>>,
        prompt_tokens: usize,
    ) -> Self {
        let so_far = Reply {
            text: String::new(),
            finish: Finish::Stop,
            prompt_tokens,
            completion_tokens: 0,
        };
        Self { events, so_far, ended: None, task, _model: model }
    }

    /// Waits for the rest, and gives the whole answer, with the pieces that were already taken.
    pub fn finish(mut self) -> Result<Reply, Error> {
        self.by_ref().for_each(drop);
        self.ended.take().transpose()?;
        Ok(self.so_far.clone())
    }

    /// Takes in an event, and gives the text that it adds.
    fn record(&mut self, event: Event) -> String {
        self.ended = event.finish.as_ref().map(|_| Ok(()));
        if event.finish == Some(jumar_frontend::Finish::Length) {
            self.so_far.finish = Finish::Length;
        }
        let EventKind::Token { text, .. } = event.kind else { return String::new() };
        self.so_far.completion_tokens += 1;
        self.so_far.text += &text;
        text
    }
}

impl Iterator for Stream {
    type Item = Result<Piece, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ended.is_none() {
            match self.events.recv().unwrap_or(Err(Fault::Stopped)).map(|event| self.record(event))
            {
                Ok(text) if text.is_empty() => {}
                Ok(text) => return Some(Ok(Piece { text })),
                Err(fault) => {
                    let error = Error::Failed(fault.to_string());
                    self.ended = Some(Err(error.clone()));
                    return Some(Err(error));
                }
            }
        }
        None
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.task.abort();
    }
}
