//! Names on the hub. They become parts of URLs and paths, so each is checked before it is used.

use crate::Error;

pub const DEFAULT_REVISION: &str = "main";

/// A model's id and one of its revisions.
pub struct Repo {
    pub id: String,
    pub revision: String,
}

impl Repo {
    pub fn new(id: &str, revision: Option<&str>) -> Result<Self, Error> {
        let revision = revision.unwrap_or(DEFAULT_REVISION);
        if !is_id(id) {
            return Err(Error::NoSuchFolder(id.to_owned()));
        }
        if !revision.split('/').all(is_file_name) {
            return Err(Error::BadRevision(revision.to_owned()));
        }
        Ok(Self { id: id.to_owned(), revision: revision.to_owned() })
    }
}

/// Whether `text` has the form `owner/name`. Anything else was meant as a path.
pub fn is_id(text: &str) -> bool {
    let is_word = |word: &str| {
        is_file_name(word) && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    text.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name))
}

/// Whether `name` is a visible entry of whatever folder it is joined to.
pub fn is_file_name(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && !name.contains(['/', '\\', ':', '\0'])
}

/// Whether `text` is a SHA-1 or SHA-256 in hexadecimal, as commits and blobs are named.
pub fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
