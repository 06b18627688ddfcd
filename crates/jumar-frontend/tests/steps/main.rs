//! The step loop over a backend that watches every step, and can spoil or hold up any of them.

mod devices;
mod drafters;
mod limits;
mod overlap;
mod pacing;
mod policies;
mod pools;

use std::mem::discriminant;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jumar_cpu::{Cpu, Kernels};
use jumar_engine::{Speculation, Stats};
use jumar_frontend::{
    Attachment, Bytes, ChatTokenizer, EngineClient, Event, EventKind, Fault, Generation,
    MediaOptions, Planned, Prompt, Refusal, Request, Settings, StepStats,
};
use jumar_graph::reference::Reference;
use jumar_graph::{
    Backend, BlockCopy, Cache, Checkpoint, Compiled, Data, Error, Footprint, Graph, Kind, KvFormat,
    Node, Program, Result, Step, Value,
};
use jumar_models::{Model, Options};
use jumar_text::{Chat, Message, Part, Role};

const BODY: usize = 0;
const HEAD: usize = 1;
const TOWER: usize = 2;
const POISON: u32 = 17;
const VISION: &str = "qwen2_5_vl";

/// Which of [`BODY`], [`HEAD`] and [`TOWER`] a step runs.
fn part_of(step: &Step) -> usize {
    if step.graph == 0 { step.stage } else { TOWER }
}

type Hook = Arc<dyn Fn(&Step) -> Result<()> + Send + Sync>;

/// A backend at each stage of its life, with a hook that runs after every step.
struct Hooked<T>(T, Hook);

impl<B: Backend> Backend for Hooked<B> {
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
    fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<(), Error> {
        self.0.copy_blocks(copies)
    }

    fn run(&mut self, step: &Step) -> Result<()> {
        self.0.run(step).and_then(|()| self.1(step))
    }

    fn output(&self, graph: usize, value: Value) -> &[f32] {
        self.0.output(graph, value)
    }
}

fn hooked(hook: impl Fn(&Step) -> Result<()> + Send + Sync + 'static) -> Hooked<Cpu> {
    let kernels = Kernels::available().next().unwrap();
    Hooked(Cpu { kernels, threads: 1, quantize: None, kv_format: KvFormat::Wide }, Arc::new(hook))
}

fn start(
    adjust: impl FnOnce(&mut Settings),
    hook: impl Fn(&Step) -> Result<()> + Send + Sync + 'static,
) -> EngineClient {
    start_on(&hooked(hook), adjust)
}

fn start_on(backend: &dyn Backend, adjust: impl FnOnce(&mut Settings)) -> EngineClient {
    try_start(VISION, &[backend], adjust).unwrap()
}

fn try_start(
    family: &str,
    backends: &[&dyn Backend],
    adjust: impl FnOnce(&mut Settings),
) -> Result<EngineClient> {
    let (model, text, planned) = plan(family, backends, adjust)?;
    EngineClient::start(model, text, planned, &|_| ())
}

fn plan(
    family: &str,
    backends: &[&dyn Backend],
    adjust: impl FnOnce(&mut Settings),
) -> Result<(Model, ChatTokenizer, Planned)> {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/models");
    let (folder, mut settings) =
        (fixtures.join(family).join("model"), Settings::new(Bytes(u64::MAX)));
    settings.requests.media.access.local_path = Some(fixtures);
    settings.resources.replicas = backends.len();
    adjust(&mut settings);
    let options = Options { drafter: drafters::source(&folder, &settings), ..Options::default() };
    let model = Model::open(&folder, &options).unwrap();
    let planned = Planned::new(&model, backends, &settings)?;
    Ok((model, ChatTokenizer::open(&folder).unwrap(), planned))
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
    let attachments = vec![Attachment { url, frames: Vec::new(), field: "image".into(), options }];
    greedy(Prompt::Chat { chat: Chat { messages, ..Chat::default() }, attachments }, 4)
}

/// The tokens and their logprobs.
async fn drain(mut generation: Generation) -> Result<Vec<Event>, Fault> {
    let mut events = Vec::new();
    while let Some(event) = generation.next().await {
        let event = Event { step: StepStats::default(), ..event? };
        events.extend(Some(event).filter(|event| matches!(event.kind, EventKind::Token { .. })));
    }
    Ok(events)
}

