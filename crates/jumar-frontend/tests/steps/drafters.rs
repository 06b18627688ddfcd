//! Prediction layers and draft models. A wrong guess shows in no answer, so these tests watch the
//! guesses themselves.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;

use jumar_engine::{Lookup, Swap};
use jumar_frontend::OutputFormat;
use jumar_graph::Op;
use jumar_models::DrafterSource;
use serde::Deserialize;
use tempfile::TempDir;

use super::overlap::{AMBIGUOUS, constrained};
use super::pools::{least_cache, repetitive};
use super::*;

const PREDICTING: [&str; 7] = [
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_next",
    "deepseek_v3",
    "deepseek_v32",
    "glm_moe_dsa",
    "glm4_moe",
];

/// A case of `fixtures/prediction`.
#[derive(Deserialize)]
struct Case {
    prompt: Vec<u32>,
    has_picture: bool,
    guesses: Vec<Guess>,
}

#[derive(Deserialize)]
struct Guess {
    /// The answer so far, and then any earlier guesses of the same draft.
    after: Vec<u32>,
    top_logits: Vec<(usize, f32)>,
}

/// A fixture with a drafter: the folder `draft` beside its `model`, or else its prediction layer.
pub struct Drafting(TempDir);

impl Drafting {
    pub fn by_layer(family: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let model = folder.path().join("model");
        std::fs::create_dir(&model).unwrap();
        let files = fixtures().join("models").join(family).join("model").read_dir().unwrap();
        let layer = fixtures().join("prediction").join(family).join("layer.safetensors");
        for file in files.map(|it| it.unwrap().path()).chain(Some(layer).filter(|it| it.exists())) {
            // Under other names than the usual ones, all files of tensors are read.
            let name = file.file_name().unwrap().to_str().unwrap().replace("model.", "other.");
            symlink(&file, model.join(name)).unwrap();
        }
        Self(folder)
    }

    pub fn by_model(family: &str, draft: &str) -> Self {
        let pair = Self::by_layer(family);
        let draft = fixtures().join("models").join(draft).join("model");
        symlink(draft, pair.0.path().join("draft")).unwrap();
        pair
    }

    pub fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures")
}

/// The drafter that the model in `folder` is to be opened with, unless the settings are for lookup.
pub fn source(folder: &Path, settings: &Settings) -> Option<DrafterSource> {
    settings.engine.speculation.filter(|it| it.lookup == Lookup::ANY)?;
    let location = folder.with_file_name("draft");
    Some(match location.exists() {
        true => DrafterSource::Model { location, quantize: None },
        false => DrafterSource::PredictionLayer,
    })
}

fn guessing(tokens: usize) -> impl Fn(&mut Settings) + Copy {
    move |settings| {
        settings.engine.speculation = Some(Speculation::drafting(tokens).fixed());
        settings.engine.block_size = 16;
    }
}

pub fn is_drafter(step: &Step) -> bool {
    step.graph != 0 && !(step.sequences.is_empty() && step.sampling.is_empty())
}

impl Case {
    fn request(&self) -> Request {
        let mut request = greedy(Prompt::Tokens(self.prompt.clone()), 7);
        if self.has_picture {
            request.prompts = picture(0, "a").prompts;
            let Prompt::Chat { attachments, .. } = &mut request.prompts[0] else { unreachable!() };
            attachments[0].url = attachments[0].url.replace("qwen2_5_vl", "qwen3_vl");
            attachments[0].options = MediaOptions::default();
        }
        request.sampling.logit_bias.clear();
        request.sampling.repetition_penalty = Some(1.0);
        request
    }
}

/// The first prompt is read in chunks. The second leaves it right after a block, whose last entry
/// is then another's and must not be used. The third takes that block from the prefix cache.
#[tokio::test]
async fn a_prediction_layer_guesses_what_it_does_in_transformers() {
    for family in PREDICTING {
        let file = fixtures().join("prediction").join(family).join("guesses.json");
        let cases: Vec<Case> = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        let seen = Arc::new(Mutex::new(Vec::<(Vec<u32>, Vec<f32>)>::new()));
        let log = seen.clone();
        let watch = move |step: &Step, node: &Node, logits: &mut [f32]| {
            if let ([row], Op::Linear { .. }, true) = (step.sampling, &node.op, is_drafter(step)) {
                let after = bytemuck::cast_slice(row.answer).to_vec();
                log.lock().unwrap().push((after, logits.to_vec()));
            }
        };
        let (model, backend) =
            (Drafting::by_layer(family), Reference { probe: Some(Arc::new(watch)) });
        let adjust = |settings: &mut Settings| {
            guessing(3)(settings);
            settings.engine.max_num_batched_tokens = 27;
        };
        let engine = try_start(model.path(), &[&backend], adjust).unwrap();
        for (case, cached) in cases.iter().zip([0, 16, 48, 48]) {
            answer(&engine, case.request()).await;
            until(|| engine.stats().running == 0).await;
            assert_eq!(engine.stats().cached_tokens, cached, "{family}");
            let seen = std::mem::take(&mut *seen.lock().unwrap());
            assert!(seen.len() >= 6, "{family} made only {} guesses", seen.len());
            for (after, logits) in seen {
                let error = |guess: &Guess| {
                    let errors = guess.top_logits.iter().map(|&(id, it)| (logits[id] - it).abs());
                    errors.max_by(f32::total_cmp).unwrap()
                };
                // If an earlier guess was right, two entries have the same tokens.
                let expected = case.guesses.iter().filter(|guess| guess.after == after);
                let error = expected.map(error).fold(f32::INFINITY, f32::min);
                assert!(error < 1e-3, "{family} is off by {error} after {after:?}");
            }
        }
    }
}

