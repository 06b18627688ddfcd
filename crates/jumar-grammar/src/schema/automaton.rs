//! One plain pattern for what takes look-ahead, or several patterns, to say.
//!
//! Derivatives of the patterns give a finite automaton. That is made as small as it can be, and
//! then its states are removed one by one until a single edge spells out the whole language.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use llguidance::derivre::ExprRef;
use llguidance::derivre::raw::{DerivCache, ExprSet};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};

use super::Work;
use crate::Error;

/// The names of the groups that stand for `(?=...)` and `(?!...)` begin with these.
pub const AHEAD: &str = "ahead";
pub const NOT_AHEAD: &str = "not_ahead";
/// A pattern that no string matches.
pub const NOTHING: &str = "[a&&b]";

const MAX_LETTERS: usize = 256;
const MAX_STATES: usize = 512;
/// Of a pattern that is read or written.
pub const MAX_PATTERN_BYTES: usize = 16 << 10;

/// The pattern of the strings in which each of `all` is found, and none of `none`.
pub fn pattern(all: &[Hir], none: &[Hir], work: &mut Work) -> Result<String, Error> {
    let letters = alphabet(all.iter().chain(none), work)?;
    let mut expressions = Expressions { letters: &letters, set: ExprSet::new(MAX_LETTERS) };
    let mut conditions = Vec::new();
    for (place, hir) in all.iter().chain(none).enumerate() {
        let found = expressions.search(hir)?;
        conditions.push(if place < all.len() { found } else { expressions.set.mk_not(found) });
    }
    let start = expressions.set.mk_and(&mut conditions);
    let states = explore(&mut expressions.set, start, letters.len(), work)?;
    spell(&minimize(&states, work)?, &letters, work)
}

/// If `hir` is a look-ahead: whether it wants a match, and of what.
pub fn look_ahead(hir: &Hir) -> Option<(bool, &Hir)> {
    let HirKind::Capture(group) = hir.kind() else { return None };
    Some((group.name.as_ref()?.starts_with(AHEAD), &group.sub))
}

fn too_complex() -> Error {
    Error::new("its look-aheads or combined patterns are too complex to enforce")
}

/// The classes that a literal or a class matches, one after the other.
fn classes(hir: &Hir) -> Vec<ClassUnicode> {
    let only = |c| ClassUnicode::new([ClassUnicodeRange::new(c, c)]);
    match hir.kind() {
        HirKind::Literal(text) => String::from_utf8_lossy(&text.0).chars().map(only).collect(),
        HirKind::Class(Class::Unicode(class)) => vec![class.clone()],
        HirKind::Class(Class::Bytes(class)) => class.to_unicode_class().into_iter().collect(),
        _ => Vec::new(),
    }
}

/// Divides all characters into letters: classes whose members no pattern tells apart.
fn alphabet<'a>(
    patterns: impl Iterator<Item = &'a Hir>,
    work: &mut Work,
) -> Result<Vec<ClassUnicode>, Error> {
    let (mut pending, mut distinct) = (Vec::from_iter(patterns), BTreeSet::new());
    while let Some(hir) = pending.pop() {
        pending.extend(hir.kind().subs());
        distinct.extend(classes(hir).iter().map(|class| class.ranges().to_vec()));
    }
    let mut letters = vec![ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)])];
    for class in distinct.into_iter().map(ClassUnicode::new) {
        work.spend(letters.iter().map(|it| it.ranges().len() + class.ranges().len()).sum())?;
        let halves = letters.into_iter().flat_map(|mut outside| {
            let mut inside = outside.clone();
            inside.intersect(&class);
            outside.difference(&class);
            [inside, outside]
        });
        letters = halves.filter(|half| !half.ranges().is_empty()).collect();
        if letters.len() > MAX_LETTERS {
            return Err(too_complex());
        }
    }
    Ok(letters)
}

/// Expressions with intersection and complement, in which each letter is one byte.
struct Expressions<'a> {
    letters: &'a [ClassUnicode],
    set: ExprSet,
}

