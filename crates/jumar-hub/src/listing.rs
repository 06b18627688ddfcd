//! Which of a repository's files a server needs.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Fetch;
use crate::repo::is_file_name;

/// The files of one commit that are worth fetching.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub commit: String,
    pub files: Vec<File>,
}

#[derive(Serialize, Deserialize)]
pub struct File {
    pub name: String,
    pub size: u64,
    /// The name of its blob: the SHA-256 of a large file, or git's id for a small one.
    pub hash: String,
}

impl File {
    pub fn is_weights(&self) -> bool {
        self.name.ends_with(".safetensors")
    }

    /// Whether `path` is, or links to, a file of this size.
    pub fn is_at(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|found| found.len() == self.size)
    }

    pub fn sha256(&self) -> Option<&str> {
        (self.hash.len() == 64).then_some(&self.hash)
    }
}

impl Listing {
    pub fn select(commit: String, mut files: Vec<File>) -> Self {
        files.retain(|file| {
            is_file_name(&file.name)
                && (file.is_weights()
                    || file.name.ends_with(".json")
                    || file.name.ends_with(".jinja"))
        });
        // Mistral's repositories hold every weight twice, the second time for its own runtime.
        let consolidated = |file: &File| file.name.starts_with("consolidated");
        if files.iter().any(|file| file.is_weights() && !consolidated(file)) {
            files.retain(|file| !consolidated(file));
        }
        // Small files first: the folder is then of some use while the weights arrive.
        files.sort_by_key(File::is_weights);
        Self { commit, files }
    }

    pub fn has_weights(&self) -> bool {
        self.files.iter().any(File::is_weights)
    }

    /// The wanted files that `snapshot` lacks, or has at the wrong size.
    pub fn missing_from(&self, snapshot: &Path, fetch: Fetch) -> impl Iterator<Item = &File> {
        self.files
            .iter()
            .filter(move |file| fetch == Fetch::Everything || !file.is_weights())
            .filter(move |file| !file.is_at(&snapshot.join(&file.name)))
    }
}
