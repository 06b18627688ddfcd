//! minijinja, set up to behave as the Jinja environment in transformers.

use std::fmt::Write;

use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, Value};
use regex::Regex;

use super::python::{self, invalid};

const NAME: &str = "chat template";

/// Instructions per render. A message takes about a hundred, so only a runaway loop gets here.
const FUEL: u64 = 20_000_000;

/// A compiled template.
pub struct Jinja(Environment<'static>);

impl Jinja {
    pub fn compile(source: &str) -> Result<Self, Error> {
        let mut env = Environment::new();
        env.set_trim_blocks(true);
        env.set_lstrip_blocks(true);
        env.set_fuel(Some(FUEL));
        env.set_debug(false);
        env.set_auto_escape_callback(|_| AutoEscape::None);
        env.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        env.set_formatter(|out, _, value| Ok(out.write_str(&python::str(value)?)?));
        env.add_function("raise_exception", raise_exception);
        env.add_function("strftime_now", strftime_now);
        env.add_filter("tojson", python::tojson);
        env.add_filter("string", |value: &Value| python::str(value).map(String::from));

        // Templates probe optional fields with these, and minijinja's own answer differently.
        env.add_filter("length", length);
        env.add_filter("count", length);
        env.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        env.add_test("sequence", |value: &Value| {
            use ValueKind::{Map, Seq, String, Undefined};
            matches!(value.kind(), Map | Seq | String | Undefined)
        });

        env.add_template_owned(NAME, in_minijinja_syntax(source))?;
        Ok(Self(env))
    }

    pub fn render(&self, variables: Value) -> Result<String, Error> {
        self.0.get_template(NAME)?.render(variables)
    }
}

/// Jinja reads every line ending as `\n`. `{% generation %}` marks the assistant's text for
/// training and here only opens a scope, as `with` does.
fn in_minijinja_syntax(source: &str) -> String {
    let tag = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("a valid pattern");
    tag.replace_all(&source.replace("\r\n", "\n"), "${1}with${2}").into_owned()
}

/// What went wrong, for whoever sent the chat or wrote the template.
pub fn describe(error: &Error) -> String {
    let problem = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
    match error.line() {
        Some(line) => format!("{NAME}, line {line}: {problem}"),
        None => format!("{NAME}: {problem}"),
    }
}

fn raise_exception(message: &Value) -> Result<Value, Error> {
    Err(invalid(message.to_string()))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut now = String::new();
    write!(now, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("strftime_now: bad format {format:?}")))?;
    Ok(now)
}

fn length(value: &Value) -> Result<usize, Error> {
    if value.is_undefined() { Ok(0) } else { minijinja::filters::length(value) }
}