impl Expressions<'_> {
    fn search(&mut self, hir: &Hir) -> Result<ExprRef, Error> {
        let first = self.followed(hir, ExprRef::ANY_BYTE_STRING, true)?;
        let later = self.followed(hir, ExprRef::ANY_BYTE_STRING, false)?;
        let later = self.set.mk_concat(ExprRef::NON_EMPTY_BYTE_STRING, later);
        Ok(self.set.mk_or(&mut vec![first, later]))
    }

    /// `hir` and then `rest`, which is all that remains of the string and so all that it can see.
    fn followed(&mut self, hir: &Hir, rest: ExprRef, at_start: bool) -> Result<ExprRef, Error> {
        if let Some((is_wanted, sub)) = look_ahead(hir) {
            let found = self.followed(sub, ExprRef::ANY_BYTE_STRING, at_start)?;
            let condition = if is_wanted { found } else { self.set.mk_not(found) };
            return Ok(self.set.mk_and(&mut vec![condition, rest]));
        }
        Ok(match hir.kind() {
            HirKind::Empty => rest,
            HirKind::Look(Look::Start) if at_start => rest,
            HirKind::Look(Look::End) if self.set.is_nullable(rest) => ExprRef::EMPTY_STRING,
            HirKind::Look(_) => ExprRef::NO_MATCH,
            HirKind::Literal(_) | HirKind::Class(_) => {
                classes(hir).iter().rfold(rest, |rest, class| {
                    let first = self.class(class);
                    self.set.mk_concat(first, rest)
                })
            }
            HirKind::Capture(group) => self.followed(&group.sub, rest, at_start)?,
            HirKind::Concat(parts) => {
                let is_flat = |part: &&Hir| {
                    look_ahead(part).is_some() || matches!(part.kind(), HirKind::Look(_))
                };
                let flat = parts.iter().take_while(is_flat).count();
                parts.iter().enumerate().try_rfold(rest, |rest, (place, part)| {
                    self.followed(part, rest, at_start && place <= flat)
                })?
            }
            HirKind::Alternation(cases) => {
                let cases = cases.iter().map(|case| self.followed(case, rest, at_start));
                let mut cases = cases.collect::<Result<_, _>>()?;
                self.set.mk_or(&mut cases)
            }
            HirKind::Repetition(repeated) if (repeated.min, repeated.max) == (0, Some(1)) => {
                let present = self.followed(&repeated.sub, rest, at_start)?;
                self.set.mk_or(&mut vec![present, rest])
            }
            HirKind::Repetition(repeated) if looks(&repeated.sub) => {
                return Err(Error::new("a look-ahead or an anchor in it is repeated"));
            }
            HirKind::Repetition(repeated) => {
                let once = self.followed(&repeated.sub, ExprRef::EMPTY_STRING, false)?;
                let all = self.set.mk_repeat(once, repeated.min, repeated.max.unwrap_or(u32::MAX));
                self.set.mk_concat(all, rest)
            }
        })
    }

    fn class(&mut self, class: &ClassUnicode) -> ExprRef {
        let mut bits = [0; MAX_LETTERS / 32];
        for (place, letter) in self.letters.iter().enumerate() {
            let member = letter.ranges()[0].start();
            let range = class.ranges().partition_point(|range| range.end() < member);
            let is_within = class.ranges().get(range).is_some_and(|it| it.start() <= member);
            bits[place / 32] |= u32::from(is_within) << (place % 32);
        }
        self.set.mk_byte_set(&bits)
    }
}

fn looks(hir: &Hir) -> bool {
    look_ahead(hir).is_some()
        || matches!(hir.kind(), HirKind::Look(_))
        || hir.kind().subs().iter().any(looks)
}

/// A state of an automaton, which starts at its first.
#[derive(Clone, PartialEq, Eq, Hash)]
struct State {
    accepts: bool,
    /// For each letter, the state that it leads to.
    next: Vec<usize>,
}

