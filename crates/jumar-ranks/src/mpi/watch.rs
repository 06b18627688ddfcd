//! Notices a lost rank, which MPI does not: a cut link looks to it like a long wait.
//!
//! A thread in each rank sends every other a pulse, whatever the rank is computing. Once a rank is
//! lost, that thread also sees to it that the job ends.

use std::ffi::c_int;
use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use jumar_graph::Error;

use super::launcher;
use super::library::{Mpi, Slot};

const BEAT: Duration = Duration::from_millis(100);
/// The pace while ranks say goodbye.
const HASTE: Duration = Duration::from_millis(2);
/// A rank is lost after this much silence. TCP sends a dropped packet four more times in it.
pub const SILENCE: Duration = Duration::from_secs(5);
/// The time that rank 0 then has to answer its clients, give the cause and end the job. The others
/// wait a little longer, so they speak only if it cannot.
pub const GRACE: Duration = Duration::from_secs(3);

// What a pulse says.
const ALIVE: c_int = 0;
const PLEASE_STOP: c_int = 1;
const GOODBYE: c_int = 2;

#[derive(Default)]
pub struct Watch {
    /// Each rank's host, once they have met.
    pub hosts: OnceLock<Vec<String>>,
    lost: OnceLock<Error>,
    leaving: AtomicBool,
}

struct Peer {
    rank: usize,
    outbox: Slot,
    inbox: Slot,
    /// Counted in our own beats, so that a job that was suspended as a whole carries on.
    silence: Duration,
    said: c_int,
    heard: c_int,
}

impl Watch {
    pub fn lost(&self) -> Option<Error> {
        self.lost.get().cloned()
    }

    /// Records that the job cannot go on. Returns the first cause, which may be an earlier one.
    pub fn fail(&self, cause: Error) -> Error {
        self.lost.get_or_init(|| cause).clone()
    }

    /// Records that `rank` is lost. Returns the first cause, which may be an earlier one.
    pub fn lose(&self, rank: usize, why: &str) -> Error {
        let host = self.hosts.get().map_or(String::new(), |hosts| format!(" on {}", hosts[rank]));
        let problem = format!("it is lost ({why}), so the job ends; check that host and its link");
        self.fail(Error::at(format!("rank {rank}{host}"), problem))
    }

    /// Has [`run`](Self::run) say goodbye, and return when all the others have.
    pub fn leave(&self) {
        self.leaving.store(true, Relaxed);
    }

    /// The thread's work. It does not return if a rank is lost.
    pub fn run(&self, mpi: &'static Mpi) {
        let others = (0..mpi.ranks).filter(|&rank| rank != mpi.rank);
        let mut peers: Vec<_> = others.map(|rank| Peer::new(mpi, rank)).collect();
        let mut stopping = false;
        while !peers.iter().all(Peer::has_parted) {
            let (word, pause) = match self.leaving.load(Relaxed) {
                true => (GOODBYE, HASTE),
                false if launcher::was_told_to_stop() => (PLEASE_STOP, BEAT),
                false => (ALIVE, BEAT),
            };
            for peer in &mut peers {
                if let Err(why) = peer.visit(word, pause) {
                    self.lose(peer.rank, &why);
                }
            }
            if let Some(cause) = self.lost.get() {
                sleep(GRACE + Duration::from_millis(500) * mpi.rank.min(2) as u32);
                _ = writeln!(io::stderr(), "error: {cause}");
                launcher::abort(mpi);
            }
            if mpi.rank == 0 && !stopping && peers.iter().any(|peer| peer.heard == PLEASE_STOP) {
                stopping = true;
                launcher::terminate(std::process::id());
            }
            std::thread::park_timeout(pause);
        }
    }
}

impl Peer {
    fn new(mpi: &'static Mpi, rank: usize) -> Self {
        let [outbox, inbox] = [(); 2].map(|()| Slot::new(mpi, mpi.pulse, rank));
        Self { rank, outbox, inbox, silence: Duration::ZERO, said: ALIVE, heard: ALIVE }
    }

    /// Says `word`, if the last has left, and hears all that has come in `interval`.
    fn visit(&mut self, word: c_int, interval: Duration) -> Result<(), String> {
        if self.outbox.poll()?.is_some() && self.said != GOODBYE {
            self.outbox.send(word, &[])?;
            self.said = word;
        }
        self.silence += interval;
        while self.heard != GOODBYE {
            self.inbox.listen(0)?;
            let Some((heard, _)) = self.inbox.poll()? else { break };
            (self.heard, self.silence) = (heard, Duration::ZERO);
        }
        // A rank that has said goodbye owes no more pulses.
        match self.silence > SILENCE && self.heard != GOODBYE {
            true => Err(format!("silent for {} s", SILENCE.as_secs())),
            false => Ok(()),
        }
    }

    fn has_parted(&self) -> bool {
        (self.said, self.heard) == (GOODBYE, GOODBYE) && !self.outbox.is_busy()
    }
}
