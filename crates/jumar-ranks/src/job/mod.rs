//! Ranks as the processes of a job, on one host or many.

mod backend;
mod keeper;
mod launcher;
mod lobby;
mod meeting;
mod network;
mod process;
mod watch;

use std::collections::BTreeMap;
use std::process::Child;
use std::sync::{Arc, Mutex};
use std::thread;

use jumar_graph::{Error, Result, Setting};

pub use self::backend::Member;
pub use self::launcher::Launched;
use self::meeting::{Met, RankInfo};
pub use self::meeting::{Seat, Venue};
use self::network::Network;
pub use self::process::child_rank;
use self::watch::{Exit, Watch};
use crate::CpuSet;
use crate::peers::Peers;
use crate::rank::lock;

/// What TLS holds for the two connections to one rank.
const SESSION_BYTES: u64 = 256 << 10;
/// The program itself, the graphs and the tensors' headers. For rank 0 the engine counts those.
const FOLLOWER_BYTES: u64 = 32 << 20;

/// Named values on which all ranks must agree. The name of a [`Setting`] is its flag.
pub type Fingerprint = BTreeMap<String, String>;

/// This process's part in a job. It lasts as long as the process.
pub struct World {
    seat: Seat,
    network: Network,
    /// All the ranks, for what comes before the first step.
    peers: Mutex<Peers>,
    watch: Arc<Watch>,
    launcher: Option<Launched>,
    children: Mutex<Vec<Child>>,
    ranks: Vec<RankInfo>,
    cpu_set: CpuSet,
    sharing: usize,
}

impl World {
    /// Waits for the other ranks, and moves the calling thread to this rank's share of the host.
    ///
    /// Without a launcher, the first rank of a host starts the others there, as this program with the
    /// same arguments. So it must come before anything that should not be done twice.
    pub fn join(seat: Seat, settings: Fingerprint) -> Result<&'static Self> {
        let Seat { rank, ref hosts, venue, .. } = seat;
        let started_here = hosts.iter().filter(|&&host| host == rank).count();
        let children = match venue {
            Venue::Port(_) => process::start_children(rank + 1..rank + started_here)?,
            Venue::Launcher(..) => Vec::new(),
        };
        let allowed = CpuSet::allowed();
        let (host, cpus) = (process::host_name(), allowed.to_string());
        let Met { ranks, work, pulses } =
            meeting::meet(&seat, RankInfo { host, cpus, settings, address: None })?;

        let (launcher, turn) = match venue {
            Venue::Launcher(launcher, _) => (Some(launcher), rank.min(2) as u32),
            Venue::Port(_) => (None, 2 * u32::from(hosts[rank] != rank)),
        };
        let names = ranks.iter().enumerate().map(|(rank, info)| info.name(rank));
        let watch = Arc::new(Watch::new(rank, names.collect()));
        let (thread, watched) = (thread::Builder::new().name("jumar-watch".into()), watch.clone());
        let run = move || watched.run(pulses, Exit { turn, launcher });
        thread.spawn(run).map_err(|error| Error::at("jumar-watch", error))?;

        // Ranks that the launcher has bound to different CPUs have nothing to divide.
        let shares = |&it: &usize| hosts[it] == hosts[rank] && ranks[it].cpus == ranks[rank].cpus;
        let [before, sharing] = [rank, ranks.len()].map(|end| (0..end).filter(shares).count());
        let cpu_set = allowed.divide(sharing).swap_remove(before);
        cpu_set.settle();

        let network = Network::new(work, Arc::clone(&watch));
        let peers = Mutex::new(Peers::new(rank, ranks.len(), network.among(0..ranks.len())));
        let children = Mutex::new(children);
        let job = Self { seat, network, peers, watch, launcher, children, ranks, cpu_set, sharing };
        Ok(Box::leak(Box::new(job)))
    }

    /// Checks that every rank joined with the same settings.
    pub fn check_settings(&self) -> Result<()> {
        let same = |(rank, info): (_, &RankInfo)| {
            self.compare(&self.ranks[0].settings, rank, &info.settings)
        };
        self.ranks.iter().enumerate().try_for_each(same)
    }

    /// Where this process stands. Rank 0 leads.
    pub fn seat(&self) -> &Seat {
        &self.seat
    }

    /// This process's number.
    pub fn rank(&self) -> usize {
        self.seat.rank
    }

    /// How many processes there are.
    pub fn ranks(&self) -> usize {
        self.ranks.len()
    }

    /// The ranks on this host, in order.
    pub fn neighbours(&self) -> Vec<usize> {
        let Seat { rank, hosts, .. } = &self.seat;
        (0..hosts.len()).filter(|&other| hosts[other] == hosts[*rank]).collect()
    }

    /// How many ranks divided the CPUs that this process was started on.
    pub fn sharing(&self) -> usize {
        self.sharing
    }

    /// Ends a job that went well. Rank 0's call makes [`follow`](Self::follow) return in the others.
    pub fn finish(&self) {
        if let Err(cause) = self.watch.end(Ok(())) {
            self.await_end(cause);
        }
        lock(&self.children).iter_mut().for_each(|child| _ = child.wait());
        // If the launcher has gone, there is nobody left to tell.
        _ = self.launcher.map(Launched::take_leave);
    }

    /// Ends every rank as a failure. This one has reported the `problem` itself, and tells the others.
    pub fn abort(&self, problem: &str) -> ! {
        self.watch.blame_self(problem);
        self.launcher.inspect(|launcher| launcher.give_up());
        process::exit(1)
    }

    /// Leaves it to the watch to give the cause and end the process.
    fn await_end(&self, cause: Error) -> ! {
        _ = self.watch.end(Err(cause));
        loop {
            thread::park();
        }
    }

    fn whereabouts(&self) -> String {
        format!("{}, {}", self.ranks[self.rank()].host, self.cpu_set)
    }

    /// Names a fact on which `rank` differs from rank 0.
    fn compare(&self, ours: &Fingerprint, rank: usize, theirs: &Fingerprint) -> Result<()> {
        let differs = |name: &&String| ours.get(*name) != theirs.get(*name);
        let Some(name) = ours.keys().chain(theirs.keys()).find(differs) else { return Ok(()) };
        let [ours, theirs] = [ours, theirs].map(|facts| facts.get(name).map_or("missing", |v| v));
        let host = &self.ranks[rank].host;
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
