//! `/v1/chat/completions`.

use jumar_hub::Fetch;
use serde_json::json;

use crate::support::{CHAT, Server, variant, with};
use crate::{chat, completion, forcing, llama, says, text};

#[test]
fn smollm2_knows_the_capital_of_france() {
    let id = "HuggingFaceTB/SmolLM2-135M-Instruct";
    // Fetched first, so that a slow download does not look like a server that hangs.
    jumar_hub::resolve(id, None, Fetch::Everything).unwrap();
    let server = Server::start(id, &["--max-model-len", "256"]);
    let messages = [says("user", "What is the capital of France?")];
    let body = json!({"model": id, "messages": messages, "temperature": 0, "max_tokens": 16});
    let reply = server.ask(&body);
    assert!(text(&reply).contains("Paris"), "{reply}");
}

#[test]
fn a_reply_has_openais_shape() {
    let server = llama(&[]);
    let body = chat(json!({"logit_bias": forcing(server.ids("a")[0]), "max_tokens": 3}));
    let reply = server.ask(&body);
    assert!(reply["id"].as_str().unwrap().starts_with("chatcmpl-"));
    assert_eq!(reply["object"], "chat.completion");
    let choice = json!({
        "index": 0, "message": {"role": "assistant", "content": "aaa"},
        "logprobs": null, "finish_reason": "length", "stop_reason": null,
    });
    assert_eq!(reply["choices"], json!([choice]));
    assert_eq!(reply["usage"]["prompt_tokens"], server.tokenize(&body).len());
}

#[test]
fn a_chat_is_the_completion_of_its_template() {
    let server = llama(&[]);
    for edits in [
        json!({}),
        json!({"continue_final_message": true}),
        json!({"add_generation_prompt": false}),
        json!({"chat_template_kwargs": {"enable_thinking": false}}),
    ] {
        let body = chat(edits);
        let raw = server.ask(&completion(json!({"prompt": server.tokenize(&body)})));
        assert_eq!(text(&server.ask(&body)), text(&raw), "{body}");
    }
}

#[test]
fn the_request_says_where_the_prompt_ends() {
    let server = llama(&[]);
    let ending = |edits| {
        let prompt = server.rendered(&with(&json!({"messages": [says("assistant", "Go")]}), edits));
        prompt.strip_prefix("<|endoftext|><|im_start|>assistant\nGo").unwrap().to_owned()
    };
    assert_eq!(ending(json!({})), "<|im_end|>\n<|im_start|>assistant\n");
    assert_eq!(ending(json!({"add_generation_prompt": false})), "<|im_end|>\n");
    assert_eq!(ending(json!({"continue_final_message": true})), "");
    assert_eq!(ending(json!({"continue_final_message": true, "add_generation_prompt": false})), "");
    let hasty = ending(json!({"chat_template_kwargs": {"enable_thinking": false}}));
    assert!(hasty.ends_with("assistant\n<think>\n\n</think>\n\n"), "{hasty}");
}

#[test]
fn max_completion_tokens_outranks_max_tokens_and_the_context_is_the_default() {
    let server = llama(&["--max-model-len", "64"]);
    let usage = |edits| server.ask(&chat(edits))["usage"].take();
    assert_eq!(usage(json!({"max_completion_tokens": 3}))["completion_tokens"], 3);
    assert_eq!(usage(json!({"max_tokens": null}))["total_tokens"], 64);
}

#[test]
fn empty_turns_are_kept() {
    let server = llama(&[]);
    let turns = [("system", ""), ("user", "hi"), ("assistant", ""), ("user", "again")];
    let body = chat(json!({"messages": turns.map(|(role, content)| says(role, content))}));
    assert_eq!(server.ask(&body)["usage"]["completion_tokens"], 8);
    assert!(server.rendered(&body).contains("system\n<|im_end|>\n<|im_start|>user\nhi"));
}

#[test]
fn text_parts_are_joined() {
    let server = llama(&[]);
    let parts =
        json!([{"type": "text", "text": "Where is"}, " the", {"type": "text", "text": " camp?"}]);
    let in_parts = chat(json!({"messages": [says("user", parts)]}));
    assert_eq!(server.tokenize(&in_parts), server.tokenize(&chat(json!({}))));
}

#[test]
fn earlier_calls_and_reasoning_reach_the_template() {
    let template = "{% for m in messages %}{{ m.role }}:{{ m.name }}{{ m.reasoning_content }}\
        {{ m.content }}{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.name }}{% endif %}\
        {{ m.tool_call_id }};{% endfor %}";
    let model = variant("llama", "tokenizer_config.json", json!({"chat_template": template}));
    let server = Server::start(model.path(), &[]);
    let call =
        json!({"id": "c1", "type": "function", "function": {"name": "ping", "arguments": "{}"}});
    let messages = json!([
        {"role": "user", "name": "ann", "content": "?"},
        {"role": "assistant", "content": null, "reasoning": "hm ", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "pong "},
        {"role": "assistant", "content": "ok", "tool_calls": []},
    ]);
    assert_eq!(
        server.rendered(&json!({"messages": messages})),
        "user:ann?;assistant:hm ping;tool:pong c1;assistant:ok;"
    );
}

#[test]
fn tools_that_cannot_be_called_are_the_same_as_none() {
    let server = llama(&[]);
    let tools = json!([{"type": "function", "function": {"name": "ping"}}]);
    let plain = server.ask(&chat(json!({})));
    for edits in [
        json!({"tools": []}),
        json!({"tools": [], "tool_choice": "auto"}),
        json!({"tools": tools, "tool_choice": "none"}),
    ] {
        assert_eq!(server.ask(&chat(edits))["choices"], plain["choices"]);
    }
    server
        .post(CHAT, &chat(json!({"tools": [], "tool_choice": "required"})))
        .refused("tool_choice");
}
