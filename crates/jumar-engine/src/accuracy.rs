//! How far one way of running a model strays from another, over a text.

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};

use jumar_graph::{
    AttentionBounds, Backend, BlockTables, Cache, Data, Error, Graph, Program, Result,
    SequenceRows, Step,
};
use jumar_models::decoder::{self, BODY, HEAD, Output, Sizes};
use jumar_models::{Calibration, Model, TextConfig};

/// The text is read in windows of this many tokens, each on its own.
pub const WINDOW: usize = 512;
const HEAD_ROWS: usize = 32;

/// A model, and the backend that runs it.
pub type Subject<'a> = (&'a Model, &'a dyn Backend);

/// The comparison, over every token that has a predecessor in its window.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accuracy {
    /// How many tokens were predicted.
    pub tokens: usize,
    /// The mean KL divergence of the candidate from the reference, in nats.
    pub divergence: f64,
    /// The reference's perplexity.
    pub reference_perplexity: f64,
    /// The candidate's.
    pub perplexity: f64,
    /// The share of positions at which both rank the same token first.
    pub agreement: f64,
}

/// A reference's logits over a text. They wait in a temporary file, so that only one model at a
/// time is in memory.
pub struct Baseline {
    tokens: Vec<u32>,
    logits: File,
}

impl Baseline {
    /// Runs `reference` over `tokens`, calling `progress` once for each prediction.
    pub fn record(reference: Subject, tokens: Vec<u32>, progress: impl Fn()) -> Result<Self> {
        let mut writer = BufWriter::new(tempfile::tempfile().map_err(io)?);
        predict(reference, &tokens, |logits, _| {
            progress();
            writer.write_all(bytemuck::cast_slice(logits)).map_err(io)
        })?;
        Ok(Self { tokens, logits: writer.into_inner().map_err(|error| io(error.into_error()))? })
    }

    /// The text.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Runs `candidate` over the same text, calling `progress` once for each prediction.
    pub fn compare(&self, candidate: Subject, progress: impl Fn()) -> Result<Accuracy> {
        let (mut reader, mut sums) = (BufReader::new(&self.logits), Accuracy::default());
        reader.rewind().map_err(io)?;
        let mut expected = vec![0f32; candidate.0.text.vocabulary];
        predict(candidate, &self.tokens, |logits, next| {
            progress();
            reader.read_exact(bytemuck::cast_slice_mut(&mut expected)).map_err(io)?;
            let (p, q) = (log_softmax(&expected), log_softmax(logits));
            sums.tokens += 1;
            sums.divergence += p.iter().zip(&q).map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
            sums.reference_perplexity -= p[next as usize];
            sums.perplexity -= q[next as usize];
            sums.agreement += f64::from(best(&expected) == best(logits));
            Ok(())
        })?;
        let count = sums.tokens as f64;
        Ok(Accuracy {
            tokens: sums.tokens,
            divergence: sums.divergence / count,
            reference_perplexity: (sums.reference_perplexity / count).exp(),
            perplexity: (sums.perplexity / count).exp(),
            agreement: sums.agreement / count,
        })
    }
}

fn io(error: std::io::Error) -> Error {
    Error::at("temporary file", error)
}

/// Records the activations of a float model over `tokens`, telling `progress` how many it has read.
pub fn calibrate(
    subject: Subject,
    tokens: &[u32],
    calibration: &mut Calibration,
    progress: impl Fn(usize),
) -> Result<()> {
    let graph = calibration.graph().clone();
    let mut program = load(subject, std::slice::from_ref(&graph))?;
    for window in tokens.chunks(Calibration::WINDOW) {
        run_body(&mut *program, &subject.0.text, window)?;
        for &value in graph.outputs() {
            calibration.record(value, program.output(0, value));
        }
        progress(window.len());
    }
    Ok(())
}

fn load((model, backend): Subject, graphs: &[Graph]) -> Result<Box<dyn Program>> {
    let cache = Cache::of(1, WINDOW);
    backend.compile(graphs, &model.weights)?.load(&model.weights, cache, &|_| ())
}

/// Reads `window` from position 0, and keeps every row but the last.
fn run_body(
    program: &mut dyn Program,
    config: &TextConfig,
    window: &[u32],
) -> Result<decoder::Inputs> {
    let length = window.len() as u32;
    let mut inputs = decoder::Inputs::new(config, window.to_vec(), (0..length).map(|at| [at; 3]));
    inputs.kept.extend(0..length - 1);
    let sequences = &[SequenceRows { positions: 0..window.len(), tables: &BlockTables::of([0]) }];
    let (spans, data) = (&inputs.spans(), &inputs.data());
    program.run(&Step { stage: BODY, spans, inputs: data, sequences, ..Step::default() })?;
    Ok(inputs)
}

/// Gives `visit` the logits at each position, and the token that follows it.
fn predict(
    subject: Subject,
    tokens: &[u32],
    mut visit: impl FnMut(&[f32], u32) -> Result<()>,
) -> Result<()> {
    let config = &subject.0.text;
    let sizes = Sizes { tokens: WINDOW, logit_rows: HEAD_ROWS, features: 0 };
    let bounds = AttentionBounds { context: WINDOW, sequences: 1 };
    let graphs = [decoder::graph(config, sizes, Output::Logits)?.with_bounds(bounds)];
    let mut program = load(subject, &graphs)?;

    for window in tokens.chunks(WINDOW) {
        let body = run_body(&mut *program, config, window)?;
        for (rows, next) in body.kept.chunks(HEAD_ROWS).zip(window[1..].chunks(HEAD_ROWS)) {
            let (spans, inputs) = (&body.head_spans(rows.len()), &[Data::Indices(rows)]);
            program.run(&Step { stage: HEAD, spans, inputs, ..Step::default() })?;
            let logits = program.output(0, graphs[0].outputs()[0]).chunks(config.vocabulary);
            logits.zip(next).try_for_each(|(logits, &next)| visit(logits, next))?;
        }
    }
    Ok(())
}

/// The first token with the greatest logit.
fn best(logits: &[f32]) -> usize {
    (1..logits.len()).fold(0, |best, id| if logits[id] > logits[best] { id } else { best })
}

fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let top = logits[best(logits)];
    let log_total = logits.iter().map(|logit| f64::from((logit - top).exp())).sum::<f64>().ln();
    logits.iter().map(|logit| f64::from(logit - top) - log_total).collect()
}
