//! A loaded program: for each step, finds or builds its graph, feeds it and runs it.

mod feed;
mod graphs;
mod state_feed;
mod swap;

use std::collections::HashMap;
use std::time::Instant;

use jumar_cpu::Sampler;
use jumar_graph::{
    BlockCopy, BlockId, ByPool, Cache, CachePool, Data, Error, Graph, Kind, LowRank, Node, Op,
    Profile, Program, Result, Step, Value, Work,
};

use self::feed::Feeder;
use self::graphs::{Built, Graphs};
use self::state_feed::StateFeeder;
use self::swap::Swap;
use crate::blueprint::Blueprint;
use crate::ffi::Session;
use crate::form::{Form, Member, bucket};
use crate::lower::{Errand, Layout, Stop};
use crate::net::Area;
use crate::recurrence::Recurrence;
use crate::weights::Tables;
use crate::{Ggml, cache};

/// More threads than this would only wait for memory while they sample.
const SAMPLING_THREADS: usize = 8;

pub struct Machine {
    blueprint: Blueprint,
    session: Session,
    graphs: Graphs,
    tables: Tables,
    cache: Cache,
    swap: Swap,
    /// For each graph, its index inputs over the whole pass, and the latest rows of its outputs.
    indices: Vec<HashMap<Value, Vec<u32>>>,
    outputs: Vec<HashMap<Value, Vec<f32>>>,
    /// The feeds of a step, as they are sent.
    staged: Vec<u32>,
    /// Rows that are on the host for a collective, for sampling or for an audit.
    visiting: Vec<f32>,
    /// One for each graph that samples.
    samplers: Vec<Option<Sampler>>,
    profile: Option<Profile>,
    lost: Option<Error>,
}

/// What a machine keeps on the host for `graph`.
pub fn host_bytes(backend: &Ggml, graph: &Graph) -> usize {
    let bytes = |node: &Node, whole: bool| {
        let (rows, extent) = (node.shape.rows, graph.extents()[node.shape.rows.dim.index()]);
        4 * node.shape.width * rows.times * if whole { extent.most } else { extent.slice }
    };
    let indices = graph.inputs().filter(|(_, node)| node.shape.kind == Kind::Index);
    let outputs = graph.outputs().iter().map(|&value| bytes(graph.node(value), false));
    let visiting = graph.nodes().map(|(_, node)| bytes(node, false)).max().unwrap_or(0);
    let sampler =
        sampler_size(backend, graph).map_or(0, |(threads, width)| Sampler::bytes(threads, width));
    indices.map(|(_, node)| bytes(node, true)).chain(outputs).sum::<usize>() + visiting + sampler
}

/// The threads and the vocabulary of the sampler that `graph` needs, if it needs one.
fn sampler_size(backend: &Ggml, graph: &Graph) -> Option<(usize, usize)> {
    Some((backend.threads.min(SAMPLING_THREADS), graph.node(graph.sampled_logits()?).shape.width))
}

impl Machine {
    pub fn new(
        blueprint: Blueprint,
        session: Session,
        tables: Tables,
        cache: Cache,
    ) -> Result<Self> {
        let count = blueprint.layouts.len();
        let sampler = |layout: &Layout| {
            let size = sampler_size(&blueprint.backend, &layout.graph);
            size.map(|(threads, vocabulary)| Sampler::new(threads, vocabulary)).transpose()
        };
        Ok(Self {
            samplers: blueprint.layouts.iter().map(sampler).collect::<Result<_>>()?,
            swap: Swap::new(cache, blueprint.cache_tensors()),
            blueprint,
            session,
            graphs: Graphs::default(),
            tables,
            cache,
            indices: vec![HashMap::new(); count],
            outputs: vec![HashMap::new(); count],
            staged: Vec::new(),
            visiting: Vec::new(),
            profile: None,
            lost: None,
        })
    }

