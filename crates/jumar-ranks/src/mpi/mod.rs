//! Ranks as the processes of an MPI job, on one host or many.

mod backend;
mod keeper;
mod launcher;
mod library;
mod link;
mod watch;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use jumar_graph::{Error, Result, Setting};
use serde::{Deserialize, Serialize};

pub use self::backend::Member;
pub use self::launcher::Launched;
use self::library::{Calls, Mpi, NAMES};
use self::link::Network;
use self::watch::Watch;
use crate::CpuSet;
use crate::peers::Peers;
use crate::rank::lock;
use crate::wire::{QUIT, pack, unpack};

/// MPI's code, and its buffers for shared memory and for sockets.
const LIBRARY_BYTES: u64 = 32 << 20;
/// The program itself and the tensors' headers. For rank 0 the engine counts those.
const FOLLOWER_BYTES: u64 = 24 << 20;

/// The longest that the end of a job waits for a step. One that takes longer is stuck.
const LAST_STEP: Duration = Duration::from_secs(30);

/// Named values on which all ranks must agree. The name of a [`Setting`] is its flag.
pub type Fingerprint = BTreeMap<String, String>;

/// This process's part in a job. It lasts as long as the process.
pub struct World {
    mpi: &'static Mpi,
    peers: Arc<Mutex<Peers>>,
    watch: Arc<Watch>,
    watcher: Mutex<Option<JoinHandle<()>>>,
    cards: Vec<RankInfo>,
    cpu_set: CpuSet,
    sharing: usize,
}

/// What each rank tells all the others at the start.
#[derive(Clone, Serialize, Deserialize)]
struct RankInfo {
    /// The host's name, for messages. Several hosts may have the same one.
    host: String,
    /// The first rank on the host, which identifies it.
    first_on_host: usize,
    cpus: String,
    settings: Fingerprint,
}

impl World {
    /// Waits for the other ranks, and moves the calling thread to this rank's share of the host.
    ///
    /// The program is first started again as a child, in which alone this returns. So it must
    /// come before anything that should not be done twice.
    pub fn join(launched: Launched, settings: Fingerprint) -> Result<&'static Self> {
        launched.check()?;
        keeper::become_child()?;
        let mpi: &Mpi = Box::leak(Box::new(Mpi::start(Calls::load(&NAMES)?)?));
        let watch = Arc::new(Watch::default());
        let peers = Peers::new(mpi.rank, mpi.ranks, Network::new(mpi, Arc::clone(&watch)));
        let watched = Arc::clone(&watch);
        let thread = thread::Builder::new().name("jumar-watch".into());
        let thread = thread.spawn(move || watched.run(mpi)).map_err(|e| Error::at("MPI", e))?;

        let allowed = CpuSet::allowed();
        let (host, first_on_host) = (host_name(), mpi.first_on_host);
        let own = RankInfo { host, first_on_host, cpus: allowed.to_string(), settings };
        let cards = exchange(&peers, mpi, &own)?;
        watch.hosts.get_or_init(|| cards.iter().map(|card| card.host.clone()).collect());
        // Ranks that the launcher has bound to different CPUs have nothing to divide.
        let shares =
            |card: &&RankInfo| card.first_on_host == first_on_host && card.cpus == own.cpus;
        let sharing = |cards: &[RankInfo]| cards.iter().filter(shares).count();
        let (before, sharing) = (sharing(&cards[..mpi.rank]), sharing(&cards));
        let cpu_set = allowed.divide(sharing).swap_remove(before);
        cpu_set.settle();

