"""Times the first token of a long prompt when it is cold, and from the disk after a restart."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tools.server import Json, ServerError, serve, split_flags, unwind_on_signals

ROUTE = "/v1/completions"
GOAL = 10


def first_token(model: str, flags: list[str], tokens: int) -> tuple[float, Json]:
    """Starts a server, and returns the seconds that the first token took, with the reply."""
    prompt = [100 + (at * at * 7 + at) % 251 for at in range(tokens)]
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 5}
    with serve(model, flags) as server:
        began = time.perf_counter()
        reply = server.ask(ROUTE, body)
        return time.perf_counter() - began, reply


def evict(folder: Path) -> None:
    """Takes the folder's files out of the page cache, so that the disk itself is timed."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Flags after -- are the server's.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--under", help="the folder to keep the blocks under [the temporary one]")
    own, flags = split_flags(sys.argv[1:])
    args = parser.parse_args(own)
    unwind_on_signals()
    with tempfile.TemporaryDirectory(dir=args.under) as folder:
        # The cold prompt has no store to write to, so that this cannot flatter the ratio.
        cold, expected = first_token(args.model, flags, args.tokens)
        flags += ["--kv-offloading-dir", folder]
        saving, _ = first_token(args.model, flags, args.tokens)
        print(f"cold: {cold:.3f} s, and {saving:.3f} s while its blocks are saved")
        ratios = []
        for name, is_evicted in [("the page cache", False), ("the disk", True)]:
            times = []
            for _ in range(args.rounds):
                if is_evicted:
                    evict(Path(folder))
                seconds, reply = first_token(args.model, flags, args.tokens)
                times.append(seconds)
                if reply["choices"] != expected["choices"]:
                    sys.exit("the answer has other bits after the restart")
            hit, cached = statistics.median(times), reply["usage"]["prompt_tokens_details"]
            ratios.append(cold / hit)
            print(f"from {name}: {hit:.3f} s, {cold / hit:.1f} times sooner, {cached}")
    return int(min(ratios) < GOAL)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ServerError as error:
        sys.exit(str(error))
