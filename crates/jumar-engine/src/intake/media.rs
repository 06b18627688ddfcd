//! A prompt's images and videos: read, measured from their headers, and only then decoded.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jumar_media::{Error, Frame, Image, Limits, Video, is_inline};
use jumar_models::vision::{Filler, Layout, Source, View, Vision};
use jumar_text::{Piece, Tokenizer};
use tokio::sync::Semaphore;

use super::{Picture, Prepared, blocking};
use crate::budget::{Lease, Pools};
use crate::plan::TOWER;
use crate::{Attachment, Bytes, Fault, MediaRules, Planned, Refusal};

/// What a fetched file is first assumed to fit in, so that many can be fetched at once.
const USUAL_FILE: u64 = 8 << 20;
/// The time for all of a request's fetches together.
const FETCHING_TIME: Duration = Duration::from_secs(60);
/// Prompts that are decoded at once. Each takes a core from the kernels.
const DECODERS: usize = 4;

/// A model's processor, and the limits on what it is given.
pub struct Eyes {
    vision: Arc<dyn Vision>,
    rules: MediaRules,
    limits: Limits,
    /// The most cells that the tower was planned for.
    most_cells: usize,
    /// Whether pictures take positions on a grid.
    grids: bool,
    decoders: Arc<Semaphore>,
}

/// An attachment, and whether it is a video.
pub struct Medium {
    pub moving: bool,
    pub attachment: Attachment,
}

/// Attachments that have been read and laid out.
pub struct Attached {
    eyes: Arc<Eyes>,
    items: Vec<Item>,
    /// The memory of inline data, and of what was fetched.
    _held: (Arc<Lease>, Option<Lease>),
}

struct Item {
    field: String,
    content: Content,
    layout: Layout,
    /// The peak of decoding it, beyond its views.
    work_bytes: u64,
}

enum Content {
    Image(Vec<u8>),
    Video(Video),
}

/// Enough for a frame of 8K. It also bounds `ffmpeg`, whose memory is in the plan.
pub fn video_limits() -> Limits {
    Limits { max_decode_bytes: 128 << 20, ..Limits::default() }
}

impl Eyes {
    pub fn new(vision: Arc<dyn Vision>, planned: &Planned, grids: bool) -> Self {
        // The rest is for resizing, and for the request's other pictures.
        let max_decode_bytes = planned.plan.budget.pixels.limit / 6 * 5;
        Self {
            vision,
            rules: planned.settings.media.clone(),
            limits: Limits { max_decode_bytes, ..Limits::default() },
            most_cells: planned.graphs[TOWER].extents()[0].most,
            grids,
            decoders: Arc::new(Semaphore::new(DECODERS)),
        }
    }

    fn check_counts(&self, media: &[Medium]) -> Result<(), Refusal> {
        let videos = self.vision.placeholders().1.map(|_| self.rules.videos);
        for (moving, noun, limit) in
            [(false, "images", Some(self.rules.images)), (true, "videos", videos)]
        {
            if let Some(extra) = media.iter().filter(|m| m.moving == moving).nth(limit.unwrap_or(0))
            {
                let problem = limit.map_or("this model takes no video".into(), |limit| {
                    format!("the limit on {noun} in a prompt is {limit} (--limit-mm-per-prompt)")
                });
                return Err(Refusal::invalid(&extra.attachment.field, problem));
            }
        }
        Ok(())
    }

    /// The bytes of each attachment, of which those fetched may come to `allowance`. It gives up
    /// at `deadline`, or when nobody else holds `media`, which means that the client has left.
    fn read(
        &self,
        media: &Arc<Vec<Medium>>,
        mut allowance: u64,
        deadline: Instant,
    ) -> Result<Vec<Vec<u8>>, (usize, Error)> {
        let read = |(index, Medium { moving, attachment }): (usize, &Medium)| {
            let mut limits = self.limits.clone();
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() || Arc::strong_count(media) == 1 {
                let doing = "fetching all the request's files";
                return Err((index, Error::TimedOut { doing, limit: FETCHING_TIME }));
            }
            limits.fetch_timeout = limits.fetch_timeout.min(left);
            let most = if *moving { limits.max_video_bytes } else { limits.max_image_bytes };
            let fetched = !is_inline(&attachment.url);
            let most = if fetched { most.min(allowance) } else { most };
            let bytes = jumar_media::read(&attachment.url, most, &self.rules.access, &limits);
            let bytes = bytes.map_err(|error| (index, error))?;
            allowance -= if fetched { bytes.len() as u64 } else { 0 };
            Ok(bytes)
        };
        media.iter().enumerate().map(read).collect()
    }

