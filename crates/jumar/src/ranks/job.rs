//! This process as one rank of an MPI job.

use std::ops::ControlFlow;
use std::process::ExitCode;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use jumar_config::Config;
use jumar_engine::Bytes;
use jumar_graph::{Backend, Error, Setting};
use jumar_hub::Fetch;
use jumar_models::Model;
use jumar_ranks::{Launched, Member, World};

use super::facts::{self, Fact};
use super::table::Table;
use crate::device::{self, Placement};
use crate::output::{errln, notice};
use crate::{model, process};

/// A fault that all ranks share is for rank 0 to report. Any other waits this long before it
/// speaks, by when the job is over if rank 0 had the same to say.
const TURN: Duration = Duration::from_secs(3);

/// Why a job on several hosts does not start by default.
const IN_CLEAR: &str = "MPI does not encrypt, so prompts, picture patches and activations would \
    cross the network in clear. If it is a private or an encrypted network, add \
    --allow-unencrypted-ranks.";

/// MPI belongs to the process, and so does this.
static RANK: OnceLock<Rank> = OnceLock::new();

pub struct Rank {
    job: &'static World,
    /// The host's CPUs, as counted before this rank moved to its share of them.
    cpus: usize,
    /// The card of each rank, if a rank table gave them.
    cards: OnceLock<Vec<usize>>,
    /// Whether the other ranks' model has been checked, and if so, whether without its weights.
    checked: Mutex<Option<bool>>,
}

/// A command calls this before it has had any effect, and goes on only in the process
/// that is to do its work. Any other follows that one here, and breaks when the job is over.
pub fn lead_or_follow(config: &Config) -> Result<ControlFlow<()>> {
    let Some(launched) = Launched::detect() else {
        if let Some(table) = table(config)? {
            let file = config.parallel.hosts.as_ref().and_then(|hosts| hosts.rank_table.as_ref());
            let file = file.map(|file| file.display().to_string()).unwrap_or_default();
            let variable = ["-genv".into(), "RANK_TABLE_FILE".into(), file];
            let caution = if config.parallel.allow_unencrypted { "" } else { IN_CLEAR };
            bail!(
                "multiNodesInferEnabled: jumar spans hosts through MPI. With the same files on \
                 each, and ssh between them, run this on the first only:\n\n  {}\n\n{caution}",
                table.command(variable.into_iter().chain(this_command()))?
            );
        }
        return Ok(ControlFlow::Continue(()));
    };
    let (cpus, job) = (process::cpus(), World::join(launched, facts::of_config(config))?);
    let (cards, checked) = Default::default();
    let rank = RANK.get_or_init(|| Rank { job, cpus, cards, checked });
    rank.check(config)?;
    if job.rank() == 0 {
        return Ok(ControlFlow::Continue(()));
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
    if launched.is_some_and(|launched| launched.rank > 0) {
        std::thread::sleep(TURN);
    }
    errln!("{}", notice::error(&error.to_string()));
    match (job, launched) {
        (Some(job), _) => job.abort(),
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
        Ok(self.job.lead(own, super::mesh(&config.parallel, self.job.ranks())))
    }

    fn check(&self, config: &Config) -> Result<()> {
        self.job.check_settings()?;
        let (parallel, started) = (&config.parallel, self.job.ranks());
        let hosts = self.job.hosts();
        ensure!(
            hosts == 1 || parallel.allow_unencrypted,
            "the ranks are on {hosts} hosts. {IN_CLEAR}"
        );
        ensure!(
            parallel.replicas == 1,
            Error::of_setting(
                Setting::DataParallelSize,
                "an MPI job is one replica; start a job for each, behind a router"
            )
        );
        let wanted = parallel.ranks.unwrap_or(started);
        ensure!(
            wanted == started,
            Error::of_setting(
                Setting::TensorParallelSize,
                format!("it is {wanted}, but mpiexec started {started} ranks")
            )
        );
        if let Some(table) = table(config)? {
            let listed = self.cards.get_or_init(|| table.cards()).len();
            ensure!(
                listed == started,
                "RANK_TABLE_FILE: it lists {listed} ranks, but mpiexec started {started}"
            );
        }
        Ok(())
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
        if let Some(cards) = self.cards.get() {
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
        let first = super::first_placement(config, self.job.ranks());
        let place = Placement { rank, ranks, is_process: true, threads, ..first };
        let chosen = device::choose(&compute, place, model)?;
        let kind = facts::of_backend(&chosen);
        Ok((chosen.into_backend(), kind))
    }
}

/// The rank table, if the settings span hosts.
fn table(config: &Config) -> Result<Option<Table>> {
    let Some(hosts) = &config.parallel.hosts else { return Ok(None) };
    ensure!(
        !hosts.encrypted,
        "interNodeTLSEnabled: jumar spans hosts through MPI, which does not encrypt; on a private \
         or an encrypted network, set it to false and add --allow-unencrypted-ranks"
    );
    Table::read(hosts.rank_table.as_deref()).map(Some)
}

/// How this process was started, fit to be shown and to be run from any shell.
fn this_command() -> impl Iterator<Item = String> {
    let program =
        std::env::current_exe().map_or("jumar".into(), std::path::PathBuf::into_os_string);
    let words = std::iter::once(program).chain(std::env::args_os().skip(1));
    words.scan(false, |is_key, word| {
        let word = word.to_string_lossy().into_owned();
        let flag = word.split('=').next().unwrap_or_default().replace('_', "-");
        let names_key = flag == "--api-key";
        Some(match std::mem::replace(is_key, names_key && !word.contains('=')) {
            true => "KEY".into(),
            false if names_key && word.contains('=') => "--api-key=KEY".into(),
            false => word,
        })
    })
}
