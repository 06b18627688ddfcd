//! A thread that owns a value, and does the work that it is sent in order, like a device's stream.

use std::sync::mpsc::{Receiver, Sender, channel, sync_channel};
use std::thread;

use jumar_graph::{Error, Result};

type Work<T> = Box<dyn FnOnce(&mut T) + Send>;

/// The thread ends when this is dropped and its work is done.
pub struct Worker<T>(Sender<Work<T>>);

/// The result of work that has been submitted. The work is done even if this is dropped.
pub struct Pending<R>(Receiver<R>);

impl<T: Send + 'static> Worker<T> {
    pub fn start(name: &str, mut value: T) -> Result<Self> {
        let (sender, queue) = channel::<Work<T>>();
        let serve = move || queue.iter().for_each(|work| work(&mut value));
        thread::Builder::new().name(name.into()).spawn(serve).map_err(|e| Error::at(name, e))?;
        Ok(Self(sender))
    }

    /// Queues `work`, and returns at once.
    pub fn submit<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut T) -> R + Send + 'static,
    ) -> Pending<R> {
        let (reply, result) = sync_channel(1);
        let work = Box::new(move |value: &mut T| _ = reply.send(work(value)));
        self.0.send(work).expect("the worker has not panicked");
        Pending(result)
    }
}

impl<R> Pending<R> {
    /// Blocks until the work is done.
    pub fn wait(self) -> R {
        self.0.recv().expect("the worker has not panicked")
    }
}
