//! Lowers a graph to instructions, and refuses by name what a chip cannot run.
//!
//! The vendor's libraries accept some calls that they then cannot launch, and do not check others
//! at all. So their limits are checked here, before anything is loaded.

mod adapters;
mod arena;
mod attention;
mod checks;
mod columns;
mod emitter;
mod exchange;
mod instruction;
mod int8_cache;
mod products;
mod recurrent;
mod residual;
mod store;

use std::collections::{HashMap, HashSet};

use jumar_graph::{Checkpoint, Graph, Matrix, Node, Op, Result, Value};

pub use self::arena::Arena;
pub use self::attention::CHOSEN_PAGE;
pub use self::checks::Handover;
use self::emitter::{Emitter, Placed};
pub use self::exchange::{FIGURES, Interleaved};
pub use self::instruction::{Action, Gathering, Instruction, Routing, Slot, Source};
use self::int8_cache::Calibration;
use self::products::{Input, Products};
pub use self::recurrent::{Delta, PIECE};
pub use self::store::{Reach, Store};
use crate::backend::Ascend;
use crate::columns::Columns;
use crate::device::{Operation, Type};
use crate::form::Form;
use crate::half::Half;
use crate::mask::Masks;
use crate::weights::{Catalogue, Vector};

/// The most candidates for a token that the device finds in a row of logits.
pub const MOST_CANDIDATES: usize = 256;
/// Attention with several queries for a sequence takes no wider row of queries than this.
const WIDEST_CHUNK: usize = 16_384;

/// A graph, ready to run.
pub struct Routine {
    pub graph: Graph,
    pub stages: Vec<Vec<Instruction>>,
    pub arena: Arena,
    pub stores: Vec<Store>,
    /// Each with its masks and their table, if it needs any.
    pub reaches: Vec<(Reach, Option<(Masks, Vector)>)>,
    /// Whether several queries of a sequence attend in one call. If not, each runs as a decode.
    pub has_chunks: bool,
    pub handover: Option<Handover>,
    /// A note for each layer that has scales for an int8 cache, on what became of them.
    pub notes: Vec<&'static str>,
}

struct Lowering<'a> {
    e: Emitter<'a>,
    products: Products<'a>,
    /// The layout in which attention, or what leads to it, reads a value.
    wanted: HashMap<Value, Columns>,
    /// The logits of a head or of a router.
    logits: HashSet<Value>,
    /// The values that a residual goes on from, and the f32 sums that have got that far.
    residuals: HashSet<Value>,
    wide: HashMap<Value, Placed>,
    readers: Vec<usize>,
    stores: Vec<Store>,
    reaches: Vec<(Reach, Option<(Masks, Vector)>)>,
    has_chunks: bool,
    calibration: Calibration,
}

impl Routine {
    /// Lowers `graph`, and adds its weights to `catalogue`.
    pub fn new(
        backend: &Ascend,
        graph: &Graph,
        checkpoint: &dyn Checkpoint,
        catalogue: &mut Catalogue,
    ) -> Result<Self> {
        let calibration = Calibration::read(backend, graph, checkpoint)?;
        let takes_chunks = |(value, node): (Value, &Node)| match node.op {
            Op::PagedAttention { .. } if calibration.heads.contains_key(&value) => false,
            Op::PagedAttention { attention, .. } => {
                attention::layouts(attention.heads)[0].padded() <= WIDEST_CHUNK
            }
            Op::LatentAttention { .. } | Op::Indexer { .. } => false,
            _ => true,
        };
        let mut lowering = Lowering {
            e: Emitter::new(backend, graph, checkpoint, catalogue),
            products: Products::new(graph, backend.quantize),
            wanted: wanted_layouts(graph),
            logits: logits(graph),
            residuals: residual::residuals(backend, graph),
            wide: HashMap::new(),
            readers: graph.readers(),
            stores: Vec::new(),
            reaches: Vec::new(),
            has_chunks: backend.uses(Form::Chunks) && graph.nodes().all(takes_chunks),
            calibration,
        };
        for (value, node) in graph.nodes() {
            (lowering.e.name, lowering.e.stage) = (&node.name, node.stage);
            if !lowering.e.values.contains_key(&value) {
                let placed = lowering.node(value, node)?;
                lowering.e.values.extend(placed.map(|placed| (value, placed)));
            }
        }
        let handover = lowering.end_stages();
        let Lowering {
            e: Emitter { stages, buffers, .. },
            stores,
            reaches,
            has_chunks,
            calibration,
            ..
        } = lowering;
        let arena = Arena::plan(graph, buffers, &stages);
        Ok(Self {
            graph: graph.clone(),
            stages,
            arena,
            stores,
            reaches,
            has_chunks,
            handover,
            notes: calibration.notes,
        })
    }
}

