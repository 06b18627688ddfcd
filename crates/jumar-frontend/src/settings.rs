//! What the operator decides about requests.

use jumar_engine::{Bytes, EngineSettings, Resources};
use jumar_media::Access;

use crate::request::MAX_LOGPROBS;

/// All that it takes to plan and start a model.
#[derive(Clone, Debug)]
pub struct Settings {
    /// How sequences are scheduled.
    pub engine: EngineSettings,
    /// What the machine provides.
    pub resources: Resources,
    /// What a request may ask for.
    pub requests: RequestSettings,
}

/// Limits on requests, and their defaults. Fields that have a flag are named after it.
#[derive(Clone, Debug)]
pub struct RequestSettings {
    /// The longest prompt, if that is less than the context allows.
    pub max_input_tokens: Option<usize>,
    /// What becomes of a longer one.
    pub truncation: Truncation,
    /// The longest answer. A request for more is capped, not refused.
    pub max_output_tokens: Option<usize>,
    /// The most answers to one prompt.
    pub max_n: usize,
    /// The most alternatives that logprobs may list, up to [`MAX_LOGPROBS`].
    pub max_logprobs: usize,
    /// The most prompts that are tokenized at once, however short.
    pub tokenizers: usize,
    /// Starts the series from which requests without a seed are given theirs.
    pub seed: Option<u64>,
    /// Take sampling defaults from `generation_config.json`. Its end tokens count either way.
    pub use_generation_config: bool,
    /// Requests that may wait beyond those that can run. By default 256, or four times
    /// their number if that is more.
    pub max_waiting_requests: Option<usize>,
    /// Room is planned for a request body of this size, however little memory there is.
    pub body_room: Bytes,
    /// Room is planned for this much that the server holds apart from any request.
    pub server_room: Bytes,
    /// What requests may attach.
    pub media: MediaRules,
}

/// What becomes of a prompt that is too long. A cut through a picture is always refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Truncation {
    /// It is refused.
    #[default]
    Refuse,
    /// Its end is cut off, after the chat template has been applied.
    KeepFirst,
    /// Its start is cut off.
    KeepLast,
}

/// What requests may attach, and from where.
#[derive(Clone, Debug)]
pub struct MediaRules {
    /// The folder and the hosts that may be read.
    pub access: Access,
    /// Images in a prompt.
    pub images: usize,
    /// Videos in a prompt.
    pub videos: usize,
    /// Memory for pictures that are being fetched, being decoded or waiting. By default it follows
    /// the memory limit.
    pub memory: Option<Bytes>,
}

impl Settings {
    /// The defaults, under `memory_limit`.
    pub fn new(memory_limit: Bytes) -> Self {
        let (engine, requests) = Default::default();
        Self { engine, resources: Resources::new(memory_limit), requests }
    }

    /// Requests that may wait beyond those that can run.
    pub(crate) fn queue(&self) -> usize {
        self.requests.max_waiting_requests.unwrap_or(256.max(4 * self.slots()))
    }

    /// Sequences that run at once, in all replicas together.
    pub(crate) fn slots(&self) -> usize {
        self.engine.max_num_seqs * self.resources.replicas * self.resources.groups
    }
}

impl Default for RequestSettings {
    fn default() -> Self {
        Self {
            max_input_tokens: None,
            truncation: Truncation::Refuse,
            max_output_tokens: None,
            max_n: 128,
            max_logprobs: MAX_LOGPROBS,
            tokenizers: 8,
            seed: None,
            use_generation_config: true,
            max_waiting_requests: None,
            body_room: Bytes(0),
            server_room: Bytes(0),
            media: MediaRules { access: Access::default(), images: 256, videos: 16, memory: None },
        }
    }
}
