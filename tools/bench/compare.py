"""Run jumar ($JUMAR) and its peers side by side. See README.md."""

import argparse
import json
import math
import os
import random
import signal
import statistics
import sys
import time
from contextlib import ExitStack, closing
from typing import Any

from .client import BenchError
from .engines import PEERS, THREADS, Case, Server, default_peers
from .layout import MODELS
from .roofline import best_possible, measure_limits, memory_speed
from .workloads import WORKLOADS, Figures, Workload, warm_up

METRICS = ("tok_s", "ttft_ms", "p99_gap_ms", "start_s", "peak_rss_mib")


def sample(work: Workload, server: Server, seed: int) -> tuple[Figures, float]:
    """One engine's figures for one round, and the seconds it took."""
    foreign, began = server.foreign_cpu_seconds(), time.perf_counter()
    figures = work.run(work, server, random.Random(seed))
    took = time.perf_counter() - began
    figures["peak_rss_mib"] = server.peak_rss_mib()
    if took > 0.5:  # the kernel's counters are coarse
        noise = (server.foreign_cpu_seconds() - foreign) / took / THREADS
        if noise > 0.05:
            print(
                f"warning: other work took {noise:.0%} of the CPUs from {server.name}",
                file=sys.stderr,
            )
    return figures, took


def measure(case: Case, names: list[str], rounds: int, seconds: float) -> dict[str, list[Figures]]:
    """Interleaved rounds: the same fresh input for everyone, a different engine first each time."""
    work = WORKLOADS[case.workload]
    deadline = time.perf_counter() + seconds
    samples: dict[str, list[Figures]] = {name: [] for name in names}
    servers: dict[str, Server] = {}
    with ExitStack() as stack:
        for number in range(rounds):
            spent, read_gbs = 0.0, memory_speed()
            for name in names[number % len(names) :] + names[: number % len(names)]:
                fresh = name not in servers
                if fresh:
                    servers[name] = stack.enter_context(closing(Server(name, case)))
                server = servers[name]
                with server.turn():
                    if fresh:
                        server.wait_until_ready()
                        warm_up(work, server)
                    figures, took = sample(work, server, number)
                samples[name].append(figures | {"read_gbs": read_gbs})
                spent += figures.get("start_s", took)
                if case.workload == "start":
                    stack.close()
                    servers.clear()
            if time.perf_counter() + spent > deadline:
                break
    return samples


def advantage(metric: str, ours: float, theirs: float) -> float:
    """Above 1 when `ours` is better."""
    return ours / theirs if metric == "tok_s" else theirs / ours


def summarize(
    case: Case, samples: dict[str, list[Figures]], metric: str, limit: float | None
) -> dict[str, Any]:
    medians = {
        name: {key: statistics.median(row[key] for row in rows) for key in rows[0]}
        for name, rows in samples.items()
    }
    if any(metric not in figures for figures in medians.values()):
        raise BenchError(f"{case.workload} has no {metric}")
    score = {name: figures[metric] for name, figures in medians.items()}
    best = max(score.keys() & PEERS.keys(), key=lambda name: advantage(metric, score[name], 1))
    return {
        "model": case.model,
        "precision": case.precision,
        "workload": case.workload,
        "metric": metric,
        "limit": limit,
        "best_peer": best,
        "ratio": advantage(metric, score["jumar"], score[best]) if "jumar" in score else None,
        "share_of_limit": {name: advantage(metric, score[name], limit) for name in score if limit},
        "medians": medians,
        "samples": samples,
    }


def show(result: dict[str, Any]) -> None:
    metric, limit = result["metric"], result["limit"]
    title = "{model} {precision}-bit {workload}".format_map(result)
    print(f"\n{title}: {metric}" + (f", limit {limit:.1f}" if limit else ""))
    for name, figures in result["medians"].items():
        values = [row[metric] for row in result["samples"][name]]
        spread = f"({min(values):.2f}..{max(values):.2f}, n={len(values)})"
        share = f"{result['share_of_limit'][name]:4.0%} of limit" if limit else ""
        rest = "  ".join(f"{key} {value:.0f}" for key, value in figures.items() if key != metric)
        print(f"  {name:10} {figures[metric]:9.2f} {spread:26} {share}  {rest}")
    ratio = f", jumar is at {result['ratio']:.3f}x" if result["ratio"] else ""
    print(f"  best peer: {result['best_peer']}{ratio}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", nargs="+", choices=MODELS, default=MODELS)
    add("--precision", nargs="+", type=int, choices=(16, 8, 4), default=(16, 8))
    add("--workload", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--peers", type=lambda text: text.split(","), help=",".join(PEERS))
    add("--metric", choices=METRICS, help="compare this figure instead of the workload's own")
    add("--rounds", type=int, default=5, help="at most this many rounds per case (default 5)")
    add("--seconds", type=float, default=35, help="begin no round that ends later (default 35)")
    add("--min-ratio", type=float, metavar="X", help="exit 1 if any ratio is below X")
    add("--json", action="store_true", help="print one JSON document instead of tables")
    args = parser.parse_args()
    if unknown := set(args.peers or ()) - PEERS.keys():
        parser.error(f"unknown peers: {', '.join(sorted(unknown))}")
    if args.min_ratio is not None and not os.environ.get("JUMAR"):
        parser.error("--min-ratio needs JUMAR, the path of the jumar binary")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def main() -> int:
    args = parse_arguments()
    ours = ["jumar"] if os.environ.get("JUMAR") else []
    ours += ["earlier"] if ours and os.environ.get("JUMAR_EARLIER") else []
    cases = [
        Case(model, precision, name, work.context, work.requests)
        for model in args.model
        for precision in args.precision
        for name, work in WORKLOADS.items()
        if name in args.workload and model in work.models and (model, precision) != ("vlm", 4)
    ]
    if not cases:
        raise BenchError("no workload matches these filters")
    limits = measure_limits()
    if not args.json:
        print("limits:", json.dumps(limits))

    results = []
    for case in cases:
        work = WORKLOADS[case.workload]
        names = ours + list(dict.fromkeys(args.peers or default_peers(case)))
        metric = args.metric or work.metric
        samples = measure(case, names, args.rounds, args.seconds)
        limit = None
        if metric == work.metric:
            now = {"read_gbs": statistics.median(row["read_gbs"] for row in samples[names[0]])}
            limit = best_possible(case.model, case.precision, work, limits | now)
        results.append(summarize(case, samples, metric, limit))
        if not args.json:
            show(results[-1])

    worst = min(result["ratio"] for result in results) if ours else None
    if args.json:
        print(json.dumps({"limits": limits, "results": results, "min_ratio": worst}))
    if args.min_ratio is None or worst is None:
        return 0
    print(f"{math.floor(worst * 1000) / 1000:.3f}")
    return int(worst < args.min_ratio)


if __name__ == "__main__":
    # Unwind, so that no frozen engine is left behind.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        sys.exit(main())
    except (BenchError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
