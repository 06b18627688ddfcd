//! Each distinct op of a model as a graph of its own, to try on a device against the reference.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Subject;
use super::weights::{RandomWeights, separate};
use crate::reference::Reference;
use crate::{
    Attention, Axis, Backend, BlockId, BlockTables, Builder, Cache, CachePool, Checkpoint,
    Collective, Data, DeltaHeads, DeltaInputs, DeltaRule, Encoding, Float, Graph, Heads, Int4,
    Kind, LatentAttention, LatentInputs, Mesh, Mixture, Node, Op, Parameter, Projection, Qkv,
    Result, Routing, Sampled, SamplingParams, SamplingRow, SequenceRows, Share, SigmoidRouting,
    StateWrite, Step,
};

/// Where rows are independent, they repeat after this many, and the reference computes only those.
const PERIOD: usize = 3;
/// The reference's attention is too slow for more rows than this.
const MOST_ATTENDING: usize = 300;
/// Latent attention has several times the arithmetic.
const MOST_LATENT: usize = 70;
/// The least, unless the backend needs more.
const BLOCK_SIZE: usize = 16;
/// Some of CANN's kernels take a product with this many outputs or more in parts.
const MANY_OUTPUTS: usize = 65_535;
/// The length of the longest key biases in Qwen2's checkpoints.
const LONG_KEY: f32 = 900.0;
/// Twice the largest f16, which the inputs of a `down_proj` can pass.
const BEYOND_F16: f32 = 131_072.0;

/// How large a trial is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scale {
    /// As small as still reaches the same kernels.
    Tiny,
    /// The model's own widths, and its largest step.
    Real,
}

/// The values that a device is expected to cope with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Magnitudes {
    /// The largest that real models have, which f16 cannot hold.
    Extreme,
    /// Those that f16 holds, and that a static W8A8 layer does not clip.
    Modest,
}

/// One op, with random weights and inputs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    /// The first of the model's nodes that it stands for.
    pub node: String,
    /// The op and its sizes.
    pub title: String,
    /// The part of the op table that it belongs to.
    pub subject: Subject,
    graph: Graph,
    encoding: Encoding,
    /// Whether the layer has scales for an int8 cache.
    kv_scales: bool,
}

/// Ranks that add nothing, so that one's own part can be checked.
#[derive(Debug)]
pub struct Alone;

impl Collective for Alone {
    fn along(&self, _: Axis) -> Box<dyn Collective + '_> {
        Box::new(Self)
    }

    fn place(&self) -> (usize, usize) {
        (0, 1)
    }

    fn all_reduce(&self, _: &mut [f32]) -> Result<()> {
        Ok(())
    }

    fn all_gather(&self, _: &mut [f32], _: usize, _: Range<usize>) -> Result<()> {
        Ok(())
    }

    fn all_to_all(&self, sent: &[&[f32]], received: &mut [&mut [f32]]) -> Result<()> {
        received[0].copy_from_slice(sent[0]);
        Ok(())
    }
}

impl Trial {
    /// One for each distinct op and shape in `graphs`. It reads none of the checkpoint's weights.
    pub fn all(graphs: &[Graph], checkpoint: &dyn Checkpoint, scale: Scale) -> Result<Vec<Self>> {
        let (mut trials, mut seen) = (Vec::new(), HashSet::new());
        for graph in graphs {
            for (_, node) in graph.nodes() {
                let trial = Self::of(graph, node, checkpoint, scale)?;
                trials.extend(trial.filter(|trial| seen.insert(trial.title.clone())));
            }
        }
        Ok(trials)
    }

    /// Its error on `backend` as conformance measures it.
    pub fn run(&self, backend: &dyn Backend, magnitudes: Magnitudes) -> Result<f32> {
        let (subject, rows) = (self.subject, self.graph.extents()[0].most);
        let by_row = !matches!(
            subject,
            Subject::MoveRows
                | Subject::PagedAttention
                | Subject::WindowAttention
                | Subject::GatedDelta
                | Subject::LatentAttention
                | Subject::IndexedAttention
                | Subject::SegmentAttention
        );
        let found = self.outputs(backend, rows, magnitudes)?;
        let expected =
            self.outputs(&Reference::default(), if by_row { PERIOD } else { rows }, magnitudes)?;
        let error = |(found, expected): (&Vec<f32>, &Vec<f32>)| {
            let scale = expected.iter().fold(1f32, |most, x| most.max(x.abs()));
            let errors = found.iter().zip(expected.iter().cycle()).map(|(a, b)| (a - b).abs());
            errors.map(|e| if e.is_nan() { f32::INFINITY } else { e / scale }).fold(0.0, f32::max)
        };
        Ok(found.iter().zip(&expected).map(error).fold(0.0, f32::max))
    }

