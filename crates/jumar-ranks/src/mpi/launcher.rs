//! Living under `mpiexec`: what it tells a process, and how it ends one.

#![expect(unsafe_code, reason = "foreign calls")]

use std::ffi::c_int;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{Builder, sleep};
use std::time::Duration;

use jumar_graph::{Error, Result};

use super::library::Mpi;
use super::watch::{GRACE, SILENCE};

/// When it ends a job, the launcher drops any output that it has not yet passed on.
const LAST_WORDS: Duration = Duration::from_millis(250);

static TOLD_TO_STOP: AtomicBool = AtomicBool::new(false);

/// What a launcher has said about this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launched {
    /// Its rank.
    pub rank: usize,
    open_mpi: bool,
}

impl Launched {
    /// `None` unless this process is one of several.
    pub fn detect() -> Option<Self> {
        let number = |name: &str| std::env::var(name).ok()?.parse::<usize>().ok();
        let by = |prefix: &str, open_mpi| {
            let rank = number(&format!("{prefix}_RANK"))?;
            (number(&format!("{prefix}_SIZE"))? > 1).then_some(Self { rank, open_mpi })
        };
        by("PMI", false).or_else(|| by("OMPI_COMM_WORLD", true))
    }

    /// Has the launcher end a job that this process will not join, and for which the other ranks
    /// would wait for ever. MPI is not there to ask, so this speaks the launcher's own protocol.
    pub fn give_up(self) {
        const ABORT: &[u8] = b"cmd=abort exitcode=1\n";
        if let Some(socket) = std::env::var("PMI_FD").ok().and_then(|fd| fd.parse().ok()) {
            sleep(LAST_WORDS);
            // SAFETY: it reads only `ABORT`, and fails on anything that is not a socket.
            unsafe { libc::send(socket, ABORT.as_ptr().cast(), ABORT.len(), 0) };
        }
    }

    /// Under a launcher that it does not know, MPICH would make each process a job of its own.
    pub(super) fn check(self) -> Result<()> {
        let problem = "this is Open MPI's launcher, and jumar needs MPICH's; install it \
                       (apt install mpich) and start the job with mpiexec.mpich";
        if self.open_mpi { Err(Error::at("mpiexec", problem)) } else { Ok(()) }
    }
}

/// `mpiexec` kills all ranks the moment that one's socket to it closes, so their clients would see
/// only a reset connection. This child holds our socket open for long enough, should we be killed,
/// that the others can notice and end in good order.
pub struct Keeper(Child);

impl Keeper {
    pub fn start() -> Option<Self> {
        let seconds = (SILENCE + GRACE).as_secs() + 4;
        let mut shell = Command::new("sh");
        // Its input ends when this process does.
        shell.arg("-c").arg(format!("trap '' INT TERM; read -r _; exec sleep {seconds}"));
        let quiet = shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        quiet.spawn().ok().map(Self)
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // It can only fail to be killed by having ended already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Ends the whole job as a failure.
pub fn abort(mpi: &Mpi) -> ! {
    sleep(LAST_WORDS);
    // Over a dead link, even this call might never return.
    let _ = Builder::new().spawn(|| {
        sleep(Duration::from_secs(2));
        // SAFETY: it takes no pointer, and skips exit handlers, which could wait for MPI.
        unsafe { libc::_exit(1) }
    });
    mpi.abort();
    std::process::exit(1)
}

/// From now on SIGTERM and Ctrl-C are only noted, since rank 0 needs this rank while it drains.
pub fn outlive_signals() {
    extern "C" fn note(_: c_int) {
        TOLD_TO_STOP.store(true, Relaxed);
    }
    for signal in [libc::SIGTERM, libc::SIGINT] {
        // SAFETY: the handler does nothing but store to an atomic.
        unsafe { libc::signal(signal, note as extern "C" fn(c_int) as libc::sighandler_t) };
    }
}

pub fn was_told_to_stop() -> bool {
    TOLD_TO_STOP.load(Relaxed)
}

pub fn stop_this_process() {
    // SAFETY: neither call takes a pointer.
    unsafe { libc::kill(libc::getpid(), libc::SIGTERM) };
}