    fn lay_out(&self, medium: &Medium, bytes: Vec<u8>) -> Result<Item, Refusal> {
        let Medium { moving, ref attachment } = *medium;
        let field = attachment.field.clone();
        let (source, decode_bytes, content) = if moving {
            let video =
                Video::open(bytes, &video_limits()).map_err(|error| blame(&field, error))?;
            let source =
                Source::Video { size: video.size(), frames: video.frames(), fps: video.fps() };
            (source, video.decode_bytes() + video_limits().ffmpeg_bytes(), Content::Video(video))
        } else {
            let image = Image::open(&bytes, &self.limits).map_err(|error| blame(&field, error))?;
            (Source::Image(image.size()), image.decode_bytes(), Content::Image(bytes))
        };
        let layout = self.vision.layout(source, &attachment.options);
        let layout = layout.map_err(|problem| Refusal::invalid(&field, problem))?;
        if let Some(cells) = layout.view_cells().find(|&cells| cells > self.most_cells) {
            let problem = format!(
                "at {} it is {cells} tokens, and this server's --max-model-len and \
                 --mm-processor-kwargs allow {}; lower max_pixels",
                layout.size, self.most_cells
            );
            return Err(Refusal::invalid(field, problem));
        }
        let (Source::Image(size) | Source::Video { size, .. }) = source;
        let resizing = size.rgb_bytes() + Frame::resize_bytes(size, layout.size);
        let work_bytes =
            decode_bytes.max(resizing).max(layout.size.rgb_bytes() + layout.work_bytes);
        Ok(Item { field, content, layout, work_bytes })
    }

    fn views(&self, item: Item) -> Result<Vec<View>, Refusal> {
        let Layout { size, filter, ref frames, .. } = item.layout;
        let frames = match item.content {
            Content::Image(bytes) => Image::open(&bytes, &self.limits)
                .and_then(Image::decode)
                .map(|frame| vec![frame.resized(size, filter)]),
            Content::Video(video) => video.decode(frames, size, filter),
        };
        Ok(self.vision.views(&item.layout, frames.map_err(|error| blame(&item.field, error))?))
    }

    fn placeholder(&self, layout: &Layout) -> u32 {
        let (image, video) = self.vision.placeholders();
        video.filter(|_| layout.moving).unwrap_or(image)
    }

    /// Runs `work` when one of the decoders is free.
    async fn decoding<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let (eyes, turn) = (Arc::clone(self), Arc::clone(&self.decoders).acquire_owned().await);
        blocking(turn, move || work(&eyes)).await?
    }
}

impl Attached {
    /// Reads the attachments and their headers.
    pub async fn open(
        eyes: &Arc<Eyes>,
        media: Vec<Medium>,
        body: &Arc<Lease>,
        pools: &Pools,
    ) -> Result<Self, Refusal> {
        eyes.check_counts(&media)?;
        let (media, pool) = (Arc::new(media), &pools.downloads);
        let fetches =
            media.iter().filter(|medium| !is_inline(&medium.attachment.url)).count() as u64;
        let most = if fetches > 0 { eyes.limits.max_video_bytes.min(pool.limit()) } else { 0 };
        let mut allowance = most.min(USUAL_FILE * fetches.min(8));
        let (files, fetched) = loop {
            let mut lease = if fetches > 0 { Some(pool.lease(allowance).await) } else { None };
            let (reader, shared) = (Arc::clone(eyes), Arc::clone(&media));
            let read = move || -> Result<_, (usize, Error)> {
                let files = reader.read(&shared, allowance, Instant::now() + FETCHING_TIME)?;
                let bytes = files.iter().map(|file| file.len() as u64).sum();
                lease.iter_mut().for_each(|lease| lease.shrink(bytes));
                Ok((files, lease))
            };
            match blocking(Arc::clone(body), read).await? {
                Ok(read) => break read,
                // Start again rather than wait for more while holding some, which could deadlock.
                Err((_, Error::TooManyBytes { .. } | Error::Overrun { .. }))
                    if allowance < most =>
                {
                    allowance = most;
                }
                Err((index, error)) => return Err(blame(&media[index].attachment.field, error)),
            }
        };
        let held = (Arc::clone(body), fetched);
        let lay_out = move |eyes: &Eyes| {
            let items = media.iter().zip(files).map(|(medium, file)| eyes.lay_out(medium, file));
            Ok((items.collect::<Result<_, _>>()?, held))
        };
        let (items, held) = eyes.decoding(lay_out).await?;
        Ok(Self { eyes: Arc::clone(eyes), items, _held: held })
    }

    /// The tokens that the pictures themselves will take.
    pub fn cells(&self) -> usize {
        self.items.iter().flat_map(|item| item.layout.view_cells()).sum()
    }

