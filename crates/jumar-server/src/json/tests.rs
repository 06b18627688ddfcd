use serde::Deserialize;
use serde_json::Value;

use super::meter::MAX_DEPTH;
use super::*;

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Sample {
    ids: Vec<u32>,
    free: Value,
    count: u64,
    turns: Vec<Turn>,
}

#[derive(Debug, PartialEq, Deserialize)]
struct Turn {
    role: jumar_text::Role,
}

fn read(text: &str) -> Result<Sample, ApiError> {
    Json::new(text.as_bytes())?.read()
}

fn complaint(text: &str) -> String {
    read(text).unwrap_err().message
}

fn many(field: &str, item: &str, count: usize) -> String {
    format!(r#"{{"{field}": [{}]}}"#, vec![item; count].join(","))
}

#[test]
fn values_that_are_built_count_against_the_limit() {
    // The body and the list are values too.
    assert!(read(&many("free", "0", MAX_VALUES - 2)).is_ok());
    for item in ["0", "{}", "[]", "null", r#""""#] {
        let message = complaint(&many("free", item, MAX_VALUES - 1));
        assert!(message.starts_with("free[65534]: a body may hold 65536 values"), "{message}");
    }
}

#[test]
fn token_ids_and_skipped_fields_are_free() {
    assert_eq!(read(&many("ids", "7", 2 * MAX_VALUES)).unwrap().ids, [7; 2 * MAX_VALUES]);
    assert_eq!(read(&many("unknown", "{}", 2 * MAX_VALUES)).unwrap(), Sample::default());
}

#[test]
fn depth_is_limited_even_in_skipped_fields() {
    for field in ["free", "unknown"] {
        let nested = |n| format!(r#"{{"{field}": {}{}}}"#, "[".repeat(n), "]".repeat(n));
        assert!(read(&nested(MAX_DEPTH - 1)).is_ok());
        assert!(complaint(&nested(MAX_DEPTH)).ends_with("nested to a depth of 64"));
    }
}

#[test]
fn errors_name_the_field_in_a_clients_words() {
    assert_eq!(
        complaint(r#"{"count": -5}"#),
        "count: invalid value: integer `-5`, expected a whole number, 0 or more"
    );
    assert_eq!(complaint(r#"{"turns": [{"role": "user"}, {}]}"#), "turns[1].role: is required");
    assert_eq!(complaint(r#"{"count": 1, "count": 2}"#), "count: is repeated");
}

#[test]
fn a_long_string_in_the_wrong_place_is_not_quoted_whole() {
    let long = "\u{7f}".repeat(100_000);
    assert_eq!(
        complaint(&format!(r#"{{"turns": "{long}"}}"#)),
        "turns: invalid type: string, expected a list"
    );
    assert!(complaint(&format!(r#"{{"turns": [{{"role": "{long}"}}]}}"#)).len() < 400);
}

#[test]
fn keys_are_limited() {
    let keyed = |length| format!(r#"{{"free": {{"{}": 0}}}}"#, "k".repeat(length));
    assert!(read(&keyed(4096)).is_ok());
    assert!(complaint(&keyed(4097)).ends_with("a key may have 4096 bytes"));
}

#[test]
fn a_byte_order_mark_is_allowed_and_a_second_object_is_not() {
    assert_eq!(read("\u{feff} {\"count\": 3}").unwrap().count, 3);
    assert!(complaint("{} {}").starts_with("the body is not valid JSON: trailing characters"));
}
