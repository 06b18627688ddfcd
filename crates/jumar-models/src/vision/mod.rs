//! From a picture or a video to the tokens of a prompt and the inputs of a tower.
//!
//! A [`Layout`] comes first, from the size alone, so that a request can be refused before
//! anything is decoded. The decoded frames then become [`View`]s: an image, a tile of one, or a
//! pair of video frames. Attention never crosses from one view to another, so each is one pass
//! through the tower and one entry in the feature cache. A *cell* is the square of patches that
//! becomes one token.

pub(crate) mod idefics3;
mod media_io;
mod options;
mod patches;
pub(crate) mod qwen;
mod view;

use std::ops::Range;
use std::path::Path;

use jumar_graph::{Data, Extent, Graph, Result};
use jumar_media::{Filter, Frame, Size, Timeline};
use serde_json::{Value, json};

pub use self::media_io::{MediaIo, VideoIo};
pub use self::options::{Edges, Fps, MediaOptions};
pub use self::patches::Buffers;
pub use self::view::{Positions, View};
use crate::json::Json;
use crate::{TextConfig, Weights};

/// A model's processor and tower. Its errors are about the request, and are for the client.
pub trait Vision: Send + Sync {
    /// The token that the chat template writes for an image, and the one for a video.
    fn placeholders(&self) -> (u32, Option<u32>);

    /// What will become of a source.
    fn layout(&self, source: Source, options: &MediaOptions) -> Result<Layout, String>;

    /// Cuts up the frames that `layout` asked for, which have been resized as it says.
    fn views(&self, layout: &Layout, frames: Vec<Frame>) -> Vec<View>;

    /// The most cells in a view, under the limits that the model was opened with.
    fn most_cells(&self) -> usize;

    /// Patches in a cell.
    fn cell_patches(&self) -> usize;

    /// The tower, over one dimension that counts cells. Its outputs are the
    /// [`features`](crate::decoder::Inputs::features) of each cell.
    fn tower(&self, cells: Extent) -> Result<Graph>;

    /// The order in which the tower takes a view's cells.
    fn order(&self, view: &View) -> Vec<Cell> {
        let all = 0..view.cells();
        all.clone().map(|index| Cell { index, window: all.clone() }).collect()
    }

    /// The tower's inputs for some consecutive cells of that order.
    fn inputs<'a>(&self, view: &View, cells: &[Cell], buffers: &'a mut Buffers) -> Vec<Data<'a>>;
}

/// A cell in the tower's order.
#[derive(Clone, Debug)]
pub struct Cell {
    /// Its number in the view, by rows, which is also the order of its tokens.
    pub index: usize,
    /// The places, in the tower's order, of the cells that share its attention window.
    pub window: Range<usize>,
}

/// What a header says.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// A still picture.
    Image(Size),
    /// A video file.
    Video {
        /// The size of its frames.
        size: Size,
        /// When each is shown.
        timeline: &'a Timeline,
    },
    /// A video that was sent as a list of pictures.
    Frames {
        /// The size of the first.
        size: Size,
        /// How many there are.
        count: usize,
    },
}

/// How a source will be decoded and spelled.
#[derive(Clone, Debug)]
pub struct Layout {
    /// Whether the source is a video.
    pub is_video: bool,
    /// The frames to decode, ascending. An image is frame 0.
    pub frames: Vec<usize>,
    /// What to resize each to.
    pub size: Size,
    /// With which filter.
    pub filter: Filter,
    /// What replaces the placeholder.
    pub fillers: Vec<Filler>,
    /// Tokens that are replaced along with it, if they stand on either side.
    pub wrapper: Option<(u32, u32)>,
    /// The memory that its views hold.
    pub view_bytes: u64,
    /// What [`Vision::views`] needs beyond that, including any frames that do not become views.
    pub work_bytes: u64,
}

/// Part of what replaces a placeholder.
#[derive(Clone, Debug, PartialEq)]
pub enum Filler {
    /// Text.
    Text(String),
    /// The token of this spelling or, if there is none, the text.
    Markup(String),
    /// A token.
    Token(u32),
    /// The next view: the placeholder once for each of its cells.
    View {
        /// How many.
        cells: usize,
        /// If it continues the view before it, on the same grid, how much later than the first.
        later: Option<u32>,
    },
}

impl Layout {
    /// The cells of each view.
    pub fn view_cells(&self) -> impl Iterator<Item = usize> {
        self.fillers.iter().filter_map(|filler| match filler {
            Filler::View { cells, .. } => Some(*cells),
            _ => None,
        })
    }
}

/// What a family reads to make its [`Vision`].
pub(crate) struct Sources<'a> {
    pub folder: &'a Path,
    pub config: &'a Json,
    pub text: &'a TextConfig,
    pub weights: &'a Weights,
}

pub(crate) type Open = fn(&Sources, &MediaOptions) -> Result<Box<dyn Vision>>;

impl Sources<'_> {
    /// The settings of the `image_processor` or the `video_processor`, in either layout. A model
    /// with none for video uses those for images. One that is being planned from `config.json`
    /// alone is given the `stock` limits of its family.
    fn processor(&self, kind: &str, stock: &Value) -> Result<Json> {
        let read = |name: &str| Json::read_if_present(&self.folder.join(name));
        if let Some(both) = read("processor_config.json")?.filter(|both| both.has(kind)) {
            return Ok(both.section(kind));
        }
        if kind == "video_processor" {
            let own = read("video_preprocessor_config.json")?;
            return own.map_or_else(|| self.processor("image_processor", stock), Ok);
        }
        let path = self.folder.join("preprocessor_config.json");
        if self.weights.is_assumed() && !path.exists() {
            let stock = Json::of(path.display(), stock.clone());
            return Ok(stock.with_defaults(json!({"do_normalize": false})));
        }
        Json::read(&path)
    }

    /// A token id, which some configs keep beside the decoder's settings.
    fn token(&self, key: &str) -> Result<u32> {
        let config = self.config.clone().backed_by(&self.config.section("text_config"));
        match config.need(key)? {
            id if (id as usize) < self.text.vocabulary => Ok(id),
            id => Err(config.error(key, format!("{id} is outside the vocabulary"))),
        }
    }
}
