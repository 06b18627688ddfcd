//! The kernels that take nearly all the time, each alone.
//!
//! An item is one multiplication or addition, so `Gitem/s` reads as GFLOP/s. `KERNELS` names a
//! set other than the fastest, as in `KERNELS=AVX2 cargo bench -p jumar-cpu`, and `THREADS` a
//! number other than one.

use std::ops::Range;

use divan::Bencher;
use divan::counter::{BytesCount, ItemsCount};
use jumar_cpu::{Cpu, Kernels};
use jumar_graph::conformance::RandomWeights;
use jumar_graph::{
    Activation, Backend, Bits, BlockTables, Builder, Cache, Data, Encoding, Float, Graph, Heads,
    Kind, KvFormat, LatentInputs, Mixture, Program, Projection, Qkv, Result, SequenceRows, Step,
};

const BLOCK_SIZE: usize = 32;
const SMALL: Heads = Heads { query: 9, kv: 3, size: 64 };
const LARGE: Heads = Heads { query: 28, kv: 4, size: 128 };

fn main() {
    divan::main();
}

/// A loaded graph of one dimension, and inputs for all its rows.
struct Rig {
    program: Box<dyn Program>,
    graph: Graph,
    floats: Vec<f32>,
    segments: Vec<u32>,
    tables: BlockTables,
}

impl Rig {
    fn new(graph: Graph, bits: u32, context: usize) -> Result<Self> {
        let named =
            |set: &Kernels| std::env::var("KERNELS").ok().is_none_or(|n| n == set.to_string());
        let kernels = Kernels::available().find(named).expect("this CPU has no such kernels");
        let threads =
            std::env::var("THREADS").map_or(1, |n| n.parse().expect("THREADS is a number"));
        let quantize = (bits < 16).then_some(if bits == 8 { Bits::Eight } else { Bits::Four });
        let cpu = Cpu { kernels, threads, quantize, kv_format: KvFormat::Wide };
        let weights =
            RandomWeights { seed: 0, encoding: Encoding::Float(Float::Bf16), kv_scales: false };
        let blocks = context.div_ceil(BLOCK_SIZE);
        let cache = Cache::of(blocks, BLOCK_SIZE);
        let compiled = cpu.compile(std::slice::from_ref(&graph), &weights)?;
        let program = compiled.load(&weights, cache, &|_| ())?;
        let rows = graph.extents()[0].most;
        let widest = graph.inputs().map(|(_, node)| node.shape.width).max().unwrap_or(0);
        let floats = (0..rows * widest).map(|i| (i as f32 * 0.37).sin()).collect();
        let segments = [0, rows as u32].repeat(rows);
        Ok(Self { program, graph, floats, segments, tables: BlockTables::of(0..blocks as u32) })
    }

    fn run(&mut self, positions: Range<usize>) {
        let rows = positions.len();
        let input = |shape: jumar_graph::Shape| match shape.kind {
            Kind::Float => Data::Floats(&self.floats[..rows * shape.width]),
            Kind::Index => Data::Indices(&self.segments),
        };
        let inputs: Vec<_> = self.graph.inputs().map(|(_, node)| input(node.shape)).collect();
        let sequences = &[SequenceRows { positions, tables: &self.tables }];
        for stage in 0..self.graph.stages() {
            let (spans, inputs) = (std::slice::from_ref(&(0..rows)).to_vec(), &inputs);
            let step = Step { stage, spans: &spans, inputs, sequences, ..Step::default() };
            self.program.run(&step).expect("the step is in range");
        }
    }
}

/// Gated MLPs with their norms and residuals, as `(hidden, inner, rows)`. There are enough layers
/// for their weights to come from memory, as a model's do.
#[divan::bench(consts = [16, 8, 4], sample_count = 20, args = [
    (576, 1536, 512), (576, 1536, 128), (576, 1536, 16), (576, 1536, 1),
    (1536, 8960, 128), (1536, 8960, 1),
])]
fn mlp<const BITS: u32>(bencher: Bencher, (hidden, inner, rows): (usize, usize, usize)) {
    let layers = 120_000_000_usize.div_ceil(3 * hidden * inner);
    let build = || {
        let b = Builder::default();
        let mut x = b.at("x").floats(b.dim(rows), hidden)?;
        for g in (0..layers).map(|layer| b.at(layer)) {
            let linear = |name: &str, x, width| g.at(name).linear(x, Projection::to(width));
            let normed = g.rms_norm(x, 1e-6)?;
            let (gate, up) = (linear("gate", normed, inner)?, linear("up", normed, inner)?);
            x = g.add(x, linear("down", g.glu(Activation::Silu, gate, up)?, hidden)?)?;
        }
        Rig::new(b.finish(&[x]), BITS, 0)
    };
    let (mut rig, weights) = (build().unwrap(), layers * 3 * hidden * inner);
    let bencher = bencher.counter(BytesCount::new(weights * BITS as usize / 8));
    bencher.counter(ItemsCount::new(2 * rows * weights)).bench_local(|| rig.run(0..rows));
}

