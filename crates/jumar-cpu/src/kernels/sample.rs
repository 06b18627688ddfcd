//! Chooses a token from each row of logits, without sorting the vocabulary.
//!
//! One pass finds the largest logit of each short run. Every filter is then a floor on the logits,
//! and every further pass is a sum over the logits that reach a floor, which skips the runs that
//! have none. After a top-k of 20, that leaves 20 runs out of Qwen's 594.

use std::f32::consts::LOG2_E;

use bytemuck::{cast_slice, cast_slice_mut};
use jumar_graph::{Sampled, SamplingRow, TokenId};

use crate::simd::{LANES, Simd, enter, math};
use crate::thread_pool::ThreadPool;

const RUN: usize = 16 * LANES;
/// How many logits ahead to prefetch. Those of a large batch have left the cache.
const AHEAD: usize = 4 * RUN;

/// The floats that a thread needs: a row, a bit for each token, and two numbers for each run.
pub fn scratch(vocabulary: usize) -> usize {
    vocabulary + vocabulary.div_ceil(32) + 2 * vocabulary.div_ceil(RUN)
}

/// Writes a [`Sampled`] to `out` for each of `rows`.
pub fn sample<S: Simd>(
    s: S,
    pool: &mut ThreadPool,
    (logits, vocabulary): (&[f32], usize),
    rows: &[SamplingRow],
    out: &mut [f32],
) {
    pool.chunks(&mut out[..rows.len() * Sampled::WORDS], Sampled::WORDS, |index, out, scratch| {
        let sampled =
            sample_row(s, &logits[index * vocabulary..][..vocabulary], &rows[index], scratch);
        out.copy_from_slice(cast_slice(&[sampled]));
    });
}

fn sample_row<S: Simd>(s: S, raw: &[f32], row: &SamplingRow, scratch: &mut [f32]) -> Sampled {
    let (adjusted, rest) = scratch.split_at_mut(raw.len());
    let (seen, rest) = rest.split_at_mut(raw.len().div_ceil(32));
    let (maxima, sums) = rest.split_at_mut(raw.len().div_ceil(RUN));
    let sums = &mut sums[..maxima.len()];

    let (mut logits, is_finite) = Logits::scan(s, raw, maxima, sums);
    if !is_finite {
        return Sampled::token(Sampled::NOT_FINITE);
    }
    let is_plain = !row.params.has_penalties()
        && row.params.logit_bias.is_empty()
        && row.banned.is_empty()
        && row.mask.is_none();
    if is_plain || row.forced.is_some() {
        let token = row.forced.unwrap_or_else(|| logits.choose(row));
        return row.logprobs.map_or(Sampled::token(token), |count| logits.describe(token, count));
    }
    adjusted.copy_from_slice(raw);
    enter!(s, adjust(row, adjusted, cast_slice_mut(seen)));
    let token = Logits::scan(s, adjusted, maxima, sums).0.choose(row);
    let describe = |count| Logits::scan(s, raw, maxima, sums).0.describe(token, count);
    row.logprobs.map_or(Sampled::token(token), describe)
}

/// Applies the bias, the penalties, the bans and the mask. `seen` has a bit for each token.
#[inline(always)]
fn adjust(row: &SamplingRow, logits: &mut [f32], seen: &mut [u32]) {
    let params = row.params;
    params.logit_bias.iter().for_each(|&(token, bias)| logits[token as usize] += bias);
    if params.repetition_penalty != 1.0 {
        for token in distinct(row.prompt.iter().chain(row.answer), seen) {
            let (logit, penalty) = (logits[token], params.repetition_penalty);
            let shrunk = if logit > 0.0 { logit / penalty } else { logit * penalty };
            logits[token] = shrunk.clamp(f32::MIN / 2.0, f32::MAX / 2.0);
        }
    }
    if params.presence_penalty != 0.0 || params.frequency_penalty != 0.0 {
        distinct(row.answer.iter(), seen)
            .for_each(|token| logits[token] -= params.presence_penalty);
        row.answer.iter().for_each(|token| logits[token.index()] -= params.frequency_penalty);
    }
    row.banned.iter().for_each(|token| logits[token.index()] = f32::MIN);
    for (run, bits) in logits.chunks_mut(32).zip(row.mask.unwrap_or_default()) {
        for (bit, logit) in (0..32).zip(run) {
            *logit = if bits >> bit & 1 == 0 { f32::NEG_INFINITY } else { *logit };
        }
    }
}

/// Each of `tokens` once.
fn distinct<'a>(
    tokens: impl Iterator<Item = &'a TokenId>,
    seen: &mut [u32],
) -> impl Iterator<Item = usize> {
    seen.fill(0);
    tokens.map(|token| token.index()).filter(|token| {
        let (word, bit) = (seen[token / 32], 1 << (token % 32));
        seen[token / 32] |= bit;
        word & bit == 0
    })
}

