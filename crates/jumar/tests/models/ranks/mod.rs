//! One model on several ranks: as threads here, and as processes in the modules below.

pub mod balancing;
#[cfg(target_os = "linux")]
mod hosts;
#[cfg(target_os = "linux")]
pub mod mpi;
#[cfg(target_os = "linux")]
mod namespaces;
#[cfg(target_os = "linux")]
pub mod nodes;
pub mod splits;
mod stages;

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::memory::plan;
use crate::parity::{self, cases};
use crate::support::{COMPLETIONS, ConfigFile, Server, fixture, spare_port, with};
use crate::{assert_fails, bits, copy, edit_tensors, probe, together};

const TWO: [&str; 2] = ["--tensor-parallel-size", "2"];
const OPT_IN: &str = "--allow-unencrypted-ranks";

/// Greedy and sampled prompts, short and long, and the fixture's own, which may have pictures.
fn requests(name: &str) -> Vec<Value> {
    let sampled = with(&probe(250, 1, 8), json!({"temperature": 0.9, "seed": 1}));
    let own = cases(name).into_iter().map(|mut case| case["request"].take());
    [probe(1, 0, 8), probe(33, 2, 8), sampled].into_iter().chain(own).collect()
}

/// The result of `others`, while a `spoilt` request is sent again and again and fails each time.
fn beside_failures<T: Send>(
    server: &Server,
    spoilt: &Value,
    others: impl FnOnce() -> T + Send,
) -> T {
    std::thread::scope(|scope| {
        let others = scope.spawn(others);
        loop {
            server.post(COMPLETIONS, spoilt).error(500);
            if others.is_finished() {
                break others.join().unwrap();
            }
        }
    })
}

#[test]
fn w8a8_checkpoints_pass_on_two_ranks() {
    for name in ["qwen2_static", "qwen2_mixed", "qwen2_compressed"] {
        parity::check(&Server::start(fixture(name), &TWO), name, (0.5, 0.1));
    }
}

#[test]
fn windows_and_states_pass_on_ranks() {
    for (name, ranks) in [("mistral", "2"), ("gemma3", "2"), ("qwen3_5", "2"), ("qwen3_5", "4")] {
        let flags = ["--tensor-parallel-size", ranks, "--dtype", "float32"];
        parity::check(&Server::start(fixture(name), &flags), name, (0.01, 0.002));
    }
}

/// On four ranks, two have each of MiniMax's KV heads, and only one may count it in the norm.
#[test]
fn the_newer_mixtures_pass_on_ranks() {
    for (name, ranks, experts) in [
        ("qwen3_next", "2", "--enable-expert-parallel"),
        ("qwen3_vl_moe", "2", "--no-enable-expert-parallel"),
        ("deepseek_v3", "3", "--enable-expert-parallel"),
        ("glm_moe_dsa", "2", "--no-enable-expert-parallel"),
        ("minimax_m2", "4", "--no-enable-expert-parallel"),
    ] {
        let flags = ["--tensor-parallel-size", ranks, experts, "--kernels", "portable"];
        parity::check(&Server::start(fixture(name), &flags), name, (0.01, 0.002));
    }
}

/// The NaN goes through the ops that ranks share, and through the indexer, on the real kernels.
#[test]
fn a_token_that_is_not_finite_spoils_only_its_own_request() {
    const POISON: usize = 10;
    for name in ["minimax_m2", "glm_moe_dsa"] {
        let folder = copy(name);
        edit_tensors(folder.path().join("model.safetensors"), |tensors| {
            let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
            let (head, width) = (table.clone(), table.shape[1]);
            table.change(|values| values[POISON * width] = f32::NAN);
            tensors.insert("lm_head.weight".into(), head);
        });
        let server =
            Server::start(folder.path(), &[&TWO[..], &["--no-enable-prefix-caching"]].concat());
        let sound =
            |length| with(&probe(length, 1, 30), json!({"logit_bias": {POISON.to_string(): -100}}));
        let (requests, mut spoilt) = ([sound(9), sound(300)], probe(300, 2, 4));
        spoilt["prompt"][299] = POISON.into();
        let alone = together(&server, &requests);
        let crowded = beside_failures(&server, &spoilt, || together(&server, &requests));
        assert!(crowded == alone, "{name}");
    }
}

