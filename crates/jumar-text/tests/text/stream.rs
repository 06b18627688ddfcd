//! Replies, a token at a time.

use std::sync::Arc;

use jumar_text::{Emitted, StreamOptions, TextStream, Tokenizer};
use proptest::prelude::*;
use serde_json::{Map, json};

use crate::models::{Model, SMOLLM, folder, seeded};

fn stopping_at(stops: &[&str]) -> StreamOptions {
    let stop = stops.iter().map(|&stop| stop.into()).collect();
    StreamOptions { stop, skip_special_tokens: true, ..StreamOptions::default() }
}

fn byte_ids(model: &Model, bytes: &[u8]) -> Vec<u32> {
    bytes.iter().map(|byte| model.id(&format!("<0x{byte:02X}>"))).collect()
}

/// What each token released, and last what `finish` did.
fn chunks(mut stream: TextStream, ids: &[u32]) -> Vec<String> {
    let mut chunks: Vec<_> = ids.iter().map(|&id| stream.push(id, true).text).collect();
    let mut last = Emitted::default();
    stream.finish(&mut last);
    chunks.push(last.text);
    chunks
}

fn joined(mut stream: TextStream, ids: &[u32]) -> Emitted {
    let mut whole = Emitted::default();
    for &id in ids {
        let Emitted { text, stopped_by, .. } = stream.push(id, true);
        whole = emitted(whole.text + &text, whole.stopped_by.or(stopped_by));
    }
    stream.finish(&mut whole);
    whole
}

fn emitted(text: String, stopped_by: Option<String>) -> Emitted {
    Emitted { text, stopped_by, ..Emitted::default() }
}

/// A tokenizer with a token for each stretch of `text`, and every way to spell `text` with it.
fn every_split(text: &str) -> (Arc<Tokenizer>, Vec<Vec<u32>>) {
    let len = text.len();
    let mut vocab = Map::new();
    for stretch in (0..len).flat_map(|from| (from + 1..=len).map(move |to| &text[from..to])) {
        let id = vocab.len();
        vocab.entry(stretch).or_insert(id.into());
    }
    let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
    let file = json!({"decoder": {"type": "Fuse"}, "model": model}).to_string();
    let tokenizer = Tokenizer::open(folder(&[("tokenizer.json", &file)]).path()).unwrap();

    let split = |cuts: usize| {
        let ends: Vec<_> =
            (0..=len).filter(|&at| at % len == 0 || cuts >> (at - 1) & 1 == 1).collect();
        ends.windows(2).map(|it| tokenizer.token_id(&text[it[0]..it[1]]).unwrap()).collect()
    };
    let splits = (0..1 << (len - 1)).map(split).collect();
    (tokenizer.into(), splits)
}

#[test]
fn a_byte_per_token_gives_whole_characters() {
    let tiny = Model::tiny();
    let bytes = "饕餮🦀".as_bytes();
    let single = |&byte| (0..49152).find(|&id| SMOLLM.tokenizer.token_bytes(id) == [byte]).unwrap();
    for (model, ids) in
        [(&tiny, byte_ids(&tiny, bytes)), (&*SMOLLM, bytes.iter().map(single).collect())]
    {
        let stream = TextStream::new(model.tokenizer.clone(), &[], stopping_at(&[]));
        assert_eq!(chunks(stream, &ids), ["", "", "饕", "", "", "餮", "", "", "", "🦀", ""]);
    }
}

#[test]
fn no_split_sends_any_part_of_a_stop_string() {
    let (tokenizer, splits) = every_split("go\nResult: 4");
    for ids in splits {
        let stream = TextStream::new(tokenizer.clone(), &[], stopping_at(&["\nResult:"]));
        let expected = emitted("go".into(), Some("\nResult:".into()));
        assert_eq!(joined(stream, &ids), expected);
    }
}

