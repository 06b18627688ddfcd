//! The flags that say how much the engine takes on.

use std::time::Duration;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use jumar_engine::{Bytes, Speculation};

use super::values::{count, seconds, share, speculation};
use super::{Overlay, lay};
use crate::settings::Settings;

#[derive(Args, Clone)]
#[command(next_help_heading = "Memory and batching")]
pub struct Capacity {
    /// Tokens in a prompt and its answer [default: the model's, or less if that does not fit]
    #[arg(long, value_parser = count(1 << 24))]
    max_model_len: Option<usize>,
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
    #[arg(long, value_name = "SHARE", value_parser = share)]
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

impl Overlay for Capacity {
    fn apply(&self, settings: &mut Settings) {
        let (engine, memory) = (&mut settings.engine, &mut settings.memory);
        lay(&mut engine.max_model_len, &self.max_model_len);
        lay(&mut engine.max_num_seqs, &self.max_num_seqs);
        lay(&mut engine.max_num_batched_tokens, &self.max_num_batched_tokens);
        lay(&mut engine.max_waiting_requests, &self.max_waiting_requests);
        lay(&mut engine.block_size, &self.block_size);
        lay(&mut engine.speculation, &self.speculative_config);
        lay(&mut engine.step_timeout, &self.step_timeout);
        engine.enable_prefix_caching |= self.enable_prefix_caching;
        engine.enable_prefix_caching &= !self.no_enable_prefix_caching;
        lay(&mut memory.limit, &self.memory_limit);
        lay(&mut memory.share, &self.gpu_memory_utilization);
        lay(&mut memory.cache, &self.kv_cache_memory_bytes);
    }
}
