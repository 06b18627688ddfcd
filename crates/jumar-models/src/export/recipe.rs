//! Which layers are quantized, and how their inputs are smoothed.
//!
//! One scale for a token's whole row suits it badly if a few channels dwarf the rest. Smoothing, as
//! in SmoothQuant, divides such a channel where it is made, in a norm's gain or in a row of
//! weights, and multiplies the columns that read it. In exact arithmetic the model is unchanged.

use std::collections::{BTreeSet, HashMap, HashSet};

use jumar_graph::{Attention, Bits, Graph, Matrix, Op, Result, Value};

use super::calibration::{Calibration, is_glu};
use super::for_each_row;
use crate::{Model, Tensor, Weights};

/// How much of the inputs' unevenness moves into the weights. On SmolLM2, the projections of
/// attention and the gates do best near 0.65, and `down_proj` near 0.5.
const STRENGTH: f32 = 0.6;
/// No channel is scaled by more than this either way, which keeps f16 tensors within their range.
const LARGEST_FACTOR: f32 = 32.0;

/// The layers that are quantized. Neither choice includes the few MLPs that make massive activations.
/// Their gates sit on a knife's edge, where rounding turns an ordinary token into an attention sink.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// Every other linear layer of the decoder, apart from the [`Graph::float_matrices`].
    Full,
    /// Those layers without the `down_proj` of dense MLPs, whose outliers move from token to token,
    /// so that smoothing cannot remove them.
    WithoutDownProj,
}

/// What to do with each tensor of a float model.
pub struct Recipe {
    /// The size of a quantized weight.
    pub(super) bits: Bits,
    /// The paths of the decoder's linear layers that are quantized.
    pub(super) quantized: HashSet<String>,
    /// The paths of the decoder's linear layers that stay float.
    pub(super) float: BTreeSet<String>,
    /// By tensor, what each row is divided by. The rows of a vector are its elements.
    divisors: HashMap<String, Vec<f32>>,
    /// By tensor, what each column is multiplied by.
    multipliers: HashMap<String, Vec<f32>>,
    /// The weights of smoothed norms that store their gain less 1.
    zero_centered: HashSet<String>,
}

impl Recipe {
    /// The recipe for a float model. It reads the weights that are to be smoothed.
    pub fn new(
        model: &Model,
        calibration: &Calibration,
        bits: Bits,
        coverage: Coverage,
    ) -> Result<Self> {
        let graph = calibration.graph();
        let mut recipe = Self {
            bits,
            quantized: HashSet::new(),
            float: BTreeSet::new(),
            divisors: HashMap::new(),
            multipliers: HashMap::new(),
            zero_centered: HashSet::new(),
        };
        recipe.float.extend(stay_float(calibration, coverage).map(|matrix| matrix.path.clone()));
        let mut readers = HashMap::<Value, Vec<&Matrix>>::new();
        for (_, node) in graph.nodes() {
            let (x, reading) = match &node.op {
                Op::Linear { x, matrix } => (x, vec![matrix]),
                Op::Experts { x, experts, .. } => {
                    (x, experts.held.iter().flat_map(|expert| [&expert.gate, &expert.up]).collect())
                }
                _ => continue,
            };
            readers.entry(*x).or_default().extend(reading);
            // The format has no short groups.
            let is_cut_evenly = |matrix: &Matrix| {
                bits == Bits::Eight || matrix.stored_columns.is_multiple_of(Bits::GROUP)
            };
            if !node.op.matrices().into_iter().all(is_cut_evenly) {
                recipe
                    .float
                    .extend(node.op.matrices().into_iter().map(|matrix| matrix.path.clone()));
            }
            let paths = node.op.matrices().into_iter().map(|matrix| matrix.path.clone());
            recipe.quantized.extend(paths.filter(|path| !recipe.float.contains(path)));
        }
        for (input, readers) in readers {
            if readers.iter().any(|matrix| recipe.quantized.contains(&matrix.path))
                && let Some(peaks) = calibration.peaks(input)
                && let Some(source) = Source::of(graph, input)
            {
                recipe.smooth(&source, peaks, &readers, &model.weights)?;
            }
        }
        Ok(recipe)
    }

    fn smooth(
        &mut self,
        source: &Source,
        peaks: &[f32],
        readers: &[&Matrix],
        weights: &Weights,
    ) -> Result<()> {
        let mut columns = vec![0f32; peaks.len()];
        for matrix in readers.iter().filter(|matrix| self.quantized.contains(&matrix.path)) {
            for_each_row(weights.need(&format!("{}.weight", matrix.path))?, |_, row| {
                columns.iter_mut().zip(row).for_each(|(peak, w)| *peak = peak.max(w.abs()));
                Ok(())
            })?;
        }
        let mut factors = balance(&source.peaks_by_row(peaks), &source.peaks_by_row(&columns));
        if source.zero_centered {
            let name = format!("{}.weight", source.path);
            round_to_stored_gains(weights.need(&name)?, &mut factors)?;
            self.zero_centered.insert(name);
        }
        let by_channel: Vec<f32> = source.rows.iter().map(|&row| factors[row]).collect();
        for matrix in readers {
            self.multipliers.insert(format!("{}.weight", matrix.path), by_channel.clone());
        }
        for part in ["weight", "bias"] {
            self.divisors.insert(format!("{}.{part}", source.path), factors.clone());
        }
        Ok(())
    }

