//! Incremental decoding: the deltas add up to the whole reply, cut at its first stop string.

#![no_main]

use std::sync::LazyLock;

use arbitrary::Arbitrary;
use jumar_fuzz::{Fragment, Language, pick};
use jumar_text::{StreamOptions, TextStream};

static LANGUAGES: LazyLock<Vec<Language>> = LazyLock::new(Language::all);

#[derive(Arbitrary, Debug)]
struct Input {
    language: u8,
    include_stop: bool,
    skip_special_tokens: bool,
    stops: Vec<Stop>,
    ids: Vec<u16>,
}

#[derive(Arbitrary, Debug)]
enum Stop {
    /// Characters of the reply and then others, so that it matches or nearly does.
    Excerpt {
        start: u8,
        length: u8,
        then: Option<Fragment>,
    },
    Other(Vec<Fragment>),
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let Input { include_stop, skip_special_tokens, .. } = input;
    let language = pick(&LANGUAGES, input.language);
    let ids: Vec<_> = input.ids.iter().map(|&id| u32::from(id) % Language::IDS).collect();
    let whole = language.tokenizer.decode(&ids, skip_special_tokens);
    let spell = |stop: &Stop| match stop {
        Stop::Excerpt { start, length, then } => {
            let excerpt = whole.chars().skip(*start as usize).take(*length as usize % 16);
            excerpt.collect::<String>() + &language.spell(then.as_slice())
        }
        Stop::Other(text) => language.spell(text),
    };
    let stop: Vec<_> = input.stops.iter().map(spell).collect();

    let options = StreamOptions {
        stop: stop.clone(),
        include_stop,
        skip_special_tokens,
        ..Default::default()
    };
    let mut stream = TextStream::new(language.tokenizer.clone(), &[], options);
    let (mut joined, mut stopped_by) = (String::new(), None);
    for &id in &ids {
        let emitted = stream.push(id, true);
        joined += &emitted.text;
        stopped_by = stopped_by.or(emitted.stopped_by);
    }
    let mut last = jumar_text::Emitted::default();
    stream.finish(&mut last);
    joined += &last.text;

    match (first_stop(&whole, &stop), stopped_by) {
        (None, None) => assert_eq!(joined, whole),
        (Some((end, stop)), Some(stopped_by)) => {
            let kept = if include_stop { end } else { end - stop.len() };
            assert_eq!((&*joined, &*stopped_by), (&whole[..kept], stop));
        }
        // A reply that ends inside a character gets its U+FFFD too late for it to stop anything.
        (Some((end, stop)), None) if end == whole.len() && stop.ends_with('\u{fffd}') => {
            assert_eq!(joined, whole);
        }
        (expected, found) => panic!("{whole:?} should stop at {expected:?}, not {found:?}"),
    }
});

/// The stop string that ends first, or the longest of several, and where it ends.
fn first_stop<'a>(text: &str, stops: &'a [String]) -> Option<(usize, &'a str)> {
    let stops = stops.iter().filter(|stop| !stop.is_empty());
    let found = stops.filter_map(|stop| Some((text.find(stop)? + stop.len(), stop.as_str())));
    found.min_by_key(|&(end, stop)| (end, end - stop.len()))
}
