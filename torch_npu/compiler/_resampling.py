"""Keeps interpolation whole, for its native kernels.

PyTorch's Python dispatcher would split it into gathers and arithmetic while AOTAutograd traces, whatever table of
decompositions a backend gives.
"""

from typing import Any

import torch
from torch import fx
from torch._dispatch.python import no_python_dispatcher


def _has_fixed_shape(node: fx.Node) -> bool:
    example = node.meta.get("example_value")
    if not isinstance(example, torch.Tensor):
        return False
    return example.device.type == "npu" and all(isinstance(size, int) for size in example.shape)


def _interpolate_whole(*args: Any, **kwargs: Any) -> Any:
    with no_python_dispatcher():
        return torch.nn.functional.interpolate(*args, **kwargs)


def keep_interpolation_whole(module: fx.GraphModule) -> None:
    """Symbolic sizes are left to the decompositions, since ATen's own code would fix them."""
    calls = (node for node in module.graph.nodes if node.target is torch.nn.functional.interpolate)
    fixed = [node for node in calls if all(map(_has_fixed_shape, (node, *node.all_input_nodes)))]
    for node in fixed:
        node.target = _interpolate_whole
    if fixed:
        module.recompile()
