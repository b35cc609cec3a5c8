"""The hardware check on ATen's operators: each faulty call has a valid neighbour."""

import concurrent.futures

import pytest
import torch
import torch.nn.functional as F
from helpers import line_of, output_of
from torch.utils.checkpoint import checkpoint

import torch_npu

HALF, DOUBLE, LONG = torch.float16, torch.float64, torch.int64
LAST, PLAIN = torch.channels_last, torch.contiguous_format


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).npu()


def image(dtype=torch.float32):
    return ones(2, 3, 4, 4, dtype=dtype)


def definite():
    return (torch.eye(3) + 1).npu()


def report_on(program, *arguments):
    with torch_npu.check("hardware", raises=False) as report:
        program(*arguments)
    return report


def attend(mask_dtype):
    return F.scaled_dot_product_attention(*[image(HALF)] * 3, attn_mask=ones(4, 4, dtype=mask_dtype))


def resize_under_autocast(dtype):
    with torch.autocast("npu"):
        F.interpolate(image(dtype), 8)


def multiply_sparse(layout):
    torch.mm(torch.eye(3).to_sparse().npu() if layout == "sparse" else ones(3, 3), ones(3, 3))


def scatter(reduce):
    ones(2).scatter_reduce(0, torch.tensor([0, 1, 0]).npu(), ones(3), reduce)


# The program, its faulty and its valid argument, and the words that the report must have.
FINDINGS = {
    "mm": (lambda dtype: ones(2, 2, dtype=dtype) @ ones(2, 2, dtype=dtype), LONG, HALF, "DT_INT64"),
    "inside_a_composite": (lambda dtype: F.linear(*[ones(2, 2, dtype=dtype)] * 2), DOUBLE, HALF, "dtype support list"),
    "convolution": (lambda dtype: F.conv2d(image(dtype), image(dtype)), DOUBLE, HALF, "convolution takes no float64"),
    "relu": (lambda dtype: ones(2, dtype=dtype).relu(), torch.int16, torch.int8, "aclnn_relu.cpp"),
    "nll_loss": (lambda dtype: F.nll_loss(ones(1, 2, dtype=dtype), ones(1, dtype=LONG)), DOUBLE, HALF, "DT_DOUBLE"),
    "factory": (lambda dtype: torch.eye(2, dtype=dtype, device="npu"), DOUBLE, LONG, "takes no float64"),
    "promoted": (lambda other: ones(2, dtype=torch.int8).remainder(other), 2, 2.5, "takes no int8"),
    "svd": (lambda dtype: torch.linalg.svd(ones(2, 2, dtype=dtype)), DOUBLE, torch.float32, "only supported Float"),
    "matmul_rank": (lambda rank: ones(*[2] * rank) @ ones(2, 2), 7, 6, "larger than 6 dimensions"),
    "copy_rank": (lambda rank: ones(*[2] * rank).mT.reshape(-1), 9, 8, "larger than 8 dimensions"),
    "float8": (lambda where: torch.ones(2).to(where).to(torch.float8_e5m2).npu(), "npu", "cpu", "float8"),
    "dilation": (lambda step: F.max_pool2d(image(), 2, dilation=step), 2, 1, "dilation only support 1"),
    "mask": (attend, torch.float32, HALF, "to be bool or to match query dtype"),
    "to": (lambda form: image().to(memory_format=form, copy=True), LAST, PLAIN, "contiguous_format or preserve_format"),
    "upload": (lambda form: torch.nn.Conv2d(2, 2, 3).to("npu", memory_format=form), LAST, PLAIN, "channels_last"),
    "contiguous": (lambda form: image().contiguous(memory_format=form), LAST, PLAIN, "contiguous memory format"),
    "empty": (lambda form: torch.empty(1, 2, 2, 2, device="npu", memory_format=form), LAST, PLAIN, "MemoryFormat"),
    "clone": (lambda form: image().clone(memory_format=form), LAST, PLAIN, "gives a contiguous tensor"),
    "double": (lambda where: image().to(*where, DOUBLE), (), ("npu",), "float64 gives float32"),
    "pool_mask": (lambda asks: F.max_pool2d(image(), 2, return_indices=asks), True, False, "int8 mask"),
    "pool_indices": (lambda asks: F.adaptive_max_pool3d(image(), 2, asks), True, False, "int32 indices"),
    "autocast": (resize_under_autocast, HALF, torch.float32, "stays in half precision"),
    "sparse": (multiply_sparse, "sparse", "dense", "not currently supported on the NPU backend"),
    "allocator_key": (torch.npu.memory._set_allocator_settings, "split:1", "max_split_size_mb:64", "Unrecognized key"),
    "allocator_pair": (
        lambda on: torch.npu.memory._set_allocator_settings(f"expandable_segments:{on},max_split_size_mb:64"),
        True,
        False,
        "cannot be enabled with",
    ),
}

