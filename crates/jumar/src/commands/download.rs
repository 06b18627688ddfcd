//! `jumar download`.

use anyhow::{Result, ensure};
use clap::Args;
use jumar_config::SourceFlags;
use jumar_hub::Fetch;

use crate::model::fetch_source;
use crate::output::outln;

#[derive(Args)]
pub struct Download {
    #[command(flatten)]
    source: SourceFlags,
}

impl Download {
    pub fn run(self) -> Result<()> {
        let source = self.source.source();
        ensure!(!source.model.is_empty(), "give a MODEL, such as Qwen/Qwen3-8B");
        outln!("{}", fetch_source(&source, Fetch::Everything)?.display());
        Ok(())
    }
}
