//! The grammar of an answer that calls tools.

mod xml;

use std::collections::HashMap;
use std::fmt::Write;

use jumar_text::{CallFormat, Tokenizer, Validator};
use serde_json::{Value, json};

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
        let frame = self.frame(shaped, tokenizer);
        if self.format == CallFormat::Qwen3Coder {
            let mut writer = xml::Writer::default();
            let function = |(place, (tool, schema))| {
                writer.function(place, tool, schema).map_err(|error| error.of_tool(Some(place)))
            };
            let functions = self.tools.iter().zip(&arguments).enumerate().map(function);
            let functions = functions.collect::<Result<Vec<_>, _>>()?.join(" | ");
            let lark = format!("{frame}object: {functions}\n{}{}", xml::SHARED, writer.rules);
            return Ok((lark, writer.subschemas));
        }
        let object = |(place, tool): (usize, &Tool)| {
            let (name, key) = (Value::from(tool.name), self.format.arguments_key());
            let head = literal(&format!(r#"{{"name": {name}, "{key}": "#));
            format!(r#"{head} @tool_{place} "}}""#)
        };
        let objects: Vec<_> = self.tools.iter().enumerate().map(object).collect();
        let subschema = |(tool, schema)| Subschema { name: format!("tool_{tool}"), schema, tool };
        let subschemas = arguments.into_iter().enumerate().map(subschema).collect();
        Ok((format!("{frame}object: {}\n", objects.join(" | ")), subschemas))
    }

    /// The rules for all that stands around an `object`, which is one call without its markers.
    fn frame(&self, shaped: bool, tokenizer: &Tokenizer) -> String {
        let special = |marker| tokenizer.token_id(marker).filter(|&id| tokenizer.is_special(id));
        let spell =
            |marker| special(marker).map_or_else(|| literal(marker), |id| format!("<[{id}]>"));
        let (opener, closer) = self.format.markers();
        let (open, close) = (spell(opener), spell(closer));

        let mut lark = String::from(match (self.required, shaped, self.format) {
            (true, ..) => "start: calls\n",
            (_, true, _) => "start: calls | @answer\n",
            (.., CallFormat::Llama3) => "start: calls | TEXT\nTEXT: /\\s*([^{\\s](?s:.*))?/\n",
            _ => "start: (preface body)* TEXT\nTEXT: /(?s:.*)/\n",
        });
        let between = match self.format {
            CallFormat::Hermes | CallFormat::Qwen3Coder => {
                // Writing to a `String` cannot fail.
                _ = writeln!(lark, "call: {open} body\nbody: \"\\n\" object \"\\n\" {close}");
                if !self.required && !shaped {
                    let lazy = if special(opener).is_some() { "" } else { "[lazy]" };
                    _ = writeln!(lark, "preface{lazy}: TEXT {open}");
                }
                "\n"
            }
            CallFormat::Llama3 => {
                lark += "call: object\n";
                "; "
            }
        };
        let more = if self.parallel { format!("({} call)*", literal(between)) } else { "".into() };
        _ = writeln!(lark, "calls: call {more}");
        lark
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
