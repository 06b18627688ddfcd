//! Turns a graph into instructions, fusing into each product what follows it.

mod arena;
mod exchange;
mod fuse;
mod instruction;

use jumar_graph::{Graph, Kind, Matrix, Node, Op, Rows, Value};

use self::arena::Arena;
pub use self::exchange::{Attending, Exchanging, Interleaved};
pub use self::instruction::{Adapted, Instruction, Products, Slot, Target, Term, Turned};
use crate::kernels::experts::Mixture;
use crate::kernels::heads::HeadLinear;
use crate::kernels::kv::Tile;
use crate::kernels::matmul::Finish;
use crate::kernels::routing::Router;
use crate::kernels::segments::Segments;
use crate::kernels::staging::Form;
use crate::kernels::{lora, recurrent};
use crate::simd::Simd;
use crate::weights::Catalogue;

/// A graph, ready to run.
pub struct Routine {
    pub graph: Graph,
    pub stages: Vec<Vec<Instruction>>,
    /// Where each value of the graph is, unless it was fused away.
    pub slots: Vec<Slot>,
    /// For each buffer of plain floats, the node to blame if they are not finite.
    pub authors: Vec<Option<Value>>,
    pub arena: Arena,
}

impl Routine {
    /// The node that an instruction computes or, if it only prepares a value, that value's node.
    pub fn name(&self, instruction: &Instruction) -> &str {
        let (read, written) = instruction.slots();
        let author = written.iter().chain(&read).find_map(|slot| self.authors[slot.buffer]);
        author.map_or("input", |value| &self.graph.node(value).name)
    }
}

pub fn lower<S: Simd>(graph: &Graph, catalogue: &Catalogue) -> Routine {
    let mut lowering = Lowering {
        graph,
        catalogue,
        readers: graph.readers(),
        stages: vec![Vec::new()],
        slots: Vec::new(),
        authors: Vec::new(),
        inputs: 0,
    };
    for (value, node) in graph.nodes() {
        let slot = lowering.node::<S>(value, node);
        lowering.slots.push(slot);
    }
    let Lowering { mut stages, slots, authors, .. } = lowering;
    let outputs: Vec<_> = graph.outputs().iter().map(|value| slots[value.index()]).collect();
    fuse::fuse(&mut stages, &outputs, catalogue);
    let outputs = graph.outputs().iter().map(|&value| graph.node(value).stage).zip(outputs);
    let arena = Arena::plan(graph, authors.len(), &stages, outputs);
    Routine { graph: graph.clone(), stages, slots, authors, arena }
}

struct Lowering<'a> {
    graph: &'a Graph,
    catalogue: &'a Catalogue,
    /// How many nodes and outputs read each value.
    readers: Vec<usize>,
    stages: Vec<Vec<Instruction>>,
    slots: Vec<Slot>,
    authors: Vec<Option<Value>>,
    /// How many inputs the current stage has had.
    inputs: usize,
}

