//! Qwen3 MoE's mixture of experts, which stands in for the MLP of some or all layers.

use jumar_graph::{Activation, Mixture, Projection, Result, Scope, Value};

use crate::json::Json;

/// Several times what any model has.
pub const MOST_EXPERTS: usize = 2048;

#[derive(Clone, Debug)]
pub struct Sparse {
    experts: usize,
    mixture: Mixture,
    /// One layer in this many has experts, unless it is among `dense_layers`.
    period: usize,
    dense_layers: Vec<usize>,
}

impl Sparse {
    pub fn read(json: &Json, activation: Activation) -> Result<Self> {
        let key = if json.has("num_local_experts") { "num_local_experts" } else { "num_experts" };
        let experts = json.count(key, MOST_EXPERTS)?;
        let mixture = Mixture {
            width: json.size("moe_intermediate_size")?,
            chosen: json.count("num_experts_per_tok", experts)?,
            normalise: json.or("norm_topk_prob", false)?,
            activation,
        };
        let period = json.size_or("decoder_sparse_step", 1)?;
        Ok(Self { experts, mixture, period, dense_layers: json.or("mlp_only_layers", Vec::new())? })
    }

    pub fn covers(&self, layer: usize) -> bool {
        (layer + 1).is_multiple_of(self.period) && !self.dense_layers.contains(&layer)
    }

    pub fn mix(&self, g: &Scope, x: Value) -> Result<Value> {
        let logits = g.at("gate").linear(x, Projection::to(self.experts))?;
        g.at("experts").experts(x, logits, self.mixture)
    }
}
