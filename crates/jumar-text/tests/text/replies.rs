//! Thinking and tool calls. Each case is read whole, a character at a time, and cut at every place.

use std::sync::Arc;

use jumar_text::{
    CallDelta, CallFormat, CallOptions, Emitted, Signature, StreamOptions, TextStream,
    ThinkingOptions, Tokenizer,
};
use proptest::prelude::*;
use serde_json::{Map, json};

use crate::models::{folder, seeded};

#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub reasoning: String,
    pub text: String,
    /// Each as `name(arguments)`, with no `)` if it was cut short.
    pub calls: String,
    pub stopped_by: Option<String>,
}

impl Reply {
    fn add(&mut self, emitted: Emitted) {
        self.reasoning += &emitted.reasoning.unwrap_or_default();
        self.text += &emitted.text;
        self.calls.extend(emitted.calls.into_iter().map(|delta| match delta {
            CallDelta::Begin(name) => name + "(",
            CallDelta::Arguments(text) => text,
            CallDelta::End => ")".into(),
        }));
        self.stopped_by = self.stopped_by.take().or(emitted.stopped_by);
    }
}

/// A tokenizer that has each of `tokens`, of which `special` are special.
pub fn tokenizer<'a>(tokens: impl Iterator<Item = &'a str>, special: &[&str]) -> Arc<Tokenizer> {
    let mut vocab = Map::new();
    for token in tokens {
        let id = vocab.len();
        vocab.entry(token).or_insert(id.into());
    }
    let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
    let file = json!({"decoder": {"type": "Fuse"}, "model": model}).to_string();
    let config = json!({"additional_special_tokens": special}).to_string();
    let files = [("tokenizer.json", &*file), ("tokenizer_config.json", &config)];
    Tokenizer::open(folder(&files).path()).unwrap().into()
}

pub fn read(
    tokenizer: &Arc<Tokenizer>,
    prompt: &str,
    tokens: &[&str],
    with: &StreamOptions,
) -> Reply {
    let id = |token| tokenizer.token_id(token).unwrap();
    let mut stream = TextStream::new(Arc::clone(tokenizer), &[id(prompt)], with.clone());
    let (mut reply, mut last) = Default::default();
    tokens.iter().for_each(|token| Reply::add(&mut reply, stream.push(id(token), true)));
    stream.finish(&mut last);
    reply.add(last);
    reply
}

fn cut(text: &str, mut at: impl FnMut(usize) -> bool) -> Vec<&str> {
    let inner = text.char_indices().map(|(place, _)| place).skip(1).filter(|&place| at(place));
    let ends: Vec<_> = [0].into_iter().chain(inner).chain([text.len()]).collect();
    ends.windows(2).map(|ends| &text[ends[0]..ends[1]]).collect()
}

#[track_caller]
pub fn reply_to(prompt: &str, text: &str, options: &StreamOptions) -> Reply {
    let mut splits: Vec<_> = (0..text.len()).map(|only| cut(text, |at| at == only)).collect();
    splits.push(cut(text, |_| true));
    let tokenizer = tokenizer(splits.iter().flatten().copied().chain([prompt]), &[]);
    let whole = read(&tokenizer, prompt, &[text], options);
    for tokens in &splits {
        assert_eq!(read(&tokenizer, prompt, tokens, options), whole, "{tokens:?}");
    }
    whole
}

fn thinking(thinking: ThinkingOptions) -> StreamOptions {
    StreamOptions { thinking: Some(thinking), skip_special_tokens: true, ..Default::default() }
}

/// The tools are `f` and `g`, which have no schemas.
pub fn calling(format: CallFormat, parallel: bool) -> StreamOptions {
    let tools = ["f", "g"].map(|name| Signature::new(name, None, false)).into();
    let calls = CallOptions { format, tools, parallel, is_structured: false, validator: None };
    StreamOptions { calls: Some(calls), ..thinking(ThinkingOptions::default()) }
}

