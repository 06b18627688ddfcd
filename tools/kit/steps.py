"""What the kit does, as commands and the order that they need."""

import math
import sys
from dataclasses import dataclass

from tools.bench.engines import THREADS
from tools.bench.layout import LLAMA_BIN, LLAMA_SOURCE, ROOT, model_file

# One of each kind of layer. The families with video are left out, since that needs ffmpeg.
FIXTURES = ["qwen2", "gemma3", "idefics3", "qwen3_moe", "qwen3_next", "deepseek_v3"]
# The fixtures' heads are too small for flash attention, so these sets are made on the machine.
SETS = ["qwen3", "qwen3_moe"]
STREAMS = [1, 64]
ENGINES = ["jumar", "llama.cpp"]
THREAD_COUNTS = sorted({min(1 << power, THREADS) for power in range(THREADS.bit_length() + 1)})

BUILD = LLAMA_BIN.parent
ONLY_THE_SERVER = [f"-DLLAMA_{it}=OFF" for it in ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP")]
OFFLINE = ["-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_ALL_WARNINGS=OFF"]


@dataclass(frozen=True)
class Step:
    name: str
    command: list[object]
    after: tuple[str, ...] = ()
    runs_jumar: bool = False
    is_timed: bool = False  # It has the machine to itself.
    seconds: float = math.inf  # After so long it has hung, and must not hold up the rest.


@dataclass(frozen=True)
class Setup:
    device: str
    cmake: list[str]
    large: str  # the model that runs on the device
    small: str  # and the one that shows the CPU's scaling
    patience: float = 1  # by which each step's limit is multiplied


# Both engines keep their cache in f16, so attention over other types need not be compiled.
CARD = Setup(
    "cuda:0",
    ["-DGGML_CUDA=ON", "-DGGML_CUDA_FA_QUANTS=f16-f16", "-DGGML_CUDA_NCCL=OFF"],
    large="8b",
    small="1.5b",
)
REHEARSAL = Setup(
    "ggml-cpu",
    [
        "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG",
        "-DCMAKE_C_FLAGS_RELEASE=-O0 -DNDEBUG",
        f"-DCMAKE_PROJECT_ggml_INCLUDE={ROOT}/tools/kit/rehearsal.cmake",
    ],
    large="tiny",
    small="tiny",
    patience=10,
)


def tool(module: str, *arguments: object) -> list[object]:
    return [sys.executable, "-P", "-m", f"tools.{module}", *arguments]


def builds(setup: Setup) -> list[Step]:
    cmake: list[object] = ["cmake", "-S", LLAMA_SOURCE, "-B", BUILD, "-G", "Ninja"]
    cmake += ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *ONLY_THE_SERVER, *OFFLINE]
    ninja: list[object] = ["ninja", "-C", BUILD, "-j", THREADS]
    return [
        Step("configure", [*cmake, *setup.cmake]),
        Step("ggml", [*ninja, "ggml"], ("configure",)),
        Step("llama-server", [*ninja, "llama-server"], ("ggml",)),
    ]


def materials(setup: Setup) -> list[Step]:
    models = dict.fromkeys([setup.large, setup.small])
    steps = [Step(f"model-{it}", tool("kit.models", it, "hf")) for it in models]
    steps += [Step("gguf", tool("kit.models", setup.large, "f16.gguf"), (f"model-{setup.large}",))]
    sets = [(it, tool("parity.make", it, "--out", ROOT / "sets" / it)) for it in SETS]
    return steps + [Step(f"set-{family}", command) for family, command in sets]


def checks(setup: Setup) -> list[Step]:
    device: list[object] = ["--device", setup.device, "--ggml-path", LLAMA_BIN]
    doctor = [ROOT / "jumar", "doctor", model_file(setup.large, "hf"), *device]
    steps = [Step("doctor", doctor, ("ggml", f"model-{setup.large}"), runs_jumar=True, seconds=150)]

    def parity(name: str, folder: str, precision: int, *after: str) -> Step:
        # Several servers share the card, so none may fill it with its cache.
        flags = [*device, "--kv-cache-memory-bytes", "256MiB"]
        flags += ["--quantization", "w8a8"] * (precision == 8)
        command = tool("parity.check", ROOT / folder, "--precision", precision, "--", *flags)
        return Step(f"parity-{name}", command, ("ggml", *after), runs_jumar=True, seconds=90)

    steps += [parity(f"tiny-{it}", f"fixtures/{it}", 16) for it in FIXTURES]
    for family in SETS:
        steps += [parity(f"{family}-{it}", f"sets/{family}", it, f"set-{family}") for it in (16, 8)]
    return steps


def timings(setup: Setup) -> list[Step]:
    needs = {"jumar": ("ggml", f"model-{setup.large}"), "llama.cpp": ("llama-server", "gguf")}
    steps = []
    for streams in STREAMS:
        for engine in ENGINES:
            command = tool("kit.speed", engine, setup.large, setup.device, "--streams", streams)
            is_ours = engine == "jumar"
            steps += [
                Step(
                    f"{engine}-{streams}",
                    command,
                    needs[engine],
                    is_ours,
                    is_timed=True,
                    seconds=90,
                )
            ]
    for threads in THREAD_COUNTS:
        command = tool("kit.speed", "jumar", setup.small, "cpu", "--threads", threads)
        after = (f"model-{setup.small}",)
        steps += [
            Step(f"threads-{threads}", command, after, runs_jumar=True, is_timed=True, seconds=90)
        ]
    return steps


def all_steps(setup: Setup) -> list[Step]:
    """Each comes after those that it needs."""
    return [*builds(setup), *materials(setup), *checks(setup), *timings(setup)]
