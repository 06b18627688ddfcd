"""Holds `$JUMAR serve DIR` to the perplexity that reference.py found. Standard library only.

Whatever follows `--` is passed to the server.
"""

import argparse
import json
import sys
from pathlib import Path

from tools.parity.compare import Json
from tools.server import Client, ServerError, serve, split_flags, unwind_on_signals
from tools.w8a8 import passage

TOLERANCE = 0.02
TIMEOUT = 600


def logprobs(client: Client, window: list[int]) -> list[float]:
    """The server's logprob of each token but the first, given those before it."""
    request = {"prompt": window, "max_tokens": 1, "prompt_logprobs": 0}
    reply = client.ask("/v1/completions", request)
    try:
        entries = reply["choices"][0]["prompt_logprobs"]
        pairs = zip(window[1:], entries[1:], strict=True)
        return [float(entry[str(token)]["logprob"]) for token, entry in pairs]
    except (LookupError, TypeError, ValueError) as error:
        raise ServerError(f"malformed prompt_logprobs: {error!r}") from error


def check(folder: Path, record: Json, flags: list[str]) -> bool:
    try:
        with serve(str(folder.resolve()), flags, seconds=TIMEOUT) as server:
            server.timeout = TIMEOUT
            scores = [score for window in record["windows"] for score in logprobs(server, window)]
    except ServerError as error:
        print(f"FAIL {folder}: {error}", flush=True)
        return False
    got, wanted = passage.perplexity(scores), record["perplexity"]
    difference = got / wanted - 1
    passed = abs(difference) <= TOLERANCE
    print(
        f"{'PASS' if passed else 'FAIL'} {folder}: perplexity {got:.4f}, reference {wanted:.4f}, "
        f"{difference:+.2%} (limit {TOLERANCE:.0%})",
        flush=True,
    )
    return passed


def _read_record(folder: Path) -> Json:
    file = passage.record_of(folder)
    record = json.loads(file.read_text()) if file.is_file() else {}
    if record.get("prose_sha256") != passage.digest():
        sys.exit(f"{file} is missing or stale: run `python -m tools.w8a8.reference {folder}`")
    return record


def main() -> int:
    own, flags = split_flags(sys.argv[1:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    records = {folder: _read_record(folder) for folder in parser.parse_args(own).folders}
    unwind_on_signals()
    verdicts = [check(folder, record, flags) for folder, record in records.items()]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
