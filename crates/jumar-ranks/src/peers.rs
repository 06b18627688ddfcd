//! Collectives, and agreement on how a step has ended.
//!
//! The ranks of a group talk in *rounds*, in which each sends one message to every other and reads
//! one from each. A rank that is done with a step, for better or worse, sends its verdict to all
//! ranks. So if it has failed, the others meet that verdict where they expected data, and give up
//! too. Each then reads all others up to their verdicts. Nobody is left waiting, and nothing unread.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice;
use jumar_graph::{Axis, Collective, Error, Mesh, Result, Share, Workers};
use serde::{Deserialize, Serialize};

use crate::link::{Link, PIECE, Tag};
use crate::threads::boards::{self, Board};
use crate::wire::Audience;

/// One rank's view of the others.
pub struct Peers {
    rank: usize,
    ranks: usize,
    mesh: Cell<Mesh>,
    audience: Cell<Audience>,
    rounds: RefCell<Rounds>,
    /// The sum of the terms that come before this rank's, or its columns packed for sending.
    scratch: RefCell<Vec<f32>>,
    /// One for each rank, if all are in this process.
    boards: Option<Arc<[Board]>>,
}

/// One of a rank's groups.
struct Group<'a> {
    peers: &'a Peers,
    axis: Axis,
    /// This rank's number in the group, and the group's size.
    rank: usize,
    ranks: usize,
}

struct Rounds {
    link: Box<dyn Link>,
    /// Those of the current round, each with its number in the group and among all ranks.
    others: Vec<(usize, usize)>,
    /// The verdicts that have come in the current step. A rank that did not fail has `None`.
    verdicts: BTreeMap<usize, Option<Failure>>,
    /// The first rank that ended the current step without joining a round.
    cut: Option<usize>,
    /// Why no step can run again.
    lost: Option<Error>,
}

/// The verdict of a rank that has failed.
#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub error: Error,
    /// Its device is lost.
    pub for_good: bool,
}

impl Peers {
    pub fn new(rank: usize, ranks: usize, link: impl Link + 'static) -> Self {
        let (others, verdicts, cut, lost) = Default::default();
        let rounds = RefCell::new(Rounds { link: Box::new(link), others, verdicts, cut, lost });
        let (mesh, audience) = (Cell::new(Mesh::tensor(ranks)), Cell::new(Audience::All));
        Self { rank, ranks, mesh, audience, rounds, scratch: RefCell::default(), boards: None }
    }

    /// The same, where all ranks have these `boards` for their long sums.
    pub fn with_boards(self, boards: Arc<[Board]>) -> Self {
        Self { boards: Some(boards), ..self }
    }

    /// All ranks must choose the same, before their first step. Until then they are one tensor group.
    pub fn arrange(&self, mesh: Mesh) {
        self.mesh.set(mesh);
    }

    /// All ranks must choose the same, before a step.
    pub fn gather_for(&self, audience: Audience) {
        self.audience.set(audience);
    }

    /// How many there are in all.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// Why the ranks can no longer work together.
    pub fn lost(&self) -> Option<Error> {
        let rounds = self.rounds.borrow();
        rounds.lost.clone().or_else(|| rounds.link.lost())
    }

    /// Sends a message of any length to each of `ranks`.
    pub fn tell(&self, ranks: Range<usize>, words: &[u32]) -> Result<()> {
        self.rounds.borrow_mut().with_link(|link| {
            let pieces = words.len().div_ceil(PIECE).max(1);
            for index in 0..pieces {
                let tag = if index + 1 < pieces { Tag::More } else { Tag::Last };
                let piece = &words[piece(index, words.len())];
                ranks.clone().try_for_each(|to| link.send(to, tag, piece))?;
            }
            link.flush()
        })
    }

    /// Sends it to all but rank 0.
    pub fn tell_followers(&self, words: &[u32]) -> Result<()> {
        self.tell(1..self.ranks, words)
    }

    /// Waits for such a message.
    pub fn hear(&self, from: usize, words: &mut Vec<u32>) -> Result<()> {
        words.clear();
        self.rounds.borrow_mut().with_link(|link| {
            let mut latest = Tag::More;
            while latest == Tag::More {
                link.receive(from, &mut |tag, piece| {
                    latest = tag;
                    words.extend(piece);
                })?;
            }
            if latest == Tag::Last { Ok(()) } else { Err(out_of_step(from)) }
        })
    }

