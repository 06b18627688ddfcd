//! Smaller schemas that allow more, for a lenient one that is too costly as it stands.

use serde_json::{Value, json};

use super::{Keywords, pass_over, subschemas};

/// How much of a schema is kept.
#[derive(Clone, Copy)]
pub enum Detail {
    /// All but patterns and combined conditions.
    Plain,
    /// Its type, and the names and types of its members.
    Outline,
    /// Its type.
    Bare,
}

impl Detail {
    pub const DECREASING: [Self; 3] = [Self::Plain, Self::Outline, Self::Bare];
}

pub fn loosen(schema: &Value, detail: Detail) -> Value {
    match detail {
        Detail::Plain => {
            let mut plain = schema.clone();
            simplify(&mut plain);
            plain
        }
        Detail::Outline => outline(schema),
        Detail::Bare => only(schema, &["type"]),
    }
}

fn simplify(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    for key in ["allOf", "pattern", "patternProperties", "minProperties", "maxProperties"] {
        if keywords.contains_key(key) {
            pass_over(keywords, key);
        }
    }
    subschemas(keywords).for_each(|(_, subschema)| simplify(subschema));
}

fn outline(schema: &Value) -> Value {
    let mut outline = only(schema, &["type", "required"]);
    let Some(members) = schema["properties"].as_object() else { return outline };
    let bare = |(name, member): (&String, &Value)| (name.clone(), only(member, &["type"]));
    outline["properties"] = members.iter().map(bare).collect();
    if schema["additionalProperties"] == false && schema.get("patternProperties").is_none() {
        outline["additionalProperties"] = json!(false);
    }
    outline
}

fn only(schema: &Value, keys: &[&str]) -> Value {
    let kept = keys.iter().filter_map(|&key| Some((key.to_owned(), schema.get(key)?.clone())));
    kept.collect::<Keywords>().into()
}
