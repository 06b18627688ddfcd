"""The kit's entry point: it unpacks the file that it is in, and hands over to `tools.kit.run`."""

import os
import sys
import tempfile
from pathlib import Path
from zipfile import ZipFile


def main() -> None:
    folder = os.environ.get("JUMAR_KIT_DIR") or Path(tempfile.gettempdir(), "jumar-kit")
    root = Path(folder).resolve()
    with ZipFile(sys.argv[0]) as kit:
        for name in kit.namelist():
            # A file that is written again looks new, and would be compiled again.
            if not (root / name).is_file() or (root / name).read_bytes() != kit.read(name):
                kit.extract(name, root)
    (root / "jumar").chmod(0o755)
    os.environ.update(
        JUMAR=str(root / "jumar"),
        JUMAR_BENCH_DIR=str(root),
        HF_HUB_CACHE=str(root / "hub"),
        HF_HUB_OFFLINE="1",
        PYTHONPATH=os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")])),
        PYTHONUNBUFFERED="1",
    )
    # -P keeps the `tools` of a checkout that it is started in from standing in for the kit's.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "tools.kit.run", *sys.argv[1:]])


if __name__ == "__main__":
    main()
