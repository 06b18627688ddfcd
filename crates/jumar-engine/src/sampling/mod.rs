//! Chooses a token from a row of logits.
//!
//! The order is vLLM's: bias, penalties, temperature, min-p, top-k, top-p. Each answer has its own
//! stream of random numbers, so a seed gives the same tokens in any batch.

pub mod logits;

use std::collections::BTreeMap;

use jumar_grammar::Mask;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// Below this temperature, sampling is greedy.
const COLDEST: f32 = 1e-5;

/// Checked sampling parameters.
#[derive(Clone, Debug)]
pub struct Rules {
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
}

/// The state of one answer.
pub struct Sampler {
    rng: SmallRng,
    /// How often each token is in the answer, with 0 for those only in the prompt. It is kept
    /// only if there is a penalty.
    counts: BTreeMap<u32, u32>,
}

/// The tokens that may be chosen.
#[derive(Clone, Copy, Default)]
pub struct Allowed<'a> {
    /// Not these, unless the mask leaves no other.
    pub banned: &'a [u32],
    pub mask: Option<&'a Mask>,
}

/// Rows that all samplers work in.
#[derive(Default)]
pub struct Scratch {
    adjusted: Vec<f32>,
    pub weights: Vec<f32>,
    top: Vec<(u32, f32)>,
}

impl Rules {
    fn penalises(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.presence_penalty != 0.0
            || self.frequency_penalty != 0.0
    }
}

impl Sampler {
    pub fn new(rules: &Rules, prompt: &[u32], seed: u64) -> Self {
        let repeated = if rules.repetition_penalty == 1.0 { &[] } else { prompt };
        let counts = repeated.iter().map(|&token| (token, 0)).collect();
        Self { rng: SmallRng::seed_from_u64(seed), counts }
    }

    /// Chooses from finite `logits` a token that is `allowed`.
    pub fn choose(
        &mut self,
        rules: &Rules,
        logits: &[f32],
        allowed: Allowed,
        scratch: &mut Scratch,
    ) -> u32 {
        let Scratch { adjusted, weights, top } = scratch;
        let (Allowed { banned, mask }, mut row) = (allowed, logits);
        let is_plain = self.counts.is_empty() && rules.logit_bias.is_empty();
        if !(is_plain && banned.is_empty() && mask.is_none()) {
            logits.clone_into(adjusted);
            self.adjust(rules, banned, adjusted);
            mask.into_iter().for_each(|mask| mask.apply(adjusted));
            row = adjusted;
        }

        let token = if rules.temperature < COLDEST {
            logits::best(row)
        } else if let Some(count) = rules.top_k.filter(|&count| count < row.len()) {
            logits::top(row, count, top);
            let kept: Vec<f32> = top.iter().map(|&(_, logit)| logit).collect();
            logits::weigh(&kept, kept[0], rules.temperature, weights);
            top[self.draw(rules, weights)].0
        } else {
            logits::weigh(row, logits::greatest(row), rules.temperature, weights);
            self.draw(rules, weights) as u32
        };
        if rules.penalises() {
            *self.counts.entry(token).or_default() += 1;
        }
        token
    }

    fn adjust(&self, rules: &Rules, banned: &[u32], row: &mut [f32]) {
        for &(token, bias) in &rules.logit_bias {
            row[token as usize] += bias;
        }
        for (&token, &count) in &self.counts {
            let (logit, penalty) = (row[token as usize], rules.repetition_penalty);
            let shrunk = if logit > 0.0 { logit / penalty } else { logit * penalty };
            let presence = if count > 0 { rules.presence_penalty } else { 0.0 };
            let lowered = shrunk - presence - count as f32 * rules.frequency_penalty;
            row[token as usize] = lowered.clamp(f32::MIN / 2.0, f32::MAX / 2.0);
        }
        banned.iter().for_each(|&token| row[token as usize] = f32::MIN);
    }

    /// Draws from `weights`, of which the greatest is 1, under min-p and top-p.
    ///
    /// Top-p needs no sorting. A drawn token is in the nucleus if the likelier ones hold less
    /// than `top_p`. If it is not, nor is any that is no likelier, so the draw is repeated above
    /// it.
    fn draw(&mut self, rules: &Rules, weights: &[f32]) -> usize {
        let mut floor = rules.min_p.next_down().max(0.0);
        let mut mass = logits::mass_above(weights, floor);
        let nucleus = mass * f64::from(rules.top_p);
        loop {
            let index = locate(weights, floor, self.rng.random::<f64>() * mass);
            if rules.top_p == 1.0 {
                return index;
            }
            (floor, mass) = (weights[index], logits::mass_above(weights, weights[index]));
            if mass < nucleus || mass == 0.0 {
                return index;
            }
        }
    }
}

