"""Tokens a second of jumar ($JUMAR) against another build, where the host's work is the cost.

The model is one narrow random layer with Qwen's vocabulary, and 192 sequences run at once.
"""

import argparse
import json
import random
import shutil
import statistics
import struct
import sys
import time
from contextlib import ExitStack, closing
from math import prod
from pathlib import Path

from .client import complete
from .engines import Case, Server
from .layout import model_file

SEQUENCES, VOCABULARY, WIDTH = 192, 151_936, 64
QWEN = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
# How tokens are chosen, and the least ratio to commit 620dd1b that passes.
CASES: dict[str, tuple[dict[str, float], float]] = {
    "greedy": ({"temperature": 0}, 1.5),
    "Qwen's usual": (QWEN, 1.8),
    "top-p alone": ({"temperature": 1, "top_p": 0.9}, 2.5),
}


def make_model(donor: Path, out: Path) -> None:
    """Writes the model, with the tokenizer of the Llama in `donor`."""
    out.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(donor / name, out / name)
    config = json.loads((donor / "config.json").read_text()) | {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "num_hidden_layers": 1,
        "tie_word_embeddings": True,
    }
    (out / "config.json").write_text(json.dumps(config))

    projections = [f"self_attn.{p}" for p in "qkvo"] + [f"mlp.{p}" for p in ("gate", "up", "down")]
    shapes = {"embed_tokens": [VOCABULARY, WIDTH], "norm": [WIDTH]}
    shapes |= {f"layers.0.{name}_proj": [WIDTH, WIDTH] for name in projections}
    shapes |= {f"layers.0.{name}_layernorm": [WIDTH] for name in ("input", "post_attention")}
    rng, header, data = random.Random(0), {}, bytearray()
    for name, shape in shapes.items():
        mean, start = float(len(shape) == 1), len(data)  # a norm's weights are near one
        values = [struct.pack("<f", rng.gauss(mean, 0.02))[2:] for _ in range(4096)]
        data += b"".join(rng.choices(values, k=prod(shape)))
        entry = {"dtype": "BF16", "shape": shape, "data_offsets": [start, len(data)]}
        header[f"model.{name}.weight"] = entry
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (out / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)


def speeds(server: Server, sampling: dict[str, float], tokens: int) -> tuple[float, float]:
    """Tokens for each second on the clock, and for each second of the server's CPU time."""
    prompts = [[1000 + 8 * index + offset for offset in range(8)] for index in range(SEQUENCES)]
    request = {"model": server.model, "prompt": prompts, "max_tokens": tokens, "seed": 1}
    with server.turn():
        began, spent = time.perf_counter(), server.cpu_seconds()
        generated = complete(server.port, request | sampling)
        return generated / (time.perf_counter() - began), generated / (server.cpu_seconds() - spent)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", help="the binary to compare with")
    parser.add_argument("--tokenizer", type=Path, default=model_file("135m", "hf"))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    args, passed = parser.parse_args(), True
    if not model_file("wide", "hf/model.safetensors").exists():
        make_model(args.tokenizer, model_file("wide", "hf"))

    with ExitStack() as stack:
        servers = []
        for binary in (args.baseline, None):
            case = Case("wide", 16, "serve", context=1024, sequences=SEQUENCES, binary=binary)
            server = Server("jumar", case, ["--max-num-seqs", str(SEQUENCES)])
            servers.append(stack.enter_context(closing(server)))
            server.wait_until_ready()
            speeds(server, {"temperature": 0}, 8)
        for name, (sampling, least) in CASES.items():
            rounds = [
                [speeds(s, sampling, args.tokens) for s in servers] for _ in range(args.rounds)
            ]
            old, new = (statistics.median(pair[side][0] for pair in rounds) for side in (0, 1))
            clock, cpu = (statistics.median(b[k] / a[k] for a, b in rounds) for k in (0, 1))
            print(
                f"{name}: {new:,.0f} against {old:,.0f} tokens/s, {clock:.2f}x"
                f" (at least {least} is wanted); {cpu:.2f}x for each CPU second",
                flush=True,
            )
            passed &= clock >= least
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
