//! How keys and values lie in memory, and writing them there.
//!
//! A *tile* holds sixteen consecutive positions of one head. Its keys are transposed, so that
//! they are a panel with a position in each lane. Its values are padded to whole vectors, so that
//! they are panels too, one after the other. Both are integers, with a scale for each key and each
//! value.
//!
//! At 16 bits that is about as accurate as f16, cannot overflow, and on x86 multiplies up to twice
//! as fast. A lane then holds a pair: two channels of a key, or one channel of two values.

#![expect(unsafe_code, reason = "threads write different tiles of the same cache")]

use std::ops::Range;

use bytemuck::{cast, cast_slice_mut};
use jumar_graph::{BlockId, CachePool, Heads, KvScales, SequenceRows};

use super::rows::HeadRows;
use super::tile::Shorts;
use crate::memory::Disjoint;
use crate::simd::{LANES, Simd, enter, math};
use crate::thread_pool::ThreadPool;

/// The largest magnitude in a 16-bit value. The bits left over go to the weights of their sum.
pub const VALUE_PEAK: f32 = 8191.0;

/// The largest head.
pub const MAX_HEAD: usize = 512;

/// What is done to each channel of a layer's int8 keys and values.
#[derive(Clone)]
pub enum Scaling {
    /// The checkpoint's scales, which replace those of each position.
    Calibrated(KvScales),
    /// What each channel of a key is divided by, before the key gets its own scale.
    Balanced(Vec<f32>),
}

impl Scaling {
    /// What each channel of a stored key must be multiplied by.
    pub fn keys(&self) -> &[f32] {
        match self {
            Self::Calibrated(scales) => &scales.key_scale,
            Self::Balanced(sizes) => sizes,
        }
    }
}

/// The layout of a tile.
#[derive(Clone, Copy, Debug)]
pub struct Tile {
    pub heads: Heads,
    pub int8: bool,
}

impl Tile {
    /// Bytes in an element.
    pub fn element(self) -> usize {
        if self.int8 { 1 } else { 2 }
    }

    /// Elements in a lane: one that is widened to a float, or a pair that is multiplied as it is.
    pub fn depth(self) -> usize {
        if self.int8 { 1 } else { 2 }
    }

    /// Whether queries and weights must be 16-bit integers too, rather than floats.
    pub fn multiplies_shorts<S: Simd>(self) -> bool {
        S::DOT_SHORTS && !self.int8
    }

    /// Elements in a row of values.
    pub fn padded(self) -> usize {
        self.heads.size.next_multiple_of(LANES)
    }

    /// Bytes in a panel of values. It is in one piece because a CPU with few registers reads one
    /// panel at a time, and memory gives runs faster than scattered lines.
    pub fn panel_bytes(self) -> usize {
        LANES * LANES * self.element()
    }

    pub fn values_start(self) -> usize {
        (self.heads.size * LANES * self.element()).next_multiple_of(64)
    }

    /// Where it has a vector of key scales, and then one of value scales.
    pub fn scales_start(self) -> usize {
        self.values_start() + LANES * self.padded() * self.element()
    }

    pub fn bytes(self) -> usize {
        self.scales_start() + 2 * 4 * LANES
    }

    /// Bytes for one position of all heads.
    pub fn token_bytes(self) -> usize {
        self.heads.kv * self.bytes() / LANES
    }
}

/// Where one layer's tiles lie. A block holds all the layers of its pool, so that a pool fills from its start
/// and untouched blocks take no memory.
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub tile: Tile,
    pub pool: CachePool,
    pub block_bytes: usize,
    pub block_tiles: usize,
    /// Where this layer begins in a block.
    pub start: usize,
    /// What is done to each channel, if it is int8.
    pub scales: Option<&'a Scaling>,
}

