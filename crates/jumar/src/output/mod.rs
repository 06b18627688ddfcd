//! Standard output and standard error, either of which may be full, closed or left unread.
//!
//! `println!` panics when it cannot write, so the commands use [`outln!`] and [`errln!`].

pub mod notice;
mod queue;

use std::fmt::Arguments;
use std::io::{self, ErrorKind, Write};
use std::sync::{LazyLock, OnceLock};

use anyhow::{Result, bail};

pub use self::queue::Queue;

/// All that goes to standard error, so that the log and other messages stay in order.
pub static STDERR: LazyLock<Queue> = LazyLock::new(|| Queue::new(io::stderr()));
/// What a server writes to standard output. A command's results are never dropped, so they do
/// not pass through it.
pub static STDOUT: LazyLock<Queue> = LazyLock::new(|| Queue::new(io::stdout()));

/// Why standard output stopped taking a command's results.
static FAILURE: OnceLock<io::Error> = OnceLock::new();

/// Prints part of a command's results. A failure is kept for [`finish`] to report.
macro_rules! out {
    ($($text:tt)*) => { $crate::output::print(format_args!($($text)*)) };
}

/// Like [`out!`], with a newline.
macro_rules! outln {
    () => { $crate::output::out!("\n") };
    ($($text:tt)*) => { $crate::output::out!("{}\n", format_args!($($text)*)) };
}

/// Prints a line to standard error, after all that has been logged.
macro_rules! errln {
    ($($text:tt)*) => { $crate::output::eprint(format_args!("{}\n", format_args!($($text)*))) };
}

pub(crate) use {errln, out, outln};

pub fn print(text: Arguments) {
    if is_open() {
        // On a terminal, what was logged first should appear first.
        STDERR.flush();
        let mut stdout = io::stdout().lock();
        if let Err(error) = stdout.write_fmt(text).and_then(|()| stdout.flush()) {
            _ = FAILURE.set(error);
        }
    }
}

pub fn eprint(text: Arguments) {
    STDERR.push(text.to_string());
    STDERR.flush();
}

/// Prints a server's line to standard output, without waiting for a reader.
pub fn announce(line: &str) {
    STDERR.flush();
    STDOUT.push(format!("{line}\n"));
}

/// Whether all of a command's results have been written so far.
pub fn is_open() -> bool {
    FAILURE.get().is_none()
}

/// Writes what is still queued, and fails if results were lost. A reader that has seen enough and
/// left, as `head` does, is no failure.
pub fn finish() -> Result<()> {
    STDOUT.flush();
    STDERR.flush();
    match FAILURE.get() {
        Some(error) if error.kind() != ErrorKind::BrokenPipe => {
            bail!("cannot write to standard output: {error}")
        }
        _ => Ok(()),
    }
}
