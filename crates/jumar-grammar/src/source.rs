//! A request's wishes, as a list of grammars of which the first refers to the rest.

use jumar_text::Tokenizer;
use llguidance::api::GrammarWithLexer;
use llguidance::regex_to_lark;
use serde_json::Value;

use crate::calls::Subschema;
use crate::patterns::{check_lark, check_regex};
use crate::schema::{self, Rigour, Totals};
use crate::{Calls, Error, Tool, gbnf};

/// The memory of a matcher for a small grammar, with room for what it learns along an answer.
pub const MATCHER_BYTES: u64 = 4 << 20;
/// That is enough for an answer of this many tokens. Each further one may take this many bytes.
pub const USUAL_TOKENS: usize = 8192;
const TOKEN_COST: u64 = 320;
/// What it may take besides, for each byte of its grammar.
const SOURCE_COST: u64 = 256;
/// Of all the grammars of a request, after annotations have been taken out.
const MAX_BYTES: usize = 128 << 10;
/// A class such as `\p{L}` is hundreds of ranges, which are built before any limit is looked at.
const MAX_CLASSES: usize = 256;

/// The form that an answer must take.
#[derive(Clone, Debug, PartialEq)]
pub enum Shape {
    /// JSON that is valid under this schema.
    Json(Value),
    /// The same, with the schema still as text.
    JsonText(String),
    /// One of these strings.
    Choice(Vec<String>),
    /// A match of this regular expression, from end to end.
    Regex(String),
    /// A sentence of this grammar, in GBNF or in Lark.
    Grammar(String),
}

/// A grammar that is small enough to be compiled.
pub struct Source {
    pub(crate) parts: Vec<Part>,
    pub(crate) bytes: usize,
    tokens: usize,
}

pub(crate) struct Part {
    name: String,
    text: Text,
    /// The tool that it stands for, if any.
    pub tool: Option<usize>,
}

/// A schema waits its turn as text, which takes a small part of the memory.
enum Text {
    Lark(String),
    Schema(String),
}

impl Part {
    pub fn grammar(&self) -> Result<GrammarWithLexer, Error> {
        let grammar = match &self.text {
            Text::Lark(text) => GrammarWithLexer::from_lark(text.clone()),
            Text::Schema(text) => GrammarWithLexer::from_json_schema(parse(text)?),
        };
        Ok(GrammarWithLexer { name: Some(self.name.clone()), ..grammar })
    }
}

impl Source {
    /// The grammar of an answer that has `shape` or is made of `calls`. `None` if any text will do.
    pub fn new(
        shape: Option<&Shape>,
        calls: Option<&Calls>,
        tokenizer: &Tokenizer,
    ) -> Result<Option<Self>, Error> {
        let mut source = Self { parts: Vec::new(), bytes: 0, tokens: 0 };
        let mut totals = Totals::default();
        let calls = calls.filter(|calls| shape.is_some() || calls.needs_grammar());
        // Where there must be calls, there is no text to shape.
        let shape = shape.filter(|_| !calls.is_some_and(|calls| calls.required));
        if let Some(calls) = calls {
            let prepare = |(place, tool): (usize, &Tool)| {
                let arguments = tool.arguments(calls.required, &mut totals);
                arguments.map_err(|error| error.of_tool(Some(place)))
            };
            let arguments =
                calls.tools.iter().enumerate().map(prepare).collect::<Result<_, _>>()?;
            let (lark, subschemas) = calls.grammar(arguments, shape.is_some(), tokenizer)?;
            source.add("calls", Text::Lark(lark), None)?;
            for Subschema { name, schema, tool } in subschemas {
                source.add(&name, Text::Schema(schema.to_string()), Some(tool))?;
            }
        }
        if let Some(shape) = shape {
            source.add("answer", shape.text(&mut totals)?, None)?;
        }
        Ok((!source.parts.is_empty()).then_some(source))
    }

    /// Makes room for answers of `tokens`, if that is longer than usual.
    pub fn for_answers_of(self, tokens: usize) -> Self {
        Self { tokens, ..self }
    }

    /// The most memory that each of its matchers will hold.
    pub fn matcher_bytes(&self) -> u64 {
        let further = self.tokens.saturating_sub(USUAL_TOKENS) as u64;
        MATCHER_BYTES + SOURCE_COST * self.bytes as u64 + TOKEN_COST * further
    }

    /// The most memory that compiling it takes.
    pub fn compiling_bytes(&self) -> u64 {
        crate::COMPILING_BYTES
    }

    fn add(&mut self, name: &str, grammar: Text, tool: Option<usize>) -> Result<(), Error> {
        let (Text::Lark(text) | Text::Schema(text)) = &grammar;
        self.bytes += text.len();
        check_size(self.bytes)?;
        let classes = [r"\p", r"\P", r"\w", r"\W"].map(|class| text.matches(class).count());
        if classes.iter().sum::<usize>() > MAX_CLASSES {
            let problem = format!(r"it has over {MAX_CLASSES} classes such as \w and \p{{L}}");
            return Err(Error::new(problem).of_tool(tool));
        }
        self.parts.push(Part { name: name.into(), text: grammar, tool });
        Ok(())
    }
}

impl Shape {
    fn text(&self, totals: &mut Totals) -> Result<Text, Error> {
        let mut exactly = |json: &Value| {
            Ok(Text::Schema(schema::prepare(json, Rigour::Exact, totals)?.to_string()))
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
                check_regex(regex)?;
                // As in JSON Schema, `\d` and `\w` are ASCII.
                format!("start: /{}/", regex_to_lark(regex, "dw"))
            }
            Self::Grammar(text) => {
                check_size(text.len())?;
                let lark = if gbnf::is_gbnf(text) { gbnf::to_lark(text)? } else { text.clone() };
                check_lark(&lark)?;
                lark
            }
        };
        Ok(Text::Lark(text))
    }
}

pub fn check_size(bytes: usize) -> Result<(), Error> {
    if bytes > MAX_BYTES {
        let limit = MAX_BYTES >> 10;
        return Err(Error::new(format!("it is over the limit of {limit} KiB for a grammar")));
    }
    Ok(())
}

fn parse(text: &str) -> Result<Value, Error> {
    serde_json::from_str(text).map_err(|error| Error::new(format!("not valid JSON: {error}")))
}

/// `text` as a string of Lark's, which is JSON's but for one character.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}
