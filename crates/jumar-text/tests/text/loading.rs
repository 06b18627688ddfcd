//! Model folders, in both layouts, whole and broken.

use std::fs;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use jumar_text::{Chat, ChatTemplate, Piece, Tokenizer};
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
fn files_may_be_utf16_and_may_not_be_malformed() {
    let folder = folder(&[("tokenizer.json", SENTENCEPIECE)]);
    let config = folder.path().join("tokenizer_config.json");
    let units = "\u{feff}{\"eos_token\": \"</s>\"}".encode_utf16();
    fs::write(&config, units.flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
    assert_eq!(Tokenizer::open(folder.path()).unwrap().eos_token(), Some(2));
    fs::write(&config, b"{\"chat_template\": \"caf\xe9\"}").unwrap();
    let error = ChatTemplate::open(folder.path()).err().unwrap().to_string();
    assert!(error.ends_with("tokenizer_config.json: it is not valid UTF-8"), "{error}");
}

/// A copy of some files of `source`.
fn copy_of(source: &Path, names: &[&str]) -> tempfile::TempDir {
    let copy = folder(&[]);
    for name in names {
        fs::copy(source.join(name), copy.path().join(name)).unwrap();
    }
    copy
}

/// transformers wrote the fixture's `tokenizer.json` and its two older files alike.
#[test]
fn a_vocabulary_and_merges_give_the_ids_of_tokenizer_json() {
    const TEXT: &str = "<|im_start|>It's  2024,\n\nthe cafe\u{301} 饕餮 <think> in<|endoftext|>";
    let qwen = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/models/qwen2/model");
    let whole = Tokenizer::open(&qwen).unwrap();
    let expected = whole.encode(TEXT, true).unwrap();
    let assert_alike = |folder: &Path| {
        let tokenizer = Tokenizer::open(folder).unwrap();
        assert_eq!(tokenizer.encode(TEXT, true).unwrap(), expected);
        assert_eq!(tokenizer.decode(&expected, true), whole.decode(&expected, true));
    };
    assert_alike(copy_of(&qwen, &["vocab.json", "merges.txt", "tokenizer_config.json"]).path());

    // An older folder lists its added tokens apart, and may leave the class to the model's config.
    let older = copy_of(&qwen, &["vocab.json", "merges.txt", "config.json"]);
    let write = |name, text: String| fs::write(older.path().join(name), text).unwrap();
    let ids = ["<|im_start|>", "<think>", "<|endoftext|>"].map(|it| (it, whole.token_id(it)));
    write("added_tokens.json", json!(std::collections::BTreeMap::from(ids)).to_string());
    let specials = json!({"additional_special_tokens": ["<|im_start|>"]});
    write("special_tokens_map.json", specials.to_string());
    assert_alike(older.path());

    let problem = || Tokenizer::open(older.path()).err().unwrap().to_string();
    write("merges.txt", "#version: 0.2\nab\n".into());
    assert!(problem().contains("merges.txt: line 2"), "{}", problem());
    write("tokenizer_config.json", json!({"tokenizer_class": "BartTokenizer"}).to_string());
    assert!(problem().contains("tokenizer_config.json: tokenizer_class"), "{}", problem());
}

#[test]
fn a_vocabulary_and_merges_of_gpt2s_kind_load_too() {
    let file = fs::read(SMOLLM.folder.join("tokenizer.json")).unwrap();
    let model = serde_json::from_slice::<serde_json::Value>(&file).unwrap()["model"].take();
    let merges = model["merges"].as_array().unwrap().iter();
    let merges: Vec<_> = merges.map(|merge| merge.as_str().unwrap()).collect();
    let copy = copy_of(&SMOLLM.folder, &["tokenizer_config.json"]);
    fs::write(copy.path().join("vocab.json"), model["vocab"].to_string()).unwrap();
    fs::write(copy.path().join("merges.txt"), merges.join("\r\n")).unwrap();
    let text = "<|im_start|>IT'S frozen.\n\n  (Really?) 饕餮";
    let ids = Tokenizer::open(copy.path()).unwrap().encode(text, true).unwrap();
    assert_eq!(ids, SMOLLM.tokenizer.encode(text, true).unwrap());
}

/// R1-Distill's `tokenizer.json` adds nothing to a prompt, and its config asks for a BOS.
#[test]
fn llamas_tokenizer_class_goes_by_add_bos_token() {
    let mut bare: serde_json::Value = serde_json::from_str(SENTENCEPIECE).unwrap();
    bare["post_processor"].take();
    for (file, class, add_bos, expected) in [
        (&*bare.to_string(), "LlamaTokenizerFast", true, 1),
        (SENTENCEPIECE, "LlamaTokenizerFast", true, 1),
        (SENTENCEPIECE, "LlamaTokenizer", false, 0),
        (&*bare.to_string(), "Qwen2Tokenizer", true, 0),
    ] {
        let config = json!({"tokenizer_class": class, "add_bos_token": add_bos,
                            "bos_token": {"content": "<s>"}, "chat_template": "{{ bos_token }}hi"});
        let files = [("tokenizer.json", file), ("tokenizer_config.json", &config.to_string())];
        let folder = folder(&files);
        let tokenizer = Tokenizer::open(folder.path()).unwrap();
        let count = |ids: Vec<u32>| ids.into_iter().filter(|&id| id == 1).count();
        assert_eq!(count(tokenizer.encode("hi", true).unwrap()), expected, "{class}");
        assert_eq!(count(tokenizer.encode("hi", false).unwrap()), 0);
        let template = ChatTemplate::open(folder.path()).unwrap().unwrap();
        let pieces = template.render(&user_says("hi"), &tokenizer).unwrap();
        assert_eq!(count(tokenizer.encode_pieces(&pieces).unwrap()), 1);
    }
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

#[test]
fn kimis_tiktoken_file_is_merged_by_rank() {
    let words = ["bc", "ab", "abc", "bcd", "xyz", "aB", "12", "34", "1234"];
    let tokens = (0..=255).map(|byte| vec![byte]).chain(words.map(|word| word.into()));
    let line = |(rank, token)| format!("{} {rank}\n", BASE64_STANDARD.encode::<Vec<u8>>(token));
    let ranks: String = tokens.enumerate().map(line).collect();
    let config = r#"{"tokenizer_class": "TikTokenTokenizer", "chat_template": "{{ tools | tojson }}",
        "added_tokens_decoder": {"267": {"content": "[EOS]", "special": true}}}"#;
    let with = |ranks| folder(&[("tiktoken.model", ranks), ("tokenizer_config.json", config)]);
    let files = with(&ranks);
    let tokenizer = Tokenizer::open(files.path()).unwrap();
    for (text, ids) in [
        ("abcd", &[258, 100][..]),
        // A word that is a token needs no merge. Any other does.
        ("xyz", &[260]),
        ("xyzz", &[120, 121, 122, 122]),
        // A capital begins a word, and a number has at most three digits.
        ("aB1234", &[97, 66, 262, 51, 52]),
        ("中[EOS]<|reserved_token_265|>", &[0xe4, 0xb8, 0xad, 267, 265]),
    ] {
        assert_eq!(tokenizer.encode(text, true).unwrap(), ids, "{text}");
        assert_eq!(tokenizer.decode(ids, false), text);
    }
    let as_text = tokenizer.encode_pieces(&[Piece::Text("[EOS]".into())]).unwrap();
    assert_eq!(as_text, b"[EOS]".map(u32::from));

    let tools = vec![json!({"type": "function", "function": {"name": "f"}})];
    let template = ChatTemplate::open(files.path()).unwrap().unwrap();
    let pieces = template.render(&Chat { tools, ..<_>::default() }, &tokenizer);
    let sorted = r#"[{"function": {"name": "f"}, "type": "function"}]"#;
    assert_eq!(pieces.unwrap(), [Piece::Text(sorted.into())]);

    for (broken, problem) in [("YQ== 0\n? 1", "line 2"), ("YQ== 0", "single byte")] {
        let error = Tokenizer::open(with(broken).path()).err().unwrap().to_string();
        assert!(error.contains("tiktoken.model") && error.contains(problem), "{error}");
    }
}
