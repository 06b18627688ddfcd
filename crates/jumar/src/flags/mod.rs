//! The flags that several commands share. They take vLLM's names where it has one.

mod compute;
mod values;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use jumar_engine::{Bytes, CacheSize, MediaOptions, Settings, Speculation, host_memory};
use jumar_media::Access;
use serde::Deserialize;

pub use self::compute::Compute;
pub use self::values::seconds;
use self::values::{count, json, speculation};

const MEMORY_SHARE: f64 = 0.9;
/// Enough for the largest body, and for a photo of 12 megapixels.
pub const LEAST_MEDIA_MEMORY: Bytes = Bytes(320 << 20);

/// Where a model is.
#[derive(Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct Source {
    /// A folder, or a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct
    pub model: String,
    /// The branch, tag or commit of a Hugging Face model
    #[arg(long)]
    pub revision: Option<String>,
}

/// How much the engine takes on.
#[derive(Args, Clone)]
#[command(next_help_heading = "Memory and batching")]
pub struct Capacity {
    /// Tokens in a prompt and its answer [default: the model's, or less if that does not fit]
    #[arg(long, value_parser = count(1 << 24))]
    pub max_model_len: Option<usize>,
    /// Sequences that run at once [default: 32]
    #[arg(long, value_parser = count(1 << 16))]
    max_num_seqs: Option<usize>,
    /// Tokens in a step [default: 512]
    #[arg(long, value_parser = count(1 << 20))]
    max_num_batched_tokens: Option<usize>,
    /// Requests that may wait before more get a 429 [default: 256, or 4 x --max-num-seqs]
    #[arg(long, value_parser = RangedU64ValueParser::<usize>::new().range(..=1 << 20))]
    max_waiting_requests: Option<usize>,
    /// Tokens in a KV cache block, rounded up to a multiple of 16 [default: 32]
    #[arg(long, value_parser = count(1 << 12))]
    block_size: Option<usize>,
    /// The most that the process may hold, such as 8GiB; the KV cache takes what is left
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<Bytes>,
    /// The same, as a share of the host's or the cgroup's memory
    #[arg(long, value_name = "SHARE")]
    gpu_memory_utilization: Option<f64>,
    /// The size of the KV cache [default: that of the weights, or 512MiB if more]
    #[arg(long, value_name = "SIZE")]
    kv_cache_memory_bytes: Option<Bytes>,
    /// Reuse the KV cache of equal prefixes (the default)
    #[arg(long, overrides_with = "no_enable_prefix_caching")]
    enable_prefix_caching: bool,
    /// Compute every prompt from its start
    #[arg(long)]
    no_enable_prefix_caching: bool,
    /// Guess tokens from the prompt, as in '{"method": "ngram", "num_speculative_tokens": 5}'
    #[arg(long, value_name = "JSON", value_parser = speculation)]
    speculative_config: Option<Speculation>,
    /// Seconds after which a step counts as stuck, and health fails [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    step_timeout: Option<Duration>,
}

/// What requests may attach.
#[derive(Args, Clone)]
#[command(next_help_heading = "Images and video")]
pub struct Media {
    /// Limits on their size, such as '{"max_pixels": 200704, "fps": 1}'
    #[arg(long, value_name = "JSON", value_parser = json::<MediaOptions>)]
    pub mm_processor_kwargs: Option<MediaOptions>,
    /// How many a prompt may have [default: '{"image": 256, "video": 16}']
    #[arg(long, value_name = "JSON", value_parser = json::<Counts>)]
    limit_mm_per_prompt: Option<Counts>,
    /// Memory for fetching and decoding them, which bounds their size [default: 1280MiB]
    #[arg(long, value_name = "SIZE")]
    media_memory: Option<Bytes>,
    /// The folder that file:// URLs may read from
    #[arg(long, value_name = "FOLDER")]
    allowed_local_media_path: Option<PathBuf>,
    /// Hosts that may be fetched from although their addresses are private
    #[arg(long, value_name = "HOST", num_args = 1.., value_delimiter = ',')]
    allowed_media_domains: Vec<String>,
}

