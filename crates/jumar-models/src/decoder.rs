//! The frame of every decoder: its inputs, its embeddings and its head, around a family's layers.
//!
//! It is one graph of two stages. The *body* runs every token of a step, and keeps the rows whose
//! logits are wanted. The *head* turns those into tokens, in as many steps as it takes, so that
//! scoring a long prompt needs no more memory than decoding does.

use std::ops::Range;

use jumar_graph::{
    AdapterRows, Builder, Data, Dim, Graph, Projection, Result, Scatter, Scope, Value,
};

use crate::config::{Angles, TextConfig};
use crate::rope::Position;

/// The stage that runs the layers.
pub const BODY: usize = 0;
/// The stage that makes logits. Its one input names the kept rows that a step is to take.
pub const HEAD: usize = 1;

/// The output of the head.
pub const TOKENS: usize = 0;
/// The output of the body, in a graph whose hidden states a prediction layer reads.
pub const HIDDEN: usize = 1;

/// The most that a step covers.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// Rows in the body.
    pub tokens: usize,
    /// Rows in the head.
    pub logit_rows: usize,
    /// The outputs of the tower, if the model has one.
    pub features: usize,
}

/// What the head gives for each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// A sampled token.
    Token,
    /// A sampled token. The body also gives the last hidden state of every row, kept or not.
    TokenAndHidden,
    /// All the logits, for measuring a model's accuracy.
    Logits,
}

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
    /// For a prediction layer, the hidden state before each row's token.
    pub hidden: Vec<f32>,
    /// The rows that take an adapter, among all and among those kept.
    pub adapters: Vec<AdapterRows>,
}

impl Inputs {
    /// Rows of text at these `positions`, of which none is kept.
    pub fn new(
        cfg: &TextConfig,
        tokens: Vec<u32>,
        positions: impl ExactSizeIterator<Item = Position>,
    ) -> Self {
        let mut angles = vec![0.0; positions.len() * cfg.angles()];
        let rows = positions.zip(angles.chunks_exact_mut(cfg.angles()));
        for (position, out) in rows {
            let (global, local) = out.split_at_mut(cfg.rope.width());
            cfg.rope.angles(position, global);
            cfg.local_rope.iter().for_each(|rope| rope.angles(position, local));
        }
        Self { tokens, angles, ..Self::default() }
    }

    /// The span of each dimension in the body.
    pub fn spans(&self) -> [Range<usize>; 4] {
        [0..self.tokens.len(), 0..self.kept.len(), 0..self.visual.len(), 0..0]
    }

    /// The span of each dimension in a step of the head that takes so many of the kept `rows`.
    pub fn head_spans(&self, rows: usize) -> [Range<usize>; 4] {
        [0..0, 0..self.kept.len(), 0..0, 0..rows]
    }

    /// In the order that the body declares them.
    pub fn data(&self) -> Vec<Data<'_>> {
        let (tokens, angles) = (Data::Indices(&self.tokens), Data::Floats(&self.angles));
        let mut data = vec![tokens, angles, Data::Indices(&self.kept), Data::Indices(&self.visual)];
        data.extend(self.features.iter().map(|rows| Data::Floats(rows)));
        data.extend((!self.hidden.is_empty()).then_some(Data::Floats(&self.hidden)));
        data
    }

    /// Adds the rows of `other` after its own.
    pub fn append(&mut self, other: &Self) {
        let first = self.tokens.len() as u32;
        self.tokens.extend(&other.tokens);
        self.angles.extend(&other.angles);
        self.kept.extend(other.kept.iter().map(|row| first + row));
        self.hidden.extend(&other.hidden);
        self.visual.extend(other.visual.iter().map(|row| first + row));
        self.features.resize_with(other.features.len(), Vec::new);
        self.features.iter_mut().zip(&other.features).for_each(|(own, more)| own.extend(more));
    }

    /// Like [`append`](Self::append), for rows that take the adapter in `slot`.
    pub fn append_adapted(&mut self, other: &Self, slot: usize) {
        let before = self.spans();
        self.append(other);
        for (dim, (before, after)) in before.into_iter().zip(self.spans()).enumerate().take(2) {
            let rows = before.end..after.end;
            match self.adapters.iter_mut().rfind(|run| run.dim == dim) {
                _ if rows.is_empty() => {}
                Some(run) if (run.slot, run.rows.end) == (slot, rows.start) => {
                    run.rows.end = rows.end
                }
                _ => self.adapters.push(AdapterRows { slot, dim, rows }),
            }
        }
    }

    /// Keeps only the first `rows`. No later one may stand for part of a picture.
    pub fn truncate(&mut self, rows: usize) {
        self.angles.truncate(rows * self.angles.len() / self.tokens.len());
        self.tokens.truncate(rows);
        self.kept.retain(|&row| (row as usize) < rows);
    }

    /// Empties it, and keeps its memory.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.angles.clear();
        self.kept.clear();
        self.visual.clear();
        self.hidden.clear();
        self.adapters.clear();
        self.features.iter_mut().for_each(Vec::clear);
    }
}

