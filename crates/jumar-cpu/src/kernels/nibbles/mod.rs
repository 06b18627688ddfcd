//! Matrices at four bits a weight.
//!
//! Inputs are cut into *runs* of 32 or 64, each within one group. The products of a run are summed
//! exactly, in integers, and the runs are scaled and added in order. So a row has the same bits
//! whether the weights are unpacked for it alone or once for many rows.
//!
//! A *block* holds four panels, and is read once from start to end. Each group has a header, with
//! the scales and offsets of the 64 outputs, and then its runs. A step of a run is a line for each
//! panel, whose lanes have four weights in their low nibbles and the next four in the high ones.
//! A trailer ends the block, with the bias of each output and a factor of all its scales.
//!
//! A weight is unpacked to its value plus [`EXCESS`]. That fits in seven bits, which every CPU
//! multiplies by signed bytes without saturating.

mod codebook;
mod pack;
mod product;
mod stage;

use bytemuck::{cast_slice, pod_read_unaligned};
use half::f16;
use jumar_graph::Int4;

pub use self::codebook::encoding;
pub use self::pack::{pack, quantize};
pub use self::product::{SCRATCH, multiply};
pub use self::stage::{Preparation, stage};
use super::epilogue::Vectors;
use crate::simd::LANES;

const PANELS: usize = 4;
/// Outputs in a block.
pub const WIDTH: usize = PANELS * LANES;
const LINE: usize = 4 * LANES;
/// Inputs in a step.
const DEPTH: usize = 8;
const LONGEST_RUN: usize = 64;
const EXCESS: u8 = 64;
/// In the order of a scattered matrix, a slot that only pads a group.
const NO_INPUT: u32 = u32::MAX;

/// How a row of inputs is cut. Each group is padded to whole runs, and the places are *slots*.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Runs {
    /// The most inputs in a group.
    group: usize,
    /// Slots in a run.
    len: usize,
    per_group: usize,
    count: usize,
    /// Whether a row of inputs has one step, rather than one for each run.
    per_token: bool,
}

/// The shape of a packed matrix. After its blocks comes a word for each slot, if it needs a
/// [`Preparation`].
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    pub runs: Runs,
    int4: Int4,
    /// Whether a nibble is an index into the codebook, and a scale is a byte. If not, a nibble is
    /// the weight plus 8, and a scale is an f16.
    is_coded: bool,
    outputs: usize,
}

/// The runs of a block, in order: where the header of each one's group begins, and its lines.
#[derive(Clone, Copy, Default)]
struct Walk {
    header_bytes: usize,
    run_bytes: usize,
    per_group: usize,
    header: usize,
    at: usize,
    left_in_group: usize,
}

impl Runs {
    pub fn slots(self) -> usize {
        self.count * self.len
    }

    /// Words in a staged run: what undoes the excess of the weights, the step, and the inputs.
    fn words_each(self) -> usize {
        2 + self.len / 4
    }

    /// Words in a staged row.
    pub fn words(self) -> usize {
        (self.count * self.words_each()).next_multiple_of(LANES)
    }

    /// Copies the consecutive groups of `row` to their slots, and pads them.
    #[inline(always)]
    fn spread<T: Copy + Default>(self, row: &[T], slots: &mut [T]) {
        for (group, slots) in row.chunks(self.group).zip(slots.chunks_mut(self.group_slots())) {
            let (copy, padding) = slots.split_at_mut(group.len());
            copy.copy_from_slice(group);
            padding.fill(T::default());
        }
    }

    fn group_slots(self) -> usize {
        self.per_group * self.len
    }
}

/// Gives each slot the element of `row` that `order` names.
#[inline(always)]
fn gather<T: Copy + Default>(row: &[T], order: &[u32], slots: &mut [T]) {
    for (slot, &input) in slots.iter_mut().zip(order) {
        *slot = row.get(input as usize).copied().unwrap_or_default();
    }
}

