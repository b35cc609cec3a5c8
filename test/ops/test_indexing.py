import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, assert_follows_meta, assert_near
from helpers import COMPUTE_DTYPES, only_native, scattered, to_npu

every_dtype = pytest.mark.parametrize("dtype", COMPUTE_DTYPES)


def random_case(rng, dtype):
    """A tensor, a dimension, a vector of positions in it, and positions shaped for gather."""
    shape = [rng.choice((1, 3, 20)) for _ in range(rng.randint(1, 3))]
    dim = rng.randrange(len(shape))
    index_shape = [rng.randint(1, 30 if other == dim else size) for other, size in enumerate(shape)]
    vector = torch.randint(shape[dim], (index_shape[dim],), dtype=rng.choice((torch.int32, torch.int64)))
    tensors = (9 * torch.rand(shape)).to(dtype), vector, torch.randint(shape[dim], index_shape)
    return dim, *(scattered(tensor, rng) for tensor in tensors)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32, torch.int64, torch.complex128])
def test_elements_of_any_size_are_selected(dtype):
    rng = random.Random(0)
    for _ in range(25):
        dim, x, vector, index = random_case(rng, dtype)
        assert_agrees(lambda x, i, d=dim: x.index_select(d, i), x, vector, roundings=0)
        assert_agrees(lambda x, i, d=dim: x.gather(d - x.dim(), i), x, index, roundings=0)


@every_dtype
def test_repeated_positions_accumulate(dtype):
    rng = random.Random(1)
    for _ in range(25):
        dim, x, vector, index = random_case(rng, dtype)
        rows = scattered(torch.randn_like(x.index_select(dim, vector)), rng)
        assert_agrees(lambda x, s, i, d=dim: x.index_add(d, i, s, alpha=-2), x, rows, vector, differentiable=2)
        source = scattered(torch.randn(index.shape).to(dtype), rng)
        assert_agrees(lambda x, s, i, d=dim: x.scatter_add(d, i, s), x, source, index, differentiable=2)


@every_dtype
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"scale_grad_by_freq": True}])
def test_embedding_matches_the_cpu(dtype, options):
    for rows, shape in ((5, (40, 30)), (900, (7,)), (5, ())):
        weight, tokens = torch.randn(rows, 37).to(dtype), torch.randint(rows, shape)
        assert_agrees(lambda w, i: F.embedding(i, w, **options), weight, tokens, differentiable=1)


def test_advanced_indexing_matches_the_cpu():
    rng = random.Random(2)
    x = torch.randn(4, 5, 6, 7)
    for _ in range(40):
        dims = rng.sample(range(4), rng.randint(1, 4))
        indices = [torch.randint(-x.size(dim), x.size(dim), rng.choice(((3,), (2, 1), (2, 3)))) for dim in dims]

        def select(x, *indices, dims=dims):
            return x[tuple(indices[dims.index(dim)] if dim in dims else slice(None) for dim in range(4))]

        assert_agrees(select, x, *indices, roundings=0)
        assert_follows_meta(select, x, *indices)
        permuted = scattered(x, rng)
        assert_near(select(to_npu(permuted), *(index.npu() for index in indices)), select(x, *indices), 0)


def test_gradients_of_selections_are_native():
    x, index = torch.randn(5, 4, device="npu", requires_grad=True), torch.tensor([[1, 1, 3, 0]], device="npu")
    for result in (x.gather(0, index), x.index_select(0, index[0]), F.embedding(index, x)):
        with only_native():
            result.backward(result.detach())


@pytest.mark.parametrize("position", [5, -6, 2**40])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: F.embedding(i, x),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.gather(0, i[None]),
        lambda x, i: x[i],
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: x.scatter_add(0, i[None], x),
        lambda x, i: torch.ops.aten.embedding_dense_backward(x[:2], i, 5, -1, False),
    ],
)
def test_an_index_out_of_range_is_named_with_the_size(call, position):
    x = torch.ones(5, 2, device="npu")
    with pytest.raises(RuntimeError, match=f"index {position} is out of bounds for dimension 0 with size 5"):
        call(x, torch.tensor([0, position], device="npu")).cpu()
    assert x.sum().item() == 10


def test_an_index_on_the_host_is_refused_where_cuda_refuses_it():
    x, index = torch.ones(5, 2, device="npu"), torch.tensor([1])
    for call in (
        partial(F.embedding, index, x),
        partial(x.index_select, 0, index),
        partial(x.cpu().index_add, 0, index.npu(), x[:1]),
        partial(x.cpu().index_select, 0, index.npu()),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            call()
    assert x[index].tolist() == [[1, 1]]


@every_dtype
@pytest.mark.parametrize("accumulate", [False, True])
def test_elements_are_stored_at_subscripts(dtype, accumulate):
    rng = random.Random(2)
    for _ in range(40):
        shape = [rng.choice((1, 3, 40)) for _ in range(rng.randint(1, 3))]
        count, dims = rng.choice((1, 5, 300)), rng.sample(range(len(shape)), rng.randint(1, len(shape)))
        subscripts = [torch.randint(-size, size, (count,)) if dim in dims else None for dim, size in enumerate(shape)]
        target = torch.randint(4, shape).to(dtype)
        full = torch.ops.aten.index(target, subscripts).shape
        values = torch.randint(2, full[rng.randint(0, len(full)) :]).to(dtype)
        if not accumulate:  # the CPU does not say which of several writes stays, so they all write the same
            values = torch.ops.aten.index(torch.randn(shape).to(dtype), subscripts)
        expected = torch.ops.aten.index_put_(target.double(), subscripts, values.double(), accumulate)
        on_npu = (
            target.npu(),
            [each if each is None else each.npu() for each in subscripts],
            to_npu(scattered(values, rng)),
        )
        with only_native():
            result = torch.ops.aten.index_put_(*on_npu, accumulate)
        assert torch.equal(result.cpu(), expected.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64])
