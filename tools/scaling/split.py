"""Has each real router drive two prefill and two decode servers, and kills a prefill server."""

import argparse
import contextlib
import itertools
import json
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tools.server import (
    HOST,
    Client,
    Json,
    Process,
    Server,
    ServerError,
    free_ports,
    jumar,
    start,
    unwind_on_signals,
)

CHAT = "/v1/chat/completions"
CLIENTS = 8
PHASE_SECONDS = 8
START_SECONDS = 90
LINK = ["--kv-transfer-config", '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}']

# The text of an answer, and the logprob of each of its tokens.
Answer = tuple[str, list[float]]


@dataclass(frozen=True)
class Workers:
    prefill: list[Server]
    decode: list[Server]
    # Where each prefill server offers blocks, for a router that must be told.
    ports: list[int]


@dataclass(frozen=True)
class Attempt:
    number: int
    sent: float
    outcome: Answer | ServerError


def route(python: Path, module: str, flags: list[str]) -> contextlib.AbstractContextManager[Server]:
    own = ["--host", HOST, "--prometheus-host", HOST, "--prometheus-port", str(free_ports(1)[0])]
    command = [python, "-m", module, "--policy", "round_robin", *own, *flags]
    return start(command, ready="/readiness")


def each(flag: str, servers: list[Server]) -> list[str]:
    return [word for server in servers for word in (flag, server.url)]


@contextlib.contextmanager
def vllm(python: Path, workers: Workers) -> Iterator[Client]:
    """One that splits requests never retries them, so a plain one stands in front of it."""
    module, split = "vllm_router.launch_router", ["--vllm-pd-disaggregation"]
    split += each("--prefill", workers.prefill) + each("--decode", workers.decode)
    split += ["--health-check-interval-secs", "1", "--health-failure-threshold", "1"]
    with route(python, module, split) as inner:
        retry = ["--retry-max-retries", "12", "--disable-circuit-breaker"]
        with route(python, module, ["--worker-urls", inner.url, *retry]) as outer:
            yield outer


def sglang(python: Path, workers: Workers) -> contextlib.AbstractContextManager[Client]:
    flags = ["--pd-disaggregation", *each("--decode", workers.decode)]
    for server, port in zip(workers.prefill, workers.ports, strict=True):
        flags += ["--prefill", server.url, str(port)]
    return route(python, "sglang_router.launch_router", flags)


def instance(number: int, role: str, server: Server) -> Json:
    port = str(server.port)
    endpoint = {"id": 0, "ip": HOST, "business_port": port, "mgmt_port": port, "status": "normal"}
    names = {"id": number, "job_name": f"{role}-{number}", "model_name": "model", "role": role}
    return names | {"status": "active", "parallel_config": {}, "endpoints": {HOST: {"0": endpoint}}}


def await_answer(router: Client, process: Process) -> None:
    """For a router that has no probe on the port of its clients."""
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(ServerError):
            answer(router, -2)
            return
        time.sleep(0.5)
    raise ServerError(f"it answers nothing:\n{process.last_lines()}")


@contextlib.contextmanager
def motor(python: Path, workers: Workers) -> Iterator[Client]:
    inference, management = map(Client, free_ports(2))
    with tempfile.TemporaryDirectory() as folder:
        config = {
            "scheduler_config": {"deploy_mode": "cpcd_separate", "scheduler_type": "round_robin"},
            # With no controller it never learns of a death, and each try may pick the dead server.
            "exception_config": {"max_retry": 20},
            "inference_workers_config": {"num_workers": 1, "worker_metaserver_base_port": 0},
            "http_config": {
                "coordinator_api_host": HOST,
                "coordinator_api_infer_port": inference.port,
                "coordinator_api_mgmt_port": management.port,
            },
        }
        path = Path(folder, "config.json")
        path.write_text(json.dumps(config))
        command = [python, "-m", "motor.coordinator.main"]
        coordinator = Process(command, Path(folder, "log"), {"USER_CONFIG_PATH": str(path)})
        try:
            coordinator.await_route(management, "/liveness", START_SECONDS)
            roles = [("prefill", s) for s in workers.prefill] + [
                ("decode", s) for s in workers.decode
            ]
            instances = [instance(number, *role) for number, role in enumerate(roles, 1)]
            management.ask("/instances/refresh", {"event": "add", "instances": instances})
            await_answer(inference, coordinator)
            yield inference
        finally:
            coordinator.stop()


