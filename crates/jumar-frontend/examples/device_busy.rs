//! How busy the engine keeps a device whose step takes a fixed 10 ms and no CPU, with 192 streams,
//! a quarter of them under a JSON schema. Of the model's folder, only the tokenizer and the sizes
//! are used.
//!
//! `cargo run --release --example device_busy -- MODEL_FOLDER [SECONDS]`

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use jumar_frontend::{
    Bytes, ChatTokenizer, Constraint, EngineClient, OutputFormat, Planned, Prompt, Request,
    Settings,
};
use jumar_graph::{
    Backend, Cache, Checkpoint, Compiled, Footprint, Graph, Program, Result, Sampled, SamplingRow,
    Step, TokenId, Value,
};
use jumar_models::{Model, Options, decoder};

const STREAMS: usize = 192;
/// A step's 10 ms, divided between its two stages.
const BODY_TIME: Duration = Duration::from_millis(9);
const HEAD_TIME: Duration = Duration::from_millis(1);
const SCHEMA: &str = r#"{"type": "array", "minItems": 8, "items": {"type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "roped": {"type": "boolean"}},
    "required": ["name", "age", "roped"], "additionalProperties": false}}"#;

static BUSY_MICROS: AtomicU64 = AtomicU64::new(0);
static STEPS: AtomicU64 = AtomicU64::new(0);
static MASKED_ROWS: AtomicU64 = AtomicU64::new(0);

/// A backend, at every stage of its life, that sleeps and then chooses tokens at random.
#[derive(Clone, Default)]
struct Sleeper {
    graphs: usize,
    vocabulary: usize,
    sampled: Vec<Sampled>,
}

impl Backend for Sleeper {
    fn describe(&self) -> String {
        "a device that sleeps".into()
    }

    fn compile(&self, graphs: &[Graph], _: &dyn Checkpoint) -> Result<Box<dyn Compiled>> {
        Ok(Box::new(Self { graphs: graphs.len(), ..self.clone() }))
    }
}

impl Compiled for Sleeper {
    fn footprint(&self) -> Footprint {
        let activations = vec![0; self.graphs];
        Footprint {
            activations,
            cache_bytes: jumar_graph::ByPool::only_full(64),
            block_multiple: 1,
            ..Footprint::default()
        }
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

impl Program for Sleeper {
    fn run(&mut self, step: &Step) -> Result<()> {
        let (began, is_body) = (Instant::now(), step.stage == decoder::BODY);
        self.sampled = step.sampling.iter().map(|row| choose(row, self.vocabulary)).collect();
        let time = if is_body { BODY_TIME } else { HEAD_TIME };
        std::thread::sleep(time.saturating_sub(began.elapsed()));
        BUSY_MICROS.fetch_add(began.elapsed().as_micros() as u64, Relaxed);
        STEPS.fetch_add(is_body.into(), Relaxed);
        MASKED_ROWS.fetch_add(
            step.sampling.iter().filter(|row| row.mask.is_some()).count() as u64,
            Relaxed,
        );
        Ok(())
    }

    fn output(&self, _: usize, _: Value) -> &[f32] {
        bytemuck::cast_slice(&self.sampled)
    }

    fn copy_blocks(&mut self, _: &[jumar_graph::BlockCopy]) -> Result<()> {
        Ok(())
    }
}

/// The first token that the mask allows, from a random place on. Half of the time that place is
/// among the single characters at the start of the vocabulary, so that strings come to an end.
fn choose(row: &SamplingRow, vocabulary: usize) -> Sampled {
    let reach = if row.random(0) < 0.5 { 20 } else { vocabulary };
    let start = (row.random(1) * reach as f64) as usize;
    let Some(words) = row.mask else { return Sampled::token(TokenId(start as u32)) };
    let word = (start / 32..words.len()).chain(0..).find(|&word| words[word] != 0).unwrap_or(0);
    let turn = start as u32 % 32;
    let bit = (turn + words[word].rotate_right(turn).trailing_zeros()) % 32;
    Sampled::token(TokenId(32 * word as u32 + bit))
}

/// Sends one request after another, and reads each one's events as they come.
async fn client(engine: EngineClient, number: usize) {
    let mut request = Request::new(vec![Prompt::Tokens(vec![100 + number as u32; 16])]);
    (request.stopping.max_tokens, request.stopping.ignore_eos) = (Some(200 + number as u64), true);
    request.stopping.strings = vec!["\n\nUser:".into()];
    let schema =
        || Constraint { shape: OutputFormat::JsonText(SCHEMA.into()), field: "schema".into() };
    request.constraint = number.is_multiple_of(4).then(schema);
    loop {
        let mut generation = engine.generate(request.clone()).await.expect("it is accepted");
        while let Some(event) = generation.next().await {
            event.expect("it is answered");
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let folder = PathBuf::from(args.next().ok_or("give a model's folder")?);
    let seconds = args.next().map_or(Ok(10), |seconds| seconds.parse())?;
    let model = Model::open(&folder, &Options::default())?;
    let mut settings = Settings::new(Bytes(16 << 30));
    (settings.engine.max_num_seqs, settings.engine.max_model_len) = (STREAMS, Some(1024));
    let sleeper = Sleeper { vocabulary: model.text.vocabulary, ..Sleeper::default() };
    let planned = Planned::new(&model, &[&sleeper], &settings)?;
    let engine = EngineClient::start(model, ChatTokenizer::open(&folder)?, planned, &|_| ())?;
    (0..STREAMS).for_each(|number| drop(tokio::spawn(client(engine.clone(), number))));

    let read = || {
        [
            BUSY_MICROS.load(Relaxed),
            STEPS.load(Relaxed),
            MASKED_ROWS.load(Relaxed),
            engine.stats().generated_tokens,
        ]
    };
    tokio::time::sleep(Duration::from_secs(2)).await;
    let (began, before) = (Instant::now(), read());
    tokio::time::sleep(Duration::from_secs(seconds)).await;
    let (elapsed, after) = (began.elapsed(), read());
    let [busy, steps, masked, tokens] = std::array::from_fn(|at| (after[at] - before[at]) as f64);
    println!(
        "the device was busy {:.1}% of the time; a step gave {:.1} tokens of {STREAMS}, and {:.1} of {} under the schema",
        100.0 * busy / elapsed.as_micros() as f64,
        tokens / steps,
        masked / steps,
        STREAMS / 4
    );
    Ok(())
}
