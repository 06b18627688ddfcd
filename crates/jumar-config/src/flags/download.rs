//! The flags that say where a model's files come from.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;

use super::{FlagGroup, set_if_given};
use crate::{Config, Source};

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct DownloadFlags {
    /// The cache that a model from a hub is kept in [default: that of the hub's Python client]
    #[arg(long, value_name = "DIR")]
    download_dir: Option<PathBuf>,
    /// vLLM's way to give HF_TOKEN. Alone, it asks for the saved token, as is the default
    #[arg(long, hide = true)]
    hf_token: Option<Option<String>>,
    /// The folder or hub id of a tokenizer and chat template to use [default: MODEL]
    #[arg(long, value_name = "SOURCE")]
    tokenizer: Option<String>,
    /// Its branch, tag or commit [default: --revision, if it is MODEL's own]
    #[arg(long, value_name = "NAME")]
    tokenizer_revision: Option<String>,
    /// vLLM can take this from another model
    #[arg(long, hide = true)]
    hf_config_path: Option<PathBuf>,
}

impl FlagGroup for DownloadFlags {
    fn apply(&self, config: &mut Config) {
        set_if_given(&mut config.hub.download_dir, &self.download_dir);
        set_if_given(&mut config.hub.hf_token, &self.hf_token);
        let own = &config.source.model;
        let other = self.tokenizer.as_ref().filter(|other| Path::new(other) != Path::new(own));
        if other.is_some() || self.tokenizer_revision.is_some() {
            let (model, revision) = (other.unwrap_or(own).clone(), self.tokenizer_revision.clone());
            config.tokenizer = Some(Source { model, revision });
        }
    }
}

impl DownloadFlags {
    /// The config must come from the same place as the weights.
    pub fn check(&self, config: &Config) -> Result<()> {
        ensure!(
            self.hf_config_path.as_ref().is_none_or(|path| path == Path::new(&config.source.model)),
            "--hf-config-path is not supported unless it equals MODEL; copy config.json into the \
             model's folder, or use --hf-overrides"
        );
        Ok(())
    }
}
