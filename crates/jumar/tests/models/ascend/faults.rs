//! Each kind of fault that the stand-in can inject: at the start, and while serving.

use std::io::Read;

use serde_json::json;

use super::{B910, BF16, FIRST_910, INT8, P310, ROUNDED, SMALL, StandIn, TWO_RANKS};
use crate::fa_quant::calibrated;
use crate::four_bits::{assert_reads_as_transformers, released};
use crate::parity::check;
use crate::support::{COMPLETIONS, Server, eventually, fixture, with};
use crate::{assert_fails, bits, copy, edit_tensors, probe};

/// The lines of the log that hold `words`.
fn lines(server: &Server, words: &str) -> Vec<String> {
    server.log().lines().filter(|line| line.contains(words)).map(Into::into).collect()
}

#[track_caller]
fn assert_falls_back(server: &Server, instead: &str) {
    let lines = lines(server, "accepted");
    assert!(matches!(&lines[..], [line] if line.contains(instead)), "{instead}: {lines:?}");
}

#[test]
fn a_missing_library_or_symbol_says_what_to_install() {
    for (without, words) in [
        ("libascendcl.so", ["libascendcl.so", "CANN toolkit"]),
        ("aclrtGetSocName", ["lacks aclrtGetSocName", "8.1.RC1 or later"]),
        ("libnnopbase.so", ["libnnopbase.so", "CANN toolkit"]),
        ("libatb.so", ["libatb.so", "NNAL"]),
    ] {
        assert_fails(
            StandIn::new(P310).with("WITHOUT", without).start(fixture("qwen2"), &[]),
            &words,
        );
    }
}

#[test]
fn a_fault_with_no_fallback_ends_the_start_with_the_node_and_the_chip() {
    for (fault, words) in [
        ("aclInit:1:500000", &["aclInit returned 500000"][..]),
        ("aclrtMemsetAsync:1+:561103", &["Ascend310P3", "no kernel was found", "kernels-310p"]),
        ("aclrtMalloc:2+:207001", &["Ascend310P3", "out of memory"]),
        ("CreateContext:1+:26", &["Ascend310P3", "out of memory"]),
        ("CreateOperation:1+:1", &["input_layernorm", "CreateOperation of ATB's RmsNorm"]),
        (
            "Setup.Rope:1+:13",
            &["self_attn (rope", "Ascend310P3", "Setup of ATB's Rope returned 13"],
        ),
        ("Execute.RmsNorm:1+:wrong", &["input_layernorm", "its result is off"]),
        ("Execute.Rope:1+:crash", &["self_attn (rope", "failed at Rope", "SIGSEGV"]),
        ("Execute.PagedAttention.decode:1+:507015", &["self_attn (attention", "a kernel faulted"]),
    ] {
        assert_fails(StandIn::new(P310).with("FAULTS", fault).start(fixture("qwen2"), &[]), words);
    }
    let stand_in = StandIn::new(P310).with("FAULTS", "Execute.SelfAttention:1+:wrong");
    assert_fails(stand_in.start(fixture("qwen2_5_vl"), &[]), &["visual", "its result is off"]);
}

#[test]
fn each_doubtful_form_falls_back_with_one_line() {
    for (chip, name, fault, instead) in [
        (P310, "qwen2", "Setup.Linear.bias:1+:13", "biases are added after"),
        (P310, "qwen2", "Execute.Activation.swiglu:1+:wrong", "without the SwiGLU kernel"),
        (P310, "qwen2", "Execute.PagedAttention.chunk:1+:wrong", "attends as a decode"),
        (P310, "qwen2", "aclnnTopk:1+:crash", "whole rows of logits"),
        (P310, "qwen2_static", "Execute.Linear.int8:1+:507015", "static W8A8 layers run at 16"),
        (P310, "qwen2_mixed", "aclnnQuantMatmulDequant:1+:wrong", "dynamic W8A8 layers run at 16"),
        (
            B910,
            "qwen2_mixed",
            "aclnnWeightQuantBatchMatmulV2GetWorkspaceSize:1+:561103",
            "inputs run at 16",
        ),
        (B910, "llama", "Execute.Linear.accumulating:1+:wrong", "by calls of their own"),
        (B910, "llama", "aclnnAdd:1+:crash", "the residual is rounded to bf16"),
        (B910, "qwen3_5", "aclnnScatterNdUpdate:1+:wrong", "saved by plain copies"),
        (B910, "qwen3_moe", "aclnnGroupedMatmulV4GetWorkspaceSize:1+:161002", "each expert runs"),
    ] {
        let stand_in = StandIn::new(chip).with("FAULTS", fault);
        let server = stand_in.serve(name, &[]);
        let tolerance = match name {
            "qwen2" => ROUNDED,
            "llama" | "qwen3_moe" | "qwen3_5" => BF16,
            _ => INT8,
        };
        check(&server, name, tolerance);
        assert_falls_back(&server, instead);
    }
}

