//! The default on a host with several NUMA nodes: a rank for each, if the model takes well to it.
//!
//! Decoding is bound by memory. A rank reads only its own node's, so the bandwidths add up.

use anyhow::Result;
use jumar_config::{Compute, Config, Parallel};
use jumar_engine::Bytes;
use jumar_graph::{AttentionBounds, Op};
use jumar_models::Capacity;
use jumar_ranks::CpuSet;

use crate::launch::Launch;
use crate::{device, tradeoff};

/// Smaller weights would leave a rank little to read between two collectives. It is an estimate.
pub const LEAST_WEIGHTS: Bytes = Bytes(1 << 30);
/// With this many tokens of KV cache for each sequence, having fewer than one rank would is no loss.
const AMPLE_TOKENS: usize = 4096;
/// What a rank's weights may gain by being rounded up to huge pages.
const ROUNDING_BYTES: u64 = 4 << 20;

/// The numbers of ranks to try on this host, most first. There are none once the operator has split
/// the model in any way, or asked for one rank, or placed its memory.
pub fn candidates(config: &Config) -> Vec<usize> {
    match is_left_to_us(config) && !CpuSet::has_memory_policy() {
        true => CpuSet::allowed().ranks_by_node(device::threads(&config.compute)),
        false => Vec::new(),
    }
}

fn is_left_to_us(config: &Config) -> bool {
    let split = Parallel { allow_unencrypted: false, ..config.parallel.clone() };
    // Servers that exchange KV blocks need the same split, and each would choose for itself.
    let is_alone = !super::is_job() && !config.kv_transfer.is_on;
    split == Parallel::default() && is_alone && runs_own_kernels(&config.compute)
}

/// Whether a lone rank's threads are on several nodes. Its memory must then be dealt out among
/// them, or each matrix would lie where it was loaded, and one node would serve all its readers.
pub fn spans_nodes(compute: &Compute) -> bool {
    runs_own_kernels(compute) && CpuSet::allowed().spans_nodes(device::threads(compute))
}

fn runs_own_kernels(compute: &Compute) -> bool {
    device::likely_kernels(compute).is_some()
}

/// Plans with the first of `candidates` that costs the model nothing, or else as `config` says.
pub fn choose(
    config: &Config,
    (candidates, least_weights): (&[usize], Bytes),
    plan: impl Fn(&Config) -> Result<Launch>,
) -> Result<Launch> {
    let mut launch = plan(config)?;
    let Some(most) = candidates.first().filter(|_| launch.planned.plan.fits()) else {
        return Ok(launch);
    };
    let mut first_loss = futility(&launch, least_weights)?;
    for &ranks in if first_loss.is_none() { candidates } else { &[] } {
        let mut split = config.clone();
        split.parallel.ranks = Some(ranks);
        // That size is for each rank, but whoever gave it was counting on one.
        split.memory.cache = config.memory.cache.map(|Bytes(all)| Bytes(all / ranks as u64));
        let tried = plan(&split).map_err(|error| format!("the plan would fail at {error}"));
        match tried.and_then(|split| loss(&split, &launch).map_or(Ok(split), Err)) {
            Ok(split) => {
                launch = split;
                break;
            }
            Err(loss) => _ = first_loss.get_or_insert(loss),
        }
    }
    let choice = match super::count(&launch.config.parallel) {
        1 => "one rank on all NUMA nodes".into(),
        ranks => format!("{ranks} ranks, each with NUMA nodes of its own"),
    };
    let why = first_loss.map_or(String::new(), |loss| format!(": with {most}, {loss}"));
    let advice =
        "The number of ranks affects the bits of an answer; --tensor-parallel-size sets it.";
    let note = format!("It runs as {choice}{why}. {advice}");
    launch.planned.plan.notes.push(note.clone());
    launch.notes.push(note);
    Ok(launch)
}

/// Why no number of ranks would serve this model better than one, if that is so.
fn futility(Launch { model, planned, .. }: &Launch, least: Bytes) -> Result<Option<String>> {
    if model.pooling.is_some() {
        return Ok(Some("its results would change, and it has no decoding to speed up".into()));
    }
    if planned.plan.parts[0].bytes < least {
        return Ok(Some(format!("the collectives would not pay for under {least} of weights")));
    }
    let bounds = AttentionBounds { context: planned.plan.context, sequences: 1 };
    let graphs = model.graphs(Capacity { tokens: 1, logit_rows: 1, bounds, patches: 1024 })?;
    let mut nodes = graphs.all().iter().flat_map(|graph| graph.nodes());
    let has_indexer = nodes.any(|(_, node)| matches!(node.op, Op::Indexer { .. }));
    Ok(has_indexer.then(|| "every rank would repeat the indexer".into()))
}

