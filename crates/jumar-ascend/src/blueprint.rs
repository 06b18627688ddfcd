//! Compiled graphs, and the memory that they will take on the chip and on the host.

use std::collections::{BTreeMap, BTreeSet};

use jumar_graph::{
    Bits, Cache, Checkpoint, Compiled, DeviceFootprint, Error, Float, Footprint, Graph, Op,
    Program, Result,
};

use crate::backend::Ascend;
use crate::device::STAGING_BYTES;
use crate::form::Form;
use crate::half::Half;
use crate::lower::{Action, Instruction, Routine};
use crate::program::{self, Machine};
use crate::weights::{Catalogue, Kernel, loading_bytes};

const MIB: usize = 1 << 20;
/// ATB's context, the kernels' code, whole pages, and room for a workspace that was underestimated.
const RESERVE: usize = 640 * MIB;
/// The vendor's libraries on the host. ATB's context alone takes 384 MiB there.
const LIBRARIES: usize = 1024 * MIB;
/// HCCL's buffer, unless `HCCL_BUFFSIZE` says otherwise. A communicator takes two.
const HCCL_BUFFER_MIB: usize = 200;
/// The most outputs whose weights a product with float inputs widens at once.
const WIDENED_OUTPUTS: usize = 15_360;

pub struct Blueprint {
    backend: Ascend,
    routines: Vec<Routine>,
    catalogue: Catalogue,
    /// How many quantized layers run in each way.
    widths: BTreeMap<&'static str, usize>,
    /// The most that the scales of a layer take on the host while it loads.
    scale_bytes: usize,
}

impl Blueprint {
    pub fn new(backend: &Ascend, graphs: &[Graph], checkpoint: &dyn Checkpoint) -> Result<Self> {
        let mut catalogue = Catalogue::default();
        let routines =
            graphs.iter().map(|graph| Routine::new(backend, graph, checkpoint, &mut catalogue));
        let routines = routines.collect::<Result<_>>()?;
        let (asked, mut widths) =
            (Bits::of_matrices(graphs, |_| backend.quantize), BTreeMap::new());
        let mut scale_bytes = 0;
        for linear in &catalogue.linears {
            for matrix in linear.members.iter().flatten() {
                let encoding = checkpoint.encoding(matrix)?;
                scale_bytes = scale_bytes.max(linear.scale_bytes() + encoding.affine_bytes(matrix));
                let note = linear.kernel.note(encoding, asked.get(matrix).copied());
                note.into_iter().for_each(|note| *widths.entry(note).or_default() += 1);
            }
        }
        Ok(Self { backend: backend.clone(), routines, catalogue, widths, scale_bytes })
    }

    /// The most that one launch is expected to ask for. Only the chip's libraries can say exactly,
    /// and a plan must be possible without them. These are bounds on what they have been seen to ask.
    fn workspace(&self) -> usize {
        let launch = |graph: &Graph, Instruction { action, reads, writes, .. }: &Instruction| {
            let is_whole = matches!(action, Action::SegmentAttention { .. });
            // Kernels for NZ convert their operands and results in the workspace.
            let operands: usize =
                reads.iter().chain(writes).map(|slot| slot.most_bytes(graph, is_whole)).sum();
            match action {
                Action::PagedAttention { .. } | Action::LatentAttention { .. }
                    if !self.backend.chip.family.is_nz() =>
                {
                    reads[0].width << 16
                }
                Action::Int8Latents { .. } => 64 * MIB,
                // The 910B widens the weights there, so many outputs at a time.
                &(Action::Linear(number) | Action::ExpertLinear(number))
                    if matches!(
                        self.catalogue.linears[number].kernel,
                        Kernel::WeightOnly { .. }
                    ) && !self.backend.chip.family.is_nz() =>
                {
                    let widened = 2 * writes[0].width.min(WIDENED_OUTPUTS) * reads[0].width;
                    widened.max(64 * MIB) + operands
                }
                Action::SegmentAttention { .. } if !self.backend.chip.family.is_nz() => 224 * MIB,
                Action::SegmentAttention { .. } => operands,
                _ => 2 * operands,
            }
        };
        let launches = self.routines.iter().flat_map(|routine| {
            routine.stages.iter().flatten().map(|instruction| launch(&routine.graph, instruction))
        });
        // The operators that work in scratch memory may copy their operands out of it.
        32 * MIB
            + launches.fold(program::scratch_bytes(&self.backend, &self.routines, None), usize::max)
    }