    /// Ends a step that this rank has finished or failed in. Every rank gets the same result: the
    /// failure that came earliest in the step, and on the lowest rank.
    pub fn conclude(&self, own: Option<Failure>) -> Result<()> {
        let mut rounds = self.rounds.borrow_mut();
        // A rank that was cut short has no failure of its own.
        let mut early = rounds.cut.take();
        let own = own.filter(|_| early.is_none());
        let words = own.as_ref().map(Failure::encode).unwrap_or_default();
        rounds.among(self.rank, 0..self.ranks);
        rounds.post(Tag::Verdict, |_| &words)?;
        while rounds.verdicts.len() + 1 < self.ranks {
            rounds.read(|from, _| _ = early.get_or_insert(from))?;
        }
        let verdicts = std::mem::take(&mut rounds.verdicts).into_iter().chain([(self.rank, own)]);
        match rounds.cause(verdicts.filter_map(|(rank, failure)| Some((rank, failure?)))) {
            Some(cause) => Err(cause),
            None => early.map_or(Ok(()), |from| Err(out_of_step(from))),
        }
    }

    pub fn share(&self) -> Share {
        Share { rank: self.rank, mesh: self.mesh.get() }
    }

    fn group(&self, axis: Axis) -> Group<'_> {
        let (rank, ranks) = self.share().place(axis);
        Group { peers: self, axis, rank, ranks }
    }
}

impl Group<'_> {
    fn rounds(&self) -> RefMut<'_, Rounds> {
        let mut rounds = self.peers.rounds.borrow_mut();
        rounds.among(self.peers.rank, self.peers.share().members(self.axis));
        rounds
    }

    /// Two ranks swap their terms in one round, since `a + b` is `b + a` to the bit.
    fn add_pair(&self, rounds: &mut Rounds, values: &mut [f32]) -> Result<()> {
        rounds.offer(|_| values)?;
        rounds.take(|_, theirs| add(values, theirs))
    }

    /// Each rank sums one part, and then hands it out. That takes two rounds, but a rank sends
    /// less than twice its values however many ranks there are.
    fn add_by_parts(&self, rounds: &mut Rounds, values: &mut [f32]) -> Result<()> {
        let (len, earlier) = (values.len(), &mut *self.peers.scratch.borrow_mut());
        let part = |rank: usize| rank * len / self.ranks..(rank + 1) * len / self.ranks;
        rounds.offer(|to| &values[part(to)])?;
        let own = &mut values[part(self.rank)];
        rounds.take(|from, theirs| {
            let fits = match from {
                _ if from > self.rank => add(own, theirs),
                0 => {
                    theirs.clone_into(earlier);
                    true
                }
                _ => add(earlier, theirs),
            };
            fits && (from + 1 != self.rank || add(own, earlier))
        })?;
        rounds.offer(|_| &values[part(self.rank)])?;
        rounds.take(|from, theirs| copy(&mut values[part(from)], theirs))
    }

    /// The columns of every rank, given those of this one.
    fn columns(&self, rounds: &mut Rounds, own: Range<usize>) -> Result<Vec<Range<usize>>> {
        let bounds = [own.start as u32, own.end as u32];
        let mut columns = vec![own; self.ranks];
        rounds.offer(|_| cast_slice(&bounds))?;
        rounds.take(|from, theirs| {
            let &[start, end] = cast_slice::<_, u32>(theirs) else { return false };
            columns[from] = start as usize..end as usize;
            true
        })?;
        Ok(columns)
    }
}

impl fmt::Debug for Peers {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank, self.ranks)
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?}, along {:?}", self.peers, self.axis)
    }
}

