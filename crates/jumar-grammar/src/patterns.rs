//! Limits on regular expressions, and on the rules that add up to one.
//!
//! The library counts its work between the steps of a match, but one step can cost the square of
//! an expression's operators. So an expression is measured before the library sees it.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use regex::Regex;
use regex_syntax::ast::{self, Ast, ClassPerlKind, ClassSetItem, Flag};

use crate::Error;

const MAX_OPERATORS: usize = 1024;
const MAX_BYTES: usize = 128 << 10;
/// The compiler recurses along a chain of rules.
const MAX_RULES: usize = 2048;
/// The weight of each byte of an expression, and of a class such as `\p{L}` with hundreds of ranges.
const BYTE_WEIGHT: usize = 3;
const UNICODE_CLASS_WEIGHT: usize = 1536;
/// To ignore case, a class is searched one character at a time. This many weigh a byte.
const FOLDED_A_BYTE: usize = 48;
/// A class is sorted again for each item that is added to it. This many comparisons weigh a byte.
const COMPARED_A_BYTE: usize = 512;
/// A row of the parser's chart is searched for each new item. This many comparisons weigh a byte.
const ITEMS_COMPARED_A_BYTE: usize = 32;
/// A counted repetition in a rule becomes dozens of rules for each digit of its counts.
const DIGIT_WEIGHT: usize = 576;

static LARK_WORD: LazyLock<Regex> = LazyLock::new(|| {
    regex(r#"(?:#|//)[^\n]*|"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/[imslux]*|%?[\w-]+|\n|\S"#)
});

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
            operators: operators.matches(['?', '*', '+', '{', '(', '~']).count()
                - operators.matches("(?").count(),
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

    /// The weight of the costliest step that a match could take.
    fn step_weight(self) -> Result<usize, Error> {
        self.fits().then(|| self.operators.pow(2) * 2 / 5).ok_or_else(|| {
            Error::new(format!(
                "a regular expression in it is over the limit of {MAX_OPERATORS} groups and \
                 repetitions, or of {} KiB",
                MAX_BYTES >> 10
            ))
        })
    }
}

/// What it costs to compile a regular expression, in the units of a schema's weight.
pub fn regex_weight(text: &str) -> Result<usize, Error> {
    let step = step_weight(text)?;
    let tree = ast::parse::Parser::new().parse(text).map_err(|error| Error::new(error.kind()))?;
    let Ok(classes) = ast::visit(&tree, Classes::default());
    Ok(BYTE_WEIGHT * text.len() + classes + step)
}

/// The part of that which is paid only once, however often the expression occurs.
pub fn step_weight(text: &str) -> Result<usize, Error> {
    Size::of(&format!("/{text}/")).step_weight()
}

/// Adds up the weight of an expression's classes, which are built before any limit is looked at.
#[derive(Default)]
struct Classes {
    weight: usize,
    items: usize,
    characters: usize,
    ignores_case: bool,
}

impl Classes {
    const ALL_CHARACTERS: usize = char::MAX as usize;

    fn perl(&mut self, class: &ast::ClassPerl) {
        self.weight += match class.kind {
            ClassPerlKind::Word => UNICODE_CLASS_WEIGHT,
            ClassPerlKind::Digit => UNICODE_CLASS_WEIGHT / 16,
            ClassPerlKind::Space => 2,
        };
    }

    fn unicode(&mut self) {
        self.weight += UNICODE_CLASS_WEIGHT;
        self.characters += Self::ALL_CHARACTERS;
    }

    fn flags(&mut self, flags: Option<&ast::Flags>) {
        self.ignores_case |= flags.and_then(|it| it.flag_state(Flag::CaseInsensitive)).is_some();
    }
}

impl ast::Visitor for Classes {
    type Output = usize;
    type Err = std::convert::Infallible;

