//! The tier on disk: a file for each block, at `v1/ab/ab…` under the folder, named by its key in hex.
//!
//! A file holds [`MAGIC`], the key's checksum of the block, and then the block. Its time of
//! modification is the block's recency. So the folder is its own index, blocks of formats that are no
//! longer in use age out, and any file may be deleted at any time. Nothing is synced, because what a
//! crash leaves half written fails its checksum.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use crate::index::{ENTRY_BYTES, Index};
use crate::{Key, Miss, Recency, lock};

/// The version of this layout is in both, so another version's files are never read or deleted.
const SUBFOLDER: &str = "v1";
const MAGIC: &[u8; 8] = b"jumarkv1";
const HEADER: usize = MAGIC.len() + 32;
/// The extension of a file that is being written.
const PARTIAL: &str = "partial";
/// File systems hand out space in units of about this.
const PAGE: u64 = 4 << 10;
/// A file's time may be this far behind its recency, so that a hot prefix costs no writes.
const STALE: Duration = Duration::from_secs(60);
/// A partial file that is older than this is no running server's.
const ABANDONED: Duration = Duration::from_secs(60);
/// Jobs beyond so many are dropped, which costs a miss at worst.
const MOST_JOBS: usize = 1 << 14;

type Job = Box<dyn FnOnce(&Files) + Send>;

/// Every change is made in order by one thread, so no caller waits for the disk unless it reads.
pub struct Disk {
    files: Arc<Files>,
    jobs: SyncSender<Job>,
    /// When each read that is in progress began, oldest first.
    reads: Mutex<Vec<Instant>>,
    timeout: Duration,
}

struct Files {
    root: PathBuf,
    least_cost: u64,
    /// With each entry, the recency that its file's time records.
    index: Mutex<Index<Recency>>,
    /// The latest write has failed. Only the first failure of a run is logged.
    is_failing: Mutex<bool>,
}

/// What a small file counts for, so that the index of a folder of `bytes` stays small.
fn least_cost(bytes: u64) -> u64 {
    (bytes >> 15).clamp(PAGE, 256 << 10)
}

/// The most memory that the index and the jobs of a folder of `bytes` take.
pub fn working_bytes(bytes: u64) -> u64 {
    bytes / least_cost(bytes) * ENTRY_BYTES + 128 * MOST_JOBS as u64
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

impl Disk {
    /// Finds what `folder` holds, and deletes the oldest of what is beyond `bytes`.
    pub fn open(folder: &Path, bytes: u64, timeout: Duration) -> io::Result<Self> {
        let (root, index) = (folder.join(SUBFOLDER), Mutex::new(Index::new(bytes)));
        let files = Files { root, least_cost: least_cost(bytes), index, is_failing: false.into() };
        files.scan();
        // A folder that cannot be written to is a mistake, and should not show only as misses.
        let probe = Key(rand::random());
        match files.write(probe, Recency(SystemTime::now()), &[]) {
            Err(error) if !is_full(&error) => return Err(error),
            _ => files.delete(probe),
        }

        let (files, (jobs, queue)) = (Arc::new(files), sync_channel::<Job>(MOST_JOBS));
        let own = Arc::clone(&files);
        let work = move || queue.iter().for_each(|job| job(&own));
        crate::thread("jumar-disk").spawn(work)?;
        Ok(Self { files, jobs, reads: Mutex::default(), timeout })
    }

    pub fn used(&self) -> u64 {
        lock(&self.files.index).used()
    }

    pub fn has(&self, key: &Key) -> bool {
        !self.is_stuck() && lock(&self.files.index).get(key).is_some()
    }

    /// Whether a read has gone on for longer than the timeout. Until it returns, the tier is empty.
    pub fn is_stuck(&self) -> bool {
        lock(&self.reads).first().is_some_and(|began| began.elapsed() > self.timeout)
    }

    /// Raises a block to `recency` if it is there. If not, it tells whether one of `bytes` would stay.
    pub fn wants(&self, key: Key, recency: Recency, bytes: u64) -> bool {
        let mut index = lock(&self.files.index);
        let Some(recorded) = index.touch(key, recency) else {
            return index.would_keep(recency, self.files.cost(HEADER as u64 + bytes));
        };
        if recency.0 > recorded.0 + STALE {
            *recorded = recency;
            self.later(move |files| {
                _ = File::open(files.path(key)).and_then(|file| file.set_modified(recency.0));
            });
        }
        false
    }

    /// Writes a block soon, and then drops what is `held` for it.
    pub fn save(&self, key: Key, recency: Recency, bytes: Arc<Vec<u8>>, held: impl Send + 'static) {
        self.later(move |files| {
            let write = || files.write(key, recency, &bytes);
            let written = files.making_room(recency, bytes.len() as u64, write);
            let was_failing = std::mem::replace(&mut *lock(&files.is_failing), written.is_err());
            match written {
                Ok(()) => files.count(key, recency, (HEADER + bytes.len()) as u64),
                Err(_) if was_failing => {}
                Err(error) => {
                    tracing::warn!(
                        "KV blocks are not being kept in {}: {error}",
                        files.root.display()
                    );
                }
            }
            drop((bytes, held));
        });
    }

    /// Reads a block of up to `most` bytes.
    pub fn read(&self, key: Key, most: u64) -> Result<Vec<u8>, Miss> {
        let path = self.files.path(key);
        let read = || {
            let (mut file, mut header) = (File::open(&path)?, [0; HEADER]);
            file.read_exact(&mut header)?;
            let length = file.metadata()?.len().saturating_sub(HEADER as u64).min(most);
            let mut bytes = Vec::with_capacity(length as usize);
            file.take(length).read_to_end(&mut bytes)?;
            let is_sound = header.strip_prefix(MAGIC) == Some(&key.checksum(&bytes)[..]);
            is_sound
                .then_some(bytes)
                .ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "its checksum is wrong"))
        };
        let began = Instant::now();
        lock(&self.reads).push(began);
        let outcome = read();
        lock(&self.reads).extract_if(.., |other| *other == began).next();
        outcome.map_err(|error: io::Error| {
            let cause = format!("{}: {error}", path.display());
            match error.kind() {
                ErrorKind::NotFound | ErrorKind::UnexpectedEof | ErrorKind::InvalidData => {
                    self.forget(key);
                    Miss::Damaged(cause)
                }
                _ => Miss::Unreadable(cause),
            }
        })
    }

    /// Removes a block, even if it has yet to be written.
    pub fn forget(&self, key: Key) {
        lock(&self.files.index).remove(&key);
        self.later(move |files| {
            lock(&files.index).remove(&key);
            files.delete(key);
        });
    }

    fn later(&self, job: impl FnOnce(&Files) + Send + 'static) {
        _ = self.jobs.try_send(Box::new(job));
    }
}

