"""glu, and the form for modules that takes both sides in one tensor."""

import functools
import math

import pytest
import torch

import turbofan
from tests.attention.cases import BF16, FP16, FP32
from tests.glu import reference
from tests.glu.reference import ACTIVATIONS, sides
from tests.support.reference import assert_matches, results_and_gradients
from tests.support.watcher import Watcher
from turbofan.ops._glu import packed_glu

OPTIONS = [
    {},
    {"alpha": 1.702, "limit": 2.0, "offset": 1.0},
    {"activation": "gelu"},
    {"activation": "gelu", "limit": 1.0, "offset": -0.5},
    {"activation": "gelu_tanh"},
]
# Single elements, packets, whole and ragged tiles, and several of the CPU's chunks.
SHAPES = [(1,), (5, 3), (3, 8), (131, 70), (2, 128), (130, 136), (2, 3, 1032)]


def randn(device, dtype, *shape):
    return (2 * torch.randn(shape)).to(device, dtype)


def check(operator, definition, inputs, dy, magnitudes=None, **options):
    with Watcher():
        functions = (functools.partial(function, **options) for function in (operator, definition))
        return assert_matches(*functions, inputs, [dy], magnitudes)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_two_tensors_and_parts_of_one_give_the_same_bits(device, dtype, options):
    for *rows, n in SHAPES:
        gate, up, dy = (randn(device, dtype, *rows, n) for _ in range(3))
        expected = check(turbofan.glu, reference.glu, [gate, up], dy, **options)
        for interleaved in (False, True):
            h = torch.stack([gate, up], -1 if interleaved else -2).flatten(-2)
            parts = check(turbofan.glu, reference.glu, sides(h, interleaved), dy, **options)
            y, dh = check(packed_glu, reference.packed_glu, [h], dy, interleaved=interleaved, **options)
            for found in (parts, [y, *sides(dh, interleaved)]):
                assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("options", [{}, {"activation": "gelu", "limit": 2.0}], ids=str)
def test_bias_and_its_gradient(device, dtype, interleaved, options):
    """Sums of multiples of 1/8 are exact, so rounding them moves no value across the limit."""
    for *rows, n in [*SHAPES, (0, 8), (4, 0), *[(3000, 1408)] * (device == "cuda")]:
        h, bias = ((8 * randn(device, dtype, *shape, 2 * n)).round() / 8 for shape in (rows, ()))
        terms = [0, 0, 8 * math.sqrt(math.prod(rows))]
        dy = randn(device, dtype, *rows, n)
        check(packed_glu, reference.packed_glu, [h, bias], dy, terms, interleaved=interleaved, **options)


@pytest.mark.parametrize("rows", [17000, 33000, 66000])
def test_a_bias_under_many_rows(device, rows):
    """Their partial sums are added in ever narrower blocks."""
    h, bias, dy = (randn(device, BF16, *shape) for shape in [(rows, 48), (48,), (rows, 24)])
    check(packed_glu, reference.packed_glu, [h, bias], dy, [0, 0, 8 * math.sqrt(rows)])


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_packed_tensor_in_any_layout(device, interleaved):
    h, bias, dy = (randn(device, BF16, *shape) for shape in [(3, 5, 2, 32), (64,), (3, 5, 2, 16)])
    for view in (
        h.transpose(0, 1).contiguous().transpose(0, 1),
        h.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
        torch.cat([h, h], -1)[..., 3:35],
        h[:1].expand(h.shape),
    ):
        check(packed_glu, reference.packed_glu, [view, bias[::2]], dy, [0, 0, 40], interleaved=interleaved)
        check(turbofan.glu, reference.glu, sides(view, interleaved)[::-1], dy)


