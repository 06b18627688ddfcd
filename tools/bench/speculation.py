"""Decode speed of jumar ($JUMAR) with n-gram speculation, as a ratio to its speed without."""

import argparse
import json
import statistics
import sys
from contextlib import ExitStack, closing

from .engines import Case, Server
from .layout import HERE

TOKENS = 160
PASSAGE = (HERE.parents[1] / "crates/jumar/assets/prose.txt").read_text()[:1000]
NGRAM = {"method": "ngram", "num_speculative_tokens": 5}
REPEAT = f"Repeat this passage word for word.\n\n{PASSAGE}"
INVENT = f"{PASSAGE}\n\nNow write a new story, about something else."
# What is asked, at which temperature, how to guess, and the least ratio that passes.
CASES: dict[str, tuple[str, float, dict[str, object], float]] = {
    "quoting": (REPEAT, 0.0, NGRAM, 1.5),
    "not quoting": (INVENT, 1.0, NGRAM, 0.95),
    "not quoting, guessing from one token": (INVENT, 1.0, NGRAM | {"prompt_lookup_min": 1}, 0.95),
}


def speed(server: Server, text: str, temperature: float, seed: int) -> float:
    with server.turn():
        messages = [{"role": "user", "content": text}]
        request = {"messages": messages, "temperature": temperature, "seed": seed}
        first = server.request("/v1/chat/completions", max_tokens=1, **request)
        whole = server.request("/v1/chat/completions", max_tokens=TOKENS, **request)
    return (TOKENS - 1) / ((whole.done - whole.sent) - (first.done - first.sent))


def ratio(text: str, temperature: float, rules: dict[str, object], rounds: int) -> float:
    """The median over rounds in which both servers give the same answer, in turn."""
    case = Case("135m", 16, "decode", context=1024, sequences=1)
    with ExitStack() as stack:
        servers = []
        for flags in ([], ["--speculative-config", json.dumps(rules)]):
            servers.append(stack.enter_context(closing(Server("jumar", case, flags))))
            servers[-1].wait_until_ready()
        speeds = [[speed(s, text, temperature, seed) for s in servers] for seed in range(rounds)]
    return statistics.median(guessing / plain for plain, guessing in speeds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, passed = parser.parse_args().rounds, True
    for name, (text, temperature, rules, least) in CASES.items():
        found = ratio(text, temperature, rules, rounds)
        print(f"{name}: {found:.2f}x (at least {least} is wanted)", flush=True)
        passed &= found >= least
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
