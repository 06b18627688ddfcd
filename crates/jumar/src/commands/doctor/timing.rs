//! Times a model's prefill and decode on a device, with weights that need no download.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use jumar_engine::Bytes;
use jumar_graph::conformance::RandomWeights;
use jumar_graph::{
    Affine, AttentionBounds, Backend, BlockId, BlockTables, Cache, Checkpoint, Data, Encoding,
    KvLayer, KvScales, LatentScales, Matrix, Norm, NormWeights, Parameter, Program, SamplingParams,
    SamplingRow, SequenceRows, StateWrite, Step,
};
use jumar_models::decoder::{BODY, HEAD, Inputs};
use jumar_models::{Capacity, Model, Role};

use crate::output::outln;

const PROMPT: usize = 512;
const SEQUENCES: usize = 64;
/// The tokens that a sequence has when it decodes.
const CONTEXT: usize = 256;
/// Each figure is the median of this many steps, after one that loads the kernels.
const STEPS: usize = 5;
/// A matrix repeats this many random rows, which is far quicker than drawing them all.
const DISTINCT_ROWS: usize = 131;

/// Random weights in the formats of a model's own.
struct Filler<'a>(&'a dyn Checkpoint);

pub fn report(backend: &dyn Backend, model: &Model) -> Result<()> {
    let bounds = AttentionBounds { context: PROMPT, sequences: SEQUENCES };
    let graphs =
        model.graphs(Capacity { tokens: PROMPT, logit_rows: SEQUENCES, bounds, patches: 1 })?;
    let (decoder, weights) = (&graphs[Role::Decoder], Filler(&model.weights));
    let compiled = backend.compile(std::slice::from_ref(decoder), &weights)?;
    let footprint = compiled.footprint();
    let (device, block_size) = (&footprint.devices[0], footprint.block_multiple);
    let mut cache = Cache::of(SEQUENCES * CONTEXT.div_ceil(block_size), block_size);
    cache.blocks.state = 2 * SEQUENCES;
    let needed = device.weights + device.working + cache.bytes(cache.blocks, device.cache_bytes);
    if device.limit.is_some_and(|limit| needed > limit) {
        outln!("\nNot timed: on one chip, the model needs {}.", Bytes(needed));
        return Ok(());
    }
    let mut program = compiled.load(&weights, cache, &|_| ())?;

    outln!("\nA step with random weights   in all    queueing   tokens/s");
    let decode = CONTEXT - 1..CONTEXT;
    for (title, positions, count) in [
        (format!("a prompt of {PROMPT}"), 0..PROMPT, 1),
        ("1 sequence decoding".into(), decode.clone(), 1),
        (format!("{SEQUENCES} sequences decoding"), decode, SEQUENCES),
    ] {
        let each = positions.end.div_ceil(block_size) as u32;
        let tables = |n: u32| BlockTables {
            state: (positions.start > 0).then_some(BlockId(2 * n)),
            state_writes: vec![StateWrite { tokens: positions.end, slot: BlockId(2 * n + 1) }],
            ..BlockTables::of(n * each..(n + 1) * each)
        };
        let tables: Vec<_> = (0..count as u32).map(tables).collect();
        let steps = (0..=STEPS)
            .map(|_| step(&mut *program, (model, graphs.features()), positions.clone(), &tables));
        let mut times = steps.collect::<Result<Vec<_>>>()?.split_off(1);
        times.sort();
        let [all, body] = times[STEPS / 2].map(|time| 1e3 * time.as_secs_f64());
        // The body of a prompt waits for the device, and that of decodes only queues its work.
        let queueing = if positions.len() == 1 { format!("{body:.2} ms") } else { String::new() };
        let rate = 1e3 * (count * positions.len()) as f64 / all;
        outln!("{title:<23}{all:>9.2} ms{queueing:>12}{rate:>11.0}");
    }
    Ok(())
}

