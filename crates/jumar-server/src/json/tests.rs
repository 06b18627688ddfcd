use serde::Deserialize;
use serde_json::Value;

use super::meter::MAX_DEPTH;
use super::*;

const MAX_VALUES: usize = 1 << 16;

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Sample {
    ids: Vec<u32>,
    free: Value,
    count: u64,
    turns: Vec<Turn>,
    seed: i128,
    share: f32,
    switch: bool,
}

#[derive(Debug, PartialEq, Deserialize)]
struct Turn {
    role: jumar_text::Role,
}

fn read(text: &str) -> Result<Sample, ApiError> {
    Json::new(&mut text.as_bytes().to_vec(), MAX_VALUES)?.read()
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

#[test]
fn only_an_unpaired_surrogate_is_replaced() {
    for (sent, meant) in [
        (r"done \ud83d", "done \u{fffd}"),
        (r"\uDE00 and on", "\u{fffd} and on"),
        (r"\ud83d\ude00", "\u{1f600}"),
        (r"\ud83d\ud83d\ude00\ude00", "\u{fffd}\u{1f600}\u{fffd}"),
        (r"\ude00\ud83d", "\u{fffd}\u{fffd}"),
        (r"\ud83d\n\ud83d\u0041", "\u{fffd}\n\u{fffd}A"),
        (r"\\ud83d \\\ud83d", "\\ud83d \\\u{fffd}"),
        (r"\ud7ff 한", "\u{d7ff} 한"),
    ] {
        let sample = read(&format!(r#"{{"free": {{"{sent}": "{sent}"}}}}"#)).unwrap();
        assert_eq!(sample.free, serde_json::json!({meant: meant}), "{sent}");
    }
    let mut raw = b"{\"free\": \"done \xed\xa0\xbd\"}".to_vec();
    assert_eq!(
        Json::new(&mut raw, MAX_VALUES).unwrap().read::<Sample>().unwrap().free,
        "done \u{fffd}"
    );
    for cut in [r#"{"free": "\"#, r#"{"free": "\ud8"#, r#"{"free": "\ud83d\u"#] {
        assert!(complaint(cut).contains("not valid JSON"), "{cut}");
    }
}

#[test]
fn a_loose_value_is_converted_only_if_nothing_is_lost() {
    let field = |name, value| read(&format!(r#"{{"{name}": {value}}}"#));
    for (name, plain, loose) in [
        ("count", "4096", &["4096.0", "4.096e3", r#""4096""#, r#"" 4096.0 ""#][..]),
        ("ids", "[7, 8]", &[r#"[7.0, "8"]"#]),
        ("seed", "-1", &["-1.0", r#""-1""#]),
        ("seed", "18446744073709551615", &[r#""18446744073709551615""#]),
        ("share", "0.7", &[r#""0.7""#, r#"".7""#]),
        ("switch", "true", &["1", "1.0", r#""true""#, r#""True""#, r#""on""#, r#""1""#]),
        ("switch", "false", &["0", r#""false""#, r#""no""#]),
    ] {
        for value in loose {
            assert_eq!(field(name, *value).unwrap(), field(name, plain).unwrap(), "{value}");
        }
    }
    for (name, wrong) in [
        ("count", &["6000.5", r#""6000.5""#, "-1.0", "1e30", r#""""#, "[1]"][..]),
        ("share", &[r#""0,7""#, r#""NaN""#, r#""inf""#]),
        ("switch", &["2", "0.5", "-1", r#""please""#]),
    ] {
        for value in wrong {
            assert_eq!(field(name, *value).unwrap_err().param.as_deref(), Some(name), "{value}");
        }
    }
}
