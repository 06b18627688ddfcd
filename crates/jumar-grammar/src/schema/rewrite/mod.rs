//! Rewrites a schema, keyword by keyword, in those that the library enforces.

mod names;

use std::cmp::Ordering;
use std::collections::HashSet;
use std::fmt::Display;

use serde_json::{Value, json};

use super::logic::{ASSERTIONS, Logic, is_type};
use super::{
    Keywords, Strictness, Work, fault_at, formats, listed, numbers, pass_over, pattern, require,
    resolve, step,
};
use crate::Error;
use crate::limits::check_size;

/// The keywords that apply further schemas to the same value.
const APPLICATORS: [&str; 7] =
    ["$ref", "allOf", "anyOf", "oneOf", "if", "dependencies", "dependentSchemas"];
/// The compiler recurses along a chain of references.
const MAX_DEFINITIONS: usize = 1024;
/// The work for an object's optional members grows with the square of their number.
const MAX_MEMBERS: usize = 512;
/// The work of rewriting one subschema, besides its text.
const SCHEMA_WORK: usize = 16;

pub fn rewrite(root: &Value, rigour: Strictness, work: &mut Work) -> Result<Value, Error> {
    let (place, definitions) = (String::new(), Vec::new());
    let mut rewriter = Rewriter { root, rigour, work, place, definitions, bytes: 0 };
    let mut rewritten = match rewriter.schema(root)? {
        Value::Bool(false) if rigour == Strictness::Exact => {
            return Err(Error::new("it allows nothing"));
        }
        Value::Bool(_) => json!({}),
        object => object,
    };
    let mut definitions = Keywords::new();
    while let Some(definition) = rewriter.definitions.get(definitions.len()) {
        let (name, schema) = (definition.name.clone(), definition.schema);
        rewriter.place = definition.place.clone();
        definitions.insert(name, rewriter.schema(schema)?);
    }
    if !definitions.is_empty() {
        rewritten["$defs"] = definitions.into();
    }
    Ok(rewritten)
}

struct Rewriter<'a> {
    root: &'a Value,
    rigour: Strictness,
    work: &'a mut Work,
    /// The JSON pointer of the subschema that is being rewritten.
    place: String,
    definitions: Vec<Definition<'a>>,
    /// No more than the text of what has been written so far.
    bytes: usize,
}

/// The target of a reference.
struct Definition<'a> {
    name: String,
    place: String,
    schema: &'a Value,
}

/// Why a keyword was not rewritten.
enum Fault {
    /// It cannot be enforced, which a lenient schema survives.
    Keyword(Error),
    /// The schema fails, and this already says where.
    Schema(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Keyword(error)
    }
}

fn fault(problem: impl Display) -> Fault {
    Fault::Keyword(Error::new(problem))
}