/// Eight of 32 experts of the size that Qwen3-30B-A3B has.
/// A single row chooses the same eight each time, so a large CPU cache may hold them.
#[divan::bench(consts = [16, 8, 4], args = [1, 128], sample_count = 20)]
fn experts<const BITS: u32>(bencher: Bencher, rows: usize) {
    let mixture = Mixture { width: 768, chosen: 8, normalise: true, activation: Activation::Silu };
    let build = || {
        let b = Builder::default();
        let (dim, g) = (b.dim(rows), b.at("experts"));
        let y = g.experts(g.floats(dim, 2048)?, g.floats(dim, 32)?, mixture)?;
        Rig::new(b.finish(&[y]), BITS, 0)
    };
    let (mut rig, work) = (build().unwrap(), 2 * rows * mixture.chosen * 3 * 2048 * mixture.width);
    bencher.counter(ItemsCount::new(work)).bench_local(|| rig.run(0..rows));
}

fn attention(heads: Heads, rows: usize, context: Option<usize>, layers: usize) -> Result<Rig> {
    let b = Builder::default();
    let (dim, g) = (b.dim(rows), b.at("attention"));
    let [q, k, v] = [heads.query, heads.kv, heads.kv].map(|n| g.floats(dim, n * heads.size));
    let qkv = Qkv { q: q?, k: k?, v: v? };
    let layer = |layer| match context {
        Some(_) => g.at(layer).paged_attention(qkv, heads),
        None => g.at(layer).segment_attention(qkv, heads, g.indices(dim, 2)?),
    };
    let outputs = (0..layers).map(layer).collect::<Result<Vec<_>>>()?;
    Rig::new(b.finish(&outputs), 16, context.unwrap_or(0))
}

fn products(heads: Heads, pairs: usize) -> ItemsCount {
    ItemsCount::new(4 * heads.query * heads.size * pairs)
}

#[divan::bench(args = [SMALL, LARGE])]
fn attention_in_prefill(bencher: Bencher, heads: Heads) {
    let mut rig = attention(heads, 512, Some(512), 1).unwrap();
    bencher.counter(products(heads, 512 * 513 / 2)).bench_local(|| rig.run(0..512));
}

/// There are enough layers for their keys and values to come from memory.
#[divan::bench(args = [SMALL, LARGE])]
fn attention_in_decode(bencher: Bencher, heads: Heads) {
    let bytes = 4096 * heads.kv * heads.size * 2 * size_of::<i16>();
    let layers = 200_000_000_usize.div_ceil(bytes);
    let mut rig = attention(heads, 128, Some(4096), layers).unwrap();
    (0..4096).step_by(128).for_each(|start| rig.run(start..start + 128));
    let bencher = bencher.counter(BytesCount::new(layers * bytes));
    bencher.counter(products(heads, layers * 4096)).bench_local(|| rig.run(4095..4096));
}

#[divan::bench(args = [Heads { query: 12, kv: 12, size: 64 }, Heads { query: 16, kv: 16, size: 80 }], sample_count = 20)]
fn attention_in_a_tower(bencher: Bencher, heads: Heads) {
    let mut rig = attention(heads, 1024, None, 1).unwrap();
    bencher.counter(products(heads, 1024 * 1024)).bench_local(|| rig.run(0..1024));
}

/// One layer of DeepSeek V3.2, whose cache has `context` positions. It has so many `heads`, and an
/// indexer if that is to choose some `keys`.
fn latent(heads: usize, context: usize, keys: Option<usize>) -> Result<Rig> {
    let b = Builder::default();
    let (dim, g) = (b.dim(128), b.at("attention"));
    let x = |width| g.floats(dim, width);
    let chosen = keys.map(|keys| g.indexer(x(64 * 128)?, x(128)?, x(64)?, keys)).transpose()?;
    let (q_latent, q_rope) = (x(heads * 512)?, x(heads * 64)?);
    let inputs = LatentInputs { q_latent, q_rope, latent: x(512)?, k_rope: x(64)?, chosen };
    let y = g.latent_attention(inputs, 0.135)?;
    let mut rig = Rig::new(b.finish(&[y]), 16, context)?;
    // Each block is filled as a sequence of its own, since one long prompt would take minutes.
    let whole = std::mem::take(&mut rig.tables);
    for block in &whole.full {
        rig.tables = BlockTables::of([block.0]);
        rig.run(0..BLOCK_SIZE);
    }
    rig.tables = whole;
    Ok(rig)
}

/// As `(heads, rows)`, at the end of 2,048 positions. GLM-4.7-Flash has 20 heads.
#[divan::bench(args = [(20, 1), (20, 128), (128, 1), (128, 128)], sample_count = 20)]
fn latent_attention(bencher: Bencher, (heads, rows): (usize, usize)) {
    let (mut rig, positions) = (latent(heads, 2048, None).unwrap(), 2048 - rows..2048);
    let pairs: usize = positions.clone().map(|position| position + 1).sum();
    let bencher = bencher.counter(ItemsCount::new(2 * heads * (2 * 512 + 64) * pairs));
    bencher.bench_local(|| rig.run(positions.clone()));
}

/// One decode, as `(context, keys)`.
#[divan::bench(args = [(65_536, None), (65_536, Some(2048))], sample_count = 20)]
fn latent_attention_in_a_long_context(bencher: Bencher, (context, keys): (usize, Option<usize>)) {
    let mut rig = latent(128, context, keys).unwrap();
    bencher.bench_local(|| rig.run(context - 1..context));
}
