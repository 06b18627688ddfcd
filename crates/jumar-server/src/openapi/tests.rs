#![expect(dead_code, reason = "these types are only described")]

use serde::de::IgnoredAny;
use serde_json::Map;
use utoipa::ToSchema;

use super::*;
use crate::json::{TextOrList, TextOrObject};

#[derive(ToSchema)]
struct Prompt {
    /// What to continue.
    parts: TextOrList<TextOrObject<Box<Part>>>,
    extra: Option<Map<String, Value>>,
}

#[derive(ToSchema)]
struct Part {
    size: Size,
}

#[derive(ToSchema)]
struct Size {
    width: u32,
}

#[derive(ToSchema)]
struct Options {
    seed: i128,
    stop: Option<TextOrList<String>>,
    #[schema(ignore)]
    refused: Option<IgnoredAny>,
}

#[test]
fn a_body_has_the_fields_of_all_its_readings_written_in_place() {
    let operation = about("Continue").reads::<Prompt>().reads::<Options>();
    let document = Routes::new().post("/models/{*name}", async || (), operation).document();
    assert!(!document.to_string().contains("#/components/schemas"), "{document:#}");

    let route = &document["paths"]["/models/{name}"]["post"];
    assert_eq!(route["parameters"][0]["name"], "name");
    let body = &route["requestBody"]["content"]["application/json"]["schema"];
    let fields: Vec<_> = body["properties"].as_object().unwrap().keys().collect();
    assert_eq!(fields, ["parts", "extra", "seed", "stop"]);
    assert_eq!(body["required"], json!(["parts", "seed"]));
    let parts = &body["properties"]["parts"];
    assert_eq!(parts["description"], "What to continue.");
    let size = &parts["anyOf"][1]["items"]["anyOf"][1]["properties"]["size"];
    assert_eq!(size["properties"]["width"]["type"], "integer", "{parts:#}");
}