impl<'a> Lowering<'a> {
    /// Emits the instructions of one node. It gives `None` for a value that the host has, or that
    /// is left for its reader to compute.
    fn node(&mut self, value: Value, node: &'a Node) -> Result<Option<Placed>> {
        let (graph, rows) = (self.e.graph, node.shape.rows);
        let is_gathered = |&x: &Value| matches!(graph.node(x).op, Op::AllGather { .. });
        if node.op.operands().iter().any(is_gathered) && !matches!(node.op, Op::Sample { .. }) {
            return Err(self
                .e
                .refuse("it reads what the ranks have gathered, which is on the host"));
        }
        let is_own_input =
            |x| matches!(graph.node(x).op, Op::Input) && graph.node(x).stage == node.stage;
        let is_left_to_glu = matches!(node.op, Op::Linear { .. }) && self.is_left_to_glu(value);
        let e = &mut self.e;
        Ok(Some(match node.op {
            Op::Input | Op::AllGather { .. } => return Ok(None),
            // The host cuts an input as it uploads it, as for Gemma 3's two sets of angles.
            Op::Slice { x, .. } if is_own_input(x) => return Ok(None),
            Op::Embed { ids, ref table, .. } => {
                if graph.node(ids).stage != node.stage {
                    return Err(self.e.refuse("it looks up ids of an earlier stage"));
                }
                let bytes = e.checkpoint.encoding(table)?.bytes();
                e.catalogue.add_table(table, table.outputs() * table.inputs() * bytes);
                return Ok(None);
            }
            Op::Linear { .. } if is_left_to_glu => return Ok(None),
            Op::Linear { x, ref matrix } => {
                let mut x = e.any(x);
                // In bf16 a logit of 20 is a multiple of an eighth, which shows in every logprob.
                if self.logits.contains(&value) && self.readers[value.index()] == 1 {
                    x = e.cast(x, Type::Half(Half::F16));
                }
                let (input, outputs) = (Input { x, routing: None }, self.layout(value));
                let y = self.products.linear(
                    &mut self.e,
                    input,
                    vec![vec![matrix.clone()]],
                    outputs,
                )?;
                adapters::adapt(&mut self.e, [x, y], matrix)
            }
            Op::HeadLinear { x, ref heads } => products::head_linear(e, x, heads)?,
            Op::Norm { x, ref norm } => self.norm(x, norm)?,
            Op::SplitNorm { x, ref norm, ref own, is_copy } => {
                self.split_norm([value, x], norm, (own, is_copy))?
            }
            Op::Add { a, b } => self.add(value, [a, b]),
            Op::Activate { x, activation } => {
                let x = e.any(x);
                let out = e.like(x);
                e.launch(activation.into(), &[x.slot], out)
            }
            Op::Gate { gate, x, activation } => self.gate(gate, x, activation),
            Op::Glu { gate, up, activation } => match self.projections(value) {
                Some((x, pair)) => {
                    let input = Input { x: self.e.any(x), routing: None };
                    self.products.gated(&mut self.e, input, &[pair], activation)?
                }
                None => {
                    let gate = self.e.any(gate);
                    let up = self.e.laid_out(up, gate.columns);
                    products::glu(&mut self.e, gate, up, activation)
                }
            },
            Op::Scale { x, factor } => {
                let x = e.any(x);
                e.multiply(x, &[factor])
            }
            Op::Slice { x, run, ref taken } => self.slice([value, x], run, taken),
            Op::Rope { x, angles, head } => self.rope([value, x, angles], head),
            Op::PagedAttention { q, k, v, attention, .. } => {
                self.paged_attention(value, [q, k, v], attention)?
            }
            Op::LatentAttention { inputs, attention, .. } => {
                match self.calibration.latents.remove(&value) {
                    Some(scales) => self.int8_latents(inputs, attention, &scales),
                    None => self.latent_attention(inputs, attention)?,
                }
            }
            Op::Indexer { q, k, weights, indexer, .. } => self.indexer([q, k, weights], indexer)?,
            Op::SegmentAttention { q, k, v, heads, segments } => {
                self.segment_attention([q, k, v], heads, segments)?
            }
            Op::Convolution { x, ref kernel, .. } => self.convolution(value, x, kernel)?,
            Op::GatedDelta { q, k, v, a, b, ref rule, .. } => {
                self.gated_delta([q, k, v, a, b], rule)?
            }
            Op::Gather { x, rows: picked } => {
                let (x, picked) = (e.any(x), e.feed(picked, Source::Indices(picked), 1, Type::I32));
                let out = e.place(rows, x.columns);
                e.launch(Operation::Gather { axis: 0 }, &[x.slot, picked], out)
            }
            Op::Scatter { x, rows, source, mode } => {
                let x = e.any(x);
                let (source, out) = (e.laid_out(source, x.columns), e.like(x));
                e.emit(Action::Scatter { rows, mode }, &[x.slot, source.slot], &[out.slot]);
                out
            }
            Op::Join { x } => {
                let x = e.any(x);
                let columns = x.columns.repeat(node.shape.width / x.columns.width());
                Placed { slot: Slot { rows, width: columns.padded(), ..x.slot }, columns }
            }
            Op::Experts { x, logits, ref experts } => {
                let operands = [e.any(x), e.any(logits)];
                self.products.experts(e, value, operands, experts)?
            }
            Op::Redistribute { x, .. } => self.redistribute(value, x),
            Op::AllReduce { x } => {
                let x = e.laid_out(x, Columns::plain(node.shape.width));
                let out = e.like(x);
                e.emit(Action::AllReduce, &[x.slot], &[out.slot]);
                out
            }
            Op::Sample { logits } => {
                let ((x, from), e) = (self.gathered(logits, node), &mut self.e);
                let (half, zero) = (x.ty, e.catalogue.add_constant(x.ty, &[0; 2]));
                let best = [Type::I64, half].map(|ty| e.slot(rows, MOST_CANDIDATES, ty));
                let writes = [best[0], best[1], e.slot(rows, x.width, half)];
                e.emit(Action::Sample { value, from, zero }, &[x], &writes);
                return Ok(None);
            }
        }))
    }

