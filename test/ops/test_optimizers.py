import pytest
import torch
from helpers import COMPUTE_DTYPES, held_stream, launches, only_native

import torch_npu

CONFIGURATIONS = [
    (torch.optim.SGD, {}),
    (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}),
    (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
    (torch.optim.Adam, {"weight_decay": 0.1}),
    (torch.optim.Adam, {"amsgrad": True, "maximize": True}),
    (torch.optim.AdamW, {"betas": (0.8, 0.9)}),
]


def train(device, optimizer_class, dtype=torch.float32, lr=0.01, **options):
    torch.manual_seed(0)
    parameters = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in ((), (37,), (300, 501))]
    optimizer = optimizer_class(parameters, lr=lr, **options)
    for _ in range(4):
        for parameter in parameters:
            parameter.grad = torch.randn(parameter.shape).to(device, dtype)
        optimizer.step()
    return [parameter.detach().cpu() for parameter in parameters]


@pytest.mark.parametrize("mode", ["foreach", "fused"])
@pytest.mark.parametrize("optimizer_class, options", CONFIGURATIONS)
def test_steps_match_the_cpus_plain_loop(optimizer_class, options, mode):
    with only_native():
        actual = train("npu", optimizer_class, **options, **{mode: True})
    torch.testing.assert_close(actual, train("cpu", optimizer_class, **options))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_fused_steps_in_other_dtypes(dtype):
    actual, expected = (train(device, torch.optim.AdamW, dtype, eps=1e-3, fused=True) for device in ("npu", "cpu"))
    torch.testing.assert_close(actual, expected, rtol=4 * torch.finfo(dtype).eps, atol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_the_learning_rate_may_be_a_tensor(device):
    actual = train("npu", torch.optim.Adam, lr=torch.tensor(0.01, device=device), fused=True)
    torch.testing.assert_close(actual, train("cpu", torch.optim.Adam))


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_overflows_and_adapts(fused):
    weight = torch.ones(70_000, device="npu", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.25, fused=fused)
    scaler = torch.npu.amp.GradScaler(init_scale=64.0, growth_interval=2)
    history = []
    with launches() as counts:
        for last in (1.0, torch.inf, torch.nan, 1.0, 1.0):
            slopes = torch.ones(70_000)
            slopes[-1] = last
            optimizer.zero_grad()
            scaler.scale((weight * slopes.npu()).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            history.append((weight[0].item(), scaler.get_scale()))
    assert history == [(0.75, 64), (0.75, 32), (0.75, 16), (0.5, 16), (0.25, 32)]
    assert counts["native"]["_amp_update_scale_"] == 5


def test_a_static_grad_scaler_keeps_its_scale():
    weight = torch.ones(3, device="npu", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.npu.amp.GradScaler(init_scale=8.0, dynamic=False)
    scaler.scale(weight.sum() * torch.inf).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 8 and weight.tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("spoil", [lambda state: state[:2], lambda state: state.t().contiguous().t()])
def test_a_fused_step_refuses_state_of_another_layout(spoil, dtype):
    weight = torch.ones(4, 3, dtype=dtype, device="npu", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.Adam([weight], fused=True)
    optimizer.step()
    optimizer.state[weight]["exp_avg"] = spoil(optimizer.state[weight]["exp_avg"])
    with pytest.raises(RuntimeError, match="exp_avgs must be dense, with the parameter's shape"):
        optimizer.step()


def test_passes_that_queue_together_give_the_same_bits():
    def passes(whole):
        first, second = whole[:900_000].split([600_001, 3, 299_996]), whole[900_000:].split([600_001, 3, 299_996])
        torch._foreach_mul_(first, 0.9)
        torch._foreach_addcmul_(first, second, second, value=0.1)
        torch._foreach_addcdiv_(second, first, torch._foreach_add(torch._foreach_abs(second), 1))
        shifted = whole[7:900_007].split([600_001, 3, 299_996])  # so it must wait for all of each earlier pass
        negated = torch._foreach_neg(shifted)
        torch._foreach_sub_(first, negated)
        whole[5:6].fill_(2)
        torch._foreach_lerp_(second, first, 0.3)
        return whole

    values = torch.randn(1_800_000).npu()
    with torch_npu.check("races"):  # which sees each pass alone
        expected = passes(values.clone())
    with held_stream():
        result = passes(values.clone())
    assert torch.equal(result, expected)
    torch.testing.assert_close(expected.cpu(), passes(values.cpu()))


@pytest.mark.parametrize("dtype", [*COMPUTE_DTYPES, torch.int32])
def test_a_long_chain_of_passes_rounds_after_each(dtype):
    def passes(whole):
        first, second = (half.split([400_001, 0, 3, 99_996]) for half in whole.chunk(2))
        results = []
        for _ in range(7):
            torch._foreach_mul_(first, 3)
            results += torch._foreach_sub(first, second)
            torch._foreach_add_(second, results[-4:], alpha=-2)
            torch._foreach_clamp_max_(first, 99)
            torch._foreach_abs_(second)
        return torch.cat([whole, *results])

    values = (9 * torch.randn(1_000_000)).to("npu", dtype)
    with torch_npu.check("races"):
        expected = passes(values.clone())
    with held_stream():
        result = passes(values.clone())
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", COMPUTE_DTYPES)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_adam_gives_the_same_bits_when_its_passes_queue_together(kind, dtype):
    def trained(context):
        parameters = [part.clone().requires_grad_() for part in values.split([600_001, 0, 5, 70_000])]
        optimizer = kind(parameters, lr=0.1, eps=1e-3, foreach=True)
        for step in range(3):
            for parameter in parameters:
                parameter.grad = (parameter.detach() + step).sin()
            with context():
                optimizer.step()
        return [*parameters, *(state["exp_avg_sq"] for state in optimizer.state.values())]

    values = torch.randn(670_006).to("npu", dtype)
    torch.testing.assert_close(trained(held_stream), trained(lambda: torch_npu.check("races")), rtol=0, atol=0)
