//! Gemma 3: five local layers, with a sliding window and a RoPE of their own, to each global one.
//! Each half of a layer has a norm after it as well as before, and every gain is 1 plus its weight.

use jumar_graph::{Activation, Attention, Heads, Projection, Qkv, Result, Scope, Value};
use serde_json::json;

use crate::checkpoint::Weights;
use crate::config::{self, Angles, Architecture, TextConfig};
use crate::json::Json;
use crate::mlp::Mlp;
use crate::rope::{Conventions, Rope};

#[derive(Debug)]
struct Gemma3 {
    heads: Heads,
    /// Multiplies the scores. It need not follow from the size of a head.
    scale: f64,
    biased: bool,
    windows: Vec<Option<usize>>,
    mlp: Mlp,
    epsilon: f32,
}

pub fn read(json: &Json, weights: &Weights) -> Result<TextConfig> {
    // The models that can see publish only the keys that differ from these.
    let json = &json.clone().with_defaults(json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131_072, "tie_word_embeddings": true,
    }));
    json.absent("attn_logit_softcapping")?;
    json.absent("final_logit_softcapping")?;
    json.only("use_bidirectional_attention", false)?;
    if json.is_null("sliding_window") {
        return Err(json.error("sliding_window", "it is null, but the local layers need one"));
    }
    let (heads, period) = (config::heads(json)?, json.size_or("sliding_window_pattern", 6)?);
    let gemma = Gemma3 {
        heads,
        scale: f64::from(json.positive_or("query_pre_attn_scalar", 256.0)?).sqrt().recip(),
        biased: json.or("attention_bias", false)?,
        windows: config::windows(json, |layer| !(layer + 1).is_multiple_of(period))?,
        mlp: Mlp::read_as(json, "hidden_activation", Activation::GeluTanh, false)?,
        epsilon: json.positive_or("rms_norm_eps", 1e-6)?,
    };

    let rope = |config: &Json, kind, theta| {
        let conventions = Conventions { theta: Some(theta), ..Conventions::default() };
        Rope::read_from(
            config,
            json.section("rope_parameters").section(kind),
            heads.size,
            conventions,
        )
    };
    let global = rope(json, "full_attention", 1e6)?;
    // The config's own base and scaling are for the global layers alone.
    let local_theta = json.positive_or("rope_local_base_freq", 1e4)?;
    let local =
        rope(&json.without(&["rope_theta", "rope_scaling"]), "sliding_attention", local_theta)?;
    Ok(TextConfig { local_rope: Some(local), ..TextConfig::read(json, weights, global, gemma)? })
}

impl Gemma3 {
    fn attention(
        &self,
        g: &Scope,
        x: Value,
        angles: Value,
        window: Option<usize>,
    ) -> Result<Value> {
        let heads @ Heads { query, kv, size } = self.heads;
        let project =
            |name, x, width| g.at(name).linear(x, Projection::to(width).biased(self.biased));
        let q = project("q_proj", x, query * size)?;
        let k = project("k_proj", x, kv * size)?;
        let v = project("v_proj", x, kv * size)?;
        let q = g.rope(g.at("q_norm").zero_centered_norm(q, size, self.epsilon)?, angles)?;
        let k = g.rope(g.at("k_norm").zero_centered_norm(k, size, self.epsilon)?, angles)?;
        let mixed = g.paged_attention(
            Qkv { q, k, v },
            Attention { scale: self.scale, window, ..heads.into() },
        )?;
        project("o_proj", mixed, g.width(x))
    }
}

impl Architecture for Gemma3 {
    fn embedded(&self, g: &Scope, x: Value) -> Result<Value> {
        g.scale(x, (g.width(x) as f32).sqrt())
    }

    fn token_mixer(&self, g: &Scope, layer: usize, x: Value, angles: Angles) -> Result<Value> {
        let window = self.windows[layer];
        let angles = if window.is_some() { angles.local } else { angles.global };
        let normed = self.norm(&g.at("input_layernorm"), x)?;
        let update = self.attention(&g.at("self_attn"), normed, angles, window)?;
        g.add(x, self.norm(&g.at("post_attention_layernorm"), update)?)
    }

    fn feed_forward(&self, g: &Scope, _layer: usize, x: Value) -> Result<Value> {
        let normed = self.norm(&g.at("pre_feedforward_layernorm"), x)?;
        let update = self.mlp.gated(&g.at("mlp"), normed)?;
        g.add(x, self.norm(&g.at("post_feedforward_layernorm"), update)?)
    }

    fn norm(&self, g: &Scope, x: Value) -> Result<Value> {
        g.zero_centered_norm(x, g.width(x), self.epsilon)
    }
}
