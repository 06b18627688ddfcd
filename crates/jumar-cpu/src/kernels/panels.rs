//! How a matrix lies in memory: packing it, and reading a row back.
//!
//! A panel holds sixteen outputs. It has lines, each with a few consecutive weights of every output,
//! and a *trailer*: a vector each for the bias and the scales. A *block* has four panels side by side,
//! line by line and then vector by vector. A product thus reads one stream from start to end, which
//! memory gives faster than four short ones. Four-bit matrices and compressed ones have blocks of
//! their own, which [`nibbles`] and [`compressed`] describe.

use std::ops::Range;
use std::slice::{Chunks, ChunksMut};

use bytemuck::{cast, cast_slice_mut};
use jumar_graph::{
    Affine, Bits, Checkpoint, Encoding, Float, Int4, Matrix, Result, StaticInput, View,
};

use super::compressed;
use super::division::PANELS;
use super::epilogue::Vectors;
use super::nibbles::{self, Blocks};
use super::stripes::Stripes;
use crate::simd::math::{self, ROTATION};
use crate::simd::{LANES, Simd, enter};

const VECTOR: usize = 4 * LANES;

/// The shape and format of a packed matrix.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The arithmetic of its product.
    pub encoding: Encoding,
    /// The format that it is quantized from while loading. Its rows are then rotated.
    pub quantized_from: Option<Float>,
    pub is_compressed: bool,
    pub outputs: usize,
    pub inputs: usize,
    /// The weights of one output in a line.
    depth: usize,
}

/// A vector of a trailer.
#[derive(Clone, Copy)]
pub enum Trailer {
    Bias,
    /// The scale of a group of inputs. Only those with float inputs have more than group 0.
    Scale(usize),
    /// What is subtracted from a group's weights, or for integer products, added to the sum.
    Offset(usize),
}

/// A matrix in memory.
#[derive(Clone, Copy)]
pub struct Packed<'a> {
    pub layout: Layout,
    pub input: StaticInput,
    pub bytes: &'a [u8],
}

/// Where the parts of a block are.
#[derive(Clone, Copy)]
pub struct Block<Bytes> {
    layout: Layout,
    /// Only the last block may have fewer than four.
    pub panels: usize,
    /// From its start on.
    pub bytes: Bytes,
}

impl Layout {
    /// The layout of `matrix`, which is quantized to so many bits unless it is so already.
    pub fn new<S: Simd>(matrix: &Matrix, stored: Encoding, quantize: Option<Bits>) -> Self {
        let (encoding, quantized_from) = match (stored, quantize) {
            (Encoding::Float(float), Some(Bits::Eight)) => (Encoding::Dynamic, Some(float)),
            (Encoding::Float(float), Some(Bits::Four)) => {
                (Encoding::Int4(nibbles::encoding(matrix.inputs())), Some(float))
            }
            _ => (stored, None),
        };
        let depth = match encoding {
            Encoding::Float(Float::Bf16) => 2,
            Encoding::Dynamic | Encoding::Static => S::INT_DOT.inputs(),
            _ => 1,
        };
        let (outputs, inputs) = (matrix.outputs(), matrix.inputs());
        let is_compressed = S::DECOMPRESSES && encoding == Encoding::Float(Float::Bf16);
        Self { encoding, quantized_from, is_compressed, outputs, inputs, depth }
    }

    /// Its shape, given that its encoding is `int4`.
    pub fn blocks(self, int4: Int4) -> Blocks {
        Blocks::new(int4, [self.outputs, self.inputs], self.quantized_from.is_some())
    }

    /// The length of a row with its padding.
    pub fn padded_inputs(self) -> usize {
        match self.encoding {
            Encoding::Int4(int4) => self.blocks(int4).runs.slots(),
            _ => self.inputs,
        }
        .next_multiple_of(ROTATION)
    }

    /// Whether its trailer has an offset beside each scale.
    #[inline(always)]
    pub fn has_offsets(self) -> bool {
        !matches!(self.encoding, Encoding::Fp8 { .. })
    }

    /// How many vectors of a trailer come before this one.
    #[inline(always)]
    fn place(self, which: Trailer) -> usize {
        let each = 1 + usize::from(self.has_offsets());
        match which {
            Trailer::Bias => 0,
            Trailer::Scale(group) => 1 + each * group,
            Trailer::Offset(group) => 2 + each * group,
        }
    }

