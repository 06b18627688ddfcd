//! Forced and strict calls in Qwen3-Coder's format, over a real vocabulary.

use std::sync::{Arc, LazyLock};

use jumar_grammar::{Calls, Compiler, Error, Matcher, Source, Tool};
use jumar_hub::Fetch;
use jumar_text::{CallFormat, Tokenizer};
use serde_json::{Value, json};

const END: u32 = 2;

static TOKENIZER: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| {
    let id = "HuggingFaceTB/SmolLM2-135M-Instruct";
    Tokenizer::open(&jumar_hub::resolve(id, None, Fetch::WithoutWeights).unwrap()).unwrap().into()
});
static COMPILER: LazyLock<Compiler> =
    LazyLock::new(|| Compiler::new(Arc::clone(&TOKENIZER), 49152, &[END]));

/// A strict tool `f` is left to the model's choice, and any other is required.
fn compile(parameters: Option<&Value>, strict: bool) -> Result<Matcher, Error> {
    let tools = vec![Tool { name: "f", parameters, strict }];
    let calls = Calls { format: CallFormat::Qwen3Coder, tools, required: !strict, parallel: true };
    COMPILER.compile(&Source::new(None, Some(&calls), &TOKENIZER)?.unwrap())
}

fn accepts(matcher: &Matcher, text: &str) -> bool {
    let (mut matcher, ids) = (matcher.fork(), TOKENIZER.encode(text, false).unwrap());
    for (place, &id) in ids.iter().enumerate() {
        if !matcher.mask().unwrap_or_else(|error| panic!("{error}, at token {place}")).allows(id) {
            return false;
        }
        if matcher.push(id).unwrap() {
            return place + 1 == ids.len();
        }
    }
    matcher.mask().unwrap().allows(END)
}

fn call(parameters: &[(&str, &str)]) -> String {
    let parameter = |(key, value): &(_, _)| format!("<parameter={key}>\n{value}\n</parameter>\n");
    let parameters: String = parameters.iter().map(parameter).collect();
    format!("<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>")
}

#[test]
fn each_value_is_held_to_its_schema() {
    let code = "fn main() {\n    println!(\"<b>é</b> {}\", 1 < 2);\n}\n".repeat(12);
    let early = format!("a\n</parameter>\n{code}");
    let quoted = json!(code).to_string();
    let cases: [(Value, &[&str], &[&str]); 12] = [
        (json!({"type": "string", "minLength": 10}), &[&code], &[&early]),
        (json!({"type": "string", "minLength": 500}), &[&quoted], &[&code]),
        (json!({"type": "string"}), &["", "a\n\"b\" </parameter>", &code], &["a\n</parameter>b"]),
        (
            json!({"type": "string", "minLength": 2, "maxLength": 3}),
            &["éé\n", "abc"],
            &["a", "abcd"],
        ),
        (json!({"type": "string", "minLength": 1, "maxLength": 100_000}), &[&code], &[""]),
        (json!({"$ref": "#/$defs/Unit"}), &["cm", "in"], &["\"cm\"", "c"]),
        (json!({"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]}), &["cm", "None"], &["m"]),
        (json!({"type": "string", "pattern": "^a+$"}), &["\"aa\""], &["aa", "\"b\""]),
        (json!({"type": "integer", "minimum": 3}), &["3", "30"], &["2", "three", ""]),
        (json!({"type": "boolean"}), &["true"], &["yes"]),
        (json!({"$ref": "#/$defs/Tree"}), &["[[], [[]]]", "[\n  []\n]"], &["[1]"]),
        (json!({"type": "array", "items": {"$ref": "#/$defs/Unit"}}), &["[\"cm\"]"], &["[cm]"]),
    ];
    let tree = json!({"type": "array", "items": {"$ref": "#/$defs/Tree"}});
    let definitions = json!({"Unit": {"type": "string", "enum": ["cm", "in"]}, "Tree": tree});
    for (schema, good, bad) in cases {
        let parameters = json!({"properties": {"v": schema}, "$defs": definitions});
        for strict in [false, true] {
            let matcher = compile(Some(&parameters), strict).unwrap();
            let accepts = |value: &str| accepts(&matcher, &call(&[("v", value)]));
            good.iter().for_each(|value| assert!(accepts(value), "{schema}: {value}"));
            bad.iter().for_each(|value| assert!(!accepts(value), "{schema}: {value}"));
        }
    }
}

#[test]
fn required_parameters_come_and_others_may() {
    let properties = json!({"q": {"type": "string"}, "n": {"type": "integer"}});
    let parameters = json!({"properties": properties, "required": ["n"]});
    let (q, n) = (("q", "Oslo"), ("n", "3"));
    for strict in [false, true] {
        let matcher = compile(Some(&parameters), strict).unwrap();
        assert!(accepts(&matcher, &format!("{}\n{}", call(&[q, n]), call(&[n]))));
        for bad in
            [call(&[q]), call(&[n, n]), call(&[n, ("x", "1")]), call(&[n]).replace("=f", "=g")]
        {
            assert!(!accepts(&matcher, &bad), "{bad}");
        }
        assert_eq!(accepts(&matcher, &format!("Let me see.\n\n{}", call(&[n]))), strict);
        assert_eq!(accepts(&matcher, "No."), strict);
    }
}

#[test]
fn a_tool_takes_no_parameters_or_any() {
    let none = compile(None, false).unwrap();
    assert!(accepts(&none, &call(&[])) && !accepts(&none, &call(&[("x", "1")])));
    let any = compile(Some(&json!({"type": "object"})), false).unwrap();
    assert!(accepts(&any, &call(&[("x", "1"), ("y", "two")])));
    let numbers =
        compile(Some(&json!({"additionalProperties": {"type": "number"}})), true).unwrap();
    assert!(accepts(&numbers, &call(&[("x", "1")])) && !accepts(&numbers, &call(&[("x", "a")])));
}

#[test]
fn a_condition_on_all_parameters_is_refused_only_in_a_strict_tool() {
    let either = json!({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]});
    let error = compile(Some(&either), true).err().unwrap();
    assert!(error.tool == Some(0) && error.to_string().contains("anyOf"), "{error}");
    assert!(accepts(&compile(Some(&either), false).unwrap(), &call(&[("a", "1")])));
}
