//! What was asked of the engine, and how that becomes its settings on one host.

use std::time::Duration;

use anyhow::Result;
use jumar_engine::{Bytes, MAX_N, MediaRules, Policy, Settings, Speculation, Swap, Truncation};

use super::Config;

/// The part of the engine's [`Settings`] that does not depend on the host.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each field is described in `Settings`, under the same name")]
pub struct EngineConfig {
    pub max_model_len: Option<usize>,
    pub max_input_tokens: Option<usize>,
    pub truncation: Truncation,
    pub max_output_tokens: Option<usize>,
    pub max_n: usize,
    pub tokenizers: usize,
    pub seed: Option<u64>,
    pub use_generation_config: bool,
    pub policy: Policy,
    pub swap: Option<Swap>,
    pub max_num_seqs: usize,
    pub max_num_batched_tokens: usize,
    pub max_waiting_requests: Option<usize>,
    pub block_size: usize,
    pub enable_prefix_caching: bool,
    pub step_timeout: Duration,
    pub speculation: Option<Speculation>,
    pub profile: bool,
    pub media: MediaRules,
}

/// What the caller has found out about the machine that the engine will run on.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    /// This process's share of the memory that the machine or its cgroup has, if that is known.
    pub memory: Option<Bytes>,
    /// Whether the model runs anywhere but on the CPU.
    pub accelerated: bool,
    /// The most tokens of prompts that it reads in a step without stalling the streams.
    pub prompt_tokens_beside_streams: Option<usize>,
}

impl Default for EngineConfig {
    fn default() -> Self {
        Self {
            max_model_len: None,
            max_input_tokens: None,
            truncation: Truncation::Refuse,
            max_output_tokens: None,
            max_n: MAX_N,
            tokenizers: 8,
            seed: None,
            use_generation_config: true,
            policy: Policy::default(),
            swap: None,
            max_num_seqs: 32,
            max_num_batched_tokens: 512,
            max_waiting_requests: None,
            block_size: 32,
            enable_prefix_caching: true,
            step_timeout: Duration::from_secs(600),
            speculation: None,
            profile: false,
            media: MediaRules { access: Default::default(), images: 256, videos: 16, memory: None },
        }
    }
}

impl Config {
    /// The engine's settings on `host`.
    pub fn engine_settings(&self, host: Host) -> Result<Settings> {
        let asked = self.engine.clone();
        Ok(Settings {
            memory_limit: self.memory.limit(host.memory)?,
            cache_size: self.memory.cache_size(host.accelerated),
            prompt_tokens_beside_streams: host.prompt_tokens_beside_streams,
            replicas: self.parallel.replicas,
            body_room: Bytes(self.server.max_body_bytes.unwrap_or(0)),
            max_model_len: asked.max_model_len,
            max_input_tokens: asked.max_input_tokens,
            truncation: asked.truncation,
            max_output_tokens: asked.max_output_tokens,
            max_n: asked.max_n,
            tokenizers: asked.tokenizers,
            seed: asked.seed,
            use_generation_config: asked.use_generation_config,
            policy: asked.policy,
            swap: asked.swap,
            max_num_seqs: asked.max_num_seqs,
            max_num_batched_tokens: asked.max_num_batched_tokens,
            max_waiting_requests: asked.max_waiting_requests,
            block_size: asked.block_size,
            enable_prefix_caching: asked.enable_prefix_caching,
            step_timeout: asked.step_timeout,
            speculation: asked.speculation,
            profile: asked.profile,
            media: asked.media,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_defaults_are_the_engines_own_within_nine_tenths_of_the_host() {
        let memory = Some(Bytes(1000));
        let host = Host { memory, accelerated: false, prompt_tokens_beside_streams: None };
        let resolved = Config::default().engine_settings(host).unwrap();
        assert_eq!(format!("{resolved:?}"), format!("{:?}", Settings::new(Bytes(900))));
    }
}
