"""Compiled inference: folded operators, channels last, and weights that are packed once."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_near
from helpers import COMPUTE_DTYPES, held_stream, launches
from torch import nn

import torch_npu


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def normalised(inputs, outputs, kernel, activation, **options):
    norm = nn.BatchNorm2d(outputs)
    for values in (norm.running_mean, norm.bias, norm.weight):
        values.uniform_(-1, 1)
    norm.running_var.uniform_(0.5, 2)
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options), norm, activation)


class Convolutions(nn.Module):
    """A layer for each algorithm: direct, Winograd's two, depthwise, pointwise, grouped, transposed, few outputs."""

    def __init__(self):
        super().__init__()
        self.stem = normalised(3, 40, 5, nn.Hardswish(), stride=2)
        self.body = nn.Sequential(
            normalised(40, 40, 3, nn.ReLU6(), bias=False),
            normalised(40, 40, 5, nn.SiLU(), groups=40),
            normalised(40, 40, 1, nn.Identity()),
        )
        self.head = nn.Sequential(
            normalised(40, 200, 1, nn.GELU()),
            normalised(200, 200, 3, nn.LeakyReLU(0.1)),
            normalised(200, 200, 3, nn.ReLU(), groups=200, stride=2),
            normalised(200, 20, 3, nn.Tanh(), groups=2),
            nn.MaxPool2d(3, 1, 1),
            nn.ConvTranspose2d(20, 35, 4, 2, 1),
            nn.Conv2d(35, 2, 3),
        )

    def forward(self, x):
        x = self.stem(x)
        return self.head(F.relu(self.body(x) + x))


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.gain = nn.Linear(130, 300), nn.Linear(300, 130), nn.Parameter(torch.randn(130))

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x))) * self.gain


MODELS = {
    "convolutions": (Convolutions, (2, 3, 37, 30)),
    "products": (Products, (3, 23, 130)),
    "one row": (Products, (1, 130)),
}


def exact_result(model, x):
    return copy.deepcopy(model).cpu().double()(x.cpu().double())


@pytest.mark.parametrize("dtype", COMPUTE_DTYPES)
@pytest.mark.parametrize("name", MODELS)
def test_results_are_right_and_the_same_when_packed_and_when_checked(name, dtype):
    kind, shape = MODELS[name]
    model, x = kind().eval().to("npu", dtype), torch.randn(shape).to("npu", dtype)
    fast = torch.compile(model, backend="npu", fullgraph=True)
    first = fast(x)
    assert_near(first, exact_result(model, x), roundings=4)
    assert first.stride() == model(x).stride()
    with launches() as counts:
        assert torch.equal(fast(x), first)
    assert not {"native_batch_norm", "add", "mul", "gelu", "relu", "fused_elementwise"} & counts["native"].keys()
    with torch_npu.check("all"):
        assert torch.equal(fast(x), first)


def test_a_convolution_takes_its_norm_residual_and_activation():
    with torch_npu.compiler.record() as programs:
        torch.compile(Convolutions().eval().npu(), backend="npu", options={"outline": False})(
            torch.randn(1, 3, 9, 9).npu()
        )
    ops = json.loads(programs[0].to_json())["maingraph"]
    folded = [op for op in ops if op["type"] == "_npu_compiler::convolution"]
    assert [op["attributes"]["activation"] for op in folded[:4]] == ["hardswish", "clamp", "silu", "relu"]
    assert [op["type"] for op in ops].count("_npu_compiler::reorder") == 2


def on_another_stream(weight):
    stream = torch.npu.Stream()
    stream.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(stream):
        weight.data.mul_(2)
    torch.npu.current_stream().wait_stream(stream)


def while_queued(weight):
    with held_stream():
        weight.data.neg_()


def by_an_optimizer(weight, **options):
    weight.grad = torch.randn_like(weight)
    with held_stream():
        torch.optim.Adam([weight], lr=0.1, **options).step()


def in_new_storage(weight):
    values, storage = weight.data * 3, weight.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size)
    weight.data.copy_(values)