    /// The layout to give `value`, where any would do.
    fn layout(&self, value: Value) -> Columns {
        let plain = Columns::plain(self.e.graph.node(value).shape.width);
        self.wanted.get(&value).copied().unwrap_or(plain)
    }

    /// Adds a tensor to the cache, and gives its number.
    fn store(&mut self, store: Store) -> usize {
        self.stores.push(store);
        self.stores.len() - 1
    }

    /// The input, the gate and the up projection of `glu`, if nothing else reads those two and
    /// no adapter changes them.
    fn projections(&self, glu: Value) -> Option<(Value, [&'a Matrix; 2])> {
        let graph = self.e.graph;
        let Op::Glu { gate, up, .. } = graph.node(glu).op else { return None };
        let projection = |value: Value| match &graph.node(value).op {
            Op::Linear { x, matrix }
                if self.readers[value.index()] == 1 && graph.adapter_rank(matrix).is_none() =>
            {
                Some((*x, matrix))
            }
            _ => None,
        };
        let ((x, gate), (same, up)) = (projection(gate)?, projection(up)?);
        (x == same).then_some((x, [gate, up]))
    }

    fn is_left_to_glu(&self, linear: Value) -> bool {
        let mut later = self.e.graph.nodes().skip(linear.index() + 1);
        let reader = later.find(|(_, node)| node.op.operands().contains(&linear));
        reader.is_some_and(|(reader, _)| self.projections(reader).is_some())
    }

    /// This rank's columns of `value`, which `reader` needs on the host.
    fn gathered(&mut self, value: Value, reader: &'a Node) -> (Slot, Gathering) {
        let (node, width) = (self.e.graph.node(value), self.e.graph.node(value).shape.width);
        (self.e.name, self.e.stage) = (&reader.name, reader.stage);
        let (x, own) = match &node.op {
            Op::AllGather { x, own } => (*x, own.clone()),
            _ => (value, 0..width),
        };
        let x = self.e.laid_out(x, Columns::plain(own.len()));
        (x.slot, Gathering { columns: x.columns, own, width })
    }
}

/// Follows the operands of attention back to their products, so that those pad the heads.
fn wanted_layouts(graph: &Graph) -> HashMap<Value, Columns> {
    let mut wanted = HashMap::new();
    for (value, node) in graph.nodes().collect::<Vec<_>>().into_iter().rev() {
        let mut want =
            |qkv: [Value; 3], layouts: [Columns; 3]| wanted.extend(qkv.into_iter().zip(layouts));
        match node.op {
            Op::PagedAttention { q, k, v, attention, .. } => {
                want([q, k, v], attention::layouts(attention.heads))
            }
            Op::SegmentAttention { q, k, v, heads, .. } => {
                want([q, k, v], attention::layouts(heads))
            }
            Op::GatedDelta { q, k, v, ref rule, .. } => {
                want([q, k, v], recurrent::layouts(rule.heads))
            }
            Op::Rope { x, .. } | Op::Norm { x, .. } | Op::Convolution { x, .. } => {
                wanted.extend(wanted.get(&value).map(|&columns| (x, columns)));
            }
            _ => {}
        }
    }
    wanted
}

/// This rank's part of all the logits that a token or an expert is chosen by.
fn logits(graph: &Graph) -> HashSet<Value> {
    let read = graph.nodes().filter_map(|(_, node)| match node.op {
        Op::Sample { logits } | Op::Experts { logits, .. } => Some(logits),
        _ => None,
    });
    read.map(|it| if let Op::AllGather { x, .. } = graph.node(it).op { x } else { it }).collect()
}