    fn step(&mut self, step: &Step) -> Result<()> {
        let layout = &self.blueprint.layouts[step.graph];
        step.check(&layout.graph, self.cache)?;
        let indices = &mut self.indices[step.graph];
        keep_indices(&layout.graph, step, indices);

        let extents = step.spans.iter().zip(layout.graph.extents());
        let units = extents.map(|(span, extent)| bucket(span.len()).min(extent.slice)).collect();
        let stepwise = step.audit || self.profile.is_some();
        let has_adapters = !step.adapters.is_empty();
        let mut form = Form { stage: step.stage, units, stepwise, has_adapters, ..Form::default() };
        let stage = layout.stages[step.stage];
        let members = ByPool::from_fn(|pool| {
            stage.attention[pool].map_or_else(Vec::new, |attention| {
                let members = members(layout, step, indices, attention.window);
                form.group(attention, layout.choices.method, members)
            })
        });
        let (rows, mut runs) = (stage.recurrent_rows.map_or(0, |it| form.rows(it)), Vec::new());
        if rows > 0 {
            (form.recurrence, runs) = Recurrence::of(step.sequences, layout.rule(step.stage), rows);
        }
        let (cache, cache_rows) = (self.cache, cache::rows(self.cache));
        let built =
            self.graphs.get(&self.blueprint, &mut self.session, (step.graph, &form), cache_rows)?;

        let states = StateFeeder {
            sequences: step.sequences,
            form: &form.recurrence,
            runs: &runs,
            slots: cache_rows.state,
            rows,
            heads: stage.delta,
        };
        let (graph, tables, form, members) = (&layout.graph, &self.tables, &form, &members);
        let feeder = Feeder { graph, step, form, members, indices, tables, cache, states };
        self.staged.resize(built.script.words(), 0);
        for (feed, words) in &built.script.feeds {
            feeder.fill(*feed, &mut self.staged[words.clone()]);
        }
        if !self.staged.is_empty() {
            self.session.write(Area::Inputs.at(0), bytemuck::cast_slice(&self.staged));
        }
        self.perform(step, &built)?;
        self.check_chunks(step)
    }

    /// A mask only adds to the scores, so a token that is not finite spoils the earlier ones of its
    /// chunk too. The step must then fail, or the prefix cache would hand those to other requests.
    fn check_chunks(&mut self, step: &Step) -> Result<()> {
        let layout = &self.blueprint.layouts[step.graph];
        let Some(sentinel) = layout.sentinel else { return Ok(()) };
        let (node, slot, mut end) = (layout.graph.node(sentinel), layout.slot(sentinel), 0);
        self.visiting.resize(node.shape.width, 0.0);
        for rows in step.sequences.iter().map(|sequence| sequence.positions.len()) {
            end += rows;
            if rows > 1 {
                let last = slot.area.at(slot.offset + 4 * node.shape.width * (end - 1));
                self.session.read(last, bytemuck::cast_slice_mut(&mut self.visiting));
                if !self.visiting.iter().all(|x| x.is_finite()) {
                    let error = Error::at(&node.name, "its result is not finite");
                    // An audit finds the first node at fault, but one rank cannot run it alone.
                    let can_audit = !step.audit && step.peers.is_none();
                    let first = can_audit.then(|| self.step(&Step { audit: true, ..*step }).err());
                    return Err(first.flatten().unwrap_or(error));
                }
            }
        }
        Ok(())
    }

    /// Runs the parts of a graph, doing the host's work between them, and fetches the outputs.
    fn perform(&mut self, step: &Step, built: &Built) -> Result<()> {
        self.outputs[step.graph].values_mut().for_each(Vec::clear);
        for (part, &stop) in built.script.stops.iter().enumerate() {
            let began = Instant::now();
            self.session.run(&built.runnable, part)?;
            match (stop.errand, &self.blueprint.layouts[step.graph].graph.node(stop.value).op) {
                (Errand::ShareSquares, _) => self.share_squares(step, stop)?,
                (Errand::Visit, &Op::Sample { logits }) => self.sample(step, logits, stop),
                (Errand::Visit, _) => self.visit(step, stop)?,
            }
            if let Some(profile) = &mut self.profile {
                let node = self.blueprint.layouts[step.graph].graph.node(stop.value);
                profile.add(&node.name, node.op.name(), 1, work(node, step, began));
            }
        }
        self.session.run(&built.runnable, built.script.stops.len())?;

        let (graph, outputs) =
            (&self.blueprint.layouts[step.graph].graph, &mut self.outputs[step.graph]);
        for &(value, spot) in &built.script.outputs {
            let rows = outputs.entry(value).or_default();
            rows.resize(elements(graph.node(value), step), 0.0);
            self.session.read(spot, bytemuck::cast_slice_mut(rows));
        }
        Ok(())
    }

