//! Ops on rows where random cases do not reach: each way through a product, and the far tail of an
//! activation.

use jumar_cpu::{Cpu, Kernels};
use jumar_graph::conformance::RandomWeights;
use jumar_graph::{
    Activation, Backend, Builder, Cache, Data, Encoding, Float, Projection, Result, Step,
};

use crate::{plain, sets};

/// The outputs of a linear layer for the rows of `x`, taken `at_once` in a step.
pub fn project(
    cpu: &Cpu,
    encoding: Encoding,
    x: &[f32],
    [inputs, outputs]: [usize; 2],
    at_once: usize,
) -> Vec<u32> {
    let b = Builder::default();
    let (dim, g) = (b.dim(at_once), b.at("layer"));
    let y = g.linear(g.floats(dim, inputs).unwrap(), Projection::to(outputs)).unwrap();
    let weights = RandomWeights { seed: 0, encoding, kv_scales: false };
    let compiled = cpu.compile(&[b.finish(&[y])], &weights).unwrap();
    let mut program = compiled.load(&weights, Cache::of(0, 16), &|_| ()).unwrap();
    let run = |x: &[f32]| {
        let (span, inputs) = (0..x.len() / inputs, &[Data::Floats(x)]);
        program.run(&Step { spans: &[span], inputs, ..Step::default() }).unwrap();
        program.output(0, y).iter().map(|y| y.to_bits()).collect::<Vec<_>>()
    };
    x.chunks(at_once * inputs).flat_map(run).collect()
}

/// Weights are streamed for a few rows, taken in chunks for more, and may be widened for many. Arm's
/// matrix instructions take rows and steps in pairs, so both come in odd numbers too.
#[test]
fn a_row_has_the_same_bits_among_any_number_of_others() {
    let floats = [Float::Bf16, Float::F16, Float::F32].map(Encoding::Float);
    let integers = [Encoding::Dynamic, Encoding::Static, Encoding::WeightOnly { group: 37 }];
    for inputs in [37, 37 * 59] {
        let x: Vec<_> = (0..60 * inputs).map(|i| (i as f32 * 0.37).sin()).collect();
        for encoding in floats.into_iter().chain(integers) {
            for kernels in sets() {
                let [alone, some, all] = [1, 17, 60]
                    .map(|rows| project(&plain(kernels), encoding, &x, [inputs, 90], rows));
                assert!(alone == some && alone == all, "{kernels}, {inputs} of {encoding:?}");
            }
        }
    }
}

#[test]
fn a_result_too_large_for_the_cache_has_the_same_bits() {
    let x: Vec<_> = (0..64 * 4).map(|i| (i as f32 * 0.37).sin()).collect();
    for kernels in sets() {
        for outputs in [65_552, 65_553] {
            let (cpu, bf16) = (plain(kernels), Encoding::Float(Float::Bf16));
            let [some, all] = [16, 64].map(|rows| project(&cpu, bf16, &x, [4, outputs], rows));
            assert!(some == all, "{kernels}, {outputs} outputs");
        }
    }
}

fn activate(kernels: Kernels, activation: Activation, x: &[f32]) -> Result<Vec<f32>> {
    let b = Builder::default();
    let (dim, g) = (b.dim(1), b.at("row"));
    let y = g.activate(activation, g.floats(dim, x.len())?)?;
    let weights =
        RandomWeights { seed: 0, encoding: Encoding::Float(Float::F32), kv_scales: false };
    let compiled = plain(kernels).compile(&[b.finish(&[y])], &weights)?;
    let mut program = compiled.load(&weights, Cache::of(0, 16), &|_| ())?;
    let (span, inputs) = (0..1, &[Data::Floats(x)]);
    program.run(&Step { spans: &[span], inputs, ..Step::default() })?;
    Ok(program.output(0, y).to_vec())
}

#[test]
fn the_tail_of_an_activation_ends_in_zeros_well_before_the_subnormals() -> Result<()> {
    let x: Vec<_> = (1..4000).map(|i| i as f32 / -20.0).collect();
    for activation in [Activation::Silu, Activation::GeluTanh, Activation::Gelu] {
        for kernels in sets() {
            let y = activate(kernels, activation, &x)?;
            assert!(y.iter().all(|&y| y == 0.0 || y < -1e-27), "{kernels}, {activation:?}");
            assert!(y[..100].iter().all(|&y| y < 0.0), "{kernels}, {activation:?}");
        }
    }
    Ok(())
}