    /// `None` for what runs on the host, and for what compiling refuses.
    fn of(
        graph: &Graph,
        node: &Node,
        checkpoint: &dyn Checkpoint,
        scale: Scale,
    ) -> Result<Option<Self>> {
        // What a size leaves over from whole tiles decides which kernel a device takes.
        let shrink =
            |size: usize| if scale == Scale::Real { size } else { size.min(128 + size % 32) };
        let (shape, width) = (node.shape, shrink(node.shape.width));
        let is_attention =
            node.op.pool().is_some() || matches!(node.op, Op::SegmentAttention { .. });
        let rows = match (scale, graph.extents()[shape.rows.dim.index()].slice * shape.rows.times) {
            (Scale::Tiny, _) => 19,
            (_, rows) if node.op.entry_size().is_some() => rows.clamp(19, MOST_LATENT),
            (_, rows) if is_attention => rows.clamp(19, MOST_ATTENDING),
            (_, rows) => rows.max(PERIOD),
        };
        // A backend may fuse a gate with its two products, and a sum with one.
        let is_float = |encoding| matches!(encoding, Encoding::Float(_));
        let products = match node.op {
            Op::Glu { gate, .. } => graph.node(gate).op.matrices(),
            Op::Add { b, .. } => match &graph.node(b).op {
                Op::Linear { matrix, .. } if is_float(checkpoint.encoding(matrix)?) => vec![matrix],
                _ => Vec::new(),
            },
            _ => node.op.matrices(),
        };
        let encoding = match products.first() {
            Some(matrix) => checkpoint.encoding(matrix)?,
            None => Encoding::Float(Float::F32),
        };
        // Damaged scales are reported by a backend that needs them.
        let kv_scales = match node.op {
            Op::PagedAttention { layer, .. } => {
                matches!(checkpoint.read_kv_scales(graph.kv_layer(layer)), Ok(Some(_)))
            }
            Op::LatentAttention { attention, .. } => {
                let scales = checkpoint.read_latent_scales(&node.name, attention.stored_heads());
                matches!(scales, Ok(Some(_)))
            }
            _ => false,
        };
        let (b, mut some_experts) = (Builder::default(), false);
        let (dim, g) = (b.dim(rows), b.at(&node.name));
        let x = |width| g.floats(dim, width);
        let heads_of = |size: usize| size * width.div_ceil(size).min(shape.width / size);
        let (result, sizes) = match &node.op {
            Op::Input | Op::Embed { .. } | Op::AllReduce { .. } | Op::AllGather { .. } => {
                return Ok(None);
            }
            // The first needs other ranks, and the second is tried with the attention that reads it.
            Op::SplitNorm { .. } | Op::Indexer { .. } => return Ok(None),
            Op::Redistribute { .. } => return Ok(None),
            Op::Convolution { kernel: Parameter { width: taps, .. }, .. } => {
                (g.convolution(x(width)?, *taps, 0, width), format!("{width} over {taps}"))
            }
            &Op::GatedDelta { rule: DeltaRule { heads, .. }, .. } => {
                let key = if scale == Scale::Real { heads.key } else { heads.key.min(2) };
                let heads = DeltaHeads { key, value: key * heads.group(), ..heads };
                let DeltaHeads { value, key_size, value_size, .. } = heads;
                let [q, k, v, a, b] =
                    [key * key_size, key * key_size, value * value_size, value, value].map(x);
                let inputs = DeltaInputs { qkv: Qkv { q: q?, k: k?, v: v? }, a: a?, b: b? };
                let sizes = format!("{value} heads of {key_size} by {value_size} over {key}");
                (g.gated_delta(inputs, heads), sizes)
            }
            Op::HeadLinear { heads, .. } => {
                let count = if scale == Scale::Real { heads.len() } else { heads.len().min(3) };
                let (inputs, outputs) = (shrink(heads[0].inputs()), shrink(heads[0].outputs()));
                let sizes = format!("{count} of {inputs} to {outputs}, {}", name(encoding));
                (g.head_linear(x(count * inputs)?, count, outputs, 0..outputs), sizes)
            }
            &Op::LatentAttention { inputs, attention, .. } => {
                let LatentAttention { heads, rank, rope, .. } = attention;
                // Which int8 kernel runs, and whether an older CANN has it, depends on the heads.
                let heads = if scale == Scale::Real || kv_scales { heads } else { heads.min(16) };
                let mut sizes = format!("{heads} heads of {rank} and {rope}");
                let mut chosen = None;
                if let Some(&Op::Indexer { indexer, .. }) =
                    inputs.chosen.map(|it| &graph.node(it).op)
                {
                    sizes += &format!(", indexed by {} heads of {}", indexer.heads, indexer.size);
                    // Keys repeat with the rows, so those that do not tie are far apart in rank.
                    let (q, k) = (x(indexer.heads * indexer.size)?, x(indexer.size)?);
                    chosen =
                        Some(g.indexer(q, k, x(indexer.heads)?, indexer.keys.min(rows / 2))?);
                }
                let (q_latent, q_rope) = (x(heads * rank)?, x(heads * rope)?);
                let inputs =
                    LatentInputs { q_latent, q_rope, latent: x(rank)?, k_rope: x(rope)?, chosen };
                (g.latent_attention(inputs, attention.scale), sizes)
            }
            &Op::Gate { activation, .. } => {
                (g.gate(activation, x(1)?, x(width)?), format!("{activation:?}, {width}"))
            }
            Op::Linear { matrix, .. } => {
                let inputs = shrink(matrix.inputs());
                // A device may take a product with a whole vocabulary of outputs in parts.
                let width = match shape.width >= MANY_OUTPUTS {
                    true => width.max(shape.width.min(MANY_OUTPUTS + 1 + width)),
                    false => width,
                };
                let sizes = format!("{inputs} to {width}, {}", name(encoding));
                (g.linear(x(inputs)?, Projection::to(width)), sizes)
            }
            Op::Norm { norm, .. } => {
                let (run, runs) = (shrink(norm.width), heads_of(norm.width) / norm.width);
                let sizes = format!("{:?}, {runs} of {run}", norm.kind);
                (g.norm(x(runs * run)?, norm.kind, run, norm.epsilon), sizes)
            }
            // Two in a row are a residual, which a backend may keep in a wider type.
            Op::Add { .. } => {
                let (term, sizes) = match products.first().map(|it| shrink(it.inputs())) {
                    Some(inputs) => (
                        g.linear(x(inputs)?, Projection::to(width))?,
                        format!("{inputs} to {width}, {}", name(encoding)),
                    ),
                    None => (x(width)?, format!("{width}")),
                };
                (g.add(g.add(x(width)?, term)?, x(width)?), sizes)
            }
            &Op::Activate { activation, .. } => {
                (g.activate(activation, x(width)?), format!("{activation:?}, {width}"))
            }
            &Op::Glu { activation, .. } if !products.is_empty() => {
                let inputs = shrink(products[0].inputs());
                let (x, to) = (x(inputs)?, Projection::to(width));
                // The two read one tensor, so that they quantize their input alike.
                let [gate, up] = [0, 1].map(|part| g.linear(x, to.part(part, 2)));
                let sizes = format!("{activation:?}, {inputs} to {width}, {}", name(encoding));
                (g.glu(activation, gate?, up?), sizes)
            }
            &Op::Sample { logits } => {
                let vocabulary = shrink(graph.node(logits).shape.width);
                (g.sample(x(vocabulary)?), format!("from {vocabulary}"))
            }
            &Op::Glu { activation, .. } => {
                (g.glu(activation, x(width)?, x(width)?), format!("{activation:?}, {width}"))
            }
            &Op::Scale { factor, .. } => (g.scale(x(width)?, factor), format!("{width}")),
            Op::Slice { run, taken, .. } => {
                let runs = heads_of(taken.len()) / taken.len();
                let sizes = format!("{taken:?} of {runs} runs of {run}");
                (g.slice(x(runs * run)?, *run, taken.clone()), sizes)
            }
            &Op::Rope { angles, head, .. } => {
                let turned = graph.node(angles).shape.width;
                let mut sizes = format!("{} heads of {head}", heads_of(head) / head);
                if turned < head {
                    sizes += &format!(", {turned} turned");
                }
                (g.partial_rope(x(heads_of(head))?, x(turned)?, head), sizes)
            }
            &Op::PagedAttention { attention: Attention { heads, .. }, .. }
            | &Op::SegmentAttention { heads, .. } => {
                let kv = if scale == Scale::Real { heads.kv } else { heads.kv.min(2) };
                let heads = Heads { query: kv * heads.group(), kv, size: heads.size };
                let [q, k, v] = [heads.query, kv, kv].map(|count| x(count * heads.size));
                let qkv = Qkv { q: q?, k: k?, v: v? };
                let sizes = format!("{} heads of {} over {kv}", heads.query, heads.size);
                match node.op {
                    Op::PagedAttention { attention, .. } => {
                        // The window must be shorter than the trial's sequences to have any effect.
                        let window = attention.window.map(|window| window.min(rows / 2));
                        let kind = if window.is_some() { ", in a window" } else { ", paged" };
                        (
                            g.paged_attention(
                                qkv,
                                Attention { heads, window, interleave: None, ..attention },
                            ),
                            sizes + kind,
                        )
                    }
                    _ => (g.segment_attention(qkv, heads, g.indices(dim, 2)?), sizes),
                }
            }
            Op::Gather { .. } => (g.gather(x(width)?, g.indices(dim, 1)?), format!("{width}")),
            &Op::Scatter { mode, .. } => {
                let result = g.scatter(x(width)?, g.indices(dim, 1)?, x(width)?, mode);
                (result, format!("{mode:?}, {width}"))
            }
            Op::Join { .. } => (g.join(x(width)?, 1), format!("{width}")),
            Op::Experts { experts, logits, .. } => {
                let (chosen, inner) = (experts.chosen, shrink(experts.held[0].gate.outputs()));
                let all = graph.node(*logits).shape.width;
                some_experts = experts.held.len() < all;
                let mut count = if scale == Scale::Real { all } else { all.min(2 * chosen) };
                let (mut routing, mut how) = (experts.routing.clone(), String::new());
                if let Routing::Sigmoid(SigmoidRouting { bias, groups, kept_groups, .. }) =
                    &mut routing
                {
                    let least = chosen.div_ceil(*kept_groups).max(2);
                    count = count.div_ceil(*groups).max(least) * *groups;
                    *bias = g.parameter("bias", count, 1);
                    how = format!(" in {kept_groups} of {groups} groups");
                }
                let (normalise, activation) = (experts.normalise, experts.activation);
                let mixture = Mixture { width: inner, chosen, normalise, activation };
                let sizes =
                    format!("{chosen} of {count}{how}, {width} to {inner}, {}", name(encoding));
                (g.routed_experts(x(width)?, x(count)?, mixture, routing, Mixture::LAYERS), sizes)
            }
        };
        let mut title = format!("{} {sizes}", node.op.name());
        let mut graph = b.finish(&[result?]);
        if some_experts {
            graph = graph
                .share(Share { rank: 1, mesh: Mesh { expert_groups: 2, ..Mesh::tensor(2) } })?;
            title += ", half of them held";
        }
        let encoding = match encoding {
            // The model's groups may not divide a row that has been shrunk.
            Encoding::WeightOnly { group } => {
                let matrices = graph.nodes().flat_map(|(_, node)| node.op.matrices());
                let widths: Vec<_> = matrices.map(|matrix| matrix.inputs()).collect();
                let most =
                    if group < products[0].inputs() { group.min(widths[0] / 2) } else { widths[0] };
                let divides =
                    |group: &usize| widths.iter().all(|width| width.is_multiple_of(*group));
                Encoding::WeightOnly { group: (1..=most).rev().find(divides).unwrap_or(1) }
            }
            // A row that has been shrunk must still have one group, or several.
            Encoding::Int4(int4 @ Int4 { groups: 1, .. }) => {
                Encoding::Int4(Int4 { group: usize::MAX, ..int4 })
            }
            Encoding::Int4(int4) if scale == Scale::Tiny => {
                Encoding::Int4(Int4 { group: int4.group.min(64), ..int4 })
            }
            other => other,
        };
        let subject = subject(&node.op, encoding, !products.is_empty());
        let title = if kv_scales { title + ", calibrated" } else { title };
        Ok(Some(Self { node: node.name.clone(), title, subject, graph, encoding, kv_scales }))
    }

