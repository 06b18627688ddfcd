//! From a schema's `pattern` to patterns that the library takes.
//!
//! Schemas are written for JavaScript or Python. The library has Rust's notation, which differs in
//! small ways and has no look-ahead.

use regex_syntax::hir::{Hir, HirKind, Look};

use super::Work;
use super::automaton::{self, AHEAD, MAX_PATTERN_BYTES, NOT_AHEAD, look_ahead};
use crate::Error;
use crate::patterns::{regex_weight, step_weight};

/// About 80 classes such as `\p{L}`, which are built here as soon as the pattern is read.
const MAX_PATTERN_WEIGHT: usize = 128 << 10;

/// Patterns without look-ahead that a string all matches if and only if it matches `pattern`.
pub fn several(pattern: &str, work: &mut Work) -> Result<Vec<String>, Error> {
    let (text, hir) = parse(pattern, work)?;
    if !has_look_ahead(&hir) {
        return Ok(vec![text]);
    }
    let plain = |hir: Hir| match has_look_ahead(&hir) {
        true => automaton::pattern(&[hir], &[], work),
        false => Ok(hir.to_string()),
    };
    conditions(hir).into_iter().map(plain).collect()
}

/// One pattern for the strings that match each of `all` and none of `none`.
pub fn single(all: &[String], none: &[String], work: &mut Work) -> Result<String, Error> {
    if let ([only], []) = (all, none) {
        let (text, hir) = parse(only, work)?;
        if !has_look_ahead(&hir) {
            return Ok(text);
        }
    }
    let mut parse_each = |patterns: &[String]| -> Result<Vec<_>, Error> {
        patterns.iter().map(|pattern| Ok(parse(pattern, work)?.1)).collect()
    };
    let (all, none) = (parse_each(all)?, parse_each(none)?);
    automaton::pattern(&all, &none, work)
}

/// The pattern of exactly these strings.
pub fn one_of<'a>(strings: impl Iterator<Item = &'a str>) -> String {
    let strings: Vec<_> = strings.map(regex::escape).collect();
    if strings.is_empty() {
        automaton::NOTHING.into()
    } else {
        format!("^({})$", strings.join("|"))
    }
}

fn has_look_ahead(hir: &Hir) -> bool {
    look_ahead(hir).is_some() || hir.kind().subs().iter().any(has_look_ahead)
}

/// Takes `^(?=a)(?!b)c` apart into `^a`, `^(?!b)` and `^c`. Each is small, where one automaton for
/// them all has the product of their states.
fn conditions(hir: Hir) -> Vec<Hir> {
    let start = Hir::look(Look::Start);
    let parts = match hir.kind() {
        HirKind::Concat(parts) if parts[0] == start => &parts[1..],
        _ => return vec![hir],
    };
    let looks = parts.iter().map_while(|part| match look_ahead(part)? {
        (true, wanted) => Some(wanted.clone()),
        (false, _) => Some(part.clone()),
    });
    let mut conditions: Vec<_> = looks.collect();
    conditions.push(Hir::concat(parts[conditions.len()..].to_vec()));
    conditions.into_iter().map(|condition| Hir::concat(vec![start.clone(), condition])).collect()
}

fn parse(pattern: &str, work: &mut Work) -> Result<(String, Hir), Error> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(Error::new(format!("a pattern in it is over {} KiB", MAX_PATTERN_BYTES >> 10)));
    }
    let text = translate(pattern);
    let weight = regex_weight(&text)? - step_weight(&text)?;
    if weight > MAX_PATTERN_WEIGHT {
        return Err(Error::new(r"a pattern in it has too many classes such as \p{L}"));
    }
    work.spend(weight)?;
    let hir = regex_syntax::parse(&text).map_err(|error| match error {
        regex_syntax::Error::Translate(error) => Error::new(error.kind()),
        other => Error::new(other),
    })?;
    if !hir.properties().look_set().remove(Look::Start).remove(Look::End).is_empty() {
        return Err(Error::new(r"a boundary of a word or a line, such as \b, cannot be enforced"));
    }
    Ok((text, hir))
}

/// Into Rust's notation. A look-ahead becomes a named group, and no other group keeps its name.
fn translate(pattern: &str) -> String {
    let (mut out, mut rest, mut classes) = (String::new(), pattern, 0);
    while let Some(first) = rest.chars().next() {
        let starts = |prefix| rest.starts_with(prefix);
        let (taken, written): (usize, String) = match first {
            '\\' => escape(rest, classes > 0),
            '[' if classes == 0 && starts("[^]") && !starts("[^]]") => (3, "(?s:.)".into()),
            // Within a class, Rust's notation has `[:alpha:]`, `&&[...]` and `--[...]`.
            '[' if classes == 0 || starts("[:") || out.ends_with("&&") || out.ends_with("--") => {
                classes += 1;
                let opening = ["[^]", "[]", "["].into_iter().find(|it| starts(it)).unwrap_or("[");
                (opening.len(), opening.into())
            }
            '[' => (1, r"\[".into()),
            ']' if classes > 0 => {
                classes -= 1;
                (1, "]".into())
            }
            _ if classes > 0 => (first.len_utf8(), first.into()),
            '(' if starts("(?=") => (3, format!("(?<{AHEAD}{}>", out.len())),
            '(' if starts("(?!") => (3, format!("(?<{NOT_AHEAD}{}>", out.len())),
            '(' => (named_group(rest).unwrap_or(1), "(".into()),
            '{' if !rest[1..].starts_with(|c: char| c.is_ascii_digit()) => (1, r"\{".into()),
            _ => (first.len_utf8(), first.into()),
        };
        out += &written;
        rest = &rest[taken..];
    }
    out
}

/// The length of the opening of a named group, if `text` starts with one.
fn named_group(text: &str) -> Option<usize> {
    let name = text.strip_prefix("(?<").or(text.strip_prefix("(?P<"))?;
    let rest = name.trim_start_matches(|c: char| c.is_alphanumeric() || "_$.[]".contains(c));
    Some(text.len() - rest.strip_prefix('>')?.len())
}

/// The length of the escape that `text` starts with, and its translation.
fn escape(text: &str, in_class: bool) -> (usize, String) {
    let Some(letter) = text[1..].chars().next() else { return (1, text.into()) };
    let unit = |at: usize| u16::from_str_radix(text.get(at..at + 6)?.strip_prefix(r"\u")?, 16).ok();
    if let (Some(high @ 0xD800..0xDC00), Some(low)) = (unit(0), unit(6)) {
        return (12, String::from_utf16(&[high, low]).unwrap_or_else(|_| text[..12].into()));
    }
    let written = match letter {
        'd' => "[0-9]",
        'D' => "[^0-9]",
        'w' => "[0-9a-zA-Z_]",
        'W' => "[^0-9a-zA-Z_]",
        // In brackets of its own, it cannot be taken for the start of a range.
        's' => r"[\s]",
        'S' => r"[\S]",
        'b' if in_class => r"\x08",
        '0' => r"\x00",
        'Z' => r"\z",
        '/' | '<' | '>' => &text[1..2],
        'p' | 'P' | 'u' | 'x' if text[2..].starts_with('{') => return (3, text[..3].into()),
        _ => &text[..1 + letter.len_utf8()],
    };
    (1 + letter.len_utf8(), written.into())
}