@pytest.mark.parametrize("interleaved", [False, True])
def test_parts_of_one_tensor_are_read_in_place(device, interleaved):
    h = randn(device, BF16, 3, 5, 64).transpose(0, 1)
    dy = randn(device, BF16, 5, 3, 32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results_and_gradients(turbofan.glu, sides(h, interleaved), [dy])
        results_and_gradients(functools.partial(packed_glu, interleaved=interleaved), [h], [dy])
    names = {event.name for event in profile.events()}
    assert {"turbofan::_glu_bwd", "turbofan::_glu_produce"} <= names
    assert not {"aten::copy_", "aten::cat"} & names


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_negative_tail_keeps_its_precision(device, activation):
    least = {"silu": -80, "gelu": -12, "gelu_tanh": -9}[activation]
    gate = torch.linspace(least, -2, 256, device=device)
    ones = torch.ones_like(gate)
    found = results_and_gradients(lambda g: turbofan.glu(g, ones, activation), [gate], [ones])
    exact = results_and_gradients(lambda g: reference.in_the_tail(g, activation), [gate.double()], [ones])
    torch.testing.assert_close([t.double() for t in found], exact, rtol=3e-5, atol=0)


def test_tanh_gelu_of_minus_six(device):
    y = turbofan.glu(torch.tensor([-6.0], device=device), torch.ones(1, device=device), "gelu_tanh")
    assert y.item() == pytest.approx(-8.4e-11, rel=1e-2, abs=0)


@pytest.mark.parametrize(
    "options", [{}, {"alpha": 3.0}, *({"activation": a} for a in ACTIVATIONS[1:])], ids=str
)
def test_huge_gates_give_finite_results_and_gradients(device, options):
    sizes = torch.tensor([200, 1e12, 1e25, 3e38], device=device)
    gate, ones = torch.cat([sizes, -sizes]), torch.ones(8, device=device)
    found = results_and_gradients(functools.partial(turbofan.glu, **options), [gate, ones], [ones])
    torch.testing.assert_close(found, [gate.relu(), (gate > 0).float(), gate.relu()], rtol=1e-6, atol=0)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_limit_passes_nan_on_and_stops_gradients_only_past_itself(device, activation):
    gate = torch.tensor([2, 3, math.inf, -3, 1, 1, math.nan, 1], device=device)
    up = torch.tensor([2, -2, 1, 1, -math.inf, 3, 1, math.nan], device=device)
    function = functools.partial(turbofan.glu, activation=activation, limit=2.0)
    y, dgate, dup = results_and_gradients(function, [gate, up], [torch.ones_like(up)])
    torch.testing.assert_close(y, reference.glu(gate, up, activation, limit=2.0), equal_nan=True)
    assert (dgate[:6] == 0).tolist() == [False, True, True, False, False, False]
    assert (dup[:6] == 0).tolist() == [False, False, False, False, True, True]
    assert dgate[6:].isnan().all()


@pytest.mark.gpu
@pytest.mark.huge
def test_offsets_past_2_to_the_31():
    gate = torch.zeros(2**19 + 1, 4096, device="cuda", dtype=BF16)
    gate[-1] = 1
    dy = gate.new_ones(4096).expand(gate.shape)
    found = results_and_gradients(turbofan.glu, [gate, gate], [dy])
    for t, last in zip(found, [0.731, 0.928, 0.731], strict=True):
        assert not t[:-1].any()
        torch.testing.assert_close(t[-1], torch.full_like(t[-1], last))


@pytest.mark.parametrize("shape", [(2**50, 0), (0, 2**50)], ids=str)
def test_empty_tensors_of_any_size_return_at_once(device, shape):
    x = torch.empty(shape, device=device)
    assert [t.shape for t in results_and_gradients(turbofan.glu, [x, x], [x])] == [shape] * 3
    assert results_and_gradients(packed_glu, [x], [sides(x)[0]])[1].shape == shape


def test_refusals():
    h = torch.ones(2, 4)
    for call, error, words in [
        (lambda: turbofan.glu(h, h, "gelu", alpha=2.0), ValueError, "alpha is 2; it must be 1 unless"),
        (lambda: turbofan.glu(h, h, alpha=0.0), ValueError, "alpha is 0"),
        (lambda: turbofan.glu(h, h, limit=0.0), ValueError, "limit is 0"),
        (lambda: turbofan.glu(h, h, limit=1e-60), ValueError, "limit is 1e-60"),
        (lambda: turbofan.glu(h, h[:1]), ValueError, "up has shape"),
        (lambda: turbofan.glu(h, h.half()), TypeError, "up is torch.float16"),
        (lambda: packed_glu(h[:, :3]), ValueError, "must be even"),
        (lambda: packed_glu(h, h[0, :2]), ValueError, "bias has shape"),
        (lambda: packed_glu(h, h[0].half()), TypeError, "bias is torch.float16"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_a_packed_tensor_has_no_second_derivative():
    h = torch.randn(2, 4, requires_grad=True)
    (dh,) = torch.autograd.grad(packed_glu(h).sum(), h, create_graph=True)
    with pytest.raises(RuntimeError, match="derivative for turbofan::_glu_produce"):
        dh.sum().backward()


@pytest.mark.usefixtures("fresh_compiler")
def test_a_packed_tensor_compiles(device):
    def function(h, bias):
        return packed_glu(h, bias, limit=2.0, interleaved=True)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    *inputs, dy = (randn(device, BF16, *shape) for shape in [(3, 5, 16), (16,), (3, 5, 8)])
    found, expected = (results_and_gradients(f, inputs, [dy]) for f in (compiled, function))
    assert all(map(torch.equal, found, expected))