impl Lowering<'_> {
    fn node<S: Simd>(&mut self, value: Value, node: &Node) -> Slot {
        if let Some(out) = self.fuse(&node.op) {
            return out;
        }
        let shape = node.shape;
        if let Op::Join { x } = node.op {
            return Slot { rows: shape.rows, width: shape.width, ..self.slots[x.index()] };
        }
        let out =
            self.buffer(shape.rows, shape.width, (shape.kind == Kind::Float).then_some(value));
        let at = |value: Value| self.slots[value.index()];
        let instruction = match node.op {
            _ if node.op.exchanges() => Instruction::Exchange(self.exchanging::<S>(node, out)),
            Op::Join { .. } | Op::Redistribute { .. } => unreachable!("handled above"),
            Op::Input => {
                // An input that is not in the first stage begins its own.
                if node.stage == self.stages.len() {
                    self.stages.push(Vec::new());
                    self.inputs = 0;
                }
                self.inputs += 1;
                Instruction::Input { number: self.inputs - 1, out }
            }
            Op::Embed { ids, mix, ref table } => {
                let (first, table) = (table.rows.start, self.catalogue.matrix(table).0);
                Instruction::Embed { ids: at(ids), mix: mix.map(at), table, first, out }
            }
            Op::Linear { x, ref matrix } => self.product::<S>(x, matrix, out),
            Op::Norm { x, ref norm } => {
                Instruction::Norm { x: at(x), norm: self.catalogue.norm(norm), out }
            }
            Op::SplitNorm { x, ref norm, ref own, is_copy } => {
                let (x, norm) = (at(x), self.catalogue.norm(norm));
                let squares = self.buffer(shape.rows, 1, None);
                Instruction::SplitNorm { x, norm, first: own.start, is_copy, squares, out }
            }
            Op::HeadLinear { x, ref heads } => {
                let (x, linear) =
                    (at(x), HeadLinear::new::<S>(heads, |it| self.catalogue.matrix(it)));
                let staged = self.buffer(shape.rows, heads.len() * linear.stride, None);
                let products = self.buffer(shape.rows, shape.width, None);
                Instruction::HeadLinear { x, linear, staged, products, out }
            }
            Op::Gate { gate, x, activation } => {
                Instruction::Gate { gate: at(gate), x: at(x), activation, out }
            }
            Op::LatentAttention { inputs, attention, layer } => Instruction::LatentAttention {
                q: [inputs.q_latent, inputs.q_rope].map(at),
                new: [inputs.latent, inputs.k_rope].map(at),
                chosen: inputs.chosen.map(at),
                attention,
                layer,
                out,
            },
            Op::Indexer { q, k, weights, indexer, layer } => Instruction::Indexer {
                q: at(q),
                k: at(k),
                weights: at(weights),
                indexer,
                layer,
                out,
            },
            Op::Add { a, b } => Instruction::Add { a: at(a), b: at(b), out },
            Op::Activate { x, activation } => Instruction::Activate { x: at(x), activation, out },
            Op::Glu { gate, up, activation } => {
                Instruction::Glu { gate: at(gate), up: at(up), activation, out }
            }
            Op::Scale { x, factor } => Instruction::Scale { x: at(x), factor, out },
            Op::Slice { x, run, ref taken } => {
                Instruction::Slice { x: at(x), run, taken: taken.clone(), out }
            }
            Op::Rope { x, angles, head } => {
                Instruction::Rope { x: at(x), angles: at(angles), head, out }
            }
            Op::PagedAttention { q, k, v, attention, layer } => {
                let (q, k) = (at(q).into(), at(k).into());
                Instruction::PagedAttention { q, k, v: at(v), attention, layer, out }
            }
            Op::Convolution { x, ref kernel, layer } => Instruction::Convolution {
                x: at(x),
                kernel: self.catalogue.parameter(kernel),
                layer,
                out,
            },
            Op::GatedDelta { q, k, v, a, b, ref rule, layer } => {
                let (inputs, heads) = ([q, k, v, a, b].map(at), rule.heads);
                let [a_log, dt_bias] =
                    [&rule.a_log, &rule.dt_bias].map(|it| self.catalogue.parameter(it));
                let prepared = self.buffer(shape.rows, recurrent::prepared_len(heads), None);
                Instruction::GatedDelta { inputs, heads, a_log, dt_bias, layer, prepared, out }
            }
            Op::SegmentAttention { q, k, v, heads, segments } => {
                let (q, k, v, segments) = (at(q), at(k), at(v), at(segments));
                let tile = Tile { heads, int8: false };
                let tiles =
                    self.buffer(shape.rows, Segments::words(self.graph, shape.rows, tile), None);
                self.code().push(Instruction::StoreTiles { k, v, segments, tile, out: tiles });
                self.stages.push(Vec::new());
                Instruction::SegmentAttention { q, tiles, segments, tile, out }
            }
            Op::Gather { x, rows } => Instruction::Gather { x: at(x), rows: at(rows), out },
            Op::Scatter { x, rows, source, mode } => {
                Instruction::Scatter { x: at(x), rows: at(rows), source: at(source), mode, out }
            }
            Op::Experts { x, logits, ref experts } => {
                let (x, logits) = (at(x), at(logits));
                let router = Router::new(experts, |bias| self.catalogue.parameter(bias));
                let mixture =
                    Mixture::new::<S>(experts, router, |matrix| self.catalogue.matrix(matrix));
                let picks = shape.rows.dim.times(shape.rows.times * experts.chosen);
                let work = mixture.widths.map(|width| self.buffer(picks, width, None));
                Instruction::Experts { x, logits, mixture, work, out }
            }
            Op::Sample { logits } => Instruction::Sample { logits: at(logits), out },
            Op::AllReduce { x } => Instruction::AllReduce { x: at(x), out },
            Op::AllGather { x, ref own } => {
                Instruction::AllGather { x: at(x), first: own.start, out }
            }
        };
        self.code().push(instruction);
        out
    }

    /// A product of `x`, together with those of the last instruction if it multiplies `x` too.
    fn product<S: Simd>(&mut self, x: Value, matrix: &Matrix, out: Slot) -> Instruction {
        let adapted = self.graph.adapter_rank(matrix).map(|rank| Adapted {
            number: self.catalogue.adapters.number(matrix),
            x: self.slots[x.index()],
            shrunk: self.buffer(out.rows, lora::shrunk_width(rank), None),
        });
        let (matrix, layout) = self.catalogue.matrix(matrix);
        let form = Form::of::<S>(matrix, layout);
        let x = self.slots[x.index()];
        let same_input = |last: &mut _| matches!(last, Instruction::MatMul(it) if it.x == x);
        let mut all = match self.code().pop_if(same_input) {
            Some(Instruction::MatMul(earlier)) => earlier,
            _ => Products { x, norm: None, staged: Vec::new(), targets: Vec::new() },
        };
        let form = all.staged.iter().position(|it| it.0 == form).unwrap_or_else(|| {
            all.staged.push((form, self.buffer(x.rows, form.stride::<S>(x.width), None)));
            all.staged.len() - 1
        });
        all.targets.push(Target {
            term: Term { matrix, form, adapted },
            finish: Finish::Keep,
            out,
        });
        Instruction::MatMul(all)
    }

    /// Makes `op` the finish of the latest product, if nothing else needs that product as it is.
    fn fuse(&mut self, op: &Op) -> Option<Slot> {
        let Some(Instruction::MatMul(Products { targets, .. })) =
            self.stages.last_mut()?.last_mut()
        else {
            return None;
        };
        let at = |value: Value| self.slots[value.index()];
        // A joined value shares a buffer whose other readers `readers` does not count.
        let only_feeds = |target: &Target, value: Value| {
            self.authors[target.out.buffer] == Some(value)
                && matches!(target.finish, Finish::Keep)
                && self.readers[value.index()] == 1
        };
        let finish = match (op, &targets[..]) {
            (&Op::Activate { x, activation }, [.., last]) if only_feeds(last, x) => {
                Finish::Activate(activation)
            }
            (&Op::Add { a, b }, [earlier @ .., last])
                if only_feeds(last, b) && earlier.iter().all(|t| t.out.buffer != at(a).buffer) =>
            {
                Finish::AddTo(at(a))
            }
            (&Op::Glu { gate, up, activation }, [.., first, last])
                if only_feeds(first, gate) && only_feeds(last, up) =>
            {
                Finish::Gate(activation, targets.remove(targets.len() - 2).term)
            }
            _ => return None,
        };
        let last = targets.last_mut()?;
        last.finish = finish;
        Some(last.out)
    }

    fn buffer(&mut self, rows: Rows, width: usize, author: Option<Value>) -> Slot {
        self.authors.push(author);
        Slot { buffer: self.authors.len() - 1, rows, width }
    }

    fn code(&mut self) -> &mut Vec<Instruction> {
        self.stages.last_mut().expect("there is always a stage")
    }
}
