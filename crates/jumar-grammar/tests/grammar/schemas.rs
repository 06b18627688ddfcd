//! Schemas that have to be rewritten before they can be enforced.

use jumar_grammar::Matcher;
use serde_json::{Value, json};

use crate::{ALONE, TOKENIZER, assert_language, schema};

/// Written by `python -m tools.clients.builtin_types --write`.
pub fn builtin_types() -> impl Iterator<Item = (String, Value)> {
    include_str!("builtin_types.jsonl").lines().map(|line| serde_json::from_str(line).unwrap())
}

/// An answer of random characters, which leans towards closing what it has opened.
fn ramble(mut matcher: Matcher, seed: &mut u64) -> String {
    let characters = ('!'..='~').chain("\"]}@:".repeat(8).chars().collect::<Vec<_>>());
    let plain: Vec<_> = characters.filter_map(|c| TOKENIZER.token_id(&c.to_string())).collect();
    let mut answer = Vec::new();
    loop {
        let mask = matcher.mask().unwrap();
        let mut allowed: Vec<_> = plain.iter().copied().filter(|&id| mask.allows(id)).collect();
        if allowed.is_empty() || answer.len() % 64 == 63 {
            allowed.extend((0..crate::VOCABULARY as u32).filter(|&id| mask.allows(id)));
        }
        *seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let id = allowed[(*seed >> 33) as usize % allowed.len()];
        answer.extend(TOKENIZER.token_bytes(id));
        if matcher.push(id).unwrap() {
            return String::from_utf8(answer).unwrap();
        }
        assert!(answer.len() < 5000, "{:.200}", String::from_utf8_lossy(&answer));
    }
}

#[test]
fn every_builtin_type_of_pydantic_and_zod_can_be_answered() {
    let _shared = ALONE.read();
    let (mut seed, mut refused) = (1, Vec::new());
    assert!(builtin_types().count() > 250);
    for (name, json) in builtin_types() {
        let Ok(matcher) = schema(json).map_err(|error| refused.push(format!("{name}: {error}")))
        else {
            continue;
        };
        let answer = ramble(matcher, &mut seed);
        // A number may be too large for a float, so the answer is checked without reading it.
        let is_json = serde_json::from_str::<serde::de::IgnoredAny>(&answer).is_ok();
        assert!(is_json && answer.starts_with('{'), "{name}: {answer}");
    }
    assert_eq!(refused, [""; 0]);
}

#[track_caller]
fn assert_values(json: Value, good: Value, bad: Value) {
    let texts = |values: &Value| -> Vec<_> {
        values.as_array().unwrap().iter().map(Value::to_string).collect()
    };
    let (good, bad) = (texts(&good), texts(&bad));
    let [good, bad] = [&good, &bad].map(|texts| Vec::from_iter(texts.iter().map(String::as_str)));
    assert_language(schema(json), &good, &bad);
}

fn string(keyword: &str, value: &str) -> Value {
    json!({"type": "string", keyword: value})
}

#[test]
fn what_constrains_nothing_that_a_grammar_could_is_accepted() {
    let _shared = ALONE.read();
    assert_values(string("format", "path"), json!(["", "any ~ thing"]), json!([1]));
    let set = json!({"type": "array", "items": {"type": "string"}, "uniqueItems": true});
    assert_values(set, json!([["a", "b"]]), json!([[1]]));
    let record = json!({
        "type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"},
    });
    assert_values(record, json!([{"a": 1, "": 2.5}]), json!([{"a": "b"}]));
}

