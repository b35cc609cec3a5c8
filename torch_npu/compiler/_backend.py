"""The backend itself: AOTAutograd, and then our passes over each graph that it makes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from torch_npu import _C, _versions
from torch_npu.compiler._elementwise import steps_of
from torch_npu.compiler._fold import fold
from torch_npu.compiler._from_fx import from_fx
from torch_npu.compiler._fuse import fuse
from torch_npu.compiler._ir import Graph
from torch_npu.compiler._layouts import choose_layouts
from torch_npu.compiler._lower import lower
from torch_npu.compiler._outline import outline
from torch_npu.compiler._program import Program, publish
from torch_npu.compiler._resampling import keep_interpolation_whole
from torch_npu.compiler._simplify import simplify
from torch_npu.compiler._sources import sources_of
from torch_npu.compiler._streams import names_streams, run_as_written

_DEFAULTS = {"outline": True, "fuse": True}
_ANY_CHECK = sum(_C.CHECK_KINDS.values())


def _checked(options: dict[str, Any]) -> dict[str, bool]:
    for name, value in options.items():
        if name not in _DEFAULTS:
            raise ValueError(
                f"Unknown option {name!r} for the npu backend. It has {' and '.join(map(repr, _DEFAULTS))}."
            )
        if not isinstance(value, bool):
            raise TypeError(f"The npu backend's option {name!r} must be True or False, but got {value!r}.")
    return _DEFAULTS | options


def _freeze(graph: Graph, weights: set[int]) -> None:
    for position, value in enumerate(graph.inputs):
        value.is_frozen = position in weights
    for op in graph.ops:
        if op.is_view and op.inputs[0].is_frozen:
            for view in op.outputs:
                view.is_frozen = True


def _weights_if_inferring() -> set[int] | None:
    """The positions of the parameters and buffers, or None if the graph being compiled is part of a training step."""
    context = TracingContext.try_get()
    if context is None or not any(name.endswith("inference") for name in context.aot_graph_name or ()):
        return None
    return set(context.fw_metadata.static_input_indices if context.fw_metadata else ())


def optimize(module: fx.GraphModule, options: dict[str, bool], weights: set[int] | None = None) -> Graph:
    graph = from_fx(module)
    simplify(graph)
    if weights is not None:
        choose_layouts(graph)  # whatever the options, since a layout decides the order of sums
        _freeze(graph, weights)
    if options["fuse"]:
        fold(graph)  # before outlining, which would hide a product from what follows it
    if options["outline"]:
        # A run of nothing but elementwise operators is better off as one fused chain.
        outline(graph, lambda op: not op.is_view and not (options["fuse"] and steps_of(op)))
    if options["fuse"]:
        for each in list(graph.with_subgraphs()):
            fuse(each)
    return graph


def compile_graph(traced: fx.GraphModule, options: dict[str, bool] = _DEFAULTS) -> Callable[..., Any]:
    """Compile an ATen graph of AOTAutograd's. The result takes its arguments as one list."""
    weights = _weights_if_inferring()
    graph = optimize(traced, options, weights)
    optimized = lower(graph)
    publish(Program(graph))

    @functools.cache
    def plain() -> Callable[[list[Any]], list[Any]]:
        """The checks and strict mode see each operator, and its line, as they would in eager code."""
        return lower(optimize(traced, dict.fromkeys(_DEFAULTS, False), weights), sources_of(traced))

    def run(inputs: list[Any]) -> list[Any]:
        return (plain() if _C.is_checking(_ANY_CHECK) or _C.is_strict() else optimized)(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def compile_module(module: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Callable[..., Any]:
    chosen = _checked(options)
    if names_streams(module):
        return run_as_written(module)
    keep_interpolation_whole(module)

    def compiler(traced: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return compile_graph(traced, chosen)

    def backward_compiler(traced: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return compile_graph(_versions.without_stray_draws(traced), chosen)

    return aot_autograd(fw_compiler=compiler, bw_compiler=backward_compiler, keep_inference_input_mutations=True)(
        module, inputs
    )
