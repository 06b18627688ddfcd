use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use jumar_graph::conformance::{Case, RandomWeights, Subject};
use jumar_graph::reference::Reference;
use jumar_graph::{
    Axis, BlockCopy, BlockId, Builder, ByPool, CachePool, Collective, Encoding, Step, Value,
    Workers,
};

use super::*;
use crate::link::PIECE;
use crate::peers::Failure;
use crate::wire::Audience;

/// What `work` gives on each of `ranks` threads.
fn on_each<T: Send>(ranks: usize, work: impl Fn(usize, &Peers) -> T + Sync) -> Vec<T> {
    let boards: Arc<[Board]> = (0..ranks).map(|_| Board::default()).collect();
    thread::scope(|scope| {
        let (work, boards) = (&work, &boards);
        let peers = move |rank, link| Peers::new(rank, ranks, link).with_boards(Arc::clone(boards));
        let start = |(rank, mailbox)| scope.spawn(move || work(rank, &peers(rank, mailbox)));
        let threads: Vec<_> = Mailbox::mesh(ranks).into_iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn sums_go_in_rank_order() {
    // Terms of such different sizes round differently in any other order.
    let term = |rank: usize, at: usize| {
        ((at * 31 + rank * 17) as f32).sin() * 7f32.powi(((at + rank) % 9) as i32)
    };
    for ranks in [1, 2, 3, 5] {
        let lengths =
            [0, 1, 4, 1537, ranks * PIECE + 3, if ranks == 3 { (1 << 19) + 1 } else { 9 }];
        let sum = |at| (1..ranks).fold(term(0, at), |sum, rank| sum + term(rank, at));
        let expected = lengths.map(|len| (0..len).map(sum).collect::<Vec<_>>());
        let found = on_each(ranks, |rank, peers| {
            lengths.map(|len| {
                let mut values: Vec<_> = (0..len).map(|at| term(rank, at)).collect();
                let mut shared = vec![0.0; len];
                let workers: &mut Workers = &mut |all, task| {
                    all.chunks_mut(999).enumerate().rev().for_each(|(at, run)| task(999 * at, run));
                };
                peers.all_reduce_into(&values, &mut shared, workers).unwrap();
                peers.all_reduce(&mut values).unwrap();
                assert!(shared == values, "{ranks} ranks, {len} values");
                values
            })
        });
        assert!(found.iter().all(|found| *found == expected), "{ranks} ranks");
    }
}

#[test]
fn uneven_columns_are_gathered() {
    let cases: [(usize, [usize; 4]); 4] = [
        (0, [0, 1, 2, 3]),
        (5, [0, 3, 3, 10]),
        (70, [0, 1000, 1001, 1500]),
        (2, [0, 2 * PIECE + 1, 2 * PIECE + 9, 3 * PIECE + 9]),
    ];
    let complete = |audience| {
        on_each(3, |rank, peers| {
            peers.gather_for(audience);
            cases.map(|(rows, borders)| {
                let (width, own) = (borders[3], borders[rank]..borders[rank + 1]);
                let known = |at: usize| if own.contains(&(at % width)) { at as f32 } else { -1.0 };
                let mut values: Vec<_> = (0..rows * width).map(known).collect();
                peers.all_gather(&mut values, width, own).unwrap();
                values.iter().enumerate().all(|(at, &value)| value == at as f32)
            })
        })
    };
    assert_eq!(complete(Audience::All), [[true; 4]; 3]);
    let nothing = [true, false, false, false];
    assert_eq!(complete(Audience::Leader), [[true; 4], nothing, nothing]);
}

#[test]
fn groups_exchange_slices_of_any_length() {
    let len = |from: usize, to: usize| [0, 3, PIECE, 2 * PIECE + 1][(from + 2 * to) % 4];
    let slice = |from, to| Vec::from_iter((0..len(from, to)).map(|at| (at + 7 * from + to) as f32));
    let mesh = Mesh { data: 3, ..Mesh::tensor(2) };
    on_each(6, |rank, peers| {
        peers.arrange(mesh);
        for axis in [Axis::Rows, Axis::Tensor, Axis::All] {
            let members = Share { rank, mesh }.members(axis);
            let sent: Vec<_> = members.clone().map(|to| slice(rank, to)).collect();
            let mut found: Vec<_> =
                members.clone().map(|from| vec![0.0; len(from, rank)]).collect();
            let (sent, mut received): (Vec<_>, Vec<_>) =
                sent.iter().zip(&mut found).map(|(a, b)| (&a[..], &mut b[..])).unzip();
            peers.along(axis).all_to_all(&sent, &mut received).unwrap();
            assert!(members.map(|from| slice(from, rank)).eq(found), "{axis:?}");
        }
    });
}

#[test]
fn a_failure_in_one_group_ends_the_step_in_all() {
    let outcomes = on_each(4, |rank, peers| {
        peers.arrange(Mesh { data: 2, ..Mesh::tensor(2) });
        [Some(3), None].map(|failing| {
            // The second group has more to do before all meet.
            let met = (0..=rank / 2).try_for_each(|_| peers.all_reduce(&mut [1.0]));
            let outcome = met.and_then(|()| match failing == Some(rank) {
                true => Err(Error::at("node", "bad")),
                false => peers.all_reduce(&mut [1.0]),
            });
            let outcome = outcome.and_then(|()| peers.along(Axis::Rows).all_reduce(&mut [1.0]));
            let failure = outcome.err().map(|error| Failure { error, for_good: false });
            peers.conclude(failure).map_err(|error| error.to_string())
        })
    });
    assert_eq!(outcomes, vec![[Err("node: bad (on rank 3)".into()), Ok(())]; 4]);
}

fn threads(backends: impl Iterator<Item = impl Backend + 'static>) -> Threads {
    let rank = |backend| (Box::new(backend) as Box<dyn Backend>, CpuSet::default());
    let ranks: Vec<_> = backends.map(rank).collect();
    Threads { mesh: Mesh::tensor(ranks.len()), ranks }
}

#[test]
fn ranks_together_conform() -> Result<()> {
    let backend = threads((0..3).map(|_| Reference::default()));
    for subject in Subject::ALL {
        let case = Case::small(subject)?;
        let error = case.run(&backend)?.error(&case.expected()?);
        assert!(error < 1e-5, "{subject:?} is off by {error}");
    }
    Ok(())
}

/// What a rank does wrong, after so many of a step's three sums.
#[derive(Clone, Copy)]
enum Fault {
    Error(usize),
    Panic(usize),
    Loss(usize),
    /// It ends the step as if all were well.
    Haste(usize),
}

/// A backend whose step number `n` meets the faults of `script[n]`.
#[derive(Clone)]
struct Scripted {
    rank: usize,
    script: &'static [&'static [(usize, Fault)]],
    steps: usize,
    lost: bool,
    copied: Arc<AtomicUsize>,
}

impl Backend for Scripted {
    fn describe(&self) -> String {
        "a script".into()
    }

    fn compile(&self, _: &[Graph], _: &dyn Checkpoint) -> Result<Box<dyn Compiled>> {
        Ok(Box::new(self.clone()))
    }
}

impl Compiled for Scripted {
    fn footprint(&self) -> Footprint {
        let block_multiple = [4, 6, 1][self.rank];
        Footprint {
            weights: 10,
            cache_bytes: ByPool::only_full(1),
            block_multiple,
            ..Footprint::default()
        }
    }

    fn load(
        self: Box<Self>,
        _: &dyn Checkpoint,
        _: Cache,
        _: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Program>> {
        Ok(self)
    }
}

impl Program for Scripted {
    fn run(&mut self, step: &Step) -> Result<()> {
        let faults = self.script.get(self.steps).copied().unwrap_or_default();
        let fault = faults.iter().find(|(rank, _)| *rank == self.rank).map(|(_, fault)| *fault);
        self.steps += 1;
        for done in 0..=3 {
            match fault {
                Some(Fault::Error(at)) if at == done => return Err(Error::at(at, "bad")),
                Some(Fault::Panic(at)) if at == done => panic!("worse"),
                Some(Fault::Haste(at)) if at == done => return Ok(()),
                Some(Fault::Loss(at)) if at == done => {
                    self.lost = true;
                    return Err(Error::at("card", "gone"));
                }
                _ if done == 3 => {}
                _ => {
                    let mut values = [(self.steps + done) as f32; 5];
                    step.peers("sum")?.all_reduce(&mut values)?;
                    assert_eq!(values, [3.0 * (self.steps + done) as f32; 5]);
                }
            }
        }
        Ok(())
    }

    fn output(&self, _: usize, _: Value) -> &[f32] {
        &[]
    }

    fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<()> {
        self.copied.fetch_add(copies.len(), SeqCst);
        Ok(())
    }

    fn is_lost(&mut self) -> Option<Error> {
        self.lost.then(|| Error::at("card", "gone"))
    }
}

fn scripted(
    script: &'static [&'static [(usize, Fault)]],
    copied: &Arc<AtomicUsize>,
) -> Result<(Footprint, Box<dyn Program>)> {
    let rank = |rank| Scripted { rank, script, steps: 0, lost: false, copied: copied.clone() };
    let graph = Builder::default().finish(&[]);
    let weights = RandomWeights { seed: 0, encoding: Encoding::Dynamic, kv_scales: false };
    let compiled = threads((0..3).map(rank)).compile(&[graph], &weights)?;
    Ok((compiled.footprint(), compiled.load(&weights, Cache::default(), &|_| ())?))
}

fn outcomes(program: &mut dyn Program, steps: Range<usize>) -> Vec<String> {
    let told = |_| program.run(&Step::default()).map_or_else(|e| e.to_string(), |()| "ok".into());
    steps.map(told).collect()
}

#[test]
fn a_failure_releases_the_others_with_its_cause_and_spoils_nothing() -> Result<()> {
    use Fault::*;
    let script: &[&[_]] = &[
        &[(0, Error(0))],
        &[(2, Error(1))],
        &[],
        &[(1, Panic(2))],
        &[(1, Error(3))],
        &[(0, Error(2)), (2, Error(1))],
        &[(1, Haste(1))],
    ];
    let (_, mut program) = scripted(script, &Arc::default())?;
    let expected = [
        "0: bad",
        "1: bad (on rank 2)",
        "ok",
        "backend: worse (on rank 1)",
        "3: bad (on rank 1)",
        "1: bad (on rank 2)",
        "rank 1: it is not running the same graph as the others",
        "ok",
    ];
    assert_eq!(outcomes(&mut *program, 0..8), expected);
    assert_eq!(program.is_lost(), None);
    Ok(())
}

#[test]
fn a_lost_device_is_lost_for_all() -> Result<()> {
    let (_, mut program) =
        scripted(&[&[(0, Fault::Error(1)), (2, Fault::Loss(1))]], &Arc::default())?;
    assert_eq!(outcomes(&mut *program, 0..2), ["card: gone (on rank 2)"; 2]);
    assert_eq!(program.is_lost(), Some(Error::at("card", "gone (on rank 2)")));
    Ok(())
}

#[test]
fn every_rank_is_planned_copies_its_blocks_and_ends_with_the_program() -> Result<()> {
    let copied = Arc::default();
    let (footprint, mut program) = scripted(&[], &copied)?;
    assert_eq!(
        (footprint.weights, footprint.cache_bytes.full, footprint.block_multiple),
        (30, 3, 12)
    );
    assert_eq!(footprint.devices[2].name, "rank 2 (any CPU)");
    // A command of several messages, to followers that have gone to sleep.
    thread::sleep(std::time::Duration::from_millis(20));
    let copy = BlockCopy { pool: CachePool::Full, from: BlockId(0), to: BlockId(1) };
    program.copy_blocks(&vec![copy; 2 * PIECE])?;
    assert_eq!(copied.load(SeqCst), 6 * PIECE);
    drop(program);
    assert_eq!(Arc::strong_count(&copied), 1);
    Ok(())
}
