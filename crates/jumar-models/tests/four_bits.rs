//! One small layer in each four-bit format and in FP8, from files through to the kernels.
//!
//! The field at row i, column j is (i + 3j) mod 16, and row i's zero is 4 + i mod 8. The first words
//! that are asserted came from each library's own packing routine, given the same numbers.

use std::collections::BTreeMap;

use jumar_cpu::{Cpu, Kernels};
use jumar_graph::reference::Layer;
use jumar_graph::{
    Backend, Builder, Cache, Checkpoint, Data, KvFormat, Matrix, Neighbours, Projection, Result,
    Step, View,
};
use jumar_models::{Model, Options, Weights};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

const ROWS: usize = 32;
const COLUMNS: usize = 96;
const GROUP: usize = 32;
const GROUPS: usize = COLUMNS / GROUP;
const IN_ORDER: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

#[derive(Clone)]
struct Tensor(Dtype, Vec<usize>, Vec<u8>);

/// A checkpoint of one layer, and the weight that it should give at each row and column.
struct Saved {
    /// A `quantization_config`, or else msModelSlim's description.
    scheme: Value,
    tensors: BTreeMap<&'static str, Tensor>,
    weight: fn(usize, usize) -> f32,
}

fn field(row: usize, column: usize) -> u32 {
    (row + 3 * column) as u32 % 16
}

fn zero(row: usize, group: usize) -> u32 {
    // A later group has a zero of 0, which GPTQ stores by borrowing from its neighbour.
    (4 + row % 8 + 6 * group) as u32 % 16
}

fn scale(row: usize, group: usize) -> f32 {
    0.5 + (row + 7 * group) as f32 / 64.0
}

fn shuffled(column: usize) -> usize {
    column * 37 % COLUMNS / GROUP
}

fn asymmetric(row: usize, column: usize, group: usize) -> f32 {
    (field(row, column) as f32 - zero(row, group) as f32) * scale(row, group)
}

fn symmetric(row: usize, column: usize, group: usize) -> f32 {
    (field(row, column) as f32 - 8.0) * scale(row, group)
}

fn tensor<const N: usize>(
    dtype: Dtype,
    shape: [usize; 2],
    at: impl Fn(usize, usize) -> [u8; N],
) -> Tensor {
    let bytes = (0..shape[0] * shape[1]).flat_map(|index| at(index / shape[1], index % shape[1]));
    Tensor(dtype, shape.into(), bytes.collect())
}

fn floats(shape: [usize; 2], at: impl Fn(usize, usize) -> f32) -> Tensor {
    tensor(Dtype::F32, shape, |a, b| at(a, b).to_le_bytes())
}

fn filled(dtype: Dtype, byte: u8) -> Tensor {
    tensor(dtype, [ROWS, COLUMNS], |_, _| [byte])
}

fn words(shape: [usize; 2], at: impl Fn(usize, usize) -> u32) -> Tensor {
    tensor(Dtype::I32, shape, |a, b| at(a, b).to_le_bytes())
}

/// Word number `index` of a run of fields.
fn word(index: usize, order: [usize; 8], at: impl Fn(usize) -> u32) -> u32 {
    (0..8).map(|place| at(8 * index + order[place]) << (4 * place)).sum()
}

fn signed_pair(low: u32, high: u32) -> [u8; 1] {
    [(low | high << 4) as u8 ^ 0x88]
}

fn compressed() -> Saved {
    let weights =
        json!({"num_bits": 4, "strategy": "group", "group_size": GROUP, "symmetric": false});
    Saved {
        scheme: json!({
            "quant_method": "compressed-tensors", "format": "pack-quantized",
            "config_groups": {"group_0": {"weights": weights}},
        }),
        tensors: [
            (
                "weight_packed",
                words([ROWS, COLUMNS / 8], |i, w| word(w, IN_ORDER, |j| field(i, j))),
            ),
            (
                "weight_zero_point",
                words([ROWS / 8, GROUPS], |w, g| word(w, IN_ORDER, |i| zero(i, g))),
            ),
            ("weight_scale", floats([ROWS, GROUPS], scale)),
            ("weight_shape", words([1, 2], |_, axis| [ROWS, COLUMNS][axis] as u32)),
        ]
        .into(),
        weight: |i, j| asymmetric(i, j, j / GROUP),
    }
}