impl Layer<'_> {
    /// The start of the tile with positions from `16 * index`.
    #[inline(always)]
    pub fn locate(&self, blocks: &[BlockId], head: usize, index: usize) -> usize {
        let block = blocks[index / self.block_tiles].index() * self.block_bytes;
        block + self.start + head * self.head_bytes() + index % self.block_tiles * self.tile.bytes()
    }

    /// From a tile to the next head's.
    #[inline(always)]
    fn head_bytes(&self) -> usize {
        self.block_tiles * self.tile.bytes()
    }
}

/// Rows of keys and values, for the positions of each sequence in turn.
pub struct NewRows<'a> {
    pub k: HeadRows<'a>,
    pub v: &'a [f32],
    pub sequences: &'a [SequenceRows<'a>],
}

/// New rows that go to the same tile of each head.
struct Span {
    /// Where the first head's tile begins.
    tile: usize,
    rows: Range<usize>,
    /// The lane of the first row.
    lane: usize,
}

/// Puts new rows in the cache. Threads share out the tiles, and their heads if those are too few.
pub fn write<S: Simd>(s: S, pool: &mut ThreadPool, new: NewRows, layer: Layer, cache: &mut [u8]) {
    let Heads { kv: heads, size, .. } = layer.tile.heads;
    let (spans, cache) = (spans(new.sequences, layer), Disjoint::new(cache));
    let mut tiles: Vec<_> = spans.chunk_by(|a, b| a.tile == b.tile).collect();
    // In the order of their rows, so that a thread gets those that it has just computed.
    tiles.sort_by_key(|spans| spans[0].rows.start);
    let parts = if tiles.len() < pool.threads() { heads } else { 1 };
    pool.run(tiles.len() * parts, &|item, room| {
        let (spans, part) = (tiles[item / parts], item % parts);
        enter!(s, {
            for head in part * heads / parts..(part + 1) * heads / parts {
                let start = spans[0].tile + head * layer.head_bytes();
                // SAFETY: all the spans of one head's tile are in one item.
                let tile = unsafe { cache.part(start, layer.tile.bytes()) };
                // A key is spread over many lines, and stores would ask for them one by one.
                tile.chunks(64).for_each(|line| s.claim(line.as_ptr()));
                for (lane, row) in spans.iter().flat_map(|it| (it.lane..).zip(it.rows.clone())) {
                    let place = (row * heads + head) * size..(row * heads + head + 1) * size;
                    let (v, k) = (&new.v[place.clone()], new.k.head(s, (row, place), room));
                    Entry { layer, lane, first: head * size }.write(s, k, v, tile);
                }
            }
        });
    });
}

/// Cuts the new rows at the edges of tiles. No scheduler gives two sequences one tile to write, but
/// soundness must not rest on that, so the spans of a tile are put together, in their own order.
fn spans(sequences: &[SequenceRows], layer: Layer) -> Vec<Span> {
    let mut spans: Vec<Span> = Vec::new();
    for SequenceRows { positions, tables } in sequences {
        let blocks = tables.blocks(layer.pool);
        for index in positions.start / LANES..positions.end.div_ceil(LANES) {
            let own = positions.start.max(index * LANES)..positions.end.min((index + 1) * LANES);
            let row = spans.last().map_or(0, |last| last.rows.end);
            let (tile, rows) = (layer.locate(blocks, 0, index), row..row + own.len());
            spans.push(Span { tile, rows, lane: own.start % LANES });
        }
    }
    spans.sort_by_key(|span| span.tile);
    spans
}

/// One position of one head, whose channels begin at `first`.
struct Entry<'a> {
    layer: Layer<'a>,
    lane: usize,
    first: usize,
}

