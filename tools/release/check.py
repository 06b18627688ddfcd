"""Checks what each archive needs of its system, and has it answer a prompt under emulation."""

import argparse
import re
import subprocess
import tarfile
import tempfile
from pathlib import Path

from tools.release.build import ARCHITECTURES, CHECKOUT, archive_path, binary_in, wheel_path
from tools.server import start

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GLIBC = (2, 17)
PARTS_OF_GLIBC = re.compile(r"lib(c|dl|m|pthread|rt|util)\.so\.\d|ld-linux.*")
# The first has no AVX. The second has the dot product and little else, as a Kunpeng 920 does.
CPUS = {"x86_64": "Nehalem", "aarch64": "neoverse-n1"}
EMULATED_SECONDS = 900


def require(condition: object, problem: str) -> None:
    if not condition:
        raise SystemExit(problem)


def check_needs(binary: Path) -> str:
    """The newest glibc whose symbols the binary asks for."""
    elf = subprocess.check_output(["readelf", "--dynamic", "--version-info", binary], text=True)
    libraries = re.findall(r"\(NEEDED\).*\[(.+)\]", elf)
    foreign = [name for name in libraries if not PARTS_OF_GLIBC.fullmatch(name)]
    require(libraries and not foreign, f"it needs {foreign}, which glibc does not have")
    versions = re.findall(r"Name: GLIBC_([\d.]+)", elf)
    newest = max(tuple(map(int, version.split("."))) for version in versions)
    require(newest <= GLIBC, f"it needs glibc {newest}")
    return ".".join(map(str, newest))


def first_answer(command: list[object], model: str) -> str:
    question = [{"role": "user", "content": "The capital of France is"}]
    serve = [*command, "serve", model, "--max-model-len", 256]
    with start(serve, seconds=EMULATED_SECONDS) as server:
        server.timeout = EMULATED_SECONDS
        body = {"messages": question, "temperature": 0, "max_tokens": 8}
        answer = server.ask("/v1/chat/completions", body)["choices"][0]["message"]["content"]
        kernels = re.search(r"(\w+) kernels", server.log.read_text())
    require("Paris" in answer, f"it answered {answer!r}")
    return f"{answer!r}, with {kernels[1] if kernels else 'unknown'} kernels"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=ARCHITECTURES)
    parser.add_argument("--dist", type=Path, default=CHECKOUT / "target/dist")
    parser.add_argument("--sysroots", type=Path, required=True, help="see README.md")
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()

    subprocess.run(["sha256sum", "--check", "SHA256SUMS"], cwd=arguments.dist, check=True)
    for architecture in [arguments.only] if arguments.only else ARCHITECTURES:
        with tempfile.TemporaryDirectory() as folder:
            with tarfile.open(archive_path(arguments.dist, architecture)) as archive:
                archive.extractall(folder, filter="data")
            (binary,) = Path(folder).glob("*/jumar")
            in_wheel = binary_in(wheel_path(arguments.dist, architecture))
            require(in_wheel == binary.read_bytes(), "the wheel has another binary")
            print(f"ok {architecture}: it needs glibc {check_needs(binary)}", flush=True)

            sysroot = arguments.sysroots / f"{architecture}-conda-linux-gnu/sysroot"
            # Without the variable, the old loader would find the host's own libraries.
            libraries = ["-L", sysroot, "-E", f"LD_LIBRARY_PATH={sysroot}/lib64"]
            command = [f"qemu-{architecture}", "-cpu", CPUS[architecture], *libraries, binary]
            print(f"ok {architecture}: {first_answer(command, arguments.model)}", flush=True)


if __name__ == "__main__":
    main()