    /// The results of a step of `rows`, and of a small one, since devices have kernels for each.
    /// Then those of a step with extreme values, or else of one that goes on with both sequences.
    fn outputs(
        &self,
        backend: &dyn Backend,
        rows: usize,
        magnitudes: Magnitudes,
    ) -> Result<[Vec<f32>; 3]> {
        // Fixed scales would clip extreme keys.
        let kv_scales = self.kv_scales && magnitudes == Magnitudes::Modest;
        let weights = RandomWeights { seed: 0, encoding: self.encoding, kv_scales };
        let compiled = backend.compile(std::slice::from_ref(&self.graph), &weights)?;
        // Two sequences start, in blocks that are far apart, and then both decode.
        let block_size = BLOCK_SIZE.next_multiple_of(compiled.footprint().block_multiple);
        let each = (rows + 2).div_ceil(block_size) as u32;
        let mut tables = [0, 1].map(|odd| BlockTables::of((0..each).rev().map(|b| 2 * b + odd)));
        let mut cache = Cache::of(2 * each as usize, block_size);
        cache.blocks.state = 4;
        let mut program = compiled.load(&weights, cache, &|_| ())?;
        let params = [1, 5, 20].map(|k| SamplingParams { top_k: Some(k), ..Default::default() });

        let mut run = |rows: usize, positions: [Range<usize>; 2], large: bool| {
            let inputs = self.graph.inputs().map(|(value, node)| input(value.index(), node, rows));
            let mut inputs: Vec<_> = inputs.collect();
            if self.graph.nodes().any(|(_, node)| matches!(node.op, Op::Experts { .. })) {
                let logits = bytemuck::cast_slice_mut(&mut inputs[1]);
                logits.chunks_mut(logits.len() / rows).for_each(separate);
            }
            let first = bytemuck::cast_slice_mut::<u32, f32>(&mut inputs[0]);
            match (self.subject, magnitudes) {
                (Subject::Sample, _) => first.chunks_mut(first.len() / rows).for_each(stand_out),
                (Subject::StaticInt8, Magnitudes::Modest) => {
                    first.iter_mut().for_each(|x| *x /= 2.0)
                }
                _ if large => self.enlarge(&mut inputs),
                _ => {}
            }
            let data =
                self.graph.inputs().zip(&inputs).map(|((_, node), bits)| match node.shape.kind {
                    Kind::Float => Data::Floats(bytemuck::cast_slice(bits)),
                    Kind::Index => Data::Indices(bits),
                });
            // Each sequence goes back and forth between two slots of its own.
            for ((positions, tables), first) in positions.iter().zip(&mut tables).zip([0, 2]) {
                let written = tables.state_writes.pop().map(|save| save.slot);
                tables.state = written.filter(|_| positions.start > 0);
                let slot = BlockId(written.map_or(first, |slot| slot.0 ^ 1));
                tables.state_writes.push(StateWrite { tokens: positions.end, slot });
            }
            let sequences = positions.into_iter().zip(&tables);
            let sampling =
                params.iter().cycle().take(rows).map(|params| SamplingRow::new(params, 0));
            let step = Step {
                spans: &[Range { start: 0, end: rows }],
                inputs: &data.collect::<Vec<_>>(),
                sequences: &sequences
                    .map(|(positions, tables)| SequenceRows { positions, tables })
                    .collect::<Vec<_>>(),
                sampling: &sampling.collect::<Vec<_>>(),
                peers: Some(&Alone),
                ..Step::default()
            };
            (0..self.graph.stages()).try_for_each(|stage| program.run(&Step { stage, ..step }))?;
            let output = program.output(0, self.graph.outputs()[0]);
            Result::<_>::Ok(match self.subject {
                Subject::Sample => {
                    Sampled::rows(output).iter().map(|row| row.token.0 as f32).collect()
                }
                _ => output.to_vec(),
            })
        };
        let few = if CachePool::ALL.into_iter().any(|pool| self.graph.uses(pool)) { 2 } else { 1 };
        Ok([
            run(rows, [0..rows - 2, 0..2], false)?,
            run(few, [rows - 2..rows - 1, 2..3], false)?,
            match magnitudes {
                Magnitudes::Extreme => run(PERIOD, [0..PERIOD - 1, 0..1], true)?,
                Magnitudes::Modest => run(PERIOD, [rows - 1..rows + 1, 3..4], false)?,
            },
        ])
    }