impl Blocks {
    pub fn new(int4: Int4, [outputs, inputs]: [usize; 2], is_coded: bool) -> Self {
        let Int4 { group, groups, per_token, .. } = int4;
        let is_long = groups == 1 || group.next_multiple_of(32).is_multiple_of(LONGEST_RUN);
        let len = if is_long { LONGEST_RUN } else { 32 };
        let last =
            if int4.is_scattered || is_coded { group } else { inputs - (groups - 1) * group };
        let per_group = group.div_ceil(len);
        let count = (groups - 1) * per_group + last.div_ceil(len);
        Self { runs: Runs { group, len, per_group, count, per_token }, int4, is_coded, outputs }
    }

    /// What must be done to a row before it is quantized, if this is matrix number `matrix`.
    pub fn preparation(self, matrix: usize) -> Option<Preparation> {
        match (self.is_coded, self.int4.is_scattered) {
            (true, _) => Some(Preparation::Balance { matrix }),
            (_, true) => Some(Preparation::Gather { matrix }),
            _ => None,
        }
    }

    fn scale_bytes(self) -> usize {
        if self.is_coded { WIDTH } else { 2 * WIDTH }
    }

    fn walk(self) -> Walk {
        Walk {
            header_bytes: self.scale_bytes() + if self.int4.has_offsets { WIDTH } else { 0 },
            run_bytes: self.runs.len * WIDTH / 2,
            per_group: self.runs.per_group,
            ..Walk::default()
        }
    }

    fn trailer_start(self) -> usize {
        let walk = self.walk();
        self.int4.groups * walk.header_bytes + self.runs.count * walk.run_bytes
    }

    fn block_bytes(self) -> usize {
        self.trailer_start() + 2 * 4 * WIDTH
    }

    fn tail_bytes(self) -> usize {
        if self.preparation(0).is_some() { 4 * self.runs.slots() } else { 0 }
    }

    pub fn bytes(self) -> usize {
        self.outputs.div_ceil(WIDTH) * self.block_bytes() + self.tail_bytes()
    }

    /// The biases and the factors of block number `block` of the matrix `bytes`.
    #[inline(always)]
    pub fn bias_and_scale(self, bytes: &[u8], block: usize) -> [Vectors<'_>; 2] {
        let block = &bytes[block * self.block_bytes()..];
        block[self.trailer_start()..self.block_bytes()].as_chunks().0.split_at(PANELS).into()
    }

    /// Sets `out` to the real numbers that a row stands for. Only a checkpoint's own four-bit
    /// tables are looked up, so it is not coded.
    pub fn row(self, bytes: &[u8], row: usize, out: &mut [f32]) {
        assert!(!self.is_coded);
        let (block, output) = (&bytes[row / WIDTH * self.block_bytes()..], row % WIDTH);
        let order: &[u32] = cast_slice(&bytes[bytes.len() - self.tail_bytes()..]);
        let factors = self.bias_and_scale(block, 0)[1].as_flattened().as_chunks().0;
        let (runs, factor) = (self.runs, f32::from_ne_bytes(factors[output]));
        for (run, (header, lines)) in self.walk().take(runs.count).enumerate() {
            let scale: u16 = pod_read_unaligned(&block[header + 2 * output..][..2]);
            let lift = match self.int4.has_offsets {
                true => block[header + self.scale_bytes() + output],
                false => EXCESS - 8,
            };
            for place in 0..runs.len {
                let slot = run * runs.len + place;
                let (group, within) = (slot / runs.group_slots(), slot % runs.group_slots());
                let input = match order.get(slot) {
                    Some(&input) => input as usize,
                    None if within < runs.group => group * runs.group + within,
                    None => continue,
                };
                let byte = block[lines + 4 * (place / DEPTH * WIDTH + output) + place % 4];
                let weight = f32::from((byte >> (place & 4) & 15) + lift) - f32::from(EXCESS);
                if let Some(out) = out.get_mut(input) {
                    *out = weight * f16::from_bits(scale).to_f32() * factor;
                }
            }
        }
    }
}

impl Iterator for Walk {
    type Item = (usize, usize);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.left_in_group == 0 {
            (self.header, self.left_in_group) = (self.at, self.per_group);
            self.at += self.header_bytes;
        }
        self.left_in_group -= 1;
        self.at += self.run_bytes;
        Some((self.header, self.at - self.run_bytes))
    }
}
