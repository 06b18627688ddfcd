//! The memory plan and the step loop: tokens in, tokens out. Internal to jumar.
//!
//! [`Plan::new`] says what a model will need before any weight is read. [`Engine::start`] then
//! loads it, and gives each replica a step loop with a program and a scheduler. The engine takes
//! only requests that have been checked and tokenized, and hands each token to the
//! [`OutputProcessor`] that came with the request. It knows nothing of text or of HTTP.

pub mod accuracy;
mod adapters;
mod bytes;
mod engine;
mod fault;
mod host_memory;
mod output;
mod plan;
mod pooling;
mod request;
mod settings;
mod status;
mod step;
mod store;
mod turns;

pub use jumar_scheduler::{Order, Policy, StageWeights, TenantId};
pub use jumar_store::{AllowedPeer, Folder, LinkSettings, Role, Room, StoreStats, Ticket, Tier};

pub use crate::adapters::{Adapter, AdapterError, Adapters};
pub use crate::bytes::Bytes;
pub use crate::engine::Engine;
pub use crate::fault::Fault;
pub use crate::host_memory::{HostMemory, code_size, host_memory};
pub use crate::output::{
    AllowedTokens, End, Logprobs, MaskWork, NextMask, OutputProcessor, PromptOutput, StepStats,
    TokenOutput,
};
pub use crate::plan::{CompiledModel, DevicePlan, Overhead, Part, Plan, Shortage};
pub use crate::pooling::{PoolingClient, PoolingOutput, PoolingRequest};
pub use crate::request::{
    Client, EngineRequest, GenerationParams, NewSequence, Picture, ProcessedPrompt,
};
pub use crate::settings::{
    CacheSize, EngineSettings, Lookup, OtherModels, Pace, Resources, Speculation, Swap,
};
pub use crate::status::{Stats, Status};
pub use crate::step::MASK_THREADS;
pub use crate::store::{BlockStore, Taker, Transfer};
