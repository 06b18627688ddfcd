//! A hidden folder that takes its real name once it is whole, and is otherwise removed.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Error, Result, anyhow, ensure};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use crate::process;

/// The status with which shells report an interrupted command.
const INTERRUPTED: i32 = 130;

pub struct Staging {
    path: PathBuf,
    out: PathBuf,
    /// The hidden folder, for as long as it exists. Whoever renames or removes it holds the lock.
    pending: Arc<Pending>,
    /// Waits for signals.
    _runtime: Runtime,
}

#[derive(Default)]
struct Pending(Mutex<Option<PathBuf>>);

impl Pending {
    fn lock(&self) -> MutexGuard<'_, Option<PathBuf>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Staging {
    /// Makes the folder. From here on SIGINT, SIGTERM and SIGHUP remove it and end the process.
    pub fn beside(out: &Path) -> Result<Self> {
        let vacant = fs::read_dir(out).map_or(!out.exists(), |mut files| files.next().is_none());
        ensure!(vacant, "--out: {} exists already, and will not be overwritten", out.display());

        let (runtime, pending) = (process::runtime()?, Arc::<Pending>::default());
        let stop = runtime.block_on(async {
            // Once this is caught, a limit on the size of files is an error like a full disk.
            drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
            process::stop_signal()
        })?;
        let watched = Arc::clone(&pending);
        runtime.spawn(async move {
            stop.await;
            let mut folder = watched.lock();
            remove(folder.take());
            std::process::exit(INTERRUPTED);
        });

        let mut folder = pending.lock();
        let path = folder.insert(create(out).map_err(|error| failed(out, error))?).clone();
        drop(folder);
        Ok(Self { path, out: out.to_owned(), pending, _runtime: runtime })
    }

    /// The folder, without anything that was written to it before.
    pub fn emptied(&self) -> Result<&Path> {
        let clear = || fs::read_dir(&self.path)?.try_for_each(|file| fs::remove_file(file?.path()));
        clear().map_err(|error| failed(&self.out, error))?;
        Ok(&self.path)
    }

    /// Gives the folder its name. That fails, rather than replace them, if files have appeared there.
    pub fn publish(self) -> Result<()> {
        let mut folder = self.pending.lock();
        let renamed = File::open(&self.path)
            .and_then(|folder| folder.sync_all())
            .and_then(|()| fs::rename(&self.path, &self.out));
        renamed.map_err(|error| failed(&self.out, error))?;
        *folder = None;
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        remove(self.pending.lock().take());
    }
}

fn create(out: &Path) -> io::Result<PathBuf> {
    let out = std::path::absolute(out)?;
    let parent = out.parent().unwrap_or(&out);
    fs::create_dir_all(parent)?;
    let everyone = Permissions::from_mode(0o777); // Less the umask.
    let mut hidden = tempfile::Builder::new();
    Ok(hidden.prefix(".jumar-partial-").permissions(everyone).tempdir_in(parent)?.keep())
}

/// Another thread may be adding a file to the folder at the same moment.
fn remove(folder: Option<PathBuf>) {
    let Some(folder) = folder else { return };
    while fs::remove_dir_all(&folder).is_err_and(|e| e.kind() == io::ErrorKind::DirectoryNotEmpty) {
    }
}

fn failed(out: &Path, error: io::Error) -> Error {
    anyhow!("--out: {}: {error}", out.display())
}
