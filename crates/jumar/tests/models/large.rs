//! Plans for the largest models, from the shapes and formats in their published configs.

use serde_json::{Value, json};

use crate::memory::{number, only_config, plan};
use crate::speculation::NO_GUESSES;
use crate::support::with;

fn qwen3_5(model_type: &str, sizes: Value) -> Value {
    let text = json!({
        "dtype": "bfloat16", "head_dim": 256, "full_attention_interval": 4, "vocab_size": 248_320,
        "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "max_position_embeddings": 262_144, "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25,
            "mrope_interleaved": true, "mrope_section": [11, 11, 10],
        },
    });
    json!({
        "model_type": model_type, "image_token_id": 248_056, "video_token_id": 248_057,
        "vision_start_token_id": 248_053, "vision_end_token_id": 248_054,
        "vision_config": {"deepstack_visual_indexes": [], "out_hidden_size": sizes["hidden_size"]},
        "text_config": with(&text, sizes),
    })
}

fn deepseek_v3() -> Value {
    json!({
        "model_type": "deepseek_v3", "torch_dtype": "bfloat16", "vocab_size": 129_280,
        "num_hidden_layers": 61, "hidden_size": 7168, "intermediate_size": 18432,
        "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536,
        "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "first_k_dense_replace": 3, "moe_intermediate_size": 2048, "n_routed_experts": 256,
        "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
        "routed_scaling_factor": 2.5, "max_position_embeddings": 163_840, "rope_theta": 10000,
        "rope_scaling": {
            "type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
            "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0,
        },
        "quantization_config": {
            "activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "scale_fmt": "ue8m0",
            "weight_block_size": [128, 128],
        },
    })
}

fn kimi_k2_5() -> Value {
    let weights = json!({
        "actorder": null, "block_structure": null, "dynamic": false, "group_size": 32, "num_bits": 4,
        "observer": "minmax", "observer_kwargs": {}, "strategy": "group", "symmetric": true, "type": "int",
    });
    let mut text = with(
        &deepseek_v3(),
        json!({
            "model_type": "kimi_k2", "vocab_size": 163_840, "num_attention_heads": 64,
            "num_key_value_heads": 64, "first_k_dense_replace": 1, "n_routed_experts": 384, "n_group": 1,
            "topk_group": 1,
        }),
    );
    text["quantization_config"] = json!({
        "quant_method": "compressed-tensors", "format": "pack-quantized", "kv_cache_scheme": null,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {
            "input_activations": null, "output_activations": null, "targets": ["Linear"], "weights": weights,
        }},
        "ignore": [
            "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
            "re:.*lm_head.*", "re:vision_tower.*", "re:mm_projector.*",
        ],
    });
    json!({"model_type": "kimi_k25", "text_config": text})
}

fn minimax_m2_7() -> Value {
    json!({
        "model_type": "minimax_m2", "dtype": "bfloat16", "vocab_size": 200_064, "num_hidden_layers": 62,
        "hidden_size": 3072, "intermediate_size": 1536, "num_attention_heads": 48, "head_dim": 128,
        "num_key_value_heads": 8, "num_local_experts": 256, "num_experts_per_tok": 8,
        "qk_norm_type": "per_layer", "use_qk_norm": true, "rotary_dim": 64, "rope_theta": 5_000_000,
        "scoring_func": "sigmoid", "use_routing_bias": true, "max_position_embeddings": 204_800,
        "quantization_config": {
            "activation_scheme": "dynamic", "fmt": "float8_e4m3fn", "quant_method": "fp8",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"],
        },
    })
}

/// Each is held to the gigabytes of its weights, and to its keys and values at 16 bits, to which scales
/// add up to 2%. A model in bf16 takes two bytes for each parameter in its name. A quantized one takes
/// what it does in its files, and a little more, since each row has its own copy of a block's scale.
#[test]
fn the_largest_models_are_sized_from_their_configs() {
    let dense = json!({
        "num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 17408,
        "num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48,
    });
    let sparse = json!({
        "num_hidden_layers": 60, "hidden_size": 4096, "num_attention_heads": 32,
        "num_key_value_heads": 2, "linear_num_value_heads": 64, "num_experts": 512,
        "num_experts_per_tok": 10, "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
    });
    let indexer = json!({
        "model_type": "deepseek_v32", "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048,
    });
    for (config, gigabytes, cached) in [
        (qwen3_5("qwen3_5", dense), 52..58, 16 * 2 * 4 * 256),
        (qwen3_5("qwen3_5_moe", sparse), 792..798, 15 * 2 * 2 * 256),
        (deepseek_v3(), 673..705, 61 * (512 + 64)),
        (with(&deepseek_v3(), indexer), 674..706, 61 * (512 + 64 + 128)),
        (kimi_k2_5(), 594..610, 61 * (512 + 64)),
        (minimax_m2_7(), 230..240, 62 * 2 * 8 * 128),
    ] {
        let plan = plan(only_config(&config).path(), &["--memory-limit", "2TiB", NO_GUESSES]);
        assert!(plan["fits"] == true && plan["weights_assumed"] == true, "{plan}");
        assert!(gigabytes.contains(&(number(&plan, "weights_bytes") / 1_000_000_000)), "{plan}");
        let token = number(&plan, "kv_cache_bytes") / number(&plan, "kv_cache_tokens");
        assert!((2 * cached..2 * cached * 102 / 100).contains(&token), "{token} bytes a token");
    }
}
