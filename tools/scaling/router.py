"""Kills one of two servers behind sglang-router, under load, and checks who noticed."""

import argparse
import contextlib
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tools.parity.compare import Json
from tools.server import Server, ServerError, free_ports, jumar, start

CHAT = "/v1/chat/completions"
CLIENTS = 12
QUESTIONS = 8
PHASE_SECONDS = 8


@dataclass(frozen=True)
class Attempt:
    sent: float
    streamed: bool
    failure: str | None


def question(number: int) -> Json:
    messages = [{"role": "user", "content": f"{number} is a number. Say what you know of it."}]
    limits = {"max_tokens": 400, "ignore_eos": True, "temperature": 0}
    return {"model": "model", "messages": messages, **limits}


def answer(server: Server, number: int, streamed: bool) -> str:
    if not streamed:
        return server.ask(CHAT, question(number))["choices"][0]["message"]["content"]
    chunks = server.stream(CHAT, question(number))
    return "".join(c["delta"].get("content") or "" for chunk in chunks for c in chunk["choices"])


def client(router: Server, index: int, expected: list[str], over: threading.Event) -> list[Attempt]:
    attempts: list[Attempt] = []
    streamed = index % 3 > 0
    for number in itertools.count(index):
        if over.is_set():
            break
        sent, failure = time.monotonic(), None
        try:
            if answer(router, number % QUESTIONS, streamed) != expected[number % QUESTIONS]:
                sys.exit(f"question {number % QUESTIONS} got another answer through the router")
        except ServerError as error:
            failure = str(error)
        attempts.append(Attempt(sent, streamed, failure))
    return attempts


def metric(server: Server, name: str) -> int:
    return int(server.metrics().get(name, 0))


def drill(model: str, policy: str) -> list[str]:
    """What went wrong."""
    serve = [*jumar(), "serve", model, "--threads", "1", "--served-model-name", "model"]
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(start(serve)) for _ in range(2)]
        expected = [answer(servers[0], number, False) for number in range(QUESTIONS)]
        route = [sys.executable, "-m", "sglang_router.launch_router", "--policy", policy]
        route += ["--host", "127.0.0.1", "--worker-urls", *(server.url for server in servers)]
        route += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_ports(1)[0])]
        router = stack.enter_context(start(route, ready="/readiness"))

        over, pool = threading.Event(), stack.enter_context(ThreadPoolExecutor(CLIENTS))
        stack.callback(over.set)
        clients = [pool.submit(client, router, index, expected, over) for index in range(CLIENTS)]
        time.sleep(PHASE_SECONDS)
        survivor, victim = sorted(servers, key=lambda s: metric(s, "num_requests_running"))
        running = metric(victim, "num_requests_running")
        victim.process.kill()
        victim.process.wait()
        killed = time.monotonic()
        time.sleep(PHASE_SECONDS)
        over.set()
        attempts = [attempt for client in clients for attempt in client.result()]
        dropped = metric(survivor, "request_failed_total")

    failed = [attempt for attempt in attempts if attempt.failure]
    later = [attempt for attempt in attempts if attempt.sent > killed]
    print(
        f"{policy}: {len(attempts)} requests, {len(later)} of them after the kill; "
        f"the killed server was running about {running}, and {len(failed)} failed"
    )
    checks = {
        "the killed server was idle, so nothing was tested": running == 0,
        "nothing was sent after the kill": not later,
        f"the surviving server dropped {dropped}": dropped > 0,
    }
    checks |= {
        f"a request sent after the kill failed: {a.failure}": a.sent > killed for a in failed
    }
    unretried = [attempt.failure for attempt in failed if not attempt.streamed]
    checks[f"the router did not retry a reply that had not begun: {unretried}"] = bool(unretried)
    return [problem for problem, happened in checks.items() if happened]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="fixtures/models/qwen3/model")
    parser.add_argument("--policy", nargs="+", default=["cache_aware", "round_robin"])
    args = parser.parse_args()
    try:
        problems = [problem for policy in args.policy for problem in drill(args.model, policy)]
    except ServerError as error:
        problems = [str(error)]
    print(*problems or ["ok"], sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
