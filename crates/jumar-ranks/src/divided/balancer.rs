//! Puts experts in their slots, counts their rows, and moves them while serving.
//!
//! All ranks count the same steps, so they know when a layer is due. Rank 0 then hands out its
//! counts, and each rank works out the same moves. Weights go from rank to rank as they are packed.

use std::sync::Arc;

use jumar_graph::{
    Axis, Checkpoint, Collective, Error, ExpertLayout, ExpertLoad, Experts, Graph, Phase, Program,
    Rebalancing, Result, Setting, Share, SharedLoad, Step,
};

use super::Divided;
use super::moves::{self, Move};

/// It is called between two steps, so the next one waits for it.
pub type Observer = Arc<dyn Fn(&ExpertLoad, Event) + Send + Sync>;

/// What has just changed an [`ExpertLoad`].
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// A step has been counted.
    Counted(Phase),
    /// A pass of rebalancing has ended.
    Rebalanced,
}

pub struct Balancer {
    /// One for each mixture, if rows are exchanged.
    pub layouts: Vec<ExpertLayout>,
    /// Only rank 0 adds to it.
    pub load: SharedLoad,
    pub steps: usize,
    /// Set if a move failed, after which the ranks may disagree on where an expert is.
    pub lost: Option<Error>,
    share: Share,
    rebalancing: Option<Rebalancing>,
    decode_rows: usize,
    observer: Option<Observer>,
}

impl Balancer {
    pub fn new(settings: &Divided, graphs: &[Graph], checkpoint: &dyn Checkpoint) -> Result<Self> {
        let (share, balancing) = (graphs[0].shared(), &settings.balancing);
        let (groups, map) = (share.mesh.expert_groups, balancing.map.as_deref());
        let refuse = |problem: String| Error::of_setting(Setting::EplbConfig, problem);
        let mixtures = graphs.iter().flat_map(Graph::mixtures).filter(|_| share.mesh.exchanges);
        let (mixtures, least) = (Vec::from_iter(mixtures), graphs[0].mixtures().count());
        // A map may have been made with a prediction layer, or without.
        if let Some(map) =
            map.filter(|it| !(least..=mixtures.len().max(least + 1)).contains(&it.len()))
        {
            let layers = map.len();
            return Err(refuse(format!("the map has {layers} layers, and {least} have experts")));
        }
        let layout = |(layer, experts): (usize, &&Experts)| {
            let count = experts.held.len();
            match map.and_then(|map| map.get(layer)) {
                Some(lists) if lists.len() != groups => Err(refuse(format!(
                    "layer {layer} of the map has {} devices, and the experts are dealt to {groups}",
                    lists.len()
                ))),
                Some(lists) => ExpertLayout::new(lists, count)
                    .map_err(|problem| refuse(format!("layer {layer} of the map {problem}"))),
                None => {
                    ExpertLayout::in_runs(count, groups, balancing.redundant).map_err(|problem| {
                        let is_plain = balancing.redundant == 0;
                        let setting = if is_plain {
                            Setting::EnableExpertParallel
                        } else {
                            Setting::EplbConfig
                        };
                        Error::of_setting(setting, format!("the model {problem}"))
                    })
                }
            }
        };
        let layouts = mixtures.iter().enumerate().map(layout).collect::<Result<Vec<_>>>()?;
        let rebalancing = balancing.rebalancing.filter(|_| !layouts.is_empty());
        if rebalancing.is_some() && share.rank == 0 {
            mixtures.iter().try_for_each(|experts| check_alike(experts, checkpoint))?;
        }
        let load = SharedLoad::default();
        *load.lock() = ExpertLoad::new(layouts.iter().filter(|_| share.rank == 0).cloned());
        let observer = settings.observer.clone().filter(|_| share.rank == 0);
        let decode_rows = settings.decode_rows;
        Ok(Self { layouts, load, steps: 0, lost: None, share, rebalancing, decode_rows, observer })
    }

    /// The memory of an expert that leaves and of one that arrives, in the widest format.
    pub fn bytes(&self, spread: &[Graph]) -> u64 {
        let mixtures =
            spread.iter().flat_map(Graph::mixtures).filter(|_| self.rebalancing.is_some());
        let padded =
            |it: &Experts| (it.held[0].up.inputs() + 128) * (it.held[0].up.outputs() + 128);
        2 * 3 * 4 * mixtures.map(padded).max().unwrap_or(0) as u64
    }

    /// Rebalances a layer, if one is due. A pass takes one in each step, so that no pause is long.
    pub fn before_step(&mut self, program: &mut dyn Program, peers: &dyn Collective) -> Result<()> {
        self.steps += 1;
        let Some((layer, rebalancing)) = self.place_in_round() else { return Ok(()) };
        let Some(layer) = layer.checked_sub(rebalancing.interval) else { return Ok(()) };
        let outcome = self.rebalance(layer, program, &*peers.along(Axis::All));
        self.lost = self.lost.take().or(outcome.clone().err());
        if let Some(observer) = self.observer.as_ref().filter(|_| layer + 1 == self.layouts.len()) {
            observer(&self.load.lock(), Event::Rebalanced);
        }
        outcome
    }

