"""Has Prometheus's `promtool` parse and lint `/metrics`."""

import os
import subprocess
import sys

from tools.server import serve

# promtool exits with this if it parsed the page and has only remarks on style.
_REMARKS = 3
# Dashboards for MindIE ask for these by name, so their abbreviated unit has to stay.
# So do those for vLLM, whose names have a colon.
_KEPT = ("avg_prompt_throughput_toks_per_s ", "avg_generation_throughput_toks_per_s ", "vllm:")


def main() -> int:
    with serve("fixtures/models/llama/model", ["--threads", "1"]) as server:
        server.ask("/infer", {"inputs": "The rope was frozen"})
        page = server.call("/metrics").body.decode()
    command = [os.environ.get("PROMTOOL", "promtool"), "check", "metrics"]
    run = subprocess.run(command, input=page, capture_output=True, text=True)
    remarks = (run.stdout + run.stderr).strip().splitlines()
    print(*remarks, f"promtool exited with {run.returncode}", sep="\n")
    known = all(remark.startswith(_KEPT) for remark in remarks)
    return 0 if run.returncode in (0, _REMARKS) and known else 1


if __name__ == "__main__":
    sys.exit(main())
