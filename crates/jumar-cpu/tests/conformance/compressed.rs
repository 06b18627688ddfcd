//! Compressed bf16 gives back every weight, also those that trained matrices rarely have.

use std::ops::Range;

use jumar_graph::conformance::RandomWeights;
use jumar_graph::{
    Affine, Backend, Builder, Cache, Checkpoint, Data, Encoding, Float, KvLayer, KvScales, Matrix,
    Norm, NormWeights, Parameter, Projection, Result, Step,
};

use crate::{plain, sets};

const OUTPUTS: usize = 214;
const INPUTS: usize = 203;
const RANDOM: RandomWeights =
    RandomWeights { seed: 0, encoding: Encoding::Float(Float::Bf16), kv_scales: false };

/// The first block has ordinary weights with zeros and outliers among them, the second has every
/// magnitude that is normal, the third has only ordinary ones, and the fourth is close to the largest.
fn weight(output: usize, input: usize) -> f32 {
    let random = ((output * INPUTS + input) as u32).wrapping_mul(0x9e37_79b9).rotate_left(13);
    let exponent = match (output / 64, random % 401) {
        (0, 0) => return 0.0,
        (0, 1) => 160,
        (0 | 2, _) => 110 + random % 12,
        (1, _) => 1 + random % 254,
        _ => 250 + random % 4,
    };
    f32::from_bits(random & 0x807f_0000 | exponent << 23)
}

struct Odd;

impl Checkpoint for Odd {
    fn encoding(&self, matrix: &Matrix) -> Result<Encoding> {
        RANDOM.encoding(matrix)
    }

    fn read_rows(&self, _: &Matrix, rows: Range<usize>, out: &mut [u8]) -> Result<()> {
        let all: Vec<_> = rows.flat_map(|row| (0..INPUTS).map(move |at| weight(row, at))).collect();
        Float::Bf16.encode(&all, out);
        Ok(())
    }

    fn read_affine(&self, matrix: &Matrix) -> Result<Affine> {
        Ok(Affine { bias: vec![0.0; OUTPUTS], ..RANDOM.read_affine(matrix)? })
    }

    fn check_norm(&self, norm: &Norm) -> Result<()> {
        RANDOM.check_norm(norm)
    }

    fn check_parameter(&self, parameter: &Parameter) -> Result<()> {
        RANDOM.check_parameter(parameter)
    }

    fn read_norm(&self, norm: &Norm) -> Result<NormWeights> {
        RANDOM.read_norm(norm)
    }

    fn read_parameter(&self, parameter: &Parameter) -> Result<Vec<f32>> {
        RANDOM.read_parameter(parameter)
    }

    fn read_kv_scales(&self, layer: &KvLayer) -> Result<Option<KvScales>> {
        RANDOM.read_kv_scales(layer)
    }
}

#[test]
fn lookups_and_products_give_the_weights_exactly() -> Result<()> {
    let one_hot: Vec<_> =
        (0..INPUTS * INPUTS).map(|at| f32::from(at % (INPUTS + 1) == 0)).collect();
    let ids: Vec<_> = (0..OUTPUTS as u32).collect();
    for (kernels, threads) in sets().into_iter().zip([1, 3, 7].into_iter().cycle()) {
        let b = Builder::default();
        let (dims, g) = ([b.dim(OUTPUTS), b.dim(INPUTS)], b.at("layer"));
        let table = g.embed(g.indices(dims[0], 1)?, OUTPUTS, INPUTS)?;
        let product = g.linear(g.floats(dims[1], INPUTS)?, Projection::to(OUTPUTS))?;
        let cpu = jumar_cpu::Cpu { threads, ..plain(kernels) };
        let compiled = cpu.compile(&[b.finish(&[table, product])], &Odd)?;
        let mut program = compiled.load(&Odd, Cache::of(0, 16), &|_| ())?;
        for rows in [0..1, 3..5, 100..105, 30..37, 7..24, 0..INPUTS] {
            let x = &one_hot[rows.start * INPUTS..rows.end * INPUTS];
            let inputs = &[Data::Indices(&ids), Data::Floats(x)];
            program.run(&Step {
                spans: &[0..OUTPUTS, 0..rows.len()],
                inputs,
                ..Step::default()
            })?;
            let by_output = (0..OUTPUTS).flat_map(|row| (0..INPUTS).map(move |at| weight(row, at)));
            let by_input = rows.flat_map(|at| (0..OUTPUTS).map(move |row| weight(row, at)));
            assert!(program.output(0, table).iter().copied().eq(by_output), "{kernels}");
            assert!(program.output(0, product).iter().copied().eq(by_input), "{kernels}");
        }
    }
    Ok(())
}
