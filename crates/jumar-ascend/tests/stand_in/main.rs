//! The backend against the reference, on the stand-in for CANN.
//!
//! Each test runs itself again under `tools/ascend/run`, once for each chip.

mod calls;
mod faults;
mod int8_cache;
mod long;
mod numbers;

use std::path::Path;
use std::process::Command;

use jumar_ascend::{Ascend, Cann, Chip, Form};
use jumar_graph::conformance::{Case, Magnitudes, RandomWeights, Scale, Subject, Trial};
use jumar_graph::reference::Reference;
use jumar_graph::{
    Attention, Backend, Bits, BlockCopy, BlockId, BlockTables, Builder, ByPool, Cache, CachePool,
    Data, Encoding, Float, Graph, Heads, Program, Projection, Qkv, Result, SequenceRows, Step,
};

const CHIPS: [&str; 3] = ["Ascend910B3", "Ascend310P3", "Ascend910ProB"];
const WEIGHTS: RandomWeights =
    RandomWeights { seed: 0, encoding: Encoding::Float(Float::F16), kv_scales: false };

/// Runs `test` on each chip, and on the 910B with each type. The stand-in must refuse no call.
fn on_each_chip(test: impl Fn(Ascend)) {
    if std::env::var_os("ASCEND_STANDIN_CHIP").is_some() {
        let chip = Cann::open().unwrap().chip(0).unwrap();
        let floats =
            if chip.name == CHIPS[0] { &[Float::F16, Float::Bf16][..] } else { &[Float::F16] };
        return floats.iter().for_each(|&float| test(Ascend::on(chip.clone(), float)));
    }
    let run = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tools/ascend/run");
    let (thread, report) = (std::thread::current(), tempfile::tempdir().unwrap());
    for chip in CHIPS {
        let mut command = Command::new(&run);
        command.arg(chip).arg(std::env::current_exe().unwrap());
        command
            .args(["--exact", thread.name().unwrap()])
            .env("ASCEND_STANDIN_REPORT", report.path());
        let output = command.output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(text.contains("ok. 1 passed"), "{chip}: {text}");
    }
    for file in std::fs::read_dir(&report).unwrap().map(Result::unwrap) {
        let is_refusal = file.file_name().to_string_lossy().starts_with("refusals");
        assert!(!is_refusal, "{}", std::fs::read_to_string(file.path()).unwrap());
    }
}

#[track_caller]
fn assert_conforms(backend: &Ascend, subject: Subject, seeds: u64) {
    for seed in 0..seeds {
        let case = Case::new(subject, seed).unwrap();
        let error = case.run(backend).unwrap().error(&case.expected().unwrap());
        let (float, avoided) = (backend.float, &backend.avoided);
        assert!(
            error <= backend.tolerance(subject),
            "{subject:?} {seed} {float:?} {avoided:?}: {error}"
        );
    }
}

/// One of the stand-in's counts, as of this process's latest wait.
fn count(name: &str) -> u64 {
    let folder = std::env::var("ASCEND_STANDIN_REPORT").unwrap();
    let counts = std::fs::read(format!("{folder}/counts-{}.json", std::process::id()));
    let counts = counts.unwrap_or_else(|_| b"{}".into());
    serde_json::from_slice::<serde_json::Value>(&counts).unwrap()[name].as_u64().unwrap_or(0)
}

fn wave(count: usize) -> Vec<f32> {
    (0..count).map(|at| (at as f32 * 0.37).sin()).collect()
}

fn load(backend: &dyn Backend, graph: &Graph, cache: Cache) -> Box<dyn Program> {
    let compiled = backend.compile(std::slice::from_ref(graph), &WEIGHTS).unwrap();
    compiled.load(&WEIGHTS, cache, &|_| ()).unwrap()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    let worst = found.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(
        found.len() == expected.len() && worst < 0.03 && found.iter().all(|x| x.is_finite()),
        "{worst}"
    );
}

/// One layer of attention whose queries, keys and values are all its input.
fn attention(rows: usize, form: impl Into<Attention> + Copy) -> Graph {
    let b = Builder::default();
    let (g, heads) = (b.at("attention"), form.into().heads);
    let x = g.floats(b.dim(rows), heads.kv * heads.size).unwrap();
    let y = g.paged_attention(Qkv { q: x, k: x, v: x }, form.into()).unwrap();
    b.finish(&[y])
}