    /// Replaces each placeholder that the template wrote with what its attachment becomes.
    pub fn spell(&self, pieces: Vec<Piece>, tokenizer: &Tokenizer) -> Result<Vec<Piece>, Refusal> {
        let (mut pieces, mut out) = (pieces.into_iter().peekable(), Vec::new());
        for Item { field, layout, .. } in &self.items {
            let placeholder = Piece::Token(self.eyes.placeholder(layout));
            out.extend(std::iter::from_fn(|| pieces.next_if(|piece| *piece != placeholder)));
            if pieces.next().is_none() {
                return Err(Refusal::invalid(
                    field,
                    "the model's chat template has no place for it",
                ));
            }
            if let Some((start, end)) = layout.wrapper
                && out.last() == Some(&Piece::Token(start))
                && pieces.next_if_eq(&Piece::Token(end)).is_some()
            {
                out.pop();
            }
            for filler in &layout.fillers {
                match filler {
                    Filler::Text(text) => out.push(Piece::Text(text.clone())),
                    Filler::Markup(text) => {
                        out.push(
                            tokenizer
                                .token_id(text)
                                .map_or(Piece::Text(text.clone()), Piece::Token),
                        );
                    }
                    Filler::Token(token) => out.push(Piece::Token(*token)),
                    Filler::View { cells, .. } => {
                        out.resize(out.len() + cells, placeholder.clone())
                    }
                }
            }
        }
        out.extend(pieces);
        Ok(out)
    }

    /// Drops the attachments that lie outside the `kept` part of the spelled `tokens`.
    pub fn truncate(&mut self, tokens: &[u32], kept: &Range<usize>) -> Result<(), Refusal> {
        let mut end = 0;
        for item in std::mem::take(&mut self.items) {
            let placeholder = self.eyes.placeholder(&item.layout);
            let start = next_run(tokens, end, placeholder);
            for cells in item.layout.view_cells() {
                end = next_run(tokens, end, placeholder) + cells;
            }
            if kept.start <= start && end <= kept.end {
                self.items.push(item);
            } else if kept.start < end && start < kept.end {
                let problem = format!(
                    "truncating the prompt from {} tokens to {} would cut through it",
                    tokens.len(),
                    kept.len()
                );
                return Err(Refusal::invalid(item.field, problem));
            }
        }
        Ok(())
    }

    /// Decodes everything, and finds each view's place among the spelled `tokens`.
    pub async fn decode(self, tokens: Vec<u32>, pools: &Pools) -> Result<Prepared, Refusal> {
        let pool = &pools.pixels;
        let kept: u64 = self.items.iter().map(|item| item.layout.view_bytes).sum();
        let peak = kept + self.items.iter().map(|item| item.work_bytes).max().unwrap_or(0);
        if peak > pool.limit() {
            let (needed, limit) = (Bytes(peak), Bytes(pool.limit()));
            let problem = format!(
                "decoding its images and video takes {needed}, and the limit is {limit} \
                 (--media-memory); send fewer pixels"
            );
            return Err(Refusal::invalid("messages", problem));
        }
        let (eyes, mut lease) = (Arc::clone(&self.eyes), pool.lease(peak).await);
        eyes.decoding(move |eyes| {
            let Self { items, _held, .. } = self;
            let mut prepared = Prepared { tokens, ..Prepared::default() };
            for item in items {
                let (placeholder, fillers) =
                    (eyes.placeholder(&item.layout), item.layout.fillers.clone());
                let times = fillers.into_iter().filter_map(|filler| match filler {
                    Filler::View { later, .. } => Some(later),
                    _ => None,
                });
                for (view, later) in eyes.views(item)?.into_iter().zip(times) {
                    place(&mut prepared, (view, later), placeholder, eyes.grids);
                }
            }
            lease.shrink(kept);
            Ok(Prepared { _pixels: Some(lease), ..prepared })
        })
        .await
    }
}

/// Puts a view on the next run of placeholders.
fn place(prompt: &mut Prepared, (view, later): (View, Option<u32>), placeholder: u32, grid: bool) {
    let after = prompt.pictures.last().map_or(0, |picture| picture.tokens.end);
    let start = next_run(&prompt.tokens, after, placeholder);
    if grid {
        prompt.positions.place(start, &view, later);
    }
    let (tokens, digest) = (start..start + view.cells(), view.digest_at(later));
    prompt.pictures.push(Picture { tokens, view: Arc::new(view), digest });
}

/// Where the first `placeholder` stands, from position `from` on.
fn next_run(tokens: &[u32], from: usize, placeholder: u32) -> usize {
    from + tokens[from..].iter().take_while(|&&id| id != placeholder).count()
}

fn blame(field: &str, error: Error) -> Refusal {
    if error.is_server_fault() {
        Fault::Failed(format!("{field}: {error}")).into()
    } else {
        Refusal::invalid(field, error)
    }
}
