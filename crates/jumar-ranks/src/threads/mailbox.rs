//! A link between threads. Two buffers go round between each sender and each receiver, so a
//! message costs one copy and no allocation.

use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};

use jumar_graph::{Error, Result};

use crate::backoff::Backoff;
use crate::link::{Link, Tag};

/// With two, a rank can begin a round while another is still reading the last.
const BUFFERS: usize = 2;

#[derive(Default)]
pub struct Mailbox {
    /// For each rank, the ends that send to it.
    outboxes: Vec<Ends<Message, Vec<u32>>>,
    inboxes: Vec<Ends<Vec<u32>, Message>>,
}

type Message = (Tag, Vec<u32>);

/// One thread's ends of the two channels that buffers go round in.
struct Ends<Out, In> {
    give: SyncSender<Out>,
    take: Receiver<In>,
}

impl Mailbox {
    /// One for each rank, all connected.
    pub fn mesh(ranks: usize) -> Vec<Self> {
        let mut all: Vec<Self> = (0..ranks).map(|_| Self::default()).collect();
        for from in 0..ranks {
            for to in 0..ranks {
                let (post, letters) = sync_channel(BUFFERS);
                let (give_back, blanks) = sync_channel(BUFFERS);
                for _ in 0..BUFFERS {
                    give_back.send(Vec::new()).expect("its receiver is at hand");
                }
                all[from].outboxes.push(Ends { give: post, take: blanks });
                all[to].inboxes.push(Ends { give: give_back, take: letters });
            }
        }
        all
    }
}

impl Link for Mailbox {
    fn send(&mut self, to: usize, tag: Tag, words: &[u32]) -> Result<()> {
        let outbox = &self.outboxes[to];
        let mut buffer = outbox.next().ok_or_else(|| ended(to))?;
        words.clone_into(&mut buffer);
        outbox.give.send((tag, buffer)).map_err(|_| ended(to))
    }

    fn receive(&mut self, from: usize, read: &mut dyn FnMut(Tag, &[u32])) -> Result<()> {
        let inbox = &self.inboxes[from];
        let (tag, buffer) = inbox.next().ok_or_else(|| ended(from))?;
        read(tag, &buffer);
        // A rank that has said its last has no use for the buffer.
        let _ = inbox.give.send(buffer);
        Ok(())
    }
}

impl<Out, In> Ends<Out, In> {
    fn next(&self) -> Option<In> {
        let mut wait = Backoff::default();
        loop {
            match self.take.try_recv() {
                Ok(next) => return Some(next),
                Err(TryRecvError::Empty) if wait.snooze() => {}
                Err(_) => return self.take.recv().ok(),
            }
        }
    }
}

fn ended(rank: usize) -> Error {
    Error::at(format!("rank {rank}"), "its thread has ended")
}