impl Rewriter<'_> {
    fn schema(&mut self, schema: &Value) -> Result<Value, Error> {
        self.wrote("{}".len())?;
        self.work.spend(SCHEMA_WORK + schema.as_object().map_or(0, Keywords::len))?;
        let keywords = match (schema, self.rigour) {
            (Value::Object(keywords), _) => keywords,
            (Value::Bool(_), _) => return Ok(schema.clone()),
            (_, Strictness::Lenient) => return Ok(json!({})),
            (_, Strictness::Exact) => {
                return Err(fault_at(&self.place, "a schema must be an object"));
            }
        };
        let (mut out, mut passed) = (Keywords::new(), Vec::new());
        // Names are restricted last, as that changes the keywords which describe members.
        let (names, others): (Vec<_>, Vec<_>) = (keywords.iter())
            .filter(|(key, _)| ASSERTIONS.contains(&key.as_str()))
            .partition(|(key, _)| *key == "propertyNames");
        for (key, value) in others.into_iter().chain(names) {
            match (self.keyword(key, value, keywords, &mut out), self.rigour) {
                (Ok(()), _) => {}
                (Err(Fault::Schema(error)), _) => return Err(error),
                (Err(Fault::Keyword(_)), Strictness::Lenient) => passed.push(key),
                (Err(Fault::Keyword(problem)), Strictness::Exact) => {
                    let place = self.place.clone() + &step(key);
                    return Err(fault_at(&place, format!("{problem}; change or remove `{key}`")));
                }
            }
        }
        passed.into_iter().for_each(|key| pass_over(&mut out, key));
        if out.get("allOf").is_some_and(|all| listed(all).contains(&json!(false))) {
            return Ok(json!(false));
        }
        numbers::exclude_whole_bounds(&mut out);
        Ok(in_order(out).into())
    }

    /// Writes to `out` what stands for one of `keywords`.
    fn keyword(
        &mut self,
        key: &str,
        value: &Value,
        keywords: &Keywords,
        out: &mut Keywords,
    ) -> Result<(), Fault> {
        let has = |key: &str| keywords.contains_key(key);
        let is_tuple = keywords.get("items").is_some_and(Value::is_array);
        let (name, rewritten) = match key {
            "type" => (key, types(value)?),
            "enum" if list(value)?.is_empty() && self.rigour == Strictness::Lenient => {
                return Ok(());
            }
            "const" | "enum" => {
                numbers::check_constant(value)?;
                (key, self.copy(value)?)
            }
            "$ref" => (key, self.reference(value)?.into()),
            "allOf" => {
                self.each(key, value)?.into_iter().for_each(|condition| require(out, condition));
                return Ok(());
            }
            "anyOf" => (key, self.each(key, value)?.into()),
            "oneOf" if !has("anyOf") => ("anyOf", self.one_of(value, keywords)?.into()),
            "oneOf" | "not" | "if" | "dependencies" | "dependentRequired" | "dependentSchemas" => {
                for condition in self.conditions(key, value, keywords)? {
                    require(out, condition);
                }
                return Ok(());
            }

            // In draft 4, these say whether the inclusive bound is exclusive after all.
            "exclusiveMinimum" | "exclusiveMaximum" if value.is_boolean() => (key, value.clone()),
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => {
                (key, numbers::bound(key, value)?)
            }
            "multipleOf" => (key, numbers::divisor(value)?),
            "maxLength" | "maxItems" | "maxProperties" if numbers::is_endless(value) => {
                return Ok(());
            }
            "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties"
            | "maxProperties" => (key, numbers::count(value)?),

            "pattern" => {
                let patterns = pattern::several(text(value)?, self.work)?;
                self.wrote(patterns.iter().map(String::len).sum()).map_err(Fault::Schema)?;
                patterns[1..].iter().for_each(|it| require(out, json!({"pattern": it})));
                (key, patterns[0].as_str().into())
            }
            "format" if formats::applies(text(value)?, has("pattern")) => (key, value.clone()),
            "contentEncoding" if value == "base64" && !has("format") && !has("pattern") => {
                ("format", value.clone())
            }
            "format" | "contentEncoding" => return Ok(()),

            // Before draft 2020-12, a tuple is a list of `items`, followed by `additionalItems`.
            "items" if is_tuple => ("prefixItems", self.each(key, value)?.into()),
            "additionalItems" if is_tuple => ("items", self.within(&step(key), value)?),
            "additionalItems" => return Ok(()),
            "prefixItems" => (key, self.each(key, value)?.into()),
            "items" | "additionalProperties" => (key, self.within(&step(key), value)?),
            "contains" if keywords.get("minContains") == Some(&json!(0)) && !has("maxContains") => {
                return Ok(());
            }

            "properties" | "patternProperties" => (key, self.members(key, value)?.into()),
            "required" => (key, self.required(value)?),
            "propertyNames" => return self.restrict_names(value, out),
            "unevaluatedItems" | "unevaluatedProperties" => {
                let (same, is_covered) = match key {
                    "unevaluatedItems" if is_tuple => ("items", has("additionalItems")),
                    "unevaluatedItems" => ("items", has("items")),
                    _ => ("additionalProperties", has("additionalProperties")),
                };
                if is_covered || value == true {
                    return Ok(());
                }
                if let Some(other) = APPLICATORS.into_iter().find(|other| has(other)) {
                    return Err(fault(format!("it cannot be enforced beside `{other}`")));
                }
                (same, self.within(&step(key), value)?)
            }
            _ => return Err(fault("it cannot be enforced")),
        };
        self.wrote(name.len()).map_err(Fault::Schema)?;
        out.insert(name.into(), rewritten);
        Ok(())
    }

    /// Rewrites the subschema that is found along `path` from this one.
    fn within(&mut self, path: &str, schema: &Value) -> Result<Value, Fault> {
        let outer = self.place.len();
        self.place += path;
        let rewritten = self.schema(schema).map_err(Fault::Schema);
        self.place.truncate(outer);
        rewritten
    }

    fn each(&mut self, key: &str, schemas: &Value) -> Result<Vec<Value>, Fault> {
        let schemas = list(schemas)?;
        if schemas.is_empty() && ["anyOf", "oneOf"].contains(&key) {
            return Err(fault("it has no cases"));
        }
        let places = schemas.iter().enumerate();
        places.map(|(place, schema)| self.within(&format!("/{key}/{place}"), schema)).collect()
    }

    fn members(&mut self, key: &str, members: &Value) -> Result<Keywords, Fault> {
        let (members, mut out) = (object(members)?, Keywords::new());
        check_members(members.len())?;
        for (name, schema) in members {
            let rewritten = match key {
                "properties" => name.clone(),
                _ => pattern::single(std::slice::from_ref(name), &[], self.work)?,
            };
            self.wrote(rewritten.len()).map_err(Fault::Schema)?;
            let schema = self.within(&(step(key) + &step(name)), schema)?;
            if out.insert(rewritten, schema).is_some() {
                return Err(fault("two of its patterns match the same names"));
            }
        }
        Ok(out)
    }

    fn required(&mut self, names: &Value) -> Result<Value, Fault> {
        if !names.as_array().is_some_and(|names| names.iter().all(Value::is_string)) {
            return Err(fault("it must be a list of names"));
        }
        check_members(listed(names).len())?;
        self.copy(names)
    }

    /// A reference to the same schema, once that is among the root's `$defs`.
    fn reference(&mut self, reference: &Value) -> Result<String, Fault> {
        let (root, reference) = (self.root, text(reference)?);
        let missing = || fault(format!("{reference:.80} is no path within this schema"));
        let schema = resolve(root, reference).ok_or_else(missing)?;
        let known = self.definitions.iter().find(|known| std::ptr::eq(known.schema, schema));
        if let Some(known) = known {
            return Ok(format!("#/$defs/{}", known.name));
        }
        let next = |schema: &&Value| resolve(root, schema["$ref"].as_str()?);
        let hops = std::iter::successors(Some(schema), next).take(MAX_DEFINITIONS + 1).count();
        self.work.spend(hops + self.definitions.len() / 16).map_err(Fault::Schema)?;
        if hops > MAX_DEFINITIONS {
            return Err(fault("it leads to nothing but further references"));
        }
        if self.definitions.len() == MAX_DEFINITIONS {
            return Err(fault(format!("over {MAX_DEFINITIONS} schemas are referred to")));
        }
        // A definition keeps its name if it can, since the compiler's faults are reported by it.
        let name = reference.rsplit('/').next().unwrap_or_default();
        let is_plain =
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let name = match is_plain && self.definitions.iter().all(|known| known.name != name) {
            true => name.to_owned(),
            false => format!("ref-{}", self.definitions.len()),
        };
        let rewritten = format!("#/$defs/{name}");
        self.definitions.push(Definition { name, place: reference[1..].into(), schema });
        Ok(rewritten)
    }

    /// The cases of an `anyOf` that means the same: each rules out those that it might overlap.
    fn one_of(&mut self, cases: &Value, outer: &Keywords) -> Result<Vec<Value>, Fault> {
        let (mut rewritten, cases) = (self.each("oneOf", cases)?, listed(cases));
        // It promises that one member tells the cases apart.
        if outer.contains_key("discriminator") || are_distinct_constants(cases) {
            return Ok(rewritten);
        }
        for (later, earlier) in (0..cases.len()).flat_map(|i| (0..i).map(move |j| (i, j))) {
            if self.logic().exclude(&cases[earlier], &cases[later], outer) {
                continue;
            }
            for (case, other) in [(earlier, later), (later, earlier)] {
                let opposite = self.logic().opposite(&cases[other]);
                // It may have given up only because the work has run out.
                self.work.spend(0).map_err(Fault::Schema)?;
                let opposite = match (opposite, self.rigour) {
                    (Some(opposite), _) => self.within(&format!("/oneOf/{other}"), &opposite)?,
                    (None, Strictness::Lenient) => return Ok(rewritten),
                    (None, Strictness::Exact) => {
                        return Err(fault(format!(
                            "its cases {earlier} and {later} may overlap, which only `anyOf` or a \
                             `discriminator` allows"
                        )));
                    }
                };
                match &mut rewritten[case] {
                    Value::Object(keywords) => require(keywords, opposite),
                    case @ Value::Bool(true) => *case = opposite,
                    _ => {}
                }
            }
        }
        Ok(rewritten)
    }

    /// Conditions that together mean what a keyword of logic does.
    fn conditions(
        &mut self,
        key: &str,
        value: &Value,
        keywords: &Keywords,
    ) -> Result<Vec<Value>, Fault> {
        let condition = match key {
            "oneOf" => json!({"anyOf": self.one_of(value, keywords)?}),
            "not" => self.opposite(key, value)?,
            "if" => {
                let mut branch = |key| match keywords.get(key) {
                    Some(schema) => self.within(&step(key), schema),
                    None => Ok(json!(true)),
                };
                let (met, then, otherwise) = (branch("if")?, branch("then")?, branch("else")?);
                let unmet = self.opposite(key, value)?;
                json!({"anyOf": [{"allOf": [met, then]}, {"allOf": [unmet, otherwise]}]})
            }
            _ => {
                let dependency = |(name, needs): (&String, &Value)| {
                    self.wrote(2 * name.len()).map_err(Fault::Schema)?;
                    let needs = match needs {
                        Value::Array(_) => json!({"required": self.required(needs)?}),
                        schema => self.within(&(step(key) + &step(name)), schema)?,
                    };
                    let present = json!({"required": [name], "allOf": [needs]});
                    Ok(json!({"anyOf": [{"properties": {name: false}}, present]}))
                };
                check_members(object(value)?.len())?;
                return object(value)?.iter().map(dependency).collect();
            }
        };
        Ok(vec![condition])
    }

    fn opposite(&mut self, key: &str, schema: &Value) -> Result<Value, Fault> {
        let opposite = self.logic().opposite(schema).ok_or_else(|| {
            fault(
                "it can be enforced only if it tests for types, values, bounds and required members",
            )
        })?;
        self.within(&step(key), &opposite)
    }

    fn logic(&mut self) -> Logic<'_> {
        Logic { root: self.root, work: self.work }
    }

    fn copy(&mut self, value: &Value) -> Result<Value, Fault> {
        let bytes = value.to_string().len();
        self.work.spend(bytes / 8).map_err(Fault::Schema)?;
        check_size(bytes)?;
        self.wrote(bytes).map_err(Fault::Schema)?;
        Ok(value.clone())
    }

    fn wrote(&mut self, bytes: usize) -> Result<(), Error> {
        self.bytes += bytes;
        self.work.spend(bytes)?;
        check_size(self.bytes)
    }
}