/// Its tensors are those of W8A8, but for the zero points.
fn unpacked_by_row() -> Saved {
    let weights = json!({"num_bits": 4, "strategy": "channel", "symmetric": false});
    let signed = |field: u32| [(field as u8).wrapping_sub(8)];
    Saved {
        scheme: json!({
            "quant_method": "compressed-tensors", "format": "int-quantized",
            "config_groups": {"group_0": {"weights": weights}},
        }),
        tensors: [
            ("weight", tensor(Dtype::I8, [ROWS, COLUMNS], |i, j| signed(field(i, j)))),
            ("weight_zero_point", tensor(Dtype::I8, [ROWS, 1], |i, g| signed(zero(i, g)))),
            ("weight_scale", floats([ROWS, 1], scale)),
        ]
        .into(),
        weight: |i, j| asymmetric(i, j, 0),
    }
}

fn awq() -> Saved {
    let order = [0, 2, 4, 6, 1, 3, 5, 7];
    Saved {
        scheme: json!({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}),
        tensors: [
            ("qweight", words([COLUMNS, ROWS / 8], |j, w| word(w, order, |i| field(i, j)))),
            ("qzeros", words([GROUPS, ROWS / 8], |g, w| word(w, order, |i| zero(i, g)))),
            ("scales", floats([GROUPS, ROWS], |g, i| scale(i, g))),
        ]
        .into(),
        weight: |i, j| asymmetric(i, j, j / GROUP),
    }
}

fn gptq(format: &str) -> Saved {
    let less = if format == "gptq" { 0x1111_1111 } else { 0 };
    let zeros = |g, w| word(w, IN_ORDER, |i| zero(i, g)).wrapping_sub(less);
    Saved {
        scheme: json!({
            "quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": true,
            "checkpoint_format": format,
        }),
        tensors: [
            ("qweight", words([COLUMNS / 8, ROWS], |w, i| word(w, IN_ORDER, |j| field(i, j)))),
            ("qzeros", words([GROUPS, ROWS / 8], zeros)),
            ("scales", floats([GROUPS, ROWS], |g, i| scale(i, g))),
            ("g_idx", words([1, COLUMNS], |_, j| shuffled(j) as u32)),
        ]
        .into(),
        weight: |i, j| asymmetric(i, j, shuffled(j)),
    }
}

fn symmetric_gptq() -> Saved {
    let zeros = words([GROUPS, ROWS / 8], |_, _| 0x7777_7777);
    let saved = gptq("gptq").setting("sym", true).with("qzeros", zeros);
    Saved { weight: |i, j| symmetric(i, j, shuffled(j)), ..saved }
}

fn reordered_compressed() -> Saved {
    let saved = compressed().with("weight_g_idx", words([1, COLUMNS], |_, j| shuffled(j) as u32));
    Saved { weight: |i, j| asymmetric(i, j, shuffled(j)), ..saved }
}

fn w4a8() -> Saved {
    let pairs = |i, j| signed_pair(field(2 * i, j), field(2 * i + 1, j));
    Saved {
        scheme: json!({"version": "1.0.0", "group_size": GROUP, "layer.weight": "W4A8_DYNAMIC"}),
        tensors: [
            ("weight", tensor(Dtype::I8, [ROWS / 2, COLUMNS], pairs)),
            ("weight_scale", floats([ROWS, 1], scale)),
            ("weight_offset", floats([ROWS, 1], |_, _| 0.0)),
            ("scale_bias", floats([ROWS, 1], |_, _| 1000.0)),
        ]
        .into(),
        weight: |i, j| symmetric(i, j, 0),
    }
}

/// A byte for each weight, and scales at two levels.
fn older_w4a8() -> Saved {
    let bytes = tensor(Dtype::I8, [ROWS, COLUMNS], |i, j| [(field(i, j) as u8).wrapping_sub(8)]);
    let saved = w4a8().with("weight", bytes).with("weight_scale", floats([ROWS, 1], |_, _| 0.25));
    let saved = saved.with("weight_scale_second", floats([ROWS, GROUPS], |i, g| 4.0 * scale(i, g)));
    Saved { weight: |i, j| symmetric(i, j, j / GROUP), ..saved }
}

