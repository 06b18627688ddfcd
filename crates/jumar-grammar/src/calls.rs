//! The grammar of an answer that calls tools.

mod markup;
mod parameters;

use std::collections::HashMap;

use jumar_text::{Call, CallFormat, Tags, Tokenizer, Validator};
use serde_json::{Value, json};

use self::markup::Markup;
use crate::Error;
use crate::lark::literal;
use crate::part::parse;
use crate::schema::{self, Strictness, Totals};

/// The calls that an answer may make.
pub struct Calls<'a> {
    /// How the model writes them.
    pub format: CallFormat,
    /// What it may call.
    pub tools: Vec<Tool<'a>>,
    /// The answer is calls and nothing else.
    pub required: bool,
    /// There may be more than one.
    pub parallel: bool,
}

/// A function that the model may call.
pub struct Tool<'a> {
    /// Its name.
    pub name: &'a str,
    /// The schema of its arguments. Without one, it takes none.
    pub parameters: Option<&'a Value>,
    /// Its arguments must be valid, even where the model is free not to call it.
    pub strict: bool,
}

/// A schema that the grammar of calls refers to by name.
pub(crate) struct Subschema {
    pub name: String,
    pub schema: Value,
    /// The place of the tool that it comes from.
    pub tool: usize,
}

/// The prepared schema of each strict tool, by its name. As text, it takes less memory.
#[derive(Debug, Default)]
pub(crate) struct StrictSchemas(pub HashMap<String, String>);

impl Validator for StrictSchemas {
    fn is_valid(&self, tool: &str, arguments: &Value) -> bool {
        let schema = self.0.get(tool).and_then(|text| parse(text).ok());
        schema.is_some_and(|schema| schema::is_valid(schema, arguments))
    }
}