/// The library reads each run of keywords between two applicators as a schema of its own, so the
/// others must stay together. They go where `properties` was, which keeps the order of members.
fn in_order(keywords: Keywords) -> Keywords {
    let members = keywords.keys().position(|key| key == "properties").unwrap_or_default();
    let mut keywords: Vec<_> = keywords.into_iter().enumerate().collect();
    keywords.sort_by_key(|(place, (key, _))| match key.as_str() {
        "const" | "enum" | "$ref" | "allOf" | "anyOf" => {
            place.cmp(&members).then(Ordering::Greater)
        }
        _ => Ordering::Equal,
    });
    keywords.into_iter().map(|(_, keyword)| keyword).collect()
}

/// An enumeration with a title for each value can have too many cases to compare in pairs.
fn are_distinct_constants(cases: &[Value]) -> bool {
    let mut seen = HashSet::new();
    let mut constants = cases.iter().map(|case| &case["const"]);
    constants.all(|it| (it.is_string() || it.is_i64()) && seen.insert(it))
}

fn types(value: &Value) -> Result<Value, Fault> {
    let mut types = Vec::new();
    for name in listed(value) {
        if !is_type(name) {
            return Err(fault(format!(
                "{:.40} is none of null, boolean, integer, number, string, array and object",
                name.to_string()
            )));
        }
        if !types.contains(name) {
            types.push(name.clone());
        }
    }
    match types.len() {
        0 => Err(fault("it names no type")),
        1 => Ok(types.remove(0)),
        _ => Ok(types.into()),
    }
}

fn check_members(count: usize) -> Result<(), Fault> {
    if count > MAX_MEMBERS {
        return Err(fault(format!("it has {count} members, and the limit is {MAX_MEMBERS}")));
    }
    Ok(())
}

fn text(value: &Value) -> Result<&str, Fault> {
    value.as_str().ok_or_else(|| fault("it must be a string"))
}

fn list(value: &Value) -> Result<&[Value], Fault> {
    value.as_array().map(Vec::as_slice).ok_or_else(|| fault("it must be a list"))
}

fn object(value: &Value) -> Result<&Keywords, Fault> {
    value.as_object().ok_or_else(|| fault("it must be an object"))
}
