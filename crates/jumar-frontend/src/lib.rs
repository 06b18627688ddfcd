//! Turns requests into tokens, and tokens into text, thinking and tool calls. Internal to jumar.
//!
//! An [`EngineClient`] checks a [`Request`], renders and tokenizes its prompts, decodes their
//! pictures and compiles any grammar, all within the [`Budget`] that the memory plan gives to
//! requests. So the engine sees only work that can run. The answers come back as [`Event`]s.

mod admission;
mod budget;
mod client;
mod event;
mod generation;
mod handover;
mod input;
mod output;
mod plan;
mod pooling;
mod refusal;
mod request;
mod settings;
mod tokenizer;

pub use jumar_engine::{
    Adapter, AdapterError, Adapters, BlockStore, Bytes, Fault, Logprobs, Plan, Stats, StepStats,
    StoreStats, TenantId, Ticket, Tier,
};
pub use jumar_grammar::OutputFormat;
pub use jumar_models::vision::{Edges, MediaIo, MediaOptions};

pub use crate::budget::{Budget, JSON_VALUE_COST, Lease, MemoryPool, PoolSize, PoolUsage};
pub use crate::client::EngineClient;
pub use crate::event::{Event, EventKind, Finish};
pub use crate::generation::Generation;
pub use crate::handover::Handover;
pub use crate::plan::Planned;
pub use crate::pooling::{
    Cut, MAX_INPUTS, PendingResults, PoolingInputs, PoolingRequest, Results, Task,
};
pub use crate::refusal::{Limit, PromptSize, Refusal};
pub use crate::request::{
    Attachment, Calling, Constraint, MAX_CHOICES, MAX_LOGPROBS, MAX_NAME_BYTES, MAX_STOPS,
    MAX_TOOLS, Prompt, Request, Sampling, Stopping, Thinking, ToolChoice,
};
pub use crate::settings::{MediaRules, RequestSettings, Settings, Truncation};
pub use crate::tokenizer::ChatTokenizer;
