//! What a prepared schema will cost to compile.
//!
//! The library counts little of that work, so it is estimated here beforehand. A weight is in bytes
//! of a plain schema that would take as much time and memory.

use std::collections::HashSet;

use serde_json::Value;

use super::{Keywords, Work, formats, listed, numbers, resolve};
use crate::limits::MAX_WEIGHT;
use crate::patterns::{regex_weight, step_weight};

/// The compiler makes several rules of each member, and a few of each item of a tuple.
const MEMBER: f64 = 120.0;
const ITEM: f64 = 40.0;
/// It makes a schema of each value in a constant.
const VALUE: f64 = 12.0;
/// It writes a number's bounds as a regular expression, with a few cases for each digit.
const DIGIT: f64 = 28.0;
/// It makes rules for each digit of a bound on the length of an array.
const REPEATED_DIGIT: f64 = 128.0;
/// It searches each pattern for a string that matches, and each two for names that match both.
const PATTERN: f64 = 256.0;
const PATTERN_PAIR: f64 = 512.0;
/// The depth to which weighing follows references, and the work of visiting one subschema.
const MAX_DEPTH: usize = 160;
const VISIT_WORK: usize = 8;

/// The weight of `schema`, or infinity if that is far over the limit.
pub fn weigh(schema: &Value, work: &mut Work) -> f64 {
    let mut scales = Scales { root: schema, work, path: Vec::new(), patterns: HashSet::new() };
    scales.weigh(schema, false).map_or(f64::INFINITY, |weight| weight.bytes)
}

/// The size of a schema as a union of plain cases, which is how the compiler holds it. Where two
/// conditions meet, each case of one is copied for each case of the other.
#[derive(Clone, Copy, Default)]
struct Weight {
    cases: f64,
    bytes: f64,
    members: Slots,
    items: Slots,
    /// The number of its `patternProperties`.
    patterns: f64,
}

/// The members or the items of a schema. Where two conditions meet, what one says of all the rest
/// is copied for each that the other lists.
#[derive(Clone, Copy, Default)]
struct Slots {
    listed: f64,
    rest_bytes: f64,
}

impl Slots {
    fn beside(self, other: Self) -> Self {
        Self {
            listed: self.listed + other.listed,
            rest_bytes: self.rest_bytes.max(other.rest_bytes),
        }
    }

    fn copied(self, other: Self) -> f64 {
        self.listed * other.rest_bytes + other.listed * self.rest_bytes
    }
}

impl Weight {
    fn plain(bytes: f64) -> Self {
        Self { cases: 1.0, bytes, ..Self::default() }
    }

    /// For two members of an object, which never meet each other.
    fn beside(self, other: Self) -> Self {
        Self {
            cases: self.cases.max(other.cases),
            bytes: self.bytes + other.bytes,
            members: self.members.beside(other.members),
            items: self.items.beside(other.items),
            patterns: self.patterns + other.patterns,
        }
    }

    fn or(self, other: Self) -> Self {
        Self { cases: self.cases + other.cases, ..self.beside(other) }
    }

    fn and(self, other: Self) -> Self {
        let (both, cases) = (self.beside(other), self.cases * other.cases);
        let mut bytes = self.cases * other.bytes + other.cases * self.bytes;
        if self.bytes > 0.0 && other.bytes > 0.0 {
            let copies = self.members.copied(other.members) + self.items.copied(other.items);
            bytes += copies + cases * pairs(both.patterns);
        }
        Self { cases, bytes, ..both }
    }
}

fn pairs(patterns: f64) -> f64 {
    PATTERN_PAIR * patterns * (patterns - 1.0).max(0.0) / 2.0
}

struct Scales<'a> {
    root: &'a Value,
    work: &'a mut Work,
    /// The subschemas that are being weighed, outermost first.
    path: Vec<&'a Value>,
    patterns: HashSet<&'a str>,
}

impl<'a> Scales<'a> {
    /// A reference is copied out only where it `meets` another condition. `None` is far too much.
    fn weigh(&mut self, schema: &'a Value, meets: bool) -> Option<Weight> {
        if self.work.spend(VISIT_WORK).is_err() || self.path.len() > MAX_DEPTH {
            return None;
        }
        let is_open = self.path.iter().any(|open| std::ptr::eq(*open, schema));
        let Some(keywords) = schema.as_object().filter(|_| !is_open) else {
            return Some(Weight::plain(4.0));
        };
        self.path.push(schema);
        let weight = self.weigh_keywords(keywords, meets || conditions(keywords) > 1);
        self.path.pop();
        weight
    }

