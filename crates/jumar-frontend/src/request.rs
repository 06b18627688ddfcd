//! The one request type that every protocol translates to. Nothing here has been checked yet.

use jumar_engine::Logprobs;
use jumar_grammar::OutputFormat;
use jumar_models::MediaOptions;
use jumar_text::Chat;
use serde_json::Value;

use crate::handover::Handover;

/// The most alternatives that logprobs can list.
pub const MAX_LOGPROBS: usize = Logprobs::MAX_TOP;
/// The most answers in one request.
pub const MAX_CHOICES: usize = 2048;
/// The most stop strings, and the most stop tokens.
pub const MAX_STOPS: usize = 256;
/// The most tools in a chat.
pub const MAX_TOOLS: usize = 1024;
/// The longest name of a tool.
pub const MAX_NAME_BYTES: usize = 256;

/// What a client asks for.
#[derive(Clone, Debug)]
pub struct Request {
    /// Each prompt is answered `n` times. Answer `j` of prompt `i` is choice `i * n + j`.
    pub prompts: Vec<Prompt>,
    /// Answers for each prompt.
    pub n: usize,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// When an answer ends.
    pub stopping: Stopping,
    /// Leave special tokens out of the text.
    pub skip_special_tokens: bool,
    /// Report each generated token's logprob, and this many of the likeliest alternatives.
    pub logprobs: Option<usize>,
    /// Report the logprob of each token of the prompt, and this many alternatives.
    pub prompt_logprobs: Option<usize>,
    /// From 1, which goes first, to 9; by default 5. It counts only under
    /// [`Order::Priority`](jumar_engine::Order).
    pub priority: u8,
    /// Keep only this many tokens, at the end of each prompt.
    pub truncate: Option<usize>,
    /// Only requests with the same salt share blocks of the prefix cache. It is a digest of all
    /// that sets the client apart.
    pub cache_salt: Option<[u8; 32]>,
    /// The name of the LoRA adapter that is to answer, if not the base model.
    pub adapter: Option<String>,
    /// Memory that the reply needs for repeating the prompts, which their tokens do not show.
    pub echo_bytes: u64,
    /// The form that each answer must take, after any thinking.
    pub constraint: Option<Constraint>,
    /// How a chat's tools may be called.
    pub calling: Calling,
    /// What becomes of the thinking in an answer to a chat.
    pub thinking: Thinking,
    /// Set if another server does the other half of it.
    pub handover: Option<Handover>,
}

/// The form that an answer must take.
#[derive(Clone, Debug)]
pub struct Constraint {
    /// The form.
    pub shape: OutputFormat,
    /// The request field that a refusal should name.
    pub field: String,
}

/// How a chat's tools may be called. To forbid calls, leave the tools out.
#[derive(Clone, Debug)]
pub struct Calling {
    /// Whether there must be a call.
    pub choice: ToolChoice,
    /// An answer may make several.
    pub parallel: bool,
    /// Tools that may be called besides the chat's own, though its template is not given them.
    /// The messages themselves describe these.
    pub unlisted: Vec<Value>,
    /// The names of tools that may be called no longer, though the prompt still describes them.
    pub withdrawn: Vec<String>,
}

/// Whether an answer must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It makes calls, and says nothing else.
    Required,
    /// It makes one call, of this tool.
    Named(String),
}

/// What becomes of the thinking, if the model thinks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Thinking {
    /// Report it apart from the text, unless the server's settings forbid that. It always is under
    /// a grammar.
    pub split: bool,
    /// Keep it out of the text, whatever the settings say.
    pub hidden: bool,
    /// After this many tokens it is closed, and the answer begins.
    pub budget: Option<u64>,
}

/// What the model continues.
#[derive(Clone, Debug)]
pub enum Prompt {
    /// Text, in which the spellings of special tokens are parsed.
    Text {
        /// The text.
        text: String,
        /// Let the tokenizer add its BOS, if it has one.
        add_special_tokens: bool,
    },
    /// Token ids.
    Tokens(Vec<u32>),
    /// Messages for the chat template.
    Chat {
        /// The messages.
        chat: Chat,
        /// One for each image or video part of the messages, in their order.
        attachments: Vec<Attachment>,
    },
}

