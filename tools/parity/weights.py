"""Seeded random weights under the published tensor names.

A freshly initialised model is a poor test: its attention is uniform, its norms are ones and its
biases zeros. Here each matrix has a gain (output RMS over input RMS) chosen so that every part
moves the logits by much more than rounding does, without making the model chaotic.
"""

import torch

from tools.parity.configs import vocab_size
from tools.parity.shapes import QWEN3_DECODERS, Experts, Shape, Vision
from tools.parity.vocabulary import Vocabulary

STREAM = 0.1  # RMS of a token embedding; whatever adds to the decoder's stream is relative to it.
LOGIT_SPREAD = 2.5
QUERY_KEY_GAIN = 1.3
ATTENTION_GAIN = 1.2
MLP_GAIN = 0.8
EXPERT_GAIN = 0.8
BIAS = 0.3
NORM_SPREAD = 0.25
VISION_QUERY_KEY_GAIN = 1.2
VISION_ATTENTION_GAIN = 1.0
MERGER_GAIN = 2.0
DEEPSTACK_GAIN = 1.5


class Tensors:
    """A growing set of named tensors, drawn in order from one generator."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.named: dict[str, torch.Tensor] = {}

    def normal(self, *size: int) -> torch.Tensor:
        return torch.randn(size, generator=self.generator)

    def linear(self, name: str, rows: int, columns: int, gain: float, bias: float = 0.0) -> None:
        self.named[f"{name}.weight"] = self.normal(rows, columns).mul_(gain / columns**0.5)
        if bias:
            self.named[f"{name}.bias"] = self.normal(rows) * bias

    def norm(self, name: str, size: int, gain: float = 1.0, bias: float = 0.0) -> None:
        self.named[f"{name}.weight"] = (1 + NORM_SPREAD * self.normal(size)) * gain
        if bias:
            self.named[f"{name}.bias"] = self.normal(size) * bias

    def gated_mlp(self, name: str, size: int, inner: int, gain: float, bias: float = 0.0) -> None:
        self.linear(f"{name}.gate_proj", inner, size, 1.0, bias)
        self.linear(f"{name}.up_proj", inner, size, 1.0, bias)
        self.linear(f"{name}.down_proj", size, inner, gain, bias)


def draw(shape: Shape, vocabulary: Vocabulary, seed: int) -> dict[str, torch.Tensor]:
    """All tensors of the checkpoint, in its dtype."""
    out = Tensors(seed)
    if shape.vision and shape.family == "qwen2_5_vl":
        _qwen2_5_tower(out, shape.vision, shape.hidden)
    elif shape.vision:
        _qwen3_tower(out, shape.vision, shape.hidden)

    decoder = "model.language_model" if shape.family == "qwen3_vl" else "model"
    out.named[f"{decoder}.embed_tokens.weight"] = _token_table(out, shape, vocabulary)
    for index in range(shape.layers):
        _decoder_layer(out, f"{decoder}.layers.{index}", shape)
    out.norm(f"{decoder}.norm", shape.hidden, LOGIT_SPREAD / (STREAM * shape.hidden**0.5))
    # Random signs keep a tied head from always predicting the token that it has just read.
    out.named[f"{decoder}.norm.weight"] *= out.normal(shape.hidden).sign()
    if not shape.tied:
        out.named["lm_head.weight"] = _token_table(out, shape, vocabulary)

    dtype = getattr(torch, shape.dtype)
    return {name: tensor.to(dtype) for name, tensor in out.named.items()}


def _token_table(out: Tensors, shape: Shape, vocabulary: Vocabulary) -> torch.Tensor:
    """As in a trained model, padding rows and control tokens are not predicted in plain text."""
    table = out.normal(vocab_size(shape, vocabulary), shape.hidden).mul_(STREAM)
    table[list(vocabulary.added.values())] *= 0.5
    table[vocabulary.size :] *= 0.1
    return table


def _decoder_layer(out: Tensors, name: str, shape: Shape) -> None:
    hidden, attention = shape.hidden, f"{name}.self_attn"
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    bias = BIAS if shape.family.startswith("qwen2") else 0.0
    normed = shape.family in QWEN3_DECODERS
    gain = 0.7 if normed else QUERY_KEY_GAIN

    out.norm(f"{name}.input_layernorm", hidden)
    out.linear(f"{attention}.q_proj", queries, hidden, gain, bias)
    out.linear(f"{attention}.k_proj", keys, hidden, gain, bias)
    out.linear(f"{attention}.v_proj", keys, hidden, 1.0, bias / 3)
    out.linear(f"{attention}.o_proj", hidden, queries, ATTENTION_GAIN * STREAM)
    if normed:
        out.norm(f"{attention}.q_norm", shape.head_size, QUERY_KEY_GAIN)
        out.norm(f"{attention}.k_norm", shape.head_size, QUERY_KEY_GAIN)
    out.norm(f"{name}.post_attention_layernorm", hidden)
    if shape.experts:
        _experts(out, f"{name}.mlp", hidden, shape.experts)
    else:
        out.gated_mlp(f"{name}.mlp", hidden, shape.intermediate, MLP_GAIN * STREAM)


def _experts(out: Tensors, name: str, hidden: int, experts: Experts) -> None:
    """A router with a few strong rows among many weak ones.

    Rounding may change which expert comes last among the chosen. Here that expert has little
    weight, while the unchosen together hold enough for renormalising to matter.
    """
    out.linear(f"{name}.gate", experts.count, hidden, 0.3)
    strong = torch.randperm(experts.count, generator=out.generator)[: experts.per_token + 4]
    out.named[f"{name}.gate.weight"][strong] *= 8
    for index in range(experts.count):
        out.gated_mlp(f"{name}.experts.{index}", hidden, experts.intermediate, EXPERT_GAIN * STREAM)


def _patch_embedding(out: Tensors, name: str, vision: Vision, gain: float, bias: float) -> None:
    out.linear(name, vision.hidden, 3 * 2 * vision.patch**2, gain, bias)
    kernel = (3, 2, vision.patch, vision.patch)
    out.named[f"{name}.weight"] = out.named[f"{name}.weight"].unflatten(1, kernel)


def _vision_attention(out: Tensors, name: str, hidden: int) -> None:
    out.linear(f"{name}.qkv", 3 * hidden, hidden, 1.0, BIAS / 2)
    out.named[f"{name}.qkv.weight"][: 2 * hidden] *= VISION_QUERY_KEY_GAIN
    out.linear(f"{name}.proj", hidden, hidden, VISION_ATTENTION_GAIN, BIAS / 3)


def _qwen2_5_tower(out: Tensors, vision: Vision, decoder_hidden: int) -> None:
    hidden, merged, bias = vision.hidden, 4 * vision.hidden, BIAS / 3
    _patch_embedding(out, "visual.patch_embed.proj", vision, 1.5, 0.0)
    for index in range(vision.depth):
        block = f"visual.blocks.{index}"
        out.norm(f"{block}.norm1", hidden)
        _vision_attention(out, f"{block}.attn", hidden)
        out.norm(f"{block}.norm2", hidden)
        out.gated_mlp(f"{block}.mlp", hidden, vision.intermediate, MLP_GAIN, bias)
    out.norm("visual.merger.ln_q", hidden)
    out.linear("visual.merger.mlp.0", merged, merged, 1.0, bias)
    out.linear("visual.merger.mlp.2", decoder_hidden, merged, MERGER_GAIN * STREAM, bias * STREAM)


def _qwen3_tower(out: Tensors, vision: Vision, decoder_hidden: int) -> None:
    hidden, merged, bias = vision.hidden, 4 * vision.hidden, BIAS / 3
    _patch_embedding(out, "model.visual.patch_embed.proj", vision, 3.0, bias)
    out.named["model.visual.pos_embed.weight"] = out.normal(vision.position_grid**2, hidden)
    for index in range(vision.depth):
        block = f"model.visual.blocks.{index}"
        out.norm(f"{block}.norm1", hidden, bias=bias)
        _vision_attention(out, f"{block}.attn", hidden)
        out.norm(f"{block}.norm2", hidden, bias=bias)
        out.linear(f"{block}.mlp.linear_fc1", vision.intermediate, hidden, 1.0, bias)
        out.linear(f"{block}.mlp.linear_fc2", hidden, vision.intermediate, MLP_GAIN, bias)

    def merger(name: str, norm_size: int, gain: float) -> None:
        out.norm(f"{name}.norm", norm_size, bias=bias)
        out.linear(f"{name}.linear_fc1", merged, merged, 1.0, bias)
        out.linear(f"{name}.linear_fc2", decoder_hidden, merged, gain * STREAM, bias * STREAM)

    merger("model.visual.merger", hidden, MERGER_GAIN)
    for index in range(len(vision.marked_blocks)):
        merger(f"model.visual.deepstack_merger_list.{index}", merged, DEEPSTACK_GAIN)
