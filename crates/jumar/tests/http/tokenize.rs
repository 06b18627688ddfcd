//! `/tokenize` and `/detokenize`.

use serde_json::json;

use crate::{BOS, EOS, VOCABULARY, llama, says};

#[test]
fn text_goes_to_ids_and_back() {
    let server = llama(&["--max-model-len", "128"]);
    let ids = server.ids("café<|im_end|>");
    assert_eq!(ids.last(), Some(&EOS));
    let back = server.post("/detokenize", &json!({"tokens": ids})).ok();
    assert_eq!(back, json!({"prompt": "café<|im_end|>"}));

    let reply = server.post("/tokenize", &json!({"prompt": "a", "return_token_strs": true})).ok();
    let (tokens, names) = ([BOS, server.ids("a")[0]], ["<|endoftext|>", "a"]);
    assert_eq!(
        reply,
        json!({"count": 2, "max_model_len": 128, "tokens": tokens, "token_strs": names})
    );
}

#[test]
fn a_text_longer_than_the_context_can_be_counted() {
    let server = llama(&["--max-model-len", "128"]);
    assert_eq!(server.ids(&"<|im_end|>".repeat(200)), [EOS; 200]);
}

#[test]
fn mistakes_are_refused_by_name() {
    let server = llama(&[]);
    let messages = [says("user", "a")];
    server.post("/tokenize", &json!({})).refused("prompt");
    server.post("/tokenize", &json!({"prompt": "a", "messages": messages})).refused("prompt");
    server
        .post("/tokenize", &json!({"messages": messages, "chat_template": "a"}))
        .refused("chat_template");
    server.post("/detokenize", &json!({})).refused("tokens");
    server.post("/detokenize", &json!({"tokens": [VOCABULARY]})).refused("tokens");
    let too_much = server.post("/detokenize", &json!({"tokens": vec![EOS; 500_000]}));
    assert!(too_much.refused("tokens").contains("4 MiB"));
    for path in ["/tokenize", "/detokenize"] {
        let reply = server.post(path, &json!({"model": "other", "prompt": "a", "tokens": [5]}));
        assert_eq!(reply.error(404)["param"], "model");
    }
}
