//! Latent attention and the indexer over several pieces, where the table's cases are too short.

use std::ops::Range;

use jumar_cpu::Cpu;
use jumar_graph::KvFormat;
use jumar_graph::conformance::RandomWeights;
use jumar_graph::reference::Reference;
use jumar_graph::*;

use crate::{plain, sets};

const TOKENS: usize = 700;
/// The widths of q_latent, q_rope, the latent and its rotary key; and of the indexer's q, k and weights.
const WIDTHS: [usize; 7] = [3 * 6, 3 * 2, 6, 2, 2, 2, 1];
/// DeepSeek's sizes, with more heads than a bundle has queries.
const REAL_WIDTHS: [usize; 7] = [70 * 512, 70 * 64, 512, 64, 2, 2, 1];

/// The attention of every row, and the indexer's lists if it chooses so many `keys`.
fn layer(widths: [usize; 7], keys: Option<usize>) -> Result<Graph> {
    let b = Builder::default();
    let (dim, g) = (b.dim(TOKENS), b.at("attention"));
    let [q_latent, q_rope, latent, k_rope, q, k, weights] =
        widths.map(|it| g.floats(dim, it).unwrap());
    let chosen = keys.map(|keys| g.indexer(q, k, weights, keys)).transpose()?;
    let y = g.latent_attention(LatentInputs { q_latent, q_rope, latent, k_rope, chosen }, 0.9)?;
    Ok(b.finish(&Vec::from_iter([y].into_iter().chain(chosen))))
}

/// The indexer's keys come in 41 sizes, of which half rank as zero, so most choices end in a tie.
fn inputs() -> [Vec<f32>; 7] {
    std::array::from_fn(|input| {
        let element = |at: usize| match input {
            5 => ((at / 2 * 17 % 41) as f32 - 20.0) / 4.0,
            _ => (at as f32 * (0.37 + input as f32)).sin(),
        };
        (0..TOKENS * WIDTHS[input]).map(element).collect()
    })
}

/// The bits of each output, when the sequence arrives in chunks that end at `ends`.
fn run(
    backend: &dyn Backend,
    graph: &Graph,
    inputs: &[Vec<f32>; 7],
    ends: &[usize],
) -> Vec<Vec<u32>> {
    let weights = RandomWeights { seed: 0, encoding: Encoding::Dynamic, kv_scales: false };
    let compiled = backend.compile(std::slice::from_ref(graph), &weights).unwrap();
    let mut program = compiled.load(&weights, Cache::of(15, 48), &|_| ()).unwrap();
    let (tables, mut start) = (&BlockTables::of((0..15).rev()), 0);
    let mut outputs = vec![Vec::new(); graph.outputs().len()];
    for &end in ends {
        let rows =
            inputs.iter().map(|all| &all[start * (all.len() / TOKENS)..end * (all.len() / TOKENS)]);
        let step = Step {
            spans: &[Range { start: 0, end: end - start }],
            inputs: &Vec::from_iter(rows.map(Data::Floats)),
            sequences: &[SequenceRows { positions: start..end, tables }],
            ..Step::default()
        };
        program.run(&step).unwrap();
        for (output, &value) in outputs.iter_mut().zip(graph.outputs()) {
            output.extend(program.output(0, value).iter().map(|x| x.to_bits()));
        }
        start = end;
    }
    outputs
}

#[test]
fn long_sequences_match_the_reference_and_no_cut_or_thread_changes_a_bit() -> Result<()> {
    for keys in [None, Some(30), Some(270)] {
        let (graph, inputs) = (layer(WIDTHS, keys)?, inputs());
        let expected = run(&Reference::default(), &graph, &inputs, &[TOKENS]);
        for backend in sets().into_iter().map(plain) {
            let whole = run(&backend, &graph, &inputs, &[TOKENS]);
            let close = |(&a, &b)| (f32::from_bits(a) - f32::from_bits(b)).abs() < 2e-3;
            assert!(whole[0].iter().zip(&expected[0]).all(close), "{}, {keys:?}", backend.kernels);
            assert!(whole.get(1) == expected.get(1), "{} chooses other keys", backend.kernels);

            let ends = [1, 29, 31, 255, 256, 257, 271, 600, 601, 603, 699, TOKENS];
            let cut = run(&Cpu { threads: 5, ..backend }, &graph, &inputs, &ends);
            assert!(whole == cut, "{}, {keys:?}", backend.kernels);
        }
    }
    Ok(())
}

