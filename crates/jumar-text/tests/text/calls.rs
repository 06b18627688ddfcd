//! Calls in XML, in lists, and without their markers. Each case is cut into tokens at every place.

use std::sync::Arc;

use jumar_text::{CallFormat, CallOptions, Signature, StreamOptions, ThinkingOptions, Validator};
use serde_json::{Value, json};

use crate::replies::{Reply, calling, reply_to};

const F: &str = r#"{"name": "f", "arguments": {"q": "a"}}"#;
const G: &str = r#"{"name": "g", "parameters": {}}"#;

fn edited(format: CallFormat, edit: impl FnOnce(&mut CallOptions)) -> StreamOptions {
    let mut options = calling(format, true);
    edit(options.calls.as_mut().unwrap());
    options
}

/// The tool `f`, with a parameter `v` under `schema` and a string `s`.
fn typed(schema: &Value, is_enforced: bool) -> StreamOptions {
    let parameters = json!({
        "properties": {"v": schema, "s": {"type": "string"}},
        "$defs": {"Id": {"type": "string"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}]}},
    });
    let tools = [Signature::new("f", Some(&parameters), is_enforced)].into();
    edited(CallFormat::Qwen3Coder, |calls| calls.tools = tools)
}

fn xml(value: &str) -> String {
    format!(
        "<tool_call>\n<function=f>\n<parameter=v>\n{value}\n</parameter>\n</function>\n</tool_call>"
    )
}

#[track_caller]
fn assert_reads(options: &StreamOptions, text: &str, content: &str, calls: &str) {
    let reply = reply_to("a", text, options);
    assert_eq!((&*reply.text, &*reply.calls), (content, calls), "{text}");
}