    /// Samples on the host, because ggml has no ops for it that every device can run.
    fn sample(&mut self, step: &Step, logits: Value, Stop { value, spot, .. }: Stop) {
        let graph = &self.blueprint.layouts[step.graph].graph;
        // Logits that the ranks have gathered are on the host already.
        if !matches!(graph.node(logits).op, Op::AllGather { .. }) {
            self.visiting.resize(elements(graph.node(logits), step), 0.0);
            self.session.read(spot, bytemuck::cast_slice_mut(&mut self.visiting));
        }
        let out = self.outputs[step.graph].entry(value).or_default();
        out.resize(elements(graph.node(value), step), 0.0);
        let sampler = self.samplers[step.graph].as_mut().expect("the graph samples");
        sampler.sample(&self.visiting, step.sampling, out);
    }

    /// Replaces this rank's sums of squares with the factors that normalise the whole rows.
    fn share_squares(&mut self, step: &Step, Stop { value, spot, .. }: Stop) -> Result<()> {
        let (node, sums) =
            (self.blueprint.layouts[step.graph].graph.node(value), &mut self.visiting);
        let Op::SplitNorm { norm, is_copy, .. } = &node.op else { unreachable!("it is a norm") };
        sums.clear();
        sums.resize(node.shape.rows.within(step.spans).len(), 0.0);
        if !is_copy {
            self.session.read(spot, bytemuck::cast_slice_mut(sums));
        }
        step.peers(&node.name)?.all_reduce(sums)?;
        for sum in sums.iter_mut() {
            *sum = (*sum / norm.width as f32 + norm.epsilon).sqrt().recip();
        }
        self.session.write(spot, bytemuck::cast_slice(sums));
        Ok(())
    }

    /// Brings a node's rows to the host, if they are to be shared with other ranks or audited.
    fn visit(&mut self, step: &Step, Stop { value, spot, .. }: Stop) -> Result<()> {
        let layout = &self.blueprint.layouts[step.graph];
        let (node, rows, session) =
            (layout.graph.node(value), &mut self.visiting, &mut self.session);
        let is_shared = matches!(node.op, Op::AllReduce { .. } | Op::AllGather { .. });
        if !is_shared && !step.audit {
            return Ok(());
        }
        rows.resize(elements(node, step), 0.0);
        if let Op::AllGather { own, .. } = &node.op {
            let (width, count) = (node.shape.width, rows.len() / node.shape.width);
            session.read(spot, bytemuck::cast_slice_mut(&mut rows[..count * own.len()]));
            // From the last row, so that none is overwritten before it has moved.
            for row in (0..count).rev() {
                rows.copy_within(row * own.len()..(row + 1) * own.len(), row * width + own.start);
            }
            step.peers(&node.name)?.all_gather(rows, width, own.clone())?;
        } else {
            session.read(spot, bytemuck::cast_slice_mut(rows));
            if is_shared {
                step.peers(&node.name)?.all_reduce(rows)?;
            }
        }
        if step.audit && !rows.iter().all(|x| x.is_finite()) {
            return Err(Error::at(&node.name, "its result is not finite"));
        }
        if layout.on_host.contains(&value) {
            self.outputs[step.graph].entry(value).or_default().clone_from(rows);
        } else if is_shared && layout.graph.sampled_logits() != Some(value) {
            session.write(layout.slot(value), bytemuck::cast_slice(rows));
        }
        Ok(())
    }
}

impl Program for Machine {
    fn run(&mut self, step: &Step) -> Result<()> {
        self.is_lost().map_or(Ok(()), Err)?;
        self.step(step)
            .inspect_err(|error| self.lost = self.session.is_lost().then(|| error.clone()))
    }

    fn output(&self, graph: usize, value: Value) -> &[f32] {
        self.outputs[graph].get(&value).map_or(&[], Vec::as_slice)
    }

