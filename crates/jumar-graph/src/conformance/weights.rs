//! A checkpoint that has every tensor: random, but the same each time that it is read.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use crate::{
    Affine, Checkpoint, Encoding, Float, Int4, KvLayer, KvScales, LatentScales, Matrix, Norm,
    NormWeights, Parameter, Result, StaticInput, View,
};

/// Random weights that keep values near 1, all in one encoding.
#[derive(Clone, Copy, Debug)]
pub struct RandomWeights {
    /// Chooses the values.
    pub seed: u64,
    /// The encoding of every matrix. Each has as many four-bit groups as its rows need.
    pub encoding: Encoding,
    /// Whether there are scales for an int8 KV cache. They suit keys and values in `-1..1`.
    pub kv_scales: bool,
}

/// `count` numbers drawn evenly from `range`.
pub fn draw(rng: &mut SmallRng, count: usize, range: Range<f32>) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(range.clone())).collect()
}

/// Moves a row of a router's logits apart, in the same order, to numbers that 16 bits hold exactly.
pub fn separate(logits: &mut [f32]) {
    let mut order: Vec<_> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    order.into_iter().enumerate().for_each(|(rank, at)| logits[at] = 1.0 - rank as f32 / 8.0);
}

impl RandomWeights {
    /// The weights that `matrix` is drawn from. A transpose is always of floats.
    fn of(self, matrix: &Matrix) -> Self {
        let encoding = match (matrix.view, self.encoding) {
            (_, Encoding::Float(_)) => self.encoding,
            (View::Transposed, _) => Encoding::Float(Float::F16),
            (_, Encoding::Int4(int4)) => {
                let Int4 { group, groups, .. } = Int4::new(int4.group, matrix.stored_columns);
                Encoding::Int4(Int4 { group, groups, ..int4 })
            }
            (_, other) => other,
        };
        Self { encoding, ..self }
    }

    /// The [`Affine::group_of`] of the whole tensor.
    fn group_of(&self, matrix: &Matrix) -> Vec<u32> {
        let Encoding::Int4(Int4 { group, is_scattered: true, .. }) = self.encoding else {
            return Vec::new();
        };
        let mut groups: Vec<_> = (0..matrix.stored_columns).map(|at| (at / group) as u32).collect();
        groups.shuffle(&mut self.rng(&matrix.path));
        groups
    }

    fn rng(&self, name: impl Hash) -> SmallRng {
        let mut hasher = DefaultHasher::new();
        (self.seed, name).hash(&mut hasher);
        SmallRng::seed_from_u64(hasher.finish())
    }
}

impl Checkpoint for RandomWeights {
    fn encoding(&self, matrix: &Matrix) -> Result<Encoding> {
        Ok(self.of(matrix).encoding.part(matrix, &self.group_of(matrix)))
    }

    fn check_norm(&self, _: &Norm) -> Result<()> {
        Ok(())
    }

    fn check_parameter(&self, _: &Parameter) -> Result<()> {
        Ok(())
    }

    fn read_parameter(&self, parameter: &Parameter) -> Result<Vec<f32>> {
        let Parameter { name, rows, stored_rows, width } = parameter;
        let all = draw(&mut self.rng(name), stored_rows * width, -2.0..1.0);
        Ok(all[rows.start * width..rows.end * width].to_vec())
    }

    fn read_rows(&self, matrix: &Matrix, rows: Range<usize>, out: &mut [u8]) -> Result<()> {
        let encoding = self.of(matrix).encoding;
        let (reach, bytes) = ((3.0 / matrix.stored_columns as f32).sqrt(), encoding.bytes());
        let mut whole = vec![0; matrix.stored_columns * bytes];
        for (row, out) in rows.zip(out.chunks_mut(matrix.inputs() * bytes)) {
            let mut rng = self.rng((&matrix.path, matrix.stored_row(row)));
            match encoding {
                Encoding::Float(float) => {
                    float.encode(&draw(&mut rng, matrix.stored_columns, -reach..reach), &mut whole);
                }
                Encoding::Int4(_) => whole.fill_with(|| rng.random_range(-8..8i8).cast_unsigned()),
                // All but the two NaNs.
                Encoding::Fp8 { .. } => {
                    whole.fill_with(|| rng.random_range(0..127) | rng.random::<u8>() & 128);
                }
                // All 256 values, since -128 is where saturating shortcuts go wrong.
                _ => rng.fill(&mut whole[..]),
            }
            out.copy_from_slice(&whole[matrix.columns.start * bytes..][..out.len()]);
        }
        Ok(())
    }