#[test]
fn thinking_is_told_from_the_answer() {
    for (prompt, text, reasoning, answer) in [
        ("a\n", "<think>\nso <b> </th\n\n</think>\n\nit is", "so <b> </th", "it is"),
        ("a<think>\n", "add them</think>\n\n7", "add them", "7"),
        ("a<think>\n\n</think>\n\n", "Hello", "", "Hello"),
        ("a<think>\n\n</think>\n\n", "</think>\n\nHello", "", "Hello"),
        ("a\n", " <thin air> and <think>", "", " <thin air> and <think>"),
        ("a\n", "<think>a<</think>b</think>", "a<", "b</think>"),
        ("a\n", "<think>cut </thi", "cut </thi", ""),
        ("a user's <think> tag\n", "Hello", "", "Hello"),
    ] {
        let reply = reply_to(prompt, text, &thinking(ThinkingOptions::default()));
        assert_eq!((&*reply.reasoning, &*reply.text), (reasoning, answer));

        let inline = thinking(ThinkingOptions { inline: true, ..ThinkingOptions::default() });
        assert_eq!(
            reply_to(prompt, text, &inline),
            Reply { text: text.into(), ..Reply::default() }
        );
    }
}

#[test]
fn a_continued_message_goes_on_where_it_stands() {
    let options = thinking(ThinkingOptions { continued: true, ..ThinkingOptions::default() });
    let reply = reply_to("<think>\nLet", " me see</think>ok", &options);
    assert_eq!((&*reply.reasoning, &*reply.text), (" me see", "ok"));
    assert_eq!(reply_to("<think></think>It", " is", &options).text, " is");
}

#[test]
fn stop_strings_and_calls_count_only_in_the_answer() {
    let options = StreamOptions { stop: vec!["END".into()], ..calling(CallFormat::Hermes, true) };
    let thought = r#"END <tool_call>{"name": "f"}</tool_call>"#;
    let expected = Reply {
        reasoning: thought.into(),
        text: "a <tool".into(),
        calls: String::new(),
        stopped_by: Some("END".into()),
    };
    assert_eq!(reply_to("<think>", &format!("{thought}</think>a <toolEND b"), &options), expected);
}

