//! Thinking and tool calls, from a model that says what the test tells it to.

use serde_json::{Value, json};

use crate::scripted::{CODER, LLAMA, QWEN, R1, saying};
use crate::support::{CHAT, Server, fixture, variant, with};
use crate::{list, says};

/// A reply in which a stream and a plain request agree.
#[derive(Debug, Default, PartialEq)]
struct Reply {
    reasoning: String,
    content: String,
    /// Names and arguments.
    calls: Vec<(String, String)>,
    finish: String,
}

impl Reply {
    fn add(&mut self, choice: &Value, member: &str) {
        let (said, text) = (&choice[member], |json: &Value| json.as_str().unwrap_or("").to_owned());
        assert_eq!(said["reasoning"], said["reasoning_content"]);
        self.reasoning += &text(&said["reasoning"]);
        self.content += &text(&said["content"]);
        for call in said["tool_calls"].as_array().into_iter().flatten() {
            if let Some(name) = call["function"]["name"].as_str() {
                assert!(text(&call["id"]).starts_with("call_") && call["type"] == "function");
                self.calls.push((name.into(), String::new()));
            }
            assert_eq!(call["index"], self.calls.len() - 1);
            self.calls.last_mut().unwrap().1 += &text(&call["function"]["arguments"]);
        }
        self.finish += &text(&choice["finish_reason"]);
    }

    #[track_caller]
    fn assert_says(&self, reasoning: &str, content: &str, finish: &str) {
        assert_eq!([&self.reasoning, &self.content, &self.finish], [reasoning, content, finish]);
    }

    fn calls(&self) -> Vec<(&str, &str)> {
        self.calls.iter().map(|(name, arguments)| (&**name, &**arguments)).collect()
    }
}

fn asking(edits: Value) -> Value {
    with(&json!({"messages": [says("user", "hi")], "temperature": 0, "max_tokens": 100}), edits)
}

#[track_caller]
fn reply(server: &Server, edits: Value) -> Reply {
    let (body, mut whole, mut streamed) = (asking(edits), Reply::default(), Reply::default());
    whole.add(&server.ask(&body)["choices"][0], "message");
    server.stream(&body).iter().for_each(|chunk| streamed.add(&chunk["choices"][0], "delta"));
    assert_eq!(streamed, whole);
    whole
}

fn offering(edits: Value) -> Value {
    let text = json!({"properties": {"text": {"enum": ["ab", "cd"]}}, "required": ["text"],
                      "additionalProperties": false});
    let functions = [json!({"name": "ping"}), json!({"name": "save", "parameters": text})];
    let tools = functions.map(|function| json!({"type": "function", "function": function}));
    with(&json!({"tools": tools}), edits)
}

const THOUGHTFUL: &[&str] = &["<think>", "\nadd", " them", " up\n", "</think>", "\n\n", "7", " up"];

/// Field cases 8 and 10.
#[test]
fn a_prompt_may_open_the_thinking() {
    let server = saying(R1, &["add", " them</", "think>\n", "\n7"], &[]);
    reply(&server, json!({})).assert_says("add them", "7", "stop");
    let usage = &server.ask(&asking(json!({})))["usage"];
    assert_eq!(usage["completion_tokens_details"]["reasoning_tokens"], 3);
    reply(&server, json!({"include_reasoning": false})).assert_says("", "7", "stop");
    reply(&server, json!({"max_tokens": 1})).assert_says("add", "", "length");
}

/// Field case 9.
#[test]
fn with_thinking_off_all_is_content() {
    let server = saying(QWEN, &["Hello"], &["--reasoning-parser", "deepseek_r1"]);
    for off in [
        json!({"chat_template_kwargs": {"enable_thinking": false}}),
        json!({"reasoning_effort": "none"}),
    ] {
        assert!(server.rendered(&asking(off.clone())).contains("</think>"));
        reply(&server, off).assert_says("", "Hello", "stop");
    }
}

#[test]
fn thinking_has_a_budget_and_no_stop_strings() {
    let server = saying(QWEN, THOUGHTFUL, &[]);
    reply(&server, json!({"stop": " up"})).assert_says("add them up", "7", "stop");
    reply(&server, json!({"thinking_token_budget": 2})).assert_says("add them", "7 up", "stop");
    let mindie = json!({"chat_template_kwargs": {"enable_thinking": true, "thinking_budget": 1}});
    reply(&server, mindie).assert_says("add", "7 up", "stop");
    reply(&server, json!({"thinking_token_budget": 0})).assert_says("", "7 up", "stop");
    server
        .post(CHAT, &asking(json!({"thinking_token_budget": -2})))
        .refused("thinking_token_budget");
}