    /// The bytes of one output in a line.
    fn unit(self) -> usize {
        self.depth * self.encoding.bytes()
    }

    fn line_bytes(self) -> usize {
        self.unit() * LANES
    }

    /// The fewest panels that can be read without their neighbours in the block.
    pub fn grain(self) -> usize {
        match self.encoding {
            Encoding::Int4(_) => PANELS,
            _ => VECTOR / self.line_bytes(),
        }
    }

    /// Lines in a panel. Rows are padded with zeros to fill the last, or the last rotation.
    pub fn steps(self) -> usize {
        let inputs = if self.quantized_from.is_some() {
            self.inputs.next_multiple_of(ROTATION)
        } else {
            self.inputs
        };
        (inputs + self.depth - 1) >> self.depth.ilog2()
    }

    fn groups(self) -> usize {
        match self.encoding {
            Encoding::Float(_) => 0,
            Encoding::Dynamic | Encoding::Static => 1,
            Encoding::WeightOnly { group } | Encoding::Fp8 { group } => self.inputs.div_ceil(group),
            Encoding::Int4(int4) => int4.groups,
        }
    }

    fn trailer_start(self) -> usize {
        (self.steps() * self.line_bytes()).next_multiple_of(VECTOR)
    }

    fn panel_bytes(self) -> usize {
        self.trailer_start() + self.place(Trailer::Scale(self.groups())) * VECTOR
    }

    /// The block that holds `panel`, given the `bytes` from any offset on.
    #[inline(always)]
    fn block<Bytes>(self, panel: usize, bytes: impl FnOnce(usize) -> Bytes) -> Block<Bytes> {
        let first = panel / PANELS * PANELS;
        let panels = PANELS.min(self.panels() - first);
        Block { layout: self, panels, bytes: bytes(first * self.panel_bytes()) }
    }

    pub fn panels(self) -> usize {
        self.outputs.div_ceil(LANES)
    }

    pub fn bytes(self) -> usize {
        match self.encoding {
            Encoding::Int4(int4) => self.blocks(int4).bytes(),
            _ if self.is_compressed => compressed::bytes(self),
            _ => self.panels() * self.panel_bytes(),
        }
    }

    /// About what a product reads.
    pub fn bytes_read(self) -> usize {
        if self.is_compressed { self.bytes() / 4 * 3 } else { self.bytes() }
    }

    /// The most that [`pack`] holds besides its result, for this layout of `matrix`.
    pub fn packing_bytes(self, matrix: &Matrix, checkpoint: &dyn Checkpoint) -> usize {
        let row = self.padded_inputs();
        // The scales of the whole tensor are read as stored and then converted, so they count twice.
        let groups = if self.quantized_from.is_some() { 0 } else { self.groups() };
        let groups = groups * matrix.stored_columns.div_ceil(self.inputs);
        let (stripe, scales) =
            (Stripes::height(checkpoint, matrix), matrix.stored_rows * (2 + 2 * groups));
        // A transpose is made from a copy of the stored rows, as bytes and as floats, and their scales.
        let copy = match matrix.view {
            View::Transposed => 2 * stripe * row + 2 * 4 * matrix.stored_columns,
            _ => 0,
        };
        // A block is compressed from a copy of its panels.
        let block = if self.is_compressed { (compressed::PANELS * LANES / 2 + 1) * row } else { 0 };
        4 * ((stripe + LANES + 6) * row + 2 * scales + copy + block)
    }
}

impl<Bytes> Block<Bytes> {
    /// From a panel's line to its next.
    #[inline(always)]
    pub fn stride(&self) -> usize {
        self.panels * self.layout.line_bytes()
    }

    /// Where a line of `panel` is.
    #[inline(always)]
    pub fn line(&self, panel: usize, step: usize) -> usize {
        step * self.stride() + panel % PANELS * self.layout.line_bytes()
    }

    #[inline(always)]
    fn vector(&self, panel: usize, which: Trailer) -> usize {
        let before = self.layout.trailer_start() + self.layout.place(which) * VECTOR;
        self.panels * before + panel % PANELS * VECTOR
    }
}

impl<'a> Block<&'a [u8]> {
    #[inline(always)]
    pub fn trailer(&self, panel: usize, which: Trailer) -> [f32; LANES] {
        cast(self.trailers(&(panel..panel + 1), which)[0])
    }

