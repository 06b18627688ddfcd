//! Notices a lost rank, which TCP does not: a cut link looks to it like a long wait.
//!
//! A thread in each rank sends every other a pulse, whatever the rank is computing. Its last pulse
//! says how the job has ended, so all hosts give the same cause. That thread then sees to it that
//! the process ends.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::OnceLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bytemuck::{cast_slice, try_cast_slice};
use jumar_graph::{Error, Result};
use jumar_link::Connection;
use serde::{Deserialize, Serialize};

use super::{Launched, process};
use crate::wire::{garbled, pack, unpack};

const BEAT: Duration = Duration::from_millis(100);
/// A rank is lost after this much silence. TCP sends a dropped packet four more times in it.
const SILENCE: Duration = Duration::from_secs(5);
/// The same before its first pulse, while it may still be connecting to the others.
const FIRST_SILENCE: Duration = Duration::from_secs(60);
/// The longest wait for the others' last pulses, and for the cause of a broken connection.
const PARTING: Duration = Duration::from_secs(1);
/// The time that rank 0 has to answer its clients, give the cause and end the job.
pub const GRACE: Duration = Duration::from_secs(3);
/// The longest that a job that has ended well waits for a step. One that takes longer is stuck.
const LAST_STEP: Duration = Duration::from_secs(30);
pub const PULSE_BYTES: usize = 64 << 10;
/// One pulse in ten is longer than a jumbo frame. A path that drops only full packets, because its
/// MTU is lower than the hosts', would otherwise pass for sound while the work never arrived.
const PADDING: usize = 10_000;

#[derive(Serialize, Deserialize)]
enum Pulse {
    /// With any padding.
    Alive(Vec<u8>),
    PleaseStop,
    Last(Result<()>),
}

pub struct Watch {
    rank: usize,
    /// What messages call each rank.
    names: Vec<String>,
    ending: OnceLock<Result<()>>,
    /// Set when the others have been told of the ending.
    parted: OnceLock<()>,
}

/// How a process ends after a loss, if its main thread does not end it first.
#[derive(Clone, Copy)]
pub struct Exit {
    /// How many others share its log, and should speak before it does.
    pub turn: u32,
    /// The launcher, if there is one to tell.
    pub launcher: Option<Launched>,
}

struct Peer {
    connection: Connection,
    /// How much longer it may be silent. It is counted in our own beats, so that a job that was
    /// suspended as a whole carries on.
    patience: Duration,
}

impl Watch {
    pub fn new(rank: usize, names: Vec<String>) -> Self {
        Self { rank, names, ending: OnceLock::new(), parted: OnceLock::new() }
    }

    pub fn ending(&self) -> Option<&Result<()>> {
        self.ending.get()
    }

    /// Fails once the job has ended, even if it ended well.
    pub fn check(&self) -> Result<()> {
        let over = || Error::at("ranks", "the job has ended");
        self.ending().map_or(Ok(()), |ending| Err(ending.clone().err().unwrap_or_else(over)))
    }

    /// Ends the job, and waits until the others have been told. An earlier ending stands.
    pub fn end(&self, ending: Result<()>) -> Result<()> {
        let ending = self.ending.get_or_init(|| ending).clone();
        self.parted.wait();
        ending
    }

    /// Gives the error for a broken connection to `rank`. That rank may have left because of
    /// another, which its last pulse will say.
    pub fn suspect(&self, rank: usize, why: jumar_link::Error) -> Error {
        let began = Instant::now();
        while self.ending().is_none() && began.elapsed() < PARTING {
            sleep(Duration::from_millis(1));
        }
        self.lose(rank, why);
        self.check().expect_err("the job has ended")
    }

    /// Ends the job as a failure of this rank.
    pub fn blame_self(&self, problem: &str) {
        let problem = &problem[..problem.floor_char_boundary(PULSE_BYTES / 2)];
        _ = self.end(Err(Error::at(&self.names[self.rank], problem)));
    }