    /// Gives the inputs of products and of attention the largest sizes that real models have.
    fn enlarge(&self, inputs: &mut [Vec<u32>]) {
        let mut floats = inputs.iter_mut().map(|bits| bytemuck::cast_slice_mut::<u32, f32>(bits));
        let mut next = || floats.next().expect("the op has that many inputs");
        for (value, node) in self.graph.nodes() {
            match node.op {
                Op::Linear { .. } if self.graph.outputs() == [value] => {
                    next().iter_mut().for_each(|x| *x *= BEYOND_F16);
                }
                // A gate multiplies two products of `x`, so it is their product that gets large.
                Op::Experts { .. } => next().iter_mut().for_each(|x| *x *= 2.0 * BEYOND_F16.sqrt()),
                Op::PagedAttention { attention: Attention { heads, .. }, .. }
                | Op::SegmentAttention { heads, .. } => {
                    next().iter_mut().step_by(heads.size).for_each(|q| *q = LONG_KEY);
                    // Scores differ by so much that rounding cannot change which key wins.
                    for (row, keys) in next().chunks_mut(heads.kv * heads.size).enumerate() {
                        let length = LONG_KEY - 100.0 * (PERIOD - 1 - row) as f32;
                        keys.iter_mut().step_by(heads.size).for_each(|k| *k = length);
                    }
                }
                _ => {}
            }
        }
    }
}

