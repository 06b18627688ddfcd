//! The flags that several commands share. They take vLLM's names where it has one.

mod capacity;
mod compute;
mod download;
mod generation;
mod http;
mod media;
mod model;
mod pasted;
mod tolerated;
mod values;

use anyhow::Result;
use clap::Args;

use self::capacity::Capacity;
pub use self::compute::ComputeFlags;
use self::compute::SplitFlags;
use self::download::Download;
use self::generation::GenerationFlags;
pub use self::http::{Http, Security};
use self::media::Media;
pub use self::model::SourceFlags;
use self::model::{ChatFlags, ModelFlags};
pub use self::pasted::Pasted;
use crate::settings::{Environment, Settings};

/// A group of flags.
pub trait Overlay {
    /// Changes the settings that these flags mention.
    fn apply(&self, settings: &mut Settings);
}

/// Replaces `setting` if its flag was given.
fn lay<T: Clone + Into<S>, S>(setting: &mut S, flag: &Option<T>) {
    if let Some(value) = flag {
        *setting = value.clone().into();
    }
}

/// All that it takes to plan or start an engine.
#[derive(Args)]
pub struct EngineFlags {
    #[command(flatten)]
    pub source: SourceFlags,
    #[command(flatten)]
    download: Download,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    generation: GenerationFlags,
    #[command(flatten)]
    compute: ComputeFlags,
    #[command(flatten)]
    split: SplitFlags,
    #[command(flatten)]
    capacity: Capacity,
    #[command(flatten)]
    chat: ChatFlags,
    #[command(flatten)]
    media: Media,
}

impl EngineFlags {
    /// `settings`, with the environment and then these flags laid over them.
    pub fn over(&self, mut settings: Settings, environment: &Environment) -> Result<Settings> {
        environment.apply(&mut settings)?;
        let Self { source, download, model, generation, compute, split, capacity, chat, media } =
            self;
        let groups: [&dyn Overlay; _] =
            [source, download, model, generation, compute, split, capacity, chat, media];
        for group in groups {
            group.apply(&mut settings);
        }
        download.check(&settings)?;
        split.check(&settings)?;
        Ok(settings)
    }
}