NOTES = {
    "fallback": (lambda name: getattr(ones(2), name)(), "lgamma", "log", "will fall back to run on the CPU"),
    "kernel_of_its_own": (lambda name: getattr(torch.linalg, name)(definite()), "cholesky_ex", "cholesky", "CPU"),
    "silent_fallback": (scatter, "amax", "sum", "runs on the CPU"),
    "gelu": (lambda form: F.gelu(ones(2), approximate=form), "none", "tanh", "tanh form"),
    "hf32": (lambda dtype: F.conv2d(image(dtype), image(dtype)), torch.float32, HALF, "HF32"),
}
if torch.__version__ >= "2.9":
    NOTES["groups"] = (lambda name: getattr(torch, name)(*[ones(2, 8, 8)] * 2), "_grouped_mm", "bmm", "each group")


@pytest.mark.parametrize("name", FINDINGS | NOTES)
def test_a_faulty_call_is_reported_and_its_neighbour_is_not(name):
    program, faulty, valid, words = (FINDINGS | NOTES)[name]
    report = report_on(program, faulty)
    (entry,), others = (report.notes, report.findings) if name in NOTES else (report.findings, report.notes)
    assert words in entry.summary and entry.file == __file__ and entry.fix and not others
    report = report_on(program, valid)
    assert not report.findings and not report.notes


def learn(function, *shape):
    function(torch.rand(shape).npu().requires_grad_()).sum().backward()


def multiply_under_autocast():
    with torch.autocast("npu"):
        attend(torch.float32)  # the mask is cast with the rest


VALID = {
    "quantile": lambda: learn(lambda x: x.quantile(0.5), 5),
    "printing": lambda: repr(image() / 3 + image(torch.bfloat16)),
    "download_as_float64": lambda: image().to("cpu", DOUBLE),
    "complex_convolution": lambda: F.conv2d(image(torch.cfloat), image(torch.cfloat)),
    "already_channels_last": lambda: image().permute(0, 3, 1, 2).contiguous(memory_format=LAST),
    "view_of_nine_dimensions": lambda: ones(*[2] * 9).transpose(0, 8),
    "autocast": multiply_under_autocast,
    "rms_norm_backward": lambda: learn(lambda x: F.rms_norm(x, [4]), 2, 4),
    "weight_norm_backward": lambda: learn(lambda x: torch._weight_norm(x, ones(2, 1)), 2, 4),
    "renorm_backward": lambda: learn(lambda x: x.renorm(2, 0, 0.5), 2, 4),
    "gru_cell_backward": lambda: learn(torch.nn.GRUCell(4, 4).npu(), 2, 4),
    "scaler": lambda: torch.npu.amp.GradScaler().scale(ones(1)),
    "fake_tensors": lambda: torch._subclasses.FakeTensorMode().from_tensor(ones(2, dtype=DOUBLE)).relu(),
}


@pytest.mark.parametrize("name", VALID)
def test_a_step_that_is_not_the_programs_is_not_judged(name):
    report = report_on(VALID[name])
    assert not report.findings and not any("CPU" in note.summary for note in report.notes)


def test_the_backward_pass_is_judged_at_the_line_of_its_forward_pass():
    def program():
        y = torch.ones(2, dtype=DOUBLE).npu().requires_grad_().softmax(0)
        y.sum().backward()

    (finding,) = report_on(program).findings
    assert finding.operator == "_softmax_backward_data" and f":{line_of(program, 'softmax')} " in str(finding)


def refused():
    return ones(2, dtype=DOUBLE).relu()


def in_a_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(refused).result()


def captured():
    x = ones(2, dtype=DOUBLE)
    with torch.npu.graph(torch.npu.NPUGraph()):
        x.relu_()


def compiled():
    torch.compile(lambda x: F.max_pool2d(x.relu().float(), 2), backend="npu")(image(DOUBLE))


@pytest.mark.parametrize("program", [torch.inference_mode()(refused), in_a_thread, captured, compiled])
def test_a_call_is_judged_wherever_it_is_made(program):
    assert [finding.operator.rstrip("_") for finding in report_on(program).findings] == ["relu"]


def test_no_graph_can_capture_a_fallback():
    x = ones(2)

    def program():
        with torch.npu.graph(torch.npu.NPUGraph()):
            x.lgamma()

    (finding,) = report_on(program).findings
    assert "no graph can capture" in finding.summary


def test_notes_are_counted_by_line_and_never_raise():
    x = ones(2).requires_grad_()
    with torch_npu.check("hardware") as report:
        for _ in range(3):
            checkpoint(F.gelu, x, use_reentrant=False)
    assert [(note.operator, note.count) for note in report.notes] == [("gelu", 3)]


def test_the_limits_of_the_operator_library_do_not_bind_the_legacy_kernels():
    torch.npu.set_compile_mode(jit_compile=True)
    try:
        assert not report_on(refused).findings
    finally:
        torch.npu.set_compile_mode(jit_compile=False)


def test_the_rules_follow_the_chip_and_the_variables():
    source = """
        with torch_npu.check("hardware", raises=False) as report:
            x = torch.ones(1, 1, 4, 4).npu()
            torch.nn.functional.gelu(x).to(torch.float8_e5m2)
            torch.nn.functional.max_pool2d(x, 2, dilation=2)
            x.cfloat().tril()
        print(*(entry.summary for entry in report.findings + report.notes), sep="\\n")
    """
    (line,) = output_of(source, TORCH_NPU_CHIP="950PR_957b", PYTORCH_NPU_ALLOC_CONF="backend:native").splitlines()
    assert "Ascend950PR_957b" in line and "Unrecognized key 'backend'" in line
