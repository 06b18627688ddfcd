//! Compiling: the device is asked about every op, and the memory is added up.

use jumar_graph::{
    ByPool, Cache, CachePool, Checkpoint, Compiled, DeviceFootprint, Error, Footprint, Graph,
    Program, Reach, Result, Setting,
};

use crate::ffi::{Kind, Refusal, Session};
use crate::form::{Form, Member, Method};
use crate::lower::{Choices, Layout};
use crate::machine::Machine;
use crate::net::{Area, Net, Origin};
use crate::weights::Catalogue;
use crate::{Ggml, machine, size};

/// The part of the reserve that does not depend on the model: contexts, kernels, rounding.
const DEVICE_RESERVE: usize = 512 << 20;
/// ggml's code and a driver's, on the host.
const CPU_LIBRARY: usize = 16 << 20;
const DRIVER: usize = 512 << 20;

pub struct Blueprint {
    pub backend: Ggml,
    pub layouts: Vec<Layout>,
    pub catalogue: Catalogue,
    /// What each graph needs at most.
    needs: Vec<Needs>,
}

/// The areas whose use depends on the step.
#[derive(Clone, Copy, Default)]
struct Needs {
    inputs: usize,
    scratch: usize,
}

impl Blueprint {
    pub fn new(backend: &Ggml, graphs: &[Graph], checkpoint: &dyn Checkpoint) -> Result<Self> {
        let (catalogue, backend) = (Catalogue::new(backend, graphs, checkpoint)?, backend.clone());
        let mut all = Self { backend, layouts: Vec::new(), catalogue, needs: Vec::new() };
        for (number, graph) in graphs.iter().enumerate() {
            let choices = match all.backend.device.is_first_910() {
                true => Choices::PLAIN,
                false => Choices::best(!graph.kv_layers().is_empty()),
            };
            let mut layout = Layout::new(number, graph, choices)?;
            let needs = loop {
                match all.survey(&layout, ByPool::from_fn(|_| reach(graph).context)) {
                    Ok(needs) => break needs,
                    Err((net, refusal)) => match layout.choices.without(&net[refusal.tensor]) {
                        Some(others) => layout.choices = others,
                        None => return Err(all.backend.refused(graph, &net, &refusal)),
                    },
                }
            };
            all.layouts.push(layout);
            all.needs.push(needs);
        }
        Ok(all)
    }

    /// Shows the device each stage at its extremes, and measures them.
    fn survey(
        &self,
        layout: &Layout,
        cache_tokens: ByPool<usize>,
    ) -> Result<Needs, (Net, Refusal)> {
        let mut needs = Needs::default();
        for form in (0..layout.graph.stages()).flat_map(|stage| extremes(layout, stage)) {
            let net = layout.lower(&self.catalogue, &form, cache_tokens).net;
            needs.inputs = needs.inputs.max(with_slack(net.need(Area::Inputs)));
            needs.scratch = needs.scratch.max(with_slack(net.need(Area::Scratch)));
            if let Err(refusal) = self.backend.device.accepts(&net) {
                return Err((net, refusal));
            }
        }
        Ok(needs)
    }

    /// The sizes of the areas that the graphs share, since only one runs at a time.
    fn shared(&self) -> [(Area, usize); 3] {
        let most = |sizes: &mut dyn Iterator<Item = usize>| sizes.max().unwrap_or(0);
        [
            (Area::Inputs, most(&mut self.needs.iter().map(|needs| needs.inputs))),
            (Area::Scratch, most(&mut self.needs.iter().map(|needs| needs.scratch))),
            (Area::Values, most(&mut self.layouts.iter().map(|layout| layout.values_bytes))),
        ]
    }

    /// The pool of each tensor of the KV cache, and the bytes of a token in it.
    pub fn pool_rows(&self) -> impl Iterator<Item = (CachePool, usize)> {
        let layers = self.layouts.iter().flat_map(|layout| layout.graph.kv_layers());
        layers.flat_map(|layer| [(layer.pool(), 2 * layer.heads.kv * layer.heads.size); 2])
    }

    fn attention_note(&self) -> Option<&'static str> {
        let decoder = self.layouts.iter().find(|layout| !layout.graph.kv_layers().is_empty())?;
        Some(match decoder.choices.method {
            Method::Listed => "flash attention reads the KV cache in place",
            Method::Flash => "flash attention reads each sequence's gathered keys",
            Method::Softmax => "attention is by products and a softmax, without flash attention",
        })
    }
}

impl Compiled for Blueprint {
    fn footprint(&self) -> Footprint {
        let (Ggml { device, .. }, catalogue) = (&self.backend, &self.catalogue);
        let [(_, inputs), (_, scratch), (_, values)] = self.shared();
        let held = |layout: &Layout| layout.held_bytes;
        let mut cache_bytes = ByPool::default();
        self.pool_rows().for_each(|(pool, row)| cache_bytes[pool] += row as u64);
        let notes = [catalogue.note()].into_iter().chain(self.attention_note().map(String::from));
        let graphs =
            self.layouts.iter().map(|layout| machine::host_bytes(&self.backend, &layout.graph));
        let mut footprint = Footprint {
            weights: catalogue.host_bytes() as u64,
            scratch: (catalogue.loading_bytes(&self.backend) + inputs + machine::GRAPHS_BYTES)
                as u64,
            activations: graphs.map(|bytes| bytes as u64).collect(),
            swap_bytes: cache_bytes,
            block_multiple: 1,
            notes: notes.map(|note| format!("On {}, {note}.", device.name)).collect(),
            warm_up: true,
            ..Footprint::default()
        };
        let working = inputs + scratch + values;
        if device.kind == Kind::Cpu {
            footprint.weights += catalogue.device_bytes() as u64;
            // A product keeps a converted copy of its inputs, which is no larger than they are.
            footprint.scratch += (working + scratch + CPU_LIBRARY) as u64;
            let pairs = footprint.activations.iter_mut().zip(&self.layouts);
            pairs.for_each(|(bytes, layout)| *bytes += held(layout) as u64);
            return Footprint { cache_bytes, ..footprint };
        }
        // Vendors' libraries convert operands and results in memory that they do not report.
        let reserve = DEVICE_RESERVE + scratch + catalogue.largest();
        footprint.scratch += DRIVER as u64;
        footprint.notes.push(format!(
            "On {}, {} is in reserve for workspace that the device does not report.",
            device.name,
            size(reserve)
        ));
        let [free, total] = device.memory();
        footprint.devices.push(DeviceFootprint {
            name: device.to_string(),
            weights: catalogue.device_bytes() as u64,
            working: (working + self.layouts.iter().map(held).sum::<usize>() + reserve) as u64,
            cache_bytes,
            swap_bytes: ByPool::default(),
            limit: Some(free.min((total as f64 * self.backend.memory_share.unwrap_or(1.0)) as u64)),
        });
        footprint
    }

