//! Where the log goes.

use std::path::PathBuf;

use clap::ValueEnum;
use tracing::level_filters::LevelFilter;

/// Where the log goes, and how much of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Log {
    /// The least that is logged.
    pub level: LevelFilter,
    /// How its lines are written.
    pub format: LogFormat,
    /// Which of the standard streams gets the log.
    pub console: Console,
    /// A file that gets it too.
    pub file: Option<Rotation>,
}

/// The form of the log's lines.
#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum LogFormat {
    /// For people
    #[default]
    Text,
    /// One object on each line
    Json,
}

/// A standard stream, or none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Console {
    /// Standard error.
    Stderr,
    /// Standard output.
    Stdout,
    /// Nothing, once the file is open.
    Silent,
}

/// A file that becomes `PATH.1` when it is full, as that becomes `PATH.2`, and so on.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotation {
    /// The file that is being written.
    pub path: PathBuf,
    /// The size at which it is full.
    pub bytes: u64,
    /// How many full ones to keep.
    pub kept: usize,
}

impl Default for Log {
    fn default() -> Self {
        Self {
            level: LevelFilter::INFO,
            format: LogFormat::Text,
            console: Console::Stderr,
            file: None,
        }
    }
}
