//! A prompt's images and videos: read, measured from their headers, and only then decoded.

mod attempts;
mod fetch;
mod load;

use std::ops::Range;
use std::sync::Arc;

use jumar_engine::{Bytes, Fault, Picture, ProcessedPrompt};
use jumar_graph::TokenId;
use jumar_media::{Error, ImageDecoder, Limits, Memory};
use jumar_models::vision::{Filler, Layout, MediaOptions, View, Vision};
use jumar_text::{Piece, Tokenizer};
use tokio::sync::Semaphore;

use self::attempts::Need;
use self::load::{Content, Loader};
use crate::budget::{DECODERS, Lease, Pools};
use crate::refusal::Refusal;
use crate::request::Attachment;
use crate::settings::MediaRules;

/// A model's processor, and the limits on what it is given.
pub struct MediaProcessor {
    vision: Arc<dyn Vision>,
    rules: MediaRules,
    /// The most cells that the tower was planned for.
    most_cells: usize,
    /// Whether pictures take positions on a grid.
    grids: bool,
    images: ImageDecoder,
    decoders: Arc<Semaphore>,
    /// Only one decoder works on video, so that long clips leave the others free for images.
    video_decoder: Arc<Semaphore>,
}

/// An attachment, and whether it is a video.
pub struct Medium {
    pub is_video: bool,
    pub attachment: Attachment,
}

/// Attachments that have been read and laid out. Dropping this stops any work on them.
pub struct Attached {
    loader: Loader,
    items: Vec<Item>,
}

struct Item {
    field: String,
    content: Content,
    layout: Layout,
}

impl MediaProcessor {
    pub fn new(vision: Arc<dyn Vision>, rules: MediaRules, most_cells: usize, grids: bool) -> Self {
        Self {
            vision,
            rules,
            most_cells,
            grids,
            images: ImageDecoder::default(),
            decoders: Arc::new(Semaphore::new(DECODERS)),
            video_decoder: Arc::new(Semaphore::new(1)),
        }
    }

    fn check_counts(&self, media: &[Medium]) -> Result<(), Refusal> {
        let videos = self.vision.placeholders().1.map(|_| self.rules.videos);
        for (is_video, noun, limit) in
            [(false, "images", Some(self.rules.images)), (true, "videos", videos)]
        {
            if let Some(extra) =
                media.iter().filter(|m| m.is_video == is_video).nth(limit.unwrap_or(0))
            {
                let problem = limit.map_or("this model takes no video".into(), |limit| {
                    format!("the limit on {noun} in a prompt is {limit} (--limit-mm-per-prompt)")
                });
                return Err(Refusal::invalid(&extra.attachment.field, problem));
            }
        }
        Ok(())
    }

    fn lay_out(&self, content: &Content, options: &MediaOptions) -> Result<Layout, String> {
        let layout = self.vision.layout(content.source(), options)?;
        if let Some(cells) = layout.view_cells().find(|&cells| cells > self.most_cells) {
            return Err(format!(
                "at {} it is {cells} tokens, and this server's --max-model-len and \
                 --mm-processor-kwargs allow {}; lower max_pixels",
                layout.size, self.most_cells
            ));
        }
        Ok(layout)
    }

    fn placeholder(&self, layout: &Layout) -> u32 {
        let (image, video) = self.vision.placeholders();
        video.filter(|_| layout.is_video).unwrap_or(image)
    }
}

impl Item {
    /// What decoding it and cutting it into views take, unless that cannot fit in `available`.
    fn memory(&self, available: u64) -> Result<Memory, Refusal> {
        let noun = if self.layout.is_video { "video" } else { "image" };
        let memory = self.content.memory(self.layout.size).plus(self.layout.work_bytes);
        memory.within(noun, available).map_err(|error| blame(&self.field, error))?;
        Ok(memory)
    }
}

