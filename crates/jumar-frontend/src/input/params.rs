//! A request's numbers are checked here, once, and become [`RequestParams`].

use std::ops::RangeInclusive;

use jumar_engine::GenerationParams;
use jumar_graph::{SamplingParams, TokenId};
use jumar_models::GenerationConfig;
use jumar_text::StreamOptions;

use super::InputProcessor;
use super::grammar::GrammarRequest;
use super::reply_format::{ReplyFormat, ThinkingRules, call_options};
use crate::budget::{LOGPROB_COST, REPLY_COST};
use crate::refusal::Refusal;
use crate::request::{MAX_CHOICES, MAX_STOPS, Request, Sampling};

const MAX_STOP_BYTES: usize = 32 << 10;
/// What an answer costs before it has any tokens, and for each token of its prompt.
const CHOICE_BYTES: u64 = 2 << 10;
const PROMPT_TOKEN_BYTES: u64 = 32;

/// How to answer, with the model's defaults filled in.
pub struct RequestParams {
    pub n: usize,
    /// The part that the engine needs.
    pub generation: GenerationParams,
    pub seed: u64,
    pub stream: StreamOptions,
    pub truncate: Option<usize>,
    pub thinking: Option<ThinkingRules>,
    /// The field that gave the grammar, if the answers follow one.
    pub grammar_field: Option<String>,
}

impl RequestParams {
    /// Also gives the grammar that the answers must follow, if any.
    pub fn check(
        request: &Request,
        input: &InputProcessor,
    ) -> Result<(Self, Option<GrammarRequest>), Refusal> {
        let (model, settings, vocabulary) =
            (&input.defaults, &input.settings.requests, input.vocabulary);
        let stopping = &request.stopping;
        let n = within("n", request.n, 1..=settings.max_n)?;
        if !(1..=MAX_CHOICES).contains(&(n * request.prompts.len())) {
            let problem = format!("prompts times n must be from 1 to {MAX_CHOICES}");
            return Err(Refusal::invalid("prompt", problem));
        }
        let max_tokens = stopping.max_tokens.unwrap_or(u64::MAX);
        if stopping.min_tokens > max_tokens {
            return Err(Refusal::invalid("min_tokens", "it is more than max_tokens"));
        }
        if request.truncate == Some(0) {
            return Err(Refusal::invalid(
                "truncate_prompt_tokens",
                "it must keep at least 1 token",
            ));
        }
        let stop_bytes: usize = stopping.strings.iter().map(String::len).sum();
        if stopping.strings.len() > MAX_STOPS || stop_bytes > MAX_STOP_BYTES {
            let problem =
                format!("the limit is {MAX_STOPS} strings, of {MAX_STOP_BYTES} bytes in all");
            return Err(Refusal::invalid("stop", problem));
        }
        if stopping.tokens.len() > MAX_STOPS {
            return Err(Refusal::invalid("stop_token_ids", format!("the limit is {MAX_STOPS}")));
        }
        check_tokens("stop_token_ids", stopping.tokens.iter().copied(), vocabulary)?;

        let (format, tokenizer) = (ReplyFormat::of(request, input)?, &input.text.tokenizer);
        let calls = format.map(ReplyFormat::calls).transpose()?.flatten();
        let answers = n * request.prompts.len();
        let grammar =
            GrammarRequest::new(request.constraint.as_ref(), calls.as_ref(), answers, input)?;
        let longest = settings.max_output_tokens.unwrap_or(usize::MAX).min(input.context);
        let expected = stopping.max_tokens.unwrap_or(0).min(longest as u64) as usize;
        let grammar = grammar.map(|grammar| grammar.for_answers_of(expected));
        let has_grammar = grammar.is_some();
        let thinking =
            format.map(|format| format.thinking_rules(has_grammar, tokenizer, vocabulary));

        let heeded = has_grammar || !stopping.ignore_eos;
        let ends = model.end_tokens.iter().filter(|&&id| heeded && (id as usize) < vocabulary);
        let alternatives = |field, count: Option<usize>| {
            count.map(|count| within(field, count, 0..=settings.max_logprobs)).transpose()
        };
        let sampling = sampling_params(&request.sampling, model, vocabulary)?;
        let most_tokens = settings.max_output_tokens.unwrap_or(usize::MAX);
        let generation = GenerationParams {
            sampling,
            max_tokens: max_tokens.min(most_tokens as u64) as usize,
            min_tokens: usize::try_from(stopping.min_tokens).unwrap_or(usize::MAX),
            stop_tokens: stopping.tokens.iter().chain(ends).copied().map(TokenId).collect(),
            own_stop_tokens: stopping.tokens.len(),
            logprobs: alternatives("logprobs", request.logprobs)?,
            prompt_logprobs: alternatives("prompt_logprobs", request.prompt_logprobs)?,
            priority: within("priority", request.priority, 1..=9)?,
            reuses_prefixes: input.settings.engine.enable_prefix_caching,
            cache_salt: request.cache_salt,
            adapter: None,
            tenant: input.tenant,
        };
        let params = Self {
            n,
            generation,
            seed: request.sampling.seed.unwrap_or_else(|| input.next_seed()),
            stream: StreamOptions {
                stop: stopping.strings.clone(),
                include_stop: stopping.include_stop,
                skip_special_tokens: request.skip_special_tokens,
                thinking: format.and_then(|format| format.thinking(has_grammar)),
                calls: calls.map(|(calls, _)| {
                    call_options(&calls, request.constraint.is_some(), grammar.as_ref())
                }),
            },
            truncate: request.truncate,
            thinking: thinking.transpose()?.flatten(),
            grammar_field: grammar.as_ref().map(|grammar| grammar.field.clone()),
        };
        Ok((params, grammar))
    }