    /// That vector of each of `panels`.
    #[inline(always)]
    pub fn trailers(&self, panels: &Range<usize>, which: Trailer) -> Vectors<'a> {
        &self.bytes[self.vector(panels.start, which)..].as_chunks().0[..panels.len()]
    }
}

impl<'a> Packed<'a> {
    /// The block that holds `panel`.
    #[inline(always)]
    pub fn block(&self, panel: usize) -> Block<&'a [u8]> {
        self.layout.block(panel, |start| &self.bytes[start..])
    }

    /// The real numbers that row `row` stands for, using `scratch` of twice its padded length.
    #[inline(always)]
    pub fn row<'s, S: Simd>(&self, s: S, row: usize, scratch: &'s mut [f32]) -> &'s [f32] {
        let (layout, panel, lane) = (self.layout, row / LANES, row % LANES);
        if let Encoding::Int4(int4) = layout.encoding {
            layout.blocks(int4).row(self.bytes, row, &mut scratch[..layout.inputs]);
            return &scratch[..layout.inputs];
        }
        let (out, raw) = scratch.split_at_mut(layout.steps() * layout.depth);
        let raw = &mut cast_slice_mut::<f32, u8>(raw)[..out.len() * layout.encoding.bytes()];
        let lines = || {
            let block = self.block(panel);
            block.bytes[block.line(panel, 0)..].chunks(block.stride())
        };
        match layout.unit() {
            _ if layout.is_compressed => compressed::read_row(s, layout, self.bytes, row, raw),
            1 => read_lane::<1>(lines(), lane, raw),
            2 => read_lane::<2>(lines(), lane, raw),
            _ => read_lane::<4>(lines(), lane, raw),
        }

        let get = |which| self.block(panel).trailer(panel, which)[lane];
        let mut widen = |range: Range<usize>, offset: f32, scale: f32| {
            for (out, &byte) in out[range.clone()].iter_mut().zip(&raw[range]) {
                *out = (layout.encoding.value(byte) - offset) * scale;
            }
        };
        match layout.encoding {
            Encoding::Float(float) => float.decode(raw, out),
            Encoding::Dynamic => widen(0..raw.len(), 0.0, get(Trailer::Scale(0))),
            Encoding::Static => widen(0..raw.len(), 0.0, get(Trailer::Scale(0)) / self.input.scale),
            Encoding::WeightOnly { group } => {
                for g in 0..layout.groups() {
                    let range = g * group..(g + 1) * group;
                    widen(range, get(Trailer::Offset(g)), get(Trailer::Scale(g)));
                }
            }
            Encoding::Fp8 { group } => {
                for g in 0..layout.groups() {
                    let range = g * group..layout.inputs.min((g + 1) * group);
                    widen(range, 0.0, get(Trailer::Scale(g)) / Encoding::E4M3_UNIT);
                }
            }
            Encoding::Int4(_) => unreachable!("handled above"),
        }
        if layout.quantized_from.is_some() {
            math::rotate(s, out);
        }
        &out[..layout.inputs]
    }
}

