//! The opposite of a schema, and whether two exclude each other.
//!
//! With these, `not`, `if` and `oneOf` can be written with `allOf` and `anyOf`. They read schemas
//! as the client wrote them, and give up on whatever is not simple.

use serde_json::{Value, json};

use super::{Keywords, Work, listed, pattern, resolve};

/// The keywords that bear on validity. Any other is an annotation, or belongs to one of these.
///
/// `uniqueItems` is left out. No grammar can enforce it, and the schema of every set has it.
#[rustfmt::skip]
pub const ASSERTIONS: [&str; 39] = [
    "type", "const", "enum", "$ref", "$dynamicRef", "$recursiveRef",
    "allOf", "anyOf", "oneOf", "not", "if",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
    "minLength", "maxLength", "pattern", "format", "contentEncoding",
    "items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "contains",
    "properties", "patternProperties", "additionalProperties", "unevaluatedProperties",
    "propertyNames", "required", "minProperties", "maxProperties",
    "dependencies", "dependentRequired", "dependentSchemas",
];

const TYPES: [&str; 6] = ["null", "boolean", "number", "string", "array", "object"];
/// Each bound, the type that it applies to, the opposite bound, and the step from one to the other.
const BOUNDS: [(&str, &str, &str, i64); 8] = [
    ("minimum", "number", "exclusiveMaximum", 0),
    ("maximum", "number", "exclusiveMinimum", 0),
    ("exclusiveMinimum", "number", "maximum", 0),
    ("exclusiveMaximum", "number", "minimum", 0),
    ("minLength", "string", "maxLength", -1),
    ("maxLength", "string", "minLength", 1),
    ("minItems", "array", "maxItems", -1),
    ("maxItems", "array", "minItems", 1),
];
const MAX_DEPTH: usize = 12;
/// The work of writing one case of an opposite, besides its strings.
const CASE_WORK: usize = 256;
const COMPARISON_WORK: usize = 4;

pub struct Logic<'a> {
    pub root: &'a Value,
    pub work: &'a mut Work,
}

impl Logic<'_> {
    /// A schema for exactly the values that `schema` does not allow.
    pub fn opposite(&mut self, schema: &Value) -> Option<Value> {
        self.negate(schema, 0)
    }

    /// Whether no value that `outer` allows can be valid under both.
    pub fn exclude(&mut self, one: &Value, other: &Value, outer: &Keywords) -> bool {
        self.disjoint(one, other, Some(outer), 0)
    }

    fn negate(&mut self, schema: &Value, depth: usize) -> Option<Value> {
        if let Value::Bool(allows) = schema {
            return Some(json!(!allows));
        }
        let (keywords, mut cases) = (schema.as_object().filter(|_| depth < MAX_DEPTH)?, Vec::new());
        self.work.spend(CASE_WORK + keywords.len()).ok()?;
        for (key, value) in keywords.iter().filter(|(key, _)| ASSERTIONS.contains(&key.as_str())) {
            self.work.spend(CASE_WORK * listed(value).len() + value.to_string().len()).ok()?;
            let mut each = |schemas: &Value| -> Option<Vec<_>> {
                schemas.as_array()?.iter().map(|schema| self.negate(schema, depth + 1)).collect()
            };
            match key.as_str() {
                "allOf" => cases.extend(each(value)?),
                "anyOf" => cases.push(json!({"allOf": each(value)?})),
                "not" => cases.push(value.clone()),
                "$ref" => cases.push(self.negate(resolve(self.root, value.as_str()?)?, depth + 1)?),
                "type" => cases.push(other_types(listed(value))?),
                "const" => cases.extend(other_values(std::slice::from_ref(value))?),
                "enum" => cases.extend(other_values(value.as_array()?)?),
                "required" => {
                    for name in value.as_array()? {
                        let name = name.as_str()?;
                        cases.push(json!({"type": "object", "properties": {name: false}}));
                    }
                }
                "properties" => {
                    for (name, member) in value.as_object()? {
                        let members = json!({name: self.negate(member, depth + 1)?});
                        let required = [name];
                        cases.push(
                            json!({"type": "object", "properties": members, "required": required}),
                        );
                    }
                }
                key => {
                    let &(_, kind, opposite, step) = BOUNDS.iter().find(|bound| bound.0 == key)?;
                    let bound = value.as_f64()? + step as f64;
                    let is_possible = kind == "number" || bound >= 0.0;
                    cases.extend(is_possible.then(|| json!({"type": kind, opposite: bound})));
                }
            }
        }
        Some(if cases.is_empty() { json!(false) } else { json!({"anyOf": cases}) })
    }

    fn disjoint(&mut self, a: &Value, b: &Value, outer: Option<&Keywords>, depth: usize) -> bool {
        if self.work.spend(COMPARISON_WORK).is_err() || depth > MAX_DEPTH {
            return false;
        }
        a == false
            || b == false
            || self.differ(a, b, outer, depth)
            || self.differ_within(a, b, outer, depth)
            || self.differ_within(b, a, outer, depth)
    }

    /// Whether a schema that `a` applies to the same value is disjoint from `b`.
    fn differ_within(
        &mut self,
        a: &Value,
        b: &Value,
        outer: Option<&Keywords>,
        depth: usize,
    ) -> bool {
        let target = a["$ref"].as_str().and_then(|reference| resolve(self.root, reference));
        let mut is_disjoint = |part| self.disjoint(part, b, outer, depth + 1);
        let unions = ["anyOf", "oneOf"].map(|key| a[key].as_array());
        target.into_iter().chain(a["allOf"].as_array().into_iter().flatten()).any(&mut is_disjoint)
            || unions.into_iter().flatten().any(|cases| cases.iter().all(&mut is_disjoint))
    }

    /// Whether their own keywords set them apart: by value, by type, or by a required member.
    fn differ(&mut self, a: &Value, b: &Value, outer: Option<&Keywords>, depth: usize) -> bool {
        let outer_keyword = |key| outer.and_then(|outer| outer.get(key)).unwrap_or(&Value::Null);
        let required = [&a["required"], &b["required"], outer_keyword("required")].map(listed);
        let declared = [&a["type"], &b["type"], outer_keyword("type")];
        let [ours, theirs] = [a, b].map(|schema| values(schema).unwrap_or_default());
        let lists = required.iter().copied().chain(declared.map(listed)).chain([ours, theirs]);
        if self.work.spend(lists.map(<[_]>::len).sum::<usize>() / 4).is_err() {
            return false;
        }
        if !ours.is_empty() && !theirs.is_empty() {
            let is_same = |x: &Value, y: &Value| match (x, y) {
                (Value::Number(x), Value::Number(y)) => x.as_f64() == y.as_f64(),
                _ => x == y,
            };
            return self.work.spend(ours.len() * theirs.len() / 8).is_ok()
                && !ours.iter().any(|x| theirs.iter().any(|y| is_same(x, y)));
        }
        let is_shared = |kind: &&str| {
            let has = |values: &[Value]| values.iter().any(|value| type_of(value) == *kind);
            declared.iter().all(|types| types.is_null() || names_type(listed(types), kind))
                && [ours, theirs].iter().all(|values| values.is_empty() || has(values))
        };
        match TYPES.into_iter().filter(is_shared).collect::<Vec<_>>()[..] {
            [] => true,
            ["object"] => required
                .into_iter()
                .flatten()
                .filter_map(Value::as_str)
                .any(|name| self.disjoint(member(a, name), member(b, name), None, depth + 1)),
            _ => false,
        }
    }
}