impl Collective for Peers {
    fn along(&self, axis: Axis) -> Box<dyn Collective + '_> {
        Box::new(self.group(axis))
    }

    fn place(&self) -> (usize, usize) {
        self.group(Axis::Tensor).place()
    }

    fn all_reduce(&self, values: &mut [f32]) -> Result<()> {
        self.group(Axis::Tensor).all_reduce(values)
    }

    fn all_reduce_into(&self, terms: &[f32], out: &mut [f32], workers: &mut Workers) -> Result<()> {
        let (group, len) = (self.group(Axis::Tensor), [terms.len() as u32]);
        let Some(all) = self.boards.as_ref().filter(|_| terms.len() > PIECE) else {
            return group.all_reduce_into(terms, out, workers);
        };
        let (own, rounds) = (&all[self.rank - group.rank..][..group.ranks], &mut *group.rounds());
        boards::add_up((own, group.rank), (terms, out), workers, || {
            rounds.offer(|_| cast_slice(&len))?;
            rounds.take(|_, theirs| cast_slice::<_, u32>(theirs) == len)
        })
    }

    fn all_gather(&self, rows: &mut [f32], width: usize, own: Range<usize>) -> Result<()> {
        self.group(Axis::Tensor).all_gather(rows, width, own)
    }

    fn all_to_all(&self, sent: &[&[f32]], received: &mut [&mut [f32]]) -> Result<()> {
        self.group(Axis::Tensor).all_to_all(sent, received)
    }
}

impl Collective for Group<'_> {
    fn along(&self, axis: Axis) -> Box<dyn Collective + '_> {
        self.peers.along(axis)
    }

    fn place(&self) -> (usize, usize) {
        (self.rank, self.ranks)
    }

    fn all_reduce(&self, values: &mut [f32]) -> Result<()> {
        let rounds = &mut *self.rounds();
        match self.ranks {
            1 => Ok(()),
            2 => values.chunks_mut(PIECE).try_for_each(|piece| self.add_pair(rounds, piece)),
            ranks => (values.chunks_mut(ranks * PIECE))
                .try_for_each(|pieces| self.add_by_parts(rounds, pieces)),
        }
    }

    fn all_gather(&self, rows: &mut [f32], width: usize, own: Range<usize>) -> Result<()> {
        let rounds = &mut *self.rounds();
        let columns = self.columns(rounds, own)?;
        if let Some(rank) = columns.iter().position(|columns| columns.end > width) {
            return Err(out_of_step(rank));
        }
        let wants = |rank: usize| rank == 0 || self.peers.audience.get() == Audience::All;
        // A round takes the same columns of as many rows as fit, or a piece of one wide row.
        let widest = columns.iter().map(Range::len).max().unwrap_or(0).max(1);
        let packed = &mut *self.peers.scratch.borrow_mut();
        for rows in rows.chunks_mut((PIECE / widest).max(1) * width.max(1)) {
            for index in 0..widest.div_ceil(PIECE) {
                let span = |rank: usize| {
                    let Range { start, end } = piece(index, columns[rank].len());
                    columns[rank].start + start..columns[rank].start + end
                };
                packed.clear();
                rows.chunks_exact(width).for_each(|row| packed.extend(&row[span(self.rank)]));
                rounds.offer(|to| if wants(to) { &packed[..] } else { &[] })?;
                rounds.take(|from, theirs| {
                    if !wants(self.rank) {
                        return theirs.is_empty();
                    }
                    let span = span(from);
                    let parts = theirs.chunks(span.len().max(1));
                    theirs.len() == rows.len() / width * span.len()
                        && (rows.chunks_exact_mut(width).zip(parts))
                            .all(|(row, part)| copy(&mut row[span.clone()], part))
                })?;
            }
        }
        Ok(())
    }

    /// Two ranks stay in the rounds for as long as either has something for the other.
    fn all_to_all(&self, sent: &[&[f32]], received: &mut [&mut [f32]]) -> Result<()> {
        let rounds = &mut *self.rounds();
        received[self.rank].copy_from_slice(sent[self.rank]);
        for index in 0.. {
            let is_left = |len: usize| index * PIECE < len;
            rounds.others.retain(|&(it, _)| is_left(sent[it].len().max(received[it].len())));
            if rounds.others.is_empty() {
                break;
            }
            rounds.offer(|to| &sent[to][piece(index, sent[to].len())])?;
            rounds.take(|from, theirs| {
                let span = piece(index, received[from].len());
                copy(&mut received[from][span], theirs)
            })?;
        }
        Ok(())
    }
}

impl Rounds {
    /// Chooses the ranks of the next rounds, of which this one is `own`.
    fn among(&mut self, own: usize, members: impl Iterator<Item = usize>) {
        self.others.clear();
        self.others.extend(members.enumerate().filter(|&(_, rank)| rank != own));
    }

