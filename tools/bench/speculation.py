"""What speculation gains in jumar ($JUMAR), beside llama.cpp, and what it costs when it cannot."""

import argparse
import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from ..server import Client, unwind_on_signals
from .client import complete
from .engines import Case, Server
from .layout import HERE, model_file

TOKENS = 128
PROMPTS = {
    "chat": [
        "Explain in detail how vaccines train the immune system.",
        "Plan a three-day trip to Lisbon for a family with two children.",
    ],
    "code": [
        "Write a Python function that merges overlapping intervals, and explain how it works.",
        "Write a JavaScript class for an LRU cache, with an example of its use.",
    ],
}
PASSAGE = (HERE.parents[1] / "crates/jumar/assets/prose.txt").read_text()[:1000]
# The answer draws on a few words and shuns those it has used, so lookup matches often and is wrong.
UNGUESSABLE = {
    "temperature": 2.0,
    "frequency_penalty": 2.0,
    "logit_bias": {str(token): 100 for token in range(1000, 1048)},
}
LEAST_GAIN, LEAST_KEPT = 1.6, 0.97

Seconds = Callable[[Server], float]
Servers = Mapping[str, Server]


def guessing(**config: object) -> list[str]:
    return ["--speculative-config", json.dumps(config)]


@contextmanager
def started(case: Case, flags: Mapping[str, list[str]]) -> Iterator[Servers]:
    """A server for each entry, whose name begins with that of its engine."""
    with ExitStack() as stack:
        servers = {}
        for name, own in flags.items():
            server = stack.enter_context(closing(Server(name.split(",")[0], case, own)))
            with server.turn():
                server.wait_until_ready()
                server.request("/v1/completions", prompt=list(range(300, 316)), max_tokens=4)
            servers[name] = server
        yield servers


def in_turns(servers: Servers, rounds: list[Seconds]) -> dict[str, list[float]]:
    """Each server's time in each round, with a different server first each time."""
    names = list(servers)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number, seconds in enumerate(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            with servers[name].turn():
                times[name].append(seconds(servers[name]))
    return times


def answering(jumar: Server, question: str) -> Seconds:
    """Times a greedy answer from its first token. One that ends early is an error."""
    with jumar.turn():
        messages = [{"role": "user", "content": question}]
        prompt = Client(jumar.port).ask("/tokenize", {"messages": messages})["tokens"]

    def seconds(server: Server) -> float:
        fields = {"prompt": prompt, "max_tokens": TOKENS, "ignore_eos": False}
        timing = server.request("/v1/completions", **fields)
        return timing.done - timing.chunks[0]

    return seconds


def babbling(streams: int, tokens: int, seed: int, server: Server) -> float:
    prompts = [[300 + seed, 400 + stream] for stream in range(streams)]
    began = time.perf_counter()
    complete(server.port, UNGUESSABLE | {"prompt": prompts, "max_tokens": tokens, "seed": seed})
    return time.perf_counter() - began


def guesses(jumar: Server) -> list[int]:
    """How many have been checked so far, and how many of those were right."""
    port = int(jumar.command[jumar.command.index("--metrics-port") + 1])
    with jumar.turn():
        metrics = Client(port).call("/metrics").body.decode()
    counts = [
        f"vllm:spec_decode_num_{kind}_tokens_total.* (\\d+)" for kind in ("draft", "accepted")
    ]
    return [int(re.findall(count, metrics)[0]) for count in counts]


def versus_plain(title: str, servers: Servers, name: str, rounds: list[Seconds]) -> float:
    before = guesses(servers[name])
    plain, own = in_turns({it: servers[it] for it in ("jumar", name)}, rounds).values()
    ratio = statistics.median(a / b for a, b in zip(plain, own, strict=True))
    tried, right = (now - then for now, then in zip(guesses(servers[name]), before, strict=True))
    print(f"{title}: {ratio:.3f}x, with {right} of {tried} guesses right", flush=True)
    return ratio


def draft_model(model: str, precision: int, draft_bits: int) -> bool:
    """The 135M drafts. llama.cpp runs as it comes, and with longer drafts that stop when unsure."""
    ours = guessing(model=str(model_file("135m", "hf")), quantization=f"w{draft_bits}a8")
    theirs = [
        "--spec-type",
        "draft-simple",
        "-md",
        str(model_file("135m", f"q{draft_bits}_0.gguf")),
    ]
    longer = ["--spec-draft-n-max", "7", "--spec-draft-p-min", "0.5"]
    flags = {
        "jumar": [],
        "jumar, by default": guessing(method="auto"),
        "jumar, drafted": ours,
        "llama.cpp, drafted": theirs,
        "llama.cpp, longer drafts": [*theirs, *longer],
    }
    passed = True
    with started(Case(model, precision, "decode", context=512, sequences=1), flags) as servers:
        for kind, questions in PROMPTS.items():
            times = in_turns(servers, [answering(servers["jumar"], it) for it in questions])
            speeds = {name: (TOKENS - 1) / statistics.mean(it) for name, it in times.items()}
            for name, speed in speeds.items():
                print(f"{kind}, {name:24} {speed:6.1f} tok/s {speed / speeds['jumar']:5.2f}x")
            peers = [speed for name, speed in speeds.items() if name.startswith("llama.cpp")]
            passed &= speeds["jumar, drafted"] >= max(LEAST_GAIN * speeds["jumar"], *peers)
        rounds: list[Seconds] = [partial(babbling, 1, 2 * TOKENS, 0)]
        kept = versus_plain("unguessable, drafted", servers, "jumar, drafted", rounds)
    return passed and kept >= LEAST_KEPT


def lookup(precision: int, rounds: int) -> bool:
    """The default, on the 135M, where a step is short and the engine's own work shows most."""
    name, room = "jumar, by default", ["--max-num-seqs", "192"]
    flags = {"jumar": room, name: [*room, *guessing(method="auto")]}
    with started(Case("135m", precision, "serve", context=512, sequences=192), flags) as servers:
        quoting = answering(servers["jumar"], f"Repeat this passage word for word.\n\n{PASSAGE}")
        versus_plain("135M, quoting", servers, name, [quoting] * 3)
        one: list[Seconds] = [partial(babbling, 1, TOKENS, seed) for seed in range(3 * rounds)]
        many: list[Seconds] = [partial(babbling, 192, 32, seed) for seed in range(rounds)]
        kept = [
            versus_plain("135M, unguessable, 1 stream", servers, name, one),
            versus_plain("135M, unguessable, 192 streams", servers, name, many),
        ]
    return min(kept) >= LEAST_KEPT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("draft", "lookup"))
    parser.add_argument("--model", default="1.7b", help="the one that the 135M drafts for")
    parser.add_argument("--precision", type=int, choices=(16, 8), default=16)
    parser.add_argument("--draft-bits", type=int, choices=(8, 4), default=8)
    parser.add_argument("--rounds", type=int, default=5, help="of lookup's cost at 192 streams")
    args = parser.parse_args()
    unwind_on_signals()
    passed = args.only == "lookup" or draft_model(args.model, args.precision, args.draft_bits)
    passed &= args.only == "draft" or lookup(args.precision, args.rounds)
    print(f"wanted: drafted {LEAST_GAIN}x and above llama.cpp, unguessable {LEAST_KEPT}x")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
