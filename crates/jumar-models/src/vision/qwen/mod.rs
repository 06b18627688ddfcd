//! Qwen2.5-VL and Qwen3-VL: pictures at close to their own size, and video in pairs of frames.

mod sizing;
mod tower;

use jumar_graph::{Data, Error, Extent, Graph, Result};
use jumar_media::{Frame, Size};
use serde_json::json;

use self::tower::Tower;
use super::patches::Colours;
use super::{Buffers, Cell, Filler, Layout, MediaOptions, Source, Sources, View, Vision};
use crate::json::Json;

struct Qwen {
    tower: Tower,
    image: Processor,
    video: Processor,
    time: Time,
}

/// The settings for images, or those for video.
struct Processor {
    placeholder: u32,
    /// The model's limits, under those of the command line.
    defaults: MediaOptions,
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
    let (start, end) =
        (sources.token("vision_start_token_id")?, sources.token("vision_end_token_id")?);
    open(sources, options, Tower::deepstack(sources)?, Time::Words { start, end })
}

fn open(
    sources: &Sources,
    options: &MediaOptions,
    tower: Tower,
    time: Time,
) -> Result<Box<dyn Vision>> {
    options.check(applies).map_err(|problem| Error::at("--mm-processor-kwargs", problem))?;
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
            colours: Colours::read(&json, 3)?,
        })
    };
    let (image, video) = (processor("image")?, processor("video")?);
    Ok(Box::new(Qwen { tower, image, video, time }))
}

fn applies(option: &str) -> bool {
    option != "do_image_splitting"
}

fn own_limits(json: &Json) -> Result<MediaOptions> {
    json.only("cap_pixels_per_frame", false)?;
    let limit = |key, edge| match json.has(key) {
        true => json.count(key, u32::MAX as usize),
        false => json.section("size").count(edge, u32::MAX as usize),
    };
    Ok(MediaOptions {
        min_pixels: Some(limit("min_pixels", "shortest_edge")? as u64),
        max_pixels: Some(limit("max_pixels", "longest_edge")? as u64),
        fps: Some(json.positive_or("fps", 2.0)?.into()),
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

    /// The frames to take from a video of `total`, their size, and what stands for them.
    fn sample(
        &self,
        (size, total, fps): (Size, usize, f64),
        options: &MediaOptions,
    ) -> Result<(Vec<usize>, Size, Vec<Filler>), String> {
        let (depth, cell) = (self.tower.geometry.depth, self.tower.geometry.cell());
        let by_rate = (total as f64 / fps * options.fps.unwrap_or(2.0)) as u64;
        let by_rate = by_rate.max(options.min_frames.unwrap_or(1));
        let by_rate = total.min(by_rate.min(options.max_frames.unwrap_or(u64::MAX)) as usize);
        let asked = options.num_frames.map(|count| count as usize);
        match self.time {
            Time::Axis { per_second } => {
                let nearest = |count| (count as f64 / depth as f64).round_ties_even() as usize;
                let groups = asked.map_or(by_rate / depth, nearest).max(1);
                let frames = sizing::from_the_start(total, total.min(groups * depth));
                let size = sizing::fit(size, cell, 1, pixels(options))?;
                let sampled_fps = frames.len() as f64 / total as f64 * fps;
                let interval = per_second * (depth as f64 / sampled_fps) as f32;
                let later = |group: usize| (group > 0).then_some((group as f32 * interval) as u32);
                let groups = 0..frames.len().div_ceil(depth);
                Ok((frames, size, groups.map(|group| self.view(size, later(group))).collect()))
            }
            Time::Words { start, end } => {
                let frames = sizing::end_to_end(total, asked.unwrap_or(by_rate));
                // Here the limits on pixels are for all frames together.
                let (size, count) = (sizing::at_least_a_cell(size, cell), frames.len());
                let size = sizing::fit(size, cell, count.next_multiple_of(depth), pixels(options))?;
                let spell = |group: &[usize]| {
                    let seconds =
                        (group[0] as f64 / fps + group[group.len() - 1] as f64 / fps) / 2.0;
                    let time = Filler::Text(format!("<{seconds:.1} seconds>"));
                    [time, Filler::Token(start), self.view(size, None), Filler::Token(end)]
                };
                let fillers = frames.chunks(depth).flat_map(spell).collect();
                Ok((frames, size, fillers))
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
        let moving = matches!(source, Source::Video { .. });
        let processor = if moving { &self.video } else { &self.image };
        let options = options.clone().or(&processor.defaults);
        let (frames, size, fillers) = match source {
            Source::Image(size) => {
                let size = sizing::fit(size, self.tower.geometry.cell(), 1, pixels(&options))?;
                (vec![0], size, vec![self.view(size, None)])
            }
            Source::Video { size, frames, fps } => self.sample((size, frames, fps), &options)?,
        };
        let wrapper = match self.time {
            Time::Words { start, end } if moving => Some((start, end)),
            _ => None,
        };
        let (filter, view_bytes) =
            (processor.colours.filter, frames.len() as u64 * size.rgb_bytes());
        Ok(Layout { moving, frames, size, filter, fillers, wrapper, view_bytes, work_bytes: 0 })
    }

    fn views(&self, layout: &Layout, frames: Vec<Frame>) -> Vec<View> {
        let (geometry, mut frames) = (self.tower.geometry, frames.into_iter());
        let mut group = || frames.by_ref().take(geometry.depth).collect();
        layout.view_cells().map(|_| View::new(group(), geometry.cell(), layout.moving)).collect()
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
        let processor = if view.moving { &self.video } else { &self.image };
        self.tower.geometry.cut(view, cells, &processor.colours, buffers);
        self.tower.inputs(view, cells, buffers)
    }
}
