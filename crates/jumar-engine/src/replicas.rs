//! The step loops behind one handle, and the way that a request takes to one of them.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use jumar_graph::{Cache, Compiled, Error, Result};
use jumar_models::Model;
use jumar_models::vision::Vision;
use jumar_scheduler::{Limits, Router};

use crate::status::Status;
use crate::step::{Choice, Device, Encoder, Inbox, Loop, WarmUp};
use crate::{Fault, Planned, Refusal, Settings, Stats};

pub struct Replicas {
    all: Vec<Replica>,
    /// Unless there is only one.
    router: Option<Mutex<Router>>,
    /// Requests that hold a [`Ticket`].
    admitted: Arc<AtomicUsize>,
    /// Requests that can run, and those that may wait besides.
    places: (usize, usize),
}

struct Replica {
    inbox: Inbox,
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
        if let Some(shortage) = plan.shortage() {
            return Err(Error::at("the plan", shortage));
        }
        let (config, plan, settings) = (&model.text, &plan, &settings);
        let load = |compiled: Box<dyn Compiled>| {
            let is_estimated = compiled.footprint().warm_up;
            let program = compiled.load(&model.weights, plan.cache, progress)?;
            let mut device = Device::new(program, graphs.clone(), settings.profile);
            if is_estimated {
                // OpenMP keeps a team for each living thread that has computed. A second team beside
                // the engine's would make its barriers sleep, and cost a third of decoding's speed.
                let warm_up = WarmUp { config, vision: vision.as_deref(), plan, settings };
                thread::scope(|scope| scope.spawn(|| warm_up.run(&mut device)).join())
                    .unwrap_or_else(|panic| resume_unwind(panic))?;
            }
            Ok(device)
        };
        let (limits, ending) = (limits(plan.cache, settings), Arc::default());
        let start = |device: Device| {
            let encoder = |vision| Encoder::new(vision, feature_cells, &device);
            let encoder = vision.clone().map(encoder);
            let status = Status::new(&ending, settings.step_timeout);
            let inbox =
                Loop::start(device, encoder, config.clone(), settings, limits, status.clone())?;
            Ok(Replica { inbox, status })
        };
        let all: Vec<_> = at_once(compiled, load)?.into_iter().map(start).collect::<Result<_>>()?;
        Ok(Self {
            router: (all.len() > 1).then(|| Mutex::new(Router::new(limits, all.len()))),
            all,
            admitted: Arc::default(),
            places: (settings.slots(), settings.queue()),
        })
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

    /// Gives all of a request's choices to the best replica for its first prompt. Returns its status.
    pub fn submit(&self, choices: Vec<Choice>) -> Result<Arc<Status>, Fault> {
        // The lock is held until the load has risen, so that a burst is spread.
        let mut router =
            self.router.as_ref().map(|r| r.lock().unwrap_or_else(PoisonError::into_inner));
        let chosen = router.as_mut().and_then(|router| {
            let loads: Vec<_> = self.all.iter().map(|replica| replica.status.load()).collect();
            router.route(choices[0].sequence(), &loads)
        });
        let Replica { inbox, status } = &self.all[chosen.unwrap_or(0)];
        status.assign(choices.len());
        if inbox.send(choices) { Ok(Arc::clone(status)) } else { Err(status.ending()) }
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

fn limits(cache: Cache, settings: &Settings) -> Limits {
    Limits {
        block_size: cache.block_size,
        blocks: cache.blocks as u32,
        max_sequences: settings.max_num_seqs,
        max_tokens: settings.max_num_batched_tokens,
        max_tokens_beside_decodes: settings.prompt_tokens_beside_streams.unwrap_or(usize::MAX),
        prefix_cache: settings.enable_prefix_caching,
        swap_blocks: cache.swap_blocks as u32,
        max_swaps: settings.swap.map_or(0, |swap| swap.max_preempt_count),
    }
}

/// Loads the first replica on this thread, and each of the others on one of its own.
fn at_once(
    replicas: Vec<Box<dyn Compiled>>,
    load: impl Fn(Box<dyn Compiled>) -> Result<Device> + Sync,
) -> Result<Vec<Device>> {
    thread::scope(|scope| {
        let (mut replicas, load) = (replicas.into_iter(), &load);
        let first = replicas.next();
        let others: Vec<_> = replicas.map(|replica| scope.spawn(move || load(replica))).collect();
        let others =
            others.into_iter().map(|other| other.join().unwrap_or_else(|p| resume_unwind(p)));
        first.map(load).into_iter().chain(others).collect()
    })
}