impl Entry<'_> {
    #[inline(always)]
    fn write<S: Simd>(&self, s: S, k: &[f32], v: &[f32], tile: &mut [u8]) {
        let layout = self.layer.tile;
        let (tile, steps) = tile.split_at_mut(layout.scales_start());
        let (keys, values) = tile.split_at_mut(layout.values_start());
        let lane = self.lane % LANES;
        let (key_step, value_step) = if layout.int8 {
            let mut balanced;
            let (k, scales) = match self.layer.scales {
                None => (k, None),
                Some(Scaling::Calibrated(scales)) => (k, Some(scales)),
                Some(Scaling::Balanced(sizes)) => {
                    balanced = [0.0; MAX_HEAD];
                    let balanced = &mut balanced[..k.len()];
                    math::zip!(s, [k, &sizes[self.first..]], balanced, |[k, size]| s.div(k, size));
                    (&*balanced, None)
                }
            };
            let column = keys.as_chunks_mut::<LANES>().0.iter_mut().map(|line| &mut line[lane]);
            let panels = cast_slice_mut::<u8, [[u8; LANES]; LANES]>(values);
            let row = panels.iter_mut().flat_map(|panel| &mut panel[lane]);
            (
                self.quantize(k, scales.map(|c| (&c.key_scale[..], &c.key_offset[..])), column),
                self.quantize(v, scales.map(|c| (&c.value_scale[..], &c.value_offset[..])), row),
            )
        } else {
            let unit = Shorts::unit::<S>();
            (unit * self.put_key(s, k, keys), unit * self.put_value(s, v, values))
        };

        // Rows that do not see a position multiply its value's scale by zero, so that must always
        // be finite. A NaN in the key's, which they mask, shows a fault in exactly the other rows.
        let steps = cast_slice_mut::<u8, [f32; LANES]>(steps);
        if lane == 0 {
            steps[1] = [0.0; LANES];
        }
        (steps[0][lane], steps[1][lane]) =
            if value_step.is_nan() { (f32::NAN, 0.0) } else { (key_step, value_step) };
    }

    /// Rounds a key to 16 bits, and returns its step.
    #[inline(always)]
    fn put_key<S: Simd>(&self, s: S, k: &[f32], keys: &mut [u8]) -> f32 {
        let (step, inverse) = math::unit_step(s, k);
        let lines = cast_slice_mut::<u8, [u32; LANES]>(keys).chunks_mut(LANES / 2);
        for (k, lines) in k.chunks(LANES).zip(lines) {
            let pairs: [u32; LANES / 2] = cast(math::round_to_shorts(s, s.load_part(k), inverse));
            for (line, pair) in lines.iter_mut().zip(pairs) {
                line[self.lane % LANES] = pair;
            }
        }
        step
    }

    /// Stores a value in the cache's format.
    #[inline(always)]
    fn put_value<S: Simd>(&self, s: S, v: &[f32], values: &mut [u8]) -> f32 {
        let (step, inverse) = math::step(math::peak(v) / VALUE_PEAK);
        let panels = cast_slice_mut::<u8, [[f32; LANES]; LANES / 2]>(values);
        for (v, panel) in v.chunks(LANES).zip(panels) {
            let line = &mut panel[self.lane % LANES / 2];
            let new = s.mul_add(s.load_part(v), s.splat(inverse), s.splat(math::ROUNDER));
            *line = s.lanes(match self.lane % 2 {
                0 => s.add_int(s.and(s.load(line), 0xffff_0000), s.and(new, 0xffff)),
                _ => s.add_int(s.and(s.load(line), 0xffff), s.shift_left(new, 16)),
            });
        }
        step
    }

    /// Rounds `x` to int8, and returns what its products must be multiplied by.
    #[inline(always)]
    fn quantize<'o>(
        &self,
        x: &[f32],
        calibrated: Option<(&[f32], &[f32])>,
        out: impl Iterator<Item = &'o mut u8>,
    ) -> f32 {
        let (step, inverse) = math::int8_step(x);
        if let Some((scales, offsets)) = calibrated {
            let channels = scales[self.first..].iter().zip(&offsets[self.first..]);
            for ((out, x), (scale, offset)) in out.zip(x).zip(channels) {
                *out = math::round_to_i8(x / scale + offset).cast_unsigned();
            }
            return if step.is_nan() { step } else { 1.0 };
        }
        for (out, x) in out.zip(x) {
            *out = math::round_to_i8(x * inverse).cast_unsigned();
        }
        step
    }
}