#[test]
fn markers_are_found_though_they_are_special() {
    let tokens = ["<think>", "a", "</think>", "<tool_call>", r#"{"name":"f"}"#, "</tool_call>"];
    let special: Vec<_> = tokens.into_iter().filter(|token| token.starts_with('<')).collect();
    let tokenizer = tokenizer(tokens.into_iter(), &special);
    assert!(tokenizer.is_special(0));
    let expected = Reply { reasoning: "a".into(), calls: "f({})".into(), ..Reply::default() };
    assert_eq!(read(&tokenizer, "a", &tokens, &calling(CallFormat::Hermes, true)), expected);
}

#[test]
fn hermes_calls_are_read() {
    let call = |json: &str| format!("<tool_call>\n{json}\n</tool_call>");
    let (f, g) = (call(r#"{"name":"f","arguments":{}}"#), call(r#"{"name": "g"}"#));
    for (text, content, calls) in [
        (f.clone(), "", "f({})"),
        (format!("1 < 2.\n\n{f}\n{g}\n"), "1 < 2.", "f({})g({})"),
        (format!("a<{f}\nb "), "a<\nb ", "f({})"),
        (call(r#"{"name":"f","arguments":{"a":{"b":1}}}"#), "", r#"f({"a":{"b":1}})"#),
        (
            call(r#"{"name": "f", "arguments": {"a": "}\"</tool_call>\\", "é": [1]}}"#),
            "",
            r#"f({"a": "}\"</tool_call>\\", "é": [1]})"#,
        ),
        (call(r#"{"arguments": {"name": "x"}, "name": "f"}"#), "", r#"f({"name":"x"})"#),
        (call(r#"{"name": "f", "arguments": "{\"a\": 1}"}"#), "", r#"f({"a": 1})"#),
        (call(r#"{"name": "unknown", "parameters": {}, "id": 1}"#), "", "unknown({})"),
        // A brace too few or too many, and no closing tag.
        (call(r#"{"name": "f", "arguments": {}"#) + &g, "", "f({})g({})"),
        (call(r#"{"name": "f", "arguments": {}}}"#), "", "f({})"),
        (call(r#"{"name": "f", "arguments": {"a": {}"#), "", "f({\"a\": {}\n)"),
        (r#"<tool_call>{"name": "f", "arguments": {}}</tool"#.into(), "", "f({})"),
        (r#"<tool_call>{"name":"f","arguments":{"text":"ab"#.into(), "", r#"f({"text":"ab"#),
    ] {
        let reply = reply_to("a", &text, &calling(CallFormat::Hermes, true));
        assert_eq!((&*reply.text, &*reply.calls), (content, calls), "{text}");
    }
    let reply = reply_to("a", &format!("{f}\n{g} and more"), &calling(CallFormat::Hermes, false));
    assert_eq!((&*reply.text, &*reply.calls), ("", "f({})"));
}

#[test]
fn llama_calls_are_read() {
    for (text, calls) in [
        (r#"{"name": "f", "parameters": {"a": {"b": 1}}}"#, r#"f({"a": {"b": 1}})"#),
        (r#"<|python_tag|>{"type": "function", "name": "f", "parameters": {}}"#, "f({})"),
        (
            "{\"name\": \"f\", \"parameters\": {}}; {\"name\": \"g\", \"arguments\": {}}\n",
            "f({})g({})",
        ),
    ] {
        let reply = reply_to("a", text, &calling(CallFormat::Llama3, true));
        assert_eq!((&*reply.text, &*reply.calls), ("", calls));
    }
}

#[test]
fn what_is_no_call_stays_text() {
    for (format, text) in [
        (CallFormat::Hermes, "Write <tool_call> and then JSON. \n"),
        (CallFormat::Hermes, "<tool_call>\n{'name': 'f', 'arguments': {}}\n</tool_call>"),
        (CallFormat::Hermes, r#"<tool_call>{"name": 1, "arguments": {}}</tool_call>"#),
        (CallFormat::Hermes, r#"<tool_call>{"name": "f", "city": {}}</tool_call>"#),
        (CallFormat::Hermes, r#"<tool_call>{"name": "f" </tool_call>"#),
        (CallFormat::Hermes, r#"a <tool_call>{"name": "f"#),
        (CallFormat::Llama3, r#" {"name": "Ann", "parameters": {"age": 3}} "#),
        (CallFormat::Llama3, r#"Write {"name": "f", "parameters": {}}"#),
    ] {
        let expected = Reply { text: text.into(), ..Reply::default() };
        assert_eq!(reply_to("a", text, &calling(format, true)), expected);
    }
}

#[test]
fn every_split_gives_the_same_reply() {
    const FRAGMENTS: &[&str] = &[
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<|python_tag|>",
        "<",
        "</t",
        "\n",
        " ",
        "{",
        "}",
        "}}",
        "[",
        "\"",
        "\\",
        ";",
        "é",
        "END",
        "E",
        r#"{"name":"f""#,
        r#","arguments":"#,
        r#"<tool_call>{"name":"g","arguments":{"#,
        r#"{"name":"f"}"#,
        r#"{"name":"f","arguments":{}}"#,
        r#"<tool_call>{"name":"f"}"#,
        "```",
        "]",
        "<function=f>",
        "<tool_call><function=g><parameter=a>",
        "<parameter=b>",
        "</parameter>",
        "</function>",
    ];
    const FORMATS: [CallFormat; 3] =
        [CallFormat::Hermes, CallFormat::Llama3, CallFormat::Qwen3Coder];
    let text = prop::collection::vec(prop::sample::select(FRAGMENTS), 1..12);
    let cuts = prop::collection::vec(prop::bool::weighted(0.3), 512);
    proptest!(seeded(), |(text in text, cuts in cuts, format in 0..3usize, switches: [bool; 4])| {
        let ([opened, inline, parallel, include_stop], text) = (switches, text.concat());
        let options = StreamOptions {
            stop: vec!["END".into(), "}\n".into()],
            include_stop,
            thinking: Some(ThinkingOptions { inline, ..ThinkingOptions::default() }),
            ..calling(FORMATS[format], parallel)
        };
        let (prompt, tokens) = (if opened { "<think>" } else { "a" }, cut(&text, |at| cuts[at]));
        let tokenizer = tokenizer(tokens.iter().copied().chain([prompt, &text]), &[]);
        let whole = read(&tokenizer, prompt, &[&text], &options);
        prop_assert_eq!(read(&tokenizer, prompt, &tokens, &options), whole);
    });
}
