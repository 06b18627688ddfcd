//! Each replica's backend, from those of its ranks.

mod facts;
mod job;
mod table;

use anyhow::Result;
use jumar_graph::{Backend, Share};
use jumar_models::Model;
use jumar_ranks::{CpuSet, Threads};

use self::job::Rank;
pub use self::job::{conclude, host_memory, lead_or_follow};
use crate::device::{self, Place};
use crate::settings::{Settings, Split};

/// One backend for each replica. A plan that does not fit calls this several times.
pub fn backends(settings: &Settings, model: &Model) -> Result<Vec<Box<dyn Backend>>> {
    if let Some(rank) = Rank::get() {
        return Ok(vec![rank.backend(settings, model)?]);
    }
    let (split, compute) = (&settings.split, &settings.compute);
    let (ranks, replicas) = (count(split), split.replicas);
    let first = first_place(settings, ranks);
    if ranks == 1 && replicas == 1 {
        return Ok(vec![device::backend(compute, first, model)?]);
    }
    let (cpu_sets, all) = (CpuSet::allowed().divide(replicas * ranks), compute.threads());
    let rank = |replica: usize, rank: usize| {
        let index = replica * ranks + rank;
        let dealt = (all / cpu_sets.len() + usize::from(index < all % cpu_sets.len())).max(1);
        let room = cpu_sets[index].cpus().filter(|_| compute.threads.is_none());
        let threads = room.map_or(dealt, |cpus| cpus.min(dealt));
        let backend = device::backend(compute, Place { replica, rank, threads, ..first }, model)?;
        Ok((backend, cpu_sets[index].clone()))
    };
    let replica = |replica| {
        let expert_groups = expert_groups(split, ranks);
        let ranks = (0..ranks).map(|number| rank(replica, number)).collect::<Result<_>>()?;
        Ok(Box::new(Threads { ranks, expert_groups }) as Box<dyn Backend>)
    };
    (0..replicas).map(replica).collect()
}

/// That of the first of `ranks`, with all the threads.
fn first_place(settings: &Settings, ranks: usize) -> Place {
    let share = Share { rank: 0, ranks, expert_groups: expert_groups(&settings.split, ranks) };
    Place { ranks, share, memory_share: settings.memory.share, ..Place::alone(&settings.compute) }
}

/// The ranks of a replica, in this process or in others.
pub fn count(split: &Split) -> usize {
    Rank::get().map_or(split.ranks.unwrap_or(1), Rank::ranks)
}

fn expert_groups(split: &Split, ranks: usize) -> usize {
    if split.expert_parallel { ranks } else { 1 }
}
