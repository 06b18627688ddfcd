//! Writes the tags of calls in Lark. A special token among them is matched by its id, since no
//! pattern matches one.

use jumar_text::Tokenizer;

use crate::lark::literal;

#[derive(Clone, Copy)]
pub struct Markup<'a>(pub &'a Tokenizer);

impl Markup<'_> {
    /// The expansion for `tag`, which is nothing if that is empty.
    pub fn tag(self, tag: &str) -> String {
        self.around(tag, "", "")
    }

    /// The expansion for a client's `text` between two tags. That text is never a special token.
    pub fn around(self, before: &str, text: &str, after: &str) -> String {
        let (whole, after_start) = ([before, text, after].concat(), before.len() + text.len());
        let later = self.0.special_tokens_in(after);
        let later = later.map(|(at, id)| (at.start + after_start..at.end + after_start, id));
        let plain = |text: &str| (!text.is_empty()).then(|| literal(text));
        let (mut symbols, mut done) = (Vec::new(), 0);
        for (place, id) in self.0.special_tokens_in(before).chain(later) {
            symbols.extend(plain(&whole[done..place.start]));
            symbols.push(format!("<[{id}]>"));
            done = place.end;
        }
        symbols.extend(plain(&whole[done..]));
        symbols.join(" ")
    }

    /// The rule `name`, for text that matches `pattern` and ends at the first `tag`.
    pub fn until(self, name: &str, pattern: &str, tag: &str) -> String {
        let Some((special, _)) = self.0.special_tokens_in(tag).next() else {
            return format!("{name}[lazy]: ({pattern}) {}\n", literal(tag));
        };
        let (head, rest) = tag.split_at(special.start);
        let (terminal, head, rest) = (name.to_uppercase(), self.tag(head), self.tag(rest));
        format!("{name}: {terminal} {rest}\n{terminal}: ({pattern}) {head}\n")
    }
}
