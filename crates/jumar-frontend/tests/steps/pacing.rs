//! Speculation that follows its measured gain, on a device whose costs are sleeps.

use std::thread::sleep;

use jumar_frontend::OutputFormat;

use super::drafters::{Drafting, is_drafter};
use super::overlap::{constrained, ids};
use super::pools::{least_cache, repetitive};
use super::*;

/// A step of the model takes this long however many rows it has, so guesses are cheap.
fn slow_model() -> Hooked<Cpu> {
    hooked(|step| {
        if part_of(step) == BODY {
            sleep(Duration::from_millis(4));
        }
        Ok(())
    })
}

/// The positions that the drafter has read, and the backend that notes them.
fn watch_drafter() -> (Arc<Mutex<Vec<usize>>>, Hooked<Cpu>) {
    let read = Arc::new(Mutex::new(Vec::new()));
    let log = read.clone();
    let watch = hooked(move |step| {
        for sequence in step.sequences.iter().filter(|_| is_drafter(step)) {
            log.lock().unwrap().extend(sequence.positions.clone());
        }
        Ok(())
    });
    (read, watch)
}

fn adaptive(settings: &mut Settings) {
    (settings.engine.speculation, settings.engine.block_size) = (Some(Speculation::AUTO), 16);
}

#[tokio::test]
async fn going_in_and_out_of_overlap_changes_no_bit() {
    let models = [
        Drafting::by_layer("qwen3_5"),
        Drafting::by_model("qwen3", "qwen3"),
        Drafting::by_model("gemma3", "gemma3"),
    ];
    for model in &models {
        let (model, requests) = (model.path(), repetitive());
        let (plain, _) = all_at_once_in(model, hooked(|_| Ok(())), &requests, |_| ()).await;
        let adjust = |settings: &mut Settings| {
            adaptive(settings);
            least_cache(model, settings);
        };
        let (answers, stats) = all_at_once_in(model, slow_model(), &requests, adjust).await;
        assert!(
            answers == plain && stats.preemptions > 0 && stats.accepted_tokens > 0,
            "{stats:?}"
        );
    }
}

/// It is not asked to guess while the grammar lasts, and what it then has to read is more than one
/// of its passes holds.
#[tokio::test]
async fn a_draft_model_reads_every_position_once_however_it_falls_behind() {
    let (read, watch) = watch_drafter();
    let adjust = |settings: &mut Settings| {
        settings.engine.speculation = Some(Speculation::drafting(3));
        (settings.engine.max_num_batched_tokens, settings.engine.max_num_seqs) = (8, 1);
    };
    let model = Drafting::by_model("qwen3", "qwen3");
    let mut request = text(30, 20, 30);
    request.constraint = constrained(OutputFormat::Regex("a{99}".into()), 0).constraint;
    let engine = try_start(model.path(), &[&watch], adjust).unwrap();
    assert_eq!(answer(&engine, request).await.len(), 30);
    answer(&engine, text(90, 1, 1)).await;
    until(|| read.lock().unwrap().len() >= 50).await;
    assert_eq!(read.lock().unwrap()[..49], Vec::from_iter(0..49));
}

/// The second step is planned only if the first need not be waited for. A request that comes while
/// the first runs then finds the second planned already, and joins the third.
#[tokio::test]
async fn steps_overlap_while_there_is_nothing_to_guess() {
    let lookup = Speculation::ngram(7, 16..=16);
    for (speculation, joins) in [(lookup, 2), (lookup.fixed(), 1)] {
        let (gate, (steps, record)) = (Gate::default(), recorder());
        let inside = gate.clone();
        let engine = start(
            |settings| settings.engine.speculation = Some(speculation),
            move |step| record(step).map(|()| inside.pass()),
        );
        gate.set_closed(true);
        let first = engine.generate(text(30, 5, 9)).await.unwrap();
        until(|| engine.stats().used_blocks > 0).await;
        let second = engine.generate(text(50, 20, 1)).await.unwrap();
        gate.set_closed(false);
        assert!(drain(first).await.is_ok() && drain(second).await.is_ok());
        let steps = steps.lock().unwrap();
        let mut bodies = steps.iter().filter(|step| step.0 == BODY);
        assert_eq!(bodies.position(|step| step.1 == 21), Some(joins), "{steps:?}");
    }
}

/// Under a grammar the drafter never pays, so it stops reading the first answer. The second prompt
/// finds that answer in the prefix cache.
#[tokio::test]
async fn cached_blocks_that_the_drafter_has_not_read_are_read_before_it_guesses() {
    let (model, (read, watch)) = (Drafting::by_model("qwen3", "qwen3"), watch_drafter());
    let engine = try_start(model.path(), &[&watch], adaptive).unwrap();
    let first = answer(&engine, constrained(OutputFormat::Regex("[a-z]{999}".into()), 100)).await;
    let prompt = (30..35).chain(ids(&first)).collect();
    assert!(!read.lock().unwrap().contains(&64));
    answer(&engine, greedy(Prompt::Tokens(prompt), 1)).await;
    until(|| (0..105).all(|position| read.lock().unwrap().contains(&position))).await;
    assert_eq!(engine.stats().cached_tokens, 96);
}
