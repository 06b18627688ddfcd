//! Compiling: the device is asked about every op, and the memory of each is measured.

use jumar_graph::{AttentionBounds, ByPool, CachePool, Checkpoint, Error, Graph, Result};

use crate::Ggml;
use crate::ffi::Refusal;
use crate::form::{Form, Member, Method};
use crate::lower::{Choices, Layout};
use crate::net::{Area, Net, Origin};
use crate::weights::Catalogue;

pub struct Blueprint {
    pub backend: Ggml,
    pub layouts: Vec<Layout>,
    pub catalogue: Catalogue,
    /// What each graph needs at most.
    needs: Vec<Needs>,
}

/// The areas whose use depends on the step.
#[derive(Clone, Copy, Default)]
pub struct Needs {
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
                match all.survey(&layout, ByPool::from_fn(|_| bounds(graph).context)) {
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
    pub fn shared(&self) -> [(Area, usize); 3] {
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

    pub fn attention_note(&self) -> Option<&'static str> {
        let decoder = self.layouts.iter().find(|layout| !layout.graph.kv_layers().is_empty())?;
        Some(match decoder.choices.method {
            Method::Listed => "flash attention reads the KV cache in place",
            Method::Flash => "flash attention reads each sequence's gathered keys",
            Method::Softmax => "attention is by products and a softmax, without flash attention",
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
    let attentions = CachePool::ALL.map(|pool| layout.attention[stage][pool]).into_iter().flatten();
    let AttentionBounds { context, sequences } = bounds(graph);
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
