//! From Rust types to JSON Schema.

use std::collections::HashMap;

use serde_json::{Value, json};
use utoipa::__dev::ComposeSchema;
use utoipa::openapi::RefOr;
use utoipa::openapi::schema::{AnyOfBuilder, ArrayBuilder, Schema};
use utoipa::{PartialSchema, ToSchema};

use crate::json::{TextOrList, TextOrObject};

/// The schema of `T`, with those of its parts written in place. Protocols give their types the same
/// plain names, which would collide in one table of components.
pub fn of<T: ToSchema>() -> Value {
    let mut parts = Vec::new();
    T::schemas(&mut parts);
    let parts = parts.into_iter().map(|(name, schema)| (name, json!(schema))).collect();
    let mut schema = json!(T::schema());
    expand(&mut schema, &parts);
    schema
}

/// No type of a request contains itself, so this ends.
fn expand(schema: &mut Value, parts: &HashMap<String, Value>) {
    let name = schema["$ref"].as_str().and_then(|path| path.rsplit('/').next());
    if let Some(mut part) = name.and_then(|name| parts.get(name)).cloned() {
        if let Some(description) = schema.get("description") {
            part["description"] = description.clone();
        }
        *schema = part;
        return expand(schema, parts);
    }
    match schema {
        Value::Object(members) => {
            // An optional field is "one of" null and its type, which fails if that allows null too.
            if let Some(choices) = members.shift_remove("oneOf") {
                members.insert("anyOf".into(), choices);
            }
            members.values_mut().for_each(|inner| expand(inner, parts));
        }
        Value::Array(items) => items.iter_mut().for_each(|inner| expand(inner, parts)),
        _ => {}
    }
}

/// One object with the fields of two.
pub fn join(first: Value, second: Value) -> Value {
    let mut joined = json!({"type": "object", "properties": {}});
    let mut required = Vec::new();
    for object in [&first, &second] {
        let Some(fields) = object["properties"].as_object() else {
            return json!({"allOf": [first, second]});
        };
        for (name, field) in fields {
            joined["properties"][name] = field.clone();
        }
        for name in object["required"].as_array().into_iter().flatten() {
            if !required.contains(name) {
                required.push(name.clone());
            }
        }
    }
    joined["required"] = required.into();
    joined
}

fn text_or(longer: impl Into<RefOr<Schema>>) -> RefOr<Schema> {
    Schema::AnyOf(AnyOfBuilder::new().item(String::schema()).item(longer).build()).into()
}

// The derive asks a generic field for its schema through `ComposeSchema` and nothing else.

impl<T: ToSchema> ComposeSchema for TextOrList<T> {
    fn compose(_: Vec<RefOr<Schema>>) -> RefOr<Schema> {
        text_or(Schema::Array(ArrayBuilder::new().items(T::schema()).build()))
    }
}

impl<T: ToSchema> ToSchema for TextOrList<T> {
    fn schemas(parts: &mut Vec<(String, RefOr<Schema>)>) {
        T::schemas(parts);
    }
}

impl<T: ToSchema> ComposeSchema for TextOrObject<T> {
    fn compose(_: Vec<RefOr<Schema>>) -> RefOr<Schema> {
        text_or(T::schema())
    }
}

impl<T: ToSchema> ToSchema for TextOrObject<T> {
    fn schemas(parts: &mut Vec<(String, RefOr<Schema>)>) {
        T::schemas(parts);
    }
}
