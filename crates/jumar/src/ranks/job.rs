//! This process as one rank of a job.

use std::ops::ControlFlow;
use std::process::ExitCode;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use jumar_config::Config;
use jumar_engine::Bytes;
use jumar_graph::{Backend, Error, Setting};
use jumar_hub::Fetch;
use jumar_models::Model;
use jumar_ranks::{Launched, Member, Seat, Venue, World, child_rank};

use super::facts::{self, Fact};
use super::seat;
use crate::device::{self, Chosen, Placement};
use crate::output::{errln, notice};
use crate::{model, process};

/// A fault that all ranks share is for the first in each log to report. Any other waits this long
/// before it speaks, by when the job is over if that one had the same to say.
const TURN: Duration = Duration::from_secs(3);

/// The job belongs to the process, and so does this.
static RANK: OnceLock<Rank> = OnceLock::new();

pub struct Rank {
    job: &'static World,
    /// The host's CPUs, as counted before this rank moved to its share of them.
    cpus: usize,
    /// The card of each rank, if a rank table gave them.
    cards: Option<Vec<usize>>,
    /// Whether the other ranks' model has been checked, and if so, whether without its weights.
    checked: Mutex<Option<bool>>,
}

/// A command calls this before it has had any effect, and goes on only in the process
/// that is to do its work. Any other follows that one here, and breaks when the job is over.
pub fn lead_or_follow(config: &Config) -> Result<ControlFlow<()>> {
    let table = seat::table(config)?;
    let Some(seat) = seat::find(config, table.as_ref())? else {
        return Ok(ControlFlow::Continue(()));
    };
    let cards = table.map(|table| table.cards());
    check(config, &seat, cards.as_deref())?;
    let (cpus, job) = (process::cpus(), World::join(seat, facts::of_config(config))?);
    let rank = RANK.get_or_init(|| Rank { job, cpus, cards, checked: Mutex::default() });
    job.check_settings()?;
    if job.rank() == 0 {
        return Ok(ControlFlow::Continue(()));
    }
    let Seat { venue, hosts, master, .. } = job.seat();
    if matches!(venue, Venue::Port(_)) && hosts[job.rank()] == job.rank() {
        tracing::info!(
            "joined as rank {} of {}; rank 0 at {master} serves",
            job.rank(),
            job.ranks()
        );
    }
    let open = |weights_optional| {
        rank.member(config, weights_optional).map_err(|error| match error.downcast() {
            Ok(error) => error,
            Err(error) => Error::at("starting", error),
        })
    };
    job.follow(&open);
    Ok(ControlFlow::Break(()))
}

/// Reports how a command went, and ends the job if this process is part of one.
pub fn conclude(outcome: Result<()>) -> ExitCode {
    let (job, launched) = (Rank::get().map(|rank| rank.job), Launched::detect());
    let Err(error) = outcome else {
        job.inspect(|job| job.finish());
        return ExitCode::SUCCESS;
    };
    if launched.map_or(child_rank().is_some(), |launched| launched.rank > 0) {
        std::thread::sleep(TURN);
    }
    let message = error.to_string();
    errln!("{}", notice::error(&message));
    match (job, launched) {
        (Some(job), _) => job.abort(&message),
        (None, Some(launched)) => launched.give_up(),
        (None, None) => {}
    }
    ExitCode::FAILURE
}

/// This process's share of the memory that the host or its cgroup has.
pub fn host_memory() -> Option<Bytes> {
    let sharing = Rank::get().map_or(1, |rank| rank.job.neighbours().len() as u64);
    jumar_engine::host_memory().map(|Bytes(all)| Bytes(all / sharing))
}

/// Refuses settings that do not suit the ranks that there are.
fn check(config: &Config, seat: &Seat, cards: Option<&[usize]>) -> Result<()> {
    let (parallel, started) = (&config.parallel, seat.hosts.len());
    ensure!(
        parallel.replicas == 1,
        Error::of_setting(
            Setting::DataParallelSize,
            "a job of several processes is one replica; start a job for each, behind a router"
        )
    );
    let there_are = match seat.venue {
        Venue::Launcher(..) => format!("mpiexec started {started} ranks"),
        Venue::Port(_) => format!("the rank table has {started} ranks"),
    };
    let listed = cards.map_or(started, <[_]>::len);
    ensure!(listed == started, "RANK_TABLE_FILE: it lists {listed} ranks, but {there_are}");
    let stages = parallel.partition.stages();
    ensure!(
        started.is_multiple_of(stages),
        Error::of_setting(
            Setting::PipelineParallelSize,
            format!("it is {stages}, but {there_are}")
        )
    );
    let wanted = parallel.ranks.unwrap_or(started / stages);
    let each = if stages > 1 { format!(" for each of {stages} stages") } else { String::new() };
    ensure!(
        wanted * stages == started,
        Error::of_setting(
            Setting::TensorParallelSize,
            format!("it is {wanted}{each}, but {there_are}")
        )
    );
    Ok(())
}