#[test]
fn the_same_number_of_ranks_gives_the_same_bits() {
    let other = ["--threads", "5", "--max-num-batched-tokens", "23", "--block-size", "16"];
    for (name, ranks) in [("qwen3", "3"), ("qwen2_static", "2"), ("qwen3_vl", "2")] {
        let (split, requests) = (["--tensor-parallel-size", ranks], requests(name));
        let quiet = Server::start(fixture(name), &split);
        let alone: Vec<_> = requests.iter().map(|request| bits(&quiet, request)).collect();
        let crowded = Server::start(fixture(name), &[&split[..], &other].concat());
        assert!(together(&crowded, &requests) == alone, "{name} differs on {ranks} ranks");
    }
}

#[test]
fn the_plan_shows_each_rank_of_each_replica() {
    let flags = [&TWO[..], &["--data-parallel-size", "2"]].concat();
    let table = crate::printed(crate::jumar("plan", fixture("qwen3"), &flags));
    assert_eq!(table.matches("rank 1 (").count(), 2, "{table}");
    let weights = |flags: &[&str]| plan(fixture("qwen3"), flags)["weights_bytes"].as_u64().unwrap();
    assert_eq!(weights(&flags), 2 * weights(&TWO));
}

#[test]
fn a_fault_that_only_one_rank_sees_is_named_and_spoils_nothing() {
    let (folder, node) = (copy("qwen3"), "model.layers.1.mlp.up_proj");
    edit_tensors(folder.path().join("model.safetensors"), |tensors| {
        let weight = tensors.get_mut(&format!("{node}.weight")).unwrap();
        weight.change(|values| values[values.len() - 1] = f32::NAN);
    });
    let server = Server::start(folder.path(), &TWO);
    for _ in 0..2 {
        let error = server.post(COMPLETIONS, &probe(20, 0, 4)).error(500);
        let message = error["message"].as_str().unwrap();
        assert!(message.contains("model.layers.1.mlp") && message.contains("on rank 1"), "{error}");
    }
    assert_eq!(server.get("/health").status, 200);
}

/// Ranks that are threads have no process or shared memory of their own, which leaves the port.
#[test]
fn a_restart_works_at_once_after_sigterm_and_after_sigkill() {
    let port = spare_port().to_string();
    let again = || Server::start(fixture("qwen3"), &[&TWO[..], &["--port", &port]].concat());
    let mut server = again();
    let answer = bits(&server, &probe(20, 0, 4));
    server.terminate();
    assert!(server.wait().success());
    // Each of these is killed as it is dropped.
    assert_eq!(bits(&again(), &probe(20, 0, 4)), answer);
    assert_eq!(bits(&again(), &probe(20, 0, 4)), answer);
}

/// MindIE's file for two hosts with more keys of the `backend` and the `model`, and a rank table with
/// so many `cards` on each.
fn two_hosts(cards: usize, backend: Value, model: Value) -> (ConfigFile, PathBuf) {
    let backend = with(&backend, json!({"multiNodesInferEnabled": true}));
    let config = ConfigFile::new(fixture("qwen3"), json!({"backend": backend, "model": model}));
    let server = |host: usize| {
        let device = |card: usize| json!({"device_id": card.to_string(), "rank_id": (host * cards + card).to_string()});
        let devices: Vec<_> = (0..cards).map(device).collect();
        json!({"container_ip": format!("127.0.0.{}", host + 1), "device": devices})
    };
    let table = json!({"server_count": "2", "server_list": [server(1), server(0)]});
    let path = config.home().join("ranks.json");
    std::fs::write(&path, table.to_string()).unwrap();
    (config, path)
}

#[test]
fn a_clusters_chips_are_planned_on_one_machine() {
    let flags = ["--nnodes", "4", "-pp", "2", "--chip", "Ascend910B3"];
    let table = crate::jumar("plan", fixture("qwen3"), &flags).stdout;
    assert!(String::from_utf8(table).unwrap().contains("stage 1, rank 1 ("));
}

#[test]
fn a_rank_table_needs_its_certificates_or_leave_to_do_without() {
    let output = |encrypted: bool, has_table: bool| {
        let (config, table) = two_hosts(1, json!({"interNodeTLSEnabled": encrypted}), json!({}));
        let mut command = config.command(&["--node-rank", "0"]);
        command.envs(has_table.then_some(("RANK_TABLE_FILE", table))).output().unwrap()
    };
    assert_fails(output(false, true), &["in clear", "interNodeTLSEnabled", OPT_IN]);
    assert_fails(output(false, false), &["multiNodesInferEnabled", "RANK_TABLE_FILE"]);
    assert_fails(output(true, true), &["interNodeTlsCert", "security/grpc/certs/server.pem"]);
}
