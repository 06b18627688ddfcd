//! One small layer, worked by hand in each W8A8 format, from files through to the kernels.

use std::slice::from_ref;

use jumar_cpu::{Cpu, Kernels};
use jumar_graph::reference::Reference;
use jumar_graph::{Backend, Builder, Cache, Data, KvFormat, Projection, Step};
use jumar_models::{Model, Options};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

const X: [f32; 3] = [1.0, -0.52, 7.5];
const STATIC: [f32; 2] = [2.775, 16.249];
const DYNAMIC: [f32; 2] = [2.86516, 17.86693];

type Part = (&'static str, Dtype, Vec<u8>);

fn floats(name: &'static str, values: &[f32]) -> Part {
    (name, Dtype::F32, values.iter().flat_map(|x| x.to_le_bytes()).collect())
}

fn unfolded() -> Vec<Part> {
    vec![floats("weight_scale", &[0.01, 0.02]), floats("bias", &[0.5, -0.25])]
}

fn folded(deq_scale: Part) -> Vec<Part> {
    let sums = ("quant_bias", Dtype::I32, [1730i32, 1320].map(i32::to_le_bytes).concat());
    let input = [floats("input_scale", &[0.05]), floats("input_offset", &[-10.0])];
    // The bias is there, but is already inside `quant_bias`.
    [unfolded(), vec![deq_scale, sums], input.into()].concat()
}

/// Saves the layer with `parts`, under a label or a `quantization_config`, and multiplies [`X`].
#[track_caller]
fn assert_gives(scheme: Value, parts: Vec<Part>, expected: [f32; 2]) {
    let folder = tempfile::tempdir().unwrap();
    let write =
        |name, json: Value| std::fs::write(folder.path().join(name), json.to_string()).unwrap();
    let mut config = json!({
        "model_type": "llama", "hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1,
        "num_attention_heads": 1, "vocab_size": 2, "max_position_embeddings": 2,
    });
    if scheme.is_string() {
        write("quant_model_description.json", json!({"layer.weight": scheme}));
    } else {
        config["quantization_config"] = scheme;
    }
    write("config.json", config);
    let weight = [127i8, -64, 10, -20, 50, 127].map(i8::cast_unsigned);
    let mut views =
        vec![("layer.weight".into(), TensorView::new(Dtype::I8, vec![2, 3], &weight).unwrap())];
    for (name, dtype, bytes) in &parts {
        let view = TensorView::new(*dtype, vec![8 * bytes.len() / dtype.bitsize()], bytes).unwrap();
        views.push((format!("layer.{name}"), view));
    }
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();

    let weights = Model::open(folder.path(), &Options::default()).unwrap().weights;
    let b = Builder::default();
    let y =
        b.at("layer").linear(b.at("x").floats(b.dim(1), 3).unwrap(), Projection::to(2)).unwrap();
    let graph = b.finish(&[y]);
    let cpu = |kernels| {
        Box::new(Cpu { kernels, threads: 1, quantize: None, kv_format: KvFormat::Wide }) as _
    };
    for backend in
        Kernels::available().map(cpu).chain([Box::new(Reference::default()) as Box<dyn Backend>])
    {
        let compiled = backend.compile(from_ref(&graph), &weights).unwrap();
        let mut program = compiled.load(&weights, Cache::of(0, 16), &|_| ()).unwrap();
        let inputs = &[Data::Floats(&X)];
        program.run(&Step { spans: from_ref(&(0..1)), inputs, ..Step::default() }).unwrap();
        let found = program.output(0, y);
        let close = found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 2e-5);
        assert!(close, "{found:?} on {}", backend.describe());
    }
}

#[test]
fn modelslim() {
    let plain = floats("deq_scale", &[0.0005, 0.001]);
    assert_gives(json!("W8A8"), folded(plain.clone()), STATIC);
    // Only the low half of each I64 counts.
    let bits = [0x3a03_126f_i64, 0x4000_3a83_126f].map(i64::to_le_bytes).concat();
    assert_gives(json!("W8A8S"), folded(("deq_scale", Dtype::I64, bits)), STATIC);
    assert_gives(json!("W8A8_DYNAMIC"), unfolded(), DYNAMIC);
    assert_gives(json!("W8A8_MIX"), folded(plain), DYNAMIC);
    assert_gives(json!("W8A16"), unfolded(), [2.8528, 17.88]);
}

#[test]
fn compressed_tensors() {
    let scheme = |inputs: Value| {
        let group = json!({"weights": {"strategy": "channel"}, "input_activations": inputs});
        json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": group}})
    };
    assert_gives(scheme(json!({"strategy": "token", "dynamic": true})), unfolded(), DYNAMIC);
    let zero = ("input_zero_point", Dtype::I8, vec![(-10i8).cast_unsigned()]);
    let parts = [unfolded(), vec![floats("input_scale", &[0.05]), zero]].concat();
    assert_gives(scheme(json!({"strategy": "tensor", "symmetric": false})), parts, STATIC);
}
