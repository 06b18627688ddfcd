//! Gives each buffer of a routine its location in one arena.

use std::ops::Range;

use jumar_graph::{Graph, planner};

use super::instruction::{Instruction, Slot};
use crate::simd::LANES;

/// Where a routine's buffers lie, in 32-bit words.
pub struct Arena {
    pub words: usize,
    locations: Vec<Location>,
}

#[derive(Clone, Default)]
struct Location {
    words: Range<usize>,
    /// It outlives its stage, so it holds the rows of a whole pass and not just of one slice.
    whole: bool,
}

/// The first and the last use of a buffer, each as a stage and a time.
struct Uses {
    slot: Slot,
    first: (usize, usize),
    last: (usize, usize),
}

impl Arena {
    /// `outputs` are read after their stages have run.
    pub fn plan(
        graph: &Graph,
        buffers: usize,
        stages: &[Vec<Instruction>],
        outputs: impl Iterator<Item = (usize, Slot)>,
    ) -> Self {
        let mut uses: Vec<Option<Uses>> = (0..buffers).map(|_| None).collect();
        let mut note = |slot: Slot, at: (usize, usize)| {
            let uses = uses[slot.buffer].get_or_insert(Uses { slot, first: at, last: at });
            uses.last = uses.last.max(at);
        };
        let mut times: Vec<Range<usize>> = Vec::new();
        for (stage, instructions) in stages.iter().enumerate() {
            let start = times.last().map_or(0, |earlier| earlier.end + 1);
            for (time, instruction) in (start..).zip(instructions) {
                let (read, written) = instruction.slots();
                read.into_iter().chain(written).for_each(|slot| note(slot, (stage, time)));
            }
            times.push(start..start + instructions.len());
        }
        outputs.for_each(|(stage, slot)| note(slot, (stage, times[stage].end)));

        let whole = |uses: &Uses| uses.first.0 != uses.last.0;
        let request = |uses: &Uses| {
            let (Slot { rows, width, .. }, whole) = (uses.slot, whole(uses));
            let extent = graph.extents()[rows.dim.index()];
            // Slices take turns, so a whole buffer is in use throughout every stage it touches.
            let (units, life) = if whole {
                (extent.most, times[uses.first.0].start..=times[uses.last.0].end)
            } else {
                (extent.slice, uses.first.1..=uses.last.1)
            };
            // Whole tiles of rows, which also starts every buffer on a cache line.
            planner::Buffer { size: (units * rows.times).next_multiple_of(LANES) * width, life }
        };
        let requests: Vec<_> = uses.iter().flatten().map(request).collect();
        let placement = planner::place(&requests);

        let mut locations = vec![Location::default(); buffers];
        for ((uses, request), start) in uses.iter().flatten().zip(requests).zip(placement.offsets) {
            let words = start..start + request.size;
            locations[uses.slot.buffer] = Location { words, whole: whole(uses) };
        }
        Self { words: placement.size, locations }
    }

    /// The rows of `slot` that a step with these spans covers.
    pub fn spanned(&self, slot: Slot, spans: &[Range<usize>]) -> Range<usize> {
        let (location, rows) = (&self.locations[slot.buffer], slot.rows.within(spans));
        let start = location.words.start + if location.whole { rows.start * slot.width } else { 0 };
        start..start + rows.len() * slot.width
    }

    /// All of `slot`.
    pub fn whole(&self, slot: Slot) -> Range<usize> {
        self.locations[slot.buffer].words.clone()
    }
}