    fn load(
        mut self: Box<Self>,
        checkpoint: &dyn Checkpoint,
        cache: Cache,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Program>> {
        let backend = self.backend.clone();
        let tokens = ByPool::from_fn(|pool| cache.blocks[pool] * cache.block_size);
        if tokens.full.max(tokens.window) >= i32::MAX as usize {
            return Err(Error::of_setting(
                Setting::KvCacheMemoryBytes,
                "ggml cannot number so many tokens",
            ));
        }
        // Only now is the size of the cache known, and a device may limit that of a tensor.
        for layout in self.layouts.iter().filter(|layout| !layout.graph.kv_layers().is_empty()) {
            self.survey(layout, tokens).map_err(|(net, refusal)| {
                let error = backend.refused(&layout.graph, &net, &refusal);
                error.with_advice("lower", Setting::KvCacheMemoryBytes)
            })?;
        }
        // All memory is taken before the long wait for the weights.
        let mut session = Session::new(backend.device, backend.threads, backend.observer)?;
        let held = self.layouts.iter().map(|layout| layout.held_bytes).enumerate();
        let pools = self.pool_rows().map(|(pool, row)| row * (tokens[pool] + 1)).enumerate();
        (self.shared().into_iter())
            .chain(held.map(|(number, bytes)| (Area::Held(number), bytes)))
            .chain(pools.map(|(number, bytes)| (Area::Pool(number), bytes)))
            .try_for_each(|(area, bytes)| session.allocate(area, bytes))?;

        let all = (self.catalogue.device_bytes() + self.catalogue.host_bytes()).max(1);
        let share = self.footprint().weights as f64 / all as f64;
        let progress = |bytes| progress((bytes as f64 * share) as u64);
        let tables = self.catalogue.load(&mut session, checkpoint, backend.threads, &progress)?;
        Ok(Box::new(Machine::new(*self, session, tables, cache)?))
    }
}

impl Ggml {
    /// Names the node, the op and the device.
    pub(crate) fn refused(&self, graph: &Graph, net: &Net, refusal: &Refusal) -> Error {
        let tensor = &net[refusal.tensor];
        let operands = match &tensor.make {
            Origin::Compute(_, operands, _) => &operands[..],
            _ => &[],
        };
        let describe = |&operand| {
            let (ty, shape) = (net[operand].ty, net[operand].shape);
            let axes = shape.iter().rposition(|&size| size > 1).unwrap_or(0);
            format!("{ty} {:?}", &shape[..=axes])
        };
        let operands: Vec<_> = operands.iter().map(describe).collect();
        let node = graph.nodes().nth(tensor.node).map_or("", |(_, node)| &node.name);
        Error::unsupported(
            node,
            format!("{} cannot run {} on {}", self.device, refusal.op, operands.join(", ")),
        )
    }
}

/// A graph that promises nothing is planned for one step's worth, and grows if it must.
fn reach(graph: &Graph) -> Reach {
    let context = graph.extents().first().map_or(1, |extent| extent.most.max(1));
    graph.reach().unwrap_or(Reach { context, sequences: 1 })
}

/// Steps that mix the extremes are padded a little more than any of them.
pub fn with_slack(bytes: usize) -> usize {
    bytes + bytes / 4
}

/// The smallest step of a stage, and the largest: with long chunks, and with many sequences.
fn extremes(layout: &Layout, stage: usize) -> Vec<Form> {
    let graph = &layout.graph;
    let attentions = CachePool::ALL.map(|pool| layout.attention[stage][pool]).into_iter().flatten();
    let Reach { context, sequences } = reach(graph);
    let form = |most_units: usize, decodes: usize| {
        let units = graph.extents().iter().map(|extent| extent.slice.min(most_units)).collect();
        let mut form = Form { stage, units, ..Form::default() };
        for attention in attentions.clone() {
            let (rows, whole) =
                (form.rows(attention.rows), graph.extents()[attention.rows.dim.index()]);
            let longest = if attention.paged { context } else { whole.most * attention.rows.times };
            let (mut members, mut start) = (Vec::new(), 0);
            while start < rows {
                let end = rows.min(start + if members.len() < decodes { 1 } else { longest });
                let seen = attention.window.map_or(longest, |window| window + end - start - 1);
                members.push(Member { rows: start..end, keys: seen.min(longest), source: 0 });
                start = end;
            }
            form.group(attention, layout.choices.method, members);
        }
        form
    };
    let mut forms = vec![form(1, 0), form(usize::MAX, 0)];
    if attentions.clone().any(|attention| attention.paged) {
        forms.extend([form(usize::MAX, sequences), form(sequences, sequences)]);
    }
    forms
}
