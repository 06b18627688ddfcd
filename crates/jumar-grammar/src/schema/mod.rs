//! From a JSON schema as a client wrote it to one that the library can compile.
//!
//! [`prepare`] leaves only keywords that the library enforces, and puts every target of a `$ref` in
//! the root's `$defs`. The rest of this module works on schemas in that form.

mod automaton;
mod formats;
mod logic;
mod loosen;
mod numbers;
mod pattern;
mod rewrite;
mod trial;
mod validate;
mod weight;

use llguidance::api::GrammarWithLexer;
use serde_json::{Map, Value, json};

pub use self::loosen::{Detail, loosen};
pub use self::trial::Trials;
pub use self::validate::is_valid;
pub use self::weight::weigh;
use crate::Error;

/// Enough to indent, but a model cannot fill its answer with it.
const WHITESPACE: &str = r"[ \t]|\n[ \t]{0,32}";
/// The work that may go into a request's schemas, in units of about 50 ns.
const MAX_WORK: usize = 2_000_000;
/// The characters of a place that a message shows. Its end says the most.
const LONGEST_PLACE: usize = 120;

type Keywords = Map<String, Value>;

/// What to do with a keyword that cannot be enforced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strictness {
    /// Refuse the schema.
    Exact,
    /// Pass over the keyword.
    Lenient,
}

/// The work that has been done so far.
#[derive(Default)]
pub struct Work(usize);

impl Work {
    fn spend(&mut self, units: usize) -> Result<(), Error> {
        self.0 = self.0.saturating_add(units);
        if self.0 > MAX_WORK {
            return Err(Error::new("it takes too much work to compile; simplify it"));
        }
        Ok(())
    }
}

/// The work done for one request. Lenient schemas cannot use up the share of exact ones.
#[derive(Default)]
pub struct Totals {
    exact: Work,
    lenient: Work,
}

impl Totals {
    pub fn work(&mut self, rigour: Strictness) -> &mut Work {
        match rigour {
            Strictness::Exact => &mut self.exact,
            Strictness::Lenient => &mut self.lenient,
        }
    }
}

/// The result is always an object. A lenient schema never fails.
pub fn prepare(schema: &Value, rigour: Strictness, totals: &mut Totals) -> Result<Value, Error> {
    let prepared = rewrite::rewrite(schema, rigour, totals.work(rigour));
    if rigour == Strictness::Exact {
        return prepared;
    }
    let outline = || loosen(schema, Detail::Outline);
    let prepared = prepared.or_else(|_| rewrite::rewrite(&outline(), rigour, &mut Work::default()));
    Ok(prepared.unwrap_or_else(|_| json!({})))
}

/// A prepared schema as the library takes it.
pub fn grammar(mut schema: Value) -> GrammarWithLexer {
    spell_out_formats(&mut schema);
    schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE});
    GrammarWithLexer::from_json_schema(schema)
}

fn spell_out_formats(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    subschemas(keywords).for_each(|(_, subschema)| spell_out_formats(subschema));
    let format = keywords.shift_remove("format");
    if let Some(pattern) = format.and_then(|name| formats::pattern(name.as_str()?)) {
        require(keywords, json!({"pattern": pattern}));
    }
}

/// Adds a condition on the same value.
fn require(keywords: &mut Keywords, condition: Value) {
    if let Value::Array(conditions) = keywords.entry("allOf").or_insert_with(|| json!([])) {
        conditions.push(condition);
    }
}

/// Takes out a keyword, and with it the one that speaks of whatever it leaves over.
fn pass_over(keywords: &mut Keywords, key: &str) {
    keywords.shift_remove(key);
    match key {
        "properties" | "patternProperties" => keywords.shift_remove("additionalProperties"),
        "prefixItems" => keywords.shift_remove("items"),
        _ => None,
    };
}

/// The schemas directly within a prepared one, each with the path that leads to it.
fn subschemas(keywords: &mut Keywords) -> impl Iterator<Item = (String, &mut Value)> {
    keywords.iter_mut().flat_map(|(key, value)| match (key.as_str(), value) {
        ("items" | "additionalProperties", schema) => vec![(step(key), schema)],
        ("prefixItems" | "allOf" | "anyOf", Value::Array(list)) => {
            list.iter_mut().enumerate().map(|(at, it)| (format!("/{key}/{at}"), it)).collect()
        }
        ("properties" | "patternProperties" | "$defs", Value::Object(named)) => {
            named.iter_mut().map(|(name, it)| (step(key) + &step(name), it)).collect()
        }
        _ => Vec::new(),
    })
}

/// One step of a JSON pointer.
fn step(name: &str) -> String {
    format!("/{}", name.replace('~', "~0").replace('/', "~1"))
}

fn resolve<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    let pointer = percent_encoding::percent_decode_str(reference.strip_prefix('#')?);
    root.pointer(&pointer.decode_utf8().ok()?)
}

/// Says where in the schema a problem is. `place` is a JSON pointer.
fn fault_at(place: &str, problem: impl std::fmt::Display) -> Error {
    match place.char_indices().nth_back(LONGEST_PLACE) {
        Some((at, _)) => Error::new(format!("at #...{}: {problem}", &place[at..])),
        None => Error::new(format!("at #{place}: {problem}")),
    }
}

/// The items of a list. Any other value stands for a list of itself alone.
pub fn listed(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}
