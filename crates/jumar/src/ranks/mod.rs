//! Each replica's backend, from those of its ranks.

mod experts;
mod facts;
mod job;
pub mod numa;
mod seat;
mod table;

use anyhow::Result;
use jumar_config::{Config, Parallel};
use jumar_engine::Speculation;
use jumar_graph::{Backend, Share};
use jumar_models::Model;
use jumar_ranks::{CpuSet, Divided, Pipeline, Threads};

use self::job::Rank;
pub use self::job::{conclude, host_memory, lead_or_follow};
pub use self::seat::on_one_host;
use crate::device::{self, Placement};

/// One backend for each replica. A plan that does not fit calls this several times.
pub fn backends(config: &Config, model: &Model) -> Result<Vec<Box<dyn Backend>>> {
    config.parallel.check_family(model.family)?;
    if let Some(rank) = Rank::get() {
        return Ok(vec![rank.backend(config, model)?]);
    }
    let (parallel, compute) = (&config.parallel, &config.compute);
    let (ranks, replicas) = (count(parallel), parallel.replicas);
    let first = first_placement(config)?;
    if ranks == 1 && replicas == 1 && !numa::spans_nodes(compute) {
        return Ok(vec![device::backend(compute, first, model)?]);
    }
    let (cpu_sets, all) = (CpuSet::allowed().divide(replicas * ranks), device::threads(compute));
    let rank = |replica: usize, rank: usize| {
        let index = replica * ranks + rank;
        let dealt = (all / cpu_sets.len() + usize::from(index < all % cpu_sets.len())).max(1);
        let room = cpu_sets[index].cpus().filter(|_| compute.threads.is_none());
        let threads = room.map_or(dealt, |cpus| cpus.min(dealt));
        let backend =
            device::backend(compute, Placement { replica, rank, threads, ..first }, model)?;
        Ok((divided(config, backend, replica), cpu_sets[index].clone()))
    };
    let (mesh, partition) = (first.share.mesh, &parallel.partition);
    let replica = |replica| {
        let stage = |stage: usize| {
            let numbers = stage * mesh.ranks()..(stage + 1) * mesh.ranks();
            let ranks = numbers.map(|number| rank(replica, number)).collect::<Result<_>>()?;
            Ok(Box::new(Threads { ranks, mesh }) as Box<dyn Backend>)
        };
        if partition.stages() == 1 {
            return stage(0);
        }
        let stages = (0..partition.stages()).map(stage).collect::<Result<_>>()?;
        Ok(Box::new(Pipeline { stages, partition: partition.clone() }))
    };
    (0..replicas).map(replica).collect()
}

/// That of the first rank, with all the threads.
fn first_placement(config: &Config) -> Result<Placement> {
    let (parallel, ranks) = (&config.parallel, count(&config.parallel));
    let share = Share { rank: 0, mesh: parallel.mesh(ranks / parallel.partition.stages())? };
    Ok(Placement {
        ranks,
        share,
        memory_share: config.memory.share,
        ..Placement::alone(&config.compute)
    })
}

/// A rank's `backend`, made fit for any split. Only the first `replica` writes files of counts.
fn divided(config: &Config, backend: Box<dyn Backend>, replica: usize) -> Box<dyn Backend> {
    let splits = &config.parallel.splits;
    let usual = config.speculates_by_default.then_some(Speculation::AUTO);
    Box::new(Divided {
        backend,
        balancing: splits.balancing.clone(),
        decode_rows: 1 + config
            .engine
            .speculation
            .or(usual)
            .map_or(0, |speculation| speculation.tokens),
        observer: experts::observer(splits).filter(|_| replica == 0),
    })
}

/// Whether this process is one of several ranks.
pub fn is_job() -> bool {
    Rank::get().is_some()
}

/// The ranks of a replica, in this process or in others.
pub fn count(parallel: &Parallel) -> usize {
    let each = parallel.ranks.unwrap_or(parallel.splits.groups());
    Rank::get().map_or(each * parallel.partition.stages(), Rank::ranks)
}