/// A NaN in a latent shows in every row that reads it, so the others cannot have.
#[test]
fn a_fault_spoils_exactly_the_rows_that_read_it() -> Result<()> {
    const SPOILT: usize = 300;
    let graph = layer(WIDTHS, Some(30))?;
    for backend in sets().into_iter().map(plain) {
        let clean = run(&backend, &graph, &inputs(), &[TOKENS]);
        for (input, position) in [(2, 10), (2, SPOILT), (3, SPOILT), (5, SPOILT)] {
            let mut inputs = inputs();
            inputs[input][position * WIDTHS[input]] = f32::NAN;
            let found = run(&backend, &graph, &inputs, &[TOKENS]);
            let rows = found[0].chunks(WIDTHS[0]).zip(clean[0].chunks(WIDTHS[0]));
            for (row, ((found, clean), list)) in rows.zip(clean[1].chunks(30)).enumerate() {
                match if input == 5 { row >= position } else { list.contains(&(position as u32)) } {
                    true => assert!(found.iter().all(|&x| f32::from_bits(x).is_nan()), "row {row}"),
                    false => assert_eq!(found, clean, "row {row}, input {input}"),
                }
            }
        }
    }
    Ok(())
}

/// With queries of zero all scores are equal, so a row's result is the mean of the latents so far. The
/// first channel is at its peak in each, which takes the integer sum of a piece to its bound.
#[test]
fn equal_scores_at_real_widths_give_the_mean_on_any_threads() -> Result<()> {
    const LENGTH: usize = 515;
    let [queries, _, rank, ..] = REAL_WIDTHS;
    let mut inputs = REAL_WIDTHS.map(|width| vec![0.0; TOKENS * width]);
    for (position, latent) in inputs[2].chunks_mut(rank).enumerate() {
        (latent[0], latent[1 + position % (rank - 1)]) = (1.0, -1.0);
    }
    let (graph, backend) = (layer(REAL_WIDTHS, None)?, plain(sets()[0]));
    let whole = run(&backend, &graph, &inputs, &[LENGTH]);
    for row in [255, 256, LENGTH - 1] {
        let sum = |channel| inputs[2][channel..].iter().step_by(rank).take(row + 1).sum::<f32>();
        let means = Vec::from_iter((0..rank).map(|channel| sum(channel) / (row + 1) as f32));
        let found = whole[0][row * queries..][..queries].iter().zip(means.iter().cycle());
        for (&found, mean) in found {
            assert!((f32::from_bits(found) - mean).abs() <= 5e-3 * mean.abs(), "row {row}");
        }
    }

    // Each head now has scores of its own, and threads divide the last rows' pieces and merges.
    (0..).zip(&mut inputs[0]).for_each(|(at, q): (u32, _)| *q = (at % 29) as f32 / 8.0);
    let alone = run(&backend, &graph, &inputs, &[LENGTH]);
    let ends = [LENGTH - 3, LENGTH - 1, LENGTH];
    assert!(alone == run(&Cpu { threads: 5, ..backend }, &graph, &inputs, &ends));
    Ok(())
}

#[test]
fn an_int8_cache_keeps_a_rotary_channel_beside_an_outlier() -> Result<()> {
    let (graph, mut inputs) = (layer(WIDTHS, None)?, inputs());
    inputs[1].iter_mut().step_by(2).for_each(|q| *q = 0.0);
    inputs[3].iter_mut().step_by(2).for_each(|k| *k = 300.0);
    let expected = run(&Reference::default(), &graph, &inputs, &[40]);
    for backend in sets().into_iter().map(plain) {
        let found = run(&Cpu { kv_format: KvFormat::Int8, ..backend }, &graph, &inputs, &[40]);
        let close = |(&a, &b)| (f32::from_bits(a) - f32::from_bits(b)).abs() < 2e-2;
        assert!(found[0].iter().zip(&expected[0]).all(close), "{}", backend.kernels);
    }
    Ok(())
}
