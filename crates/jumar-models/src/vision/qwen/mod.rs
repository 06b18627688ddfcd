//! Qwen2.5-VL and Qwen3-VL: pictures at close to their own size, and video in pairs of frames.

mod sampling;
mod sizing;
#[cfg(test)]
mod tests;
mod tower;

use jumar_graph::{Data, Error, Extent, Graph, Result};
use jumar_media::{Frame, Size};
use serde_json::json;

use self::sampling::{Sample, Sampler};
use self::tower::Tower;
use super::patches::Colours;
use super::{Buffers, Cell, Filler, Layout, MediaOptions, Source, Sources, View, Vision};
use crate::json::Json;

/// Qwen's own utilities, and MindIE, hold a frame of video to this many cells.
const FRAME_CELLS: u64 = 768;
/// For Qwen2.5-VL they hold a whole clip to this many.
const CLIP_CELLS: u64 = 24_576;

struct Qwen {
    tower: Tower,
    image: Processor,
    video: Processor,
    time: Time,
    /// Whether the command line gives an upper limit on pixels.
    has_own_limit: bool,
}

/// The settings for images, or those for video.
struct Processor {
    placeholder: u32,
    /// The model's limits, under those of the command line.
    defaults: MediaOptions,
    /// The model's rate of sampling, for when nothing else gives one.
    fps: f64,
    colours: Colours,
}

/// How the decoder is told when a pair of frames was shown.
enum Time {
    /// Qwen2.5-VL: by its position along the time axis, at so many steps a second.
    Axis { per_second: f32 },
    /// Qwen3-VL: in words, before the pair, which stands between these tokens as an image does.
    Words { start: u32, end: u32 },
}

pub(crate) fn open_2_5(sources: &Sources, options: &MediaOptions) -> Result<Box<dyn Vision>> {
    let per_second =
        sources.config.section("vision_config").positive_or("tokens_per_second", 4.0)?;
    open(sources, options, Tower::windowed(sources)?, Time::Axis { per_second })
}

pub(crate) fn open_3(sources: &Sources, options: &MediaOptions) -> Result<Box<dyn Vision>> {
    open_timed_in_words(sources, options, Tower::deepstack(sources, &[8, 16, 24])?)
}

/// Qwen3.5 has Qwen3-VL's tower without its taps.
pub(crate) fn open_3_5(sources: &Sources, options: &MediaOptions) -> Result<Box<dyn Vision>> {
    open_timed_in_words(sources, options, Tower::deepstack(sources, &[])?)
}

fn open_timed_in_words(
    sources: &Sources,
    options: &MediaOptions,
    tower: Tower,
) -> Result<Box<dyn Vision>> {
    let (start, end) =
        (sources.token("vision_start_token_id")?, sources.token("vision_end_token_id")?);
    open(sources, options, tower, Time::Words { start, end })
}

fn open(
    sources: &Sources,
    options: &MediaOptions,
    tower: Tower,
    time: Time,
) -> Result<Box<dyn Vision>> {
    options.check(applies).map_err(|problem| Error::at("--mm-processor-kwargs", problem))?;
    if options.rates().len() > 1 {
        return Err(Error::at("--mm-processor-kwargs", "fps must be one number here"));
    }
    if !sources.text.rope.has_axes() {
        return Err(sources.config.error("mrope_section", "it is missing from the RoPE settings"));
    }
    let cell = tower.geometry.cell().pow(2);
    let stock = json!({"min_pixels": 4 * cell, "max_pixels": 16384 * cell});
    let processor = |kind: &str| -> Result<Processor> {
        let json = sources.processor(&format!("{kind}_processor"), &stock)?;
        Ok(Processor {
            placeholder: sources.token(&format!("{kind}_token_id"))?,
            defaults: options.clone().or(&own_limits(&json)?),
            fps: json.positive_or("fps", 2.0)?.into(),
            colours: Colours::read(&json, 3)?,
        })
    };
    let (image, video) = (processor("image")?, processor("video")?);
    Ok(Box::new(Qwen { tower, image, video, time, has_own_limit: options.upper().is_some() }))
}

