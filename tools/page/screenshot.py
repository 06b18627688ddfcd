"""Takes the picture for the README: a real model's answers, while other clients keep it busy."""

import argparse
import contextlib
import io
import json
import mimetypes
from http.client import HTTPConnection
from pathlib import Path

from PIL import Image

from tools.page.browser import ask, await_ready, chromium, drop, settings, tab
from tools.server import Server, serve


def keep_busy(server: Server, prompt: str) -> HTTPConnection:
    """A request that runs until its connection is closed."""
    connection = HTTPConnection("127.0.0.1", server.port)
    body = {"prompt": prompt, "max_tokens": 2000, "ignore_eos": True}
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--image", type=Path, help="goes with the first question")
    parser.add_argument("--scheme", choices=["light", "dark"], default="light")
    parser.add_argument("--out", type=Path, default=Path("docs/page.png"))
    arguments = parser.parse_args()

    look = {"viewport": {"width": 1180, "height": 800}, "device_scale_factor": 1.25}
    with (
        serve(arguments.model, []) as server,
        chromium() as browser,
        tab(browser, server, color_scheme=arguments.scheme, **look) as page,
        contextlib.ExitStack() as others,
    ):
        await_ready(page)
        settings(page, {"Temperature": "0", "Most tokens in an answer": "200"})
        if image := arguments.image:
            drop(page, image.name, mimetypes.guess_type(image)[0] or "", image.read_bytes())
            page.get_by_label(f"Remove {image.name}").wait_for()
        for question in arguments.questions:
            ask(page, question)
        page.mouse.move(0, 0)
        for client in range(6):
            others.callback(keep_busy(server, f"Pitch {client} of the climb. " * 20).close)
            page.wait_for_timeout(4000)
        picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1).save(arguments.out, optimize=True)


if __name__ == "__main__":
    main()
