"""Tidying that changes no value, and makes equal computations look equal."""

from collections import Counter

import torch

from torch_npu.compiler._ir import Graph, Op, Value, aten

RESHAPE = aten.reshape.default
_ALIASES = (aten.detach.default, aten.alias.default)
_SIZES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)


def simplify(graph: Graph) -> None:
    _drop_unit_factors(graph)
    _drop_needless_views(graph)
    _remove_unused_views(graph)
    _hoist_sizes(graph)


def _drop_unit_factors(graph: Graph) -> None:
    """As in ``x / 1.0``, where the result is only read to make new tensors, so nothing could tell it from ``x``."""
    if any(op.may_write for op in graph.ops):
        return
    sharing = (op for op in graph.ops if op.is_view or not op.traced or "unsafe_" in str(op.target))
    aliased = set(graph.outputs).union(*(op.inputs for op in sharing))
    same: dict[Value, Value] = {}
    ops = []
    for original in graph.ops:
        op = original.with_inputs(same)
        scales = op.target in (aten.mul.Tensor, aten.div.Tensor) and not op.kwargs and len(op.inputs) == 1
        if scales and op.args[1] == 1 and op.outputs[0] not in aliased and _is_like(op.args[0], op.outputs[0]):
            same[op.outputs[0]] = op.args[0]
        else:
            ops.append(op)
    graph.ops = ops


def _is_like(value: Value, other: Value) -> bool:
    """A complex product would turn an infinity into NaN."""
    return not value.example.is_complex() and value.kind == other.kind and value.strides == other.strides


def _drop_needless_views(graph: Graph) -> None:
    same: dict[Value, Value] = {}
    producers: dict[Value, Op] = {}
    ops = []
    for original in graph.ops:
        op = original.with_inputs(same)
        source = producers.get(op.inputs[0]) if op.inputs else None
        if op.target in (aten.view.default, aten._unsafe_view.default):
            # Also, unlike a view, this works when a kernel lays its result out otherwise than tracing expected.
            viewed = source.args[0] if source and source.target is RESHAPE else op.args[0]
            op = Op(op.name, RESHAPE, (viewed, *op.args[1:]), op.kwargs, op.outputs)
        if op.target in _ALIASES or (
            op.target in (RESHAPE, aten.expand.default) and op.args[0].shape == op.outputs[0].shape
        ):
            same[op.outputs[0]] = op.args[0]
        elif op.target is aten.t.default and source and source.target is aten.t.default:
            same[op.outputs[0]] = source.args[0]
        else:
            ops.append(op)
            producers.update(dict.fromkeys(op.outputs, op))
    graph.ops = ops
    outputs = [same.get(value, value) for value in graph.outputs]
    holders = Counter(graph.inputs + outputs)
    graph.aliased_outputs = [
        position for position, value in enumerate(graph.outputs) if value in same and holders[same[value]] > 1
    ]
    graph.outputs = outputs


def _remove_unused_views(graph: Graph) -> None:
    needed, kept = set(graph.outputs), []
    for op in reversed(graph.ops):
        if not op.is_view or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    graph.ops = kept[::-1]


def _hoist_sizes(graph: Graph) -> None:
    """Compute sizes first. Only the first layer to need one computes it, which would make that layer differ."""
    early, hoisted, rest = set(graph.inputs), [], []
    for op in graph.ops:
        is_size = len(op.outputs) == 1 and isinstance(op.outputs[0].example, torch.SymInt)
        is_pure = op.target in _SIZES or not isinstance(op.target, torch._ops.OperatorBase)
        if is_size and is_pure and early.issuperset(op.inputs):
            early.update(op.outputs)
            hoisted.append(op)
        else:
            rest.append(op)
    graph.ops = hoisted + rest
