//! Counting the tokens of each expert, and moving experts to even out the ranks.

use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::splits::words;
use crate::speculation::NO_GUESSES;
use crate::support::{ConfigFile, Server, fixture};
use crate::{assert_fails, assert_will_not_start, copy, edit_tensors, probe, read_json, together};

const FOUR_RANKS: &str = "-dp 4 -ep --no-enable-prefix-caching";

/// DeepSeek's fixture, whose router favours the first few of its 18 experts.
pub fn skewed() -> TempDir {
    let folder = copy("deepseek_v3");
    edit_tensors(folder.path().join("model.safetensors"), |tensors| {
        let biases = tensors.iter_mut().filter(|(name, _)| name.ends_with("correction_bias"));
        biases.for_each(|(_, bias)| bias.change(|all| all[..4].iter_mut().for_each(|x| *x += 2.0)));
    });
    folder
}

/// The answers to some requests, and the tokens that the busiest of four ranks had over the mean.
fn imbalance(server: &Server) -> (Vec<Value>, f64) {
    let tokens = || {
        [0, 1, 2, 3]
            .map(|rank| server.metric(&format!("jumar_expert_rank_tokens_total rank=\"{rank}\"")))
    };
    let (before, answers) =
        (tokens(), together(server, &[0, 1, 2, 3].map(|seed| probe(60, seed, 12))));
    let grown = Vec::from_iter(tokens().into_iter().zip(before).map(|(now, before)| now - before));
    (answers, 4.0 * grown.iter().copied().fold(0.0, f64::max) / grown.iter().sum::<f64>())
}

fn serve(model: &Path, eplb: Value) -> Server {
    let config = format!("--additional-config={}", json!({"eplb_config": eplb}));
    Server::start(model, &[&words(FOUR_RANKS)[..], &[NO_GUESSES, &config]].concat())
}

#[test]
fn skewed_routing_is_evened_out_with_the_same_bits_and_the_map_is_kept() {
    let (model, folder) = (skewed(), TempDir::new().unwrap());
    let (answers, before) = imbalance(&serve(model.path(), json!({})));
    assert!(before > 2.0, "{before}");

    let map = folder.path().join("map.json");
    let moving = json!({"dynamic_eplb": true, "num_redundant_experts": 6, "expert_heat_collection_interval": 12, "expert_map_record_path": map});
    let server = serve(model.path(), moving);
    let rounds = [(); 3].map(|()| imbalance(&server));
    assert!(rounds.iter().all(|(found, _)| *found == answers));
    assert!(
        rounds[2].1 < 1.15 && server.metric("jumar_expert_moves_total") > 0.0,
        "{}",
        rounds[2].1
    );

    drop(server);
    assert_eq!(read_json(&map)["layer_list"][0]["device_list"][3]["device_id"], 3);
    let (found, mapped) = imbalance(&serve(model.path(), json!({"expert_map_path": map})));
    assert!(found == answers && mapped < 1.15, "{mapped}");
}

pub fn write_map(path: &Path, lists: &[Vec<usize>]) {
    let devices = Vec::from_iter(lists.iter().map(|list| json!({"device_expert": list})));
    let layer = json!({"layer_id": 0, "device_count": lists.len(), "device_list": devices});
    std::fs::write(
        path,
        format!("\u{feff}{}", json!({"moe_layer_count": 1, "layer_list": [layer]})),
    )
    .unwrap();
}

#[test]
fn mindie_s_file_gives_the_map_and_its_variables_the_counts() {
    let folder = TempDir::new().unwrap();
    let map = folder.path().join("map.json");
    write_map(&map, &[(0..10).collect(), (8..18).rev().collect()]);
    let file = |level: u8| {
        let eplb = json!({"ep_level": 2, "eplb": {"level": level, "expert_map_file": map}});
        let model = json!({"worldSize": 2, "dp": 2, "moe_ep": 2, "models": {"deepseekv2": eplb}});
        ConfigFile::new(fixture("deepseek_v3"), json!({"model": model}))
    };
    let (config, flags) = (file(1), ["--kv-cache-memory-bytes", "4MiB", NO_GUESSES]);
    let mut command = config.command(&flags);
    command.env("MINDIE_ENABLE_EXPERT_HOTPOT_GATHER", "1");
    command.env("MINDIE_EXPERT_HOTPOT_DUMP_PATH", folder.path());
    let server = Server::spawn(command);
    server.ask(&crate::support::with(&probe(20, 0, 17), json!({"model": "tiny"})));
    assert!(!server.log().contains("does not apply"), "{}", server.log());

    // Each of the 16 steps after the prompt's sends one token to 6 experts.
    let totals = |rank| {
        let text = std::fs::read_to_string(folder.path().join(format!("decode/decode_{rank}.csv")));
        let row = |line: &str| Vec::from_iter(line.split(',').map(|it| it.parse::<u64>().unwrap()));
        Vec::from_iter(text.unwrap().lines().map(row))
    };
    let [first, second] = [0, 1].map(totals);
    assert_eq!((first.len(), first[0].len()), (2, 10));
    assert_eq!([0, 1].map(|row| first[row].iter().chain(&second[row]).sum::<u64>()), [48, 96]);

    assert_fails(file(3).command(&flags).output().unwrap(), &["eplb.level is 3", "wrong"]);
}

#[test]
fn a_map_or_a_count_that_does_not_fit_is_refused() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("map.json");
    let flag = format!("--additional-config={}", json!({"eplb_config": {"expert_map_path": path}}));
    let refused = |flags: &[&str], expected: &str| {
        let flags = [&words("-dp 2 -ep")[..], flags].concat();
        assert_will_not_start(fixture("deepseek_v3"), &flags, &["eplb", expected]);
    };
    refused(&[&flag], "map.json");
    for (lists, expected) in [
        (vec![(0..9).collect(), (8..17).collect()], "leaves out expert 17"),
        (vec![(0..9).collect(), (9..19).collect()], "names expert 18"),
        (vec![(0..18).collect()], "has 1 devices"),
    ] {
        write_map(&path, &lists);
        refused(&[&flag], expected);
    }
    refused(&words("--enable-eplb --eplb-config.num_redundant_experts 1"), "equal lists");
    refused(&words("--enable-eplb --eplb-config.step_interval 0"), "eplb-config");
}
