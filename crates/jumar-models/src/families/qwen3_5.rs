//! Qwen3.5, and the later releases that keep its `model_type`: three layers of the gated delta rule
//! to each of gated attention. Every gain is 1 plus its weight, but for that inside a delta layer.
//! The larger models have experts, and a shared one under a gate, in place of every MLP.

use jumar_graph::{
    Activation, DeltaHeads, DeltaInputs, Heads, NormKind, Projection, Qkv, Result, Scope, Value,
};
use serde_json::json;

use crate::checkpoint::Weights;
use crate::config::{self, Angles, Architecture, MOST_HEAD, TextConfig};
use crate::experts::Sparse;
use crate::json::Json;
use crate::mlp::Mlp;
use crate::rope::{Conventions, Rope};

const ROPE: Conventions = Conventions {
    theta: None,
    partial: Some(0.25),
    interleaved: true,
    sections: Some([11, 11, 10]),
};

#[derive(Debug)]
pub struct Qwen3_5 {
    /// For each layer, whether it has the delta rule and not attention.
    is_linear: Vec<bool>,
    heads: Heads,
    biased: bool,
    delta: DeltaHeads,
    project: Projector,
    /// The tokens that the convolution covers.
    taps: usize,
    mlp: Mlp,
    sparse: Option<Sparse>,
    epsilon: f32,
}

/// Makes a delta layer's inputs, before the convolution, and the gate `z` of its output.
pub type Project = fn(&Scope, Value, DeltaHeads) -> Result<(DeltaInputs, Value)>;

/// It prints without its address, which differs between processes. Ranks compare their configs as
/// printed.
struct Projector(Project);

impl std::fmt::Debug for Projector {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Projector")
    }
}

pub fn read(json: &Json, weights: &Weights) -> Result<TextConfig> {
    hybrid(json, weights, ROPE, project, None)
}

pub fn read_moe(json: &Json, weights: &Weights) -> Result<TextConfig> {
    // As in transformers, every layer has experts and normalises their probabilities, whatever the
    // config says. So it need not give the width of an MLP.
    let json = &json
        .without(&["decoder_sparse_step", "mlp_only_layers", "norm_topk_prob"])
        .with_defaults(json!({"norm_topk_prob": true, "intermediate_size": 1}));
    hybrid(json, weights, ROPE, project, Some(Sparse::qwen_with_shared(json, Activation::Silu)?))
}

pub fn hybrid(
    json: &Json,
    weights: &Weights,
    rope: Conventions,
    project: Project,
    sparse: Option<Sparse>,
) -> Result<TextConfig> {
    json.only("attn_output_gate", true)?;
    json.only("output_gate_type", "swish").or_else(|_| json.only("output_gate_type", "silu"))?;
    // The convolution takes its activation from this key too, and the op has only the one.
    json.only("hidden_act", "swish").or_else(|_| json.only("hidden_act", "silu"))?;
    let delta = DeltaHeads {
        key: json.count("linear_num_key_heads", 4096)?,
        value: json.count("linear_num_value_heads", 4096)?,
        key_size: json.count("linear_key_head_dim", MOST_HEAD)?,
        value_size: json.count("linear_value_head_dim", MOST_HEAD)?,
    };
    if !delta.value.is_multiple_of(delta.key) {
        let problem = format!("{} does not divide the {} value heads", delta.key, delta.value);
        return Err(json.error("linear_num_key_heads", problem));
    }
    let period = json.size_or("full_attention_interval", 4)?;
    let qwen = Qwen3_5 {
        is_linear: config::layers_of_type(json, "linear_attention", |layer| {
            !(layer + 1).is_multiple_of(period)
        })?,
        heads: config::heads(json)?,
        biased: json.or("attention_bias", false)?,
        delta,
        project: Projector(project),
        taps: json.count("linear_conv_kernel_dim", 64)?,
        mlp: Mlp::read(json, Activation::Silu, false)?,
        sparse,
        epsilon: json.positive_or("rms_norm_eps", 1e-6)?,
    };
    TextConfig::read(json, weights, Rope::read(json, qwen.heads.size, rope)?, qwen)
}

