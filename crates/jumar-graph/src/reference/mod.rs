//! The backend that defines what every op means. It is scalar, slow and allocates freely.

mod ops;
mod sample;

use std::collections::HashMap;
use std::sync::Arc;

pub use ops::Layer;
pub use sample::{adjust, choose};

use crate::{
    Backend, BlockCopy, BlockId, ByPool, Cache, CachePool, Checkpoint, Compiled, Data, Error,
    Footprint, Graph, Kind, Matrix, Node, NormWeights, Op, Parameter, Program, Result, Scatter,
    Step, Value,
};

/// The reference backend. Its cache is in f32.
#[derive(Clone, Default)]
pub struct Reference {
    /// Sees, and may change, the rows that each node computes: for tracing and for fault drills.
    pub probe: Option<Arc<Probe>>,
}

/// See [`Reference::probe`].
pub type Probe = dyn Fn(&Step, &Node, &mut [f32]) + Send + Sync;

struct Checked(Vec<Graph>, Option<Arc<Probe>>);

struct Interpreter {
    graphs: Vec<Graph>,
    probe: Option<Arc<Probe>>,
    cache: Cache,
    layers: HashMap<Matrix, Layer>,
    norms: HashMap<String, NormWeights>,
    parameters: HashMap<Parameter, Vec<f32>>,
    blocks: HashMap<(CachePool, BlockId), Block>,
    /// The result of each node of each graph.
    values: Vec<Vec<Tensor>>,
}

/// By layer and place in the block: keys followed by values, or a state.
type Block = HashMap<(usize, usize), Vec<f32>>;

/// All the rows computed so far in a pass. Indices are kept as their bits.
#[derive(Clone, Default)]
struct Tensor {
    data: Vec<f32>,
    /// Where the rows of the latest step begin.
    latest: usize,
}

impl Backend for Reference {
    fn describe(&self) -> String {
        "the scalar reference".into()
    }

    fn compile(&self, graphs: &[Graph], checkpoint: &dyn Checkpoint) -> Result<Box<dyn Compiled>> {
        for (_, node) in graphs.iter().flat_map(Graph::nodes) {
            for matrix in node.op.matrices() {
                checkpoint.encoding(matrix)?;
            }
            if let Op::Norm { norm, .. } = &node.op {
                checkpoint.check_norm(norm)?;
            }
            node.op.parameters().into_iter().try_for_each(|it| checkpoint.check_parameter(it))?;
        }
        Ok(Box::new(Checked(graphs.to_vec(), self.probe.clone())))
    }
}

impl Compiled for Checked {
    /// The reference makes no promise about memory, and sizes only its cache.
    fn footprint(&self) -> Footprint {
        let mut cache_bytes = ByPool::default();
        for layer in self.0.iter().flat_map(Graph::kv_layers) {
            cache_bytes[layer.pool()] += 2 * 4 * (layer.heads.kv * layer.heads.size) as u64;
        }
        let states =
            self.0.iter().flat_map(Graph::nodes).flat_map(|(_, node)| node.op.state_size());
        cache_bytes.state = 4 * states.sum::<usize>() as u64;
        Footprint {
            cache_bytes,
            swap_bytes: cache_bytes,
            activations: vec![0; self.0.len()],
            block_multiple: 1,
            ..Footprint::default()
        }
    }

