//! Idefics3 and SmolVLM: a SigLIP tower over square tiles, and last over the whole picture.

use jumar_graph::{
    Activation, Builder, Data, Error, Extent, Graph, Heads, Projection, Qkv, Result, Scope, Value,
};
use jumar_media::{Frame, Size};
use serde_json::json;

use super::patches::{Colours, Geometry};
use super::{Buffers, Cell, Edges, Filler, Layout, MediaOptions, Source, Sources, View, Vision};
use crate::mlp::Mlp;

/// The processor never makes a side longer than this, whatever it is asked.
const LONGEST_SIDE: u32 = 4096;

struct Idefics3 {
    placeholder: u32,
    defaults: MediaOptions,
    colours: Colours,
    geometry: Geometry,
    /// Pixels along a tile.
    tile: u32,
    layers: usize,
    heads: Heads,
    mlp: Mlp,
    epsilon: f32,
    text_hidden: usize,
}

pub(crate) fn open(sources: &Sources, options: &MediaOptions) -> Result<Box<dyn Vision>> {
    options.check(applies).map_err(|problem| Error::at("--mm-processor-kwargs", problem))?;
    // A config may leave out the keys that have transformers' defaults.
    let tower = sources.config.section("vision_config").with_defaults(json!({
        "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 16, "image_size": 224, "patch_size": 32,
    }));
    let config = sources.config.clone().with_defaults(json!({"scale_factor": 2}));
    let (patch, merge) = (tower.count("patch_size", 256)?, config.count("scale_factor", 16)?);
    let tile = tower.count("image_size", LONGEST_SIDE as usize)?;
    // Pixels left over beyond the last whole patch are not seen.
    if tile < patch || !(tile / patch).is_multiple_of(merge) {
        return Err(tower.error("image_size", "its patches cannot be merged evenly"));
    }
    let stock = json!({"size": {"longest_edge": 4 * tile}});
    let processor = sources.processor("image_processor", &stock)?;
    processor.section("max_image_size").only("longest_edge", tile)?;
    let longest_edge = Some(processor.section("size").size("longest_edge")? as u64);
    let own = MediaOptions {
        size: Some(Edges { longest_edge, shortest_edge: None }),
        do_image_splitting: processor.get("do_image_splitting")?,
        ..MediaOptions::default()
    };
    let heads = tower.size("num_attention_heads")?;
    Ok(Box::new(Idefics3 {
        placeholder: sources.token("image_token_id")?,
        defaults: options.clone().or(&own),
        colours: Colours::read(&processor, 1)?,
        geometry: Geometry { patch, merge, depth: 1 },
        tile: tile as u32,
        layers: tower.layers("num_hidden_layers")?,
        heads: Heads { query: heads, kv: heads, size: tower.size("hidden_size")? / heads },
        mlp: Mlp::read(&tower, Activation::GeluTanh, true)?,
        epsilon: tower.positive_or("layer_norm_eps", 1e-6)?,
        text_hidden: sources.text.hidden,
    }))
}

fn applies(option: &str) -> bool {
    matches!(option, "size.longest_edge" | "do_image_splitting")
}

/// Gives the longer side the length `longer(old)`, and the other `shorter(in proportion)`.
fn rescale(size: Size, longer: impl Fn(u32) -> u32, shorter: impl Fn(u32) -> u32) -> Size {
    let aspect = f64::from(size.width) / f64::from(size.height);
    if size.width >= size.height {
        let width = longer(size.width);
        Size { width, height: shorter((f64::from(width) / aspect) as u32) }
    } else {
        let height = longer(size.height);
        Size { width: shorter((f64::from(height) * aspect) as u32), height }
    }
}

impl Idefics3 {
    /// The next larger size that is made of whole tiles.
    fn tiled(&self, size: Size) -> Size {
        let whole = |side: u32| side.max(1).next_multiple_of(self.tile);
        rescale(size, whole, whole)
    }

    fn tile_size(&self) -> Size {
        Size { width: self.tile, height: self.tile }
    }

    fn view(&self, frame: Frame) -> View {
        View::new(vec![frame], self.geometry.cell(), false)
    }

    fn crop(&self, frame: &Frame, row: usize, column: usize) -> Frame {
        let (tile, line) = (self.tile as usize, 3 * frame.size().width as usize);
        let mut pixels = Vec::with_capacity(3 * tile * tile);
        for line in frame.pixels().chunks(line).skip(row * tile).take(tile) {
            pixels.extend(&line[3 * tile * column..][..3 * tile]);
        }
        Frame::new(self.tile_size(), pixels).expect("the frame is made of whole tiles")
    }

