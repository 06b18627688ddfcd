//! Tools that are not strict: all that can be enforced is, and nothing in them fails a request.

use jumar_grammar::{Calls, Error, Matcher, MemoryLimits, Source, Tool};
use jumar_text::CallFormat;
use serde_json::{Value, json};

use crate::{ALONE, COMPILER, TOKENIZER, assert_language, compile, members, numbered};

pub fn required<'a>(names: &'a [String], schemas: &'a [Value], strict: bool) -> Calls<'a> {
    let tool = |(name, schema): (&'a String, _)| Tool { name, parameters: Some(schema), strict };
    let tools = names.iter().zip(schemas).map(tool).collect();
    Calls { format: CallFormat::Hermes, tools, required: true, parallel: false }
}

fn forced(schemas: &[Value], strict: bool) -> Result<Matcher, Error> {
    compile(None, Some(&required(&numbered(schemas.len(), |n| format!("f{n}")), schemas, strict)))
}

fn call(tool: usize, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"f{tool}\", \"arguments\": {arguments}}}\n</tool_call>")
}

#[test]
fn only_what_cannot_be_enforced_is_passed_over() {
    let _shared = ALONE.read();
    for (odd, given) in [
        (json!({"type": "object", "required": null}), "{}"),
        (json!({"type": "int"}), "1"),
        (json!({"type": "string", "pattern": r"\bx\b"}), r#""y""#),
        (json!({"type": "string", "pattern": "(", "required": true}), r#""y""#),
        (json!({"type": "array", "contains": {}, "minItems": "1"}), "[]"),
        (json!("string"), "1"),
        (json!({"$ref": "other.json"}), "1"),
        (json!({"$ref": "#/properties/odd"}), "1"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "2"),
        (json!({"type": "integer", "minimum": 1e30}), "2"),
        (json!({"type": "integer", "const": i64::MIN}), "2"),
        (json!({"type": "string", "enum": [1, 2]}), r#""1""#),
        (json!({"enum": []}), "1"),
        (json!({"enum": numbered(30_000, |n| n)}), "1"),
        (json!({"oneOf": [{"pattern": "a"}, {"pattern": "b"}]}), r#""ab""#),
        (
            json!({"patternProperties": {"a": {}, "b": {}}, "additionalProperties": false}),
            r#"{"ab": 1}"#,
        ),
        (
            json!({"properties": members(600, |_| json!({})), "additionalProperties": false}),
            r#"{"m1": 1}"#,
        ),
        (json!({"properties": {"a": {}}, "minProperties": 1}), r#"{"a": 1}"#),
    ] {
        let even = json!({"type": "integer", "multipleOf": 2, "not": {"const": 4}});
        let schemas = [
            json!({}),
            json!({"properties": {"odd": odd, "even": even}, "required": ["odd", "even"]}),
        ];
        let with = |even| call(1, &format!(r#"{{"odd": {given}, "even": {even}}}"#));
        assert_language(forced(&schemas, false), &[&with(2)], &[&with(3), &with(4)]);
        let blamed = forced(&schemas, true).err().map(|error| error.tool);
        assert_eq!(blamed, Some(Some(1)), "{odd:.200}");
    }
}

#[test]
fn a_schema_that_is_wrong_as_a_whole_still_gives_a_call() {
    let _shared = ALONE.read();
    let clash = json!({"allOf": [{"$ref": "#/$defs/a"}, {"type": "null"}], "$defs": {"a": {"type": "object"}}});
    for schema in [
        json!({"type": "dict", "properties": {"a": {}}}),
        json!({"type": "string"}),
        json!({"properties": [], "additionalProperties": false}),
        json!({"properties": {}, "required": ["a"], "additionalProperties": false}),
        json!({"not": {}}),
        clash,
    ] {
        let matcher = forced(std::slice::from_ref(&schema), false).unwrap();
        let accepts = |arguments| crate::accepts(&matcher, &call(0, arguments)) == Ok(true);
        assert!((accepts("{}") || accepts(r#"{"a": 1}"#)) && !accepts("1"), "{schema}");
    }
}

#[test]
fn tools_over_the_limits_lose_detail_from_the_largest_down() {
    let _shared = ALONE.read();
    let words =
        |n| json!({"type": "string", "enum": numbered(60, |word| format!("word {n} {word}"))});
    let mut schemas = vec![json!({"properties": members(10, words), "required": ["m0"]}); 40];
    schemas[0] = json!({"properties": {"a": {"enum": ["x"]}}});
    assert!(forced(&schemas, true).is_err());
    assert_language(
        forced(&schemas, false),
        &[&call(0, r#"{"a": "x"}"#), &call(1, r#"{"m0": "word 0 1"}"#)],
        &[&call(0, r#"{"a": "y"}"#), &call(1, "{}"), &call(1, r#"{"m0": 1}"#)],
    );

    let schemas = vec![json!({"properties": members(12, |_| json!({"type": "string"}))}); 1024];
    assert_language(forced(&schemas, false), &[&call(1023, r#"{"m0": ""}"#)], &[&call(1024, "{}")]);
}

#[test]
fn tools_give_way_to_a_small_machine_in_any_format() {
    let _shared = ALONE.read();
    let member = |n| json!({"type": "array", "items": {"enum": numbered(20, |word| word + n)}});
    let schemas = numbered(200, |tool| json!({"properties": members(8, |n| member(8 * tool + n))}));
    let names = numbered(200, |n| format!("f{n}"));
    let room = MemoryLimits { matcher_bytes: 12 << 20, compiling_bytes: 16 << 20 };
    for format in [CallFormat::Hermes, CallFormat::Qwen3Coder] {
        let calls = Calls { format, ..required(&names, &schemas, false) };
        let source = Source::within(room, None, Some(&calls), &TOKENIZER).unwrap().unwrap();
        assert!(source.matcher_bytes() <= room.matcher_bytes);
        assert!(source.compiling_bytes() <= room.compiling_bytes);
        assert_eq!(COMPILER.compile(&source).err(), None);
    }
}

#[test]
fn finished_arguments_are_checked_against_a_strict_schema() {
    let _shared = ALONE.read();
    let pair = json!({
        "properties": {"a": {"type": "integer"}, "b": {"type": "null"}},
        "required": ["a"], "additionalProperties": false,
    });
    let open = json!({"patternProperties": {"^x": {"const": 1}}, "additionalProperties": false});
    let tuple = json!({"prefixItems": [{"const": 1}], "items": {"enum": [2, 3]}, "maxItems": 2});
    let draft_4 = json!({"minimum": 0.5, "exclusiveMinimum": true, "maximum": 2});
    for (schema, good, bad) in [
        (
            pair,
            r#"[{"b": null, "a": 1}]"#,
            r#"[{}, {"a": 1.5}, {"a": 1, "c": 1}, {"a": 1, "b": 1}]"#,
        ),
        (open, r#"[{"xy": 1}]"#, r#"[{"xy": 2}, {"y": 1}]"#),
        (tuple, "[[1], [1, 3]]", "[[2], [1, 1], [1, 2, 3]]"),
        (draft_4, "[0.6, 2]", "[0.5, 2.5]"),
        (json!({"type": "integer", "multipleOf": 3}), "[-6]", r#"[7, "6", 9007199254740995]"#),
        (json!({"minLength": 2, "maxLength": 2}), r#"["é否"]"#, r#"["é", "abc"]"#),
        (json!({"pattern": "^(?!a)[a-c]+$"}), r#"["ba"]"#, r#"["ab", "bd"]"#),
        (json!({"format": "date"}), r#"["2024-02-29"]"#, r#"["2023-02-29", "x2024-02-29"]"#),
        (json!({"format": "uri"}), r#"["https://example.org/a?b"]"#, r#"["a b"]"#),
        (json!({"not": {"type": "string"}}), "[1]", r#"["1"]"#),
        (json!({"anyOf": [{"type": "null"}, {"$ref": "#"}]}), r#"[{"v": null}]"#, r#"[{"v": 1}]"#),
        (json!({"anyOf": [{"$ref": "#/properties/v"}, {"$ref": "#/properties/v"}]}), "[]", "[1]"),
    ] {
        let (names, schemas) =
            (["f".into()], [json!({"type": "object", "properties": {"v": schema}})]);
        let source = Source::new(None, Some(&required(&names, &schemas, true)), &TOKENIZER);
        let validator = source.unwrap().unwrap().validator().unwrap();
        for (values, expected) in [(good, true), (bad, false)] {
            for value in serde_json::from_str::<Vec<Value>>(values).unwrap() {
                let is_valid = validator.is_valid("f", &json!({"v": value}));
                assert_eq!(is_valid, expected, "{value} under {schema}");
            }
        }
        assert!(!validator.is_valid("f", &json!([])) && !validator.is_valid("g", &json!({})));
    }
}
