//! Times an all-reduce, between threads or, under `mpiexec`, between processes.
//!
//! `collective [RANKS]` prints a line for each length: its bytes, and the median microseconds.
//! Processes use TLS if they are given two files instead: a certificate with its key, and its CA.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use jumar_graph::conformance::RandomWeights;
use jumar_graph::{
    Backend, BlockCopy, Cache, Checkpoint, Compiled, Encoding, Footprint, Graph, Mesh, Partition,
    Program, Result, Step, Value,
};
use jumar_link::{Given, Link, Tls};
use jumar_ranks::{CpuSet, Fingerprint, Launched, Member, Seat, Threads, Venue, World};

/// One float, a token of a 1.5B model, and steps of 16 and of 512 such tokens.
const LENGTHS: [usize; 4] = [1, 1536, 16 * 1536, 512 * 1536];
/// As many as a model of 32 layers has in a step.
const SUMS: usize = 64;
const STEPS: usize = 21;
const WEIGHTS: RandomWeights =
    RandomWeights { seed: 0, encoding: Encoding::Dynamic, kv_scales: false };

/// A backend whose steps do nothing but sum as many floats as their span has.
#[derive(Default)]
struct Sums(Vec<f32>);

impl Backend for Sums {
    fn describe(&self) -> String {
        "sums".into()
    }

    fn compile(&self, _: &[Graph], _: &dyn Checkpoint) -> Result<Box<dyn Compiled>> {
        Ok(Box::<Self>::default())
    }
}

impl Compiled for Sums {
    fn footprint(&self) -> Footprint {
        Footprint::default()
    }

    fn load(
        self: Box<Self>,
        _: &dyn Checkpoint,
        _: Cache,
        _: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Program>> {
        Ok(self)
    }
}

impl Program for Sums {
    fn run(&mut self, step: &Step) -> Result<()> {
        self.0.resize(step.spans[0].len(), 0.0);
        (0..SUMS).try_for_each(|_| step.peers("sum")?.all_reduce(&mut self.0))
    }

    fn output(&self, _: usize, _: Value) -> &[f32] {
        &self.0
    }

    fn copy_blocks(&mut self, _: &[BlockCopy]) -> Result<()> {
        Ok(())
    }
}

fn measure(ranks: &dyn Backend) -> Result<()> {
    let mut program = ranks.compile(&[], &WEIGHTS)?.load(&WEIGHTS, Cache::default(), &|_| ())?;
    for len in LENGTHS {
        let span = 0..len;
        let time = |_| {
            let began = Instant::now();
            program.run(&Step { spans: std::slice::from_ref(&span), ..Step::default() })?;
            Ok(began.elapsed())
        };
        let mut times = (0..STEPS).map(time).collect::<Result<Vec<_>>>()?;
        times.sort();
        println!("{} {:.2}", 4 * len, 1e6 * times[STEPS / 2].as_secs_f64() / SUMS as f64);
    }
    Ok(())
}

fn main() -> Result<()> {
    let sums = || Box::<Sums>::default() as Box<dyn Backend>;
    let Some(launched) = Launched::detect() else {
        let count = std::env::args().nth(1).and_then(|ranks| ranks.parse().ok()).unwrap_or(2);
        let homes = CpuSet::allowed().divide(usize::max(count, 1));
        let mesh = Mesh::tensor(homes.len());
        let ranks = homes.into_iter().map(|home| (sums(), home)).collect();
        return measure(&Threads { ranks, mesh });
    };
    let file = |at| std::env::args_os().nth(at).map(|path| Given::new(PathBuf::from(path), "file"));
    let tls = file(1).zip(file(2)).map(|(own, ca)| Tls::mutual(own.clone(), own, vec![ca], vec![]));
    let seat = Seat {
        rank: launched.rank,
        hosts: vec![0; launched.hosts()?.len()],
        master: "127.0.0.1".into(),
        venue: Venue::Launcher(launched, 0),
        link: Link::new(tls.as_ref()).map_err(|error| jumar_graph::Error::at("TLS", error))?,
        timeout: Duration::from_secs(60),
    };
    let job = World::join(seat, Fingerprint::new())?;
    if job.rank() == 0 {
        job.check_model(&Fingerprint::new(), false)?;
        measure(&*job.lead(sums(), Mesh::tensor(job.ranks()), Partition::Even(1)))?;
    } else {
        job.follow(&|_| {
            let (backend, checkpoint) = (sums(), Box::new(WEIGHTS));
            Ok(Member { backend, checkpoint, model: Fingerprint::new(), memory_limit: u64::MAX })
        });
    }
    job.finish();
    Ok(())
}
