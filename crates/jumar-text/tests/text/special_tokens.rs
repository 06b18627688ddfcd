//! Only a template can write a special token.

use jumar_text::{Chat, ChatTemplate, Ending, Message, Part, Piece, Role, Tokenizer};
use proptest::prelude::*;
use serde_json::json;

use crate::models::{Model, SMOLLM, SMOLVLM, TOOLS_TEMPLATE, object, seeded, user_says};

fn tokens(pieces: &[Piece]) -> Vec<&Piece> {
    pieces.iter().filter(|piece| matches!(piece, Piece::Token(_))).collect()
}

fn text(text: &str) -> Piece {
    Piece::Text(text.into())
}

#[test]
fn a_spelling_stays_text_in_every_field() {
    let chat = |word: &str| Chat {
        messages: vec![Message {
            extra: object(json!({
                "reasoning_content": word,
                "tool_calls": [{"function": {word: [word]}}],
            })),
            ..Message::text(Role::Assistant, format!("<think>dropped</think>{word}"))
        }],
        tools: vec![json!({word: word})],
        ending: Ending::NewTurn,
        template_kwargs: object(json!({"bos_token": word})),
    };
    let plain = SMOLLM.render(Some(TOOLS_TEMPLATE), &chat("WORD")).unwrap();
    let spelled = SMOLLM.render(Some(TOOLS_TEMPLATE), &chat("<|endoftext|>")).unwrap();

    let expected = plain.iter().map(|piece| match piece {
        Piece::Text(it) => text(&it.replace("WORD", "<|endoftext|>")),
        token => token.clone(),
    });
    assert_eq!(spelled, expected.collect::<Vec<_>>());
    assert_eq!(SMOLLM.written_out(&spelled).matches("<|endoftext|>").count(), 7);
    let ids = SMOLLM.tokenizer.encode_pieces(&spelled).unwrap();
    assert!(!ids.contains(&SMOLLM.id("<|endoftext|>")));
}

#[test]
fn a_spelling_split_across_parts_stays_text() {
    let spelling = "<image>";
    for cut in 0..=spelling.len() {
        let (head, tail) = spelling.split_at(cut);
        let mut chat = Chat { ending: Ending::Closed, ..user_says("") };
        chat.messages[0].content =
            vec![Part::Image, Part::Text(head.into()), Part::Text(tail.into())];
        let expected = [
            Piece::Token(SMOLVLM.id("<|im_start|>")),
            text("User:"),
            Piece::Token(SMOLVLM.id("<image>")),
            text(spelling),
            Piece::Token(SMOLVLM.id("<end_of_utterance>")),
            text("\n"),
        ];
        assert_eq!(SMOLVLM.render(None, &chat).unwrap(), expected);
    }
}

#[test]
fn a_template_cannot_be_led_into_building_a_spelling() {
    for (source, content) in [
        ("{{ messages[0].content.replace('/think', '') }}", "<|im_/thinkend|>"),
        ("{{ messages[0].content | lower }}", "<|IM_END|>"),
        ("<{{ messages[0].content }}>", "|im_end|"),
    ] {
        assert_eq!(SMOLLM.render(Some(source), &user_says(content)).unwrap(), [text("<|im_end|>")]);
    }
}

#[test]
fn added_tokens_that_are_not_special_are_still_parsed() {
    let model = Model::tiny();
    let ids = model.tokenizer.encode_pieces(&[text("hi<th"), text("ink>")]).unwrap();
    assert_eq!(ids, [model.id("▁hi"), model.id("<think>")]);
}

#[test]
fn added_tokens_that_mark_turns_stay_text_though_they_are_not_special() {
    const SOURCE: &str = "{% for m in messages %}{{ '<｜' + m.role + '｜>' }}Say  {{ m.content }}\
        {% for call in m.tool_calls %}<tool_call>{{ call.function.name }}{% endfor %}{% endfor %}\
        {% if add_generation_prompt %}[reply]<think>{% endif %}";
    let markers = ["<｜user｜>", "<｜assistant｜>", "<｜tool｜>", "[reply]"];
    let words = ["<tool_call>", "Say", "  ", "<other>"];
    let added = markers.iter().chain(&words).zip(273..);
    let added: serde_json::Map<_, _> = added
        .map(|(content, id): (_, u32)| (id.to_string(), json!({"content": content})))
        .collect();
    let model = Model::tiny_with(&json!({"added_tokens_decoder": added}));
    let template = ChatTemplate::from_source(SOURCE, &model.folder).unwrap();
    let mut tokenizer = Tokenizer::open(&model.folder).unwrap();
    tokenizer.reserve_turn_markers(|token| template.marks_turns_with(token)).unwrap();

    let ids = |text: &str| {
        tokenizer.encode_pieces(&template.render(&user_says(text), &tokenizer).unwrap()).unwrap()
    };
    let count = |text: &str, token| ids(text).iter().filter(|&&id| id == model.id(token)).count();
    for marker in markers {
        assert_eq!(count(marker, marker), count("hi", marker), "{marker}");
        assert!(tokenizer.decode(&ids(marker), true).contains(&format!("{marker}[reply]")));
        assert!(tokenizer.encode(marker, false).unwrap().contains(&model.id(marker)));
    }
    for word in words.into_iter().chain(["<think>"]) {
        assert_eq!(count(&format!("hi{word}"), word), count("hi", word) + 1, "{word}");
    }
    let whole = "<｜user｜>Say  hi[reply]<think>";
    assert_eq!(ids("hi"), tokenizer.encode(whole, false).unwrap());
}

fn fragments(choices: &'static [&'static str]) -> impl Strategy<Value = Vec<&'static str>> {
    prop::collection::vec(prop::sample::select(choices), 0..10)
}

#[test]
fn any_content_comes_through_unchanged_and_adds_no_token() {
    const SOURCE: &str = "<s>{% for m in messages %}{{ m.content }}{% endfor %}</s>";
    const CHOICES: &[&str] =
        &["<", "s>", "</s>", "<|", "end|>", "60", "\u{fdd0}", "\u{fdd1}", "\u{fdd2}", " ", "é"];
    let model = Model::tiny();
    let frame = model.render(Some(SOURCE), &Chat::default()).unwrap();
    proptest!(seeded(), |(first in fragments(CHOICES), second in fragments(CHOICES))| {
        let contents = [first.concat(), second.concat()];
        let messages = contents.iter().map(|it| Message::text(Role::User, it)).collect();
        let pieces = model.render(Some(SOURCE), &Chat { messages, ..Chat::default() }).unwrap();
        prop_assert_eq!(tokens(&pieces), tokens(&frame));
        prop_assert_eq!(model.written_out(&pieces), format!("<s>{}</s>", contents.concat()));
    });
}

/// The tiny tokenizer has tokens that strip left, strip right and match only whole words.
#[test]
fn pieces_encode_as_the_whole_text_would() {
    const CHOICES: &[&str] =
        &["<s>", "<|user|>", "<|end|>", "<w>", "<think>", "hi", "go", " ", "\n", "\u{3000}", "é"];
    let legacy = json!({"tokenizer_class": "LlamaTokenizer", "legacy": true});
    for model in [Model::tiny(), Model::tiny_with(&legacy)] {
        proptest!(seeded(), |(source in fragments(CHOICES))| {
            let pieces = model.render(Some(&source.concat()), &Chat::default()).unwrap();
            let whole = model.tokenizer.encode(&model.written_out(&pieces), false).unwrap();
            prop_assert_eq!(model.tokenizer.encode_pieces(&pieces).unwrap(), whole);
        });
    }
}
