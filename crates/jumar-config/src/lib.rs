//! Turns flags, environment variables and MindIE's or vLLM's file into one [`Config`]. Internal
//! to jumar.
//!
//! A config starts from the defaults, or from MindIE's file. The environment and then the flags
//! override it, each changing only what it mentions. [`Origins`] records which of them set a value,
//! so that a message can call the setting what the operator called it.
//!
//! This crate reads only the files that a config names. It loads no library and does not examine the
//! machine: the caller hands in the [`Environment`], and later the facts about the [`Host`].

mod config;
mod environment;
mod flags;
mod mindie;
mod origins;

pub use self::config::{
    CacheDtype, Chat, Compute, Config, Console, Device, Dtype, Host, KernelSet, KvTransfer, Links,
    Listen, Log, LogFormat, Memory, Notes, Parallel, PoolingModel, Quantization, Rotation, Source,
    Splits,
};
pub use self::environment::Environment;
pub use self::flags::{
    BatchFlags, CommandLine, ComputeFlags, EngineFlags, ServeFlags, SourceFlags,
};
pub use self::origins::{Origin, Origins};
