//! All that an instruction can reach while a step runs.

use std::collections::HashMap;

use bytemuck::{cast_slice, cast_slice_mut};
use jumar_cpu::Sampler;
use jumar_graph::{Data, Error, Graph, Kind, Matrix, Result, Step, Value};

use super::cache::KvCache;
use super::paging::Paging;
use crate::backend::Ascend;
use crate::chip::Chip;
use crate::columns::Columns;
use crate::device::{Communicator, Fault, Region, Stream, Tensor};
use crate::half::Half;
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
    /// Those that the step's layers have needed so far, by their window.
    pub pagings: Vec<(Option<usize>, Paging)>,
    /// Where each expert's rows end, in the latest layer that was routed.
    pub expert_ends: Vec<usize>,
}

pub struct Weights {
    pub catalogue: Catalogue,
    pub memory: Region,
    pub tables: HashMap<Matrix, Table>,
}

/// What is kept of one graph between its steps.
pub struct State {
    arena: Region,
    /// Its inputs of indices over the whole pass, which later stages may need.
    pub indices: HashMap<Value, Vec<u32>>,
    /// The latest rows of its outputs.
    pub outputs: HashMap<Value, Vec<f32>>,
    pub sampler: Option<Sampler>,
}

/// Why an instruction failed.
pub enum Failure {
    Device(Fault),
    NotFinite,
    /// It has a place already.
    Other(Error),
}

pub type Ran<T = ()> = Result<T, Failure>;

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Device(fault)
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
            Self::NotFinite => Error::at(node, format!("its result on {chip} is not finite")),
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
    pub fn new(routine: &Routine, arena: Region, threads: usize) -> Result<Self> {
        let sampler = routine.stages.iter().flatten().find_map(|it| match &it.action {
            Action::Sample { from, .. } => {
                Some(Sampler::new(threads.min(SAMPLING_THREADS), from.width))
            }
            _ => None,
        });
        let (indices, outputs) = Default::default();
        Ok(Self { arena, indices, outputs, sampler: sampler.transpose()? })
    }

    /// Forgets the last step's outputs, and keeps this one's indices.
    pub fn begin(&mut self, graph: &Graph, step: &Step) {
        self.outputs.values_mut().for_each(Vec::clear);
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

impl Run<'_> {
    pub fn half(&self) -> Half {
        self.backend.half()
    }

    /// This step's rows of `slot`.
    pub fn spanned(&self, slot: Slot) -> Tensor<'static> {
        self.routine.arena.spanned(self.state.arena, slot, self.step.spans)
    }

    /// All the rows of `slot`.
    pub fn all(&self, slot: Slot) -> Tensor<'static> {
        self.routine.arena.all(self.state.arena, slot)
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

    /// Waits for the device, and gives the bits of these 16-bit tensors, one after another.
    pub fn download(&mut self, tensors: &[Tensor]) -> Ran<Vec<u16>> {
        // The wait would not end if a rank had left out its part of a sum that is queued here.
        // Meeting the ranks first brings such a rank's error instead.
        if let Some(peers) = self.step.peers.filter(|_| self.communicator.is_some()) {
            peers.all_reduce(&mut [0.0])?;
        }
        let regions = tensors.iter().map(|tensor| tensor.region());
        let mut bits = vec![0; regions.clone().map(Region::bytes).sum::<usize>() / 2];
        self.stream.download(regions, cast_slice_mut(&mut bits))?;
        Ok(bits)
    }

    /// Widens rows laid out as `columns` into `out`, which has no padding.
    pub fn unpack(&self, bits: &[u16], columns: Columns, out: &mut [f32]) {
        let mut filled = 0;
        for run in columns.runs(bits) {
            self.half().decode(run, &mut out[filled..filled + run.len()]);
            filled += run.len();
        }
    }
}