impl Calls<'_> {
    /// Keeps those of the tools' prepared `arguments` that are strict.
    pub(crate) fn strict_schemas(&self, arguments: &[Value]) -> StrictSchemas {
        // Of two tools with one name, the first counts.
        let strict = self.tools.iter().zip(arguments).rev().filter(|(tool, _)| tool.strict);
        StrictSchemas(strict.map(|(tool, schema)| (tool.name.into(), schema.to_string())).collect())
    }

    pub(crate) fn needs_grammar(&self) -> bool {
        self.required || self.tools.iter().any(|tool| tool.strict)
    }

    /// The grammar in Lark, and the schemas that it refers to, given the prepared schema of each
    /// tool's `arguments`. It also refers to `@answer` if the text is `shaped`.
    pub(crate) fn grammar(
        &self,
        arguments: Vec<Value>,
        shaped: bool,
        tokenizer: &Tokenizer,
    ) -> Result<(String, Vec<Subschema>), Error> {
        let (markup, syntax) = (Markup(tokenizer), self.format.syntax());
        let parameter_tags = syntax.tags().and_then(|tags| tags.parameters.as_ref());
        let mut writer = parameter_tags.map(|tags| parameters::Writer::new(tags, markup));
        let (mut calls, mut subschemas) = (Vec::new(), Vec::new());
        for (place, (tool, schema)) in self.tools.iter().zip(arguments).enumerate() {
            let of_tool = |error: Error| error.of_tool(Some(place));
            let arguments = match &mut writer {
                Some(writer) => writer.arguments(place, tool, &schema).map_err(of_tool)?,
                None => {
                    let name = format!("tool_{place}");
                    subschemas.push(Subschema { name, schema, tool: place });
                    format!("@tool_{place}")
                }
            };
            calls.push(self.call(tool.name, &arguments, markup).map_err(of_tool)?);
        }
        let mut lark = format!("{}call: {}\n", self.frame(shaped, markup), calls.join(" | "));
        if let Some(writer) = writer {
            lark += &writer.rules;
            subschemas = writer.subschemas;
        }
        Ok((lark, subschemas))
    }

    /// The expansion for a call of the tool `name` without its markers, given that of `arguments`.
    fn call(&self, name: &str, arguments: &str, markup: Markup) -> Result<String, Error> {
        let tags = match &self.format.syntax().call {
            Call::Tagged(tags) => tags,
            Call::Object(key) => {
                let head = literal(&format!(r#"{{"name": {}, "{key}": "#, Value::from(name)));
                return Ok(format!(r#"{head} {arguments} "}}""#));
            }
        };
        if name.contains(|c| tags.ends_name(c)) || name.trim() != name {
            return Err(Error::new(format!("this model's tags cannot hold the name {name:?}")));
        }
        let head = if tags.is_numbered {
            let id = markup.around(tags.before_name, &Tags::id_prefix(name), "");
            format!("{id} /[0-9]{{1,6}}/ {}", markup.tag(tags.after_name))
        } else {
            markup.around(tags.before_name, name, tags.after_name)
        };
        Ok(format!("{head} {arguments} {}", markup.tag(tags.end)))
    }

    /// The rules for all that stands around a `call`.
    fn frame(&self, shaped: bool, markup: Markup) -> String {
        let syntax = self.format.syntax();
        let [open, close, padding, between] =
            [syntax.open, syntax.close, syntax.padding, syntax.between].map(|it| markup.tag(it));
        let list = |item: &str| match self.parallel {
            true => format!("{item} ({between} {item})*"),
            false => item.into(),
        };
        let start = match (self.required, shaped) {
            (true, _) => "start: calls\n".into(),
            (_, true) => "start: calls | @answer\n".into(),
            _ if syntax.is_bare() => "start: calls | TEXT\nTEXT: /\\s*([^{\\s](?s:.*))?/\n".into(),
            _ => {
                let preface = markup.until("preface", "TEXT", syntax.open);
                format!("start: (preface body)* TEXT\nTEXT: /(?s:.*)/\n{preface}")
            }
        };
        if syntax.is_bare() {
            return format!("{start}calls: {}\n", list("call"));
        }
        let marked = format!("{open} body");
        let (calls, inside) =
            if syntax.is_section { (marked, list("call")) } else { (list(&marked), "call".into()) };
        format!("{start}calls: {calls}\nbody: {padding} {inside} {padding} {close}\n")
    }
}

impl Tool<'_> {
    pub(crate) fn rigour(&self) -> Strictness {
        if self.strict { Strictness::Exact } else { Strictness::Lenient }
    }

    /// The schema to enforce. A tool that is not strict was not written with that in mind, so its
    /// schema counts only in a call that is `required`, and only as far as it can.
    pub(crate) fn arguments(&self, required: bool, totals: &mut Totals) -> Result<Value, Error> {
        let (nothing, anything) = (json!({"additionalProperties": false}), json!({}));
        let parameters = match self.parameters {
            _ if !self.strict && !required => &anything,
            parameters => parameters.unwrap_or(&nothing),
        };
        let mut schema = schema::prepare(parameters, self.rigour(), totals)?;
        let is_object = |kinds| schema::listed(kinds).contains(&json!("object"));
        if self.strict && !schema.get("type").is_none_or(is_object) {
            return Err(Error::new("at #/type: a tool's arguments must be of type `object`"));
        }
        if !self.strict && lists_its_members(&schema) {
            // JSON Schema allows others, but the function behind it would not take them.
            schema["additionalProperties"] = false.into();
        }
        schema["type"] = "object".into();
        Ok(schema)
    }
}

fn lists_its_members(schema: &Value) -> bool {
    let others = ["additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"];
    let Some(members) = schema["properties"].as_object() else { return false };
    let mut required = schema["required"].as_array().into_iter().flatten();
    others.iter().all(|keyword| schema.get(keyword).is_none())
        && required.all(|name| name.as_str().is_some_and(|name| members.contains_key(name)))
}