impl Attached {
    /// Reads the attachments and their headers.
    pub async fn open(
        processor: &Arc<MediaProcessor>,
        media: Vec<Medium>,
        body: &Arc<Lease>,
        pools: &Pools,
    ) -> Result<Self, Refusal> {
        processor.check_counts(&media)?;
        let (mut loader, media) = (Loader::new(processor, body), Arc::new(media));
        let files = loader.fetch(&media, &pools.downloads).await?;

        let videos = media.iter().filter(|medium| medium.is_video).count();
        let mut items = Vec::<Item>::new();
        for (Medium { is_video, attachment }, files) in media.iter().zip(files) {
            let field = attachment.field.clone();
            let earlier = items.iter().filter(|item| item.layout.is_video).count();
            let options = match is_video {
                true => attachment.options.for_video(earlier, videos),
                false => Ok(attachment.options.clone()),
            };
            let options = options.map_err(|problem| Refusal::invalid(&field, problem))?;
            let content = loader.open(&field, files, &pools.pixels).await?;
            let layout = processor.lay_out(&content, &options);
            let layout = layout.map_err(|problem| Refusal::invalid(&field, problem))?;
            items.push(Item { field, content, layout });
        }
        Ok(Self { loader, items })
    }

    /// The tokens that the pictures themselves will take.
    pub fn cells(&self) -> usize {
        self.items.iter().flat_map(|item| item.layout.view_cells()).sum()
    }

    /// Replaces each placeholder that the template wrote with what its attachment becomes.
    pub fn spell(&self, pieces: Vec<Piece>, tokenizer: &Tokenizer) -> Result<Vec<Piece>, Refusal> {
        let (mut pieces, mut out) = (pieces.into_iter().peekable(), Vec::new());
        for Item { field, layout, .. } in &self.items {
            let placeholder = Piece::Token(self.loader.processor.placeholder(layout));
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
            let placeholder = self.loader.processor.placeholder(&item.layout);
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
    pub async fn decode(self, tokens: Vec<u32>, pools: &Pools) -> Result<ProcessedPrompt, Refusal> {
        let (Self { loader, items }, pool) = (self, &pools.pixels);
        let kept: u64 = items.iter().map(|item| item.layout.view_bytes).sum();
        let Some(available) = pool.limit().checked_sub(kept) else {
            let (needed, limit) = (Bytes(kept), Bytes(pool.limit()));
            let problem = format!(
                "its images and video take {needed} once decoded, and the limit is {limit} \
                 (--media-memory); send fewer pixels"
            );
            return Err(Refusal::invalid("messages", problem));
        };
        let mut decoder = Memory::default();
        for item in &items {
            decoder = decoder.max(item.memory(available)?);
        }

        let has_file = items.iter().any(|item| matches!(item.content, Content::Video(_)));
        let _turn = if has_file { Some(loader.video_turn().await) } else { None };
        let decode = move |processor: &MediaProcessor, limits: &Limits, mut lease: Lease| {
            let mut prepared =
                ProcessedPrompt { tokens: TokenId::slice(&tokens).into(), ..Default::default() };
            for Item { field, content, layout } in &items {
                let limits = limits.with_memory(limits.max_decode_bytes - layout.work_bytes);
                let frames = content.decode(&processor.images, layout, &limits);
                let views = processor.vision.views(layout, frames.map_err(|e| (field.clone(), e))?);
                let times = layout.fillers.iter().filter_map(|filler| match filler {
                    Filler::View { later, .. } => Some(*later),
                    _ => None,
                });
                for view in views.into_iter().zip(times) {
                    place(&mut prepared, view, processor.placeholder(layout), processor.grids);
                }
            }
            lease.shrink(kept);
            Ok(ProcessedPrompt { reservation: Some(Box::new(lease)), ..prepared })
        };
        loader.on_a_decoder(pool, Need { decoder, kept }, decode).await
    }
}

/// Puts a view on the next run of placeholders.
fn place(
    prompt: &mut ProcessedPrompt,
    (view, later): (View, Option<u32>),
    placeholder: u32,
    grid: bool,
) {
    let after = prompt.pictures.last().map_or(0, |picture| picture.tokens.end);
    let start = next_run(TokenId::numbers(&prompt.tokens), after, placeholder);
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
