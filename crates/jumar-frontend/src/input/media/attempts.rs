//! How much memory a decoder is given: what is usual, and more only after that has failed.
//!
//! The most that a large file could take is often the whole pool. A lease of that waits until every
//! answer about a picture has ended, and holds up the pictures behind it.

use jumar_media::{Error, Memory};

use super::blame;
use crate::budget::{Lease, MemoryPool};
use crate::refusal::Refusal;

/// What one step of decoding asks of the pool of pixels.
#[derive(Clone, Copy)]
pub(super) struct Need {
    pub decoder: Memory,
    /// What its results take besides.
    pub kept: u64,
}

/// One try at a step.
pub(super) struct Attempt {
    /// It covers `bytes` and what is kept.
    pub lease: Lease,
    pub bytes: u64,
    pub may_retry: bool,
}

/// An error, and the field of the attachment that caused it.
pub(super) type Failure = (String, Error);

/// Calls `run` with twice the memory each time that it may have failed for want of it. A failed
/// attempt has dropped its lease, so nothing is held during the wait for the next.
pub(super) async fn with_enough<T, F>(
    pool: &MemoryPool,
    Need { decoder, kept }: Need,
    mut run: impl FnMut(Attempt) -> F,
) -> Result<T, Refusal>
where
    F: Future<Output = Result<Result<T, Failure>, Refusal>>,
{
    let most = decoder.ample.min(pool.limit().saturating_sub(kept));
    let mut bytes = decoder.usual.min(most);
    loop {
        let (lease, may_retry) = (pool.lease(kept + bytes).await, bytes < most);
        match run(Attempt { lease, bytes, may_retry }).await? {
            Err((_, error)) if may_retry && error.may_be_for_memory() => {
                bytes = most.min(2 * bytes.max(1));
            }
            done => return done.map_err(|(field, error)| blame(&field, error)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Poll, Waker};

    use super::*;
    use crate::budget::PoolSize;

    const PHOTO: Need = Need { decoder: Memory { least: 40, usual: 50, ample: 280 }, kept: 6 };

    fn pool() -> MemoryPool {
        MemoryPool::new(PoolSize { limit: 156, reserve: 24 })
    }

    fn now<T>(future: impl Future<Output = T>) -> Poll<T> {
        pin!(future).poll(&mut Context::from_waker(Waker::noop()))
    }

    /// The leases of a decoder that fails with less than `needed`, and whether it succeeded.
    fn leases(pool: &MemoryPool, needed: u64, error: fn() -> Error) -> (Vec<u64>, Poll<bool>) {
        let mut leases = Vec::new();
        let done = now(with_enough(pool, PHOTO, |attempt| {
            leases.push(attempt.lease.bytes());
            let failure = (attempt.bytes < needed).then(|| (String::new(), error()));
            std::future::ready(Ok(failure.map_or(Ok(()), Err)))
        }));
        (leases, done.map(|done| done.is_ok()))
    }

    fn crash() -> Error {
        Error::DecoderFailed { what: "image", limit: 0 }
    }

    #[test]
    fn a_large_picture_does_not_wait_for_the_answers_about_others() {
        let pool = pool();
        let answering = now(pool.lease(10));
        assert!(answering.is_ready());
        assert_eq!(leases(&pool, 45, crash), (vec![56], Poll::Ready(true)));
        assert_eq!(leases(&pool, 90, crash), (vec![56, 106], Poll::Ready(true)));
    }

    #[test]
    fn only_a_lack_of_memory_gets_more_and_at_most_the_whole_pool() {
        assert_eq!(leases(&pool(), 150, crash), (vec![56, 106, 156], Poll::Ready(true)));
        assert_eq!(leases(&pool(), 151, crash), (vec![56, 106, 156], Poll::Ready(false)));
        assert_eq!(leases(&pool(), 151, || Error::NotAnImage), (vec![56], Poll::Ready(false)));
    }
}
