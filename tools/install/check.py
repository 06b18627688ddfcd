"""Installs jumar with cargo and from a wheel, and has each copy serve a real model."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from tools.server import serve

CHECKOUT = Path(__file__).resolve().parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(*command: str | Path, cwd: Path | None = None) -> None:
    print("+", *command, flush=True)
    subprocess.run(command, cwd=cwd, check=True)


def with_cargo(root: Path, profile: str) -> Path:
    source = ["--git", CHECKOUT.as_uri(), "jumar"]
    run("cargo", "install", "--locked", *source, "--root", root, "--profile", profile)
    return root / "bin/jumar"


def from_a_wheel(root: Path, profile: str) -> Path:
    maturin = [sys.executable, "-m", "maturin"]
    run(*maturin, "build", "--profile", profile, "--out", root / "wheels", cwd=CHECKOUT)
    (wheel,) = (root / "wheels").iterdir()
    print(f"{wheel.name}: {wheel.stat().st_size / 2**20:.1f} MiB")
    venv.create(root / "venv", with_pip=True)
    run(root / "venv/bin/pip", "install", "--no-index", wheel)
    return root / "venv/bin/jumar"


def first_answer(program: Path) -> str:
    os.environ["JUMAR"] = str(program)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with serve(MODEL, []) as server:
        reply = server.ask("/v1/chat/completions", {"messages": question, "temperature": 0})
        if b"<title>jumar" not in server.call("/").body:
            raise SystemExit(f"{program} has no page")
    answer = reply["choices"][0]["message"]["content"]
    if "Paris" not in answer:
        raise SystemExit(f"{program} answered {answer!r}")
    return answer


def main() -> None:
    ways = {"cargo": with_cargo, "wheel": from_a_wheel}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=ways)
    parser.add_argument("--profile", choices=["release", "dev"], default="release")
    arguments = parser.parse_args()

    for name in [arguments.only] if arguments.only else ways:
        with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
            program = ways[name](Path(root), arguments.profile)
            print(f"ok {name}: {first_answer(program)}", flush=True)


if __name__ == "__main__":
    main()
