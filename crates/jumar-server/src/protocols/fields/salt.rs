//! `cache_salt`, which keeps a client's prompts apart from others' in the prefix cache.

use serde::Deserialize;

const MAX_CHARS: usize = 128;

/// The digest of a salt. The salt is a secret, so it is neither kept nor quoted in an error.
#[derive(PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct CacheSalt(pub [u8; 32]);

impl TryFrom<String> for CacheSalt {
    type Error = String;

    /// The rules are vLLM's, so that a salt that works here works there.
    fn try_from(salt: String) -> Result<Self, String> {
        if salt.is_empty()
            || salt.chars().count() > MAX_CHARS
            || salt.contains(['@', '/', '\\', '\0'])
        {
            return Err(format!("must be 1 to {MAX_CHARS} characters, with no @, /, \\ or NUL"));
        }
        Ok(Self(blake3::derive_key("jumar cache_salt", salt.as_bytes())))
    }
}
