//! Running a program on a stranger's file: bounded in time and memory, and always reaped.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek};
use std::process::{Child, ChildStderr, ChildStdout, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use crate::{Error, Limits};

/// Runs `program` with `input` as its standard input, while `consume` reads its output.
///
/// A failing exit code is not an error, since `ffmpeg` gives one for a damaged clip whose good
/// frames it has delivered. `consume` judges by what arrives.
pub(super) fn run<T>(
    program: &'static str,
    arguments: &[&str],
    input: Option<&File>,
    limits: &Limits,
    consume: impl FnOnce(&mut BufReader<ChildStdout>) -> Result<T, Error>,
) -> Result<T, Error> {
    let explain = |source: io::Error| match source.kind() {
        ErrorKind::NotFound => Error::FfmpegMissing { program },
        _ => Error::System { doing: "run ffmpeg", source },
    };
    let began = Instant::now();
    let mut child = spawn(program, arguments, input, limits).map_err(explain)?;
    let stdout = child.0.stdout.take().expect("it was piped");
    let stderr = child.0.stderr.take().expect("it was piped");

    let (limit, (stop, stopped)) = (limits.decode_timeout, mpsc::channel());
    thread::scope(|scope| {
        let exited = stop.clone();
        let log = scope.spawn(move || {
            let out_of_memory = reports_no_memory(stderr);
            exited.send(()).ok();
            out_of_memory
        });
        // Killing the child closes its pipes, which frees the other two threads.
        let watchdog = scope.spawn(move || {
            stopped.recv_timeout(limit.saturating_sub(began.elapsed())).ok();
            let timed_out = began.elapsed() >= limit;
            child.0.kill().ok();
            (timed_out, child.0.wait())
        });

        let result = consume(&mut BufReader::new(stdout));
        if result.is_err() {
            stop.send(()).ok();
        }
        let (timed_out, status) = watchdog.join().expect("the watchdog does not panic");
        let status = status.map_err(explain)?;
        if timed_out {
            Err(Error::TimedOut { doing: "decoding the video", limit })
        } else if log.join().expect("reading the log does not panic") {
            // Serving the frames up to here would pass a sound clip off as a shorter one.
            Err(Error::VideoOutOfMemory { limit: limits.ffmpeg_bytes() })
        } else if result.is_ok() && status.code().is_none() {
            Err(Error::bad_video(format!("{program} ended with {status}")))
        } else {
            result
        }
    })
}

/// A child that does not outlive its owner, on any path.
struct Reaped(Child);

impl Drop for Reaped {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

fn spawn(
    program: &str,
    arguments: &[&str],
    input: Option<&File>,
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))] limits: &Limits,
) -> io::Result<Reaped> {
    let stdin = match input {
        Some(mut file) => file.rewind().and_then(|()| file.try_clone())?.into(),
        None => Stdio::null(),
    };
    let mut command = Command::new(program);
    command.args(arguments).stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
    let child = Reaped(command.spawn()?);
    #[cfg(target_os = "linux")]
    confine(&child.0, limits)?;
    Ok(child)
}

/// Set from outside, while the child is still loading its libraries. A `pre_exec` hook would make
/// the standard library `fork`, copying the page tables of a process that holds a model.
#[cfg(target_os = "linux")]
fn confine(child: &Child, limits: &Limits) -> io::Result<()> {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

    // The bound on CPU time ends a child whose server was killed and can no longer end it.
    let seconds = limits.decode_timeout.as_secs().saturating_add(1).saturating_mul(2);
    let bounds =
        [(Resource::Data, limits.ffmpeg_bytes()), (Resource::Cpu, seconds), (Resource::Core, 0)];
    for (resource, bound) in bounds {
        let bound = Some(bound.min(getrlimit(resource).current.unwrap_or(u64::MAX)));
        prlimit(Some(Pid::from_child(child)), resource, Rlimit { current: bound, maximum: bound })?;
    }
    Ok(())
}

/// Reads the log to its end, a bounded line at a time: a damaged clip can fill it without pause.
fn reports_no_memory(stderr: ChildStderr) -> bool {
    let (mut log, mut line, mut found) = (BufReader::new(stderr), Vec::new(), false);
    while log.by_ref().take(4096).read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
        let text = String::from_utf8_lossy(&line);
        found |= text.contains("Cannot allocate memory") || text.contains("get_buffer() failed");
        line.clear();
    }
    found
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::path::Path;
    use std::time::Duration;

    use super::*;

    fn output(script: &str, limits: &Limits) -> Result<String, Error> {
        run("sh", &["-c", script], None, limits, |output| Ok(io::read_to_string(output).unwrap()))
    }

    #[test]
    fn a_missing_program_is_named_and_is_the_servers_fault() {
        let error = run("no-such-ffmpeg", &[], None, &Limits::default(), |_| Ok(())).unwrap_err();
        assert!(error.is_server_fault());
        assert!(error.to_string().contains("no `no-such-ffmpeg` program"), "{error}");
    }

    #[test]
    fn a_stalled_child_is_killed_and_reaped() {
        let limits = Limits { decode_timeout: Duration::from_secs(1), ..Limits::default() };
        let (mut pid, start) = (String::new(), Instant::now());
        // A slow machine may not have started the shell within the limit.
        while pid.is_empty() {
            let result = run("sh", &["-c", "echo $$; exec sleep 60"], None, &limits, |output| {
                Ok(output.read_to_string(&mut pid).unwrap())
            });
            assert!(matches!(result, Err(Error::TimedOut { .. })), "{result:?}");
            assert!(start.elapsed() < Duration::from_secs(30));
        }
        assert!(!Path::new("/proc").join(pid.trim()).exists(), "{pid} is still there");
    }

    #[test]
    fn a_refusal_does_not_wait_for_the_child() {
        let start = Instant::now();
        let result = run::<()>("sleep", &["60"], None, &Limits::default(), |_| Err(Error::Empty));
        assert!(matches!(result, Err(Error::Empty)), "{result:?}");
        assert!(start.elapsed() < Duration::from_secs(30));
    }

    #[test]
    fn output_survives_a_failing_exit_code_but_not_a_crash() {
        let limits = Limits::default();
        assert_eq!(output("echo frames; exit 69", &limits).unwrap(), "frames\n");
        let crash = output("echo frames; kill -KILL $$", &limits);
        assert!(matches!(crash, Err(Error::Undecodable { .. })), "{crash:?}");
    }

    #[test]
    fn the_childs_memory_is_bounded() {
        let limits = Limits::default();
        // The bound is set just after the child starts.
        let bound = (limits.ffmpeg_bytes() / 1024).to_string();
        let script = format!("until [ $(ulimit -d) = {bound} ]; do sleep 0.05; done; ulimit -d");
        assert_eq!(output(&script, &limits).unwrap().trim(), bound);
    }
}