/// One projection holds all of q, then all of k, then all of v.
fn project(g: &Scope, x: Value, heads: DeltaHeads) -> Result<(DeltaInputs, Value)> {
    let (keys, values) = (heads.key * heads.key_size, heads.value * heads.value_size);
    let all = 2 * keys + values;
    let part = |rows| g.at("in_proj_qkv").linear(x, Projection::rows(rows, all));
    let qkv = Qkv { q: part(0..keys)?, k: part(keys..2 * keys)?, v: part(2 * keys..all)? };
    let whole = |name, width| g.at(name).linear(x, Projection::to(width));
    let z = whole("in_proj_z", values)?;
    let (a, b) = (whole("in_proj_a", heads.value)?, whole("in_proj_b", heads.value)?);
    Ok((DeltaInputs { qkv, a, b }, z))
}

impl Qwen3_5 {
    fn gated_delta(&self, g: &Scope, x: Value) -> Result<Value> {
        let (DeltaInputs { qkv: Qkv { q, k, v }, a, b }, z) = (self.project.0)(g, x, self.delta)?;
        // One convolution holds all of q, then all of k, then all of v.
        let (keys, all) = (g.width(k), 2 * g.width(k) + g.width(v));
        let convolve = |u, first| g.at("conv1d").convolution(u, self.taps, first, all);
        let qkv = Qkv { q: convolve(q, 0)?, k: convolve(k, keys)?, v: convolve(v, 2 * keys)? };
        let y = g.gated_delta(DeltaInputs { qkv, a, b }, self.delta)?;
        let y = g.at("norm").norm(y, NormKind::Rms, self.delta.value_size, self.epsilon)?;
        g.at("out_proj").linear(g.glu(Activation::Silu, z, y)?, Projection::to(g.width(x)))
    }

    fn gated_attention(&self, g: &Scope, x: Value, angles: Value) -> Result<Value> {
        let Heads { query, kv, size } = self.heads;
        let project =
            |name, x, width| g.at(name).linear(x, Projection::to(width).biased(self.biased));
        // Each head's query is followed by its gate.
        let gated_q = project("q_proj", x, 2 * query * size)?;
        let (k, v) = (project("k_proj", x, kv * size)?, project("v_proj", x, kv * size)?);
        let q = g.slice(gated_q, 2 * size, 0..size)?;
        let gate = g.slice(gated_q, 2 * size, size..2 * size)?;

        let turn = |norm, x| {
            g.partial_rope(g.at(norm).zero_centered_norm(x, size, self.epsilon)?, angles, size)
        };
        let mixed =
            g.paged_attention(Qkv { q: turn("q_norm", q)?, k: turn("k_norm", k)?, v }, self.heads)?;
        project("o_proj", g.glu(Activation::Sigmoid, gate, mixed)?, g.width(x))
    }
}

impl Architecture for Qwen3_5 {
    fn token_mixer(&self, g: &Scope, layer: usize, x: Value, angles: Angles) -> Result<Value> {
        let normed = self.norm(&g.at("input_layernorm"), x)?;
        let update = match self.is_linear.get(layer) == Some(&true) {
            true => self.gated_delta(&g.at("linear_attn"), normed)?,
            false => self.gated_attention(&g.at("self_attn"), normed, angles.global)?,
        };
        g.add(x, update)
    }

    fn feed_forward(&self, g: &Scope, layer: usize, x: Value) -> Result<Value> {
        let normed = self.norm(&g.at("post_attention_layernorm"), x)?;
        let update = match &self.sparse {
            Some(sparse) => sparse.or_dense(self.mlp, &g.at("mlp"), layer, normed)?,
            None => self.mlp.gated(&g.at("mlp"), normed)?,
        };
        g.add(x, update)
    }

    fn norm(&self, g: &Scope, x: Value) -> Result<Value> {
        g.zero_centered_norm(x, g.width(x), self.epsilon)
    }
}
