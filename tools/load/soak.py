"""Keeps a server overloaded, and checks that it loses no request, no block and no memory."""

import argparse
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from random import Random
from threading import Event

from tools.load import traffic
from tools.parity.compare import Json
from tools.server import MIB, Server, ServerError, serve, split_flags, unwind_on_signals

_QUESTIONS = 400
_CLIENTS = 24
_MOST_TURNS = 50_000
"""Of one client."""
_MOST_LOSSES = 5
"""After which a client gives up."""
_CACHE_TOKENS = 2 * traffic.CONTEXT
_SETTLE_SECONDS = 10
_FLAGS = [
    *("--max-model-len", str(traffic.CONTEXT)),
    # Fewer places than clients, so that some requests are shed.
    *("--max-num-seqs", "12", "--max-waiting-requests", "8"),
]
_RISE_SHARE, _RISE_BYTES = 0.03, 2 * MIB
"""What RSS may gain between the second and the last third of the run: the larger of the two."""

Known = list[tuple[traffic.Question, Json]]


@dataclass
class Tally:
    done: Counter[str] = field(default_factory=Counter)
    losses: list[str] = field(default_factory=list)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Serve flags may follow `--`.")
    parser.add_argument("--model", default="fixtures/models/qwen2_5_vl/model")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    own, flags = split_flags(sys.argv[1:])
    args = parser.parse_args(own)
    unwind_on_signals()

    # The right answers come from another process, which has room and one request at a time.
    rng = Random(args.seed)
    with serve(args.model, [*_FLAGS, *flags, "--no-enable-prefix-caching"]) as server:
        questions = [traffic.question(rng, rng.choice(traffic.KINDS)) for _ in range(_QUESTIONS)]
        known = [(asked, traffic.answer(server, asked, stream=False)) for asked in questions]
        cache_bytes = (
            _CACHE_TOKENS * server.plan["kv_cache_bytes"] // server.plan["kv_cache_tokens"]
        )

    with serve(args.model, [*_FLAGS, *flags, f"--kv-cache-memory-bytes={cache_bytes}"]) as server:
        tally, resident = _overload(server, known, args.seconds, rng)
        problems = _judge_requests(server, tally) + _judge_memory(server, resident)
    print(*(f"FAILED: {problem}" for problem in problems) if problems else ["passed"], sep="\n")
    return 1 if problems else 0


def _overload(server: Server, known: Known, seconds: float, rng: Random) -> tuple[Tally, list[int]]:
    """What the clients saw, and the server's RSS at each second."""
    stop, resident = Event(), []
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(_CLIENTS) as pool:
        seeds = [Random(rng.getrandbits(64)) for _ in range(_CLIENTS)]
        clients = [pool.submit(_client, server, known, seed, stop) for seed in seeds]
        try:
            while True:
                busy = wait(clients, timeout=1).not_done
                resident.append(server.resident_bytes())
                if not busy or time.monotonic() > deadline:
                    break
        finally:
            stop.set()
    total = Tally()
    for client in clients:
        total.done += client.result().done
        total.losses += client.result().losses
    return total, resident


def _client(server: Server, known: Known, rng: Random, stop: Event) -> Tally:
    tally = Tally()
    for _ in range(_MOST_TURNS):
        if stop.is_set() or len(tally.losses) == _MOST_LOSSES:
            break
        try:
            tally.done[_take_turn(server, known, rng)] += 1
        except Exception as error:  # A reply of any wrong shape is a loss, not the tool's crash.
            tally.losses.append(repr(error))
    return tally


def _take_turn(server: Server, known: Known, rng: Random) -> str:
    """Does one thing, and says what it was."""
    draw = rng.random()
    if draw < 0.1:
        traffic.ask_wrongly(server, rng)
        return "refused as expected"
    if draw < 0.3:
        stage = rng.choice(traffic.STAGES)
        traffic.leave(server, rng, stage)
        return f"left: {stage}"
    asked, alone = rng.choice(known)
    stream = asked.kind != "prompt_logprobs" and rng.random() < 0.5
    name = asked.kind + (", streamed" if stream else "")
    got = traffic.answer(server, asked, stream)
    if changed := [key for key in alone | got if got.get(key) != alone.get(key)]:
        raise traffic.Lost(f"{name}: {changed} differ from the answer alone")
    return f"answered: {name}"


def _judge_requests(server: Server, tally: Tally) -> list[str]:
    deadline = time.monotonic() + _SETTLE_SECONDS
    while (held := _still_held(server.metrics())) and time.monotonic() < deadline:
        time.sleep(0.1)
    metrics, log = server.metrics(), server.log.read_text()
    # A soak in which these never happened has not tested them.
    strains = {
        "preemptions": int(metrics["num_preemptions_total"]),
        "shed with 429": log.count("status=429"),
        "cancelled": log.count("outcome=cancelled"),
        "prompt tokens from the prefix cache": int(metrics["npu_radix_match_hit_num"]),
    }
    for name, count in [*sorted(tally.done.items()), *strains.items(), ("lost", len(tally.losses))]:
        print(f"{count:>10,}  {name}")
    # The log also has the requests whose clients did not stay to see them fail.
    faults = [line for line in log.splitlines() if "outcome=failed" in line or "panicked" in line]
    return [
        *(f"{count} x {loss}" for loss, count in Counter(tally.losses).items()),
        *(f"at the end, {name} is {value}" for name, value in held.items()),
        *(f"the load caused no {name}" for name, count in strains.items() if not count),
        *(f"the server logged: {line}" for line in faults[:_MOST_LOSSES]),
    ]


def _still_held(metrics: dict[str, float]) -> dict[str, float]:
    gauges = ("num_requests_running", "num_requests_waiting", "npu_cache_usage_perc")
    held = {name: metrics[name] for name in gauges}
    ended = metrics["request_success_total"] + metrics["request_failed_total"]
    held["requests received less those ended"] = metrics["request_received_total"] - ended
    return {name: value for name, value in held.items() if value}


def _judge_memory(server: Server, resident: list[int]) -> list[str]:
    count, peak, planned = len(resident), server.peak_bytes(), server.plan["total_bytes"]
    thirds = [
        statistics.median(resident[i * count // 3 : (i + 1) * count // 3 + 1]) for i in range(3)
    ]
    print(
        "median RSS by thirds of the run:",
        ", ".join(f"{third / MIB:.1f}" for third in thirds),
        "MiB",
    )
    print(f"peak RSS {peak / MIB:.1f} MiB, of {planned / MIB:.1f} MiB planned")
    problems = []
    if thirds[2] - thirds[1] > max(_RISE_SHARE * thirds[1], _RISE_BYTES):
        problems.append("RSS is still rising")
    if peak > planned:
        problems.append("RSS passed the plan")
    return problems


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ServerError, traffic.Lost, OSError) as error:
        sys.exit(f"FAILED: {error}")