/// All that it takes to plan or start an engine.
#[derive(Args, Clone)]
pub struct EngineFlags {
    #[command(flatten)]
    pub source: Source,
    #[command(flatten)]
    pub compute: Compute,
    #[command(flatten)]
    pub capacity: Capacity,
    #[command(flatten)]
    pub media: Media,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Counts {
    image: Option<usize>,
    video: Option<usize>,
}

impl Capacity {
    /// The limit where `host` is what the host or its cgroup has, and whether the user set it.
    fn limit(&self, host: Option<Bytes>) -> Result<(Bytes, bool)> {
        let share = self.gpu_memory_utilization;
        if let Some(share) = share.filter(|&share| !(share > 0.0 && share <= 1.0)) {
            bail!("--gpu-memory-utilization: {share} is not above 0 and at most 1");
        }
        let of_host = |share: f64| host.map(|Bytes(all)| Bytes((all as f64 * share) as u64));
        let limit = match self.memory_limit {
            // A limit above the cgroup's would only move the failure to the kernel's OOM killer.
            Some(limit) => {
                Some(of_host(share.unwrap_or(1.0)).map_or(limit, |host| host.min(limit)))
            }
            None => of_host(share.unwrap_or(MEMORY_SHARE)),
        };
        let limit = limit.context("this system does not tell its memory; give --memory-limit")?;
        Ok((limit, self.memory_limit.is_some() || share.is_some()))
    }
}

impl EngineFlags {
    pub fn settings(&self) -> Result<Settings> {
        let (capacity, media) = (&self.capacity, &self.media);
        let (memory_limit, chosen) = capacity.limit(host_memory())?;
        let mut usual = Settings::new(memory_limit);
        if let Some(counts) = &media.limit_mm_per_prompt {
            usual.media.images = counts.image.unwrap_or(usual.media.images);
            usual.media.videos = counts.video.unwrap_or(usual.media.videos);
        }
        if let Some(folder) = media.allowed_local_media_path.as_ref().filter(|path| !path.is_dir())
        {
            bail!("--allowed-local-media-path: {} is not a folder", folder.display());
        }
        usual.media.memory = media.media_memory.unwrap_or(usual.media.memory);
        let allowed = LEAST_MEDIA_MEMORY..=Bytes(1 << 40);
        ensure!(
            allowed.contains(&usual.media.memory),
            "--media-memory: it must be from {LEAST_MEDIA_MEMORY} to 1 TiB"
        );
        usual.media.access = Access {
            local_path: media.allowed_local_media_path.clone(),
            domains: media.allowed_media_domains.clone(),
        };
        let by_limit = if chosen { CacheSize::Fill } else { CacheSize::Modest };
        Ok(Settings {
            max_model_len: capacity.max_model_len,
            max_num_seqs: capacity.max_num_seqs.unwrap_or(usual.max_num_seqs),
            max_num_batched_tokens: capacity
                .max_num_batched_tokens
                .unwrap_or(usual.max_num_batched_tokens),
            max_waiting_requests: capacity.max_waiting_requests,
            block_size: capacity.block_size.unwrap_or(usual.block_size),
            enable_prefix_caching: !capacity.no_enable_prefix_caching,
            cache_size: capacity.kv_cache_memory_bytes.map_or(by_limit, CacheSize::Exactly),
            step_timeout: capacity.step_timeout.unwrap_or(usual.step_timeout),
            speculation: capacity.speculative_config,
            profile: self.compute.profile,
            ..usual
        })
    }
}

#[cfg(test)]
mod tests {
    use clap::{Command, FromArgMatches};

    use super::*;

    #[test]
    fn no_flag_takes_the_limit_above_the_cgroups() {
        let limit = |flags: &[&str]| {
            let command = Capacity::augment_args(Command::new("jumar")).no_binary_name(true);
            let capacity = Capacity::from_arg_matches(&command.get_matches_from(flags)).unwrap();
            capacity.limit(Some(Bytes(2 << 30))).ok().map(|(Bytes(bytes), set)| (bytes >> 20, set))
        };
        assert_eq!(limit(&[]), Some((1843, false)));
        assert_eq!(limit(&["--gpu-memory-utilization", "0.9"]), Some((1843, true)));
        assert_eq!(limit(&["--memory-limit", "700MiB"]), Some((700, true)));
        assert_eq!(limit(&["--memory-limit", "64GiB"]), Some((2048, true)));
        assert_eq!(limit(&["--gpu-memory-utilization", "1.5"]), None);
    }
}
