//! The op table on ggml's CPU device, as it is and restricted to what Ascend cards accept.
//!
//! It needs ggml: in the folder that `JUMAR_TEST_GGML` names. `JUMAR_TEST_VULKAN=1` adds the first
//! Vulkan device.

mod long;

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex};

use jumar_ggml::{Ggml, Kind, Library};
use jumar_graph::conformance::{Alone, Case, Magnitudes, RandomWeights, Scale, Subject, Trial};
use jumar_graph::reference::Reference;
use jumar_graph::{
    Activation, Backend, Bits, BlockCopy, BlockId, BlockTables, Builder, ByPool, Cache, CachePool,
    Data, Encoding, Float, Graph, Heads, Int4, Mixture, Program, Projection, Qkv, Result,
    SequenceRows, Share, Step,
};

const CARDS: [&str; 4] =
    ["Ascend310P3:310p", "Ascend910B4:910b", "Ascend910ProB:910b", "Ascend310P3:310p"];
const P310: usize = 0;
const B910: usize = 1;
const FIRST_910: usize = 2;
/// A 310P without GLUs, layer norms and the convolution.
const POOR: usize = 3;
const SEEDS: u64 = 12;

static LIBRARY: LazyLock<Option<&Library>> = LazyLock::new(|| {
    let Some(real) = std::env::var_os("JUMAR_TEST_GGML") else {
        // The macros' output would be hidden with that of a test that passes.
        let note = b"NOT RUN: the op table on ggml. JUMAR_TEST_GGML must name its folder.\n";
        std::io::stderr().write_all(note).unwrap();
        return None;
    };
    let folder = tempfile::tempdir().unwrap();
    let mut build = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cards/build"));
    assert!(build.arg(real).arg(folder.path()).args(CARDS).status().unwrap().success());
    let poor = folder.path().join(format!("card{POOR}"));
    let list = std::fs::read_to_string(&poor).unwrap();
    std::fs::write(poor, list.replace("GLU", "").replace("\nNORM ", "\n").replace("SSM_CONV", ""))
        .unwrap();
    Some(Library::open(Some(folder.path())).unwrap())
});

fn card(index: usize) -> Option<Ggml> {
    Some(Ggml::on((*LIBRARY)?.device(Kind::Cann, index).unwrap(), 1))
}

fn backends() -> Vec<Ggml> {
    let vulkan = std::env::var_os("JUMAR_TEST_VULKAN").map(|_| (Kind::Vulkan, 0));
    let devices = [(Kind::Cpu, 0), (Kind::Cann, P310), (Kind::Cann, B910)].into_iter();
    let open = |(kind, index)| Some(Ggml::on((*LIBRARY)?.device(kind, index).unwrap(), 1));
    devices.chain(vulkan).filter_map(open).collect()
}

fn check(subject: Subject, backends: &[Ggml]) {
    for seed in (0..SEEDS).filter(|_| !backends.is_empty()) {
        let case = Case::new(subject, seed).unwrap();
        let expected = case.expected().unwrap();
        for backend in backends {
            let (device, error) = (backend.device, case.run(backend).unwrap().error(&expected));
            assert!(error <= backend.tolerance(subject), "{device} is off by {error} at {seed}");
        }
    }
}

jumar_graph::test_each_subject!(|subject| check(subject, &backends()));

fn weights(encoding: Encoding) -> RandomWeights {
    RandomWeights { seed: 3, encoding, kv_scales: false }
}

fn load(backend: &dyn Backend, graph: &Graph, encoding: Encoding) -> Box<dyn Program> {
    let compiled = backend.compile(std::slice::from_ref(graph), &weights(encoding)).unwrap();
    let cache = Cache { swap_blocks: ByPool::only_full(3), ..Cache::of(8, 16) };
    compiled.load(&weights(encoding), cache, &|_| ()).unwrap()
}

fn wave(count: usize) -> Vec<f32> {
    (0..count).map(|at| (0.37 * (at * at % 100_003) as f32).sin() * 0.7).collect()
}

