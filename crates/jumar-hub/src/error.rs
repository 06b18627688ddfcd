use std::io;
use std::path::{Path, PathBuf};

/// Why a model could not be found or fetched. Each message says what to do about it.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages are the documentation")]
pub enum Error {
    #[error("{0}: no such folder (a hub id has the form owner/name)")]
    NoSuchFolder(String),
    #[error("{} is a file; give the model's folder", .0.display())]
    NotAFolder(PathBuf),
    #[error("revision {0:?} is not the name of a branch, tag or commit")]
    BadRevision(String),
    #[error("no home folder to keep models in; set HF_HOME")]
    NoHome,
    #[error("{0} is not complete in the cache; unset HF_HUB_OFFLINE to download it")]
    Offline(String),
    #[error("cannot reach {endpoint} ({cause}); check the network, or set HF_ENDPOINT to a mirror")]
    Unreachable { endpoint: String, cause: String },
    /// To a stranger, the hub answers alike for private models and for those that do not exist.
    #[error("{0} is neither a folder nor a public model; check the name, or set HF_TOKEN")]
    NeedsToken(String),
    #[error("the hub refused the access token for {0}; set HF_TOKEN to a valid one")]
    BadToken(String),
    #[error("no access to {0}; accept its terms on the hub, and set HF_TOKEN for that account")]
    Forbidden(String),
    #[error("{0} is neither a folder nor a model on the hub; check the name")]
    NoSuchModel(String),
    #[error("{id} has no revision {revision}; check the branch, tag or commit")]
    NoSuchRevision { id: String, revision: String },
    #[error("{0} has no safetensors weights; choose a model that has")]
    NoWeights(String),
    #[error("{url}: {problem}; try again, or check HF_ENDPOINT")]
    BadAnswer { url: String, problem: String },
    #[error("download of {file} broke off ({cause}); run again to resume it")]
    Interrupted { file: String, cause: String },
    #[error("{0} arrived damaged and was discarded; run again, or check HF_ENDPOINT")]
    Damaged(String),
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
}

impl Error {
    /// For `map_err`: names the file that an operation failed on.
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }
}
