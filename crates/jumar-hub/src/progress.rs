//! A bar on a terminal, and one plain line in a log.

use std::cell::Cell;

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::listing::File;

const STYLE: &str = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";

pub struct Progress {
    bar: ProgressBar,
    /// The size of the files that are finished.
    done: Cell<u64>,
}

impl Progress {
    pub fn start(id: &str, files: &[&File]) -> Self {
        let total = files.iter().map(|file| file.size).fold(0, u64::saturating_add);
        let bar = ProgressBar::new(total)
            .with_style(ProgressStyle::with_template(STYLE).expect("a valid template"))
            .with_message(format!("Downloading {id}"))
            .with_finish(ProgressFinish::AndClear);
        if bar.is_hidden() && !files.is_empty() {
            tracing::info!("downloading {} of {id}", HumanBytes(total));
        }
        Self { bar, done: Cell::new(0) }
    }

    /// The current file has reached `bytes`.
    pub fn file_at(&self, bytes: u64) {
        self.bar.set_position(self.done.get().saturating_add(bytes));
    }

    pub fn file_done(&self, file: &File) {
        self.file_at(file.size);
        self.done.set(self.bar.position());
    }
}
