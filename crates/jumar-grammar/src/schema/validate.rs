//! Checks a finished value against a prepared schema.
//!
//! Unlike a grammar, it takes an object's members in any order. A prepared schema has no negation,
//! so it is safe to call invalid whatever would take too much work to check.

use std::collections::HashMap;

use regex::{Regex, RegexBuilder};
use serde_json::Value;

use super::{Keywords, Work, listed, resolve, spell_out_formats};

/// References may form a loop, and each step along one takes some stack.
const MAX_DEPTH: usize = 128;
/// The memory of a compiled pattern, and the work that compiling one counts for.
const PATTERN_BYTES: usize = 256 << 10;
const PATTERN_WORK: usize = 60_000;
/// Beyond this, a float cannot tell whole numbers apart.
const LARGEST_NUMBER: f64 = (1u64 << 53) as f64;

pub fn is_valid(mut schema: Value, value: &Value) -> bool {
    spell_out_formats(&mut schema);
    let (work, patterns) = Default::default();
    Validation { root: &schema, work, patterns, depth: 0 }.schema(&schema, value)
}

struct Validation<'a> {
    root: &'a Value,
    work: Work,
    patterns: HashMap<&'a str, Option<Regex>>,
    depth: usize,
}

impl<'a> Validation<'a> {
    fn schema(&mut self, schema: &'a Value, value: &Value) -> bool {
        let Value::Object(keywords) = schema else { return schema == true };
        if self.depth == MAX_DEPTH {
            return false;
        }
        self.depth += 1;
        let holds = keywords.keys().all(|key| self.keyword(key, keywords, value) == Some(true));
        self.depth -= 1;
        holds
    }

    /// Whether one of `keywords` holds. `None` if that cannot be told.
    fn keyword(&mut self, key: &str, keywords: &'a Keywords, value: &Value) -> Option<bool> {
        let given = &keywords[key];
        self.work.spend(listed(given).len() + listed(value).len()).ok()?;
        let count = |count: usize| {
            let bound = given.as_f64()?;
            Some(if key.starts_with("min") { count as f64 >= bound } else { count as f64 <= bound })
        };
        Some(match (key, value) {
            ("type", _) => listed(given).iter().any(|name| has_type(value, name)),
            ("const", _) => given == value,
            ("enum", _) => listed(given).contains(value),
            ("$ref", _) => self.schema(resolve(self.root, given.as_str()?)?, value),
            ("allOf", _) => listed(given).iter().all(|schema| self.schema(schema, value)),
            ("anyOf", _) => listed(given).iter().any(|schema| self.schema(schema, value)),
            ("$defs", _) => true,

            ("minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf", _) => {
                value.as_f64().map_or(Some(true), |number| number_holds(key, keywords, number))?
            }

            ("minLength" | "maxLength", Value::String(text)) => {
                self.work.spend(text.len() / 64).ok()?;
                count(text.chars().count())?
            }
            ("pattern", Value::String(text)) => self.matches(given.as_str()?, text)?,
            ("minLength" | "maxLength" | "pattern", _) => true,

            ("minItems" | "maxItems", Value::Array(items)) => count(items.len())?,
            ("prefixItems", Value::Array(items)) => {
                listed(given).iter().zip(items).all(|(schema, item)| self.schema(schema, item))
            }
            ("items", Value::Array(items)) => {
                let prefix = keywords.get("prefixItems").map_or(0, |schemas| listed(schemas).len());
                items.iter().skip(prefix).all(|item| self.schema(given, item))
            }
            ("minItems" | "maxItems" | "prefixItems" | "items", _) => true,

            ("minProperties" | "maxProperties", Value::Object(members)) => count(members.len())?,
            ("required", Value::Object(members)) => {
                listed(given).iter().filter_map(Value::as_str).all(|it| members.contains_key(it))
            }
            ("properties" | "patternProperties" | "additionalProperties", Value::Object(all)) => {
                all.iter().all(|member| self.member(key, keywords, member) == Some(true))
            }
            ("minProperties" | "maxProperties" | "required", _) => true,
            ("properties" | "patternProperties" | "additionalProperties", _) => true,

            _ => return None,
        })
    }

    /// Whether a member is as `key` wants it, which is one of the keywords that describe members.
    fn member(
        &mut self,
        key: &str,
        keywords: &'a Keywords,
        (name, value): (&String, &Value),
    ) -> Option<bool> {
        self.work.spend(1).ok()?;
        let named = keywords.get("properties").and_then(|schemas| schemas.get(name));
        let patterns = keywords.get("patternProperties").and_then(Value::as_object);
        let mut matched = Vec::new();
        for (pattern, schema) in patterns.into_iter().flatten() {
            matched.extend(self.matches(pattern, name)?.then_some(schema));
        }
        Some(match key {
            "properties" => named.is_none_or(|schema| self.schema(schema, value)),
            "patternProperties" => matched.into_iter().all(|schema| self.schema(schema, value)),
            _ => named.is_some() || !matched.is_empty() || self.schema(&keywords[key], value),
        })
    }

    fn matches(&mut self, pattern: &'a str, text: &str) -> Option<bool> {
        let compiling = if self.patterns.contains_key(pattern) { 0 } else { PATTERN_WORK };
        self.work.spend(1 + compiling + text.len()).ok()?;
        let compile = || {
            let mut builder = RegexBuilder::new(pattern);
            builder.size_limit(PATTERN_BYTES).dfa_size_limit(PATTERN_BYTES).build().ok()
        };
        Some(self.patterns.entry(pattern).or_insert_with(compile).as_ref()?.is_match(text))
    }
}

fn has_type(value: &Value, name: &Value) -> bool {
    match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(number) => name == "number" || name == "integer" && !number.is_f64(),
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    }
}

fn number_holds(key: &str, keywords: &Keywords, number: f64) -> Option<bool> {
    if number.abs() >= LARGEST_NUMBER {
        return None;
    }
    let bound = match (key, &keywords[key]) {
        // In draft 4, these say whether the inclusive bound is exclusive after all.
        (_, Value::Bool(false)) => return Some(true),
        ("exclusiveMinimum", Value::Bool(true)) => keywords.get("minimum")?.as_f64()?,
        ("exclusiveMaximum", Value::Bool(true)) => keywords.get("maximum")?.as_f64()?,
        (_, bound) => bound.as_f64()?,
    };
    Some(match key {
        "minimum" => number >= bound,
        "maximum" => number <= bound,
        "exclusiveMinimum" => number > bound,
        "exclusiveMaximum" => number < bound,
        _ => (number / bound).fract() == 0.0,
    })
}
