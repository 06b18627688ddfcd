//! Grammars over a real vocabulary. Run with `--nocapture` to see what they cost.

mod costs;
mod formats;
mod schemas;
mod tools;

use std::sync::{Arc, LazyLock};

use jumar_grammar::{Calls, Compiler, Error, Matcher, OutputFormat, Source, Tool};
use jumar_hub::Fetch;
use jumar_text::{CallFormat, Tokenizer};
use serde_json::{Value, json};

use crate::costs::ALONE;

const VOCABULARY: usize = 49152;
const END: u32 = 2;

static TOKENIZER: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| {
    let id = "HuggingFaceTB/SmolLM2-135M-Instruct";
    Tokenizer::open(&jumar_hub::resolve(id, None, Fetch::WithoutWeights).unwrap()).unwrap().into()
});
static COMPILER: LazyLock<Compiler> = LazyLock::new(compiler);

fn compiler() -> Compiler {
    Compiler::new(Arc::clone(&TOKENIZER), VOCABULARY, &[END])
}

fn compile(shape: Option<&OutputFormat>, calls: Option<&Calls>) -> Result<Matcher, Error> {
    COMPILER.compile(&Source::new(shape, calls, &TOKENIZER)?.unwrap())
}

/// Whether each token of `text` is allowed in its turn, and the answer may end after the last.
fn accepts(matcher: &Matcher, text: &str) -> Result<bool, Error> {
    let (mut matcher, ids) = (matcher.fork(), TOKENIZER.encode(text, false).unwrap());
    for (place, &id) in ids.iter().enumerate() {
        if !matcher.mask()?.allows(id) {
            return Ok(false);
        }
        if matcher.push(id)? {
            return Ok(place + 1 == ids.len());
        }
    }
    Ok(matcher.mask()?.allows(END))
}

#[track_caller]
fn assert_language(matcher: Result<Matcher, Error>, good: &[&str], bad: &[&str]) {
    let matcher = matcher.unwrap();
    good.iter().for_each(|text| assert_eq!(accepts(&matcher, text), Ok(true), "{text}"));
    bad.iter().for_each(|text| assert_eq!(accepts(&matcher, text), Ok(false), "{text}"));
}

fn shaped(shape: OutputFormat) -> Result<Matcher, Error> {
    compile(Some(&shape), None)
}

fn schema(json: Value) -> Result<Matcher, Error> {
    shaped(OutputFormat::Json(json))
}

fn grammar(text: &str) -> Result<Matcher, Error> {
    shaped(OutputFormat::Grammar(text.into()))
}

fn numbered<T>(count: usize, item: impl Fn(usize) -> T) -> Vec<T> {
    (0..count).map(item).collect()
}

fn members(count: usize, value: impl Fn(usize) -> Value) -> Value {
    (0..count).map(|n| (format!("m{n}"), value(n))).collect()
}

