"""Builds ggml and llama.cpp, checks jumar on the card, and times both. Run it again to resume."""

import argparse
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path

from tools.bench.engines import THREADS
from tools.bench.layout import ROOT
from tools.kit.report import Result, page
from tools.kit.steps import CARD, REHEARSAL, Setup, Step, all_steps
from tools.server import MIB, Process, unwind_on_signals

LOGS = ROOT / "logs"
STATE = ROOT / "results.json"
# Each takes the card's memory and a core or two, beside a build that has all the cores.
MOST_AT_ONCE = max(2, min(THREADS // 2, 6))


def describe_machine() -> str:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
    card = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    cards = subprocess.getoutput(" ".join(card)).splitlines() if shutil.which(card[0]) else []
    return "; ".join([*cpu, f"{THREADS} cores", *cards])


def end(processes: list[Process]) -> None:
    """They are asked first, so that they stop the servers that they started."""
    for process in processes:
        process.signal_group(signal.SIGTERM)
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.process.wait(12)
        process.signal_group(signal.SIGKILL)


class Run:
    def __init__(self, setup: Setup, out: Path) -> None:
        self.setup, self.out, self.steps = setup, out, all_steps(setup)
        self.machine = describe_machine()
        self.binary = hashlib.sha256((ROOT / "jumar").read_bytes()).hexdigest()
        self.running: dict[str, tuple[Step, Process, float]] = {}
        stored = json.loads(STATE.read_text()) if STATE.exists() else {}
        self.results = {
            step.name: Result(**stored[step.name])
            for step in self.steps
            if stored.get(step.name, {}).get("made_from") == self.made_from(step)
        }

    def made_from(self, step: Step) -> str:
        return " ".join([*map(str, step.command), *[self.binary] * step.runs_jumar])

    def has_passed(self, name: str) -> bool:
        return name in self.results and self.results[name].passed

    def pending(self, patterns: list[str]) -> list[Step]:
        """Those named, even if they have passed, or else all; and whatever they still need."""
        named = {it.name for it in self.steps if any(fnmatch(it.name, name) for name in patterns)}
        wanted = set(named) if patterns else {step.name for step in self.steps}
        for step in reversed(self.steps):
            wanted.update(step.after if step.name in wanted else ())
        wanted = named | {name for name in wanted if not self.has_passed(name)}
        self.results = {name: it for name, it in self.results.items() if name not in wanted}
        return [step for step in self.steps if step.name in wanted]

    def may_start(self, step: Step) -> bool:
        others = [other for other, _, _ in self.running.values()]
        most = 1 if any(it.is_timed for it in [step, *others]) else MOST_AT_ONCE
        return len(others) < most and all(map(self.has_passed, step.after))

    def work(self, pending: list[Step], deadline: float) -> None:
        while time.monotonic() < deadline:
            for step in list(pending):
                if self.may_start(step):
                    pending.remove(step)
                    process = Process(step.command, LOGS / f"{step.name}.log")
                    self.running[step.name] = (step, process, time.monotonic())
            if not self.running:
                return
            time.sleep(0.2)
            for step, process, began in list(self.running.values()):
                if time.monotonic() - began > step.seconds * self.setup.patience:
                    end([process])
                if (status := process.process.poll()) is not None:
                    del self.running[step.name]
                    took, said = time.monotonic() - began, process.last_lines().split("\n")[-1]
                    self.results[step.name] = Result(status == 0, took, said, self.made_from(step))
                    print(f"{'FAILED' if status else 'passed'} {step.name} in {took:.0f} s: {said}")
                    self.save()

    def save(self) -> None:
        state = json.dumps({name: asdict(it) for name, it in self.results.items()}, indent=1)
        STATE.with_suffix(".new").write_text(state)
        STATE.with_suffix(".new").replace(STATE)
        (self.out / "results.json").write_text(state)
        (self.out / "report.md").write_text(
            page(self.setup, self.machine, self.steps, self.results)
        )
        with (self.out / "log.txt").open("wb") as log:
            for step in self.steps:
                if (file := LOGS / f"{step.name}.log").exists():
                    log.write(f"\n== {step.name}\n".encode() + file.read_bytes()[-MIB // 4 :])


def main() -> int:
    parser = argparse.ArgumentParser(prog="jumar-kit.pyz", description=__doc__)
    parser.add_argument("steps", nargs="*", help="run only these, such as doctor or 'parity-*'")
    parser.add_argument("--out", type=Path, default="jumar-kit-results", help="the results' folder")
    parser.add_argument("--seconds", type=float, default=570, help="stop then (default 570)")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with a tiny model")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    tools = ["cmake", "ninja", "c++", *["nvcc"] * (not args.rehearse)]
    if missing := [name for name in tools if not shutil.which(name)]:
        parser.error(f"it needs {', '.join(missing)} on PATH")
    run = Run(REHEARSAL if args.rehearse else CARD, args.out.resolve())
    names = [step.name for step in run.steps]
    if unknown := [it for it in args.steps if not any(fnmatch(name, it) for name in names)]:
        parser.error(f"there is no step {unknown[0]}; these are: {', '.join(names)}")

    for folder in (run.out, LOGS):
        folder.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    unwind_on_signals()
    pending = run.pending(args.steps)
    for family in (step.name[4:] for step in pending if step.name.startswith("set-")):
        shutil.rmtree(ROOT / "sets" / family, ignore_errors=True)  # It may be half made.
    wanted = [step.name for step in pending]
    try:
        run.work(pending, deadline)
    finally:
        end([process for _, process, _ in run.running.values()])
        run.save()
    print("\n" + (run.out / "report.md").read_text())
    return int(not all(map(run.has_passed, wanted)))


if __name__ == "__main__":
    sys.exit(main())
