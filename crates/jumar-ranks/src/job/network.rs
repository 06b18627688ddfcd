//! A link between processes. A message is one frame: a word for its tag, and then its own words.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytemuck::{bytes_of, cast_slice, try_cast_slice};
use jumar_graph::{Error, Result};
use jumar_link::Connection;

use super::watch::Watch;
use crate::backoff::Backoff;
use crate::link::{Link, PIECE, Tag};
use crate::rank::lock;
use crate::wire::garbled;

/// How often a rank that sleeps asks whether the job has ended.
const GLANCE: Duration = Duration::from_millis(50);
const FRAME_BYTES: usize = 4 * (1 + PIECE);

/// Some of a job's ranks, numbered from 0 among themselves. A process has several such views of its
/// connections, and uses one at a time.
pub struct Network {
    connections: Arc<Mutex<Connections>>,
    watch: Arc<Watch>,
    /// Their numbers in the job.
    members: Vec<usize>,
}

/// By rank.
type Connections = BTreeMap<usize, Connection>;

/// What a wait is for.
#[derive(Clone, Copy, PartialEq)]
enum Goal {
    Sent(usize),
    AllSent,
    Received(usize),
}

impl Network {
    /// It has no members, and is there to make views of.
    pub fn new(connections: Connections, watch: Arc<Watch>) -> Self {
        Self { connections: Arc::new(Mutex::new(connections)), watch, members: Vec::new() }
    }

    /// The view in which these ranks of the job are the members.
    pub fn among(&self, members: impl Iterator<Item = usize>) -> Self {
        let (connections, watch) = (Arc::clone(&self.connections), Arc::clone(&self.watch));
        Self { connections, watch, members: members.collect() }
    }

    /// Whatever the goal, all that has been posted keeps moving, since its receiver may be what the
    /// goal waits for.
    fn reach(&self, connections: &mut Connections, goal: Goal) -> Result<()> {
        let mut wait = Backoff::default();
        loop {
            let mut is_reached = true;
            for (&rank, connection) in &mut *connections {
                let lost = |why| self.watch.suspect(rank, why);
                let is_sent = !connection.is_sending() || connection.push().map_err(lost)?;
                is_reached &= match goal {
                    Goal::Received(from) if from == rank => {
                        connection.pull(FRAME_BYTES).map_err(lost)?
                    }
                    _ => is_sent || goal != Goal::AllSent && goal != Goal::Sent(rank),
                };
            }
            if is_reached {
                return Ok(());
            }
            self.watch.check()?;
            if !wait.snooze() {
                self.sleep(connections, goal)?;
            }
        }
    }

    /// First takes in a message from every rank that has sent one. With small socket buffers, its
    /// sender could not go on otherwise, and the goal may depend on that.
    fn sleep(&self, connections: &mut Connections, goal: Goal) -> Result<()> {
        let mut awaited = Vec::with_capacity(connections.len());
        for (&rank, connection) in connections {
            let is_whole =
                connection.pull(FRAME_BYTES).map_err(|why| self.watch.suspect(rank, why))?;
            if is_whole && goal == Goal::Received(rank) {
                return Ok(());
            }
            awaited.push((&*connection, !is_whole));
        }
        Connection::wait(awaited, GLANCE);
        Ok(())
    }
}

impl Link for Network {
    fn send(&mut self, to: usize, tag: Tag, words: &[u32]) -> Result<()> {
        let (connections, to) = (&mut *lock(&self.connections), self.members[to]);
        self.reach(connections, Goal::Sent(to))?;
        let connection = connections.get_mut(&to).expect("it is another rank");
        let posted = connection.post(&[bytes_of(&(tag as u32)), cast_slice(words)]);
        posted.and_then(|()| connection.push()).map(drop).map_err(|why| self.watch.suspect(to, why))
    }

    fn receive(&mut self, from: usize, read: &mut dyn FnMut(Tag, &[u32])) -> Result<()> {
        let (connections, from) = (&mut *lock(&self.connections), self.members[from]);
        self.reach(connections, Goal::Received(from))?;
        let frame = connections.get_mut(&from).expect("it is another rank").take();
        let Ok([tag, words @ ..]) = try_cast_slice::<_, u32>(frame) else { return Err(garbled()) };
        read(Tag::ALL.into_iter().find(|&known| known as u32 == *tag).ok_or_else(garbled)?, words);
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.reach(&mut lock(&self.connections), Goal::AllSent)
    }

    fn lost(&self) -> Option<Error> {
        self.watch.ending().and_then(|ending| ending.clone().err())
    }
}