    /// Uses the link unless it has failed, and remembers if it does.
    fn with_link(&mut self, work: impl FnOnce(&mut dyn Link) -> Result<()>) -> Result<()> {
        if self.lost.is_none() {
            self.lost = work(&mut *self.link).err();
        }
        self.lost.clone().map_or(Ok(()), Err)
    }

    /// The first half of a round.
    fn post<'a>(&mut self, tag: Tag, message: impl Fn(usize) -> &'a [u32]) -> Result<()> {
        for index in 0..self.others.len() {
            let (member, to) = self.others[index];
            self.with_link(|link| link.send(to, tag, message(member)))?;
        }
        Ok(())
    }

    /// The second half, which hears each rank that has not given its verdict. It lends all that is
    /// not a verdict to `data`, in rank order.
    fn read(&mut self, mut data: impl FnMut(usize, &[u32])) -> Result<()> {
        for index in 0..self.others.len() {
            let ((member, from), mut verdict) = (self.others[index], None);
            let mut sort = |tag, words: &[u32]| match tag {
                Tag::Verdict => verdict = Some((from, Failure::decode(words))),
                _ => data(member, words),
            };
            if !self.verdicts.contains_key(&from) {
                self.with_link(|link| link.receive(from, &mut sort))?;
            }
            self.verdicts.extend(verdict);
        }
        self.with_link(|link| link.flush())
    }

    /// Begins a round of a collective.
    fn offer<'a>(&mut self, values: impl Fn(usize) -> &'a [f32]) -> Result<()> {
        match self.cut {
            Some(from) => Err(out_of_step(from)),
            None => self.post(Tag::Data, |to| cast_slice(values(to))),
        }
    }

    /// Ends it. `accept` says whether a rank's values were of the right length.
    fn take(&mut self, mut accept: impl FnMut(usize, &[f32]) -> bool) -> Result<()> {
        let mut misfit = None;
        self.read(|from, words| {
            if !accept(from, cast_slice(words)) {
                misfit = Some(from);
            }
        })?;
        self.cut = self.verdicts.keys().next().copied();
        self.cut.or(misfit).map_or(Ok(()), |from| Err(out_of_step(from)))
    }

    /// The one error that stands for `failures`.
    fn cause(&mut self, failures: impl IntoIterator<Item = (usize, Failure)>) -> Option<Error> {
        let gravest = |(rank, failure): &(usize, Failure)| (!failure.for_good, *rank);
        let (rank, Failure { error, for_good }) = failures.into_iter().min_by_key(gravest)?;
        let error = on_rank(rank, error);
        if for_good {
            self.lost = Some(error.clone());
        }
        Some(error)
    }
}

impl Failure {
    /// Whatever the text, its JSON then fits in one message.
    const MOST_BYTES: usize = PIECE / 4;

    fn encode(&self) -> Vec<u32> {
        let short = |text: &str| text[..text.floor_char_boundary(Self::MOST_BYTES)].to_owned();
        let (place, problem) = (short(&self.error.place), short(&self.error.problem));
        let error = Error { place, problem, ..self.error.clone() };
        crate::wire::pack(&Self { error, for_good: self.for_good })
    }

    /// An empty verdict is a success.
    fn decode(words: &[u32]) -> Option<Self> {
        let garbled = |error| Self { error, for_good: true };
        (!words.is_empty()).then(|| crate::wire::unpack(words).unwrap_or_else(garbled))
    }
}

/// Says where an error happened, unless that was on rank 0, which has all that the ranks share.
pub fn on_rank(rank: usize, error: Error) -> Error {
    match rank {
        0 => error,
        _ => Error { problem: format!("{} (on rank {rank})", error.problem), ..error },
    }
}

fn out_of_step(rank: usize) -> Error {
    Error::at(format!("rank {rank}"), "it is not running the same graph as the others")
}

/// Piece number `index` of `len` words, which is empty beyond their end.
fn piece(index: usize, len: usize) -> Range<usize> {
    (index * PIECE).min(len)..((index + 1) * PIECE).min(len)
}

fn add(sum: &mut [f32], term: &[f32]) -> bool {
    sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
    sum.len() == term.len()
}

fn copy(to: &mut [f32], from: &[f32]) -> bool {
    let fits = to.len() == from.len();
    if fits {
        to.copy_from_slice(from);
    }
    fits
}
