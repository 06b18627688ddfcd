"""Has each real router drive two prefill and two decode servers, and stops some under load."""

import argparse
import contextlib
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from signal import SIGKILL, SIGTERM, Signals

from tools.scaling.routers import ROUTERS, Router, Workers
from tools.server import (
    Client,
    Json,
    Server,
    ServerError,
    free_ports,
    jumar,
    start,
    unwind_on_signals,
)

CHAT = "/v1/chat/completions"
CLIENTS = 8
PHASE_SECONDS = 6
SIGNALS = {"kill": SIGKILL, "term": SIGTERM}
LINK = ["--kv-transfer-config", '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}']

# The text of an answer, and the logprob of each of its tokens.
Answer = tuple[str, list[float]]


@dataclass(frozen=True)
class Attempt:
    number: int
    sent: float
    outcome: Answer | ServerError


def answer(server: Client, number: int) -> Answer:
    """No two prompts begin alike, so all their blocks must move. Every other one is streamed, and
    one in five asks for no logprobs, since a router may then wait for the decode server alone."""
    text = f"{number} is a number. " + "Say what you know of it, and be brief. " * 20
    body: Json = {"model": "model", "messages": [{"role": "user", "content": text}]}
    body |= {"max_tokens": 24, "ignore_eos": True, "temperature": 0, "logprobs": number % 5 > 0}
    replies = list(server.stream(CHAT, body)) if number % 2 else [server.ask(CHAT, body)]
    if any("choices" not in reply for reply in replies):
        raise ServerError(f"not an answer: {replies}")
    choices = [choice for reply in replies for choice in reply["choices"]]
    texts = [
        (choice.get("delta") or choice.get("message") or {}).get("content") for choice in choices
    ]
    tokens = [token for c in choices for token in (c.get("logprobs") or {}).get("content") or []]
    return "".join(filter(None, texts)), [token["logprob"] for token in tokens]


def client(router: Client, index: int, over: threading.Event) -> list[Attempt]:
    attempts: list[Attempt] = []
    for number in itertools.count(index, CLIENTS + 1):
        if over.is_set():
            break
        sent = time.monotonic()
        try:
            attempts.append(Attempt(number, sent, answer(router, number)))
        except ServerError as error:
            attempts.append(Attempt(number, sent, error))
    return attempts


def total(servers: list[Server], *names: str) -> int:
    """The sum of every series of some metrics."""
    lines = [line for s in servers for line in s.call("/metrics").body.decode().splitlines()]
    return int(sum(float(line.split()[-1]) for line in lines if line.split("{")[0] in names))


def signal_while_busy(server: Server, signal: Signals) -> int:
    """Returns how many requests it had."""
    deadline, busy = time.monotonic() + PHASE_SECONDS, 0
    while not busy and time.monotonic() < deadline:
        busy = total([server], "vllm:num_requests_running", "vllm:num_requests_waiting")
    server.process.send_signal(signal)
    return busy


def drill(router: Router, python: Path, model: str, signal: Signals) -> list[str]:
    """What went wrong. SIGKILL goes to a prefill server, and SIGTERM to one of each kind."""
    serve = [*jumar(), "serve", model, "--threads", "1", "--served-model-name", "model"]
    serve += ["--max-model-len", "1024"]
    ports, prefill, decode = free_ports(2), [LINK, LINK], LINK
    if router.has_rooms:
        mode, port = "--disaggregation-mode", "--disaggregation-bootstrap-port"
        prefill, decode = [[mode, "prefill", port, str(it)] for it in ports], [mode, "decode"]
    with contextlib.ExitStack() as stack:
        alone = stack.enter_context(start(serve))
        commands = [[*serve, *own, *router.server_flags] for own in [*prefill, decode, decode]]
        servers = [stack.enter_context(start(command)) for command in commands]
        workers = Workers(servers[:2], servers[2:], ports)
        front = stack.enter_context(router.start(python, workers))

        over, pool = threading.Event(), stack.enter_context(ThreadPoolExecutor(CLIENTS))
        stack.callback(over.set)
        clients = [pool.submit(client, front, index, over) for index in range(CLIENTS)]
        time.sleep(PHASE_SECONDS)
        idle = [server for server in servers if not total([server], "vllm:prompt_tokens_total")]
        early_failures = total(workers.decode, "jumar_kv_load_failures_total")
        victims = workers.prefill[:1] + (workers.decode[:1] if signal == SIGTERM else [])
        busy = [signal_while_busy(victim, signal) for victim in victims]
        statuses, ended = [victim.process.wait() for victim in victims], time.monotonic()
        time.sleep(PHASE_SECONDS)
        over.set()
        attempts = [attempt for client in clients for attempt in client.result()]
        survivors = [server for server in workers.decode if server not in victims]
        read = total(survivors, "vllm:prompt_tokens_total")
        moved = total(survivors, "vllm:prompt_tokens_cached_total")
        failures = total(survivors, "jumar_kv_load_failures_total")
        lost = [a for a in attempts if isinstance(a.outcome, ServerError)]
        others = [a for a in attempts if a not in lost and a.outcome != answer(alone, a.number)]

    later = sum(attempt.sent > ended for attempt in attempts)
    print(
        f"{len(attempts)} requests, {sum(busy)} at the signal and {later} after the exit; "
        f"{len(lost)} lost, {len(others)} with other bits; the remaining decode servers were given "
        f"{moved} of {read} prompt tokens, and fell back {failures} times"
    )
    checks = {
        "a server was given nothing": bool(idle),
        "a server was idle at the signal, so nothing was tested": not all(busy),
        "nothing was sent after the exit": not later,
        "a server did not exit with 0": signal == SIGTERM and any(statuses),
        "a transfer failed before the signal": early_failures > 0,
        "less than half of the prompts' tokens were transferred": 2 * moved < read,
    }
    checks |= {f"a request was lost: {attempt.outcome}": True for attempt in lost}
    checks |= {f"request {attempt.number} has other bits": True for attempt in others[:3]}
    return [problem for problem, happened in checks.items() if happened]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="fixtures/models/qwen3_5/model")
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=list(ROUTERS))
    parser.add_argument(
        "--signal", choices=SIGNALS, help="by default, each that a router is documented to survive"
    )
    parser.add_argument(
        "--python",
        default=sys.executable,
        help="the interpreter that has a router; {} stands for the name of its environment",
    )
    args = parser.parse_args()
    unwind_on_signals()
    problems: list[str] = []
    for name in args.routers:
        router = ROUTERS[name]
        python = Path(args.python.format(router.environment))
        for signal in [SIGNALS[args.signal]] if args.signal else router.survives:
            heading = f"{name}, {signal.name}"
            print(heading, end=": ", flush=True)
            try:
                found = drill(router, python, args.model, signal)
            except ServerError as error:
                found = [str(error)]
                print("it did not run")
            problems += [f"{heading}: {problem}" for problem in found]
    print(*problems or ["ok"], sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
