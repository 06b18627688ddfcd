//! Runs the vision tower a few slices at a time, and keeps what it makes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use jumar_graph::{Error, Result, Step};
use jumar_models::Role;
use jumar_models::decoder::{self, BODY};
use jumar_models::vision::{Buffers, Cell, View, Vision};

use super::device::{Device, guarded};
use crate::request::{Picture, ProcessedPrompt};

/// Below this many patches, a slice spends its time reading weights.
const LEAST_PATCHES: usize = 64;

/// A view's digest, and the cache salt of the request that shows it. Under another salt it is
/// encoded again, or the time saved would tell one client what another has sent.
pub type Key = ([u8; 32], Option<[u8; 32]>);

/// The pictures that a sequence has still to read.
pub struct PendingPictures {
    pub prompt: Arc<ProcessedPrompt>,
    pub position: usize,
    pub salt: Option<[u8; 32]>,
}

/// One pass runs at a time, for the first sequence that waits for one. Its results go to a cache
/// of fixed size, where they stay for later requests until the room is needed.
pub struct Encoder {
    vision: Arc<dyn Vision>,
    /// The width of each output of the tower.
    widths: Vec<usize>,
    /// Multiplications that the decoder spends on a token.
    token_cost: u64,
    /// Cells that the cache can hold, those of the current pass among them.
    capacity: usize,
    cache: HashMap<Key, Features>,
    clock: u64,
    pass: Option<Pass>,
    buffers: Buffers,
}

struct Features {
    /// For each output of the tower, a row for each cell.
    outputs: Vec<Vec<f32>>,
    cells: usize,
    last_wanted: u64,
}

struct Pass {
    key: Key,
    view: Arc<View>,
    order: Vec<Cell>,
    stage: usize,
    /// Cells of that stage.
    done: usize,
    outputs: Vec<Vec<f32>>,
    /// It has failed once, and is being run again to find the node at fault.
    audit: bool,
}

impl PendingPictures {
    pub fn shows(&self, wanted: Key) -> bool {
        self.pictures().any(|(key, _)| key == wanted)
    }

    fn pictures(&self) -> impl Iterator<Item = (Key, &Picture)> {
        let pictures = self.prompt.pictures_from(self.position).iter();
        pictures.map(|picture| ((picture.view.digest(), self.salt), picture))
    }
}

impl Encoder {
    pub fn new(vision: Arc<dyn Vision>, capacity: usize, device: &Device) -> Self {
        let (token_cost, tower) =
            (device.graphs[Role::Decoder].cost(BODY, 0), &device.graphs[Role::Encoder]);
        let widths = tower.outputs().iter().map(|&value| tower.node(value).shape.width).collect();
        let (cache, buffers) = (HashMap::new(), Buffers::default());
        Self { vision, widths, token_cost, capacity, cache, clock: 0, pass: None, buffers }
    }

    /// The first unread position whose features are not at hand.
    pub fn first_missing(&self, unread: PendingPictures) -> Option<usize> {
        let (_, picture) = unread.pictures().find(|(key, _)| !self.cache.contains_key(key))?;
        Some(picture.tokens.start.max(unread.position))
    }

    pub fn has_work(&self, mut queues: impl Iterator<Item = PendingPictures>) -> bool {
        self.pass.is_some() || queues.any(|unread| self.first_missing(unread).is_some())
    }

    /// Gives `inputs`, whose rows are the unread positions up to `end`, the features that they show.
    pub fn add_features(&self, unread: PendingPictures, end: usize, inputs: &mut decoder::Inputs) {
        inputs.features.resize_with(self.widths.len(), Vec::new);
        for (key, Picture { tokens, .. }) in
            unread.pictures().take_while(|(_, it)| it.tokens.start < end)
        {
            let shown = tokens.start.max(unread.position)..tokens.end.min(end);
            inputs.visual.extend(shown.clone().map(|position| (position - unread.position) as u32));
            // Only tokens whose features are at hand are scheduled.
            let outputs = self.cache[&key].outputs.iter().zip(&self.widths);
            for (input, (output, width)) in inputs.features.iter_mut().zip(outputs) {
                input
                    .extend(&output[(shown.start - tokens.start) * width..][..shown.len() * width]);
            }
        }
    }

    /// A pass goes on for as long as its view is wanted, even by a sequence that has been preempted.
    pub fn keep_pass_if(&mut self, is_wanted: impl FnOnce(Key) -> bool) {
        self.pass.take_if(|pass| !is_wanted(pass.key));
    }