fn values(schema: &Value) -> Option<&[Value]> {
    let constant = schema.get("const").map(std::slice::from_ref);
    constant.or(schema["enum"].as_array().map(Vec::as_slice))
}

/// The schema of an object's member. Null says nothing of it.
fn member<'a>(object: &'a Value, name: &str) -> &'a Value {
    match (object["properties"].get(name), object.get("patternProperties")) {
        (Some(member), _) => member,
        (None, Some(_)) => &Value::Null,
        (None, None) => &object["additionalProperties"],
    }
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// Whether `types` allows some values of `kind`.
fn names_type(types: &[Value], kind: &str) -> bool {
    types.iter().any(|name| name == kind || (name == "integer" && kind == "number"))
}

pub fn is_type(name: &Value) -> bool {
    name == "integer" || TYPES.iter().any(|kind| name == kind)
}

fn other_types(types: &[Value]) -> Option<Value> {
    let has = |kind: &str| types.iter().any(|name| name == kind);
    // No schema here can say that a number has a fraction.
    if (has("integer") && !has("number")) || !types.iter().all(is_type) {
        return None;
    }
    let others: Vec<_> = TYPES.into_iter().filter(|kind| !has(kind)).collect();
    Some(if others.is_empty() { json!(false) } else { json!({"type": others}) })
}

fn other_values(values: &[Value]) -> Option<Vec<Value>> {
    if values.iter().any(|value| value.is_array() || value.is_object()) {
        return None;
    }
    let words = [json!(null), json!(true), json!(false)];
    let words = words.into_iter().filter(|word| !values.contains(word));
    let mut cases: Vec<_> = words.map(|word| json!({"const": word})).collect();
    cases.push(json!({"type": ["array", "object"]}));

    let strings = pattern::one_of(values.iter().filter_map(Value::as_str));
    cases.push(json!({"type": "string", "pattern": format!("^(?!{strings})")}));

    let mut numbers: Vec<_> = values.iter().filter_map(Value::as_f64).collect();
    numbers.sort_by(f64::total_cmp);
    let mut gap = json!({"type": "number"});
    for number in numbers {
        gap["exclusiveMaximum"] = number.into();
        let above = json!({"type": "number", "exclusiveMinimum": number});
        cases.push(std::mem::replace(&mut gap, above));
    }
    cases.push(gap);
    Some(cases)
}