    /// Whether smoothing changes the tensor.
    pub(super) fn rescales(&self, tensor: &str) -> bool {
        self.divisors.contains_key(tensor) || self.multipliers.contains_key(tensor)
    }

    /// Smooths row `index` of the tensor.
    pub(super) fn rescale(&self, tensor: &str, index: usize, row: &mut [f32]) {
        if let Some(multipliers) = self.multipliers.get(tensor) {
            row.iter_mut().zip(multipliers).for_each(|(w, multiplier)| *w *= multiplier);
        }
        if let Some(divisors) = self.divisors.get(tensor) {
            let (divisor, is_centered) = (divisors[index], self.zero_centered.contains(tensor));
            for w in row {
                *w = if is_centered { (*w + 1.0) / divisor - 1.0 } else { *w / divisor };
            }
        }
    }
}

/// The layer in which the channels of a value can be scaled.
struct Source<'a> {
    path: &'a str,
    /// See [`Norm::zero_centered`](jumar_graph::Norm::zero_centered).
    zero_centered: bool,
    /// The row of that layer that makes each channel. Query heads share those of their KV head.
    rows: Vec<usize>,
}

impl<'a> Source<'a> {
    fn of(graph: &'a Graph, value: Value) -> Option<Self> {
        let (node, channels) = (graph.node(value), 0..graph.node(value).shape.width);
        match node.op {
            Op::Norm { ref norm, .. } => Some(Self {
                path: &norm.path,
                zero_centered: norm.zero_centered,
                rows: channels.map(|at| at % norm.width).collect(),
            }),
            Op::Linear { ref matrix, .. } => {
                Some(Self { path: &matrix.path, zero_centered: false, rows: channels.collect() })
            }
            Op::Glu { up, .. } => Self::of(graph, up),
            Op::PagedAttention { v, attention: Attention { heads, .. }, .. } => {
                let row = |at| at / heads.size / heads.group() * heads.size + at % heads.size;
                Some(Self { rows: channels.map(row).collect(), ..Self::of(graph, v)? })
            }
            _ => None,
        }
    }

    /// For each row, the greatest of `peaks` among the channels that it makes.
    fn peaks_by_row(&self, peaks: &[f32]) -> Vec<f32> {
        let mut by_row = vec![0f32; self.rows.last().map_or(0, |last| last + 1)];
        self.rows.iter().zip(peaks).for_each(|(&row, &peak)| by_row[row] = by_row[row].max(peak));
        by_row
    }
}

/// What to divide each channel by, given its peaks in the inputs and in the weights. The median
/// channel is left as it is.
fn balance(inputs: &[f32], weights: &[f32]) -> Vec<f32> {
    let factor = |(input, weight): (&f32, &f32)| {
        input.max(1e-9).powf(STRENGTH) / weight.max(1e-9).powf(1.0 - STRENGTH)
    };
    let factors: Vec<f32> = inputs.iter().zip(weights).map(factor).collect();
    let median = *factors.clone().select_nth_unstable_by(factors.len() / 2, f32::total_cmp).1;
    factors.iter().map(|x| (x / median).clamp(LARGEST_FACTOR.recip(), LARGEST_FACTOR)).collect()
}

/// A small gain that is stored less 1 keeps few of its bits. So each factor is changed to the one
/// that gives exactly the gain that will be stored.
fn round_to_stored_gains(weight: &Tensor, factors: &mut [f32]) -> Result<()> {
    for_each_row(weight, |index, row| {
        let (float, gain) = (weight.float().expect("it has rows of floats"), row[0] + 1.0);
        let (mut stored, mut bytes) = ([gain / factors[index] - 1.0], [0; 4]);
        float.encode(&stored, &mut bytes);
        float.decode(&bytes, &mut stored);
        let factor = gain / (stored[0] + 1.0);
        factors[index] = if factor.is_normal() { factor } else { 1.0 };
        Ok(())
    })
}

fn stay_float(calibration: &Calibration, coverage: Coverage) -> impl Iterator<Item = &Matrix> {
    let graph = calibration.graph();
    let of_mlps = graph.nodes().flat_map(move |(value, node)| {
        let (down, all) = match &node.op {
            // Other loaders fuse a layer's experts, so all their matrices keep one format.
            Op::Experts { .. } => (Vec::new(), node.op.matrices()),
            Op::Linear { x, matrix } if is_glu(graph, *x) => {
                let gate_and_up = graph.node(*x).op.operands().into_iter();
                let inner = gate_and_up.flat_map(|value| graph.node(value).op.matrices());
                (vec![matrix], inner.chain([matrix]).collect())
            }
            _ => return Vec::new(),
        };
        match coverage {
            _ if calibration.is_massive(value) => all,
            Coverage::WithoutDownProj => down,
            Coverage::Full => Vec::new(),
        }
    });
    graph.float_matrices().chain(of_mlps)
}