fn subject(op: &Op, encoding: Encoding, multiplies: bool) -> Subject {
    match (op, encoding) {
        (_, Encoding::Dynamic) => Subject::DynamicInt8,
        (_, Encoding::Static) => Subject::StaticInt8,
        (_, Encoding::WeightOnly { .. }) => Subject::WeightOnlyInt8,
        (_, Encoding::Int4(_)) => Subject::Int4,
        (_, Encoding::Fp8 { .. }) => Subject::Fp8,
        (Op::Experts { experts, .. }, _) => match experts.routing {
            Routing::Softmax => Subject::Experts,
            Routing::Sigmoid(_) => Subject::SigmoidRouting,
        },
        (Op::HeadLinear { .. }, _) => Subject::HeadLinear,
        _ if multiplies => Subject::Linear,
        (Op::PagedAttention { attention, .. }, _) if attention.window.is_some() => {
            Subject::WindowAttention
        }
        (Op::PagedAttention { .. }, _) => Subject::PagedAttention,
        (Op::SegmentAttention { .. }, _) => Subject::SegmentAttention,
        (Op::Gather { .. } | Op::Scatter { .. } | Op::Join { .. }, _) => Subject::MoveRows,
        (Op::Convolution { .. } | Op::GatedDelta { .. }, _) => Subject::GatedDelta,
        (Op::LatentAttention { inputs, .. }, _) => match inputs.chosen {
            None => Subject::LatentAttention,
            Some(_) => Subject::IndexedAttention,
        },
        (Op::Gate { .. }, _) => Subject::Gate,
        (Op::Sample { .. }, _) => Subject::Sample,
        _ => Subject::Elementwise,
    }
}

