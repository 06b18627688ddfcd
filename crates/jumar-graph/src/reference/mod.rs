//! The backend that defines what every op means. It is scalar, slow and allocates freely.

mod exchange;
mod ops;
mod past;
mod sample;

use std::collections::HashMap;
use std::sync::Arc;

pub use ops::{Layer, route};
pub(crate) use ops::{rank_keys, ranked};
pub use sample::{adjust, choose};

use self::past::{Blocks, Past};
use crate::{
    Backend, BlockCopy, ByPool, Cache, Checkpoint, Compiled, Data, Error, Footprint, Graph, Kind,
    LowRank, Matrix, Node, NormWeights, Op, Parameter, Program, Result, Scatter, Step, Value,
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
    blocks: Blocks,
    /// By slot and by layer.
    adapters: HashMap<(usize, String), LowRank>,
    /// The result of each node of each graph.
    values: Vec<Vec<Tensor>>,
}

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
            node.op.norm().into_iter().try_for_each(|norm| checkpoint.check_norm(norm))?;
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
        for (_, node) in self.0.iter().flat_map(Graph::nodes) {
            cache_bytes.full += 4 * node.op.entry_size().unwrap_or(0) as u64;
            cache_bytes.state += 4 * node.op.state_size().unwrap_or(0) as u64;
        }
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
            if let Some(norm) = node.op.norm() {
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
            adapters: HashMap::new(),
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
                _ if node.op.exchanges() => self.exchange(&graph, value, step)?,
                _ => self.evaluate(&graph, value, step),
            };
            match &node.op {
                Op::AllReduce { .. } => step.peers(&node.name)?.all_reduce(&mut rows)?,
                Op::AllGather { own, .. } => {
                    step.peers(&node.name)?.all_gather(&mut rows, node.shape.width, own.clone())?;
                }
                &Op::SplitNorm { ref norm, ref own, is_copy, .. } => {
                    let square = |row| if is_copy { 0.0 } else { ops::dot(row, row) as f32 };
                    let mut squares: Vec<f32> = rows.chunks(own.len()).map(square).collect();
                    step.peers(&node.name)?.all_reduce(&mut squares)?;
                    let NormWeights { gain, bias } = &self.norms[&norm.path];
                    for (row, squares) in rows.chunks_mut(own.len()).zip(squares) {
                        let root = (squares / norm.width as f32 + norm.epsilon).sqrt();
                        (own.clone().zip(row))
                            .for_each(|(i, x)| *x = *x / root * gain[i] + bias[i]);
                    }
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

    fn write_adapter(&mut self, slot: usize, layer: &LowRank) -> Result<()> {
        layer.check(self.graphs.iter().find_map(Graph::adapters), slot)?;
        self.adapters.insert((slot, layer.path.clone()), layer.clone());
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
    fn evaluate(&mut self, graph: &Graph, value: Value, step: &Step) -> Vec<f32> {
        let (node, values) = (graph.node(value), &self.values[step.graph]);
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
        let block_size = self.cache.block_size;
        let past = Past { blocks: &mut self.blocks, block_size, step, value, node };

        match node.op {
            Op::Input => unreachable!("inputs come from the step"),
            Op::Redistribute { .. } => unreachable!("it is an exchange"),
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
            Op::Linear { x, ref matrix } => each_row(&|at| {
                let mut y = self.layers[matrix].apply(row(x, at));
                let mut runs = step.adapted(node.shape.rows);
                if let Some(run) = runs.find(|run| run.rows.contains(&(at - span.start)))
                    && let Some(layer) = self.adapters.get(&(run.slot, matrix.path.clone()))
                {
                    ops::adapt(layer, matrix, row(x, at), &mut y);
                }
                y
            }),
            Op::HeadLinear { x, ref heads } => each_row(&|at| {
                let runs = row(x, at).chunks(heads[0].inputs()).zip(heads);
                runs.flat_map(|(run, matrix)| self.layers[matrix].apply(run)).collect()
            }),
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
            Op::Gate { gate, x, activation } => each_row(&|at| {
                row(x, at).iter().map(|x| ops::activate(activation, row(gate, at)[0]) * x).collect()
            }),
            Op::Rope { x, angles, head } => each_row(&|at| {
                let heads = row(x, at).chunks(head);
                heads.flat_map(|head| ops::rope(head, row(angles, at))).collect()
            }),
            Op::PagedAttention { q, k, v, attention, .. } => past.attend(
                |position| attention.seen(position),
                |at| [row(k, at), row(v, at)].concat(),
                |at, seen| {
                    let seen: Vec<_> = seen.iter().map(|entry| entry.split_at(width(k))).collect();
                    ops::attend(row(q, at), &seen, attention)
                },
            ),
            Op::LatentAttention { inputs, attention, .. } => past.attend(
                |position| 0..position + 1,
                |at| [row(inputs.latent, at), row(inputs.k_rope, at)].concat(),
                |at, mut seen| {
                    if let Some(chosen) = inputs.chosen {
                        let listed = (0..width(chosen)).map(|column| index(chosen, at, column));
                        seen = listed.map_while(|position| seen.get(position).copied()).collect();
                    }
                    let q = [inputs.q_latent, inputs.q_rope].map(|q| row(q, at));
                    ops::attend_to_latents(q, &seen, attention)
                },
            ),
            Op::Indexer { q, k, weights, indexer, .. } => past.attend(
                |position| 0..position + 1,
                |at| row(k, at).to_vec(),
                |at, seen| {
                    let ranks = rank_keys(row(q, at), row(weights, at), &seen);
                    ops::choose_keys(&ranks, indexer.keys).into_iter().map(f32::from_bits).collect()
                },
            ),
            Op::Convolution { x, ref kernel, .. } => {
                past.recur(|state, at| ops::convolve(state, row(x, at), &self.parameters[kernel]))
            }
            Op::GatedDelta { q, k, v, a, b, ref rule, .. } => {
                let weights = [&rule.a_log, &rule.dt_bias].map(|it| &self.parameters[it][..]);
                past.recur(|state, at| {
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
                let bias = node.op.parameters().pop().map_or(&[][..], |it| &self.parameters[it]);
                let chosen = route(row(logits, at), bias, experts);
                ops::mix(row(x, at), &chosen, experts, |matrix| &self.layers[matrix])
            }),
            Op::Sample { logits } => {
                let rows = step.sampling.iter().zip(span.clone());
                let sampled: Vec<_> =
                    rows.map(|(how, at)| sample::sample(row(logits, at), how)).collect();
                bytemuck::cast_slice(&sampled).to_vec()
            }
            // These give this rank's part, which `run` has the others complete.
            Op::AllReduce { x } | Op::SplitNorm { x, .. } => each_row(&|at| row(x, at).to_vec()),
            Op::AllGather { x, ref own } => each_row(&|at| {
                let mut whole = vec![0.0; node.shape.width];
                whole[own.clone()].copy_from_slice(row(x, at));
                whole
            }),
        }
    }
}
