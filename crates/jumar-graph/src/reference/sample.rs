//! How a token is chosen from a row of logits, as plainly as it can be written.

use crate::{Sampled, SamplingRow, TokenId};

/// The token of one row, and its logprobs if they are wanted.
pub fn sample(logits: &[f32], row: &SamplingRow) -> Sampled {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return Sampled::token(Sampled::NOT_FINITE);
    }
    let mut out = Sampled::token(row.forced.unwrap_or_else(|| choose(&adjust(logits, row), row)));
    let Some(count) = row.logprobs else { return out };

    let (order, own) = (best_first(logits), logits[out.token.index()]);
    let shifted = |logit: f32| f64::from(logit) - f64::from(logits[order[0]]);
    let log_total = logits.iter().map(|&logit| shifted(logit).exp()).sum::<f64>().ln();
    let logprob = |logit: f32| ((shifted(logit) - log_total) as f32).max(f32::MIN);
    out.logprob = logprob(own);
    out.rank = 1 + logits.iter().filter(|&&logit| logit > own).count() as u32;
    for (place, &id) in order.iter().take(count).enumerate() {
        out.top_tokens[place] = TokenId(id as u32);
        out.top_logprobs[place] = logprob(logits[id]);
    }
    out
}

/// The logits after the bias, the penalties, the bans and the mask.
pub fn adjust(logits: &[f32], row: &SamplingRow) -> Vec<f32> {
    let params = row.params;
    let adjusted = |(id, &logit): (u32, &f32)| {
        let biases = params.logit_bias.iter().filter(|(token, _)| *token == id);
        let mut logit = biases.fold(logit, |logit, (_, bias)| logit + bias);
        let count = row.answer.iter().filter(|token| token.0 == id).count();
        if count > 0 || row.prompt.contains(&TokenId(id)) {
            let penalty = params.repetition_penalty;
            logit = if logit > 0.0 { logit / penalty } else { logit * penalty };
            logit = logit.clamp(f32::MIN / 2.0, f32::MAX / 2.0);
        }
        if count > 0 {
            logit = logit - params.presence_penalty - count as f32 * params.frequency_penalty;
        }
        match row.mask {
            Some(words) if words[id as usize / 32] >> (id % 32) & 1 == 0 => f32::NEG_INFINITY,
            _ if row.banned.contains(&TokenId(id)) => f32::MIN,
            _ => logit,
        }
    };
    (0..).zip(logits).map(adjusted).collect()
}

/// Each filter sets a floor on the logits. A draw lays the tokens above the floor end to end, in
/// the order of their ids, and takes the one that a random number falls on.
///
/// Top-p needs no sorting. A drawn token is in the nucleus if the likelier ones hold less than
/// `top_p`. If it is not, nor is any that is no likelier, so the draw is repeated above it.
pub fn choose(logits: &[f32], row: &SamplingRow) -> TokenId {
    let (params, order) = (row.params, best_first(logits));
    let top = logits[order[0]];
    if params.is_greedy() || top <= f32::MIN {
        return TokenId(order[0] as u32);
    }
    let kth =
        params.top_k.and_then(|count| order.get(count - 1)).map_or(f32::MIN, |&id| logits[id]);
    let floor = kth.max(top + params.temperature * params.min_p.ln()).max(f32::MIN.next_up());
    let weight = |id: usize| (f64::from(logits[id] - top) / f64::from(params.temperature)).exp();
    let mass = |ids: &[usize]| ids.iter().map(|&id| weight(id)).sum::<f64>();

    let mut kept: Vec<usize> = (0..logits.len()).filter(|&id| logits[id] >= floor).collect();
    let (nucleus, mut attempt) = (mass(&kept) * f64::from(params.top_p), 0);
    loop {
        let mut left = row.random(attempt) * mass(&kept);
        let reached = kept.iter().find(|&&id| {
            left -= weight(id);
            left < 0.0
        });
        let drawn = *reached.unwrap_or(&order[0]);
        kept.retain(|&id| logits[id] > logits[drawn]);
        if params.top_p == 1.0 || kept.is_empty() || mass(&kept) < nucleus {
            return TokenId(drawn as u32);
        }
        attempt += 1;
    }
}

