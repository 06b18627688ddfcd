//! Newer models at their real widths, and a deep one, checked by their shapes as in `failures`.

use serde_json::{Value, json};
use tempfile::TempDir;

use super::failures::{shapes, with_sizes};
use super::{B910, FIRST_910, P310, SMALL, StandIn, TWO_RANKS};
use crate::support::{Server, fixture, with};
use crate::{printed, probe, read_json, together};

/// Serves prompts of several steps beside decodes, with no step passing the plan or allocating.
pub fn serve_within_the_plan(
    chip: &'static str,
    model: &TempDir,
    flags: &[&str],
) -> (StandIn, Server) {
    let stand_in = StandIn::new(chip).with("SHAPES_ONLY", "1G");
    let sizes = ["--kv-cache-memory-bytes=256MiB", "--max-model-len=4096", "--max-num-seqs=4"];
    let flags = [&sizes[..], flags].concat();
    let plan = stand_in.output("plan", model.path(), &[&flags[..], &["--json"]].concat());
    let plan: Value = serde_json::from_str(&printed(plan)).unwrap();
    let server = stand_in.serve_folder(model.path(), &flags);
    let allocations = stand_in.count(&server, "aclrtMalloc");
    together(&server, &[probe(2100, 0, 3), probe(3, 1, 9)]);
    let (peak, planned) = (stand_in.count(&server, "peak_memory"), &plan["places"][0]);
    assert!(peak <= planned["total_bytes"].as_u64().unwrap(), "{chip}: {peak} of {planned}");
    assert_eq!(stand_in.count(&server, "aclrtMalloc"), allocations, "{chip}");
    assert!(!server.log().contains("accepted"), "{}", server.log());
    (stand_in, server)
}

/// Qwen3.5-35B-A3B with one layer of each kind, and 16 of its 256 experts.
#[test]
fn a_hybrid_runs_at_its_real_widths() {
    let tiny = &read_json(fixture("qwen3_5_moe").join("config.json"));
    let rope =
        with(&tiny["text_config"]["rope_parameters"], json!({"mrope_section": [11, 11, 10]}));
    let text = json!({
        "hidden_size": 2048, "head_dim": 256, "num_attention_heads": 16, "num_key_value_heads": 2,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32, "num_experts": 16, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512, "max_position_embeddings": 262144,
        "rope_parameters": rope,
    });
    let [text, tower] =
        [("text_config", text), ("vision_config", json!({"out_hidden_size": 2048}))]
            .map(|(key, it)| with(&tiny[key], it));
    let model = with_sizes("qwen3_5_moe", json!({"text_config": text, "vision_config": tower}));
    for chip in [B910, P310, FIRST_910] {
        let (stand_in, server) = serve_within_the_plan(chip, &model, &[]);
        let queries = shapes(&stand_in, &server, "PagedAttention", 0);
        assert!(!queries.is_empty() && queries.iter().all(|dims| dims[1..] == [16, 256]));
    }
}

/// DeepSeek V3.2 with one dense layer, whose MLP is only as wide as an expert.
#[test]
fn latent_attention_and_its_indexer_run_at_their_real_widths() {
    let config = json!({
        "hidden_size": 7168, "intermediate_size": 2048, "num_hidden_layers": 1,
        "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536,
        "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048,
        "max_position_embeddings": 163840,
    });
    let model = with_sizes("deepseek_v32", config);
    for (chip, operation, shape) in
        [(B910, "PagedAttention", &[128, 576][..]), (P310, "aclnnSoftmax", &[])]
    {
        let (stand_in, server) = serve_within_the_plan(chip, &model, &[]);
        let inputs = shapes(&stand_in, &server, operation, 0);
        assert!(
            !inputs.is_empty() && inputs.iter().all(|dims| dims.ends_with(shape)),
            "{inputs:?}"
        );
        assert!(stand_in.count(&server, "aclnnTopk") > 0);
    }
    serve_within_the_plan(B910, &model, &["-tp", "2", "-dcp", "2"]);
}

/// A launch on a full queue would wait for as long as HCCL waits for a rank that has failed.
#[test]
fn ranks_let_only_some_hundred_launches_pile_up() {
    let model = with_sizes("qwen3", json!({"num_hidden_layers": 64}));
    let stand_in = StandIn::new(B910).with("SHAPES_ONLY", "1G");
    let server = stand_in.serve_folder(model.path(), &[&SMALL[..], &TWO_RANKS].concat());
    let counts = || ["launches", "waits"].map(|name| stand_in.count(&server, name));
    let before = counts();
    server.ask(&probe(3, 0, 4));
    let [launches, waits] = [0, 1].map(|at| counts()[at] - before[at]);
    assert!((80..160).contains(&(launches / waits)), "{waits} waits for {launches} launches");
}
