//! A request's wishes, as a list of grammars of which the first refers to the rest.

use std::sync::Arc;

use jumar_text::{Tokenizer, Validator};
use llguidance::regex_to_lark;
use serde_json::Value;

use crate::calls::Subschema;
use crate::lark::literal;
use crate::limits::{MAX_BYTES, check_size};
use crate::part::{self, Part, Size, Text, parse};
use crate::patterns::regex_weight;
use crate::schema::{self, Strictness, Totals};
use crate::{Calls, Error, gbnf};

/// The memory of a matcher for a small grammar, with room for what it learns along an answer.
pub const MATCHER_BYTES: u64 = 4 << 20;
/// That is enough for an answer of this many tokens. Each further one may take this many bytes.
pub const USUAL_TOKENS: usize = 8192;
const TOKEN_COST: u64 = 320;
/// What it may take besides if its grammar is at the limits, and in proportion if it is smaller.
const SOURCE_BYTES: f64 = (32 << 20) as f64;
/// The peak of compiling the smallest source. From there, it follows the size.
const LEAST_COMPILING_BYTES: u64 = 6 << 20;
/// The peak of compiling a source that is at the limits.
pub const COMPILING_BYTES: u64 = 48 << 20;
const COMPILING_RANGE: f64 = (COMPILING_BYTES - LEAST_COMPILING_BYTES) as f64;

/// What checking a regular expression or a grammar takes, for each of its bytes.
const CHECKING_COST: usize = 140;

/// The form that an answer must take.
#[derive(Clone, Debug, PartialEq)]
pub enum OutputFormat {
    /// JSON that is valid under this schema.
    Json(Value),
    /// JSON that is valid under this schema, which is still text.
    JsonText(String),
    /// One of these strings.
    Choice(Vec<String>),
    /// A match of this regular expression, from end to end.
    Regex(String),
    /// A sentence of this grammar, in GBNF or in Lark.
    Grammar(String),
}

/// The memory that there is for a source.
#[derive(Clone, Copy)]
pub struct MemoryLimits {
    /// For each of its matchers.
    pub matcher_bytes: u64,
    /// For compiling it.
    pub compiling_bytes: u64,
}

impl MemoryLimits {
    /// The share of the limits that a source may take.
    fn share(self) -> f64 {
        let matching = self.matcher_bytes.saturating_sub(MATCHER_BYTES) as f64 / SOURCE_BYTES;
        let compiling = self.compiling_bytes.saturating_sub(LEAST_COMPILING_BYTES) as f64;
        matching.min(compiling / COMPILING_RANGE).min(1.0)
    }
}

/// A grammar that is small enough to be compiled.
pub struct Source {
    pub(crate) parts: Vec<Part>,
    validator: Option<Arc<dyn Validator>>,
    size: Size,
    tokens: usize,
}

impl Source {
    /// The grammar of an answer that has `shape` or is made of `calls`. `None` if any text will do.
    pub fn new(
        shape: Option<&OutputFormat>,
        calls: Option<&Calls>,
        tokenizer: &Tokenizer,
    ) -> Result<Option<Self>, Error> {
        let room = MemoryLimits { matcher_bytes: u64::MAX, compiling_bytes: u64::MAX };
        Self::within(room, shape, calls, tokenizer)
    }

    /// A source that fits in `room`. If need be, less is enforced of tools that are not strict.
    pub fn within(
        room: MemoryLimits,
        shape: Option<&OutputFormat>,
        calls: Option<&Calls>,
        tokenizer: &Tokenizer,
    ) -> Result<Option<Self>, Error> {
        let calls = calls.filter(|calls| shape.is_some() || calls.needs_grammar());
        // Where there must be calls, there is no text to shape.
        let shape = shape.filter(|_| !calls.is_some_and(|calls| calls.required));
        let mut wanted = wanted(shape, calls)?;
        let Some(calls) = calls else {
            return Ok(shape.map(|_| Self {
                size: Size::of(&wanted),
                parts: wanted,
                validator: None,
                tokens: 0,
            }));
        };
        // The size of the rules around the schemas is not known until they are written.
        let mut share = room.share();
        loop {
            let is_last = !part::fit(&mut wanted, share)? || !wanted.iter().any(Part::is_lenient);
            let source = Self::of_calls(calls, &wanted, tokenizer);
            if is_last || source.as_ref().is_ok_and(|it| it.size.share() <= room.share()) {
                return source.map(Some);
            }
            share *= 0.7;
        }
    }

