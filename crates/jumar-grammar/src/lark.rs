//! Writes pieces of the Lark syntax that `llguidance` reads.

use serde_json::Value;

/// `text` as a string of Lark's, which is JSON's but for one character.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}
