//! The decoder's configuration, from either layout of `config.json`.

use jumar_graph::{Activation, Heads, Result};

use crate::experts::Sparse;
use crate::json::Json;
use crate::mlp::Mlp;
use crate::{Family, Rope, Weights};

/// Where checkpoints keep the decoder. The config does not say which it is; the tensors do.
const PREFIXES: [&str; 4] =
    ["model", "model.language_model", "model.text_model", "language_model.model"];

/// Far above any real head, and low enough that a mistyped one costs no time or memory.
pub const MOST_HEAD: usize = 4096;

/// The ways that families' attention layers differ, which no config key tells.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attention {
    /// Biases on all four projections or on none.
    Llama,
    /// Biases on q, k and v, and none on the output.
    Qwen2,
    /// As Llama, with an RMS norm on each head of q and k.
    Qwen3,
}

/// A Llama-like decoder.
#[derive(Clone, Debug)]
pub struct TextConfig {
    /// The width of the residual stream.
    pub hidden: usize,
    /// Rows of the embedding table, which may be more than the tokenizer has.
    pub vocabulary: usize,
    /// The most positions that it was made for.
    pub context: usize,
    /// Its attention heads.
    pub heads: Heads,
    /// Its position embedding.
    pub rope: Rope,
    pub(crate) layers: usize,
    pub(crate) mlp: Mlp,
    pub(crate) sparse: Option<Sparse>,
    pub(crate) epsilon: f32,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) head_norms: bool,
    /// The paths of the decoder and of its output layer.
    pub(crate) prefix: &'static str,
    pub(crate) head: String,
}

impl TextConfig {
    pub(crate) fn read(json: &Json, family: &Family, weights: &Weights) -> Result<Self> {
        let attention = family.attention;
        let (hidden, query) = (json.size("hidden_size")?, json.count("num_attention_heads", 4096)?);
        let kv = json.size_or("num_key_value_heads", query)?;
        if !query.is_multiple_of(kv) {
            let problem = format!("{kv} does not divide the {query} attention heads");
            return Err(json.error("num_key_value_heads", problem));
        }
        let heads = Heads { query, kv, size: json.size_or("head_dim", hidden / query)? };
        if !heads.size.is_multiple_of(2) || !(2..=MOST_HEAD).contains(&heads.size) {
            let problem = format!("{} is not an even number from 2 to {MOST_HEAD}", heads.size);
            return Err(json.error("head_dim", problem));
        }
        json.only("use_sliding_window", false)?;

        let rope = Rope::read(json, heads.size, attention)?;
        let context = json.size("max_position_embeddings")?.max(rope.stretched_context());
        let attention_bias = attention != Attention::Qwen2 && json.or("attention_bias", false)?;
        let mlp_bias = attention == Attention::Llama && json.or("mlp_bias", false)?;
        let mlp = Mlp::read(json, Activation::Silu, mlp_bias)?;

        let prefix = weights.prefix(&PREFIXES, "embed_tokens.weight");
        // A stored head wins even if the config ties it: quantizers rescale their copy.
        let stored = ["lm_head", "language_model.lm_head"];
        let head = match stored.into_iter().find(|head| weights.has(&format!("{head}.weight"))) {
            None if json.or("tie_word_embeddings", false)? => format!("{prefix}.embed_tokens"),
            found => found.unwrap_or(stored[0]).to_owned(),
        };
        Ok(Self {
            hidden,
            vocabulary: json.size("vocab_size")?,
            context,
            heads,
            rope,
            layers: json.layers("num_hidden_layers")?,
            mlp,
            sparse: family.sparse.then(|| Sparse::read(json, mlp.activation)).transpose()?,
            epsilon: json.positive_or("rms_norm_eps", 1e-6)?,
            qkv_bias: attention_bias || attention == Attention::Qwen2,
            output_bias: attention_bias,
            head_norms: attention == Attention::Qwen3,
            prefix,
            head,
        })
    }
}
