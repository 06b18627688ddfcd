//! The recurrent ops give the same bits wherever a sequence is cut.

use jumar_graph::conformance::RandomWeights;
use jumar_graph::*;

use crate::{plain, sets};

const TOKENS: usize = 50;
const HEADS: DeltaHeads = DeltaHeads { key: 2, value: 4, key_size: 24, value_size: 40 };
const WIDTH: usize = HEADS.value * HEADS.value_size;

fn layer() -> Result<Graph> {
    let b = Builder::default();
    let g = b.at("linear_attn");
    let v = g.at("conv1d").convolution(g.floats(b.dim(TOKENS), WIDTH)?, 4, 0, WIDTH)?;
    let [q, k, a, gate] = [0..48, 48..96, 96..100, 100..104].map(|taken| g.slice(v, WIDTH, taken));
    let y = g.gated_delta(DeltaInputs { qkv: Qkv { q: q?, k: k?, v }, a: a?, b: gate? }, HEADS)?;
    Ok(b.finish(&[y]))
}

/// Each step runs `size` tokens and `beyond` more, which are NaN and which its state must not keep.
fn in_chunks(backend: &dyn Backend, size: usize, beyond: usize) -> Result<Vec<f32>> {
    let weights = RandomWeights { seed: 0, encoding: Encoding::Dynamic, kv_scales: false };
    let (graph, mut out) = ([layer()?], Vec::new());
    let mut program =
        backend.compile(&graph, &weights)?.load(&weights, Cache::of(2, 16), &|_| ())?;
    for (number, start) in (0..).zip((0..TOKENS).step_by(size)) {
        let end = TOKENS.min(start + size);
        let mut x: Vec<_> =
            (start * WIDTH..end * WIDTH).map(|at| (at as f32 * 0.37).sin()).collect();
        x.resize(x.len() + beyond * WIDTH, f32::NAN);
        let tables = &BlockTables {
            state: (start > 0).then_some(BlockId(number % 2)),
            state_writes: vec![StateWrite { tokens: end, slot: BlockId(1 - number % 2) }],
            ..BlockTables::default()
        };
        program.run(&Step {
            spans: std::slice::from_ref(&(0..x.len() / WIDTH)),
            inputs: &[Data::Floats(&x)],
            sequences: &[SequenceRows { positions: start..end + beyond, tables }],
            ..Step::default()
        })?;
        out.extend(&program.output(0, graph[0].outputs()[0])[..(end - start) * WIDTH]);
    }
    Ok(out)
}

#[test]
fn no_cut_and_no_later_token_changes_a_bit() -> Result<()> {
    for backend in sets().into_iter().map(plain) {
        let whole = in_chunks(&backend, TOKENS, 0)?;
        for (size, beyond) in [(1, 0), (2, 3), (17, 1)] {
            assert!(whole == in_chunks(&backend, size, beyond)?, "{}, {size}", backend.kernels);
        }
    }
    Ok(())
}