    /// What a communicator takes, if one will be made.
    fn hccl_bytes(&self) -> usize {
        let mut nodes = self.routines.iter().flat_map(|routine| routine.graph.nodes());
        let is_shared = nodes.any(|(_, node)| matches!(node.op, Op::AllReduce { .. }));
        let buffer = std::env::var("HCCL_BUFFSIZE").ok().and_then(|mib| mib.parse::<u16>().ok());
        let bytes = 2 * buffer.map_or(HCCL_BUFFER_MIB, usize::from) * MIB;
        if is_shared && self.backend.uses(Form::Hccl) { bytes } else { 0 }
    }

    /// What has become of the layers that were calibrated for an int8 cache.
    fn cache_notes(&self) -> impl Iterator<Item = String> {
        let (mut counts, chip) = (BTreeMap::<_, usize>::new(), &self.backend.chip.name);
        for note in self.routines.iter().flat_map(|routine| &routine.notes) {
            *counts.entry(note).or_default() += 1;
        }
        counts.into_iter().map(move |(how, count)| format!("On an {chip}, {count} {how}."))
    }

    fn notes(&self) -> Vec<String> {
        let (backend, chip) = (&self.backend, &self.backend.chip);
        let mib = |bytes: usize| format!("{} MiB", bytes.div_ceil(MIB));
        let hccl = Some(self.hccl_bytes()).filter(|&bytes| bytes > 0);
        let mut notes = vec![format!(
            "Working memory on an {} includes {} of workspace{} and {} in reserve.",
            chip.name,
            mib(self.workspace()),
            hccl.map_or(String::new(), |bytes| format!(", {} for HCCL", mib(bytes))),
            mib(RESERVE),
        )];
        if backend.float == Float::Bf16 && backend.half() == Half::F16 {
            notes.push(format!("An {} has no bf16, so the model runs in f16.", chip.name));
        }
        notes.extend(
            self.widths.iter().map(|(how, count)| format!("On an {}, {count} {how}.", chip.name)),
        );
        notes.extend(self.cache_notes());
        if let Some(most) = program::largest_cache(&self.routines).filter(|&it| it < chip.free) {
            let most = mib(most as usize);
            notes.push(format!("Attention in int8 cannot address a cache of more than {most}."));
        }
        if chip.is_assumed {
            let free = mib(chip.free as usize);
            notes.push(format!("No card was asked: each chip is taken to have {free} free, which --chip-memory changes."));
        }
        let avoided: BTreeSet<_> = backend.avoided.iter().map(Form::to_string).collect();
        notes.extend(
            avoided.iter().map(|instead| format!("After the trial of this chip, {instead}.")),
        );
        notes
    }
}

impl Compiled for Blueprint {
    fn footprint(&self) -> Footprint {
        let (backend, chip) = (&self.backend, &self.backend.chip);
        let arenas = program::activation_bytes(&self.routines)
            + program::scratch_bytes(&self.backend, &self.routines, None);
        let paging = program::paging_bytes(&self.routines);
        let share = backend.memory_share.map(|share| (chip.total as f64 * share) as u64);
        let cache_bytes = program::cache_bytes(&self.routines);
        let (weights, working) = (
            self.catalogue.bytes as u64,
            (arenas + paging + self.workspace() + self.hccl_bytes() + RESERVE) as u64,
        );
        let usable = program::largest_cache(&self.routines).map(|cache| weights + working + cache);
        let device = DeviceFootprint {
            name: chip.to_string(),
            weights,
            working,
            cache_bytes,
            limit: [Some(chip.free), share, usable].into_iter().flatten().min(),
            ..DeviceFootprint::default()
        };
        let on_host = |routine| program::host_bytes(routine, backend.threads) as u64;
        Footprint {
            weights: self.catalogue.host_bytes() as u64,
            scratch: (LIBRARIES
                + STAGING_BYTES
                + loading_bytes(backend.threads, self.scale_bytes)
                + paging) as u64,
            activations: self.routines.iter().map(on_host).collect(),
            swap_bytes: cache_bytes,
            block_multiple: program::largest_page(&self.routines),
            devices: vec![device],
            notes: self.notes(),
            warm_up: true,
            ..Footprint::default()
        }
    }

    fn load(
        self: Box<Self>,
        checkpoint: &dyn Checkpoint,
        cache: Cache,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Program>> {
        if self.backend.chip.is_assumed {
            return Err(Error::at("--chip", "it is only for `jumar plan`"));
        }
        if self.backend.observer.is_none() {
            self.cache_notes().for_each(|note| tracing::info!("{note}"));
        }
        // A trial starts with none, so that growing the workspace is tried too.
        let workspace = if self.backend.observer.is_some() { 0 } else { self.workspace() };
        let Self { backend, routines, catalogue, .. } = *self;
        let parts = program::Parts { backend, routines, catalogue, workspace };
        Ok(Box::new(Machine::load(parts, checkpoint, cache, progress)?))
    }
}