fn applies(option: &str) -> bool {
    option != "do_image_splitting"
}

fn own_limits(json: &Json) -> Result<MediaOptions> {
    let limit = |key, edge| match json.has(key) {
        true => json.count(key, u32::MAX as usize),
        false => json.section("size").count(edge, u32::MAX as usize),
    };
    Ok(MediaOptions {
        min_pixels: Some(limit("min_pixels", "shortest_edge")? as u64),
        max_pixels: Some(limit("max_pixels", "longest_edge")? as u64),
        cap_pixels_per_frame: json.get("cap_pixels_per_frame")?,
        min_frames: Some(json.size_or("min_frames", 4)? as u64),
        max_frames: Some(json.size_or("max_frames", 768)? as u64),
        ..MediaOptions::default()
    })
}

/// The least and the most pixels. Where they conflict, the upper limit holds.
fn pixels(options: &MediaOptions) -> (u64, u64) {
    let most = options.upper().unwrap_or(u32::MAX.into());
    (options.lower().unwrap_or(1).min(most), most)
}

impl Qwen {
    fn view(&self, size: Size, later: Option<u32>) -> Filler {
        let cells = size.pixels() as usize / self.tower.geometry.cell().pow(2);
        Filler::View { cells, later }
    }

    /// The size to give a picture, or each of so many `frames` that share the limits on `pixels`.
    fn fit(
        &self,
        size: Size,
        frames: usize,
        pixels: (u64, u64),
        options: &MediaOptions,
    ) -> Result<Size, String> {
        let cell = self.tower.geometry.cell();
        if options.do_resize != Some(false) {
            return sizing::fit(size, cell, frames, pixels);
        }
        match sizing::fit(size, cell, 1, (1, u64::MAX))? == size {
            true => Ok(size),
            false => Err(format!("it is {size}; do_resize false needs multiples of {cell} pixels")),
        }
    }

    /// The size of a video's frames, of which `count` are shown. `options` are those in force, and
    /// `is_limit_given` says whether their upper limit is someone's choice and not the model's.
    fn frame_size(
        &self,
        size: Size,
        count: usize,
        options: &MediaOptions,
        is_limit_given: bool,
    ) -> Result<Size, String> {
        let (depth, cell) = (self.tower.geometry.depth, self.tower.geometry.cell());
        let (area, (least, most)) = (cell.pow(2) as u64, pixels(options));
        // The caps leave room above the lower limit, so that rounding to cells can meet both.
        let capped = |cap: u64| cap.max(least + least / 20);
        match self.time {
            Time::Axis { .. } if options.cap_pixels_per_frame == Some(false) => {
                self.fit(size, 1, (least, most), options)
            }
            Time::Axis { .. } => {
                let share = CLIP_CELLS * area / count.div_ceil(depth) as u64;
                let cap = if is_limit_given { share } else { share.min(FRAME_CELLS * area) };
                self.fit(size, 1, (least, most.min(capped(cap))), options)
            }
            // Here the limits on pixels are for all frames together.
            Time::Words { .. } => {
                let most = match options.cap_pixels_per_frame {
                    Some(true) => most.min(capped(FRAME_CELLS * area) * count as u64),
                    _ => most,
                };
                let size = sizing::at_least_a_cell(size, cell);
                self.fit(size, count.next_multiple_of(depth), (least, most), options)
            }
        }
    }

