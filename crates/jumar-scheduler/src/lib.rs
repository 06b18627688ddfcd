//! Decides which tokens run next and where their past is kept. Internal to jumar.
//!
//! A sequence has tokens *known* and tokens *computed*, and each step spends a budget on the gaps.
//! A prompt is a wide gap and a decode is a gap of one, so chunked prefill and mixed batches need
//! no code of their own, and a draft only lengthens a chunk. Nothing here has a clock, a thread or
//! any I/O: a time is a `Duration` since whatever moment the caller likes.
//!
//! A step may be planned while earlier ones are still in flight. Their chunks count as computed, and
//! the tokens that they will choose as *promised*, until [`Scheduler::advance`] says how they went.
//!
//! A *place* is one of the `max_sequences` seats for running sequences (`--max-num-seqs`). A *slot*
//! is a block of the state pool. To *read* a prompt is to prefill it.

mod admission;
mod blocks;
mod cache;
mod chunks;
mod fair_share;
mod groups;
mod limits;
mod policy;
mod preemption;
mod queue;
mod router;
mod scheduler;
mod sequence;
mod swap;
mod tiers;

pub use limits::{Limits, Lookahead};
pub use policy::{Order, Policy, StageWeights};
pub use router::Router;
pub use scheduler::{Batch, Chunk, Scheduler, SequenceId};
pub use sequence::{MediaSpan, Prompt, Sequence, TenantId};
pub use tiers::{BlockKey, Load};