/// Where an image or a video is to be found.
#[derive(Clone, Debug)]
pub struct Attachment {
    /// A data URL, bare base64, an http(s) URL or a local path.
    pub url: String,
    /// The URLs of a video's frames, if it was sent as a list of pictures. `url` is then empty.
    pub frames: Vec<String>,
    /// The request field that a refusal should name.
    pub field: String,
    /// Limits on its size. Those left open come from the server's settings, then the model's.
    pub options: MediaOptions,
}

/// How tokens are chosen. What is `None` comes from the model's `generation_config.json`.
#[derive(Clone, Debug, Default)]
pub struct Sampling {
    /// False is greedy. True samples even if the model's own default is greedy.
    pub do_sample: Option<bool>,
    /// MindIE's rule for when `do_sample` is not given: sample if `temperature`, `top_k` or `top_p`
    /// is, or if the model asks for it. By vLLM's rule, sample unless the model asks not to.
    pub greedy_unless_asked: bool,
    /// Divides the logits; 0 is greedy.
    pub temperature: Option<f32>,
    /// Keep this many tokens; 0 and -1 keep all.
    pub top_k: Option<i64>,
    /// Keep the likeliest tokens until they have this share of the probability.
    pub top_p: Option<f32>,
    /// Keep the tokens that are at least this likely, relative to the likeliest.
    pub min_p: Option<f32>,
    /// Shrinks the logits of tokens in the prompt or the answer.
    pub repetition_penalty: Option<f32>,
    /// Subtracted once from the logits of tokens in the answer.
    pub presence_penalty: Option<f32>,
    /// Subtracted for each time that a token is in the answer.
    pub frequency_penalty: Option<f32>,
    /// Added to the logits of these tokens.
    pub logit_bias: Vec<(u32, f32)>,
    /// Makes a sampled answer repeatable.
    pub seed: Option<u64>,
}

/// When an answer ends.
#[derive(Clone, Debug, Default)]
pub struct Stopping {
    /// At this length, or when the context is full if that comes first. With 0, only the prompt
    /// is read, which serves to score it.
    pub max_tokens: Option<u64>,
    /// Not before this length, except when the context is full.
    pub min_tokens: u64,
    /// At any of these strings.
    pub strings: Vec<String>,
    /// At any of these tokens.
    pub tokens: Vec<u32>,
    /// Keep the string or token that ended it in the text.
    pub include_stop: bool,
    /// Go on past the model's own end tokens, unless the answer follows a grammar.
    pub ignore_eos: bool,
}

impl Prompt {
    pub(crate) fn chat(&self) -> Option<&Chat> {
        if let Self::Chat { chat, .. } = self { Some(chat) } else { None }
    }

    pub(crate) fn has_attachments(&self) -> bool {
        matches!(self, Self::Chat { attachments, .. } if !attachments.is_empty())
    }
}

impl Request {
    /// As `truncate`, keeps the longest end of the prompt that leaves room for `max_tokens`.
    pub const AS_MANY_AS_FIT: usize = usize::MAX;

    /// One answer to each of `prompts`, with the model's defaults.
    pub fn new(prompts: Vec<Prompt>) -> Self {
        Self {
            prompts,
            n: 1,
            sampling: Sampling::default(),
            stopping: Stopping::default(),
            skip_special_tokens: true,
            logprobs: None,
            prompt_logprobs: None,
            priority: 5,
            truncate: None,
            cache_salt: None,
            adapter: None,
            echo_bytes: 0,
            constraint: None,
            calling: Calling {
                choice: ToolChoice::Auto,
                parallel: true,
                unlisted: Vec::new(),
                withdrawn: Vec::new(),
            },
            thinking: Thinking::default(),
            handover: None,
        }
    }
}
