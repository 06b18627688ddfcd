//! The reference on every kind of mesh, against itself on one rank.

use jumar_graph::conformance::RandomWeights;
use jumar_graph::reference::Reference;
use jumar_graph::*;

use super::Divided;
use crate::{CpuSet, Threads};

const HIDDEN: usize = 8;
const CACHE: Cache = Cache {
    block_size: 64,
    blocks: ByPool { full: 3, window: 0, state: 6 },
    swap_blocks: ByPool { full: 1, window: 0, state: 0 },
};

/// A body with each op that uses the cache and two mixtures, and a head for the rows that it keeps.
fn model() -> Result<Graph> {
    let b = Builder::default();
    let (tokens, g) = (b.dim(80), b.at("model"));
    let (ids, kept) = (g.indices(tokens, 1)?, g.indices(b.dim(80), 1)?);
    let linear = |name: &str, x, width| g.at(name).linear(x, Projection::to(width));
    let mixture = Mixture { width: 4, chosen: 2, normalise: true, activation: Activation::Silu };
    let mix = |name: &str, x| g.add(x, g.at(name).experts(x, linear("router", x, 8)?, mixture)?);
    let x = g.at("table").embed(ids, 50, HIDDEN)?;

    let qkv = Qkv { q: linear("q", x, 16)?, k: linear("k", x, 4)?, v: linear("v", x, 4)? };
    let mixed = g.paged_attention(qkv, Heads { query: 4, kv: 1, size: 4 })?;
    let x = mix("first", g.add(x, linear("o", mixed, HIDDEN)?)?)?;

    let [q, k, v] =
        ["dq", "dk", "dv"].map(|it| g.at(it).at("conv").convolution(linear(it, x, 16)?, 3, 0, 16));
    let inputs = DeltaInputs {
        qkv: Qkv { q: q?, k: k?, v: v? },
        a: linear("a", x, 4)?,
        b: linear("b", x, 4)?,
    };
    let y = g.gated_delta(inputs, DeltaHeads { key: 4, value: 4, key_size: 4, value_size: 4 })?;
    let x = g.add(x, linear("out", y, HIDDEN)?)?;

    let (q_latent, q_rope) = (linear("q_latent", x, 24)?, linear("q_rope", x, 8)?);
    let (latent, k_rope) = (linear("latent", x, 6)?, linear("k_rope", x, 2)?);
    let y =
        g.latent_attention(LatentInputs { q_latent, q_rope, latent, k_rope, chosen: None }, 0.3)?;
    let x = mix("last", g.gather(g.add(x, linear("latent_o", y, HIDDEN)?)?, kept)?)?;
    let logits = linear("head", g.select(x, b.dim(8))?, 50)?;
    Ok(b.finish(&[logits]))
}

/// The logits of three sequences after their prompts, and after each of three more tokens. The first
/// and the last are in one group, and the one between them in another, which is swapped out and in.
fn logits(mesh: Mesh, balancing: &Balancing) -> Result<Vec<f32>> {
    let rank = |_| {
        let (backend, balancing) = (Box::new(Reference::default()), balancing.clone());
        let divided = Divided { backend, balancing, decode_rows: 1, observer: None };
        (Box::new(divided) as Box<dyn Backend>, CpuSet::default())
    };
    let weights =
        RandomWeights { seed: 1, encoding: Encoding::Float(Float::F32), kv_scales: false };
    let (threads, graphs) =
        (Threads { ranks: (0..mesh.ranks()).map(rank).collect(), mesh }, [model()?]);
    let mut program = threads.compile(&graphs, &weights)?.load(&weights, CACHE, &|_| ())?;

    let (mut ends, mut all) = ([0; 3], Vec::new());
    let group = |sequence: usize| (sequence % 2 * (mesh.data - 1)) as u32;
    let block = |sequence: usize| BlockId(4 * group(sequence) + sequence as u32);
    for (round, lengths) in (0..).zip([[37, 20, 3], [1; 3], [1; 3], [1; 3]]) {
        let tables = [0, 1, 2].map(|at| {
            let slot = |round: u32| BlockId(6 * group(at) + 2 * at as u32 + round % 2);
            let state_writes =
                vec![StateWrite { tokens: ends[at] + lengths[at], slot: slot(round) }];
            let state = (round > 0).then(|| slot(round + 1));
            BlockTables { full: vec![block(at)], window: Vec::new(), state, state_writes }
        });
        let sequences = &[0, 1, 2].map(|at| {
            ends[at] += lengths[at];
            SequenceRows { positions: ends[at] - lengths[at]..ends[at], tables: &tables[at] }
        });
        let rows = lengths.iter().sum::<usize>();
        let ids = Vec::from_iter((0..rows as u32).map(|row| (row * row + 7 * round) % 50));
        let kept = [1, 2, 3].map(|count| lengths[..count].iter().sum::<usize>() as u32 - 1);
        let inputs = &[Data::Indices(&ids), Data::Indices(&kept)];
        program.run(&Step {
            spans: &[0..rows, 0..3, 0..0],
            inputs,
            sequences,
            ..Step::default()
        })?;
        let inputs = &[Data::Indices(&[2, 0, 1])];
        program.run(&Step { stage: 1, spans: &[0..0, 0..3, 0..3], inputs, ..Step::default() })?;
        all.extend(program.output(0, graphs[0].outputs()[0]));

        let (pool, own, swap) = (CachePool::Full, block(1), BlockId(4 * group(1) + 3));
        let other = BlockId(4 * group(1));
        let copies = [(own, swap), (other, own), (swap, own)];
        program.copy_blocks(&copies.map(|(from, to)| BlockCopy { pool, from, to }))?;
    }
    Ok(all)
}

#[test]
fn every_mesh_gives_the_result_of_one_rank() -> Result<()> {
    let (plain, dealt) = (&Balancing::default(), |expert_groups, tensor| Mesh {
        expert_groups,
        exchanges: true,
        ..Mesh::tensor(tensor)
    });
    let mapped = Balancing {
        map: Some(vec![vec![(0..6).collect(), (2..8).rev().collect()]; 2]),
        ..plain.clone()
    };
    let whole = logits(Mesh::tensor(1), plain)?;
    for (mesh, balancing) in [
        (Mesh { data: 3, ..dealt(3, 1) }, plain),
        (Mesh { data: 2, sequence: 2, ..dealt(2, 2) }, &mapped),
        (Mesh { data: 2, ..Mesh::tensor(2) }, plain),
        (Mesh { context: 3, ..Mesh::tensor(1) }, plain),
        (Mesh { context: 2, sequence: 2, ..dealt(1, 2) }, plain),
        (Mesh { sequence: 4, ..dealt(4, 4) }, plain),
    ] {
        let found = logits(mesh, balancing)?;
        let close = |(a, b): (&f32, &f32)| (a - b).abs() < 1e-4;
        assert!(found.len() == whole.len() && found.iter().zip(&whole).all(close), "{mesh:?}");
    }
    Ok(())
}
