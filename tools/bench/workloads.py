"""What is asked of every engine, and which figures come out."""

import base64
import itertools
import math
import random
import statistics
import struct
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from .client import BenchError, Timing
from .engines import Server

Figures = dict[str, float]
WIDTH, HEIGHT, TILES = 1024, 512, 3  # two tiles and the overview; llama.cpp cannot do just one
QUESTION = "What is in this image?"
STORY = [198, 6403, 1980, 253, 655, 28, 281]  # "\nOnce upon a time, in"


@dataclass(frozen=True)
class Workload:
    run: Callable[["Workload", Server, random.Random], Figures]
    metric: str  # the figure that is compared unless --metric names another
    models: tuple[str, ...]
    prompt: int
    output: int
    requests: int = 1
    shared: int = 0  # of the prompt's tokens, those that begin every request of every round

    @property
    def context(self) -> int:
        """Room for one request, in multiples of 256 tokens."""
        return math.ceil((self.prompt + self.output + 1) / 256) * 256


def words(rng: random.Random, count: int) -> list[int]:
    """Ordinary SmolLM2 tokens, then a story's opening, so that the answer is printable text."""
    return [rng.randrange(300, 20000) for _ in range(count - len(STORY))] + STORY


def complete(server: Server, prompt: list[int], output: int) -> Timing:
    timing = server.request("/v1/completions", prompt=prompt, max_tokens=output)
    if output > 1 and len(timing.chunks) < 0.75 * output:
        raise BenchError(f"{output} tokens came in {len(timing.chunks)} chunks: too coarse to time")
    return timing


def prefill(work: Workload, server: Server, rng: random.Random) -> Figures:
    timing = complete(server, words(rng, work.prompt), work.output)
    return {"tok_s": work.prompt / (timing.done - timing.sent)}


def decode(work: Workload, server: Server, rng: random.Random) -> Figures:
    timing = complete(server, words(rng, work.prompt), work.output)
    first = timing.chunks[0]
    return {
        "tok_s": (work.output - 1) / (timing.done - first),
        "ttft_ms": (first - timing.sent) * 1e3,
    }


def serve(work: Workload, server: Server, rng: random.Random) -> Figures:
    system = words(random.Random("system"), work.shared) if work.shared else []
    prompts = [system + words(rng, work.prompt - work.shared) for _ in range(work.requests)]
    with ThreadPoolExecutor(work.requests) as pool:
        timings = list(pool.map(lambda prompt: complete(server, prompt, work.output), prompts))
    began = min(t.sent for t in timings)  # all are due at once, however late a thread gets to send
    gaps = [b - a for t in timings for a, b in itertools.pairwise(t.chunks)]
    return {
        "tok_s": work.requests * work.output / (max(t.done for t in timings) - began),
        "ttft_ms": statistics.median(t.chunks[0] - began for t in timings) * 1e3,
        "p99_gap_ms": statistics.quantiles(gaps, n=100)[98] * 1e3,
    }


def noise_png(rng: random.Random) -> bytes:
    """Random 16x16 blocks: a new picture each round, so that no image cache helps."""

    def chunk(data: bytes) -> bytes:
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    across, down = range(WIDTH // 16), range(HEIGHT // 16)
    pixels = b"".join((b"\0" + b"".join(rng.randbytes(3) * 16 for _ in across)) * 16 for _ in down)
    header = struct.pack(">IIBBBBB", WIDTH, HEIGHT, 8, 2, 0, 0, 0)
    parts = (b"IHDR" + header, b"IDAT" + zlib.compress(pixels), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


def image(work: Workload, server: Server, rng: random.Random) -> Figures:
    url = "data:image/png;base64," + base64.b64encode(noise_png(rng)).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": content}]
    timing = server.request("/v1/chat/completions", messages=messages, max_tokens=work.output)
    if abs(timing.prompt_tokens - work.prompt) > 4:  # templates differ in white space; a tile is 64
        raise BenchError(
            f"expected {TILES} tiles, {work.prompt} tokens; got {timing.prompt_tokens}"
        )
    return {"ttft_ms": (timing.done - timing.sent) * 1e3, "prompt_tokens": timing.prompt_tokens}


def start(work: Workload, server: Server, rng: random.Random) -> Figures:
    timing = complete(server, words(rng, work.prompt), work.output)
    return {"start_s": timing.done - server.started}


def warm_up(work: Workload, server: Server) -> None:
    """Untimed: touches the weights, and both the prefill and the decode code."""
    rng = random.Random("warm-up")
    if work.run is image:
        image(work, server, rng)
    elif work.shared:  # All at once as well, because each of llama.cpp's slots has its own cache.
        serve(replace(work, requests=1, output=8), server, rng)
        serve(replace(work, output=8), server, rng)
    elif work.run is not start:
        server.request("/v1/completions", prompt=words(rng, 32), max_tokens=4)


TEXT = ("135m", "1.5b", "hybrid", "moe")
WORKLOADS = {
    "prefill": Workload(prefill, "tok_s", TEXT, prompt=512, output=1),
    "decode": Workload(decode, "tok_s", TEXT, prompt=16, output=128),
    "long": Workload(decode, "tok_s", ("135m",), prompt=4096, output=64),
    "serve": Workload(serve, "tok_s", TEXT, prompt=128, output=64, requests=16),
    "agents": Workload(serve, "tok_s", ("135m",), 2048 + 32, output=64, requests=16, shared=2048),
    "image": Workload(image, "ttft_ms", ("vlm",), prompt=214, output=1),
    "start": Workload(start, "start_s", TEXT, prompt=8, output=1),
}