CHANGES = {
    "in place": lambda weight: weight.mul_(2),
    "through data": lambda weight: weight.data.add_(0.1),
    "one element": lambda weight: weight.data.view(-1)[-1:].fill_(9),
    "by a library operator": lambda weight: weight.data.erfinv_().nan_to_num_(0, 0, 0).fmod_(0.01),
    "as out": lambda weight: torch.atan2(weight.data.clone(), weight.data.clone(), out=weight.data),
    "by index": lambda weight: weight.data.index_copy_(0, torch.tensor([1]).npu(), weight[:1] * 50),
    "from the host": lambda weight: weight.data.copy_(torch.randn(weight.shape)),
    "from pinned memory": lambda weight: weight.data.copy_(torch.randn(weight.shape).pin_memory(), non_blocking=True),
    "as bytes": lambda weight: weight.untyped_storage().fill_(0),
    "at random": lambda weight: weight.data.normal_(),
    "replaced": lambda weight: setattr(weight, "data", weight.data * -2),
    "in new storage": in_new_storage,
    "after a lazy clone": lambda weight: (torch._lazy_clone(weight.data), weight.data.mul_(2)),
    "on another stream": on_another_stream,
    "while queued": while_queued,
    "by foreach Adam": lambda weight: by_an_optimizer(weight, foreach=True),
    "by fused Adam": lambda weight: by_an_optimizer(weight, fused=True),
}


def small_network():
    layers = nn.Conv2d(4, 24, 3), nn.BatchNorm2d(24), nn.Conv2d(24, 24, 1), nn.Flatten(2), nn.Linear(36, 40)
    model = nn.Sequential(*layers).eval().npu()
    return model, torch.compile(model, backend="npu"), torch.randn(3, 4, 8, 8).npu()


def test_a_frozen_weight_that_changes_by_any_route_gives_the_new_answer():
    model, fast, x = small_network()
    original = copy.deepcopy(model.state_dict())
    for route, change in CHANGES.items():
        for weight in (model[0].weight, model[1].weight, model[2].weight, model[4].weight):
            model.load_state_dict(original)
            before = [fast(x) for _ in range(3)][-1]
            change(weight)
            for _ in range(3):  # unpacked, packing, packed
                after = fast(x)
                assert not torch.equal(after, before), route
                assert_near(after, exact_result(model, x))


@pytest.mark.parametrize("captures_model", [False, True])
def test_a_replay_that_changes_a_frozen_weight_gives_the_new_answer(captures_model):
    model, fast, x = small_network()
    update, inference = torch.npu.NPUGraph(), torch.npu.NPUGraph()
    with torch.npu.graph(update):  # before anything is frozen
        model[4].weight.mul_(-1.5)
    result = fast(x)
    if captures_model:
        with torch.npu.graph(inference):
            result = fast(x)
    for _ in range(2):
        update.replay()
        for _ in range(3):
            if captures_model:
                inference.replay()
            assert_near(result if captures_model else fast(x), exact_result(model, x))


def test_packed_weights_are_not_device_memory():
    _, fast, x = small_network()
    before = torch.npu.memory_allocated()
    for _ in range(3):
        fast(x)
    assert torch.npu.memory_allocated() == before


def test_sizes_may_change_from_call_to_call():
    model = Convolutions().eval().npu()
    fast = torch.compile(model, backend="npu", dynamic=True)
    for shape in [(2, 3, 20, 24), (3, 3, 64, 70), (2, 3, 20, 24)]:
        x = torch.randn(shape).npu()
        assert_near(fast(x), exact_result(model, x), roundings=4)


class Tied(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(40, 12, kernel, kernel))

    def forward(self, x):
        return F.conv_transpose2d(F.conv2d(x, self.weight).relu(), self.weight)


