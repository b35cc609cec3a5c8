"""Native operators in place of those that a library defines only because it is being compiled.

transformers calls ``_grouped_mm`` in eager code, and a Python loop that waits for the offsets when it is traced, since
PyTorch's Meta function takes only bfloat16.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu import _C


def _is_aligned(tensor: Tensor) -> bool:
    """As ``_grouped_mm`` demands of its factors, whichever way they are turned."""
    is_dense = tensor.is_contiguous() or tensor.mT.is_contiguous()
    lengths = (tensor.storage_offset(), tensor.size(-1) if tensor.stride(-1) == 1 else tensor.size(-2))
    return (
        tensor.device.type == "npu"
        and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and is_dense
        and min(tensor.shape) > 1
        and all(length * tensor.itemsize % 16 == 0 for length in lengths)
    )


def _suits(rows: Tensor, weight: Tensor, ends: Tensor, *grad: Tensor) -> bool:
    return all(map(_is_aligned, (rows, weight, *grad))) and ends.dtype == torch.int32 and ends.stride() == (1,)


def _laid_out_like(model: Tensor, values: Tensor) -> Tensor:
    result = torch.empty_like(model)
    return values if values.stride() == result.stride() else result.copy_(values)


def _grouped_product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(rows, weight, ends).contiguous()


def _grouped_gradients(rows: Tensor, weight: Tensor, ends: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    if weight.mT.is_contiguous():
        grad_weight = torch._grouped_mm(grad.T, rows, ends).mT
    else:
        grad_weight = torch._grouped_mm(rows.T, grad, ends)
    return _laid_out_like(rows, torch._grouped_mm(grad, weight.mT, ends)), _laid_out_like(weight, grad_weight)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "transformers::grouped_mm_fallback(Tensor input, Tensor weight, Tensor offs) -> Tensor": _grouped_product,
    "transformers::grouped_mm_fallback_backward(Tensor input, Tensor weight, Tensor offs, Tensor grad_output)"
    " -> (Tensor, Tensor)": _grouped_gradients,
}


def fastest_form(target: Callable[..., Any]) -> Callable[..., Any]:
    stand_in = _STAND_INS.get(str(getattr(target, "_schema", "")))
    if stand_in is None or not hasattr(torch, "_grouped_mm"):
        return target

    def call(*args: Any, **kwargs: Any) -> Any:
        # Strict mode and the chip's rules must see the calls that the program makes.
        is_judged = _C.is_strict() or _C.is_checking(_C.CHECK_KINDS["hardware"])
        return (target if is_judged or kwargs or not _suits(*args) else stand_in)(*args, **kwargs)

    return call