/// Runs the rows `x` of one sequence, from position `start`.
fn attend(
    program: &mut dyn Program,
    graph: &Graph,
    x: &[f32],
    start: usize,
    blocks: &[u32],
) -> Result<Vec<f32>> {
    let rows = x.len() / graph.node(graph.outputs()[0]).shape.width;
    let tables = &BlockTables::of(blocks.iter().copied());
    program.run(&Step {
        spans: std::slice::from_ref(&(0..rows)),
        inputs: &[Data::Floats(x)],
        sequences: &[SequenceRows { positions: start..start + rows, tables }],
        ..Step::default()
    })?;
    Ok(program.output(0, graph.outputs()[0]).to_vec())
}

#[test]
fn the_op_table_passes() {
    on_each_chip(|backend| {
        for subject in Subject::ALL {
            assert_conforms(&backend, subject, if subject == Subject::Sample { 60 } else { 6 });
        }
    });
}

#[test]
fn floats_are_quantized_as_they_load() {
    on_each_chip(|backend| {
        for bits in [Bits::Eight, Bits::Four] {
            let backend = Ascend { quantize: Some(bits), ..backend.clone() };
            assert_conforms(&backend, Subject::Linear, 3);
            assert_conforms(&backend, Subject::Experts, 3);
        }
    });
}

#[test]
fn each_fallback_gives_the_same_results() {
    on_each_chip(|backend| {
        let without = |form| Ascend { avoided: vec![form], ..backend.clone() };
        // A static layer that runs at 16 bits does not clip its inputs, so it has only its trial.
        for subject in Subject::ALL.into_iter().filter(|&subject| subject != Subject::StaticInt8) {
            Form::behind(subject)
                .iter()
                .filter(|&&form| backend.uses(form))
                .for_each(|&form| assert_conforms(&without(form), subject, 2));
        }
        let b = Builder::default();
        let y = b.at("layer").linear(b.at("x").floats(b.dim(8), 100).unwrap(), Projection::to(70));
        let weights = RandomWeights { encoding: Encoding::Static, ..WEIGHTS };
        let trials = Trial::all(&[b.finish(&[y.unwrap()])], &weights, Scale::Tiny).unwrap();
        let error = trials[0].run(&without(Form::StaticInt8), Magnitudes::Modest).unwrap();
        assert!(error <= backend.tolerance(Subject::StaticInt8), "{error}");
    });
}

#[test]
fn a_matrix_is_packed_in_several_pieces_of_one_copy_each() {
    on_each_chip(|backend| {
        // An odd number of such rows fits in a piece, and the next must still start at a whole tile.
        let (b, copies) = (Builder::default(), count("copies"));
        let y =
            b.at("layer").linear(b.at("x").floats(b.dim(1), 4400).unwrap(), Projection::to(1100));
        let (graph, x) = (b.finish(&[y.unwrap()]), wave(4400));
        let [found, expected] = [&backend as &dyn Backend, &Reference::default()].map(|on| {
            let mut program = load(on, &graph, Cache::of(0, 128));
            let (spans, inputs) = (std::slice::from_ref(&(0..1)), &[Data::Floats(&x)]);
            program.run(&Step { spans, inputs, ..Step::default() }).unwrap();
            program.output(0, graph.outputs()[0]).to_vec()
        });
        assert_close(&found, &expected);
        assert!(count("copies") - copies < 8);
    });
}

#[test]
fn more_segments_or_chunks_than_one_call_takes_are_split() {
    on_each_chip(|backend| {
        let (rows, heads, b) = (2 * 2100, Heads { query: 1, kv: 1, size: 16 }, Builder::default());
        let (dim, g) = (b.dim(rows), b.at("attention"));
        let (x, segments) = (g.floats(dim, 16).unwrap(), g.indices(dim, 2).unwrap());
        let qkv = Qkv { q: x, k: x, v: x };
        let outputs = [g.paged_attention(qkv, heads), g.segment_attention(qkv, heads, segments)];
        let (graph, x) = (b.finish(&outputs.map(Result::unwrap)), wave(16 * rows));
        let segments: Vec<_> =
            (0..rows as u32).flat_map(|row| [row & !1, (row & !1) + 2]).collect();
        let tables: Vec<_> = (0..2100).map(|block| BlockTables::of([block])).collect();
        let sequences: Vec<_> =
            tables.iter().map(|tables| SequenceRows { positions: 0..2, tables }).collect();
        let [found, expected] = [&backend as &dyn Backend, &Reference::default()].map(|on| {
            let mut program = load(on, &graph, Cache::of(2100, 16));
            let (spans, inputs) = (&[0..rows; 1], &[Data::Floats(&x), Data::Indices(&segments)]);
            let stage = |(stage, &output)| {
                program
                    .run(&Step { stage, spans, inputs, sequences: &sequences, ..Step::default() })
                    .unwrap();
                program.output(0, output).to_vec()
            };
            graph.outputs().iter().enumerate().flat_map(stage).collect::<Vec<_>>()
        });
        assert_close(&found, &expected);
    });
}

