//! Ranks that share a graph compute what it computes whole, and hold each weight once.

use std::collections::{BTreeSet, HashMap};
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
    /// These ranks are one tensor group.
    fn along(&self, _: Axis) -> Box<dyn Collective + '_> {
        Box::new(Seat(self.0, self.1))
    }

    fn all_to_all(&self, _: &[&[f32]], _: &mut [&mut [f32]]) -> Result<()> {
        unreachable!("a tensor group only sums and gathers")
    }

    fn place(&self) -> (usize, usize) {
        (self.1, self.0.parts.len())
    }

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

    let [q, k] = [("wide_q", heads.query), ("wide_k", heads.kv)]
        .map(|(name, count)| g.at(name).rms_norm(linear(name, x, count * heads.size)?, 1e-6));
    let qkv = Qkv { q: q?, k: k?, v: linear("wide_v", x, heads.kv * heads.size)? };
    let x = g.add(x, linear("wide_o", g.paged_attention(qkv, heads)?, HIDDEN)?)?;

    let both = linear("gated_q", x, 2 * heads.query * heads.size)?;
    let [q, gate] = [0, 1]
        .map(|half| g.slice(both, 2 * heads.size, half * heads.size..(half + 1) * heads.size));
    let kv = linear("gated_kv", x, heads.kv * heads.size)?;
    let window = Attention { window: Some(2), ..heads.into() };
    let mixed = g.paged_attention(Qkv { q: q?, k: kv, v: kv }, window)?;
    let x = g.add(x, linear("gated_o", g.glu(Activation::Sigmoid, gate?, mixed)?, HIDDEN)?)?;

    let heads = DeltaHeads { key: heads.kv, value: heads.query, key_size: 4, value_size: 8 };
    let (keys, values) = (4 * heads.key, 8 * heads.value);
    let [q, k, v] = [0..keys, keys..2 * keys, 2 * keys..2 * keys + values].map(|rows| {
        let u = g.at("qkv").linear(x, Projection::rows(rows.clone(), 2 * keys + values))?;
        g.at("conv").convolution(u, 3, rows.start, 2 * keys + values)
    });
    let [a, strength] = ["a", "b"].map(|name| linear(name, x, heads.value));
    let inputs = DeltaInputs { qkv: Qkv { q: q?, k: k?, v: v? }, a: a?, b: strength? };
    let y = g.at("y_norm").norm(g.gated_delta(inputs, heads)?, NormKind::Rms, 8, 0.1)?;
    let x =
        g.add(x, linear("out", g.glu(Activation::Silu, linear("z", x, values)?, y)?, HIDDEN)?)?;

    let x = g.add(x, latent_attention(&g.at("latent"), x, angles, heads.value)?)?;

    let gated = g.glu(Activation::Silu, linear("gate", x, 44)?, linear("up", x, 44)?)?;
    let x = g.add(x, linear("down", gated, HIDDEN)?)?;
    let inner = g.activate(Activation::Gelu, linear("fc1", x, 200)?)?;
    let x = g.add(x, linear("fc2", inner, HIDDEN)?)?;

    let mixture = Mixture { width: 20, chosen: 2, normalise: true, activation: Activation::Silu };
    let routed = g.at("experts").experts(x, linear("router", x, 7)?, mixture)?;
    let shared =
        linear("shared_down", g.activate(Activation::Silu, linear("shared_up", x, 16)?)?, HIDDEN)?;
    let shared = g.gate(Activation::Sigmoid, linear("router_of_shared", x, 1)?, shared)?;
    let x = g.add(x, g.at("mixture").add(routed, shared)?)?;
    let logits = linear("table", x, VOCABULARY)?;
    Ok(b.finish(&[logits]))
}

fn latent_attention(g: &Scope, x: Value, angles: Value, heads: usize) -> Result<Value> {
    let whole = |width| g.at("whole").linear(x, Projection::rows(0..width, 8));
    let chosen = Some(g.indexer(whole(8)?, whole(4)?, whole(2)?, 3)?);
    let neighbours = Some(Neighbours { run: 7, first: 3, count: 4 });
    let q = g.at("q").linear(x, Projection::to(7 * heads).evens_first(neighbours))?;
    let q_latent = g.at("kv_b").transposed_head_linear(g.slice(q, 7, 0..3)?, 7, 0..3, 8)?;
    let q_rope = g.rope(g.slice(q, 7, 3..7)?, angles)?;
    let inputs = LatentInputs { q_latent, q_rope, latent: whole(8)?, k_rope: whole(4)?, chosen };
    let mixed = g.at("kv_b").head_linear(g.latent_attention(inputs, 0.3)?, heads, 7, 3..7)?;
    g.at("o").linear(mixed, Projection::to(HIDDEN))
}

