//! Sums across ranks: on the devices through HCCL, or else on the host.
//!
//! The ranks' link on the host carries HCCL's id, their agreements and the logits.

use bytemuck::{cast_slice, cast_slice_mut};
use jumar_graph::{Collective, Result, Step};

use super::run::{Ran, Run, unpack};
use crate::backend::Ascend;
use crate::device::{Cann, Communicator, Fault, Outcome, ROOT_BYTES, Stream, Tensor, Type};
use crate::form::Form;
use crate::lower::Gathering;

/// A stream holds 1,024 tasks or more, and a launch is up to four. This leaves room for a layer's.
const MOST_BACKLOG: usize = 128;

#[derive(Default)]
pub enum Link {
    /// Ranks first meet in a step.
    #[default]
    Unconnected,
    Hccl(Communicator),
    Host,
}

/// Whether `own` is true on any rank.
pub fn any(step: &Step, own: bool) -> Result<bool> {
    let mut count = [f32::from(own)];
    step.peers.map_or(Ok(()), |peers| peers.all_reduce(&mut count))?;
    Ok(count[0] > 0.0)
}

impl Link {
    /// In the first step with other ranks, makes a communicator if all can and it gives a right sum.
    pub fn connect(&mut self, step: &Step, backend: &Ascend, stream: &mut Stream) -> Ran {
        let (Self::Unconnected, Some(peers)) = (&self, step.peers) else { return Ok(()) };
        if peers.place().1 == 1 || any(step, !backend.uses(Form::Hccl))? {
            *self = Self::Host;
            return Ok(());
        }
        *self = match join(peers, backend, stream.cann())? {
            Ok(communicator) => Self::Hccl(communicator),
            Err(problem) => {
                if let Some(problem) = problem {
                    tracing::warn!("{}: {problem}; {}", backend.chip, Form::Hccl);
                }
                Self::Host
            }
        };
        Ok(())
    }

    pub fn communicator(&self) -> Option<&Communicator> {
        if let Self::Hccl(communicator) = self { Some(communicator) } else { None }
    }

    /// A sum that is still queued may be waiting for a rank that has gone. The stream is then
    /// given up, since waiting for it could take minutes.
    pub fn close(self, stream: &mut Stream) {
        match self {
            Self::Hccl(it) if stream.is_idle() && stream.enter().is_ok() => it.destroy(),
            Self::Hccl(_) => stream.give_up(),
            _ => {}
        }
    }
}

/// The communicator. If there can be none, one of the ranks gets the reason, for the log.
fn join(
    peers: &dyn Collective,
    backend: &Ascend,
    cann: &'static Cann,
) -> Ran<Result<Communicator, Option<String>>> {
    let place = peers.place();
    let root =
        match agree(peers, Communicator::prepare(cann, place.0).map_err(|it| it.to_string()))? {
            Ok(root) => root,
            Err(problem) => return Ok(Err(problem)),
        };
    // The other ranks have zeros, so the sum is rank 0's.
    let mut numbers = root.map(f32::from);
    peers.all_reduce(&mut numbers)?;
    let root: [u8; ROOT_BYTES] = numbers.map(|number| number as u8);
    let communicator =
        match agree(peers, Communicator::join(cann, root, place).map_err(|it| it.to_string()))? {
            Ok(communicator) => communicator,
            Err(problem) => return Ok(Err(problem)),
        };

    // If one rank's sum is refused, those of the others never end. So it is tried on a stream of its
    // own, which can be given up, and no rank waits until all have queued theirs.
    let mut queued = queue_sum(&communicator, (cann, backend), place);
    if let Err(problem) = agree(peers, queued.as_ref().map_err(Fault::to_string))? {
        queued.iter_mut().for_each(|(stream, _)| stream.give_up());
        return Ok(Err(problem));
    }
    let verdict = match queued.and_then(|(mut stream, sum)| is_all_ones(&mut stream, sum)) {
        Ok(true) => Ok(communicator),
        Ok(false) => Err("HCCL gave a wrong sum".into()),
        Err(fault) => Err(fault.to_string()),
    };
    Ok(agree(peers, verdict)?)
}

/// `own` if every rank has succeeded. Otherwise the first that failed gets its reason back.
fn agree<T>(peers: &dyn Collective, own: Result<T, String>) -> Result<Result<T, Option<String>>> {
    let (rank, ranks) = peers.place();
    let mut failed = vec![0.0; ranks];
    failed[rank] = f32::from(own.is_err());
    peers.all_reduce(&mut failed)?;
    Ok(match failed.iter().position(|&failed| failed > 0.0) {
        Some(first) => Err(own.err().filter(|_| first == rank)),
        None => own.map_err(Some),
    })
}

/// Queues a sum in which each rank has a one in its own columns, so that no rounding can change it.
fn queue_sum(
    it: &Communicator,
    (cann, backend): (&'static Cann, &Ascend),
    (rank, ranks): (usize, usize),
) -> Outcome<(Stream, Tensor<'static>)> {
    let (half, width) = (backend.half(), 64 * ranks);
    let mut stream = Stream::open(cann, backend.chip.index, 0, backend.observer.clone())?;
    let both = stream.allocate(2 * 2 * width)?.tensor(Type::Half(half), &[2, width]);
    let bits: Vec<_> = (0..width).map(|at| half.bits(f32::from(at % ranks == rank))).collect();
    stream.upload(cast_slice(&bits), both.region())?;
    it.all_reduce(&mut stream, both.rows(0..1), both.rows(1..2))?;
    Ok((stream, both.rows(1..2)))
}

fn is_all_ones(stream: &mut Stream, sum: Tensor) -> Outcome<bool> {
    let mut bits = vec![0u16; sum.dim(1)];
    stream.download([sum.region()], cast_slice_mut(&mut bits))?;
    Ok(bits.iter().all(|&bits| bits == sum.half().bits(1.0)))
}

impl Run<'_> {
    pub fn all_reduce(&mut self, node: &str, x: Tensor, out: Tensor) -> Ran {
        if let Some(communicator) = self.communicator {
            // A launch on a full stream waits with no limit, so nothing may pile up behind a sum that
            // a failed rank will not join. Meeting the ranks first brings that rank's error instead.
            self.step.peers(node)?.all_reduce(&mut [0.0])?;
            // A rank whose kernel has faulted does not know yet, and a wait does have a limit.
            if self.stream.backlog() >= MOST_BACKLOG {
                self.stream.wait()?;
            }
            return Ok(communicator.all_reduce(self.stream, x, out)?);
        }
        let mut bits = self.download(&[x])?;
        let mut values = vec![0.0; bits.len()];
        self.half().decode(&bits, &mut values);
        self.step.peers(node)?.all_reduce(&mut values)?;
        self.half().encode(&values, &mut bits);
        self.upload(&bits, out)
    }

    /// Whole rows on the host, from this rank's columns of them in `parts`.
    pub fn gather(&mut self, node: &str, parts: &[Tensor], from: &Gathering) -> Ran<Vec<f32>> {
        let (Gathering { columns, own, width }, bits) = (from, self.download(parts)?);
        let mut rows = vec![0.0; bits.len() / columns.padded() * width];
        for (bits, row) in bits.chunks(columns.padded()).zip(rows.chunks_mut(*width)) {
            unpack(bits, (parts[0].half(), *columns), &mut row[own.clone()]);
        }
        if own.len() < *width {
            self.step.peers(node)?.all_gather(&mut rows, *width, own.clone())?;
        }
        Ok(rows)
    }
}