#[test]
fn schemas() {
    let _shared = ALONE.read();
    let person = json!({
        "type": "object", "title": "Person", "additionalProperties": false, "required": ["title"],
        "properties": {"title": {"type": "string"}, "age": {"type": "integer", "minimum": 0}},
    });
    assert_language(
        schema(person),
        &[r#"{"title": "é\n<think>", "age": 3}"#, "{\n  \"title\":\"\"\n}"],
        &[
            "{}",
            r#"{"title": "", "age": -1}"#,
            r#"{"title": "<|im_end|>"}"#,
            "{\n\n\"title\":\"\"}",
        ],
    );
    let pet = |kind| json!({"properties": {"kind": {"const": kind}}, "required": ["kind"], "type": "object"});
    let tagged = json!({
        "$defs": {"Cat": pet("cat"), "Dog": pet("dog")},
        "discriminator": {"propertyName": "kind"},
        "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}],
    });
    assert_language(schema(tagged), &[r#"{"kind": "dog"}"#], &[r#"{"kind": "eel"}"#]);
    let tree = json!({"type": "array", "items": {"$ref": "#"}, "maxItems": 2});
    assert_language(schema(tree), &["[[], [[]]]"], &["[[], [], []]", "[1]"]);
    assert_language(
        shaped(OutputFormat::JsonText(r#"{"type": "number"}"#.into())),
        &["1.5"],
        &["1."],
    );
}

#[test]
fn choices_and_patterns() {
    let _shared = ALONE.read();
    let choices = ["yes", "yes, but", "\"否\"\n\x7f"];
    assert_language(
        shaped(OutputFormat::Choice(choices.map(Into::into).into())),
        &choices,
        &["yes,", ""],
    );
    let regex = |text: &str| shaped(OutputFormat::Regex(text.into()));
    assert_language(regex(r"^\d{2}/\w+$"), &["12/a_b"], &["1/a", "12/a b", "१२/a"]);
    assert_language(regex("a\nb?"), &["a\n", "a\nb"], &["a"]);
}

#[test]
fn grammars_in_both_notations() {
    let _shared = ALONE.read();
    let sums = r##"
        # Comments, a rule over two lines, and one that may be empty.
        root ::= term (ws [-+] ws term)*
        term ::= number | "#/\"\x41" |
                 "(" root ")"
        number ::= [1-9] [^\x00-/:-\U0010FFFF]{0,2} ""
        ws ::= " "?
    "##;
    assert_language(grammar(sums), &["1", "(12 + 3)-#/\"A"], &["(1", "1234", "1 +", "1,2"]);
    let lark = "start: \"[\" [item (\",\" item)*] \"]\"\nitem: NUMBER | start\n\
                %import common.NUMBER\n%ignore \" \"";
    assert_language(grammar(lark), &["[1, [2.5]]"], &["[1,]"]);
}

#[test]
fn calls() {
    let _shared = ALONE.read();
    let parameters = json!({"properties": {"n": {"type": "integer"}}, "required": ["n"]});
    let with = |format, required, strict, shape: Option<OutputFormat>| {
        let tools = [("f", Some(&parameters)), ("g", None)];
        let tools = tools.map(|(name, parameters)| Tool { name, parameters, strict }).into();
        compile(shape.as_ref(), Some(&Calls { format, tools, required, parallel: true }))
    };
    let hermes = |name, arguments| {
        format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
    };
    let (f, g, bad) = (hermes("f", r#"{"n": 1}"#), hermes("g", "{}"), hermes("f", "{}"));
    let (both, prefaced) = (format!("{f}\n{g}"), format!("I will <look>.\n{f}\n{g}"));
    assert_language(
        with(CallFormat::Hermes, true, false, None),
        &[&f, &both],
        &[
            "",
            "Hi",
            &prefaced,
            &bad,
            &hermes("h", "{}"),
            &hermes("f", r#"{"n": 1, "m": 2}"#),
            &hermes("g", r#"{"n": 1}"#),
        ],
    );
    assert_language(
        with(CallFormat::Hermes, false, true, None),
        &["Hi", &f, &prefaced],
        &[&bad, &format!("Hi {bad}"), &format!("{f}{bad}")],
    );
    let yes = Some(OutputFormat::Choice(vec!["yes".into()]));
    assert_language(with(CallFormat::Hermes, false, false, yes), &["yes", &both, &bad], &["no"]);

    let (f, bad) =
        (r#"{"name": "f", "parameters": {"n": 1}}"#, r#"{"name": "f", "parameters": {}}"#);
    assert_language(with(CallFormat::Llama3, true, false, None), &[f, &[f, f].join("; ")], &["Hi"]);
    assert_language(with(CallFormat::Llama3, false, true, None), &[f, "Hi {}"], &[bad]);
}

#[test]
fn a_refusal_says_what_is_wrong() {
    let _shared = ALONE.read();
    for (refused, words) in [
        (schema(json!({"type": "text"})), "text"),
        (schema(json!({"type": "array", "contains": {}})), "contains"),
        (schema(json!({"type": "integer", "minimum": 2, "maximum": 1})), "minimum"),
        (schema(json!({"$ref": "other.json"})), "other.json"),
        (schema(json!({"$ref": "#"})), "further references"),
        (schema(json!({"type": "string", "pattern": "("})), "unclosed group"),
        (shaped(OutputFormat::JsonText("{".into())), "not valid JSON"),
        (shaped(OutputFormat::Regex("a(?=b)".into())), "look-around"),
        (grammar("root ::= \"a\" rest"), "`rest` is not defined"),
        (grammar("root ::= \"a"), "never closed"),
        (grammar("start: %json {}"), "%json"),
        (grammar("start: missing"), "missing"),
    ] {
        let problem = refused.err().expect(words).to_string();
        assert!(problem.contains(words), "{problem}");
    }

    let search = json!({"properties": {"a": {"type": "array", "contains": {}}}});
    let blamed = |strict| {
        let tools = [None, Some(&search)].map(|parameters| Tool { name: "f", parameters, strict });
        let format = CallFormat::Hermes;
        let calls = Calls { format, tools: tools.into(), required: true, parallel: false };
        compile(None, Some(&calls)).err().map(|error| error.tool)
    };
    assert_eq!((blamed(true), blamed(false)), (Some(Some(1)), None));
}
