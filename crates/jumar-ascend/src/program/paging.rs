//! The slots, block tables and masks of a step, which all layers with one window share.
//!
//! Nothing on the device checks a page's number, a table's width or a mask's size.

use std::ops::Range;

use bytemuck::cast_slice;
use jumar_graph::{Cache, CachePool, SequenceRows};

use super::cache::KvCache;
use crate::device::{Outcome, Region, Stream, Tensor, Type, part_bytes};
use crate::half::Half;
use crate::lower::Routine;

/// Attention with several queries for a sequence takes no more sequences than this.
const MOST_CHUNKS: usize = 2000;
/// What a mask adds to the score of a key that is not seen.
const HIDDEN: f32 = -10_000.0;
/// An NZ mask is cut into tiles with this side.
const TILE: usize = 16;

pub struct Paging {
    /// Where in the cache each row's key and value go.
    pub slots: Tensor<'static>,
    pub calls: Vec<Call>,
}

/// One launch of attention, for some consecutive rows of the step.
pub struct Call {
    pub rows: Range<usize>,
    pub table: Tensor<'static>,
    /// The keys that each row of the table has.
    pub lengths: Numbers,
    /// The mask and the queries of each sequence, unless every row is a decode.
    pub chunks: Option<(Tensor<'static>, Numbers)>,
}

/// Some chips read these on the device, and others on the host.
pub struct Numbers(Tensor<'static>, Vec<i32>);

/// The most that a step covers.
pub struct Bounds {
    rows: usize,
    sequences: usize,
    context: usize,
}

/// Makes and uploads a [`Paging`].
pub struct Pager<'a> {
    pub stream: &'a mut Stream,
    pub cache: &'a KvCache,
    /// The memory that is left for it.
    pub memory: &'a mut Region,
    pub window: Option<usize>,
    pub half: Half,
    pub is_nz: bool,
}

impl Numbers {
    pub fn tensor(&self) -> Tensor<'_> {
        self.0.with_host(&self.1)
    }
}

impl Bounds {
    /// A graph that promises no reach may use all of the cache, if its `size` is known.
    pub fn of(routine: &Routine, size: Option<Cache>) -> Self {
        let graph = &routine.graph;
        let paged = graph.nodes().find(|(_, node)| node.op.pool().is_some());
        let rows = paged.map_or(0, |(_, node)| {
            graph.extents()[node.shape.rows.dim.index()].most * node.shape.rows.times
        });
        let held = size.map_or(rows, |it| it.blocks.full.max(it.blocks.window) * it.block_size);
        let (context, sequences) =
            graph.bounds().map_or((held, rows), |it| (it.context, it.sequences));
        Self { rows, sequences: sequences.min(rows), context }
    }

    /// The memory that the pagings of one step can take.
    pub fn bytes(&self, routine: &Routine, page: usize) -> usize {
        let mut windows: Vec<_> = routine.graph.kv_layers().iter().map(|it| it.window).collect();
        windows.sort_unstable();
        windows.dedup();
        let Self { rows, sequences, context } = *self;
        let calls = 1 + sequences.div_ceil(MOST_CHUNKS);
        let each = |window: Option<usize>| {
            let keys = window.map_or(context, |window| context.min(window + rows + page));
            let (entries, mask) = match routine.has_chunks {
                true => (sequences, (rows + calls * TILE) * keys.next_multiple_of(TILE)),
                false => (rows, 0),
            };
            let numbers = rows + entries * (keys.div_ceil(page) + 2);
            4 * numbers + 2 * mask + (1 + 4 * calls) * 2 * part_bytes(0)
        };
        windows.into_iter().map(each).sum()
    }
}

