//! A whole dense layer, whose norms and RoPE are fused into what reads them.

use jumar_cpu::Cpu;
use jumar_graph::conformance::RandomWeights;
use jumar_graph::{
    Activation, Backend, BlockTables, Builder, Cache, Data, Encoding, Float, Heads, KvFormat,
    NormKind, Program, Projection, Qkv, Result, SequenceRows, Step, Value,
};

use crate::{plain, sets};

const HIDDEN: usize = 96;
const HEADS: Heads = Heads { query: 4, kv: 2, size: 32 };
const BLOCK_SIZE: usize = 32;

/// A layer of Qwen3.
struct Layer {
    program: Box<dyn Program>,
    y: Value,
}

impl Layer {
    fn new(cpu: Cpu, is_fused: bool) -> Result<Self> {
        let b = Builder::default();
        let (dim, mut between) = (b.dim(600), Vec::new());
        let (x, angles) = (b.at("x").floats(dim, HIDDEN)?, b.at("angles").floats(dim, HEADS.size)?);
        let linear = |name: &str, x, width| b.at(name).linear(x, Projection::to(width));
        let normed = b.at("input_layernorm").rms_norm(x, 1e-6)?;
        let q = linear("q_proj", normed, HEADS.query * HEADS.size)?;
        let k = linear("k_proj", normed, HEADS.kv * HEADS.size)?;
        let v = linear("v_proj", normed, HEADS.kv * HEADS.size)?;
        let mut turn = |name: &str, x| {
            let normed = b.at(name).norm(x, NormKind::Rms, HEADS.size, 1e-6)?;
            let turned = b.at(name).rope(normed, angles)?;
            between.extend([normed, turned]);
            Result::Ok(turned)
        };
        let qkv = Qkv { q: turn("q_norm", q)?, k: turn("k_norm", k)?, v };
        let mixed = b.at("attention").paged_attention(qkv, HEADS)?;
        let x = b.at("o_proj").add(x, linear("o_proj", mixed, HIDDEN)?)?;
        let again = b.at("post_attention_layernorm").rms_norm(x, 1e-6)?;
        let (gate, up) = (linear("gate_proj", again, 160)?, linear("up_proj", again, 160)?);
        let gated = b.at("mlp").glu(Activation::Silu, gate, up)?;
        let y = b.at("down_proj").add(x, linear("down_proj", gated, HIDDEN)?)?;

        // A value that is an output cannot be fused away.
        let outputs = if is_fused { vec![y] } else { [between, vec![normed, again, y]].concat() };
        let weights =
            RandomWeights { seed: 0, encoding: Encoding::Float(Float::Bf16), kv_scales: false };
        let compiled = cpu.compile(&[b.finish(&outputs)], &weights)?;
        Ok(Self { program: compiled.load(&weights, Cache::of(80, BLOCK_SIZE), &|_| ())?, y })
    }

    /// A row's input depends on its position and on the block that it is written to.
    fn run(&mut self, sequences: &[SequenceRows]) -> Result<Vec<f32>> {
        let seeds = sequences.iter().flat_map(|SequenceRows { positions, tables }| {
            positions.clone().map(|at| at + 1000 * tables.full[at / BLOCK_SIZE].index())
        });
        let inputs = [HIDDEN, HEADS.size].map(|width| {
            let row = |seed: usize| (0..width).map(move |at| ((seed * 131 + at) as f32).sin());
            seeds.clone().flat_map(row).collect::<Vec<_>>()
        });
        let (span, inputs) = (0..seeds.count(), &inputs.each_ref().map(|it| Data::Floats(it)));
        self.program.run(&Step { spans: &[span], inputs, sequences, ..Step::default() })?;
        Ok(self.program.output(0, self.y).to_vec())
    }

    fn barriers(&mut self) -> u64 {
        let table = self.program.profile().to_string();
        let column = table.lines().filter_map(|row| row.split_whitespace().nth(3));
        column.filter_map(|count| count.parse::<u64>().ok()).sum()
    }
}

#[test]
fn fusing_changes_no_bit_and_leaves_six_barriers_for_a_decode() -> Result<()> {
    let tables = &BlockTables::of(0..20);
    for kernels in sets() {
        let mut fused = Layer::new(Cpu { threads: 3, ..plain(kernels) }, true)?;
        let mut apart = Layer::new(plain(kernels), false)?;
        fused.barriers();
        for (positions, barriers) in [(0..1, 6), (1..7, 6), (7..300, 10), (300..301, 6)] {
            let sequences = &[SequenceRows { positions, tables }];
            assert!(fused.run(sequences)? == apart.run(sequences)?, "{kernels}");
            assert_eq!(fused.barriers(), barriers);
        }
    }
    Ok(())
}

/// They share two pieces, one piece and a part, or nothing, and end on both sides of a cut.
#[test]
fn sequences_behind_one_prefix_get_the_bits_that_each_has_alone() -> Result<()> {
    let sizes = [(17, 560, 1), (16, 515, 3), (9, 510, 4), (17, 545, 1), (0, 300, 1), (8, 256, 2)];
    let mut free = 17..;
    let tables = sizes.map(|(shared, start, rows): (u32, usize, usize)| {
        let own = (start + rows).div_ceil(BLOCK_SIZE) - shared as usize;
        BlockTables::of((0..shared).chain(free.by_ref().take(own)))
    });
    for (kernels, threads) in sets().into_iter().zip([2, 1, 5].into_iter().cycle()) {
        for kv_format in [KvFormat::Wide, KvFormat::Int8] {
            let mut layer = Layer::new(Cpu { threads, kv_format, ..plain(kernels) }, true)?;
            let (mut alone, mut together) = (Vec::new(), Vec::new());
            for ((_, start, rows), tables) in sizes.into_iter().zip(&tables) {
                layer.run(&[SequenceRows { positions: 0..start, tables }])?;
                together.push(SequenceRows { positions: start..start + rows, tables });
                alone.extend(layer.run(&together[together.len() - 1..])?);
            }
            assert!(layer.run(&together)? == alone, "{kernels}");
        }
    }
    Ok(())
}
