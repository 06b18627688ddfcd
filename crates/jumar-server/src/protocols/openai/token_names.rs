//! The strings that stand for tokens in logprobs and in `/tokenize`.

use std::iter::once;

use jumar_text::Tokenizer;

/// Gives tokens their names.
#[derive(Clone, Copy)]
pub struct TokenNamer<'a> {
    pub tokenizer: &'a Tokenizer,
    pub as_ids: bool,
}

impl TokenNamer<'_> {
    /// Names are keys in a completion's `top_logprobs`, so the tokens that are not text cannot all
    /// be called U+FFFD: one would overwrite another.
    pub fn name(self, id: u32) -> String {
        let bytes = if self.as_ids { Vec::new() } else { self.tokenizer.token_bytes(id) };
        match String::from_utf8(bytes) {
            Ok(text) if text.is_empty() => format!("token_id:{id}"),
            Ok(text) => text,
            Err(raw) => {
                let escapes = raw.as_bytes().iter().map(|byte| format!("\\x{byte:02x}"));
                once("bytes:".into()).chain(escapes).collect()
            }
        }
    }

    /// How many characters begin in a token.
    pub fn width(self, id: u32) -> usize {
        self.tokenizer.token_bytes(id).iter().filter(|&byte| byte & 0xc0 != 0x80).count()
    }
}
