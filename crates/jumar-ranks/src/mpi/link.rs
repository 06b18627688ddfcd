//! A link between processes. It uses no collective of MPI's, whose order of addition is MPI's own
//! business, and which could not be given up when a rank fails.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use jumar_graph::{Error, Result};

use super::library::{Mpi, Slot};
use super::watch::Watch;
use crate::backoff::Backoff;
use crate::link::{Link, PIECE, Tag};
use crate::wire::garbled;

/// MPI has no way to sleep until a message comes, so an idle rank looks this often. It is also
/// what waking adds to a request's first token.
const LONGEST_NAP: Duration = Duration::from_millis(4);

pub struct Network {
    outboxes: Vec<Slot>,
    inboxes: Vec<Slot>,
    watch: Arc<Watch>,
}

impl Network {
    pub fn new(mpi: &'static Mpi, watch: Arc<Watch>) -> Self {
        let slots = || (0..mpi.ranks).map(|peer| Slot::new(mpi, mpi.work, peer)).collect();
        Self { outboxes: slots(), inboxes: slots(), watch }
    }

    fn await_sent(&mut self, to: usize) -> Result<()> {
        match self.outboxes[to].is_busy() {
            true => complete(&mut self.outboxes[to], to, &self.watch, |_, _| Ok(())),
            false => Ok(()),
        }
    }
}

impl Link for Network {
    fn send(&mut self, to: usize, tag: Tag, words: &[u32]) -> Result<()> {
        self.await_sent(to)?;
        // In a round an answer is sure to come, and it is quicker if its place is ready.
        if matches!(tag, Tag::Data | Tag::Verdict) {
            self.inboxes[to].listen(PIECE).map_err(|why| self.watch.lose(to, &why))?;
        }
        self.outboxes[to].send(tag as c_int, words).map_err(|why| self.watch.lose(to, &why))
    }

    fn receive(&mut self, from: usize, read: &mut dyn FnMut(Tag, &[u32])) -> Result<()> {
        self.inboxes[from].listen(PIECE).map_err(|why| self.watch.lose(from, &why))?;
        complete(&mut self.inboxes[from], from, &self.watch, |tag, words| {
            read(
                Tag::ALL.into_iter().find(|&known| known as c_int == tag).ok_or_else(garbled)?,
                words,
            );
            Ok(())
        })
    }

    fn flush(&mut self) -> Result<()> {
        (0..self.outboxes.len()).try_for_each(|to| self.await_sent(to))
    }

    fn lost(&self) -> Option<Error> {
        self.watch.lost()
    }
}

/// Waits for the end of a slot's message, or for the loss of any rank.
fn complete(
    slot: &mut Slot,
    peer: usize,
    watch: &Watch,
    then: impl FnOnce(c_int, &[u32]) -> Result<()>,
) -> Result<()> {
    let mut wait = Backoff::default();
    loop {
        if let Some((tag, words)) = slot.poll().map_err(|why| watch.lose(peer, &why))? {
            return then(tag, words);
        }
        if let Some(loss) = watch.lost() {
            return Err(loss);
        }
        if !wait.snooze() {
            // Oversleeping then adds only a few percent to any wait.
            std::thread::sleep((wait.so_far() / 32).min(LONGEST_NAP));
        }
    }
}
