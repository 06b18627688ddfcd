//! Rotary position embeddings. The graph takes angles as an input, so every variant lives here.

use std::f32::consts::TAU;

use jumar_graph::Result;

use crate::config::Attention;
use crate::json::Json;

/// How fast each pair of a head turns, and along which axis of a position.
#[derive(Clone, Debug)]
pub struct Rope {
    pairs: Vec<Pair>,
    /// Multiplies cosines and sines.
    scale: f32,
    stretched_context: usize,
}

#[derive(Clone, Copy, Debug)]
struct Pair {
    frequency: f32,
    axis: usize,
}

/// Time, row and column. For text all three are the same.
pub type Position = [u32; 3];

impl Rope {
    /// Writes the cosines and then the sines for `position`. As in transformers, the angles are
    /// rounded to f32 first, which matters far into a long context.
    pub fn angles(&self, position: Position, out: &mut [f32]) {
        let (cosines, sines) = out.split_at_mut(self.pairs.len());
        for ((pair, cos), sin) in self.pairs.iter().zip(cosines).zip(sines) {
            let (s, c) = (position[pair.axis] as f32 * pair.frequency).sin_cos();
            (*cos, *sin) = (c * self.scale, s * self.scale);
        }
    }

    /// Whether a picture's tokens take positions on a grid, rather than one after another.
    pub fn has_axes(&self) -> bool {
        self.pairs.iter().any(|pair| pair.axis > 0)
    }

    /// The context that YaRN reaches, whether or not the config's own limit was raised; else 0.
    pub(crate) fn stretched_context(&self) -> usize {
        self.stretched_context
    }

    /// A tower's: the first half of the pairs turn with the row, the second with the column.
    pub(crate) fn planar(theta: f32, head: usize) -> Self {
        let axis =
            |axis| frequencies(theta, head / 2).map(move |frequency| Pair { frequency, axis });
        Self { pairs: axis(1).chain(axis(2)).collect(), scale: 1.0, stretched_context: 0 }
    }

    /// A decoder's. Only early Llama configs may leave the base unsaid.
    pub(crate) fn read(config: &Json, head: usize, attention: Attention) -> Result<Self> {
        // Where a user has added `rope_scaling` to a newer config, it is what they mean.
        let json = &if config.has("rope_scaling") {
            config.section("rope_scaling").backed_by(&config.section("rope_parameters"))
        } else {
            config.section("rope_parameters")
        };
        let theta = match (json.has("rope_theta"), attention == Attention::Llama) {
            (true, _) => json.positive("rope_theta")?,
            (false, true) => config.positive_or("rope_theta", 10_000.0)?,
            (false, false) => config.positive("rope_theta")?,
        };
        json.only("partial_rotary_factor", 1.0)?;
        config.only("partial_rotary_factor", 1.0)?;

        let pairs = frequencies(theta, head).map(|frequency| Pair { frequency, axis: 0 }).collect();
        let mut rope = Self { pairs, scale: 1.0, stretched_context: 0 };
        let names = [json.get::<String>("rope_type")?, json.get("type")?];
        match names.iter().flatten().find(|&name| name != "default" && name != "mrope") {
            None => {}
            Some(name) if name == "linear" => rope.slow_down(json.positive("factor")?, |_, _| 1.0),
            Some(name) if name == "llama3" => rope.llama3(json)?,
            Some(name) if name == "yarn" => rope.yarn(json, config, theta)?,
            Some(name) => return Err(json.error("rope_type", format!("{name:?} is not supported"))),
        }
        if let Some(sections) = json.get("mrope_section")? {
            // As in transformers, the family decides this, whatever `mrope_interleaved` says.
            let interleaved = attention == Attention::Qwen3;
            rope.assign_axes(sections, interleaved).map_err(|e| json.error("mrope_section", e))?;
        }
        Ok(rope)
    }

    /// Blends each frequency towards a `factor`-th of itself, by `share(index, frequency)`.
    fn slow_down(&mut self, factor: f32, share: impl Fn(usize, f32) -> f32) {
        for (index, pair) in self.pairs.iter_mut().enumerate() {
            let share = share(index, pair.frequency).clamp(0.0, 1.0);
            pair.frequency = pair.frequency / factor * share + pair.frequency * (1.0 - share);
        }
    }

    fn llama3(&mut self, json: &Json) -> Result<()> {
        let original = json.size("original_max_position_embeddings")? as f32;
        let (low, high) = (json.positive("low_freq_factor")?, json.positive("high_freq_factor")?);
        let turns = |frequency: f32| original * frequency / TAU;
        let width = (high - low).max(f32::EPSILON);
        self.slow_down(json.positive("factor")?, |_, frequency| (high - turns(frequency)) / width);
        Ok(())
    }

    fn yarn(&mut self, json: &Json, config: &Json, theta: f32) -> Result<()> {
        let limit = config.size("max_position_embeddings")?;
        let original = json.size_or("original_max_position_embeddings", limit)? as f32;
        let factor = json.positive_or("factor", limit as f32 / original)?;
        let head = 2.0 * self.pairs.len() as f32;
        // The pair that turns this many times over the original context.
        let pair = |turns: f32| head * (original / (turns * TAU)).ln() / (2.0 * theta.ln());
        let mut low = pair(json.positive_or("beta_fast", 32.0)?);
        let mut high = pair(json.positive_or("beta_slow", 1.0)?);
        if json.or("truncate", true)? {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(head - 1.0));
        self.slow_down(factor, |index, _| (index as f32 - low) / (high - low).max(0.001));

        let gain = |strength: f32| 1.0 + 0.1 * strength * factor.max(1.0).ln();
        let implied = match (json.get("mscale")?, json.get("mscale_all_dim")?) {
            (Some(own), Some(all)) if own != 0.0 && all != 0.0 => gain(own) / gain(all),
            _ => gain(1.0),
        };
        self.scale = json.positive_or("attention_factor", implied)?;
        self.stretched_context = ((factor * original) as usize).min(1 << 24);
        Ok(())
    }

    /// M-RoPE: so many pairs for time, for rows and for columns, in runs or taking turns.
    fn assign_axes(&mut self, sections: [u16; 3], interleaved: bool) -> Result<(), String> {
        let (sections, pairs) = (sections.map(usize::from), self.pairs.len());
        if sections.iter().sum::<usize>() != pairs {
            return Err(format!("{sections:?} does not add up to the {pairs} pairs of a head"));
        }
        for (index, pair) in self.pairs.iter_mut().enumerate() {
            pair.axis = if !interleaved {
                usize::from(index >= sections[0]) + usize::from(index >= sections[0] + sections[1])
            } else if index / 3 < sections[index % 3] {
                index % 3
            } else {
                0
            };
        }
        Ok(())
    }
}

fn frequencies(theta: f32, width: usize) -> impl Iterator<Item = f32> {
    (0..width / 2).map(move |pair| theta.powf((2 * pair) as f32 / width as f32).recip())
}