    fn block(&self, g: &Scope, x: Value, segments: Value) -> Result<Value> {
        let same = Projection::to(g.width(x)).biased(true);
        let (normed, a) = (g.at("layer_norm1").layer_norm(x, self.epsilon)?, g.at("self_attn"));
        let project = |name| a.at(name).linear(normed, same);
        let qkv = Qkv { q: project("q_proj")?, k: project("k_proj")?, v: project("v_proj")? };
        let mixed = a.segment_attention(qkv, self.heads, segments)?;
        let x = g.add(x, a.at("out_proj").linear(mixed, same)?)?;
        let normed = g.at("layer_norm2").layer_norm(x, self.epsilon)?;
        g.add(x, self.mlp.plain(&g.at("mlp"), normed, ["fc1", "fc2"], g.width(x))?)
    }
}

impl Vision for Idefics3 {
    fn placeholders(&self) -> (u32, Option<u32>) {
        (self.placeholder, None)
    }

    fn layout(&self, source: Source, options: &MediaOptions) -> Result<Layout, String> {
        let Source::Image(original) = source else {
            return Err("this model takes no video".into());
        };
        options.check(applies)?;
        let options = options.clone().or(&self.defaults);
        let longest =
            options.upper().map_or(LONGEST_SIDE, |side| side.min(LONGEST_SIDE.into()) as u32);
        let size = rescale(original, |_| longest, |side| side.next_multiple_of(2).max(1));
        let split = options.do_image_splitting != Some(false);
        let tiled = if split { self.tiled(size) } else { self.tile_size() };

        let markup = |spelling: &str| Filler::Markup(spelling.into());
        let fence = || markup("<fake_token_around_image>");
        let view = Filler::View { cells: self.most_cells(), later: None };
        let mut fillers = Vec::new();
        if tiled != self.tile_size() {
            for row in 1..=tiled.height / self.tile {
                for column in 1..=tiled.width / self.tile {
                    fillers.extend([
                        fence(),
                        markup(&format!("<row_{row}_col_{column}>")),
                        view.clone(),
                    ]);
                }
                fillers.push(Filler::Text("\n".into()));
            }
            fillers.push(Filler::Text("\n".into()));
        }
        fillers.extend([fence(), markup("<global-img>"), view, fence()]);
        Ok(Layout {
            is_video: false,
            frames: vec![0],
            size,
            filter: self.colours.filter,
            fillers,
            wrapper: None,
            view_bytes: tiled.rgb_bytes() + self.tile_size().rgb_bytes(),
            work_bytes: size.rgb_bytes()
                + Frame::resize_bytes(size, tiled)
                + Frame::resize_bytes(tiled, self.tile_size()),
        })
    }

    fn views(&self, layout: &Layout, frames: Vec<Frame>) -> Vec<View> {
        let mut views = Vec::new();
        for mut frame in frames {
            if layout.view_cells().count() > 1 {
                let tiled = self.tiled(layout.size);
                frame = frame.resized(tiled, layout.filter);
                for row in 0..(tiled.height / self.tile) as usize {
                    let columns = 0..(tiled.width / self.tile) as usize;
                    views.extend(columns.map(|column| self.view(self.crop(&frame, row, column))));
                }
            }
            views.push(self.view(frame.resized(self.tile_size(), layout.filter)));
        }
        views
    }

    fn most_cells(&self) -> usize {
        (self.tile as usize / self.geometry.cell()).pow(2)
    }

    fn cell_patches(&self) -> usize {
        self.geometry.cell_patches()
    }

    fn tower(&self, cells: Extent) -> Result<Graph> {
        let b = Builder::default();
        let (g, hidden) = (b.at("model.vision_model"), self.heads.query * self.heads.size);
        let patches = b.sliced_dim(cells).times(self.cell_patches());
        let pixels = g.at("pixels").floats(patches, self.geometry.width())?;
        let (ids, segments) = (g.indices(patches, 1)?, g.indices(patches, 2)?);

        let (e, places) = (g.at("embeddings"), self.most_cells() * self.cell_patches());
        let places = e.at("position_embedding").embed(ids, places, hidden)?;
        let seen = e.at("patch_embedding").linear(pixels, Projection::to(hidden).biased(true))?;
        let mut x = e.add(places, seen)?;
        for index in 0..self.layers {
            x = self.block(&g.at("encoder.layers").at(index), x, segments)?;
        }
        // Patches arrive cell by cell, so the pixel shuffle only has to join them.
        let x = g.join(g.at("post_layernorm").layer_norm(x, self.epsilon)?, self.cell_patches())?;
        let connector = b.at("model.connector.modality_projection.proj");
        let features = connector.linear(x, Projection::to(self.text_hidden))?;
        Ok(b.finish(&[features]))
    }

    fn inputs<'a>(&self, view: &View, cells: &[Cell], buffers: &'a mut Buffers) -> Vec<Data<'a>> {
        self.geometry.cut(view, cells, &self.colours, buffers);
        let side = view.columns * self.geometry.merge;
        let places = self.geometry.patches(view, cells).map(|(row, column)| row * side + column);
        buffers.ids.extend(places.map(|place| place as u32));
        vec![
            Data::Floats(&buffers.pixels),
            Data::Indices(&buffers.ids),
            Data::Indices(&buffers.whole),
        ]
    }
}