/// Runs a graph whose only input is `x`, of rows 64 wide.
fn run(program: &mut dyn Program, graph: &Graph, x: &[f32], step: Step) -> Result<Vec<f32>> {
    let (span, inputs) = (0..x.len() / 64, &[Data::Floats(x)]);
    program.run(&Step { spans: std::slice::from_ref(&span), inputs, ..step })?;
    Ok(program.output(0, graph.outputs()[0]).to_vec())
}

fn assert_close(found: &[f32], expected: &[f32], backend: &Ggml) {
    assert_eq!(found.len(), expected.len());
    let close = found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.03);
    assert!(close, "{}: {found:?} is not {expected:?}", backend.device);
}

fn attention() -> Graph {
    let b = Builder::default();
    let (g, heads) = (b.at("attention"), Heads { query: 2, kv: 2, size: 32 });
    let x = g.floats(b.dim(64), 64).unwrap();
    let y = g.paged_attention(Qkv { q: x, k: x, v: x }, heads).unwrap();
    b.finish(&[y])
}

fn mixture() -> Graph {
    let b = Builder::default();
    let (g, activation) = (b.at("experts"), Activation::Silu);
    let x = g.floats(b.dim(20), 64).unwrap();
    let y = g.experts(x, x, Mixture { width: 64, chosen: 3, normalise: true, activation }).unwrap();
    b.finish(&[y])
}

#[test]
fn a_rank_computes_its_share_of_the_experts_at_16_and_8_bits() {
    let (x, step) = (wave(19 * 64), Step { peers: Some(&Alone), ..Step::default() });
    for backend in backends() {
        for (ranks, expert_groups) in [(2, 1), (2, 2), (32, 32)] {
            let mesh = jumar_graph::Mesh { expert_groups, ..jumar_graph::Mesh::tensor(ranks) };
            let graph = mixture().share(Share { rank: 1, mesh }).unwrap();
            for encoding in [Encoding::Float(Float::Bf16), Encoding::Dynamic, Encoding::Static] {
                let [found, expected] = [&backend as &dyn Backend, &Reference::default()]
                    .map(|on| run(&mut *load(on, &graph, encoding), &graph, &x, step).unwrap());
                assert_close(&found, &expected, &backend);
            }
        }
    }
}

/// The table's random widths are seldom whole blocks, which 8-bit weights need.
#[test]
fn eight_bit_weights_are_kept_where_the_device_has_them() {
    let (graph, x) = (layer(48), wave(9 * 64));
    let groups = [64, 32, 8].map(|group| Encoding::WeightOnly { group });
    let encodings = [Encoding::Dynamic, Encoding::Static, Encoding::Float(Float::F16)];
    for (index, note) in [(P310, "16 bits (f16)"), (B910, "8 bits"), (FIRST_910, "16 bits (f16)")] {
        let Some(backend) = card(index) else { return };
        let backend = Ggml { quantize: Some(Bits::Eight), ..backend };
        for encoding in encodings.into_iter().chain(groups) {
            let compiled = backend.compile(std::slice::from_ref(&graph), &weights(encoding));
            let notes = compiled.unwrap().footprint().notes;
            assert!(notes[0].contains(&format!("W8A8 weights run at {note}")), "{notes:?}");
            let [found, expected] = [&backend as &dyn Backend, &Reference::default()].map(|on| {
                run(&mut *load(on, &graph, encoding), &graph, &x, Step::default()).unwrap()
            });
            assert_close(&found, &expected, &backend);
        }
    }
}

#[test]
fn four_bit_weights_take_the_smallest_type_that_the_device_has() {
    let (graph, x, plain) = (layer(48), wave(9 * 64), Int4::new(32, 64));
    let [offsets, scattered] =
        [Int4 { has_offsets: true, ..plain }, Int4 { is_scattered: true, ..plain }];
    let encodings = [plain, Int4::new(64, 64), offsets, scattered].map(Encoding::Int4);
    for (backend, types) in [
        (backends().into_iter().next(), ["q4_0", "q4_0", "q4_1", "q8_0", "q4_0"]),
        (card(B910), ["q4_0", "q4_0", "q8_0", "q8_0", "q4_0"]),
        (card(P310), ["f16"; 5]),
    ] {
        let Some(backend) = backend else { return };
        let backend = Ggml { quantize: Some(Bits::Four), ..backend };
        for (encoding, ty) in encodings.into_iter().chain([Encoding::Float(Float::F16)]).zip(types)
        {
            let compiled = backend.compile(std::slice::from_ref(&graph), &weights(encoding));
            let notes = compiled.unwrap().footprint().notes;
            assert!(notes[0].contains(&format!("bits ({ty})")), "{notes:?} for {encoding:?}");
            assert_trials_pass(&backend, &graph, encoding);
            assert_trials_pass(&backend, &mixture(), encoding);
            if let Encoding::Int4(_) = encoding {
                let [found, expected] =
                    [&backend as &dyn Backend, &Reference::default()].map(|on| {
                        run(&mut *load(on, &graph, encoding), &graph, &x, Step::default()).unwrap()
                    });
                assert_close(&found, &expected, &backend);
            }
        }
    }
}