    fn write_adapter(&mut self, slot: usize, layer: &LowRank) -> Result<()> {
        let Blueprint { layouts, catalogue, .. } = &self.blueprint;
        let slots = layouts.iter().find_map(|layout| layout.graph.adapters());
        catalogue.write_adapter(&mut self.session, (slots, slot), layer)
    }

    fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<()> {
        self.cache.check_copies(copies)?;
        self.swap.copy(&mut self.session, copies);
        Ok(())
    }

    fn block_format(&mut self) -> Result<String> {
        let Ggml { device, quantize, float, .. } = &self.blueprint.backend;
        let graphs = Graph::fingerprint(self.blueprint.layouts.iter().map(|it| &it.graph));
        let choices = Vec::from_iter(self.blueprint.layouts.iter().map(|it| it.choices));
        let (kind, model, version) = (device.kind, &device.model, device.library_version());
        Ok(format!(
            "ggml {version:?} {kind:?} {model} {quantize:?} {float:?} {choices:?} {graphs:x}"
        ))
    }

    fn export_block(&mut self, pool: CachePool, block: BlockId, out: &mut Vec<u8>) -> Result<()> {
        self.cache.check_block(pool, block)?;
        self.swap.export(&mut self.session, pool, block, out);
        Ok(())
    }

    fn import_block(&mut self, pool: CachePool, block: BlockId, bytes: &[u8]) -> Result<()> {
        self.cache.check_block(pool, block)?;
        self.swap.import(&mut self.session, pool, block, bytes)
    }

    fn is_lost(&mut self) -> Option<Error> {
        self.lost.clone()
    }

    fn profile(&mut self) -> Profile {
        self.profile.replace(Profile::default()).unwrap_or_default()
    }
}

/// Keeps the inputs that are indices, which later stages may need too.
fn keep_indices(graph: &Graph, step: &Step, kept: &mut HashMap<Value, Vec<u32>>) {
    for ((value, node), data) in graph.inputs_of(step.stage).zip(step.inputs) {
        if let Data::Indices(data) = data {
            let (rows, width) = (node.shape.rows, node.shape.width);
            let whole = graph.extents()[rows.dim.index()].most * rows.times * width;
            let all = kept.entry(value).or_insert_with(|| vec![0; whole]);
            all[rows.within(step.spans).start * width..][..data.len()].copy_from_slice(data);
        }
    }
}

/// The step's sequences, or its runs of rows that are in one segment.
fn members(
    layout: &Layout,
    step: &Step,
    indices: &HashMap<Value, Vec<u32>>,
    window: Option<usize>,
) -> Vec<Member> {
    let mut end = 0;
    let mut member = |rows: usize, keys: usize, source: usize| {
        end += rows;
        Member { rows: end - rows..end, keys, source }
    };
    let mut nodes = layout.graph.nodes().map(|(_, node)| node);
    match nodes.find(|node| node.stage == step.stage) {
        Some(Node { op: Op::SegmentAttention { segments, .. }, shape, .. }) => {
            let rows = &indices[segments].as_chunks::<2>().0[shape.rows.within(step.spans)];
            let runs = rows.chunk_by(|a, b| a == b).map(|run| (run.len(), run[0]));
            runs.map(|(rows, [start, end])| {
                member(rows, (end - start).max(1) as usize, start as usize)
            })
            .collect()
        }
        _ => (step.sequences.iter().enumerate())
            .map(|(index, each)| {
                let first = (each.positions.start + 1).saturating_sub(window.unwrap_or(usize::MAX));
                member(each.positions.len(), each.positions.end - first, index)
            })
            .collect(),
    }
}

fn elements(node: &Node, step: &Step) -> usize {
    node.shape.rows.within(step.spans).len() * node.shape.width
}

/// Only products are counted. What a device reads is its own affair.
fn work(node: &Node, step: &Step, began: Instant) -> Work {
    let per_element = match &node.op {
        Op::Linear { matrix, .. } => matrix.inputs(),
        Op::Experts { experts, .. } => 3 * experts.chosen * experts.held[0].gate.outputs(),
        _ => 0,
    };
    let products = (per_element * elements(node, step)) as u64;
    Work { time: began.elapsed(), products, ..Work::default() }
}
