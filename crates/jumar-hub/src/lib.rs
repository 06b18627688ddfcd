//! Turns a folder name or a Hugging Face id into a folder.
//!
//! This crate is internal to jumar and makes no promise of a stable API.
//!
//! Downloads go to the cache of Python's `huggingface_hub`, in its layout and under its locks, so
//! the two share files. Its variables apply: `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN`,
//! `HF_TOKEN_PATH`, `HF_HUB_OFFLINE` and `HF_HUB_DOWNLOAD_TIMEOUT`. Transfers are always plain
//! HTTP requests, which is all that `HF_HUB_DISABLE_XET` asks for.
//!
//! `hf-hub` is not used. Its 0.5 builds its own HTTP agent, which short of OpenSSL trusts only
//! bundled root certificates, and its 1.0 ignores `HF_HUB_DISABLE_XET`. Either fails behind the
//! proxies and mirrors that many servers sit behind.

mod cache;
mod client;
mod download;
mod error;
mod listing;
mod progress;
mod repo;
mod settings;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use self::cache::{Cache, Completeness};
use self::client::Client;
pub use self::error::Error;
use self::progress::Progress;
use self::repo::Repo;
use self::settings::Settings;

/// Which of a model's files are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fetch {
    /// All that serving needs.
    Everything,
    /// Configs, tokenizer and chat template.
    WithoutWeights,
}

/// The folder that holds `model`, which is a folder already or a hub id such as `Qwen/Qwen3-8B`.
///
/// `revision` is a branch, tag or commit, by default `main`, and does not apply to folders. A
/// complete snapshot in the cache is used without asking the hub whether its branch has moved.
/// Otherwise this blocks while it downloads, and reports progress on standard error.
pub fn resolve(model: &str, revision: Option<&str>, fetch: Fetch) -> Result<PathBuf, Error> {
    let path = Path::new(model);
    match path.metadata() {
        Ok(found) if found.is_dir() => return Ok(path.to_owned()),
        Ok(_) => return Err(Error::NotAFolder(path.to_owned())),
        Err(error)
            if error.kind() == std::io::ErrorKind::PermissionDenied && !repo::is_id(model) =>
        {
            return Err(Error::io(path)(error));
        }
        Err(_) => {}
    }
    let repo = Repo::new(model, revision)?;
    snapshot(&Settings::read(|name| std::env::var_os(name))?, &repo, fetch)
}

fn snapshot(settings: &Settings, repo: &Repo, fetch: Fetch) -> Result<PathBuf, Error> {
    let cache = Cache::new(&settings.cache, repo);
    let fallback = match cache.find(&repo.revision, fetch) {
        Some((folder, Completeness::Complete)) => return Ok(folder),
        Some((folder, Completeness::Usable)) => Some(folder),
        Some((_, Completeness::Lacking)) | None => None,
    };
    if settings.offline {
        return fallback.ok_or_else(|| Error::Offline(repo.id.clone()));
    }

    let client = Client::new(settings, repo);
    let listing = match client.listing() {
        Err(error @ Error::Unreachable { .. }) => return fallback.ok_or(error),
        listing => listing?,
    };
    if fetch == Fetch::Everything && !listing.has_weights() {
        return Err(Error::NoWeights(repo.id.clone()));
    }

    // Saved first, so that an interrupted snapshot is known to be incomplete.
    cache.save_listing(&listing)?;
    let folder = cache.snapshot(&listing.commit);
    let missing: Vec<_> = listing.missing_from(&folder, fetch).collect();
    let progress = Progress::start(&repo.id, &missing);
    for file in missing {
        download::fetch(&client, &cache, &listing.commit, file, &progress)?;
        progress.file_done(file);
    }
    cache.save_ref(&repo.revision, &listing.commit)?;
    Ok(folder)
}
