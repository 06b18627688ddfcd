"""Starts, calls and stops the server under test. Standard library only."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator

from tools.parity.compare import Json

_STOP_SECONDS = 10
_LOG_LINES = 30
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerError(Exception):
    """The server did not start, or did not answer a request."""


def call(url: str, body: Json | None, timeout: float) -> Json:
    """POSTs `body`, or GETs if there is none, and returns the JSON reply."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with _DIRECT.open(request, timeout=timeout) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        detail = error.read(500).decode(errors="replace")
        raise ServerError(f"HTTP {error.code}: {detail}") from error
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ServerError(f"no valid reply from {url}: {error!r}") from error


def served_model(url: str) -> str:
    """The name of the first model that the server lists."""
    listing = call(f"{url}/v1/models", None, timeout=5)
    try:
        return listing["data"][0]["id"]
    except (LookupError, TypeError) as error:
        raise ServerError(f"/v1/models lists no model: {listing}") from error


def split_flags(argv: list[str]) -> tuple[list[str], list[str]]:
    """A tool's own arguments, and those after `--`, which are for the server."""
    split = argv.index("--") if "--" in argv else len(argv)
    return argv[:split], argv[split + 1 :]


def unwind_on_signals() -> None:
    """Makes SIGTERM and SIGHUP unwind as Ctrl-C does, so that `serve` stops its server."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _frame: sys.exit(128 + number))


@contextlib.contextmanager
def serve(program: str, model: str, flags: list[str], timeout: float) -> Iterator[str]:
    """Runs `program serve model` for the length of the block, and yields its URL."""
    port, management, metrics = map(str, _free_ports(3))
    ports = ["--port", port, "--management-port", management, "--metrics-port", metrics]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                [program, "serve", model, *ports, *flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            raise ServerError(f"cannot run {program}: {error}") from error
        try:
            _await_ready(process, url, timeout)
            yield url
            if process.poll() is not None:
                raise ServerError(f"the server exited with status {process.returncode}")
        except ServerError:
            log.seek(0)
            print("".join(log.readlines()[-_LOG_LINES:]).rstrip())
            raise
        finally:
            _stop(process)


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def _await_ready(process: subprocess.Popen[bytes], url: str, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while process.poll() is None:
        try:
            served_model(url)
            return
        except ServerError as error:
            if time.monotonic() > deadline:
                raise ServerError(f"not ready after {timeout:g} s: {error}") from error
            time.sleep(0.1)
    raise ServerError(f"the server exited with status {process.returncode} before it was ready")


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ends the server's own process group, which holds any workers that it started."""
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(_STOP_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
