//! Makes a JSON schema ready for the compiler, and refuses one that would swell inside it.

use serde_json::{Map, Value, json};

use crate::Error;
use crate::patterns::check_regex;
use crate::source::check_size;

/// Enough to indent, but a model cannot fill its answer with it.
const WHITESPACE: &str = r"[ \t]|\n[ \t]{0,32}";
/// They say nothing of what is valid, and are most of a schema's text.
const ANNOTATIONS: [&str; 5] = ["title", "description", "default", "examples", "$comment"];
/// Keywords whose value is a schema or a list of them, and those with a schema for each name.
const NESTED: [&str; 7] =
    ["items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"];
const NAMED: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

/// The compiler recurses along a chain of references.
const MAX_REFERENCES: usize = 1024;
/// The work for an object's optional members grows with the square of their number.
const MAX_MEMBERS: usize = 512;
/// With more, the library's remainders overflow.
const MAX_DIVISOR_DIGITS: usize = 8;
/// Of a request's schemas once they have been multiplied out.
/// The compiler's form is some 30 times larger.
const MAX_EXPANDED_BYTES: f64 = 512.0 * 1024.0;
/// What a member counts for in that. The compiler makes several rules of each.
const MEMBER_BYTES: usize = 120;
/// The subschemas that weighing may visit, and the depth to which it follows references.
const MAX_VISITS: usize = 100_000;
const MAX_DEPTH: usize = 96;
const BYTES_A_VISIT: usize = 16;

/// What to do with a keyword that cannot be enforced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rigour {
    /// Refuse the schema.
    Exact,
    /// Pass over the keyword.
    Lenient,
}

/// What the schemas of one request have come to so far.
#[derive(Default)]
pub struct Totals {
    visits: usize,
    expanded_bytes: f64,
}

pub fn prepare(schema: &Value, rigour: Rigour, totals: &mut Totals) -> Result<Value, Error> {
    let mut schema = match schema {
        Value::Bool(true) => json!({}),
        Value::Object(_) => schema.clone(),
        _ => return Err(Error::new("a schema must be an object")),
    };
    let mut references = Vec::new();
    trim(&mut schema, &mut references)?;
    check_size(schema.to_string().len())?;
    if references.len() > MAX_REFERENCES {
        return Err(Error::new(format!("it has over {MAX_REFERENCES} references")));
    }
    if let Some(lost) = references.iter().find(|reference| resolve(&schema, reference).is_none()) {
        return Err(Error::new(format!("$ref: {lost:?} is no path within this schema")));
    }
    let mut scales = Scales { root: &schema, visits: &mut totals.visits, path: Vec::new() };
    totals.expanded_bytes += scales.weigh(&schema, false).map_or(f64::INFINITY, |it| it.bytes);
    if totals.expanded_bytes > MAX_EXPANDED_BYTES {
        return Err(Error::new(
            "it is too large once its allOf, anyOf and $ref are multiplied out",
        ));
    }
    let lenient = rigour == Rigour::Lenient;
    schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE, "lenient": lenient});
    Ok(schema)
}

/// Takes out what does not bear on validity, and collects the references.
fn trim(schema: &mut Value, references: &mut Vec<String>) -> Result<(), Error> {
    let keywords = match schema {
        Value::Array(list) => return list.iter_mut().try_for_each(|item| trim(item, references)),
        Value::Object(keywords) => keywords,
        _ => return Ok(()),
    };
    // Without `$id`, every reference is a path from the root.
    keywords.retain(|key, _| !ANNOTATIONS.contains(&key.as_str()) && key != "$id" && key != "id");
    // The compiler takes `oneOf` only where it can see that the cases exclude each other. It cannot
    // see that through references, which is how Pydantic writes a tagged union.
    if keywords.shift_remove("discriminator").is_some()
        && !keywords.contains_key("anyOf")
        && let Some(cases) = keywords.shift_remove("oneOf")
    {
        keywords.insert("anyOf".into(), cases);
    }
    for (key, value) in keywords {
        check_keyword(key, value).map_err(|problem| Error::new(format!("{key}: {problem}")))?;
        match value {
            Value::String(reference) if key == "$ref" => references.push(reference.clone()),
            Value::Object(named) if NAMED.contains(&key.as_str()) => {
                named.values_mut().try_for_each(|schema| trim(schema, references))?;
            }
            _ if NESTED.contains(&key.as_str()) => trim(value, references)?,
            _ => {}
        }
    }
    Ok(())
}

fn check_keyword(key: &str, value: &Value) -> Result<(), Error> {
    let digits = |number: f64| number.to_string().matches(char::is_numeric).count();
    match (key, value) {
        ("pattern", Value::String(pattern)) => check_regex(pattern),
        ("properties" | "patternProperties", Value::Object(named)) if named.len() > MAX_MEMBERS => {
            Err(Error::new(format!("the limit is {MAX_MEMBERS} for one object")))
        }
        ("patternProperties", Value::Object(named)) => {
            named.keys().try_for_each(|it| check_regex(it))
        }
        ("multipleOf", _) if value.as_f64().is_some_and(|it| digits(it) > MAX_DIVISOR_DIGITS) => {
            Err(Error::new(format!("the limit is {MAX_DIVISOR_DIGITS} digits")))
        }
        _ => Ok(()),
    }
}

