//! The replicas' step loops behind one handle, which routes each request to one of them.

use std::panic::resume_unwind;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use jumar_graph::{ByPool, Compiled, Error, Result, SharedLoad};
use jumar_models::Model;
use jumar_models::vision::Vision;
use jumar_scheduler::{Limits, Lookahead, Router};

use crate::adapters::Adapters;
use crate::fault::Fault;
use crate::plan::{CompiledModel, Plan};
use crate::pooling::{PoolingLoop, PoolingRequest};
use crate::request::EngineRequest;
use crate::settings::{EngineSettings, Resources};
use crate::status::{Stats, Status};
use crate::step::{Choice, Device, Encoder, Inbox, StepLoop, WarmUp};
use crate::store::BlockStore;
use crate::turns::Seat;

/// A running model. Its threads end when it has been dropped and their work is done.
pub struct Engine {
    replicas: Vec<Replica>,
    /// `None` if there is only one replica, or the model pools.
    router: Option<Mutex<Router>>,
    seat: Seat,
    adapters: Option<Adapters>,
    store: Option<Arc<BlockStore>>,
    expert_loads: Vec<SharedLoad>,
    context: usize,
}

struct Replica {
    entrance: Entrance,
    status: Arc<Status>,
}

enum Entrance {
    Generation(Inbox),
    Pooling(Sender<PoolingRequest>),
}

