//! The three shapes of logprobs: chat's, completions' and vLLM's for prompts.

use std::iter::once;

use jumar_engine::Logprobs;
use jumar_text::Tokenizer;
use serde::Serialize;

use super::reply::View;
use crate::json::{List, Object};

/// JSON has no infinity, and this is what OpenAI sends in its place.
const IMPOSSIBLE: f32 = -9999.0;

/// Gives tokens their names.
#[derive(Clone, Copy)]
pub struct Speller<'a> {
    pub tokenizer: &'a Tokenizer,
    pub as_ids: bool,
}

impl Speller<'_> {
    /// Names are keys in a completion's `top_logprobs`, so the tokens that are not text cannot all
    /// be called U+FFFD: one would overwrite another.
    pub fn name(self, id: u32) -> String {
        let bytes = if self.as_ids { Vec::new() } else { self.tokenizer.token_bytes(id) };
        match String::from_utf8(bytes) {
            Ok(text) if text.is_empty() => format!("token_id:{id}"),
            Ok(text) => text,
            Err(raw) => {
                let escapes = raw.as_bytes().iter().map(|byte| format!("\\x{byte:02x}"));
                once("bytes:".into()).chain(escapes).collect()
            }
        }
    }

    /// How many characters begin in a token.
    fn width(self, id: u32) -> usize {
        self.tokenizer.token_bytes(id).iter().filter(|&byte| byte & 0xc0 != 0x80).count()
    }
}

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
    fn entry<T>(speller: Speller, of: Candidate, top_logprobs: Option<T>) -> Entry<T> {
        let (token, bytes) = (speller.name(of.id), speller.tokenizer.token_bytes(of.id));
        Entry { token, logprob: of.logprob, bytes, top_logprobs }
    }

    let speller = view.speller;
    let entries = view.answer.logprobs.iter().map(move |(id, scores)| {
        let top = likeliest(scores, usize::MAX).map(move |other| entry::<()>(speller, other, None));
        entry(speller, chosen(*id, scores), Some(List(top)))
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

    let speller = view.speller;
    let prompt = scored_prompt(view).take(if with_prompt { usize::MAX } else { 0 });
    let rows = prompt.chain(view.answer.logprobs.iter().map(|(id, scores)| (*id, Some(scores))));
    let named = move |of: Candidate| (speller.name(of.id), of.logprob);
    let advance = |(id, _)| std::mem::replace(offset, *offset + speller.width(id));
    Columns {
        text_offset: rows.clone().map(advance).collect(),
        tokens: List(rows.clone().map(move |(id, _)| speller.name(id))),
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
    let speller = Speller { as_ids: false, ..view.speller };
    let entry = move |Candidate { id, logprob, rank }| {
        (id, Entry { logprob, rank, decoded_token: speller.name(id) })
    };
    let positions = scored_prompt(view);
    List(positions.map(move |(id, scores)| Some(Object(candidates(id, scores?, count).map(entry)))))
}
