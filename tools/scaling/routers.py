"""Starts each real router in front of prefill and decode servers, with the documented settings."""

import contextlib
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from signal import SIGKILL, SIGTERM, Signals

from tools.server import HOST, Client, Json, Process, Server, ServerError, free_ports, start

START_SECONDS = 90
MOTOR_CONFIG = Path(__file__).parents[2] / "deploy/motor-coordinator.json"
VLLM, SGLANG = "vllm_router.launch_router", "sglang_router.launch_router"
PROBES = ["--health-check-interval-secs", "1", "--health-failure-threshold", "1"]
# The tries outlast a probe. A breaker would blame a decode server for its partner's death.
RETRIES = ["--retry-max-retries", "12", "--disable-circuit-breaker"]


@dataclass(frozen=True)
class Workers:
    prefill: list[Server]
    decode: list[Server]
    # Where each prefill server offers blocks.
    ports: list[int]


Running = contextlib.AbstractContextManager[Client]


@dataclass(frozen=True)
class Router:
    start: Callable[[Path, Workers], Running]
    # The name of its Python environment.
    environment: str
    # Whether it speaks in rooms, for which servers need roles, or else in tickets.
    has_rooms: bool
    # The ways to stop a server that must lose no request.
    survives: tuple[Signals, ...] = (SIGKILL, SIGTERM)
    # What it needs of the servers besides their link.
    server_flags: tuple[str, ...] = ()


def launch(python: Path, module: str, flags: list[str]) -> Running:
    own = ["--host", HOST, "--prometheus-host", HOST, "--prometheus-port", str(free_ports(1)[0])]
    return start([python, "-m", module, *own, *flags], ready="/readiness")


def each(flag: str, servers: list[Server]) -> list[str]:
    return [word for server in servers for word in (flag, server.url)]


def with_rooms(module: str) -> Callable[[Path, Workers], Running]:
    def start_router(python: Path, workers: Workers) -> Running:
        flags = ["--pd-disaggregation", *each("--decode", workers.decode), *PROBES, *RETRIES]
        for server, port in zip(workers.prefill, workers.ports, strict=True):
            flags += ["--prefill", server.url, str(port)]
        return launch(python, module, flags)

    return start_router


def with_tickets(python: Path, workers: Workers) -> Running:
    servers = each("--prefill", workers.prefill) + each("--decode", workers.decode)
    return launch(python, VLLM, ["--vllm-pd-disaggregation", *servers, *PROBES])


@contextlib.contextmanager
def with_tickets_behind_a_plain_one(python: Path, workers: Workers) -> Iterator[Client]:
    with (
        with_tickets(python, workers) as inner,
        launch(python, VLLM, ["--worker-urls", inner.url, *RETRIES]) as outer,
    ):
        yield outer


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
            router.ask("/v1/completions", {"model": "model", "prompt": "Hi", "max_tokens": 1})
            return
        time.sleep(0.5)
    raise ServerError(f"it answers nothing:\n{process.last_lines()}")


@contextlib.contextmanager
def motor(python: Path, workers: Workers) -> Iterator[Client]:
    inference, management = map(Client, free_ports(2))
    config = json.loads(MOTOR_CONFIG.read_text())
    config["http_config"] = {
        "coordinator_api_host": HOST,
        "coordinator_api_infer_port": inference.port,
        "coordinator_api_mgmt_port": management.port,
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps(config))
        command = [python, "-m", "motor.coordinator.main"]
        coordinator = Process(command, Path(folder, "log"), {"USER_CONFIG_PATH": str(path)})
        try:
            coordinator.await_route(management, "/liveness", START_SECONDS)
            roles = [("prefill", server) for server in workers.prefill]
            roles += [("decode", server) for server in workers.decode]
            instances = [instance(number, *role) for number, role in enumerate(roles, 1)]
            management.ask("/instances/refresh", {"event": "add", "instances": instances})
            await_answer(inference, coordinator)
            yield inference
        finally:
            coordinator.stop()


ROUTERS = {
    "vllm": Router(with_rooms(VLLM), "vllm", has_rooms=True),
    "motor": Router(motor, "motor", has_rooms=False),
    "sglang": Router(with_rooms(SGLANG), "sglang", has_rooms=True),
    "vllm-tickets": Router(
        with_tickets,
        "vllm-tickets",
        has_rooms=False,
        survives=(SIGTERM,),
        server_flags=("--shutdown-delay", "3"),
    ),
    "vllm-tickets-twice": Router(
        with_tickets_behind_a_plain_one, "vllm-tickets", has_rooms=False, survives=(SIGKILL,)
    ),
}
