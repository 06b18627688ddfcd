//! Linear layers, with the elementwise op that follows them fused in.

#![expect(unsafe_code, reason = "threads write different columns of the same rows")]

use std::ops::Range;

use bytemuck::cast_slice_mut;
use jumar_graph::{Encoding, Float};

use super::compressed::{self, Block};
use super::division::{BLOCK_ROWS, Division, Item, PANELS, Size};
pub use super::epilogue::Finish;
use super::epilogue::{Destination, Unscaled};
use super::input::Input;
use super::lora::{self, Update};
use super::nibbles;
use super::panels::{Packed, Trailer};
use super::tile::{
    self, Ahead, Inputs, Lines, MANY_ROWS, Product, Sums, TILE_ROWS, squares, widened,
};
use crate::memory::Disjoint;
use crate::simd::{LANES, Simd, enter, math};
use crate::thread_pool::ThreadPool;

const WIDTH: usize = PANELS * LANES;
/// Steps taken for all the rows of an item before the next, so that their lines stay in cache.
const CHUNK_STEPS: usize = 512;
/// Those for a few tiles of rows. The first waits for the first chunk, which nothing has prefetched.
const SHORT_CHUNK_STEPS: usize = 96;

/// Floats of scratch space that an item needs: its sums, a gate's, one group's, and a chunk of
/// weights in f32.
pub const SCRATCH: usize = 3 * BLOCK_ROWS * WIDTH + widened::scratch(PANELS, 2 * CHUNK_STEPS);

const _: () = assert!(WIDTH == nibbles::WIDTH && PANELS == compressed::PANELS);
const _: () = assert!(2 * BLOCK_ROWS * WIDTH + compressed::scratch() <= SCRATCH);
const _: () = assert!(2 * BLOCK_ROWS * WIDTH + nibbles::SCRATCH <= SCRATCH);

/// A matrix and its staged input rows.
#[derive(Clone, Copy)]
pub struct Term<'a, Rows = &'a [f32]> {
    pub matrix: Packed<'a>,
    pub inputs: Rows,
    pub stride: usize,
}

/// Where staged rows are.
#[derive(Clone, Copy)]
pub enum Staged<'a> {
    Shared(&'a [f32]),
    /// From this word on, among those that each thread stages for itself.
    Own(usize),
}

impl<'a> Term<'a> {
    fn shared(self) -> Term<'a, Staged<'a>> {
        Term { matrix: self.matrix, inputs: Staged::Shared(self.inputs), stride: self.stride }
    }
}

impl<'a> Term<'a, Staged<'a>> {
    #[inline(always)]
    fn found(&self, own: &'a [f32]) -> Term<'a> {
        let inputs = match self.inputs {
            Staged::Shared(inputs) => inputs,
            Staged::Own(start) => &own[start..],
        };
        Term { matrix: self.matrix, inputs, stride: self.stride }
    }
}

/// One result.
pub struct Target<'a> {
    pub rows: usize,
    pub term: Term<'a, Staged<'a>>,
    pub finish: Finish<Term<'a, Staged<'a>>, &'a [f32]>,
    pub out: Disjoint<'a, f32>,
    /// What adapters add to its term, and to its gate.
    pub updates: [Vec<Update<'a>>; 2],
}

/// Computes every target in one job, so that small ones share the threads. Each thread first stages
/// any `own` input, at the start of its scratch space.
pub fn matmul<S: Simd>(s: S, pool: &mut ThreadPool, targets: &[Target], own: Option<&Input>) {
    let size = |Target { rows, term, finish, .. }: &Target| {
        let gate = if let Finish::Gate(_, gate) = finish { gate } else { term };
        let grain = term.matrix.layout.grain().max(gate.matrix.layout.grain());
        Size { rows: *rows, panels: term.matrix.layout.panels(), grain }
    };
    let division = Division::new(&targets.iter().map(size).collect::<Vec<_>>(), pool.threads());
    let own_words = own.map_or(0, |input| input.start(input.forms.len()));
    let stage = |scratch: &mut [f32]| {
        if let Some(input) = own {
            let (out, scratch) = scratch.split_at_mut(own_words);
            input.stage_own(s, out, scratch);
        }
    };
    pool.run_after(&stage, division.items, &|item, scratch| {
        let (own, scratch) = scratch.split_at_mut(own_words);
        if let Some(item) = division.item(item) {
            item.run(s, &targets[item.target], own, scratch);
        }
    });
}

