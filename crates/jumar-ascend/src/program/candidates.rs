//! Chooses a token from a row's likeliest few, when that is sure to give what the whole row would.

use jumar_graph::reference::{adjust, choose};
use jumar_graph::{SamplingParams, SamplingRow, TokenId};

use crate::lower::MOST_CANDIDATES;

/// The likeliest tokens of one row.
pub struct Candidates {
    /// Each with its logit.
    pub tokens: Vec<(TokenId, f32)>,
    /// No other token has a larger logit.
    pub ceiling: f32,
}

/// How many candidates to fetch for `row`, unless it needs all its logits.
pub fn wanted(row: &SamplingRow) -> Option<usize> {
    let params = row.params;
    let only_lowers = params.repetition_penalty >= 1.0
        && params.presence_penalty >= 0.0
        && params.frequency_penalty >= 0.0
        && params.logit_bias.iter().all(|&(_, bias)| bias <= 0.0);
    let is_plain = !params.has_penalties()
        && params.logit_bias.is_empty()
        && row.banned.is_empty()
        && row.mask.is_none();
    // The spare ones stand in for those that tie or are lowered.
    let count = kept(params)?.saturating_mul(2).saturating_add(if is_plain { 2 } else { 32 });
    (only_lowers && row.forced.is_none() && row.logprobs.is_none() && count <= MOST_CANDIDATES)
        .then_some(count)
}

/// How many tokens can be chosen at all.
fn kept(params: &SamplingParams) -> Option<usize> {
    if params.is_greedy() { Some(1) } else { params.top_k }
}

impl Candidates {
    /// The token, unless one that is not a candidate could still be among those that are kept.
    pub fn choose(mut self, row: &SamplingRow) -> Option<TokenId> {
        wanted(row)?;
        // A draw takes the tokens in the order of their ids.
        self.tokens.sort_unstable_by_key(|&(token, _)| token);
        let (ids, logits): (Vec<_>, Vec<_>) = self.tokens.into_iter().unzip();
        let place = |token: TokenId| ids.binary_search(&token).ok().map(|at| at as u32);
        let places = |tokens: &[TokenId]| -> Vec<_> {
            tokens.iter().filter_map(|&token| place(token).map(TokenId)).collect()
        };

        // The same row, in a vocabulary of only the candidates.
        let biases = row.params.logit_bias.iter();
        let logit_bias =
            biases.filter_map(|&(id, bias)| Some((place(TokenId(id))?, bias))).collect();
        let earlier = |tokens| if row.params.has_penalties() { places(tokens) } else { Vec::new() };
        let mask = row.mask.map(|words| {
            let allows = |id: &TokenId| words[id.index() / 32] >> (id.0 % 32) & 1;
            let word =
                |ids: &[TokenId]| ids.iter().rev().fold(0, |word, id| word << 1 | allows(id));
            ids.chunks(32).map(word).collect::<Vec<_>>()
        });
        let narrowed = SamplingRow {
            params: &SamplingParams { logit_bias, ..*row.params },
            prompt: &earlier(row.prompt),
            answer: &earlier(row.answer),
            banned: &places(row.banned),
            mask: mask.as_deref(),
            ..*row
        };
        let adjusted = adjust(&logits, &narrowed);
        let sure = adjusted.iter().filter(|&&logit| logit > self.ceiling).count();
        (sure >= kept(row.params)?).then(|| ids[choose(&adjusted, row).index()])
    }
}
