"""Builds an archive and a wheel for x86-64 and for Arm, all of which need only glibc 2.17."""

import argparse
import hashlib
import io
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
ARCHITECTURES = ["x86_64", "aarch64"]
# This tag stands for glibc 2.17. Ubuntu 20.04's own pip knows no newer one.
COMPATIBILITY = "manylinux2014"
BESIDE_THE_BINARY = ["CHANGELOG.md", "LICENSE", "README.md", "README.zh.md", "deploy", "docs"]


def version() -> str:
    manifest = tomllib.loads((CHECKOUT / "Cargo.toml").read_text())
    return manifest["workspace"]["package"]["version"]


def archive_path(folder: Path, architecture: str) -> Path:
    return folder / f"jumar-{version()}-linux-{architecture}.tar.gz"


def wheel_path(folder: Path, architecture: str) -> Path:
    (wheel,) = folder.glob(f"jumar-{version()}-*{COMPATIBILITY}_{architecture}*.whl")
    return wheel


def binary_in(wheel: Path) -> bytes:
    with zipfile.ZipFile(wheel) as files:
        return files.read(f"jumar-{version()}.data/scripts/jumar")


def build_wheel(folder: Path, architecture: str) -> None:
    """zig links against the symbols of an old glibc, for any architecture."""
    target = ["--target", f"{architecture}-unknown-linux-gnu", "--compatibility", COMPATIBILITY]
    maturin = [sys.executable, "-m", "maturin", "build", "--release", "--strip", "--zig"]
    subprocess.run([*maturin, *target, "--out", str(folder)], cwd=CHECKOUT, check=True)


def pack(folder: Path, architecture: str) -> None:
    """Puts the wheel's binary in an archive. All files belong to root, as of the last commit."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=CHECKOUT, text=True)

    names = git("ls-files", *BESIDE_THE_BINARY).splitlines()
    files = {name: (CHECKOUT / name).read_bytes() for name in names}
    files["jumar"] = binary_in(wheel_path(folder, architecture))
    path, time = archive_path(folder, architecture), int(git("log", "-1", "--format=%ct"))
    with tarfile.open(path, "w:gz") as archive:
        for name, contents in files.items():
            entry = tarfile.TarInfo(f"{path.name.removesuffix('.tar.gz')}/{name}")
            entry.size, entry.mtime = len(contents), time
            entry.mode = 0o755 if name == "jumar" else 0o644
            archive.addfile(entry, io.BytesIO(contents))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=ARCHITECTURES)
    parser.add_argument("--out", type=Path, default=CHECKOUT / "target/dist")
    arguments = parser.parse_args()

    folder = arguments.out.resolve()
    for architecture in [arguments.only] if arguments.only else ARCHITECTURES:
        build_wheel(folder, architecture)
        pack(folder, architecture)
    built = sorted(folder.glob(f"jumar-{version()}-*"))
    sums = "".join(f"{hashlib.sha256(it.read_bytes()).hexdigest()}  {it.name}\n" for it in built)
    (folder / "SHA256SUMS").write_text(sums)
    print(sums, end="")


if __name__ == "__main__":
    main()
