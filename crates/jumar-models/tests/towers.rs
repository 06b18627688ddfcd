//! Prepared pixels and tower outputs against transformers', closely enough to show a wrong resize
//! filter or a wrong kind of GELU.

use std::path::{Path, PathBuf};
use std::slice::from_ref;

use jumar_cpu::{Cpu, Kernels};
use jumar_graph::reference::Reference;
use jumar_graph::{Backend, Cache, Data, Extent, Float, KvFormat, Step};
use jumar_media::{ImageDecoder, Limits};
use jumar_models::vision::{Buffers, Cell, Source, View, Vision};
use jumar_models::{Model, Options};
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

const FAMILIES: [&str; 3] = ["qwen2_5_vl", "qwen3_vl", "idefics3"];

struct Fixture {
    folder: PathBuf,
    model: Model,
}

impl Fixture {
    fn open(name: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/models").join(name);
        let model = Model::open(&folder.join("model"), &Options::default()).unwrap();
        Self { folder: folder.join("tower"), model }
    }

    fn vision(&self) -> &dyn Vision {
        self.model.vision.as_deref().unwrap()
    }

    fn views(&self, picture: &str) -> Vec<View> {
        let read = |name: &str| std::fs::read(self.folder.join(name)).unwrap();
        let list: Value = serde_json::from_slice(&read("pictures.json")).unwrap();
        let entry =
            list["pictures"].as_array().unwrap().iter().find(|p| p["name"] == picture).unwrap();
        let options = serde_json::from_value(entry["mm_processor_kwargs"].clone()).unwrap();
        let file = read(&format!("{picture}.png"));
        let (decoder, limits) = (ImageDecoder::default(), Limits::default());
        let image = decoder.open(file, &limits).unwrap();
        let layout = self.vision().layout(Source::Image(image.size()), &options).unwrap();
        let frame = decoder.decode(&image, (layout.size, layout.filter), &limits).unwrap();
        let views = self.vision().views(&layout, vec![frame]);
        assert_eq!(entry["tokens"], views.iter().map(View::cells).sum::<usize>());
        assert!(layout.view_cells().eq(views.iter().map(View::cells)));
        views
    }

    fn expected(&self, picture: &str, tensor: &str) -> Vec<f32> {
        let file = std::fs::read(self.folder.join(format!("{picture}.safetensors"))).unwrap();
        let tensor = SafeTensors::deserialize(&file).unwrap().tensor(tensor).unwrap();
        let float = if tensor.dtype() == Dtype::F16 { Float::F16 } else { Float::F32 };
        let mut values = vec![0.0; tensor.data().len() / float.bytes()];
        float.decode(tensor.data(), &mut values);
        values
    }

    /// Each output of the tower over `views`, run in slices of three cells.
    fn features(&self, backend: &dyn Backend, views: &[View]) -> Vec<Vec<f32>> {
        let (vision, weights, width) = (self.vision(), &self.model.weights, self.model.text.hidden);
        let tower = vision.tower(Extent { most: views[0].cells(), slice: 3 }).unwrap();
        let compiled = backend.compile(from_ref(&tower), weights).unwrap();
        let mut program = compiled.load(weights, Cache::of(0, 16), &|_| ()).unwrap();
        let mut all =
            vec![vec![0.0; views.len() * views[0].cells() * width]; tower.outputs().len()];
        for (view, first) in views.iter().zip((0..).step_by(views[0].cells())) {
            let (order, mut buffers) = (vision.order(view), Buffers::default());
            for stage in 0..tower.stages() {
                for (cells, start) in order.chunks(3).zip((0..).step_by(3)) {
                    let (span, inputs) =
                        (start..start + cells.len(), vision.inputs(view, cells, &mut buffers));
                    program
                        .run(&Step {
                            stage,
                            spans: from_ref(&span),
                            inputs: &inputs,
                            ..Step::default()
                        })
                        .unwrap();
                    let outputs = tower.outputs().iter().zip(&mut all);
                    for (&value, out) in
                        outputs.filter(|(value, _)| tower.node(**value).stage == stage)
                    {
                        for (cell, row) in cells.iter().zip(program.output(0, value).chunks(width))
                        {
                            out[(first + cell.index) * width..][..width].copy_from_slice(row);
                        }
                    }
                }
            }
        }
        all
    }
}

fn worst(found: &[f32], expected: &[f32]) -> f32 {
    assert!(found.len() == expected.len() && found.iter().all(|x| x.is_finite()));
    found.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

/// A level is 0.008 or more, so this allows only for the f16 in which the answers are stored.
#[test]
fn pixels_are_prepared_as_transformers_prepares_them() {
    for (name, picture) in FAMILIES.into_iter().flat_map(|name| [(name, "up"), (name, "down")]) {
        let (fixture, mut found) = (Fixture::open(name), Vec::new());
        for view in fixture.views(picture) {
            if name == "idefics3" {
                let rgb = view.frames()[0].pixels();
                let planes = (0..3).flat_map(|channel| rgb.iter().skip(channel).step_by(3));
                found.extend(planes.map(|&level| f32::from(level) / 127.5 - 1.0));
                continue;
            }
            let by_rows: Vec<_> =
                (0..view.cells()).map(|index| Cell { index, window: 0..1 }).collect();
            let mut buffers = Buffers::default();
            let Data::Floats(pixels) = fixture.vision().inputs(&view, &by_rows, &mut buffers)[0]
            else {
                panic!("the pixels come first");
            };
            found.extend(pixels);
        }
        let error = worst(&found, &fixture.expected(picture, "pixel_values"));
        assert!(error < 0.002, "{name} {picture}: {error}");
    }
}

#[test]
fn towers_compute_what_transformers_computes() {
    let kernels = Kernels::available().find(|kernels| !kernels.rounds_inputs()).unwrap();
    let cpu = Cpu { kernels, threads: 2, quantize: None, kv_format: KvFormat::Wide };
    for name in FAMILIES {
        let fixture = Fixture::open(name);
        for picture in ["exact", "up", "down"] {
            // A wrong GELU is off by 2.7e-5. The CPU's keys and values have 16 bits.
            for (backend, tolerance) in
                [(&Reference::default() as &dyn Backend, 1e-5), (&cpu, 1e-3)]
            {
                let outputs = fixture.features(backend, &fixture.views(picture));
                assert_eq!(outputs.len(), if name == "qwen3_vl" { 3 } else { 1 });
                for (found, tensor) in
                    outputs.iter().zip(["features", "deepstack.0", "deepstack.1"])
                {
                    let error = worst(found, &fixture.expected(picture, tensor));
                    assert!(error < tolerance, "{name} {picture} {tensor}: {error}");
                }
            }
        }
    }
}