    /// What stands for the sampled frames of a video.
    fn spell(&self, sample: &Sample, size: Size) -> Vec<Filler> {
        let depth = self.tower.geometry.depth;
        let groups = sample.seconds.chunks(depth);
        match self.time {
            Time::Axis { per_second } => {
                // An even sample is rounded as the reference rounds it.
                let steps = |index: usize, group: &[f64]| match sample.even_rate {
                    Some(fps) => index as f32 * (per_second * (depth as f64 / fps) as f32),
                    None => per_second * (group[0] - sample.seconds[0]) as f32,
                };
                let later = |(index, group)| (index > 0).then(|| steps(index, group) as u32);
                groups.enumerate().map(|group| self.view(size, later(group))).collect()
            }
            Time::Words { start, end } => {
                let spell = |group: &[f64]| {
                    let seconds = (group[0] + group[group.len() - 1]) / 2.0;
                    let time = Filler::Text(format!("<{seconds:.1} seconds>"));
                    [time, Filler::Token(start), self.view(size, None), Filler::Token(end)]
                };
                groups.flat_map(spell).collect()
            }
        }
    }
}

impl Vision for Qwen {
    fn placeholders(&self) -> (u32, Option<u32>) {
        (self.image.placeholder, Some(self.video.placeholder))
    }

    fn layout(&self, source: Source, options: &MediaOptions) -> Result<Layout, String> {
        options.check(applies)?;
        let is_video = !matches!(source, Source::Image(_));
        let processor = if is_video { &self.video } else { &self.image };
        let (asked, options) = (options, &options.clone().or(&processor.defaults));
        let (Source::Image(size) | Source::Video { size, .. } | Source::Frames { size, .. }) =
            source;
        let sampler = Sampler {
            asked,
            options,
            fps: processor.fps,
            group: matches!(self.time, Time::Axis { .. }).then_some(self.tower.geometry.depth),
        };
        let sample = match source {
            Source::Image(_) => None,
            Source::Video { timeline, .. } => Some(sampler.of_file(timeline)?),
            Source::Frames { count, .. } => Some(sampler.of_list(count)?),
        };
        let (size, fillers, frames) = match sample {
            None => {
                let size = self.fit(size, 1, pixels(options), options)?;
                (size, vec![self.view(size, None)], vec![0])
            }
            Some(sample) => {
                let is_limit_given = self.has_own_limit || asked.upper().is_some();
                let size = self.frame_size(size, sample.frames.len(), options, is_limit_given)?;
                (size, self.spell(&sample, size), sample.frames)
            }
        };
        let wrapper = match self.time {
            Time::Words { start, end } if is_video => Some((start, end)),
            _ => None,
        };
        let (filter, view_bytes) =
            (processor.colours.filter, frames.len() as u64 * size.rgb_bytes());
        Ok(Layout { is_video, frames, size, filter, fillers, wrapper, view_bytes, work_bytes: 0 })
    }

    fn views(&self, layout: &Layout, frames: Vec<Frame>) -> Vec<View> {
        let (geometry, mut frames) = (self.tower.geometry, frames.into_iter());
        let mut group = || frames.by_ref().take(geometry.depth).collect();
        layout.view_cells().map(|_| View::new(group(), geometry.cell(), layout.is_video)).collect()
    }

    fn most_cells(&self) -> usize {
        let most =
            |of: &Processor| sizing::most_cells(self.tower.geometry.cell(), pixels(&of.defaults));
        match self.time {
            Time::Axis { .. } => most(&self.image).max(most(&self.video)),
            Time::Words { .. } => {
                most(&self.image).max(most(&self.video) / self.tower.geometry.depth)
            }
        }
    }

    fn cell_patches(&self) -> usize {
        self.tower.geometry.cell_patches()
    }

    fn tower(&self, cells: Extent) -> Result<Graph> {
        self.tower.graph(cells)
    }

    fn order(&self, view: &View) -> Vec<Cell> {
        self.tower.order(view)
    }

    fn inputs<'a>(&self, view: &View, cells: &[Cell], buffers: &'a mut Buffers) -> Vec<Data<'a>> {
        let processor = if view.is_video { &self.video } else { &self.image };
        self.tower.geometry.cut(view, cells, &processor.colours, buffers);
        self.tower.inputs(view, cells, buffers)
    }
}
