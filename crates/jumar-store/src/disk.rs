//! The tier on disk: a file for each block, at `v1/ab/ab…` under the folder, named by its key in hex.
//!
//! A file holds [`MAGIC`], the key's checksum of the block, and then the block. Its time of
//! modification is the block's rank. So the folder is its own index, blocks of formats that are no
//! longer in use age out, and any file may be deleted at any time. Nothing is synced, because what a
//! crash leaves half written fails its checksum.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use crate::index::{ENTRY_BYTES, Index};
use crate::{Key, Miss, Rank, lock};

/// The version of this layout is in both, so another version's files are never read or deleted.
const SUBFOLDER: &str = "v1";
const MAGIC: &[u8; 8] = b"jumarkv1";
const HEADER: usize = MAGIC.len() + 32;
/// The extension of a file that is being written.
const PARTIAL: &str = "partial";
/// File systems hand out space in units of about this.
const PAGE: u64 = 4 << 10;
/// A file's time may be this far behind its rank, so that a hot prefix costs no writes.
const STALE: Duration = Duration::from_secs(60);
/// Jobs beyond so many are dropped, which costs a miss at worst.
const MOST_JOBS: usize = 1 << 14;

type Job = Box<dyn FnOnce(&Files) + Send>;

/// Every change is made in order by one thread, so no caller waits for the disk unless it reads.
pub struct Disk {
    files: Arc<Files>,
    jobs: SyncSender<Job>,
}

struct Files {
    root: PathBuf,
    least_cost: u64,
    /// With each entry, the rank that its file's time records.
    index: Mutex<Index<Rank>>,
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

impl Disk {
    /// Finds what `folder` holds, and deletes the oldest of what is beyond `bytes`.
    pub fn open(folder: &Path, bytes: u64) -> io::Result<Self> {
        let (root, index) = (folder.join(SUBFOLDER), Mutex::new(Index::new(bytes)));
        let files = Files { root, least_cost: least_cost(bytes), index, is_failing: false.into() };
        // A folder that cannot be written to is a mistake, and should not show only as misses.
        let probe = Key(rand::random());
        files.write(probe, Rank(SystemTime::now()), &[])?;
        files.delete(probe);
        files.scan()?;

        let (files, (jobs, queue)) = (Arc::new(files), sync_channel::<Job>(MOST_JOBS));
        let own = Arc::clone(&files);
        let work = move || queue.iter().for_each(|job| job(&own));
        crate::thread("jumar-disk").spawn(work)?;
        Ok(Self { files, jobs })
    }

    pub fn used(&self) -> u64 {
        lock(&self.files.index).used()
    }

    pub fn has(&self, key: &Key) -> bool {
        lock(&self.files.index).get(key).is_some()
    }

    /// Raises a block to `rank` if it is there. If not, it tells whether one of `bytes` would stay.
    pub fn wants(&self, key: Key, rank: Rank, bytes: u64) -> bool {
        let mut index = lock(&self.files.index);
        let Some(recorded) = index.touch(key, rank) else {
            return index.would_keep(rank, self.files.cost(HEADER as u64 + bytes));
        };
        if rank.0 > recorded.0 + STALE {
            *recorded = rank;
            self.later(move |files| {
                _ = File::open(files.path(key)).and_then(|file| file.set_modified(rank.0));
            });
        }
        false
    }

    /// Writes a block soon, and then drops what is `held` for it.
    pub fn save(&self, key: Key, rank: Rank, bytes: Arc<Vec<u8>>, held: impl Send + 'static) {
        self.later(move |files| {
            let written = files.write(key, rank, &bytes);
            let was_failing = std::mem::replace(&mut *lock(&files.is_failing), written.is_err());
            match written {
                Ok(()) => files.count(key, rank, (HEADER + bytes.len()) as u64),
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
            is_sound.then_some(bytes).ok_or_else(|| io::Error::other("its checksum is wrong"))
        };
        read().map_err(|error| Miss::Damaged(format!("{}: {error}", path.display())))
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
    fn scan(&self) -> io::Result<()> {
        let (now, folders) = (SystemTime::now(), fs::read_dir(&self.root)?.flatten());
        for file in folders.filter_map(|it| fs::read_dir(it.path()).ok()).flatten().flatten() {
            let (path, name) = (file.path(), file.file_name());
            let hex = name.as_encoded_bytes().get(..2 * size_of::<Key>());
            let key = hex.and_then(|hex| blake3::Hash::from_hex(hex).ok()).map(|it| Key(it.into()));
            let (Some(key), Ok(facts)) = (key, file.metadata()) else { continue };
            if path == self.path(key) && facts.is_file() {
                self.count(key, Rank(facts.modified()?.min(now)), facts.len());
            } else if path.extension().is_some_and(|extension| extension == PARTIAL) {
                _ = fs::remove_file(path);
            }
        }
        Ok(())
    }

    /// Enters a file in the index, and deletes those that must make room.
    fn count(&self, key: Key, rank: Rank, file_bytes: u64) {
        let evicted = lock(&self.index).insert(key, rank, self.cost(file_bytes), rank);
        evicted.into_iter().for_each(|(key, _)| self.delete(key));
    }

    /// A block tells its prompt to whoever has the model, so only the owner may read it.
    fn write(&self, key: Key, rank: Rank, bytes: &[u8]) -> io::Result<()> {
        let path = self.path(key);
        // Another server may be writing the same block.
        let partial = path.with_extension(format!("{:x}.{PARTIAL}", rand::random::<u64>()));
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&path))?;
            let mut file =
                File::options().write(true).create_new(true).mode(0o600).open(&partial)?;
            file.write_all(&[&MAGIC[..], &key.checksum(bytes)].concat())?;
            file.write_all(bytes)?;
            file.set_modified(rank.0)?;
            fs::rename(&partial, &path)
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