#[test]
fn a_broken_four_bit_product_falls_back_as_far_as_it_must() {
    let stand_in = StandIn::new(B910).with("FAULTS", "aclnnWeightQuantBatchMatmulV2:1+:wrong");
    let server = stand_in.serve("llama", &["--quantization", "w4a8"]);
    check(&server, "llama", INT8);
    assert_falls_back(&server, "so four-bit layers run at 8 bits");

    // A checkpoint's groups would stay with the same kernel at eight bits.
    let server = stand_in.serve_folder(released(), &SMALL);
    assert_reads_as_transformers(&server);
    assert_falls_back(&server, "at 8 bits, and int8 weights with float inputs run at 16");
}

#[test]
fn broken_int8_attention_falls_back_on_a_16_bit_cache() {
    let stand_in = StandIn::new(B910).with("FAULTS", "Execute.PagedAttention.int8:1+:wrong");
    let model = calibrated("qwen3", 9);
    let server = stand_in.serve_folder(model.path(), &SMALL);
    check(&server, "qwen3", BF16);
    assert_falls_back(&server, "the KV cache has 16 bits");
}

#[test]
fn an_older_cann_falls_back_from_the_form_that_it_refuses() {
    let stand_in = StandIn::new(B910).with("VERSION", "8.1.RC1");
    let server = stand_in.serve("qwen2_mixed", &[]);
    check(&server, "qwen2_mixed", INT8);
    assert_falls_back(&server, "dynamic W8A8 layers run at 16");
    assert!(stand_in.take_refusals().contains("quantMode"));
}

#[test]
fn ranks_fall_back_on_the_host() {
    for (setting, value) in [
        ("WITHOUT", "libhccl.so"),
        ("FAULTS", "HcclCommInitRootInfo:1+:crash"),
        ("FAULTS", "HcclAllReduce:1+:wrong"),
        ("FAULTS", "HcclAllReduce@1:1:4"),
    ] {
        let stand_in = StandIn::new(P310).with(setting, value);
        let server = stand_in.serve("qwen3", &TWO_RANKS);
        check(&server, "qwen3", ROUNDED);
        assert_eq!(lines(&server, "through host memory").len(), 1, "{value}");
    }
}

#[test]
fn a_launch_that_fails_takes_only_its_own_request() {
    for ranks in [&[][..], &TWO_RANKS] {
        let stand_in = StandIn::new(P310);
        let server = stand_in.serve("qwen3", ranks);
        let (request, device) = (probe(1, 0, 3), ranks.len() / 2);
        let expected = bits(&server, &request);
        for (call, status, words) in [
            ("Execute.PagedAttention.chunk", 26, "out of memory"),
            ("Setup.PagedAttention.chunk", 207001, "out of memory"),
            ("Execute.PagedAttention.chunk", 1, "returned 1"),
        ] {
            // Only a prompt of several tokens meets the fault.
            stand_in.inject(&format!("{call}@{device}:1+:{status}"));
            std::thread::scope(|scope| {
                let beside = scope.spawn(|| bits(&server, &request));
                let error = server.post(COMPLETIONS, &probe(40, 1, 2)).error(500);
                let message = error["message"].as_str().unwrap();
                assert!(
                    ["self_attn", P310, words].iter().all(|it| message.contains(it)),
                    "{message}"
                );
                assert_eq!(beside.join().unwrap(), expected);
            });
            assert_eq!(server.get("/health").status, 200);
        }
        stand_in.inject("");
        check(&server, "qwen3", ROUNDED);
    }
}