/// What `split` gives up beside the same model on one rank, if anything. Each rank holds its own
/// copy of what cannot be divided, such as a latent cache, or attention with too few heads.
fn loss(split: &Launch, whole: &Launch) -> Option<String> {
    let (ours, theirs) = (&split.planned.plan, &whole.planned.plan);
    let [weights, once] = [ours, theirs].map(|plan| plan.parts[0].bytes);
    if weights.0 > once.0 + once.0 / 4 + ours.devices.len() as u64 * ROUNDING_BYTES {
        return Some(format!(
            "the ranks would repeat much of the model, and hold {weights} of weights"
        ));
    }
    let ample = AMPLE_TOKENS.min(ours.context) * ours.sequences;
    let loses_drafter = split.model.drafter.is_none() && whole.model.drafter.is_some();
    tradeoff::loss(theirs, ours, theirs.cache_tokens().div_ceil(3).min(ample))
        .or_else(|| loses_drafter.then(|| "there would be no room for the drafter".into()))
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};
    use jumar_config::{CommandLine, EngineFlags, Environment};

    use super::*;

    /// Naming the number keeps this host's own nodes out of a plan.
    const ONE_RANK: &str = "--tensor-parallel-size=1";

    fn fixture(family: &str) -> String {
        format!("{}/../../fixtures/models/{family}/model", env!("CARGO_MANIFEST_DIR"))
    }

    fn config(model: &str, flags: &[&str]) -> Config {
        let words = [&["run", model, "--threads=32", "--kernels=portable"], flags].concat();
        let matches = EngineFlags::augment_args(Command::new("run")).get_matches_from(words);
        let flags = EngineFlags::from_arg_matches(&matches).unwrap();
        flags.config(&CommandLine::default(), &Environment::default()).unwrap()
    }

    /// The plan for a host on which these numbers of ranks would have whole nodes.
    fn launch(model: &str, flags: &[&str], candidates: &[usize]) -> Launch {
        let config = config(model, &[flags, &[ONE_RANK]].concat());
        choose(&config, (candidates, Bytes(0)), Launch::estimate).unwrap()
    }

    fn assert_says(launch: &Launch, ranks: usize, words: &str) {
        let notes = launch.planned.plan.notes.join("\n");
        assert!(notes.contains(words), "{notes}");
        assert_eq!(launch.deployment().world_size, ranks);
        assert!(launch.planned.plan.fits());
    }

    #[test]
    fn each_node_gets_a_rank_and_the_plan_says_so() {
        let launch = launch(&fixture("qwen3"), &[], &[4, 2]);
        assert_says(&launch, 4, "It runs as 4 ranks, each with NUMA nodes of its own.");
        assert!(launch.backends[0].describe().starts_with("4 ranks"));
    }

    #[test]
    fn a_model_with_few_heads_gets_fewer_ranks() {
        let folder = tempfile::tempdir().unwrap();
        let two_heads = serde_json::json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 1024,
            "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 8,
            "num_attention_heads": 2, "max_position_embeddings": 2048,
        });
        std::fs::write(folder.path().join("config.json"), two_heads.to_string()).unwrap();
        let launch = launch(folder.path().to_str().unwrap(), &[], &[8, 4, 2]);
        assert_says(&launch, 2, "with 8, the ranks would repeat much of the model");
    }

    #[test]
    fn small_models_embedders_and_models_with_an_indexer_stay_whole() {
        let config = config(&fixture("qwen3"), &[ONE_RANK]);
        let small = choose(&config, (&[2], LEAST_WEIGHTS), Launch::estimate).unwrap();
        assert_says(&small, 1, "would not pay");
        let embedder =
            concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/pooling/bert_embedder/model");
        assert_says(&launch(embedder, &[], &[2]), 1, "no decoding");
        assert_says(&launch(&fixture("deepseek_v32"), &[], &[2]), 1, "repeat the indexer");
    }

    #[test]
    fn a_split_that_is_refused_does_not_stop_the_start() {
        let plan = |config: &Config| match config.parallel.ranks {
            Some(1) => Launch::estimate(config),
            _ => anyhow::bail!("too many"),
        };
        let launch =
            choose(&config(&fixture("qwen3"), &[ONE_RANK]), (&[4, 2], Bytes(0)), plan).unwrap();
        assert_says(&launch, 1, "with 4, the plan would fail at too many");
    }

    #[test]
    fn a_given_cache_is_divided_unless_each_rank_needs_all_of_it() {
        let flags = ["--kv-cache-memory-bytes=1MiB", "--max-model-len=256"];
        let plan = |ranks| launch(&fixture("qwen3"), &flags, ranks).planned.plan;
        let (one, two) = (plan(&[]), plan(&[2]));
        assert_eq!((two.devices.len(), two.cache_tokens()), (2, one.cache_tokens()));
        assert_says(&launch(&fixture("deepseek_v3"), &flags, &[4]), 1, "the KV cache would hold");
    }

    #[test]
    fn a_model_that_fits_only_on_one_rank_gets_one() {
        let within = |limit: u64| {
            let limit = format!("--memory-limit={limit}");
            launch(&fixture("qwen3"), &["--max-model-len=256", "--max-num-seqs=8", &limit], &[2])
        };
        let least = within(1 << 20);
        assert!(least.deployment().world_size == 1 && !least.planned.plan.fits());
        let tight = within(least.planned.plan.total().0);
        assert_says(&tight, 1, "one rank on all NUMA nodes: with 2, it would need");
    }

    #[test]
    fn any_split_that_was_asked_for_is_left_alone() {
        let is_left = |flags: &[&str]| is_left_to_us(&config(&fixture("qwen3_moe"), flags));
        assert!(is_left(&[]));
        for flag in [
            ONE_RANK,
            "--tensor-parallel-size=2",
            "--data-parallel-size=2",
            "--pipeline-parallel-size=2",
            "--enable-expert-parallel",
        ] {
            assert!(!is_left(&[flag]), "{flag}");
        }
    }
}
