//! From a source to a matcher.

use std::sync::{Arc, OnceLock};

use jumar_text::Tokenizer;
use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{
    ApproximateTokEnv, INVALID_TOKEN, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie,
};
use llguidance::{Logger, ParserFactory};

use crate::part::Part;
use crate::schema::{Detail, Trials};
use crate::{Error, Matcher, Source};

/// The peak of building the token tries, for each token of the vocabulary.
pub const VOCABULARY_BYTES: u64 = 560;
/// Of which only a small part is ever touched, even at the limits on rules and references.
const STACK_BYTES: usize = 64 << 20;
/// The symbols that the smallest source and the largest may have, and their lexer's fuel.
const SYMBOLS: (f64, f64) = (4_000.0, 46_000.0);
const FUEL: (f64, f64) = (150_000.0, 1_000_000.0);

/// Compiles grammars for one model.
pub struct Compiler {
    tokenizer: Arc<Tokenizer>,
    vocabulary: u32,
    end_tokens: Vec<u32>,
    /// Built for the first grammar, since most servers never see one.
    factory: OnceLock<Result<ParserFactory, Error>>,
}

impl Compiler {
    /// `vocabulary` is the length of a row of logits. `end_tokens` may follow a whole answer.
    pub fn new(tokenizer: Arc<Tokenizer>, vocabulary: usize, end_tokens: &[u32]) -> Self {
        let vocabulary = vocabulary as u32;
        let end_tokens = end_tokens.iter().copied().filter(|&id| id < vocabulary).collect();
        Self { tokenizer, vocabulary, end_tokens, factory: OnceLock::new() }
    }

    /// A matcher at the start of an answer. This takes milliseconds, and longer the first time.
    pub fn compile(&self, source: &Source) -> Result<Matcher, Error> {
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("jumar-grammar".into());
            let thread = thread.stack_size(STACK_BYTES).spawn_scoped(scope, || self.build(source));
            let joined = thread.map_err(Error::new)?.join();
            joined.unwrap_or_else(|_| Err(Error::new("the grammar compiler failed on it")))
        })
    }

    fn build(&self, source: &Source) -> Result<Matcher, Error> {
        let factory = self.factory.get_or_init(|| self.factory()).as_ref().map_err(Error::clone)?;
        let by_size = |(least, most): (f64, f64)| least + (most - least) * source.share();
        let limits = ParserLimits {
            max_grammar_size: by_size(SYMBOLS) as usize,
            initial_lexer_fuel: by_size(FUEL) as u64,
            // A state takes about a kilobyte. The matcher counts exactly, between tokens.
            max_lexer_states: (source.matcher_bytes() / 256) as usize,
            // That would fill the matcher's memory with states which it may never reach.
            precompute_large_lexemes: false,
            verbose_errors: false,
            ..ParserLimits::default()
        };
        let matcher = |parts: &[Part]| {
            let grammars = parts.iter().map(Part::grammar).collect::<Result<_, _>>()?;
            let grammar = GrammarInit::Serialized(TopLevelGrammar { grammars, max_tokens: None });
            let (quiet, plain) = (Logger::new(0, 0), InferenceCapabilities::default());
            let parser = factory.create_parser_from_init_ext(grammar, quiet, plain, limits.clone());
            Matcher::start(parser.map_err(Error::new)?, source.matcher_bytes())
        };
        let refusal = match matcher(&source.parts) {
            Ok(matcher) => return Ok(matcher),
            Err(refusal) => refusal,
        };
        // The library does not say which part is at fault, or where.
        let (mut parts, mut trials) = (source.parts.clone(), Trials::new(limits.clone()));
        parts.iter_mut().try_for_each(|part| part.mend(&mut trials))?;
        if !parts.iter().any(Part::is_lenient) {
            return Err(refusal);
        }
        // Parts that each compile can still be too much together.
        let mut compiled = matcher(&parts);
        for detail in Detail::DECREASING {
            let mut has_changed = false;
            for part in parts.iter_mut().filter(|part| compiled.is_err() && part.is_lenient()) {
                has_changed |= part.loosen(detail)?;
            }
            if has_changed {
                compiled = matcher(&parts);
            }
        }
        compiled
    }

    fn factory(&self) -> Result<ParserFactory, Error> {
        // No pattern can match a token that has the marker, so no text can hold one.
        let spell = |id| {
            let is_special = self.tokenizer.is_special(id) || self.end_tokens.contains(&id);
            let marker = is_special.then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            marker.into_iter().chain(self.tokenizer.token_bytes(id)).collect()
        };
        let words: Vec<Vec<u8>> = (0..self.vocabulary).map(spell).collect();
        let mut trie = TokTrie::from(&TokRxInfo::new(self.vocabulary, INVALID_TOKEN), &words);
        drop(words);
        if !self.end_tokens.is_empty() {
            trie = trie.with_eos_tokens(&self.end_tokens);
        }
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        ParserFactory::new_simple(&tokens).map_err(Error::new)
    }
}
