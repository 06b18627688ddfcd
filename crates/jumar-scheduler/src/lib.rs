//! Decides which tokens run next and where their keys and values live. Internal to jumar.
//!
//! A sequence has tokens *known* and tokens *computed*, and each step spends a budget on the gaps.
//! A prompt is a wide gap and a decode is a gap of one, so chunked prefill and mixed batches need
//! no code of their own, and a draft only lengthens a chunk. Nothing here has a clock, a thread or
//! any I/O.

mod blocks;
mod policy;
mod scheduler;
mod sequence;

pub use policy::{Order, Policy, StageWeights};
pub use scheduler::{Batch, Chunk, Limits, Scheduler, SequenceId};
pub use sequence::{Mark, Prompt, Sequence};
