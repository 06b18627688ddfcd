//! Workers that have parked, and how they are woken.
//!
//! Each wake is a system call. So the caller wakes one worker of each team, and that one the rest.
//! If it is slow to get a core, the next job wakes another.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, Thread};

use super::grid::{Alone, Grid};

pub struct Sleepers {
    grid: Grid,
    /// For each team, a bit for each member that has parked and that nobody is waking yet.
    parked: Box<[Alone<AtomicU64>]>,
    threads: Box<[OnceLock<Thread>]>,
}

impl Sleepers {
    pub fn new(grid: Grid) -> Self {
        let parked = grid.teams().map(|_| Alone::default()).collect();
        Self { grid, parked, threads: (0..grid.threads).map(|_| OnceLock::new()).collect() }
    }

    /// Parks thread `me` until there is `news`, and then passes that on to its team.
    pub fn sleep(&self, me: usize, news: impl Fn() -> bool) {
        self.threads[me].get_or_init(thread::current);
        let team = self.grid.team_of(me);
        let (Alone(parked), bit) = (&self.parked[team], 1 << (me - self.grid.members(team).start));
        // The bit is set before each look, so whoever brings news after the look will see it.
        parked.fetch_or(bit, SeqCst);
        while !news() {
            thread::park();
            parked.fetch_or(bit, SeqCst);
        }
        self.wake(team, parked.swap(0, SeqCst) & !bit);
    }

    /// Starts the waking of all. While none is parked, it reads only lines that are in its cache.
    pub fn rouse(&self) {
        for (team, Alone(parked)) in self.parked.iter().enumerate() {
            if let all @ 1.. = parked.load(SeqCst) {
                let first = 1 << all.trailing_zeros();
                self.wake(team, parked.fetch_and(!first, SeqCst) & first);
            }
        }
    }

    fn wake(&self, team: usize, bits: u64) {
        let members = self.threads[self.grid.members(team)].iter().enumerate();
        let named = members.filter(|(member, _)| bits >> member & 1 == 1);
        named.filter_map(|(_, thread)| thread.get()).for_each(Thread::unpark);
    }
}
