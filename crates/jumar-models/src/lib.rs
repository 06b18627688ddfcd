//! Configs, checkpoints and one graph builder per model family.
