//! What an operator asks of expert load balancing, and the counts that it goes by.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::ExpertLayout;

/// Where experts are put, on a mesh that [exchanges](crate::Mesh::exchanges) rows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Balancing {
    /// The experts of each group of ranks, for each layer that has experts. A later layer, as that of
    /// a drafter, has them in runs.
    pub map: Option<Vec<Vec<Vec<usize>>>>,
    /// The slots that a layer with no map has beyond its experts.
    pub redundant: usize,
    /// Set if experts move while serving.
    pub rebalancing: Option<Rebalancing>,
}

/// When experts move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rebalancing {
    /// The steps from the end of one pass over the layers to the start of the next.
    pub interval: usize,
    /// How many of those steps, at their end, the next pass goes by.
    pub window: usize,
}

/// What a step does, for counts that are kept apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It reads some of a prompt.
    Prefill,
    /// It only decodes.
    Decode,
}

/// The rows that have gone to each expert of a program.
#[derive(Clone, Debug, Default)]
pub struct ExpertLoad {
    /// Each layer that has experts.
    pub layers: Vec<LayerLoad>,
    /// The steps of each [`Phase`].
    pub steps: [u64; 2],
    /// How often a slot has been given another expert.
    pub moves: u64,
}

/// The counts of one layer.
#[derive(Clone, Debug)]
pub struct LayerLoad {
    /// Where its experts are now.
    pub layout: ExpertLayout,
    /// The rows of each expert.
    pub experts: Vec<u64>,
    /// Those that the next rebalancing will go by.
    pub recent: Vec<u64>,
    /// For each [`Phase`], the rows of each slot, whichever experts it has held.
    pub slots: [Vec<u64>; 2],
}

/// An [`ExpertLoad`] that a program adds to while others read it.
#[derive(Clone, Debug, Default)]
pub struct SharedLoad(Arc<Mutex<ExpertLoad>>);

impl ExpertLoad {
    /// No rows yet, for layers with these `layouts`.
    pub fn new(layouts: impl IntoIterator<Item = ExpertLayout>) -> Self {
        let layer = |layout: ExpertLayout| {
            let (experts, slots) = (vec![0; layout.experts()], vec![0; layout.slots().len()]);
            LayerLoad { layout, recent: experts.clone(), experts, slots: [slots.clone(), slots] }
        };
        Self { layers: layouts.into_iter().map(layer).collect(), ..Self::default() }
    }

    /// Forgets every count.
    pub fn clear(&mut self) {
        *self = Self::new(self.layers.drain(..).map(|layer| layer.layout));
    }
}

impl LayerLoad {
    /// The rows that a group of ranks has computed.
    pub fn of_group(&self, group: usize) -> u64 {
        self.slots.iter().flat_map(|slots| &slots[self.layout.span(group)]).sum()
    }
}

impl SharedLoad {
    /// The counts. A step waits while they are held.
    pub fn lock(&self) -> MutexGuard<'_, ExpertLoad> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
