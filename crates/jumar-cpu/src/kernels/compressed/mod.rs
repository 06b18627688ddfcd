//! Matrices of bf16 at twelve bits a weight, without loss.
//!
//! Decoding is bound by memory, and the exponents of trained weights span only a few binades. So a
//! weight's low byte is stored as it is, and its high byte as a nibble: the sign, and one of eight
//! consecutive magnitudes. A *group* is four lines of one panel, which then fit in three. The few
//! groups with a weight outside those magnitudes stay *plain*.
//!
//! A matrix begins with the start of each of its *blocks*, which hold four panels. A block has the
//! biases, its least magnitude, and a byte for each *round* that says which of its groups are plain.
//! Then come the rounds, which are the next group of each panel in turn.

mod pack;
mod product;

use std::ops::Range;

use bytemuck::{cast, cast_slice};

pub use self::pack::pack;
pub use self::product::{multiply, scratch};
use super::panels::Layout;
use crate::simd::{LANES, Simd};

/// Panels in a block.
pub const PANELS: usize = 4;
/// Lines in a group.
const GROUP: usize = 4;
const LINE: usize = 4 * LANES;

type Line = [u8; LINE];

/// The most that a matrix can take. What it does not need is never touched, though the rest of a
/// huge page is resident all the same, so only a large matrix saves memory.
pub fn bytes(layout: Layout) -> usize {
    let blocks = layout.panels().div_ceil(PANELS);
    let panels = layout.panels() * (1 + GROUP * rounds(layout));
    (index_lines(layout) + blocks * header_lines(layout) + panels) * LINE
}

/// The last is padded with zeros, as staged rows are.
fn rounds(layout: Layout) -> usize {
    layout.steps().div_ceil(GROUP)
}

fn index_lines(layout: Layout) -> usize {
    layout.panels().div_ceil(PANELS * LANES)
}

fn header_lines(layout: Layout) -> usize {
    (1 + rounds(layout)).div_ceil(LINE)
}

/// What is left to read of a block.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    /// The high byte that each nibble stands for.
    table: [u8; 16],
    biases: &'a [Line],
    plain: &'a [u8],
    /// The rounds, and then the rest of the matrix.
    lines: &'a [Line],
}

impl<'a> Block<'a> {
    /// The block that holds `panel`.
    #[inline(always)]
    pub fn of(layout: Layout, bytes: &'a [u8], panel: usize) -> Self {
        let (lines, block): (&[Line], _) = (bytes.as_chunks().0, panel / PANELS);
        let start = cast_slice::<_, u32>(lines)[block] as usize;
        let (biases, rest) = lines[start..].split_at(PANELS.min(layout.panels() - block * PANELS));
        let (header, lines) = rest.split_at(header_lines(layout));
        let (floor, plain) = (header[0][0], &header.as_flattened()[1..=rounds(layout)]);
        let table = cast([0, 0x80].map(|sign| {
            let least = u64::from(floor | sign) * 0x0101_0101_0101_0101;
            (least + 0x0706_0504_0302_0100).to_le_bytes()
        }));
        Self { table, biases, plain, lines }
    }

    /// Those of its panels from `panel` on.
    #[inline(always)]
    pub fn biases(&self, panel: usize) -> &'a [u8] {
        self.biases[panel % PANELS..].as_flattened()
    }

    /// Reads so many `rounds`. It calls `take` with the round, the panel and the lines of each group
    /// of `panels`, which are counted within the block, and with where the group is stored.
    #[inline(always)]
    fn read<S: Simd>(
        &mut self,
        s: S,
        (rounds, panels): (usize, &Range<usize>),
        mut take: impl FnMut(usize, usize, [S::V; GROUP], *const u8),
    ) {
        let (Self { table, mut lines, .. }, wanted) =
            (*self, (1 << panels.end) - (1 << panels.start));
        let (now, later) = self.plain.split_at(rounds);
        let held = self.biases.len();
        for (round, plain) in now.iter().enumerate() {
            // Written out, so that each panel's sums can stay in registers.
            macro_rules! groups {
                ($($panel:literal)*) => {$(
                    let is_plain = plain >> $panel & 1 == 1;
                    if wanted >> $panel & 1 == 1 {
                        let group = match is_plain {
                            true => cast(*first::<GROUP>(lines)),
                            false => restore(s, &table, first(lines)),
                        };
                        take(round, $panel, group, lines.as_ptr().cast());
                    }
                    if $panel < held {
                        lines = &lines[GROUP - 1 + usize::from(is_plain)..];
                    }
                )*};
            }
            groups!(0 1 2 3);
        }
        (self.plain, self.lines) = (later, lines);
    }
}

#[inline(always)]
fn first<const N: usize>(lines: &[Line]) -> &[Line; N] {
    lines.first_chunk().expect("a block has all its groups")
}

#[inline(always)]
fn restore<S: Simd>(
    s: S,
    table: &[u8; 16],
    [nibbles, low, more]: &[Line; GROUP - 1],
) -> [S::V; GROUP] {
    let high = [cast(*nibbles), s.shift_right(cast(*nibbles), 4)];
    let [a, b] = s.zip_bytes(cast(*low), s.look_up(table, s.and(high[0], 0x0f0f_0f0f)));
    let [c, d] = s.zip_bytes(cast(*more), s.look_up(table, s.and(high[1], 0x0f0f_0f0f)));
    [a, b, c, d]
}

/// Copies the bytes of row `row` to `out`.
#[inline(always)]
pub fn read_row<S: Simd>(s: S, layout: Layout, bytes: &[u8], row: usize, out: &mut [u8]) {
    let (mut block, own) = (Block::of(layout, bytes, row / LANES), row / LANES % PANELS);
    block.read(
        s,
        (rounds(layout), &(own..own + 1)),
        #[inline(always)]
        |round, _, lines, _| {
            for (pair, line) in out.as_chunks_mut().0[GROUP * round..].iter_mut().zip(lines) {
                *pair = s.lanes(line)[row % LANES].to_ne_bytes();
            }
        },
    );
}
