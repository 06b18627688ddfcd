//! From a request's URLs to the bytes of its files.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use jumar_engine::Bytes;
use jumar_media::{Access, Error, Limits, is_inline};

use super::load::{Files, Loader};
use super::{Medium, blame};
use crate::budget::{Lease, MemoryPool};
use crate::input::blocking;
use crate::refusal::Refusal;

/// What a fetched file is first assumed to fit in, so that many can be fetched at once.
const USUAL_FILE: u64 = 8 << 20;
/// The time for all of a request's fetches together.
const FETCHING_TIME: Duration = Duration::from_secs(60);

impl Loader {
    /// Reads each attachment. What it fetches stays leased from `pool` until the loader is dropped.
    pub async fn fetch(
        &mut self,
        media: &Arc<Vec<Medium>>,
        pool: &MemoryPool,
    ) -> Result<Vec<Files>, Refusal> {
        let fetches = media.iter().flat_map(urls).filter(|url| !is_inline(url)).count() as u64;
        let most = if fetches > 0 { self.limits.max_video_bytes.min(pool.limit()) } else { 0 };
        let mut allowance = most.min(USUAL_FILE * fetches.min(8));
        loop {
            let mut lease =
                if fetches > 0 { pool.lease(allowance).await } else { Lease::default() };
            let (processor, limits) = (Arc::clone(&self.processor), self.limits.clone());
            let shared = Arc::clone(media);
            let read = move || -> Result<_, (usize, Error)> {
                let (access, deadline) = (&processor.rules.access, Instant::now() + FETCHING_TIME);
                let mut reader = Reader { access, limits, left: allowance, deadline };
                let read = |(index, medium)| reader.files(medium).map_err(|error| (index, error));
                let files = shared.iter().enumerate().map(read).collect::<Result<_, _>>()?;
                lease.shrink(allowance - reader.left);
                Ok((files, lease))
            };
            match blocking(self.held.clone(), read).await? {
                Ok((files, lease)) => {
                    self.held.push(Arc::new(lease));
                    return Ok(files);
                }
                // Start again rather than wait for more while holding some, which could deadlock.
                Err((_, Error::TooManyBytes { .. } | Error::Overrun { .. }))
                    if allowance < most =>
                {
                    allowance = most;
                }
                Err((index, Error::TooManyBytes { limit, .. } | Error::Overrun { limit }))
                    if fetches > 0 && limit < self.limits.max_image_bytes =>
                {
                    let problem = format!(
                        "the files to fetch for this request pass the limit of {} (--media-memory)",
                        Bytes(most)
                    );
                    return Err(Refusal::invalid(&media[index].attachment.field, problem));
                }
                Err((index, error)) => return Err(blame(&media[index].attachment.field, error)),
            }
        }
    }
}

fn urls(Medium { attachment, .. }: &Medium) -> &[String] {
    match &attachment.frames[..] {
        [] => std::slice::from_ref(&attachment.url),
        frames => frames,
    }
}

/// Reads one request's URLs, within its allowance of bytes and of time.
struct Reader<'a> {
    access: &'a Access,
    limits: Limits,
    /// How many more bytes may be fetched. Inline data is part of the request's body.
    left: u64,
    deadline: Instant,
}

impl Reader<'_> {
    fn files(&mut self, Medium { is_video, attachment }: &Medium) -> Result<Files, Error> {
        let Limits { max_image_bytes, max_video_bytes, max_listed_frames, .. } = self.limits;
        if !is_video {
            self.read(&attachment.url, max_image_bytes).map(Files::Image)
        } else if attachment.frames.len() > max_listed_frames {
            Err(Error::TooManyFrames { limit: max_listed_frames as u64 })
        } else if !attachment.frames.is_empty() {
            let frames = attachment.frames.iter().map(|url| self.read(url, max_image_bytes));
            frames.collect::<Result<_, _>>().map(Files::Frames)
        } else if let Some(frames) = jumar_media::read_frames(&attachment.url, &self.limits) {
            frames.map(Files::Frames)
        } else {
            self.read(&attachment.url, max_video_bytes).map(Files::Video)
        }
    }

    fn read(&mut self, url: &str, most: u64) -> Result<Vec<u8>, Error> {
        if self.limits.cancelled.load(Ordering::Relaxed) {
            return Err(Error::Cancelled);
        }
        if is_inline(url) {
            return jumar_media::read(url, most, self.access, &self.limits);
        }
        let time = self.deadline.saturating_duration_since(Instant::now());
        if time.is_zero() {
            let doing = "fetching all the request's files";
            return Err(Error::TimedOut { doing, limit: FETCHING_TIME });
        }
        self.limits.fetch_timeout = self.limits.fetch_timeout.min(time);
        let bytes = jumar_media::read(url, most.min(self.left), self.access, &self.limits)?;
        self.left -= bytes.len() as u64;
        Ok(bytes)
    }
}
