//! GBNF, the notation of llama.cpp and of vLLM's default backend, rewritten in Lark.
//!
//! Lark has two levels. A rule that does not recurse becomes a terminal, which is matched as a
//! regular expression and costs far less for each token.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use regex::Regex;

use crate::Error;

static RULE_START: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?m)^\s*[\w-]+\s*::="));
static WORD: LazyLock<Regex> = LazyLock::new(|| {
    let literal = r#""(?:\\.|[^"\\])*""#;
    let class = r"\[(?:\\.|[^\]\\])+\]";
    pattern(&format!(r"(?s)#[^\n]*|::=|[A-Za-z_][\w-]*|{literal}|{class}|\{{[\d, ]+\}}|\S"))
});

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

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

    let regular = regular_rules(&rules);
    let mut names = HashMap::new();
    for (place, &(name, _)) in rules.iter().enumerate() {
        let kind = if regular.contains(name) { "RULE" } else { "rule" };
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

/// Those that lead to no recursion.
fn regular_rules<'a>(rules: &[(&'a str, &[&'a str])]) -> HashSet<&'a str> {
    let mut users: HashMap<&str, Vec<usize>> = HashMap::new();
    let mut unsettled = vec![0; rules.len()];
    for (place, (_, body)) in rules.iter().enumerate() {
        for name in body.iter().filter(|word| is_name(word)) {
            users.entry(name).or_default().push(place);
            unsettled[place] += 1;
        }
    }
    let mut ready: Vec<_> = (0..rules.len()).filter(|&place| unsettled[place] == 0).collect();
    let mut regular = HashSet::new();
    while let Some((name, _)) = ready.pop().map(|place| rules[place]) {
        regular.insert(name);
        for user in users.remove(name).unwrap_or_default() {
            unsettled[user] -= 1;
            ready.extend((unsettled[user] == 0).then_some(user));
        }
    }
    regular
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
        b"." => "/(?s:.)/".into(),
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
            (_, c) if c.is_alphanumeric() => out.push(c),
            (_, c) => out += &format!(r"\x{{{:x}}}", u32::from(c)),
        }
    }
    out
}
