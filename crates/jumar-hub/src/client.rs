//! The three requests that fetching a model takes: its commit, its files, and a file's content.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::Error;
use crate::listing::{File, Listing};
use crate::repo::{Repo, is_hash};
use crate::settings::Settings;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
    repo: &'a Repo,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, repo: &'a Repo) -> Self {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is light to build")]
        let crypto = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(crypto));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("jumar/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // The hub redirects to itself for renamed models, and to a CDN that needs no token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_per_read(Some(settings.patience));
        Self { agent: config.build().into(), settings, repo }
    }

    /// Pins the revision to a commit, so that a push meanwhile cannot mix two versions of a model.
    pub fn listing(&self) -> Result<Listing, Error> {
        let api = format!("{}/api/models/{}", self.settings.endpoint, self.repo.id);
        let url = format!("{api}/revision/{}", utf8_percent_encode(&self.repo.revision, RESERVED));
        let Revision { sha: commit } = self.json(&url)?;
        if !is_hash(&commit) {
            return Err(Error::BadAnswer { url, problem: "no commit in the answer".into() });
        }

        let entries: Vec<Entry> = self.json(&format!("{api}/tree/{commit}"))?;
        let files = entries.into_iter().filter(|entry| entry.kind == "file").map(|entry| File {
            name: entry.path,
            size: entry.size,
            hash: entry.lfs.map_or(entry.oid, |large| large.oid),
        });
        let listing = Listing::select(commit, files.collect());
        // A gated model lists its files to anyone, but with their hashes starred out.
        if !listing.files.iter().all(|file| is_hash(&file.hash)) {
            return Err(Error::Forbidden(self.repo.id.clone()));
        }
        Ok(listing)
    }

    /// A file's content from byte `from`, and where it really starts: a mirror may ignore ranges.
    pub fn open(&self, commit: &str, file: &File, from: u64) -> Result<(impl Read, u64), Error> {
        let name = utf8_percent_encode(&file.name, RESERVED);
        let url = format!("{}/{}/resolve/{commit}/{name}", self.settings.endpoint, self.repo.id);
        let response = self.get(&url, from)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { from } else { 0 };
        Ok((response.into_body().into_reader(), start))
    }

    fn json<T: DeserializeOwned>(&self, url: &str) -> Result<T, Error> {
        let body = self.get(url, 0)?.body_mut().read_to_vec().map_err(|it| self.unreachable(it))?;
        serde_json::from_slice(&body).map_err(|_| Error::BadAnswer {
            url: url.to_owned(),
            problem: "not the JSON that a hub sends".into(),
        })
    }

    fn get(&self, url: &str, from: u64) -> Result<Response<Body>, Error> {
        let mut request = self.agent.get(url);
        if let Some(token) = &self.settings.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("Range", format!("bytes={from}-"));
        }
        let response = request.call().map_err(|error| self.unreachable(error))?;
        if response.status().is_success() {
            Ok(response)
        } else {
            Err(self.refusal(url, &response))
        }
    }

    fn unreachable(&self, cause: ureq::Error) -> Error {
        let cause = cause.into_io().to_string();
        Error::Unreachable { endpoint: self.settings.endpoint.clone(), cause }
    }

    fn refusal(&self, url: &str, response: &Response<Body>) -> Error {
        let id = self.repo.id.clone();
        let code = response.headers().get("X-Error-Code").and_then(|code| code.to_str().ok());
        match (response.status().as_u16(), code) {
            (_, Some("GatedRepo")) | (403, _) => Error::Forbidden(id),
            (_, Some("RevisionNotFound")) => {
                Error::NoSuchRevision { id, revision: self.repo.revision.clone() }
            }
            (401, _) if self.settings.token.is_some() => Error::BadToken(id),
            (401, _) => Error::NeedsToken(id),
            (404, _) if url.contains("/revision/") => Error::NoSuchModel(id),
            _ => Error::BadAnswer { url: url.to_owned(), problem: response.status().to_string() },
        }
    }
}
