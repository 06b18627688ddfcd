//! Stands between `mpiexec` and a rank.
//!
//! When a process that it started is killed, `mpiexec` kills all the others at once, and their
//! clients see only a reset connection. So the process that it starts only runs the rank as a
//! child. If that is killed, the keeper stays until the other ranks have ended in good order.

use std::env;
use std::io;
use std::process::{self, Command};
use std::thread::sleep;
use std::time::Duration;

use jumar_graph::{Error, Result};

use super::launcher;
use super::watch::{GRACE, SILENCE};

/// Set for the child.
const KEPT: &str = "JUMAR_KEPT_RANK";
const GLANCE: Duration = Duration::from_millis(50);

/// Starts this program again as a rank, and returns only in that one.
pub fn become_child() -> Result<()> {
    if env::var_os(KEPT).is_none() {
        let status =
            keep().map_err(|error| Error::at("MPI", format!("no rank started: {error}")))?;
        process::exit(status);
    }
    launcher::end_with_parent();
    launcher::hide_socket();
    Ok(())
}

fn keep() -> io::Result<i32> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(KEPT, "1");
    launcher::outlive_signals();
    let (mut rank, mut stopping) = (command.spawn()?, false);
    // The name is only for people who list the processes.
    let _ = std::fs::write("/proc/self/comm", "jumar-keeper");
    let status = loop {
        if !stopping && launcher::was_told_to_stop() {
            stopping = true;
            launcher::terminate(rank.id());
        }
        match rank.try_wait()? {
            Some(status) => break status,
            None => sleep(GLANCE),
        }
    };
    if status.code().is_none() && !launcher::was_told_to_stop() {
        sleep(SILENCE + 2 * GRACE);
    }
    Ok(status.code().unwrap_or(1))
}
