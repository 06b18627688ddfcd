//! The histories that agents send, through templates that would choke on them.

use jumar_text::{CallFormat, Chat, ChatSettings, ChatTemplate, Message, ReasoningParser, Role};
use serde_json::{Value, json};

use crate::models::{Model, TOOLS_TEMPLATE, folder, object, user_says};

const PLAIN: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";

/// It takes one call a turn, as Llama 3's does.
const ONE_CALL: &str = "{{ tools | map(attribute='function.name') | join if tools }}\
    {% for m in messages %}[{{ m.role }}]{% if 'tool_calls' in m %}\
    {% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}\
    {% set f = m.tool_calls[0].function %}\
    {\"name\": \"{{ f.name }}\", \"parameters\": {{ f.arguments | tojson }}}\
    {% else %}{{ m.content }}{% endif %}{% endfor %}";

pub fn open(settings: &ChatSettings) -> Result<ChatTemplate, String> {
    let template = ChatTemplate::open_with(&Model::tiny().folder, settings);
    template.map(Option::unwrap).map_err(|error| error.to_string())
}

pub fn given(template: &str) -> ChatSettings {
    ChatSettings { template: Some(template.into()), ..ChatSettings::default() }
}

pub fn render(settings: &ChatSettings, chat: &Chat) -> String {
    let model = Model::tiny();
    model.written_out(&open(settings).unwrap().render(chat, &model.tokenizer).unwrap())
}

fn turn(role: Role, text: &str, extra: Value) -> Message {
    Message { extra: object(extra), ..Message::text(role, text) }
}

