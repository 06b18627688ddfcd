//! From one stage of a model's graph, at one [`Form`], to a [`Net`].
//!
//! Each node's result goes to the slot that the [`Layout`] gives it, and whatever else the node
//! makes is scratch, which the next node uses again. Rows are only ever moved by lists of row
//! numbers, which the host feeds in. So no offset in a net depends on the step.

mod adapters;
mod attention;
mod choices;
mod convolution;
mod delta;
mod dense;
mod experts;
mod latent;
mod layout;
mod select;

use std::collections::HashMap;

use jumar_graph::{ByPool, CachePool, Node, Op, Rows, Scatter, Value};

pub use self::choices::Choices;
pub use self::convolution::LineFeed;
pub use self::delta::CallFeed;
pub use self::layout::{Layout, Stage};
use crate::form::Form;
use crate::net::{ALIGNMENT, Address, Area, Id, Kernel, Net, Type};
use crate::weights::Catalogue;

/// Something that the host works out for each step. [`crate::machine`] says how.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Feed {
    /// The rows of an input, or of an embedding.
    Rows(Value),
    /// Where this step's rows are in a value that is held whole.
    Span {
        dim: usize,
        times: usize,
        to_write: bool,
    },
    /// Where a scatter's rows go, and what goes there, with each row named only once.
    Targets(Value),
    Sources(Value),
    /// The slot of each row's adapter, for the dimension of this index.
    Adapters(usize),
    /// The cache row of each token.
    Slots(CachePool),
    /// The row of each query in the step, piece after piece; and the inverse of that.
    Spread(CachePool),
    Collect(CachePool),
    /// The lists of keys of a group.
    Keys(CachePool, usize),
    /// The rows of the queries of a group's piece, and its causal mask.
    Queries(CachePool, usize, usize),
    Mask(CachePool, usize, usize),
    /// Rows for the convolutions that keep this many tokens of history.
    Line(LineFeed, usize),
    /// Rows for this call of the delta rule.
    Call(CallFeed, usize),
}

/// A place where the host steps in.
#[derive(Clone, Copy, Debug)]
pub struct Stop {
    pub value: Value,
    /// The tensors that come before it.
    pub end: usize,
    pub errand: Errand,
    pub spot: Address,
}

/// What the host finds at a [`Stop`], and does with it.
#[derive(Clone, Copy, Debug)]
pub enum Errand {
    /// A node's result, to audit; or its operand, if the host computes it.
    Visit,
    /// Each row's sum of squares, which the ranks add up for a norm.
    ShareSquares,
}

/// A net, and the host's part in running it.
pub struct Lowered {
    pub net: Net,
    pub script: Script,
}

#[derive(Default)]
pub struct Script {
    /// Each feed and its words in the area of inputs.
    pub feeds: Vec<(Feed, std::ops::Range<usize>)>,
    pub stops: Vec<Stop>,
    /// The outputs on the device that have any rows.
    pub outputs: Vec<(Value, Address)>,
}

pub struct Lowering<'a> {
    layout: &'a Layout,
    catalogue: &'a Catalogue,
    form: &'a Form,
    /// The tokens or the slots in each pool of the cache. Padding writes to the row after them.
    cache_rows: ByPool<usize>,
    net: Net,
    script: Script,
    values: HashMap<Value, Id>,
    fed: HashMap<Feed, Id>,
    /// What the latest indexer chose, by group and piece. It lies below the scratch space of nodes.
    sparse_masks: HashMap<(usize, usize), Id>,
    scratch_floor: usize,
}

impl Script {
    /// The words of all feeds.
    pub fn words(&self) -> usize {
        self.feeds.last().map_or(0, |(_, words)| words.end)
    }
}

