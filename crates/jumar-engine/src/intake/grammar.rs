//! From a request's constraint and tools to a matcher, off the engine's thread.

use std::sync::Arc;

use jumar_grammar::{COMPILING_BYTES, Calls, Compiler, Error, Matcher, Source};
use jumar_text::Tokenizer;
use tokio::sync::Mutex;

use super::{Intake, blocking};
use crate::{Bytes, Constraint, Lease, Refusal};

/// Compiles one grammar at a time. It borrows the memory for tokenizing, and a queue of grammars
/// must not keep prompts from that.
pub struct Grammars {
    compiler: Arc<Compiler>,
    turn: Arc<Mutex<()>>,
}

/// A grammar that is still to be compiled.
pub struct Wish {
    source: Source,
    /// What to blame for it as a whole.
    pub field: String,
    /// The place in the request of the first of its tools.
    first_tool: usize,
}

impl Grammars {
    pub fn new(compiler: Compiler) -> Self {
        Self { compiler: Arc::new(compiler), turn: Arc::default() }
    }
}

impl Wish {
    /// `None` if any text will do.
    pub fn new(
        constraint: Option<&Constraint>,
        calls: Option<&(Calls, usize)>,
        tokenizer: &Tokenizer,
    ) -> Result<Option<Self>, Refusal> {
        let (calls, first_tool) = calls.map_or((None, 0), |(calls, first)| (Some(calls), *first));
        let field = constraint.map_or("tools", |constraint| &constraint.field);
        let source = Source::new(constraint.map(|it| &it.shape), calls, tokenizer);
        let source = source.map_err(|error| blame(&error, field, first_tool))?;
        Ok(source.map(|source| Self { source, field: field.into(), first_tool }))
    }

    /// Makes room for answers of `tokens`, if that is longer than usual.
    pub fn for_answers_of(self, tokens: usize) -> Self {
        Self { source: self.source.for_answers_of(tokens), ..self }
    }
}

impl Intake {
    /// A matcher, and the memory for a copy of it in each of `answers`.
    pub async fn compile(&self, wish: Wish, answers: usize) -> Result<(Matcher, Lease), Refusal> {
        let Wish { source, field, first_tool } = wish;
        let (each, limit) = (source.matcher_bytes(), self.pools.grammars.limit());
        if each * answers as u64 > limit {
            let problem = format!(
                "it takes {} for each of {answers} answers, and the limit is {}; lower n or \
                 max_tokens, or raise --max-num-seqs",
                Bytes(each),
                Bytes(limit)
            );
            return Err(Refusal::invalid(field, problem));
        }
        let room = self.pools.grammars.lease(each * answers as u64).await;
        let turn = Arc::clone(&self.grammars.turn).lock_owned().await;
        let scratch = self.pools.text.lease_memory(COMPILING_BYTES).await;
        let compiler = Arc::clone(&self.grammars.compiler);
        let compiled = blocking((turn, scratch), move || compiler.compile(&source)).await?;
        Ok((compiled.map_err(|error| blame(&error, &field, first_tool))?.shared_by(answers), room))
    }
}

fn blame(error: &Error, field: &str, first_tool: usize) -> Refusal {
    match error.tool {
        Some(tool) => {
            Refusal::invalid(format!("tools[{}].function.parameters", first_tool + tool), error)
        }
        None => Refusal::invalid(field, error),
    }
}
