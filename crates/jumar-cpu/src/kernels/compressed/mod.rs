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

use bytemuck::{Pod, cast, cast_slice};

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

    /// Those of some of its `panels`.
    #[inline(always)]
    pub fn biases(&self, panels: &Range<usize>) -> &'a [Line] {
        &self.biases[panels.start % PANELS..][..panels.len()]
    }

    /// Reads so many `rounds` of `panels`, which are counted within the block. `take` gets each half of
    /// each group, alone or beside the same half of another panel.
    #[inline(always)]
    fn read<S: Simd>(
        &mut self,
        s: S,
        (rounds, panels): (usize, &Range<usize>),
        mut take: impl FnMut(&[Half<S::V>]),
    ) {
        let (Self { table, mut lines, .. }, wanted) =
            (*self, (1 << panels.end) - (1 << panels.start));
        let (now, later) = self.plain.split_at(rounds);
        let held = self.biases.len();
        for (round, plain) in now.iter().enumerate() {
            let step = GROUP * round;
            // Both ways are written out, so that each panel's sums can stay in registers.
            macro_rules! in_pairs {
                ($(($half:literal, $panel:literal))*) => {$(
                    let [first, second] = [$panel, $panel + 1];
                    take(&[
                        Half::restore(s, &table, &lines[(GROUP - 1) * first..], [step + $half, first]),
                        Half::restore(s, &table, &lines[(GROUP - 1) * second..], [step + $half, second]),
                    ]);
                )*};
            }
            macro_rules! in_turn {
                ($($panel:literal)*) => {$(
                    let is_plain = plain >> $panel & 1 == 1;
                    if wanted >> $panel & 1 == 1 {
                        let [low, high] = [[step, $panel], [step + 2, $panel]];
                        let [low, high] = match is_plain {
                            true => [Half::plain(lines, low), Half::plain(lines, high)],
                            false => [
                                Half::restore(s, &table, lines, low),
                                Half::restore(s, &table, lines, high),
                            ],
                        };
                        take(&[low]);
                        take(&[high]);
                    }
                    if $panel < held {
                        lines = &lines[GROUP - 1 + usize::from(is_plain)..];
                    }
                )*};
            }
            // Pairs halve a product's loads of its inputs, which would bound one of bf16.
            let whole = PANELS * (GROUP - 1);
            if S::DOT_BF16 && wanted & !plain == (1 << PANELS) - 1 && whole <= lines.len() {
                in_pairs!((0, 0)(0, 2)(2, 0)(2, 2));
                lines = &lines[whole..];
            } else {
                in_turn!(0 1 2 3);
            }
        }
        (self.plain, self.lines) = (later, lines);
    }
}

/// Two lines of a group.
struct Half<V> {
    /// That of its first line, counted from where the reading began.
    step: usize,
    panel: usize,
    lines: [V; 2],
    /// Where its group is stored.
    group: *const u8,
}

impl<V: Pod> Half<V> {
    #[inline(always)]
    fn is_first(&self) -> bool {
        self.step.is_multiple_of(GROUP)
    }

    #[inline(always)]
    fn plain(group: &[Line], [step, panel]: [usize; 2]) -> Self {
        let lines = cast(group[..GROUP].as_chunks::<2>().0[step % GROUP / 2]);
        Self { step, panel, lines, group: group.as_ptr().cast() }
    }

    /// A group's first line has the nibbles of both halves, and each of the others a half's low bytes.
    #[inline(always)]
    fn restore<S: Simd<V = V>>(
        s: S,
        table: &[u8; 16],
        group: &[Line],
        [step, panel]: [usize; 2],
    ) -> Self {
        let ([nibbles, low @ ..], half) =
            (group[..GROUP - 1].as_chunks::<{ GROUP - 1 }>().0[0], step % GROUP / 2);
        let nibbles = if half == 0 { cast(nibbles) } else { s.shift_right(cast(nibbles), 4) };
        let lines = s.zip_bytes(cast(low[half]), s.look_up(table, s.and(nibbles, 0x0f0f_0f0f)));
        Self { step, panel, lines, group: group.as_ptr().cast() }
    }
}

/// Copies the bytes of row `row` to `out`.
#[inline(always)]
pub fn read_row<S: Simd>(s: S, layout: Layout, bytes: &[u8], row: usize, out: &mut [u8]) {
    let (mut block, own) = (Block::of(layout, bytes, row / LANES), row / LANES % PANELS);
    block.read(
        s,
        (rounds(layout), &(own..own + 1)),
        #[inline(always)]
        |halves| {
            let Half { step, lines, .. } = halves[0];
            for (pair, line) in out.as_chunks_mut().0.iter_mut().skip(step).zip(lines) {
                *pair = s.lanes(line)[row % LANES].to_ne_bytes();
            }
        },
    );
}