    fn of_calls(calls: &Calls, wanted: &[Part], tokenizer: &Tokenizer) -> Result<Self, Error> {
        let arguments = wanted.iter().filter_map(Part::arguments).collect::<Result<Vec<_>, _>>()?;
        let validator = Arc::new(calls.strict_schemas(&arguments));
        let answer = &wanted[calls.tools.len()..];
        let (lark, subschemas) = calls.grammar(arguments, !answer.is_empty(), tokenizer)?;
        let size = Size::of(wanted) + Size { bytes: lark.len(), weight: 0.0 };
        let mut parts = vec![Part::new("calls", Text::Lark(lark), None, Strictness::Exact)];
        for Subschema { name, schema, tool } in subschemas {
            let text = Text::Schema(schema.to_string());
            parts.push(Part::new(&name, text, Some(tool), calls.tools[tool].rigour()));
        }
        parts.extend_from_slice(answer);
        Ok(Self { parts, validator: Some(validator), size, tokens: 0 })
    }

    /// Checks those calls of its strict tools that are written where the grammar cannot see them.
    pub fn validator(&self) -> Option<Arc<dyn Validator>> {
        self.validator.clone()
    }

    /// The most memory that making a source takes, with this shape and any calls.
    pub fn preparing_bytes(shape: Option<&OutputFormat>) -> u64 {
        let bytes = match shape {
            Some(OutputFormat::Regex(text) | OutputFormat::Grammar(text)) => {
                text.len().min(MAX_BYTES)
            }
            _ => 0,
        };
        LEAST_COMPILING_BYTES + (CHECKING_COST * bytes) as u64
    }

    /// Makes room for answers of `tokens`, if that is longer than usual.
    pub fn for_answers_of(self, tokens: usize) -> Self {
        Self { tokens, ..self }
    }

    /// The most memory that each of its matchers will hold.
    pub fn matcher_bytes(&self) -> u64 {
        let further = self.tokens.saturating_sub(USUAL_TOKENS) as u64;
        MATCHER_BYTES + (SOURCE_BYTES * self.share()) as u64 + TOKEN_COST * further
    }

    /// The most memory that compiling it takes. That is never more than [`COMPILING_BYTES`].
    pub fn compiling_bytes(&self) -> u64 {
        LEAST_COMPILING_BYTES + (COMPILING_RANGE * self.share()) as u64
    }

    /// Its size, from 0 for nothing to 1 at the limits.
    pub(crate) fn share(&self) -> f64 {
        self.size.share().min(1.0)
    }
}

/// The arguments of each tool, and then the answer. The exact ones are within the limits.
fn wanted(shape: Option<&OutputFormat>, calls: Option<&Calls>) -> Result<Vec<Part>, Error> {
    let (mut preparing, mut weighing) = (Totals::default(), Totals::default());
    let (mut parts, mut exact) = (Vec::new(), Size::default());
    let mut add = |name, text, tool, rigour| {
        let mut part = Part::new(name, text, tool, rigour);
        part.measure(weighing.work(rigour))?;
        exact = if part.is_lenient() { exact } else { exact + part.size };
        parts.push(part);
        exact.check()
    };
    for (place, tool) in calls.iter().flat_map(|calls| &calls.tools).enumerate() {
        let arguments = tool.arguments(calls.is_some_and(|calls| calls.required), &mut preparing);
        arguments
            .and_then(|schema| {
                add("arguments", Text::Schema(schema.to_string()), Some(place), tool.rigour())
            })
            .map_err(|error| error.of_tool(Some(place)))?;
    }
    if let Some(shape) = shape {
        add("answer", shape.text(&mut preparing)?, None, Strictness::Exact)?;
    }
    Ok(parts)
}

impl OutputFormat {
    fn text(&self, totals: &mut Totals) -> Result<Text, Error> {
        let mut exactly = |json: &Value| {
            Ok(Text::Schema(schema::prepare(json, Strictness::Exact, totals)?.to_string()))
        };
        let text = match self {
            Self::Json(json) => return exactly(json),
            Self::JsonText(text) => {
                check_size(text.len())?;
                return exactly(&parse(text)?);
            }
            Self::Choice(choices) if choices.is_empty() => {
                return Err(Error::new("there is nothing to choose from"));
            }
            Self::Choice(choices) => {
                check_size(choices.iter().map(|choice| choice.len() + 1).sum())?;
                let choices: Vec<_> = choices.iter().map(|choice| literal(choice)).collect();
                format!("start: CHOICE\nCHOICE: {}", choices.join(" | "))
            }
            Self::Regex(text) | Self::Grammar(text) if text.trim().is_empty() => {
                return Err(Error::new("it is empty"));
            }
            Self::Regex(regex) => {
                check_size(regex.len())?;
                regex_weight(regex)?;
                // As in JSON Schema, `\d` and `\w` are ASCII.
                format!("start: /{}/", regex_to_lark(regex, "dw"))
            }
            Self::Grammar(text) => {
                check_size(text.len())?;
                if gbnf::is_gbnf(text) { gbnf::to_lark(text)? } else { text.clone() }
            }
        };
        Ok(Text::Lark(text))
    }
}
