//! Stands between `mpiexec` and a rank.
//!
//! When a process that it started dies, `mpiexec` kills all the others at once, and their
//! clients see only a reset connection. So the process that it starts only runs the rank as a
//! child. If that is lost, the keeper stays until the other ranks have ended in good order.

use std::env;
use std::io;
use std::process::{self, Command, ExitStatus};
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
    if is_loss(status) && !launcher::was_told_to_stop() {
        // In short sleeps, as the others count, so that a busy host delays this no less than them.
        let glances =
            (SILENCE + 2 * GRACE + launcher::EXIT_TIMEOUT).div_duration_f32(GLANCE) as usize;
        (0..glances).for_each(|_| sleep(GLANCE));
    }
    Ok((!status.success()).into())
}

/// Whether a rank has gone without a word to the others. A card's driver can make it exit.
fn is_loss(status: ExitStatus) -> bool {
    !matches!(status.code(), Some(0 | launcher::ABORTED))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_end_that_the_job_did_not_choose_is_a_loss() {
        let lost =
            |script: &str| is_loss(Command::new("sh").args(["-c", script]).status().unwrap());
        assert!(lost("exit 1") && lost("kill -KILL $$"));
        assert!(!lost("exit 0") && !lost(&format!("exit {}", launcher::ABORTED)));
    }
}
