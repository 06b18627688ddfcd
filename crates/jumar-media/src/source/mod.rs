//! From a URL to the bytes behind it.

mod address;
mod inline;
mod local;
mod remote;

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::limits::check_length;
use crate::{Error, Limits};

/// What the operator has opened to clients, beyond inline data and the public internet.
#[derive(Clone, Debug, Default)]
pub struct Access {
    /// The folder that local files may come from: `--allowed-local-media-path`.
    pub local_path: Option<PathBuf>,
    /// The only hosts that may be fetched, which may be private. With none, any public host may.
    pub domains: Vec<String>,
}

/// What a URL is, with the part of it that matters.
enum Source<'a> {
    Data(&'a str),
    Bare(&'a str),
    Remote(&'a str),
    File(&'a str),
    Path(&'a str),
}

impl<'a> Source<'a> {
    fn of(url: &'a str) -> Self {
        let url = url.trim();
        if let Some(rest) = strip_prefix(url, "data:") {
            Self::Data(rest)
        } else if strip_prefix(url, "http://").or(strip_prefix(url, "https://")).is_some() {
            Self::Remote(url)
        } else if let Some(rest) = strip_prefix(url, "file:") {
            Self::File(rest)
        } else if url.starts_with('/') && !url.starts_with(inline::JPEG_IN_BASE64) {
            Self::Path(url)
        } else {
            Self::Bare(url)
        }
    }
}

/// Reads at most `max_bytes` from a data, http(s) or file URL, an absolute path, or bare base64.
pub fn read(url: &str, max_bytes: u64, access: &Access, limits: &Limits) -> Result<Vec<u8>, Error> {
    let folder = access.local_path.as_deref();
    match Source::of(url) {
        Source::Data(rest) => inline::data_url(rest, max_bytes),
        Source::Bare(text) => inline::bare(text, max_bytes),
        Source::Remote(url) => remote::fetch(url, max_bytes, access, limits.fetch_timeout),
        Source::File(rest) => local::read(&local::path_of(rest)?, max_bytes, folder),
        Source::Path(path) => local::read(Path::new(path), max_bytes, folder),
    }
}

/// The pictures in a data URL that lists a video's frames between commas, as vLLM's
/// `data:video/jpeg;base64,` does. Any other URL gives `None`.
pub fn read_frames(url: &str, limits: &Limits) -> Option<Result<Vec<Vec<u8>>, Error>> {
    match Source::of(url) {
        Source::Data(rest) => inline::frames(rest, limits),
        _ => None,
    }
}

/// Whether a URL is its own data, so that [`read`] gives less than it is given.
pub fn is_inline(url: &str) -> bool {
    matches!(Source::of(url), Source::Data(_) | Source::Bare(_))
}

/// As `str::strip_prefix`, in any letter case.
fn strip_prefix<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    start.eq_ignore_ascii_case(prefix).then_some(rest)
}

/// Reads to the end. A `declared` length allows an early refusal, but is not trusted.
fn read_bounded(
    reader: impl Read,
    declared: Option<u64>,
    limit: u64,
    on_failure: impl FnOnce(io::Error) -> Error,
) -> Result<Vec<u8>, Error> {
    declared.map_or(Ok(()), |length| check_length(length, limit))?;
    let mut bytes = Vec::with_capacity(declared.unwrap_or(0) as usize);
    match reader.take(limit.saturating_add(1)).read_to_end(&mut bytes).map_err(on_failure)? {
        0 => Err(Error::Empty),
        length if length as u64 > limit => Err(Error::Overrun { limit }),
        _ => {
            bytes.shrink_to_fit();
            Ok(bytes)
        }
    }
}
