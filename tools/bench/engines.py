"""How each engine is started, paused, weighed and stopped."""

import os
import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..server import Client, Process, ServerError, free_ports
from .client import BenchError, Timing, generate
from .layout import HERE, LLAMA_BIN, ROOT, TOOLS_ENV, VLLM_ENV, model_file

CPUS = sorted(os.sched_getaffinity(0))
THREADS = len(CPUS)


@dataclass(frozen=True)
class Case:
    model: str
    precision: int
    workload: str
    context: int  # tokens per sequence
    sequences: int
    binary: str | None = None  # a build of jumar other than $JUMAR

    @property
    def caches_prefixes(self) -> bool:
        return self.workload == "agents"


@dataclass(frozen=True)
class Launch:
    command: list[object]
    weights: list[Path]
    env: dict[str, str] = field(default_factory=dict)


def jumar(case: Case, ports: list[int]) -> Launch:
    folder = model_file(case.model, "hf")
    command = [case.binary or os.environ["JUMAR"], "serve", folder, "--port", ports[0]]
    command += ["--management-port", ports[1], "--metrics-port", ports[2], "--threads", THREADS]
    command += ["--max-model-len", case.context]
    command += ["--no-enable-prefix-caching"] * (not case.caches_prefixes)
    command += ["--speculative-config", '{"method": "none"}'] * (case.binary is None)
    return Launch(
        command + ["--quantization", f"w{case.precision}a8"] * (case.precision < 16), [folder]
    )


def earlier_jumar(case: Case, ports: list[int]) -> Launch:
    return jumar(replace(case, binary=os.environ["JUMAR_EARLIER"]), ports)


def llama_cpp(case: Case, ports: list[int]) -> Launch:
    kind = {16: "f16", 8: "q8_0", 4: "q4_0"}[case.precision]
    files = [model_file(case.model, f"{kind}.gguf")]
    command: list[object] = [LLAMA_BIN / "llama-server", "-m", files[0]]
    command += ["--host", "127.0.0.1", "--port", ports[0]]
    command += ["-t", THREADS, "-np", case.sequences, "-c", case.context * case.sequences]
    command += ["--cache-prompt" if case.caches_prefixes else "--no-cache-prompt"]
    command += ["--cache-ram", 0, "--offline", "--no-ui", "--fit", "off"]
    if case.model == "vlm":
        files.append(model_file(case.model, f"mmproj-{kind}.gguf"))
        command += ["--mmproj", files[1]]
    flash = "off" if case.context > 2048 else "on"  # it slows decoding at long context
    return Launch([*command, "--flash-attn", flash], files)


def openvino(case: Case, ports: list[int]) -> Launch:
    static = case.precision == 8 and case.workload in ("prefill", "serve", "agents")  # or slower
    folder = model_file(case.model, "ov-w8a8" if static else f"ov-{case.precision}")
    kv_precision = "f16" if case.precision == 16 or case.workload == "long" else "u8"
    command = [TOOLS_ENV / "bin/python", HERE / "openvino_server.py", folder, ports[0], THREADS]
    return Launch([*command, kv_precision, 512, int(case.caches_prefixes)], [folder])


def vllm(case: Case, ports: list[int]) -> Launch:
    folder = model_file(case.model, "hf" if case.precision == 16 else "hf-w8a8")
    command: list[object] = [VLLM_ENV / "bin/python", "-m", "vllm.entrypoints.openai.api_server"]
    command += ["--model", folder, "--host", "127.0.0.1", "--port", ports[0]]
    command += ["--max-model-len", case.context, "--max-num-seqs", case.sequences]
    command += ["--no-enable-prefix-caching"] * (not case.caches_prefixes)
    command += ["--enforce-eager", "--dtype", "float32"]
    env = {
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CPUS)),
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "LD_PRELOAD": str(VLLM_ENV / "lib/libtcmalloc_minimal.so"),
    }
    return Launch(command, [folder], env)


Launcher = Callable[[Case, list[int]], Launch]
OURS: dict[str, Launcher] = {"jumar": jumar, "earlier": earlier_jumar}
PEERS: dict[str, Launcher] = {"llama.cpp": llama_cpp, "openvino": openvino, "vllm": vllm}


def default_peers(case: Case) -> list[str]:
    """The peers that win somewhere; for `long` only the winner, as each needs a slow prefill."""
    if case.workload == "long":
        return ["openvino"]
    if case.model == "moe":  # It is not prepared for OpenVINO.
        return ["llama.cpp"]
    if case.model == "hybrid":  # The transformers that OpenVINO's exporter needs has no Qwen3.5.
        return ["llama.cpp"]
    return ["llama.cpp", "openvino"]


def load_into_page_cache(path: Path) -> None:
    if not path.exists():
        raise BenchError(f"{path} is missing: run setup-peers")
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        with file.open("rb", buffering=0) as stream:
            while stream.read(1 << 20):
                pass


class Server(Process):
    """An engine that is frozen except during its turns."""

    def __init__(self, name: str, case: Case, flags: Sequence[str] = ()) -> None:
        ports = free_ports(3)
        launch = (OURS | PEERS)[name](case, ports)
        for path in launch.weights:
            load_into_page_cache(path)
        self.name, self.port, self.model = name, ports[0], ""
        self.may_cache = case.caches_prefixes
        self.started = time.perf_counter()
        env = launch.env | {"HF_HUB_OFFLINE": "1"}
        super().__init__([*launch.command, *flags], ROOT / f"{name}.log", env)

    def wait_until_ready(self) -> None:
        client = Client(self.port)
        self.await_route(client, "/v1/models", seconds=600)
        self.model = client.served_model()

    def request(self, path: str, **fields: object) -> Timing:
        timing = generate(self.port, path, {"model": self.model} | fields)
        if timing.cached_tokens and not self.may_cache:
            raise BenchError(f"a prompt cache helped with {timing.cached_tokens} tokens")
        return timing

    @contextmanager
    def turn(self) -> Iterator[None]:
        self.signal_group(signal.SIGCONT)
        try:
            yield
        except (BenchError, ServerError) as error:
            raise BenchError(f"{self.name}: {error} (see {self.log})") from error
        finally:
            self.signal_group(signal.SIGSTOP)

    def read_processes(self, name: str) -> Iterator[str]:
        """A /proc file of every process in the group."""
        for file in Path("/proc").glob(f"[0-9]*/{name}"):
            with suppress(OSError):
                if os.getpgid(int(file.parent.name)) == self.pid:
                    yield file.read_text()

    def peak_rss_mib(self) -> float:
        """The processes' high-water marks, added up; mapped files count."""
        marks = re.findall(r"VmHWM:\s*(\d+)", "".join(self.read_processes("status")))
        return sum(map(int, marks)) / 1024

    def cpu_seconds(self) -> float:
        """The CPU time that the processes have used so far."""
        times = (stat.rpartition(")")[2].split()[11:13] for stat in self.read_processes("stat"))
        return sum(int(user) + int(system) for user, system in times) / os.sysconf("SC_CLK_TCK")

    def foreign_cpu_seconds(self) -> float:
        """A counter of the CPU time that went to neither this engine nor the client."""
        rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
        ours = [row for row in rows if row[0] in {f"cpu{cpu}" for cpu in CPUS}]
        busy = (1, 2, 3, 8)  # user, nice, system, and stolen by the hypervisor
        ticks = sum(int(row[column]) for row in ours for column in busy)
        return ticks / os.sysconf("SC_CLK_TCK") - self.cpu_seconds() - time.process_time()

    def close(self) -> None:
        self.signal_group(signal.SIGKILL)
        self.process.wait()