/// Makes random numbers a row of logits in which a few stand out, by steps that 16 bits can hold.
fn stand_out(logits: &mut [f32]) {
    let width = logits.len() as f32;
    let places: Vec<_> =
        logits.iter().take(100).map(|x| ((x + 1.0) / 2.0 * width) as usize).collect();
    logits.fill(-4.0);
    (0u8..).zip(places).for_each(|(step, place)| logits[place] = f32::from(step) / 16.0);
}

/// The bits of input number `number`: floats in `-1..1`, rows in reverse, or two segments.
fn input(number: usize, node: &Node, rows: usize) -> Vec<u32> {
    let (width, border) = (node.shape.width, rows / 3);
    let element = |at: usize| match (node.shape.kind, at / width, at % width) {
        (Kind::Float, row, column) => {
            let mut hasher = DefaultHasher::new();
            (number, row % PERIOD, column).hash(&mut hasher);
            (hasher.finish() as u16 as f32 / 32768.0 - 1.0).to_bits()
        }
        (Kind::Index, row, _) if width == 1 => (rows - 1 - row) as u32,
        (Kind::Index, row, column) if row < border => [0, border][column] as u32,
        (Kind::Index, _, column) => [border, rows][column] as u32,
    };
    (0..rows * width).map(element).collect()
}

fn name(encoding: Encoding) -> &'static str {
    match encoding {
        Encoding::Float(Float::Bf16) => "bf16",
        Encoding::Float(Float::F16) => "f16",
        Encoding::Float(Float::F32) => "f32",
        Encoding::Static => "static int8",
        Encoding::Dynamic => "int8",
        Encoding::WeightOnly { .. } => "int8 weights",
        Encoding::Int4(Int4 { groups: 1, .. }) => "int4 weights",
        Encoding::Int4(_) => "int4 weights in groups",
        Encoding::Fp8 { .. } => "fp8 weights",
    }
}