#[test]
fn a_lost_device_ends_its_streams_and_the_process() {
    for (ranks, fault, cause) in [
        (&[][..], "wait:9:507015", "a kernel faulted"),
        (&[], "aclrtMemcpyAsync:60:507013", "can hide a lack of memory"),
        (&[], "wait:9:507046", "did not finish in time"),
        (&TWO_RANKS, "Execute.Linear@1:99:507035", "a kernel faulted"),
        (&TWO_RANKS, "HcclAllReduce@1:30:4", "HcclAllReduce returned 4"),
    ] {
        let stand_in = StandIn::new(P310);
        let mut server = stand_in.serve("qwen3", ranks);
        stand_in.inject(fault);
        let (mut reply, request) = (String::new(), with(&probe(5, 0, 50), json!({"stream": true})));
        server.send(&request).read_to_string(&mut reply).unwrap();
        assert!(reply.contains(r#""choices""#) && reply.contains(r#"data: {"error""#), "{reply}");
        assert_eq!(server.wait().code(), Some(1));
        let is_told = |line: &str| [P310, cause].iter().all(|words| line.contains(words));
        assert!(matches!(&lines(&server, "error: ")[..], [line] if is_told(line)), "{fault}");
    }
}

#[test]
fn a_lost_device_that_shows_only_as_a_failed_launch_ends_the_process() {
    let stand_in = StandIn::new(P310);
    let mut server = stand_in.serve("qwen2", &[]);
    stand_in.inject("Execute.Linear:1+:4,wait:1:507015");
    let _failing = server.send(&probe(5, 0, 2));
    assert_eq!(server.wait().code(), Some(1));
}

#[test]
fn an_overflow_on_a_chip_that_saturates_fails_only_its_own_request() {
    // Only this token has anything in the first channel, of which one gate makes the square. Its
    // result is never read, so nothing else shows the overflow.
    const TOKEN: usize = 7;
    let model = copy("qwen2");
    edit_tensors(model.path().join("model.safetensors"), |tensors| {
        let mut edit = |name: &str, change: &dyn Fn(usize, usize) -> Option<f32>| {
            let tensor = tensors.get_mut(&format!("model.{name}.weight")).unwrap();
            let width = tensor.shape[tensor.shape.len() - 1];
            tensor.change(|all| {
                (0..).zip(all).for_each(|(at, x)| *x = change(at / width, at % width).unwrap_or(*x))
            });
        };
        edit("embed_tokens", &|row, column| {
            (column == 0).then_some(12.0 * f32::from(row == TOKEN))
        });
        edit("layers.0.self_attn.o_proj", &|row, _| (row == 0).then_some(0.0));
        edit("layers.0.post_attention_layernorm", &|_, column| (column == 0).then_some(1.0));
        edit("layers.0.mlp.gate_proj", &|row, column| (row + column == 0).then_some(100.0));
        edit("layers.0.mlp.up_proj", &|row, column| (row + column == 0).then_some(100.0));
        edit("layers.0.mlp.down_proj", &|_, column| (column == 0).then_some(0.0));
    });
    for (chip, ranks) in [(FIRST_910, &[][..]), (P310, &TWO_RANKS), (P310, &["-pp", "2"])] {
        let stand_in = StandIn::new(chip);
        let server = stand_in
            .serve_folder(model.path(), &[&SMALL, ranks, &["--max-num-seqs", "4"]].concat());
        let request = with(&probe(1, 0, 3), json!({"logit_bias": {TOKEN.to_string(): -100}}));
        let expected = bits(&server, &request);
        // A lone token is checked by its head, a few by the ledger, and many after each launch.
        for others in [0, 2, 80] {
            let prompt = [vec![30; others / 2], vec![TOKEN], vec![30; others / 2]].concat();
            std::thread::scope(|scope| {
                let beside = scope.spawn(|| bits(&server, &request));
                let error =
                    server.post(COMPLETIONS, &with(&request, json!({"prompt": prompt}))).error(500);
                let message = error["message"].as_str().unwrap();
                assert!(
                    ["layers.0.mlp", "overflows f16", chip].iter().all(|it| message.contains(it)),
                    "{message}"
                );
                assert_eq!(beside.join().unwrap(), expected);
            });
        }
    }
}

#[test]
fn health_fails_while_the_device_hangs() {
    for (ranks, fault) in [
        (&[][..], "wait:1:hang"),
        (&[], "Execute.Linear:1:hang"),
        (&TWO_RANKS, "HcclAllReduce@1:1:hang"),
    ] {
        let stand_in = StandIn::new(P310);
        let server = stand_in.serve("qwen3", &[ranks, &["--step-timeout", "0.5"]].concat());
        stand_in.inject(fault);
        let _waiting = server.send(&probe(5, 0, 2));
        eventually("health to fail", || (server.get("/health").status == 503).then_some(()));
    }
}
