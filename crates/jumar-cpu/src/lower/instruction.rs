//! What the machine executes: a graph's ops after fusion, over buffers rather than values.

use std::ops::Range;

use jumar_graph::{Activation, Attention, DeltaHeads, Indexer, LatentAttention, Rows, Scatter};

use super::Exchanging;
use crate::kernels::experts::{Mixture, Work};
use crate::kernels::heads::HeadLinear;
use crate::kernels::kv::Tile;
use crate::kernels::matmul::Finish;
use crate::kernels::staging::Form;

/// A buffer, seen as rows of 32-bit words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    pub buffer: usize,
    pub rows: Rows,
    pub width: usize,
}

/// Products of the same input.
#[derive(Clone, Debug)]
pub struct Products {
    pub x: Slot,
    /// The norm that `x` takes first.
    pub norm: Option<usize>,
    /// Each form that it is multiplied in, and room for that.
    pub staged: Vec<(Form, Slot)>,
    pub targets: Vec<Target>,
}

/// Heads that take any norm, and then RoPE by any angles, as they are read.
#[derive(Clone, Copy, Debug)]
pub struct Turned {
    pub x: Slot,
    pub norm: Option<usize>,
    pub angles: Option<Slot>,
}

/// A matrix, by its number in the catalogue, and the number of the form that it multiplies.
#[derive(Clone, Copy, Debug)]
pub struct Term {
    pub matrix: usize,
    pub form: usize,
    pub adapted: Option<Adapted>,
}

/// What adapters need of a product that they may change.
#[derive(Clone, Copy, Debug)]
pub struct Adapted {
    /// The number of its matrix in a slot.
    pub number: usize,
    /// Its input before staging.
    pub x: Slot,
    /// Room for that input's product by `A`.
    pub shrunk: Slot,
}

/// One result of a [`Instruction::MatMul`].
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub term: Term,
    pub finish: Finish<Term, Slot>,
    pub out: Slot,
}

#[derive(Clone, Debug)]
pub enum Instruction {
    /// One whose work a later one does. It runs only in an audit, which must find the node at fault.
    AuditOnly(Box<Instruction>),
    Input {
        number: usize,
        out: Slot,
    },
    Embed {
        ids: Slot,
        mix: Option<Slot>,
        table: usize,
        /// The id of the table's first row.
        first: usize,
        out: Slot,
    },
    Norm {
        x: Slot,
        norm: usize,
        out: Slot,
    },
    SplitNorm {
        x: Slot,
        norm: usize,
        /// The column that `x` begins at.
        first: usize,
        is_copy: bool,
        squares: Slot,
        out: Slot,
    },
    Add {
        a: Slot,
        b: Slot,
        out: Slot,
    },
    Scale {
        x: Slot,
        factor: f32,
        out: Slot,
    },
    Slice {
        x: Slot,
        run: usize,
        taken: Range<usize>,
        out: Slot,
    },
    Activate {
        x: Slot,
        activation: Activation,
        out: Slot,
    },
    Glu {
        gate: Slot,
        up: Slot,
        activation: Activation,
        out: Slot,
    },
    Gate {
        gate: Slot,
        x: Slot,
        activation: Activation,
        out: Slot,
    },
    Rope {
        x: Slot,
        angles: Slot,
        head: usize,
        out: Slot,
    },
    MatMul(Products),
    HeadLinear {
        x: Slot,
        linear: HeadLinear,
        staged: Slot,
        products: Slot,
        out: Slot,
    },
    PagedAttention {
        q: Turned,
        k: Turned,
        v: Slot,
        attention: Attention,
        layer: usize,
        out: Slot,
    },
    LatentAttention {
        /// The latent and the rotary parts of the queries, and of the new entries.
        q: [Slot; 2],
        new: [Slot; 2],
        chosen: Option<Slot>,
        attention: LatentAttention,
        layer: usize,
        out: Slot,
    },
    Indexer {
        q: Slot,
        k: Slot,
        weights: Slot,
        indexer: Indexer,
        layer: usize,
        out: Slot,
    },
    Convolution {
        x: Slot,
        kernel: usize,
        layer: usize,
        out: Slot,
    },
    GatedDelta {
        /// The slots of q, k, v, a and b.
        inputs: [Slot; 5],
        heads: DeltaHeads,
        a_log: usize,
        dt_bias: usize,
        layer: usize,
        prepared: Slot,
        out: Slot,
    },
    /// The half of segment attention that ends a stage: keys and values become tiles.
    StoreTiles {
        k: Slot,
        v: Slot,
        segments: Slot,
        tile: Tile,
        out: Slot,
    },
    /// The half that begins the next.
    SegmentAttention {
        q: Slot,
        tiles: Slot,
        segments: Slot,
        tile: Tile,
        out: Slot,
    },
    Gather {
        x: Slot,
        rows: Slot,
        out: Slot,
    },
    Scatter {
        x: Slot,
        rows: Slot,
        source: Slot,
        mode: Scatter,
        out: Slot,
    },
    Experts {
        x: Slot,
        logits: Slot,
        mixture: Mixture,
        work: Work<Slot>,
        out: Slot,
    },
    Sample {
        logits: Slot,
        out: Slot,
    },
    AllReduce {
        x: Slot,
        out: Slot,
    },
    AllGather {
        x: Slot,
        /// The column that `x` begins at.
        first: usize,
        out: Slot,
    },
    Exchange(Exchanging),
}

