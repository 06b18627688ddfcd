//! Equality with transformers, whose answers `fixtures/record.py` wrote down.

use jumar_text::{Chat, Ending, Message, Part, Piece};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::models::{Model, SMOLLM, SMOLVLM, object, user_says};

fn cases(lines: &str) -> Vec<Value> {
    let cases: Vec<_> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(!cases.is_empty());
    cases
}

fn model(case: &Value) -> Model {
    match case["model"].as_str() {
        Some(id) if id.contains("SmolVLM") => SMOLVLM.clone(),
        Some(_) => SMOLLM.clone(),
        None => Model::tiny_with(&case["model"]),
    }
}

fn message(json: &Value) -> Message {
    let part = |part: &Value| part["text"].as_str().map_or(Part::Image, |it| Part::Text(it.into()));
    let content = match &json["content"] {
        Value::String(text) => vec![Part::Text(text.clone())],
        parts => parts.as_array().unwrap().iter().map(part).collect(),
    };
    let role = Deserialize::deserialize(&json["role"]).unwrap();
    Message { role, content, extra: object(json.clone()) }
}

#[test]
fn raw_prompts_encode_and_decode_alike() {
    for case in cases(include_str!("fixtures/prompts.jsonl")) {
        let (tokenizer, name) = (model(&case).tokenizer, &case["model"]);
        let text = case["text"].as_str().unwrap();
        let ids = tokenizer.encode(text, true).unwrap();
        assert_eq!(json!(ids), case["ids"], "{name}");
        assert_eq!(tokenizer.decode(&ids, false), case["decoded"], "{name}");
        assert_eq!(tokenizer.decode(&ids, true), case["decoded_without_special"], "{name}");

        let letters: Vec<_> = text.chars().map(|c| Piece::Text(c.into())).collect();
        assert_eq!(
            json!(tokenizer.encode_pieces(&letters).unwrap()),
            case["ids_as_text"],
            "{name}"
        );
    }
}

/// Among the cases: empty turns, a tool with Chinese and HTML in it, and a BOS that both the
/// template and the tokenizer would add.
#[test]
fn chats_give_the_same_text_and_ids() {
    for case in cases(include_str!("fixtures/chats.jsonl")) {
        let (model, name) = (model(&case), &case["name"]);
        let chat = Chat {
            messages: case["messages"].as_array().unwrap().iter().map(message).collect(),
            tools: case["tools"].as_array().unwrap().clone(),
            ending: match case["ending"].as_str().unwrap() {
                "new_turn" => Ending::NewTurn,
                "continue" => Ending::ContinueFinalMessage,
                _ => Ending::Closed,
            },
            template_kwargs: object(case["kwargs"].clone()),
        };
        let pieces = model.render(case["template"].as_str(), &chat).unwrap();
        assert_eq!(model.written_out(&pieces), case["text"], "{name}");
        assert_eq!(json!(model.tokenizer.encode_pieces(&pieces).unwrap()), case["ids"], "{name}");
    }
}

#[test]
fn expressions_print_as_in_python() {
    let model = Model::tiny();
    for case in cases(include_str!("fixtures/expressions.jsonl")) {
        let chat = Chat { template_kwargs: object(case["kwargs"].clone()), ..user_says("hi") };
        let pieces = model.render(case["template"].as_str(), &chat);
        let pieces = pieces.unwrap_or_else(|error| panic!("{}: {error}", case["template"]));
        assert_eq!(model.written_out(&pieces), case["text"], "{}", case["template"]);
    }
}