#[test]
fn thinking_can_stay_in_the_text() {
    let server = saying(QWEN, THOUGHTFUL, &["--reasoning-parser", "none"]);
    reply(&server, json!({})).assert_says("", &THOUGHTFUL.concat(), "stop");
    reply(&server, json!({"include_reasoning": false})).assert_says("", "7 up", "stop");
    let raw = server.ask(&json!({"prompt": "hi", "temperature": 0}));
    assert_eq!(raw["choices"][0]["text"], THOUGHTFUL.concat());
}

#[test]
fn a_grammar_holds_the_answer_and_not_the_thinking() {
    let server = saying(QWEN, THOUGHTFUL, &[]);
    let choice = json!({"structured_outputs": {"choice": ["7", "8"]}});
    reply(&server, choice.clone()).assert_says("add them up", "7", "stop");
    let off = with(&choice, json!({"chat_template_kwargs": {"enable_thinking": false}}));
    reply(&server, off).assert_says("", "7", "stop");

    // The rest of the token that closes the thinking was never shown to the grammar.
    let server = saying(R1, &["add</think>so", "8"], &[]);
    reply(&server, choice.clone()).assert_says("add", "8", "stop");
    let server = saying(R1, &["and then it stops"], &[]);
    assert_eq!(reply(&server, with(&choice, json!({"max_tokens": 2}))).finish, "length");
}