impl Engine {
    /// Loads each replica, telling `progress` of each further byte, and starts its step loop. It
    /// takes turns with any engine that it is `beside`.
    pub fn start(
        model: &Model,
        vision: Option<Arc<dyn Vision>>,
        (compiled, plan): (CompiledModel, &Plan),
        beside: Option<&Self>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Self> {
        let CompiledModel { settings, resources, graphs, replicas, feature_cells } = compiled;
        if let Some(shortage) = plan.shortage() {
            return Err(Error::at("the plan", shortage));
        }
        model.check_all_scales(&graphs)?;
        let (settings, seat) = (&settings, Seat::new(beside.map(|it| &it.seat), replicas.len()));
        let load = |compiled: Box<dyn Compiled>| {
            let is_estimated = compiled.footprint().warm_up;
            let program = compiled.load(model, plan.cache, progress)?;
            let mut device = Device::new(program, seat.clone(), graphs.clone(), settings.profile);
            if is_estimated {
                // OpenMP keeps a team for each living thread that has computed. A second team beside
                // the engine's would make its barriers sleep, and cost a third of decoding's speed.
                let warm_up = WarmUp { model, vision: vision.as_deref(), plan, settings };
                thread::scope(|scope| scope.spawn(|| warm_up.run(&mut device)).join())
                    .unwrap_or_else(|panic| resume_unwind(panic))?;
            }
            Ok(device)
        };
        let open = |it| BlockStore::open(model, &settings.store, it, plan.cache.block_size);
        let store = plan.store.map(open).transpose()?;
        let mut devices = load_all(replicas, load)?;
        // Ranks move their caller to rank 0's CPUs, and later threads would inherit that from this one.
        let describe = || store.map(|it| it.for_devices(&mut devices).map(Arc::new)).transpose();
        let store = thread::scope(|scope| scope.spawn(describe).join())
            .unwrap_or_else(|panic| resume_unwind(panic))?;
        let expert_loads = Vec::from_iter(devices.iter().filter_map(Device::expert_load));
        // The rows of a warm-up all go to the same few experts.
        expert_loads.iter().for_each(|load| load.lock().clear());
        let (limits, ending) = (limits(model, plan, settings, resources), Arc::default());
        let start = |device: Device| {
            let status = Status::new(&ending, settings.step_timeout);
            if let Some(pooling) = &model.pooling {
                let sender =
                    PoolingLoop::new(device, model, pooling, limits)?.start(status.clone())?;
                return Ok(Replica { entrance: Entrance::Pooling(sender), status });
            }
            let encoder = |vision| Encoder::new(vision, feature_cells, &device);
            let encoder = vision.clone().map(encoder);
            let inbox = StepLoop::start(
                device,
                (encoder, store.clone()),
                model,
                settings,
                limits,
                status.clone(),
            )?;
            Ok(Replica { entrance: Entrance::Generation(inbox), status })
        };
        let replicas: Vec<_> = devices.into_iter().map(start).collect::<Result<_>>()?;
        let is_routed = replicas.len() > 1 && model.pooling.is_none();
        let router = is_routed.then(|| Mutex::new(Router::new(limits, replicas.len())));
        let writers = replicas.iter().filter_map(|Replica { entrance, status }| match entrance {
            Entrance::Generation(inbox) => Some(inbox.adapter_writer(status)),
            Entrance::Pooling(_) => None,
        });
        let adapters =
            model.lora.as_ref().map(|it| Adapters::start(it, writers.collect())).transpose()?;
        Ok(Self { replicas, router, seat, adapters, store, expert_loads, context: plan.context })
    }

    /// Queues a request on the best replica for its first prompt, and returns that one's index and
    /// status.
    pub fn submit(&self, request: EngineRequest) -> Result<(usize, Arc<Status>), Fault> {
        let choices = Choice::all_of(request, self.context);
        // The lock is held until the load has risen, so that a burst is spread.
        let mut router =
            self.router.as_ref().map(|r| r.lock().unwrap_or_else(PoisonError::into_inner));
        let chosen = router.as_mut().and_then(|router| {
            let loads: Vec<_> = self.statuses().map(Status::load).collect();
            router.route(choices[0].sequence(), &loads)
        });
        let index = chosen.unwrap_or(0);
        let Replica { entrance: Entrance::Generation(inbox), status } = &self.replicas[index]
        else {
            return Err(Fault::Failed("this model does not generate".into()));
        };
        status.assign(choices.len());
        if inbox.send(choices) { Ok((index, Arc::clone(status))) } else { Err(status.ending()) }
    }

    /// Queues a request on the replica that has the fewest inputs, and returns that one's index and
    /// status.
    pub fn pool(&self, request: PoolingRequest) -> Result<(usize, Arc<Status>), Fault> {
        let loads = self.statuses().enumerate().filter_map(|(index, it)| Some((it.load()?, index)));
        let (_, index) = loads.min().unwrap_or_default();
        let Replica { entrance: Entrance::Pooling(sender), status } = &self.replicas[index] else {
            return Err(Fault::Failed("this model does not pool".into()));
        };
        status.assign(request.inputs.len());
        sender.send(request).map(|()| (index, Arc::clone(status))).map_err(|_| status.ending())
    }

    /// Its LoRA adapters, if it has room for any.
    pub fn adapters(&self) -> Option<&Adapters> {
        self.adapters.as_ref()
    }

    /// Its blocks outside the device, if it keeps or exchanges any.
    pub fn store(&self) -> Option<&Arc<BlockStore>> {
        self.store.as_ref()
    }

    /// Waits until the blocks of the requests that have ended are on disk, if they go there, and
    /// peers have fetched those that were offered. It gives up after the store's timeout.
    pub fn flush(&self) {
        let Some(store) = &self.store else { return };
        let is_idle = || self.statuses().all(|status| status.load().unwrap_or(0) == 0);
        let is_writing = || store.settings.folder.is_some() && !(is_idle() && store.is_settled());
        let began = Instant::now();
        while (is_writing() || store.store.is_in_demand())
            && began.elapsed() < store.settings.timeout
        {
            thread::sleep(Duration::from_millis(2));
        }
    }

    /// The rows that have gone to each replica's experts, if those are counted.
    pub fn expert_loads(&self) -> &[SharedLoad] {
        &self.expert_loads
    }

    /// An error unless every replica is idle or making progress.
    pub fn health(&self) -> Result<(), Fault> {
        self.statuses().try_for_each(Status::health)
    }

    /// An error if no replica can take a request.
    pub fn availability(&self) -> Result<(), Fault> {
        if self.statuses().any(|status| status.health().is_ok()) { Ok(()) } else { self.health() }
    }

    /// The load and the totals of each replica.
    pub fn stats(&self) -> impl Iterator<Item = Stats> {
        self.statuses().map(Status::stats)
    }

    fn statuses(&self) -> impl Iterator<Item = &Status> {
        self.replicas.iter().map(|replica| &*replica.status)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.flush();
    }
}

fn limits(model: &Model, plan: &Plan, settings: &EngineSettings, resources: Resources) -> Limits {
    let cache = plan.cache;
    let guesses = settings.speculation.map_or(0, |speculation| speculation.tokens);
    // A drafter's first step ends at the token that was just chosen, and each later one adds a guess.
    let lookahead = model.drafter.as_ref().map(|drafter| Lookahead {
        hashed: drafter.shift(),
        slots: guesses.saturating_sub(drafter.shift()),
    });
    Limits {
        block_size: cache.block_size,
        blocks: ByPool::from_fn(|pool| cache.blocks[pool] as u32),
        groups: plan.groups,
        window: plan.window,
        kv_pool: plan.kv_pool,
        max_sequences: settings.max_num_seqs,
        max_tokens: settings.max_num_batched_tokens,
        max_step_tokens: plan.step_tokens,
        max_tokens_beside_decodes: resources.prompt_tokens_beside_streams.unwrap_or(usize::MAX),
        prefix_cache: settings.hashes_blocks(),
        swap_blocks: ByPool::from_fn(|pool| cache.swap_blocks[pool] as u32),
        max_swaps: settings.swap.map_or(0, |swap| swap.max_preempt_count),
        lookahead: lookahead.unwrap_or_default(),
    }
}

/// Loads the first replica on this thread, and each of the others on one of its own.
fn load_all(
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
