import itertools
import random

import pytest
import torch
from helpers import COMPUTE_DTYPES, launches, only_native, scattered, to_npu

PLAIN = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *COMPUTE_DTYPES, torch.float64)


def test_every_cast_with_any_strides_and_direction():
    rng = random.Random(0)
    for source_type, target_type in itertools.product((*PLAIN, torch.complex64), repeat=2):
        if source_type.is_complex and not target_type.is_complex:
            continue
        shape = [rng.choice((1, 3, 17, 70)) for _ in range(rng.randint(0, 3))]
        source = scattered((torch.rand(shape) * 100).to(source_type), rng)
        target = scattered(torch.zeros(shape, dtype=target_type), rng)
        for here, there in (("npu", "npu"), ("cpu", "npu"), ("npu", "cpu"), ("npu:0", "npu:1")):
            landing = to_npu(target, there) if there != "cpu" else target.clone()
            landing.copy_(to_npu(source, here))
            assert torch.equal(landing.cpu(), source.to(target_type)), (source_type, target_type, here, there)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_casts_are_exact_for_every_value(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    torch.testing.assert_close(every.npu().float().cpu(), every.float(), rtol=0, atol=0, equal_nan=True)
    midpoints = (every[:-1].double() + every[1:].double()).float() / 2
    nearby = torch.cat([midpoints, midpoints.nextafter(midpoints * 2), torch.tensor([65519.0, 65520.0, 1e-8, 3.4e38])])
    torch.testing.assert_close(nearby.npu().to(dtype).cpu(), nearby.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.int64, torch.complex128])
@pytest.mark.parametrize("shape", [(3, 5, 2), (2, 67, 130), (1, 300, 257)])
def test_permutations(shape, dtype):
    x = torch.randint(200, shape).to(dtype)
    for order in itertools.permutations(range(3)):
        assert torch.equal(x.npu().permute(order).contiguous().cpu(), x.permute(order))


@pytest.mark.parametrize("dtype", [*PLAIN, torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.uint16])
def test_a_fill_stays_inside_its_view(dtype):
    canvas, expected = torch.zeros(9, 40, dtype=dtype, device="npu"), torch.zeros(9, 40, dtype=dtype)
    for tensor in (canvas, expected):
        tensor[1:8:2, 3:37].fill_(3)
        tensor[3, ::5].zero_()
    assert torch.equal(canvas.cpu().view(torch.uint8), expected.view(torch.uint8))


def test_a_fill_that_overflows_is_refused():
    with pytest.raises(RuntimeError, match="overflow"):
        torch.empty(2, dtype=torch.int8, device="npu").fill_(1000)


def test_cat_of_any_layouts_and_dtypes():
    rng = random.Random(0)
    for _ in range(60):
        shape = [rng.choice((1, 2, 5, 33)) for _ in range(rng.randint(1, 4))]
        dim = rng.randrange(-len(shape), len(shape))
        parts = [torch.empty(0)] if rng.random() < 0.2 else []
        for _ in range(rng.randint(1, 4)):
            shape[dim] = rng.choice((1, 3, 8))
            parts.append(scattered(torch.randint(9, shape).to(rng.choice(PLAIN[3:7])), rng))
        on_device = [to_npu(part) for part in parts]
        with only_native():
            actual = torch.cat(on_device, dim)
            into = torch.cat(on_device, dim, out=torch.empty_like(actual))
        expected = torch.cat(parts, dim)
        torch.testing.assert_close([actual.cpu(), into.cpu()], [expected, expected], check_stride=True)


def test_cat_keeps_channels_last():
    x = torch.randn(2, 3, 4, 5, device="npu").contiguous(memory_format=torch.channels_last)
    assert torch.cat([x, x], 1).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda x: x.copy_(x[:4].clone()), "size of tensor"),
        (lambda x: x[1:].copy_(x[:-1]), "single memory location"),
        (lambda x: torch.cat([x.view(2, 3), x.view(3, 2)]), "Sizes of tensors must match"),
        (lambda x: torch.cat([x, x.cpu()]), "same device"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(RuntimeError, match=message):
        mistake(torch.arange(6.0, device="npu"))


def test_resizing_keeps_the_elements_and_views():
    x = torch.arange(4.0, device="npu")
    view = x[1:]
    x.resize_(1 << 20)
    view.neg_()
    assert x[:4].tolist() == [0, -1, -2, -3]


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex128])
def test_a_roll_is_one_launch(dtype):
    rng = random.Random(5)
    for _ in range(30):
        x = scattered(torch.randn([rng.choice((1, 4, 19)) for _ in range(rng.randint(1, 3))]).relu().to(dtype), rng)
        dims = [rng.randrange(-x.dim(), x.dim()) for _ in range(rng.randint(1, 3))]
        shifts, on_npu = [rng.randint(-25, 25) for _ in dims], to_npu(x)
        with launches() as counts:
            result = on_npu.roll(shifts, dims)
        assert counts["native"] == {"roll": 1} and torch.equal(result.cpu(), x.roll(shifts, dims))