        let (peers, watcher) = (Arc::new(Mutex::new(peers)), Mutex::new(Some(thread)));
        Ok(Box::leak(Box::new(Self { mpi, peers, watch, watcher, cards, cpu_set, sharing })))
    }

    /// Checks that every rank joined with the same settings.
    pub fn check_settings(&self) -> Result<()> {
        let same = |(rank, card): (_, &RankInfo)| {
            self.compare(&self.cards[0].settings, rank, &card.settings)
        };
        self.cards.iter().enumerate().try_for_each(same)
    }

    /// This process's number. Rank 0 leads.
    pub fn rank(&self) -> usize {
        self.mpi.rank
    }

    /// How many processes there are.
    pub fn ranks(&self) -> usize {
        self.mpi.ranks
    }

    /// The ranks on this host, in order.
    pub fn neighbours(&self) -> Vec<usize> {
        let is_here = |&rank: &usize| self.cards[rank].first_on_host == self.mpi.first_on_host;
        (0..self.ranks()).filter(is_here).collect()
    }

    /// How many hosts the ranks are on.
    pub fn hosts(&self) -> usize {
        self.cards.iter().enumerate().filter(|&(rank, card)| card.first_on_host == rank).count()
    }

    /// How many ranks divided the CPUs that this process was started on.
    pub fn sharing(&self) -> usize {
        self.sharing
    }

    /// Ends a job that went well. Rank 0's call makes [`follow`](Self::follow) return in the others.
    pub fn finish(&self) {
        // The engine may be in the midst of a step for a client that has gone. It never gets
        // another turn, as the lock is held until the process ends.
        let began = Instant::now();
        let peers = loop {
            match self.peers.try_lock() {
                Ok(peers) => break peers,
                Err(_) if began.elapsed() < LAST_STEP => thread::sleep(Duration::from_millis(1)),
                Err(_) => launcher::abort(self.mpi),
            }
        };
        if self.rank() == 0
            && let Err(cause) = peers.tell_followers(QUIT)
        {
            self.await_end(cause);
        }
        std::mem::forget(peers);
        if let Some(thread) = lock(&self.watcher).take() {
            self.watch.leave();
            thread.thread().unpark();
            if thread.join().is_err() {
                self.abort();
            }
            self.mpi.finalize();
        }
    }

    /// Ends every rank, and has `mpiexec` report a failure.
    pub fn abort(&self) -> ! {
        launcher::abort(self.mpi)
    }

    /// Leaves it to the watch to give the cause and end the job, if rank 0 does not.
    fn await_end(&self, cause: Error) -> ! {
        self.watch.fail(cause);
        loop {
            thread::park();
        }
    }

    fn whereabouts(&self) -> String {
        format!("{}, {}", self.cards[self.rank()].host, self.cpu_set)
    }

    /// Names a fact on which `rank` differs from rank 0.
    fn compare(&self, ours: &Fingerprint, rank: usize, theirs: &Fingerprint) -> Result<()> {
        let differs = |name: &&String| ours.get(*name) != theirs.get(*name);
        let Some(name) = ours.keys().chain(theirs.keys()).find(differs) else { return Ok(()) };
        let [ours, theirs] = [ours, theirs].map(|facts| facts.get(name).map_or("missing", |v| v));
        let host = &self.cards[rank].host;
        let problem = format!(
            "it is {ours} on rank 0 but {theirs} on rank {rank} ({host}); all ranks need the same \
             build, model and settings"
        );
        Err(match Setting::from_flag(name) {
            Some(setting) => Error::of_setting(setting, problem),
            None => Error::at(name, problem),
        })
    }
}

/// Every rank's card, by way of rank 0.
fn exchange(peers: &Peers, mpi: &Mpi, own: &RankInfo) -> Result<Vec<RankInfo>> {
    let mut words = Vec::new();
    if mpi.rank > 0 {
        peers.tell(0..1, &pack(own))?;
        peers.hear(0, &mut words)?;
        return unpack(&words);
    }
    let mut cards = vec![own.clone()];
    for rank in 1..mpi.ranks {
        peers.hear(rank, &mut words)?;
        cards.push(unpack(&words)?);
    }
    peers.tell_followers(&pack(&cards))?;
    Ok(cards)
}

fn host_name() -> String {
    let name = std::fs::read_to_string("/proc/sys/kernel/hostname");
    name.map_or("localhost".into(), |name| name.trim().into())
}