/// The dimensions and inputs that every body begins with, in the order of [`Inputs`].
pub(crate) struct Frame {
    pub rows: Dim,
    pub angles: Angles,
    pub kept: Value,
    ids: Value,
    visual: Dim,
    visual_rows: Value,
}

impl Frame {
    pub fn new(b: &Builder, g: &Scope, cfg: &TextConfig, tokens: usize) -> Result<Self> {
        let (rows, kept, visual) = (b.dim(tokens), b.dim(tokens), b.dim(tokens));
        let ids = g.at("tokens").indices(rows, 1)?;
        let angles = g.at("angles").floats(rows, cfg.angles())?;
        let kept = g.at("kept").indices(kept, 1)?;
        let visual_rows = g.at("visual").indices(visual, 1)?;
        let angles = by_rope(&g.at("angles"), cfg, angles)?;
        Ok(Self { rows, angles, kept, ids, visual, visual_rows })
    }

    /// The embedding of each row's token.
    pub fn embed(&self, table: &Scope, cfg: &TextConfig) -> Result<Value> {
        cfg.decoder()?.embedded(table, table.embed(self.ids, cfg.vocabulary, cfg.hidden)?)
    }
}

/// The decoder's graph.
pub fn graph(cfg: &TextConfig, sizes: Sizes, output: Output) -> Result<Graph> {
    build(Builder::default(), cfg, sizes, output)
}

/// The body of that graph alone, for steps of up to `tokens` rows of text. It gives the kept rows.
pub fn body(cfg: &TextConfig, tokens: usize) -> Result<Graph> {
    let b = Builder::default();
    let frame = Frame::new(&b, &b.at(cfg.prefix), cfg, tokens)?;
    let hidden = layers(&b.at(cfg.prefix), cfg, &frame, 0, Some(frame.kept))?;
    // The head's dimension is empty, and is there so that the same `Inputs` suit both graphs.
    b.dim(0);
    Ok(b.finish(&[hidden]))
}

pub(crate) fn build(b: Builder, cfg: &TextConfig, sizes: Sizes, output: Output) -> Result<Graph> {
    let g = b.at(cfg.prefix);
    let frame = Frame::new(&b, &g, cfg, sizes.tokens)?;
    let head = |kept| head(&b, &cfg.head, cfg, (kept, sizes.logit_rows), output);
    let outputs = if output == Output::TokenAndHidden {
        let all = layers(&g, cfg, &frame, sizes.features, None)?;
        vec![head(g.at("norm").gather(all, frame.kept)?)?, all]
    } else {
        vec![head(layers(&g, cfg, &frame, sizes.features, Some(frame.kept))?)?]
    };
    Ok(b.finish(&outputs))
}

/// The stage that takes up to so many `rows` of those `kept` through the matrix at `path`.
pub(crate) fn head(
    b: &Builder,
    path: &str,
    cfg: &TextConfig,
    (kept, rows): (Value, usize),
    output: Output,
) -> Result<Value> {
    let g = b.at(path);
    let logits = g.linear(g.select(kept, b.dim(rows))?, Projection::to(cfg.vocabulary))?;
    if output == Output::Logits { Ok(logits) } else { g.sample(logits) }
}

/// The last hidden state of the rows that are `wanted`, or of all.
fn layers(
    g: &Scope,
    cfg: &TextConfig,
    frame: &Frame,
    features: usize,
    wanted: Option<Value>,
) -> Result<Value> {
    let features = (0..features).map(|_| g.at("features").floats(frame.visual, cfg.hidden));
    let mut features = features.collect::<Result<Vec<_>>>()?.into_iter();
    let narrow = |g: &Scope, x| wanted.map_or(Ok(x), |rows| g.gather(x, rows));
    let (family, mut x) = (cfg.decoder()?, frame.embed(&g.at("embed_tokens"), cfg)?);
    for index in 0..cfg.layers {
        let g = g.at("layers").at(index);
        if let Some(features) = features.next() {
            let mode = if index == 0 { Scatter::Replace } else { Scatter::Add };
            x = g.scatter(x, frame.visual_rows, features, mode)?;
        }
        x = family.token_mixer(&g, index, x, frame.angles)?;
        if index + 1 == cfg.layers && features.len() == 0 {
            // The cache now has all that it needs of every token, so the other rows are done.
            x = narrow(&g, x)?;
        }
        x = family.feed_forward(&g, index, x)?;
        g.end_layer();
    }
    // A tower may have a tap for every layer, and the last is then added after the last layer.
    if let Some(features) = features.next() {
        x = narrow(g, g.scatter(x, frame.visual_rows, features, Scatter::Add)?)?;
    }
    family.norm(&g.at("norm"), x)
}

fn by_rope(g: &Scope, cfg: &TextConfig, angles: Value) -> Result<Angles> {
    let (global, all) = (cfg.rope.width(), cfg.angles());
    Ok(match cfg.local_rope {
        None => Angles { global: angles, local: angles },
        Some(_) => Angles {
            global: g.slice(angles, all, 0..global)?,
            local: g.slice(angles, all, global..all)?,
        },
    })
}