/// Runs the trials that a start would make of `graph`, with each op alone as it is there.
fn assert_trials_pass(backend: &Ggml, graph: &Graph, encoding: Encoding) -> Vec<String> {
    let backend = Ggml { observer: Some(Arc::new(|_| ())), ..backend.clone() };
    let trials = Trial::all(std::slice::from_ref(graph), &weights(encoding), Scale::Tiny).unwrap();
    for trial in &trials {
        let error = trial.run(&backend, Magnitudes::Extreme).unwrap();
        let most = backend.tolerance(trial.subject);
        assert!(error <= most, "{}: {} is off by {error}", backend.device, trial.title);
    }
    trials.into_iter().map(|trial| trial.title).collect()
}

fn layer(outputs: usize) -> Graph {
    let b = Builder::default();
    let g = b.at("layer");
    let y = g.linear(g.floats(b.dim(9), 64).unwrap(), Projection::to(outputs)).unwrap();
    b.finish(&[y])
}

#[test]
fn a_head_too_wide_for_cann_at_8_bits_runs_at_16() {
    let Some(backend) = card(B910) else { return };
    let (backend, encoding) =
        (Ggml { quantize: Some(Bits::Eight), ..backend }, Encoding::Float(Float::Bf16));
    for (outputs, bits) in [(65_520, "at 8 bits"), (65_535, "at 16 bits"), (151_936, "at 16 bits")]
    {
        let compiled = backend.compile(&[layer(outputs)], &weights(encoding));
        assert!(compiled.unwrap().footprint().notes[0].contains(bits), "{outputs}");
    }
    let titles = assert_trials_pass(&backend, &layer(151_936), encoding);
    assert_eq!(titles, ["linear 64 to 65664, bf16"]);
}

#[test]
fn the_trials_pass_with_values_beyond_f16_and_with_static_experts() {
    for backend in backends() {
        assert_trials_pass(&backend, &attention(), Encoding::Dynamic);
        for encoding in [Encoding::Float(Float::F16), Encoding::Dynamic, Encoding::Static] {
            assert_trials_pass(&backend, &layer(48), encoding);
            assert_trials_pass(&backend, &mixture(), encoding);
        }
    }
}

#[test]
fn rows_of_any_size_go_through_a_product_together() {
    let (graph, mut x) = (layer(48), wave(4 * 64));
    for (row, size) in x.chunks_mut(64).zip([0.0, 1.0, 1e5, 1e12]) {
        row.iter_mut().for_each(|x| *x *= size);
    }
    for backend in backends() {
        for encoding in [Encoding::Float(Float::F16), Encoding::Dynamic] {
            let [found, expected] = [&backend as &dyn Backend, &Reference::default()].map(|on| {
                run(&mut *load(on, &graph, encoding), &graph, &x, Step::default()).unwrap()
            });
            for (found, expected) in found.chunks(48).zip(expected.chunks(48)) {
                let size = expected.iter().fold(1f32, |most, x| most.max(x.abs()));
                let shrunk = |row: &[f32]| row.iter().map(|x| x / size).collect::<Vec<_>>();
                assert_close(&shrunk(found), &shrunk(expected), &backend);
            }
        }
    }
}

#[test]
fn a_missing_op_is_lowered_another_way_or_named() {
    let Some(poor) = card(POOR) else { return };
    check(Subject::Linear, std::slice::from_ref(&poor));
    check(Subject::GatedDelta, std::slice::from_ref(&poor));
    let error = Case::small(Subject::Elementwise).unwrap().run(&poor).unwrap_err().to_string();
    assert!(
        error.starts_with("rows.layer: cann:3 (Ascend310P3) cannot run NORM on f32"),
        "{error}"
    );
}