async fn answer(engine: &EngineClient, request: Request) -> Vec<Event> {
    drain(engine.generate(request).await.unwrap()).await.unwrap()
}

async fn until(is_so: impl Fn() -> bool) {
    let watch = async {
        while !is_so() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), watch).await.expect("it never happened");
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
    all_at_once_on(hooked(move |step| hook(step)), requests).await
}

async fn all_at_once_on(
    backend: impl Backend,
    requests: &[Request],
) -> Vec<Result<Vec<Event>, Fault>> {
    all_at_once_in(VISION, backend, requests, |_| ()).await.0
}

async fn all_at_once_in(
    family: &str,
    backend: impl Backend,
    requests: &[Request],
    adjust: impl FnOnce(&mut Settings),
) -> (Vec<Result<Vec<Event>, Fault>>, Stats) {
    let (gate, mut generations, mut answers) = (Gate::default(), Vec::new(), Vec::new());
    let inside = gate.clone();
    let wait = move |_: &Step| {
        inside.pass();
        Ok(())
    };
    let backend = Hooked(backend, Arc::new(wait));
    let adjust = |settings: &mut Settings| {
        settings.engine.max_num_batched_tokens = 64;
        adjust(settings);
    };
    let engine = try_start(family, &[&backend], adjust).unwrap();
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
    (answers, engine.stats())
}

