"""Times one engine in one setting, and prints the medians as a line of JSON."""

import argparse
import json
import random
import statistics
from contextlib import closing

from tools.bench.engines import Case, Server
from tools.bench.layout import LLAMA_BIN
from tools.bench.workloads import Figures, Workload, decode, serve, warm_up
from tools.kit.models import CONFIGS
from tools.server import unwind_on_signals

ROUNDS = 3


def device_flags(engine: str, case: Case, device: str) -> list[str]:
    if engine == "llama.cpp":
        return ["--n-gpu-layers", "all"]
    # By default the cache would fill the card, and the start would wait for that.
    config = CONFIGS[case.model]
    token = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    cache = 2 * token * case.context * case.sequences
    flags = ["--device", device, "--ggml-path", LLAMA_BIN, "--max-num-seqs", case.sequences]
    flags += ["--dtype", "float16"]  # as llama.cpp's file is, so that both take the same kernels
    return [str(word) for word in [*flags, "--kv-cache-memory-bytes", cache]]


def measure(server: Server, work: Workload, rounds: int) -> Figures:
    server.wait_until_ready()
    warm_up(work, server)
    samples = [work.run(work, server, random.Random(seed)) for seed in range(rounds)]
    return {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=("jumar", "llama.cpp"))
    parser.add_argument("model", choices=CONFIGS)
    parser.add_argument("device")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--threads", type=int, help="of jumar's own kernels, on the device `cpu`")
    args = parser.parse_args()
    unwind_on_signals()

    # One core must get through the same work as all, so that is short and is done once.
    output, rounds = (32, 1) if args.threads else (127, ROUNDS)
    work = Workload(serve if args.streams > 1 else decode, "tok_s", (), 128, output, args.streams)
    case = Case(args.model, 16, "serve", work.context, args.streams)
    flags = ["--threads", str(args.threads)] if args.threads else []
    flags = flags or device_flags(args.engine, case, args.device)
    with closing(Server(args.engine, case, flags)) as server:
        try:
            figures = measure(server, work, rounds)
        finally:
            print(server.last_lines())
    if args.streams == 1:
        figures["prefill_tok_s"] = work.prompt / figures["ttft_ms"] * 1e3
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
