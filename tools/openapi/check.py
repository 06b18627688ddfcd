"""Runs schemathesis on a server of a tiny checkpoint, once in each dialect."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.openapi import MODEL_NAME
from tools.server import serve

MODEL = "fixtures/models/qwen2_5_vl/model"
CHECKS = "not_a_server_error,response_schema_conformance,content_type_conformance"


def passes(dialect: str, options: list[str]) -> bool:
    # With a single port the server has no /stopService. It is excluded below all the same.
    flags = ["--dialect", dialect, "--served-model-name", MODEL_NAME, "--threads", "1"]
    flags += ["--max-model-len", "256"]
    hooks = {"SCHEMATHESIS_HOOKS": "tools.openapi.hooks", "PYTHONPATH": str(Path.cwd())}
    with serve(MODEL, flags) as server, tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "schemathesis.cli", "run"]
        command += [f"http://127.0.0.1:{server.port}/openapi.json", "--checks", CHECKS]
        command += ["--exclude-path", "/stopService", "--max-redirects", "0"]
        command += ["--suppress-health-check", "all", "--warnings", "off", *options]
        found = subprocess.run(command, cwd=scratch, env=os.environ | hooks).returncode

        # A stream that fails has already sent its 200, so only the log shows that.
        lines = server.log.read_text().splitlines()
        faults = [line for line in lines if "outcome=failed" in line or "panicked" in line]
        generated = sum("generated_tokens=" in line for line in lines)
        print(*faults[:20], f"{dialect}: {generated} requests reached the model", sep="\n")
        return not found and not faults and generated > 0 and server.call("/health").status == 200


def main() -> None:
    dialects = ["openai", "mindie"]
    parser = argparse.ArgumentParser(description=__doc__, epilog="Others go to schemathesis.")
    parser.add_argument("--dialect", choices=dialects)
    arguments, options = parser.parse_known_args()
    chosen = [arguments.dialect] if arguments.dialect else dialects
    results = [passes(dialect, options) for dialect in chosen]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
