//! Ranks that share a graph compute what it computes whole, and hold each weight once.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Barrier, Mutex};

use jumar_graph::conformance::RandomWeights;
use jumar_graph::reference::Reference;
use jumar_graph::*;

const ROWS: usize = 5;
const HIDDEN: usize = 24;
const VOCABULARY: usize = 101;

/// Where ranks leave their parts for each other.
#[derive(Debug)]
struct Table {
    parts: Vec<Mutex<Vec<f32>>>,
    barrier: Barrier,
}

#[derive(Debug)]
struct Seat<'a>(&'a Table, usize);

impl Collective for Seat<'_> {
    fn all_reduce(&self, values: &mut [f32]) -> Result<()> {
        let Self(Table { parts, barrier }, rank) = *self;
        values.clone_into(&mut parts[rank].lock().unwrap());
        barrier.wait();
        values.fill(0.0);
        for part in parts {
            values.iter_mut().zip(&*part.lock().unwrap()).for_each(|(sum, x)| *sum += x);
        }
        barrier.wait();
        Ok(())
    }

    /// The reference leaves zeros in the other ranks' columns.
    fn all_gather(&self, rows: &mut [f32], _: usize, _: Range<usize>) -> Result<()> {
        self.all_reduce(rows)
    }
}

/// A layer with every kind of block, between a table and a head that is tied to it.
fn model(heads: Heads) -> Result<Graph> {
    let b = Builder::default();
    let (dim, g) = (b.dim(ROWS), b.at("model"));
    let (ids, angles) = (g.indices(dim, 1)?, g.floats(dim, heads.size)?);
    let linear = |name: &str, x, width| g.at(name).linear(x, Projection::to(width));
    let x = g.at("table").embed(ids, VOCABULARY, HIDDEN)?;

    let q = linear("q", x, heads.query * heads.size)?;
    let q = g.rope(g.at("q_norm").norm(q, NormKind::Rms, heads.size, 1e-6)?, angles)?;
    let kv = |part| g.at("kv").linear(x, Projection::to(heads.kv * heads.size).part(part, 2));
    let mixed = g.paged_attention(Qkv { q, k: g.rope(kv(0)?, angles)?, v: kv(1)? }, heads)?;
    let x = g.add(x, linear("o", mixed, HIDDEN)?)?;

    let gated = g.glu(Activation::Silu, linear("gate", x, 44)?, linear("up", x, 44)?)?;
    let x = g.add(x, linear("down", gated, HIDDEN)?)?;
    let inner = g.activate(Activation::Gelu, linear("fc1", x, 200)?)?;
    let x = g.add(x, linear("fc2", inner, HIDDEN)?)?;

    let mixture = Mixture { width: 20, chosen: 2, normalise: true, activation: Activation::Silu };
    let x = g.add(x, g.at("experts").experts(x, linear("router", x, 7)?, mixture)?)?;
    let logits = linear("table", x, VOCABULARY)?;
    Ok(b.finish(&[logits]))
}

fn run(graph: &Graph, weights: &RandomWeights, peers: Option<&dyn Collective>) -> Vec<f32> {
    let compiled = Reference::default().compile(std::slice::from_ref(graph), weights).unwrap();
    let cache = Cache { blocks: 1, block_size: ROWS, swap_blocks: 0 };
    let mut program = compiled.load(weights, cache, &|_| ()).unwrap();
    let angles: Vec<f32> = (0..ROWS * 4).map(|i| (i as f32).cos()).collect();
    let step = Step {
        spans: std::slice::from_ref(&(0..ROWS)),
        inputs: &[Data::Indices(&[0, 100, 50, 51, 17]), Data::Floats(&angles)],
        sequences: &[Sequence { positions: 0..ROWS, blocks: &[0] }],
        peers,
        ..Step::default()
    };
    program.run(&step).unwrap();
    program.output(0, graph.outputs()[0]).to_vec()
}

fn shares(graph: &Graph, ranks: usize, expert_groups: usize) -> Vec<Graph> {
    (0..ranks).map(|rank| graph.share(Share { rank, ranks, expert_groups }).unwrap()).collect()
}

#[test]
fn every_division_gives_the_whole_result() {
    let encodings = [Encoding::Float(Float::Bf16), Encoding::WeightOnly { group: 4 }];
    for (query, kv) in [(9, 3), (4, 1), (8, 2), (2, 2), (1, 1)] {
        let graph = model(Heads { query, kv, size: 4 }).unwrap();
        for (ranks, expert_groups) in [(2, 1), (2, 2), (3, 3), (4, 2), (5, 1), (8, 8)] {
            let encoding = encodings[(query + ranks) % 2];
            let weights = RandomWeights { seed: 1, encoding, kv_scales: false };
            let whole = run(&graph, &weights, None);
            let parts = (0..ranks).map(|_| Mutex::default()).collect();
            let table = &Table { parts, barrier: Barrier::new(ranks) };
            std::thread::scope(|scope| {
                for (rank, share) in shares(&graph, ranks, expert_groups).into_iter().enumerate() {
                    let whole = &whole;
                    scope.spawn(move || {
                        let found = run(&share, &weights, Some(&Seat(table, rank)));
                        let close = |(a, b): (&f32, &f32)| (a - b).abs() < 1e-4;
                        let alike =
                            found.len() == whole.len() && found.iter().zip(whole).all(close);
                        assert!(alike, "{query}/{kv} heads, rank {rank} of {ranks}, {encoding:?}");
                    });
                }
            });
        }
    }
}

#[test]
fn only_routers_and_outnumbered_kv_heads_are_held_twice() {
    let held = |graphs: &[Graph]| {
        let mut elements = HashMap::<String, usize>::new();
        for matrix in graphs.iter().flat_map(Graph::nodes).flat_map(|(_, n)| n.op.matrices()) {
            *elements.entry(matrix.path.clone()).or_default() += matrix.inputs() * matrix.outputs();
        }
        elements
    };
    let graph = model(Heads { query: 9, kv: 3, size: 4 }).unwrap();
    let whole = held(std::slice::from_ref(&graph));
    for (ranks, expert_groups, repeated) in [
        (2, 1, &["model.router"][..]),
        (2, 2, &["model.router"]),
        (6, 3, &["model.kv", "model.router"]),
    ] {
        let shared = held(&shares(&graph, ranks, expert_groups));
        let mut found: Vec<_> = whole.keys().filter(|path| shared[*path] != whole[*path]).collect();
        found.sort();
        assert_eq!(found, repeated);
    }
}
