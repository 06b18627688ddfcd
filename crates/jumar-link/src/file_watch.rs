//! Reads files again when they change, so that keys and certificates rotate without a restart.
//!
//! It polls, because inotify misses changes on network file systems, and those that Kubernetes
//! makes by moving a link further up the path.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

const INTERVAL: Duration = Duration::from_millis(500);
/// Files that could not be used are tried again after this long. A certificate may be valid by then.
const RETRY: Duration = Duration::from_secs(60);

/// A file's inode, length and time of change, or `None` if it is missing.
type Stamp = Option<(u64, u64, i64, i64)>;

/// How many watches of each kind of file last failed to reload it. They belong to the process, and
/// begin before any server does.
static FAILING: Mutex<BTreeMap<&str, usize>> = Mutex::new(BTreeMap::new());

/// Some files, as they were when last read.
pub struct FileWatch {
    paths: Vec<PathBuf>,
    /// As the files were when they were last read, and at the last poll.
    read: Vec<Stamp>,
    polled: Vec<Stamp>,
}

impl FileWatch {
    /// It must be made before the files are first read, or a change in between would be missed.
    pub fn new(paths: Vec<PathBuf>) -> Self {
        let stamps = stamps(&paths);
        Self { paths, read: stamps.clone(), polled: stamps }
    }

    /// Calls `reload` after each change, on a thread that lasts as long as the process. `what` names
    /// the contents in the log. If `reload` fails, it must leave the old contents in use.
    pub fn spawn<E: Display>(
        mut self,
        what: &'static str,
        reload: impl Fn() -> Result<(), E> + Send + 'static,
    ) -> io::Result<()> {
        let mut failed: Option<Instant> = None;
        failing().entry(what).or_default();
        let watch = move || {
            loop {
                thread::sleep(INTERVAL);
                if self.has_changed() || failed.is_some_and(|at| at.elapsed() > RETRY) {
                    let had_failed = failed.is_some();
                    failed = reload()
                        .inspect(|()| tracing::info!("reloaded the {what}"))
                        .inspect_err(|error| tracing::warn!("keeping the old {what}: {error}"))
                        .is_err()
                        .then(Instant::now);
                    failing().entry(what).and_modify(|count| {
                        *count = *count + usize::from(failed.is_some()) - usize::from(had_failed);
                    });
                }
            }
        };
        thread::Builder::new().name("file-watch".into()).spawn(watch).map(drop)
    }

    /// A change counts once two polls agree on it, so that no file is read while it is half written.
    fn has_changed(&mut self) -> bool {
        let before = std::mem::replace(&mut self.polled, stamps(&self.paths));
        let has_changed = self.polled == before && self.polled != self.read;
        if has_changed {
            self.read = before;
        }
        has_changed
    }
}

/// Each kind of file that is watched, and whether older contents are in use because of a failure.
pub fn failed_reloads() -> Vec<(&'static str, bool)> {
    failing().iter().map(|(&what, &count)| (what, count > 0)).collect()
}

fn failing() -> MutexGuard<'static, BTreeMap<&'static str, usize>> {
    FAILING.lock().unwrap_or_else(PoisonError::into_inner)
}

fn stamps(paths: &[PathBuf]) -> Vec<Stamp> {
    let stamp = |file: fs::Metadata| (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
    paths.iter().map(|path| fs::metadata(path).ok().map(stamp)).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_change_counts_once_it_has_settled_even_behind_a_link() {
        let folder = tempfile::tempdir().unwrap();
        let [old, new, link] = ["old", "new", "link"].map(|name| folder.path().join(name));
        fs::write(&old, "a").unwrap();
        symlink(&old, &link).unwrap();
        let mut watch = FileWatch::new(vec![link.clone()]);
        assert!(!watch.has_changed());

        for part in ["", "hal", "half and all"] {
            fs::write(&old, part).unwrap();
            assert!(!watch.has_changed());
        }
        assert_eq!([watch.has_changed(), watch.has_changed()], [true, false]);

        fs::write(&new, "half and all").unwrap();
        fs::remove_file(&link).and_then(|()| symlink(&new, &link)).unwrap();
        assert_eq!([watch.has_changed(), watch.has_changed()], [false, true]);
    }
}
