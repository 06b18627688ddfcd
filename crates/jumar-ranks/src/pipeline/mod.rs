//! Pipeline stages. Each stage is a backend of its own, which may be several ranks, and only its first
//! rank talks to the stages beside it. So a step crosses a cut once, however many ranks there are.

mod ring;
mod station;
#[cfg(test)]
mod tests;

use std::thread::Builder;

use jumar_graph::{
    Backend, Cache, Checkpoint, Compiled, Cut, Error, Footprint, Graph, Partition, Program, Result,
    Setting, Value,
};

pub use self::ring::{Ring, Tail};
pub use self::station::{Route, Station, in_stage};
use crate::footprint;
use crate::rank::{Joined, each_on_a_thread};
use crate::threads::Mailbox;

/// The stages of one model, in this process.
pub struct Pipeline {
    /// The backend of each. There must be at least two.
    pub stages: Vec<Box<dyn Backend>>,
    /// The layers of each.
    pub partition: Partition,
}

struct Stages {
    stages: Vec<(Box<dyn Compiled>, Route)>,
    tail: Tail,
    footprint: Footprint,
}

impl Backend for Pipeline {
    fn describe(&self) -> String {
        format!(
            "{} pipeline stages, of which the first is {}",
            self.stages.len(),
            self.stages[0].describe()
        )
    }

    fn compile(&self, graphs: &[Graph], checkpoint: &dyn Checkpoint) -> Result<Box<dyn Compiled>> {
        let cut = graphs[0].cut(&self.partition)?;
        let tail = Tail::new(&cut, graphs);
        let mut all = Stages { stages: Vec::new(), tail, footprint: Footprint::default() };
        for (stage, backend) in self.stages.iter().enumerate() {
            let compiled = backend.compile(&cut.graphs(stage, graphs), checkpoint);
            let compiled = compiled.map_err(|error| in_stage(stage, error))?;
            let mut footprint = compiled.footprint();
            add_ring(&mut footprint, &cut, stage, graphs);
            name(&mut footprint, stage);
            match stage {
                0 => all.footprint = footprint,
                _ => footprint::add_thread(&mut all.footprint, footprint),
            }
            all.stages.push((compiled, Route::new(&cut, stage, &graphs[0])));
        }
        Ok(Box::new(all))
    }
}

impl Compiled for Stages {
    fn footprint(&self) -> Footprint {
        self.footprint.clone()
    }

    fn load(
        self: Box<Self>,
        checkpoint: &dyn Checkpoint,
        cache: Cache,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Program>> {
        let Self { stages, tail, .. } = *self;
        let links = Mailbox::mesh(stages.len());
        let loaded = each_on_a_thread(stages, |(compiled, route)| {
            Ok((compiled.load(checkpoint, cache, progress)?, route))
        });
        let named = |(stage, outcome): (_, Result<_>)| outcome.map_err(|e| in_stage(stage, e));
        let loaded = loaded.map_err(cannot_start)?.into_iter().enumerate().map(named);
        let loaded = loaded.collect::<Result<Vec<_>>>()?;

        // Declared first so that, after an error, the links close before it waits.
        let mut relays = Joined::default();
        let mut all = loaded.into_iter().zip(links);
        let ((first, route), link) = all.next().expect("there is a first stage");
        for ((program, route), link) in all {
            let thread = Builder::new().name(format!("jumar-stage-{}", route.stage));
            // It can only fail by losing the stage before it, which is how it is told to end.
            let relay = move || _ = Station::new(program, route, link).relay();
            relays.0.push(thread.spawn(relay).map_err(cannot_start)?);
        }
        Ok(Box::new(Ring::new(first, (route, tail), link, relays)))
    }
}

/// Adds what the first rank of `stage` holds for the ring. For the first stage, it also makes the
/// footprint that of the whole `graphs` again, and has the plan say where the layers are.
pub fn add_ring(own: &mut Footprint, cut: &Cut, stage: usize, graphs: &[Graph]) {
    let (whole, stages) = (&graphs[0], cut.layers.len() as u64);
    let bytes = |values: &[Value]| {
        let shapes = values.iter().map(|&value| whole.node(value).shape);
        let words =
            shapes.map(|it| whole.extents()[it.rows.dim.index()].most * it.rows.times * it.width);
        4 * words.sum::<usize>() as u64
    };
    let (route, tail) = (Route::new(cut, stage, whole), Tail::new(cut, graphs));
    let parcel = bytes(&route.arrives).max(bytes(&route.leaves)).max(bytes(&tail.returns));
    // A parcel is held as it arrives, as it is decoded and as it leaves.
    own.scratch += footprint::overhead(&graphs[..1], 2) + 3 * parcel;
    if stage == 0 {
        // Each step in flight has its inputs with the engine, and its parcel here.
        let tail = own.activations.pop().expect("the tail is a graph");
        own.activations[0] += tail + (stages - 1) * (bytes(&route.arrives) + parcel);
        let layers = cut.layers.iter().map(|layers| layers.len().to_string());
        own.notes.push(format!(
            "The stages have {} layers. The first also has the embedding and the head.",
            Vec::from_iter(layers).join(" + ")
        ));
    }
}

/// Puts the stage before the names of its ranks, which count from 0 in each.
pub fn name(own: &mut Footprint, stage: usize) {
    own.devices.iter_mut().for_each(|it| it.name = format!("stage {stage}, {}", it.name));
}

fn cannot_start(error: std::io::Error) -> Error {
    let problem = format!("cannot start a thread for each stage: {error}");
    Error::of_setting(Setting::PipelineParallelSize, problem)
}