#[test]
fn a_stop_string_that_never_comes_is_released_at_the_end() {
    let (tokenizer, splits) = every_split("go\nRes");
    for ids in splits {
        let stream = TextStream::new(tokenizer.clone(), &[], stopping_at(&["\nResult:"]));
        let mut chunks = chunks(stream, &ids);
        assert_eq!(chunks.pop().unwrap(), "\nRes");
        assert_eq!(chunks.concat(), "go");
    }
}

#[test]
fn a_stop_string_counts_only_if_its_last_token_may_stop() {
    let tiny = Model::tiny();
    let mut stream = TextStream::new(tiny.tokenizer.clone(), &[], stopping_at(&["gg"]));
    assert_eq!(stream.push(tiny.id("g"), false), Emitted::default());
    assert_eq!(stream.push(tiny.id("g"), false), emitted("g".into(), None));
    assert_eq!(stream.push(tiny.id("go"), true).stopped_by.unwrap(), "gg");
}

#[test]
fn the_prompt_decides_a_leading_space() {
    let tiny = Model::tiny();
    let (bos, hi) = (tiny.id("<s>"), tiny.id("▁hi"));
    let reply = |prompt: &[u32], options| {
        joined(TextStream::new(tiny.tokenizer.clone(), prompt, options), &[bos, hi, hi]).text
    };
    assert_eq!(reply(&[bos], stopping_at(&[])), "hi hi");
    assert_eq!(reply(&[hi, bos], stopping_at(&[])), " hi hi");
    assert_eq!(reply(&[], StreamOptions::default()), "<s> hi hi");
}

#[test]
fn a_reply_completes_a_character_that_the_prompt_began() {
    let tiny = Model::tiny();
    let ids = byte_ids(&tiny, "é🦀".as_bytes());
    for cut in 2..ids.len() {
        let stream = TextStream::new(tiny.tokenizer.clone(), &ids[..cut], stopping_at(&[]));
        assert_eq!(joined(stream, &ids[cut..]).text, "🦀");
    }
}

#[test]
fn invalid_bytes_do_not_stall_the_stream() {
    let tiny = Model::tiny();
    let stream = TextStream::new(tiny.tokenizer.clone(), &[], stopping_at(&[]));
    assert_eq!(
        chunks(stream, &byte_ids(&tiny, b"\xff\x80\xe9a\xf0\x9f")),
        ["\u{fffd}", "\u{fffd}", "", "\u{fffd}a", "", "", "\u{fffd}"]
    );
}

#[test]
fn any_ids_stream_as_they_decode() {
    for (model, vocabulary) in [(&Model::tiny(), 280_u32), (&*SMOLLM, 600)] {
        let ids = prop::collection::vec(0..vocabulary, 0..24);
        proptest!(seeded(), |(ids in ids, skip_special_tokens: bool)| {
            let options = StreamOptions { skip_special_tokens, ..StreamOptions::default() };
            let streamed = joined(TextStream::new(model.tokenizer.clone(), &[], options), &ids);
            prop_assert_eq!(streamed.text, model.tokenizer.decode(&ids, skip_special_tokens));
        });
    }
}

#[test]
fn stop_strings_cut_where_a_plain_search_would() {
    let tiny = Model::tiny();
    let word = |len| {
        let letters = prop::collection::vec(prop::sample::select(&['a', 'é', 'è'][..]), len);
        letters.prop_map(String::from_iter)
    };
    let stops = prop::collection::vec(word(0..6), 0..4);
    proptest!(seeded(), |(text in word(0..24), stop in stops, include_stop: bool)| {
        let found = stop.iter().filter(|it| !it.is_empty()).filter_map(|it| {
            text.find(it).map(|start| (start + it.len(), start, it.clone()))
        });
        let expected = match found.min() {
            Some((end, start, stop)) => {
                let text = text[..if include_stop { end } else { start }].into();
                emitted(text, Some(stop))
            }
            None => emitted(text.clone(), None),
        };
        let options = StreamOptions { stop, include_stop, ..stopping_at(&[]) };
        let stream = TextStream::new(tiny.tokenizer.clone(), &[], options);
        prop_assert_eq!(joined(stream, &byte_ids(&tiny, text.as_bytes())), expected);
    });
}
