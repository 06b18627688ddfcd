//! Numbers that are out of range, and a rank that fails.

use std::ffi::{CStr, c_char};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use jumar_ascend::{Ascend, Cann, Family};
use jumar_graph::reference::Reference;
use jumar_graph::{
    Backend, BlockTables, Builder, Cache, Data, Heads, Mesh, Projection, Qkv, Sampled,
    SamplingParams, SamplingRow, SequenceRows, Step,
};
use jumar_ranks::{CpuSet, Threads};

use super::{assert_close, attend, attention, count, load, on_each_chip, wave};

#[test]
fn a_token_that_is_not_finite_fails_its_chunk_and_leaves_nothing_in_the_cache() {
    on_each_chip(|backend| {
        let (graph, good) = (attention(12, Heads { query: 2, kv: 2, size: 32 }), wave(12 * 64));
        let (mut bad, program) = (good.clone(), &mut *load(&backend, &graph, Cache::of(1, 128)));
        bad[9 * 64] = f32::NAN;
        // A chunk of one token has no logits to show its fault, unless its row is kept.
        for (rows, start) in [(&bad[..], 0), (&bad[9 * 64..10 * 64], 5)] {
            let error = attend(program, &graph, rows, start, &[0]).unwrap_err();
            assert!(error.problem.contains("not finite") && program.is_lost().is_none(), "{error}");
        }

        let reference = &mut *load(&Reference::default(), &graph, Cache::of(1, 128));
        let [found, expected] =
            [program, reference].map(|it| attend(it, &graph, &good[..3 * 64], 0, &[0]));
        assert_close(&found.unwrap(), &expected.unwrap());
    });
}

#[test]
fn an_overflow_that_a_norm_hides_spoils_only_its_own_row_of_a_step_of_decodes() {
    on_each_chip(|backend| {
        if backend.chip.family == Family::Ascend910B {
            return;
        }
        let b = Builder::default();
        let (g, all, kept) = (b.at("layer"), b.dim(3), b.dim(3));
        let (x, kept) = (g.floats(all, 32).unwrap(), g.indices(kept, 1).unwrap());
        let heads = Heads { query: 1, kv: 1, size: 32 };
        let x = g.paged_attention(Qkv { q: x, k: x, v: x }, heads).unwrap();
        let x = g.rms_norm(g.at("scale").scale(x, 1000.0).unwrap(), 1e-6).unwrap();
        let x = g.select(g.gather(x, kept).unwrap(), b.dim(3)).unwrap();
        let tokens = g.sample(g.linear(x, Projection::to(50)).unwrap()).unwrap();
        let graph = b.finish(&[tokens]);
        let program = &mut *load(&backend, &graph, Cache::of(3, 128));

        let mut x = wave(3 * 32);
        x[32 + 5] = -100.0;
        let tables = [0, 1, 2].map(|block| BlockTables::of([block]));
        let body = Step {
            spans: &[0..3, 0..3, 0..0],
            inputs: &[Data::Floats(&x), Data::Indices(&[0, 1, 2])],
            sequences: &tables.each_ref().map(|tables| SequenceRows { positions: 0..1, tables }),
            ..Step::default()
        };
        let params = SamplingParams { temperature: 0.0, ..SamplingParams::default() };
        let head = Step {
            stage: 1,
            spans: &[0..0, 0..3, 0..3],
            inputs: &[Data::Indices(&[1, 2, 0])],
            sampling: &[SamplingRow::new(&params, 0); 3],
            ..Step::default()
        };
        program.run(&body).and_then(|()| program.run(&head)).unwrap();
        let rows = Sampled::rows(program.output(0, tokens)).iter();
        assert!(rows.map(|row| row.token == Sampled::NOT_FINITE).eq([true, false, false]));

        let error = program.run(&Step { audit: true, ..body }).unwrap_err();
        assert!(error.place == "layer.scale" && error.problem.contains("overflows f16"), "{error}");
    });
}

#[test]
fn a_panic_between_sums_loses_the_ranks() {
    on_each_chip(|backend| {
        let is_armed = Arc::new(AtomicBool::new(false));
        let rank = |(index, home)| {
            let (chip, is_armed) = (Cann::open().unwrap().chip(index).unwrap(), is_armed.clone());
            let observer = move |call: &str| {
                assert!(!(call == "HcclAllReduce" && is_armed.load(Ordering::SeqCst)))
            };
            let backend = Ascend { chip, observer: Some(Arc::new(observer)), ..backend.clone() };
            (Box::new(backend) as Box<dyn Backend>, home)
        };
        let ranks = CpuSet::allowed().divide(2).into_iter().enumerate().map(rank).collect();
        let b = Builder::default();
        let y = b.at("table").embed(b.at("ids").indices(b.dim(1), 1).unwrap(), 64, 32).unwrap();
        let mut program =
            load(&Threads { ranks, mesh: Mesh::tensor(2) }, &b.finish(&[y]), Cache::of(0, 128));
        let (spans, inputs) = (&[0..1; 1], &[Data::Indices(&[3])]);
        let step = Step { spans, inputs, ..Step::default() };
        program.run(&step).unwrap();

        is_armed.store(true, Ordering::SeqCst);
        program.run(&step).unwrap_err();
        assert!(program.is_lost().is_some());
    });
}

