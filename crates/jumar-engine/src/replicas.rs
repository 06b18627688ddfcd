//! The step loops behind one handle, and the way that a request takes to one of them.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use jumar_graph::{Error, Result};
use jumar_models::Model;
use jumar_models::vision::Vision;

use crate::status::Status;
use crate::step::{Choice, Device, Encoder, Loop};
use crate::{Fault, Planned, Refusal, Stats};

pub struct Replicas {
    all: Vec<Replica>,
    /// Requests that hold a [`Ticket`].
    admitted: Arc<AtomicUsize>,
    /// Requests that can run, and those that may wait besides.
    places: (usize, usize),
}

struct Replica {
    inbox: mpsc::Sender<Vec<Choice>>,
    status: Arc<Status>,
}

/// A request's place in the engine, from before it is prepared until its work ends.
pub struct Ticket(Arc<AtomicUsize>);

impl Replicas {
    /// Loads each replica, and starts its loop.
    pub fn start(
        model: &Model,
        vision: Option<Arc<dyn Vision>>,
        planned: Planned,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Self> {
        let Planned { plan, settings, graphs, compiled, feature_cells, .. } = planned;
        if !plan.fits() {
            let problem = format!("{} are needed, and the limit is {}", plan.total(), plan.limit);
            return Err(Error::at("memory", problem));
        }
        let (mut all, ending) = (Vec::new(), Arc::default());
        for compiled in compiled {
            let program = compiled.load(&model.weights, plan.cache, progress)?;
            let device = Device::new(program, graphs.clone(), settings.profile);
            let encoder = |vision| Encoder::new(vision, feature_cells, &device, &settings);
            let encoder = vision.clone().map(encoder);
            let (status, config) =
                (Status::new(&ending, settings.step_timeout), model.text.clone());
            let steps =
                Loop::new(device, encoder, config, &settings, plan.cache, Arc::clone(&status));
            let (inbox, arrivals) = mpsc::channel();
            let thread = std::thread::Builder::new().name("jumar-engine".into());
            thread
                .spawn(move || steps.run(&arrivals))
                .map_err(|error| Error::at("engine", error))?;
            all.push(Replica { inbox, status });
        }
        Ok(Self { all, admitted: Arc::default(), places: (settings.slots(), settings.queue()) })
    }

    /// A place for one more request, while any replica can serve.
    pub fn admit(&self) -> Result<Ticket, Refusal> {
        if self.all.iter().all(|replica| replica.status.health().is_err()) {
            self.health()?;
        }
        let (running, waiting) = self.places;
        let one_more = |admitted| (admitted < running + waiting).then_some(admitted + 1);
        match self.admitted.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more) {
            Ok(_) => Ok(Ticket(Arc::clone(&self.admitted))),
            Err(_) => Err(Refusal::Busy { waiting }),
        }
    }

    /// Gives all of a request's choices to one replica. Returns its status.
    pub fn submit(&self, choices: Vec<Choice>) -> Result<Arc<Status>, Fault> {
        let Replica { inbox, status } = &self.all[0];
        inbox.send(choices).map_err(|_| status.ending())?;
        Ok(Arc::clone(status))
    }

    pub fn health(&self) -> Result<(), Fault> {
        self.all.iter().try_for_each(|replica| replica.status.health())
    }

    pub fn each_stats(&self) -> impl Iterator<Item = Stats> {
        self.all.iter().map(|replica| replica.status.stats())
    }

    /// Their sum, in which requests that have not reached a replica yet count as waiting.
    pub fn stats(&self) -> Stats {
        let sum = self.each_stats().fold(Stats::default(), |sum, stats| sum + stats);
        let admitted = self.admitted.load(Ordering::Relaxed) as u64;
        Stats { waiting: admitted.saturating_sub(sum.running + sum.swapped), ..sum }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
