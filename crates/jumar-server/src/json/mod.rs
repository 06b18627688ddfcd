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

use std::cell::Cell;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;

pub use self::lazy::{List, Object};
use self::meter::{MAX_VALUES, Metered};
pub use self::shorthand::{TextOrList, TextOrObject};
use crate::error::{ApiError, shorten};

/// The memory of one value beyond its text. The dearest are the members of small free-form
/// objects: a `serde_json::Value` of 72 bytes, a key, and a share of a hash table.
const VALUE_BYTES: usize = 256;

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

/// The most values that can be read from a body of `length`.
pub fn most_values(length: usize) -> usize {
    length.div_ceil(2).min(MAX_VALUES)
}

/// The memory that parsing can take. Text takes up to twice its length, since a string with escapes
/// is copied twice and a token id of 4 bytes can be written in 2.
pub fn parsed_bytes(length: usize, values: usize) -> usize {
    2 * length + values * VALUE_BYTES
}

/// A request's body.
pub struct Json<'a> {
    text: &'a str,
    values: Cell<usize>,
}

impl<'a> Json<'a> {
    /// `body` is mended where it lies, since a copy would need memory of its own.
    pub fn new(body: &'a mut [u8]) -> Result<Self, ApiError> {
        surrogates::mend(body);
        let text = str::from_utf8(body).map_err(malformed)?;
        // PowerShell starts its files with a byte order mark.
        let text = text.trim_start_matches('\u{feff}');
        if !text.trim_ascii_start().starts_with('{') {
            return Err(malformed("it must be an object"));
        }
        Ok(Self { text, values: Cell::new(0) })
    }

    pub fn read<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        let mut parser = serde_json::Deserializer::from_str(self.text);
        let read = serde_path_to_error::deserialize(Metered::new(&mut parser, &self.values));
        let value = read.map_err(explain)?;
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
