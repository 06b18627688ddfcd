//! The four failures of other engines that jumar exists to end, at the real models' widths.
//!
//! Only shapes matter to them, so the weights are zeros in a sparse file, the stand-in checks each
//! call without computing it, and most layers are left out.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::time::{Duration, Instant};

use image::{Rgb, RgbImage};
use jumar_graph::{AttentionBounds, Op, View};
use jumar_models::{Capacity, Model, Options};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::{FIRST_910, P310, StandIn, TWO_RANKS};
use crate::support::{Server, fixture, variant, with};
use crate::vision::{about, png};
use crate::{assert_fails, printed, probe, read_json};

/// A fixture with other sizes, whose weights are all zeros.
pub fn with_sizes(name: &str, config: Value) -> TempDir {
    let folder = variant(name, "config.json", config);
    let path = folder.path().join("model.safetensors");
    fs::remove_file(&path).unwrap();
    let model =
        Model::open(folder.path(), &Options { weights_optional: true, ..Options::default() });
    let bounds = AttentionBounds { context: 1, sequences: 1 };
    let graphs =
        model.unwrap().graphs(Capacity { tokens: 1, logit_rows: 1, bounds, patches: 4 }).unwrap();

    let (mut header, mut end) = (Map::new(), 0);
    let mut add = |name: String, shape: &[usize]| {
        header.entry(name).or_insert_with(|| {
            let start = end;
            end += 2 * shape.iter().product::<usize>();
            json!({"dtype": "F16", "shape": shape, "data_offsets": [start, end]})
        });
    };
    for (_, node) in graphs.all().iter().flat_map(|graph| graph.nodes()) {
        for matrix in node.op.matrices().into_iter().filter(|it| it.view != View::Transposed) {
            add(format!("{}.weight", matrix.path), &[matrix.stored_rows, matrix.stored_columns]);
            add(format!("{}.bias", matrix.path), &[matrix.stored_rows]);
        }
        for parameter in node.op.parameters() {
            add(parameter.name.clone(), &[parameter.stored_rows, parameter.width]);
        }
        if let Op::Norm { norm, .. } | Op::SplitNorm { norm, .. } = &node.op {
            add(format!("{}.weight", norm.path), &[norm.width]);
            add(format!("{}.bias", norm.path), &[norm.width]);
        }
    }
    let (header, mut file) = (Value::from(header).to_string(), File::create(path).unwrap());
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();
    folder
}

/// Qwen2.5-VL-7B with one layer, and two blocks in its tower: one of windows and one of full attention.
fn qwen2_5_vl_7b() -> TempDir {
    let tower = json!({
        "depth": 2, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16,
        "out_hidden_size": 3584,
    });
    let tiny = read_json(fixture("qwen2_5_vl").join("config.json"));
    let config = json!({
        "hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28,
        "num_key_value_heads": 4, "num_hidden_layers": 1, "max_position_embeddings": 32768,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vision_config": with(&tiny["vision_config"], tower),
    });
    with_sizes("qwen2_5_vl", config)
}

/// A question about a picture of one shade, with so many patches of 14 pixels.
fn picture([across, down]: [u32; 2], shade: u8) -> Value {
    about(&png(RgbImage::from_pixel(14 * across, 14 * down, Rgb([shade; 3]))))
}

/// The shapes of one input in all calls of an operation.
pub fn shapes(stand_in: &StandIn, server: &Server, operation: &str, input: usize) -> Vec<Vec<u64>> {
    let dims = |call: Value| serde_json::from_value(call["inputs"][input]["dims"].clone()).unwrap();
    stand_in.calls(server, operation).into_iter().map(dims).collect()
}

#[test]
fn the_tower_of_qwen2_5_vl_is_padded_and_reads_nothing_out_of_range() {
    let (stand_in, model) = (StandIn::new(P310).with("SHAPES_ONLY", "1G"), qwen2_5_vl_7b());
    let server = stand_in.serve_folder(model.path(), &["--kv-cache-memory-bytes", "1GiB"]);
    // Its windows at the edges are smaller, and slices cut through others.
    server.ask(&picture([54, 38], 0));
    let heads = shapes(&stand_in, &server, "SelfAttention", 0);
    assert!(heads.len() > 2 && heads.iter().all(|dims| dims[1..] == [16, 128]), "{heads:?}");
    let gates = shapes(&stand_in, &server, "Activation", 0);
    assert!(gates.iter().any(|dims| dims[1] == 2 * 3424), "{gates:?}");
}