#[test]
fn the_schema_gives_each_xml_value_its_type() {
    let of = |kind: &str| json!({"type": kind});
    let optional = json!({"anyOf": [of("string"), of("null")]});
    for (schema, value, expected) in [
        (of("string"), "7", r#""7""#),
        (of("string"), "null", r#""null""#),
        (of("string"), "", r#""""#),
        (of("string"), "\n  \"é\" \\\n", r#""\n  \"é\" \\\n""#),
        (of("integer"), " 12345678901234567890123", "12345678901234567890123"),
        (of("integer"), "three", r#""three""#),
        (of("number"), "-1.5e3", "-1.5e3"),
        (of("boolean"), "True", "true"),
        (of("object"), r#"{"a": [1, "</b>"]}"#, r#"{"a": [1, "</b>"]}"#),
        (optional.clone(), "None", "null"),
        (optional, "7", r#""7""#),
        (json!({"type": ["integer", "string"]}), "7", "7"),
        (json!({"type": ["integer", "string"]}), "7.5", r#""7.5""#),
        (json!({"enum": ["1", "2"]}), "1", r#""1""#),
        (json!({"allOf": [{"$ref": "#/$defs/Id"}]}), "7", r#""7""#),
        (json!({"$ref": "#/$defs/Loop"}), "7", "7"),
        (json!({}), "[1]", "[1]"),
        (json!({}), "Oslo", r#""Oslo""#),
    ] {
        assert_reads(&typed(&schema, false), &xml(value), "", &format!(r#"f({{"v":{expected}}})"#));
    }
}

#[test]
fn an_xml_string_may_hold_the_formats_own_tags() {
    let options = typed(&json!({"type": "string"}), false);
    for value in [
        "a</parameter> b",
        "<function=g>\n</function>\n<b>",
        "a\n</parameter>\nb",
        "a\n<parameter=other>\n</tool_call>",
    ] {
        assert_reads(&options, &xml(value), "", &format!(r#"f({{"v":{}}})"#, json!(value)));
    }
}

#[test]
fn under_a_grammar_only_plain_xml_strings_are_without_quotes() {
    for (schema, value, expected) in [
        (json!({"type": "string", "minLength": 3}), r#""a""#, r#""\"a\"""#),
        (json!({"type": "string"}), "a\n<parameter=s>", r#""a\n<parameter=s>""#),
        (json!({"type": "string", "format": "date"}), r#""2024-01-31""#, r#""2024-01-31""#),
        (json!({"type": ["integer", "string"]}), r#""7""#, r#""7""#),
        (
            json!({"type": "array"}),
            r#"["</parameter></function>"]"#,
            r#"["</parameter></function>"]"#,
        ),
    ] {
        assert_reads(&typed(&schema, true), &xml(value), "", &format!(r#"f({{"v":{expected}}})"#));
    }
}

#[test]
fn xml_calls_survive_the_slips_that_models_make() {
    let options = typed(&json!({"type": "integer"}), false);
    let (one, both) = (r#"f({"v":1})"#, r#"f({"v":1,"s":"b"})"#);
    for (text, content, calls) in [
        (format!("I will.\n\n{}\n{}\n", xml("1"), xml("1")), "I will.", &*one.repeat(2)),
        ("<tool_call>\n<function=h>\n</function>\n</tool_call>".into(), "", "h({})"),
        (
            "<tool_call><function=f><parameter=v>1</parameter><parameter=s>b</parameter>".into(),
            "",
            both,
        ),
        (
            "<function=f>\n<parameter=v>\n1\n<parameter=s>\nb\n</function>\n</tool_call>".into(),
            "",
            both,
        ),
        (xml("1").replace("<tool_call>", "Now:"), "Now:", one),
        (xml("1").replace("</function>\n", ""), "", one),
        (xml("1").replace("=v", "=x"), "", r#"f({"x":"1"})"#),
        ("<function=f>\n<parameter=s>\nab".into(), "", r#"f({"s":"ab"#),
    ] {
        assert_reads(&options, &text, content, calls);
    }
    for text in [
        "Write <function=f>\n</function> for it.",
        "<function=h>\n</function>",
        "<tool_call>\n<function=f> is how it starts",
        "<tool_call>\n<function=f",
    ] {
        assert_reads(&options, text, text, "");
    }
    assert_reads(&options, &format!("<tool_call>{F}</tool_call>"), "", r#"f({"q": "a"})"#);
    assert_reads(&calling(CallFormat::Hermes, true), &xml("1"), "", r#"f({"v":"1"})"#);
}

#[test]
fn a_list_between_the_markers_is_a_call_for_each_entry() {
    let list = format!("<tool_call>[\n{F},\n{G}, {{\"name\": \"h\"}}\n]</tool_call>");
    assert_reads(&calling(CallFormat::Hermes, true), &list, "", r#"f({"q": "a"})g({})h({})"#);
    assert_reads(&calling(CallFormat::Hermes, false), &list, "", r#"f({"q": "a"})"#);
    let numbers = "<tool_call>[1]</tool_call>";
    assert_reads(&calling(CallFormat::Hermes, true), numbers, numbers, "");
}

#[test]
fn an_answer_of_nothing_but_calls_needs_no_markers() {
    let (f, both) = (r#"f({"q":"a"})"#, r#"f({"q":"a"})g({})"#);
    for (text, calls) in [
        (format!("```json\n{F}\n```"), f),
        (format!("\n```\n{F}\n```\n\n```json\n{G}\n```\n"), both),
        (format!("[{F}, {G}]"), both),
        (format!("```xml\n<function_call>\n{F}\n</function_call>\n```"), f),
        (format!("[TOOL_CALLS][{F}]"), f),
        (format!(r#"<tools>{{"type": "function", "function": {F}}}</tools>"#), f),
    ] {
        for format in [CallFormat::Hermes, CallFormat::Llama3, CallFormat::Qwen3Coder] {
            assert_reads(&calling(format, true), &text, "", calls);
            assert_reads(&calling(format, false), &text, "", f);
        }
    }
    let hermes = calling(CallFormat::Hermes, true);
    assert_reads(&hermes, F, "", f);
    assert_reads(&hermes, &format!("{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>"), "", both);
}

#[test]
fn json_that_is_not_plainly_a_call_stays_text() {
    let options = calling(CallFormat::Hermes, true);
    for text in [
        &*format!("Send this:\n```json\n{F}\n```"),
        &format!("```json\n{F}\n```\nThat is how."),
        &format!("{F} is an example"),
        &format!("[{F}, 1]"),
        r#"{"name": "other", "arguments": {}}"#,
        r#"{"name": "f"}"#,
        r#"{"name": "f", "description": "A tool", "parameters": {}}"#,
        r#"```json {"name": "f", "arguments": {"#,
        "```python\nprint({})\n```",
    ] {
        assert_reads(&options, text, text, "");
    }
    // Structured output may be nothing else than was promised.
    assert_reads(&edited(CallFormat::Hermes, |calls| calls.is_structured = true), F, F, "");
}

#[test]
fn a_call_in_thinking_counts_only_if_the_reply_ends_with_it() {
    let call = format!("<tool_call>\n{F}\n</tool_call>");
    let (f, options) = (r#"f({"q": "a"})"#, calling(CallFormat::Hermes, true));
    let unknown = call.replace("\"f\"", "\"h\"");
    for (text, reasoning, calls) in [
        (format!("use it\n{call}"), "use it".into(), f),
        (format!("{call} or\n{call}\n{call}\n"), format!("{call} or"), &f.repeat(2)),
        (format!("use it\n{call}\n</think>"), format!("use it\n{call}"), ""),
        (format!("{call}</think><think>"), call.clone(), ""),
        (format!("{call}\nor not"), format!("{call}\nor not"), ""),
        (call[..40].into(), call[..40].into(), ""),
        (unknown.clone(), unknown, ""),
    ] {
        let expected = Reply { reasoning, calls: calls.into(), ..Reply::default() };
        assert_eq!(reply_to("<think>", &text, &options), expected, "{text}");
    }
    let thinking = Some(ThinkingOptions { inline: true, ..ThinkingOptions::default() });
    let inline = StreamOptions { thinking, ..options };
    assert_reads(&inline, &format!("<think>use it\n{call}"), "<think>use it", f);
    let closed = format!("<think>{call}</think>\n\nNo.");
    assert_reads(&inline, &closed, &closed, "");
}

#[derive(Debug)]
struct OnlyA;

impl Validator for OnlyA {
    fn is_valid(&self, _: &str, arguments: &Value) -> bool {
        *arguments == json!({"v": "a"})
    }
}

#[test]
fn a_strict_tools_call_outside_its_grammar_counts_if_it_is_valid() {
    let strict = |format| {
        edited(format, |calls| {
            let parameters = json!({"properties": {"v": {"type": "string"}}});
            calls.tools = [Signature::new("f", Some(&parameters), true)].into();
            calls.validator = Some(Arc::new(OnlyA));
        })
    };
    let (hermes, coder) = (strict(CallFormat::Hermes), strict(CallFormat::Qwen3Coder));
    let (json, f) = (r#"{"name": "f", "arguments": {"v": "VALUE"}}"#, r#"f({"v":"a"})"#);
    let unmarked = "<function=f>\n<parameter=v>\nVALUE\n</parameter>";
    for (options, text) in [
        (&hermes, format!("```json\n{json}\n```")),
        (&strict(CallFormat::Llama3), format!("```json\n{json}\n```")),
        (&hermes, format!("<think><tool_call>\n{json}\n</tool_call>")),
        (&coder, format!("<think>{}", xml("VALUE"))),
        (&coder, format!("{unmarked}\n</function>")),
        (&coder, unmarked.into()),
    ] {
        assert_reads(options, &text.replace("VALUE", "a"), "", f);
        let invalid = text.replace("VALUE", "b");
        let reply = reply_to("a", &invalid, options);
        assert_eq!(reply.calls, "", "{invalid}");
        assert_eq!(reply.reasoning + &reply.text, invalid.trim_start_matches("<think>"));
    }
    let marked = r#"<tool_call>{"name": "f", "arguments": {"v":"a"}}</tool_call>"#;
    let (valid, invalid) = (json.replace("VALUE", "a"), json.replace("VALUE", "b"));
    assert_reads(&hermes, &format!("{marked}{valid}{invalid}"), &invalid, &f.repeat(2));
    let repeated = r#"<think><tool_call>{"name": "f", "arguments": {"v": "b", "v": "a"}}"#;
    assert_reads(&hermes, repeated, "", f);
    assert_reads(&coder, "<function=f>\n</function>", "<function=f>\n</function>", "");
}
