"""The norms that return their results: values, gradients, layouts and refusals."""

import functools
import math

import pytest
import torch

import turbofan
from tests.norm import reference as norm_reference
from tests.support import reference
from tests.support.watcher import Watcher

pytestmark = pytest.mark.usefixtures("nan_filled_memory")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ADDING = ["add_rmsnorm", "add_layernorm"]
KINDS = ["rmsnorm", "layernorm", *ADDING]


def make(kind, device, shape, dtype=BF16, weight_dtype=None, residual_dtype=None):
    """The operator's tensor arguments, and a gradient for each result."""

    def normal(size, dtype):
        return torch.randn(size, device=device).to(dtype)

    x, weight = normal(shape, dtype), normal(shape[-1:], weight_dtype or dtype)
    bias = [normal(shape[-1:], weight.dtype)] if "layernorm" in kind else []
    if kind in ADDING:
        sum_dtype = residual_dtype or dtype
        return [x, normal(shape, sum_dtype), weight, *bias], [normal(shape, dtype), normal(shape, sum_dtype)]
    return [x, weight, *bias], [normal(shape, dtype)]


def check(kind, inputs, grads, **options):
    rounding = {"sum_dtype": inputs[1].dtype} if kind in ADDING else {}
    results = reference.assert_matches(
        functools.partial(getattr(turbofan, kind), **options),
        functools.partial(getattr(norm_reference, kind), **options, **rounding),
        inputs,
        grads,
    )
    assert [t.dtype for t in results[: len(grads)]] == [t.dtype for t in inputs[: len(grads)]]
    return results


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
@pytest.mark.parametrize(
    "width", [3, 8, 72, 128, 229, 520, 1536, 4096, 7168, 8200, 16384, 40000, 65536, 65537, 131072, 262144]
)
def test_widths(device, kind, dtype, width):
    check(kind, *make(kind, device, (37 if width < 10000 else 3, width), dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("width", [8, 128, 229, 256, 1536, 4096, 7168, 16384, 24576, 65536, 131072, 262144])
def test_more_rows_than_the_gpu_holds_at_once(kind, dtype, width):
    check(kind, *make(kind, "cuda", ((1 << 23) // width + 141, width), dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [1, 2, 8, 9, 17, 64, 65, 133])
@pytest.mark.parametrize("width", [128, 4104, 16384])
def test_few_rows(kind, rows, width):
    """The GPU's backward has kernels for one row, for one block of rows, for up to 64 and for more."""
    check(kind, *make(kind, "cuda", (rows, width)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize("width", [100, 2048])
@pytest.mark.parametrize(
    ("dtype", "weight_dtype"), [(BF16, BF16), (BF16, FP32), (FP16, FP32), (FP32, BF16), (BF16, FP16)], ids=str
)
def test_weight_dtypes_and_gain(device, kind, dtype, weight_dtype, width, zero_centered):
    check(
        kind, *make(kind, device, (5, 13, width), dtype, weight_dtype), eps=1e-2, zero_centered=zero_centered
    )


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("shape", [(33, 100), (700, 4096), (40, 20000)], ids=str)
@pytest.mark.parametrize("kind", ADDING)
def test_fp32_residual(device, kind, dtype, shape):
    check(kind, *make(kind, device, shape, dtype, residual_dtype=FP32))


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("residual_dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("kind", ADDING)
def test_add_with_one_result_used(device, kind, used, residual_dtype):
    inputs, grads = make(kind, device, (9, 256), residual_dtype=residual_dtype)
    grads[1 - used] = None
    check(kind, inputs, grads)


@pytest.mark.parametrize("width", [100, 512])
@pytest.mark.parametrize("kind", ADDING)
def test_add_equals_separate_operators(device, kind, width):
    (x, residual, *vectors), _ = make(kind, device, (50, width))
    y, total = getattr(turbofan, kind)(x, residual, *vectors)
    assert torch.equal(total, x + residual)
    assert torch.equal(y, getattr(turbofan, kind.removeprefix("add_"))(x + residual, *vectors))


@pytest.mark.parametrize("kind", ["rmsnorm", "add_rmsnorm"])
@pytest.mark.parametrize("namespace", [turbofan, torch.ops.turbofan], ids=["python", "torch.ops"])
def test_gemma_forms_add_one_in_fp32(device, kind, namespace):
    inputs, grads = make(kind, device, (20, 256))
    inputs[-1] *= 2**-9
    gemma = reference.results_and_gradients(getattr(namespace, f"gemma_{kind}"), inputs, grads)
    assert all(map(torch.equal, gemma, check(kind, inputs, grads, zero_centered=True)))
    widened = getattr(turbofan, kind)(*inputs[:-1], inputs[-1].float() + 1)
    assert torch.equal(gemma[0], reference.as_tuple(widened)[0])


@pytest.mark.parametrize("kind", ["layernorm", "add_layernorm"])
def test_layernorm_without_a_bias(device, kind):
    inputs, grads = make(kind, device, (7, 384))
    check(kind, inputs[:-1], grads)


@pytest.mark.parametrize("dtype", [FP32, FP16], ids=str)
@pytest.mark.parametrize("width", [229, 4096, 65536])
def test_layernorm_far_from_zero(device, dtype, width):
    inputs, grads = make("layernorm", device, (6, width), dtype)
    inputs[0] += 1000
    y = check("layernorm", inputs, grads)[0]
    # Tighter than the promise, whose yardstick loses digits here too.
    torch.testing.assert_close(y, norm_reference.layernorm(*(t.double() for t in inputs)).to(dtype))


@pytest.mark.parametrize("width", [64, 1024, 1536, 4096, 8192, 40000])
def test_layernorm_rows_do_not_affect_each_other(device, width):
    """Rows far from zero take a second pass, beside rows that do not."""
    inputs, grads = make("layernorm", device, (600 if device == "cuda" else 6, width), FP16)
    before = check("layernorm", inputs, grads)
    inputs[0][::3] += 100
    after = check("layernorm", inputs, grads)
    assert all(torch.equal(a[1::3], b[1::3]) for a, b in zip(before[:2], after[:2], strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_width_one_and_a_single_row(device, kind):
    check(kind, *make(kind, device, (5, 1)), eps=0.5)
    for width in (64, 4096, 40000):
        check(kind, *make(kind, device, (width,)))


@pytest.mark.parametrize("kind", KINDS)
def test_eps_zero(device, kind):
    check(kind, *make(kind, device, (3, 64)), eps=0.0)


def in_wider_rows(t, before, after):
    return torch.nn.functional.pad(t, (before, after))[..., before : before + t.shape[-1]]


VIEWS = {
    "column slice": lambda t: in_wider_rows(t, 64, 8),
    "unaligned slice": lambda t: in_wider_rows(t, 1, 2),
    "transposed": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "three strides": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "four strides": lambda t: t.permute(3, 2, 1, 0, 4).contiguous().permute(3, 2, 1, 0, 4),
    "every other column": lambda t: t.repeat_interleave(2, dim=-1)[..., ::2],
    "one row": lambda t: t[0, 0, 0, 0].expand(t.shape),
    "one element": lambda t: t[0, 0, 0, 0, 0].expand(t.shape),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("strided", ["x", "gradients", "all"])
def test_strided_rows(device, kind, view, strided):
    inputs, grads = make(kind, device, (2, 3, 2, 5, 128))
    if view == "three strides":
        inputs, grads = make(kind, device, (2, 3, 5, 1, 128))
    if strided != "gradients":
        inputs[: len(grads)] = [VIEWS[view](t) for t in inputs[: len(grads)]]
    if strided != "x":
        grads = [VIEWS[view](t) for t in grads]
    before = [t.clone() for t in (*inputs, *grads)]
    check(kind, inputs, grads, eps=1e-2)
    assert all(map(torch.equal, (*inputs, *grads), before))


@pytest.mark.parametrize("view", ["unaligned slice", "every other column"])
def test_strided_weights(device, view):
    (x, weight, bias), grads = make("layernorm", device, (9, 128))
    check("layernorm", [x, VIEWS[view](weight), VIEWS[view](bias)], grads)


@pytest.mark.parametrize("layout", [(0, 1, 2, 3), (1, 0, 2, 3), (0, 2, 1, 3)], ids=["bshd", "sbhd", "bhsd"])
def test_heads_of_a_fused_projection_are_not_copied(device, layout):
    q = torch.randn(2, 9, 3, 4, 64, device=device, dtype=BF16)[:, :, 0].permute(layout)
    (_, weight), grads = make("rmsnorm", device, q.shape)
    check("rmsnorm", [q, weight], grads)
    torch.use_deterministic_algorithms(False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        reference.results_and_gradients(turbofan.rmsnorm, [q, weight], grads)
    called = {event.name for event in profile.events()}
    assert "turbofan::_norm_bwd" in called
    assert "aten::copy_" not in called


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(0, 64), (3, 0, 100), (4, 0)], ids=str)
def test_empty(device, kind, shape):
    inputs, grads = make(kind, device, shape)
    results = reference.results_and_gradients(getattr(turbofan, kind), inputs, grads)
    for result, like in zip(results, (*grads, *inputs), strict=True):
        assert torch.equal(result, torch.zeros_like(like))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(40, 100), (40, 256), (1, 256), (2, 256), (100, 256)], ids=str)
def test_each_gradient_alone(device, kind, shape):
    inputs, grads = make(kind, device, shape)
    expected = check(kind, inputs, grads)[len(grads) :]
    for index, gradient in enumerate(expected):
        leaves = [t.detach().requires_grad_(i == index) for i, t in enumerate(inputs)]
        torch.autograd.backward(getattr(turbofan, kind)(*leaves), grads)
        assert torch.equal(leaves[index].grad, gradient)


def test_frozen_weight_allocates_nothing(device):
    (x, weight), (dy,) = make("rmsnorm", device, (40, 256))
    y = turbofan.rmsnorm(x.requires_grad_(), weight)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(y, x, dy)
    assert sum(event.name == "aten::empty" for event in profile.events()) == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(3000, 128), (500, 1001), (300, 16384), (64, 4096)], ids=str)
def test_gradients_repeat_bitwise(device, kind, shape):
    inputs, grads = make(kind, device, shape, weight_dtype=FP32)
    first = reference.results_and_gradients(getattr(turbofan, kind), inputs, grads)
    threads = torch.get_num_threads()
    for count in [1, 3] * (10 if device == "cuda" else 1):
        torch.set_num_threads(count)
        again = reference.results_and_gradients(getattr(turbofan, kind), inputs, grads)
        torch.set_num_threads(threads)
        assert all(map(torch.equal, first, again))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "shape", [((1 << 19) + 1, 4096), ((1 << 23) + 16, 256), ((1 << 23) + 16, 257), (32800, 65536)], ids=str
)
@pytest.mark.huge
def test_more_than_2_to_the_31_elements(kind, shape):
    last_inputs, last_grads = make(kind, "cuda", (1, shape[1]))

    def below_zeros(t):
        return t if t.dim() == 1 else torch.nn.functional.pad(t, (0, 0, shape[0] - 1, 0))

    if "layernorm" in kind:
        last_inputs[-1].zero_()
    whole = reference.results_and_gradients(
        getattr(turbofan, kind), map(below_zeros, last_inputs), [below_zeros(t) for t in last_grads]
    )
    for actual, alone in zip(whole, check(kind, last_inputs, last_grads), strict=True):
        torch.testing.assert_close(actual if actual.dim() == 1 else actual[-1:], alone)
        assert actual.dim() == 1 or not actual[:-1].any()


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("stride", [(1 << 32) - 8, 1 << 32])
def test_rows_2_to_the_32_elements_apart(stride):
    (x, weight), (dy,) = make("rmsnorm", "cuda", (2, 128))
    apart = torch.empty(stride + 128, device="cuda", dtype=BF16).as_strided(x.shape, (stride, 1)).copy_(x)
    results = reference.results_and_gradients(turbofan.rmsnorm, [apart, weight], [dy])
    torch.testing.assert_close(results, check("rmsnorm", [x, weight], [dy]))


def test_backward_leaves_the_gradient_of_a_residual_branch_alone(device):
    (x, weight), (grad,) = make("rmsnorm", device, (2, 128))
    kept = grad.clone()
    reference.assert_matches(
        lambda x, w: x + turbofan.rmsnorm(turbofan.rmsnorm(x, w), w),
        lambda x, w: x + norm_reference.rmsnorm(norm_reference.rmsnorm(x, w), w),
        [x, weight],
        [grad],
    )
    assert torch.equal(grad, kept)


def test_editing_a_saved_input_is_noticed(device):
    (x, weight), (grad,) = make("rmsnorm", device, (2, 128))
    y = turbofan.rmsnorm(x, weight.requires_grad_())
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(grad)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_the_result_has_the_dtype_of_x(device, dtype, autocast):
    x, weight = torch.ones(2, 128, device=device, dtype=dtype), torch.zeros(128, device=device)
    with torch.autocast(device, BF16, enabled=autocast):
        y, _, dweight = reference.results_and_gradients(
            lambda x, w: turbofan.gemma_rmsnorm(x, w, 0.0), [x, weight], [x]
        )
    torch.testing.assert_close(y, x)
    torch.testing.assert_close(dweight, torch.full_like(weight, 2))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("norm", "value"), [(turbofan.rmsnorm, 1.0), (turbofan.gemma_rmsnorm, 0.0)])
def test_an_fp32_weight_beside_bf16_rows_stays_fused(device, norm, value, autocast):
    x, weight = torch.ones(2, 128, device=device, dtype=BF16), torch.full((128,), value, device=device)
    with torch.autocast(device, BF16, enabled=autocast), Watcher() as watcher:
        y, _, dweight = reference.results_and_gradients(norm, [x, weight], [x])
    assert torch.equal(y, x)
    torch.testing.assert_close(dweight, torch.full_like(weight, 2))
    assert [call.name() for call, *_ in watcher.turbofan_calls] == [
        "turbofan::_norm_fwd",
        "turbofan::_norm_bwd",
    ]
    assert not watcher.names & {"_to_copy", "copy_", "add", "mul"}


def test_overflow_and_nan_are_not_hidden(device):
    x = torch.tensor([[1.0] + [0.0] * 63, [math.nan] + [1.0] * 63], device=device, dtype=FP16)
    weight = torch.full((64,), 60000.0, device=device, dtype=FP16)
    for y in (turbofan.rmsnorm(x, weight), turbofan.layernorm(x, weight)):
        assert y[0, 0] == math.inf
        assert y[1].isnan().all()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_16_bit_value_converts_and_rounds_as_in_torch(device, dtype):
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16, device=device).view(dtype).view(-1, 64)
    addend = values.flatten()[torch.randperm(values.numel())].view_as(values)
    for residual in (addend, torch.zeros_like(values), values.roll(1, 1)):
        total = turbofan.add_rmsnorm(values, residual, values[0])[1]
        torch.testing.assert_close(total, values + residual, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu():
    y = turbofan.rmsnorm(torch.tensor([[1.5, 0, 0, 0]], device="cuda:1"), torch.ones(4, device="cuda:1"))
    torch.testing.assert_close(y, torch.tensor([[2.0, 0, 0, 0]], device="cuda:1"))
    assert torch.cuda.current_device() == 0


def make_dual(device, rows, widths, dtype=BF16):
    """Column slices of one projection, as in MLA."""
    projection = torch.randn(rows, sum(widths) + 64, device=device).to(dtype)
    x1, x2, _ = projection.split([*widths, 64], dim=1)
    weights = [torch.randn(width, device=device).to(dtype) for width in widths]
    return [x1, weights[0], x2, weights[1]], [torch.randn_like(x1), torch.randn_like(x2)]


def check_dual(inputs, grads, eps1=1e-6, eps2=None):
    return reference.assert_matches(
        lambda *tensors: turbofan.dual_rmsnorm(*tensors, eps1, eps2),
        lambda x1, w1, x2, w2: (
            norm_reference.rmsnorm(x1, w1, eps1),
            norm_reference.rmsnorm(x2, w2, eps1 if eps2 is None else eps2),
        ),
        inputs,
        grads,
    )


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("rows", "widths"),
    [
        (1, (1536, 512)),
        (1500, (1536, 512)),
        (70, (8, 4096)),
        (70, (100, 37)),
        (45, (40000, 128)),
        (45, (12000, 50000)),
        (45, (16384, 20000)),
        (45, (100000, 20000)),
        (3, (64, 262144)),
        (0, (64, 8)),
        (5, (0, 64)),
    ],
    ids=str,
)
def test_dual(device, dtype, rows, widths):
    check_dual(*make_dual(device, rows, widths, dtype), eps1=0.5)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=str)
def test_dual_with_its_own_shapes_and_eps(device, used):
    (x1, weight1), (dy1,) = make("rmsnorm", device, (5, 7, 128))
    (x2, weight2), (dy2,) = make("rmsnorm", device, (3, 64), weight_dtype=FP32)
    grads = [dy if index in used else None for index, dy in enumerate((dy1, dy2))]
    check_dual([x1, weight1, x2, weight2], grads, eps1=1e-6, eps2=2.0)


@pytest.mark.parametrize("index", range(4))
def test_dual_with_one_input_that_trains(device, index):
    inputs, grads = make_dual(device, 9, (128, 64))
    expected = check_dual(inputs, grads)[2 + index]
    inputs[index].requires_grad_()
    results = turbofan.dual_rmsnorm(*inputs)
    assert not results[1 - index // 2].requires_grad
    results[index // 2].backward(grads[index // 2])
    torch.testing.assert_close(inputs[index].grad, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "reduction"), [(64, "norm_bwd_columns"), (65, "sum_partials")])
def test_dual_is_one_launch_each_way(rows, reduction):
    torch.use_deterministic_algorithms(False)
    inputs, grads = make_dual("cuda", rows, (1536, 512))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        reference.results_and_gradients(turbofan.dual_rmsnorm, inputs, grads)
        torch.cuda.synchronize()
    kernels = [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert len(kernels) == 3
    assert all(any(stem in name for name in kernels) for stem in ("norm_fwd", "norm_bwd", reduction))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, w: turbofan.rmsnorm(x, w[:5]), ValueError, r"weight has shape \[5\]; it must have \[8\]"),
        (lambda x, w: turbofan.rmsnorm(x, w[None]), ValueError, "weight has shape"),
        (lambda x, w: turbofan.rmsnorm(x[0, 0], w), ValueError, "x has no dimensions"),
        (lambda x, w: turbofan.rmsnorm(x, w.to("meta")), ValueError, "weight is on meta"),
        (lambda x, w: turbofan.rmsnorm(x, w, -1.0), ValueError, "eps is -1"),
        (lambda x, w: turbofan.rmsnorm(x[:0], w, math.nan), ValueError, "eps is -?nan"),
        (lambda x, w: turbofan.rmsnorm(x, w, 1e39), ValueError, r"eps is 1e\+39"),
        (lambda x, w: turbofan.rmsnorm(x.to("meta"), w.to("meta"), -1e-60), ValueError, "eps is -1e-60"),
        (lambda x, w: turbofan.rmsnorm(x.double(), w), TypeError, "x is torch.float64"),
        (lambda x, w: turbofan.rmsnorm(x, w.int()), TypeError, "weight is torch.int32"),
        (lambda x, w: turbofan.rmsnorm(x, w, w[0]), TypeError, "eps is a tensor"),
        (lambda x, w: turbofan.rmsnorm(x, 1.0), TypeError, "weight is 1.0"),
        (lambda x, w: turbofan.rmsnorm(x, w, "1e-6"), TypeError, "eps"),
        (lambda x, w: turbofan.add_rmsnorm(x, x[:1], w), ValueError, "residual has shape"),
        (lambda x, w: turbofan.add_rmsnorm(x, x.half(), w), TypeError, "residual is torch.float16"),
        (lambda x, w: turbofan.add_rmsnorm(x, None, w), TypeError, "residual is None"),
        (lambda x, w: turbofan.add_layernorm(x, None, w), TypeError, "residual is None"),
        (lambda x, w: turbofan.layernorm(x, w, w[:5]), ValueError, "bias has shape"),
        (lambda x, w: turbofan.layernorm(x, w, 1e-5), TypeError, "bias"),
        (lambda x, w: turbofan.dual_rmsnorm(x, w, x.half(), w), TypeError, "x2 is torch.float16"),
        (lambda x, w: turbofan.dual_rmsnorm(x, w, x, w[:5]), ValueError, "weight2 has shape"),
        (lambda x, w: turbofan.dual_rmsnorm(x, w, x, w, 1e-6, -1.0), ValueError, "eps2 is -1"),
    ],
)
def test_bad_arguments(device, call, error, message):
    with pytest.raises(error, match=message):
        call(*make("rmsnorm", device, (3, 8))[0])
