//! What one pass through a tower sees, and where its tokens stand in a prompt.

use std::ops::Range;

use jumar_media::Frame;

use crate::rope::Position;

/// An image, a tile, or consecutive frames of a video, at a whole number of cells.
pub struct View {
    pub(super) frames: Vec<Frame>,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) is_video: bool,
    digest: [u8; 32],
}

impl View {
    /// `frames` are all the same size, and what lies beyond the last `cell` is not seen.
    pub(super) fn new(frames: Vec<Frame>, cell: usize, is_video: bool) -> Self {
        let size = frames[0].size();
        let mut hasher = blake3::Hasher::new();
        hasher.update(&size.width.to_le_bytes()).update(&size.height.to_le_bytes());
        hasher.update(&[is_video.into()]);
        for frame in &frames {
            hasher.update(frame.pixels());
        }
        let (rows, columns) = (size.height as usize / cell, size.width as usize / cell);
        Self { frames, rows, columns, is_video, digest: hasher.finalize().into() }
    }

    /// How many tokens it becomes.
    pub fn cells(&self) -> usize {
        self.rows * self.columns
    }

    /// Its frames.
    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }

    /// Names its pixels and its shape, and so its features.
    pub fn digest(&self) -> [u8; 32] {
        self.digest
    }

    /// Names those and also its time, which together decide its keys and values.
    pub fn digest_at(&self, later: Option<u32>) -> [u8; 32] {
        let time = later.map_or(0, |later| u64::from(later) + 1);
        blake3::keyed_hash(&self.digest, &time.to_le_bytes()).into()
    }
}

/// The position of each token of a sequence.
///
/// Under M-RoPE a view's tokens lie on a grid, and the text after it goes on from the grid's
/// largest coordinate. From then on positions trail the token count.
#[derive(Clone, Debug, Default)]
pub struct Positions(Vec<Grid>);

#[derive(Clone, Debug)]
struct Grid {
    tokens: Range<usize>,
    columns: usize,
    origin: u32,
    time: u32,
    /// The position of text that follows it.
    next: u32,
}

impl Positions {
    /// Lays `view` on a grid from token `start`, after all the views placed so far.
    /// See [`Filler::View`](super::Filler::View) for `later`.
    pub fn place(&mut self, start: usize, view: &View, later: Option<u32>) {
        let origin = match (later, self.0.last()) {
            (Some(_), Some(previous)) => previous.origin,
            _ => self.at(start)[0],
        };
        let time = origin.saturating_add(later.unwrap_or(0));
        let side = view.rows.max(view.columns) as u32;
        let next = origin.saturating_add(side).max(time.saturating_add(1));
        self.0.push(Grid {
            tokens: start..start + view.cells(),
            columns: view.columns,
            origin,
            time,
            next,
        });
    }

    /// The position of token number `token`.
    pub fn at(&self, token: usize) -> Position {
        let after = |origin: u32, steps: usize| origin.saturating_add(steps as u32);
        match self.0[..self.0.partition_point(|grid| grid.tokens.start <= token)].last() {
            None => [token as u32; 3],
            Some(grid) if token >= grid.tokens.end => {
                [after(grid.next, token - grid.tokens.end); 3]
            }
            Some(grid) => {
                let (cell, columns) = (token - grid.tokens.start, grid.columns);
                [grid.time, after(grid.origin, cell / columns), after(grid.origin, cell % columns)]
            }
        }
    }
}