def test_the_last_of_several_writes_stays(dtype):
    rows, source = torch.randint(50, (900,)), (9 * torch.randn(900, 70)).to(dtype)
    expected = torch.zeros(60, 70, dtype=dtype)
    for row, values in zip(rows, source, strict=True):
        expected[row] = values
    rows, source = rows.npu(), source.npu()
    with only_native():
        results = [torch.zeros(60, 70, dtype=dtype, device="npu") for _ in range(3)]
        results[0][rows] = source
        results[1].index_copy_(0, rows, source)
        results[2].scatter_(0, rows[:, None].expand_as(source), source)
    assert all(torch.equal(result.cpu(), expected) for result in results)


@every_dtype
def test_a_number_is_scattered(dtype):
    rng = random.Random(3)
    for _ in range(30):
        dim, x, _, index = random_case(rng, dtype)
        assert_agrees(lambda x, index, dim=dim: x.scatter(dim, index, -2.5), x, index)
        assert_follows_meta(lambda x, index, dim=dim: x.scatter(dim, index, -2.5), x, index)


@every_dtype
@pytest.mark.parametrize("largest", [True, False])
def test_topk_picks_what_the_cpu_picks_even_among_ties(dtype, largest):
    for length, k in [(1, 1), (2, 2), (16, 4), (16, 16), (67, 40), (700, 3), (5000, 50)]:
        x = torch.randn(12, length)
        x[0], x[1], x[2, ::3], x[3, ::2], x[4, 1:] = x[0].round(), 1, torch.nan, torch.inf, -torch.inf
        on_npu = x.to("npu", dtype)
        with only_native():
            found = on_npu.topk(k, largest=largest)
        expected = x.to(dtype).topk(k, largest=largest)
        torch.testing.assert_close([each.cpu() for each in found], list(expected), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
def test_whole_numbers_are_counted_natively(dtype):
    for bounds in [(1,), (1300,), (-7, 8, 4), (9, -2000, -3), (2.0, 11.0, 3.0), (2**23 - 5, 2**23)]:
        with only_native():
            result = torch.arange(*bounds, dtype=dtype, device="npu")
        assert result.tolist() == list(range(*map(int, bounds)))


def test_a_store_out_of_range_is_an_index_error():
    x, index = torch.zeros(3, 2).npu(), torch.tensor([3]).npu()
    for store in (lambda: x.index_put_((index,), x.new_ones(2)), lambda: x.index_copy_(0, index, x.new_ones(1, 2))):
        torch.npu.synchronize()
        with pytest.raises(IndexError, match="index 3 is out of bounds for dimension 0 with size 3"):
            store()


@every_dtype
@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "amin"])
@pytest.mark.parametrize("include_self", [False, True])
def test_repeated_positions_are_reduced(dtype, reduce, include_self):
    rng = random.Random(4)
    cases = [(dim, x, index) for dim, x, _, index in (random_case(rng, dtype) for _ in range(8))]
    cases += [
        (0, torch.rand(500, width).to(dtype), torch.randint(500, (900, 1)).expand(-1, width)) for width in (3, 43)
    ]
    for dim, x, index in cases:
        source = (torch.rand(index.shape) + 0.5).to(dtype)
        source.view(-1)[::97], source.view(-1)[5::101] = torch.nan, -torch.inf
        expected = x.double().scatter_reduce(dim, index, source.double(), reduce, include_self=include_self)
        on_npu = to_npu(x), dim, to_npu(index), source.npu(), reduce
        with only_native():
            result = torch.scatter_reduce(*on_npu, include_self=include_self)
        rtol = torch.finfo(dtype).eps * (8 if dtype == torch.float32 else 0.51)
        torch.testing.assert_close(result.cpu().double(), expected, rtol=rtol, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize("width", [2, 4, 5, 64, 65, 140_000])
def test_rows_of_any_length_are_moved(width):
    x, index = torch.randn(3, width), torch.tensor([2, 0, 1])
    assert torch.equal(x.npu().index_select(0, index.npu()).cpu(), x[index])
    assert torch.equal(x.npu().index_copy_(0, index.npu(), x[index].npu() + 1).cpu(), x + 1)


@pytest.mark.parametrize("reduce", ["amax", "amin", "prod"])
def test_a_few_indices_reduce_into_a_large_half_target(reduce):
    target, index, source = torch.ones(200_000).half(), torch.tensor([5, 199_999, 5]), torch.tensor([2, -3, 4]).half()
    result = target.npu().scatter_reduce_(0, index.npu(), source.npu(), reduce)
    assert torch.equal(result.cpu(), target.scatter_reduce_(0, index, source, reduce))
