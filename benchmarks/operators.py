"""Single operators beside stock PyTorch, and beside this machine's measured peak FLOP/s and bandwidth."""

import argparse
import functools
import re
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from harness import DTYPES, Step, describe_machine, in_child, measure_peaks, print_table, time_in_child


@dataclass
class Kernel:
    function: Callable[..., object]
    shapes: list[tuple[int, ...]]
    flops: float = 0  # for the kernels that arithmetic bounds
    elements: float = 0  # read and written, for those that memory bounds

    def build(self, device: str, dtype: torch.dtype) -> Step:
        return functools.partial(self.function, *(torch.randn(shape).to(device, dtype) for shape in self.shapes))


def product(rows: int, inner: int, columns: int) -> Kernel:
    work = {"flops": 2 * rows * inner * columns} if rows > 4 else {"elements": inner * columns}
    return Kernel(F.linear, [(rows, inner), (columns, inner)], **work)


def convolution(channels: int, side: int, window: int, groups: int = 1) -> Kernel:
    shapes = [(8, channels, side, side), (channels, channels // groups, window, window)]
    flops = 2 * 8 * side**2 * channels * channels // groups * window**2
    return Kernel(functools.partial(F.conv2d, padding=window // 2, groups=groups), shapes, flops)


BIG = (8192, 2048)
ELEMENTS = BIG[0] * BIG[1]
KERNELS = {
    "linear 1024x1024x1024": product(1024, 1024, 1024),
    "linear 16x2048x8192": product(16, 2048, 8192),
    "linear 1x8192x8192": product(1, 8192, 8192),
    "bmm 512 of 32x32x32": Kernel(torch.bmm, [(512, 32, 32)] * 2, 2 * 512 * 32**3),
    "conv 3x3, 128 channels": convolution(128, 28, 3),
    "conv 1x1, 256 channels": convolution(256, 28, 1),
    "conv 3x3 depthwise": convolution(144, 56, 3, groups=144),
    "attention 8x1024x64": Kernel(F.scaled_dot_product_attention, [(1, 8, 1024, 64)] * 3, 4 * 8 * 1024**2 * 64),
    "add": Kernel(torch.add, [BIG] * 2, elements=3 * ELEMENTS),
    "gelu": Kernel(F.gelu, [BIG], elements=2 * ELEMENTS),
    "max pool, channels last": Kernel(
        lambda x: F.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1), [(8, 112, 112, 64)], elements=8 * 112**2 * 64 * 5 / 4
    ),
    "batch norm, 7x7 maps": Kernel(
        lambda x, mean: F.batch_norm(x, mean, mean.abs()), [(64, 1024, 7, 7), (1024,)], elements=2 * 64 * 1024 * 49
    ),
    "scale channels, 7x7 maps": Kernel(torch.mul, [(64, 1024, 7, 7), (64, 1024, 1, 1)], elements=2 * 64 * 1024 * 49),
    "layer norm": Kernel(lambda x: F.layer_norm(x, BIG[1:]), [BIG], elements=2 * ELEMENTS),
    "softmax": Kernel(lambda x: x.softmax(-1), [BIG], elements=2 * ELEMENTS),
    "sum over rows": Kernel(lambda x: x.sum(0), [BIG], elements=ELEMENTS),
    "transpose": Kernel(lambda x: x.t().contiguous(), [BIG], elements=2 * ELEMENTS),
}

SMALL = {
    "add (native)": Kernel(torch.add, [(8, 8)] * 2),
    "multiply by a number (native)": Kernel(lambda x: x * 0.5, [(8, 8)]),
    "mm (native)": Kernel(torch.mm, [(8, 8)] * 2),
    "sum (native)": Kernel(torch.sum, [(8, 8)]),
    "clone (native)": Kernel(torch.clone, [(8, 8)]),
    "atan2 (library)": Kernel(torch.atan2, [(8, 8)] * 2),
    "cumsum (library)": Kernel(lambda x: x.cumsum(0), [(8, 8)]),
    "floor (library)": Kernel(torch.floor, [(8, 8)]),
    "floor in place (library)": Kernel(torch.floor_, [(8, 8)]),
    "fmod (library)": Kernel(torch.fmod, [(8, 8)] * 2),
    "sort (library)": Kernel(torch.sort, [(8, 8)]),
}


def seconds(kernel: Kernel, device: str, dtype: torch.dtype) -> float:
    return time_in_child(lambda: kernel.build(device, dtype), budget=0.3) or float("inf")


def launch_cost(name: str) -> list[str]:
    """In one process, since neither side uses threads. They take turns, and the best turn counts."""
    steps = [SMALL[name].build(device, torch.float32) for device in ("cpu", "npu")]
    turns = [[timeit.timeit(step, number=1000) * 1e3 for step in steps] for _ in range(100)]
    cpu, npu = map(min, zip(*turns, strict=True))
    return [name, f"{cpu:.2f}", f"{npu:.2f}", f"{npu / cpu:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression on the names")
    only = re.compile(parser.parse_args().only)
    peaks = measure_peaks()
    print(f"{describe_machine()}: {peaks}")

    def rate(kernel: Kernel, device: str, dtype: torch.dtype) -> str:
        work, peak = (kernel.flops, peaks.vectors) if kernel.flops else (kernel.elements * dtype.itemsize, peaks.memory)
        speed = work / seconds(kernel, device, dtype)
        return f"{speed / 1e9:.0f} ({speed / peak:.0%})"

    sides = [("cpu", torch.float32), *(("npu", dtype) for dtype in DTYPES.values())]
    print_table(
        ["Kernel", "Unit", "CPU fp32", *(f"npu {name}" for name in DTYPES)],
        (
            [name, "GFLOP/s" if kernel.flops else "GB/s", *(rate(kernel, *side) for side in sides)]
            for name, kernel in KERNELS.items()
            if only.search(name)
        ),
    )
    small = (name for name in SMALL if only.search(name))
    print_table(
        ["8 x 8 operator", "CPU, µs", "npu, µs", "npu / CPU"],
        (in_child(lambda n=name: launch_cost(n)) for name in small),
    )


if __name__ == "__main__":
    main()
