"""Waiting for what other programs do in their own time."""

import time
from collections.abc import Callable

_SECONDS = 60


def eventually(holds: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _SECONDS
    while not holds():
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up waiting for {what}")
        time.sleep(0.05)
