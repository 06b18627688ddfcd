//! Limits on regular expressions, and on the rules that add up to one.
//!
//! The library counts its work between the steps of a match, but one step can cost the square of
//! an expression's operators. So an expression is measured before the library sees it.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

use crate::Error;

const MAX_OPERATORS: usize = 1024;
const MAX_BYTES: usize = 128 << 10;
/// The compiler recurses along a chain of rules.
const MAX_RULES: usize = 2048;

static LARK_WORD: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"(?:#|//)[^\n]*|"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/|%?[\w-]+|\n|\S"#));

pub fn regex(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

/// A rule's name, and the words of its body.
pub type Rule<'a> = (&'a str, &'a [&'a str]);

#[derive(Clone, Copy, Default)]
pub struct Size {
    operators: usize,
    bytes: usize,
}

impl Size {
    fn of(word: &str) -> Self {
        let operators = if word.starts_with('"') { "" } else { word };
        Self {
            operators: operators.matches(['?', '*', '+', '{', '(', '~']).count(),
            bytes: word.len(),
        }
    }

    fn add(&mut self, more: Self) {
        self.operators = self.operators.saturating_add(more.operators);
        self.bytes = self.bytes.saturating_add(more.bytes);
    }

    pub fn fits(self) -> bool {
        self.operators <= MAX_OPERATORS && self.bytes <= MAX_BYTES
    }

    fn check(self) -> Result<(), Error> {
        self.fits().then_some(()).ok_or_else(|| {
            Error::new(format!(
                "a regular expression in it is over the limit of {MAX_OPERATORS} groups and \
                 repetitions, or of {} KiB",
                MAX_BYTES >> 10
            ))
        })
    }
}

pub fn check_regex(text: &str) -> Result<(), Error> {
    Size::of(&format!("/{text}/")).check()
}

pub fn check_lark(text: &str) -> Result<(), Error> {
    let words: Vec<_> = LARK_WORD.find_iter(text).map(|word| word.as_str()).collect();
    // These embed other languages, and so would get past the checks on those.
    let directives = ["%json", "%lark", "%llguidance", "%regex"];
    if let Some(directive) = directives.iter().find(|directive| text.contains(*directive)) {
        return Err(Error::new(format!("{directive} is not supported")));
    }
    let patterns = words.iter().filter(|word| word.starts_with('/') && !word.starts_with("//"));
    patterns.map(|word| Size::of(word)).try_for_each(Size::check)?;

    let begins = |word: &str| word.starts_with(|c: char| c.is_alphabetic() || "_%?!".contains(c));
    let lines = words.chunk_by(|&before, &word| !(before == "\n" && begins(word)));
    let rules: Vec<Rule> = lines.map(|line| (line[0], &line[1..])).collect();
    if rules.len() > MAX_RULES {
        return Err(Error::new(format!("it has over {MAX_RULES} rules")));
    }
    let is_terminal = |name: &str| {
        name == "%ignore" || name.trim_start_matches('_').starts_with(char::is_uppercase)
    };
    let terminals =
        rules.iter().zip(written_out(&rules)).filter(|((name, _), _)| is_terminal(name));
    terminals.filter_map(|(_, size)| size).try_for_each(Size::check)
}

/// The size of each rule with those that it uses written out, or `None` if it leads to recursion.
pub fn written_out(rules: &[Rule]) -> Vec<Option<Size>> {
    let places: HashMap<&str, usize> = rules.iter().map(|&(name, _)| name).zip(0..).collect();
    let mut sizes = vec![Size::default(); rules.len()];
    let (mut users, mut unsettled) = (vec![Vec::new(); rules.len()], vec![0; rules.len()]);
    for (place, (_, body)) in rules.iter().enumerate() {
        for word in body.iter().filter(|word| !word.starts_with('#') && !word.starts_with("//")) {
            let Some(&used) = places.get(word) else {
                sizes[place].add(Size::of(word));
                continue;
            };
            // A use of a rule is a group around its body.
            sizes[place].add(Size::of("()"));
            users[used].push(place);
            unsettled[place] += 1;
        }
    }
    let mut ready: Vec<_> = (0..rules.len()).filter(|&place| unsettled[place] == 0).collect();
    while let Some(place) = ready.pop() {
        let size = sizes[place];
        for &user in &users[place] {
            sizes[user].add(size);
            unsettled[user] -= 1;
            ready.extend((unsettled[user] == 0).then_some(user));
        }
    }
    sizes.into_iter().zip(unsettled).map(|(size, left)| (left == 0).then_some(size)).collect()
}
