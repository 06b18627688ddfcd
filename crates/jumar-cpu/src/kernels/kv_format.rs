//! Chooses how each layer is kept in the KV cache.
//!
//! An int8 key has one scale, so a few large channels would erase the others. A model's weights
//! show which channels those are: `k_norm` has outliers in Qwen3, and the key's bias in Qwen2. So
//! each channel is divided by its expected size as it is stored, and the query is multiplied by it.

use jumar_graph::{Checkpoint, KeySizes, KvLayer, Result};

use super::kv::{Scaling, Tile};

/// A bias uses up a channel's range without telling keys apart, and no scale gives that back. A
/// layer stays at 16 bits if biases would make some head's rounding errors this many times larger.
const MOST_ERROR_FROM_BIASES: f32 = 4.0;
/// No channel is expected to be smaller than this share of the largest in its head.
const SMALLEST_SHARE: f32 = 1e-4;

/// The layout of `layer` and its scaling, in a cache that should be `int8` or not.
pub fn choose(
    layer: &KvLayer,
    int8: bool,
    checkpoint: &dyn Checkpoint,
) -> Result<(Tile, Option<Scaling>)> {
    let tile = |int8| Tile { heads: layer.heads, int8 };
    if !int8 {
        return Ok((tile(false), None));
    }
    if let Some(scales) = checkpoint.read_kv_scales(layer)? {
        return Ok((tile(true), Some(Scaling::Calibrated(scales))));
    }
    let Some(KeySizes { mean, spread }) = checkpoint.estimate_keys(layer)? else {
        return Ok((tile(true), None));
    };
    let mut balanced = Vec::new();
    for (mean, spread) in mean.chunks(layer.heads.size).zip(spread.chunks(layer.heads.size)) {
        let (mean, spread) = (after_rope(mean, layer.turned), after_rope(spread, layer.turned));
        let sizes: Vec<f32> = mean.iter().zip(&spread).map(|(a, b)| a.hypot(*b)).collect();
        let least = sizes.iter().fold(f32::MIN_POSITIVE, |least, x| least.max(x * SMALLEST_SHARE));
        let growth = sizes.iter().zip(&spread).map(|(size, x)| (size / x.max(least)).powi(2));
        let growth = (growth.sum::<f32>() / sizes.len() as f32).sqrt();
        if growth > MOST_ERROR_FROM_BIASES {
            return Ok((tile(false), None));
        }
        balanced.extend(sizes.iter().map(|size| size.max(least)));
    }
    Ok((tile(true), Some(Scaling::Balanced(balanced))))
}

/// RoPE turns each of the first `turned` channels into another, so each gets the size of both. The
/// rest count as their own partners.
fn after_rope(head: &[f32], turned: usize) -> Vec<f32> {
    let partner = |at: usize| if at < turned { (at + turned / 2) % turned } else { at };
    (0..head.len()).map(|at| head[at].hypot(head[partner(at)])).collect()
}
