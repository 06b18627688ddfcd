//! Says "think" or "think less" in the terms of a particular template.

use serde_json::{Map, Value, json};

use super::trials::{Trials, WORD};

/// The variables by which templates switch thinking: Qwen's, and DeepSeek's.
pub const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];
pub const EFFORT: &str = "reasoning_effort";
/// OpenAI's levels of effort, from least to most.
pub const LEVELS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

pub struct Controls {
    /// The variable that switches this template's thinking, if one does.
    pub switch: Option<&'static str>,
    /// The places in [`LEVELS`] of those that the template knows.
    levels: Vec<usize>,
}

impl Controls {
    pub fn probe(source: &str, trials: &Trials) -> Self {
        let prompt = |mut variables: Value| {
            variables["add_generation_prompt"] = true.into();
            trials.prompt_with(&[trials.turn("user", "a")], None, variables)
        };
        let switches = |name: &&str| prompt(json!({*name: true})) != prompt(json!({*name: false}));
        let switch = SWITCHES.into_iter().find(switches);

        // A template may refuse a level that it does not know, or take its default in silence.
        let at = |level: &str| prompt(json!({switch.unwrap_or(SWITCHES[0]): true, EFFORT: level}));
        let unknown = at(WORD);
        let knows = |&place: &usize| {
            let level = LEVELS[place];
            let is_named = ['\'', '"'].iter().any(|q| source.contains(&format!("{q}{level}{q}")));
            at(level).is_some_and(|prompt| is_named || unknown.as_ref() != Some(&prompt))
        };
        Self { switch, levels: (0..LEVELS.len()).filter(knows).collect() }
    }

    /// The variables that say to this template what `layers` say to any. The first layer that has
    /// a setting decides it.
    pub fn translate(&self, layers: [&Map<String, Value>; 2]) -> Map<String, Value> {
        let switch = self.switch.and_then(|own| {
            let value = layers.iter().find_map(|layer| {
                let other = || SWITCHES.iter().find_map(|&name| layer.get(name)?.as_bool());
                layer.get(own).cloned().or_else(|| other().map(Value::from))
            });
            Some((own.to_owned(), value?))
        });
        let effort = layers.iter().find_map(|layer| layer.get(EFFORT));
        let effort = effort.and_then(|level| self.nearest(level.as_str()?));
        switch.into_iter().chain(effort.map(|level| (EFFORT.to_owned(), level.into()))).collect()
    }

    /// The known level nearest to `level`, and the higher of two. Some effort never becomes none.
    fn nearest(&self, level: &str) -> Option<&'static str> {
        let asked = LEVELS.iter().position(|&known| known == level)?;
        let allowed = self.levels.iter().rev().filter(|&&place| place > 0 || asked == 0);
        allowed.min_by_key(|place| place.abs_diff(asked)).map(|&place| LEVELS[place])
    }
}