impl From<Slot> for Turned {
    fn from(x: Slot) -> Self {
        Self { x, norm: None, angles: None }
    }
}

impl Products {
    pub fn is_adapted(&self) -> bool {
        self.targets.iter().flat_map(Target::adapted).any(|it| it.is_some())
    }
}

impl Target {
    /// Its term and its gate, where adapters may change them.
    pub fn adapted(&self) -> [Option<Adapted>; 2] {
        let gate = if let Finish::Gate(_, gate) = self.finish { gate.adapted } else { None };
        [self.term.adapted, gate]
    }
}

impl Instruction {
    /// Its name in a profile.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::AuditOnly(fused) => fused.kind(),
            Self::Input { .. } => "input",
            Self::Embed { .. } => "embed",
            Self::Norm { .. } | Self::SplitNorm { .. } => "norm",
            Self::Add { .. } => "add",
            Self::Activate { .. } | Self::Glu { .. } | Self::Gate { .. } => "activate",
            Self::Rope { .. } => "rope",
            Self::Scale { .. } => "scale",
            Self::Convolution { .. } => "conv",
            Self::GatedDelta { .. } => "delta",
            Self::StoreTiles { .. } => "convert",
            Self::MatMul(_) | Self::HeadLinear { .. } => "linear",
            Self::LatentAttention { .. } => "attention",
            Self::Indexer { .. } => "indexer",
            Self::PagedAttention { .. } | Self::SegmentAttention { .. } => "attention",
            Self::Gather { .. } | Self::Scatter { .. } | Self::Slice { .. } => "move",
            Self::Experts { .. } => "experts",
            Self::Sample { .. } => "sample",
            Self::AllReduce { .. } | Self::AllGather { .. } => "collective",
            Self::Exchange(exchanging) => exchanging.kind(),
        }
    }

    /// What it reads, and what it writes.
    pub fn slots(&self) -> (Vec<Slot>, Vec<Slot>) {
        let (read, out) = match *self {
            Self::AuditOnly(ref fused) => return fused.slots(),
            Self::Input { out, .. } => (vec![], out),
            Self::Embed { ids, mix, out, .. } => (vec![ids, mix.unwrap_or(ids)], out),
            Self::Norm { x, out, .. }
            | Self::Activate { x, out, .. }
            | Self::Scale { x, out, .. }
            | Self::Slice { x, out, .. }
            | Self::Convolution { x, out, .. }
            | Self::Sample { logits: x, out }
            | Self::AllReduce { x, out }
            | Self::AllGather { x, out, .. } => (vec![x], out),
            Self::Add { a, b, out }
            | Self::Glu { gate: a, up: b, out, .. }
            | Self::Gate { gate: a, x: b, out, .. }
            | Self::Rope { x: a, angles: b, out, .. }
            | Self::Gather { x: a, rows: b, out } => (vec![a, b], out),
            Self::PagedAttention { q, k, v, out, .. } => {
                ([q.x, k.x, v].into_iter().chain(q.angles).chain(k.angles).collect(), out)
            }
            Self::LatentAttention { q, new, chosen, out, .. } => {
                (q.into_iter().chain(new).chain(chosen).collect(), out)
            }
            Self::Indexer { q, k, weights, out, .. } => (vec![q, k, weights], out),
            Self::SplitNorm { x, squares, out, .. } => return (vec![x], vec![out, squares]),
            Self::HeadLinear { x, staged, products, out, .. } => {
                return (vec![x], vec![out, staged, products]);
            }
            Self::StoreTiles { k, v, segments, out, .. } => (vec![k, v, segments], out),
            Self::SegmentAttention { q, tiles, segments, out, .. } => {
                (vec![q, tiles, segments], out)
            }
            Self::Scatter { x, rows, source, out, .. } => (vec![x, rows, source], out),
            Self::GatedDelta { inputs, prepared, out, .. } => {
                return (inputs.into(), vec![out, prepared]);
            }
            Self::Exchange(ref exchanging) => return exchanging.slots(),
            Self::Experts { x, logits, work, out, .. } => {
                return (vec![x, logits], std::iter::once(out).chain(work.all()).collect());
            }
            Self::MatMul(Products { x, ref staged, ref targets, .. }) => {
                let added = targets.iter().filter_map(|target| match target.finish {
                    Finish::AddTo(rows) => Some(rows),
                    _ => None,
                });
                let adapted = targets.iter().flat_map(Target::adapted).flatten();
                let outs = targets.iter().map(|it| it.out).chain(staged.iter().map(|it| it.1));
                return (
                    added.chain([x]).chain(adapted.clone().map(|it| it.x)).collect(),
                    outs.chain(adapted.map(|it| it.shrunk)).collect(),
                );
            }
        };
        (read, vec![out])
    }
}
