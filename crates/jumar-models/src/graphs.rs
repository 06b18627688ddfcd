//! A model's graphs, by the role that each plays in a step.

use std::collections::HashSet;
use std::ops::Index;
use std::panic::resume_unwind;
use std::thread;

use jumar_graph::{AttentionBounds, Checkpoint, Extent, Graph, Matrix, Result};

use crate::decoder::{self, Output, Sizes};
use crate::{Drafter, Model};

/// What a graph is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Takes a step's tokens and returns the next ones; see [`decoder`]. Every model has one,
    /// which in a model that [pools](crate::pooling) returns hidden states.
    Decoder,
    /// Turns a picture into features for the decoder. A model that can see has one: its tower.
    Encoder,
    /// Guesses the next tokens, with the same two stages as the decoder; see [`Drafter`].
    Drafter,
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
pub struct Graphs {
    all: Vec<Graph>,
    roles: Vec<Role>,
}

impl Graphs {
    /// In the order of their roles.
    pub fn all(&self) -> &[Graph] {
        &self.all
    }

    /// The place in [`all`](Self::all) of the graph that plays `role`, and so its number in a step.
    pub fn number(&self, role: Role) -> usize {
        self.roles.iter().position(|&own| own == role).expect("the model has such a graph")
    }

    /// The graph that plays `role`, if the model has one.
    pub fn get(&self, role: Role) -> Option<&Graph> {
        self.roles.contains(&role).then(|| &self[role])
    }

    /// How many rows of features a picture's token has.
    pub fn features(&self) -> usize {
        self.get(Role::Encoder).map_or(0, |encoder| encoder.outputs().len())
    }
}

impl Index<Role> for Graphs {
    type Output = Graph;

    fn index(&self, role: Role) -> &Graph {
        &self.all[self.number(role)]
    }
}

impl Model {
    /// Reads and checks the scales of all its quantized layers, so that damage there does not show
    /// only at the end of a long load. They are at most an eighth of those layers' bytes.
    pub fn check_all_scales(&self, graphs: &Graphs) -> Result<()> {
        /// As many as load the weights on a device.
        const READERS: usize = 4;
        let (nodes, mut seen) = (graphs.all.iter().flat_map(Graph::nodes), HashSet::new());
        let matrices = nodes.flat_map(|(_, node)| node.op.matrices());
        let matrices: Vec<_> = matrices.filter(|it| seen.insert(&it.path)).collect();
        let check = |part: &[&Matrix]| part.iter().try_for_each(|it| self.check_scales(it));
        if !self.weights.is_quantized() {
            // Only a draft model can then have any.
            return check(&matrices);
        }
        thread::scope(|scope| {
            let parts = matrices.chunks(matrices.len().div_ceil(READERS));
            let readers: Vec<_> = parts.map(|part| scope.spawn(move || check(part))).collect();
            readers.into_iter().try_for_each(|it| it.join().unwrap_or_else(|it| resume_unwind(it)))
        })
    }

    /// Builds the graphs that serve it, from its configs alone.
    pub fn graphs(&self, capacity: Capacity) -> Result<Graphs> {
        if let Some(pooling) = &self.pooling {
            let all = vec![pooling.graph(&self.text, capacity)?];
            return Ok(Graphs { all, roles: vec![Role::Decoder] });
        }
        let Capacity { tokens, logit_rows, bounds, patches } = capacity;
        let encoder = self.vision.as_ref().map(|vision| {
            let most = vision.most_cells().min(bounds.context);
            vision.tower(Extent { most, slice: patches.div_ceil(vision.cell_patches()) })
        });
        let encoder = encoder.transpose()?;
        let features = encoder.as_ref().map_or(0, |encoder| encoder.outputs().len());
        let output = match self.drafter {
            Some(Drafter::PredictionLayer(_)) => Output::TokenAndHidden,
            _ => Output::Token,
        };
        let decoder = decoder::graph(&self.text, Sizes { tokens, logit_rows, features }, output)?;
        let drafter = self.drafter.as_ref().map(|it| it.graph(&decoder, capacity)).transpose()?;
        let slots = self.lora.as_ref().map(|lora| lora.base.slots.clone());
        let graphs = [
            (Role::Decoder, Some(decoder.with_bounds(bounds).with_adapters(slots))),
            (Role::Encoder, encoder),
            (Role::Drafter, drafter.map(|graph| graph.with_bounds(bounds))),
        ];
        let (roles, all) = graphs.into_iter().filter_map(|(role, it)| Some((role, it?))).unzip();
        Ok(Graphs { all, roles })
    }
}