    fn read_affine(&self, matrix: &Matrix) -> Result<Affine> {
        if matrix.view == View::Transposed {
            return Ok(Affine { bias: vec![0.0; matrix.outputs()], ..Affine::default() });
        }
        let (rng, outputs) = (&mut self.rng(&matrix.path), matrix.stored_rows);
        let unit = (3.0 / matrix.stored_columns as f32).sqrt() / 127.0;
        let mut affine = Affine { bias: draw(rng, outputs, -0.5..0.5), ..Affine::default() };
        let encoding = self.of(matrix).encoding;
        match encoding {
            Encoding::Float(_) => {}
            Encoding::Dynamic => affine.scale = draw(rng, outputs, 0.5 * unit..unit),
            Encoding::Static => {
                // Small enough a step that inputs near 1 are clipped at both ends.
                let (scale, offset) = (0.006, rng.random_range(-20..20));
                let zero = if rng.random() { offset } else { 0 };
                affine.input = StaticInput { scale, offset: offset as f32, zero };
                affine.scale = draw(rng, outputs, 0.5 * unit * scale..unit * scale);
                affine.sum_bias = (0..outputs).map(|_| rng.random_range(-5000..5000)).collect();
            }
            Encoding::WeightOnly { group } => {
                let count = outputs * matrix.stored_columns / group;
                affine.scale = draw(rng, count, 0.5 * unit..unit);
                affine.offset = draw(rng, count, -8.0..8.0);
            }
            Encoding::Int4(Int4 { groups, has_offsets, .. }) => {
                // Checkpoints store these scales in 16 bits.
                let scales = draw(rng, outputs * groups, 6.0 * unit..12.0 * unit).into_iter();
                affine.scale = scales.map(|scale| half::bf16::from_f32(scale).to_f32()).collect();
                let most = if has_offsets { 8i8 } else { 0 };
                let offset = |_| f32::from(rng.random_range(-most..=most));
                affine.offset = (0..outputs * groups).map(offset).collect();
                affine.group_of = self.group_of(matrix);
            }
            Encoding::Fp8 { group } => {
                let count = outputs * matrix.stored_columns.div_ceil(group);
                affine.scale = draw(rng, count, 0.3 * unit..0.6 * unit);
            }
        }
        Ok(affine.part(matrix, encoding))
    }

    fn read_norm(&self, norm: &Norm) -> Result<NormWeights> {
        let rng = &mut self.rng(&norm.path);
        let gain = draw(rng, norm.width, 0.5..1.5);
        Ok(NormWeights { gain, bias: draw(rng, norm.width, -0.5..0.5) })
    }

    fn read_kv_scales(&self, layer: &KvLayer) -> Result<Option<KvScales>> {
        let (rng, channels) = (&mut self.rng(&layer.path), layer.stored_kv * layer.heads.size);
        let mut draw = |range| draw(rng, channels, range)[layer.channels()].to_vec();
        Ok(self.kv_scales.then(|| KvScales {
            key_scale: draw(0.009..0.012),
            key_offset: draw(-10.0..10.0),
            value_scale: draw(0.009..0.012),
            value_offset: draw(-10.0..10.0),
        }))
    }

    fn read_latent_scales(&self, path: &str, heads: Range<usize>) -> Result<Option<LatentScales>> {
        let mut query = draw(&mut self.rng(path), heads.end, 0.008..0.012);
        let query = query.split_off(heads.start);
        Ok(self.kv_scales.then_some(LatentScales { query, latent: 0.009 }))
    }
}
