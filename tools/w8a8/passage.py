"""The prose that checkpoints are scored on, and where scores are kept. Standard library only."""

import hashlib
import math
import statistics
from collections.abc import Iterable
from pathlib import Path

PROSE = Path(__file__).resolve().parents[2] / "crates" / "jumar" / "assets" / "prose.txt"
WINDOW = 512


def digest() -> str:
    return hashlib.sha256(PROSE.read_bytes()).hexdigest()


def windows(ids: list[int]) -> list[list[int]]:
    """Consecutive windows, each scored afresh. A lone last token predicts nothing, and is left."""
    return [ids[start : start + WINDOW] for start in range(0, len(ids) - 1, WINDOW)]


def perplexity(logprobs: Iterable[float]) -> float:
    return math.exp(-statistics.fmean(logprobs))


def record_of(folder: Path) -> Path:
    """The file beside a checkpoint that holds its reference score."""
    folder = folder.resolve()
    return folder.with_name(f"{folder.name}.reference.json")
