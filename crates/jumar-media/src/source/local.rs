//! Local files, from the one folder that the operator allows.

use std::fs::File;
use std::path::{self, Component, Path, PathBuf};

use percent_encoding::percent_decode_str;

use super::{read_bounded, strip_prefix};
use crate::Error;

/// The path in what follows `file:`.
pub(super) fn path_of(rest: &str) -> Result<PathBuf, Error> {
    let path = strip_prefix(rest, "//localhost").or(rest.strip_prefix("//")).unwrap_or(rest);
    let path = percent_decode_str(path).decode_utf8().map_err(|_| Error::NotAUrl)?;
    Ok(PathBuf::from(&*path))
}

pub(super) fn read(path: &Path, max_bytes: u64, folder: Option<&Path>) -> Result<Vec<u8>, Error> {
    // Every way of failing gets one answer, or the answers would map the disk.
    let (file, length) =
        open_within(folder.ok_or(Error::LocalFilesOff)?, path).ok_or(Error::NoSuchFile)?;
    read_bounded(file, Some(length), max_bytes, Error::unreachable)
}

fn open_within(folder: &Path, path: &Path) -> Option<(File, u64)> {
    let real_folder = folder.canonicalize().ok()?;
    // Judge the spelling before asking the disk: `/guess/../folder/a.png` resolves only if `/guess`
    // exists.
    let path = without_dots(path);
    let spelled_folder = without_dots(&path::absolute(folder).ok()?);
    if !path.starts_with(&real_folder) && !path.starts_with(spelled_folder) {
        return None;
    }
    let real = path.canonicalize().ok().filter(|real| real.starts_with(&real_folder))?;
    // Checked before opening, which on a named pipe would wait for a writer.
    let metadata = real.metadata().ok().filter(|metadata| metadata.is_file())?;
    Some((File::open(real).ok()?, metadata.len()))
}

/// Resolves `.` and `..` on the text alone, as in any URL.
fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            plain.pop();
        } else {
            plain.push(component);
        }
    }
    plain
}
