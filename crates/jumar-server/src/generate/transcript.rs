//! All that a job has produced so far.

use std::time::{Duration, Instant};

use jumar_engine::{Event, Finish, Logprobs, News, Turn};
use serde::Serialize;
use utoipa::ToSchema;

use crate::Dialect;
use crate::error::{ApiError, Cause};
use crate::job::Job;

pub struct Transcript {
    pub job: Job,
    pub answers: Vec<Answer>,
    /// The choice that has the latest news.
    pub latest: usize,
    /// The prompt's text, if the reply repeats it.
    echo: String,
    last_token: Instant,
    /// How long the latest token took.
    pause: Duration,
}

#[derive(Default)]
pub struct Answer {
    pub text: String,
    pub tokens: Vec<Token>,
    /// Those of the prompt, from its second token on.
    pub prompt_logprobs: Vec<Logprobs>,
    pub finish: Option<FinishReason>,
    /// How many bytes of text and how many tokens came before the latest news.
    old: (usize, usize),
}

pub struct Token {
    pub id: u32,
    pub turn: Turn,
    pub logprobs: Option<Box<Logprobs>>,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    EosToken,
    Length,
    /// A stop string, or `stopInfer`.
    StopSequence,
}

/// How long a token took, in whole milliseconds. The first token has one time, others the other.
#[derive(Serialize)]
pub struct Timing {
    prefill_time: Option<u128>,
    decode_time: Option<u128>,
}

impl Transcript {
    pub fn new(job: Job, echo: String) -> Self {
        Self {
            answers: (0..job.choices()).map(|_| Answer::default()).collect(),
            latest: 0,
            echo,
            last_token: job.record.arrived,
            pause: Duration::ZERO,
            job,
        }
    }

    /// Waits for a token or a finish. False when all has been said.
    pub async fn advance(&mut self) -> Result<bool, ApiError> {
        for answer in &mut self.answers {
            answer.old = (answer.text.len(), answer.tokens.len());
        }
        while self.answers.iter().any(|answer| answer.finish.is_none()) {
            match self.job.next().await {
                Ok(Some(event)) => {
                    if self.add(event) {
                        return Ok(true);
                    }
                }
                Ok(None) => break,
                // Whoever asked for that still wants the text so far.
                Err(error) if error.cause == Some(Cause::Cancelled) => {
                    for answer in &mut self.answers {
                        answer.finish.get_or_insert(FinishReason::StopSequence);
                    }
                    return Ok(true);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(false)
    }

    /// True if `event` is worth telling.
    fn add(&mut self, event: Event) -> bool {
        let answer = &mut self.answers[event.choice];
        self.latest = event.choice;
        answer.finish = event.finish.map(|finish| match finish {
            Finish::Eos => FinishReason::EosToken,
            Finish::Length => FinishReason::Length,
            Finish::StopToken(_) | Finish::StopString(_) => FinishReason::StopSequence,
        });
        match event.news {
            News::Prompt { logprobs, .. } => {
                answer.prompt_logprobs = logprobs;
                answer.finish.is_some()
            }
            News::Token { id, text, logprobs, .. } => {
                answer.text.push_str(&text);
                answer.tokens.push(Token { id, turn: event.turn, logprobs });
                self.pause = std::mem::replace(&mut self.last_token, Instant::now()).elapsed();
                true
            }
        }
    }

    /// The answer that has the latest news, which for most protocols is the only one.
    pub fn answer(&self) -> &Answer {
        &self.answers[self.latest]
    }

    /// The text that a whole reply would have.
    pub fn bytes(&self) -> usize {
        self.answers.iter().map(|answer| self.echo.len() + answer.text.len()).sum()
    }

    pub fn dialect(&self) -> Dialect {
        self.job.app.settings.dialect
    }

    pub fn prompt(&self) -> &[u32] {
        self.job.prompt(0).1
    }

    /// The text of `answer` that an event should carry.
    pub fn piece<'a>(&self, answer: &'a Answer) -> &'a str {
        if self.job.app.settings.full_text { &answer.text } else { &answer.text[answer.old.0..] }
    }

    /// The prompt's text and then `answer`'s. MindIE's clients cut a space off with the prompt.
    pub fn after_prompt(&self, answer: &Answer) -> String {
        let gap = if self.dialect() == Dialect::Mindie { " " } else { "" };
        [self.echo.as_str(), gap, &answer.text].concat()
    }

    pub fn timing(&self) -> Timing {
        let (is_first, millis) = (self.answer().old.1 == 0, self.pause.as_millis());
        Timing {
            prefill_time: is_first.then_some(millis),
            decode_time: (!is_first).then_some(millis),
        }
    }
}

impl Answer {
    /// The token that came with the latest news. A cancellation comes without one.
    pub fn new_token(&self) -> Option<&Token> {
        self.tokens.get(self.old.1)
    }

    pub fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.id).collect()
    }

    /// The id of the new token as MindIE's streams give it: in a list.
    pub fn new_ids(&self) -> &[u32] {
        self.new_token().map_or(&[], |token| std::slice::from_ref(&token.id))
    }
}
