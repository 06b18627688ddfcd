//! The fields that stand at the top of a body on OpenAI's, Anthropic's and vLLM's routes. The
//! engine checks their ranges.

use std::fmt;

use jumar_frontend::{Request, Sampling, Stopping};
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use utoipa::ToSchema;

use super::constraint::Constraints;
use super::{handover, with_sampling};
use crate::error::{ApiError, shorten};
use crate::json::{Json, TextOrList};
use crate::openapi::Operation;

/// More than any vocabulary has tokens.
const MAX_BIASES: usize = 1 << 20;

with_sampling! {
    #[derive(Deserialize, ToSchema)]
    pub(super) struct Options {
        /// A name of the model, by default its first, or that of a LoRA adapter.
        model: Option<String>,
        /// Answers to each prompt.
        n: Option<usize>,
        /// Only if it equals `n`.
        best_of: Option<usize>,

        /// False is greedy, whatever the temperature.
        do_sample: Option<bool>,
        /// From token ids to what is added to their logits.
        #[schema(value_type = Option<std::collections::HashMap<String, f32>>)]
        logit_bias: Option<LogitBias>,
        /// Any 64-bit number, signed or unsigned. -1 asks for none.
        seed: Option<i128>,

        max_tokens: Option<u64>,
        /// Takes the place of `max_tokens`.
        max_completion_tokens: Option<u64>,
        /// Stands in for `max_tokens` if that is not given.
        max_new_tokens: Option<u64>,
        min_tokens: Option<u64>,
        /// Text at which the answer ends.
        stop: Option<TextOrList<String>>,

        /// Keep only this many tokens, at the end of the prompt. -1 keeps as many as fit.
        truncate_prompt_tokens: Option<i64>,
        /// Lower goes first, from -4 to 4. The default is 0.
        priority: Option<i64>,

        /// How many alternatives to list for each token of the prompt.
        prompt_logprobs: Option<usize>,
        return_tokens_as_token_ids: Option<bool>,
        /// Answer with server-sent events.
        stream: Option<bool>,
        stream_options: Option<StreamOptions>,
    }
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

/// What a request asks of its reply that is no concern of the engine's.
pub struct ReplyOptions {
    pub model: Option<String>,
    pub stream: bool,
    pub final_usage: bool,
    pub continuous_usage: bool,
    pub tokens_as_ids: bool,
}

/// The request has no prompts yet.
pub fn read_options(json: &Json) -> Result<(Request, ReplyOptions), ApiError> {
    let (mut request, options) = json.read::<Options>()?.split()?;
    handover::Fields::read(json, &mut request, options.stream)?;
    let constraint = json.read::<Constraints>()?.into_engine()?;
    Ok((Request { constraint, ..request }, options))
}

/// Adds the fields that [`read_options`] reads.
pub fn describe_options(operation: Operation) -> Operation {
    operation.reads::<Options>().reads::<Constraints>().reads::<handover::Fields>()
}

impl Options {
    fn split(mut self) -> Result<(Request, ReplyOptions), ApiError> {
        let n = self.n.unwrap_or(1);
        if self.best_of.is_some_and(|best_of| best_of != n) {
            return Err(ApiError::invalid("best_of", "is supported only when it equals n"));
        }
        let stream = self.stream.unwrap_or(false);
        if stream && self.prompt_logprobs.is_some() {
            return Err(ApiError::invalid("prompt_logprobs", "cannot be sent in a stream"));
        }

        let shared = self.take_shared();
        let request = Request {
            n,
            sampling: Sampling {
                do_sample: self.do_sample,
                logit_bias: self.logit_bias.map_or_else(Vec::new, |bias| bias.0),
                // As in vLLM, -1 asks for no seed. Other negative seeds keep their 64 bits.
                seed: self.seed.filter(|&seed| seed != -1).map(|seed| seed as u64),
                ..shared.sampling
            },
            stopping: Stopping {
                max_tokens: self.max_completion_tokens.or(self.max_tokens).or(self.max_new_tokens),
                min_tokens: self.min_tokens.unwrap_or(0),
                strings: self.stop.map_or_else(Vec::new, |stop| stop.0),
                ..shared.stopping
            },
            prompt_logprobs: self.prompt_logprobs,
            truncate: self.truncate_prompt_tokens.map(|tokens| match tokens {
                -1 => Request::AS_MANY_AS_FIT,
                tokens => tokens.max(0) as usize,
            }),
            priority: rank(self.priority.unwrap_or(0)),
            ..shared
        };
        let stream_options = self.stream_options.unwrap_or_default();
        let options = ReplyOptions {
            model: self.model,
            stream,
            final_usage: stream_options.include_usage.unwrap_or(false),
            continuous_usage: stream_options.continuous_usage_stats.unwrap_or(false),
            tokens_as_ids: self.return_tokens_as_token_ids.unwrap_or(false),
        };
        Ok((request, options))
    }
}

/// vLLM's priority, whose default is 0, as the engine's, whose default is MindIE's 5.
fn rank(priority: i64) -> u8 {
    (5 + priority.clamp(-4, 4)) as u8
}

/// A list and not a map, which would take several times the memory.
struct LogitBias(Vec<(u32, f32)>);

impl<'de> Deserialize<'de> for LogitBias {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        value.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for LogitBias {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object of token ids and their biases")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some((key, bias)) = members.next_entry::<String, f32>()? {
            if self.0.len() == MAX_BIASES {
                return Err(A::Error::custom(format!("it may have {MAX_BIASES} entries")));
            }
            let wrong = |_| A::Error::custom(format!("{:?} is not a token id", shorten(&key)));
            self.0.push((key.parse().map_err(wrong)?, bias));
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_larger_priority_yields_to_the_default() {
        let default = Request::new(Vec::new()).priority;
        assert_eq!(
            [i64::MIN, -1, 0, 1, i64::MAX].map(rank),
            [1, default - 1, default, default + 1, 9]
        );
    }
}