    /// Adds the rows that a step has `dispatched` to each slot of some layers.
    pub fn count(&self, step: &Step, dispatched: impl Iterator<Item = (usize, Vec<u64>)>) {
        if self.share.rank > 0 || self.layouts.is_empty() {
            return;
        }
        let mut rows = step.sequences.iter().map(|it| &it.positions);
        let decodes = rows.all(|rows| rows.start > 0 && rows.len() <= self.decode_rows);
        let phase = if decodes { Phase::Decode } else { Phase::Prefill };
        let is_recent =
            |(at, it): (usize, Rebalancing)| at.saturating_add(it.window) >= it.interval;
        let (is_recent, mut load) =
            (self.place_in_round().is_some_and(is_recent), self.load.lock());
        for (layer, counts) in dispatched {
            let own = &mut load.layers[layer];
            for (slot, (rows, &expert)) in counts.into_iter().zip(own.layout.slots()).enumerate() {
                own.slots[phase as usize][slot] += rows;
                own.experts[expert] += rows;
                own.recent[expert] += if is_recent { rows } else { 0 };
            }
        }
        if (step.graph, step.stage) == (0, 0) {
            load.steps[phase as usize] += 1;
            self.observer.iter().for_each(|observer| observer(&load, Event::Counted(phase)));
        }
    }

    /// The number of the latest step in its round, which is an interval and then a pass.
    fn place_in_round(&self) -> Option<(usize, Rebalancing)> {
        let place =
            |it: Rebalancing| self.steps.saturating_sub(1) % (it.interval + self.layouts.len());
        self.rebalancing.map(|it| (place(it), it))
    }

    fn rebalance(
        &mut self,
        layer: usize,
        program: &mut dyn Program,
        all: &dyn Collective,
    ) -> Result<()> {
        // The other ranks have zeros, so the sum is rank 0's.
        let mut rows = vec![0.0; self.layouts[layer].experts()];
        if let Some(own) = self.load.lock().layers.get_mut(layer) {
            rows.iter_mut()
                .zip(&mut own.recent)
                .for_each(|(rows, it)| *rows = std::mem::take(it) as f32);
        }
        all.all_reduce(&mut rows)?;
        for next in
            moves::plan(&self.layouts[layer], &Vec::from_iter(rows.into_iter().map(f64::from)))
        {
            self.carry(next, layer, program, all)?;
            next.apply(&mut self.layouts[layer]);
            let load = &mut *self.load.lock();
            load.layers.get_mut(layer).into_iter().for_each(|own| next.apply(&mut own.layout));
            load.moves += 1 + u64::from(next.swaps);
        }
        Ok(())
    }

    /// Sends and receives this rank's slice of the experts that move, if it has one of the slots.
    fn carry(
        &self,
        next: Move,
        layer: usize,
        program: &mut dyn Program,
        all: &dyn Collective,
    ) -> Result<()> {
        let (layout, (rank, ranks)) = (&self.layouts[layer], all.place());
        let slices = ranks / layout.groups();
        let (own, other, [gives, takes]) = match rank / slices {
            group if group == layout.group_of(next.from) => {
                (next.from, next.to, [true, next.swaps])
            }
            group if group == layout.group_of(next.to) => (next.to, next.from, [next.swaps, true]),
            _ => return all.all_to_all(&vec![&[][..]; ranks], &mut nothing(ranks)),
        };
        let (slot, mut held) = (own - layout.span(rank / slices).start, Vec::new());
        program.read_expert(layer, slot, &mut held)?;
        let mut arriving = vec![0.0; if takes { held.len() } else { 0 }];
        let partner = layout.group_of(other) * slices + rank % slices;
        let (mut sent, mut received) = (vec![&[][..]; ranks], nothing(ranks));
        (sent[partner], received[partner]) = (if gives { &held[..] } else { &[] }, &mut arriving);
        all.all_to_all(&sent, &mut received)?;
        if takes { program.write_expert(layer, slot, &arriving) } else { Ok(()) }
    }
}

fn nothing<'a>(ranks: usize) -> Vec<&'a mut [f32]> {
    std::iter::repeat_with(Default::default).take(ranks).collect()
}

/// An expert fits another's slot only if both are stored in one format.
fn check_alike(experts: &Experts, checkpoint: &dyn Checkpoint) -> Result<()> {
    for expert in experts.held.iter().skip(1) {
        for (own, first) in expert.all().into_iter().zip(experts.held[0].all()) {
            if checkpoint.encoding(own)? != checkpoint.encoding(first)? {
                let (own, first) = (&own.path, &first.path);
                let problem = format!("experts cannot move, as {own} and {first} differ in format");
                return Err(Error::of_setting(Setting::EplbConfig, problem));
            }
        }
    }
    Ok(())
}
