//! Prints values as Python's `str` and `json.dumps` do. Models were trained on those exact bytes.

use std::borrow::Cow;
use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::shield;

/// Deeper than any JSON that serde_json parses, but a namespace can hold itself.
const MAX_DEPTH: usize = 200;
/// A template may take its indent from the client's variables.
const MAX_INDENT: usize = 64;

pub fn str(value: &Value) -> Result<Cow<'_, str>, Error> {
    match value.as_str() {
        Some(text) => Ok(text.into()),
        None if value.is_undefined() => Ok("".into()),
        None => Printer::new(Syntax::Python).print(value).map(Cow::from),
    }
}

/// transformers' `tojson`, which unlike Jinja's keeps keys in order and escapes no HTML.
pub fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    let mut printer = Printer::new(Syntax::Json { ascii });
    printer.sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    if let Some(indent) = options.get::<Option<Value>>("indent")? {
        printer.indent = Some(match (indent.as_str(), indent.as_usize()) {
            (Some(text), _) if text.len() <= MAX_INDENT => text.to_owned(),
            (None, Some(width)) if width <= MAX_INDENT => " ".repeat(width),
            _ => return Err(invalid(format!("tojson: indent must be 0 to {MAX_INDENT} wide"))),
        });
        printer.comma = ",".into();
    }
    if let Some(separators) = options.get::<Option<Vec<String>>>("separators")? {
        [printer.comma, printer.colon] =
            separators.try_into().map_err(|_| invalid("tojson: separators must be a pair"))?;
    }
    options.assert_all_used()?;
    printer.print(value)
}

#[derive(Clone, Copy)]
enum Syntax {
    Python,
    Json { ascii: bool },
}

struct Printer {
    syntax: Syntax,
    comma: String,
    colon: String,
    indent: Option<String>,
    sort_keys: bool,
}

impl Printer {
    fn new(syntax: Syntax) -> Self {
        Self { syntax, comma: ", ".into(), colon: ": ".into(), indent: None, sort_keys: false }
    }

    fn print(&self, value: &Value) -> Result<String, Error> {
        let mut out = String::new();
        self.value(&mut out, value, 0)?;
        Ok(out)
    }

    fn value(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        use Syntax::{Json, Python};
        match (value.kind(), self.syntax) {
            (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, _) => {
                self.collection(out, value, depth)?;
            }
            (ValueKind::Number, _) if !value.is_integer() => float(out, value.clone().try_into()?)?,
            (ValueKind::String, Python) => python_string(out, &str(value)?)?,
            (ValueKind::String, Json { ascii }) => json_string(out, &str(value)?, ascii)?,
            (ValueKind::Number, _) | (_, Python) => write!(out, "{value}")?,
            (ValueKind::Bool, Json { .. }) => write!(out, "{}", value.is_true())?,
            (ValueKind::None, Json { .. }) => out.push_str("null"),
            (kind, Json { .. }) => return Err(invalid(format!("tojson: {kind} is not JSON"))),
        }
        Ok(())
    }

    fn collection(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        if depth == MAX_DEPTH {
            return Err(invalid("a value is nested too deeply to print"));
        }
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        out.push(if is_map { '{' } else { '[' });
        for (i, item) in items.iter().enumerate() {
            if i > 0 {
                out.push_str(&self.comma);
            }
            self.new_line(out, depth + 1);
            if is_map {
                self.key(out, item, depth + 1)?;
                self.value(out, &value.get_item(item)?, depth + 1)?;
            } else {
                self.value(out, item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(out, depth);
        }
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn key(&self, out: &mut String, key: &Value, depth: usize) -> Result<(), Error> {
        let needs_quotes = matches!(self.syntax, Syntax::Json { .. }) && key.as_str().is_none();
        let quote = if needs_quotes { "\"" } else { "" };
        out.push_str(quote);
        self.value(out, key, depth)?;
        out.extend([quote, &self.colon]);
        Ok(())
    }

    fn new_line(&self, out: &mut String, depth: usize) {
        if let Some(indent) = &self.indent {
            out.push('\n');
            out.push_str(&indent.repeat(depth));
        }
    }
}

/// Rust's `{:?}` picks the same digits and notation as Python, but writes `1e-5` for `1e-05`.
fn float(out: &mut String, number: f64) -> std::fmt::Result {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, power)| (digits, power.parse::<i32>())) {
        Some((digits, Ok(power))) => write!(out, "{digits}e{power:+03}"),
        _ => out.write_str(&text),
    }
}

fn json_string(out: &mut String, text: &str, ascii: bool) -> Result<(), Error> {
    let json = serde_json::to_string(text).map_err(|error| invalid(error.to_string()))?;
    for c in json.chars() {
        if ascii && c > '~' && !shield::is_mark(c) {
            c.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(out, "\\u{unit:04x}"))?;
        } else {
            out.push(c);
        }
    }
    Ok(())
}

fn python_string(out: &mut String, text: &str) -> std::fmt::Result {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.push(quote);
    for c in text.chars() {
        let invisible = c.is_control() || (c.is_whitespace() && c != ' ');
        match c {
            '\n' | '\r' | '\t' | '\\' => out.extend(c.escape_default()),
            _ if c == quote => out.extend(['\\', c]),
            ..='\u{ff}' if invisible => write!(out, "\\x{:02x}", u32::from(c))?,
            _ if invisible => write!(out, "\\u{:04x}", u32::from(c))?,
            _ => out.push(c),
        }
    }
    out.write_char(quote)
}

pub fn invalid(problem: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.into())
}
