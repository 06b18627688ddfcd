"""The best figure that the CPU's arithmetic and memory allow for a workload."""

import json
import math
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .client import BenchError
from .engines import THREADS
from .layout import LIMITS, ROOT, model_file
from .shapes import Config, attention_widths, layer_tensors, layer_types
from .workloads import TILES, Workload, decode, image, prefill, serve

RATES = ("read_gbs", "f32_gflops", "bf16_gflops", "int8_gops")


@dataclass(frozen=True)
class Shape:
    body: int  # weights in the layers' matrices
    head: int  # weights in the output matrix
    attention: int  # operations per pair of tokens
    kv_bytes: int  # per token, at 16 bits


def measure_limits() -> dict[str, Any]:
    """The best seen since boot: a busy moment must not lower the limit."""
    if not LIMITS.exists():
        raise BenchError(f"{LIMITS} is missing: run setup-peers")
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    record = ROOT / f"limits-{boot}-{THREADS}.json"
    if record.exists() and time.time() - record.stat().st_mtime < 600:
        return json.loads(record.read_text())
    limits = json.loads(subprocess.run([LIMITS], check=True, capture_output=True).stdout)
    seen = json.loads(record.read_text()) if record.exists() else limits
    limits |= {key: max(limits[key], seen[key]) for key in RATES}
    record.write_text(json.dumps(limits))
    return limits


def memory_speed() -> float:
    """What the memory gives now, in GB/s. Neighbours can halve that within minutes."""
    output = subprocess.run([LIMITS, "--read"], check=True, capture_output=True).stdout
    return float(json.loads(output)["read_gbs"])


def text_shape(config: Config) -> Shape:
    # A token meets only the experts that it chooses, and the router has a row for every expert.
    met = config | {"num_experts": config.get("num_experts_per_tok", 0)}
    body = sum(math.prod(shape) for shape in layer_tensors(met).values() if len(shape) == 2)
    unchosen = config.get("num_experts", 0) - met["num_experts"]
    body += unchosen * config["hidden_size"] * config["num_hidden_layers"]
    head = config["vocab_size"] * config["hidden_size"]
    layers, (queries, keys) = layer_types(config).count("full_attention"), attention_widths(config)
    return Shape(body, head, 4 * layers * queries, 4 * layers * keys)


def vision_operations(config: Config) -> tuple[float, float]:
    """Matrix and attention operations for one tile."""
    vision = config["vision_config"]
    hidden, layers, patch = vision["hidden_size"], vision["num_hidden_layers"], vision["patch_size"]
    patches = (vision["image_size"] // patch) ** 2
    per_patch = layers * (4 * hidden + 2 * vision["intermediate_size"]) + 3 * patch**2
    per_patch += config["text_config"]["hidden_size"]
    return 2 * patches * hidden * per_patch, 4 * layers * hidden * patches**2


def best_possible(
    model: str, precision: int, work: Workload, limits: dict[str, Any]
) -> float | None:
    """The limit of the workload's own metric, if arithmetic or memory sets one."""
    config = json.loads((model_file(model, "hf") / "config.json").read_text())
    if work.shared:
        return None  # It counts every prompt as read and kept apart.
    if "num_experts" in config and work.run is serve:
        return None  # How many experts a step reads depends on the routing.
    shape = text_shape(config.get("text_config", config))
    steps = work.output - 1
    decode_pairs = steps * (work.prompt + work.output / 2)

    matrix: float = 2 * (shape.body + shape.head) * steps
    attention = shape.attention * decode_pairs
    passes = steps
    if work.run is not decode:  # which times only what follows the first token
        matrix += 2 * (shape.body * work.prompt + shape.head)
        attention += shape.attention * work.prompt**2 / 2
        passes += 1
    if work.run is image:
        more_matrix, more_attention = vision_operations(config)
        matrix, attention = matrix + TILES * more_matrix, attention + TILES * more_attention

    matrix_rate = limits["bf16_gflops" if precision == 16 else "int8_gops"]
    computing = work.requests * (matrix / matrix_rate + attention / limits["bf16_gflops"])
    # No engine keeps the head at four bits.
    read = passes * (shape.body * precision + shape.head * max(precision, 6)) / 8
    read += work.requests * decode_pairs * shape.kv_bytes
    seconds = max(computing, read / limits["read_gbs"]) / 1e9
    figures: dict[object, float] = {
        prefill: work.prompt / seconds,
        decode: steps / seconds,
        serve: work.requests * work.output / seconds,
        image: seconds * 1e3,
    }
    return figures.get(work.run)
