"""Measures what splitting a model over two ranks costs: in decoding, memory and collectives."""

import argparse
import contextlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tools.server import Server, ServerError, jumar, start, unwind_on_signals

MPIEXEC = [shutil.which("mpiexec.mpich") or "mpiexec", "-n", "2"]
WHOLE = "one rank of two threads"
THREADS = "two ranks of one thread"
# For each: what goes before `jumar serve`, and what after.
SETUPS: dict[str, tuple[list[str], list[str]]] = {
    WHOLE: ([], ["--threads", "2"]),
    THREADS: ([], ["--threads", "2", "--tensor-parallel-size", "2"]),
    "two processes of one thread": (MPIEXEC, ["--threads", "1"]),
}
GOAL = 0.85


def decode_speed(server: Server, tokens: int, seed: int) -> float:
    """Tokens per second after the first."""
    prompt = [100 + 37 * seed + at for at in range(16)]
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    chunks = server.stream("/v1/completions", body | {"logprobs": 0})
    times = [time.perf_counter() for _ in chunks]
    return (tokens - 1) / (times[-1] - times[0])


def peaks_mib(pid: int) -> list[int]:
    """The peak RSS of each rank at or below `pid`. Only ranks have no children."""
    if children := Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        return [peak for child in children for peak in peaks_mib(int(child))]
    peaks = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return [int(peak) >> 10 for peak in peaks]


def decoding(model: str, flags: list[str], rounds: int, tokens: int) -> float:
    """Prints the speed of each setup, and returns that of two thread ranks against one rank."""
    speeds: dict[str, list[float]] = {name: [] for name in SETUPS}
    with contextlib.ExitStack() as stack:
        common = [*jumar(), "serve", model, "--max-model-len", "1024", *flags]
        servers = {
            name: stack.enter_context(start([*before, *common, *after]))
            for name, (before, after) in SETUPS.items()
        }
        for server in servers.values():
            decode_speed(server, 4, 0)
        # They take turns, because a shared machine drifts.
        for seed in range(1, rounds + 1):
            for name, server in servers.items():
                speeds[name].append(decode_speed(server, tokens, seed))
        peaks = {name: peaks_mib(server.pid) for name, server in servers.items()}

    def ratio(name: str) -> float:
        return statistics.median(a / b for a, b in zip(speeds[name], speeds[WHOLE], strict=True))

    print("| Decoding | Tokens/s | Range | Of one rank | Peak RSS, MiB |\n" + "| --- " * 5 + "|")
    for name, found in speeds.items():
        median, memory = statistics.median(found), " and ".join(map(str, peaks[name]))
        spread = f"{min(found):.1f} to {max(found):.1f}"
        print(f"| {name} | {median:.1f} | {spread} | {ratio(name):.0%} | {memory} |")
    return ratio(THREADS)


def certificates(folder: Path) -> list[Path]:
    """Makes a file with a certificate and its key, and one with the CA that signed it."""
    own, key, ca, ca_key = (folder / name for name in ["own.pem", "own.key", "ca.pem", "ca.key"])
    issue = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes"]
    signed = ["-CA", str(ca), "-CAkey", str(ca_key), "-addext", "basicConstraints=CA:FALSE"]
    for out, secret, more in [(ca, ca_key, []), (own, key, signed)]:
        files = ["-subj", f"/CN={out.stem}", "-out", str(out), "-keyout", str(secret)]
        subprocess.run([*issue, *files, *more], check=True, capture_output=True)
    own.write_text(own.read_text() + key.read_text())
    return [own, ca]


def collectives(folder: Path) -> None:
    program = str(Path(jumar()[-1]).parent / "examples/collective")
    commands = {
        "Threads": [program],
        "Processes, on loopback": [*MPIEXEC, program],
        "The same under TLS": [*MPIEXEC, program, *map(str, certificates(folder))],
    }
    for index, (name, command) in enumerate(commands.items()):
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
        rows = re.findall(r"^(\d+) ([\d.]+)$", printed.stdout, re.M)
        if index == 0:
            sizes = " | ".join(f"{int(size):,} B" for size, _ in rows)
            print(f"| All-reduce, µs | {sizes} |\n" + "| --- " * (len(rows) + 1) + "|")
        print(f"| {name} | {' | '.join(micros for _, micros in rows)} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model's folder")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=32, help="decoded in each round")
    parser.add_argument("flags", nargs="*", help="further flags for serve, after --")
    args = parser.parse_args()
    unwind_on_signals()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    try:
        with tempfile.TemporaryDirectory() as folder:
            collectives(Path(folder))
        print()
        ratio = decoding(args.model, args.flags, args.rounds, args.tokens)
    except (ServerError, OSError, subprocess.CalledProcessError) as error:
        print(error, file=sys.stderr)
        return 2
    print(f"\n{THREADS}: {ratio:.0%} of {WHOLE}; the goal is {GOAL:.0%}")
    return int(ratio < GOAL)


if __name__ == "__main__":
    sys.exit(main())