/// Computes products, each of so many rows, into one buffer, one after another.
pub fn one_after_another<'a, S: Simd>(
    s: S,
    pool: &mut ThreadPool,
    products: impl Iterator<Item = (usize, Term<'a>, Finish<Term<'a>, &'a [f32]>)>,
    mut out: &'a mut [f32],
) {
    let target = |(rows, term, finish): (usize, Term<'a>, Finish<_, _>)| {
        let own = out.split_off_mut(..rows * term.matrix.layout.outputs);
        Target {
            rows,
            term: term.shared(),
            finish: finish.map(Term::shared, |rows| rows),
            out: Disjoint::new(own.expect("there is room for each product")),
            updates: Default::default(),
        }
    };
    matmul(s, pool, &products.map(target).collect::<Vec<_>>(), None);
}

impl Item {
    fn run<'a, S: Simd>(&self, s: S, target: &Target<'a>, own: &'a [f32], scratch: &'a mut [f32]) {
        let size = [target.rows, target.term.matrix.layout.outputs];
        // SAFETY: no other item has both these rows and these columns.
        let out = unsafe { Destination::new(s, &target.out, size, self) };
        let (sums, rest) = scratch.split_at_mut(self.rows.len() * WIDTH);
        let (gates, spare) = rest.split_at_mut(sums.len());
        let mut product = |term: &Term<'a, _>, updates: &[Update], sums| {
            let mut product = self.product(s, &term.found(own), sums, spare);
            if !updates.is_empty() {
                product = enter!(s, product.scaled(s));
                let sums = (cast_slice_mut(product.sums), WIDTH);
                lora::expand(s, updates, (&self.rows, &self.panels), sums);
            }
            product
        };
        let finish = target.finish.map(|gate| product(&gate, &target.updates[1], gates), |it| it);
        let y = product(&target.term, &target.updates[0], sums);
        enter!(s, out.fill(s, &y, &finish));
    }

    fn product<'a, S: Simd>(
        &self,
        s: S,
        term: &Term<'a>,
        sums: &'a mut [f32],
        spare: &mut [f32],
    ) -> Unscaled<'a> {
        let layout = term.matrix.layout;
        let (steps, words) = (0..layout.steps(), &term.inputs[self.rows.start * term.stride..]);
        let inputs = Inputs { words, rows: self.rows.len(), stride: term.stride };
        match layout.encoding {
            _ if const { S::DECOMPRESSES } && layout.is_compressed => {
                let block = Block::of(layout, term.matrix.bytes, self.panels.start);
                compressed::multiply(s, (block, &self.panels), inputs, sums, spare);
            }
            Encoding::Float(Float::Bf16) => self.sum::<S, tile::Bf16>(s, term, steps, sums, spare),
            Encoding::Float(Float::F16) => self.sum::<S, tile::F16>(s, term, steps, sums, spare),
            Encoding::Float(Float::F32) => self.sum::<S, tile::F32>(s, term, steps, sums, spare),
            Encoding::Dynamic | Encoding::Static => match const { S::INT_DOT.inputs() } {
                2 => self.sum::<S, tile::Int8Pairs>(s, term, steps, sums, spare),
                _ => self.sum::<S, tile::Int8Fours>(s, term, steps, sums, spare),
            },
            Encoding::WeightOnly { group } => {
                self.by_group::<S, tile::Bytes>(s, term, group, sums, spare)
            }
            Encoding::Fp8 { group } => self.by_group::<S, tile::E4m3>(s, term, group, sums, spare),
            Encoding::Int4(int4) => {
                let block = (layout.blocks(int4), term.matrix.bytes, self.panels.start / PANELS);
                nibbles::multiply(s, block, inputs, sums, spare);
            }
        }
        let mut product = Unscaled::finished(cast_slice_mut(sums));
        let block = || term.matrix.block(self.panels.start);
        match layout.encoding {
            Encoding::Int4(int4) => {
                let block = self.panels.start / PANELS;
                [product.bias, product.scale] =
                    layout.blocks(int4).bias_and_scale(term.matrix.bytes, block);
                product.steps = Some(inputs);
            }
            Encoding::Dynamic | Encoding::Static => {
                let block = block();
                let vectors = |which| block.trailers(&self.panels, which);
                (product.bias, product.scale) =
                    (vectors(Trailer::Bias), vectors(Trailer::Scale(0)));
                (product.offset, product.steps) = (vectors(Trailer::Offset(0)), Some(inputs));
            }
            _ if layout.is_compressed => {
                let block = Block::of(layout, term.matrix.bytes, self.panels.start);
                product.bias = block.biases(&self.panels);
            }
            _ => product.bias = block().trailers(&self.panels, Trailer::Bias),
        }
        product
    }

    /// Sums the products of each `group` of inputs apart, and adds them up under their scales.
    fn by_group<S: Simd, P: Product<S>>(
        &self,
        s: S,
        term: &Term,
        group: usize,
        sums: &mut [f32],
        spare: &mut [f32],
    ) {
        let ((products, spare), inputs) =
            (spare.split_at_mut(sums.len()), term.matrix.layout.inputs);
        sums.fill(0.0);
        for (index, first) in (0..inputs).step_by(group).enumerate() {
            let steps = first..inputs.min(first + group);
            self.sum::<S, P>(s, term, steps.clone(), products, spare);
            enter!(s, self.add_group(s, term, (index, steps), products, sums));
        }
    }

    /// Sums the products of the lines in `steps`.
    fn sum<S: Simd, P: Product<S>>(
        &self,
        s: S,
        term: &Term,
        steps: Range<usize>,
        out: &mut [f32],
        spare: &mut [f32],
    ) {
        let block = term.matrix.block(self.panels.start);
        let panels: [_; PANELS] = std::array::from_fn(|i| block.line(self.panels.start + i, 0));
        let (rows, stride) = (self.rows.len(), block.stride());
        // Several passes share the prefetching of the next chunk, unless most of that is for other items.
        let is_streamed = rows * PANELS <= S::ACCUMULATORS
            || rows < MANY_ROWS && self.panels.len() < block.panels;
        let most = match rows {
            ..MANY_ROWS if !is_streamed => SHORT_CHUNK_STEPS,
            _ => CHUNK_STEPS,
        };
        for chunk in tile::chunks(steps.clone(), most) {
            let (bytes, size) = (&block.bytes[chunk.start * stride..], chunk.len() * stride);
            let ahead = match is_streamed {
                true => Ahead::Along(PANELS * S::STREAM_AHEAD),
                false => Ahead::Span(bytes.as_ptr().wrapping_add(size), size),
            };
            let lines =
                Lines::of(bytes, &panels[..self.panels.len()], [chunk.len(), stride], ahead);
            let sums = Sums { values: out, stride: WIDTH, resume: chunk.start > steps.start };
            let words = &term.inputs[self.rows.start * term.stride + chunk.start * P::WORDS..];
            let inputs = Inputs { words, rows, stride: term.stride };
            // At 256 rows on Ice Lake, a copy in f32 gains 6% to 10% with bf16, and 30% with f16.
            if const { S::SLOW_TO_WIDEN && P::WIDENS } && rows >= MANY_ROWS {
                widened::multiply::<S, P, PANELS>(s, inputs, &lines, sums, spare);
            } else if const { P::SQUARE.is_some() } && rows > TILE_ROWS {
                squares::multiply::<S, P>(s, inputs, &lines, sums, spare);
            } else {
                tile::multiply::<S, P>(s, inputs, &lines, sums);
            }
        }
    }

    /// Adds `scale * (products - offset * Σ x)` for one group of a matrix with float inputs.
    #[inline(always)]
    fn add_group<S: Simd>(
        &self,
        s: S,
        term: &Term,
        (group, inputs): (usize, Range<usize>),
        products: &[f32],
        sums: &mut [f32],
    ) {
        let block = term.matrix.block(self.panels.start);
        let rows = sums.chunks_exact_mut(WIDTH).zip(products.chunks_exact(WIDTH));
        for (row, (sums, products)) in self.rows.clone().zip(rows) {
            let x = &term.inputs[row * term.stride..][inputs.clone()];
            let has_offsets = term.matrix.layout.has_offsets();
            let minus_total = if has_offsets { -math::sum(s, x) } else { 0.0 };
            let vectors = sums.as_chunks_mut().0.iter_mut().zip(products.as_chunks().0);
            for (panel, (sum, product)) in self.panels.clone().zip(vectors) {
                let scale = s.load(&block.trailer(panel, Trailer::Scale(group)));
                let mut centred = s.load(product);
                if has_offsets {
                    let offset = s.load(&block.trailer(panel, Trailer::Offset(group)));
                    centred = s.mul_add(offset, s.splat(minus_total), centred);
                }
                *sum = s.lanes(s.mul_add(centred, scale, s.load(sum)));
            }
        }
    }
}