fn w4a16(groups: usize) -> Saved {
    let mut saved = w4a8()
        .with("weight_scale", floats([ROWS, groups], scale))
        .with("weight_offset", floats([ROWS, groups], |i, g| zero(i, g) as f32 - 8.0));
    saved.scheme["layer.weight"] = "W4A16".into();
    if groups > 1 {
        return Saved { weight: |i, j| asymmetric(i, j, j / GROUP), ..saved };
    }
    let pairs = |i, j| signed_pair(field(i, 2 * j), field(i, 2 * j + 1));
    let saved = saved.with("weight", tensor(Dtype::I8, [ROWS, COLUMNS / 2], pairs));
    Saved { weight: |i, j| asymmetric(i, j, 0), ..saved }
}

/// The last block is short both ways.
fn fp8() -> Saved {
    Saved {
        scheme: json!({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [20, 64]}),
        tensors: [
            (
                "weight",
                tensor(
                    Dtype::F8_E4M3,
                    [ROWS, COLUMNS],
                    |i, j| [[0x38, 0xc4, 0x7e, 1][(i + j) % 4]],
                ),
            ),
            ("weight_scale_inv", floats([2, 2], scale)),
        ]
        .into(),
        weight: |i, j| [1.0, -3.0, 448.0, 1.0 / 512.0][(i + j) % 4] * scale(i / 20, j / 64),
    }
}

impl Saved {
    fn with(mut self, name: &'static str, tensor: Tensor) -> Self {
        self.tensors.insert(name, tensor);
        self
    }

    fn without(mut self, name: &str) -> Self {
        self.tensors.remove(name);
        self
    }

    fn setting(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.scheme[key] = value.into();
        self
    }

    fn first_word(&self, name: &str) -> u32 {
        u32::from_le_bytes(*self.tensors[name].2.first_chunk().unwrap())
    }

