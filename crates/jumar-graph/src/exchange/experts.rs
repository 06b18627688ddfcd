//! Takes rows to the ranks that hold their experts, and brings the results back.
//!
//! A *pick* is a row's choice of one expert. Each pick's result comes back by itself and unrounded,
//! and the row's owner adds them up as it would if it held every expert. So no bit depends on which
//! rank computed what.

use std::cell::RefMut;
use std::iter::repeat_n;

use super::{Buffers, Exchange, parts};
use crate::{Axis, Result};

/// The picks of one layer that have come to this rank.
pub struct Dispatch<'a> {
    /// For each of its slots, where that slot's picks end in `order`.
    pub ends: Vec<usize>,
    /// The number of each pick among the [`rows`](Self::rows), slot by slot.
    pub order: Vec<usize>,
    exchange: &'a Exchange<'a>,
    buffers: RefMut<'a, Buffers>,
    width: usize,
    /// How many picks came from each rank, and how many went to each group.
    arrived: Vec<usize>,
    sent: Vec<usize>,
    /// For each of this rank's own picks, its number among those sent.
    places: Vec<Option<usize>>,
}

impl<'a> Exchange<'a> {
    /// Sends the rows of `x`, of this `width`, to the experts of `layer` that they have `chosen`,
    /// of which each has equally many. The ranks of a tensor group have the same rows, so each sends
    /// a share of them.
    pub fn dispatch(
        &'a self,
        layer: usize,
        (x, width): (&[f32], usize),
        chosen: &[usize],
    ) -> Result<Dispatch<'a>> {
        let (layout, mut buffers) = (&self.layouts[layer], self.buffers.borrow_mut());
        let ((rank, ranks), (member, members)) =
            (self.share.place(Axis::All), self.share.place(Axis::Tensor));
        let (slices, each) = (ranks / layout.groups(), (chosen.len() * width) / x.len().max(1));
        let Buffers { outgoing, incoming, dispatched } = &mut *buffers;

        let mut turns = vec![self.turn + rank; layout.experts()];
        let mut counts = vec![0u32; layout.slots().len()];
        let mut slot_of = |(pick, &expert): (usize, &usize)| {
            (pick / each % members == member).then(|| {
                let copies = layout.copies(expert);
                let slot = copies[turns[expert] % copies.len()];
                turns[expert] += 1;
                counts[slot] += 1;
                slot
            })
        };
        let slots: Vec<_> = chosen.iter().enumerate().map(&mut slot_of).collect();
        let mut next = starts(counts.iter().map(|&count| count as usize));
        let to_group = |group| next[layout.span(group).start]..next[layout.span(group).end];
        let messages: Vec<_> = (0..layout.groups()).map(to_group).collect();
        outgoing.resize(next[counts.len()] * width, 0.0);
        let place = |(pick, slot): (usize, Option<usize>)| {
            let place = next[slot?];
            next[slot?] += 1;
            outgoing[place * width..][..width].copy_from_slice(&x[pick / each * width..][..width]);
            Some(place)
        };
        let places = slots.into_iter().enumerate().map(place).collect();

        // A rank hears how many are coming for its slots. Rank 0, whose slots are first, hears of all.
        let (peers, held) = (self.peers.along(Axis::All), layout.span(rank / slices).len());
        let told = |to: usize| if to == 0 { 0..counts.len() } else { layout.span(to / slices) };
        let sent: Vec<_> = (0..ranks).map(|to| bytemuck::cast_slice(&counts[told(to)])).collect();
        let (mut heard, len) = (Vec::new(), told(rank).len());
        peers.all_to_all(&sent, &mut parts(&mut heard, repeat_n(len, ranks)))?;
        let count = |from: usize, slot: usize| heard[from * len + slot].to_bits() as usize;
        let in_slot = |slot| (0..ranks).map(|from| count(from, slot)).sum::<usize>();
        if rank == 0 {
            dispatched.push((layer, (0..len).map(|slot| in_slot(slot) as u64).collect()));
        }

        let from_rank = |from| (0..held).map(|slot| count(from, slot)).sum();
        let arrived: Vec<usize> = (0..ranks).map(from_rank).collect();
        let message = |to: usize| &messages[to / slices];
        let sent =
            (0..ranks).map(|to| &outgoing[message(to).start * width..message(to).end * width]);
        let mut received = parts(incoming, arrived.iter().map(|picks| picks * width));
        peers.all_to_all(&Vec::from_iter(sent), &mut received)?;

        let (mut next, mut order, mut ends) = (starts(arrived.iter().copied()), vec![], vec![]);
        for slot in 0..held {
            for (from, next) in next.iter_mut().take(ranks).enumerate() {
                order.extend(*next..*next + count(from, slot));
                *next += count(from, slot);
            }
            ends.push(order.len());
        }
        let sent = messages.iter().map(|message| message.len()).collect();
        Ok(Dispatch { ends, order, exchange: self, buffers, width, arrived, sent, places })
    }
}

impl Dispatch<'_> {
    /// The input of each pick that has come.
    pub fn rows(&self) -> &[f32] {
        &self.buffers.incoming
    }

    /// Sends back the `results` of those picks, which are in [`order`](Self::order). Returns the
    /// results of this rank's own picks, and the number of each pick among them. One that has no
    /// number was another rank's to send, and counts as zeros in the tensor group's sum.
    pub fn combine(&mut self, results: &[f32]) -> Result<(&[f32], &[Option<usize>])> {
        let (Buffers { outgoing, incoming, .. }, width) = (&mut *self.buffers, self.width);
        for (&number, result) in self.order.iter().zip(results.chunks(width)) {
            incoming[number * width..][..width].copy_from_slice(result);
        }
        let sent = parts(incoming, self.arrived.iter().map(|picks| picks * width));
        let sent: Vec<_> = sent.into_iter().map(|message| &*message).collect();

        // The results of every expert's first slice come first, then those of the second.
        let (groups, len) = (self.sent.len(), outgoing.len());
        let slices = sent.len() / groups;
        let lengths = self.sent.iter().map(|picks| picks * width).cycle().take(slices * groups);
        let mut by_slice = parts(outgoing, lengths);
        let of_rank = |rank| std::mem::take(&mut by_slice[rank % slices * groups + rank / slices]);
        let mut received: Vec<_> = (0..sent.len()).map(of_rank).collect();
        self.exchange.peers.along(Axis::All).all_to_all(&sent, &mut received)?;

        let (sums, later) = outgoing.split_at_mut(len);
        for terms in later.chunks(len.max(1)) {
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
        Ok((sums, &self.places))
    }
}

/// Where each of some runs of these `lengths` starts, and where the last ends.
fn starts(lengths: impl Iterator<Item = usize>) -> Vec<usize> {
    let ends = lengths.scan(0, |end, len| {
        *end += len;
        Some(*end)
    });
    std::iter::once(0).chain(ends).collect()
}
