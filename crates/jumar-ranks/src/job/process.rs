//! A rank's process: its signals, its end, and the children that it runs other ranks in.

#![expect(unsafe_code, reason = "foreign calls")]

use std::ffi::c_int;
use std::ops::Range;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, io};

use jumar_graph::{Error, Result};

/// Set for a child, to its rank and its parent's process id.
const CHILD: &str = "JUMAR_CHILD_RANK";

static TOLD_TO_STOP: AtomicBool = AtomicBool::new(false);

/// This process's rank, if the first rank of its host or a keeper started it.
pub fn child_rank() -> Option<usize> {
    let variable = env::var(CHILD).ok()?;
    let (rank, parent) = variable.split_once(' ')?;
    // A rank's own children inherit the variable.
    rank.parse().ok().filter(|_| parent.parse() == Ok(std::os::unix::process::parent_id()))
}

/// Starts a child for each of `ranks`.
pub fn start_children(ranks: Range<usize>) -> Result<Vec<Child>> {
    let start = |rank| {
        let child = again(rank).and_then(|mut command| command.stdin(Stdio::null()).spawn());
        child.map_err(|error| Error::at(format!("rank {rank}"), error))
    };
    ranks.map(start).collect()
}

/// This program with the same arguments, as `rank`. It is killed if the thread that starts it ends.
pub fn again(rank: usize) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(CHILD, format!("{rank} {}", std::process::id()));
    // SAFETY: the closure makes one system call, which takes a signal's number and no pointer.
    #[cfg(target_os = "linux")]
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(&mut command, || {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as std::ffi::c_ulong);
            Ok(())
        })
    };
    Ok(command)
}

pub fn host_name() -> String {
    let name = std::fs::read_to_string("/proc/sys/kernel/hostname");
    name.map_or("localhost".into(), |name| name.trim().into())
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

/// Ends this process without its exit handlers, in which a card's library could wait for lost ranks.
pub fn exit(status: c_int) -> ! {
    // SAFETY: the call takes no pointer.
    unsafe { libc::_exit(status) }
}