    fn open(&self) -> Result<Weights> {
        let folder = tempfile::tempdir().unwrap();
        let write = |name, json: &Value| {
            std::fs::write(folder.path().join(name), json.to_string()).unwrap()
        };
        let mut config = json!({
            "model_type": "llama", "hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1,
            "num_attention_heads": 1, "vocab_size": 2, "max_position_embeddings": 2,
        });
        match self.scheme.get("quant_method") {
            Some(_) => config["quantization_config"] = self.scheme.clone(),
            None => write("quant_model_description.json", &self.scheme),
        }
        write("config.json", &config);
        let views = self.tensors.iter().map(|(name, Tensor(dtype, shape, bytes))| {
            (format!("layer.{name}"), TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors"))
            .unwrap();
        Ok(Model::open(folder.path(), &Options::default())?.weights)
    }
}

fn every_format() -> [Saved; 13] {
    [
        unpacked_by_row(),
        compressed(),
        reordered_compressed(),
        compressed().with("weight_g_idx", words([1, COLUMNS], |_, _| u32::MAX)),
        symmetric_gptq(),
        awq(),
        gptq("gptq"),
        gptq("gptq_v2"),
        w4a8(),
        older_w4a8(),
        w4a16(1),
        w4a16(GROUPS),
        fp8(),
    ]
}

fn whole() -> Matrix {
    Matrix {
        path: "layer".into(),
        rows: 0..ROWS,
        stored_rows: ROWS,
        columns: 0..COLUMNS,
        stored_columns: COLUMNS,
        needs_bias: false,
        view: View::Stored,
    }
}

#[test]
fn these_files_are_packed_as_the_libraries_pack_them() {
    let first = |saved: Saved, names: [&str; 2]| names.map(|name| saved.first_word(name));
    assert_eq!(
        first(compressed(), ["weight_packed", "weight_zero_point"]),
        [0x52fc_9630, 0xba98_7654]
    );
    assert_eq!(first(awq(), ["qweight", "qzeros"]), [0x7531_6420, 0xb975_a864]);
    assert_eq!(first(gptq("gptq"), ["qweight", "qzeros"]), [0x52fc_9630, 0xa987_6543]);
    assert_eq!(w4a8().tensors["weight"].2[..8], [0x98, 0xcb, 0xfe, 0x21, 0x54, 0x87, 0xba, 0xed]);
    assert_eq!(w4a16(1).tensors["weight"].2[..4], [0xb8, 0x1e, 0x74, 0xda]);
}

/// Ranks cut through words and through groups.
#[test]
fn every_part_of_a_layer_has_its_weights() -> Result<()> {
    let reordered = View::EvensFirst(Neighbours { run: 16, first: 4, count: 12 });
    let parts = [
        whole(),
        Matrix { rows: 3..21, view: reordered, ..whole() },
        Matrix { columns: 32..96, ..whole() },
        Matrix { columns: 0..45, ..whole() },
        Matrix { rows: 9..10, columns: 45..96, ..whole() },
        Matrix { columns: 66..67, ..whole() },
    ];
    for saved in every_format() {
        let weights = saved.open()?;
        for matrix in &parts {
            let layer = Layer::read(&weights, matrix)?;
            let (encoding, affine) = (weights.encoding(matrix)?, weights.read_affine(matrix)?);
            let (mut bytes, mut decoded) = (vec![0; matrix.inputs()], vec![0.0; matrix.inputs()]);
            for output in 0..matrix.outputs() {
                let row = matrix.stored_row(output);
                let expected: Vec<_> =
                    matrix.columns.clone().map(|j| (saved.weight)(row, j)).collect();
                assert_eq!(layer.row(output), expected, "{} in {matrix:?}", saved.scheme);
                weights.read_rows(matrix, output..output + 1, &mut bytes)?;
                affine.decode_row(encoding, output, &bytes, &mut decoded);
                assert_eq!(decoded, expected, "{} in {matrix:?}", saved.scheme);
            }
        }
    }
    Ok(())
}

/// Every run of these inputs peaks at 127, so that int8 holds them exactly.
#[test]
fn the_kernels_multiply_by_them() -> Result<()> {
    let x: Vec<_> = (0..COLUMNS).map(|j| [127.0, j as f32, -127.0, -9.0][j % 4]).collect();
    let b = Builder::default();
    let y = b.at("layer").linear(b.at("x").floats(b.dim(1), COLUMNS)?, Projection::to(ROWS))?;
    let (graphs, span) = ([b.finish(&[y])], 0..1);
    for saved in every_format() {
        let weights = saved.open()?;
        for kernels in Kernels::available() {
            let cpu = Cpu { kernels, threads: 1, quantize: None, kv_format: KvFormat::Wide };
            let mut program =
                cpu.compile(&graphs, &weights)?.load(&weights, Cache::of(0, 16), &|_| ())?;
            let (spans, inputs) = (std::slice::from_ref(&span), &[Data::Floats(&x)]);
            program.run(&Step { spans, inputs, ..Step::default() })?;
            for (row, found) in program.output(0, y).iter().enumerate() {
                let terms = || x.iter().enumerate().map(|(j, x)| (saved.weight)(row, j) * x);
                let (error, size) =
                    (found - terms().sum::<f32>(), terms().map(f32::abs).sum::<f32>());
                assert!(error.abs() < 1e-5 * size, "{kernels}, row {row} of {}", saved.scheme);
            }
        }
    }
    Ok(())
}

#[test]
fn what_is_inconsistent_is_refused_by_name_before_any_weight_is_read() {
    let (v1, blank) = (|| gptq("gptq"), |shape| words(shape, |_, _| 0));
    let mut reordered = compressed();
    reordered.scheme["config_groups"]["group_0"]["weights"]["actorder"] = "group".into();
    let cases = [
        (reordered, "layer.weight_g_idx"),
        (awq().with("qweight", blank([COLUMNS, 3])), "layer.qweight"),
        (awq().with("qweight", floats([COLUMNS, ROWS / 8], scale)), "layer.qweight"),
        (awq().with("qzeros", blank([1, ROWS / 8])), "layer.qzeros"),
        (awq().without("qzeros"), "layer.qzeros"),
        (awq().setting("group_size", 48), "layer.scales"),
        (awq().setting("version", "gemv"), "gemv"),
        (awq().setting("quant_method", "gptq"), "layer.qweight"),
        (v1().setting("bits", 3), "bits"),
        (v1().setting("checkpoint_format", "marlin"), "marlin"),
        (v1().without("g_idx"), "layer.g_idx"),
        (v1().with("g_idx", blank([1, COLUMNS])), "layer.g_idx"),
        (v1().with("g_idx", words([1, COLUMNS], |_, j| (j as u32).wrapping_sub(1))), "layer.g_idx"),
        (compressed().with("weight_shape", blank([1, 2])), "layer.weight_shape"),
        (compressed().without("weight_zero_point"), "layer.weight_zero_point"),
        (compressed().with("weight_scale", floats([GROUPS, ROWS], scale)), "layer.weight_scale"),
        (w4a8().without("weight_scale"), "layer.weight_scale"),
        (w4a16(GROUPS).with("weight_offset", floats([ROWS, 1], scale)), "layer.weight_offset"),
        (fp8().setting("weight_block_size", [8, 64]), "layer.weight_scale_inv"),
        (fp8().setting("weight_block_size", [0, 64]), "weight_block_size"),
        (fp8().without("weight_scale_inv"), "layer.weight_scale_inv"),
    ];
    for (saved, name) in cases {
        let error = saved.open().and_then(|weights| weights.encoding(&whole())).unwrap_err();
        assert!(error.to_string().contains(name), "{error} does not name {name}");
    }
}

#[test]
fn impossible_scales_and_offsets_are_refused_by_name_before_any_weight_is_read() {
    let damaged = |shape: [usize; 2]| {
        floats(shape, move |a, b| if [a + 1, b + 1] == shape { f32::NAN } else { 1.0 })
    };
    let blocks = fp8().tensors["weight_scale_inv"].1[..].try_into().unwrap();
    let int8 = |label| {
        w4a8()
            .setting("layer.weight", label)
            .without("weight_offset")
            .with("weight", filled(Dtype::I8, 1))
    };
    let mut mixed = unpacked_by_row();
    let inputs = json!({"strategy": "token", "dynamic": true});
    mixed.scheme["config_groups"]["group_1"] =
        json!({"weights": {"num_bits": 8}, "input_activations": inputs});
    let cases = [
        (mixed, "layer.weight_zero_point"),
        (awq().with("scales", damaged([GROUPS, ROWS])), "layer.scales"),
        (fp8().with("weight_scale_inv", damaged(blocks)), "layer.weight_scale_inv"),
        (int8("W8A8_DYNAMIC").with("weight_scale", damaged([ROWS, 1])), "layer.weight_scale"),
        (int8("W8A16").with("weight_offset", damaged([ROWS, 1])), "layer.weight_offset"),
        (w4a8().with("weight_offset", floats([ROWS, 1], scale)), "layer.weight_offset"),
        (w4a16(1).with("weight_offset", floats([ROWS, 1], scale)), "layer.weight_offset"),
        (gptq("gptq").setting("sym", true), "layer.qzeros"),
        (symmetric_gptq().setting("checkpoint_format", "gptq_v2"), "layer.qzeros"),
    ];
    for (saved, name) in cases {
        let error = saved.open().unwrap().check_scales(&whole()).unwrap_err();
        assert!(error.to_string().contains(name), "{error} does not name {name}");
    }
    for saved in every_format() {
        saved.open().unwrap().check_scales(&whole()).unwrap();
    }
}

#[test]
fn impossible_weights_are_refused_by_name_as_they_are_read() {
    for saved in [
        older_w4a8().with("weight", filled(Dtype::I8, 8)),
        fp8().with("weight", filled(Dtype::F8_E4M3, 0xff)),
    ] {
        let error = Layer::read(&saved.open().unwrap(), &whole()).err().unwrap();
        assert!(error.to_string().contains("layer.weight "), "{error}");
    }
}

#[test]
fn the_fp8_scales_of_fused_experts_are_divided_with_their_weights() -> Result<()> {
    let stack =
        |Tensor(dtype, shape, bytes): Tensor| Tensor(dtype, vec![2, shape[0] / 2, shape[1]], bytes);
    let ones = |shape| stack(tensor(Dtype::F8_E4M3, shape, |_, _| [0x38]));
    let saved = |height: usize| {
        (fp8().setting("weight_block_size", [height, 32]))
            .with("experts.gate_up_proj", ones([4 * ROWS, COLUMNS]))
            .with("experts.gate_up_proj_scale_inv", stack(floats([8, GROUPS], scale)))
    };
    let matrix = Matrix { path: "layer.experts.1.up_proj".into(), ..whole() };
    let expected: Vec<_> = (0..COLUMNS).map(|j| scale(7, j / GROUP)).collect();
    assert_eq!(Layer::read(&saved(16).open()?, &matrix)?.row(20), expected);
    let error = saved(20).open()?.encoding(&matrix).unwrap_err();
    assert!(error.to_string().contains("experts.gate_up_proj_scale_inv"), "{error}");
    Ok(())
}
