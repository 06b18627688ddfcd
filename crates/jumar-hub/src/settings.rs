//! The environment variables of `huggingface_hub`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use crate::Error;

pub struct Settings {
    pub cache: PathBuf,
    pub endpoint: String,
    pub token: Option<String>,
    pub offline: bool,
    /// How long the hub may stay silent. A mirror can be slow to start on a file that is new to it.
    pub patience: Duration,
}

impl Settings {
    pub fn read(env: impl Fn(&str) -> Option<OsString>) -> Result<Self, Error> {
        let env = |name| env(name).filter(|value| !value.is_empty());
        let text = |name| env(name).map(|value| value.to_string_lossy().trim().to_owned());
        let user_home = env("HOME").map(PathBuf::from).or_else(std::env::home_dir);
        // Service files and Dockerfiles pass `~` on unexpanded, and Python expands it.
        let path = |name| {
            let path = PathBuf::from(env(name)?);
            match (path.strip_prefix("~"), &user_home) {
                (Ok(rest), Some(user_home)) => Some(user_home.join(rest)),
                _ => Some(path),
            }
        };

        let home = path("HF_HOME").or_else(|| {
            let caches =
                path("XDG_CACHE_HOME").or_else(|| Some(user_home.as_ref()?.join(".cache")));
            Some(caches?.join("huggingface"))
        });
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let token = text("HF_TOKEN").or_else(|| {
            let file = path("HF_TOKEN_PATH").or_else(|| in_home("token"))?;
            Some(std::fs::read_to_string(file).ok()?.trim().to_owned())
        });
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|it| it.parse::<u32>().ok());

        Ok(Self {
            cache: path("HF_HUB_CACHE").or_else(|| in_home("hub")).ok_or(Error::NoHome)?,
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token.filter(|token| !token.is_empty()),
            offline: text("HF_HUB_OFFLINE")
                .is_some_and(|it| matches!(&*it.to_lowercase(), "1" | "on" | "yes" | "true")),
            patience: Duration::from_secs(seconds.filter(|&it| it > 0).unwrap_or(60).into()),
        })
    }
}