#[test]
fn seven_large_pictures_on_a_first_910_do_not_stop_text() {
    let (stand_in, model) = (StandIn::new(FIRST_910).with("SHAPES_ONLY", "1G"), qwen2_5_vl_7b());
    let server = &stand_in.serve_folder(model.path(), &["--kv-cache-memory-bytes", "1GiB"]);
    let mut sizes = [[136, 134]; 7];
    sizes[6] = [136, 130];
    assert_eq!(sizes.iter().map(|[across, down]| across * down).sum::<u32>(), 127_024);

    let tower_calls = || stand_in.count(server, "Execute.SelfAttention");
    let stream = server.send(&with(&probe(3, 0, 30_000), json!({"stream": true})));
    let mut tokens =
        BufReader::new(stream).lines().filter(|it| it.as_ref().unwrap().starts_with("data:"));
    tokens.next().unwrap().unwrap();
    let mut progress = std::thread::scope(|scope| {
        let ask = |(shade, size)| scope.spawn(move || server.ask(&picture(size, shade)));
        let asking: Vec<_> = (0..).zip(sizes).map(ask).collect();
        let is_asking = |_: &_| !asking.iter().all(|request| request.is_finished());
        tokens.take_while(is_asking).map(|_| tower_calls()).collect::<Vec<_>>()
    });
    // The stream's tokens came at several points within the tower's work on each picture.
    progress.dedup();
    assert!(progress.len() > 3 * sizes.len(), "{progress:?}");
    assert!((2..=2000).contains(&stand_in.count(server, "most_segments")));
}

#[test]
fn a_missing_kernels_package_ends_the_start_in_a_few_lines() {
    let config = json!({
        "hidden_size": 5120, "intermediate_size": 27648, "num_attention_heads": 40,
        "num_key_value_heads": 8, "num_hidden_layers": 64, "vocab_size": 152064,
    });
    let model = variant("qwen2_static", "config.json", config);
    for file in fs::read_dir(&model).unwrap().map(|file| file.unwrap().path()) {
        if file.to_string_lossy().contains(".safetensors") {
            fs::remove_file(file).unwrap();
        }
    }
    // The package's library may be missing, or only the kernels that it would find.
    for (setting, value) in [("WITHOUT", "libopapi.so"), ("FAULTS", "Execute:1+:561112")] {
        let stand_in = StandIn::new(P310).with(setting, value);
        printed(stand_in.around(&std::process::Command::new("true")).output().unwrap());
        let (began, output) = (Instant::now(), stand_in.start(model.path(), &TWO_RANKS));
        assert!(began.elapsed() < Duration::from_secs(10));
        assert_fails(output, &["Ascend310P3", "Ascend-cann-kernels-310p", "set_env.sh"]);
    }
}

#[test]
fn qwen3_vl_fills_a_310p_and_never_passes_its_plan() {
    let tiny = read_json(fixture("qwen3_vl").join("config.json"));
    let rope =
        with(&tiny["text_config"]["rope_parameters"], json!({"mrope_section": [24, 20, 20]}));
    let text = json!({
        "hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "head_dim": 128,
        "num_key_value_heads": 8, "num_hidden_layers": 2, "max_position_embeddings": 32768,
        "vocab_size": 151936, "rope_parameters": rope,
    });
    let tower = json!({
        "depth": 2, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16,
        "out_hidden_size": 4096, "num_position_embeddings": 2304, "deepstack_visual_indexes": [1],
    });
    let [text, tower] =
        [("text_config", text), ("vision_config", tower)].map(|(key, it)| with(&tiny[key], it));
    let model = with_sizes("qwen3_vl", json!({"text_config": text, "vision_config": tower}));

    let stand_in = StandIn::new(P310).with("SHAPES_ONLY", "1G").with("MEMORY", "21G");
    let plan: Value =
        serde_json::from_str(&printed(stand_in.output("plan", model.path(), &["--json"]))).unwrap();
    let [planned, limit] =
        ["total_bytes", "limit_bytes"].map(|key| plan["places"][0][key].as_u64().unwrap());
    assert!(limit == 21 << 30 && limit - planned < 2 << 20, "{plan}");

    let server = stand_in.serve_folder(model.path(), &[]);
    let allocations = stand_in.count(&server, "aclrtMalloc");
    server.ask(&picture([64, 48], 0));
    let peak = stand_in.count(&server, "peak_memory");
    // All that was left unused is some of the reserve, and no step has allocated.
    assert!(peak <= planned && planned - peak < 640 << 20, "{peak} of {planned}");
    assert_eq!((allocations, stand_in.count(&server, "aclrtMalloc")), (6, 6));
}
