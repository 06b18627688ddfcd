//! Stands between `mpiexec` and a rank.
//!
//! When a process that it started dies, `mpiexec` kills all the others at once, and their
//! clients see only a reset connection. So the process that it starts only runs the rank as a
//! child. If that is lost, the keeper stays until the other ranks have ended in good order.

use std::io;
use std::process::ExitStatus;
use std::thread::sleep;
use std::time::Duration;

use jumar_graph::{Error, Result};

use super::launcher::{ABORTED, EXIT_TIMEOUT};
use super::process;
use super::watch::GRACE;

const GLANCE: Duration = Duration::from_millis(50);

/// Starts this program again as `rank`, and returns only in that one.
pub fn become_child(rank: usize) -> Result<()> {
    if process::child_rank().is_none() {
        let status = keep(rank).map_err(|error| Error::at(format!("rank {rank}"), error))?;
        std::process::exit(status);
    }
    Ok(())
}

fn keep(rank: usize) -> io::Result<i32> {
    process::outlive_signals();
    let (mut rank, mut stopping) = (process::again(rank)?.spawn()?, false);
    // The name is only for people who list the processes.
    let _ = std::fs::write("/proc/self/comm", "jumar-keeper");
    let status = loop {
        if !stopping && process::was_told_to_stop() {
            stopping = true;
            process::terminate(rank.id());
        }
        match rank.try_wait()? {
            Some(status) => break status,
            None => sleep(GLANCE),
        }
    };
    if is_loss(status) && !process::was_told_to_stop() {
        // In short sleeps, as the others count, so that a busy host delays this no less than them.
        let glances = (3 * GRACE + EXIT_TIMEOUT).div_duration_f32(GLANCE) as usize;
        (0..glances).for_each(|_| sleep(GLANCE));
    }
    Ok((!status.success()).into())
}

/// Whether a rank has gone without a word to the others. A card's driver can make it exit.
fn is_loss(status: ExitStatus) -> bool {
    !matches!(status.code(), Some(0 | ABORTED))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn any_end_that_the_job_did_not_choose_is_a_loss() {
        let lost =
            |script: &str| is_loss(Command::new("sh").args(["-c", script]).status().unwrap());
        assert!(lost("exit 1") && lost("kill -KILL $$"));
        assert!(!lost("exit 0") && !lost(&format!("exit {ABORTED}")));
    }
}