/// A row of logits, with what is known of each run of it.
struct Logits<'a, S> {
    s: S,
    all: &'a [f32],
    /// The largest of all.
    top: f32,
    /// The largest of each run.
    maxima: &'a [f32],
    /// Each run's part of the latest [sum](Self::sum).
    sums: &'a mut [f32],
}

impl<'a, S: Simd> Logits<'a, S> {
    /// Also tells whether every logit is finite.
    fn scan(s: S, all: &'a [f32], maxima: &'a mut [f32], sums: &'a mut [f32]) -> (Self, bool) {
        let mut top = f32::NEG_INFINITY;
        let is_finite = enter!(s, {
            // Zero times a number that is not finite is NaN.
            let (zero, mut zeros) = (s.splat(0.0), s.splat(0.0));
            for (run, maximum) in all.chunks(RUN).zip(&mut *maxima) {
                let (mut most, mut products) = (s.splat(run[0]), zero);
                each_vector(
                    s,
                    run,
                    run[0],
                    #[inline(always)]
                    |x| {
                        (most, products) = (s.max(most, x), s.mul_add(x, zero, products));
                    },
                );
                (*maximum, zeros) = (s.greatest(most), s.add(zeros, products));
                top = if *maximum > top { *maximum } else { top };
            }
            s.total(zeros) == 0.0
        });
        (Self { s, all, top, maxima, sums }, is_finite)
    }

    /// Follows the reference, which explains the loop.
    fn choose(&mut self, row: &SamplingRow) -> TokenId {
        let params = row.params;
        if params.is_greedy() || self.top <= f32::MIN {
            return self.at_least(self.top).next().map_or(TokenId(0), |(token, _)| token);
        }
        let kth = params.top_k.map_or(f32::MIN, |count| self.floor_of_best(count));
        let min_p = self.top + params.temperature * params.min_p.ln();
        let mut floor = kth.max(min_p).max(f32::MIN.next_up());
        let scale = LOG2_E / params.temperature;
        let mut mass = self.mass(floor, scale);
        let (nucleus, mut attempt) = (mass * f64::from(params.top_p), 0);
        loop {
            let drawn = self.locate(floor, scale, row.random(attempt) * mass);
            if params.top_p == 1.0 {
                return drawn;
            }
            floor = self.all[drawn.index()].next_up();
            match self.narrow(floor, scale, mass, nucleus) {
                Some(likelier) => mass = likelier,
                None => return drawn,
            }
            attempt += 1;
        }
    }

    /// `token` with its logprob and rank, and the `count` likeliest tokens.
    fn describe(&mut self, token: TokenId, count: usize) -> Sampled {
        let (own, top) = (self.all[token.index()], self.top);
        let log_total = self.mass(f32::MIN, LOG2_E).ln() as f32;
        let logprob = |logit: f32| (logit - top - log_total).max(f32::MIN);
        let rank = 1 + self.count(own.next_up()) as u32;
        let mut out = Sampled { logprob: logprob(own), rank, ..Sampled::token(token) };

        let floor = if count == 0 { f32::INFINITY } else { self.floor_of_best(count) };
        let mut best = [(TokenId(0), f32::NEG_INFINITY); Sampled::MAX_TOP];
        let best = &mut best[..count.min(self.all.len())];
        for candidate in self.at_least(floor) {
            let place = best.partition_point(|better| better.1 >= candidate.1);
            if place < best.len() {
                best[place..].rotate_right(1);
                best[place] = candidate;
            }
        }
        for (place, &(token, logit)) in best.iter().enumerate() {
            (out.top_tokens[place], out.top_logprobs[place]) = (token, logprob(logit));
        }
        out
    }

    /// The tokens that reach `floor`, with their logits, in the order of their ids.
    fn at_least(&self, floor: f32) -> impl Iterator<Item = (TokenId, f32)> {
        let runs = (0..).step_by(RUN).zip(self.all.chunks(RUN)).zip(self.maxima);
        runs.filter(move |&(_, &maximum)| maximum >= floor)
            .flat_map(|((first, run), _)| (first..).map(TokenId).zip(run.iter().copied()))
            .filter(move |&(_, logit)| logit >= floor)
    }

