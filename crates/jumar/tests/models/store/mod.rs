//! KV blocks beyond the device: in host memory, on disk and at a peer.

mod peers;
mod tiers;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::parity::cases;
use crate::ranks::mpi::{Job, has_mpich};
use crate::ranks::splits::start;
use crate::speculation::MTP;
use crate::support::{Server, fixture, with};
use crate::{bits, probe};

pub const LINK: &str =
    r#"--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_both"}"#;
const FAILURES: &str = "jumar_kv_load_failures_total";

pub fn in_folder(folder: &TempDir) -> String {
    format!("--kv-offloading-dir={}", folder.path().display())
}

/// Those of the blocks in a `folder`.
pub fn files(folder: &TempDir) -> Vec<PathBuf> {
    let inside = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    inside(&folder.path().join("v1")).flat_map(|folder| inside(&folder)).collect()
}

/// The text and the logprobs of an answer, and how many tokens of its prompt were not computed.
pub fn outcome(mut reply: Value) -> (Value, u64) {
    assert!(reply["choices"][0]["logprobs"].is_object());
    (
        reply["choices"].take(),
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap(),
    )
}

fn loaded(server: &Server, tier: &str) -> f64 {
    server.metric(&format!("jumar_kv_loaded_blocks_total tier=\"{tier}\""))
}

/// The body that a router sends a prefill server.
fn first_leg(request: &Value) -> Value {
    let params = json!({"do_remote_decode": true, "do_remote_prefill": false, "remote_host": null});
    with(request, json!({"max_tokens": 1, "min_tokens": 1, "kv_transfer_params": params}))
}

/// The body that it then sends a decode server.
pub fn second_leg(prefill: &Server, request: &Value) -> Value {
    let ticket = prefill.ask(&first_leg(request))["kv_transfer_params"].take();
    with(request, json!({"kv_transfer_params": ticket}))
}

fn stop(mut server: Server) {
    server.terminate();
    assert!(server.wait().success());
}

/// Checks that a peer's blocks, and the disk's after a restart, give just what the prefix cache does.
/// That holds even on a device whose bits depend on how a prompt is cut into steps.
pub fn assert_moves_blocks(serve: impl Fn(&[&str]) -> Server, request: &Value) {
    let folder = TempDir::new().unwrap();
    let (prefill, decode) = (serve(&[LINK, &in_folder(&folder)]), serve(&[LINK]));
    let split = outcome(decode.ask(&second_leg(&prefill, request)));
    let expected = outcome(prefill.ask(request));
    assert!(expected.1 > 0 && split == expected, "{} of {} tokens came", split.1, expected.1);
    assert!(loaded(&decode, "peer") > 0.0 && decode.metric(FAILURES) == 0.0);

    stop(prefill);
    let restarted = serve(&[&in_folder(&folder)]);
    assert!(outcome(restarted.ask(request)) == expected && loaded(&restarted, "disk") > 0.0);
}

fn on_the_cpu(name: &str, flags: &[&str], request: &Value) {
    assert_moves_blocks(|more| Server::start(fixture(name), &[flags, more].concat()), request);
}

#[test]
fn every_kind_of_cache_moves() {
    for name in ["qwen3_moe", "mistral", "qwen3_5", "glm_moe_dsa"] {
        on_the_cpu(name, &[], &probe(300, 1, 12));
    }
    on_the_cpu("gemma3", &["--kv-cache-dtype", "int8"], &probe(300, 1, 12));
    on_the_cpu("deepseek_v3", &[MTP], &probe(289, 1, 12));
}

#[test]
fn pictures_move() {
    let case = cases("qwen3_vl").into_iter().find(|case| case["name"] == "two_images").unwrap();
    on_the_cpu("qwen3_vl", &["--block-size", "16"], &case["request"]);
}

#[test]
fn the_parts_of_ranks_move_together() {
    on_the_cpu("deepseek_v3", &["-tp", "2", "--threads", "2"], &probe(100, 1, 6));
    on_the_cpu("qwen3_5", &["-pp", "2", "-tp", "2", "--threads", "4"], &probe(100, 1, 6));
    if has_mpich() {
        let job = Job::start("qwen3", 2, &[LINK]);
        let threads = Server::start(fixture("qwen3"), &["-tp", "2", "--threads", "2", LINK]);
        for (seed, prefill, decode) in [(1, &job.server, &threads), (2, &threads, &job.server)] {
            let request = probe(100, seed, 6);
            let split = outcome(decode.ask(&second_leg(prefill, &request)));
            assert!(split.1 == 96 && split == outcome(prefill.ask(&request)));
        }
    }
}

#[test]
fn blocks_move_between_splits_that_have_the_same_bits_and_no_others() {
    let folder = TempDir::new().unwrap();
    let map = folder.path().join("map.json");
    crate::ranks::balancing::write_map(&map, &[(0..10).collect(), (8..18).rev().collect()]);
    let mapped =
        format!("-dp 2 -ep --additional-config.eplb_config.expert_map_path {}", map.display());
    let spare = "-tp 2 -dp 2 -ep --eplb-config.num_redundant_experts 6 --enable-eplb";
    let kinds: [&[&str]; 3] =
        [&["", "-dp 3 -ep", &mapped], &["-tp 2 -ep --enable-eplb", spare], &["-tp 2 -ep"]];
    let serve = |flags: &str| start("deepseek_v3", &format!("{flags} --kv-transfer-config={{}}"));
    let of_kind =
        |(kind, all): (usize, &&[&str])| Vec::from_iter(all.iter().map(|it| (kind, serve(it))));
    let servers = Vec::from_iter(kinds.iter().enumerate().flat_map(of_kind));
    let mut seeds = 0..;
    for (at, (kind, prefill)) in servers.iter().enumerate() {
        for (other_kind, decode) in servers.iter().cycle().skip(at + 1).take(3) {
            let request = probe(40, seeds.next().unwrap(), 3);
            let (answer, cached) = outcome(decode.ask(&second_leg(prefill, &request)));
            assert_eq!(cached, if kind == other_kind { 32 } else { 0 }, "from server {at}");
            let own = bits(decode, &with(&request, json!({"cache_salt": "cold"})));
            assert!(answer == own, "from server {at}");
        }
    }
}