/// Reads `matrix` a few rows at a time and packs it into `out`, which must be zeroed.
pub fn pack<S: Simd>(
    s: S,
    checkpoint: &dyn Checkpoint,
    (matrix, layout): (&Matrix, Layout),
    out: &mut [u8],
) -> Result<StaticInput> {
    let affine = checkpoint.read_affine(matrix)?;
    let stored = layout.quantized_from.map_or(layout.encoding, Encoding::Float);
    let (stored_row, row) = (layout.inputs * stored.bytes(), layout.steps() * layout.unit());
    let mut stripes = Stripes::new(checkpoint, matrix, stored);
    if let Encoding::Int4(int4) = layout.encoding {
        let blocks = layout.blocks(int4);
        match layout.quantized_from {
            Some(float) => nibbles::quantize(s, (blocks, float), &mut stripes, &affine.bias, out)?,
            None => nibbles::pack(blocks, &mut stripes, &affine, out)?,
        }
        return Ok(affine.input);
    }
    if layout.is_compressed {
        compressed::pack(s, layout, &mut stripes, &affine.bias[..layout.outputs], out)?;
        return Ok(affine.input);
    }
    let mut padded = vec![0; LANES * row];
    let mut floats = vec![0.0; layout.inputs.next_multiple_of(ROTATION)];

    for panel in 0..layout.panels() {
        let outputs = panel * LANES..layout.outputs.min((panel + 1) * LANES);
        let read = stripes.get(outputs.clone())?;
        let block = layout.block(panel, |start| &mut out[start..]);
        enter!(s, {
            padded[outputs.len() * row..].fill(0);
            let rows = read.chunks(stored_row).zip(padded.chunks_mut(row));
            for (output, (read, padded)) in outputs.zip(rows) {
                let mut set = |which: Trailer, value: f32| {
                    let at = block.vector(panel, which) + 4 * (output % LANES);
                    block.bytes[at..at + 4].copy_from_slice(&value.to_ne_bytes());
                };
                if let Some(float) = layout.quantized_from {
                    float.decode(read, &mut floats);
                    floats[layout.inputs..].fill(0.0);
                    set(Trailer::Scale(0), quantize(s, &mut floats, padded));
                } else {
                    padded[..stored_row].copy_from_slice(read);
                }
                describe::<S>(layout, &affine, output, padded, set);
            }
            let (start, stride) = (block.line(panel, 0), block.stride());
            let lines = block.bytes[start..].chunks_mut(stride);
            match layout.unit() {
                1 => interleave::<1>(&padded, lines),
                2 => interleave::<2>(&padded, lines),
                _ => interleave::<4>(&padded, lines),
            }
        });
    }
    Ok(affine.input)
}

/// Rotates a row and rounds it to int8. Returns the size of a step.
#[inline(always)]
fn quantize<S: Simd>(s: S, row: &mut [f32], out: &mut [u8]) -> f32 {
    math::rotate(s, row);
    let (step, inverse) = math::int8_step(row);
    for (out, x) in out.iter_mut().zip(row) {
        *out = math::round_to_i8(*x * inverse).cast_unsigned();
    }
    step
}

/// Fills in the trailer of one output, whose weights are `row`.
#[inline(always)]
fn describe<S: Simd>(
    layout: Layout,
    affine: &Affine,
    output: usize,
    row: &[u8],
    mut set: impl FnMut(Trailer, f32),
) {
    set(Trailer::Bias, affine.bias[output]);
    match layout.encoding {
        Encoding::Float(_) | Encoding::Int4(_) => {}
        Encoding::Fp8 { .. } => {
            for group in 0..layout.groups() {
                let scale = affine.scale[output * layout.groups() + group];
                set(Trailer::Scale(group), scale * Encoding::E4M3_UNIT);
            }
        }
        Encoding::WeightOnly { .. } => {
            for group in 0..layout.groups() {
                set(Trailer::Scale(group), affine.scale[output * layout.groups() + group]);
                set(Trailer::Offset(group), affine.offset[output * layout.groups() + group]);
            }
        }
        Encoding::Dynamic | Encoding::Static => {
            if layout.quantized_from.is_none() {
                set(Trailer::Scale(0), affine.scale[output]);
            }
            // Inputs that must be unsigned have 128 added. Like a zero point, that is undone here.
            let excess = affine.input.zero + i32::from(S::INT_DOT.excess());
            let sum: i32 = row.iter().map(|byte| i32::from(byte.cast_signed())).sum();
            let bias = affine.sum_bias.get(output).copied().unwrap_or(0);
            set(Trailer::Offset(0), cast(bias.wrapping_sub(excess.wrapping_mul(sum))));
        }
    }
}

/// Turns sixteen rows of `N`-byte units into lines, at the start of each of `lines`.
#[inline(always)]
pub(super) fn interleave<const N: usize>(rows: &[u8], lines: ChunksMut<u8>) {
    let units = rows.as_chunks::<N>().0;
    let steps = units.len() / LANES;
    let rows: [&[[u8; N]]; LANES] = std::array::from_fn(|lane| &units[lane * steps..][..steps]);
    for (step, line) in (0..steps).zip(lines) {
        for (unit, row) in line.as_chunks_mut().0[..LANES].iter_mut().zip(rows) {
            *unit = row[step];
        }
    }
}

#[inline(always)]
fn read_lane<const N: usize>(lines: Chunks<u8>, lane: usize, row: &mut [u8]) {
    for (unit, line) in row.as_chunks_mut::<N>().0.iter_mut().zip(lines) {
        *unit = line.as_chunks().0[lane];
    }
}
