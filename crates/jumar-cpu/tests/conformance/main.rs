//! Every set of kernels that this CPU can run, against the reference, at random awkward sizes.

mod adapters;
mod attention;
mod compressed;
mod fusion;
mod latent;
mod narrow;
mod recurrent;
mod rows;

use jumar_cpu::{Cpu, Kernels};
use jumar_graph::conformance::{Case, Subject};
use jumar_graph::{Bits, KvFormat};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

fn plain(kernels: Kernels) -> Cpu {
    Cpu { kernels, threads: 1, quantize: None, kv_format: KvFormat::Wide }
}

/// Every set that can run here, or only the one that `JUMAR_TEST_KERNELS` names.
fn sets() -> Vec<Kernels> {
    let named = |set: &Kernels| {
        std::env::var("JUMAR_TEST_KERNELS").ok().is_none_or(|name| name == set.to_string())
    };
    let sets: Vec<_> = Kernels::available().filter(named).collect();
    assert!(!sets.is_empty(), "this CPU cannot run the kernels that were asked for");
    sets
}

/// Holds the outputs to their tolerance, and to the same bits on any number of threads.
fn check(subject: Subject, settings: fn(Kernels) -> Cpu) {
    let config = ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(7),
        max_shrink_iters: 0,
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let outcome = TestRunner::new(config).run(&(any::<u64>(), 2..6usize), |(seed, threads)| {
        let case = Case::new(subject, seed)?;
        let expected = case.expected()?;
        for kernels in sets() {
            let found = case.run(&settings(kernels))?;
            let error = found.error(&expected);
            prop_assert!(
                error <= settings(kernels).tolerance(subject),
                "{kernels} is off by {error}"
            );
            let shared = case.run(&Cpu { threads, ..settings(kernels) })?;
            prop_assert!(found == shared, "{kernels} differs on {threads} threads");
        }
        Ok(())
    });
    outcome.unwrap();
}

jumar_graph::test_each_subject!(|subject| check(subject, plain));

#[test]
fn quantizing_while_loading() {
    for subject in [Subject::Linear, Subject::Embed, Subject::Experts] {
        check(subject, |kernels| Cpu { quantize: Some(Bits::Eight), ..plain(kernels) });
    }
    check(Subject::Experts, |kernels| Cpu { quantize: Some(Bits::Four), ..plain(kernels) });
}

#[test]
fn int8_cache() {
    for subject in [Subject::PagedAttention, Subject::WindowAttention, Subject::LatentAttention] {
        check(subject, |kernels| Cpu { kv_format: KvFormat::Int8, ..plain(kernels) });
    }
}

#[test]
fn the_check_at_start_passes_the_sets_that_can_run_and_no_other() {
    for kernels in Kernels::ALL {
        let can_run = Kernels::available().any(|set| set == kernels);
        for (quantize, kv_format) in [
            (None, KvFormat::Wide),
            (Some(Bits::Eight), KvFormat::Wide),
            (None, KvFormat::Int8),
            (Some(Bits::Eight), KvFormat::Int8),
            (Some(Bits::Four), KvFormat::Wide),
        ] {
            let outcome = Cpu { quantize, kv_format, ..plain(kernels) }.check();
            assert_eq!(outcome.is_ok(), can_run, "{kernels}: {outcome:?}");
        }
    }
}