fn run(graph: &Graph, weights: &RandomWeights, peers: Option<&dyn Collective>) -> Vec<f32> {
    let compiled = Reference::default().compile(std::slice::from_ref(graph), weights).unwrap();
    let cache = Cache::of(1, ROWS);
    let mut program = compiled.load(weights, cache, &|_| ()).unwrap();
    let angles: Vec<f32> = (0..ROWS * 4).map(|i| (i as f32).cos()).collect();
    let step = Step {
        spans: std::slice::from_ref(&(0..ROWS)),
        inputs: &[Data::Indices(&[0, 100, 50, 51, 17]), Data::Floats(&angles)],
        sequences: &[SequenceRows { positions: 0..ROWS, tables: &BlockTables::of([0]) }],
        peers,
        ..Step::default()
    };
    program.run(&step).unwrap();
    program.output(0, graph.outputs()[0]).to_vec()
}

fn shares(graph: &Graph, ranks: usize, expert_groups: usize) -> Vec<Graph> {
    let mesh = Mesh { expert_groups, ..Mesh::tensor(ranks) };
    (0..ranks).map(|rank| graph.share(Share { rank, mesh }).unwrap()).collect()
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
fn only_routers_latents_and_outnumbered_kv_heads_are_held_twice() {
    let held = |graphs: &[Graph]| {
        let mut elements = HashMap::<String, usize>::new();
        for matrix in graphs.iter().flat_map(Graph::nodes).flat_map(|(_, n)| n.op.matrices()) {
            *elements.entry(matrix.path.clone()).or_default() += matrix.inputs() * matrix.outputs();
        }
        elements
    };
    let graph = model(Heads { query: 9, kv: 3, size: 4 }).unwrap();
    let whole = held(std::slice::from_ref(&graph));
    let outnumbered = ["gated_kv", "kv", "qkv", "wide_k", "wide_v"];
    for (ranks, expert_groups, more) in [(2, 1, &[][..]), (2, 2, &[]), (6, 3, &outnumbered)] {
        let always = ["latent.whole", "router", "router_of_shared"];
        let repeated =
            BTreeSet::from_iter(always.iter().chain(more).map(|it| format!("model.{it}")));
        let shared = held(&shares(&graph, ranks, expert_groups));
        let found = whole.keys().filter(|path| shared[*path] != whole[*path]);
        assert_eq!(BTreeSet::from_iter(found.cloned()), repeated);
    }
}

#[test]
fn routed_and_shared_experts_are_reduced_together() {
    let share = shares(&model(Heads { query: 2, kv: 2, size: 4 }).unwrap(), 2, 2).remove(0);
    let reduced = share.nodes().filter(|(_, node)| matches!(node.op, Op::AllReduce { .. }));
    let names: Vec<_> = reduced.map(|(_, node)| node.name.as_str()).collect();
    assert!(names.ends_with(&["model.fc2", "model.mixture"]), "{names:?}");
}

#[test]
fn heads_that_cannot_be_divided_are_refused_and_not_repeated() -> Result<()> {
    let b = Builder::default();
    let g = b.at("attention");
    let projected = g.at("qkv").linear(g.floats(b.dim(ROWS), 8)?, Projection::to(8))?;
    // A mean over all heads at once needs the other ranks' columns.
    let x = g.layer_norm(projected, 1e-6)?;
    let mixed = g.paged_attention(Qkv { q: x, k: x, v: x }, Heads { query: 2, kv: 2, size: 4 })?;
    let y = g.at("o").linear(mixed, Projection::to(8))?;
    let error = b.finish(&[y]).share(Share { rank: 0, mesh: Mesh::tensor(2) }).unwrap_err();
    assert_eq!((error.kind, &*error.place), (ErrorKind::Unsupported, "attention"));
    Ok(())
}
