//! What every decoder has, and what a family must add to that.

use std::fmt::Debug;
use std::sync::Arc;

use jumar_graph::{Error, Heads, Result, Scope, Value};

use crate::checkpoint::Weights;
use crate::families::Bert;
use crate::json::Json;
use crate::rope::Rope;

/// Where checkpoints keep the decoder. The config does not say which it is; the tensors do.
const PREFIXES: [&str; 4] =
    ["model", "model.language_model", "model.text_model", "language_model.model"];

/// Far above any real head, and low enough that a mistyped one costs no time or memory.
pub const MOST_HEAD: usize = 4096;

/// A table of embeddings and a family's layers. A decoder also has a head.
#[derive(Clone, Debug)]
pub struct TextConfig {
    /// The width of the residual stream.
    pub hidden: usize,
    /// Rows of the embedding table, which may be more than the tokenizer has.
    pub vocabulary: usize,
    /// The most positions that it was made for.
    pub context: usize,
    /// Its position embedding.
    pub rope: Rope,
    /// The RoPE of its sliding-window layers, if it differs from `rope`.
    pub(crate) local_rope: Option<Rope>,
    /// How many layers it has.
    pub layers: usize,
    pub(crate) architecture: Layers,
    /// The paths of the decoder and of its output layer.
    pub(crate) prefix: &'static str,
    pub(crate) head: String,
}

/// Which tokens each token sees.
#[derive(Clone, Debug)]
pub(crate) enum Layers {
    Causal(Arc<dyn Architecture>),
    Bidirectional(Bert),
}

/// A family's layers. Each method takes the residual stream, `[tokens, hidden]`, and returns it.
///
/// A `layer` one past the last is the one for multi-token prediction, in a family that has one.
pub(crate) trait Architecture: Debug + Send + Sync {
    /// What is done to the embeddings of tokens before the first layer.
    fn embedded(&self, _g: &Scope, x: Value) -> Result<Value> {
        Ok(x)
    }

    /// The first half of a layer: attention or a recurrent op, with its norms and residual add.
    fn token_mixer(&self, g: &Scope, layer: usize, x: Value, angles: Angles) -> Result<Value>;

    /// The second half of a layer: the MLP or the experts, with its norms and residual add.
    fn feed_forward(&self, g: &Scope, layer: usize, x: Value) -> Result<Value>;

    /// The family's kind of norm, which also follows the last layer.
    fn norm(&self, g: &Scope, x: Value) -> Result<Value>;
}

/// Each row's angles for RoPE.
#[derive(Clone, Copy)]
pub(crate) struct Angles {
    pub global: Value,
    /// For layers with a sliding window. In most families they are the same.
    pub local: Value,
}

impl TextConfig {
    /// Reads the keys that all families share.
    pub(crate) fn read(
        json: &Json,
        weights: &Weights,
        rope: Rope,
        architecture: impl Architecture + 'static,
    ) -> Result<Self> {
        let prefix = weights.prefix(&PREFIXES, "embed_tokens.weight");
        // A stored head wins even if the config ties it: quantizers rescale their copy.
        let stored = ["lm_head", "language_model.lm_head"];
        let is_stored = |head: &&str| {
            ["weight", "qweight", "weight_packed"]
                .iter()
                .any(|it| weights.has(&format!("{head}.{it}")))
        };
        let head = match stored.into_iter().find(is_stored) {
            None if json.or("tie_word_embeddings", false)? => format!("{prefix}.embed_tokens"),
            found => found.unwrap_or(stored[0]).to_owned(),
        };
        Ok(Self {
            hidden: json.size("hidden_size")?,
            vocabulary: json.size("vocab_size")?,
            context: json.size("max_position_embeddings")?.max(rope.stretched_context()),
            rope,
            local_rope: None,
            layers: json.layers("num_hidden_layers")?,
            architecture: Layers::Causal(Arc::new(architecture)),
            prefix,
            head,
        })
    }

    /// Whether each token attends to the whole of its input. Such a model has no KV cache.
    pub fn is_encoder(&self) -> bool {
        matches!(self.architecture, Layers::Bidirectional(_))
    }

    pub(crate) fn decoder(&self) -> Result<&dyn Architecture> {
        match &self.architecture {
            Layers::Causal(layers) => Ok(&**layers),
            Layers::Bidirectional(_) => Err(Error::at("the model", "an encoder cannot generate")),
        }
    }

    /// The angles in a row: those of `rope`, and then those of `local_rope`.
    pub(crate) fn angles(&self) -> usize {
        self.rope.width() + self.local_rope.as_ref().map_or(0, Rope::width)
    }
}

/// The heads of attention.
pub(crate) fn heads(json: &Json) -> Result<Heads> {
    let (hidden, query) = (json.size("hidden_size")?, json.count("num_attention_heads", 4096)?);
    let kv = json.size_or("num_key_value_heads", query)?;
    if !query.is_multiple_of(kv) {
        let problem = format!("{kv} does not divide the {query} attention heads");
        return Err(json.error("num_key_value_heads", problem));
    }
    let size = json.size_or("head_dim", hidden / query)?;
    if !size.is_multiple_of(2) || !(2..=MOST_HEAD).contains(&size) {
        let problem = format!("{size} is not an even number from 2 to {MOST_HEAD}");
        return Err(json.error("head_dim", problem));
    }
    Ok(Heads { query, kv, size })
}

/// For each layer, whether it is of type `kind` and not `full_attention`. If the config does not list
/// their types, the family's `rule` tells.
pub(crate) fn layers_of_type(
    json: &Json,
    kind: &str,
    rule: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    match listed_layers(json, "layer_types", [kind, "full_attention"])? {
        Some(listed) => Ok(listed),
        None => Ok((0..json.layers("num_hidden_layers")?).map(rule).collect()),
    }
}

/// For each layer, whether it is of the first of two `kinds`, if the config lists them under `key`.
pub(crate) fn listed_layers(json: &Json, key: &str, kinds: [&str; 2]) -> Result<Option<Vec<bool>>> {
    let layers = json.layers("num_hidden_layers")?;
    let Some(types) = json.get::<Vec<String>>(key)? else { return Ok(None) };
    if let Some(other) = types.iter().find(|it| !kinds.contains(&it.as_str())) {
        return Err(json.error(key, format!("{other:?} is not supported in this family")));
    }
    if types.len() < layers {
        return Err(json.error(key, format!("it lists {} of {layers} layers", types.len())));
    }
    Ok(Some(types[..layers].iter().map(|it| it == kinds[0]).collect()))
}

/// Each layer's sliding window, if it has one. By default that is those for which `rule` holds.
pub(crate) fn windows(json: &Json, rule: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
    let window =
        Some(json.size_or("sliding_window", 4096)?).filter(|_| !json.is_null("sliding_window"));
    let slides = layers_of_type(json, "sliding_attention", rule)?;
    Ok(slides.into_iter().map(|slides| window.filter(|_| slides)).collect())
}
