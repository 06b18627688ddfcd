//! Two steps are in flight, and what the host does between tokens holds up nobody else.

use jumar_frontend::{Constraint, Finish, OutputFormat};

use super::*;

pub fn ids(events: &[Event]) -> Vec<u32> {
    let id =
        |event: &Event| if let EventKind::Token { id, .. } = event.kind { Some(id) } else { None };
    events.iter().filter_map(id).collect()
}

pub fn constrained(shape: OutputFormat, tokens: u64) -> Request {
    Request {
        constraint: Some(Constraint { shape, field: "grammar".into() }),
        ..text(30, 5, tokens)
    }
}

/// A token that was only promised when its step was planned must count for the penalties, and a
/// guess must too. A fixed pace runs one step at a time, so the two engines check each other.
#[tokio::test]
async fn a_promised_token_is_sampled_after_as_a_known_one_is() {
    let mut request = Request { n: 3, prompt_logprobs: Some(1), ..text(30, 100, 60) };
    let sampling = &mut request.sampling;
    (sampling.temperature, sampling.seed, sampling.top_p) = (Some(0.8), Some(5), Some(0.9));
    (sampling.repetition_penalty, sampling.frequency_penalty) = (Some(1.3), Some(0.5));
    sampling.logit_bias = vec![(40, 20.0), (41, 20.0)];
    let mut answers = Vec::new();
    for speculation in [None, Some(Speculation::ngram(3, 1..=3).fixed())] {
        let engine = start(|settings| settings.engine.speculation = speculation, |_| Ok(()));
        let mut events = answer(&engine, request.clone()).await;
        events.sort_by_key(|event| event.choice);
        answers.push(events);
    }
    assert!(answers[0] == answers[1] && answers[0].len() == 180);
}

#[tokio::test]
async fn nothing_is_computed_after_a_stop_token_or_the_last_token() {
    let (steps, hook) = recorder();
    let engine = start(|_| (), hook);
    let mut request = text(30, 5, 6);
    (request.sampling.temperature, request.sampling.seed) = (Some(100.0), Some(1));
    let whole = ids(&answer(&engine, request.clone()).await);
    request.stopping.tokens = vec![whole[2]];
    let cut = answer(&engine, request).await;
    assert_eq!(
        (ids(&cut), &cut[2].finish),
        (whole[..3].to_vec(), &Some(Finish::StopToken(whole[2])))
    );
    // The last request's one step comes after all that were planned for the others.
    answer(&engine, text(40, 5, 1)).await;
    assert_eq!(steps.lock().unwrap().iter().filter(|(part, _)| *part == BODY).count(), 6 + 3 + 1);
}

#[tokio::test]
async fn the_token_that_is_in_flight_at_a_stop_string_is_dropped() {
    let engine = start(|_| (), |_| Ok(()));
    let mut request = constrained(OutputFormat::Regex("abcdefghij".into()), 20);
    request.stopping.strings = vec!["d".into()];
    let mut generation = engine.generate(request).await.unwrap();
    let (mut shown, mut count) = (String::new(), 0);
    while let Some(event) = generation.next().await {
        if let EventKind::Token { text, .. } = event.unwrap().kind {
            (shown, count) = (shown + &text, count + 1);
        }
    }
    until(|| engine.stats().running == 0).await;
    let stats = engine.stats();
    assert_eq!((&*shown, stats.generated_tokens, stats.used_blocks), ("abc", count, 0));
}

/// Every way to divide the answer is a parse, so each mask costs more than the one before.
pub const AMBIGUOUS: &str = "root ::= s \"!\"\ns ::= s s | s s s | [a-z ]";

#[tokio::test]
async fn a_costly_grammar_sits_steps_out_and_slows_no_bystander() {
    let mut costly = constrained(OutputFormat::Grammar(AMBIGUOUS.into()), 40);
    costly.stopping.min_tokens = 40;
    let requests = [text(40, 5, 2000), costly];
    let steps = Arc::new(Mutex::new(Vec::new()));
    let log = steps.clone();
    let note_who_samples = move |step: &Step| {
        if part_of(step) == HEAD {
            log.lock().unwrap().push(step.sampling.iter().any(|row| row.mask.is_some()));
        }
        Ok(())
    };
    let together = all_at_once(&requests, Arc::new(note_who_samples)).await;
    let steps = steps.lock().unwrap().clone();
    let span = steps.iter().rposition(|&it| it).unwrap() - steps.iter().position(|&it| it).unwrap();
    let tokens = together[1].as_ref().unwrap().len();
    assert!(span > 2 * tokens, "the bystander had only {span} steps beside {tokens} tokens");

    for (request, expected) in requests.iter().zip(together) {
        let alone = all_at_once(std::slice::from_ref(request), Arc::new(|_| Ok(()))).await;
        assert!(alone[0] == expected);
    }
}