    fn lose(&self, rank: usize, why: impl Display) {
        let problem =
            format!("it is lost ({why}), so the job ends; check that host, its link and their MTU");
        self.ending.get_or_init(|| Err(Error::at(&self.names[rank], problem)));
    }

    /// The thread's work.
    pub fn run(&self, connections: BTreeMap<usize, Connection>, exit: Exit) {
        let peer = |(rank, connection)| (rank, Peer { connection, patience: FIRST_SILENCE });
        let (mut peers, mut is_stopping) = (connections.into_iter().map(peer).collect(), false);
        let mut paddings = [0; 9].into_iter().chain([PADDING]).cycle();
        let ending = loop {
            let alive = Pulse::Alive(vec![0; paddings.next().unwrap_or(0)]);
            let pulse = if process::was_told_to_stop() { Pulse::PleaseStop } else { alive };
            let is_asked = self.beat(&mut peers, Some(&pulse));
            if self.rank == 0 && is_asked && !std::mem::replace(&mut is_stopping, true) {
                process::terminate(std::process::id());
            }
            match self.ending() {
                Some(ending) => break ending,
                None => sleep(BEAT),
            }
        };
        // A socket that is closed with input unread is reset, which could destroy our last pulse.
        let began = Instant::now();
        self.beat(&mut peers, Some(&Pulse::Last(ending.clone())));
        while !peers.values().all(Peer::has_gone) && began.elapsed() < PARTING {
            let present = peers.values().filter(|peer| !peer.has_gone());
            Connection::wait(present.map(|peer| (&peer.connection, true)), BEAT);
            self.beat(&mut peers, None);
        }
        self.parted.get_or_init(|| ());

        match ending {
            Ok(()) if self.rank == 0 => return,
            Ok(()) => sleep(LAST_STEP),
            Err(cause) => {
                sleep(GRACE + PARTING * exit.turn);
                _ = writeln!(io::stderr(), "error: {cause}");
                exit.launcher.inspect(|launcher| launcher.give_up());
            }
        }
        process::exit(ending.is_err().into());
    }

    /// Sends every rank `pulse`, and hears all that has come. True if one asks the job to stop.
    fn beat(&self, peers: &mut BTreeMap<usize, Peer>, pulse: Option<&Pulse>) -> bool {
        let (words, mut is_asked) = (pulse.map(pack), false);
        for (&rank, peer) in peers {
            let is_due = matches!(pulse, Some(Pulse::Last(_))) || !peer.connection.is_sending();
            if let Some(words) = words.as_ref().filter(|_| is_due) {
                _ = peer.connection.post(&[cast_slice(words)]);
            }
            // If it has gone, reading finds that out, after any last pulse.
            _ = peer.connection.push();
            while !peer.has_gone() {
                match peer.hear() {
                    Ok(Some(Pulse::Alive(_))) => continue,
                    Ok(Some(Pulse::PleaseStop)) => is_asked = true,
                    Ok(Some(Pulse::Last(ending))) => {
                        self.ending.get_or_init(|| ending);
                        peer.patience = Duration::ZERO;
                    }
                    Ok(None) => {
                        peer.patience -= BEAT * u32::from(pulse.is_some());
                        if peer.has_gone() {
                            self.lose(rank, format!("silent for {} s", SILENCE.as_secs()));
                        }
                        break;
                    }
                    Err(why) => {
                        self.lose(rank, why);
                        peer.patience = Duration::ZERO;
                    }
                }
            }
        }
        is_asked
    }
}

impl Peer {
    fn hear(&mut self) -> Result<Option<Pulse>, String> {
        if !self.connection.pull(PULSE_BYTES).map_err(|why| why.to_string())? {
            return Ok(None);
        }
        self.patience = SILENCE;
        let words = try_cast_slice(self.connection.take()).map_err(|_| garbled());
        words.and_then(unpack).map(Some).map_err(|error| error.problem)
    }

    fn has_gone(&self) -> bool {
        self.patience.is_zero()
    }
}