fn best_first(logits: &[f32]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).expect("no logit is NaN"));
    order
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SamplingParams as Params;

    /// Checks the shares of four tokens of probability 0.1, 0.4, 0.2 and 0.3, over the positions of
    /// one answer and over the first tokens of answers with consecutive seeds.
    #[track_caller]
    fn assert_shares(params: Params, expected: [f32; 4]) {
        const DRAWS: usize = 4000;
        let (logits, earlier) = ([0.1f32, 0.4, 0.2, 0.3].map(f32::ln), [TokenId(0); DRAWS]);
        let by_position =
            |at| SamplingRow { answer: &earlier[..at], ..SamplingRow::new(&params, 1) };
        let by_seed = |seed| SamplingRow::new(&params, seed as u64);
        let total: f32 = expected.iter().sum();
        for rows in [Vec::from_iter((0..DRAWS).map(by_position)), (0..DRAWS).map(by_seed).collect()]
        {
            let mut shares = [0.0; 4];
            rows.iter()
                .for_each(|row| shares[sample(&logits, row).token.index()] += 1.0 / DRAWS as f32);
            for (found, share) in shares.iter().zip(expected) {
                let close = (found - share / total).abs() < 0.025 && (share > 0.0 || *found == 0.0);
                assert!(close, "{shares:?}");
            }
        }
    }

    #[test]
    fn each_filter_gives_its_distribution() {
        let plain = Params::default;
        assert_shares(plain(), [1.0, 4.0, 2.0, 3.0]);
        assert_shares(Params { temperature: 0.5, ..plain() }, [1.0, 16.0, 4.0, 9.0]);
        assert_shares(Params { temperature: 0.0, ..plain() }, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Params { top_k: Some(2), ..plain() }, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(Params { top_p: 0.75, ..plain() }, [0.0, 4.0, 2.0, 3.0]);
        assert_shares(Params { top_p: 0.0, ..plain() }, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Params { min_p: 0.6, ..plain() }, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(Params { min_p: 1.0, ..plain() }, [0.0, 1.0, 0.0, 0.0]);
        // Top-p is taken of what top-k leaves: 0.7 of 0.9 is already more than 0.75.
        assert_shares(Params { top_k: Some(3), top_p: 0.75, ..plain() }, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(Params { logit_bias: vec![(0, 5f32.ln())], ..plain() }, [5.0, 4.0, 2.0, 3.0]);
    }

    fn greedy(params: Params, prompt: &[u32], banned: &[u32], mask: u32) -> [u32; 5] {
        let (params, mut answer) = (Params { temperature: 0.0, ..params }, Vec::new());
        let (prompt, banned, mask) =
            (TokenId::slice(prompt), TokenId::slice(banned), Some(&[mask][..]));
        [(); 5].map(|()| {
            let row = SamplingRow {
                prompt,
                answer: &answer,
                banned,
                mask,
                ..SamplingRow::new(&params, 0)
            };
            let token = sample(&[3.0, 2.1, 1.3], &row).token;
            answer.push(token);
            token.0
        })
    }

    #[test]
    fn penalties_count_what_they_should() {
        let (plain, answer) = (Params::default, |params| greedy(params, &[0], &[], 0b111));
        assert_eq!(answer(Params { presence_penalty: 1.0, ..plain() }), [0, 1, 0, 0, 0]);
        assert_eq!(answer(Params { frequency_penalty: 1.0, ..plain() }), [0, 1, 0, 2, 1]);
        assert_eq!(answer(Params { repetition_penalty: 2.0, ..plain() }), [1, 0, 0, 0, 0]);
    }

    #[test]
    fn a_ban_holds_unless_the_mask_leaves_nothing_else() {
        assert_eq!(greedy(Params::default(), &[], &[0], 0b111), [1; 5]);
        assert_eq!(greedy(Params::default(), &[], &[0, 1], 0b010), [1; 5]);
    }
}