/// The index at which the running sum of the weights above `floor` passes `target`.
fn locate(weights: &[f32], floor: f32, mut target: f64) -> usize {
    const RUN: usize = 1024;
    for (run, first) in weights.chunks(RUN).zip((0..).step_by(RUN)) {
        let mass = logits::mass_above(run, floor);
        if target >= mass {
            target -= mass;
            continue;
        }
        for (index, &weight) in (first..).zip(run).filter(|&(_, &weight)| weight > floor) {
            target -= f64::from(weight);
            if target < 0.0 {
                return index;
            }
        }
    }
    // Rounding left a sliver of the target over.
    weights.iter().rposition(|&weight| weight > floor).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Rules = Rules {
        temperature: 1.0,
        top_k: None,
        top_p: 1.0,
        min_p: 0.0,
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        logit_bias: Vec::new(),
    };

    /// Checks the shares of four tokens of probability 0.1, 0.4, 0.2 and 0.3, far apart in a row.
    #[track_caller]
    fn assert_shares(rules: Rules, expected: [f32; 4]) {
        const DRAWS: usize = 4000;
        let mut row = vec![-200.0; 2200];
        [0.1f32, 0.4, 0.2, 0.3].iter().enumerate().for_each(|(i, p)| row[700 * i] = p.ln());
        let (mut sampler, mut scratch) = (Sampler::new(&rules, &[], 1), Scratch::default());
        let mut shares = [0.0; 4];
        for _ in 0..DRAWS {
            let token = sampler.choose(&rules, &row, Allowed::default(), &mut scratch) as usize;
            assert_eq!(token % 700, 0);
            shares[token / 700] += 1.0 / DRAWS as f32;
        }
        let total: f32 = expected.iter().sum();
        for (found, share) in shares.iter().zip(expected) {
            let close = (found - share / total).abs() < 0.025 && (share > 0.0 || *found == 0.0);
            assert!(close, "{shares:?}");
        }
    }

    #[test]
    fn each_filter_gives_its_distribution() {
        assert_shares(PLAIN, [1.0, 4.0, 2.0, 3.0]);
        assert_shares(Rules { temperature: 0.5, ..PLAIN }, [1.0, 16.0, 4.0, 9.0]);
        assert_shares(Rules { temperature: 0.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Rules { top_k: Some(2), ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(Rules { top_p: 0.75, ..PLAIN }, [0.0, 4.0, 2.0, 3.0]);
        assert_shares(Rules { top_p: 0.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Rules { min_p: 0.6, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(Rules { min_p: 1.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
        // Top-p is taken of what top-k leaves: 0.7 of 0.9 is already more than 0.75.
        assert_shares(Rules { top_k: Some(3), top_p: 0.75, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(Rules { logit_bias: vec![(0, 5f32.ln())], ..PLAIN }, [5.0, 4.0, 2.0, 3.0]);
    }

    fn greedy(rules: Rules, prompt: &[u32], banned: &[u32]) -> [u32; 5] {
        let rules = Rules { temperature: 0.0, ..rules };
        let (mut sampler, mut scratch) = (Sampler::new(&rules, prompt, 0), Scratch::default());
        let allowed = Allowed { banned, mask: None };
        [(); 5].map(|()| sampler.choose(&rules, &[3.0, 2.1, 1.3], allowed, &mut scratch))
    }

    #[test]
    fn penalties_count_what_they_should() {
        assert_eq!(greedy(Rules { presence_penalty: 1.0, ..PLAIN }, &[0], &[]), [0, 1, 0, 0, 0]);
        assert_eq!(greedy(Rules { frequency_penalty: 1.0, ..PLAIN }, &[0], &[]), [0, 1, 0, 2, 1]);
        assert_eq!(greedy(Rules { repetition_penalty: 2.0, ..PLAIN }, &[0], &[]), [1, 0, 0, 0, 0]);
        assert_eq!(greedy(PLAIN, &[], &[0]), [1; 5]);
    }
}
