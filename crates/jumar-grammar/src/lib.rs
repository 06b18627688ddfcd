//! Which tokens keep an answer within a schema, a pattern or a grammar. Internal to jumar.
//!
//! A [`Source`] is what a request asks for, checked for size and written out for `llguidance`. The
//! [`Compiler`] turns it into a [`Matcher`], which follows one answer token by token.
//!
//! Every limit here counts work or bytes, never seconds. So a grammar that is too costly fails in
//! the same place whatever else the machine is doing.

mod calls;
mod compiler;
mod gbnf;
mod lark;
mod limits;
mod matcher;
mod part;
mod patterns;
mod schema;
mod source;

pub use crate::calls::{Calls, Tool};
pub use crate::compiler::{Compiler, VOCABULARY_BYTES};
pub use crate::matcher::{Mask, Matcher, STEP_BYTES};
pub use crate::source::{COMPILING_BYTES, MATCHER_BYTES, MemoryLimits, OutputFormat, Source};

/// Why a grammar cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem}")]
pub struct Error {
    /// The place among [`Calls::tools`] of the tool whose parameters are at fault, if one is.
    pub tool: Option<usize>,
    problem: String,
}

/// Characters in a message. The library's can quote a whole schema.
const LONGEST_PROBLEM: usize = 400;

impl Error {
    fn new(problem: impl std::fmt::Display) -> Self {
        let problem = problem.to_string();
        // A panic in the library comes with its backtrace.
        let words = problem.split("<backtrace>").next().unwrap_or_default().split_whitespace();
        let problem = words.flat_map(|word| [" ", word]).skip(1).flat_map(str::chars);
        Self { tool: None, problem: problem.take(LONGEST_PROBLEM).collect() }
    }

    fn of_tool(self, tool: Option<usize>) -> Self {
        Self { tool, ..self }
    }
}
