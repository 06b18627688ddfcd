//! The step loop: schedule, run, sample, emit. Internal to jumar.
//!
//! A [`Plan`] says what a model will need before anything is read. [`Engine::start`] then loads
//! it and gives each replica a thread, with a program and a scheduler. Requests are checked,
//! tokenized and decoded on other threads, so that these see only work that can run.

pub mod accuracy;
mod budget;
mod engine;
mod event;
mod intake;
mod plan;
mod replicas;
mod request;
mod settings;
mod status;
mod step;

pub use jumar_grammar::OutputFormat;
pub use jumar_models::vision::{Edges, MediaIo, MediaOptions};
pub use jumar_scheduler::{Order, Policy, StageWeights};

pub use crate::budget::{Budget, JSON_VALUE_COST, Lease, Pool, PoolSize};
pub use crate::engine::{Engine, Generation, Text};
pub use crate::event::{Event, Fault, Finish, Limit, Logprobs, News, PromptSize, Refusal, Turn};
pub use crate::intake::{MAX_CHOICES, MAX_LOGPROBS, MAX_N, MAX_STOPS};
pub use crate::plan::{Bytes, DevicePlan, HostMemory, Part, Plan, Planned, Shortage, host_memory};
pub use crate::request::{
    Attachment, Calling, Constraint, Prompt, Request, Sampling, Stopping, Thinking, ToolChoice,
};
pub use crate::settings::{CacheSize, MediaRules, Settings, Speculation, Swap, Truncation};
pub use crate::status::Stats;