    fn load(
        self: Box<Self>,
        checkpoint: &dyn Checkpoint,
        cache: Cache,
        _progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Program>> {
        let Self(graphs, probe) = *self;
        let (mut layers, mut norms, mut parameters) =
            (HashMap::new(), HashMap::new(), HashMap::new());
        for (_, node) in graphs.iter().flat_map(Graph::nodes) {
            for matrix in node.op.matrices() {
                layers.insert(matrix.clone(), Layer::read(checkpoint, matrix)?);
            }
            if let Op::Norm { norm, .. } = &node.op {
                norms.insert(norm.path.clone(), checkpoint.read_norm(norm)?);
            }
            for parameter in node.op.parameters() {
                parameters.insert(parameter.clone(), checkpoint.read_parameter(parameter)?);
            }
        }
        let values = graphs.iter().map(|g| vec![Tensor::default(); g.nodes().len()]).collect();
        Ok(Box::new(Interpreter {
            graphs,
            probe,
            cache,
            layers,
            norms,
            parameters,
            blocks: HashMap::new(),
            values,
        }))
    }
}

impl Program for Interpreter {
    fn run(&mut self, step: &Step) -> Result<()> {
        let graph = self.graphs[step.graph].clone();
        step.check(&graph, self.cache)?;
        let mut inputs = step.inputs.iter();
        for (value, node) in graph.nodes().filter(|(_, node)| node.stage == step.stage) {
            let mut rows = match node.op {
                Op::Input => match inputs.next() {
                    Some(Data::Floats(data)) => data.to_vec(),
                    Some(Data::Indices(data)) => bytemuck::cast_slice(data).to_vec(),
                    None => unreachable!("the step was checked"),
                },
                _ => self.evaluate(&graph, node, step),
            };
            match &node.op {
                Op::AllReduce { .. } => step.peers(&node.name)?.all_reduce(&mut rows)?,
                Op::AllGather { own, .. } => {
                    step.peers(&node.name)?.all_gather(&mut rows, node.shape.width, own.clone())?;
                }
                _ => {}
            }
            if let Some(probe) = &self.probe {
                probe(step, node, &mut rows);
            }
            if step.audit && node.shape.kind == Kind::Float && !rows.iter().all(|x| x.is_finite()) {
                return Err(Error::at(&node.name, "its result is not finite"));
            }
            let tensor = &mut self.values[step.graph][value.index()];
            tensor.latest = node.shape.rows.within(step.spans).start * node.shape.width;
            tensor.data.resize(tensor.latest, 0.0);
            tensor.data.extend(rows);
        }
        Ok(())
    }

    fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<()> {
        self.cache.check_copies(copies)?;
        for &BlockCopy { pool, from, to } in copies {
            let copied = self.blocks.get(&(pool, from)).cloned().unwrap_or_default();
            self.blocks.insert((pool, to), copied);
        }
        Ok(())
    }

