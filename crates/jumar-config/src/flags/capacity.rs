//! The flags that say how much the engine takes on.

use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};
use jumar_engine::{Bytes, Order, Swap};
use jumar_graph::Setting;

use super::speculation::SpeculativeConfig;
use super::values::{MaxModelLen, count, gibibytes, max_model_len, seconds, share, tokens};
use super::{FlagGroup, set_if_given};
use crate::{Config, Origin};

#[derive(Args)]
#[command(next_help_heading = "Memory and batching")]
pub struct CapacityFlags {
    /// Tokens in a prompt and its answer [default: the model's, or less if that does not fit]
    #[arg(long, value_name = "N", value_parser = max_model_len, allow_negative_numbers = true)]
    max_model_len: Option<MaxModelLen>,
    /// Tokens in a prompt [default: one fewer]
    #[arg(long, value_name = "N", value_parser = tokens)]
    max_input_tokens: Option<usize>,
    /// Sequences that run at once, in each data-parallel group [default: 32, or as many recurrent states as fit]
    #[arg(long, value_name = "N", value_parser = count(1 << 16))]
    max_num_seqs: Option<usize>,
    /// Tokens in a step, in each data-parallel group [default: 512; on a CPU, while others decode, prompts get 24 to 64 a thread]
    #[arg(long, value_name = "N", value_parser = tokens)]
    max_num_batched_tokens: Option<usize>,
    /// Requests that may wait before more get a 429 [default: 256, or 4 x --max-num-seqs]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(..=1 << 20))]
    max_waiting_requests: Option<usize>,
    /// Tokens in a KV cache block, rounded up to a multiple of 16 [default: 32]
    #[arg(long, value_name = "N", value_parser = count(1 << 12))]
    block_size: Option<usize>,
    /// The most that the process may hold, such as 8GiB; requests get up to half of what the model leaves, and the KV cache the rest
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<Bytes>,
    /// --memory-limit as a share of the host's or the cgroup's memory, and of each card's
    #[arg(long, value_name = "SHARE", value_parser = share)]
    gpu_memory_utilization: Option<f64>,
    /// The KV cache of each rank [default: as much as the weights, or all of a card]
    #[arg(long, value_name = "SIZE")]
    kv_cache_memory_bytes: Option<Bytes>,
    /// GiB for the cache of preempted sequences, which are otherwise computed again
    #[arg(long, value_name = "GIB", value_parser = gibibytes)]
    swap_space: Option<Bytes>,
    /// The order of the queue [default: fcfs]
    #[arg(long, value_enum, value_name = "NAME")]
    scheduling_policy: Option<Scheduling>,
    /// Reuse the KV cache of equal prefixes (the default)
    #[arg(long, overrides_with = "no_enable_prefix_caching")]
    enable_prefix_caching: bool,
    /// Compute every prompt from its start
    #[arg(long)]
    no_enable_prefix_caching: bool,
    /// Speculative decoding, as in '{"method": "mtp", "num_speculative_tokens": 2}'; the methods are auto, ngram, mtp, draft_model and none [default: auto on the CPU, else none]
    #[arg(long, value_name = "JSON", value_parser = SpeculativeConfig::parse)]
    speculative_config: Option<SpeculativeConfig>,
    /// When a step counts as stuck, and health fails [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    step_timeout: Option<Duration>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scheduling {
    Fcfs,
    Priority,
    Feedback,
}

impl FlagGroup for CapacityFlags {
    fn apply(&self, config: &mut Config) {
        let Config { engine, requests, memory, .. } = config;
        set_if_given(
            &mut engine.max_model_len,
            &self.max_model_len.map(|MaxModelLen(tokens)| tokens),
        );
        set_if_given(&mut requests.max_input_tokens, &self.max_input_tokens);
        set_if_given(&mut engine.max_num_seqs, &self.max_num_seqs);
        engine.is_max_num_seqs_given |= self.max_num_seqs.is_some();
        set_if_given(&mut engine.max_num_batched_tokens, &self.max_num_batched_tokens);
        set_if_given(&mut requests.max_waiting_requests, &self.max_waiting_requests);
        set_if_given(&mut engine.block_size, &self.block_size);
        set_if_given(&mut engine.step_timeout, &self.step_timeout);
        engine.enable_prefix_caching |= self.enable_prefix_caching;
        engine.enable_prefix_caching &= !self.no_enable_prefix_caching;
        if let Some(space) = self.swap_space {
            let max_preempt_count = engine.swap.map_or(usize::MAX, |swap| swap.max_preempt_count);
            engine.swap = (space.0 > 0).then_some(Swap { space, max_preempt_count });
        }
        if let Some(policy) = self.scheduling_policy {
            let order = match policy {
                Scheduling::Fcfs => Order::FirstCome,
                Scheduling::Priority => Order::Priority,
                Scheduling::Feedback => Order::Feedback,
            };
            (engine.policy.prefill_order, engine.policy.decode_order) = (order, order);
        }
        if self.memory_limit.is_some() {
            memory.share = None;
            config.origins.set(Setting::GpuMemoryUtilization, Origin::Default);
        }
        set_if_given(&mut memory.limit, &self.memory_limit);
        set_if_given(&mut memory.share, &self.gpu_memory_utilization);
        set_if_given(&mut memory.cache, &self.kv_cache_memory_bytes);
        config.origins.set_flags(&[
            (Setting::MaxModelLen, self.max_model_len.is_some()),
            (Setting::MaxNumSeqs, self.max_num_seqs.is_some()),
            (Setting::MaxNumBatchedTokens, self.max_num_batched_tokens.is_some()),
            (Setting::BlockSize, self.block_size.is_some()),
            (Setting::SwapSpace, self.swap_space.is_some()),
            (Setting::GpuMemoryUtilization, self.gpu_memory_utilization.is_some()),
            (Setting::KvCacheMemoryBytes, self.kv_cache_memory_bytes.is_some()),
        ]);
        self.speculative_config.iter().for_each(|speculation| speculation.apply(config));
    }
}