    /// A floor that only the `count` largest logits reach, with any that tie with the last of them.
    /// It is found by bisection over the bits of a float, so in at most 33 passes.
    fn floor_of_best(&mut self, count: usize) -> f32 {
        // Turns a float's bits into an integer of the same order, and back again.
        let flip = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
        let key = |x: f32| i64::from(flip(x.to_bits().cast_signed()));
        let float = |key: i64| f32::from_bits(flip(key as i32).cast_unsigned());

        let mut start = f32::NEG_INFINITY;
        if count >= self.all.len() {
            return start;
        } else if count <= self.maxima.len() {
            // That many runs have a logit this large, and seldom does any have two.
            self.sums.copy_from_slice(self.maxima);
            start = *self.sums.select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a)).1;
        }
        let (mut low, mut middle, mut high) = (key(start), key(start), key(self.top));
        while low < high {
            match self.count(float(middle)) {
                found if found == count => return float(middle),
                found if found > count => low = middle,
                _ => high = middle - 1,
            }
            middle = low + (high - low + 1) / 2;
        }
        float(low)
    }

    /// How many logits reach `floor`.
    fn count(&mut self, floor: f32) -> usize {
        let s = self.s;
        self.sum(
            floor,
            #[inline(always)]
            |_| s.splat(1.0),
        ) as usize
    }

    /// The sum of the [weights](weight) of the logits that reach `floor`.
    fn mass(&mut self, floor: f32, scale: f32) -> f64 {
        let (s, top) = (self.s, self.top);
        self.sum(
            floor,
            #[inline(always)]
            |x| weight(s, x, top, scale),
        )
    }

    /// Turns the latest `mass` into that above a higher `floor`, a run at a time. It gives up as soon
    /// as what is left is below `least`, which for a usual top-p is early in the row.
    fn narrow(&mut self, floor: f32, scale: f32, mut mass: f64, least: f64) -> Option<f64> {
        let (s, top, mut total) = (self.s, self.top, 0.0);
        enter!(s, {
            for ((run, &maximum), sum) in self.all.chunks(RUN).zip(self.maxima).zip(&mut *self.sums)
            {
                mass -= f64::from(std::mem::take(sum));
                if maximum >= floor {
                    *sum = sum_of_run(
                        s,
                        run,
                        floor,
                        #[inline(always)]
                        |x| weight(s, x, top, scale),
                    );
                    total += f64::from(*sum);
                }
                if total + mass < least {
                    return None;
                }
            }
            (total > 0.0).then_some(total)
        })
    }

    /// The sum of a `term` for each logit that reaches `floor`.
    fn sum(&mut self, floor: f32, term: impl Fn(S::V) -> S::V + Copy) -> f64 {
        let (s, mut total) = (self.s, 0.0);
        self.sums.fill(0.0);
        enter!(s, {
            for ((run, &maximum), sum) in self.all.chunks(RUN).zip(self.maxima).zip(&mut *self.sums)
            {
                if maximum >= floor {
                    *sum = sum_of_run(s, run, floor, term);
                    total += f64::from(*sum);
                }
            }
        });
        total
    }

    /// The token at which the latest [mass](Self::mass), added up in order, passes `target`.
    fn locate(&self, floor: f32, scale: f32, target: f64) -> TokenId {
        let (s, (run, left)) = (self.s, reach(self.sums, target));
        let logits = self.all.chunks(RUN).nth(run).unwrap_or_default();
        let weights = &mut [0.0; RUN][..logits.len()];
        enter!(
            s,
            math::zip!(s, [logits], weights, |[x]| {
                s.where_at_least(x, s.splat(floor), weight(s, x, self.top, scale))
            })
        );
        TokenId((run * RUN + reach(weights, left).0) as u32)
    }
}

/// The sum of a `term` for each logit of `run` that reaches `floor`.
#[inline(always)]
fn sum_of_run<S: Simd>(s: S, run: &[f32], floor: f32, term: impl Fn(S::V) -> S::V) -> f32 {
    let mut terms = s.splat(0.0);
    each_vector(
        s,
        run,
        f32::NEG_INFINITY,
        #[inline(always)]
        |x| {
            terms = s.add(terms, s.where_at_least(x, s.splat(floor), term(x)));
        },
    );
    s.total(terms)
}

/// How likely a logit is, relative to the `top` one. `scale` is `log2(e)` over the temperature.
#[inline(always)]
fn weight<S: Simd>(s: S, x: S::V, top: f32, scale: f32) -> S::V {
    math::exp2(s, s.mul(s.sub(x, s.splat(top)), s.splat(scale)))
}

/// The place at which the running sum of `weights` passes `target`, and how much of the target was
/// left before it. If rounding leaves a sliver over, it is the last place that has any weight.
fn reach(weights: &[f32], mut target: f64) -> (usize, f64) {
    let mut reached = (0, target);
    for (place, &weight) in weights.iter().enumerate().filter(|&(_, &weight)| weight > 0.0) {
        reached = (place, target);
        target -= f64::from(weight);
        if target < 0.0 {
            break;
        }
    }
    reached
}

/// Visits `run` a vector at a time, with `padding` in any lanes that are left over.
#[inline(always)]
fn each_vector<S: Simd>(s: S, run: &[f32], padding: f32, mut visit: impl FnMut(S::V)) {
    let (whole, rest) = run.as_chunks();
    for lanes in whole {
        s.prefetch(lanes.as_ptr().wrapping_add(AHEAD).cast());
        visit(s.load(lanes));
    }
    if !rest.is_empty() {
        let mut lanes = [padding; LANES];
        lanes[..rest.len()].copy_from_slice(rest);
        visit(s.load(&lanes));
    }
}
