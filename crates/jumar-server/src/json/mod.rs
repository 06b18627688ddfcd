//! JSON that comes from a stranger, read at a bounded cost and with errors that name the field.
//!
//! A body is read several times, each time into a type that takes its own fields and skips the
//! rest. `#[serde(flatten)]` and untagged enums would instead build a tree of the whole body first,
//! at 32 bytes for each token id, and would forget where an error was.

pub mod lax;
mod lazy;
mod meter;
mod shorthand;
pub mod surrogates;
#[cfg(test)]
mod tests;

use axum::http::StatusCode;
use jumar_frontend::JSON_VALUE_COST;
use serde::de::DeserializeOwned;

pub use self::lazy::{List, Object};
use self::meter::{Metered, ValueCount};
pub use self::shorthand::{TextOrList, TextOrObject};
use crate::error::{ApiError, Cause, shorten};

/// serde's names for what it expected, and a client's.
const EXPECTATIONS: [(&str, &str); 8] = [
    ("u32", "a token id"),
    ("u64", "a whole number, 0 or more"),
    ("usize", "a whole number, 0 or more"),
    ("i64", "a whole number"),
    ("i128", "a whole number"),
    ("f32", "a number"),
    ("f64", "a number"),
    ("a sequence", "a list"),
];

/// The memory that parsing can take. Text takes up to twice its length, since a string with escapes
/// is copied twice and a token id of 4 bytes can be written in 2.
pub fn parsed_bytes(length: usize, values: usize) -> u64 {
    2 * length as u64 + values as u64 * JSON_VALUE_COST
}

/// A request's body.
pub struct Json<'a> {
    text: &'a str,
    values: ValueCount,
}

impl<'a> Json<'a> {
    /// `body` is mended where it lies, since a copy would need memory of its own.
    pub fn new(body: &'a mut [u8], max_values: usize) -> Result<Self, ApiError> {
        surrogates::mend(body);
        let text = str::from_utf8(body).map_err(malformed)?;
        // PowerShell starts its files with a byte order mark.
        let text = text.trim_start_matches('\u{feff}');
        if !text.trim_ascii_start().starts_with('{') {
            return Err(malformed("it must be an object"));
        }
        Ok(Self { text, values: ValueCount::up_to(max_values) })
    }

    pub fn read<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        let mut parser = serde_json::Deserializer::from_str(self.text);
        let read = serde_path_to_error::deserialize(Metered::new(&mut parser, &self.values));
        let value = read.map_err(explain).map_err(|error| match self.values.is_spent() {
            true => error.because(Cause::ManyValues),
            false => error,
        })?;
        parser.end().map_err(malformed)?;
        Ok(value)
    }

    /// How many values all the readings together have built.
    pub fn values_read(&self) -> usize {
        self.values.get()
    }
}

fn malformed(problem: impl std::fmt::Display) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not valid JSON: {problem}"))
}

fn explain(error: serde_path_to_error::Error<serde_json::Error>) -> ApiError {
    let path = error.path().iter().next().map(|_| error.path().to_string());
    let error = error.into_inner();
    let located = error.to_string();
    if !error.is_data() {
        return match path {
            Some(path) => ApiError::invalid(&path, format_args!("not valid JSON: {located}")),
            None => malformed(located),
        };
    }

    let problem = located.rsplit_once(" at line ").map_or(&*located, |(problem, _)| problem);
    // serde blames these two on the object around the field.
    for (opening, words) in
        [("missing field `", "is required"), ("duplicate field `", "is repeated")]
    {
        if let Some(name) = problem.strip_prefix(opening).and_then(|rest| rest.strip_suffix('`')) {
            let field = path.map_or(name.into(), |path| format!("{path}.{name}"));
            return ApiError::invalid(&field, words);
        }
    }
    let problem = match problem.rsplit_once(", expected ") {
        Some((found, expected)) => {
            let plain = EXPECTATIONS.iter().find(|(name, _)| *name == expected);
            format!("{}, expected {}", shorten(found), plain.map_or(expected, |(_, words)| words))
        }
        None => shorten(problem).into_owned(),
    };
    match path {
        Some(path) => ApiError::invalid(&path, problem),
        None => malformed(problem),
    }
}
