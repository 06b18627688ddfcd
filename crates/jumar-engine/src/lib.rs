//! The step loop: schedule, run, sample, emit. Internal to jumar.
//!
//! A [`Plan`] says what a model will need before anything is read. [`Engine::start`] then loads
//! it and gives one thread the program and the scheduler. Requests are checked, tokenized and
//! decoded on other threads, so that this one sees only work that can run.

pub mod accuracy;
mod budget;
mod engine;
mod event;
mod intake;
mod plan;
mod request;
mod sampling;
mod settings;
mod status;
mod step;

pub use jumar_models::vision::{Edges, MediaOptions};

pub use crate::budget::Lease;
pub use crate::engine::{Engine, Generation, Text};
pub use crate::event::{Event, Fault, Finish, Logprobs, News, Refusal};
pub use crate::intake::{MAX_CHOICES, MAX_LOGPROBS, MAX_N};
pub use crate::plan::{Bytes, Part, Plan, Planned, SIDE_CONNECTIONS, host_memory};
pub use crate::request::{Attachment, Prompt, Request, Sampling, Stopping};
pub use crate::settings::{CacheSize, MediaRules, Settings, Speculation};
pub use crate::status::Stats;
