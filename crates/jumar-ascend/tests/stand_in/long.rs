//! Sequences that are longer than the op table's: past a band of the mask, or a batch of pieces.

use std::ops::Range;

use jumar_ascend::{Ascend, Form};
use jumar_graph::reference::Reference;
use jumar_graph::{
    Attention, Backend, BlockCopy, BlockId, BlockTables, Builder, ByPool, Cache, CachePool, Data,
    DeltaHeads, DeltaInputs, Heads, Qkv, SequenceRows, StateWrite, Step,
};

use super::{assert_close, attend, attention, count, load, on_each_chip, wave};

#[test]
fn masks_are_made_on_the_device_and_hide_just_what_they_should() {
    on_each_chip(|backend| {
        const ROWS: usize = 1300;
        // With such a scale a row gets the mean of what it sees, and one spike too many shows.
        let x: Vec<_> =
            (0..ROWS).flat_map(|row| [if row % 256 == 255 { 100.0 } else { 0.0 }; 2]).collect();
        let as_decodes = Ascend { avoided: vec![Form::Chunks], ..backend.clone() };
        for (backend, window) in [
            (&backend, None),
            (&backend, Some(100)),
            (&backend, Some(600)),
            (&as_decodes, Some(600)),
        ] {
            let form =
                Attention { scale: 1e-9, window, ..Heads { query: 1, kv: 1, size: 2 }.into() };
            let (graph, blocks) = (attention(ROWS, form), Vec::from_iter(0..11));
            let program = &mut *load(backend, &graph, Cache::of(11, 128));
            let sent = count("bytes_to_device");
            let found = [0..900, 900..ROWS].map(|rows| {
                attend(program, &graph, &x[2 * rows.start..2 * rows.end], rows.start, &blocks)
                    .unwrap()
            });
            let mean = |seen: Range<usize>| {
                [x[2 * seen.start..2 * seen.end].iter().sum::<f32>() / (2 * seen.len()) as f32; 2]
            };
            assert_close(
                &found.concat(),
                &(0..ROWS).flat_map(|row| mean(form.seen(row))).collect::<Vec<_>>(),
            );
            // The masks themselves take at least 2 MB.
            assert!(count("bytes_to_device") - sent < 500_000, "{window:?}");
        }
    });
}

#[test]
fn the_delta_rule_takes_one_token_hundreds_of_times_and_its_state_survives_a_swap() {
    on_each_chip(|backend| {
        const ROWS: usize = 600;
        let b = Builder::default();
        let (dim, g) = (b.dim(ROWS), b.at("linear_attn"));
        let [k, v, a, gate] = [8, 16, 2, 2].map(|width| g.floats(dim, width).unwrap());
        let v = g.at("conv1d").convolution(v, 4, 0, 16).unwrap();
        let heads = DeltaHeads { key: 1, value: 2, key_size: 8, value_size: 8 };
        let y = g.gated_delta(DeltaInputs { qkv: Qkv { q: k, k, v }, a, b: gate }, heads).unwrap();
        let graph = b.finish(&[y]);
        // Equal keys that hardly decay and are written at full strength are the worst case for a
        // piece's inverse. The last rows have other keys and are written weakly, so that they read
        // what the state holds.
        let k = [wave(8).repeat(ROWS - 4), wave(4 * 8).into_iter().rev().collect()].concat();
        let gate = [vec![8.0; 2 * (ROWS - 4)], vec![-2.0; 2 * 4]].concat();
        let inputs = [k, wave(16 * ROWS), vec![-9.0; 2 * ROWS], gate];

        let cache =
            Cache { swap_blocks: ByPool { state: 1, ..ByPool::default() }, ..Cache::of(3, 128) };
        let [found, expected] = [&backend as &dyn Backend, &Reference::default()].map(|on| {
            let mut program = load(on, &graph, cache);
            let mut run = |positions: Range<usize>, state: Option<u32>| {
                let save = StateWrite { tokens: positions.end, slot: BlockId(0) };
                let tables = &BlockTables {
                    state: state.map(BlockId),
                    state_writes: vec![save],
                    ..BlockTables::default()
                };
                let rows = inputs.each_ref().map(|all| {
                    Data::Floats(
                        &all[positions.start * all.len() / ROWS..positions.end * all.len() / ROWS],
                    )
                });
                let (spans, sequences) =
                    (&[0..positions.len(); 1], &[SequenceRows { positions, tables }]);
                program.run(&Step { spans, inputs: &rows, sequences, ..Step::default() }).unwrap();
                let copy = |(from, to)| BlockCopy {
                    pool: CachePool::State,
                    from: BlockId(from),
                    to: BlockId(to),
                };
                program.copy_blocks(&[(0, 3), (3, 1), (1, 2)].map(copy)).unwrap();
                program.output(0, y).to_vec()
            };
            [run(0..ROWS - 4, None), run(ROWS - 4..ROWS, Some(2))].concat()
        });
        assert_close(&found, &expected);
    });
}
