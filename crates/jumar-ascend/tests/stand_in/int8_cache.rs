//! Attention over an int8 cache with a checkpoint's scales.

use jumar_ascend::{Ascend, Family};
use jumar_graph::conformance::{RandomWeights, Subject};
use jumar_graph::reference::Reference;
use jumar_graph::{
    Backend, BlockCopy, BlockId, BlockTables, Builder, ByPool, Cache, CachePool, Data, Graph,
    KvFormat, LatentInputs, Program, Projection, SequenceRows, Step, Value,
};

use super::{WEIGHTS, assert_close, assert_conforms, attend, count, on_each_chip, wave};

const HEADS: usize = 8;
const QUERIES: usize = HEADS * 512;

fn on_a_910b(test: impl Fn(Ascend)) {
    on_each_chip(|backend| {
        if backend.chip.family == Family::Ascend910B {
            test(Ascend { kv_format: KvFormat::Calibrated, ..backend });
        }
    });
}

fn load(backend: &dyn Backend, graph: &Graph, cache: Cache) -> Box<dyn Program> {
    let weights = RandomWeights { kv_scales: true, ..WEIGHTS };
    let compiled = backend.compile(std::slice::from_ref(graph), &weights).unwrap();
    compiled.load(&weights, cache, &|_| ()).unwrap()
}

/// Latent attention whose other operands are columns of its queries. The rotary key is the first.
fn latent_attention(b: &Builder, q_latent: Value) -> Value {
    let g = b.at("attention");
    let [k_rope, latent, q_rope] = [0..64, 100..612, 700..700 + HEADS * 64]
        .map(|taken| g.slice(q_latent, QUERIES, taken).unwrap());
    let inputs = LatentInputs { q_latent, q_rope, latent, k_rope, chosen: None };
    g.latent_attention(inputs, 0.02).unwrap()
}

#[test]
fn the_op_table_passes_with_int8_keys_and_values() {
    on_a_910b(|backend| {
        for subject in [Subject::PagedAttention, Subject::WindowAttention] {
            let before = count("Execute.PagedAttention.int8");
            assert_conforms(&backend, subject, 8);
            assert!(count("Execute.PagedAttention.int8") > before);
        }
    });
}

#[test]
fn int8_latents_survive_a_swap_and_a_chunk_that_is_not_finite_is_erased() {
    on_a_910b(|backend| {
        let b = Builder::default();
        let y = latent_attention(&b, b.at("x").floats(b.dim(20), QUERIES).unwrap());
        let (graph, x) = (b.finish(&[y]), wave(20 * QUERIES));
        let cache = Cache { swap_blocks: ByPool::only_full(1), ..Cache::of(3, 128) };
        let copy = |(from, to)| BlockCopy { pool: CachePool::Full, from, to };
        let copies = [(1, 3), (3, 2)].map(|(from, to)| copy((BlockId(from), BlockId(to))));

        let mut programs =
            [load(&backend, &graph, cache), load(&Reference::default(), &graph, cache)];
        let mut bad = x[..9 * QUERIES].to_vec();
        bad[7 * QUERIES + 40] = f32::NAN;
        attend(&mut *programs[0], &graph, &bad, 0, &[0]).unwrap_err();
        let mut block = Vec::new();
        programs[0].export_block(CachePool::Full, BlockId(0), &mut block).unwrap();
        assert!(block.iter().all(|&byte| byte == 0));

        let [found, expected] = programs.each_mut().map(|program| {
            let prompt = attend(&mut **program, &graph, &x, 0, &[1]).unwrap();
            program.copy_blocks(&copies).unwrap();
            [prompt, attend(&mut **program, &graph, &x[..QUERIES], 20, &[2]).unwrap()].concat()
        });
        assert_close(&found, &expected);
        assert!(count("Execute.MultiLatentAttention") > 0);
    });
}

#[test]
fn a_decode_that_no_head_takes_leaves_no_nan_among_the_rotary_keys() {
    on_a_910b(|backend| {
        let b = Builder::default();
        let (g, all, kept) = (b.at("layer"), b.dim(1), b.dim(1));
        let (x, kept) = (g.floats(all, QUERIES).unwrap(), g.indices(kept, 1).unwrap());
        let x = g.select(g.gather(latent_attention(&b, x), kept).unwrap(), b.dim(1)).unwrap();
        let tokens = g.sample(g.linear(x, Projection::to(32)).unwrap()).unwrap();
        let program = &mut *load(&backend, &b.finish(&[tokens]), Cache::of(2, 128));

        let (mut x, tables) = (wave(QUERIES), &BlockTables::of([1]));
        x[40] = f32::NAN;
        let body = Step {
            spans: &[0..1, 0..1, 0..0],
            inputs: &[Data::Floats(&x), Data::Indices(&[0])],
            sequences: &[SequenceRows { positions: 5..6, tables }],
            ..Step::default()
        };
        program.run(&body).unwrap();
        let mut block = Vec::new();
        program.export_block(CachePool::Full, BlockId(1), &mut block).unwrap();
        let (latents, rotary_keys) = block.split_at(128 * 512);
        assert!(latents.iter().any(|&it| it != 0) && rotary_keys == [0; 128 * 64 * 2]);
    });
}
