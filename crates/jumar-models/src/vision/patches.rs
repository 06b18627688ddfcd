//! Cuts a view into the normalised patches that a tower reads.

use jumar_graph::Result;
use jumar_media::Filter;

use super::{Cell, View};
use crate::json::Json;

/// The inputs of one slice of a tower, kept from slice to slice.
#[derive(Default)]
pub struct Buffers {
    pub(super) pixels: Vec<f32>,
    pub(super) angles: Vec<f32>,
    pub(super) ids: Vec<u32>,
    pub(super) mix: Vec<f32>,
    /// For each patch, the whole view as a segment, and its window as one.
    pub(super) whole: Vec<u32>,
    pub(super) windows: Vec<u32>,
}

/// The shape of a patch and of a cell.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// Pixels along a patch.
    pub patch: usize,
    /// Patches along a cell.
    pub merge: usize,
    /// Frames in a patch.
    pub depth: usize,
}

/// How a processor resizes pixels and turns them into numbers.
#[derive(Clone, Debug)]
pub struct Colours {
    pub filter: Filter,
    /// The number for each level of each channel.
    levels: Box<[[f32; 256]; 3]>,
}

impl Colours {
    /// From a processor's settings. If it names no filter, it uses number `usual_filter`.
    pub fn read(json: &Json, usual_filter: u8) -> Result<Self> {
        json.only("do_resize", true)?;
        // Pillow's numbers.
        let filter = match json.or("resample", usual_filter)? {
            1 => Filter::Lanczos,
            2 => Filter::Bilinear,
            3 => Filter::Bicubic,
            other => return Err(json.error("resample", format!("{other} is not supported"))),
        };
        let rescale = json.or("do_rescale", true)?;
        let factor = if rescale { json.positive_or("rescale_factor", 1.0 / 255.0)? } else { 1.0 };
        let (mean, deviation): ([f32; 3], [f32; 3]) = match json.or("do_normalize", true)? {
            true => (json.need("image_mean")?, json.need("image_std")?),
            false => ([0.0; 3], [1.0; 3]),
        };
        let channel =
            |c: usize| std::array::from_fn(|i| (i as f32 * factor - mean[c]) / deviation[c]);
        Ok(Self { filter, levels: Box::new(std::array::from_fn(channel)) })
    }
}

impl Geometry {
    /// Pixels along a cell.
    pub fn cell(self) -> usize {
        self.patch * self.merge
    }

    pub fn cell_patches(self) -> usize {
        self.merge * self.merge
    }

    /// Numbers in a patch.
    pub fn width(self) -> usize {
        3 * self.depth * self.patch * self.patch
    }

    /// The row and column of each patch of `cells`, cell by cell.
    pub fn patches(self, view: &View, cells: &[Cell]) -> impl Iterator<Item = (usize, usize)> {
        let (merge, columns) = (self.merge, view.columns);
        cells.iter().flat_map(move |cell| {
            let (top, left) = (cell.index / columns * merge, cell.index % columns * merge);
            (0..merge * merge).map(move |patch| (top + patch / merge, left + patch % merge))
        })
    }

    /// Starts `buffers` afresh with the pixels and the segments of `cells`. A patch runs by
    /// channel, frame, row and column, and a view that is short of frames repeats its last.
    pub fn cut(self, view: &View, cells: &[Cell], colours: &Colours, buffers: &mut Buffers) {
        let Buffers { pixels, angles, ids, mix, whole, windows } = buffers;
        [&mut *pixels, angles, mix].into_iter().for_each(Vec::clear);
        [ids, &mut *whole, &mut *windows].into_iter().for_each(Vec::clear);

        let (patch, width) = (self.patch, view.frames[0].size().width as usize);
        for (row, column) in self.patches(view, cells) {
            for (channel, levels) in colours.levels.iter().enumerate() {
                for frame in 0..self.depth {
                    let rgb =
                        view.frames[frame.min(view.frames.len() - 1)].pixels().as_chunks::<3>().0;
                    for y in row * patch..(row + 1) * patch {
                        let line = &rgb[y * width + column * patch..][..patch];
                        pixels.extend(line.iter().map(|pixel| levels[usize::from(pixel[channel])]));
                    }
                }
            }
        }
        let patches = |cells: usize| (cells * self.cell_patches()) as u32;
        for cell in cells {
            for _ in 0..self.cell_patches() {
                whole.extend([0, patches(view.cells())]);
                windows.extend([patches(cell.window.start), patches(cell.window.end)]);
            }
        }
    }
}
