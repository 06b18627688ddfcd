"""Holds a server to the answers in DIR/cases.json. Standard library only.

Without --url it starts `$JUMAR serve`, with whatever follows `--` as extra flags.
"""

import argparse
import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from tools.parity.compare import Json, Tolerance, Verdict, judge, tolerance_for
from tools.server import Client, ServerError, serve, split_flags, unwind_on_signals


def run_cases(client: Client, cases: list[Json], tolerance: Tolerance) -> list[Verdict]:
    """Sends the cases one by one, then all at once, printing a line for each answer."""
    model = client.served_model()

    def ask(case: Json) -> Verdict:
        try:
            response = client.ask(case["path"], case["request"] | {"model": model})
        except ServerError as error:
            return Verdict(failure=str(error))
        return judge(response, case["expected"], tolerance)

    verdicts = []
    with ThreadPoolExecutor(len(cases)) as pool:
        for mode, send in (("alone", map), ("together", pool.map)):
            for case, verdict in zip(cases, send(ask, cases), strict=True):
                print(f"{mode:8} {case['name']:13} {_describe(verdict)}", flush=True)
                verdicts.append(verdict)
    return verdicts


def _describe(verdict: Verdict) -> str:
    if verdict.failure:
        return f"FAIL {verdict.failure}"
    tie = ", stopped at a near tie" if verdict.stopped_at_tie else ""
    return f"ok   {verdict.steps:2} steps, worst {verdict.worst:.4f}, mean {verdict.mean:.4f}{tie}"


def _figure(verdicts: list[Verdict], cases: list[Json], tolerance: Tolerance) -> str:
    passed = sum(verdict.failure is None for verdict in verdicts)
    compared = sum(verdict.steps for verdict in verdicts)
    possible = 2 * sum(len(case["expected"]["tokens"]) for case in cases)
    return (
        f"{passed}/{len(verdicts)} answers match, {compared}/{possible} steps compared, "
        f"worst error {max(verdict.worst for verdict in verdicts):.4f} (limit {tolerance.each}), "
        f"worst mean {max(verdict.mean for verdict in verdicts):.4f} (limit {tolerance.mean})"
    )


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    own, flags = split_flags(argv)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path, metavar="DIR")
    parser.add_argument("--precision", type=int, choices=(16, 8), default=16)
    parser.add_argument("--url", help="a running server, such as http://127.0.0.1:8000")
    parser.add_argument("--timeout", type=float, default=600, help="seconds per start or request")
    arguments = parser.parse_args(own)
    if not (arguments.dir / "cases.json").is_file():
        parser.error(f"{arguments.dir} has no cases.json; tools.parity.make writes it")
    if arguments.url and not arguments.url.startswith("http://"):
        parser.error("--url must start with http://")
    if arguments.url and flags:
        parser.error("serve flags cannot reach a server given by --url")
    return arguments, flags


def main() -> int:
    arguments, flags = _parse(sys.argv[1:])
    unwind_on_signals()
    suite = json.loads((arguments.dir / "cases.json").read_text(encoding="utf-8"))
    tolerance = tolerance_for(suite["family"], arguments.precision)
    title = (
        f"{suite['family']} seed {suite['seed']} ({suite.get('layout', 'hub')}), "
        f"precision {arguments.precision}"
    )

    server: contextlib.AbstractContextManager[Client]
    if arguments.url:
        url = urlsplit(arguments.url)
        server = contextlib.nullcontext(Client(url.port or 80, url.hostname))
    else:
        model = suite.get("hub_id") or str((arguments.dir / "model").resolve())
        server = serve(model, flags, seconds=arguments.timeout)
    try:
        with server as client:
            client.timeout = arguments.timeout
            verdicts = run_cases(client, suite["cases"], tolerance)
            client.served_model()  # It must have survived them.
    except ServerError as error:
        print(f"FAIL {title}: {error}")
        return 1
    failed = any(verdict.failure for verdict in verdicts)
    print(f"{'FAIL' if failed else 'PASS'} {title}: {_figure(verdicts, suite['cases'], tolerance)}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
