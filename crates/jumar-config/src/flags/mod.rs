//! The flags of the commands. They take vLLM's names where it has one.

mod batch;
mod capacity;
mod command_line;
mod compute;
mod download;
mod generation;
mod groups;
mod http;
mod links;
mod lora;
mod media;
mod model;
mod observability;
mod pooling;
mod serve;
mod speculation;
mod splits;
mod store;
mod transfer;
mod values;
mod vllm;
mod yaml;

use anyhow::Result;
use clap::Args;

pub use self::batch::BatchFlags;
use self::capacity::CapacityFlags;
pub use self::command_line::CommandLine;
pub use self::compute::ComputeFlags;
use self::compute::ParallelFlags;
use self::download::DownloadFlags;
use self::generation::GenerationFlags;
use self::links::LinkFlags;
pub(crate) use self::lora::MAX_LORAS;
use self::media::MediaFlags;
pub use self::model::SourceFlags;
use self::model::{ChatFlags, ModelFlags};
pub use self::serve::ServeFlags;
use self::store::OffloadingFlags;
use crate::{Config, Environment};

/// A group of flags.
trait FlagGroup {
    /// Changes the settings that these flags mention.
    fn apply(&self, config: &mut Config);
}

/// Replaces `setting` if its flag was given.
fn set_if_given<T: Clone + Into<S>, S>(setting: &mut S, flag: &Option<T>) {
    if let Some(value) = flag {
        *setting = value.clone().into();
    }
}

/// All that it takes to plan or start an engine.
#[derive(Args)]
pub struct EngineFlags {
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    download: DownloadFlags,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    generation: GenerationFlags,
    #[command(flatten)]
    compute: ComputeFlags,
    #[command(flatten)]
    parallel: ParallelFlags,
    #[command(flatten)]
    links: LinkFlags,
    #[command(flatten)]
    capacity: CapacityFlags,
    #[command(flatten)]
    offloading: OffloadingFlags,
    #[command(flatten)]
    chat: ChatFlags,
    #[command(flatten)]
    media: MediaFlags,
}

impl EngineFlags {
    /// The defaults, overridden by the environment and then by these flags from `line`.
    pub fn config(&self, line: &CommandLine, environment: &Environment) -> Result<Config> {
        self.apply_to(Config::default(), line, environment)
    }

    fn apply_to(
        &self,
        mut config: Config,
        line: &CommandLine,
        environment: &Environment,
    ) -> Result<Config> {
        environment.apply(&mut config)?;
        let Self {
            source,
            download,
            model,
            generation,
            compute,
            parallel,
            links,
            capacity,
            offloading,
            chat,
            media,
        } = self;
        let groups: [&dyn FlagGroup; _] = [
            source, download, model, generation, compute, parallel, links, capacity, offloading,
            chat, media,
        ];
        for group in groups {
            group.apply(&mut config);
        }
        download.check(&config)?;
        parallel.finish(&mut config)?;
        links.check(&config)?;
        ParallelFlags::partition(&mut config, environment)?;
        config.notes.ignored.extend(line.ignored());
        Ok(config)
    }
}