#[test]
fn a_block_of_several_pages_survives_a_swap() {
    on_each_chip(|backend| {
        let (graph, x) = (attention(200, Heads { query: 1, kv: 1, size: 256 }), wave(201 * 256));
        let cache = Cache { swap_blocks: ByPool::only_full(2), ..Cache::of(2, 256) };
        let [found, expected] = [&backend as &dyn Backend, &Reference::default()].map(|on| {
            let program = &mut *load(on, &graph, cache);
            attend(program, &graph, &x[256..], 0, &[0]).unwrap();
            let copy = |(from, to)| BlockCopy {
                pool: CachePool::Full,
                from: BlockId(from),
                to: BlockId(to),
            };
            program.copy_blocks(&[(0, 2), (2, 3), (1, 0), (3, 1), (1, 0)].map(copy)).unwrap();
            attend(program, &graph, &x[..256], 200, &[0]).unwrap()
        });
        assert_close(&found, &expected);
    });
}

#[test]
fn slices_and_partial_rope_work_on_what_the_device_has_computed() {
    on_each_chip(|backend| {
        for (size, turned) in [(256, 64), (80, 32), (37, 6)] {
            let b = Builder::default();
            let (dim, g) = (b.dim(3), b.at("rows"));
            let (x, angles) = (g.floats(dim, 4 * size).unwrap(), g.floats(dim, turned).unwrap());
            let x = g.scale(x, 0.5).unwrap();
            let [q, k] =
                [0..2 * size, 3 * size..4 * size].map(|taken| g.slice(x, 4 * size, taken).unwrap());
            let outputs = [q, k].map(|x| g.partial_rope(x, angles, size).unwrap());
            let (graph, x, angles) = (b.finish(&outputs), wave(3 * 4 * size), wave(3 * turned));
            let [found, expected] = [&backend as &dyn Backend, &Reference::default()].map(|on| {
                let mut program = load(on, &graph, Cache::of(0, 128));
                let (spans, inputs) = (&[0..3; 1], &[Data::Floats(&x), Data::Floats(&angles)]);
                program.run(&Step { spans, inputs, ..Step::default() }).unwrap();
                outputs.map(|output| program.output(0, output).to_vec()).concat()
            });
            assert_close(&found, &expected);
        }
    });
}

#[test]
fn a_load_that_runs_out_of_memory_names_what_did_not_fit_and_keeps_nothing() {
    on_each_chip(|backend| {
        let graph = attention(1, Heads { query: 8, kv: 8, size: 128 });
        let compiled = backend.compile(&[graph], &WEIGHTS).unwrap();
        let error = compiled.load(&WEIGHTS, Cache::of(1 << 18, 128), &|_| ()).err().unwrap();
        assert!(
            error.place == "the KV cache" && error.problem.contains("out of memory"),
            "{error}"
        );
        assert_eq!(Cann::open().unwrap().chip(0).unwrap().free, backend.chip.free);
    });
}

#[test]
fn what_a_chip_cannot_run_is_refused_without_its_libraries() {
    let refusal = |chip, form: Attention| {
        let backend = Ascend::on(Chip::assumed(0, chip, None).unwrap(), Float::F16);
        backend.compile(&[attention(4, form)], &WEIGHTS).err().map(|error| error.to_string())
    };
    let heads = |size| Attention::from(Heads { query: 1, kv: 1, size });
    let windowed = Attention { window: Some(8), ..heads(64) };
    assert_eq!((refusal(CHIPS[1], heads(256)), refusal(CHIPS[2], windowed)), (None, None));
    let message =
        "attention: ascend:0 (Ascend310P3) cannot run it: its heads of 384 are larger than 256";
    assert_eq!(refusal(CHIPS[1], heads(384)).unwrap(), message);
}