impl Rank {
    pub fn get() -> Option<&'static Self> {
        RANK.get()
    }

    pub fn ranks(&self) -> usize {
        self.job.ranks()
    }

    /// All ranks as one backend, for rank 0.
    pub fn backend(&self, config: &Config, model: &Model) -> Result<Box<dyn Backend>> {
        let (own, kind) = self.own_backend(config, model)?;
        let mut checked = self.checked.lock().unwrap_or_else(PoisonError::into_inner);
        let assumed = model.weights.is_assumed();
        if *checked != Some(assumed) {
            let mut facts = facts::of_model(model, assumed)?;
            facts.extend([kind]);
            self.job.check_model(&facts, assumed)?;
            *checked = Some(assumed);
        }
        let mesh = super::first_placement(config)?.share.mesh;
        Ok(self.job.lead(own, mesh, config.parallel.partition.clone()))
    }

    fn member(&self, config: &Config, weights_optional: bool) -> Result<Member> {
        let fetch = if weights_optional { Fetch::WithoutWeights } else { Fetch::Everything };
        let model = model::open(config, &model::fetch(config, fetch)?, weights_optional)?;
        let (backend, kind) = self.own_backend(config, &model)?;
        let mut facts = facts::of_model(&model, weights_optional)?;
        facts.extend([kind]);
        Ok(Member {
            backend,
            model: facts,
            memory_limit: config.memory.limit(host_memory())?.0,
            checkpoint: Box::new(model),
        })
    }

    /// This rank's backend, and its kind.
    fn own_backend(&self, config: &Config, model: &Model) -> Result<(Box<dyn Backend>, Fact)> {
        let mut compute = config.compute.clone();
        if let Some(cards) = &self.cards {
            compute.npu_ids = vec![cards.clone()];
        }
        let (rank, neighbours) = (self.job.rank(), self.job.neighbours());
        // A list of cards covers the whole job, while `--device` counts from the host's first.
        let (rank, ranks) = match compute.npu_ids.is_empty() || compute.device.is_some() {
            true => (neighbours.partition_point(|&other| other < rank), neighbours.len()),
            false => (rank, self.job.ranks()),
        };
        let share = (self.cpus / self.job.sharing()).clamp(1, process::cpus());
        let threads = compute.threads.unwrap_or(share);
        let first = super::first_placement(config)?;
        let place = Placement { rank, ranks, is_process: true, threads, ..first };
        let chosen = device::choose(&compute, place, model)?;
        if matches!(chosen, Chosen::Ascend(_)) {
            self.check_hccl(config, first.share.mesh.tensor)?;
        }
        let kind = facts::of_backend(&chosen);
        Ok((super::divided(config, chosen.into_backend(), 0), kind))
    }

    /// Ascend chips add up their results over HCCL, which our TLS does not cover. The `ranks` of a
    /// tensor group are the only ones that do so.
    fn check_hccl(&self, config: &Config, ranks: usize) -> Result<()> {
        const IN_CLEAR: &str = "the ranks of one layer are on several hosts, and HCCL carries their \
            activations from chip to chip, outside jumar's TLS";
        static WARNING: std::sync::Once = std::sync::Once::new();
        let Seat { hosts, link, .. } = self.job.seat();
        let spans_hosts = |group: &[usize]| group.iter().any(|host| *host != group[0]);
        if link.is_encrypted() && hosts.chunks(ranks).any(spans_hosts) {
            ensure!(
                config.parallel.allow_unencrypted,
                "{IN_CLEAR}. Give each host a pipeline stage or a data-parallel group of its own or, \
                 if the chips' network is private, add --allow-unencrypted-ranks."
            );
            WARNING.call_once(|| tracing::warn!("{IN_CLEAR}"));
        }
        Ok(())
    }
}
