"""Draws a random checkpoint, and writes its folder in either layout."""

import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from tools.parity import configs, sentencepiece, vocabulary, weights
from tools.parity.compare import Json
from tools.parity.reference import load_model, load_processor
from tools.parity.shapes import GEMMA, Shape


@dataclass
class Checkpoint:
    shape: Shape
    files: dict[str, Json | str]
    tensors: dict[str, torch.Tensor]

    def write_published(self, folder: Path) -> None:
        """The layout of the Qwen and Llama releases, written without transformers."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files.items():
            write_file(folder / name, content)
        _write_tensors(self.tensors, self.shape.shards, folder)

    def write_current(self, folder: Path, *, published_names: bool) -> None:
        """The same model after transformers 5 has loaded and saved it.

        By default `save_pretrained` restores the published tensor names. Without
        `published_names`, tensors keep the names that the model has in memory.
        """
        with tempfile.TemporaryDirectory(dir=folder.parent) as published:
            self.write_published(Path(published))
            model = load_model(published, getattr(torch, self.shape.dtype))
            size = sum(parameter.nbytes for parameter in model.parameters())
            model.save_pretrained(
                folder,
                max_shard_size=math.ceil(1.1 * size / self.shape.shards),
                save_original_format=published_names,
            )
            load_processor(published).save_pretrained(folder)


def draw(
    shape: Shape, tokenizer: Json, seed: int, max_image_tokens: int = configs.MAX_IMAGE_TOKENS
) -> Checkpoint:
    """A random model of `shape` over the vocabulary of `tokenizer`."""
    dress = sentencepiece if shape.family in ("mistral", *GEMMA) else vocabulary
    vocab = dress.build(shape.family, tokenizer)
    files = vocab.files | configs.files(shape, vocab, max_image_tokens)
    return Checkpoint(shape, files, weights.draw(shape, vocab, seed))


def write_file(path: Path, content: Json | str) -> None:
    if not isinstance(content, str):
        content = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
    path.write_text(content, encoding="utf-8")


def _write_tensors(tensors: dict[str, torch.Tensor], shards: int, folder: Path) -> None:
    """Cuts shards by tensor count, so that a layer straddles two files as real ones do."""
    metadata = {"format": "pt"}
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", metadata)
        return
    homes = {
        name: f"model-{position * shards // len(tensors) + 1:05}-of-{shards:05}.safetensors"
        for position, name in enumerate(tensors)
    }
    for file in set(homes.values()):
        shard = {name: tensors[name] for name, home in homes.items() if home == file}
        save_file(shard, folder / file, metadata)
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": dict(sorted(homes.items())),
    }
    write_file(folder / "model.safetensors.index.json", index)
