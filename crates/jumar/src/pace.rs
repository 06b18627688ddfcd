//! How many tokens of prompts a CPU reads in a step that streams are waiting for.
//!
//! Fewer shorten the gaps between a stream's tokens, and more spread a step's fixed costs. An
//! accelerator is fast enough to need no such limit.

use std::ops::RangeInclusive;

use jumar_config::Config;
use jumar_cpu::Kernels;
use jumar_graph::Setting;

use crate::{device, ranks};

/// For each thread, where the products use AVX-512's dot instructions.
const FAST: RangeInclusive<usize> = 44..=64;
/// Elsewhere a token takes two to three times as long, so this gives about the same wait.
const SLOW: RangeInclusive<usize> = 24..=48;
/// A model this wide gets the least, and a narrower one more in proportion. Its steps are brief
/// anyway, and their fixed costs weigh more: 24 would cost the 135M 5% to 8% of its throughput.
const NARROW: usize = 1536;

/// The limit for a model of this `width`, whose weights are `int8` or floats.
pub fn prompt_tokens(config: &Config, width: usize, int8: bool) -> Option<usize> {
    let compute = &config.compute;
    if config.origins.is_explicit(Setting::MaxNumBatchedTokens) || device::is_accelerated(compute) {
        return None;
    }
    // A token waits for a step in every stage, each of which has only its own threads.
    let stages = if ranks::is_job() { 1 } else { config.parallel.partition.stages() };
    let threads = device::threads(compute).div_ceil(config.parallel.replicas * stages);
    Some(threads * per_thread(device::likely_kernels(compute), width, int8))
}

/// `kernels` is `None` where ggml computes.
fn per_thread(kernels: Option<Kernels>, width: usize, int8: bool) -> usize {
    let (least, most) = match (kernels, int8) {
        (Some(Kernels::Avx512Bf16), _) | (Some(Kernels::Avx512Vnni), true) => FAST.into_inner(),
        _ => SLOW.into_inner(),
    };
    (least * NARROW / width).clamp(least, most)
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};
    use jumar_config::{CommandLine, EngineFlags, Environment};

    use super::*;
    use crate::launch::{Launch, engine_settings};

    #[test]
    fn the_engine_gets_the_limit_unless_the_size_of_a_step_was_chosen() {
        let limit = |more: &[&str]| {
            let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/models/llama/model");
            let words = [&["run", model, "--threads=3", "--kernels=portable"], more].concat();
            let matches = EngineFlags::augment_args(Command::new("run")).get_matches_from(words);
            let flags = EngineFlags::from_arg_matches(&matches).unwrap();
            let config = flags.config(&CommandLine::default(), &Environment::default()).unwrap();
            let launch = Launch::estimate(&config).unwrap();
            engine_settings(&launch.config, &launch.model)
                .unwrap()
                .resources
                .prompt_tokens_beside_streams
        };
        assert_eq!([limit(&[]), limit(&["--max-num-batched-tokens=512"])], [Some(3 * 48), None]);
    }

    #[test]
    fn only_products_with_dot_instructions_get_long_steps() {
        let pace = |kernels| [false, true].map(|int8| per_thread(kernels, 4096, int8));
        assert_eq!(pace(Some(Kernels::Avx512Bf16)), [44, 44]);
        assert_eq!(pace(Some(Kernels::Avx512Vnni)), [24, 44]);
        assert_eq!([pace(Some(Kernels::Avx2)), pace(None)], [[24, 24]; 2]);
    }

    #[test]
    fn a_narrow_model_gets_up_to_twice_as_many() {
        let pace = |width| per_thread(Some(Kernels::Avx2), width, false);
        assert_eq!([64, 576, 896, 1536].map(pace), [48, 48, 41, 24]);
    }
}
