//! How a chat is fitted to a template, and how a template fails.

use jumar_text::{Chat, ChatSettings, ChatTemplate, Ending, Message, Part, Role};
use serde_json::json;

use crate::models::{Model, SMOLVLM, object, user_says};

fn render(source: &str, chat: &Chat) -> Result<String, String> {
    let model = Model::tiny();
    let pieces = model.render(Some(source), chat).map_err(|error| error.to_string())?;
    Ok(model.written_out(&pieces))
}

fn with_parts(parts: Vec<Part>) -> Chat {
    let mut chat = user_says("");
    chat.messages[0].content = parts;
    chat
}

fn text(text: &str) -> Part {
    Part::Text(text.into())
}

#[test]
fn text_is_a_string_and_media_makes_a_list() {
    let shape = |parts| render("{{ messages[0].content | tojson }}", &with_parts(parts)).unwrap();
    assert_eq!(shape(vec![]), r#""""#);
    assert_eq!(shape(vec![text("a"), text("b")]), r#""a\nb""#);
    assert_eq!(
        shape(vec![text("a"), Part::Image, Part::Video]),
        r#"[{"type": "text", "text": "a"}, {"type": "image"}, {"type": "video"}]"#
    );
}

#[test]
fn text_parts_are_joined_by_a_newline_unless_the_template_walks_them() {
    let plain = "{% for m in messages %}[{{ '' + m.content }}]{% endfor %}";
    let walks_the_users = "{% for m in messages %}[{% if m.role == 'user' and m.content is not string %}\
        {{ m.content | map(attribute='text') | join('+') }}{% else %}{{ m.content }}{% endif %}]\
        {% endfor %}";
    let only_the_first = "{% for m in messages %}[{{ m.content[0].text }}]{% endfor %}";
    let turn = |role| Message { content: vec![text("a"), text("b")], ..Message::text(role, "") };
    let messages = [Role::System, Role::User, Role::Assistant].map(turn).into();
    let chat = Chat { messages, ..Chat::default() };
    assert_eq!(render(plain, &chat).unwrap(), "[a\nb][a\nb][a\nb]");
    assert_eq!(render(only_the_first, &chat).unwrap(), "[a\nb][a\nb][a\nb]");
    assert_eq!(render(walks_the_users, &chat).unwrap(), "[a\nb][a+b][a\nb]");
    assert_eq!(render(plain, &with_parts(vec![text(""), text("a"), text("")])).unwrap(), "[a]");

    let model = Model::tiny();
    let mindie = ChatSettings { template: Some(plain.into()), bare_join: true, ..<_>::default() };
    let template = ChatTemplate::open_with(&model.folder, &mindie).unwrap().unwrap();
    let pieces = template.render(&chat, &model.tokenizer).unwrap();
    assert_eq!(model.written_out(&pieces), "[ab][ab][ab]");
}

#[test]
fn a_text_models_template_gets_the_familys_markers_for_pictures() {
    let chat = with_parts(vec![text("a"), Part::Image, text("b <image>"), text("c")]);
    let image = SMOLVLM.id("<image>");
    for source in [
        "{{ '' + messages[0].content }}",
        "{{ messages[0].content if messages[0].content is string }}",
        "{% for p in messages[0].content %}{{ '\n' if p.text == 'c' }}{{ p.text }}{% endfor %}",
    ] {
        let pieces = SMOLVLM.render(Some(source), &chat).unwrap();
        assert_eq!(SMOLVLM.written_out(&pieces), "a<image>b <image>\nc");
        let ids = SMOLVLM.tokenizer.encode_pieces(&pieces).unwrap();
        assert_eq!(ids.iter().filter(|&&id| id == image).count(), 1);
    }
}

#[test]
fn a_template_that_only_reads_parts_gets_parts() {
    let source = "{% for part in messages[0].content %}{{ part['text'] }}{% endfor %}.";
    assert_eq!(render(source, &user_says("hi")).unwrap(), "hi.");
    let continued = Chat { ending: Ending::ContinueFinalMessage, ..user_says("hi") };
    assert_eq!(render(source, &continued).unwrap(), "hi");
}

#[test]
fn developer_is_system_unless_the_template_knows_it() {
    let chat = Chat { messages: vec![Message::text(Role::Developer, "")], ..Chat::default() };
    assert_eq!(render("{{ messages[0].role }}", &chat).unwrap(), "system");
    assert_eq!(render("{{ messages[0].role == 'developer' }}", &chat).unwrap(), "True");
}

#[test]
fn a_clients_fields_cannot_replace_the_chat() {
    let kwargs = object(json!({"messages": [], "tools": [1], "add_generation_prompt": false}));
    let mut chat = Chat { template_kwargs: kwargs, ..user_says("hi") };
    chat.messages[0].extra = object(json!({"role": "system", "content": "", "name": "Ann"}));
    assert_eq!(
        render("{{ messages }} {{ tools }} {{ add_generation_prompt }}", &chat).unwrap(),
        "[{'role': 'user', 'content': 'hi', 'name': 'Ann'}] None True"
    );
}

#[test]
fn continuing_needs_text_that_the_template_shows() {
    for (source, chat) in [
        ("{{ messages }}", Chat::default()),
        ("{{ messages }}", with_parts(vec![Part::Image])),
        ("nothing", user_says("\u{fdd2}")),
    ] {
        let error = render(source, &Chat { ending: Ending::ContinueFinalMessage, ..chat });
        assert!(error.unwrap_err().starts_with("continue_final_message: "));
    }
}

#[test]
fn strftime_now_formats_the_date() {
    let date = render("{{ strftime_now('%d %b %Y') }}", &Chat::default()).unwrap();
    assert!(chrono::NaiveDate::parse_from_str(&date, "%d %b %Y").is_ok(), "{date}");
}

#[test]
fn a_failing_template_says_where_and_why() {
    let chat = Chat { template_kwargs: object(json!({"n": 100_000})), ..user_says("</s>") };
    for (source, problem) in [
        ("\n{{ raise_exception('no ' + messages[0].content) }}", "line 2: no </s>"),
        ("{% if %}", "line 1: unexpected end of block"),
        ("{{ strftime_now('%!') }}", "bad format"),
        ("{{ messages | tojson(indent=n) }}", "indent must be"),
        ("{% set ns = namespace() %}{% set ns.me = ns %}{{ ns | tojson }}", "nested too deeply"),
        ("{% for _ in range(n) %}{% for _ in range(n) %}{% endfor %}{% endfor %}", "out of fuel"),
    ] {
        let error = render(source, &chat).unwrap_err();
        assert!(error.starts_with("chat template") && error.contains(problem), "{error}");
    }
}