    /// The most memory that the answers to a prompt of `tokens` can take.
    pub fn reply_bytes(&self, tokens: usize, context: usize) -> u64 {
        let entries = |logprobs: Option<usize>| logprobs.map_or(0, |count| count + 1);
        let params = &self.generation;
        let answer = params.max_tokens.min(context - tokens);
        let entries = answer * entries(params.logprobs) + tokens * entries(params.prompt_logprobs);
        let events = answer as u64 * REPLY_COST + entries as u64 * LOGPROB_COST;
        // Each answer's scanner keeps a table for each stop string.
        let stops = 16 * self.stream.stop.iter().map(String::len).sum::<usize>() as u64;
        let fixed = CHOICE_BYTES + stops + 8 * params.sampling.logit_bias.len() as u64;
        self.n as u64 * (fixed + tokens as u64 * PROMPT_TOKEN_BYTES + events)
    }
}

/// The request's parameters over the model's.
pub fn sampling_params(
    asked: &Sampling,
    model: &GenerationConfig,
    vocabulary: usize,
) -> Result<SamplingParams, Refusal> {
    let temperature = asked.temperature.or(model.temperature).unwrap_or(1.0);
    if !(0.0..f32::INFINITY).contains(&temperature) {
        return Err(Refusal::invalid("temperature", format!("{temperature} is not 0 or more")));
    }
    let top_k = asked.top_k.or(model.top_k).unwrap_or(0);
    if top_k < -1 {
        return Err(Refusal::invalid("top_k", format!("{top_k} is not -1 or more")));
    }
    let repetition_penalty = asked.repetition_penalty.or(model.repetition_penalty).unwrap_or(1.0);
    if !(f32::MIN_POSITIVE..f32::INFINITY).contains(&repetition_penalty) {
        let problem = format!("{repetition_penalty} is not above 0");
        return Err(Refusal::invalid("repetition_penalty", problem));
    }
    check_tokens("logit_bias", asked.logit_bias.iter().map(|&(token, _)| token), vocabulary)?;
    for &(_, bias) in &asked.logit_bias {
        within("logit_bias", bias, -100.0..=100.0)?;
    }
    let penalty = |field, value: Option<f32>| within(field, value.unwrap_or(0.0), -2.0..=2.0);
    Ok(SamplingParams {
        temperature: if samples(asked, model) { temperature } else { 0.0 },
        top_k: (top_k > 0).then_some(top_k as usize),
        top_p: within("top_p", asked.top_p.or(model.top_p).unwrap_or(1.0), 0.0..=1.0)?,
        min_p: within("min_p", asked.min_p.or(model.min_p).unwrap_or(0.0), 0.0..=1.0)?,
        repetition_penalty,
        presence_penalty: penalty(
            "presence_penalty",
            asked.presence_penalty.or(model.presence_penalty),
        )?,
        frequency_penalty: penalty(
            "frequency_penalty",
            asked.frequency_penalty.or(model.frequency_penalty),
        )?,
        logit_bias: asked.logit_bias.clone(),
    })
}

/// Whether tokens are drawn at random, given a temperature above 0.
fn samples(asked: &Sampling, model: &GenerationConfig) -> bool {
    let filters = asked.top_k.is_some() || asked.top_p.is_some();
    asked.do_sample.unwrap_or(match asked.greedy_unless_asked {
        _ if asked.temperature.is_some() => true,
        true => filters || model.do_sample == Some(true),
        false => model.do_sample != Some(false),
    })
}

pub fn check_tokens(
    field: &str,
    mut tokens: impl Iterator<Item = u32>,
    vocabulary: usize,
) -> Result<(), Refusal> {
    tokens.find(|&token| token as usize >= vocabulary).map_or(Ok(()), |token| {
        let problem = format!("token {token} is outside the vocabulary of {vocabulary}");
        Err(Refusal::invalid(field, problem))
    })
}

fn within<T>(field: &str, value: T, range: RangeInclusive<T>) -> Result<T, Refusal>
where
    T: PartialOrd + std::fmt::Display,
{
    if range.contains(&value) {
        return Ok(value);
    }
    Err(Refusal::invalid(
        field,
        format!("{value} is not from {} to {}", range.start(), range.end()),
    ))
}
