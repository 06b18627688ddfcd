//! All that an instruction can reach while a step runs.

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use jumar_cpu::Sampler;
use jumar_graph::{
    Data, Dispatch, Error, Graph, Kind, Matrix, Parameter, Result, SequenceRows, Step, Value,
};

use super::cache::KvCache;
use super::overflow::Watch;
use super::paging::Paging;
use crate::backend::Ascend;
use crate::chip::Chip;
use crate::columns::Columns;
use crate::device::{
    Communicator, Fault, Operation, Operator, Region, Stream, Strided, Tensor, Type,
};
use crate::half::{Excess, Half};
use crate::lower::{Action, Routine, Slot};
use crate::weights::{Catalogue, Table};

/// More threads than this would only wait for memory while they sample.
const SAMPLING_THREADS: usize = 8;

pub struct Run<'a> {
    pub step: &'a Step<'a>,
    pub backend: &'a Ascend,
    pub routine: &'a Routine,
    pub weights: &'a Weights,
    pub cache: &'a KvCache,
    /// Without one, sums across ranks go through the host.
    pub communicator: Option<&'a Communicator>,
    pub stream: &'a mut Stream,
    pub state: &'a mut State,
    /// What is left of the memory for block tables and masks.
    pub paging: Region,
    /// Those that the step's layers have needed so far, by the number of their reach.
    pub pagings: HashMap<usize, Paging>,
    /// Memory that an instruction may use until the next one.
    pub scratch: Region,
    /// Where each expert's rows end, in the latest layer that was routed.
    pub expert_ends: Vec<usize>,
    /// The rows that have come to those experts from other ranks, until their results go back.
    pub dispatch: Option<Dispatch<'a>>,
}

pub struct Weights {
    pub catalogue: Catalogue,
    pub memory: Region,
    pub tables: HashMap<Matrix, Table>,
    pub parameters: HashMap<Parameter, Vec<f32>>,
}

/// What is kept of one graph between its steps.
pub struct State {
    arena: Region,
    /// Its inputs of indices over the whole pass, which later stages may need.
    pub indices: HashMap<Value, Vec<u32>>,
    /// The spans of the latest step of each stage.
    pub spans: Vec<Vec<Range<usize>>>,
    /// The latest rows of its outputs.
    pub outputs: HashMap<Value, Vec<f32>>,
    pub sampler: Option<Sampler>,
    pub watch: Watch,
}

/// Why an instruction failed.
pub enum Failure {
    Device(Fault),
    /// A result, which is that of an earlier node if it names one.
    OutOfRange(Excess, Option<String>),
    /// It has a place already.
    Other(Error),
}

pub type Ran<T = ()> = Result<T, Failure>;

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Device(fault)
    }
}

impl From<Excess> for Failure {
    fn from(excess: Excess) -> Self {
        Self::OutOfRange(excess, None)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl Failure {
    /// The error for a failure at `node`.
    pub fn at(self, node: &str, chip: &Chip) -> Error {
        match self {
            // Kernels run after their launches have returned, so a fault is seen only later.
            Self::Device(fault) if fault.is_fatal() => {
                Error::at(node, format!("{chip} was lost at this node or shortly before: {fault}"))
            }
            Self::Device(fault) => Error::at(node, format!("{chip}: {fault}")),
            Self::OutOfRange(excess, earlier) => {
                let problem = match excess {
                    Excess::NotFinite => format!("its result on {chip} is not finite"),
                    Excess::Saturated => format!(
                        "its result overflows f16 on {chip}; this input needs bf16, which only a 910B has"
                    ),
                };
                Error::at(earlier.as_deref().unwrap_or(node), problem)
            }
            Self::Other(error) => error,
        }
    }
}

/// What a program keeps on the host for one graph.
pub fn host_bytes(routine: &Routine, threads: usize) -> usize {
    let graph = &routine.graph;
    let bytes = |value: Value, is_whole: bool| {
        let shape = graph.node(value).shape;
        let extent = graph.extents()[shape.rows.dim.index()];
        4 * shape.width * shape.rows.times * if is_whole { extent.most } else { extent.slice }
    };
    let indices = graph.inputs().filter(|(_, node)| node.shape.kind == Kind::Index);
    let kept = indices.map(|(value, _)| bytes(value, true));
    let outputs = graph.outputs().iter().map(|&value| bytes(value, false));
    // Any value may pass through, padded at 16 bits and then whole at 32.
    let slots = routine.stages.iter().flatten().flat_map(|instruction| &instruction.writes);
    let passing = slots.map(|slot| 3 * slot.most_bytes(graph, false)).max().unwrap_or(0);
    let logits = graph.sampled_logits().map_or(0, |logits| {
        let threads = threads.min(SAMPLING_THREADS);
        bytes(logits, false) + Sampler::bytes(threads, graph.node(logits).shape.width)
    });
    kept.chain(outputs).sum::<usize>() + passing + logits
}

impl State {
    /// The memory that it takes on the device.
    pub fn device_bytes(routine: &Routine) -> usize {
        routine.arena.bytes + Watch::bytes(routine).iter().sum::<usize>()
    }

    pub fn new(routine: &Routine, memory: Region, threads: usize) -> Result<Self> {
        let (start, [extremes, _]) = (routine.arena.bytes, Watch::bytes(routine));
        let (arena, end) = (memory.part(0..start), start + extremes);
        let watch = Watch::new(memory.part(start..end), memory.part(end..memory.bytes()));
        let sampler = routine.stages.iter().flatten().find_map(|it| match &it.action {
            Action::Sample { from, .. } => {
                Some(Sampler::new(threads.min(SAMPLING_THREADS), from.width))
            }
            _ => None,
        });
        let ((indices, outputs), spans) =
            (Default::default(), vec![Vec::new(); routine.stages.len()]);
        Ok(Self { arena, indices, spans, outputs, sampler: sampler.transpose()?, watch })
    }

    /// Forgets the last step's outputs, and keeps this one's spans and indices.
    pub fn begin(&mut self, graph: &Graph, step: &Step) {
        self.outputs.values_mut().for_each(Vec::clear);
        step.spans.clone_into(&mut self.spans[step.stage]);
        for ((value, node), data) in graph.inputs_of(step.stage).zip(step.inputs) {
            if let Data::Indices(data) = data {
                let (rows, width) = (node.shape.rows, node.shape.width);
                let whole = graph.extents()[rows.dim.index()].most * rows.times * width;
                let all = self.indices.entry(value).or_insert_with(|| vec![0; whole]);
                all[rows.within(step.spans).start * width..][..data.len()].copy_from_slice(data);
            }
        }
    }
}

impl<'a> Run<'a> {
    pub fn half(&self) -> Half {
        self.backend.half()
    }

    /// This step's rows of `slot`.
    pub fn spanned(&self, slot: Slot) -> Tensor<'static> {
        match self.state.watch.place(slot) {
            Some(place) => {
                place.tensor(slot.ty, &[slot.rows.within(self.step.spans).len(), slot.width])
            }
            None => self.routine.arena.spanned(self.state.arena, slot, self.step.spans),
        }
    }

    /// All the rows of `slot`.
    pub fn all(&self, slot: Slot) -> Tensor<'static> {
        self.routine.arena.all(self.state.arena, slot)
    }

