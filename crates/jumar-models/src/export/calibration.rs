//! What the float model's activations look like, gathered while it reads a text.

use std::collections::HashMap;

use jumar_graph::{Graph, Op, Result, Value};

use crate::{Model, decoder};

/// An MLP makes massive activations if its output for some token is this many times as long as
/// that for the median token.
const MASSIVE: f32 = 10.0;

/// Statistics of a decoder's activations. With none recorded, nothing is smoothed.
pub struct Calibration {
    graph: Graph,
    /// For the input of each product, the peak of each channel relative to the RMS of its row.
    /// Each token gets a scale of its own, so its overall size does not matter.
    peaks: HashMap<Value, Vec<f32>>,
    /// For the output of each MLP, the RMS of each row.
    sizes: HashMap<Value, Vec<f32>>,
}

impl Calibration {
    /// The tokens that are read at a time. All their activations are held at once.
    pub const WINDOW: usize = 256;

    /// An empty one for `model`.
    pub fn new(model: &Model) -> Result<Self> {
        let graph = decoder::body(&model.text, Self::WINDOW)?;
        let (mut peaks, mut sizes) = (HashMap::new(), HashMap::new());
        for (value, node) in graph.nodes() {
            if let Op::Linear { x, .. } | Op::Experts { x, .. } = node.op {
                peaks.insert(x, Vec::new());
                if matches!(node.op, Op::Experts { .. }) || is_glu(&graph, x) {
                    sizes.insert(value, Vec::new());
                }
            }
        }
        let observed = peaks.keys().chain(sizes.keys()).copied().collect();
        Ok(Self { graph: graph.with_outputs(observed), peaks, sizes })
    }

    /// The decoder's body, whose outputs are the values to [record](Self::record).
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Takes in some rows of one of those values.
    pub fn record(&mut self, value: Value, rows: &[f32]) {
        for row in rows.chunks(self.graph.node(value).shape.width) {
            let rms = (row.iter().map(|x| x * x).sum::<f32>() / row.len() as f32).sqrt();
            if let Some(sizes) = self.sizes.get_mut(&value) {
                sizes.push(rms);
            }
            if let Some(peaks) = self.peaks.get_mut(&value).filter(|_| rms.is_normal()) {
                peaks.resize(row.len(), 0.0);
                peaks.iter_mut().zip(row).for_each(|(peak, x)| *peak = peak.max(x.abs() / rms));
            }
        }
    }

    pub(super) fn peaks(&self, input: Value) -> Option<&[f32]> {
        self.peaks.get(&input).map(Vec::as_slice).filter(|peaks| !peaks.is_empty())
    }

    /// Whether `value` is the output of an MLP that makes massive activations or cancels them.
    pub(super) fn is_massive(&self, value: Value) -> bool {
        let mut sizes = self.sizes.get(&value).cloned().unwrap_or_default();
        sizes.sort_by(f32::total_cmp);
        sizes.last().is_some_and(|&longest| longest > MASSIVE * sizes[sizes.len() / 2])
    }
}

/// Whether `value` is the middle of a gated MLP, and not the gated result of some other layer.
pub fn is_glu(graph: &Graph, value: Value) -> bool {
    matches!(graph.node(value).op, Op::Glu { up, .. } if matches!(graph.node(up).op, Op::Linear { .. }))
}
