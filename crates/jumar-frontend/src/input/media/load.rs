//! Running one request's decoders, each under a lease of the memory that it is allowed.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use jumar_media::{Error, Frame, Image, ImageDecoder, Limits, Memory, Probe, Size, Video};
use jumar_models::vision::{Layout, Source};
use tokio::sync::OwnedSemaphorePermit;

use super::attempts::{Attempt, Failure, Need, with_enough};
use super::{MediaProcessor, blame};
use crate::budget::{Lease, MemoryPool};
use crate::input::blocking;
use crate::refusal::Refusal;

/// A clip's frames can grow as it goes on, as those of a recorded call do. So it may take this many
/// times the memory that its first frames suggest.
const GROWTH: u64 = 4;

/// Does the work on one request's files. Dropping it ends the work, as when the client leaves.
pub(super) struct Loader {
    pub processor: Arc<MediaProcessor>,
    pub limits: Limits,
    /// The memory of the files: that of the request's body, and of what was fetched.
    pub held: Vec<Arc<Lease>>,
}

/// The bytes of an attachment.
pub(super) enum Files {
    Image(Vec<u8>),
    Video(Vec<u8>),
    /// A video that was sent as a list of at least one picture.
    Frames(Vec<Vec<u8>>),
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

    pub async fn open(
        &self,
        field: &str,
        files: Files,
        pool: &MemoryPool,
    ) -> Result<Content, Refusal> {
        match files {
            Files::Image(file) => {
                let (memory, file) = (Image::opening_memory(&file), Arc::new(file));
                let open = move |images: &ImageDecoder, limits: &Limits| {
                    images.open(Arc::clone(&file), limits)
                };
                self.step((field, "image"), memory, pool, open).await.map(Content::Image)
            }
            Files::Frames(files) => {
                let each = files.iter().map(|file| Image::opening_memory(file));
                let memory = each.fold(Memory::default(), Memory::max);
                let files: Vec<_> = files.into_iter().map(Arc::new).collect();
                let open = move |images: &ImageDecoder, limits: &Limits| {
                    files.iter().map(|file| images.open(Arc::clone(file), limits)).collect()
                };
                self.step((field, "video"), memory, pool, open).await.map(Content::Frames)
            }
            Files::Video(file) => self.open_video(field, file, pool).await.map(Content::Video),
        }
    }

    async fn open_video(
        &self,
        field: &str,
        file: Vec<u8>,
        pool: &MemoryPool,
    ) -> Result<Video, Refusal> {
        let (_turn, place) = (self.video_turn().await, (field, "video"));
        let memory = Probe::opening_memory(file.len());
        let probe = self.step(place, memory, pool, move |_, it| Probe::new(&file, it)).await?;
        let memory = Memory { ample: GROWTH * probe.memory().ample, ..probe.memory() };
        self.step(place, memory, pool, move |_, limits| Video::open(&probe, limits)).await
    }

    /// Waits until no other request is decoding a video file. It must be called with no lease of
    /// the pool of pixels, so that a queue of clips keeps no memory from images.
    pub async fn video_turn(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.processor.video_decoder).acquire_owned().await.ok()
    }

    /// Runs a step of opening the `noun` in `field`.
    async fn step<T: Send + 'static>(
        &self,
        (field, noun): (&str, &'static str),
        decoder: Memory,
        pool: &MemoryPool,
        work: impl Fn(&ImageDecoder, &Limits) -> Result<T, Error> + Send + Sync + 'static,
    ) -> Result<T, Refusal> {
        decoder.within(noun, pool.limit()).map_err(|error| blame(field, error))?;
        let field = field.to_owned();
        let work = move |processor: &MediaProcessor, limits: &Limits, _lease: Lease| {
            work(&processor.images, limits).map_err(|error| (field.clone(), error))
        };
        self.on_a_decoder(pool, Need { decoder, kept: 0 }, work).await
    }

    /// Runs `work` on another thread, when one of the decoders is free. It is run again with a
    /// larger lease if it runs out of memory.
    pub async fn on_a_decoder<T: Send + 'static>(
        &self,
        pool: &MemoryPool,
        need: Need,
        work: impl Fn(&MediaProcessor, &Limits, Lease) -> Result<T, Failure> + Send + Sync + 'static,
    ) -> Result<T, Refusal> {
        let work = Arc::new(work);
        let run = |Attempt { lease, bytes, may_retry }| {
            let (processor, work) = (Arc::clone(&self.processor), Arc::clone(&work));
            let limits = Limits { may_retry, ..self.limits.with_memory(bytes) };
            let held = self.held.clone();
            async move {
                let turn = Arc::clone(&processor.decoders).acquire_owned().await;
                blocking((turn, held), move || work(&processor, &limits, lease)).await
            }
        };
        with_enough(pool, need, run).await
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
        &self,
        images: &ImageDecoder,
        layout: &Layout,
        limits: &Limits,
    ) -> Result<Vec<Frame>, Error> {
        let resize = (layout.size, layout.filter);
        match self {
            Self::Image(image) => Ok(vec![images.decode(image, resize, limits)?]),
            Self::Video(video) => video.decode(&layout.frames, resize, limits),
            Self::Frames(all) => {
                layout.frames.iter().map(|&n| images.decode(&all[n], resize, limits)).collect()
            }
        }
    }
}