#[test]
fn a_decode_that_no_head_takes_leaves_no_nan_in_the_cache() {
    on_each_chip(|backend| {
        if backend.chip.family != Family::Ascend910B {
            return;
        }
        let b = Builder::default();
        let (g, all, kept) = (b.at("layer"), b.dim(2), b.dim(2));
        let (x, kept) = (g.floats(all, 32).unwrap(), g.indices(kept, 1).unwrap());
        let heads = Heads { query: 1, kv: 1, size: 32 };
        let x = g.paged_attention(Qkv { q: x, k: x, v: x }, heads).unwrap();
        let x = g.select(g.gather(x, kept).unwrap(), b.dim(2)).unwrap();
        let tokens = g.sample(g.linear(x, Projection::to(50)).unwrap()).unwrap();
        let program = &mut *load(&backend, &b.finish(&[tokens]), Cache::of(2, 128));

        let tables = [0, 1].map(|block| BlockTables::of([block]));
        let params = SamplingParams { temperature: 0.0, ..SamplingParams::default() };
        // The rows that are taken must be finite. It gives how often the host waited.
        let mut decode = |x: &[f32], at: usize, taken: &[u32]| {
            let before = count("waits");
            let body = Step {
                spans: &[0..2, 0..2, 0..0],
                inputs: &[Data::Floats(x), Data::Indices(&[0, 1])],
                sequences: &tables
                    .each_ref()
                    .map(|tables| SequenceRows { positions: at..at + 1, tables }),
                ..Step::default()
            };
            let head = Step {
                stage: 1,
                spans: &[0..0, 0..2, 0..taken.len()],
                inputs: &[Data::Indices(taken)],
                sampling: &[SamplingRow::new(&params, 0); 2][..taken.len()],
                ..Step::default()
            };
            program.run(&body).and_then(|()| program.run(&head)).unwrap();
            let rows = Sampled::rows(program.output(0, tokens));
            assert!(rows.iter().all(|row| row.token != Sampled::NOT_FINITE));
            count("waits") - before
        };
        let (good, mut bad) = (wave(2 * 32), wave(2 * 32));
        bad[32 + 5] = f32::NAN;
        // The second step reads the slot of the NaN, as a kernel reads the masked tail of a page.
        let waits = [decode(&bad, 0, &[0]), decode(&good, 1, &[0, 1]), decode(&good, 2, &[0, 1])];
        assert_eq!(waits, [1, 2, 1]);
    });
}

#[test]
fn only_a_sequence_that_fails_alone_is_audited() {
    on_each_chip(|backend| {
        if backend.chip.family != Family::Ascend910B {
            return;
        }
        let b = Builder::default();
        let x = b.at("first").floats(b.dim(4), 32).unwrap();
        let heads = Heads { query: 1, kv: 1, size: 32 };
        let y = b.at("last").paged_attention(Qkv { q: x, k: x, v: x }, heads).unwrap();
        let program = &mut *load(&backend, &b.finish(&[y]), Cache::of(2, 128));
        let tables = [0, 1].map(|block| BlockTables::of([block]));
        let sequences = tables.each_ref().map(|tables| SequenceRows { positions: 0..2, tables });
        let places = [1, 2].map(|count| {
            let (spans, sequences) = (&[0..2 * count; 1], &sequences[..count]);
            let inputs = &[Data::Floats(&[f32::NAN; 4 * 32][..2 * count * 32])];
            program.run(&Step { spans, inputs, sequences, ..Step::default() }).unwrap_err().place
        });
        assert_eq!(places, ["first", "last"]);
    });
}

/// Sets the stand-in's faults, and gives the number of sums that all ranks have queued so far.
#[expect(unsafe_code, reason = "the stand-in is a C library")]
fn inject(faults: &CStr) -> u64 {
    // SAFETY: the stand-in is loaded already, and its README gives both declarations.
    unsafe {
        let library = libloading::Library::new("libascendcl.so").unwrap();
        let set = library.get::<unsafe extern "C" fn(*const c_char)>(b"standinSetFaults");
        let count = library.get::<unsafe extern "C" fn(*const c_char) -> u64>(b"standinCount");
        set.unwrap()(faults.as_ptr());
        count.unwrap()(c"HcclAllReduce".as_ptr())
    }
}

#[test]
fn no_rank_queues_further_sums_once_another_has_failed() {
    on_each_chip(|backend| {
        let rank = |(index, home)| {
            let chip = Cann::open().unwrap().chip(index).unwrap();
            (Box::new(Ascend { chip, ..backend.clone() }) as Box<dyn Backend>, home)
        };
        let ranks = CpuSet::allowed().divide(2).into_iter().enumerate().map(rank).collect();
        let b = Builder::default();
        let ids = b.at("ids").indices(b.dim(1), 1).unwrap();
        let embed = |table: usize| b.at(table).embed(ids, 64, 32).unwrap();
        let y = (1..20).fold(embed(0), |x, table| {
            let normed = b.at("norm").rms_norm(x, 1e-6).unwrap();
            b.at("sum").add(normed, embed(table)).unwrap()
        });
        let mut program =
            load(&Threads { ranks, mesh: Mesh::tensor(2) }, &b.finish(&[y]), Cache::of(0, 128));
        let (spans, inputs) = (&[0..1; 1], &[Data::Indices(&[3])]);
        let step = Step { spans, inputs, ..Step::default() };
        program.run(&step).unwrap();
        let expected = program.output(0, y).to_vec();

        // Each fault comes with the second sum or just after it, and only the last loses a rank.
        for (fault, is_lost) in [(c"Execute.RmsNorm@1:2:1", false), (c"HcclAllReduce@1:2:4", true)]
        {
            let before = inject(fault);
            program.run(&step).unwrap_err();
            assert_eq!((inject(c"") - before, program.is_lost().is_some()), (2 * 2, is_lost));
            if !is_lost {
                program.run(&step).unwrap();
                assert_eq!(program.output(0, y), expected);
            }
        }
    });
}
