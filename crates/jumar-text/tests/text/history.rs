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

fn open(settings: &ChatSettings) -> Result<ChatTemplate, String> {
    let template = ChatTemplate::open_with(&Model::tiny().folder, settings);
    template.map(Option::unwrap).map_err(|error| error.to_string())
}

fn given(template: &str) -> ChatSettings {
    ChatSettings { template: Some(template.into()), ..ChatSettings::default() }
}

fn render(settings: &ChatSettings, chat: &Chat) -> String {
    let model = Model::tiny();
    model.written_out(&open(settings).unwrap().render(chat, &model.tokenizer).unwrap())
}

fn turn(role: Role, text: &str, extra: Value) -> Message {
    Message { extra: object(extra), ..Message::text(role, text) }
}

/// Two calls in a turn, whose results come in the other order.
fn tool_loop() -> Chat {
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
         [user]<tool_response>\nG\n</tool_response>\n\n<tool_response>\nF\n</tool_response>"
    );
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
    assert_eq!(parsers(&given(TOOLS_TEMPLATE)), (true, CallFormat::Hermes));
    assert_eq!(parsers(&given(ONE_CALL)), (false, CallFormat::Llama3));
    let named = ChatSettings {
        reasoning: "deepseek_r1".parse().unwrap(),
        tool_calls: Some("llama3_json".parse().unwrap()),
        ..given(PLAIN)
    };
    assert_eq!(parsers(&named), (true, CallFormat::Llama3));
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
