//! GBNF, the notation of llama.cpp and of vLLM's default backend, rewritten in Lark.
//!
//! Lark has two levels. A rule that does not recurse becomes, if it is small enough, a terminal:
//! that is matched as a regular expression, which costs far less for each token.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

use crate::Error;
use crate::patterns::{Size, regex, written_out};

static RULE_START: LazyLock<Regex> = LazyLock::new(|| regex(r"(?m)^\s*[\w-]+\s*::="));
static WORD: LazyLock<Regex> = LazyLock::new(|| {
    let literal = r#""(?:\\.|[^"\\])*""#;
    let class = r"\[(?:\\.|[^\]\\])+\]";
    regex(&format!(r"(?s)#[^\n]*|::=|[A-Za-z_][\w-]*|{literal}|{class}|\{{[\d, ]+\}}|\S"))
});

pub fn is_gbnf(text: &str) -> bool {
    RULE_START.is_match(text)
}

pub fn to_lark(text: &str) -> Result<String, Error> {
    let words = WORD.find_iter(text).map(|word| word.as_str());
    let words: Vec<_> = words.filter(|word| !word.starts_with('#')).collect();
    let starts: Vec<_> = (0..words.len()).filter(|&at| words.get(at + 1) == Some(&"::=")).collect();
    if starts.first() != Some(&0) {
        return Err(Error::new("it must begin with a rule, such as `root ::= ...`"));
    }
    let ends = starts.iter().skip(1).copied().chain([words.len()]);
    let mut rules = Vec::new();
    for (&start, end) in starts.iter().zip(ends) {
        let body = words.get(start + 2..end).ok_or_else(|| Error::new("a rule has no name"))?;
        rules.push((words[start], body));
    }

    let sizes = written_out(&rules);
    let mut names = HashMap::new();
    for (place, &(name, _)) in rules.iter().enumerate() {
        let kind = if sizes[place].is_some_and(Size::fits) { "RULE" } else { "rule" };
        if names.insert(name, format!("{kind}_{place}")).is_some() {
            return Err(Error::new(format!("the rule `{name}` is defined twice")));
        }
    }
    let mut lark = format!("start: {}\n", rewrite("root", &names)?);
    for (name, body) in rules {
        let body: Result<Vec<_>, _> = body.iter().map(|word| rewrite(word, &names)).collect();
        lark += &format!("{}: {}\n", names[name], body?.join(" "));
    }
    Ok(lark)
}

fn is_name(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
}

fn rewrite(word: &str, names: &HashMap<&str, String>) -> Result<String, Error> {
    let inside = || &word[1..word.len() - 1];
    Ok(match word.as_bytes() {
        _ if is_name(word) => {
            let missing = || Error::new(format!("the rule `{word}` is not defined"));
            names.get(word).ok_or_else(missing)?.clone()
        }
        br#""""# | b"(" | b")" | b"|" | b"*" | b"+" | b"?" | [b'{', _, ..] => word.into(),
        b"." => "/./s".into(),
        [b'"', _, ..] => format!("/{}/", characters(inside(), |_| false)),
        [b'[', b'^', _, ..] => format!("/[^{}]/", characters(&inside()[1..], |c| c == '-')),
        [b'[', _, ..] => format!("/[{}]/", characters(inside(), |c| c == '-')),
        _ => return Err(Error::new(format!("`{word}` is out of place, or is never closed"))),
    })
}

/// The characters of a string or a class, with none that means anything in a regular expression
/// but those that are `kept`. Both notations have the same escapes for controls and code points.
fn characters(text: &str, kept: impl Fn(char) -> bool) -> String {
    let (mut out, mut characters) = (String::new(), text.chars());
    while let Some(first) = characters.next() {
        let escaped = if first == '\\' { characters.next() } else { None };
        match (escaped, escaped.unwrap_or(first)) {
            (Some('n' | 'r' | 't' | 'x' | 'u' | 'U'), c) => out.extend(['\\', c]),
            (None, c) if kept(c) => out.push(c),
            (_, c) if c.is_alphanumeric() || !c.is_ascii() => out.push(c),
            (_, c) => out += &format!(r"\x{:02x}", u32::from(c)),
        }
    }
    out
}