    fn weigh_keywords(&mut self, keywords: &'a Keywords, meets: bool) -> Option<Weight> {
        let (mut own, mut applied) = (self.members(keywords, meets)?, Weight::plain(0.0));
        let mut definitions = 0.0;
        for (key, value) in keywords {
            let list = listed(value);
            match key.as_str() {
                "allOf" => applied = self.fold(list, meets, applied, Weight::and)?,
                "anyOf" => {
                    applied = applied.and(self.fold(list, meets, Weight::default(), Weight::or)?);
                }
                "const" => applied = applied.and(self.constant(value)?),
                "enum" => {
                    let add = |sum: Weight, value| Some(sum.or(self.constant(value)?));
                    applied = applied.and(list.iter().try_fold(Weight::default(), add)?);
                }
                "$ref" if meets => {
                    applied = applied.and(self.weigh(resolve(self.root, value.as_str()?)?, meets)?);
                }
                "$defs" => {
                    for schema in value.as_object()?.values() {
                        definitions += self.weigh(schema, false)?.bytes;
                    }
                }
                "prefixItems" => {
                    own = self.fold(list, meets, own, Weight::beside)?;
                    own.bytes += ITEM * list.len() as f64;
                    own.items.listed += list.len() as f64;
                }
                "items" => {
                    let rest = self.weigh(value, meets)?;
                    own = own.beside(rest).beside(Weight::plain(ITEM));
                    own.items.rest_bytes = own.items.rest_bytes.max(rest.bytes);
                }
                "minItems" | "maxItems" => {
                    own.bytes += REPEATED_DIGIT * value.to_string().len() as f64
                }
                "pattern" => own.bytes += self.pattern(value.as_str()?)?,
                // These patterns are ours, and hold nothing costly.
                "format" => own.bytes += PATTERN + formats::pattern(value.as_str()?)?.len() as f64,
                "properties" | "patternProperties" | "additionalProperties" | "required" => {}
                _ => {
                    own.bytes += value.as_f64().map_or(8.0, |it| DIGIT * numbers::digits(it) as f64)
                }
            }
        }
        let weight = own.and(applied);
        (weight.bytes <= MAX_WEIGHT)
            .then_some(Weight { bytes: weight.bytes + definitions, ..weight })
    }

    /// The weight of what `keywords` say of an object's members.
    fn members(&mut self, keywords: &'a Keywords, meets: bool) -> Option<Weight> {
        let named = |key| keywords.get(key).and_then(Value::as_object).into_iter().flatten();
        let (mut weight, mut names) = (Weight::plain(0.0), Vec::new());
        for (name, schema) in named("properties") {
            weight = weight.beside(self.weigh(schema, meets)?);
            names.push(name.as_str());
        }
        let described = names.len();
        let required = keywords.get("required").map_or(&[][..], listed).iter();
        let is_described =
            |name| keywords.get("properties").is_some_and(|it| it.get(name).is_some());
        names.extend(required.filter_map(Value::as_str).filter(|&name| !is_described(name)));
        let (count, name_bytes) = (names.len() as f64, names.concat().len() as f64);
        self.work.spend(names.len() + name_bytes as usize / 16).ok()?;
        weight.bytes += MEMBER * count + name_bytes;

        let (mut rest, mut patterns) = (Weight::plain(0.0), 0.0);
        for (pattern, schema) in named("patternProperties") {
            rest = rest.beside(self.weigh(schema, meets || count > 0.0)?);
            rest.bytes += MEMBER + self.pattern(pattern)?;
            patterns += 1.0;
        }
        // Every name is run through every pattern, at a cost for each of its characters.
        let listed = count + name_bytes / 32.0;
        weight.bytes += listed * rest.bytes + pairs(patterns) + patterns * rest.bytes / 4.0;
        if let Some(others) = keywords.get("additionalProperties").filter(|it| it.is_object()) {
            rest = rest.beside(self.weigh(others, meets)?);
            weight.bytes += (count - described as f64) * rest.bytes;
        }
        // The compiler writes the object out once for each member that could be the only one.
        if keywords.contains_key("minProperties") || keywords.contains_key("maxProperties") {
            weight.bytes += MEMBER / 2.0 * count * count;
        }
        let members = Slots { listed, rest_bytes: rest.bytes };
        Some(weight.beside(rest).beside(Weight { members, patterns, ..Weight::plain(0.0) }))
    }

    fn constant(&mut self, value: &Value) -> Option<Weight> {
        let mut weight = Weight::plain(VALUE);
        match value {
            Value::String(text) => weight.bytes += text.len() as f64,
            Value::Number(number) => {
                weight.bytes += DIGIT / 8.0 * numbers::digits(number.as_f64()?) as f64;
            }
            Value::Array(items) => {
                for item in items {
                    weight = weight.beside(self.constant(item)?).beside(Weight::plain(ITEM));
                }
                weight.items.listed += items.len() as f64;
            }
            Value::Object(members) => {
                for (name, member) in members {
                    weight = weight.beside(self.constant(member)?);
                    weight.bytes += MEMBER + name.len() as f64;
                    weight.members.listed += 1.0 + name.len() as f64 / 32.0;
                }
            }
            Value::Null | Value::Bool(_) => {}
        }
        self.work.spend(2).ok().map(|()| weight)
    }

    fn pattern(&mut self, pattern: &'a str) -> Option<f64> {
        self.work.spend(2 * pattern.len()).ok()?;
        let paid = if self.patterns.insert(pattern) { 0 } else { step_weight(pattern).ok()? };
        Some(PATTERN + (regex_weight(pattern).ok()? - paid) as f64)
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
fn conditions(keywords: &Keywords) -> usize {
    let (mut applied, mut has_own) = (0, false);
    for (key, value) in keywords {
        match key.as_str() {
            "allOf" => applied += listed(value).len(),
            "anyOf" | "enum" | "const" | "$ref" => applied += 1,
            "$defs" => {}
            _ => has_own = true,
        }
    }
    applied + usize::from(has_own)
}
