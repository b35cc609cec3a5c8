"""Library models on npu beside the tuned CPU, Inductor and ONNX Runtime, and their hot kernels beside the peaks."""

import argparse
import functools
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import library_models
import torch
from harness import DTYPES, describe_machine, in_child, measure_peaks, print_table
from library_models import DECODING, INFERENCE, MODELS, Side

# With a malloc that keeps its pages, which any user can have, PyTorch's CPU kernels meet no page faults.
TUNED = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
SIDES = {
    "tuned CPU": ("cpu", "eager", "float32"),
    "Inductor": ("cpu", "inductor", "float32"),
    "ONNX Runtime": ("cpu", "onnxruntime", "float32"),
    "fp32": ("npu", "eager", "float32"),
    "fp16": ("npu", "eager", "float16"),
    "bf16": ("npu", "eager", "bfloat16"),
    "compiled": ("npu", "npu", "float32"),
}
EAGER = [(dtype, "tuned CPU") for dtype in DTYPES]
COMPILED = [("compiled", peer) for peer in ("fp32", "Inductor", "ONNX Runtime")]


@functools.cache
def process_of(side: str) -> subprocess.Popen[str]:
    """Each side has its own, so that their thread pools never meet. It ends when its input closes."""
    environment = os.environ | {"PYTHONWARNINGS": "ignore"} | (TUNED if SIDES[side][0] == "cpu" else {})
    command = [sys.executable, library_models.__file__, *SIDES[side]]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(sides: list[str], request: str = "") -> list[float]:
    for side in sides:
        print(request, file=process_of(side).stdin, flush=True)
    return [float(process_of(side).stdout.readline()) for side in sides]


def take_turns(name: str, sides: list[str], rounds: int) -> dict[str, list[float]]:
    norms = ask(sides, name)
    if not all(math.isclose(norm, norms[0], rel_tol=0.1) for norm in norms):
        raise RuntimeError(f"The sides disagree on {name}: {dict(zip(sides, norms, strict=True))}")
    turns = [[ask([side])[0] for side in sides] for _ in range(rounds)]
    return dict(zip(sides, map(list, zip(*turns, strict=True)), strict=True))


def speed_rows(names: list[str], rounds: int) -> Iterator[list[str]]:
    ratios: dict[tuple[str, str], list[float]] = {pair: [] for pair in EAGER + COMPILED}
    for name in names:
        pairs = EAGER + (COMPILED if name in INFERENCE else COMPILED[:1] if name.endswith("Qwen3 training") else [])
        times = take_turns(name, [side for side in SIDES if any(side in pair for pair in pairs)], rounds)
        for ours, peer in pairs:
            ratios[ours, peer].append(statistics.median(b / a for a, b in zip(times[ours], times[peer], strict=True)))
        cells = (f"{found[-1]:.2f}" if pair in pairs else "" for pair, found in ratios.items())
        yield [name, f"{statistics.median(times['tuned CPU']) * 1e3:.0f}", *cells]
    for title, summary in (("Geometric mean", statistics.geometric_mean), ("Worst", min)):
        yield [f"**{title}**", "", *(f"**{summary(found):.2f}**" if found else "" for found in ratios.values())]


def kernel_totals(name: str, side: Side) -> dict[str, Counter[str]]:
    """Each kernel's microseconds, operations and bytes, in the quickest of several steps."""
    step = library_models.build(name, side)

    def profile_step() -> dict[str, Counter[str]]:
        with torch.profiler.profile() as profile:
            step().cpu()
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(str(Path(folder, "trace.json")))
            events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
        totals: dict[str, Counter[str]] = defaultdict(Counter)
        for event in (event for event in events if event.get("cat") == "kernel"):
            cost = event["args"]
            kernel = re.sub(r".*(attention|_foreach_).*", r"\1", event["name"])
            products = cost["operations"] if cost["unit"] == "cube" else 0
            totals[kernel].update(time=event["dur"], operations=products, bytes=cost["bytes"])
        return totals

    step()
    return min((profile_step() for _ in range(4)), key=lambda totals: sum(each["time"] for each in totals.values()))


def kernel_rows(names: list[str]) -> Iterator[list[str]]:
    peaks = measure_peaks()
    print(f"Peaks: {peaks}", file=sys.stderr)
    cases = [(name, dtype) for name in names for dtype in (DTYPES if name in DECODING else ["fp32"])]
    for name, dtype in cases:
        totals = in_child(functools.partial(kernel_totals, name, Side("npu", dtype=DTYPES[dtype])))
        whole = sum(each["time"] for each in totals.values())
        for kernel, total in sorted(totals.items(), key=lambda item: -item[1]["time"]):
            if total["time"] >= whole / 12:
                seconds = total["time"] * 1e-6
                flops = total["operations"] / seconds
                arithmetic, memory = flops / peaks.vectors, total["bytes"] / seconds / peaks.memory
                on_tiles = f", {flops / peaks.products(DTYPES[dtype]):.0%} of tiles" if peaks.tiles else ""
                bound = (
                    f"{arithmetic:.0%} of vectors{on_tiles}" if arithmetic > memory else f"{memory:.0%} of bandwidth"
                )
                title = f"{name}, {dtype}" if name in DECODING else name
                yield [title, f"`{kernel}`", f"{seconds * 1e3:.1f}", f"{total['time'] / whole:.0%}", bound]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression on the names")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--kernels", action="store_true", help="the hot kernels' shares of the peaks")
    options = parser.parse_args()
    names = [name for name in (MODELS | DECODING if options.kernels else MODELS) if re.search(options.only, name)]
    print(describe_machine())
    if options.kernels:
        print_table(["Model", "Kernel", "ms", "Of the kernels' time", "Of the peak"], kernel_rows(names))
    else:
        ratios = [*(f"npu {dtype}" for dtype in DTYPES), *(f"Compiled vs {peer}" for _, peer in COMPILED)]
        print_table(["Model", "Tuned CPU, ms", *ratios], speed_rows(names, options.rounds))


if __name__ == "__main__":
    main()
