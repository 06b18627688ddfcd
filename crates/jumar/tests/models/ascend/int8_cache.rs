//! Checkpoints with `fa_quant_type`: an int8 cache on the 910B, and one of 16 bits elsewhere.

use serde_json::json;

use super::failures::{shapes, with_sizes};
use super::sizes::serve_within_the_plan;
use super::{B910, BF16, FIRST_910, P310, ROUNDED, SMALL, StandIn, TWO_RANKS};
use crate::fa_quant::{STEPS, calibrate, calibrated, tokens};
use crate::memory::{number, plan};
use crate::parity::check;
use crate::support::fixture;
use crate::{assert_fails, copy, jumar, printed};

#[test]
fn a_910b_attends_over_int8_in_the_calibrated_layers() {
    let (stand_in, model) = (StandIn::new(B910), calibrated("qwen3", 1));
    for ranks in [&[][..], &TWO_RANKS] {
        let server = stand_in.serve_folder(model.path(), &[&SMALL, ranks].concat());
        check(&server, "qwen3", BF16);
        let [int8, all] = [".int8", ""]
            .map(|form| stand_in.count(&server, &format!("Execute.PagedAttention{form}")));
        assert!(0 < int8 && int8 < all, "{int8} of {all}");
        assert!(server.log().contains("1 calibrated layers have an int8 KV cache"));
    }

    let (float, all) = (copy("qwen3"), calibrated("qwen3", 9));
    let wide = tokens(&float, &["--chip", B910]);
    assert_eq!(tokens(&all, &["--chip", B910]) / wide, 2);
    assert_eq!(tokens(&all, &["--chip", B910, "--kv-cache-dtype", "int8"]) / wide, 2);
    assert_eq!(tokens(&all, &["--chip", B910, "--kv-cache-dtype", "float16"]), wide);
    // A layer's keys take 64 bytes a token, and the kernel can address 4 GiB of them.
    let most = number(&plan(all.path(), &["--chip", B910]), "kv_cache_tokens");
    assert!((1 << 24..=1 << 26).contains(&most), "{most}");
}

#[test]
fn other_chips_and_other_latents_keep_16_bits_and_say_so() {
    for (chip, name, why) in [
        (P310, "qwen3", "the chip cannot"),
        (FIRST_910, "deepseek_v3", "the chip cannot"),
        (B910, "deepseek_v3", "must be of 512 + 64"),
    ] {
        let (stand_in, model, flags) = (StandIn::new(chip), calibrated(name, 9), ["--chip", chip]);
        assert_eq!(tokens(&model, &flags), tokens(&copy(name), &flags));
        let server =
            stand_in.serve_folder(model.path(), &[&SMALL[..], &["--dtype=float16"]].concat());
        check(&server, name, ROUNDED);
        assert_eq!(server.log().matches(why).count(), 1, "{}", server.log());
    }
}

#[test]
fn an_int8_cache_that_is_asked_for_and_cannot_be_had_is_refused() {
    let int8 = |chip| ["--chip", chip, "--kv-cache-dtype", "int8"];
    let model = calibrated("qwen3", 9);
    assert_fails(jumar("plan", model.path(), &int8(P310)), &["--kv-cache-dtype", P310]);
    assert_fails(jumar("plan", fixture("qwen3"), &int8(B910)), &["--kv-cache-dtype", "scales"]);
    let plan = printed(jumar("plan", calibrated("qwen3", 1).path(), &int8(B910)));
    assert!(plan.contains("1 layers have a 16-bit KV cache, as they have no scales"), "{plan}");
}

/// Two dense layers with DeepSeek V3's heads and latents, which are tiny in all else.
#[test]
fn deepseeks_latents_take_640_bytes_in_place_of_1152() {
    let config = json!({
        "num_attention_heads": 128, "num_key_value_heads": 128, "kv_lora_rank": 512,
        "qk_rope_head_dim": 64, "first_k_dense_replace": 2, "num_nextn_predict_layers": 0,
        "max_position_embeddings": 163840,
    });
    let model = with_sizes("deepseek_v3", config);
    calibrate(model.path(), 1, STEPS);
    assert_eq!(tokens(&model, &["--chip", B910]), (64 << 20) / (640 + 1152) / 128 * 128);
    let (stand_in, server) = serve_within_the_plan(B910, &model, &[]);
    let queries = shapes(&stand_in, &server, "MultiLatentAttention", 0);
    assert!(!queries.is_empty() && queries.iter().all(|dims| dims[1..] == [128, 512]));

    // Before CANN 8.2, the kernel does not take 128 heads in int8.
    for (setting, value) in
        [("FAULTS", "Execute.MultiLatentAttention:1+:wrong"), ("VERSION", "8.1.RC1")]
    {
        let stand_in = StandIn::new(B910).with("SHAPES_ONLY", "1G").with(setting, value);
        let server = stand_in.serve_folder(model.path(), &SMALL);
        assert_eq!(server.log().matches("so the KV cache has 16 bits").count(), 1);
        assert_eq!(stand_in.take_refusals().is_empty(), setting == "FAULTS");
    }
}
