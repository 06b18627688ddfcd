//! Running one request's decoders, each under a lease of the memory that it is allowed.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use jumar_media::{Error, Frame, Image, ImageDecoder, Limits, Memory, Probe, Size, Video};
use jumar_models::vision::{Layout, Source};
use tokio::sync::OwnedSemaphorePermit;

use super::fetch::Files;
use super::{MediaProcessor, blame};
use crate::Refusal;
use crate::budget::{Lease, Pool};
use crate::intake::blocking;

/// A clip's frames can grow as it goes on, as those of a recorded call do. One that fails in the
/// memory that its first frames suggest is tried again with this many times as much.
const GROWTH: u64 = 4;

/// Does the work on one request's files. Dropping it ends the work, as when the client leaves.
pub(super) struct Loader {
    pub processor: Arc<MediaProcessor>,
    pub limits: Limits,
    /// The memory of the files: that of the request's body, and of what was fetched.
    pub held: Vec<Arc<Lease>>,
}

/// An attachment whose header has been read.
pub(super) enum Content {
    Image(Image),
    Video(Video),
    /// A video that was sent as a list of at least one picture.
    Frames(Vec<Image>),
}

impl Loader {
    pub fn new(processor: &Arc<MediaProcessor>, body: &Arc<Lease>) -> Self {
        let (processor, held) = (Arc::clone(processor), vec![Arc::clone(body)]);
        Self { processor, limits: Limits::default(), held }
    }

    pub async fn open(&self, field: &str, files: Files, pool: &Pool) -> Result<Content, Refusal> {
        let content = match files {
            Files::Image(file) => {
                let memory = Image::opening_memory(&file);
                let open = |images: &ImageDecoder, limits: &Limits| images.open(file, limits);
                self.step("image", memory, pool, open).await?.map(Content::Image)
            }
            Files::Frames(files) => {
                let each = files.iter().map(|file| Image::opening_memory(file));
                let memory = each.fold(Memory::default(), Memory::max);
                let open = |images: &ImageDecoder, limits: &Limits| {
                    files.into_iter().map(|file| images.open(file, limits)).collect()
                };
                self.step("video", memory, pool, open).await?.map(Content::Frames)
            }
            Files::Video(file) => self.open_video(file, pool).await?.map(Content::Video),
        };
        content.map_err(|error| blame(field, error))
    }

    async fn open_video(
        &self,
        file: Vec<u8>,
        pool: &Pool,
    ) -> Result<Result<Video, Error>, Refusal> {
        let _turn = self.video_turn().await;
        let memory = Probe::opening_memory(file.len());
        let probe = match self.step("video", memory, pool, |_, it| Probe::new(file, it)).await? {
            Ok(probe) => Arc::new(probe),
            Err(error) => return Ok(Err(error)),
        };
        let list = |memory| {
            let probe = Arc::clone(&probe);
            self.step("video", memory, pool, move |_, limits| Video::open(&probe, limits))
        };
        let Memory { least, ample } = probe.memory();
        match list(Memory { least, ample }).await? {
            Err(Error::DecoderFailed { .. }) if ample < pool.limit() => {
                list(Memory { least, ample: GROWTH * ample }).await
            }
            listed => Ok(listed),
        }
    }

    /// Waits until no other request is decoding a video file. It must be called with no lease of
    /// the pool of pixels, so that a queue of clips keeps no memory from images.
    pub async fn video_turn(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.processor.video_decoder).acquire_owned().await.ok()
    }

    /// Runs a step of opening the `noun`, with as much of `memory` as the pool can ever give.
    async fn step<T: Send + 'static>(
        &self,
        noun: &'static str,
        memory: Memory,
        pool: &Pool,
        work: impl FnOnce(&ImageDecoder, &Limits) -> Result<T, Error> + Send + 'static,
    ) -> Result<Result<T, Error>, Refusal> {
        let bytes = match memory.within(noun, pool.limit()) {
            Ok(bytes) => bytes,
            Err(error) => return Ok(Err(error)),
        };
        let lease = pool.lease(bytes).await;
        self.on_a_decoder(move |processor, limits| {
            let _lease = lease;
            work(&processor.images, &limits.with_memory(bytes))
        })
        .await
    }

    /// Runs `work` on another thread, when one of the decoders is free.
    pub async fn on_a_decoder<T: Send + 'static>(
        &self,
        work: impl FnOnce(&MediaProcessor, &Limits) -> T + Send + 'static,
    ) -> Result<T, Refusal> {
        let (processor, limits) = (Arc::clone(&self.processor), self.limits.clone());
        let turn = Arc::clone(&processor.decoders).acquire_owned().await;
        blocking((turn, self.held.clone()), move || work(&processor, &limits)).await
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        self.limits.cancelled.store(true, Ordering::Relaxed);
    }
}

impl Content {
    pub fn source(&self) -> Source<'_> {
        match self {
            Self::Image(image) => Source::Image(image.size()),
            Self::Video(video) => Source::Video { size: video.size(), timeline: video.timeline() },
            Self::Frames(frames) => Source::Frames { size: frames[0].size(), count: frames.len() },
        }
    }

    /// What decoding it to frames of `size` takes, beside those frames.
    pub fn memory(&self, size: Size) -> Memory {
        match self {
            Self::Image(image) => image.memory(size),
            Self::Video(video) => video.memory(size),
            Self::Frames(frames) => {
                frames.iter().map(|frame| frame.memory(size)).fold(Memory::default(), Memory::max)
            }
        }
    }

    /// The frames that `layout` asks for.
    pub fn decode(
        self,
        images: &ImageDecoder,
        layout: &Layout,
        limits: &Limits,
    ) -> Result<Vec<Frame>, Error> {
        let resize = (layout.size, layout.filter);
        match self {
            Self::Image(image) => Ok(vec![images.decode(&image, resize, limits)?]),
            Self::Video(video) => video.decode(&layout.frames, resize, limits),
            Self::Frames(all) => {
                layout.frames.iter().map(|&n| images.decode(&all[n], resize, limits)).collect()
            }
        }
    }
}
