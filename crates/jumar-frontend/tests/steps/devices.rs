//! Replicas, devices with memory of their own, the warm-up, and a device that is lost.

use std::cell::Cell;

use jumar_engine::{CacheSize, Plan, Swap};
use jumar_graph::{ByPool, DeviceFootprint, Profile};

use super::*;

const MIB: u64 = 1 << 20;

/// A backend at each stage of its life, that claims to be another kind of device.
pub struct Faked<T> {
    real: T,
    pub fakes: Fakes,
}

#[derive(Clone, Default)]
pub struct Fakes {
    /// If there are any, the weights and the cache are there, and not on the host.
    devices: Vec<DeviceFootprint>,
    warm_up: bool,
    block_format: &'static str,
    pub cannot_copy: bool,
    lost: Arc<AtomicBool>,
    counting: Arc<AtomicBool>,
}

impl Faked<Hooked<Cpu>> {
    pub fn new(hook: impl Fn(&Step) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { real: hooked(hook), fakes: Fakes::default() }
    }
}

impl<B: Backend> Backend for Faked<B> {
    fn describe(&self) -> String {
        self.real.describe()
    }

    fn compile(&self, graphs: &[Graph], checkpoint: &dyn Checkpoint) -> Result<Box<dyn Compiled>> {
        let real = self.real.compile(graphs, checkpoint)?;
        Ok(Box::new(Faked { real, fakes: self.fakes.clone() }))
    }
}

impl Compiled for Faked<Box<dyn Compiled>> {
    fn footprint(&self) -> Footprint {
        let Fakes { devices, warm_up, .. } = self.fakes.clone();
        let mut footprint = Footprint { devices, warm_up, ..self.real.footprint() };
        if !footprint.devices.is_empty() {
            (footprint.weights, footprint.cache_bytes) = Default::default();
            footprint.notes = vec!["a note".into()];
        }
        footprint
    }

    fn load(
        self: Box<Self>,
        weights: &dyn Checkpoint,
        cache: Cache,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Program>> {
        Ok(Box::new(Faked { real: self.real.load(weights, cache, progress)?, fakes: self.fakes }))
    }
}

impl Program for Faked<Box<dyn Program>> {
    fn run(&mut self, step: &Step) -> Result<()> {
        self.real.run(step)
    }

    fn output(&self, graph: usize, value: Value) -> &[f32] {
        self.real.output(graph, value)
    }

    fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<()> {
        match self.fakes.cannot_copy {
            true => Err(Error::at("copy", "no")),
            false => self.real.copy_blocks(copies),
        }
    }

    fn block_format(&mut self) -> Result<String> {
        Ok(self.fakes.block_format.into())
    }

    fn is_lost(&mut self) -> Option<Error> {
        self.fakes.lost.load(Ordering::SeqCst).then(|| Error::at("rank 1", "it has gone"))
    }

