//! Living under `mpiexec`: what it tells a process, and how it ends one.

#![expect(unsafe_code, reason = "foreign calls")]

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{Builder, sleep};
use std::time::Duration;

use jumar_graph::{Error, Result};

use super::library::Mpi;

/// When it ends a job, the launcher drops any output that it has not yet passed on.
const LAST_WORDS: Duration = Duration::from_millis(250);
/// How long a busy launcher may take even to read the output.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// The status of a rank that has itself ended the job.
pub const ABORTED: c_int = 70;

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
        // A rank's children inherit its variables, but not its socket.
        // SAFETY: the call takes no pointer, and only asks about the descriptor.
        if socket().is_some_and(|socket| unsafe { libc::fcntl(socket, libc::F_GETFD) } < 0) {
            return None;
        }
        let number = |name: &str| std::env::var(name).ok()?.parse::<usize>().ok();
        let by = |prefix: &str, open_mpi| {
            let rank = number(&format!("{prefix}_RANK"))?;
            (number(&format!("{prefix}_SIZE"))? > 1).then_some(Self { rank, open_mpi })
        };
        by("PMI", false).or_else(|| by("OMPI_COMM_WORLD", true))
    }

    /// Has the launcher end a job that this process will not join, and for which the other ranks
    /// would wait for ever.
    pub fn give_up(self) {
        request_end();
    }

    /// Under a launcher that it does not know, MPICH would make each process a job of its own.
    pub(super) fn check(self) -> Result<()> {
        let problem = "this is Open MPI's launcher, and jumar needs MPICH's; install it \
                       (apt install mpich) and start the job with mpiexec.mpich";
        if self.open_mpi { Err(Error::at("mpiexec", problem)) } else { Ok(()) }
    }
}

/// This process's connection to the launcher.
fn socket() -> Option<c_int> {
    std::env::var("PMI_FD").ok()?.parse().ok()
}

/// Keeps the socket from this process's children, so that none is taken for a rank.
pub fn hide_socket() {
    if let Some(socket) = socket() {
        // SAFETY: the call takes no pointer, and leaves the descriptor open.
        unsafe { libc::fcntl(socket, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
}

/// Asks the launcher, in its own protocol, to end the job as a failure. Unlike `MPI_Abort`, that
/// works before MPI has started, and adds no line to our message.
fn request_end() {
    const ABORT: &[u8] = b"cmd=abort exitcode=1\n";
    // Ranks speak in turn, so any wait beyond what is needed lets the next repeat the message.
    const GLANCE: Duration = Duration::from_millis(5);
    let glances = EXIT_TIMEOUT.div_duration_f32(GLANCE) as usize;
    (0..glances).take_while(|_| has_unread_output()).for_each(|_| sleep(GLANCE));
    sleep(LAST_WORDS);
    if let Some(socket) = socket() {
        // SAFETY: it reads only `ABORT`, and fails on anything that is not a socket.
        unsafe { libc::send(socket, ABORT.as_ptr().cast(), ABORT.len(), 0) };
    }
}

/// Whether anything is still in the pipe that carries standard error to the launcher.
fn has_unread_output() -> bool {
    let mut bytes: c_int = 0;
    // SAFETY: this request writes one `int`, and only if it succeeds.
    unsafe { libc::ioctl(libc::STDERR_FILENO, libc::FIONREAD, &raw mut bytes) };
    bytes > 0
}

/// Ends the whole job as a failure.
pub fn abort(mpi: &Mpi) -> ! {
    request_end();
    // By now we have been killed, unless the launcher is out of reach or of another kind.
    sleep(Duration::from_secs(1));
    // Over a dead link, even this call might never return.
    let _ = Builder::new().spawn(|| {
        sleep(Duration::from_secs(2));
        // SAFETY: it takes no pointer, and skips exit handlers, which could wait for MPI.
        unsafe { libc::_exit(ABORTED) }
    });
    mpi.abort(ABORTED);
    std::process::exit(ABORTED)
}

/// From now on SIGTERM, Ctrl-C and SIGHUP are only noted, since this process is needed while rank 0
/// drains. Under `nohup`, SIGHUP stays ignored.
pub fn outlive_signals() {
    extern "C" fn note(_: c_int) {
        TOLD_TO_STOP.store(true, Relaxed);
    }
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
        // SAFETY: the handler does nothing but store to an atomic.
        unsafe {
            let before = libc::signal(signal, note as extern "C" fn(c_int) as libc::sighandler_t);
            if signal == libc::SIGHUP && before == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

pub fn was_told_to_stop() -> bool {
    TOLD_TO_STOP.load(Relaxed)
}

/// Sends SIGTERM to this process or to its child.
pub fn terminate(process: u32) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::kill(process as libc::pid_t, libc::SIGTERM) };
}

/// Has this process killed if its parent is.
pub fn end_with_parent() {
    // SAFETY: this option takes a signal's number, and no pointer.
    #[cfg(target_os = "linux")]
    unsafe {
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as std::ffi::c_ulong)
    };
}