    /// Spends the worth of `tokens` on `queues`: the pictures of each running sequence, the best
    /// sequence first. An error names the view that caused it.
    pub fn work(
        &mut self,
        device: &mut Device,
        tokens: usize,
        queues: &[PendingPictures],
    ) -> Result<(), (Key, Box<Error>)> {
        let mut budget = self.token_cost * tokens as u64;
        while budget > 0 {
            let Some(mut pass) = self.pass.take().or_else(|| self.next_pass(queues)) else { break };
            let key = pass.key;
            let stages = device.graphs[Role::Encoder].stages();
            while budget > 0 && pass.stage < stages {
                let cost = guarded("tower", || self.slice(device, &mut pass, budget))
                    .flatten()
                    .map_err(|error| (key, Box::new(error)))?;
                budget = budget.saturating_sub(cost);
            }
            if pass.stage < stages {
                self.pass = Some(pass);
            } else {
                let (cells, last_wanted) = (pass.view.cells(), self.clock);
                self.cache.insert(key, Features { outputs: pass.outputs, cells, last_wanted });
            }
        }
        Ok(())
    }

    /// A pass for the first picture that is missing, if there is room for its features.
    fn next_pass(&mut self, queues: &[PendingPictures]) -> Option<Pass> {
        self.clock += 1;
        // Features that a running sequence needs next are pinned. Prefilling those tokens unpins
        // them, so there is always room in the end.
        let (mut pinned, mut missing) = (HashSet::new(), None);
        for queue in queues {
            for (key, picture) in queue.pictures() {
                let Some(features) = self.cache.get_mut(&key) else {
                    missing.get_or_insert((key, &picture.view));
                    break;
                };
                features.last_wanted = self.clock;
                pinned.insert(key);
            }
        }
        let (key, view) = missing?;
        let mut used: usize = self.cache.values().map(|features| features.cells).sum();
        while used + view.cells() > self.capacity {
            let spare = self.cache.iter().filter(|(key, _)| !pinned.contains(*key));
            let (&oldest, _) = spare.min_by_key(|(_, features)| features.last_wanted)?;
            used -= self.cache.remove(&oldest)?.cells;
        }
        let outputs = self.widths.iter().map(|width| vec![0.0; view.cells() * width]).collect();
        let (order, view) = (self.vision.order(view), Arc::clone(view));
        Some(Pass { key, view, order, stage: 0, done: 0, outputs, audit: false })
    }

    /// Runs as many cells of the current stage as `budget` pays for. Returns their cost.
    fn slice(&mut self, device: &mut Device, pass: &mut Pass, budget: u64) -> Result<u64> {
        let (tower, patches) = (&device.graphs[Role::Encoder], self.vision.cell_patches());
        let each = tower.cost(pass.stage, pass.order.len() * patches).max(1);
        let affordable = ((budget / each) as usize).max(LEAST_PATCHES.div_ceil(patches));
        let count = affordable.min(tower.extents()[0].slice);
        let span = pass.done..pass.order.len().min(pass.done + count);
        let cells = &pass.order[span.clone()];

        let inputs = match pass.stage {
            0 => self.vision.inputs(&pass.view, cells, &mut self.buffers),
            _ => Vec::new(),
        };
        let (stage, spans, audit) = (pass.stage, std::slice::from_ref(&span), pass.audit);
        device
            .run(Role::Encoder, Step { stage, spans, inputs: &inputs, audit, ..Step::default() })?;

        let (tower, mut finite) = (&device.graphs[Role::Encoder], true);
        for (index, (&value, out)) in tower.outputs().iter().zip(&mut pass.outputs).enumerate() {
            let node = tower.node(value);
            if node.stage == stage {
                let (rows, width) = (device.output(Role::Encoder, index), node.shape.width);
                finite = rows.iter().fold(finite, |finite, x| finite & x.is_finite());
                if !finite && audit {
                    return Err(Error::at(&node.name, "its result is not finite"));
                }
                for (cell, row) in cells.iter().zip(rows.chunks_exact(width)) {
                    out[cell.index * width..][..width].copy_from_slice(row);
                }
            }
        }
        (pass.stage, pass.done) = match span.end {
            _ if !finite => (0, 0),
            end if end == pass.order.len() => (stage + 1, 0),
            end => (stage, end),
        };
        pass.audit |= !finite;
        Ok(each * span.len() as u64)
    }
}
