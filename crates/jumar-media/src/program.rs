//! Running a program on a stranger's file: bounded in time and memory, and always reaped.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::MIB;
use crate::limits::POLL;
use crate::{Error, Limits};

/// What a program takes before it has decoded anything. Debian's `ffmpeg`, which loads over 200
/// libraries, has 39 MiB of data and is resident with 56 MiB.
pub(crate) const PROGRAM_BYTES: u64 = 72 * MIB;
/// How far a program's resident size can exceed its data, which is all that the kernel limits.
const CODE_BYTES: u64 = 24 * MIB;

/// A command line that has not been run.
pub(crate) struct Program {
    name: &'static str,
    command: Command,
}

impl Program {
    pub fn new(name: &'static str, arguments: &[&str]) -> Self {
        let mut command = Command::new(name);
        command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        // In a group of its own it gets no Ctrl-C, and so can finish while the server drains.
        command.process_group(0);
        Self { name, command }
    }

    /// Gives it `file` as its standard input.
    pub fn reading(mut self, mut file: &File) -> Result<Self, Error> {
        let input = file.rewind().and_then(|()| file.try_clone());
        self.command.stdin(input.map_err(temporary_file_error)?);
        Ok(self)
    }

    pub fn in_folder(mut self, folder: &Path) -> Self {
        self.command.current_dir(folder);
        self
    }

    /// Runs it while `consume` reads all its output. Gives `None` if the program failed.
    pub fn run<T>(
        mut self,
        limits: &Limits,
        consume: impl FnOnce(&mut BufReader<ChildStdout>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let explain = |source: io::Error| match source.kind() {
            ErrorKind::NotFound => Error::ProgramMissing { program: self.name },
            _ => Error::System { doing: "run a decoder", source },
        };
        let deadline = limits.deadline();
        deadline.check()?;
        let mut child = Reaped(self.command.spawn().map_err(explain)?);
        confine(&child.0, limits).map_err(explain)?;
        let stdout = child.0.stdout.take().expect("it was piped");

        let (consumed, wait) = mpsc::channel();
        thread::scope(|scope| {
            // Its return drops the child, which closes the pipe and so frees the reader.
            let watchdog = scope.spawn(move || {
                loop {
                    match wait.recv_timeout(POLL) {
                        Ok(true) => break,
                        Err(RecvTimeoutError::Timeout) => deadline.check()?,
                        Ok(false) | Err(RecvTimeoutError::Disconnected) => return Ok(false),
                    }
                }
                loop {
                    match child.0.try_wait().map_err(explain)? {
                        Some(status) => return Ok(status.success()),
                        None => deadline.check()?,
                    }
                    thread::sleep(Duration::from_millis(1));
                }
            });
            // The pipe stays open until the program has ended, so that its last writes succeed.
            let (mut output, consumed) = (BufReader::new(stdout), consumed);
            let result = consume(&mut output);
            consumed.send(result.is_ok()).ok();
            let succeeded = watchdog.join().expect("the watchdog does not panic")?;
            result.map(|value| succeeded.then_some(value))
        })
    }
}

/// A child that does not outlive its owner, on any path.
pub(crate) struct Reaped(pub Child);

impl Drop for Reaped {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

/// Set from outside, while the child is still loading its libraries. A `pre_exec` hook would make
/// the standard library `fork`, copying the page tables of a process that holds a model.
fn confine(child: &Child, limits: &Limits) -> io::Result<()> {
    let bounds = [
        (Resource::Data, limits.max_decode_bytes.saturating_sub(CODE_BYTES).max(MIB)),
        (Resource::Fsize, limits.max_decode_bytes),
        // This ends a child whose server was killed and can no longer end it.
        (Resource::Cpu, limits.decode_timeout.as_secs().saturating_add(1).saturating_mul(2)),
        (Resource::Core, 0),
    ];
    for (resource, bound) in bounds {
        let bound = Some(bound.min(getrlimit(resource).current.unwrap_or(u64::MAX)));
        prlimit(Some(Pid::from_child(child)), resource, Rlimit { current: bound, maximum: bound })?;
    }
    Ok(())
}

/// A file for a program that must seek. It has no name, so it vanishes however the server ends.
pub(crate) fn temporary_file(bytes: &[u8]) -> Result<File, Error> {
    let file = tempfile::tempfile().and_then(|mut file| file.write_all(bytes).map(|()| file));
    file.map_err(temporary_file_error)
}

pub(crate) fn temporary_file_error(source: io::Error) -> Error {
    Error::System { doing: "use a temporary file", source }
}

#[cfg(test)]
mod tests {
    use std::io::BufRead;
    use std::sync::atomic::Ordering;
    use std::time::Instant;

    use super::*;

    fn shell(script: &str) -> Program {
        Program::new("sh", &["-c", script])
    }

    fn output(script: &str, limits: &Limits) -> Result<Option<String>, Error> {
        shell(script).run(limits, |output| Ok(io::read_to_string(output).unwrap()))
    }

    #[test]
    fn a_missing_program_is_named_and_is_the_servers_fault() {
        let program = Program::new("no-such-ffmpeg", &[]);
        let error = program.run(&Limits::default(), |_| Ok(())).unwrap_err();
        assert!(error.is_server_fault());
        assert!(error.to_string().contains("no `no-such-ffmpeg` program"), "{error}");
    }

    #[test]
    fn a_stalled_child_times_out() {
        let limits = Limits { decode_timeout: Duration::from_millis(200), ..Limits::default() };
        for script in ["exec sleep 60", "exec sleep 60 >&-"] {
            assert!(matches!(output(script, &limits), Err(Error::TimedOut { .. })), "{script}");
        }
    }

    #[test]
    fn a_cancelled_child_is_killed_and_reaped() {
        let (limits, mut pid, start) = (Limits::default(), String::new(), Instant::now());
        let result = shell("echo $$; exec sleep 60").run(&limits, |output| {
            output.read_line(&mut pid).unwrap();
            limits.cancelled.store(true, Ordering::Relaxed);
            Ok(io::read_to_string(output).unwrap())
        });
        assert!(matches!(result, Err(Error::Cancelled)), "{result:?}");
        assert!(start.elapsed() < Duration::from_secs(30));
        assert!(!Path::new("/proc").join(pid.trim()).exists(), "{pid} is still there");
    }

    #[test]
    fn a_refusal_does_not_wait_for_the_child() {
        let start = Instant::now();
        let result = shell("exec sleep 60").run::<()>(&Limits::default(), |_| Err(Error::Empty));
        assert!(matches!(result, Err(Error::Empty)), "{result:?}");
        assert!(start.elapsed() < Duration::from_secs(30));
    }

    #[test]
    fn the_output_of_a_program_that_failed_is_dropped() {
        let output = |script| output(script, &Limits::default()).unwrap();
        assert_eq!(output("echo frames").as_deref(), Some("frames\n"));
        assert_eq!(output("echo frames; exit 69"), None);
        assert_eq!(output("echo frames; kill -KILL $$"), None);
    }

    #[test]
    fn the_childs_memory_is_bounded() {
        let limits = Limits::default().with_memory(CODE_BYTES + 64 * MIB);
        // The bound is set just after the child starts.
        let script = "until [ $(ulimit -d) = 65536 ]; do sleep 0.05; done; ulimit -d";
        assert_eq!(output(script, &limits).unwrap().unwrap().trim(), "65536");
    }
}
