//! The grammar of a call in Qwen3-Coder's tags, which has a rule for each parameter.
//!
//! A plain string is written as it is. Every other value is JSON, under a schema of its own.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;

use jumar_text::{Parameter, Signature};
use serde_json::{Map, Value, json};

use super::{Subschema, Tool};
use crate::Error;
use crate::lark::literal;
use crate::limits::check_size;

/// The rules that all tools share. A lazy rule ends at the first closing tag.
pub const SHARED: &str = r#"END: "\n</parameter>"
TEXT_VALUE: /(?s:.*)/
any_value[lazy]: TEXT_VALUE END
ANY_KEY: "<parameter=" /[^<>\n]{1,256}/ ">\n"
"#;

/// Conditions on the arguments as a whole, which a rule for each parameter cannot express.
const ON_THE_WHOLE: [&str; 14] = [
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "enum",
    "const",
    "minProperties",
    "maxProperties",
    "patternProperties",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
];

/// Writes the rules for the tools of one request.
#[derive(Default)]
pub struct Writer {
    /// The rules for strings that have a list of values or a length.
    pub rules: String,
    pub subschemas: Vec<Subschema>,
    /// Equal schemas, such as those of all integers, share one subschema.
    names: HashMap<String, String>,
    bytes: usize,
}

impl Writer {
    /// The expansion for a call of the tool at `place`, whose prepared schema is `root`.
    pub fn function(&mut self, place: usize, tool: &Tool, root: &Value) -> Result<String, Error> {
        let object = Signature::object(root);
        let unenforced = ON_THE_WHOLE.iter().find(|&key| object.get(key).is_some());
        if let (Some(keyword), true) = (unenforced, tool.strict) {
            return Err(Error::new(format!(
                "{keyword}: this model writes each parameter apart, so a condition on them all \
                 cannot be enforced"
            )));
        }
        let others = object.get("additionalProperties");
        let required = object["required"].as_array().into_iter().flatten();
        let required: BTreeSet<_> = required.filter_map(Value::as_str).collect();
        let declared = object["properties"].as_object().into_iter().flatten();
        let mut members: Vec<_> = declared.map(|(key, it)| (key.as_str(), Some(it))).collect();
        let undeclared = required.iter().filter(|&key| object["properties"].get(key).is_none());
        members.extend(undeclared.map(|&key| (key, others)));

        let mut rule = literal(&format!("<function={}>\n", tool.name));
        for &(key, schema) in members.iter().filter(|(_, it)| *it != Some(&Value::Bool(false))) {
            let tag = literal(&format!("<parameter={key}>\n"));
            let value = self.value(place, tool, Some(key), schema, root)?;
            let optional = if required.contains(&key) { "" } else { "?" };
            // Writing to a `String` cannot fail.
            _ = write!(rule, r#" ({tag} {value} "\n"){optional}"#);
            check_size(rule.len())?;
        }
        if members.is_empty() && others != Some(&Value::Bool(false)) {
            let value = self.value(place, tool, None, others, root)?;
            _ = write!(rule, r#" (ANY_KEY {value} "\n")*"#);
        }
        Ok(format!(r#"{rule} "</function>""#))
    }

    /// The expansion for the value of `key`, or of an undeclared key, and the tag that ends it.
    fn value(
        &mut self,
        place: usize,
        tool: &Tool,
        key: Option<&str>,
        schema: Option<&Value>,
        root: &Value,
    ) -> Result<String, Error> {
        let Some(schema) = schema.filter(|schema| schema.is_object()) else {
            return Ok("any_value".into());
        };
        // The reader of the reply goes by the schema as it was sent, so that decides on quotes.
        let sent = Parameter::of(tool.parameters, key);
        let Some(cases) = sent.text_cases() else {
            return Ok(format!("@{} END", self.subschema(place, standalone(schema, root))?));
        };
        let relaxed = Parameter::new(schema, root);
        let cases = if tool.strict { cases } else { relaxed.text_cases().unwrap_or_default() };
        let choices: Vec<_> = cases.iter().flat_map(|case| spellings(case)).collect();
        if choices.is_empty() && tool.strict {
            return Err(Error::new(format!("no value can satisfy `{}`", key.unwrap_or_default())));
        }
        if choices.is_empty() || choices.iter().any(|choice| choice == "TEXT_VALUE") {
            return Ok("any_value".into());
        }
        let name = format!("string_{}", self.rules.len());
        _ = writeln!(self.rules, "{name}[lazy]: ({}) END", choices.join(" | "));
        check_size(self.rules.len())?;
        Ok(name)
    }

    fn subschema(&mut self, tool: usize, schema: Value) -> Result<String, Error> {
        let text = schema.to_string();
        if let Some(name) = self.names.get(&text) {
            return Ok(name.clone());
        }
        self.bytes += text.len();
        check_size(self.bytes)?;
        let name = format!("value_{}", self.subschemas.len());
        self.names.insert(text, name.clone());
        self.subschemas.push(Subschema { name: name.clone(), schema, tool });
        Ok(name)
    }
}

/// The ways to write a value of a schema that allows only strings or null.
fn spellings(case: &Value) -> Vec<String> {
    let allows = |kind: &str| match &case["type"] {
        Value::Array(kinds) => kinds.iter().any(|it| it == kind),
        named => named.is_null() || named == kind,
    };
    let null = r#""null" | "None""#;
    let listed = case.get("const").map(std::slice::from_ref);
    if let Some(values) = listed.or(case["enum"].as_array().map(Vec::as_slice)) {
        let spell = |value: &Value| match value {
            Value::String(text) if allows("string") => Some(literal(text)),
            Value::Null if allows("null") => Some(null.into()),
            _ => None,
        };
        return values.iter().filter_map(spell).collect();
    }
    let length = |key| case[key].as_u64().and_then(|it| u32::try_from(it).ok());
    // The first characters are no newlines, so that a closing tag cannot be counted among them.
    let text = match (length("minLength").unwrap_or(0), length("maxLength")) {
        (0, None) => Some("TEXT_VALUE".into()),
        (least, None) => Some(format!(r"/[^\n]{{{least}}}(?s:.*)/")),
        (least, Some(most)) => {
            most.checked_sub(least).map(|more| format!(r"/[^\n]{{{least}}}(?s:.{{0,{more}}})/"))
        }
    };
    let null = allows("null").then(|| null.into());
    text.filter(|_| allows("string")).into_iter().chain(null).collect()
}

/// A part of `root` as a schema of its own, with just the definitions that it leads to.
fn standalone(schema: &Value, root: &Value) -> Value {
    let (mut own, mut references, mut definitions) = (schema.clone(), Vec::new(), Map::new());
    renumber(&mut own, &mut references);
    while let Some(reference) = references.get(definitions.len()) {
        let target = reference.strip_prefix('#').and_then(|path| root.pointer(path));
        let mut definition = target.cloned().unwrap_or(json!({}));
        renumber(&mut definition, &mut references);
        definitions.insert(definitions.len().to_string(), definition);
    }
    if !definitions.is_empty() {
        own["$defs"] = definitions.into();
    }

    own
}

/// Points each reference at the definition that is named for its place among `references`.
fn renumber(json: &mut Value, references: &mut Vec<String>) {
    match json {
        Value::Array(items) => items.iter_mut().for_each(|item| renumber(item, references)),
        Value::Object(members) => {
            if let Some(Value::String(reference)) = members.get_mut("$ref") {
                let known = references.iter().position(|it| it == reference);
                let place = known.unwrap_or(references.len());
                let old = std::mem::replace(reference, format!("#/$defs/{place}"));
                references.extend(known.is_none().then_some(old));
            }
            members.values_mut().for_each(|member| renumber(member, references));
        }
        _ => {}
    }
}
