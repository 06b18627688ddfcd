"""Headless Chromium, with a tab that may reach only the server under test."""

import base64
import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import Any

from playwright.sync_api import Browser, Page, expect, sync_playwright

from tools.server import Server

# Only a hang should fail a check, not a busy machine.
TIMEOUT_MILLISECONDS = 120_000

_DROP = """async ([name, type, data]) => {
    const dataTransfer = new DataTransfer();
    const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
    dataTransfer.items.add(new File([bytes], name, { type }));
    const event = new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true });
    document.querySelector("main").dispatchEvent(event);
}"""

_COPY = """async (data) => {
    const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
    const picture = new Blob([bytes], { type: "image/png" });
    await navigator.clipboard.write([new ClipboardItem({ "image/png": picture })]);
}"""


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not program:
        raise SystemExit("install chromium, or set CHROMIUM to its path")
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@contextlib.contextmanager
def tab(browser: Browser, server: Server, **options: Any) -> Iterator[Page]:
    """The page. It fails on an exception in a script, a breach of policy or an outside request."""
    origin = f"http://127.0.0.1:{server.port}/"
    faults: list[str] = []

    def refuse(route: Any) -> None:
        faults.append(f"a request for {route.request.url}")
        route.abort()

    def overhear(message: Any) -> None:
        # The browser also reports each 4xx, which some checks ask for.
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    with browser.new_context(**options) as context:
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        context.route(lambda url: not url.startswith(origin), refuse)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", overhear)
        page.goto(origin)
        try:
            yield page
        finally:
            assert not faults, faults


def await_ready(page: Page) -> None:
    expect(page.get_by_role("status")).to_have_text("Ready")


def settings(page: Page, values: dict[str, str]) -> None:
    page.get_by_role("button", name="Settings").click()
    for label, value in values.items():
        page.get_by_label(label).fill(value)
    page.keyboard.press("Escape")


def drop(page: Page, name: str, media_type: str, data: bytes) -> None:
    page.evaluate(_DROP, [name, media_type, base64.b64encode(data).decode()])


def paste(page: Page, png: bytes) -> None:
    """Puts a picture on the browser's clipboard, and pastes it with the keyboard."""
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate(_COPY, base64.b64encode(png).decode())
    page.get_by_label("Message").press("ControlOrMeta+v")


def send(page: Page, text: str) -> None:
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def ask(page: Page, text: str) -> Any:
    """The answer's element, once it has ended."""
    answers = page.locator("article.assistant:has(footer)")
    before = answers.count()
    send(page, text)
    expect(answers).to_have_count(before + 1)
    return answers.last
