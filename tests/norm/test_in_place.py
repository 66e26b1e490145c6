"""The in-place and out= forms. Their yardstick is the returning form, which test_norm.py checks."""

import random

import pytest
import torch

import turbofan
from tests.norm.test_norm import BF16, FP32, VIEWS, make, make_dual

pytestmark = pytest.mark.usefixtures("nan_filled_memory")

WRITABLE_VIEWS = [name for name in VIEWS if not name.startswith("one ")]


@pytest.mark.parametrize("name", ["rmsnorm", "gemma_rmsnorm"])
@pytest.mark.parametrize("view", WRITABLE_VIEWS)
def test_out_is_written_and_returned(device, name, view):
    norm = getattr(turbofan, name)
    (x, weight), _ = make("rmsnorm", device, (2, 3, 2, 5, 128))
    before, out = x.clone(), VIEWS[view](torch.empty_like(x))
    assert norm(x, weight, 1e-3, out) is out
    torch.testing.assert_close(out, norm(x, weight, 1e-3))
    assert torch.equal(x, before)


@pytest.mark.parametrize("width", [100, 4096, 40000])
def test_out_may_be_x(device, width):
    (x, weight), _ = make("rmsnorm", device, (50, width))
    expected = turbofan.rmsnorm(x, weight)
    turbofan.rmsnorm(x, weight, out=x)
    assert torch.equal(x, expected)


@pytest.mark.parametrize("width", [100, 128])
def test_nothing_around_out_is_written(device, width):
    (x, weight), _ = make("rmsnorm", device, (5, width))
    buffer = torch.full((7, width + 16), 7.0, device=device, dtype=BF16)
    expected = buffer.clone()
    expected[1:6, 8:-8] = turbofan.rmsnorm(x, weight)
    turbofan.rmsnorm(x, weight, out=buffer[1:6, 8:-8])
    assert torch.equal(buffer, expected)


@pytest.mark.parametrize("overlap", ["next row", "next columns", "transposed", "weight"])
def test_out_that_overlaps_an_input(device, overlap):
    buffer = torch.randn(1025, 1032, device=device, dtype=BF16)
    x, weight = buffer[:1024, :1024], torch.randn(1024, device=device, dtype=BF16)
    out = {"next row": buffer[1:, :1024], "next columns": buffer[:1024, 8:], "transposed": x.T, "weight": x}[
        overlap
    ]
    if overlap == "weight":
        weight = x[0]
    expected = turbofan.rmsnorm(x, weight)
    turbofan.rmsnorm(x, weight, out=out)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("gemma", ["", "gemma_"])
