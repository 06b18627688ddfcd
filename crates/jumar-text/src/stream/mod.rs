//! One reply's ids to text, a token at a time.

mod decoder;
mod stop;

use std::sync::Arc;

use self::decoder::Decoder;
use self::stop::StopFilter;
use crate::Tokenizer;

/// What a request asks of its reply's text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StreamOptions {
    /// The reply ends as soon as it holds one of these. Empty strings are ignored.
    pub stop: Vec<String>,
    /// Keep the stop string at the end of the reply.
    pub include_stop: bool,
    /// Leave special tokens out of the text.
    pub skip_special_tokens: bool,
}

/// What one token released.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Emitted {
    /// Whole characters that no later token can take back. May be empty.
    pub text: String,
    /// The stop string that this token completed. The stream gives nothing after it.
    pub stopped_by: Option<String>,
}

/// Incremental decoding and stop strings for one reply.
///
/// The joined text depends only on the reply's bytes, not on how tokens divide them, and a token
/// costs the same however long the reply has grown.
pub struct TextStream {
    decoder: Decoder,
    filter: StopFilter,
    stopped: bool,
}

impl TextStream {
    /// Starts the reply to `prompt`. The prompt decides whether a leading space is real, and may
    /// end inside a character that the reply completes.
    pub fn new(tokenizer: Arc<Tokenizer>, prompt: &[u32], options: StreamOptions) -> Self {
        Self {
            decoder: Decoder::new(tokenizer, prompt, options.skip_special_tokens),
            filter: StopFilter::new(options.stop, options.include_stop),
            stopped: false,
        }
    }

    /// Takes the next token. Unless `may_stop`, a stop string that it completes is ordinary text,
    /// which is how `min_tokens` is kept.
    pub fn push(&mut self, id: u32, may_stop: bool) -> Emitted {
        if self.stopped {
            return Emitted::default();
        }
        let emitted = self.filter.push(&self.decoder.push(id), may_stop);
        self.stopped = emitted.stopped_by.is_some();
        emitted
    }

    /// Ends the reply and releases what was held back: the start of a stop string that never came,
    /// and U+FFFD for an unfinished character.
    pub fn finish(&mut self) -> String {
        if self.stopped { String::new() } else { self.filter.finish() + &self.decoder.finish() }
    }
}
