//! Model folders: a fixture with edits to its configs and tensor headers is planned or refused.

#![no_main]

mod document;

use std::sync::LazyLock;

use arbitrary::Arbitrary;
use jumar_cpu::{Cpu, Kernels};
use jumar_frontend::{Bytes, Planned, Settings};
use jumar_fuzz::{model_folders, pick};
use jumar_models::{Model, Options};

use self::document::{Document, Edit};

static FIXTURES: LazyLock<Vec<Vec<Document>>> =
    LazyLock::new(|| model_folders().iter().map(|folder| Document::all_in(folder)).collect());

#[derive(Arbitrary, Debug)]
struct Input {
    fixture: u8,
    /// Leave the weights out. Their shapes refute most edits to a config before it is used.
    configs_only: bool,
    quantize: bool,
    int8_cache: bool,
    /// Each with the file that it is for.
    edits: Vec<(u8, Edit)>,
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let Input { configs_only, quantize, int8_cache, .. } = input;
    let kept = |document: &&Document| !(configs_only && document.is_weights());
    let mut documents: Vec<_> =
        pick(&FIXTURES, input.fixture).iter().filter(kept).cloned().collect();
    for (choice, edit) in &input.edits {
        let index = usize::from(*choice) % documents.len();
        documents[index].apply(edit, &FIXTURES);
    }
    let folder = tempfile::tempdir().unwrap();
    documents.iter().for_each(|document| document.write(folder.path()));

    let options = Options { weights_optional: configs_only, ..Options::default() };
    let cpu = Cpu { kernels: Kernels::Portable, threads: 2, quantize, int8_cache };
    let planned = Model::open(folder.path(), &options)
        .and_then(|model| Planned::new(&model, &[&cpu], &Settings::new(Bytes(4 << 30))));
    match planned {
        Ok(Planned { plan, .. }) => {
            assert!((1..=plan.cache_tokens()).contains(&plan.context), "{plan:?}");
        }
        Err(error) => assert!(!input.edits.is_empty(), "a fixture was refused: {error}"),
    }
});