#[tokio::test]
async fn a_model_that_drafts_for_itself_is_always_right() {
    for family in ["qwen3", "gemma3", "deepseek_v32"] {
        // Blocks end inside drafts, and the last prompt finds most of itself in the prefix cache.
        let requests = [text(30, 5, 41), text(40, 90, 41), text(40, 83, 41)];
        let plain = all_at_once_in(family, hooked(|_| Ok(())), &requests, |_| ()).await;
        let model = Drafting::by_model(family, family);
        let (answers, stats) =
            all_at_once_in(model.path(), hooked(|_| Ok(())), &requests, guessing(4)).await;
        assert!(answers == plain.0 && stats.cached_tokens >= 80, "{family}");
        assert!(
            stats.accepted_tokens == stats.draft_tokens && stats.draft_tokens > 80,
            "{stats:?}"
        );
    }
}

#[tokio::test]
async fn right_guesses_of_a_prediction_layer_save_steps() {
    for family in ["qwen3_5", "deepseek_v3"] {
        let (model, mut request) = (Drafting::by_layer(family), text(30, 5, 31));
        // The bias leads the model and the layer to the same token.
        request.sampling.logit_bias = vec![(40, 100.0)];
        for (guesses, expected) in [(1, 16), (2, 11), (5, 6)] {
            let (steps, hook) = recorder();
            let backend = hooked(hook);
            let engine = try_start(model.path(), &[&backend], guessing(guesses)).unwrap();
            assert_eq!(answer(&engine, request.clone()).await.len(), 31);
            let bodies = steps.lock().unwrap().iter().filter(|step| step.0 == BODY).count();
            assert_eq!(bodies, expected, "{family} with {guesses} guesses");
        }
    }
}

#[tokio::test]
async fn preemption_and_swapping_change_no_bit() {
    let models = [
        Drafting::by_layer("qwen3_5"),
        Drafting::by_layer("deepseek_v3"),
        Drafting::by_model("qwen3_5", "qwen3"),
    ];
    for model in &models {
        let (model, requests) = (model.path(), repetitive());
        let (plain, _) = all_at_once_in(model, hooked(|_| Ok(())), &requests, |_| ()).await;
        for swap in [None, Some(Swap { space: Bytes(8 << 20), max_preempt_count: 4 })] {
            let adjust = |settings: &mut Settings| {
                guessing(2)(settings);
                least_cache(model, settings);
                settings.engine.swap = swap;
            };
            let (answers, stats) =
                all_at_once_in(model, hooked(|_| Ok(())), &requests, adjust).await;
            assert!(answers == plain, "{swap:?}");
            assert!(stats.preemptions > 0 && (stats.swaps > 0) == swap.is_some(), "{stats:?}");
            assert!((1..stats.draft_tokens).contains(&stats.accepted_tokens), "{stats:?}");
        }
    }
}

#[tokio::test]
async fn a_failure_in_guessing_fails_no_request() {
    let model = Drafting::by_layer("qwen3_5");
    let guided = constrained(OutputFormat::Grammar(AMBIGUOUS.into()), 8);
    let requests = [text(30, 5, 8), text(40, 20, 8), guided];
    let (sound, _) = all_at_once_in(model.path(), Reference::default(), &requests, |_| ()).await;
    for period in [1, 3] {
        for panics in [false, true] {
            let steps = Arc::new(AtomicUsize::new(0));
            let count = steps.clone();
            let spoil = move |step: &Step, node: &Node, rows: &mut [f32]| {
                if is_drafter(step)
                    && matches!(node.op, Op::PagedAttention { .. })
                    && count.fetch_add(1, Ordering::SeqCst).is_multiple_of(period)
                {
                    assert!(!panics, "it broke");
                    rows.fill(f32::NAN);
                }
            };
            let backend = Reference { probe: Some(Arc::new(spoil)) };
            let (answers, stats) =
                all_at_once_in(model.path(), backend, &requests, guessing(2)).await;
            assert!(answers == sound && sound.iter().all(Result::is_ok));
            // A request on which the drafter fails, in a batch and then alone, is not tried again.
            let tries = if panics && period == 1 { 3..=6 } else { 4..=usize::MAX };
            assert!(tries.contains(&steps.load(Ordering::SeqCst)), "{steps:?}");
            assert_eq!(stats.draft_tokens > 0, period > 1, "{stats:?}");
        }
    }
}

#[test]
fn a_drafter_is_in_the_plan_only_if_it_is_asked_for() {
    let backend = hooked(|_| Ok(()));
    let sizes = |model: &str, guesses: Option<usize>| {
        let adjust = |settings: &mut Settings| {
            guesses.inspect(|&tokens| guessing(tokens)(settings));
            settings.resources.cache_size = jumar_engine::CacheSize::Exactly(Bytes(1 << 20));
        };
        let plan = plan(model, &[&backend], adjust).unwrap().2.plan;
        let part = |name| plan.parts.iter().find(|it| it.name == name).map(|it| it.bytes.0);
        (part("weights"), part("drafter"), plan.cache_tokens())
    };
    let model = Drafting::by_layer("qwen3_5");
    let (off, on) = (sizes(model.path(), None), sizes(model.path(), Some(1)));
    assert_eq!(off, sizes("qwen3_5", None));
    assert!(on.0 > off.0 && on.1 > Some(0) && off.1.is_none());
    // The model has one layer of attention, and the prediction layer is another.
    assert!((2 * on.2).abs_diff(off.2) <= 32, "{on:?} {off:?}");
}