/// Two calls in a turn, whose results come in the other order.
pub fn tool_loop() -> Chat {
    let call = |id, name, text| json!({"id": id, "function": {"name": name, "arguments": text}});
    let calls = [call("1", "f", r#"{"a": 1}"#), call("2", "g", "")];
    let messages = vec![
        Message::text(Role::User, "go"),
        turn(Role::Assistant, "", json!({"tool_calls": calls})),
        turn(Role::Tool, "G", json!({"tool_call_id": "2"})),
        turn(Role::Tool, "F", json!({"tool_call_id": "1"})),
    ];
    Chat { messages, tools: vec![json!({"function": {"name": "f"}})], ..Chat::default() }
}

#[test]
fn arguments_take_the_form_that_the_template_wants() {
    let prompt = render(&given(TOOLS_TEMPLATE), &tool_loop());
    assert!(prompt.contains(r#"<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"#));
    assert!(prompt.contains(r#"<tool_call>{"name": "g", "arguments": {}}</tool_call>"#));

    let joins = "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}\
        {{ '<tool_call>{\"name\": \"' + c.function.name + '\" ' + c.function.arguments }}\
        {% endfor %}{% endfor %}";
    let prompt = render(&given(joins), &tool_loop());
    assert!(prompt.ends_with(r#""f" {"a": 1}<tool_call>{"name": "g" {}GF"#), "{prompt}");
}

#[test]
fn parallel_calls_become_turns_where_only_one_is_allowed() {
    assert_eq!(
        render(&given(ONE_CALL), &tool_loop()),
        "f[user]go[assistant]{\"name\": \"f\", \"parameters\": {\"a\": 1}}[tool]F\
         [assistant]{\"name\": \"g\", \"parameters\": {}}[tool]G"
    );
}

#[test]
fn tools_are_spelled_out_for_a_template_without_them() {
    let prompt = render(&given(PLAIN), &tool_loop());
    let (system, rest) = prompt.split_once("[user]go").unwrap();
    assert!(system.starts_with("[system]") && system.contains(r#"{"function":{"name":"f"}}"#));
    assert_eq!(
        rest,
        "[assistant]<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\":1}}\n</tool_call>\n\
         <tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>\
         [user]The tool g returned: G\n\nThe tool f returned: F\n\n\
         Do not repeat that call. Tell me the answer in plain words, or call another tool if you \
         need more."
    );
}

#[test]
fn a_model_that_repeats_its_calls_is_told_to_answer() {
    let mut chat = tool_loop();
    chat.messages.extend_from_within(1..);
    let firm = "returned: F\n\nNow answer my question in plain words, using this result.";
    assert!(render(&given(PLAIN), &chat).ends_with(firm));
    chat.messages.insert(4, Message::text(Role::User, "again"));
    assert!(!render(&given(PLAIN), &chat).contains(firm));
}

#[test]
fn a_result_without_an_id_belongs_to_the_call_in_its_place() {
    let mut chat = tool_loop();
    chat.messages[2..].iter_mut().for_each(|result| result.extra.clear());
    assert!(render(&given(PLAIN), &chat).contains("f returned: G\n\nThe tool g returned: F"));
}

/// A template that lists the tools, and writes each call as `call`, in which `f` is its function.
pub fn writing_calls_as(call: &str) -> ChatSettings {
    given(&format!(
        "{{% for t in tools or [] %}}({{{{ t.function.name }}}}){{% endfor %}}\
         {{% for m in messages %}}[{{{{ m.role }}}}]{{{{ m.content }}}}{{% for c in m.tool_calls %}}\
         {{% set f = c.function %}}{call}{{% endfor %}}{{% endfor %}}"
    ))
}

#[test]
fn a_template_that_shows_tools_is_used_as_it_is() {
    let xml = "<tool_call> <function={{ f.name }}>{% for k, v in f.arguments | items %}\
               <parameter={{ k }}>{{ v }}{% endfor %}";
    for (call, format, written) in [
        (xml, Some(CallFormat::Qwen3Coder), "<tool_call> <function=f><parameter=a>1"),
        ("<tool_call>[{{ f | tojson }}]", Some(CallFormat::Hermes), r#"<tool_call>[{"name": "f""#),
        ("[TOOL_CALLS]{{ f.name }}[ARGS]", None, "[TOOL_CALLS]f[ARGS]"),
        ("<tool_call>{{ f.name }}<arg_key>", None, "<tool_call>f<arg_key>"),
    ] {
        let settings = writing_calls_as(call);
        assert_eq!(open(&settings).unwrap().call_format(), format);
        let prompt = render(&settings, &tool_loop());
        assert!(prompt.starts_with(&format!("(f)[user]go[assistant]{written}")), "{prompt}");
        assert!(prompt.ends_with("[tool]G[tool]F"), "{prompt}");
    }

    let mut cut_short = tool_loop();
    cut_short.messages[1].extra["tool_calls"][0]["function"]["arguments"] = "{\"a".into();
    assert!(render(&writing_calls_as(xml), &cut_short).contains("<parameter=arguments>{\"a"));
}

#[test]
fn a_template_that_shows_tools_but_no_calls_tells_the_format_by_its_instructions() {
    let saying = |how: &str| {
        given(&format!(
            "{{{{ tools | length if tools }}}}{{{{ \
        tools[0].function.name if tools }}}} {how}{PLAIN}"
        ))
    };
    let hermes = saying("<tool_call>\n{\"name\": NAME}");
    assert_eq!(open(&hermes).unwrap().call_format(), Some(CallFormat::Hermes));
    let prompt = render(&hermes, &tool_loop());
    assert!(prompt.starts_with("1f <tool_call>\n{\"name\": NAME}[user]go[assistant]<tool_call>"));
    assert!(prompt.ends_with("</tool_call>[tool]G[tool]F"), "{prompt}");
    assert_eq!(open(&saying("Write Python.")).unwrap().call_format(), None);
}

#[test]
fn parsers_have_mindies_names_and_vllms() {
    for (format, names) in [
        (CallFormat::Hermes, &["hermes", "qwen2", "qwen_2_5", "qwen_auto", "qwen3"][..]),
        (CallFormat::Llama3, &["llama", "llama3", "llama3_1", "llama3_json"]),
        (CallFormat::Qwen3Coder, &["qwen3_coder", "qwen3coder", "qwen3_xml"]),
    ] {
        names.iter().for_each(|name| assert_eq!(name.parse::<CallFormat>().unwrap(), format));
    }
}

#[test]
fn no_system_message_is_lost() {
    let turns =
        [(Role::System, "a"), (Role::Developer, "b"), (Role::User, "c"), (Role::System, "d")];
    let messages = turns.map(|(role, text)| Message::text(role, text)).into();
    let chat = Chat { messages, ..Chat::default() };
    let only = |test: &str| PLAIN.replace("in messages", &format!("in messages if {test}"));
    let alternating = PLAIN.replace(
        "[",
        "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('no') }}{% endif %}[",
    );
    for (template, expected) in [
        (PLAIN.into(), "[system]a[system]b[user]c[system]d"),
        (only("m.role != 'system' or m == messages[0]"), "[system]a\n\nb[user]c[user]d"),
        (only("m.role != 'system'"), "[user]a\n\nb[user]c[user]d"),
        (alternating, "[user]a\n\nb\n\nc\n\nd"),
    ] {
        assert_eq!(render(&given(&template), &chat), expected);
    }
}

#[test]
fn parsers_come_from_the_template_unless_they_are_named() {
    let parsers = |settings: &ChatSettings| {
        let template = open(settings).unwrap();
        (template.thinks(), template.call_format())
    };
    assert_eq!(parsers(&given(TOOLS_TEMPLATE)), (true, Some(CallFormat::Hermes)));
    assert_eq!(parsers(&given(ONE_CALL)), (false, Some(CallFormat::Llama3)));
    let named = ChatSettings {
        reasoning: "deepseek_r1".parse().unwrap(),
        tool_calls: Some("llama3_json".parse().unwrap()),
        ..given(PLAIN)
    };
    assert_eq!(parsers(&named), (true, Some(CallFormat::Llama3)));
    assert!("granite".parse::<ReasoningParser>().unwrap_err().to_string().contains("`granite`"));
    assert!("mistral".parse::<CallFormat>().unwrap_err().to_string().contains("hermes"));
}

#[test]
fn a_template_may_be_a_file_and_have_default_variables() {
    let files = folder(&[("mine.jinja", "{{ a }}{{ b }}")]);
    let settings = ChatSettings {
        template_kwargs: object(json!({"a": 1, "b": 2})),
        ..given(files.path().join("mine.jinja").to_str().unwrap())
    };
    let chat = Chat { template_kwargs: object(json!({"b": 3})), ..user_says("hi") };
    assert_eq!(render(&settings, &chat), "13");
    assert!(open(&given("mien.jinja")).err().unwrap().starts_with("mien.jinja: no such file"));
}
