//! Text on its way to a writer that may block for ever, such as a pipe that nobody reads.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::notice;

/// Lines are dropped while this many bytes are waiting. It is about 3,000 lines of the log.
const CAPACITY: usize = 512 << 10;
/// The longest that [`Queue::flush`] waits.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Hands lines to a thread that writes them, one `write_all` each. Adding one never waits.
pub struct Queue(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    writer: Mutex<Box<dyn Write + Send>>,
}

#[derive(Default)]
struct State {
    lines: VecDeque<String>,
    bytes: usize,
    /// The lines that were dropped after the last one in `lines`.
    dropped: u64,
    /// When the write in progress began.
    writing_since: Option<Instant>,
    has_thread: bool,
}

impl Queue {
    pub fn new(writer: impl Write + Send + 'static) -> Self {
        let writer = Mutex::new(Box::new(writer) as _);
        Self(Arc::new(Shared { state: Mutex::default(), changed: Condvar::new(), writer }))
    }

    /// Adds `line`, or drops it if the writer is too far behind. The gap is marked with a count.
    pub fn push(&self, line: String) {
        let mut state = self.0.state();
        if !state.has_thread {
            let shared = Arc::clone(&self.0);
            let thread = std::thread::Builder::new().name("log".into());
            state.has_thread = thread.spawn(move || shared.run()).is_ok();
        }
        if !state.has_thread {
            // A process that can start no thread must still be able to say so.
            self.0.write(&line);
        } else if state.bytes >= CAPACITY || state.dropped > 0 {
            state.dropped += 1;
        } else {
            state.add(line);
            self.0.changed.notify_all();
        }
    }

    /// Waits until all has been written, unless the writer is stuck.
    pub fn flush(&self) {
        let state = self.0.state();
        let stuck_for = state.writing_since.map_or(Duration::ZERO, |since| since.elapsed());
        let busy = |state: &mut State| !state.lines.is_empty() || state.writing_since.is_some();
        let timeout = FLUSH_TIMEOUT.saturating_sub(stuck_for);
        drop(self.0.changed.wait_timeout_while(state, timeout, busy));
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        let mut state = self.state();
        loop {
            let Some(line) = state.take() else {
                state.writing_since = None;
                self.changed.notify_all();
                state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            state.writing_since = Some(Instant::now());
            drop(state);
            self.write(&line);
            state = self.state();
        }
    }

    /// There is nowhere to report a failure, and the next line may fare better.
    fn write(&self, line: &str) {
        let mut writer = self.writer.lock().unwrap_or_else(PoisonError::into_inner);
        _ = writer.write_all(line.as_bytes());
    }
}

impl State {
    fn add(&mut self, line: String) {
        self.bytes += line.len();
        self.lines.push_back(line);
    }

    fn take(&mut self) -> Option<String> {
        let line = self.lines.pop_front()?;
        self.bytes -= line.len();
        if self.dropped > 0 && self.bytes < CAPACITY / 2 {
            let count = std::mem::take(&mut self.dropped);
            let gap = format!("{count} lines of the log were dropped, as it was not being read");
            self.add(notice::warning(&gap) + "\n");
        }
        Some(line)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn lines_that_nobody_reads_are_dropped_and_counted() {
        const LINES: usize = 2000;
        let (reader, writer) = std::io::pipe().unwrap();
        let queue = Queue::new(writer);
        (0..LINES).for_each(|number| queue.push(format!("{number:<999}\n")));
        queue.flush();

        let (mut lines, mut next, mut gaps) = (BufReader::new(reader).lines(), 0, 0);
        while next < LINES {
            let line = lines.next().unwrap().unwrap();
            let number: usize = line.split(' ').next().unwrap().parse().unwrap();
            if line.contains("dropped") {
                (next, gaps) = (next + number, gaps + 1);
            } else {
                assert_eq!(number, next);
                next += 1;
            }
        }
        assert!(next == LINES && gaps > 0);
        queue.push("read again\n".into());
        assert_eq!(lines.next().unwrap().unwrap(), "read again");
    }
}
