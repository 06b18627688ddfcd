"""Prints the results of `compare.py --json` as a Markdown table, and draws them as an SVG."""

import argparse
import json
from pathlib import Path
from typing import Any

Result = dict[str, Any]

MODELS = {"135m": "135M", "1.5b": "1.5B", "hybrid": "Hybrid 2B", "moe": "MoE", "vlm": "SmolVLM"}
WORKLOADS = {
    "prefill": "prefill",
    "decode": "decode",
    "long": "decode after 4,096",
    "serve": "16 at once",
    "agents": "16 behind one prompt",
    "image": "picture",
}
COLOURS = {16: "#4c8fd6", 8: "#e0873a", 4: "#57ab5a"}
INK = "#7d8590"  # Legible on a light page and on a dark one.
LEFT, TOP, UNIT, BAR, ROW = 200, 58, 100, 12, 46


def title(result: Result) -> str:
    return f"{MODELS[result['model']]}, {WORKLOADS[result['workload']]}"


def table(results: list[Result]) -> str:
    lines = [
        "| Case | Bits | jumar | llama.cpp | OpenVINO | To the best peer | Of the limit | Rounds |",
        "| --- " * 8 + "|",
    ]
    for result in results:
        medians, metric = result["medians"], result["metric"]
        share = result["share_of_limit"].get("jumar")
        engines = ("jumar", "llama.cpp", "openvino")
        cells = [title(result), result["precision"]]
        cells += [figure(medians[name][metric]) if name in medians else "" for name in engines]
        cells += [f"{result['ratio']:.2f}x", f"{share:.0%}" if share else ""]
        lines.append(f"| {' | '.join(map(str, [*cells, len(result['samples']['jumar'])]))} |")
    return "\n".join(lines)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def bar(x: float, y: float, width: float, bits: int) -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR}"'
    return f'<rect {place} rx="2" fill="{COLOURS[bits]}"/>'


def chart(results: list[Result]) -> str:
    rows = list(dict.fromkeys(map(title, results)))
    width = max(640, round(LEFT + UNIT * max(result["ratio"] for result in results) + 50))
    bottom = TOP + ROW * len(rows)
    parts = [text(0, 16, "jumar's speed, as a ratio to the faster of llama.cpp and OpenVINO")]
    for x, bits, name in ((LEFT, 16, "16 bits"), (LEFT + 90, 8, "W8A8"), (LEFT + 180, 4, "W4A8")):
        parts += [bar(x, 30, BAR, bits), text(x + BAR + 6, 41, name)]
    parts += [text(LEFT - 10, TOP + ROW * i + BAR + 11, row, "end") for i, row in enumerate(rows)]
    for result in results:
        y = (
            TOP
            + ROW * rows.index(title(result))
            + (BAR + 1) * [*COLOURS].index(result["precision"])
        )
        length = UNIT * result["ratio"]
        parts += [bar(LEFT, y, length, result["precision"])]
        parts += [text(LEFT + max(length, UNIT) + 6, y + BAR - 2, f"{result['ratio']:.2f}")]
    parts += [
        f'<path d="M{LEFT + UNIT} {TOP - 6}V{bottom}" stroke="{INK}" stroke-dasharray="3"/>',
        text(LEFT + UNIT, bottom + 14, "the best peer", "middle"),
    ]
    size = f'width="{width}" height="{bottom + 20}"'
    style = f'font-family="sans-serif" font-size="13" fill="{INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="files from compare.py --json")
    parser.add_argument("--svg", type=Path, required=True, help="where to write the chart")
    args = parser.parse_args()
    results = [r for path in args.results for r in json.loads(path.read_text())["results"]]
    results = [result for result in results if result["workload"] in WORKLOADS]
    results.sort(
        key=lambda r: ([*MODELS].index(r["model"]), [*WORKLOADS].index(r["workload"])),
    )
    print(table(results))
    args.svg.write_text(chart(results) + "\n")


if __name__ == "__main__":
    main()
