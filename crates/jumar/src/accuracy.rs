//! Runs a model over built-in texts: to measure what a way of running it costs, and to calibrate.

use std::path::Path;

use anyhow::Result;
use jumar_config::Compute;
use jumar_engine::accuracy::{self, Accuracy, Baseline, Subject, WINDOW};
use jumar_models::Calibration;
use jumar_text::Tokenizer;

use crate::output::outln;
use crate::{model, process};

/// About 3,000 tokens of ordinary English, written by a language model for this purpose.
const PROSE: &str = include_str!("../assets/prose.txt");
/// About 1,000 tokens of prose, code, mathematics and several languages, also written by a language
/// model. It shares nothing with the text that accuracy is measured on.
const CALIBRATION: &str = include_str!("../assets/calibration.txt");

/// Prints how the model in `folder`, run as `compute` says, compares with itself in f32.
pub fn report(folder: &Path, compute: &Compute) -> Result<()> {
    let reference = model::open_on_one_rank(&compute.exact(), folder)?;
    let candidate = model::open_on_one_rank(compute, folder)?;
    let baseline = baseline(folder, (&reference.0, &*reference.1))?;
    print(&measure(&baseline, (&candidate.0, &*candidate.1))?);
    Ok(())
}

/// What `reference`, whose tokenizer is in `folder`, predicts for the prose.
pub fn baseline(folder: &Path, reference: Subject) -> Result<Baseline> {
    let tokens = Tokenizer::open(folder)?.encode(PROSE, false)?;
    let bar = process::progress("running in float32", tokens.len() as u64);
    Ok(Baseline::record(reference, tokens, || bar.inc(1))?)
}

pub fn measure(baseline: &Baseline, candidate: Subject) -> Result<Accuracy> {
    let bar = process::progress("measuring accuracy", baseline.tokens().len() as u64);
    Ok(baseline.compare(candidate, || bar.inc(1))?)
}

pub fn calibrate(folder: &Path, float: Subject, calibration: &mut Calibration) -> Result<()> {
    let tokens = Tokenizer::open(folder)?.encode(CALIBRATION, false)?;
    let bar = process::progress("calibrating", tokens.len() as u64);
    Ok(accuracy::calibrate(float, &tokens, calibration, |read| bar.inc(read as u64))?)
}

/// The rise in perplexity, in percent.
pub fn increase(found: &Accuracy) -> f64 {
    100.0 * (found.perplexity / found.reference_perplexity - 1.0)
}

pub fn print(found: &Accuracy) {
    let (before, after) = (found.reference_perplexity, found.perplexity);
    outln!("Against float32, over {} tokens of prose in windows of {WINDOW}:", found.tokens);
    outln!("  mean KL divergence  {:.5}", found.divergence);
    outln!("  perplexity          {before:.3} -> {after:.3} ({:+.2}%)", increase(found));
    outln!("  same best token     {:.1}%", 100.0 * found.agreement);
}
