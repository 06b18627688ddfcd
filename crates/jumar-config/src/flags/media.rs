//! The flags that say what requests may attach.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use jumar_frontend::{Bytes, MediaIo, MediaOptions};
use serde::Deserialize;

use super::values::{folder, json};
use super::{FlagGroup, set_if_given};
use crate::Config;

/// Enough for the largest body, and for a photo of 12 megapixels.
const LEAST_MEDIA_MEMORY: Bytes = Bytes(320 << 20);

#[derive(Args)]
#[command(next_help_heading = "Images and video")]
pub struct MediaFlags {
    /// Limits on their size, such as '{"max_pixels": 200704, "fps": 1}'
    #[arg(long, value_name = "JSON", value_parser = json::<MediaOptions>)]
    mm_processor_kwargs: Option<MediaOptions>,
    /// Which frames to take from a video, such as '{"video": {"num_frames": 32}}'
    #[arg(long, value_name = "JSON", value_parser = json::<MediaIo>)]
    media_io_kwargs: Option<MediaIo>,
    /// How many a prompt may have [default: '{"image": 256, "video": 16}']
    #[arg(long, value_name = "JSON", value_parser = counts)]
    limit_mm_per_prompt: Option<Counts>,
    /// Memory for fetching and decoding them, which bounds their size [default: up to 1280MiB]
    #[arg(long, value_name = "SIZE", value_parser = media_memory)]
    media_memory: Option<Bytes>,
    /// The folder that file:// URLs may read from
    #[arg(long, value_name = "FOLDER", value_parser = folder)]
    allowed_local_media_path: Option<PathBuf>,
    /// The only hosts to fetch from, which may be private [default: any public one]
    #[arg(long, value_name = "HOST", num_args = 1.., value_delimiter = ',')]
    allowed_media_domains: Vec<String>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Counts {
    image: Option<usize>,
    video: Option<usize>,
    /// No model here takes any, so any limit is met.
    #[serde(rename = "audio")]
    _audio: Option<usize>,
}

/// JSON, or as older model cards have it, `image=5,video=5`.
fn counts(text: &str) -> Result<Counts> {
    let pair = |pair: &str| {
        let (kind, count) = pair.split_once('=')?;
        Some((kind.trim().to_owned(), count.trim().parse::<usize>().ok()?))
    };
    match text.split(',').map(pair).collect() {
        Some(pairs) => Ok(serde_json::from_value(pairs)?),
        None => Ok(json(text)?),
    }
}

fn media_memory(text: &str) -> Result<Bytes> {
    let bytes = text.parse().map_err(|problem| anyhow!("{problem}"))?;
    let allowed = LEAST_MEDIA_MEMORY..=Bytes(1 << 40);
    ensure!(allowed.contains(&bytes), "it must be from {LEAST_MEDIA_MEMORY} to 1 TiB");
    Ok(bytes)
}

impl FlagGroup for MediaFlags {
    fn apply(&self, config: &mut Config) {
        set_if_given(&mut config.model.media, &self.mm_processor_kwargs);
        if let Some(io) = &self.media_io_kwargs {
            config.model.media.io = io.clone().into();
        }
        let rules = &mut config.requests.media;
        if let Some(counts) = &self.limit_mm_per_prompt {
            set_if_given(&mut rules.images, &counts.image);
            set_if_given(&mut rules.videos, &counts.video);
        }
        set_if_given(&mut rules.memory, &self.media_memory);
        set_if_given(&mut rules.access.local_path, &self.allowed_local_media_path);
        if !self.allowed_media_domains.is_empty() {
            rules.access.domains.clone_from(&self.allowed_media_domains);
        }
    }
}
