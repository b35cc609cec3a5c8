import random

import pytest
import torch
import torch.nn.functional as F
from helpers import COMPUTE_DTYPES, launches, needs_torch, only_native, output_of, scattered, to_npu

BLAS_DTYPES = (torch.float64, torch.complex64, torch.complex128)
# The dimensions of the addend and the two factors.
FORMS = {
    "mm": (None, "mk", "kn"),
    "bmm": (None, "bmk", "bkn"),
    "addmm": ("mn", "mk", "kn"),
    "baddbmm": ("bmn", "bmk", "bkn"),
    "addmv": ("m", "mk", "k"),
    "dot": (None, "k", "k"),
}


def widened(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def assert_rounded_once(actual, exact, depth):
    sums = torch.finfo(torch.promote_types(actual.dtype, torch.float32)).eps * 8 * (depth + 4)
    torch.testing.assert_close(widened(actual.cpu()), exact, rtol=torch.finfo(actual.dtype).eps * 0.51, atol=sums)


def random_operands(name, dtype, rng):
    sizes = {letter: rng.choice((1, 1, 2, 5, 16, 33, 70)) for letter in "mnk"} | {"b": rng.choice((1, 3))}
    addend, *factors = ([sizes[letter] for letter in dims] if dims else None for dims in FORMS[name])
    if addend is not None and rng.random() < 0.5:
        addend = [rng.choice((1, size)) for size in addend[rng.randrange(len(addend) + 1) :]]
    operands = [scattered(torch.randn(shape, dtype=dtype), rng) for shape in (addend, *factors) if shape is not None]
    if rng.random() < 0.2:
        operands[-1] = operands[-1][:1].expand_as(operands[-1])
    return operands, sizes["k"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in FORMS for dtype in COMPUTE_DTYPES + (BLAS_DTYPES if name.endswith("mm") else ())],
)
def test_products_with_any_strides(name, dtype):
    rng, function = random.Random(0), getattr(torch, name)
    for _ in range(25):
        operands, depth = random_operands(name, dtype, rng)
        factors = {"beta": rng.choice((0, 1, -0.5)), "alpha": rng.choice((1, 2))} if FORMS[name][0] else {}
        exact = function(*map(widened, operands), **factors)
        on_device = list(map(to_npu, operands))
        out = to_npu(scattered(torch.full(exact.shape, torch.nan, dtype=dtype), rng))
        with launches() as counts:
            results = [function(*on_device, **factors), function(*on_device, **factors, out=out)]
            if factors and operands[0].shape == exact.shape:
                results.append(getattr(on_device[0], name + "_")(*on_device[1:], **factors))
        assert counts["native"][name] == len(results)
        assert results[0].is_contiguous()
        for result in results:
            assert_rounded_once(result, exact, depth)


