//! Where a rank stands, which decides its device and its threads.

use jumar_config::Compute;
use jumar_graph::Share;

use crate::process;

/// Where a rank stands among those of this process.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub replica: usize,
    /// Its number within the replica.
    pub rank: usize,
    /// The ranks that each replica has in this process.
    pub ranks: usize,
    /// Whether the others are processes of this host, and not threads of this process.
    pub is_process: bool,
    /// Its share of the threads.
    pub threads: usize,
    /// How the model is divided. One rank's part stands for any other's when a device is tried.
    pub share: Share,
    /// The most of a card's memory to take, if not all that is free.
    pub memory_share: Option<f64>,
}

impl Placement {
    /// That of the only rank.
    pub fn alone(compute: &Compute) -> Self {
        let (threads, share) = (threads(compute), Share::ALONE);
        Self {
            replica: 0,
            rank: 0,
            ranks: 1,
            is_process: false,
            threads,
            share,
            memory_share: None,
        }
    }
}

/// The threads for all ranks and replicas of this process together.
pub fn threads(compute: &Compute) -> usize {
    compute.threads.unwrap_or_else(process::cpus)
}
