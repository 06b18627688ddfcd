//! Reading PEM files.

use std::io::Read;

use rustls::pki_types::pem::PemObject;

use super::{File, SettingError};

/// Enough for a revocation list of 100,000 entries. It stops a path that leads to the wrong thing,
/// such as a shard of weights.
const MOST_BYTES: u64 = 8 << 20;

pub fn read(file: &File) -> Result<Vec<u8>, SettingError> {
    let mut bytes = Vec::new();
    std::fs::File::open(&file.value)
        .and_then(|open| open.take(MOST_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| file.blame(format!("cannot read it: {error}")))?;
    if bytes.len() as u64 > MOST_BYTES {
        return Err(file.blame(format!("it is larger than {} MiB", MOST_BYTES >> 20)));
    }
    // Editors on Windows put a byte order mark before the first line.
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

/// Each `T` in `file`, of which there must be one at least. Sections of other kinds are skipped.
pub fn all<T: PemObject>(file: &File, kind: &str) -> Result<Vec<T>, SettingError> {
    let found: Result<Vec<T>, _> = T::pem_slice_iter(&read(file)?).collect();
    match found {
        Ok(found) if found.is_empty() => Err(file.blame(format!("it holds no {kind} in PEM form"))),
        Ok(found) => Ok(found),
        Err(error) => Err(file.blame(format!("it is not valid PEM: {error}"))),
    }
}
