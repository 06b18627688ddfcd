"""Checks that a job ten times the usual size costs no more than its share of time and memory."""

import argparse
import math
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from tools.load.inputs import CHAT, COMPLETIONS, picture, user, words
from tools.parity.compare import Json
from tools.server import MIB, Server, ServerError, serve, split_flags, unwind_on_signals

_TIMES = 10
_SLACK = 1.5
"""For noise, and for work that no longer fits in the CPU's caches."""
_LEAST_BYTES = MIB
"""A smaller growth counts as this much, since it may have fitted in memory that was free."""
_USUAL_RUNS = 3
# With one thread, none spins while it waits for another, so all the CPU time is work.
_FLAGS = ["--threads", "1", "--profile"]
_GREEDY: Json = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}


@dataclass(frozen=True)
class Job:
    name: str
    usual: int
    path: str
    body: Callable[[Random, int], Json]
    one_sequence: bool = False
    """It lengthens one sequence, so attention has the square of the growth to do."""
    vision: bool = False


@dataclass(frozen=True)
class Cost:
    quadratic_seconds: float
    linear_seconds: float
    grown_bytes: float


def _prompt(rng: Random, tokens: int) -> Json:
    return {"prompt": words(rng, tokens)}


def _batch(rng: Random, prompts: int) -> Json:
    return {"prompt": [words(rng, 64) for _ in range(prompts)]}


def _messages(rng: Random, count: int) -> Json:
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": words(rng, 15)} for i in range(count)]}


def _image(rng: Random, pixels: int) -> Json:
    side = math.isqrt(pixels)
    return {"messages": [user(picture(rng, side, side))]}


def _shrunk_image(rng: Random, pixels: int) -> Json:
    return _image(rng, pixels) | {"mm_processor_kwargs": {"max_pixels": 224 * 224}}


_JOBS = [
    Job("Prompt tokens", 300, COMPLETIONS, _prompt, one_sequence=True),
    Job("Prompts of 64 tokens in a batch", 4, COMPLETIONS, _batch),
    Job("Messages", 10, CHAT, _messages, one_sequence=True),
    # The model's arithmetic would hide a quadratic parser, template or resize. These leave it out.
    Job("Messages, only tokenized", 300, "/tokenize", _messages),
    Job("Pixels", 150_000, CHAT, _image, one_sequence=True, vision=True),
    Job("Pixels, shrunk to 224 x 224", 3_000_000, CHAT, _shrunk_image, vision=True),
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Serve flags may follow `--`.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vision-model", default="fixtures/models/qwen2_5_vl/model")
    own, flags = split_flags(sys.argv[1:])
    args = parser.parse_args(own)
    unwind_on_signals()

    print("| Job | Size | CPU ms, linear | CPU ms, quadratic | Rise in peak RSS, MiB |")
    print("| --- | --- | --- | --- | --- |")
    too_fast = []
    for job in _JOBS:
        model = args.vision_model if job.vision else args.model
        runs = [_measure(job, job.usual, model, flags) for _ in range(_USUAL_RUNS)]
        large = _measure(job, _TIMES * job.usual, model, flags)
        cells = [job.name, f"{job.usual:,} → {_TIMES * job.usual:,}"]
        for part, unit, least, growth in [
            ("linear_seconds", 1e-3, 0, _TIMES),
            ("quadratic_seconds", 1e-3, 0, _TIMES**2),
            ("grown_bytes", MIB, _LEAST_BYTES, _TIMES),
        ]:
            before = statistics.median(getattr(run, part) for run in runs)
            after = getattr(large, part)
            figures = f"{before / unit:,.1f} → {after / unit:,.1f}"
            cells.append(f"{figures} ({after / before:.1f}x of {growth})" if before else "")
            if after > _SLACK * growth * max(before, least):
                too_fast.append(f"{job.name}: {part}")
        print("|", " | ".join(cells), "|", flush=True)
    for problem in too_fast:
        print(f"FAILED: {problem} grew faster than the job")
    return 1 if too_fast else 0


def _measure(job: Job, size: int, model: str, flags: list[str]) -> Cost:
    """On a new server, whose caches and free lists hold nothing from a larger job."""
    body = job.body(Random(size), size) | _GREEDY
    with serve(model, [*_FLAGS, *flags]) as server:
        server.ask(CHAT, {"messages": [user("Warm up.")], **_GREEDY})
        _await_idle(server)
        server.forget_peak()
        logged, cpu, resident = (
            len(server.log.read_text()),
            server.cpu_seconds(),
            server.peak_bytes(),
        )
        server.ask(job.path, body)
        _await_idle(server)
        cpu, grown = server.cpu_seconds() - cpu, server.peak_bytes() - resident
        profile = server.log.read_text()[logged:]
    attention = _attention_seconds(profile, cpu) if job.one_sequence else 0
    return Cost(attention, cpu - attention, grown)


def _attention_seconds(profile: str, cpu: float) -> float:
    rows = re.findall(r"^ *([\d.]+) +[\d.]+%(.*)$", profile, re.M)
    total = sum(float(ms) for ms, _ in rows) / 1e3
    attention = sum(float(ms) for ms, rest in rows if "attention" in rest.split()[:-1]) / 1e3
    if not attention:
        raise ServerError(f"--profile shows no attention: {profile!r}")
    # The profile is in wall time, which other programs stretch. Its shares still hold.
    return attention * min(1, cpu / total)


def _await_idle(server: Server) -> None:
    """The engine logs its profile just after the last reply. It is done when its clock stops."""
    for _ in range(100):
        before = server.cpu_seconds()
        time.sleep(0.1)
        if server.cpu_seconds() - before < 1e-4:
            return
    raise ServerError("the server stays busy with nothing to do")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ServerError, OSError) as error:
        sys.exit(f"FAILED: {error}")
