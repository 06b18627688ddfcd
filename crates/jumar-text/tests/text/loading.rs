//! Model folders, in both layouts, whole and broken.

use jumar_text::{Chat, ChatTemplate, Tokenizer};
use serde_json::json;

use crate::models::{Model, SENTENCEPIECE, SMOLLM, folder, user_says};

fn rendered(files: &[(&str, &str)], chat: &Chat) -> Option<String> {
    let model = Model::tiny();
    let template = ChatTemplate::open(folder(files).path()).unwrap()?;
    Some(model.written_out(&template.render(chat, &model.tokenizer).unwrap()))
}

#[test]
fn templates_are_found_in_transformers_order() {
    let files = [
        ("processor_config.json", r#"{"chat_template": "0"}"#),
        ("chat_template.json", r#"{"chat_template": "1"}"#),
        ("chat_template.jinja", "2"),
        ("tokenizer_config.json", r#"{"chat_template": "3"}"#),
    ];
    for first in 0..files.len() {
        assert_eq!(rendered(&files[first..], &Chat::default()), Some(first.to_string()));
    }
    let none = [("processor_config.json", "{}"), (files[3].0, r#"{"chat_template": null}"#)];
    assert_eq!(rendered(&none, &Chat::default()), None);
}

#[test]
fn a_tool_use_template_serves_chats_with_tools() {
    let list = json!({"chat_template": [
        {"name": "tool_use", "template": "tools"},
        {"name": "default", "template": "plain"},
    ]});
    let list = list.to_string();
    let published = [("tokenizer_config.json", list.as_str())];
    let saved =
        [("chat_template.jinja", "plain"), ("additional_chat_templates/tool_use.jinja", "tools")];
    for files in [&published[..], &saved] {
        let with_tools = Chat { tools: vec![json!({})], ..user_says("hi") };
        assert_eq!(rendered(files, &user_says("hi")).unwrap(), "plain");
        assert_eq!(rendered(files, &with_tools).unwrap(), "tools");
    }
}

#[test]
fn byte_order_marks_are_ignored() {
    let files = [
        ("tokenizer.json", &*format!("\u{feff}{SENTENCEPIECE}")),
        ("tokenizer_config.json", "\u{feff}{\"bos_token\": {\"content\": \"<s>\"}}"),
        ("special_tokens_map.json", "\u{feff}{\"eos_token\": \"</s>\"}"),
        ("chat_template.jinja", "\u{feff}{{ bos_token }}{{ eos_token }}"),
    ];
    assert_eq!(Tokenizer::open(folder(&files).path()).unwrap().eos_token(), Some(2));
    assert_eq!(rendered(&files, &Chat::default()).unwrap(), "<s></s>");
}

#[test]
fn a_broken_folder_is_named_by_file_and_field() {
    let long_merge = SENTENCEPIECE.replace(r#"["h","i"]"#, r#"["<|assistant|>","<s>"]"#);
    let odd_decoder = SENTENCEPIECE.replace(r#""start":1"#, r#""start":2"#);
    for (name, content, problem) in [
        ("tokenizer.json", &SENTENCEPIECE[..100], "tokenizer.json: EOF"),
        ("tokenizer.json", &long_merge, "tokenizer.json: the merges"),
        ("tokenizer.json", &odd_decoder, "tokenizer.json: decoder"),
        ("tokenizer_config.json", r#"{"legacy": 1}"#, "tokenizer_config.json: legacy"),
        ("special_tokens_map.json", "[]", "special_tokens_map.json: invalid type"),
        ("chat_template.json", r#"{"chat_template": 1}"#, "chat_template.json: chat_template"),
        ("chat_template.json", r#"{"chat_template": []}"#, "named `default`"),
        ("chat_template.jinja", "\n{% for %}", "chat_template.jinja: chat template, line 2"),
    ] {
        let folder = folder(&[("tokenizer.json", SENTENCEPIECE), (name, content)]);
        let opened = Tokenizer::open(folder.path()).and_then(|_| ChatTemplate::open(folder.path()));
        let error = opened.err().unwrap().to_string();
        assert!(error.contains(problem), "{error}");
    }
    let error = Tokenizer::open(folder(&[]).path()).err().unwrap().to_string();
    assert!(error.contains("tokenizer.json: no such file"), "{error}");
}

#[test]
fn models_other_than_bpe_load_too() {
    let json = json!({
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "hi": 1}, "unk_token": "?"},
    });
    let tokenizer =
        Tokenizer::open(folder(&[("tokenizer.json", &json.to_string())]).path()).unwrap();
    assert_eq!(tokenizer.encode("hi you", true).unwrap(), [1, 0]);
    assert_eq!(tokenizer.decode(&[1, 0], false), "hi ?");
}

#[test]
fn tokens_have_bytes_and_ids_past_the_vocabulary_have_none() {
    let tiny = Model::tiny();
    assert_eq!(tiny.tokenizer.token_bytes(tiny.id("▁hi")), b" hi");
    assert_eq!(tiny.tokenizer.token_bytes(tiny.id("<0xE9>")), [0xe9]);
    assert_eq!(tiny.tokenizer.longest_token_bytes(), "<|assistant|>".len());
    assert_eq!(SMOLLM.tokenizer.token_bytes(SMOLLM.id("é")), [0xe9]);
    assert_eq!(SMOLLM.tokenizer.eos_token(), Some(SMOLLM.id("<|im_end|>")));
    assert_eq!(SMOLLM.tokenizer.token_bytes(49152), b"");
    assert_eq!(SMOLLM.tokenizer.decode(&[u32::MAX, SMOLLM.id("a")], false), "a");
}

#[test]
fn every_real_token_decodes_as_the_library_has_it() {
    let library = tokenizers::Tokenizer::from_file(SMOLLM.folder.join("tokenizer.json")).unwrap();
    for id in 0..49152 {
        assert_eq!(SMOLLM.tokenizer.decode(&[id], false), library.decode(&[id], false).unwrap());
    }
}
