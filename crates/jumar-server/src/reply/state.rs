//! All that a protocol can see of a request in progress.

use std::borrow::Cow;
use std::sync::Arc;

use crate::answer::{Answer, BlockKind};
use crate::app::App;
use crate::call::Job;
use crate::error::{ApiError, Cause};
use crate::respond::LIGHT_BYTES;

/// A job, and its answers so far.
pub struct Reply {
    pub app: Arc<App>,
    pub job: Job,
    /// One for each choice.
    pub answers: Vec<Answer>,
    /// The memory that repeating the prompts takes, if the reply does that.
    echo_bytes: usize,
    /// The length of all the blocks of all the answers.
    text_bytes: usize,
    is_cancelled: bool,
}

impl Reply {
    pub(super) fn new(app: Arc<App>, job: Job, echo_bytes: usize) -> Self {
        let answers = (0..job.choices()).map(|_| Answer::default()).collect();
        Self { app, job, answers, echo_bytes, text_bytes: 0, is_cancelled: false }
    }

    /// The text that a frame carries: what is new, or under `fullTextEnabled` all of it so far.
    pub fn streamed_text(&self, choice: usize) -> Cow<'_, str> {
        let answer = &self.answers[choice];
        if self.app.settings.full_text { answer.text() } else { answer.new_text(BlockKind::Text) }
    }

    /// Waits for an answer to change, and gives its choice, or `None` when all have ended. A
    /// cancellation is an error, or else one change that ends every answer.
    pub(super) async fn advance(
        &mut self,
        answers_when_cancelled: bool,
    ) -> Result<Option<usize>, ApiError> {
        if self.is_cancelled {
            return Ok(None);
        }
        match self.job.next().await {
            Ok(Some(event)) => {
                let choice = event.choice;
                self.text_bytes += self.answers[choice].add(event);
                Ok(Some(choice))
            }
            Ok(None) => Ok(None),
            Err(error) if answers_when_cancelled && error.cause == Some(Cause::Cancelled) => {
                self.is_cancelled = true;
                for answer in &mut self.answers {
                    answer.is_cancelled = answer.finish.is_none();
                }
                Ok(self.answers.iter().position(|answer| answer.is_cancelled))
            }
            Err(error) => Err(error),
        }
    }

    /// Whether writing the whole reply would hold up the other streams.
    pub(super) fn is_heavy(&self) -> bool {
        self.echo_bytes + self.answers.iter().map(Answer::new_bytes).sum::<usize>() > LIGHT_BYTES
    }

    /// Whether writing what is new in `choice` could hold up the other streams.
    pub(super) fn is_change_heavy(&self, choice: usize) -> bool {
        let answer = &self.answers[choice];
        // A first frame may repeat the prompt, and a last one all the text as well.
        let repeated = match answer.has_ended() || self.app.settings.full_text {
            true => self.echo_bytes + self.text_bytes,
            false if answer.is_new() => self.echo_bytes,
            false => 0,
        };
        repeated + answer.new_bytes() > LIGHT_BYTES
    }
}
