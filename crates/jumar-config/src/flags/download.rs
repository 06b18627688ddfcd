//! The flags that say where a model's files come from.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;

use super::{FlagGroup, set_if_given};
use crate::Config;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct DownloadFlags {
    /// The cache that a model from a hub is kept in [default: that of the hub's Python client]
    #[arg(long, value_name = "DIR")]
    download_dir: Option<PathBuf>,
    /// vLLM's way to give HF_TOKEN. Alone, it asks for the saved token, as is the default
    #[arg(long, hide = true)]
    hf_token: Option<Option<String>>,
    /// vLLM can take this from another model
    #[arg(long, hide = true)]
    tokenizer: Option<PathBuf>,
    /// vLLM can take this from another model
    #[arg(long, hide = true)]
    hf_config_path: Option<PathBuf>,
    /// vLLM can take the tokenizer from another revision
    #[arg(long, hide = true)]
    tokenizer_revision: Option<String>,
}

impl FlagGroup for DownloadFlags {
    fn apply(&self, config: &mut Config) {
        set_if_given(&mut config.hub.download_dir, &self.download_dir);
        set_if_given(&mut config.hub.hf_token, &self.hf_token);
    }
}

impl DownloadFlags {
    /// All the files must come from one place.
    pub fn check(&self, config: &Config) -> Result<()> {
        let source = &config.source;
        for (flag, path) in
            [("--tokenizer", &self.tokenizer), ("--hf-config-path", &self.hf_config_path)]
        {
            ensure!(
                path.as_ref().is_none_or(|path| path == Path::new(&source.model)),
                "{flag} is not supported unless it equals MODEL; copy those files into the \
                 model's folder"
            );
        }
        ensure!(
            self.tokenizer_revision.is_none() || self.tokenizer_revision == source.revision,
            "--tokenizer-revision is not supported unless it equals --revision"
        );
        Ok(())
    }
}