impl Layout {
    pub fn lower(&self, catalogue: &Catalogue, form: &Form, cache_rows: ByPool<usize>) -> Lowered {
        let mut lowering = Lowering {
            layout: self,
            catalogue,
            form,
            cache_rows,
            net: Net::default(),
            script: Script::default(),
            values: HashMap::new(),
            fed: HashMap::new(),
            sparse_masks: HashMap::new(),
            scratch_floor: 0,
        };
        for (value, node) in self.graph.nodes() {
            if node.stage == form.stage && form.rows(node.shape.rows) > 0 {
                lowering.node(value, node);
            }
        }
        Lowered { net: lowering.net, script: lowering.script }
    }
}

impl Lowering<'_> {
    fn node(&mut self, value: Value, node: &Node) {
        (self.net.node, self.net.scratch) = (value.index(), self.scratch_floor);
        let shape = self.shape(value);
        if let Op::AllReduce { x } | Op::AllGather { x, .. } | Op::Sample { logits: x } = node.op {
            let operand = self.value(x);
            self.stop(value, operand, Errand::Visit);
            let result = self.net.leaf(Type::F32, &shape, self.layout.slot(value));
            self.values.insert(value, result);
        } else if let Some(result) = self.compute(value, node) {
            let result = self.net.reshape(result, &shape);
            self.net.settle(result, self.layout.slot(value));
            self.values.insert(value, result);
            if self.form.stepwise {
                self.stop(value, result, Errand::Visit);
            }
        }

        for ty in [Type::F32, Type::F16] {
            if let Some(whole) = self.held(value, ty) {
                let (rows, span) = (self.value(value), self.span(node.shape.rows, true));
                self.net.set_rows(whole, rows, span);
            }
        }
        if self.layout.sentinel == Some(value) {
            let rows = self.value(value);
            self.net.expose(rows);
        }
        if self.layout.graph.outputs().contains(&value) && !self.layout.on_host.contains(&value) {
            let rows = self.value(value);
            self.script.outputs.push((value, self.net.expose(rows)));
        }
    }

    /// The result of a node, as that of its last op; or nothing, if it has no rows on the device.
    fn compute(&mut self, value: Value, node: &Node) -> Option<Id> {
        Some(match node.op {
            Op::Input
            | Op::Embed { .. }
            | Op::Sample { .. }
            | Op::AllReduce { .. }
            | Op::Redistribute { .. }
            | Op::AllGather { .. } => {
                return None;
            }
            Op::Linear { x, ref matrix } => self.linear(x, matrix),
            Op::HeadLinear { x, ref heads } => self.head_linear(x, heads),
            Op::Norm { x, ref norm } => self.norm(x, norm),
            Op::SplitNorm { x, ref norm, ref own, .. } => {
                self.split_norm(value, x, norm, own.clone())
            }
            Op::Gate { gate, x, activation } => self.gate(activation, gate, x),
            Op::Add { a, b } => self.map(Kernel::Add, [a, b]),
            Op::Activate { x, activation } => self.map(Kernel::Activate(activation), [x]),
            Op::Glu { gate, up, activation } => {
                let [gate, up] = [gate, up].map(|operand| self.value(operand));
                self.glu(activation, gate, up)
            }
            Op::Scale { x, factor } => self.map(Kernel::Scale(factor), [x]),
            Op::Slice { x, run, ref taken } => self.slice(x, run, taken.clone()),
            Op::Rope { x, angles, head } => self.rope(x, angles, head),
            Op::PagedAttention { q, k, v, attention, .. } => {
                self.paged([q, k, v], attention.pool(), attention.scale)
            }
            Op::LatentAttention { inputs, attention, .. } => self.latent(inputs, attention),
            Op::Indexer { q, k, weights, indexer, .. } => {
                self.index([q, k, weights], indexer);
                return None;
            }
            Op::Convolution { x, ref kernel, .. } => self.convolution(x, kernel),
            Op::GatedDelta { q, k, v, a, b, ref rule, .. } => {
                self.delta_rule(value, [q, k, v, a, b], rule)
            }
            Op::SegmentAttention { q, k, v, .. } => self.segmented([q, k, v]),
            Op::Experts { x, logits, ref experts } => self.experts(x, logits, experts),
            Op::Gather { x, rows } => {
                let (x, count) = (self.value(x), self.shape(rows)[1]);
                let rows = self.feed(Feed::Rows(rows), Type::I32, &[count]);
                self.net.get_rows(x, rows)
            }
            Op::Scatter { x, rows, mode, .. } => self.scatter(value, x, self.shape(rows)[1], mode),
            Op::Join { x } => self.map(Kernel::Copy, [x]),
        })
    }

    fn map<const N: usize>(&mut self, kernel: Kernel, operands: [Value; N]) -> Id {
        let operands = operands.map(|operand| self.value(operand));
        self.net.map(kernel, &operands)
    }

    /// Works in place on a copy, which has a spare row for padding to land on.
    fn scatter(&mut self, value: Value, x: Value, count: usize, mode: Scatter) -> Id {
        let (copy, [width, rows]) = (self.map(Kernel::Copy, [x]), self.shape(x));
        if count > 0 {
            let slot = self.layout.slot(value);
            let target = self.net.leaf(Type::F32, &[width, rows + 1], slot);
            let targets = self.feed(Feed::Targets(value), Type::I32, &[count]);
            let mut source = self.feed(Feed::Sources(value), Type::F32, &[width, count]);
            if mode == Scatter::Add {
                let before = self.net.get_rows(target, targets);
                source = self.net.map(Kernel::Add, &[before, source]);
            }
            self.net.expose(copy);
            self.net.set_rows(target, source, targets);
        }
        copy
    }

    /// This step's rows of a value of floats.
    fn value(&mut self, value: Value) -> Id {
        let node = self.layout.graph.node(value);
        if node.stage < self.form.stage {
            let whole = self.held(value, Type::F32).expect("what a later stage reads is held");
            let span = self.span(node.shape.rows, false);
            return self.net.get_rows(whole, span);
        }
        match self.values.get(&value) {
            Some(&computed) => computed,
            None => self.feed(Feed::Rows(value), Type::F32, &self.shape(value)),
        }
    }

    /// All the rows of a value and a spare one, if it is held in that type.
    fn held(&mut self, value: Value, ty: Type) -> Option<Id> {
        let (spot, shape) = self.layout.hold(value, ty)?;
        Some(self.net.leaf(ty, &shape, spot))
    }

    /// That `part` of what this node keeps in the cache.
    fn cached(&mut self, part: usize, ty: Type, shape: [usize; 2]) -> Id {
        let area = Area::Cache { graph: self.layout.number, node: self.net.node, part };
        self.net.leaf(ty, &shape, area.at(0))
    }

    fn span(&mut self, rows: Rows, to_write: bool) -> Id {
        let feed = Feed::Span { dim: rows.dim.index(), times: rows.times, to_write };
        self.feed(feed, Type::I32, &[self.form.rows(rows)])
    }

    fn feed(&mut self, feed: Feed, ty: Type, shape: &[usize]) -> Id {
        *self.fed.entry(feed).or_insert_with(|| {
            let start = self.script.words().next_multiple_of(ALIGNMENT / 4);
            let words = ty.bytes(shape.iter().product()).div_ceil(4);
            self.script.feeds.push((feed, start..start + words));
            self.net.leaf(ty, shape, Area::Inputs.at(4 * start))
        })
    }

    fn stop(&mut self, value: Value, tensor: Id, errand: Errand) {
        let spot = self.net.expose(tensor);
        self.script.stops.push(Stop { value, end: self.net.tensors.len(), errand, spot });
    }

    fn shape(&self, value: Value) -> [usize; 2] {
        let shape = self.layout.graph.node(value).shape;
        [shape.width, self.form.rows(shape.rows)]
    }
}
