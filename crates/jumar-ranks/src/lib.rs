//! Runs one model on several ranks. Internal to jumar.
//!
//! To the engine, all the ranks are one [`Backend`](jumar_graph::Backend). Rank 0 runs on the
//! engine's thread: it sends each step to the others, runs its own share of the graph, and has the
//! outputs. The others are [`Threads`] of this process, or the processes of a [`World`]. A [`Pipeline`]
//! puts several such backends in a row, each with some of the layers.
//!
//! Sums across ranks go in rank order, so the bits depend on the number of ranks and on nothing
//! else about them.

mod backoff;
mod blocks;
mod cpu_set;
mod divided;
mod footprint;
mod job;
mod link;
mod peers;
mod pipeline;
mod rank;
mod threads;
mod wire;

pub use cpu_set::CpuSet;
pub use divided::{Divided, Event, Observer};
pub use job::{Fingerprint, Launched, Member, Seat, Venue, World, child_rank};
pub use pipeline::Pipeline;
pub use threads::Threads;