@pytest.mark.parametrize("residual_dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("view", WRITABLE_VIEWS)
def test_fused_add_overwrites_both(device, gemma, residual_dtype, view):
    (x, residual, weight), _ = make("add_rmsnorm", device, (2, 3, 2, 5, 128), residual_dtype=residual_dtype)
    x, residual = VIEWS[view](x), VIEWS[view](residual)
    y, total = getattr(turbofan, f"{gemma}add_rmsnorm")(x, residual, weight, 1e-3)
    assert getattr(turbofan, f"{gemma}fused_add_rmsnorm")(x, residual, weight, 1e-3, enable_pdl=True) is None
    torch.testing.assert_close(x, y)
    assert torch.equal(residual, total)


@pytest.mark.gpu
@pytest.mark.parametrize("residual_dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("shape", [(3, 20008), (300, 40008), (3000, 1480), (300, 4001)], ids=str)
def test_fused_add_on_rows_that_many_threads_share(shape, residual_dtype):
    (x, residual, weight), _ = make("add_rmsnorm", "cuda", shape, residual_dtype=residual_dtype)
    expected = turbofan.add_rmsnorm(x, residual, weight)
    turbofan.fused_add_rmsnorm(x, residual, weight)
    assert all(map(torch.equal, (x, residual), expected))


@pytest.mark.parametrize("given", [("out1",), ("out2",), ("out1", "out2")], ids=str)
def test_dual_outputs(device, given):
    inputs, _ = make_dual(device, 9, (256, 64))
    expected = turbofan.dual_rmsnorm(*inputs, 0.1, 0.2)
    outputs = {
        name: torch.empty_like(y) for name, y in zip(("out1", "out2"), expected, strict=True) if name in given
    }
    results = turbofan.dual_rmsnorm(*inputs, 0.1, 0.2, **outputs)
    assert all(map(torch.equal, results, expected))
    assert all(results[int(name[-1]) - 1] is out for name, out in outputs.items())


def test_dual_in_place_on_slices_makes_no_copy(device):
    (x1, weight1, x2, weight2), _ = make_dual(device, 9, (256, 64))
    projection = x1._base
    expected = torch.cat([*turbofan.dual_rmsnorm(x1, weight1, x2, weight2), projection[:, 320:]], dim=1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        turbofan.dual_rmsnorm(x1, weight1, x2, weight2, out1=x1, out2=x2)
    assert torch.equal(projection, expected)
    assert [event.name for event in profile.events() if "::" in event.name] == ["turbofan::_dual_rmsnorm_out"]


def test_dual_outputs_that_swap_the_inputs(device):
    (x1, weight1, x2, weight2), _ = make_dual(device, 300, (64, 64))
    expected = turbofan.dual_rmsnorm(x1, weight1, x2, weight2)
    turbofan.dual_rmsnorm(x1, weight1, x2, weight2, out1=x2, out2=x1)
    assert all(map(torch.equal, (x2, x1), expected))


def test_targets_are_refused_exactly_when_they_overlap():
    pick = random.Random(0)
    buffer, numbers, weight = torch.randn(400), torch.arange(400), torch.ones(3)
    outcomes = []
    for _ in range(500):
        strides = (
            pick.choice([(40, 8, 1), (8, 16, 1), (30, 7, 2), (1, 2, 8)]),
            pick.choice([(40, 8, 1), (24, 5, 1)]),
        )
        views = [((2, 4, 3), stride, pick.randrange(60)) for stride in strides]
        first, second = (set(numbers.as_strided(*view).flatten().tolist()) for view in views)
        x, residual = (buffer.as_strided(*view) for view in views)
        outcomes.append(bool(first & second))
        if outcomes[-1]:
            with pytest.raises(ValueError, match="share memory"):
                turbofan.fused_add_rmsnorm(x, residual, weight)
        else:
            expected = turbofan.add_rmsnorm(x, residual, weight)
            turbofan.fused_add_rmsnorm(x, residual, weight)
            assert all(map(torch.equal, (x, residual), expected))
    assert 50 < sum(outcomes) < 450


def test_a_lazy_clone_is_written_alone(device):
    (x, weight), _ = make("rmsnorm", device, (4, 64))
    before, clone = x.clone(), x._lazy_clone()
    turbofan.rmsnorm(clone, weight, out=clone)
    assert torch.equal(x, before)
    assert torch.equal(clone, turbofan.rmsnorm(x, weight))


WRITERS = {
    "rmsnorm": lambda x, other, w: turbofan.rmsnorm(other, w, out=x),
    "fused_add x": lambda x, other, w: turbofan.fused_add_rmsnorm(x, other, w),
    "fused_add residual": lambda x, other, w: turbofan.gemma_fused_add_rmsnorm(other, x, w),
    "dual": lambda x, other, w: turbofan.dual_rmsnorm(other, w, other, w, out2=x),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("trains", range(3))
def test_a_needed_gradient_raises_and_writes_nothing(device, writer, trains):
    inputs, _ = make("add_rmsnorm", device, (4, 64))
    before = [t.clone() for t in inputs]
    inputs[trains].requires_grad_()
    with pytest.raises(RuntimeError, match="requires a gradient"):
        WRITERS[writer](*inputs)
    assert all(map(torch.equal, inputs, before))
    with torch.no_grad():
        WRITERS[writer](*inputs)
    assert not torch.equal(inputs[0], before[0])


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_autograd_notices_the_write(device, writer, mode):
    (x, other, weight), _ = make("add_rmsnorm", device, (4, 64))
    loss = (x * weight.requires_grad_()).sum()
    with mode():
        WRITERS[writer](x, other, weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("writer", WRITERS)
def test_inference_tensors(device, writer):
    inputs, _ = make("add_rmsnorm", device, (4, 64))
    with torch.inference_mode():
        copies = [t.clone() for t in inputs]
        WRITERS[writer](*copies)
    WRITERS[writer](*inputs)
    with pytest.raises(RuntimeError, match="inference mode"):
        WRITERS[writer](*copies)
    assert all(map(torch.equal, copies, inputs))


def test_inputs_may_be_negated_views(device):
    (x, weight), _ = make("rmsnorm", device, (3, 8))
    out = turbofan.rmsnorm(x._neg_view(), weight, out=torch.empty_like(x))
    assert torch.equal(out, turbofan.rmsnorm(-x, weight))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, w: turbofan.rmsnorm(x, w, out=x[:2]), ValueError, "out has shape"),
        (lambda x, w: turbofan.rmsnorm(x, w, out=x.float()), TypeError, "out is torch.float32"),
        (lambda x, w: turbofan.rmsnorm(x, w, out=x[0].expand(3, 8)), ValueError, "out is expanded"),
        (lambda x, w: turbofan.rmsnorm(x, w, out=x._neg_view()), ValueError, "out is a negated view"),
        (lambda x, w: turbofan.fused_add_rmsnorm(x, (-x)._neg_view(), w), ValueError, "residual is a neg"),
        (lambda x, w: turbofan.rmsnorm(x, w, -1.0, x), ValueError, "eps is -1"),
        (lambda x, w: turbofan.fused_add_rmsnorm(x, x, w), ValueError, "x and residual share memory"),
        (lambda x, w: turbofan.fused_add_rmsnorm(x[1:], x[:2], w), ValueError, "share memory"),
        (lambda x, w: turbofan.fused_add_rmsnorm(x[:, :5], x[:, 3:], w[:5]), ValueError, "share memory"),
        (lambda x, w: turbofan.fused_add_rmsnorm(x, None, w), TypeError, "residual is None"),
        (lambda x, w: turbofan.dual_rmsnorm(x, w, x, w, out1=x, out2=x), ValueError, "out1 and out2 share"),
        (lambda x, w: turbofan.dual_rmsnorm(x, w, x, w, 0.1, -1.0, out1=x), ValueError, "eps2 is -1"),
        (lambda x, w: turbofan.dual_rmsnorm(x, w, None, w, out1=x), TypeError, "x2 is None"),
    ],
)
def test_bad_arguments_write_nothing(device, call, error, message):
    (x, weight), _ = make("rmsnorm", device, (3, 8))
    before = x.clone()
    with pytest.raises(error, match=message):
        call(x, weight)
    assert torch.equal(x, before)
