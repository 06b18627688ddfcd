//! Measures and prints what a way of running a model costs in accuracy.

use std::path::Path;

use anyhow::Result;
use jumar_engine::accuracy::{self, WINDOW};
use jumar_text::Tokenizer;

use crate::process;
use crate::settings::Compute;

/// About 3,000 tokens of ordinary English, written by a language model for this purpose.
const PROSE: &str = include_str!("../assets/prose.txt");

/// Compares the model in `candidate`, run as `compute` says, with that in `source` in f32.
pub fn report(source: &Path, candidate: &Path, compute: &Compute) -> Result<()> {
    let tokens = Tokenizer::open(source)?.encode(PROSE, false)?;
    let (reference, candidate) = (compute.exact().open(source)?, compute.open(candidate)?);
    let bar = process::progress("measuring accuracy", 2 * tokens.len() as u64);
    let (reference, candidate) = ((&reference.0, &*reference.1), (&candidate.0, &*candidate.1));
    let found = accuracy::compare(reference, candidate, &tokens, || bar.inc(1))?;
    bar.finish_and_clear();

    let (before, after) = (found.reference_perplexity, found.perplexity);
    println!("Against float32, over {} tokens of prose in windows of {WINDOW}:", found.tokens);
    println!("  mean KL divergence  {:.5}", found.divergence);
    println!(
        "  perplexity          {before:.3} -> {after:.3} ({:+.2}%)",
        100.0 * (after / before - 1.0)
    );
    println!("  same best token     {:.1}%", 100.0 * found.agreement);
    Ok(())
}
