//! Finds the keywords for which the library refuses a prepared schema, since it does not say.
//!
//! Each subschema is compiled on its own, and then without each of its keywords in turn.

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use serde_json::{Value, json};

use super::{
    Detail, Keywords, Strictness, Work, fault_at, grammar, loosen, pass_over, step, subschemas,
    weigh,
};
use crate::Error;
use crate::limits::MAX_WEIGHT;

/// What a trial weighs besides its schema.
const TRIAL_WEIGHT: f64 = 1024.0;

/// The search for one request.
pub struct Trials {
    limits: ParserLimits,
    /// The weight of the subschemas that may still be tried.
    weight_left: f64,
}

impl Trials {
    pub fn new(limits: ParserLimits) -> Self {
        Self { limits, weight_left: 2.0 * MAX_WEIGHT }
    }

    /// `schema` without what the library refuses, if it is lenient. If not, says where that is.
    pub fn mend(&mut self, mut schema: Value, rigour: Strictness) -> Result<Value, Error> {
        let Err(refusal) = self.compile(&schema) else { return Ok(schema) };
        let mut refused = schema.clone();
        self.examine(&mut schema, "", rigour)?;
        if rigour == Strictness::Exact {
            return Err(Error::new(format!("{refusal}; change or simplify the schema")));
        }
        for detail in Detail::DECREASING {
            if schema != refused && self.compile(&schema).is_ok() {
                break;
            }
            (refused, schema) = (schema.clone(), loosen(&schema, detail));
        }
        Ok(schema)
    }

    fn examine(
        &mut self,
        schema: &mut Value,
        place: &str,
        rigour: Strictness,
    ) -> Result<(), Error> {
        let Some(keywords) = schema.as_object_mut() else { return Ok(()) };
        while let Some((key, refusal)) = self.culprit(keywords) {
            match (key, rigour) {
                (Some(key), Strictness::Lenient) => pass_over(keywords, &key),
                (None, Strictness::Lenient) => {
                    keywords.retain(|key, _| key == "type" || key == "$defs")
                }
                (Some(key), Strictness::Exact) => {
                    let problem = format!("change or remove `{key}`: {refusal}");
                    return Err(fault_at(&format!("{place}{}", step(&key)), problem));
                }
                (None, Strictness::Exact) => {
                    return Err(fault_at(place, format!("change this schema: {refusal}")));
                }
            }
        }
        subschemas(keywords)
            .try_for_each(|(path, inner)| self.examine(inner, &format!("{place}{path}"), rigour))
    }

    /// Why these keywords are refused, if they are, and one without which the others are not.
    fn culprit(&mut self, keywords: &Keywords) -> Option<(Option<String>, Error)> {
        let is_harmless = |key: &String| ["type", "properties", "items"].contains(&key.as_str());
        if keywords.keys().all(is_harmless) {
            return None;
        }
        let own = own_conditions(keywords);
        let refusal = self.attempt(own.clone())?.err()?;
        let culprit = own.keys().rev().filter(|key| !is_harmless(key)).find(|key| {
            let mut others = own.clone();
            pass_over(&mut others, key);
            self.attempt(others) == Some(Ok(()))
        });
        Some((culprit.cloned(), refusal))
    }

    /// `None` once the search has cost too much.
    fn attempt(&mut self, keywords: Keywords) -> Option<Result<(), Error>> {
        let schema = keywords.into();
        self.weight_left -= TRIAL_WEIGHT + weigh(&schema, &mut Work::default());
        (self.weight_left >= 0.0).then(|| self.compile(&schema))
    }

    fn compile(&self, schema: &Value) -> Result<(), Error> {
        let whole = GrammarInit::Serialized(TopLevelGrammar::from_grammar(grammar(schema.clone())));
        whole.to_internal(None, self.limits.clone()).map(drop).map_err(Error::new)
    }
}

/// What `keywords` ask of the value itself, and not of its members and items.
fn own_conditions(keywords: &Keywords) -> Keywords {
    let blank = |schema: &Value| json!(schema != false);
    let condition =
        |schema: &Value| schema.as_object().map_or(blank(schema), |it| own_conditions(it).into());
    let own = keywords.iter().filter_map(|(key, value)| {
        let value = match (key.as_str(), value) {
            ("$ref" | "$defs" | "anyOf", _) => return None,
            ("allOf", Value::Array(conditions)) => conditions.iter().map(condition).collect(),
            ("prefixItems", Value::Array(items)) => items.iter().map(blank).collect(),
            ("properties" | "patternProperties", Value::Object(members)) => {
                members.iter().map(|(name, member)| (name.clone(), blank(member))).collect()
            }
            ("items" | "additionalProperties", schema) => blank(schema),
            _ => value.clone(),
        };
        Some((key.clone(), value))
    });
    own.collect()
}