    /// One of this graph's tensors in the cache.
    pub fn store(&self, store: usize) -> Tensor<'static> {
        self.cache.store(self.step.graph, store)
    }

    /// The sequences that have rows in this step, each with its first.
    pub fn sequences(&self) -> Vec<(usize, &'a SequenceRows<'a>)> {
        let place = |next: &mut usize, it: &'a SequenceRows<'a>| {
            Some((std::mem::replace(next, *next + it.positions.len()), it))
        };
        self.step.sequences.iter().filter(|it| !it.positions.is_empty()).scan(0, place).collect()
    }

    /// This step's rows of an input of indices.
    pub fn indices(&self, value: Value) -> &[u32] {
        let shape = self.routine.graph.node(value).shape;
        let rows = shape.rows.within(self.step.spans);
        self.state
            .indices
            .get(&value)
            .map_or(&[], |all| &all[rows.start * shape.width..rows.end * shape.width])
    }

    pub fn upload<T: bytemuck::Pod>(&mut self, numbers: &[T], to: Tensor) -> Ran {
        Ok(self.stream.upload(cast_slice(numbers), to.region())?)
    }

    /// Uploads `numbers` to the start of `space`.
    pub fn numbers(
        &mut self,
        numbers: impl Iterator<Item = usize>,
        space: &mut Region,
    ) -> Ran<Tensor<'static>> {
        let numbers: Vec<_> = numbers.map(|number| number as i32).collect();
        let tensor = space.take(Type::I32, &[numbers.len()]);
        self.upload(&numbers, tensor).map(|()| tensor)
    }

    pub fn copy(&mut self, from: impl Into<Strided>, to: impl Into<Strided>) -> Ran {
        Ok(self.stream.launch_operator(Operator::Copy { from: from.into(), to: to.into() })?)
    }

    /// Adds `term` to `sum`.
    pub fn add(&mut self, sum: Tensor, term: Tensor) -> Ran {
        Ok(self.stream.launch(Operation::Add, &[sum, term], &[sum])?)
    }

    pub fn multiply(&mut self, a: impl Into<Strided>, b: impl Into<Strided>, out: Tensor) -> Ran {
        Ok(self.stream.launch_operator(Operator::Multiply { a: a.into(), b: b.into(), out })?)
    }

    pub fn matmul(&mut self, a: impl Into<Strided>, b: impl Into<Strided>, out: Tensor) -> Ran {
        Ok(self.stream.launch_operator(Operator::BatchMatmul { a: a.into(), b: b.into(), out })?)
    }

    /// Waits for the device, and gives the bits of these 16-bit tensors, one after another.
    pub fn download(&mut self, tensors: &[Tensor]) -> Ran<Vec<u16>> {
        // The wait would not end if a rank had left out its part of a sum that is queued here.
        // Meeting the ranks first brings such a rank's error instead.
        if let Some(peers) = self.step.peers.filter(|_| self.communicator.is_some()) {
            peers.all_reduce(&mut [0.0])?;
        }
        let extremes = self.state.watch.take_unread();
        let regions = tensors.iter().map(|tensor| tensor.region()).chain([extremes]);
        let mut bits = vec![0; regions.clone().map(Region::bytes).sum::<usize>() / 2];
        self.stream.download(regions, cast_slice_mut(&mut bits))?;
        let extremes = bits.split_off(bits.len() - extremes.bytes() / 2);
        self.state.watch.read(self.stream, &extremes)?;
        Ok(bits)
    }
}

/// Widens rows of `half` that are laid out as `columns` into `out`, which has no padding.
pub fn unpack(bits: &[u16], (half, columns): (Half, Columns), out: &mut [f32]) {
    let mut filled = 0;
    for run in columns.runs(bits) {
        half.decode(run, &mut out[filled..filled + run.len()]);
        filled += run.len();
    }
}
