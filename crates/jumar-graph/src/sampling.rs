//! What [`Op::Sample`](crate::Op::Sample) is told about each row of logits, and what it returns.

use bytemuck::{Pod, Zeroable};

use crate::TokenId;

/// How tokens are chosen. The order is vLLM's: bias, penalties, temperature, min-p, top-k, top-p.
/// A token that ties with one that a filter keeps is kept too.
#[derive(Clone, Debug)]
pub struct SamplingParams {
    /// Divides the logits.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Keeps the likeliest tokens until they have this share of the probability.
    pub top_p: f32,
    /// Keeps the tokens that are at least this likely, relative to the likeliest.
    pub min_p: f32,
    /// Shrinks the logits of tokens in the prompt or the answer.
    pub repetition_penalty: f32,
    /// Subtracted once from the logits of tokens in the answer.
    pub presence_penalty: f32,
    /// Subtracted for each time that a token is in the answer.
    pub frequency_penalty: f32,
    /// Added to the logits of these tokens.
    pub logit_bias: Vec<(u32, f32)>,
}

/// All that decides the token of one row. Nothing is carried over from an earlier step, so a row
/// can be sampled again, in any batch, with the same result.
#[derive(Clone, Copy, Debug)]
pub struct SamplingRow<'a> {
    /// The request's parameters.
    pub params: &'a SamplingParams,
    /// With the row's position, it decides the [random numbers](Self::random).
    pub seed: u64,
    /// The tokens that come before the row's own are the prompt, and then the answer so far.
    pub prompt: &'a [TokenId],
    /// The answer so far.
    pub answer: &'a [TokenId],
    /// Tokens that are chosen only if the mask leaves no other.
    pub banned: &'a [TokenId],
    /// A token may be chosen only if bit `id % 32` of word `id / 32` is set.
    pub mask: Option<&'a [u32]>,
    /// The token, if it is known already, as when a prompt is scored.
    pub forced: Option<TokenId>,
    /// Report the token's logprob and rank, and this many of the likeliest tokens.
    pub logprobs: Option<usize>,
}

/// A row of the op's result. Logprobs are those of the logits as the model gave them, and are
/// zero if they were not asked for.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Sampled {
    /// The token that was chosen.
    pub token: TokenId,
    /// The token's logprob.
    pub logprob: f32,
    /// The token's rank. The likeliest has rank 1.
    pub rank: u32,
    /// The likeliest tokens, best first, with ties in the order of their ids.
    pub top_tokens: [TokenId; Sampled::MAX_TOP],
    /// The logprobs of the likeliest tokens.
    pub top_logprobs: [f32; Sampled::MAX_TOP],
}

impl Default for SamplingParams {
    /// Samples from the model's own distribution.
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: None,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
        }
    }
}

impl SamplingParams {
    /// Whether the first of the likeliest tokens is always chosen.
    pub fn is_greedy(&self) -> bool {
        self.temperature < 1e-5 || self.top_k.is_some_and(|count| count <= 1)
    }

    /// Whether earlier tokens change the logits.
    pub fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.presence_penalty != 0.0
            || self.frequency_penalty != 0.0
    }
}

impl<'a> SamplingRow<'a> {
    /// A row with no earlier tokens and no limits on its own.
    pub fn new(params: &'a SamplingParams, seed: u64) -> Self {
        let (prompt, answer, banned) = Default::default();
        Self { params, seed, prompt, answer, banned, mask: None, forced: None, logprobs: None }
    }

    /// A number from 0 up to 1 that depends only on the seed, the position and `attempt`.
    pub fn random(&self, attempt: u64) -> f64 {
        // SplitMix64's step, in which every bit of the input reaches every bit of the output.
        let mix = |state: u64, word: u64| {
            let z = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
            let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            z ^ (z >> 31)
        };
        let position = (self.prompt.len() + self.answer.len()) as u64;
        let bits = [self.seed, position, attempt].into_iter().fold(0, mix);
        (bits >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Whether everything in it suits rows of `vocabulary` logits.
    pub(crate) fn fits(&self, vocabulary: usize) -> bool {
        let within = |ids: &[TokenId]| ids.iter().map(|id| id.index()).max() < Some(vocabulary);
        (!self.params.has_penalties() || within(self.prompt) && within(self.answer))
            && within(self.banned)
            && within(self.forced.as_slice())
            && self.params.logit_bias.iter().all(|&(id, _)| (id as usize) < vocabulary)
            && self.mask.is_none_or(|words| 32 * words.len() >= vocabulary)
            && self.logprobs <= Some(Sampled::MAX_TOP)
    }
}

impl Sampled {
    /// The most alternatives that a row can list.
    pub const MAX_TOP: usize = 20;
    /// The width of the op's result.
    pub const WORDS: usize = size_of::<Self>() / 4;
    /// Stands for the token of a row whose logits are not all finite.
    pub const NOT_FINITE: TokenId = TokenId(u32::MAX);

    /// A token without logprobs.
    pub fn token(token: TokenId) -> Self {
        Self { token, ..Self::zeroed() }
    }

    /// Reads the op's [output](crate::Program::output).
    pub fn rows(output: &[f32]) -> &[Self] {
        bytemuck::cast_slice(output)
    }
}
