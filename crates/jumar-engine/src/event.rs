//! The one stream of events that every protocol translates from, and the ways it can fail.

use std::time::Duration;

use jumar_text::CallDelta;

/// News of one choice. Its first event is `Prompt`, and its last is the one with a finish.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// Which answer; see [`Request::prompts`](crate::Request::prompts).
    pub choice: usize,
    /// What happened.
    pub news: News,
    /// Why the answer ends here, if it does.
    pub finish: Option<Finish>,
    /// The step that it came from. This depends on the load, unlike the rest.
    pub turn: Turn,
}

/// A choice's turn in a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Turn {
    /// Sequences in that step.
    pub batch_size: u32,
    /// Microseconds that it spent outside any step since its last token, or since it was queued.
    pub queue_micros: u32,
}

/// What happened to a choice.
#[derive(Clone, Debug, PartialEq)]
pub enum News {
    /// The prompt has been read.
    Prompt {
        /// How many of its tokens came from the prefix cache.
        cached_tokens: usize,
        /// If they were asked for, those of each token after the first.
        logprobs: Vec<Logprobs>,
    },
    /// A token was generated.
    Token {
        /// Its id.
        id: u32,
        /// The text that can now be shown. It is empty while a character is incomplete or a stop
        /// string may be beginning.
        text: String,
        /// If the token is part of the thinking, what can now be shown of that. It is empty where
        /// the thinking is left in `text`.
        reasoning: Option<String>,
        /// What it adds to the answer's tool calls.
        calls: Box<[CallDelta]>,
        /// If they were asked for.
        logprobs: Option<Box<Logprobs>>,
    },
}

/// What the model thought at one position, before penalties, biases and temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// The logprob of the token that stands there.
    pub logprob: f32,
    /// Its rank; the likeliest token has rank 1.
    pub rank: u32,
    /// The likeliest tokens and their logprobs, best first.
    pub top: Vec<(u32, f32)>,
}

/// Why an answer ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    /// One of the model's own end tokens, or a point beyond which the request allows nothing.
    Eos,
    /// One of the request's stop tokens.
    StopToken(u32),
    /// One of the request's stop strings.
    StopString(String),
    /// `max_tokens`, or the end of the context.
    Length,
}

/// Why a request was not started.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// A field has a value that cannot be served.
    #[error("{field}: {problem}")]
    Invalid {
        /// Its name in OpenAI's protocol, or an [`Attachment::field`](crate::Attachment::field).
        field: String,
        /// What is wrong with it.
        problem: String,
    },
    /// The model cannot take the prompt, for a reason other than its length.
    #[error("{field}: {problem}")]
    InvalidPrompt {
        /// `prompt` or `messages`.
        field: String,
        /// What is wrong with it.
        problem: String,
    },
    /// The prompt is too long.
    #[error("{field}: the prompt has {size}, but {limit}")]
    TooLong {
        /// `prompt` or `messages`.
        field: String,
        /// Its length, with images and video.
        size: PromptSize,
        /// The tighter of the limits on it.
        limit: Limit,
    },
    /// The queue is full. The same request may succeed later.
    #[error("{waiting} requests are waiting already (--max-waiting-requests); try again shortly")]
    Busy {
        /// The queue's limit.
        waiting: usize,
    },
    /// So many large requests are waiting that there is no memory for more. That too will pass.
    #[error("the memory for waiting requests is spent; try again shortly")]
    Crowded,
    /// The server cannot do it, through no fault of the request.
    #[error(transparent)]
    Fault(#[from] Fault),
}

/// How long a refused prompt is, as far as that was measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PromptSize {
    /// It was tokenized.
    #[error("{0} tokens")]
    Tokens(usize),
    /// A part of it has this many tokens already.
    #[error("at least {0} tokens")]
    AtLeast(usize),
    /// It has too much text to be worth tokenizing.
    #[error("{bytes} bytes of text (over the limit of {most})")]
    Text {
        /// The length of its text.
        bytes: usize,
        /// The longest text that is tokenized.
        most: usize,
    },
}

/// A limit on the length of a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Limit {
    /// The context, which must have room for an answer too.
    #[error("the context (--max-model-len) of {0} must hold it and the answer")]
    Context(usize),
    /// [`Settings::max_input_tokens`](crate::Settings::max_input_tokens).
    #[error("the limit (--max-input-tokens) is {0}")]
    Input(usize),
}

/// Why the server could not finish a request. It ends all the request's choices.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// Running this request failed. Others are not affected.
    #[error("{0}")]
    Failed(String),
    /// The request's grammar proved too costly to follow, or led nowhere.
    #[error("{field}: {problem}")]
    Grammar {
        /// The field that gave it.
        field: String,
        /// What went wrong.
        problem: String,
    },
    /// A step has been running for longer than the limit.
    #[error("the engine has made no progress for {} s (--step-timeout)", .0.as_secs_f32())]
    Stalled(Duration),
    /// The engine's thread has ended.
    #[error("the engine has stopped")]
    Stopped,
    /// A device or a rank is gone for good, and the engine has stopped for that reason.
    #[error("{0}")]
    Lost(String),
}

impl Limit {
    /// The most tokens in a prompt that is to be answered.
    pub fn tokens(self) -> usize {
        match self {
            Self::Context(context) => context - 1,
            Self::Input(tokens) => tokens,
        }
    }
}

impl Fault {
    /// Whether the engine will never serve again.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Stopped | Self::Lost(_))
    }
}

impl Refusal {
    pub(crate) fn invalid(field: impl ToString, problem: impl ToString) -> Self {
        Self::Invalid { field: field.to_string(), problem: problem.to_string() }
    }

    /// Says of an invalid field that it is the prompt.
    pub(crate) fn of_prompt(self) -> Self {
        match self {
            Self::Invalid { field, problem } => Self::InvalidPrompt { field, problem },
            other => other,
        }
    }
}
