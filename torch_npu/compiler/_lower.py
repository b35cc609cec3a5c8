"""From a graph to the executable that runs it."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, cast

import torch

from torch_npu import _C
from torch_npu.compiler._epilogues import with_frozen_weight
from torch_npu.compiler._fuse import Fused
from torch_npu.compiler._ir import KNOWN_NAMESPACES, Graph, Op, Value, leaves, map_values
from torch_npu.compiler._stand_ins import fastest_form

# The schema types that take each kind of value as it is.
_ACCEPTED: dict[type | tuple[type, ...], tuple[str, ...]] = {
    torch.Tensor: ("Tensor",),
    (torch.SymBool, bool): ("bool", "number"),
    (torch.SymInt, int): ("int", "number"),
    (torch.SymFloat, float): ("float", "number"),
}


def _accepts(formal: Any, given: Any) -> bool:
    if isinstance(formal, torch.OptionalType):
        return _accepts(formal.getElementType(), given)
    if isinstance(given, list | tuple):
        return isinstance(formal, torch.ListType) and all(_accepts(formal.getElementType(), item) for item in given)
    if not isinstance(given, Value):
        return True
    return str(formal) in next((names for kind, names in _ACCEPTED.items() if isinstance(given.example, kind)), ())


def _needs_no_python(op: Op) -> bool:
    if op.schema is None or op.target.namespace not in KNOWN_NAMESPACES or not op.traced:
        return False
    given = op.named_arguments()
    return all(_accepts(formal.type, given.get(formal.name)) for formal in op.schema.arguments)


def _python_call(op: Op) -> Callable[[list[Any]], list[Any]]:
    target = fastest_form(op.target)

    def call(inputs: list[Any]) -> list[Any]:
        args, kwargs = op.arguments_with(inputs)
        result = target(*args, **kwargs)
        return leaves(result) if op.traced else [result]

    return call


class _Lowering:
    def __init__(self, graph: Graph, callees: dict[Graph, _C.Executable], sources: dict[str, _C.Source]) -> None:
        values = itertools.chain(graph.inputs, *(op.outputs for op in graph.ops))
        self.slots = {value: slot for slot, value in enumerate(values)}
        self.last_uses = graph.last_uses()
        self.callees = callees
        unused = [self.slots[value] for value in graph.inputs if value not in self.last_uses]
        self.executable = _C.Executable(len(self.slots), unused, [self.slots[value] for value in graph.outputs])
        for position, op in enumerate(graph.ops):
            results = [self.slots[value] if value in self.last_uses else -1 for value in op.outputs]
            expired = [self.slots[value] for value in op.inputs if self.last_uses[value] == position]
            self._add(with_frozen_weight(op), results, expired)
            if op.name in sources:
                self.executable.set_last_source(sources[op.name])

    def _with_slots(self, tree: Any) -> Any:
        return map_values(list(tree) if isinstance(tree, tuple) else tree, lambda value: _C.Slot(self.slots[value]))

    def _add(self, op: Op, *places: list[int]) -> None:
        if isinstance(op.target, Graph):
            self.executable.add_call(self.callees[op.target], self._with_slots(op.args), *places)
            return
        if isinstance(op.target, Fused):
            outputs = [(value.example.dtype, cast(tuple[int, ...], value.order)) for value in op.outputs]
            self.executable.add_fused(op.target.steps, outputs, self._with_slots(op.args), *places)
            return
        if _needs_no_python(op):
            arguments = {name: self._with_slots(given) for name, given in op.named_arguments().items()}
            with contextlib.suppress(TypeError):  # a constant that only Python's call converts
                self.executable.add_operator(op.schema.name, op.schema.overload_name, arguments, *places)
                return
        self.executable.add_python(_python_call(op), self._with_slots(op.inputs), *places)


def lower(graph: Graph, sources: dict[str, _C.Source] | None = None) -> Callable[[list[Any]], list[Any]]:
    """Return a function that consumes a list of inputs, as AOTAutograd calls it."""
    executables: dict[Graph, _C.Executable] = {}
    for each in reversed(list(graph.with_subgraphs())):
        executables[each] = _Lowering(each, executables, sources or {}).executable
    executable, constants, aliased = executables[graph], graph.constants, graph.aliased_outputs

    def run(inputs: list[Any]) -> list[Any]:
        inputs += constants
        outputs = executable.run(inputs)
        for position in aliased:
            outputs[position] = outputs[position].detach()
        return outputs

    return run