    fn profile(&mut self) -> Profile {
        self.fakes.counting.store(true, Ordering::SeqCst);
        Profile::default()
    }
}

fn sound() -> Faked<Hooked<Cpu>> {
    Faked::new(|_| Ok(()))
}

/// Cards of these names and MiB, each with 100 MiB of weights, 28 of work, and 1 KiB a token.
fn cards(limits: &[(&str, u64)]) -> Faked<Hooked<Cpu>> {
    let card = |&(name, limit): &(&str, u64)| DeviceFootprint {
        name: name.into(),
        weights: 100 * MIB,
        working: 28 * MIB,
        cache_bytes: ByPool::only_full(1024),
        swap_bytes: ByPool::only_full(1024),
        limit: Some(limit * MIB),
    };
    let mut backend = sound();
    backend.fakes.devices = limits.iter().map(card).collect();
    backend
}

fn sized(backends: &[&dyn Backend], size: CacheSize) -> Plan {
    plan(VISION, backends, |settings| settings.resources.cache_size = size).unwrap().2.plan
}

fn part(plan: &Plan, name: &str) -> Option<u64> {
    plan.parts.iter().find(|part| part.name == name).map(|part| part.bytes.0)
}

#[test]
fn replicas_that_differ_in_their_blocks_do_not_share_a_store() {
    let mut replicas = [sound(), sound()];
    let stored = |settings: &mut Settings| settings.engine.store.memory = Some(MIB);
    assert!(try_start(VISION, &[&replicas[0], &replicas[1]], stored).is_ok());
    replicas[1].fakes.block_format = "other kernels";
    let error = try_start(VISION, &[&replicas[0], &replicas[1]], stored).err().unwrap().to_string();
    assert!(
        error.contains("replicas cannot share it") && error.contains("other kernels"),
        "{error}"
    );
}

#[test]
fn the_tightest_place_sizes_the_cache_and_is_named_if_it_is_short() {
    let uneven = cards(&[("card0", 256), ("card1", 144)]);
    let filled = sized(&[&uneven], CacheSize::Fill);
    assert!(filled.fits() && filled.notes == ["a note"]);
    assert_eq!((filled.cache_tokens(), filled.devices[1].total()), (16 << 10, Bytes(144 * MIB)));
    assert!(part(&filled, "kv_cache") < Some(MIB), "the host holds none of it");
    assert_eq!(sized(&[&uneven], CacheSize::Auto).cache_tokens(), 16 << 10);

    let exact = |settings: &mut Settings| {
        settings.resources.cache_size = CacheSize::Exactly(Bytes(32 * MIB))
    };
    assert_eq!(plan(VISION, &[&uneven], exact).unwrap().2.plan.cache_tokens(), 32 << 10);
    let error = try_start(VISION, &[&uneven], exact).err().unwrap().to_string();
    assert!(error.contains("not enough memory on card1: it needs 160.0 MiB"), "{error}");
}

#[test]
fn replicas_and_swap_space_are_in_the_plan() {
    let size = CacheSize::Exactly(Bytes(32 * MIB));
    let (one, two) = (sized(&[&sound()], size), sized(&[&sound(), &sound()], size));
    for name in ["weights", "activations", "logits", "vision", "features", "scratch", "kv_cache"] {
        assert!(part(&two, name).unwrap() >= 2 * part(&one, name).unwrap(), "{name}");
    }
    let names = |plan: &Plan| plan.devices.iter().map(ToString::to_string).collect::<Vec<_>>();
    assert_eq!(names(&two), ["CPU of replica 0", "CPU of replica 1"]);
    assert!(one.devices.is_empty() && part(&one, "swap").is_none());

    let card = cards(&[("card0", 288)]);
    let shared = sized(&[&card, &card], CacheSize::Fill);
    assert_eq!(names(&shared), ["card0 of replicas 0, 1"]);
    assert_eq!(shared.cache_tokens(), 16 << 10);

    let swapping = |space| {
        let swap = Some(Swap { space: Bytes(space), max_preempt_count: 1 });
        plan(VISION, &[&sound(), &sound()], |settings| settings.engine.swap = swap)
            .map(|all| all.2.plan)
    };
    assert!((15 * MIB..17 * MIB).contains(&part(&swapping(8 * MIB).unwrap(), "swap").unwrap()));
    assert_eq!(swapping(1).unwrap_err().place, "--swap-space");

    let swap = Some(Swap { space: Bytes(8 * MIB), max_preempt_count: 1 });
    let Plan { devices, cache, .. } =
        plan(VISION, &[&card], |s| s.engine.swap = swap).unwrap().2.plan;
    let swapped = 1024 * (cache.swap_blocks.full * cache.block_size) as u64;
    assert!(swapped > 0 && devices[0].working.0 == 28 * MIB + swapped);
}

#[tokio::test]
async fn a_follow_up_goes_to_the_replica_that_holds_its_prefix() {
    let engine = try_start(VISION, &[&sound(), &sound()], |_| ()).unwrap();
    let alone = start(|_| (), |_| Ok(()));
    let mut expected = [0; 2];
    // Taking turns would send the follow-ups elsewhere.
    for (first, length, replica, cached) in
        [(30, 70, 0, 0), (130, 70, 1, 0), (130, 100, 1, 64), (130, 130, 1, 96), (30, 100, 0, 64)]
    {
        let request = text(first, length, 3);
        assert!(answer(&engine, request.clone()).await == answer(&alone, request).await);
        until(|| engine.stats().running == 0).await;
        expected[replica] += cached;
        let found: Vec<_> = engine.replica_stats().iter().map(|s| s.cached_tokens).collect();
        assert_eq!(found, expected);
    }
    let stats = engine.stats();
    assert_eq!((stats.generated_tokens, stats.cached_tokens, stats.free_sequences), (15, 224, 64));
}

#[tokio::test]
async fn a_busy_replica_hands_on_even_its_own_prefix() {
    let gate = Gate::default();
    let inside = gate.clone();
    let stuck = Faked::new(move |_| {
        inside.pass();
        Ok(())
    });
    let engine = try_start(VISION, &[&stuck, &sound()], |s| s.engine.max_num_seqs = 1).unwrap();
    gate.set_closed(true);
    let first = engine.generate(text(30, 70, 200)).await.unwrap();
    let second = answer(&engine, text(30, 70, 200));
    let second = tokio::time::timeout(Duration::from_secs(120), second).await.unwrap();
    // Its answer outlives the handle, and the other replica.
    drop(engine);
    gate.set_closed(false);
    assert!(drain(first).await.unwrap() == second);
}

#[tokio::test]
async fn a_warm_up_runs_the_largest_shapes_and_changes_no_answer() {
    let adjust = |s: &mut Settings| {
        (s.engine.max_model_len, s.engine.max_num_batched_tokens) = (Some(256), 100)
    };
    for family in [VISION, "idefics3", "qwen3_vl"] {
        let (steps, hook) = recorder();
        let mut backend = Faked::new(hook);
        backend.fakes.warm_up = true;
        let engine = try_start(family, &[&backend], adjust).unwrap();
        let steps = steps.lock().unwrap().clone();
        assert_eq!(steps[..3], [(BODY, 100), (BODY, 100), (HEAD, 32)]);
        assert!(steps.len() > 4 && steps[3..].iter().all(|&(graph, _)| graph == TOWER));
        assert!(family != VISION || steps[3].1 == 256, "{steps:?}");
        let cold = try_start(family, &[&sound()], adjust).unwrap();
        assert!(answer(&engine, text(30, 40, 5)).await == answer(&cold, text(30, 40, 5)).await);
    }
    let mut full = Faked::new(|_| Err(Error::at("card0", "out of memory")));
    full.fakes.warm_up = true;
    let error = try_start(VISION, &[&full], |_| ()).err().unwrap().to_string();
    assert!(error.contains("warm-up") && error.contains("card0: out of memory"), "{error}");
}

#[tokio::test]
async fn what_a_device_keeps_for_the_thread_of_its_warm_up_is_freed() {
    thread_local!(static KEPT: Cell<Option<Arc<()>>> = const { Cell::new(None) });
    let team = Arc::new(());
    let source = Arc::downgrade(&team);
    let mut backend = Faked::new(move |_| {
        KEPT.set(source.upgrade());
        Ok(())
    });
    backend.fakes.warm_up = true;
    let _engine = try_start(VISION, &[&backend], |s| s.engine.max_model_len = Some(256)).unwrap();
    assert_eq!(Arc::strong_count(&team), 1);
}

#[tokio::test]
async fn a_profile_counts_from_before_the_first_request_and_only_if_wanted() {
    for wanted in [true, false].repeat(5) {
        let backend = sound();
        let _engine = start_on(&backend, |s| s.engine.profile = wanted);
        assert_eq!(backend.fakes.counting.load(Ordering::SeqCst), wanted);
    }
}

#[tokio::test]
async fn a_lost_device_ends_every_request_with_its_one_message() {
    let (gate, (steps, record)) = (Gate::default(), recorder());
    let (inside, lost) = (gate.clone(), Arc::new(AtomicBool::new(false)));
    let is_lost = lost.clone();
    let mut backend = Faked::new(move |step| {
        inside.pass();
        if step.sequences.len() > 1 || is_lost.load(Ordering::SeqCst) {
            is_lost.store(true, Ordering::SeqCst);
            return record(step).and(Err(Error::at("all_reduce", "broken pipe")));
        }
        Ok(())
    });
    backend.fakes.lost = lost;
    let (engine, mut generations) = (start_on(&backend, |s| s.engine.max_num_seqs = 2), Vec::new());
    gate.set_closed(true);
    for first in [30, 40, 50] {
        generations.push(engine.generate(text(first, 5, 100)).await.unwrap());
    }
    gate.set_closed(false);

    let fault = Fault::Lost("rank 1: it has gone".into());
    for generation in generations {
        assert_eq!(drain(generation).await, Err(fault.clone()));
    }
    assert_eq!(steps.lock().unwrap().len(), 1, "nothing is tried again");
    assert_eq!(engine.generate(text(30, 5, 1)).await.err(), Some(Refusal::Fault(fault)));
}

#[tokio::test]
async fn an_idle_replica_notices_its_loss_and_the_whole_engine_stops() {
    let doomed = sound();
    let engine = try_start(VISION, &[&sound(), &doomed], |_| ()).unwrap();
    answer(&engine, text(30, 5, 50)).await;
    doomed.fakes.lost.store(true, Ordering::SeqCst);
    until(|| engine.health().is_err_and(|fault| fault.is_final())).await;
    let refusal = engine.generate(text(30, 5, 1)).await.err().unwrap();
    assert_eq!(refusal.to_string(), "rank 1: it has gone");
}
