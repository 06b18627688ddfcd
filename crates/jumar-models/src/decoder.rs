//! The decoder of Llama, Qwen2, Qwen3 and Qwen3 MoE, which the vision-language models use too.
//!
//! It is two graphs. The *body* runs every token of a step and keeps the rows whose logits are
//! wanted. The *head* turns a few of those at a time into logits, so that scoring a long prompt
//! needs no more memory than decoding does.

use std::ops::Range;

use jumar_graph::{Builder, Data, Graph, NormKind, Projection, Qkv, Result, Scatter, Scope, Value};

use crate::TextConfig;

/// What the body reads in a step.
#[derive(Clone, Debug, Default)]
pub struct Inputs {
    /// The token of each row.
    pub tokens: Vec<u32>,
    /// The [`Rope::angles`](crate::Rope::angles) of each row.
    pub angles: Vec<f32>,
    /// The rows to keep.
    pub kept: Vec<u32>,
    /// The rows that stand for part of a picture.
    pub visual: Vec<u32>,
    /// For each output of the tower, its row for each of those. The first replaces the token's
    /// embedding; the others are added after the first layers, one each.
    pub features: Vec<Vec<f32>>,
}

impl Inputs {
    /// The span of each of the body's dimensions.
    pub fn spans(&self) -> [Range<usize>; 3] {
        [0..self.tokens.len(), 0..self.kept.len(), 0..self.visual.len()]
    }

    /// In the order that the body declares them.
    pub fn data(&self) -> Vec<Data<'_>> {
        let (tokens, angles) = (Data::Indices(&self.tokens), Data::Floats(&self.angles));
        let mut data = vec![tokens, angles, Data::Indices(&self.kept), Data::Indices(&self.visual)];
        data.extend(self.features.iter().map(|rows| Data::Floats(rows)));
        data
    }

    /// Empties it, and keeps its memory.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.angles.clear();
        self.kept.clear();
        self.visual.clear();
        self.features.iter_mut().for_each(Vec::clear);
    }
}

/// The body, for steps of up to `tokens` rows, with `features` outputs from a tower.
pub fn body(cfg: &TextConfig, tokens: usize, features: usize) -> Result<Graph> {
    let b = Builder::default();
    let (all, kept, visual) = (b.dim(tokens), b.dim(tokens), b.dim(tokens));
    let g = b.at(cfg.prefix);
    let ids = g.at("tokens").indices(all, 1)?;
    let angles = g.at("angles").floats(all, cfg.heads.size)?;
    let kept = g.at("kept").indices(kept, 1)?;
    let visual_rows = g.at("visual").indices(visual, 1)?;
    let features = (0..features).map(|_| g.at("features").floats(visual, cfg.hidden));
    let mut features = features.collect::<Result<Vec<_>>>()?.into_iter();

    let mut x = g.at("embed_tokens").embed(ids, cfg.vocabulary, cfg.hidden)?;
    for index in 0..cfg.layers {
        let g = g.at("layers").at(index);
        if let Some(features) = features.next() {
            let mode = if index == 0 { Scatter::Replace } else { Scatter::Add };
            x = g.scatter(x, visual_rows, features, mode)?;
        }
        let normed = g.at("input_layernorm").rms_norm(x, cfg.epsilon)?;
        x = g.add(x, attention(&g.at("self_attn"), cfg, normed, angles)?)?;
        if index + 1 == cfg.layers {
            // Every key and value is now in the cache, so the other rows have done their work.
            x = g.gather(x, kept)?;
        }
        let normed = g.at("post_attention_layernorm").rms_norm(x, cfg.epsilon)?;
        let update = match cfg.sparse.as_ref().filter(|sparse| sparse.covers(index)) {
            Some(sparse) => sparse.mix(&g.at("mlp"), normed)?,
            None => cfg.mlp.gated(&g.at("mlp"), normed)?,
        };
        x = g.add(x, update)?;
    }
    let x = g.at("norm").rms_norm(x, cfg.epsilon)?;
    Ok(b.finish(&[x]))
}

/// The head, for up to `rows` of the body's output at once.
pub fn head(cfg: &TextConfig, rows: usize) -> Result<Graph> {
    let b = Builder::default();
    let g = b.at(&cfg.head);
    let logits = g.linear(g.floats(b.dim(rows), cfg.hidden)?, Projection::to(cfg.vocabulary))?;
    Ok(b.finish(&[logits]))
}

fn attention(g: &Scope, cfg: &TextConfig, x: Value, angles: Value) -> Result<Value> {
    let project = |name, heads: usize| {
        g.at(name).linear(x, Projection::to(heads * cfg.heads.size).biased(cfg.qkv_bias))
    };
    let mut q = project("q_proj", cfg.heads.query)?;
    let mut k = project("k_proj", cfg.heads.kv)?;
    let v = project("v_proj", cfg.heads.kv)?;
    if cfg.head_norms {
        q = g.at("q_norm").norm(q, NormKind::Rms, cfg.heads.size, cfg.epsilon)?;
        k = g.at("k_norm").norm(k, NormKind::Rms, cfg.heads.size, cfg.epsilon)?;
    }
    let qkv = Qkv { q: g.rope(q, angles)?, k: g.rope(k, angles)?, v };
    let mixed = g.paged_attention(qkv, cfg.heads)?;
    g.at("o_proj").linear(mixed, Projection::to(cfg.hidden).biased(cfg.output_bias))
}