#[test]
fn look_ahead_is_enforced() {
    let _shared = ALONE.read();
    let pattern = |text| string("pattern", text);
    let decimal = |text| json!({"anyOf": [{"type": "number"}, pattern(text)]});
    assert_values(
        decimal(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"),
        json!([1.5, "-1.5", ".5", "007"]),
        json!(["", "-", "+.", "1.2.3"]),
    );
    assert_values(
        decimal(r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"),
        json!(["123.45", "1"]),
        json!(["."]),
    );
    assert_values(
        pattern(
            r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
        ),
        json!(["a.b@c.de"]),
        json!([".a@c.de", "a..b@c.de", "a@c"]),
    );
    assert_values(
        pattern(r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[^\w\s]).{8,}$"),
        json!(["Rope-8848", "é1aB....."]),
        json!(["Rope-88", "rope-8848", "Rope8848"]),
    );
    assert_values(
        pattern(r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?)?)$"),
        json!(["P1W", "P1Y2D", "PT5M", "P1DT2H"]),
        json!(["P", "PT", "P1DT", "P1Y1W"]),
    );
    assert_values(pattern("a(?!b)"), json!(["a", "xaby ac"]), json!(["ab", "", "xab"]));
}

#[test]
fn patterns_are_read_as_javascript_and_python_read_them() {
    let _shared = ALONE.read();
    for (pattern, good, bad) in [
        (r"^[\w-.]+\/[^]$", "a-b./\n", "a,b/c"),
        (r"^{\d}[[a]\Z", "{1}[", "{1}b"),
        (r"^\<(?<stop>\ud83d\ude00)\>$", "<😀>", "😀"),
        (r"^[a-z&&[^aeiou]][[:digit:]]$", "b1", "a1"),
    ] {
        assert_values(string("pattern", pattern), json!([good]), json!([bad]));
    }
}

#[test]
fn formats_allow_what_validators_do() {
    let _shared = ALONE.read();
    for (format, good, bad) in [
        (
            "date",
            json!(["2024-02-29", "2000-02-29", "1999-12-31"]),
            json!(["2023-02-29", "1900-02-29", "0000-01-01", "2024-04-31"]),
        ),
        (
            "date-time",
            json!(["2024-05-29T11:30:00.5+05:45"]),
            json!(["2024-05-29T11:30:60Z", "2024-05-29"]),
        ),
        ("duration", json!(["P1Y2M3DT4H5M6S", "PT5M", "P2W"]), json!(["P", "P1DT"])),
        ("email", json!(["a.b+c@d-e.org"]), json!(["a..b@c.de", "a@"])),
        (
            "ipv6",
            json!(["::", "::1", "1:2:3:4:5:6:7:8", "fe80::1:2"]),
            json!(["1::2::3", "1:2:3:4::5:6:7:8"]),
        ),
        (
            "uri",
            json!(["https://u@a.b:80/c%20?d=e#f", "urn:a:b", "file:///a", "http://[::1]/"]),
            json!(["a b", "/a"]),
        ),
        (
            "uuid4",
            json!(["123e4567-e89b-42d3-a456-426614174000"]),
            json!(["123e4567-e89b-12d3-a456-426614174000"]),
        ),
    ] {
        assert_values(string("format", format), good, bad);
    }
}

#[test]
fn the_names_of_members_are_enforced() {
    let _shared = ALONE.read();
    let record =
        |names| json!({"propertyNames": names, "additionalProperties": {"type": "integer"}});
    assert_values(
        record(json!({"enum": ["a", "b.c"]})),
        json!([{"b.c": 1, "a": 2}]),
        json!([{"bxc": 1}, {"a": "b"}]),
    );
    assert_values(record(json!({"format": "date"})), json!([{"2024-01-01": 1}]), json!([{"a": 1}]));
    assert_values(
        record(json!({"pattern": "^k", "maxLength": 3, "not": {"const": "kk"}})),
        json!([{"k": 1, "k梅里": 2}]),
        json!([{"ak": 1}, {"k123": 1}, {"kk": 1}]),
    );
    let mixed = json!({
        "properties": {"id": {"type": "null"}, "toolong": {}},
        "patternProperties": {"^x": {"type": "boolean"}},
        "propertyNames": {"maxLength": 2},
    });
    assert_values(
        mixed,
        json!([{"id": null, "xa": true, "b": 1}]),
        json!([{"id": 1}, {"toolong": 1}, {"xa": 1}, {"xab": true}, {"abc": 1}]),
    );
}

#[test]
fn logic_is_enforced_where_it_has_an_exact_equivalent() {
    let _shared = ALONE.read();
    assert_values(json!({"properties": {"a": {"not": {}}}}), json!([{"b": 1}]), json!([{"a": 1}]));
    assert_values(
        json!({"not": {"enum": ["a", 2, null]}}),
        json!(["", "ab", 1, 2.5, true, []]),
        json!(["a", 2, null]),
    );
    let object = |more: Value| {
        let mut object = json!({"type": "object", "properties": {"a": {}, "b": {}}, "additionalProperties": false});
        object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        object
    };
    assert_values(
        object(json!({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]})),
        json!([{"a": 1}, {"b": 1}]),
        json!([{}, {"a": 1, "b": 1}]),
    );
    assert_values(
        object(json!({"dependentRequired": {"a": ["b"]}})),
        json!([{}, {"b": 1}, {"a": 1, "b": 1}]),
        json!([{"a": 1}]),
    );
    assert_values(
        object(json!({
            "if": {"properties": {"a": {"const": "x"}}},
            "then": {"required": ["b"]},
            "else": {"properties": {"b": {"type": "null"}}},
        })),
        json!([{"a": "x", "b": 1}, {"a": "y"}, {"a": "y", "b": null}]),
        json!([{"a": "x"}, {"a": "y", "b": 1}, {}]),
    );
    let closed = json!({"properties": {"a": {}}, "unevaluatedProperties": false});
    assert_values(closed, json!([{"a": 1}]), json!([{"b": 1}]));
}

