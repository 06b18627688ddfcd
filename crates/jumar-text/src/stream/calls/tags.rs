//! Matches the tags of a call against text that may not be whole yet.

use crate::Tags;

/// These bound the text that is held back, and so the work for each character. A name may have
/// 256 bytes, and an id around it.
pub const LONGEST_NAME: usize = 288;
const LONGEST_GAP: usize = 32;

/// Why some text is not a given piece of markup.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Miss {
    /// It is only the start of it.
    Partial,
    No,
}

/// What follows a tool's name, or a value.
pub enum Next {
    /// A parameter's key. Where the arguments are one JSON object, its brace has been read.
    Key,
    /// The value of this key, where the model left the last value open.
    Value(String),
    End,
}

/// Matches a call from its first tag up to the one that shows it to be a call, and gives the
/// tool's name. `close` is the marker after the call.
pub fn heading<'a>(text: &'a str, tags: &Tags, close: &str) -> Result<(&'a str, Next), Miss> {
    let text = after(text, tags.before_name)?;
    let rest = text.trim_start().trim_start_matches(|c| !tags.ends_name(c));
    let name = &text[..text.len() - rest.len()];
    if name.len() > LONGEST_NAME {
        return Err(Miss::No);
    }
    let next = next_tag(after(rest, tags.after_name)?, tags, close)?;
    Ok((if tags.is_numbered { Tags::name_in(name.trim()) } else { name.trim() }, next))
}

/// Matches what may follow a tool's name or a whole value.
pub fn next_tag(text: &str, tags: &Tags, close: &str) -> Result<Next, Miss> {
    let before_key = tags.parameters.as_ref().map_or("{", |it| it.before_key);
    let mut miss = Miss::No;
    for (tag, next) in [(before_key, Next::Key), (tags.end, Next::End), (close, Next::End)] {
        match after(text, tag) {
            Ok(_) if !tag.is_empty() => return Ok(next),
            Err(Miss::Partial) => miss = Miss::Partial,
            _ => {}
        }
    }
    Err(miss)
}

/// The miss of `text` that is none of `tags`.
pub fn start_of(tags: &[&str], text: &str) -> Miss {
    if tags.iter().any(|tag| tag.starts_with(text)) { Miss::Partial } else { Miss::No }
}

/// What follows `tag` in `text`, with any white space before the tag and in place of its own.
fn after<'a>(text: &'a str, tag: &str) -> Result<&'a str, Miss> {
    tag.split_whitespace().try_fold(text, |text, word| match text.trim_start() {
        rest if text.len() - rest.len() > LONGEST_GAP => Err(Miss::No),
        rest => rest.strip_prefix(word).ok_or(start_of(&[word], rest)),
    })
}
