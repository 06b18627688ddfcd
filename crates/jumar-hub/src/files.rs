//! Small operations on a cache that other processes use at the same time.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::Error;

/// The names in `folder` in order, or none if it cannot be read.
pub fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|it| it.file_name().into_string().ok()).collect();
    names.sort();
    names
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

pub fn create_folder(path: &Path) -> Result<(), Error> {
    fs::create_dir_all(path).map_err(Error::io(path))
}

/// Writes a file so that a reader sees the old one or the new, never a part.
pub fn replace(path: &Path, mut content: impl Read) -> Result<(), Error> {
    let folder = path.parent().unwrap_or(path);
    create_folder(folder)?;
    let mut attempt = || {
        // `File::create_new` follows the umask, where a plain temporary file would be private.
        let mut file = tempfile::Builder::new().make_in(folder, |it| fs::File::create_new(it))?;
        io::copy(&mut content, &mut file)?;
        file.persist(path)?;
        Ok(())
    };
    attempt().map_err(Error::io(path))
}

/// Waits for the lock at `path`, which is held until the result is dropped or the process dies.
pub fn lock(path: &Path) -> Result<fs::File, Error> {
    path.parent().map_or(Ok(()), create_folder)?;
    let lock = fs::File::create(path).map_err(Error::io(path))?;
    match lock.lock() {
        // Some network file systems have no locks. The size and hash checks still hold there.
        Err(error) if error.kind() != ErrorKind::Unsupported => Err(Error::io(path)(error)),
        _ => Ok(lock),
    }
}
