"""Timing for the benchmarks. Every measurement runs in a fresh fork, so that thread pools never meet."""

import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import torch_npu

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

Step = Callable[[], object]


def in_child(function: Callable[[], Any], timeout: int = 600) -> Any:
    """Return what `function` returns in a forked process, or None if it takes longer than `timeout` seconds."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        signal.alarm(timeout)
        try:
            torch.manual_seed(0)
            with os.fdopen(writer, "w") as pipe:
                json.dump(function(), pipe)
        except Exception:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        text = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status == -signal.SIGALRM:
        return None
    if status != 0:
        raise RuntimeError(f"a measurement ended with status {status}")
    return json.loads(text)


def seconds_per_call(step: Step, budget: float = 0.5) -> float:
    """The median time of a call, device work included, over at least three samples of at least 2 ms."""

    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            step()
        if torch.npu.is_initialized():
            torch.npu.synchronize()
        return (time.perf_counter() - start) / calls

    sample(1)
    calls, samples, end = max(1, int(2e-3 / sample(1))), [], time.perf_counter() + budget
    while len(samples) < 3 or time.perf_counter() < end:
        samples.append(sample(calls))
    return statistics.median(samples)


def time_in_child(build: Callable[[], Step], budget: float = 0.5, timeout: int = 600) -> float | None:
    return in_child(lambda: seconds_per_call(build(), budget), timeout)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, each row as soon as it is measured."""
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


class Peaks(NamedTuple):
    """Operations or bytes a second."""

    vectors: float
    memory: float
    tiles: float  # AMX's, in bfloat16, or zero

    def products(self, dtype: torch.dtype) -> float:
        """Wider types take several products of tiles."""
        return max(self.vectors, self.tiles / {torch.bfloat16: 1, torch.float16: 4, torch.float32: 6}[dtype])

    def __str__(self) -> str:
        tiles = f", {self.tiles / 1e9:.0f} on AMX in bfloat16" if self.tiles else ""
        return f"{self.vectors / 1e9:.0f} GFLOP/s on vectors{tiles}, {self.memory / 1e9:.0f} GB/s read from memory"


def measure_peaks() -> Peaks:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "peak"), Path(__file__).with_name("peak.cpp")
        subprocess.run(["c++", "-std=c++20", "-O2", "-march=native", "-pthread", source, "-o", program], check=True)
        vectors, memory, tiles = subprocess.check_output([program, str(torch.get_num_threads())]).split()
    return Peaks(float(vectors) * 1e9, float(memory) * 1e9, float(tiles) * 1e9 if uses_amx() else 0)


def uses_amx() -> bool:
    def after_a_launch() -> bool:
        torch.ones(1, device="npu")
        return torch_npu._C.uses_amx()

    return bool(in_child(after_a_launch))


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "unknown CPU")
    cores, instructions = len(os.sched_getaffinity(0)), torch_npu._C.instruction_set()
    return f"{model}, {cores} cores, {instructions}{' and AMX' if uses_amx() else ''}, torch {torch.__version__}"
