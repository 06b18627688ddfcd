//! The layers that a config says were left in float. It only sizes a model whose weights are absent.

use std::collections::HashSet;

use jumar_graph::Result;
use regex::Regex;

use crate::json::Json;

#[derive(Default)]
pub struct Ignored {
    /// Whole paths, or consecutive parts of one.
    names: HashSet<String>,
    patterns: Vec<Regex>,
}

impl Ignored {
    /// compressed-tensors, AWQ and FP8 each have a list. GPTQModel has keys that begin with `-:`.
    pub fn read(config: &Json) -> Result<Self> {
        let mut names = HashSet::new();
        for json in ["quantization_config", "compression_config"].map(|key| config.section(key)) {
            for key in ["ignore", "modules_to_not_convert", "ignored_layers"] {
                names.extend(json.or::<Vec<String>>(key, Vec::new())?);
            }
            let exceptions = json.section("dynamic");
            let skipped = exceptions.entries().filter_map(|(key, _)| key.strip_prefix("-:"));
            names.extend(skipped.map(|pattern| format!("re:{pattern}")));
        }
        // One that needs Python's dialect is no fault.
        let pattern =
            |name: &String| Regex::new(&format!("^(?:{})", name.strip_prefix("re:")?)).ok();
        Ok(Self { patterns: names.iter().filter_map(pattern).collect(), names })
    }

    pub fn has(&self, path: &str) -> bool {
        let dots = || path.match_indices('.').map(|(at, _)| at);
        let is_named = |start: usize| {
            let mut ends = dots().filter(|&end| end > start).chain([path.len()]);
            ends.any(|end| self.names.contains(&path[start..end]))
        };
        dots().map(|at| at + 1).chain([0]).any(is_named)
            || self.patterns.iter().any(|pattern| pattern.is_match(path))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn layers_are_named_by_whole_parts_of_their_paths_or_by_patterns() {
        let scheme =
            json!({"modules_to_not_convert": ["gate", "layers.0"], "dynamic": {"-:.*attn.*": {}}});
        let ignored = Ignored::read(&Json::of("", json!({"quantization_config": scheme}))).unwrap();
        let layers = ["0.mlp.up_proj", "1.mlp.gate", "1.self_attn.q_proj", "1.mlp.gate_proj"];
        let found = layers.map(|layer| ignored.has(&format!("model.layers.{layer}")));
        assert_eq!(found, [true, true, true, false]);
    }
}
