"""Runs MindIE's own benchmark client against each route that it knows. No request may fail."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.server import serve

# AISBench's class for each route, and what it needs besides the address.
_ROUTES: dict[str, tuple[str, dict[str, object]]] = {
    "chat": ("VLLMCustomAPIChat", {"stream": False}),
    "chat-stream": ("VLLMCustomAPIChat", {"stream": True}),
    "completions": ("VLLMCustomAPI", {"stream": False}),
    "completions-stream": ("VLLMCustomAPI", {"stream": True}),
    "tgi": ("TGICustomAPI", {"stream": False}),
    "tgi-stream": ("TGICustomAPI", {"stream": True}),
    "triton": ("TritonCustomAPI", {"stream": False}),
    "triton-stream": ("TritonCustomAPI", {"stream": True}),
    "native-stream": ("MindieStreamApi", {}),
}


def _uniform(least: int, most: int) -> dict[str, object]:
    return {"Method": "uniform", "Params": {"MinValue": least, "MaxValue": most}}


def _config(model: Path, port: int, requests: int) -> str:
    """A config for AISBench. With no model name in it, the client asks `/v1/models`."""
    package = "ais_bench.benchmark"
    shared = {
        "attr": "service",
        "path": str(model),
        "host_ip": "127.0.0.1",
        "host_port": port,
        "request_rate": 0,
        "batch_size": 4,
        "max_out_len": 32,
        # This counts tries, so a failure is not covered up by a second one.
        "retry": 1,
        "generation_kwargs": {"temperature": 0.01, "ignore_eos": True},
    }
    models = [
        {"type": f"{package}.models.{kind}", "abbr": route, **shared, **own}
        for route, (kind, own) in _ROUTES.items()
    ]
    sizes = {"Input": _uniform(4, 40), "Output": _uniform(8, 32)}
    dataset = {
        "type": f"{package}.datasets.SyntheticDataset",
        "abbr": "synthetic",
        "config": {"Type": "string", "RequestCount": requests, "StringConfig": sizes},
        "reader_cfg": {"input_columns": ["question", "max_out_len"], "output_column": "answer"},
        "infer_cfg": {
            "prompt_template": {
                "type": f"{package}.openicl.icl_prompt_template.PromptTemplate",
                "template": "{question}",
            },
            "retriever": {"type": f"{package}.openicl.icl_retriever.ZeroRetriever"},
            "inferencer": {"type": f"{package}.openicl.icl_inferencer.GenInferencer"},
        },
    }
    summarizer = {
        "type": f"{package}.summarizers.DefaultPerfSummarizer",
        "attr": "performance",
        "calculator": {
            "type": f"{package}.calculators.DefaultPerfMetricCalculator",
            "stats_list": ["Average"],
        },
    }
    return f"models = {models!r}\ndatasets = {[dataset]!r}\nsummarizer = {summarizer!r}\n"


def _counts(folder: Path, route: str) -> tuple[int, int]:
    """The requests that AISBench saw succeed and fail."""
    for report in folder.glob(f"*/performances/{route}/synthetic.json"):
        figures = json.loads(report.read_text())
        return int(figures["Success Requests"]["total"]), int(figures["Failed Requests"]["total"])
    return 0, 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=Path("fixtures/models/llama/model"))
    parser.add_argument("--dialect", choices=["mindie", "openai"], default="mindie")
    parser.add_argument("--requests", type=int, default=20, help="for each route")
    args = parser.parse_args()

    flags = ["--dialect", args.dialect, "--served-model-name", "bench", "--threads", "1"]
    with serve(str(args.model), flags) as server, tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "jumar.py").write_text(_config(args.model.resolve(), server.port, args.requests))
        client = Path(sys.executable).with_name("ais_bench")
        run = subprocess.run(
            [client, "jumar.py", "--mode", "perf", "--work-dir", "out", "--debug"],
            cwd=folder,
            env={**os.environ, "HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        counts = {route: _counts(folder / "out", route) for route in _ROUTES}
        failed_here = int(server.metrics()["request_failed_total"])

    passed = not failed_here and all(count == (args.requests, 0) for count in counts.values())
    if not passed:
        print(run.stdout[-8000:])
    for route, (succeeded, failed) in counts.items():
        print(f"{route:20} {succeeded:4} succeeded {failed:4} failed")
    print(f"The server counted {failed_here} failures.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
