//! Random ways to sample a row.

use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;

use crate::{SamplingParams, SamplingRow, TokenId};

pub struct OwnedRow {
    params: SamplingParams,
    seed: u64,
    prompt: Vec<TokenId>,
    answer: Vec<TokenId>,
    banned: Vec<TokenId>,
    mask: Option<Vec<u32>>,
    forced: Option<TokenId>,
    logprobs: Option<usize>,
}

impl OwnedRow {
    /// Each feature is off about half of the time. The penalties are sums of powers of two, so that
    /// no rounding decides whether two logits tie.
    pub fn random(rng: &mut SmallRng, vocabulary: usize) -> Self {
        let token = |rng: &mut SmallRng| TokenId(rng.random_range(0..vocabulary as u32));
        let tokens = |rng: &mut SmallRng, counts: &[usize]| -> Vec<TokenId> {
            (0..pick(rng, counts)).map(|_| token(rng)).collect()
        };
        let biased = tokens(rng, &[0, 0, 0, 3]).into_iter();
        let params = SamplingParams {
            temperature: pick(rng, &[0.0, 0.3, 1.0, 1.0, 2.0]),
            top_k: rng
                .random_bool(0.5)
                .then(|| pick(rng, &[1, 2, 3, 20, vocabulary / 2 + 1, vocabulary])),
            top_p: pick(rng, &[1.0, 1.0, 1.0, 0.93, 0.41, 0.0]),
            min_p: pick(rng, &[0.0, 0.0, 0.0, 0.07, 1.0]),
            repetition_penalty: pick(rng, &[1.0, 1.0, 1.0, 2.0, 0.5]),
            presence_penalty: pick(rng, &[0.0, 0.0, 0.0, 1.5]),
            frequency_penalty: pick(rng, &[0.0, 0.0, 0.0, -0.25]),
            logit_bias: biased.map(|token| (token.0, pick(rng, &[-100.0, 4.0]))).collect(),
        };
        let mask = rng.random_bool(0.3).then(|| {
            let (kinds, sure) = ([0, pick(rng, &[0, u32::MAX]), rng.random()], token(rng).index());
            let mut words: Vec<_> =
                (0..vocabulary.div_ceil(32)).map(|_| pick(rng, &kinds)).collect();
            words[sure / 32] |= 1 << (sure % 32);
            words
        });
        Self {
            params,
            seed: rng.random(),
            prompt: tokens(rng, &[1, 40]),
            answer: tokens(rng, &[0, 5, 60]),
            banned: tokens(rng, &[0, 0, 0, 9]),
            mask,
            forced: rng.random_bool(0.1).then(|| token(rng)),
            logprobs: pick(rng, &[None, None, Some(0), Some(3), Some(20)]),
        }
    }

    pub fn borrow(&self) -> SamplingRow<'_> {
        let Self { ref params, seed, ref prompt, ref answer, ref banned, forced, logprobs, .. } =
            *self;
        let mask = self.mask.as_deref();
        SamplingRow { params, seed, prompt, answer, banned, mask, forced, logprobs }
    }
}

fn pick<T: Copy>(rng: &mut SmallRng, options: &[T]) -> T {
    *options.choose(rng).expect("there are options")
}
