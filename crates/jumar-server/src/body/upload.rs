//! Receiving a body, within a size and at a tolerable pace.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::time::{Instant, timeout};

use crate::error::ApiError;

/// A sender has this long, and earns another second for every [`BYTES_A_SECOND`] that arrive. A
/// timer that each byte reset would let a trickle hold its memory for ever.
const GRACE: Duration = Duration::from_secs(20);
const BYTES_A_SECOND: u32 = 128 << 10;
/// A connection's buffer, through which each piece comes.
const LARGEST_PIECE: usize = 32 << 10;

pub struct Upload {
    pieces: BodyDataStream,
    declared: Option<usize>,
    limit: usize,
    bytes: Vec<u8>,
    /// The commas and opening brackets among them.
    separators: usize,
    /// It runs down only while we wait for the sender, not while the sender waits for us.
    time_left: Duration,
}

impl Upload {
    pub fn new(body: Body, limit: usize) -> Result<Self, ApiError> {
        let declared = body.size_hint().exact();
        if declared.is_some_and(|declared| declared > limit as u64) {
            return Err(too_large(limit));
        }
        Ok(Self {
            pieces: body.into_data_stream(),
            declared: declared.map(|declared| declared as usize),
            limit,
            bytes: Vec::new(),
            separators: 0,
            time_left: GRACE,
        })
    }

    pub fn greatest_size(&self) -> usize {
        self.declared.unwrap_or(self.limit)
    }

    pub fn received(&self) -> usize {
        self.bytes.len()
    }

    /// The most JSON values in what has been received. Each but the first follows a separator.
    pub fn most_values(&self) -> usize {
        self.separators + 1
    }

    /// Reads until more than `enough` bytes are in, or the body ends. True if it has ended.
    pub async fn read_beyond(&mut self, enough: usize) -> Result<bool, ApiError> {
        if !self.bytes.is_empty() {
            // The last piece may pass `enough`, and must not make the buffer double.
            let most = (enough + LARGEST_PIECE).min(self.greatest_size());
            self.bytes.reserve_exact(most.saturating_sub(self.bytes.len()));
        }
        while self.bytes.len() <= enough {
            let asked = Instant::now();
            let piece =
                timeout(self.time_left, self.pieces.next()).await.map_err(|_| too_slow())?;
            let Some(piece) = piece.transpose().map_err(broken)? else { return Ok(true) };
            if piece.len() > self.limit - self.bytes.len() {
                return Err(too_large(self.limit));
            }
            self.bytes.extend_from_slice(&piece);
            self.separators +=
                piece.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count();
            let earned = Duration::from_secs(piece.len() as u64) / BYTES_A_SECOND;
            self.time_left = self.time_left.saturating_sub(asked.elapsed()) + earned;
        }
        Ok(false)
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}

fn too_large(limit: usize) -> ApiError {
    let message = format!("the request body is too large: the limit is {} MiB", limit >> 20);
    ApiError::unread(StatusCode::PAYLOAD_TOO_LARGE, message)
}

fn too_slow() -> ApiError {
    let (seconds, kib) = (GRACE.as_secs(), BYTES_A_SECOND >> 10);
    let message = format!(
        "the request body came too slowly: it has {seconds} s, and 1 s more for each {kib} KiB"
    );
    ApiError::unread(StatusCode::REQUEST_TIMEOUT, message)
}

fn broken(error: axum::Error) -> ApiError {
    ApiError::unread(StatusCode::BAD_REQUEST, format!("cannot read the request body: {error}"))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures_util::stream;

    use super::*;

    /// Reads a body that comes in `count` pieces of `size`, one every second.
    async fn paced(count: usize, size: usize) -> Result<usize, StatusCode> {
        let pieces = stream::iter(0..count).then(move |_| async move {
            tokio::time::sleep(Duration::from_secs(1)).await;
            Ok::<_, Infallible>(vec![b' '; size])
        });
        let mut upload = Upload::new(Body::from_stream(pieces), 8 << 20).unwrap();
        upload.read_beyond(8 << 20).await.map_err(|error| error.status)?;
        Ok(upload.into_bytes().len())
    }

    #[tokio::test(start_paused = true)]
    async fn a_steady_sender_outlasts_the_grace_and_a_trickle_does_not() {
        assert_eq!(paced(60, 128 << 10).await, Ok(60 * (128 << 10)));
        assert_eq!(paced(15, 1).await, Ok(15));
        assert_eq!(paced(60, 1).await, Err(StatusCode::REQUEST_TIMEOUT));
    }

    #[tokio::test(start_paused = true)]
    async fn the_limit_is_exact_for_a_body_of_unknown_size() {
        assert_eq!(paced(1, 8 << 20).await, Ok(8 << 20));
        assert_eq!(paced(1, (8 << 20) + 1).await, Err(StatusCode::PAYLOAD_TOO_LARGE));
    }
}