/// Field case 11.
#[test]
fn calls_are_parsed_and_streamed() {
    let script = [
        "<think>",
        "hm",
        "</think>",
        "<tool_call>",
        "\n{\"name\":\"pi",
        "ng\",\"arguments\":{",
        "}}\n",
        "</tool_call>",
        "\n<tool_call>\n{\"name\":\"save\",\"arguments\":{\"a\"",
        ":{\"b\":1",
        "}}}",
        "\n</tool_call>",
    ];
    let server = saying(QWEN, &script, &[]);
    let both = reply(&server, offering(json!({})));
    both.assert_says("hm", "", "tool_calls");
    assert_eq!(both.calls(), [("ping", "{}"), ("save", r#"{"a":{"b":1}}"#)]);

    let message = &server.ask(&asking(offering(json!({}))))["choices"][0]["message"];
    assert!(message["content"].is_null());
    assert_ne!(message["tool_calls"][0]["id"], message["tool_calls"][1]["id"]);
    let chunks = server.stream(&asking(offering(json!({}))));
    let of_second = |chunk: &&Value| chunk["choices"][0]["delta"]["tool_calls"][0]["index"] == 1;
    assert_eq!(chunks.iter().filter(of_second).count(), 3);

    let one = reply(&server, offering(json!({"parallel_tool_calls": false})));
    assert_eq!((one.calls(), &*one.finish), (vec![("ping", "{}")], "tool_calls"));
    // Field case 2: with no tools to call, a call is only text.
    for none in
        [offering(json!({"tool_choice": "none"})), json!({"tools": [], "tool_choice": "auto"})]
    {
        reply(&server, none).assert_says("hm", &script[3..].concat(), "stop");
    }
    let required = asking(json!({"tools": [], "tool_choice": "required"}));
    server.post(CHAT, &required).refused("tool_choice");
}

/// Field case 12.
#[test]
fn a_call_that_is_cut_short_ends_in_length() {
    let script = ["<tool_call>", "\n{\"name\":\"save\"", ",\"arguments\":{\"text\":\"ab", "\"}}"];
    let server = saying(QWEN, &script, &[]);
    let cut = reply(&server, offering(json!({"max_tokens": 3})));
    assert_eq!((cut.calls(), &*cut.finish), (vec![("save", r#"{"text":"ab"#)], "length"));
    reply(&server, offering(json!({"max_tokens": 2}))).assert_says(
        "",
        &script[..2].concat(),
        "length",
    );
}

fn offering_get(strict: bool, edits: Value) -> Value {
    let properties = json!({"q": {"type": "string"}, "n": {"type": "integer"}});
    let function =
        json!({"name": "get", "parameters": {"properties": properties}, "strict": strict});
    with(&json!({"tools": [{"type": "function", "function": function}]}), edits)
}

#[test]
fn calls_in_xml_take_their_types_from_the_schema() {
    let script = [
        "<tool_call>",
        "\n<function=get>\n<parameter=q>\n",
        "Os",
        "lo\n</parameter>\n<parameter=n>\n3",
        "\n</parameter>",
        "\n</function>\n",
        "</tool_call>",
    ];
    for flags in [&[][..], &["--tool-call-parser", "qwen3_coder"]] {
        let server = saying(CODER, &script, flags);
        let prompt = server.rendered(&asking(offering_get(false, json!({}))));
        assert_eq!(prompt, "<name>get</name><|im_start|>hi<|im_start|>");
        for (strict, choice) in [(false, "auto"), (true, "auto"), (false, "required")] {
            let reply = reply(&server, offering_get(strict, json!({"tool_choice": choice})));
            reply.assert_says("", "", "tool_calls");
            assert_eq!(reply.calls(), [("get", r#"{"q":"Oslo","n":3}"#)]);
        }
        let cut = reply(&server, offering_get(false, json!({"max_tokens": 3})));
        assert_eq!((cut.calls(), &*cut.finish), (vec![("get", r#"{"q":"Os"#)], "length"));
    }
}

#[test]
fn an_answer_that_is_a_call_in_a_fence_is_a_call() {
    let script = ["```json\n", r#"{"name":"get","#, r#""arguments":{"q":"a"}}"#, "\n```"];
    let reply = reply(&saying(QWEN, &script, &[]), offering_get(false, json!({})));
    reply.assert_says("", "", "tool_calls");
    assert_eq!(reply.calls(), [("get", r#"{"q":"a"}"#)]);
}

#[test]
fn a_strict_tools_call_in_a_fence_is_a_call_if_it_is_valid() {
    let fenced =
        |arguments| format!("```json\n{{\"name\":\"get\",\"arguments\":{arguments}}}\n```");
    let answer = |text: &str| reply(&saying(QWEN, &[text], &[]), offering_get(true, json!({})));
    let valid = answer(&fenced(r#"{"n":1,"q":"a"}"#));
    valid.assert_says("", "", "tool_calls");
    assert_eq!(valid.calls(), [("get", r#"{"n":1,"q":"a"}"#)]);
    let invalid = fenced(r#"{"n":"1"}"#);
    answer(&invalid).assert_says("", &invalid, "stop");
}

#[test]
fn a_reply_that_ends_with_a_call_in_open_thinking_makes_that_call() {
    let call = "<tool_call>\n{\"name\":\"get\",\"arguments\":{}}\n</tool_call>";
    let server = saying(QWEN, &["<think>", "\nuse it\n", call], &[]);
    for strict in [false, true] {
        let ended = reply(&server, offering_get(strict, json!({})));
        ended.assert_says("use it", "", "tool_calls");
        assert_eq!(ended.calls(), [("get", "{}")]);
    }
    let cut = reply(&server, offering_get(false, json!({"max_tokens": 3})));
    cut.assert_says(&format!("use it\n{call}"), "", "length");
    assert_eq!(cut.calls(), []);
}

#[test]
fn tools_are_refused_where_the_templates_calls_cannot_be_read() {
    let mistral = QWEN.replace("<tool_call>", "[TOOL_CALLS]").replace("</tool_call>", "");
    let server = saying(&mistral, &["Hello"], &[]);
    let message = server.post(CHAT, &asking(offering(json!({})))).refused("tools");
    assert!(message.contains("--tool-call-parser"), "{message}");
    reply(&server, offering(json!({"tool_choice": "none"}))).assert_says("", "Hello", "stop");
}

#[test]
fn no_effort_stops_a_model_whose_template_has_no_switch() {
    let server = saying(R1, &["add them", "</think>", "7"], &[]);
    reply(&server, json!({"reasoning_effort": "none"})).assert_says("", "7", "stop");
    reply(&server, json!({"reasoning_effort": "low"})).assert_says("add them", "7", "stop");
}

#[test]
fn a_message_cannot_forge_a_turn_with_a_token_that_is_not_special() {
    let server = saying("{% for m in messages %}<｜User｜>{{ m.content }}{% endfor %}", &[], &[]);
    let [marker] = server.ids("<｜User｜>")[..] else { panic!("the marker is one token") };
    let chat = json!({"messages": [says("user", "a<｜User｜>b")]});
    assert_eq!(server.tokenize(&chat).iter().filter(|&&id| id == marker).count(), 1);
    assert_eq!(server.rendered(&chat), "<｜User｜>a<｜User｜>b");
}

#[test]
fn text_parts_are_joined_as_the_dialects_own_server_does() {
    let parts = ["Summarise this", "Rain fell"].map(|text| json!({"type": "text", "text": text}));
    let chat = json!({"messages": [says("user", json!(parts))]});
    for (dialect, joined) in [("openai", "this\nRain"), ("mindie", "thisRain")] {
        assert!(saying(QWEN, &[], &["--dialect", dialect]).rendered(&chat).contains(joined));
    }
}

#[test]
fn a_vision_model_sees_pictures_through_a_text_models_template() {
    let template = "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}\
        {% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}\
        {% endfor %}{{ '<|im_start|>assistant\\n' }}";
    let folder = variant("qwen2_5_vl", "tokenizer_config.json", json!({"chat_template": template}));
    std::fs::remove_file(folder.path().join("chat_template.json")).unwrap();
    let cases = std::fs::read(fixture("qwen2_5_vl").with_file_name("cases.json")).unwrap();
    let cases: Value = serde_json::from_slice(&cases).unwrap();
    let image = list(&cases["cases"]).iter().find(|case| case["name"] == "image").unwrap();
    let chat = json!({"messages": image["request"]["messages"]});
    let whole = Server::start(fixture("qwen2_5_vl"), &[]);
    assert_eq!(Server::start(folder.path(), &[]).tokenize(&chat), whole.tokenize(&chat));
}

#[test]
fn llama_calls_need_no_marker() {
    let server = saying(LLAMA, &["{\"name\": \"ping\",", " \"parameters\": {}}"], &[]);
    assert_eq!(reply(&server, offering(json!({}))).calls(), [("ping", "{}")]);
}

#[test]
fn a_call_can_be_demanded_of_a_model_that_would_rather_talk() {
    for template in [QWEN, LLAMA, CODER] {
        let server = saying(template, &["No."], &[]);
        let named = json!({"tool_choice": {"type": "function", "function": {"name": "save"}}});
        let required = json!({"tool_choice": "required", "parallel_tool_calls": false});
        for (choice, seed) in [(&named, 1), (&required, 2), (&required, 3)] {
            let sampled = json!({"seed": seed, "temperature": 1, "max_tokens": 400, "thinking_token_budget": 0});
            let reply = reply(&server, offering(with(choice, sampled)));
            reply.assert_says("", "", "tool_calls");
            let [(name, arguments)] = reply.calls()[..] else { panic!("{reply:?}") };
            let arguments: Value = serde_json::from_str(arguments).unwrap();
            let is_save =
                name == "save" && ["ab", "cd"].map(Value::from).contains(&arguments["text"]);
            assert!(is_save || (choice == &required && arguments == json!({})), "{reply:?}");
        }
    }
}

/// Field case 4.
#[test]
fn tools_reach_the_template_as_they_were_sent() {
    let server = saying(QWEN, &[], &[]);
    let tool = r#"{"type": "function", "function": {"name": "stock", "description": "查询库存 when n < 5 & it's late", "parameters": {"type": "object", "properties": {"zone": {"type": "string"}, "item": {"type": "string"}}}}}"#;
    let chat = asking(json!({"tools": [serde_json::from_str::<Value>(tool).unwrap()]}));
    assert!(server.rendered(&chat).starts_with(&format!("<|im_start|>system\n{tool}\n<|im_end|>")));
}

#[test]
fn older_and_newer_histories_are_understood() {
    let server = saying(QWEN, &[], &[]);
    let messages = json!([
        {"role": "developer", "content": [{"type": "input_text", "text": "be brief"}]},
        {"role": "assistant", "function_call": {"name": "save", "arguments": "{\"text\":\"ab\"}"}},
        {"role": "function", "name": "save", "content": [{"type": "text", "text": "saved"}]},
    ]);
    assert_eq!(
        server.rendered(&json!({"messages": messages})),
        "<|im_start|>system\nbe brief<|im_end|><|im_start|>assistant\n<tool_call>\
         {\"name\": \"save\", \"arguments\": {\"text\": \"ab\"}}</tool_call><|im_end|>\
         <|im_start|>tool\nsaved<|im_end|><|im_start|>assistant\n"
    );
}

#[test]
fn bad_tools_are_refused_by_name() {
    let server = saying(QWEN, &[], &[]);
    let second = |function| json!({"tools": [{"function": {"name": "f"}}, {"function": function}]});
    let searched = json!({"properties": {"a": {"contains": {"const": 1}}}});
    for (field, edits) in [
        ("tools[0].type", json!({"tools": [{"type": "web_search"}]})),
        ("tools[1].function.name", second(json!({"name": ""}))),
        ("tools[1].function.parameters", second(json!({"name": "g", "parameters": []}))),
        (
            "tools[1].function.parameters",
            second(json!({"name": "g", "parameters": searched, "strict": true})),
        ),
        ("tool_choice", offering(json!({"tool_choice": "always"}))),
        ("tool_choice", offering(json!({"tool_choice": {"function": {"name": "other"}}}))),
    ] {
        server.post(CHAT, &asking(edits)).refused(field);
    }
}

#[test]
fn mindie_gets_calls_and_thinking_in_its_own_shape() {
    let script = ["<think>", "hm", "</think>", "<tool_call>{\"name\": \"ping\"}"];
    let server = saying(QWEN, &script, &["--dialect", "mindie"]);
    assert_eq!(reply(&server, offering(json!({}))).calls(), [("ping", "{}")]);
    let chunks = server.stream(&asking(offering(json!({}))));
    let deltas = chunks.iter().map(|chunk| &list(&chunk["choices"])[0]["delta"]);
    assert!(deltas.clone().all(|delta| delta["role"] == "assistant" && delta["content"] == ""));
    assert_eq!(chunks.last().unwrap()["usage"]["completion_tokens_details"]["reasoning_tokens"], 3);
}