ROUTERS: dict[str, Callable[[Path, Workers], contextlib.AbstractContextManager[Client]]] = {
    "vllm": vllm,
    "motor": motor,
    "sglang": sglang,
}


def answer(server: Client, number: int) -> Answer:
    """No two prompts begin alike, so all their blocks must move. Every other one is streamed."""
    text = f"{number} is a number. " + "Say what you know of it, and be brief. " * 20
    body = {"model": "model", "messages": [{"role": "user", "content": text}], "logprobs": True}
    body |= {"max_tokens": 24, "ignore_eos": True, "temperature": 0}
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


def total(servers: list[Server], name: str) -> int:
    """The sum of every series of a metric."""
    lines = [line for s in servers for line in s.call("/metrics").body.decode().splitlines()]
    return int(sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{")))


def kill_while_busy(server: Server) -> int:
    """Returns how many requests it had."""
    deadline, busy = time.monotonic() + PHASE_SECONDS, 0
    while not busy and time.monotonic() < deadline:
        busy = sum(total([server], f"vllm:num_requests_{it}") for it in ("running", "waiting"))
    server.process.kill()
    server.process.wait()
    return busy


def drill(name: str, python: Path, model: str) -> list[str]:
    """What went wrong."""
    serve = [*jumar(), "serve", model, "--threads", "1", "--served-model-name", "model"]
    serve += ["--max-model-len", "1024"]
    ports, prefill, decode = free_ports(2), [LINK, LINK], LINK
    if name == "sglang":
        mode, port = "--disaggregation-mode", "--disaggregation-bootstrap-port"
        prefill, decode = [[mode, "prefill", port, str(it)] for it in ports], [mode, "decode"]
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(start(serve + f)) for f in [*prefill, decode, decode, []]]
        workers, alone = Workers(servers[:2], servers[2:4], ports), servers[4]
        router = stack.enter_context(ROUTERS[name](python, workers))

        over, pool = threading.Event(), stack.enter_context(ThreadPoolExecutor(CLIENTS))
        stack.callback(over.set)
        clients = [pool.submit(client, router, index, over) for index in range(CLIENTS)]
        time.sleep(PHASE_SECONDS)
        idle = [s for s in servers[:4] if not total([s], "vllm:prompt_tokens_total")]
        early_failures = total(workers.decode, "jumar_kv_load_failures_total")
        busy, killed = kill_while_busy(workers.prefill[0]), time.monotonic()
        time.sleep(PHASE_SECONDS)
        over.set()
        attempts = [attempt for client in clients for attempt in client.result()]
        read = total(workers.decode, "vllm:prompt_tokens_total")
        moved = total(workers.decode, "vllm:prompt_tokens_cached_total")
        failures = total(workers.decode, "jumar_kv_load_failures_total")
        lost = [a for a in attempts if isinstance(a.outcome, ServerError)]
        others = [a for a in attempts if a not in lost and a.outcome != answer(alone, a.number)]

    later = sum(attempt.sent > killed for attempt in attempts)
    print(
        f"{name}: {len(attempts)} requests, {later} of them after the kill, which met {busy}; "
        f"{len(lost)} lost, {len(others)} with other bits; the decode servers were given "
        f"{moved} of {read} prompt tokens, and fell back {failures} times"
    )
    checks = {
        "a server was given nothing": bool(idle),
        "the killed server was idle, so nothing was tested": not busy,
        "nothing was sent after the kill": not later,
        "a transfer failed before the kill": early_failures > 0,
        "less than half of the prompts' tokens were transferred": 2 * moved < read,
    }
    checks |= {f"a request was lost: {attempt.outcome}": True for attempt in lost}
    checks |= {f"request {attempt.number} has other bits": True for attempt in others[:3]}
    return [f"{name}: {problem}" for problem, happened in checks.items() if happened]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="fixtures/models/qwen3_5/model")
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=list(ROUTERS))
    parser.add_argument(
        "--python",
        default=sys.executable,
        help="the interpreter that has a router; {} stands for that router's name",
    )
    args = parser.parse_args()
    unwind_on_signals()
    problems: list[str] = []
    for name in args.routers:
        try:
            problems += drill(name, Path(args.python.format(name)), args.model)
        except ServerError as error:
            problems.append(f"{name}: {error}")
    print(*problems or ["ok"], sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