fn resolve<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    root.pointer(reference.strip_prefix('#')?)
}

/// The size of a schema as a union of plain cases, which is how the compiler holds it. Where two
/// conditions meet, each case of one is copied for each case of the other.
#[derive(Clone, Copy, Default)]
struct Weight {
    cases: f64,
    bytes: f64,
}

impl Weight {
    fn plain(bytes: usize) -> Self {
        Self { cases: 1.0, bytes: bytes as f64 }
    }

    fn or(self, other: Self) -> Self {
        Self { cases: self.cases + other.cases, bytes: self.bytes + other.bytes }
    }

    fn and(self, other: Self) -> Self {
        let bytes = self.cases * other.bytes + other.cases * self.bytes;
        Self { cases: self.cases * other.cases, bytes }
    }

    /// For two members of an object, which never meet each other.
    fn beside(self, other: Self) -> Self {
        Self { cases: self.cases.max(other.cases), bytes: self.bytes + other.bytes }
    }
}

struct Scales<'a> {
    root: &'a Value,
    visits: &'a mut usize,
    /// The subschemas that are being weighed, outermost first.
    path: Vec<&'a Value>,
}

impl<'a> Scales<'a> {
    /// A reference is copied out only where it `meets` another condition. `None` is far too much.
    fn weigh(&mut self, schema: &'a Value, meets: bool) -> Option<Weight> {
        *self.visits += 1;
        if *self.visits > MAX_VISITS || self.path.len() > MAX_DEPTH {
            return None;
        }
        let is_open = self.path.iter().any(|open| std::ptr::eq(*open, schema));
        let Some(keywords) = schema.as_object().filter(|_| !is_open) else {
            return Some(Weight::plain(4));
        };
        self.path.push(schema);
        let weight = self.weigh_keywords(keywords, meets || conditions(keywords) > 1);
        self.path.pop();
        weight
    }

    fn weigh_keywords(&mut self, keywords: &'a Map<String, Value>, meets: bool) -> Option<Weight> {
        let (mut own, mut applied) = (Weight::plain(0), Weight::plain(0));
        let mut definitions = 0.0;
        for (key, value) in keywords {
            let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let named = || value.as_object().into_iter().flatten();
            match key.as_str() {
                "allOf" => applied = self.fold(list, meets, applied, Weight::and)?,
                "anyOf" | "oneOf" => {
                    applied = applied.and(self.fold(list, meets, Weight::default(), Weight::or)?);
                }
                "enum" => {
                    let bytes = self.length(value) as f64;
                    applied = applied.and(Weight { cases: list.len() as f64, bytes });
                }
                "$ref" => {
                    let target = resolve(self.root, value.as_str()?)?;
                    // A definition is weighed where it stands, and all else wherever it is used.
                    if meets || !is_definition(value.as_str()?) {
                        applied = applied.and(self.weigh(target, meets)?);
                    }
                }
                "$defs" | "definitions" if self.path.len() == 1 => {
                    for (_, schema) in named() {
                        definitions += self.weigh(schema, false)?.bytes;
                    }
                }
                "$defs" | "definitions" => {}
                key if NAMED.contains(&key) => {
                    for (name, schema) in named() {
                        own = own
                            .beside(self.weigh(schema, meets)?)
                            .beside(Weight::plain(MEMBER_BYTES + name.len()));
                    }
                }
                key if NESTED.contains(&key) => {
                    own = self.fold(list, meets, own, Weight::beside)?
                }
                _ => own = own.beside(Weight::plain(self.length(value))),
            }
        }
        let Weight { cases, bytes } = own.and(applied);
        (bytes <= MAX_EXPANDED_BYTES).then_some(Weight { cases, bytes: bytes + definitions })
    }

    /// A value is measured each time that a reference leads to it, so that counts as work too.
    fn length(&mut self, value: &Value) -> usize {
        let bytes = value.to_string().len();
        *self.visits += bytes / BYTES_A_VISIT;
        bytes
    }

    fn fold(
        &mut self,
        schemas: &'a [Value],
        meets: bool,
        start: Weight,
        join: fn(Weight, Weight) -> Weight,
    ) -> Option<Weight> {
        schemas.iter().try_fold(start, |sum, schema| Some(join(sum, self.weigh(schema, meets)?)))
    }
}

/// How many separate conditions a schema puts on the same value.
fn conditions(keywords: &Map<String, Value>) -> usize {
    let (mut applied, mut has_own) = (0, false);
    for (key, value) in keywords {
        match key.as_str() {
            "allOf" => applied += value.as_array().map_or(0, Vec::len),
            "anyOf" | "oneOf" | "enum" | "const" | "$ref" => applied += 1,
            "$defs" | "definitions" | "$schema" => {}
            _ => has_own = true,
        }
    }
    applied + usize::from(has_own)
}

fn is_definition(reference: &str) -> bool {
    let name = reference.strip_prefix("#/$defs/").or(reference.strip_prefix("#/definitions/"));
    name.is_some_and(|name| !name.contains('/'))
}