/// Runs these `positions` of each sequence, and gives the time of the step and that of its body.
fn step(
    program: &mut dyn Program,
    (model, features): (&Model, usize),
    positions: Range<usize>,
    tables: &[BlockTables],
) -> Result<[Duration; 2]> {
    let (each, rows) = (positions.len(), positions.len() * tables.len());
    let tokens = (0..rows).map(|row| (row % model.text.vocabulary) as u32).collect();
    let places = (0..rows).map(|row| [(positions.start + row % each) as u32; 3]);
    let inputs = Inputs {
        kept: (each as u32 - 1..rows as u32).step_by(each).collect(),
        features: vec![Vec::new(); features],
        ..Inputs::new(&model.text, tokens, places)
    };
    let sequence = |tables| SequenceRows { positions: positions.clone(), tables };
    let sequences: Vec<_> = tables.iter().map(sequence).collect();
    let greedy = SamplingParams { temperature: 0.0, ..SamplingParams::default() };

    let began = Instant::now();
    let (spans, data) = (&inputs.spans(), &inputs.data());
    program.run(&Step {
        stage: BODY,
        spans,
        inputs: data,
        sequences: &sequences,
        ..Step::default()
    })?;
    let body = began.elapsed();
    program.run(&Step {
        stage: HEAD,
        spans: &inputs.head_spans(tables.len()),
        inputs: &[Data::Indices(&Vec::from_iter(0..tables.len() as u32))],
        sampling: &vec![SamplingRow::new(&greedy, 0); tables.len()],
        ..Step::default()
    })?;
    Ok([began.elapsed(), body])
}

fn random(encoding: Encoding) -> RandomWeights {
    RandomWeights { seed: 0, encoding, kv_scales: false }
}

impl Checkpoint for Filler<'_> {
    fn encoding(&self, matrix: &Matrix) -> jumar_graph::Result<Encoding> {
        self.0.encoding(matrix)
    }

    fn check_norm(&self, norm: &Norm) -> jumar_graph::Result<()> {
        self.0.check_norm(norm)
    }

    fn check_parameter(&self, parameter: &Parameter) -> jumar_graph::Result<()> {
        self.0.check_parameter(parameter)
    }

    fn read_rows(
        &self,
        matrix: &Matrix,
        rows: Range<usize>,
        out: &mut [u8],
    ) -> jumar_graph::Result<()> {
        let encoding = self.encoding(matrix)?;
        let drawn = rows.start..rows.end.min(rows.start + DISTINCT_ROWS);
        let (first, rest) = out.split_at_mut(drawn.len() * matrix.inputs() * encoding.bytes());
        random(encoding).read_rows(matrix, drawn, first)?;
        rest.chunks_mut(first.len().max(1))
            .for_each(|run| run.copy_from_slice(&first[..run.len()]));
        Ok(())
    }

    /// A bias or an input's scale of its own would cost launches that the real layer does not need.
    fn read_affine(&self, matrix: &Matrix) -> jumar_graph::Result<Affine> {
        let encoding = self.encoding(matrix)?;
        let mut affine = random(encoding).read_affine(matrix)?;
        if !matrix.needs_bias || encoding == Encoding::Static {
            affine.bias.fill(0.0);
        }
        (affine.input.offset, affine.input.zero) = (0.0, 0);
        Ok(affine)
    }

    fn read_norm(&self, norm: &Norm) -> jumar_graph::Result<NormWeights> {
        Ok(NormWeights { gain: vec![1.0; norm.width], bias: vec![0.0; norm.width] })
    }

    fn read_parameter(&self, parameter: &Parameter) -> jumar_graph::Result<Vec<f32>> {
        random(Encoding::Dynamic).read_parameter(parameter)
    }

    fn read_kv_scales(&self, layer: &KvLayer) -> jumar_graph::Result<Option<KvScales>> {
        self.0.read_kv_scales(layer)
    }

    fn read_latent_scales(
        &self,
        path: &str,
        heads: Range<usize>,
    ) -> jumar_graph::Result<Option<LatentScales>> {
        self.0.read_latent_scales(path, heads)
    }
}
