//! Places buffers in one arena, so that those alive at the same time do not overlap.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

const STARTS_IN_A_SPAN: usize = 16;

/// A buffer, in any units of size and time.
#[derive(Clone, Debug)]
pub struct Buffer {
    /// Its size. Offsets are sums of sizes, so they keep any alignment that all sizes have.
    pub size: usize,
    /// From its first use to its last.
    pub life: RangeInclusive<usize>,
}

/// Where each buffer goes.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// The start of each buffer, in the order given.
    pub offsets: Vec<usize>,
    /// The size of the arena.
    pub size: usize,
}

impl Buffer {
    fn meets(&self, other: &Self) -> bool {
        self.life.start() <= other.life.end() && other.life.start() <= self.life.end()
    }
}

/// Puts the largest buffer first, and each at the lowest offset that is free for all its life.
pub fn place(buffers: &[Buffer]) -> Placement {
    let mut order: Vec<usize> = (0..buffers.len()).collect();
    order.sort_by_key(|&index| Reverse(buffers[index].size));

    // Time is cut into spans in which few buffers start, and each span lists those placed in it. So a
    // buffer is compared with its neighbours, and not with all the thousands of a large model.
    let mut starts = Vec::from_iter(buffers.iter().map(|buffer| *buffer.life.start()));
    starts.sort_unstable();
    let span = |time: &usize| starts.partition_point(|start| start <= time) / STARTS_IN_A_SPAN;
    let mut placed = vec![Vec::<(usize, &Buffer)>::new(); span(&usize::MAX) + 1];

    let mut placement = Placement { offsets: vec![0; buffers.len()], size: 0 };
    let mut taken = Vec::new();
    for index in order {
        let buffer = &buffers[index];
        let spans = &mut placed[span(buffer.life.start())..=span(buffer.life.end())];
        let met = spans.iter().flatten().filter(|(_, other)| other.meets(buffer));
        taken.extend(met.map(|(start, other)| (*start, start + other.size)));
        taken.sort_unstable();
        let mut offset = 0;
        for (start, end) in taken.drain(..) {
            if offset + buffer.size <= start {
                break;
            }
            offset = offset.max(end);
        }
        spans.iter_mut().for_each(|span| span.push((offset, buffer)));
        placement.offsets[index] = offset;
        placement.size = placement.size.max(offset + buffer.size);
    }
    placement
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_chain_takes_turns_in_two_buffers() {
        let chain: Vec<_> = (0..50).map(|at| Buffer { size: 10, life: at..=at + 1 }).collect();
        assert_eq!(place(&chain).size, 20);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn live_buffers_never_overlap(
            specs in prop::collection::vec((1..100usize, 0..60usize, 0..20usize), 0..100),
        ) {
            let buffer = |(size, start, age)| Buffer { size, life: start..=start + age };
            let buffers: Vec<_> = specs.into_iter().map(buffer).collect();
            let Placement { offsets, size } = place(&buffers);
            let placed: Vec<_> = buffers.iter().zip(offsets).collect();
            for (index, &(a, at)) in placed.iter().enumerate() {
                prop_assert!(at + a.size <= size);
                for &(b, bt) in &placed[..index] {
                    prop_assert!(!a.meets(b) || at + a.size <= bt || bt + b.size <= at);
                }
            }
        }
    }
}
