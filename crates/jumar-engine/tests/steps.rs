//! The step loop over a backend that watches every step, and can spoil or hold up any of them.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jumar_cpu::{Cpu, Kernels};
use jumar_engine::{
    Attachment, Bytes, Engine, Event, Fault, Generation, MediaOptions, News, Planned, Prompt,
    Refusal, Request, Settings, Text,
};
use jumar_graph::{
    Backend, Cache, Checkpoint, Compiled, Data, Error, Footprint, Graph, Program, Result, Step,
    Value,
};
use jumar_models::{Model, Options};
use jumar_text::{Chat, Message, Part, Role};

const BODY: usize = 0;
const HEAD: usize = 1;
const TOWER: usize = 2;
const POISON: u32 = 17;

type Hook = Arc<dyn Fn(&Step) -> Result<()> + Send + Sync>;

/// The CPU backend at each stage of its life, with a hook that runs after every step.
struct Hooked<T>(T, Hook);

impl Backend for Hooked<Cpu> {
    fn describe(&self) -> String {
        self.0.describe()
    }

    fn compile(&self, graphs: &[Graph], checkpoint: &dyn Checkpoint) -> Result<Box<dyn Compiled>> {
        Ok(Box::new(Hooked(self.0.compile(graphs, checkpoint)?, self.1.clone())))
    }
}

impl Compiled for Hooked<Box<dyn Compiled>> {
    fn footprint(&self) -> Footprint {
        self.0.footprint()
    }

    fn load(
        self: Box<Self>,
        weights: &dyn Checkpoint,
        cache: Cache,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Program>> {
        Ok(Box::new(Hooked(self.0.load(weights, cache, progress)?, self.1)))
    }
}

impl Program for Hooked<Box<dyn Program>> {
    fn run(&mut self, step: &Step) -> Result<()> {
        self.0.run(step).and_then(|()| self.1(step))
    }

    fn output(&self, graph: usize, value: Value) -> &[f32] {
        self.0.output(graph, value)
    }
}

fn start(
    adjust: impl FnOnce(&mut Settings),
    hook: impl Fn(&Step) -> Result<()> + Send + Sync + 'static,
) -> Engine {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/models/qwen2_5_vl");
    let mut settings = Settings::new(Bytes(u64::MAX));
    settings.media.access.local_path = Some(fixture.clone());
    adjust(&mut settings);
    let kernels = Kernels::available().next().unwrap();
    let backend =
        Hooked(Cpu { kernels, threads: 1, quantize: false, int8_cache: false }, Arc::new(hook));
    let model = Model::open(&fixture.join("model"), &Options::default()).unwrap();
    let planned = Planned::new(&model, &backend, &settings).unwrap();
    Engine::start(model, Text::open(&fixture.join("model")).unwrap(), planned, &|_| ()).unwrap()
}

fn greedy(prompt: Prompt, tokens: u64) -> Request {
    let mut request = Request::new(vec![prompt]);
    (request.sampling.temperature, request.logprobs) = (Some(0.0), Some(2));
    (request.stopping.max_tokens, request.stopping.ignore_eos) = (Some(tokens), true);
    // The poison must come only from where a test puts it.
    request.sampling.logit_bias = vec![(POISON, -100.0)];
    request
}

fn text(first: u32, length: u32, tokens: u64) -> Request {
    greedy(Prompt::Tokens((first..first + length).collect()), tokens)
}

/// A question about a picture that is scaled up to at least `cells` tokens.
fn picture(cells: u64, question: &str) -> Request {
    let file = "/../../fixtures/models/qwen2_5_vl/tower/exact.png";
    let options = MediaOptions { min_pixels: Some(cells * 28 * 28), ..MediaOptions::default() };
    let url = format!("{}{file}", env!("CARGO_MANIFEST_DIR"));
    let content = vec![Part::Text(question.into()), Part::Image];
    let messages = vec![Message { content, ..Message::text(Role::User, "") }];
    let attachments = vec![Attachment { url, field: "image".into(), options }];
    greedy(Prompt::Chat { chat: Chat { messages, ..Chat::default() }, attachments }, 4)
}

/// The tokens and their logprobs.
async fn drain(mut generation: Generation) -> Result<Vec<Event>, Fault> {
    let mut events = Vec::new();
    while let Some(event) = generation.next().await {
        events.extend(Some(event?).filter(|event| matches!(event.news, News::Token { .. })));
    }
    Ok(events)
}

/// Holds the engine inside a step while it is closed.
#[derive(Clone, Default)]
struct Gate(Arc<AtomicBool>);

impl Gate {
    fn set_closed(&self, closed: bool) {
        self.0.store(closed, Ordering::SeqCst);
    }