#[test]
fn members_keep_their_order_and_references_their_targets() {
    let _shared = ALONE.read();
    let only = |name: &str| json!({"properties": {name: {}}, "required": [name]});
    let derived = json!({"allOf": [only("a")], "properties": {"b": {}}, "required": ["b"]});
    assert_values(derived, json!([{"a": 1, "b": 1}]), json!([{"b": 1, "a": 1}]));
    let scattered = json!({
        "items": [{"$ref": "#/components/A%20b"}, {"$ref": "#/items/0"}], "additionalItems": false,
        "components": {"A b": {"format": "path", "type": "string"}},
    });
    assert_values(scattered, json!([["a", "b"]]), json!([["a", 1], ["a", "b", "c"]]));
}

#[test]
fn bounds_of_any_size_hold() {
    let _shared = ALONE.read();
    let between =
        |kind, least: Value, most: Value| json!({"type": kind, "minimum": least, "maximum": most});
    assert_language(
        schema(between("integer", json!(i64::MIN), json!(i64::MAX))),
        &["0", "-7", "1234567890123456789"],
        &["9223372036854775808", "-9223372036854775809", "1.5"],
    );
    assert_language(schema(between("integer", json!(0), json!(u64::MAX))), &["7"], &["-7"]);
    assert_language(
        schema(between("number", json!(f64::MIN), json!(f64::MAX))),
        &["-1.5"],
        &["1e999"],
    );
    let small = json!({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5});
    assert_language(schema(small), &["0.5", "0.001"], &["0", "0.0", "0.51"]);
}

#[test]
fn a_refused_schema_says_where_and_what_to_do() {
    let _shared = ALONE.read();
    for (member, words) in [
        (
            json!({"contains": {}}),
            "at #/properties/a~1b/contains: it cannot be enforced; change or remove `contains`",
        ),
        (json!({"items": {"type": "int"}}), "at #/properties/a~1b/items/type: \"int\" is none of"),
        (json!({"required": null}), "a~1b/required: it must be a list of names"),
        (json!({"pattern": r"\bx"}), r"a~1b/pattern: a boundary of a word or a line, such as \b,"),
        (json!({"$ref": "#/$defs/B"}), "at #/$defs/B/not: it can be enforced only if"),
        (
            json!({"oneOf": [{"pattern": "a"}, {"pattern": "b"}]}),
            "a~1b/oneOf: its cases 0 and 1 may overlap",
        ),
        (json!({"const": i64::MIN}), "a~1b/const: -9223372036854775808 has more than 53 bits"),
        (
            json!({"type": "integer", "minimum": 2, "maximum": 1}),
            "a~1b/maximum: change or remove `maximum`",
        ),
        (
            json!({"patternProperties": {"a": {}, "b": {}}}),
            "a~1b/patternProperties: change or remove",
        ),
        (
            json!({"properties": {"c": {}}, "minProperties": 1}),
            "a~1b/minProperties: change or remove",
        ),
    ] {
        let definitions = json!({"B": {"not": {"multipleOf": 2}}});
        let whole = json!({"type": "object", "properties": {"a/b": member}, "required": ["a/b"], "$defs": definitions});
        let problem = schema(whole).err().expect(words).to_string();
        assert!(problem.contains(words), "{problem}");
    }
}
