//! Runs one model on several ranks. Internal to jumar.
//!
//! To the engine, all the ranks are one [`Backend`](jumar_graph::Backend). Rank 0 runs on the
//! engine's thread: it sends each step to the others, runs its own share of the graph, and has the
//! outputs. The others are [`Threads`] of this process, or the processes of an MPI [`World`].
//!
//! Sums across ranks go in rank order, so the bits depend on the number of ranks and on nothing
//! else about them.

mod backoff;
mod cpu_set;
mod footprint;
mod link;
mod mpi;
mod peers;
mod rank;
mod threads;
mod wire;

pub use cpu_set::CpuSet;
pub use mpi::{Fingerprint, Launched, Member, World};
pub use threads::Threads;
