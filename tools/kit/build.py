"""Packs jumar, llama.cpp's source and the checks into one file that Python can run."""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from huggingface_hub import hf_hub_download

from tools.bench.layout import LLAMA_SOURCE
from tools.bench.prepare import HUB
from tools.kit.steps import FIXTURES
from tools.server import MIB

CHECKOUT = Path(__file__).resolve().parents[2]
MOST_BYTES = 60 * MIB
# Neither the server nor the converter reads these, and they are most of the source.
UNUSED = {"benches", "docs", "examples", "media", "models", "tests"}
TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "merges.txt"]

Entries = Iterator[tuple[str, Path]]


def files_in(folder: Path, name: str) -> Entries:
    for file in sorted(folder.rglob("*")):
        if file.is_file() and "__pycache__" not in file.parts:
            yield f"{name}/{file.relative_to(folder)}", file


def contents(binary: Path) -> Entries:
    """Unpacked, they are a checkout and a folder of `setup-peers` in one."""
    yield "__main__.py", CHECKOUT / "tools/kit/unpack.py"
    yield "jumar", binary
    for name in ("__init__.py", "server.py"):
        yield f"tools/{name}", CHECKOUT / "tools" / name
    for folder in ("tools/bench", "tools/kit", "tools/parity"):
        yield from files_in(CHECKOUT / folder, folder)
    for family in FIXTURES:
        yield from files_in(CHECKOUT / "fixtures/models" / family, f"fixtures/{family}")
    for name, file in files_in(LLAMA_SOURCE, "llama-source"):
        if name.split("/")[1] not in UNUSED:
            yield name, file
    for name in TOKENIZER:
        yield f"models/135m/hf/{name}", Path(hf_hub_download(HUB["135m"], name))
    # The parity sets find the same tokenizer in a cache of the hub's.
    tokenizer = Path(hf_hub_download(HUB["135m"], "tokenizer.json"))
    cache = tokenizer.parents[3]
    for file in (tokenizer, tokenizer.parents[2] / "refs/main"):
        yield f"hub/{file.relative_to(cache)}", file


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, help="pack this jumar instead of building one")
    parser.add_argument("--out", type=Path, default=CHECKOUT / "target/kit/jumar-kit.pyz")
    arguments = parser.parse_args()

    subprocess.run([CHECKOUT / "tools/bench/setup-peers", "--llama-source"], check=True)
    if not arguments.binary:
        subprocess.run(["cargo", "build", "--release"], cwd=CHECKOUT, check=True)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with ZipFile(arguments.out, "w", ZIP_DEFLATED, strict_timestamps=False) as kit:
        for name, file in contents(arguments.binary or CHECKOUT / "target/release/jumar"):
            kit.write(file, name)
    size = arguments.out.stat().st_size
    print(f"{arguments.out}: {size / MIB:.1f} MiB, of at most {MOST_BYTES // MIB}")
    return int(size > MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
