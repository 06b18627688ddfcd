//! What routers, probes and evaluation tools ask before they send work.

use serde_json::json;

use super::speaking;
use crate::support::{Server, call, fixture};
use crate::{BOS, EOS, llama};

#[test]
fn a_router_learns_the_name_that_requests_must_use() {
    let server = llama(&speaking("openai", &["--max-model-len", "128"]));
    for prefix in ["/", "/get_"] {
        assert_eq!(server.get(&format!("{prefix}model_info")).ok()["model_path"], "tiny");
        let facts = server.get(&format!("{prefix}server_info")).ok();
        assert_eq!(facts["served_model_name"], "tiny");
        assert_eq!(facts["context_length"], 128);
    }
}

#[test]
fn a_remote_tokenizer_learns_the_special_tokens_and_the_template() {
    let server = llama(&[]);
    let facts = server.get("/tokenizer_info").ok();
    let ids = ["bos_token", "eos_token"].map(|name| server.ids(facts[name].as_str().unwrap()));
    assert_eq!(ids, [[BOS], [EOS]]);

    let template = std::fs::read_to_string(fixture("qwen3").join("chat_template.jinja")).unwrap();
    let facts = Server::start(fixture("qwen3"), &[]).get("/tokenizer_info").ok();
    assert_eq!(facts["chat_template"], template);
}

#[test]
fn probes_need_no_key_and_facts_about_the_model_do() {
    let server = llama(&["--api-key", "sesame"]);
    assert_eq!(server.get("/version").ok(), json!({"version": env!("CARGO_PKG_VERSION")}));
    for method in ["GET", "POST"] {
        assert_eq!(call(&server.address, method, "/ping", &[], b"").status, 200);
    }
    for path in ["/model_info", "/server_info", "/tokenizer_info"] {
        server.get(path).error(401);
    }
}