CORNERS = {
    "a tied 1x1 weight": (lambda: Tied(1), 8),
    "a tied 3x3 weight": (lambda: Tied(3), 20),
    "one channel between": (lambda: nn.Sequential(nn.Conv2d(12, 1, 3), nn.Conv2d(1, 8, 3)), 8),
    "one pixel between": (lambda: nn.Sequential(nn.Conv2d(12, 8, 8), nn.ConvTranspose2d(8, 3, 4)), 8),
    "one channel and one pixel": (lambda: normalised(12, 1, 1, nn.Identity()), 1),
}


@pytest.mark.parametrize("name", CORNERS)
def test_odd_shapes_keep_their_values_and_strides(name):
    make, side = CORNERS[name]
    model, x = make().eval().npu(), torch.randn(2, 12, side, side).npu()
    fast = torch.compile(model, backend="npu")
    for _ in range(2):
        assert_near(fast(x), exact_result(model, x))
    assert fast(x).is_contiguous()


WIDE_LAYERS = {
    "patches with a stride": (lambda: normalised(96, 130, 3, nn.ReLU(), stride=2), (2, 96, 19, 22)),
    "small planes": (lambda: normalised(100, 120, 1, nn.GELU()), (6, 100, 5, 5)),
    "one pixel": (lambda: nn.Sequential(nn.Conv2d(64, 130, 3), nn.ReLU()), (140, 64, 3, 3)),
    "7x7 depthwise": (lambda: normalised(128, 128, 7, nn.Hardswish(), groups=128), (2, 128, 14, 13)),
    "linear": (lambda: nn.Sequential(nn.Linear(160, 250), nn.GELU()), (3, 50, 160)),
}


@pytest.mark.parametrize("dtype", COMPUTE_DTYPES)
@pytest.mark.parametrize("name", WIDE_LAYERS)
def test_wide_layers_are_right_and_the_same_when_packed(name, dtype):
    make, shape = WIDE_LAYERS[name]
    model, x = make().eval().to("npu", dtype), torch.randn(shape).to("npu", dtype)
    fast = torch.compile(model, backend="npu", fullgraph=True)
    first = fast(x)
    assert_near(first, exact_result(model, x), roundings=3)
    assert all(torch.equal(fast(x), first) for _ in range(2))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_interpolation_is_right_and_stays_whole_at_fixed_sizes(mode, dynamic):
    def resized(x):
        return F.interpolate(x, scale_factor=2.0, mode=mode).sin()

    fast = torch.compile(resized, backend="npu", dynamic=dynamic, fullgraph=True)
    for side in (5, 8) if dynamic else (5,):
        x = torch.randn(2, 3, side, 7, requires_grad=True)
        given = x.detach().npu().requires_grad_()
        with torch.enable_grad():
            expected, result = resized(x), fast(given)
            torch.testing.assert_close(result.cpu(), expected)
            expected.sum().backward()
            result.sum().backward()
        torch.testing.assert_close(given.grad.cpu(), x.grad)
    with torch.enable_grad(), launches() as counts:
        fast(given)
    assert dynamic or any("upsample" in name for kind in counts.values() for name in kind)


def test_a_factor_of_one_is_dropped_only_where_nothing_could_tell():
    def scaled(x, whole):
        return (x / 1.0) @ x, x * 1, (whole / 1).dtype, torch.view_as_real((x + 0j) * 1 + 1)

    x, whole = torch.randn(4, 4).npu(), torch.arange(3).npu()
    x[0, 0] = torch.inf
    result = torch.compile(scaled, backend="npu")(x, whole)
    assert result[1].data_ptr() != x.data_ptr() and result[2] == torch.float32
    for index in (0, 1, 3):
        torch.testing.assert_close(result[index], scaled(x, whole)[index], equal_nan=True)
    fast = torch.compile(lambda x: (x / 1.0) @ x, backend="npu")
    fast(x)
    with launches() as counts:
        fast(x)
    assert list(counts["native"]) == ["mm"]


def test_a_result_may_go_to_the_host():
    model, x = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 3)).npu(), torch.randn(2, 4, 8, 8).npu()
    result = torch.compile(lambda x: model(x).cpu(), backend="npu")(x)
    torch.testing.assert_close(result, model(x).cpu(), check_stride=True)
