//! Passes over a whole row of logits. Each works in lanes, so that the compiler vectorises it, and
//! none sorts the vocabulary.

use std::f32::consts::{LN_2, LOG2_E};

use crate::Logprobs;

const LANES: usize = 16;

/// Folds each lane of a row separately.
#[inline]
fn fold(row: &[f32], start: f32, step: impl Fn(f32, f32) -> f32) -> [f32; LANES] {
    let (whole, rest) = row.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for chunk in whole {
        lanes = std::array::from_fn(|lane| step(lanes[lane], chunk[lane]));
    }
    lanes.iter_mut().zip(rest).for_each(|(lane, &x)| *lane = step(*lane, x));
    lanes
}

pub fn all_finite(row: &[f32]) -> bool {
    fold(row, 0.0, |sum, x| sum + x * 0.0) == [0.0; LANES]
}

pub fn greatest(row: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    fold(row, f32::NEG_INFINITY, larger).into_iter().fold(f32::NEG_INFINITY, larger)
}

/// The first token with the greatest logit.
pub fn best(row: &[f32]) -> u32 {
    const RUN: usize = 512;
    let tops = row.chunks(RUN).map(greatest).enumerate();
    let (run, top) = tops.reduce(|a, b| if b.1 > a.1 { b } else { a }).unwrap_or_default();
    (run * RUN + row[run * RUN..].iter().position(|&x| x == top).unwrap_or(0)) as u32
}

/// The sum of the weights above `floor`.
pub fn mass_above(weights: &[f32], floor: f32) -> f64 {
    let run = |run| fold(run, 0.0, |sum, x| sum + if x > floor { x } else { 0.0 });
    weights.chunks(1024).map(|weights| f64::from(run(weights).iter().sum::<f32>())).sum()
}

/// Sets `weights` to `exp((logit - top) / temperature)`.
pub fn weigh(row: &[f32], top: f32, temperature: f32, weights: &mut Vec<f32>) {
    let scale = LOG2_E / temperature;
    weights.clear();
    weights.extend(row.iter().map(|logit| exp2((logit - top) * scale)));
}

/// `2^x` for `x <= 0`, to 2 parts in 10^7, and 0 below -126.5. Unlike libm's, it has no branch.
#[inline]
fn exp2(x: f32) -> f32 {
    // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    let x = if x > -127.0 { x } else { -127.0 };
    let biased = x + ROUNDER;
    let f = (x - (biased - ROUNDER)) * LN_2;
    let series =
        [120.0f32, 24.0, 6.0, 2.0, 1.0, 1.0].iter().fold(1.0 / 720.0, |s, n| s * f + 1.0 / n);
    series * f32::from_bits(biased.to_bits() << 23)
}

/// Sets `top` to the `count` greatest logits with their tokens, best first, ties by id.
pub fn top(row: &[f32], count: usize, top: &mut Vec<(u32, f32)>) {
    let order = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    top.clear();
    let Some(last) = count.checked_sub(1) else { return };
    // Once the bar has risen, almost every run is passed over after one vector maximum.
    let mut bar = f32::NEG_INFINITY;
    for (run, first) in row.chunks(64).zip((0..).step_by(64)) {
        if greatest(run) > bar {
            top.extend((first..).zip(run.iter().copied()).filter(|&(_, logit)| logit > bar));
            if top.len() >= 2 * count {
                bar = top.select_nth_unstable_by(last, order).1.1;
                top.truncate(count);
            }
        }
    }
    top.sort_unstable_by(order);
    top.truncate(count);
}

/// What a row says of `token`, and its `alternatives` likeliest tokens.
pub fn logprobs(row: &[f32], token: u32, alternatives: usize, weights: &mut Vec<f32>) -> Logprobs {
    let (peak, own) = (greatest(row), row[token as usize]);
    weigh(row, peak, 1.0, weights);
    let log_total = mass_above(weights, 0.0).ln() as f32;
    let logprob = |logit: f32| (logit - peak - log_total).max(f32::MIN);
    let mut best = Vec::new();
    top(row, alternatives, &mut best);
    Logprobs {
        logprob: logprob(own),
        rank: 1 + row.iter().map(|&logit| u32::from(logit > own)).sum::<u32>(),
        top: best.iter().map(|&(token, logit)| (token, logprob(logit))).collect(),
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn passes_agree_with_sorting_and_libm() {
        let mut rng = SmallRng::seed_from_u64(0);
        for len in [1, 15, 16, 17, 513, 5000] {
            // Quarters, so that there are ties.
            let row: Vec<f32> = (0..len).map(|_| rng.random_range(-80..80) as f32 / 4.0).collect();
            let mut sorted: Vec<(u32, f32)> = (0..).zip(row.iter().copied()).collect();
            sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
            assert_eq!(best(&row), sorted[0].0);
            for count in [0, 1, 5, 200, 9000] {
                let mut found = Vec::new();
                top(&row, count, &mut found);
                assert_eq!(found, sorted[..count.min(len)]);
            }

            let log_total = row.iter().map(|&x| f64::from(x).exp()).sum::<f64>().ln();
            let found = logprobs(&row, 0, 1, &mut Vec::new());
            assert!((f64::from(found.logprob) - (f64::from(row[0]) - log_total)).abs() < 1e-5);
            assert_eq!(sorted[found.rank as usize - 1].0, 0);

            assert!(all_finite(&row));
            for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                assert!(!all_finite(&[&row[..], &[bad]].concat()));
            }
        }
    }
}
