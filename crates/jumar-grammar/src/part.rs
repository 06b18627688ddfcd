//! One grammar of a source, and its size against the limits of a request.

use std::ops::{Add, Sub};

use llguidance::api::GrammarWithLexer;
use serde_json::Value;

use crate::Error;
use crate::limits::{MAX_BYTES, MAX_WEIGHT, check_size};
use crate::patterns::lark_weight;
use crate::schema::{self, Detail, Strictness, Trials, Work};

#[derive(Clone)]
pub struct Part {
    name: String,
    text: Text,
    /// The tool that it stands for, if any.
    tool: Option<usize>,
    rigour: Strictness,
    pub size: Size,
}

/// A schema waits its turn as text, which takes a small part of the memory.
#[derive(Clone)]
pub enum Text {
    Lark(String),
    Schema(String),
}

#[derive(Clone, Copy, Default)]
pub struct Size {
    pub bytes: usize,
    pub weight: f64,
}

impl Add for Size {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, weight: self.weight + other.weight }
    }
}

impl Sub for Size {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { bytes: self.bytes - other.bytes, weight: self.weight - other.weight }
    }
}

impl Size {
    pub fn of(parts: &[Part]) -> Self {
        parts.iter().fold(Self::default(), |sum, part| sum + part.size)
    }

    /// The fraction of a request's limit that it takes.
    pub fn share(self) -> f64 {
        (self.weight / MAX_WEIGHT).max(self.bytes as f64 / MAX_BYTES as f64)
    }

    pub fn check(self) -> Result<(), Error> {
        check_size(self.bytes)?;
        if self.weight > MAX_WEIGHT {
            return Err(Error::new(
                "it is too costly to compile; use fewer members, patterns and classes such as \
                 \\p{L}, or combine fewer cases with allOf and anyOf",
            ));
        }
        Ok(())
    }
}

impl Part {
    /// It has no size until it is measured.
    pub fn new(name: &str, text: Text, tool: Option<usize>, rigour: Strictness) -> Self {
        Self { name: name.into(), text, tool, rigour, size: Size::default() }
    }

    /// Its schema, if it is that of a tool's arguments.
    pub fn arguments(&self) -> Option<Result<Value, Error>> {
        let (Text::Lark(text) | Text::Schema(text)) = &self.text;
        self.tool.map(|_| parse(text))
    }

    pub fn grammar(&self) -> Result<GrammarWithLexer, Error> {
        let grammar = match &self.text {
            Text::Lark(text) => GrammarWithLexer::from_lark(text.clone()),
            Text::Schema(text) => schema::grammar(parse(text)?),
        };
        Ok(GrammarWithLexer { name: Some(self.name.clone()), ..grammar })
    }

    pub fn is_lenient(&self) -> bool {
        self.rigour == Strictness::Lenient
    }

    /// Takes out of a lenient schema what the library refuses, or says where an exact one has that.
    pub fn mend(&mut self, trials: &mut Trials) -> Result<(), Error> {
        if let Text::Schema(text) = &mut self.text {
            let mended = trials.mend(parse(text)?, self.rigour);
            *text = mended.map_err(|error| error.of_tool(self.tool))?.to_string();
        }
        Ok(())
    }

    /// Whether there was anything to leave out.
    pub fn loosen(&mut self, detail: Detail) -> Result<bool, Error> {
        let Text::Schema(text) = &mut self.text else { return Ok(false) };
        let before = std::mem::take(text);
        *text = schema::loosen(&parse(&before)?, detail).to_string();
        Ok(*text != before)
    }

    pub fn measure(&mut self, work: &mut Work) -> Result<(), Error> {
        let (text, weight) = match &self.text {
            Text::Lark(text) => (text, lark_weight(text)? as f64),
            Text::Schema(text) => (text, schema::weigh(&parse(text)?, work)),
        };
        // Anything over the limit is as bad as infinity, which could not be subtracted again.
        self.size = Size { bytes: text.len(), weight: weight.min(2.0 * MAX_WEIGHT) };
        Ok(())
    }
}

/// Loosens the largest lenient parts until all together take at most `share` of the limits. False
/// if that is not enough.
pub fn fit(parts: &mut [Part], share: f64) -> Result<bool, Error> {
    let mut size = Size::of(parts);
    let mut lenient: Vec<_> = parts.iter_mut().filter(|part| part.is_lenient()).collect();
    for detail in Detail::DECREASING {
        lenient.sort_by(|a, b| b.size.share().total_cmp(&a.size.share()));
        let mut work = Work::default();
        for part in &mut lenient {
            if size.share() <= share {
                return Ok(true);
            }
            size = size - part.size;
            part.loosen(detail)?;
            part.measure(&mut work)?;
            size = size + part.size;
        }
    }
    Ok(size.share() <= share)
}

pub fn parse(text: &str) -> Result<Value, Error> {
    serde_json::from_str(text).map_err(|error| Error::new(format!("not valid JSON: {error}")))
}
