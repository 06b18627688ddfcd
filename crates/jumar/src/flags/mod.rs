//! The flags that several commands share. They take vLLM's names where it has one.

mod capacity;
mod compute;
mod http;
mod media;
mod values;

use anyhow::Result;
use clap::Args;

use self::capacity::Capacity;
pub use self::compute::ComputeFlags;
use self::compute::SplitFlags;
pub use self::http::Http;
use self::media::Media;
use crate::settings::{Environment, Settings, Source};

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

/// Where a model is.
#[derive(Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct SourceFlags {
    /// A folder, or a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct
    model: String,
    /// The branch, tag or commit of a Hugging Face model
    #[arg(long)]
    revision: Option<String>,
}

/// All that it takes to plan or start an engine.
#[derive(Args, Clone)]
pub struct EngineFlags {
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    compute: ComputeFlags,
    #[command(flatten)]
    split: SplitFlags,
    #[command(flatten)]
    capacity: Capacity,
    #[command(flatten)]
    media: Media,
}

impl SourceFlags {
    pub fn source(&self) -> Source {
        Source { model: self.model.clone(), revision: self.revision.clone() }
    }
}

impl EngineFlags {
    pub fn settings(&self) -> Result<Settings> {
        let mut settings = Settings { source: self.source.source(), ..Settings::default() };
        Environment::of_process().apply(&mut settings)?;
        for group in [&self.compute as &dyn Overlay, &self.split, &self.capacity, &self.media] {
            group.apply(&mut settings);
        }
        Ok(settings)
    }
}
