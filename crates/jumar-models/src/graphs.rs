//! A model's graphs, by the role that each plays in a step.

use std::ops::Index;

use jumar_graph::{AttentionBounds, Extent, Graph, Result};

use crate::Model;
use crate::decoder::{self, Output, Sizes};

/// What a graph is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Takes a step's tokens and returns the next ones; see [`decoder`]. Every model has one.
    Decoder,
    /// Turns a picture into features for the decoder. A model that can see has one: its tower.
    Encoder,
}

/// The most that a step covers.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// Tokens in a step of the decoder.
    pub tokens: usize,
    /// Rows that become logits at once.
    pub logit_rows: usize,
    /// Sequences in a step, and the length of each. No picture is longer than that.
    pub bounds: AttentionBounds,
    /// Patches in a step of the encoder.
    pub patches: usize,
}

/// The graphs of one model. They are compiled together, and share their weights.
#[derive(Clone, Debug)]
pub struct Graphs(Vec<Graph>);

impl Role {
    /// The place of its graph in [`Graphs::all`], and so its number in a step.
    pub fn number(self) -> usize {
        self as usize
    }
}

impl Graphs {
    /// In the order of their roles.
    pub fn all(&self) -> &[Graph] {
        &self.0
    }

    /// The graph that plays `role`, if the model has one.
    pub fn get(&self, role: Role) -> Option<&Graph> {
        self.0.get(role.number())
    }

    /// How many rows of features a picture's token has.
    pub fn features(&self) -> usize {
        self.get(Role::Encoder).map_or(0, |encoder| encoder.outputs().len())
    }
}

impl Index<Role> for Graphs {
    type Output = Graph;

    fn index(&self, role: Role) -> &Graph {
        &self.0[role.number()]
    }
}

impl Model {
    /// Builds the graphs that serve it, from its configs alone.
    pub fn graphs(&self, capacity: Capacity) -> Result<Graphs> {
        let Capacity { tokens, logit_rows, bounds, patches } = capacity;
        let encoder = self.vision.as_ref().map(|vision| {
            let most = vision.most_cells().min(bounds.context);
            vision.tower(Extent { most, slice: patches.div_ceil(vision.cell_patches()) })
        });
        let encoder = encoder.transpose()?;
        let features = encoder.as_ref().map_or(0, |encoder| encoder.outputs().len());
        let decoder =
            decoder::graph(&self.text, Sizes { tokens, logit_rows, features }, Output::Token)?;
        Ok(Graphs([decoder.with_bounds(bounds)].into_iter().chain(encoder).collect()))
    }
}