    fn visit_pre(&mut self, node: &Ast) -> Result<(), Self::Err> {
        match node {
            Ast::Flags(set) => self.flags(Some(&set.flags)),
            Ast::Group(group) => self.flags(group.flags()),
            Ast::ClassPerl(class) => self.perl(class),
            Ast::ClassUnicode(_) => self.unicode(),
            _ => {}
        }
        Ok(())
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), Self::Err> {
        self.items += 1;
        match item {
            ClassSetItem::Range(range) => {
                self.characters += range.end.c as usize - range.start.c as usize;
            }
            ClassSetItem::Perl(class) => {
                self.perl(class);
                let is_narrow = class.kind == ClassPerlKind::Space && !class.negated;
                self.characters += if is_narrow { 0 } else { Self::ALL_CHARACTERS };
            }
            ClassSetItem::Unicode(_) => self.unicode(),
            ClassSetItem::Ascii(class) if class.negated => self.characters += Self::ALL_CHARACTERS,
            ClassSetItem::Bracketed(class) if class.negated => {
                self.characters += Self::ALL_CHARACTERS;
            }
            _ => {}
        }
        Ok(())
    }

    fn finish(self) -> Result<usize, Self::Err> {
        let folded = if self.ignores_case { self.characters } else { 0 };
        Ok(self.weight + folded / FOLDED_A_BYTE + self.items.pow(2) / COMPARED_A_BYTE)
    }
}

/// Checks a grammar against the limits, and gives its weight.
pub fn lark_weight(text: &str) -> Result<usize, Error> {
    let words: Vec<_> = LARK_WORD.find_iter(text).map(|word| word.as_str()).collect();
    // These embed other languages, and so would get past the checks on those.
    let directives = ["%json", "%lark", "%llguidance", "%regex"];
    if let Some(directive) = directives.iter().find(|directive| text.contains(*directive)) {
        return Err(Error::new(format!("{directive} is not supported")));
    }
    let patterns = words.iter().filter(|word| word.starts_with('/') && !is_comment(word));
    let (mut weight, mut pattern_bytes) = (0, 0);
    for pattern in patterns {
        pattern_bytes += pattern.len();
        weight += match pattern[1..].rsplit_once('/') {
            Some((body, "")) => regex_weight(body)?,
            Some((body, flags)) => regex_weight(&format!("(?{flags}){body}"))?,
            None => 0,
        };
    }

    let begins = |word: &str| word.starts_with(|c: char| c.is_alphabetic() || "_%?!".contains(c));
    let lines = words.chunk_by(|&before, &word| !(before == "\n" && begins(word)));
    let rules: Vec<Rule> = lines.map(|line| (line[0], &line[1..])).collect();
    if rules.len() > MAX_RULES {
        return Err(Error::new(format!("it has over {MAX_RULES} rules")));
    }
    let is_terminal = |name: &str| {
        name == "%ignore" || name.trim_start_matches('_').starts_with(char::is_uppercase)
    };
    let parsed = rules.iter().filter(|(name, _)| !is_terminal(name)).flat_map(|(_, body)| *body);
    let is_item = |word: &&str| !["\n", "|", ":"].contains(word) && !is_comment(word);
    let items: Vec<_> = parsed.copied().filter(is_item).collect();
    weight += items.len().pow(2) / ITEMS_COMPARED_A_BYTE;
    let counts = items.iter().filter(|word| word.starts_with(|c: char| c.is_ascii_digit()));
    weight += DIGIT_WEIGHT * counts.map(|count| count.len()).sum::<usize>();

    let used: HashSet<_> = items.into_iter().chain(["%ignore"]).collect();
    for (&(name, _), size) in rules.iter().zip(written_out(&rules)) {
        if let Some(size) = size.filter(|_| is_terminal(name)) {
            let step = size.step_weight()?;
            weight += if used.contains(name) { step } else { 0 };
        }
    }
    Ok(weight + BYTE_WEIGHT * (text.len() - pattern_bytes))
}

fn is_comment(word: &str) -> bool {
    word.starts_with('#') || word.starts_with("//")
}

/// The size of each rule with those that it uses written out, or `None` if it leads to recursion.
pub fn written_out(rules: &[Rule]) -> Vec<Option<Size>> {
    let places: HashMap<&str, usize> = rules.iter().map(|&(name, _)| name).zip(0..).collect();
    let mut sizes = vec![Size::default(); rules.len()];
    let (mut users, mut unsettled) = (vec![Vec::new(); rules.len()], vec![0; rules.len()]);
    for (place, (_, body)) in rules.iter().enumerate() {
        for word in body.iter().filter(|word| !is_comment(word)) {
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