    fn output(&self, graph: usize, value: Value) -> &[f32] {
        let tensor = &self.values[graph][value.index()];
        &tensor.data[tensor.latest..]
    }
}

impl Interpreter {
    fn evaluate(&mut self, graph: &Graph, node: &Node, step: &Step) -> Vec<f32> {
        let values = &self.values[step.graph];
        let width = |value: Value| graph.node(value).shape.width;
        let row = |value: Value, at: usize| {
            &values[value.index()].data[at * width(value)..][..width(value)]
        };
        let index = |value, at, column: usize| row(value, at)[column].to_bits() as usize;
        let span = node.shape.rows.within(step.spans);
        let each_row = |op: &dyn Fn(usize) -> Vec<f32>| span.clone().flat_map(op).collect();
        let each_pair = |a, b, op: &dyn Fn(f32, f32) -> f32| {
            each_row(&|at| row(a, at).iter().zip(row(b, at)).map(|(&a, &b)| op(a, b)).collect())
        };

        match node.op {
            Op::Input => unreachable!("inputs come from the step"),
            Op::Embed { ids, mix, ref table } => each_row(&|at| {
                let mut sum = vec![0.0; table.inputs()];
                for column in 0..width(ids) {
                    let share = mix.map_or(1.0, |mix| row(mix, at)[column]);
                    let id = index(ids, at, column);
                    if table.rows.contains(&id) {
                        let entry = self.layers[table].row(id - table.rows.start);
                        sum.iter_mut().zip(entry).for_each(|(sum, x)| *sum += share * x);
                    }
                }
                sum
            }),
            Op::Linear { x, ref matrix } => each_row(&|at| self.layers[matrix].apply(row(x, at))),
            Op::Norm { x, ref norm } => each_row(&|at| {
                let runs = row(x, at).chunks(norm.width);
                runs.flat_map(|run| ops::normalise(run, norm, &self.norms[&norm.path])).collect()
            }),
            Op::Add { a, b } => each_pair(a, b, &|a, b| a + b),
            Op::Scale { x, factor } => each_pair(x, x, &|x, _| x * factor),
            Op::Slice { x, run, ref taken } => each_row(&|at| {
                row(x, at).chunks(run).flat_map(|run| run[taken.clone()].to_vec()).collect()
            }),
            Op::Activate { x, activation } => each_pair(x, x, &|x, _| ops::activate(activation, x)),
            Op::Glu { gate, up, activation } => {
                each_pair(gate, up, &|gate, up| ops::activate(activation, gate) * up)
            }
            Op::Rope { x, angles, head } => each_row(&|at| {
                let heads = row(x, at).chunks(head);
                heads.flat_map(|head| ops::rope(head, row(angles, at))).collect()
            }),
            Op::PagedAttention { q, k, v, attention, layer } => {
                let (mut out, mut rows, size) = (Vec::new(), span.clone(), self.cache.block_size);
                for sequence in step.sequences {
                    let pool = attention.pool();
                    let block =
                        |position: usize| (pool, sequence.tables.blocks(pool)[position / size]);
                    for (position, at) in sequence.positions.clone().zip(&mut rows) {
                        let own = self.blocks.entry(block(position)).or_default();
                        own.insert((layer, position % size), [row(k, at), row(v, at)].concat());
                        let cached =
                            |at| self.blocks[&block(at)][&(layer, at % size)].split_at(width(k));
                        let seen: Vec<_> = attention.seen(position).map(cached).collect();
                        out.extend(ops::attend(row(q, at), &seen, attention));
                    }
                }
                out
            }
            Op::Convolution { x, ref kernel, layer } => {
                let kernel = &self.parameters[kernel];
                recur(&mut self.blocks, step, node, layer, |state, at| {
                    ops::convolve(state, row(x, at), kernel)
                })
            }
            Op::GatedDelta { q, k, v, a, b, ref rule, layer } => {
                let weights = [&rule.a_log, &rule.dt_bias].map(|it| &self.parameters[it][..]);
                recur(&mut self.blocks, step, node, layer, |state, at| {
                    ops::delta(state, [q, k, v, a, b].map(|x| row(x, at)), weights, rule.heads)
                })
            }
            Op::SegmentAttention { q, k, v, heads, segments } => each_row(&|at| {
                let segment = index(segments, at, 0)..index(segments, at, 1);
                let seen: Vec<_> = segment.map(|other| (row(k, other), row(v, other))).collect();
                ops::attend(row(q, at), &seen, heads.into())
            }),
            Op::Gather { x, rows } => each_row(&|at| row(x, index(rows, at, 0)).to_vec()),
            Op::Scatter { x, rows, source, mode } => {
                let mut out: Vec<f32> = each_row(&|at| row(x, at).to_vec());
                for at in graph.node(rows).shape.rows.within(step.spans) {
                    let target = &mut out[index(rows, at, 0) * width(x)..];
                    for (target, &new) in target.iter_mut().zip(row(source, at)) {
                        *target = if mode == Scatter::Add { *target + new } else { new };
                    }
                }
                out
            }
            Op::Join { x } => {
                let rows = graph.node(x).shape.rows.within(step.spans);
                rows.flat_map(|at| row(x, at).to_vec()).collect()
            }
            Op::Experts { x, logits, ref experts } => each_row(&|at| {
                ops::mix(row(x, at), row(logits, at), experts, |matrix| &self.layers[matrix])
            }),
            Op::Sample { logits } => {
                let rows = step.sampling.iter().zip(span.clone());
                let sampled: Vec<_> =
                    rows.map(|(how, at)| sample::sample(row(logits, at), how)).collect();
                bytemuck::cast_slice(&sampled).to_vec()
            }
            // These two give this rank's part, which `run` has the others complete.
            Op::AllReduce { x } => each_row(&|at| row(x, at).to_vec()),
            Op::AllGather { x, ref own } => each_row(&|at| {
                let mut whole = vec![0.0; node.shape.width];
                whole[own.clone()].copy_from_slice(row(x, at));
                whole
            }),
        }
    }
}

/// Runs a recurrent op along each sequence. `advance` takes a row's number into the state, and
/// returns that row's result.
fn recur(
    blocks: &mut HashMap<(CachePool, BlockId), Block>,
    step: &Step,
    node: &Node,
    layer: usize,
    advance: impl Fn(&mut [f32], usize) -> Vec<f32>,
) -> Vec<f32> {
    let (mut out, mut rows) = (Vec::new(), node.shape.rows.within(step.spans));
    for sequence in step.sequences {
        let mut state = match sequence.tables.state {
            Some(slot) => blocks[&(CachePool::State, slot)][&(layer, 0)].clone(),
            None => vec![0.0; node.op.state_size().expect("the op is recurrent")],
        };
        for (position, at) in sequence.positions.clone().zip(&mut rows) {
            out.extend(advance(&mut state, at));
            for save in
                sequence.tables.state_writes.iter().filter(|save| save.tokens == position + 1)
            {
                let slot = blocks.entry((CachePool::State, save.slot)).or_default();
                slot.insert((layer, 0), state.clone());
            }
        }
    }
    out
}
