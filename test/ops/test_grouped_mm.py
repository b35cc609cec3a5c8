import pytest
import torch
from helpers import COMPUTE_DTYPES, findings_of, held_stream, launches, needs_torch, output_of

pytestmark = needs_torch("2.9", "_grouped_mm")

# Large and small groups, an empty one, and some positions that are in none.
ENDS, LENGTH = [8, 8, 11, 400, 424], 432
SHAPES = {
    "rows": ((LENGTH, 48), (5, 48, 40)),
    "columns": ((5, 40, 48), (48, LENGTH)),
    "depth": ((40, LENGTH), (LENGTH, 48)),
}


def offsets(ends=ENDS):
    return torch.tensor(ends, dtype=torch.int32, device="npu")


def reference(a, b, ends=ENDS):
    positions = torch.arange(LENGTH)
    member = (
        (positions >= torch.tensor([0, *ends[:-1]])[:, None]) & (positions < torch.tensor(ends)[:, None])
    ).double()
    equation = "gm,mk,gkn->mn" if b.dim() == 3 else "gn,gmk,kn->mn" if a.dim() == 3 else "gk,mk,kn->gmn"
    return torch.einsum(equation, member, a, b)


def assert_rounded_once(actual, exact):
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=torch.finfo(actual.dtype).eps * 0.51, atol=1e-4)


@pytest.mark.parametrize("dtype", COMPUTE_DTYPES)
@pytest.mark.parametrize("form", SHAPES)
def test_a_product_and_its_gradients_are_a_command_each(form, dtype):
    factors = [torch.randn(shape).to(dtype) for shape in SHAPES[form]]
    wide = [each.double().requires_grad_() for each in factors]
    expected = reference(*wide)
    grad = torch.randn(expected.shape).to(dtype)
    on_npu, grad_on_npu, ends = [each.npu().requires_grad_() for each in factors], grad.npu(), offsets()
    with held_stream(), launches() as counts:
        result = torch._grouped_mm(*on_npu, ends)
        gradients = torch.autograd.grad(result, on_npu, grad_on_npu)
    assert counts["native"] == {"_grouped_mm": 3}
    exact = expected, *torch.autograd.grad(expected, wide, grad.double())
    for pair in zip((result, *gradients), exact, strict=True):
        assert_rounded_once(*pair)


def test_batches_need_no_offsets():
    a, b = torch.randn(3, 5, 8), torch.randn(3, 7, 8).mT
    assert_rounded_once(torch._grouped_mm(a.npu(), b.npu()), a.double() @ b.double())


def test_a_replay_reads_the_offsets_anew():
    a, b = (torch.randn(shape) for shape in SHAPES["rows"])
    operands, graph = (a.npu(), b.npu(), offsets()), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = torch._grouped_mm(*operands)
    for ends in (ENDS, [0, 100, 200, 200, LENGTH]):
        operands[2].copy_(offsets(ends))
        graph.replay()
        assert_rounded_once(result, reference(a.double(), b.double(), ends))


@pytest.mark.parametrize("ends", [[-1, 2], [3, 2], [2, 5]])
def test_bad_offsets_are_named(ends):
    with pytest.raises(RuntimeError, match="expected offs to ascend from 0 to at most 4, but group"):
        torch._grouped_mm(torch.ones(4, 8).npu(), torch.ones(2, 8, 8).npu(), offsets(ends)).cpu()


def test_rows_in_no_group_are_not_read():
    def program():
        a = torch.empty(8, 8, device="npu")
        a[:5] = 1
        assert torch._grouped_mm(a, torch.ones(2, 8, 8, device="npu"), offsets([2, 5])).sum().item() == 5 * 64

    assert not findings_of(program, "uninitialized", "races")


def test_strict_mode_waits_as_the_chip_does():
    source = """
        a, b, ends = torch.ones(4, 8).npu(), torch.ones(2, 8, 8).npu(), torch.tensor([1, 4]).int().npu()
        print(torch._grouped_mm(a, b, ends).sum().item(), torch_npu.launch_counts()["native"]["mm"])
    """
    assert output_of(source, TORCH_NPU_STRICT="1").split() == ["256.0", "2"]


@pytest.mark.parametrize("width, turned", [(48, True), (48, False), (7, True)])
def test_compiled_experts_of_transformers_use_it_where_it_serves(width, turned):
    import transformers.integrations.moe  # noqa: F401

    def experts(rows, weight, ends):
        return torch.ops.transformers.grouped_mm_fallback(rows, weight.mT if turned else weight, ends).sin()

    given = [torch.randn(LENGTH, width), torch.randn((5, 40, width) if turned else (5, width, 40)) / 4]
    wide, on_npu = ([each.to(place).requires_grad_() for each in given] for place in (torch.float64, "npu"))
    experts(*wide, offsets().cpu()).sum().backward()
    torch.compiler.reset()
    with launches() as counts:
        torch.compile(experts, backend="npu", fullgraph=True)(*on_npu, offsets()).sum().backward()
    assert counts["native"].get("_grouped_mm", 0) == (3 if width == 48 else 0)
    for actual, exact in zip(on_npu, wide, strict=True):
        torch.testing.assert_close(actual.grad.cpu().double(), exact.grad, rtol=1e-4, atol=1e-4)
