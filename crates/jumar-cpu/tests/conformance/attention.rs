//! Attention where random cases do not reach: at the edges of its integers, in long contexts, and
//! beside a fault.

use std::ops::Range;

use jumar_cpu::Cpu;
use jumar_graph::conformance::{RandomWeights, Subject};
use jumar_graph::reference::Reference;
use jumar_graph::{
    Attention, Backend, BlockTables, Builder, Cache, Data, Encoding, Float, Heads, KvFormat, Qkv,
    SequenceRows, Step,
};

use crate::{plain, sets};

const BLOCK_SIZE: usize = 32;

/// Element `channel` of the query (`side` 0), the key or the value at `position`.
type Element<'a> = &'a dyn Fn(usize, usize, usize) -> f32;

/// The output of each chunk in turn. All use the same blocks, so one from position 0 reuses them.
fn attend(
    backend: &dyn Backend,
    attention: impl Into<Attention>,
    chunks: &[(Range<usize>, Element)],
) -> Vec<Vec<f32>> {
    let attention @ Attention { heads, .. } = attention.into();
    let widths = [heads.query, heads.kv, heads.kv].map(|count| count * heads.size);
    let context = chunks.iter().map(|(positions, _)| positions.end).max().unwrap();
    let b = Builder::default();
    let (dim, g) = (b.dim(context), b.at("attention"));
    let [q, k, v] = widths.map(|width| g.floats(dim, width).unwrap());
    let y = g.paged_attention(Qkv { q, k, v }, attention).unwrap();

    let weights =
        RandomWeights { seed: 0, encoding: Encoding::Float(Float::F32), kv_scales: false };
    let tables = &BlockTables::of(0..context.div_ceil(BLOCK_SIZE) as u32);
    let cache = Cache::of(tables.full.len(), BLOCK_SIZE);
    let compiled = backend.compile(&[b.finish(&[y])], &weights).unwrap();
    let mut program = compiled.load(&weights, cache, &|_| ()).unwrap();
    let run = |(positions, element): &(Range<usize>, Element)| {
        let rows = |side: usize| -> Vec<f32> {
            let row = |position| (0..widths[side]).map(move |at| element(side, position, at));
            positions.clone().flat_map(row).collect()
        };
        let (inputs, span) = ([0, 1, 2].map(rows), 0..positions.len());
        let step = Step {
            spans: std::slice::from_ref(&span),
            inputs: &inputs.each_ref().map(|rows| Data::Floats(rows)),
            sequences: &[SequenceRows { positions: positions.clone(), tables }],
            ..Step::default()
        };
        program.run(&step).unwrap();
        program.output(0, y).to_vec()
    };
    chunks.iter().map(run).collect()
}

fn noise(side: usize, position: usize, channel: usize) -> f32 {
    ((side * 7919 + position * 131 + channel * 17) as f32 * 0.37).sin()
}

/// Values must be within 1 of zero.
fn assert_like_the_reference(heads: Heads, rows: usize, element: Element) {
    let expected = attend(&Reference::default(), heads, &[(0..rows, element)]).concat();
    for kernels in sets() {
        let found = attend(&plain(kernels), heads, &[(0..rows, element)]).concat();
        let most = plain(kernels).tolerance(Subject::PagedAttention);
        assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= most), "{kernels}");
    }
}

#[test]
fn equal_weights_of_the_largest_values_do_not_overflow() {
    let heads = Heads { query: 1, kv: 1, size: 16 };
    for value in [1.0, -1.0] {
        assert_like_the_reference(heads, 300, &|side, _, _| [0.0, 1.0, value][side]);
    }
}

#[test]
fn a_query_equal_to_its_keys_does_not_overflow_in_the_largest_head() {
    let heads = Heads { query: 1, kv: 1, size: 512 };
    for outlier in [0.2, 8.0] {
        assert_like_the_reference(heads, 20, &|side, position, channel| match (side, channel) {
            (2, _) => noise(side, position, channel),
            (_, 0) => outlier,
            _ => 0.2,
        });
    }
}

#[test]
fn a_fault_shows_in_the_rows_that_see_it_and_in_no_others() {
    let (heads, at) = (Heads { query: 2, kv: 1, size: 24 }, 21);
    let sound = at * heads.query * heads.size;
    let faults = [1, 2].into_iter().flat_map(|side| [(side, f32::NAN), (side, f32::INFINITY)]);
    for (faulty, fault) in faults {
        let spoilt = |side, position, channel| match (side, position, channel) == (faulty, at, 5) {
            true => fault,
            false => noise(side, position, channel),
        };
        for backend in sets().into_iter().map(plain) {
            for backend in [Cpu { kv_format: KvFormat::Int8, ..backend }, backend] {
                let clean = attend(&backend, heads, &[(0..at, &noise)]).concat();
                let found = attend(&backend, heads, &[(0..40, &spoilt), (0..at, &noise)]);
                assert_eq!([&found[0][..sound], &found[1]], [&clean, &clean]);
                assert!(found[0][sound..].iter().all(|x| x.is_nan()), "{}", backend.kernels);
            }
        }
    }
}

/// A few rows at the end of this context have more pieces than threads can share out at once.
#[test]
fn a_long_context_gives_the_same_bits_on_any_threads() {
    let heads = Heads { query: 4, kv: 2, size: 256 };
    let chunks: [(_, Element); 3] = [(0..1030, &noise), (1030..1080, &noise), (1080..1104, &noise)];
    let fastest = plain(sets()[0]);
    let alone = attend(&fastest, heads, &chunks);
    for threads in 2..5 {
        assert!(attend(&Cpu { threads, ..fastest }, heads, &chunks) == alone, "{threads} threads");
    }
}

/// The windows begin on both sides of the cuts between pieces of keys.
#[test]
fn a_window_gives_the_same_bits_in_any_chunks() {
    let heads = Heads { query: 2, kv: 1, size: 24 };
    for (window, kernels) in
        [5, 256, 300].into_iter().flat_map(|w| sets().into_iter().map(move |k| (w, k)))
    {
        let attention = Attention { window: Some(window), ..heads.into() };
        let in_chunks = |size: usize, threads, kv_format| {
            let chunk = |start: usize| (start..600.min(start + size), &noise as Element);
            let chunks: Vec<_> = (0..600).step_by(size).map(chunk).collect();
            attend(&Cpu { threads, kv_format, ..plain(kernels) }, attention, &chunks).concat()
        };
        for int8 in [KvFormat::Wide, KvFormat::Int8] {
            let whole = in_chunks(600, 1, int8);
            assert!(
                whole == in_chunks(1, 1, int8) && whole == in_chunks(37, 2, int8),
                "{kernels}, {window}"
            );
        }
    }
}