impl Pager<'_> {
    /// The decodes at the start of a step are one call, so that only prompts need a mask. A window
    /// needs one for all rows, because it can begin in the middle of a page.
    pub fn page(&mut self, sequences: &[SequenceRows], has_chunks: bool) -> Outcome<Paging> {
        let sequences: Vec<_> = sequences.iter().filter(|it| !it.positions.is_empty()).collect();
        let (cache, pool) = (self.cache, CachePool::of_window(self.window));
        let slots = sequences.iter().flat_map(|it| {
            let slot =
                |at| cache.page_of(it.tables.blocks(pool), at) * cache.page + at % cache.page;
            it.positions.clone().map(slot)
        });
        let Numbers(slots, _) = self.numbers(slots)?;

        let decodes = match self.window {
            Some(_) => 0,
            None if has_chunks => sequences.iter().take_while(|it| it.positions.len() == 1).count(),
            None => sequences.len(),
        };
        let (decodes, chunks) = sequences.split_at(decodes);
        let rows =
            decodes.iter().flat_map(|it| it.positions.clone().map(move |at| (*it, 0..at + 1)));
        let rows: Vec<_> = rows.collect();
        let mut calls = Vec::new();
        if !rows.is_empty() {
            let (table, lengths) = self.table(&rows)?;
            calls.push(Call { rows: 0..rows.len(), table, lengths, chunks: None });
        }
        for group in chunks.chunks(MOST_CHUNKS) {
            let call = self.chunks(group, calls.last().map_or(0, |call| call.rows.end))?;
            calls.push(call);
        }
        Ok(Paging { slots, calls })
    }

    fn chunks(&mut self, sequences: &[&SequenceRows], first_row: usize) -> Outcome<Call> {
        let (window, page) = (self.window.unwrap_or(usize::MAX), self.cache.page);
        let first_seen = |position: usize| (position + 1).saturating_sub(window);
        // Pages before the window are left out of the table, since they may be another's by now.
        let keys =
            |it: &SequenceRows| first_seen(it.positions.start) / page * page..it.positions.end;
        let entries: Vec<(&SequenceRows, Range<usize>)> =
            sequences.iter().map(|it| (*it, keys(it))).collect();
        let seen = entries.iter().flat_map(|(it, keys)| {
            it.positions.clone().map(|at| first_seen(at) - keys.start..at + 1 - keys.start)
        });
        let seen: Vec<Range<usize>> = seen.collect();
        let (table, lengths) = self.table(&entries)?;
        let queries = self.numbers(sequences.iter().map(|it| it.positions.len()))?;
        let chunks = Some((self.mask(&seen)?, queries));
        Ok(Call { rows: first_row..first_row + seen.len(), table, lengths, chunks })
    }

    /// The pages of each sequence's `keys`, and how many keys there are.
    fn table(
        &mut self,
        entries: &[(&SequenceRows, Range<usize>)],
    ) -> Outcome<(Tensor<'static>, Numbers)> {
        let (cache, pool) = (self.cache, CachePool::of_window(self.window));
        let width =
            entries.iter().map(|(_, keys)| keys.len().div_ceil(cache.page)).max().unwrap_or(0);
        // A shorter row repeats its last page, so that nothing in it is out of range.
        let pages = entries.iter().flat_map(|(it, keys)| {
            let position =
                move |column: usize| (keys.start + column * cache.page).min(keys.end - 1);
            (0..width).map(move |column| cache.page_of(it.tables.blocks(pool), position(column)))
        });
        let table = self.numbers(pages)?.0.shaped(&[entries.len(), width]);
        Ok((table, self.numbers(entries.iter().map(|(_, keys)| keys.len()))?))
    }

    /// A mask that hides all but the keys that each row has `seen`.
    fn mask(&mut self, seen: &[Range<usize>]) -> Outcome<Tensor<'static>> {
        let longest = seen.iter().map(|keys| keys.end).max().unwrap_or(0);
        // The ND layout is the NZ one with a single strip.
        let (rows, strip, strips) = match self.is_nz {
            true => (seen.len().next_multiple_of(TILE), TILE, longest.div_ceil(TILE)),
            false => (seen.len(), longest, 1),
        };
        let (mut mask, hidden) = (vec![0u16; strips * rows * strip], self.half.bits(HIDDEN));
        for (row, seen) in seen.iter().enumerate() {
            for mut keys in [0..seen.start, seen.end..strips * strip] {
                while !keys.is_empty() {
                    let (number, column) = (keys.start / strip, keys.start % strip);
                    let count = keys.len().min(strip - column);
                    mask[(number * rows + row) * strip + column..][..count].fill(hidden);
                    keys.start += count;
                }
            }
        }
        let shape = if self.is_nz { &[1, strips, rows, strip][..] } else { &[rows, strip] };
        Ok(self.upload(cast_slice(&mask))?.tensor(Type::Half(self.half), shape).nz(self.is_nz))
    }

    fn numbers(&mut self, numbers: impl Iterator<Item = usize>) -> Outcome<Numbers> {
        let numbers: Vec<_> = numbers.map(|number| number as i32).collect();
        Ok(Numbers(self.upload(cast_slice(&numbers))?.tensor(Type::I32, &[numbers.len()]), numbers))
    }

    fn upload(&mut self, bytes: &[u8]) -> Outcome<Region> {
        let region = self.memory.part(0..bytes.len());
        *self.memory = self.memory.part(part_bytes(bytes.len())..self.memory.bytes());
        self.stream.upload(bytes, region).map(|()| region)
    }
}
