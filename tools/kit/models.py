"""Makes a model of random weights for the kit: models.py MODEL FORM..."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tools.bench import prepare, shapes

QWEN3_8B = shapes.CONFIGS["1.5b"] | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 4096,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "intermediate_size": 12288,
    "tie_word_embeddings": False,
}
TINY = QWEN3_8B | {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 192,
    "vocab_size": 49408,
}
CONFIGS: dict[str, shapes.Config] = shapes.CONFIGS | {"8b": QWEN3_8B, "tiny": TINY}

if __name__ == "__main__":
    forms: dict[str, Callable[[str, Path], None]] = {
        "hf": lambda model, out: prepare.random_checkpoint(CONFIGS[model], out),
        "f16.gguf": partial(prepare.gguf, "f16"),
    }
    prepare.make(sys.argv[1], {form: forms[form] for form in sys.argv[2:]})
