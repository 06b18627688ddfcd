//! Compiling: the device is asked about every op, and the memory of each is measured.

use jumar_graph::{AttentionBounds, ByPool, CachePool, Checkpoint, Error, Graph, Result};

use crate::Ggml;
use crate::cache::CacheTensor;
use crate::ffi::Refusal;
use crate::form::{Form, Member, Method};
use crate::lower::{Choices, Layout, Stage};
use crate::net::{Area, Net, Origin};
use crate::recurrence::Recurrence;
use crate::weights::Catalogue;

/// A decoder of 28 layers has a graph of about 700 KiB.
const SMALL_GRAPHS_BYTES: usize = 32 << 20;

pub struct Blueprint {
    pub backend: Ggml,
    pub layouts: Vec<Layout>,
    pub catalogue: Catalogue,
    /// What each graph needs at most.
    needs: Vec<Needs>,
}

/// The memory whose use depends on the step.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    inputs: usize,
    scratch: usize,
    /// The host memory of ggml's graph.
    graph: usize,
}

impl Blueprint {
    pub fn new(backend: &Ggml, graphs: &[Graph], checkpoint: &dyn Checkpoint) -> Result<Self> {
        if let Some((_, node)) =
            graphs.iter().flat_map(Graph::nodes).find(|(_, it)| it.op.exchanges())
        {
            let problem =
                "ggml cannot exchange rows or heads between ranks; the CPU and Ascend can";
            let setting = graphs[0].shared().mesh.exchanging_setting();
            return Err(jumar_graph::Error::unsupported(&node.name, problem)
                .with_advice("leave out", setting));
        }
        let (catalogue, backend) = (Catalogue::new(backend, graphs, checkpoint)?, backend.clone());
        let mut all = Self { backend, layouts: Vec::new(), catalogue, needs: Vec::new() };
        for (number, graph) in graphs.iter().enumerate() {
            let mut layout = Layout::new(number, graph, Choices::best(all.backend.device, graph))?;
            let AttentionBounds { context, sequences } = bounds(graph);
            let cache_rows = ByPool { full: context, window: context, state: sequences };
            let needs = loop {
                match all.survey(&layout, cache_rows) {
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
    pub fn survey(
        &self,
        layout: &Layout,
        cache_rows: ByPool<usize>,
    ) -> Result<Needs, (Net, Refusal)> {
        let mut needs = Needs::default();
        for form in (0..layout.graph.stages()).flat_map(|stage| extremes(layout, stage)) {
            let net = layout.lower(&self.catalogue, &form, cache_rows).net;
            needs.inputs = needs.inputs.max(with_slack(net.need(Area::Inputs)));
            needs.scratch = needs.scratch.max(with_slack(net.need(Area::Scratch)));
            match self.backend.device.accepts(&net) {
                Ok(bytes) => needs.graph = needs.graph.max(with_slack(bytes)),
                Err(refusal) => return Err((net, refusal)),
            }
        }
        Ok(needs)
    }

    /// The sizes of the areas that the graphs share, since only one runs at a time.
    pub fn shared(&self) -> [(Area, usize); 3] {
        let most = |sizes: &mut dyn Iterator<Item = usize>| sizes.max().unwrap_or(0);
        [
            (Area::Inputs, most(&mut self.needs.iter().map(|needs| needs.inputs))),
            (Area::Scratch, most(&mut self.needs.iter().map(|needs| needs.scratch))),
            (Area::Values, most(&mut self.layouts.iter().map(|layout| layout.values_bytes))),
        ]
    }

    /// The host memory of the largest of ggml's graphs.
    pub fn largest_graph(&self) -> usize {
        self.needs.iter().map(|needs| needs.graph).max().unwrap_or(0)
    }

    /// The host memory for the graphs that are kept. The largest of the decoder, the tower and the
    /// drafter all fit beside the small ones, or they would evict each other at every step.
    pub fn kept_graphs(&self) -> usize {
        SMALL_GRAPHS_BYTES + self.needs.iter().map(|needs| needs.graph).sum::<usize>()
    }

    pub fn cache_tensors(&self) -> impl Iterator<Item = CacheTensor> {
        self.layouts.iter().flat_map(|layout| CacheTensor::all(layout.number, &layout.graph))
    }

    /// What a plan says about the ways that were chosen for the decoder.
    pub fn notes(&self) -> impl Iterator<Item = &'static str> {
        let decoder = self.layouts.iter().find(|layout| layout.sentinel.is_some());
        decoder.into_iter().flat_map(|layout| {
            let ByPool { full, window, .. } = layout.stages[0].attention;
            let attention = full.or(window).map(|_| match layout.choices.method {
                Method::Listed => "flash attention reads the KV cache in place",
                Method::Flash => "flash attention reads each sequence's gathered keys",
                Method::Softmax => {
                    "attention is by products and a softmax, without flash attention"
                }
            });
            let indexer = (full.and_then(|attention| attention.indexer))
                .map(|_| "the indexer's choice is a mask, so attention still reads every key");
            let rule = layout.rule(0).map(|rule| match rule.fused {
                true => "the delta rule is ggml's own op",
                false => "the delta rule is by products and a triangular solve",
            });
            [attention, indexer, rule].into_iter().flatten()
        })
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
fn bounds(graph: &Graph) -> AttentionBounds {
    let context = graph.extents().first().map_or(1, |extent| extent.most.max(1));
    graph.bounds().unwrap_or(AttentionBounds { context, sequences: 1 })
}

/// Steps that mix the extremes are padded a little more than any of them.
pub fn with_slack(bytes: usize) -> usize {
    bytes + bytes / 4
}

/// The smallest step of a stage, and the largest: with long chunks, and with many sequences.
fn extremes(layout: &Layout, stage: usize) -> Vec<Form> {
    let graph = &layout.graph;
    let Stage { attention, recurrent_rows, .. } = layout.stages[stage];
    let attentions = CachePool::ALL.map(|pool| attention[pool]).into_iter().flatten();
    let AttentionBounds { context, sequences } = bounds(graph);
    let form = |most_units: usize, decodes: usize| {
        let units = graph.extents().iter().map(|extent| extent.slice.min(most_units)).collect();
        let has_adapters = graph.adapters().is_some();
        let mut form = Form { stage, units, has_adapters, ..Form::default() };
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
        if let Some(rows) = recurrent_rows {
            form.recurrence = Recurrence::largest(decodes, layout.rule(stage), form.rows(rows));
        }
        form
    };
    let mut forms = vec![form(1, 0), form(usize::MAX, 0)];
    if recurrent_rows.is_some() || attentions.clone().any(|attention| attention.paged) {
        forms.extend([form(usize::MAX, sequences), form(sequences, sequences)]);
    }
    forms
}
