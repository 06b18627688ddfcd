//! The environment variables of `huggingface_hub` and of ModelScope's client.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use ureq::Proxy;

use crate::site::Site;
use crate::{Error, Options, proxy};

pub struct Settings {
    pub site: Site,
    pub cache: PathBuf,
    pub endpoint: String,
    pub token: Option<String>,
    pub offline: bool,
    pub symlinks: bool,
    /// The error is the name of a variable that is malformed.
    pub proxy: Result<Option<Proxy>, &'static str>,
    /// How long the hub may stay silent. A mirror can be slow to start on a file that is new to it.
    pub read_timeout: Duration,
    /// The wait before a request is repeated, which doubles each time.
    pub first_backoff: Duration,
}

/// Looks up the variables that are set and not empty.
struct Variables<F>(F);

impl Settings {
    pub fn read(options: &Options, env: impl Fn(&str) -> Option<OsString>) -> Result<Self, Error> {
        let env = Variables(env);
        let site =
            if env.is_on(&["VLLM_USE_MODELSCOPE"]) { Site::ModelScope } else { Site::HuggingFace };
        let (cache, endpoint, token) = match site {
            Site::HuggingFace => {
                let cache = env.path("HF_HUB_CACHE").or_else(|| env.path("HUGGINGFACE_HUB_CACHE"));
                let endpoint = env.text(&[site.endpoint_variable()]);
                (
                    cache.or_else(|| Some(env.hf_home()?.join("hub"))),
                    endpoint.unwrap_or_else(|| "huggingface.co".into()),
                    options.hf_token.clone().or_else(|| env.hf_token()),
                )
            }
            Site::ModelScope => {
                let cache = env.path("MODELSCOPE_CACHE");
                let endpoint = env.text(&[site.endpoint_variable(), "MODELSCOPE_DOMAIN"]);
                (
                    cache.or_else(|| Some(env.home()?.join(".cache/modelscope"))),
                    endpoint.unwrap_or_else(|| "modelscope.cn".into()),
                    env.text(&[site.token_variable()]),
                )
            }
        };
        let scheme = if endpoint.contains("://") { "" } else { "https://" };
        let endpoint = format!("{scheme}{}", endpoint.trim_end_matches('/'));
        let seconds = env.text(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|it| it.parse::<u32>().ok());

        Ok(Self {
            site,
            cache: options.download_dir.clone().or(cache).ok_or(Error::NoHome)?,
            proxy: proxy::choose(&endpoint, |name| env.text(&[name])),
            endpoint,
            token: token.filter(|token| !token.is_empty()),
            offline: env.is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            symlinks: !env.is_on(&["HF_HUB_DISABLE_SYMLINKS"]),
            read_timeout: Duration::from_secs(seconds.filter(|&it| it > 0).unwrap_or(60).into()),
            first_backoff: Duration::from_millis(500),
        })
    }
}

impl<F: Fn(&str) -> Option<OsString>> Variables<F> {
    fn get(&self, name: &str) -> Option<OsString> {
        self.0(name).filter(|value| !value.is_empty())
    }

    /// The first of `names` that is set.
    fn text(&self, names: &[&str]) -> Option<String> {
        Some(names.iter().find_map(|name| self.get(name))?.to_string_lossy().trim().to_owned())
    }

    fn is_on(&self, names: &[&str]) -> bool {
        self.text(names)
            .is_some_and(|it| matches!(&*it.to_lowercase(), "1" | "on" | "yes" | "true"))
    }

    /// Service files and Dockerfiles pass `~` on unexpanded, and Python expands it.
    fn path(&self, name: &str) -> Option<PathBuf> {
        let path = PathBuf::from(self.get(name)?);
        match (path.strip_prefix("~"), self.home()) {
            (Ok(rest), Some(home)) => Some(home.join(rest)),
            _ => Some(path),
        }
    }

    fn home(&self) -> Option<PathBuf> {
        self.get("HOME").map(PathBuf::from).or_else(std::env::home_dir)
    }

    fn hf_home(&self) -> Option<PathBuf> {
        let caches = || self.path("XDG_CACHE_HOME").or_else(|| Some(self.home()?.join(".cache")));
        self.path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
    }

    fn hf_token(&self) -> Option<String> {
        self.text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(|| {
            let file =
                self.path("HF_TOKEN_PATH").or_else(|| Some(self.hf_home()?.join("token")))?;
            Some(std::fs::read_to_string(file).ok()?.trim().to_owned())
        })
    }
}