@pytest.mark.parametrize("dtype", COMPUTE_DTYPES + BLAS_DTYPES[:1])
def test_a_long_sum_is_rounded_once(dtype):
    a, b = torch.ones(3, 6000, dtype=dtype), torch.ones(6000, 2, dtype=dtype)
    assert torch.equal((a.npu() @ b.npu()).cpu(), torch.full((3, 2), 6000.0).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_empty_products_and_a_zero_beta(dtype):
    def ones(*shape):
        return torch.ones(shape, dtype=dtype, device="npu")

    assert torch.mm(ones(0, 3), ones(3, 2)).shape == (0, 2)
    assert torch.mm(ones(2, 0), ones(0, 2)).tolist() == [[0, 0], [0, 0]]
    assert torch.addmm(ones(2), ones(1, 0), ones(0, 2), beta=3).tolist() == [[3, 3]]
    assert torch.addmm(ones(2) * torch.nan, ones(1, 4), ones(4, 2), beta=0).tolist() == [[4, 4]]
    assert torch.mv(ones(2, 4), ones(4)).tolist() == [4, 4]


def test_conjugate_views():
    a, b = torch.randn(2, 5, 5, dtype=torch.complex128)
    torch.testing.assert_close((a.npu().mH @ b.npu().conj()).cpu(), a.mH @ b.conj())
    torch.testing.assert_close(torch.addmm(a.npu().conj(), a.npu(), b.npu()).cpu(), a.conj() + a @ b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_output_may_be_an_operand_or_need_resizing(dtype):
    host = torch.randn(130, 130, dtype=dtype)
    square, out = host.npu(), torch.empty(0, dtype=dtype, device="npu")
    assert_rounded_once(torch.mm(square, square, out=out), widened(host) @ widened(host), 130)
    assert_rounded_once(
        torch.addmm(square[0], square, square, out=square), widened(host[0]) + widened(host) @ widened(host), 130
    )


@pytest.mark.parametrize("dtype", COMPUTE_DTYPES)
@pytest.mark.parametrize("activation", [F.relu, F.gelu])
def test_fused_activation(dtype, activation):
    operands = [torch.randn(shape, dtype=dtype) for shape in ((37,), (20, 9), (9, 37))]
    on_device = [operand.npu() for operand in operands]
    with only_native():
        actual = torch._addmm_activation(*on_device, use_gelu=activation is F.gelu)
    assert_rounded_once(actual, activation(torch.addmm(*map(widened, operands))), 9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
@needs_torch("2.8", "out_dtype")
def test_half_products_can_return_float32(name, dtype):
    operands, depth = random_operands(name, dtype, random.Random(3))
    function, on_device = getattr(torch, name), list(map(to_npu, operands))
    for options in ({}, {"out": torch.empty(0, device="npu")}):
        actual = function(*on_device, out_dtype=torch.float32, **options)
        assert actual.dtype == torch.float32
        assert_rounded_once(actual, function(*map(widened, operands)), depth)
    with pytest.raises(RuntimeError, match="out_dtype must be the same as input dtype or fp32"):
        function(*on_device, out_dtype=torch.float64)
    row = on_device[-1].new_ones(1, 2)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.mm(row, row, out_dtype=torch.float32)


def test_bad_arguments_name_their_cause():
    a = torch.ones(2, 3, device="npu")
    for call, message in (
        (lambda: a @ a, "cannot be multiplied"),
        (lambda: a @ a.T.half(), "same dtype"),
        (lambda: a @ a.T.cpu(), "same device"),
        (lambda: a.cpu() @ a.T, "same device"),
        (lambda: torch.addmm(a, a, a.T), "size"),
        (lambda: a[0, :2].addmm_(a, a.T), "Bad in-place call|dimension"),
        (lambda: torch.bmm(a, a.T), "3D tensor"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()
    assert (a @ a.T).tolist() == [[3, 3], [3, 3]]


def test_openblas_is_ours_and_leaves_other_thread_counts_alone():
    output_of("""
        import numpy, scipy.linalg, threadpoolctl

        def pools():
            return {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

        before = pools()
        square = torch.ones(200, 200, dtype=torch.float64, device="npu")
        assert (square @ square).cpu().eq(200).all()
        after = pools()
        assert before.items() <= after.items(), (before, after)
        assert [count for path, count in after.items() if path not in before and "scipy_openblas32" in path] == [1]
    """)


@pytest.mark.parametrize(
    "multiply",
    [
        lambda x: torch.mm(x, x, out=torch.empty_like(x, dtype=torch.float32)),
        lambda x: torch.addmm(x.new_ones((), dtype=torch.float32), x, x),
        lambda x: x @ x.long(),
    ],
)
def test_half_products_refuse_other_dtypes_as_the_cpu_does(multiply):
    messages = set()
    for device in ("cpu", "npu"):
        with pytest.raises(RuntimeError, match="Half") as caught:
            multiply(torch.ones(2, 2, dtype=torch.float16, device=device))
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_amx_can_be_switched_off():
    source = """
        import torch, torch_npu
        ones = torch.ones(256, 256, device="npu")
        print((ones @ ones).mean().item(), torch_npu._C.uses_amx())
    """
    assert output_of(source, TORCH_NPU_AMX_DISABLE=" 1 ").split() == ["256.0", "False"]
