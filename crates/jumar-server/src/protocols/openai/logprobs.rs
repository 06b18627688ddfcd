//! The three shapes of logprobs: chat's, completions' and vLLM's for prompts.

use std::iter::once;

use jumar_frontend::Logprobs;
use serde::Serialize;

use super::token_names::TokenNamer;
use super::view::View;
use crate::json::{List, Object};

/// JSON has no infinity, and this is what OpenAI sends in its place.
const IMPOSSIBLE: f32 = -9999.0;

#[derive(Clone, Copy)]
struct Candidate {
    id: u32,
    logprob: f32,
    rank: u32,
}

fn chosen(id: u32, scores: &Logprobs) -> Candidate {
    Candidate { id, logprob: scores.logprob.max(IMPOSSIBLE), rank: scores.rank }
}

fn likeliest(scores: &Logprobs, count: usize) -> impl Iterator<Item = Candidate> + Clone {
    let ranked = scores.top.iter().take(count).zip(1..);
    ranked.map(|(&(id, logprob), rank)| Candidate { id, logprob: logprob.max(IMPOSSIBLE), rank })
}

/// The token that stands there, and then the others among the `count` likeliest.
fn candidates(id: u32, scores: &Logprobs, count: usize) -> impl Iterator<Item = Candidate> + Clone {
    once(chosen(id, scores)).chain(likeliest(scores, count).filter(move |other| other.id != id))
}

/// The prompt's tokens and their scores. Nothing comes before the first, so it has none.
fn scored_prompt(view: View<'_>) -> impl Iterator<Item = (u32, Option<&Logprobs>)> + Clone {
    let scores = once(None).chain(view.answer.prompt_logprobs.iter().map(Some));
    view.prompt.iter().copied().zip(scores)
}

/// The new tokens and their scores.
fn scored_tokens(view: View<'_>) -> impl Iterator<Item = (u32, &Logprobs)> + Clone {
    view.answer.new_tokens().iter().filter_map(|token| Some((token.id, token.logprobs.as_deref()?)))
}

pub fn of_chat(view: View<'_>) -> impl Serialize {
    #[derive(Serialize)]
    struct Content<T> {
        content: T,
    }
    #[derive(Serialize)]
    struct Entry<T> {
        token: String,
        logprob: f32,
        bytes: Vec<u8>,
        #[serde(skip_serializing_if = "Option::is_none")]
        top_logprobs: Option<T>,
    }
    fn entry<T>(namer: TokenNamer, of: Candidate, top_logprobs: Option<T>) -> Entry<T> {
        let (token, bytes) = (namer.name(of.id), namer.tokenizer.token_bytes(of.id));
        Entry { token, logprob: of.logprob, bytes, top_logprobs }
    }

    let namer = view.namer;
    let entries = scored_tokens(view).map(move |(id, scores)| {
        let top = likeliest(scores, usize::MAX).map(move |other| entry::<()>(namer, other, None));
        entry(namer, chosen(id, scores), Some(List(top)))
    });
    Content { content: List(entries) }
}

/// `offset` is where the first token begins, and is moved past the last.
pub fn of_completion<'a>(
    view: View<'a>,
    count: usize,
    with_prompt: bool,
    offset: &mut usize,
) -> impl Serialize + use<'a> {
    #[derive(Serialize)]
    struct Columns<T, L, A> {
        tokens: T,
        token_logprobs: L,
        top_logprobs: A,
        text_offset: Vec<usize>,
    }

    let namer = view.namer;
    let prompt = scored_prompt(view).take(if with_prompt { usize::MAX } else { 0 });
    let rows = prompt.chain(scored_tokens(view).map(|(id, scores)| (id, Some(scores))));
    let named = move |of: Candidate| (namer.name(of.id), of.logprob);
    let advance = |(id, _)| std::mem::replace(offset, *offset + namer.width(id));
    Columns {
        text_offset: rows.clone().map(advance).collect(),
        tokens: List(rows.clone().map(move |(id, _)| namer.name(id))),
        token_logprobs: List(rows.clone().map(|(id, scores)| Some(chosen(id, scores?).logprob))),
        top_logprobs: List(
            rows.map(move |(id, scores)| Some(Object(candidates(id, scores?, count).map(named)))),
        ),
    }
}

pub fn of_prompt(view: View<'_>, count: usize) -> impl Serialize {
    #[derive(Serialize)]
    struct Entry {
        logprob: f32,
        rank: u32,
        decoded_token: String,
    }

    // The keys are ids already.
    let namer = TokenNamer { as_ids: false, ..view.namer };
    let entry = move |Candidate { id, logprob, rank }| {
        (id, Entry { logprob, rank, decoded_token: namer.name(id) })
    };
    let positions = scored_prompt(view);
    List(positions.map(move |(id, scores)| Some(Object(candidates(id, scores?, count).map(entry)))))
}