fn explore(
    set: &mut ExprSet,
    start: ExprRef,
    letters: usize,
    work: &mut Work,
) -> Result<Vec<State>, Error> {
    let (mut derivatives, mut states) = (DerivCache::new(), Vec::new());
    let (mut found, mut places) = (vec![start], HashMap::from([(start, 0)]));
    while let Some(&expression) = found.get(states.len()) {
        let mut next = Vec::new();
        for letter in 0..letters {
            let before = set.cost();
            let derivative = derivatives.derivative(set, expression, letter as u8);
            work.spend(1 + (set.cost() - before) as usize)?;
            next.push(*places.entry(derivative).or_insert_with(|| {
                found.push(derivative);
                found.len() - 1
            }));
        }
        states.push(State { accepts: set.is_nullable(expression), next });
        if found.len() > MAX_STATES {
            return Err(too_complex());
        }
    }
    Ok(states)
}

/// Moore's algorithm: begins with one group of states, and divides groups until none changes.
fn minimize(states: &[State], work: &mut Work) -> Result<Vec<State>, Error> {
    let mut groups = vec![0; states.len()];
    loop {
        work.spend(states.len() * (2 + states[0].next.len() / 8))?;
        let (mut merged, mut places) = (Vec::new(), HashMap::new());
        let regroup = |state: &State| {
            let next = state.next.iter().map(|&next| groups[next]).collect();
            *places.entry(State { next, ..*state }).or_insert_with_key(|state| {
                merged.push(state.clone());
                merged.len() - 1
            })
        };
        let finer: Vec<_> = states.iter().map(regroup).collect();
        if finer == groups {
            return Ok(merged);
        }
        groups = finer;
    }
}

/// The pattern on each edge, by the states that it leads from and to.
type Edges = BTreeMap<(usize, usize), String>;

fn spell(states: &[State], letters: &[ClassUnicode], work: &mut Work) -> Result<String, Error> {
    let (entry, exit) = (states.len(), states.len() + 1);
    let mut edges = Edges::from([((entry, 0), String::new())]);
    for (from, state) in states.iter().enumerate() {
        let mut classes = BTreeMap::new();
        for (&to, letter) in state.next.iter().zip(letters) {
            classes.entry(to).or_insert_with(ClassUnicode::empty).union(letter);
        }
        for (to, class) in classes {
            let text = Hir::class(Class::Unicode(class)).to_string();
            work.spend(text.len())?;
            edges.insert((from, to), text);
        }
        edges.extend(state.accepts.then(|| ((from, exit), String::new())));
    }
    let mut left: BTreeSet<_> = (0..states.len()).collect();
    while let Some(state) = cheapest(&left, &edges, exit) {
        work.spend(edges.len())?;
        left.remove(&state);
        remove(state, &mut edges, work)?;
    }
    Ok(edges.get(&(entry, exit)).map_or(NOTHING.into(), |whole| format!("^{whole}$")))
}

/// The state whose removal writes the least.
fn cheapest(states: &BTreeSet<usize>, edges: &Edges, last: usize) -> Option<usize> {
    // The number and the length of each state's edges.
    let (mut arriving, mut leaving) = (vec![(0, 0); last + 1], vec![(0, 0); last + 1]);
    for (&(from, to), text) in edges.iter().filter(|((from, to), _)| from != to) {
        for (count, length) in [&mut leaving[from], &mut arriving[to]] {
            (*count, *length) = (*count + 1, *length + text.len());
        }
    }
    states.iter().copied().min_by_key(|&state| {
        let ((ins, in_length), (outs, out_length)) = (arriving[state], leaving[state]);
        (in_length * outs + out_length * ins).saturating_sub(in_length + out_length)
    })
}

/// Replaces each way through `state` by an edge that goes around it.
fn remove(state: usize, edges: &mut Edges, work: &mut Work) -> Result<(), Error> {
    let stay = edges.remove(&(state, state)).map_or(String::new(), |text| format!("({text})*"));
    let leaving: Vec<_> = edges.extract_if(.., |&(from, _), _| from == state).collect();
    for ((from, _), before) in Vec::from_iter(edges.extract_if(.., |&(_, to), _| to == state)) {
        for &((_, to), ref after) in &leaving {
            let text = match edges.get(&(from, to)) {
                Some(other) => format!("({other}|{before}{stay}{after})"),
                None => format!("{before}{stay}{after}"),
            };
            if text.len() > MAX_PATTERN_BYTES {
                return Err(too_complex());
            }
            work.spend(1 + text.len() / 4)?;
            edges.insert((from, to), text);
        }
    }
    Ok(())
}
