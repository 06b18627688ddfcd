"""The results so far, as a page of Markdown."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tools.kit.steps import ENGINES, STREAMS, THREAD_COUNTS, Setup, Step


@dataclass(frozen=True)
class Result:
    passed: bool
    seconds: float
    last_line: str
    made_from: str  # What it ran. If that has changed, the step is run again.


def table(heading: list[str], rows: Iterable[Iterable[object]]) -> str:
    def cell(value: object) -> str:
        text = f"{value:,.2f}" if isinstance(value, float) else "" if value is None else str(value)
        return text.replace("|", "\\|")

    lines = [heading, ["---"] * len(heading), *rows]
    return "".join(f"| {' | '.join(map(cell, line))} |\n" for line in lines)


def ratio(one: float | None, other: float | None) -> float | None:
    return one / other if one and other else None


def page(setup: Setup, machine: str, steps: list[Step], results: Mapping[str, Result]) -> str:
    def figure(name: str, key: str) -> float | None:
        result = results.get(name)
        return json.loads(result.last_line)[key] if result and result.passed else None

    def engines(streams: int) -> list[object]:
        speeds = [figure(f"{engine}-{streams}", "tok_s") for engine in ENGINES]
        waits = [figure(f"{engine}-{streams}", "ttft_ms") for engine in ENGINES]
        return [streams, *speeds, ratio(*speeds), *waits]

    def scaling(threads: int) -> list[object]:
        row: list[object] = [threads]
        for key in ("prefill_tok_s", "tok_s"):
            speed = figure(f"threads-{threads}", key)
            row += [speed, ratio(speed, figure("threads-1", key))]
        return row

    def outcome(step: Step) -> list[object]:
        if not (result := results.get(step.name)):
            return [step.name, "not finished", None, None]
        said = None if result.passed and step.is_timed else result.last_line[:200]
        return [step.name, "passed" if result.passed else "FAILED", round(result.seconds), said]

    waits = [f"{engine}, first token in ms" for engine in ENGINES]
    return "\n".join(
        [
            f"# jumar on {setup.device}\n\n{machine}\n",
            f"## The {setup.large} model, in tokens a second\n",
            table(["Streams", *ENGINES, "Ratio", *waits], map(engines, STREAMS)),
            f"## The {setup.small} model on the CPU, in tokens a second\n",
            table(
                ["Threads", "Prefill", "To one thread", "Decode", "To one thread"],
                map(scaling, THREAD_COUNTS),
            ),
            "## Steps\n",
            table(["Step", "Outcome", "Seconds", "Last line"], map(outcome, steps)),
        ]
    )
