//! Runs the vision tower a few slices at a time, and keeps what it makes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use jumar_graph::{Error, Result, Step};
use jumar_models::vision::{Buffers, Cell, View, Vision};

use super::device::{Device, guarded};
use crate::intake::Picture;
use crate::plan::{BODY, TOWER};
use crate::sampling::logits::all_finite;

/// Below this many patches, a slice spends its time reading weights.
const LEAST_PATCHES: usize = 64;

type Digest = [u8; 32];

/// One pass runs at a time, for the first sequence that waits for one. Its results go to a cache
/// of fixed size, where they stay for later requests until the room is needed.
pub struct Encoder {
    vision: Arc<dyn Vision>,
    /// Multiplications that the decoder spends on a token.
    token_cost: u64,
    /// Cells that the cache can hold, those of the current pass among them.
    capacity: usize,
    cache: HashMap<Digest, Features>,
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
    view: Arc<View>,
    order: Vec<Cell>,
    stage: usize,
    /// Cells of that stage.
    done: usize,
    outputs: Vec<Vec<f32>>,
    /// It has failed once, and is being run again to find the node at fault.
    audit: bool,
}

impl Encoder {
    pub fn new(vision: Arc<dyn Vision>, capacity: usize, device: &Device) -> Self {
        let token_cost = device.graphs[BODY].cost(0, 0);
        let (cache, buffers) = (HashMap::new(), Buffers::default());
        Self { vision, token_cost, capacity, cache, clock: 0, pass: None, buffers }
    }

    /// The features of a view, if they are at hand.
    pub fn features(&self, view: &View) -> Option<&[Vec<f32>]> {
        self.cache.get(&view.digest()).map(|features| &features.outputs[..])
    }

    /// Spends the worth of `tokens` on `queues`: the pictures that each running sequence has still
    /// to read, the best sequence first. A pass goes on for as long as its view `is_wanted`, even
    /// by a sequence that has been preempted. An error names the view that caused it.
    pub fn work(
        &mut self,
        device: &mut Device,
        tokens: usize,
        queues: &[&[Picture]],
        is_wanted: impl Fn(Digest) -> bool,
    ) -> Result<(), (Digest, Error)> {
        let mut budget = self.token_cost * tokens as u64;
        while budget > 0 {
            let resumed = self.pass.take().filter(|pass| is_wanted(pass.view.digest()));
            let Some(mut pass) = resumed.or_else(|| self.next_pass(device, queues)) else { break };
            let digest = pass.view.digest();
            let stages = device.graphs[TOWER].stages();
            while budget > 0 && pass.stage < stages {
                let cost = guarded("tower", || self.slice(device, &mut pass, budget))
                    .flatten()
                    .map_err(|error| (digest, error))?;
                budget = budget.saturating_sub(cost);
            }
            if pass.stage < stages {
                self.pass = Some(pass);
            } else {
                let (cells, last_wanted) = (pass.view.cells(), self.clock);
                self.cache.insert(digest, Features { outputs: pass.outputs, cells, last_wanted });
            }
        }
        Ok(())
    }

    /// A pass for the first picture that is missing, if there is room for its features.
    fn next_pass(&mut self, device: &Device, queues: &[&[Picture]]) -> Option<Pass> {
        self.clock += 1;
        // What a sequence can read next is not evicted. Reading it frees it, so room always comes.
        let (mut pinned, mut missing) = (HashSet::new(), None);
        for queue in queues {
            for picture in *queue {
                let Some(features) = self.cache.get_mut(&picture.view.digest()) else {
                    missing.get_or_insert(&picture.view);
                    break;
                };
                features.last_wanted = self.clock;
                pinned.insert(picture.view.digest());
            }
        }
        let view = Arc::clone(missing?);
        let mut used: usize = self.cache.values().map(|features| features.cells).sum();
        while used + view.cells() > self.capacity {
            let spare = self.cache.iter().filter(|(digest, _)| !pinned.contains(*digest));
            let (&oldest, _) = spare.min_by_key(|(_, features)| features.last_wanted)?;
            used -= self.cache.remove(&oldest)?.cells;
        }
        let tower = &device.graphs[TOWER];
        let rows = |&output| vec![0.0; view.cells() * tower.node(output).shape.width];
        let (order, outputs) =
            (self.vision.order(&view), tower.outputs().iter().map(rows).collect());
        Some(Pass { view, order, stage: 0, done: 0, outputs, audit: false })
    }

    /// Runs as many cells of the current stage as `budget` pays for. Returns their cost.
    fn slice(&mut self, device: &mut Device, pass: &mut Pass, budget: u64) -> Result<u64> {
        let (tower, patches) = (&device.graphs[TOWER], self.vision.cell_patches());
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
        device.run(&Step {
            graph: TOWER,
            stage,
            spans,
            inputs: &inputs,
            audit,
            ..Step::default()
        })?;

        let (tower, mut finite) = (&device.graphs[TOWER], true);
        for (index, (&value, out)) in tower.outputs().iter().zip(&mut pass.outputs).enumerate() {
            let node = tower.node(value);
            if node.stage == stage {
                let (rows, width) = (device.output(TOWER, index), node.shape.width);
                finite &= all_finite(rows);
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
