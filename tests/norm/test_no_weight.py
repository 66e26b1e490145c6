"""Norms without a weight."""

import functools

import pytest
import torch

import turbofan
from tests.norm import reference as norm_reference
from tests.norm.test_norm import ADDING, BF16, FP16, FP32, KINDS, make, make_dual
from tests.support import reference

pytestmark = pytest.mark.usefixtures("nan_filled_memory")


def without_weight(function, kind, **options):
    rows = 2 if kind in ADDING else 1
    return lambda *tensors: function(*tensors[:rows], None, *tensors[rows:], **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "bias_dtype"), [(FP32, FP32), (BF16, BF16), (FP16, FP32)], ids=str)
@pytest.mark.parametrize("shape", [(1, 256), (37, 229), (40, 520), (130, 1536), (3, 20008)], ids=str)
def test_values_and_gradients(device, kind, dtype, bias_dtype, shape):
    inputs, grads = make(kind, device, shape, dtype, bias_dtype)
    del inputs[len(grads)]
    rounding = {"sum_dtype": dtype} if kind in ADDING else {}
    reference.assert_matches(
        without_weight(getattr(turbofan, kind), kind),
        without_weight(getattr(norm_reference, kind), kind, **rounding),
        inputs,
        grads,
    )


@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize("kind", ["rmsnorm", "layernorm"])
def test_it_is_a_gain_of_one_in_every_bit(device, kind, zero_centered):
    (x, weight, *_), grads = make(kind, device, (70, 384))
    norm = getattr(turbofan, kind)
    results = reference.results_and_gradients(
        lambda x: norm(x, None, zero_centered=zero_centered), [x], grads
    )
    ones = reference.results_and_gradients(lambda x: norm(x, torch.ones_like(weight)), [x], grads)
    assert all(map(torch.equal, results, ones))


@pytest.mark.parametrize("absent", [(1,), (3,), (1, 3)], ids=str)
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=str)
def test_dual(device, absent, used):
    inputs, grads = make_dual(device, 70, (128, 64))

    def with_gaps(function, *tensors):
        given = iter(tensors)
        return function(*(None if index in absent else next(given) for index in range(4)))

    def separately(x1, weight1, x2, weight2):
        return norm_reference.rmsnorm(x1, weight1), norm_reference.rmsnorm(x2, weight2)

    reference.assert_matches(
        functools.partial(with_gaps, turbofan.dual_rmsnorm),
        functools.partial(with_gaps, separately),
        [t for index, t in enumerate(inputs) if index not in absent],
        [dy if index in used else None for index, dy in enumerate(grads)],
    )


def test_in_place(device):
    (x, residual, _), _ = make("add_rmsnorm", device, (9, 256))
    expected = turbofan.add_rmsnorm(x, residual, None)
    assert torch.equal(turbofan.rmsnorm(expected[1], None, out=torch.empty_like(x)), expected[0])
    outs = turbofan.dual_rmsnorm(expected[1], None, expected[1], None, out1=torch.empty_like(x))
    assert all(torch.equal(out, expected[0]) for out in outs)
    for fused in (turbofan.fused_add_rmsnorm, turbofan.gemma_fused_add_rmsnorm):
        written = x.clone(), residual.clone()
        fused(*written, None)
        assert all(map(torch.equal, written, expected))


def test_the_backward_allocates_only_dx(device):
    (x, _), (dy,) = make("rmsnorm", device, (100, 256))
    y = turbofan.rmsnorm(x.requires_grad_(), None)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(y, x, dy)
    assert sum(event.name == "aten::empty" for event in profile.events()) == 1


def test_compiled(device, fresh_compiler):
    (x, _, bias), grads = make("layernorm", device, (5, 64))

    def norms(x, bias):
        return turbofan.layernorm(turbofan.rmsnorm(x, None), None, bias)

    compiled = torch.compile(norms, backend="aot_eager", fullgraph=True, dynamic=True)
    results = (reference.results_and_gradients(f, [x, bias], grads) for f in (norms, compiled))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (turbofan.nn.LayerNorm, torch.nn.LayerNorm),
        (turbofan.nn.RMSNorm, torch.nn.RMSNorm),
        (turbofan.nn.GemmaRMSNorm, torch.nn.RMSNorm),
    ],
)
def test_modules(device, ours, theirs):
    (x, _), grads = make("rmsnorm", device, (5, 64), FP32)
    module, expected = (kind(64, 0.1, elementwise_affine=False).to(device) for kind in (ours, theirs))
    module.reset_parameters()
    module.load_state_dict(expected.state_dict())
    assert not list(module.parameters())
    assert "64, eps=0.1, elementwise_affine=False" in repr(module)
    reference.assert_matches(module, expected, [x], grads)
    with pytest.raises(ValueError, match="its last dimension must be 64"):
        module(x[:, :32])
