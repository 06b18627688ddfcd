//! The types that weights and sums are kept in.

use jumar_ascend::{Ascend, Family, Form};
use jumar_graph::conformance::RandomWeights;
use jumar_graph::reference::Reference;
use jumar_graph::{Backend, Builder, Cache, Data, Encoding, Float, Graph, Int4, Projection, Step};

use super::{WEIGHTS, count, on_each_chip, wave};

/// The result of a graph whose inputs all have so many `rows`.
fn run(
    on: &dyn Backend,
    graph: &Graph,
    encoding: Encoding,
    rows: usize,
    inputs: &[Data],
) -> Vec<f32> {
    let weights = RandomWeights { encoding, ..WEIGHTS };
    let compiled = on.compile(std::slice::from_ref(graph), &weights).unwrap();
    let mut program = compiled.load(&weights, Cache::of(0, 128), &|_| ()).unwrap();
    program.run(&Step { spans: &[0..rows; 1], inputs, ..Step::default() }).unwrap();
    program.output(0, graph.outputs()[0]).to_vec()
}

fn layer(rows: usize, inputs: usize, outputs: usize) -> Graph {
    let b = Builder::default();
    let x = b.at("x").floats(b.dim(rows), inputs).unwrap();
    let y = b.at("layer").linear(x, Projection::to(outputs)).unwrap();
    b.finish(&[y])
}

/// The RMS of the errors, relative to that of what was expected.
fn error(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    let squares = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
    (squares / expected.iter().map(|x| x * x).sum::<f32>()).sqrt()
}

#[test]
fn a_residual_in_the_thousands_keeps_its_small_terms_in_bf16() {
    on_each_chip(|backend| {
        if backend.float != Float::Bf16 {
            return;
        }
        let b = Builder::default();
        let (dim, g) = (b.dim(2), b.at("layers"));
        let [start, x, end] = [(); 3].map(|()| g.floats(dim, 64).unwrap());
        let term = |layer: usize| g.at(layer).linear(x, Projection::to(64)).unwrap();
        let sum = (0..8).fold(start, |sum, layer| g.add(sum, term(layer)).unwrap());
        let y = g.add(sum, end).unwrap();
        let graph = b.finish(&[y]);
        let inputs = [vec![4096.0; 128], wave(128), vec![-4096.0; 128]];
        let inputs = inputs.each_ref().map(|it| Data::Floats(it));
        let expected = run(&Reference::default(), &graph, WEIGHTS.encoding, 2, &inputs);
        let [fused, apart, narrow] = [vec![], vec![Form::Accumulation], vec![Form::WideResidual]]
            .map(|avoided| {
                let backend = Ascend { avoided, ..backend.clone() };
                error(&run(&backend, &graph, WEIGHTS.encoding, 2, &inputs), &expected)
            });
        assert!(fused < 0.01 && apart < 0.01 && narrow > 0.9, "{fused}, {apart} and {narrow}");
        assert_eq!(count("Execute.Linear.accumulating"), 8);
    });
}

/// Beside a large input, the small ones all round to zero, and a float product would keep them.
#[test]
fn dynamic_inputs_are_rounded_as_the_checkpoint_says() {
    on_each_chip(|backend| {
        let (graph, mut x) = (layer(3, 1024, 64), vec![0.75; 3 * 1024]);
        (x[0], x[1500]) = (254.0, -508.0);
        x[2 * 1024..].fill(0.0);
        let [found, expected] = [&backend as &dyn Backend, &Reference::default()]
            .map(|on| run(on, &graph, Encoding::Dynamic, 3, &[Data::Floats(&x)]));
        assert!(error(&found, &expected) < 0.005, "{}", error(&found, &expected));
    });
}

#[test]
fn quantized_weights_take_the_fewest_bits_that_the_chip_multiplies() {
    const WIDTH: usize = 512;
    on_each_chip(|backend| {
        let (graph, x, grouped) = (layer(2, WIDTH, WIDTH), wave(2 * WIDTH), Int4::new(128, WIDTH));
        let by_row = Int4 { per_token: true, ..Int4::new(WIDTH, WIDTH) };
        for (encoding, bits) in [
            (Encoding::Int4(grouped), [4, 8, 16]),
            (Encoding::Int4(Int4 { has_offsets: true, ..grouped }), [4, 8, 16]),
            (Encoding::Int4(Int4 { is_scattered: true, ..grouped }), [8, 8, 16]),
            (Encoding::Int4(by_row), [4, 8, 8]),
            (Encoding::Fp8 { group: 128 }, [8, 8, 16]),
            (Encoding::Dynamic, [8, 8, 8]),
        ] {
            let families = [Family::Ascend910B, Family::Ascend310P, Family::Ascend910];
            let bits = bits[families.iter().position(|&it| it == backend.chip.family).unwrap()];
            let weights = RandomWeights { encoding, ..WEIGHTS };
            let plan = backend.compile(std::slice::from_ref(&graph), &weights).unwrap().footprint();
            assert_eq!(8 * plan.devices[0].weights as usize / WIDTH / WIDTH, bits, "{encoding:?}");
            let [found, expected] = [&backend as &dyn Backend, &Reference::default()]
                .map(|on| run(on, &graph, encoding, 2, &[Data::Floats(&x)]));
            assert!(error(&found, &expected) < 0.015, "{encoding:?}: {}", error(&found, &expected));
        }
    });
}
