//! Chat templates: nothing that a client writes becomes a special token, or hides one.

#![no_main]

use std::sync::LazyLock;

use arbitrary::Arbitrary;
use jumar_fuzz::{Fragment, Language, pick};
use jumar_text::{Chat, Ending, Message, Part, Role};
use serde_json::json;

static LANGUAGES: LazyLock<Vec<Language>> = LazyLock::new(Language::all);

#[derive(Arbitrary, Debug)]
struct Input {
    language: u8,
    ending: u8,
    turns: Vec<Turn>,
    tool: Option<Vec<Fragment>>,
}

#[derive(Arbitrary, Debug)]
struct Turn {
    role: u8,
    /// `None` is the place of an image.
    parts: Vec<Option<Vec<Fragment>>>,
    call: Option<Vec<Fragment>>,
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let language = pick(&LANGUAGES, input.language);
    let specials = |chat: Chat| {
        let pieces = language.template.render(&chat, &language.tokenizer).ok()?;
        let mut ids = language.tokenizer.encode_pieces(&pieces).unwrap();
        ids.retain(|id| language.specials.contains(id));
        Some(ids)
    };
    // The same chat in harmless words. Templates may skip what is empty, so that stays empty.
    let harmless = |text: &[Fragment]| "x".repeat(language.spell(text).len().min(1));
    assert_eq!(specials(input.chat(|text| language.spell(text))), specials(input.chat(harmless)));
});

impl Input {
    fn chat(&self, write: impl Fn(&[Fragment]) -> String) -> Chat {
        const ROLES: [Role; 5] =
            [Role::System, Role::Developer, Role::User, Role::Assistant, Role::Tool];
        const ENDINGS: [Ending; 3] =
            [Ending::NewTurn, Ending::ContinueFinalMessage, Ending::Closed];

        let function = |text: &Vec<Fragment>| {
            let text = write(text);
            json!({"function": {"name": text, "arguments": {&text: [text]}}})
        };
        let part = |part: &Option<Vec<Fragment>>| {
            part.as_ref().map_or(Part::Image, |text| Part::Text(write(text)))
        };
        let message = |turn: &Turn| {
            let calls = turn.call.iter().map(|call| ("tool_calls".into(), json!([function(call)])));
            let content = turn.parts.iter().map(part).collect();
            Message { role: *pick(&ROLES, turn.role), content, extra: calls.collect() }
        };
        Chat {
            messages: self.turns.iter().map(message).collect(),
            tools: self.tool.iter().map(function).collect(),
            ending: *pick(&ENDINGS, self.ending),
            ..Chat::default()
        }
    }
}