impl Files {
    fn path(&self, key: Key) -> PathBuf {
        let name = blake3::Hash::from(key.0).to_hex();
        self.root.join(&name[..2]).join(name.as_str())
    }

    fn cost(&self, file_bytes: u64) -> u64 {
        file_bytes.next_multiple_of(PAGE).max(self.least_cost)
    }

    /// It touches no file but those that this tier would have named so.
    fn scan(&self) {
        let (now, inside) =
            (SystemTime::now(), |path| fs::read_dir(path).into_iter().flatten().flatten());
        for file in inside(self.root.clone()).flat_map(|folder| inside(folder.path())) {
            let (path, name) = (file.path(), file.file_name());
            let hex = name.as_encoded_bytes().get(..2 * size_of::<Key>());
            let key = hex.and_then(|hex| blake3::Hash::from_hex(hex).ok()).map(|it| Key(it.into()));
            let (Some(key), Ok(facts)) = (key, file.metadata()) else { continue };
            let modified = facts.modified().map_or(now, |time| time.min(now));
            if path == self.path(key) && facts.is_file() {
                self.count(key, Recency(modified), facts.len());
            } else if path.extension() == Some(PARTIAL.as_ref()) && modified + ABANDONED < now {
                _ = fs::remove_file(path);
            }
        }
    }

    /// Calls `write` for a block of `bytes`. If the volume fills before the tier does, older blocks
    /// make room just the same, and it is called again.
    fn making_room(
        &self,
        recency: Recency,
        bytes: u64,
        write: impl Fn() -> io::Result<()>,
    ) -> io::Result<()> {
        write().or_else(|error| {
            if !is_full(&error) {
                return Err(error);
            }
            let mut index = lock(&self.index);
            let used = index.used().saturating_sub(2 * self.cost(bytes));
            let evicted = index.evict_down_to(used, Some(recency));
            drop(index);
            evicted.into_iter().for_each(|(key, _)| self.delete(key));
            write()
        })
    }

    /// Enters a file in the index, and deletes those that must make room.
    fn count(&self, key: Key, recency: Recency, file_bytes: u64) {
        let evicted = lock(&self.index).insert(key, recency, self.cost(file_bytes), recency);
        evicted.into_iter().for_each(|(key, _)| self.delete(key));
    }

    /// A block tells its prompt to whoever has the model, so only the owner may read it.
    fn write(&self, key: Key, recency: Recency, bytes: &[u8]) -> io::Result<()> {
        let path = self.path(key);
        // Another server may be writing the same block.
        let partial = path.with_extension(format!("{:x}.{PARTIAL}", rand::random::<u64>()));
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&path))?;
            let mut file =
                File::options().write(true).create_new(true).mode(0o600).open(&partial)?;
            file.write_all(&[&MAGIC[..], &key.checksum(bytes)].concat())?;
            file.write_all(bytes)?;
            fs::rename(&partial, &path)?;
            file.set_modified(recency.0)
        };
        write().inspect_err(|_| _ = fs::remove_file(&partial))
    }

    fn delete(&self, key: Key) {
        let path = self.path(key);
        if let Err(error) = fs::remove_file(&path)
            && error.kind() != ErrorKind::NotFound
        {
            tracing::warn!("cannot delete {}: {error}", path.display());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_a_full_volume_older_blocks_make_room_and_newer_ones_do_not() {
        let folder = tempfile::tempdir().unwrap();
        let files = Disk::open(folder.path(), 1 << 20, STALE).unwrap().files;
        let held = || Vec::from_iter((0..9).filter(|&it| files.path(Key([it; 32])).exists()));
        for number in [1, 2, 3, 4, 0] {
            let (key, recency) =
                (Key([number; 32]), Recency(SystemTime::UNIX_EPOCH + STALE * number.into()));
            let write = || match held().len() {
                3.. => Err(ErrorKind::StorageFull.into()),
                _ => files.write(key, recency, b"block"),
            };
            files.making_room(recency, 5, write).map(|()| files.count(key, recency, 5)).unwrap();
        }
        assert_eq!(held(), [0, 3, 4]);
        let full = || Err(ErrorKind::StorageFull.into());
        assert!(files.making_room(Recency(SystemTime::UNIX_EPOCH), 5, full).is_err());
        assert_eq!(held(), [0, 3, 4]);
    }
}
