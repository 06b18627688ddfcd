//! Tensors that hold a layer of every expert, which are presented as one tensor for each.

use std::collections::HashMap;

use jumar_graph::Result;

use super::Tensor;
use crate::experts::MOST_EXPERTS;

const GATE_UP: &str = "gate_up_proj";
const DOWN: &str = "down_proj";
/// How the name of such a tensor's FP8 scales ends.
const SCALES: &str = "_scale_inv";

/// The `stored` tensors, with the fused ones replaced by their parts, under their published names.
pub fn unfuse(stored: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let (fused, mut all): (Vec<_>, _) = stored.into_iter().partition(|it| place(it).is_some());
    let shapes: HashMap<_, _> = fused.iter().map(|it| (place(it), &it.shape[..])).collect();
    for (tensor, (path, kind)) in fused.iter().filter_map(|it| Some((it, place(it)?))) {
        // Qwen3-VL was published with inputs first, and transformers 5 saves it with outputs first
        // under the same names. One shape may fit both, but the two together cannot.
        let is_transposed = matches!(
            [GATE_UP, DOWN].map(|kind| shapes.get(&Some((path, kind))).copied()),
            [Some(&[_, hidden, both]), Some(&[_, inner, same])] if (hidden, both) == (same, inner.saturating_mul(2))
        );
        let layers: &[_] = if kind.starts_with(DOWN) { &[DOWN] } else { &["gate_proj", "up_proj"] };
        all.extend(parts(tensor, path, layers, is_transposed)?);
    }
    Ok(all)
}

/// The path of a fused tensor's mixture, and what it is there.
fn place(tensor: &Tensor) -> Option<(&str, &str)> {
    let is_fused =
        |kind: &str| [GATE_UP, DOWN].contains(&kind.strip_suffix(SCALES).unwrap_or(kind));
    tensor.name.rsplit_once(".experts.").filter(|&(_, kind)| is_fused(kind))
}

fn parts(fused: &Tensor, path: &str, layers: &[&str], is_transposed: bool) -> Result<Vec<Tensor>> {
    let (experts, outputs, inputs) = match fused.shape[..] {
        [experts @ 1..=MOST_EXPERTS, inputs, outputs] if is_transposed => {
            (experts, outputs, inputs)
        }
        [experts @ 1..=MOST_EXPERTS, outputs, inputs] if outputs.is_multiple_of(layers.len()) => {
            (experts, outputs, inputs)
        }
        _ => {
            let problem = format!("has shape {:?}, not [experts, outputs, inputs]", fused.shape);
            return Err(fused.error(problem));
        }
    };
    let rows = outputs / layers.len();
    let (between_layers, pitch) =
        if is_transposed { (rows, Some(outputs)) } else { (rows * inputs, None) };
    let suffix = if fused.name.ends_with(SCALES) { SCALES } else { "" };
    let part = |index: usize| {
        let (expert, layer) = (index / layers.len(), index % layers.len());
        let name = format!("{path}.experts.{expert}.{}.weight{suffix}", layers[layer]);
        fused.part(name, expert * outputs * inputs + layer * between_layers, [rows, inputs], pitch)
    };
    Ok((0..experts * layers.len()).map(part).collect())
}
