//! The child processes that decode images, as the server sees them.
//!
//! A worker is this same executable, started afresh so that it shares none of a model's memory.
//! It is kept for the next image, because starting one costs more than decoding a small picture.
//! Over a socket, it is sent a [`DecodeRequest`] as a line of JSON and then the file. It answers with a line
//! of JSON and then any pixels.

mod child;

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Stdio;
use std::sync::{Mutex, PoisonError};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::header::Header;
use crate::limits::{Deadline, POLL};
use crate::program::Reaped;
use crate::{Error, Filter, Frame, Limits, Size};

/// A worker's first line. No file is sent to a process that has not said it.
const GREETING: &str = "jumar image decoder";
/// More than the longest line that a worker writes.
const LINE_BYTES: u64 = 1 << 12;

#[derive(Serialize, Deserialize)]
struct DecodeRequest {
    task: Task,
    file_bytes: usize,
    /// What the worker may allocate. It dies if it asks for more.
    memory: u64,
    /// When the worker ends itself, in case the server was killed and cannot.
    seconds: u32,
}

#[derive(Serialize, Deserialize)]
enum Task {
    /// Answered by a `Result<Header, String>`.
    Measure,
    /// Answered by a `Result<(), String>`, and then the pixels.
    Decode { orientation: u8, resize: (Size, Filter) },
}

/// The workers that have nothing to do. The one that finished last is the next to be used.
#[derive(Default)]
pub(super) struct Workers(Mutex<Vec<Worker>>);

struct Worker {
    socket: UnixStream,
    process: Reaped,
}

impl Workers {
    pub fn measure(&self, file: &[u8], limits: &Limits) -> Result<Header, Error> {
        self.run(Task::Measure, file, limits, |link| read_line(link))
    }

    pub fn decode(
        &self,
        file: &[u8],
        orientation: u8,
        resize @ (size, _): (Size, Filter),
        limits: &Limits,
    ) -> Result<Frame, Error> {
        self.run(Task::Decode { orientation, resize }, file, limits, |link| {
            if let Err(reason) = read_line::<Result<(), String>>(link)? {
                return Ok(Err(reason));
            }
            let mut pixels = vec![0; size.rgb_bytes() as usize];
            link.read_exact(&mut pixels)?;
            Ok(Frame::new(size, pixels).ok_or_else(|| "it has no pixels".into()))
        })
    }

    fn run<T>(
        &self,
        task: Task,
        file: &[u8],
        limits: &Limits,
        receive: impl FnOnce(&mut BufReader<Link>) -> io::Result<Result<T, String>>,
    ) -> Result<T, Error> {
        let deadline = limits.deadline();
        let mut worker = self.take(&deadline).map_err(|source| {
            let failure = Error::System { doing: "start a process to decode images", source };
            deadline.check().err().unwrap_or(failure)
        })?;
        let memory = limits.max_decode_bytes;
        let seconds = limits.decode_timeout.as_secs().saturating_add(2);
        let job = DecodeRequest {
            task,
            file_bytes: file.len(),
            memory,
            seconds: seconds.min(1 << 20) as u32,
        };

        let mut link = Link { socket: &worker.socket, deadline: &deadline };
        let sent = write_line(&mut link, &job).and_then(|()| link.write_all(file));
        // On any failure the worker is dropped, which kills it.
        let Ok(answer) = sent.and_then(|()| receive(&mut BufReader::new(link))) else {
            deadline.check()?;
            return Err(worker.failure(memory));
        };
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(worker);
        answer.map_err(Error::bad_image)
    }

    /// An idle worker that is still alive, or else a new one.
    fn take(&self, deadline: &Deadline) -> io::Result<Worker> {
        loop {
            let idle = self.0.lock().unwrap_or_else(PoisonError::into_inner).pop();
            let Some(mut worker) = idle else { return Worker::start(deadline) };
            if matches!(worker.process.0.try_wait(), Ok(None)) {
                return Ok(worker);
            }
        }
    }
}

impl Worker {
    fn start(deadline: &Deadline) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(POLL))?;
        socket.set_write_timeout(Some(POLL))?;
        let mut command = child::command();
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        // In a group of its own it gets no Ctrl-C. It ends when the socket closes.
        let process = Reaped(command.process_group(0).spawn()?);
        drop(command);
        let greeting: String = read_line(&mut BufReader::new(Link { socket: &socket, deadline }))?;
        if greeting != GREETING {
            return Err(ErrorKind::InvalidData.into());
        }
        Ok(Self { socket, process })
    }

    /// Ends a worker that has stopped answering. The file is at fault only if the worker crashed,
    /// as it does when it runs out of memory, and not if something else ended it.
    fn failure(&mut self, memory: u64) -> Error {
        let status = self.process.0.kill().and_then(|()| self.process.0.wait());
        let source = match status {
            Ok(status) if matches!(status.signal(), Some(libc::SIGABRT | libc::SIGSEGV)) => {
                return Error::DecoderFailed { what: "image", limit: memory };
            }
            Ok(status) => io::Error::other(format!("its process ended with {status}")),
            Err(error) => error,
        };
        Error::System { doing: "decode the image", source }
    }
}

/// A worker's socket, whose reads and writes fail once the deadline has passed.
struct Link<'a> {
    socket: &'a UnixStream,
    deadline: &'a Deadline<'a>,
}

impl Link<'_> {
    fn retry(&self, mut call: impl FnMut(&UnixStream) -> io::Result<usize>) -> io::Result<usize> {
        loop {
            self.deadline.check().map_err(io::Error::other)?;
            match call(self.socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                done => return done,
            }
        }
    }
}

impl Read for Link<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(|mut socket| socket.read(buffer))
    }
}

impl Write for Link<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(|mut socket| socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_line(output: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    output.write_all((serde_json::to_string(value)? + "\n").as_bytes())
}

fn read_line<T: DeserializeOwned>(input: &mut impl BufRead) -> io::Result<T> {
    let mut line = String::new();
    input.take(LINE_BYTES).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
