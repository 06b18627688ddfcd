//! How the threads divide the products of a job into items.

use std::ops::Range;

use super::tile::TILE_ROWS;

/// An item is at most this many panels, all of one four, by at most `BLOCK_ROWS` rows.
pub const PANELS: usize = 4;
pub const BLOCK_ROWS: usize = 44 * TILE_ROWS;
/// No block of rows is made lower than this only to give the threads more items. With so many rows
/// for each, threads get whole blocks and all read every weight. On two cores that gains 7% with the
/// 135M and breaks even with the 1.5B, which loses 8% at 32 rows each.
const LEAST_BLOCK_ROWS: usize = 8 * TILE_ROWS;

/// The size of one product.
#[derive(Clone, Copy)]
pub struct Size {
    pub rows: usize,
    pub panels: usize,
    /// Items are cut only at multiples of so many panels: one, two or four.
    pub grain: usize,
}

/// Some rows by some panels of product number `target`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub target: usize,
    pub rows: Range<usize>,
    pub panels: Range<usize>,
}

/// The items of a job, in order.
///
/// They go block by block. A thread then works on the rows that it also had in the ops before and
/// will have in those after, and they stay in its own cache. They are also cut where one thread's
/// even share of the panels ends, so that nine fours keep two threads busy alike, and 48 threads too.
pub struct Division {
    /// Strips of any number of panels, each with its thread and how many items that has before it.
    strips: Vec<((usize, usize), Item)>,
    /// The most items that a thread has. All get as many numbers, as the pool shares those evenly.
    each: usize,
    pub items: usize,
}

impl Division {
    pub fn new(sizes: &[Size], threads: usize) -> Self {
        let fours: usize = sizes.iter().map(|size| size.panels.div_ceil(PANELS)).sum();
        let plenty = sizes.iter().all(|size| size.rows >= LEAST_BLOCK_ROWS * threads);
        let blocks = |size: &Size| {
            let wanted = (4 * threads / fours.max(1)).min(size.rows / LEAST_BLOCK_ROWS);
            let least = size.rows.div_ceil(BLOCK_ROWS);
            if plenty { least.next_multiple_of(threads) } else { least.max(wanted) }
        };
        let total: usize = sizes.iter().map(|size| blocks(size) * size.panels).sum();
        let (mut all, mut done) = (Self { strips: Vec::new(), each: 0, items: 0 }, 0);
        for block in 0..sizes.iter().map(blocks).max().unwrap_or(0) {
            for (target, size) in sizes.iter().enumerate().filter(|(_, it)| block < blocks(it)) {
                let edge = |block| block * size.rows / blocks(size);
                let mut first = 0;
                while first < size.panels {
                    let thread = (done + first) * threads / total;
                    let end = ((thread + 1) * total).div_ceil(threads) - done;
                    let panels = first..end.next_multiple_of(size.grain).min(size.panels);
                    first = panels.end;
                    all.push(thread, Item { target, rows: edge(block)..edge(block + 1), panels });
                }
                done += size.panels;
            }
        }
        Self { items: threads * all.each, ..all }
    }

    fn push(&mut self, thread: usize, strip: Item) {
        let before = match self.strips.last() {
            Some(((owner, before), last)) if *owner == thread => before + last.fours(),
            _ => 0,
        };
        self.each = self.each.max(before + strip.fours());
        self.strips.push(((thread, before), strip));
    }

    /// `None` for the spare numbers of a thread with fewer items than others.
    pub fn item(&self, number: usize) -> Option<Item> {
        let (thread, own) = (number / self.each, number % self.each);
        let strips = &self.strips[..self.strips.partition_point(|it| it.0 <= (thread, own))];
        let ((_, before), strip) = strips.last().filter(|it| it.0.0 == thread)?;
        let four = (strip.panels.start / PANELS + own - before) * PANELS;
        let panels = strip.panels.start.max(four)..strip.panels.end.min(four + PANELS);
        (!panels.is_empty()).then(|| Item { panels, ..strip.clone() })
    }
}

impl Item {
    fn fours(&self) -> usize {
        self.panels.end.div_ceil(PANELS) - self.panels.start / PANELS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_cover_each_product_once() {
        for (rows, threads) in [(0, 2), (1, 1), (1, 2), (1, 48), (100, 3), (600, 2), (600, 48)] {
            let size = |(panels, grain)| Size { rows, panels, grain };
            let sizes = [(37, 1), (12, 4), (13, 2)].map(size);
            let division = Division::new(&sizes, threads);
            let mut counts = sizes.map(|size| vec![vec![0; size.panels]; rows]);
            for Item { target, rows, panels } in
                (0..division.items).filter_map(|it| division.item(it))
            {
                assert!(rows.len() <= BLOCK_ROWS && panels.start / 4 == (panels.end - 1) / 4);
                assert!(panels.start.is_multiple_of(sizes[target].grain));
                counts[target][rows].iter_mut().for_each(|row| {
                    row[panels.clone()].iter_mut().for_each(|count| *count += 1);
                });
            }
            assert!(counts.concat().concat().iter().all(|&count| count == 1));
        }
    }

    #[test]
    fn each_thread_starts_with_an_even_share_of_the_panels() {
        for (panels, threads) in [(36, 2), (48, 48), (320, 96), (9496, 192)] {
            let division = Division::new(&[Size { rows: 1, panels, grain: 1 }], threads);
            for thread in 0..threads {
                let numbers = thread * division.each..(thread + 1) * division.each;
                let own: usize =
                    numbers.filter_map(|it| division.item(it)).map(|it| it.panels.len()).sum();
                assert!((panels / threads..=panels.div_ceil(threads)).contains(&own));
            }
        }
    }
}