#[tokio::test]
async fn a_fault_in_a_mixed_batch_fails_only_its_cause() {
    let requests =
        [text(30, 5, 30), text(10, 20, 5), picture(40, "a"), text(50, 150, 5), picture(90, "b")];
    let sound = all_at_once(&requests, Arc::new(|_| Ok(()))).await;
    assert!(sound.iter().all(Result::is_ok));

    let has_poison = |tokens: &[u32]| tokens.windows(2).any(|pair| pair == [POISON, POISON + 1]);
    let is_poisoned = move |step: &Step| match (part_of(step), step.inputs) {
        (BODY, [Data::Indices(tokens), ..]) => has_poison(tokens),
        (HEAD, _) => step.sampling.iter().any(|row| has_poison(bytemuck::cast_slice(row.prompt))),
        _ => step.stage == 2 && step.spans[0].end > 80,
    };

    for (graph, victim) in [(BODY, 1), (HEAD, 1), (TOWER, 4)] {
        for panics in [false, true] {
            let hook = move |step: &Step| match part_of(step) == graph && is_poisoned(step) {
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

/// Spoils one node, in the rows of one request: in the body, the one whose prompt ends in
/// [`POISON`]; in the tower, the one whose picture has more than ten cells.
fn saboteur(graph: usize, target: Node, panics: bool) -> Reference {
    let large = AtomicBool::new(false);
    let probe = move |step: &Step, node: &Node, rows: &mut [f32]| {
        let row = match (part_of(step), step.inputs) {
            (BODY, [Data::Indices(tokens), _, Data::Indices(kept), ..]) => {
                match node.shape.rows.dim.index() {
                    0 => tokens.iter().position(|&token| token == POISON),
                    1 => kept.iter().position(|&row| tokens[row as usize] == POISON),
                    _ => None,
                }
            }
            (TOWER, inputs) => {
                if let [_, _, Data::Indices(whole), ..] = inputs {
                    large.store(whole[1] > 40, Ordering::SeqCst);
                }
                large.load(Ordering::SeqCst).then_some(0)
            }
            _ => None,
        };
        let is_target =
            node.name == target.name && discriminant(&node.op) == discriminant(&target.op);
        if let Some(row) = row.filter(|_| part_of(step) == graph && is_target) {
            assert!(!panics, "{}: it broke", node.name);
            rows[row * node.shape.width] = f32::NAN;
        }
    };
    Reference { probe: Some(Arc::new(probe)) }
}

#[tokio::test]
async fn a_panic_or_a_nan_at_any_kind_of_op_spares_the_others_and_names_the_node() {
    let mut requests = [text(30, 5, 12), text(POISON - 5, 6, 2), picture(1, "a"), picture(12, "b")];
    if let Prompt::Chat { attachments, .. } = &mut requests[2].prompts[0] {
        attachments[0].options.max_pixels = Some(6 * 28 * 28);
    }
    let kinds = Arc::new(Mutex::new(Vec::<(usize, Node)>::new()));
    let seen = kinds.clone();
    let survey = move |step: &Step, node: &Node, _: &mut [f32]| {
        let mut seen = seen.lock().unwrap();
        let known = |(graph, other): &(usize, Node)| {
            *graph == part_of(step) && discriminant(&other.op) == discriminant(&node.op)
        };
        if part_of(step) != HEAD && node.shape.kind == Kind::Float && !seen.iter().any(known) {
            seen.push((part_of(step), node.clone()));
        }
    };
    let sound = all_at_once_on(Reference { probe: Some(Arc::new(survey)) }, &requests).await;
    let kinds = kinds.lock().unwrap().clone();
    let distinct: std::collections::HashSet<_> =
        kinds.iter().map(|(_, n)| discriminant(&n.op)).collect();
    assert_eq!(distinct.len(), 13, "every op is covered");

    for ((graph, node), panics) in kinds.iter().flat_map(|kind| [(kind, false), (kind, true)]) {
        let answers = all_at_once_on(saboteur(*graph, node.clone(), panics), &requests).await;
        let (victim, mut expected) = (if *graph == BODY { 1 } else { 3 }, sound.clone());
        let Err(fault) = &answers[victim] else { panic!("{} went unnoticed", node.name) };
        assert!(fault.to_string().contains(&format!("{}:", node.name)), "{}: {fault}", node.name);
        expected[victim] = Err(fault.clone());
        assert!(answers == expected, "a fault at {} reached others", node.name);
    }
}

#[tokio::test]
async fn outsize_replies_wait_only_for_each_other() {
    let engine = start(|_| (), |_| Ok(()));
    let echo_bytes = engine.budget().replies.limit / 2;
    let outsize = || Request { n: 8, logprobs: Some(20), echo_bytes, ..text(30, 5, 2000) };
    // Unread, it keeps the memory of its reply.
    let first = engine.generate(outsize()).await.unwrap();
    let mut second = std::pin::pin!(engine.generate(outsize()));
    tokio::select! {
        biased;
        _ = &mut second => panic!("there is no room for it yet"),
        plain = engine.generate(text(30, 5, 3)) => {
            assert_eq!(drain(plain.unwrap()).await.unwrap().len(), 3);
        }
    }
    drop(first);
    assert_eq!(second.await.unwrap().choices(), 8);
}

#[tokio::test]
async fn a_request_that_waits_behind_unread_replies_is_told_to_come_back() {
    let engine = start(|_| (), |_| Ok(()));
    let large = || Request { echo_bytes: engine.budget().replies.limit / 3 * 2, ..text(30, 5, 3) };
    let unread = engine.generate(large()).await.unwrap();
    assert_eq!(engine.generate(large()).await.err(), Some(Refusal::Crowded));
    assert_eq!(drain(unread).await.unwrap().len(), 3);
    assert!(engine.generate(large()).await.is_ok());
}

#[tokio::test]
async fn a_padded_url_draws_on_the_same_allowance() {
    let engine =
        start(|settings| settings.requests.media.memory = Some(Bytes(20 << 10)), |_| Ok(()));
    for padding in [0, 20_000] {
        let mut request = picture(4, "a");
        if let Prompt::Chat { attachments, .. } = &mut request.prompts[0] {
            attachments[0].url += &" ".repeat(padding);
        }
        let refusal = engine.generate(request).await.err().unwrap().to_string();
        assert!(refusal.contains("the limit of 4 KiB"), "{refusal}");
    }
}

#[tokio::test]
async fn a_step_that_fails_only_with_a_guess_is_run_without() {
    let mut request = text(30, 5, 40);
    request.sampling.logit_bias = vec![(40, 100.0)];
    let rules = Speculation::ngram(4, 1..=4).fixed();
    let refuse_guesses = |step: &Step| match step.sequences {
        [sequence] if sequence.positions.start > 0 && sequence.positions.len() > 1 => {
            Err(Error::at("a.node", "no"))
        }
        _ => Ok(()),
    };
    let guessing = start(|settings| settings.engine.speculation = Some(rules), refuse_guesses);
    let expected = drain(start(|_| (), |_| Ok(())).generate(request.clone()).await.unwrap()).await;
    assert!(drain(guessing.generate(request).await.unwrap()).await == expected && expected.is_ok());
}

#[tokio::test]
async fn a_fault_in_a_draft_after_the_stop_token_fails_nobody() {
    // The answer is 40 and then the stop token 41, which the prompt suggests as a draft.
    let mut request = greedy(Prompt::Tokens(vec![30, 40, 41, 32, 30]), 9);
    request.sampling.logit_bias = vec![(40, 50.0), (41, 100.0)];
    (request.stopping.tokens, request.stopping.min_tokens) = (vec![41], 1);
    let was_spoilt = Arc::new(AtomicBool::new(false));
    let seen = was_spoilt.clone();
    let spoil = move |step: &Step, node: &Node, rows: &mut [f32]| {
        if let [Data::Indices([40, 41, ..]), ..] = step.inputs
            && node.name.ends_with("embed_tokens")
            && part_of(step) == BODY
        {
            rows[node.shape.width] = f32::NAN;
            seen.store(true, Ordering::SeqCst);
        }
    };
    let rules = Speculation::ngram(4, 1..=4).fixed();
    let backend = Reference { probe: Some(Arc::new(spoil)) };
    let engine = start_on(&backend, |settings| settings.engine.speculation = Some(rules));
    assert_eq!(answer(&engine, request).await.len(), 2);
    assert!(was_spoilt.load(Ordering::SeqCst));
}

/// Which part each step ran, and over how many rows or cells.
type Log = Arc<Mutex<Vec<(usize, usize)>>>;

fn recorder() -> (Log, impl Fn(&Step) -> Result<()> + Send + Sync + 'static) {
    let steps = Arc::new(Mutex::new(Vec::new()));
    (steps.clone(), move |step: &Step| {
        steps.lock().unwrap().push((part_of(step), step.spans[0].len() + step.sampling.len()));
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
async fn a_picture_is_encoded_once_for_each_cache_salt() {
    let (steps, hook) = recorder();
    let engine = start(|settings| settings.engine.enable_prefix_caching = false, hook);
    let mut encoded = Vec::new();
    let salted = || Request { cache_salt: Some([1; 32]), ..picture(40, "What?") };
    for request in
        [picture(40, "What?"), picture(40, "And why?"), picture(60, "What?"), salted(), salted()]
    {
        drain(engine.generate(request).await.unwrap()).await.unwrap();
        encoded.push(steps.lock().unwrap().drain(..).any(|(graph, _)| graph == TOWER));
    }
    assert_eq!(encoded, [true, false, true, true, false]);
}

#[tokio::test]
async fn a_step_that_never_returns_fails_health_and_those_who_wait() {
    let (gate, timeout) = (Gate::default(), Duration::from_millis(300));
    let inside = gate.clone();
    let engine = start(
        |settings| settings.engine.step_timeout = timeout,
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

#[tokio::test]
async fn guessing_saves_steps_and_changes_nothing() {
    for temperature in [0.0, 1.0] {
        // An answer of two tokens repeats itself often, and is guessed wrongly often too.
        let mut request = Request { n: 2, ..text(30, 5, 200) };
        request.sampling.logit_bias = vec![(40, 60.0), (41, 60.0)];
        (request.sampling.temperature, request.sampling.seed) = (Some(temperature), Some(1));
        let mut runs = Vec::new();
        for speculation in [None, Some(Speculation::ngram(4, 2..=4).fixed())] {
            let (steps, hook) = recorder();
            let engine = start(|settings| settings.engine.speculation = speculation, hook);
            let mut events = drain(engine.generate(request.clone()).await.unwrap()).await.unwrap();
            events.sort_by_key(|event| event.choice);
            runs.push((events, steps.lock().unwrap().len()));
        }
        assert!(runs[0].0 == runs[1].0 && runs[0].0.len() == 400);
        assert!(runs[1].1 < runs[0].1, "{} steps, and {} without", runs[1].1, runs[0].1);
    }
}
