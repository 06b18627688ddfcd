//! The grammar of arguments that each stand between tags, which has a rule for each parameter.
//!
//! A plain string is written as it is. Every other value is JSON, under a schema of its own.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;

use jumar_text::{Parameter, ParameterTags, Signature};
use serde_json::{Map, Value, json};

use super::markup::Markup;
use super::{Subschema, Tool};
use crate::Error;
use crate::lark::literal;
use crate::limits::check_size;

/// Any string, and null as templates print it.
const ANY_TEXT: &str = "TEXT_VALUE";
const NULL: &str = r#""null" | "None""#;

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
pub struct Writer<'a> {
    tags: &'static ParameterTags,
    markup: Markup<'a>,
    /// The rules that all tools share, and those for strings with a list of values or a length.
    pub rules: String,
    pub subschemas: Vec<Subschema>,
    /// Equal schemas, such as those of all integers, share one subschema.
    names: HashMap<String, String>,
    bytes: usize,
}

/// A way to write a value: the tag before it, and the expansion for it and the tag that ends it.
type Form = (&'static str, String);

impl<'a> Writer<'a> {
    pub fn new(tags: &'static ParameterTags, markup: Markup<'a>) -> Self {
        let any_value = markup.until("any_value", ANY_TEXT, tags.after_value);
        let end = markup.tag(tags.after_value);
        let rules = format!("{ANY_TEXT}: /(?s:.*)/\n{any_value}end: {end}\n");
        let (subschemas, names, bytes) = Default::default();
        Self { tags, markup, rules, subschemas, names, bytes }
    }

    /// The expansion for the arguments of the tool at `place`, whose prepared schema is `root`.
    pub fn arguments(&mut self, place: usize, tool: &Tool, root: &Value) -> Result<String, Error> {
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

        let (tags, markup) = (self.tags, self.markup);
        let (mut rule, gap) = (String::new(), markup.tag(tags.gap));
        for &(key, schema) in members.iter().filter(|(_, it)| *it != Some(&Value::Bool(false))) {
            if key.contains(|c| tags.ends_key(c)) {
                if !tool.strict {
                    continue;
                }
                return Err(Error::new(format!("this model's tags cannot hold the key {key:?}")));
            }
            let forms = self.forms(place, tool, Some(key), schema, root)?;
            let parameter = either(&forms, |tag| markup.around(tags.before_key, key, tag));
            let optional = if required.contains(&key) { "" } else { "?" };
            // Writing to a `String` cannot fail.
            _ = write!(rule, " ({parameter} {gap}){optional}");
            check_size(rule.len())?;
        }
        if members.is_empty() && others != Some(&Value::Bool(false)) {
            let value = either(&self.forms(place, tool, None, others, root)?, |it| markup.tag(it));
            let before_key = markup.tag(tags.before_key);
            _ = write!(rule, r#" ({before_key} /[^<>"\n]{{1,256}}/ {value} {gap})*"#);
        }
        Ok(rule)
    }

    /// The ways to write the value of `key`, or of an undeclared key.
    fn forms(
        &mut self,
        place: usize,
        tool: &Tool,
        key: Option<&str>,
        schema: Option<&Value>,
        root: &Value,
    ) -> Result<Vec<Form>, Error> {
        let ParameterTags { before_value, before_json, .. } = *self.tags;
        let anything = || {
            let tags = [before_value].into_iter().chain(before_json);
            Ok(tags.map(|tag| (tag, "any_value".into())).collect())
        };
        let Some(schema) = schema.filter(|schema| schema.is_object()) else { return anything() };
        // The reader of the reply goes by the schema as it was sent, so that decides on quotes.
        let sent = Parameter::of(tool.parameters, key);
        let Some(cases) = sent.text_cases() else {
            let json = format!("@{} end", self.subschema(place, standalone(schema, root))?);
            return Ok(vec![(before_json.unwrap_or(before_value), json)]);
        };
        let relaxed = Parameter::new(schema, root);
        let cases = if tool.strict { cases } else { relaxed.text_cases().unwrap_or_default() };
        let choices: Vec<_> = cases.iter().flat_map(|case| spellings(case, self.tags)).collect();
        if choices.is_empty() && tool.strict {
            return Err(Error::new(format!("no value can satisfy `{}`", key.unwrap_or_default())));
        }
        if choices.is_empty() {
            return anything();
        }
        // A format that says which values are strings must say that null is none.
        let (nulls, texts): (Vec<_>, Vec<_>) =
            choices.into_iter().partition(|choice| before_json.is_some() && choice == NULL);
        let null = before_json.filter(|_| !nulls.is_empty()).map(|it| (it, r#""null" end"#.into()));
        let text = (!texts.is_empty()).then(|| self.text(&texts)).transpose()?;
        Ok(text.map(|text| (before_value, text)).into_iter().chain(null).collect())
    }

    /// The rule for bare text that is one of `choices`, and the tag that ends it.
    fn text(&mut self, choices: &[String]) -> Result<String, Error> {
        if choices.iter().any(|choice| choice == ANY_TEXT) {
            return Ok("any_value".into());
        }
        let name = format!("string_{}", self.rules.len());
        self.rules += &self.markup.until(&name, &choices.join(" | "), self.tags.after_value);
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

/// The expansion for any of `forms`, given that of what leads up to a value.
fn either(forms: &[Form], lead: impl Fn(&str) -> String) -> String {
    let forms: Vec<_> = forms.iter().map(|(tag, value)| format!("{} {value}", lead(tag))).collect();
    if let [only] = &forms[..] { only.clone() } else { format!("({})", forms.join(" | ")) }
}

/// The patterns for a value of a schema that allows only strings or null.
fn spellings(case: &Value, tags: &ParameterTags) -> Vec<String> {
    let allows = |kind: &str| match &case["type"] {
        Value::Array(kinds) => kinds.iter().any(|it| it == kind),
        named => named.is_null() || named == kind,
    };
    let listed = case.get("const").map(std::slice::from_ref);
    if let Some(values) = listed.or(case["enum"].as_array().map(Vec::as_slice)) {
        let spell = |value: &Value| match value {
            Value::String(text) if allows("string") => Some(literal(text)),
            Value::Null if allows("null") => Some(NULL.into()),
            _ => None,
        };
        return values.iter().filter_map(spell).collect();
    }
    let length = |key| case[key].as_u64().and_then(|it| u32::try_from(it).ok());
    let (least, most) = (length("minLength").unwrap_or(0), length("maxLength"));
    let rest = match most {
        None => Some("(?s:.*)".to_owned()),
        Some(most) => most.checked_sub(least).map(|more| format!("(?s:.{{0,{more}}})")),
    };
    // No closing tag may begin among the first characters, where it would be counted as text.
    let text = rest.map(|rest| match least {
        0 if most.is_none() => ANY_TEXT.into(),
        0 => format!("/{rest}/"),
        _ if tags.is_on_own_lines() => format!(r"/[^\n]{{{least}}}{rest}/"),
        _ => format!(r"(/(?s:.{{{least}}}){rest}/ & ~/(?s:.{{0,{}}}<\/.*)/)", least - 1),
    });
    let null = allows("null").then(|| NULL.into());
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
