use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use jumar_graph::conformance::RandomWeights;
use jumar_graph::{BlockCopy, Data, Encoding, Step};

use super::*;

const STAGES: usize = 3;

/// A stage that appends its number to the one that it is given, as a decimal digit. The last ends no
/// step before the first has had one for every stage.
#[derive(Clone)]
struct Digit {
    stage: usize,
    begun: Arc<AtomicUsize>,
    result: [f32; 1],
}

impl Backend for Digit {
    fn describe(&self) -> String {
        "a digit".into()
    }

    fn compile(&self, _: &[Graph], _: &dyn Checkpoint) -> Result<Box<dyn Compiled>> {
        Ok(Box::new(self.clone()))
    }
}

impl Compiled for Digit {
    fn footprint(&self) -> Footprint {
        Footprint { activations: vec![0; 2], ..Footprint::default() }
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

impl Program for Digit {
    fn run(&mut self, step: &Step) -> Result<()> {
        let ([Data::Floats([given])], began) = (step.inputs, Instant::now()) else { panic!() };
        self.begun.fetch_add(usize::from(self.stage == 0 && step.graph == 0), SeqCst);
        while self.stage + 1 == STAGES && self.begun.load(SeqCst) < STAGES {
            assert!(began.elapsed() < Duration::from_secs(60), "the stages take turns");
            thread::yield_now();
        }
        self.result = [10.0 * given + self.stage as f32];
        if (*given, self.stage) == (80.0, 1) { Err(Error::at("node", "bad")) } else { Ok(()) }
    }

    fn output(&self, _: usize, _: Value) -> &[f32] {
        &self.result
    }

    fn copy_blocks(&mut self, _: &[BlockCopy]) -> Result<()> {
        Ok(())
    }
}

#[test]
fn every_stage_has_a_step_at_once_and_each_comes_back_in_its_turn() -> Result<()> {
    let builder = jumar_graph::Builder::default();
    let g = builder.at("layer");
    let mut x = g.floats(builder.dim(1), 1)?;
    for _ in 0..STAGES {
        x = g.add(x, x)?;
        g.end_layer();
    }
    let (graph, begun) = (builder.finish(&[x]), Arc::default());
    let stage = |stage| Box::new(Digit { stage, begun: Arc::clone(&begun), result: [0.0] }) as _;
    let pipeline =
        Pipeline { stages: (0..STAGES).map(stage).collect(), partition: Partition::Even(STAGES) };
    let weights = RandomWeights { seed: 0, encoding: Encoding::Dynamic, kv_scales: false };
    let mut ring =
        pipeline.compile(&[graph], &weights)?.load(&weights, Cache::default(), &|_| ())?;

    let inputs = [&[7.0], &[8.0], &[9.0]].map(|given| [Data::Floats(given)]);
    let steps = inputs.each_ref().map(|inputs| Step { inputs, ..Step::default() });
    steps.iter().try_for_each(|step| ring.begin(step))?;
    let outcomes = steps.map(|step| ring.finish(&step).map(|()| ring.output(0, x)[0]));
    assert_eq!(outcomes, [Ok(70120.0), Err(Error::at("node", "bad (in stage 1)")), Ok(90120.0)]);
    Ok(())
}