    fn pass(&self) {
        while self.0.load(Ordering::SeqCst) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Answers `requests`, which are all queued before the first step ends.
async fn all_at_once(requests: &[Request], hook: Hook) -> Vec<Result<Vec<Event>, Fault>> {
    let (gate, mut generations, mut answers) = (Gate::default(), Vec::new(), Vec::new());
    let inside = gate.clone();
    let engine = start(
        |settings| settings.max_num_batched_tokens = 64,
        move |step| {
            inside.pass();
            hook(step)
        },
    );
    gate.set_closed(true);
    for request in requests {
        generations.push(engine.generate(request.clone()).await.unwrap());
    }
    gate.set_closed(false);
    for generation in generations {
        answers.push(drain(generation).await);
    }
    while engine.stats().running > 0 {
        tokio::task::yield_now().await;
    }
    assert_eq!((engine.stats().used_blocks, engine.health()), (0, Ok(())));
    answers
}

#[tokio::test]
async fn a_fault_in_a_mixed_batch_fails_only_its_cause() {
    let requests =
        [text(30, 5, 30), text(10, 20, 5), picture(40, "a"), text(50, 150, 5), picture(90, "b")];
    let sound = all_at_once(&requests, Arc::new(|_| Ok(()))).await;
    assert!(sound.iter().all(Result::is_ok));

    // The poisoned request's one row for the head is whatever it gets when it runs alone.
    let row = Arc::new(Mutex::new(Vec::new()));
    let recorder = row.clone();
    let record = move |step: &Step| {
        if let (HEAD, [Data::Floats(rows)]) = (step.graph, step.inputs) {
            *recorder.lock().unwrap() = rows.to_vec();
        }
        Ok(())
    };
    all_at_once(&requests[1..2], Arc::new(record)).await;
    let row = row.lock().unwrap().clone();
    let is_poisoned = move |step: &Step| match (step.graph, step.inputs) {
        (BODY, [Data::Indices(tokens), ..]) => {
            tokens.windows(2).any(|pair| pair == [POISON, POISON + 1])
        }
        (HEAD, [Data::Floats(rows)]) => rows.chunks(row.len()).any(|other| other == row),
        _ => step.stage == 2 && step.spans[0].end > 80,
    };

    for (graph, victim) in [(BODY, 1), (HEAD, 1), (TOWER, 4)] {
        for panics in [false, true] {
            let is_poisoned = is_poisoned.clone();
            let hook = move |step: &Step| match step.graph == graph && is_poisoned(step) {
                true if panics => panic!("some.node: it broke"),
                true => Err(Error::at("some.node", "it broke")),
                false => Ok(()),
            };
            for (index, answer) in all_at_once(&requests, Arc::new(hook)).await.iter().enumerate() {
                match answer {
                    Err(fault) => {
                        assert!(index == victim && fault.to_string().contains("some.node"))
                    }
                    Ok(_) => assert!(index != victim && *answer == sound[index]),
                }
            }
        }
    }
}

/// Which graph each step ran, and over how many rows or cells.
fn recorder()
-> (Arc<Mutex<Vec<(usize, usize)>>>, impl Fn(&Step) -> Result<()> + Send + Sync + 'static) {
    let steps = Arc::new(Mutex::new(Vec::new()));
    (steps.clone(), move |step: &Step| {
        steps.lock().unwrap().push((step.graph, step.spans[0].len()));
        Ok(())
    })
}

#[tokio::test]
async fn text_keeps_flowing_between_the_slices_of_a_large_picture() {
    let (steps, hook) = recorder();
    all_at_once(&[text(30, 5, 1500), picture(400, "a")], Arc::new(hook)).await;
    let steps = steps.lock().unwrap();
    let turns =
        steps.chunk_by(|a, b| (a.0 == TOWER) == (b.0 == TOWER)).filter(|run| run[0].0 == TOWER);
    let cells: Vec<usize> = turns.map(|run| run.iter().map(|(_, cells)| cells).sum()).collect();
    let (all, most) = (cells.iter().sum::<usize>(), cells.iter().max().unwrap());
    assert!(all > 800 && 10 * most < all, "{most} of {all} cells in one turn");
}

#[tokio::test]
async fn a_second_question_about_a_picture_does_not_encode_it_again() {
    let (steps, hook) = recorder();
    let engine = start(|settings| settings.enable_prefix_caching = false, hook);
    let mut encoded = Vec::new();
    for request in [picture(40, "What?"), picture(40, "And why?"), picture(60, "What?")] {
        drain(engine.generate(request).await.unwrap()).await.unwrap();
        encoded.push(steps.lock().unwrap().drain(..).any(|(graph, _)| graph == TOWER));
    }
    assert_eq!(encoded, [true, false, true]);
}

#[tokio::test]
async fn a_step_that_never_returns_fails_health_and_those_who_wait() {
    let (gate, timeout) = (Gate::default(), Duration::from_millis(300));
    let inside = gate.clone();
    let engine = start(
        |settings| settings.step_timeout = timeout,
        move |_| {
            inside.pass();
            Ok(())
        },
    );
    tokio::time::sleep(2 * timeout).await;
    assert_eq!(engine.health(), Ok(()), "being idle is not being stuck");

    gate.set_closed(true);
    let waiting = engine.generate(text(30, 5, 5)).await.unwrap();
    assert_eq!(drain(waiting).await, Err(Fault::Stalled(timeout)));
    assert_eq!(engine.health(), Err(Fault::Stalled(timeout)));
    let late = engine.generate(text(30, 5, 5)).await.err();
    assert_eq!(late, Some(Refusal::Fault(Fault::Stalled(timeout))));

    gate.set_closed(false);
    while engine.health().is_err() {
        tokio::task::yield_now().await;
    }
}

#[tokio::test]
async fn leaving_stops_the_work_within_a_step() {
    let (gate, (steps, record)) = (Gate::default(), recorder());
    let inside = gate.clone();
    let engine = start(|_| (), move |step| record(step).map(|()| inside.pass()));
    gate.set_closed(true);
    let generation = engine.generate(text(30, 5, 1000)).await.unwrap();
    while steps.lock().unwrap().is_empty() {
        tokio::task::yield_now().await;
    }
    drop(generation);
    gate.set_closed(false);
    while engine.stats().running > 0 {
        tokio::task::yield_now().await;
    }
    assert_eq!(*steps.lock().unwrap(), [(BODY, 5), (HEAD, 1)]);
    assert_eq!(engine.stats().used_blocks, 0);
}