#[test]
fn a_first_generation_910_is_not_taken_at_its_word() {
    for (index, flash) in [(B910, true), (FIRST_910, false)] {
        let Some(backend) = card(index) else { return };
        let ops = Arc::new(Mutex::new(String::new()));
        let heard = Arc::clone(&ops);
        let observer = Arc::new(move |op: &str| heard.lock().unwrap().push_str(op));
        let backend = Ggml { observer: Some(observer), ..backend };
        Case::small(Subject::PagedAttention).unwrap().run(&backend).unwrap();
        assert_eq!(ops.lock().unwrap().contains("FLASH_ATTN_EXT"), flash);
    }
}

#[test]
fn a_sequence_survives_a_swap_and_never_reads_what_another_left() {
    let (graph, x) = (attention(), wave(21 * 64));
    let step = |program: &mut dyn Program, x: &[f32], positions, blocks: &[u32]| {
        let sequences = &[SequenceRows { positions, tables: &BlockTables::of(blocks.to_vec()) }];
        run(program, &graph, x, Step { sequences, ..Step::default() }).unwrap()
    };
    let copy =
        |(from, to)| BlockCopy { pool: CachePool::Full, from: BlockId(from), to: BlockId(to) };
    for backend in backends() {
        let mut reference = load(&Reference::default(), &graph, Encoding::Dynamic);
        let expected = step(&mut *reference, &x, 0..21, &[0, 1]);

        let program = &mut *load(&backend, &graph, Encoding::Dynamic);
        let spoil = |program: &mut dyn Program| {
            for blocks in [[0, 1, 2, 3], [4, 5, 6, 7]] {
                let sequences =
                    &[SequenceRows { positions: 0..64, tables: &BlockTables::of(blocks) }];
                _ = run(
                    program,
                    &graph,
                    &[f32::NAN; 64 * 64],
                    Step { sequences, ..Step::default() },
                );
            }
        };
        spoil(program);
        assert_close(&step(program, &x[..20 * 64], 0..20, &[2, 3]), &expected[..20 * 64], &backend);
        program.copy_blocks(&[(2, 8), (3, 9), (9, 10)].map(copy)).unwrap();
        spoil(program);
        program.copy_blocks(&[(8, 6), (10, 0), (0, 1)].map(copy)).unwrap();
        assert_close(
            &step(program, &x[20 * 64..], 20..21, &[6, 1]),
            &expected[20 * 64..],
            &backend,
        );
    }
}

#[test]
fn an_audit_names_the_first_node_that_is_not_finite() {
    let b = Builder::default();
    let mut x = b.at("input").floats(b.dim(2), 64).unwrap();
    for name in ["twice", "four times", "eight times"] {
        x = b.at(name).add(x, x).unwrap();
    }
    let (graph, audit) = (b.finish(&[x]), Step { audit: true, ..Step::default() });
    for backend in backends() {
        let program = &mut *load(&backend, &graph, Encoding::Dynamic);
        assert_eq!(run(program, &graph, &[1e38; 128], audit).unwrap_err().place, "four times");
        assert_eq!(run(program, &graph, &[1.0; 128], audit).unwrap(), [8.0; 128]);
    }
}

/// Nothing else would notice in a chunk that yields no logits, and its blocks would be shared.
#[test]
fn a_chunk_with_a_token_that_is_not_finite_fails_its_step() {
    let (graph, mut x) = (attention(), wave(9 * 64));
    let chunks = [(0..6, &BlockTables::of([0])), (0..3, &BlockTables::of([1]))];
    let sequences = &chunks.map(|(positions, tables)| SequenceRows { positions, tables });
    x[5 * 64] = f32::NAN;
    for backend in backends().into_iter().filter(|backend| backend.device.kind != Kind::Vulkan) {
        let program = &mut *load(&backend, &graph, Encoding::Dynamic);
        let outcome = run(program, &graph, &x, Step { sequences, ..Step::default() });
        assert_eq!(outcome.unwrap_err().place, "attention");
    }
}
