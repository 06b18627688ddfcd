//! One model's part of the cache that `huggingface_hub` keeps.
//!
//! ```text
//! .locks/models--OWNER--NAME/HASH.lock   held while that blob is written
//! models--OWNER--NAME/
//!     blobs/HASH                         a file's content; HASH.incomplete until it is whole
//!     snapshots/COMMIT/FILE              a link to a blob
//!     refs/REVISION                      the commit that a branch or tag was last seen at
//!     .jumar/COMMIT.json                 ours alone: the files that make that snapshot complete
//! ```

use std::collections::BTreeMap;
use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::listing::{File, Listing};
use crate::repo::{Repo, is_hash};
use crate::{Error, Fetch};

pub struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

pub enum Completeness {
    Complete,
    /// It may load, but the hub should be asked first if it can be.
    Usable,
    Lacking,
}

impl Cache {
    pub fn new(cache: &Path, repo: &Repo) -> Self {
        let name = format!("models--{}", repo.id.replace('/', "--"));
        Self { root: cache.join(&name), locks: cache.join(".locks").join(&name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    pub fn blob(&self, file: &File) -> PathBuf {
        self.root.join("blobs").join(&file.hash)
    }

    fn listing(&self, commit: &str) -> PathBuf {
        self.root.join(".jumar").join(format!("{commit}.json"))
    }

    /// The snapshot of `revision`, if the cache knows of one. Writes nothing, since a cache may be
    /// mounted read-only.
    pub fn find(&self, revision: &str, fetch: Fetch) -> Option<(PathBuf, Completeness)> {
        let named = fs::read_to_string(self.root.join("refs").join(revision));
        let commit = Some(named.as_deref().map_or(revision, str::trim)).filter(|it| is_hash(it))?;
        let folder = self.snapshot(commit);
        let completeness = match read_json::<Listing>(&self.listing(commit)) {
            Some(listing) => {
                let whole = listing.missing_from(&folder, fetch).next().is_none()
                    && (fetch == Fetch::WithoutWeights || listing.has_weights());
                if whole { Completeness::Complete } else { Completeness::Lacking }
            }
            None => judge_unlisted(&folder, fetch),
        };
        Some((folder, completeness))
    }

    pub fn save_listing(&self, listing: &Listing) -> Result<(), Error> {
        create_folder(&self.root.join("blobs"))?;
        create_folder(&self.snapshot(&listing.commit))?;
        replace(&self.listing(&listing.commit), &serde_json::json!(listing).to_string())
    }

    pub fn save_ref(&self, revision: &str, commit: &str) -> Result<(), Error> {
        if revision == commit {
            return Ok(());
        }
        replace(&self.root.join("refs").join(revision), commit)
    }

    /// Waits for the sole right to write `file`'s blob, which lasts until the result is dropped or
    /// the process dies.
    pub fn lock(&self, file: &File) -> Result<fs::File, Error> {
        create_folder(&self.locks)?;
        let path = self.locks.join(format!("{}.lock", file.hash));
        let lock = fs::File::create(&path).map_err(Error::io(&path))?;
        match lock.lock() {
            // Some network file systems have no locks. The size and hash checks still hold there.
            Err(error) if error.kind() != ErrorKind::Unsupported => Err(Error::io(&path)(error)),
            _ => Ok(lock),
        }
    }

    /// Shows `file`'s blob in a snapshot. The caller holds the blob's lock.
    pub fn link(&self, commit: &str, file: &File) -> Result<(), Error> {
        let path = self.snapshot(commit).join(&file.name);
        if file.is_at(&path) {
            return Ok(());
        }
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path).map_err(Error::io(&path))?;
        }
        // Relative, so that the cache can be moved or mounted elsewhere.
        #[cfg(unix)]
        let linked = std::os::unix::fs::symlink(Path::new("../../blobs").join(&file.hash), &path);
        #[cfg(not(unix))]
        let linked = fs::hard_link(self.blob(file), &path);
        linked.map_err(Error::io(&path))
    }
}

/// Judges a snapshot that another program made. Python fetches files one by one as it needs them,
/// so this looks for a sign that each part of a model was loaded.
fn judge_unlisted(folder: &Path, fetch: Fetch) -> Completeness {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let has = |name: &str| folder.join(name).is_file();
    let has_weights = || match read_json::<Index>(&folder.join("model.safetensors.index.json")) {
        Some(index) => index.weight_map.values().all(|shard| has(shard)),
        None => has("model.safetensors"),
    };
    let Some(config) = read_json::<serde_json::Value>(&folder.join("config.json")) else {
        return Completeness::Lacking;
    };
    if !has("tokenizer.json") || (fetch == Fetch::Everything && !has_weights()) {
        return Completeness::Lacking;
    }
    let has_processor = config.get("vision_config").is_none()
        || has("preprocessor_config.json")
        || has("processor_config.json");
    if has("tokenizer_config.json") && has("generation_config.json") && has_processor {
        Completeness::Complete
    } else {
        Completeness::Usable
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn create_folder(path: &Path) -> Result<(), Error> {
    fs::create_dir_all(path).map_err(Error::io(path))
}

/// Writes a small file so that a reader sees the old one or the new, never a part.
fn replace(path: &Path, content: &str) -> Result<(), Error> {
    let folder = path.parent().unwrap_or(path);
    create_folder(folder)?;
    let attempt = || {
        // `File::create_new` follows the umask, where a plain temporary file would be private.
        let mut file = tempfile::Builder::new().make_in(folder, |it| fs::File::create_new(it))?;
        file.write_all(content.as_bytes())?;
        file.persist(path)?;
        Ok(())
    };
    attempt().map_err(Error::io(path))
}
