"""rope and qk_norm_rope: every element and gradient, on shapes that reach each kernel and each plan."""

import math
from functools import partial

import pytest
import torch

import turbofan
from tests.attention.cases import BF16, FP16, FP32, on_gpu
from tests.promises.test_empty_tensors import HUGE, assert_all_zero
from tests.rope import reference
from tests.support.reference import assert_matches
from tests.support.watcher import Watcher

pytestmark = pytest.mark.usefixtures("nan_filled_memory")

# Tokens, heads of q and of k, d and r.
IN_PACKETS = [
    ((2, 9), 32, 8, 128, 128),
    ((1, 70), 1, 1, 64, 64),
    ((1, 23), 16, 8, 128, 128),
    ((7, 2), 3, 2, 80, 32),
    ((13,), 16, 8, 256, 64),
    ((2, 5), 5, 1, 192, 192),
    ((3, 11), 2, 2, 72, 16),
    ((1, 3), 2, 1, 512, 512),
]
IN_ELEMENTS = [((2, 5), 9, 2, 96, 24), ((9,), 2, 1, 7, 6), ((2, 3), 2, 1, 4096, 4096), ((1, 40), 1, 3, 2, 2)]
shapes = pytest.mark.parametrize("shape", [*IN_PACKETS, *IN_ELEMENTS, ((2, 3), 2, 1, 64, 0)], ids=str)


def slices(make, tokens, q_heads, k_heads, d):
    """Of a fused projection."""
    return make.normal(*tokens, q_heads + 2 * k_heads, d).split([q_heads, k_heads, k_heads], -2)[:2]


def lookups(make, tokens, r):
    """Each way to give the tokens their rows."""
    yield reference.tables(make, [tokens[-1] + 2], r // 2), {}
    yield reference.tables(make, tokens, r // 2, make.dtype), {"interleaved": True}
    for dtype, interleaved in ((torch.int32, False), (torch.int64, True)):
        positions = torch.randint(5, tokens, dtype=dtype).to(make.device)
        yield reference.tables(make, [5], r // 2), {"positions": positions, "interleaved": interleaved}


def check_rope(make, x, tables, **options):
    ours, plain = (
        partial(f, cos=tables[0], sin=tables[1], **options) for f in (turbofan.rope, reference.rope)
    )
    assert_matches(ours, plain, [x], [make.normal(*x.shape)])


def check_norms(make, q, k, weights, tables, **options):
    def of(function):
        return lambda q, k, *given: function(q, k, *(*given, None, None)[:2], *tables, 1e-3, **options)

    rows = [t.numel() // t.shape[-1] for t in (q, k)]
    magnitudes = [0, 0, 4, 4, *map(math.sqrt, rows)][: 4 + len(weights)]
    grads = [make.normal(*t.shape) for t in (q, k)]
    return assert_matches(
        of(turbofan.qk_norm_rope), of(reference.qk_norm_rope), [q, k, *weights], grads, magnitudes
    )


@shapes
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_results_and_gradients(make, shape):
    tokens, q_heads, k_heads, d, r = shape
    q, k = slices(make, tokens, q_heads, k_heads, d)
    weights = [make.normal(d), make.normal(d, dtype=FP32)]
    for number, (tables, options) in enumerate(lookups(make, tokens, r)):
        check_rope(make, q, tables, **options)
        check_norms(make, q, k, weights[: (2, 2, 1, 0)[number]], tables, zero_centered=number == 1, **options)


@on_gpu
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("q_heads", "d", "r"), [(32, 128, 128), (16, 256, 64), (4, 64, 64), (9, 96, 24)])
def test_many_tiles_for_each_block(make, q_heads, d, r, interleaved):
    q, k = slices(make, (2, 2051), q_heads, 8, d)
    tables = reference.tables(make, [2051], r // 2)
    check_rope(make, q, tables, interleaved=interleaved)
    check_norms(make, q, k, [make.normal(d), make.normal(d)], tables, interleaved=interleaved)


def test_a_batch_can_share_its_positions_or_its_table(make):
    x, tables = make.normal(3, 4, 2, 32), reference.tables(make, [4], 16)
    check_rope(make, x, tables, positions=make.ints([[3, 0, 0, 1]]))
    check_rope(make, x, [t[None] for t in tables])


@pytest.mark.parametrize("r", [16, 6])
def test_what_does_not_turn_keeps_its_bits(make, r):
    bits = torch.randint(-(2**15), 2**15, (2, 40, 8, 64), dtype=torch.int16).to(make.device)
    x = bits.view(make.dtype).requires_grad_()
    y = turbofan.rope(x, *reference.tables(make, [40], r // 2))
    for t in (y, *torch.autograd.grad(y, x, x.detach())):
        assert torch.equal(t.view(torch.int16)[..., r:], bits[..., r:])


def test_gains_gradients_are_the_same_bits_in_every_run(make):
    q, k = slices(make, (2, 1500 if make.device == "cuda" else 90), 6, 2, 64)
    weights = [make.normal(64, dtype=FP32).requires_grad_() for _ in range(2)]
    results = turbofan.qk_norm_rope(q, k, *weights, *reference.tables(make, [1500], 32))
    first, second = (torch.autograd.grad(results, weights, (q, k), retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_a_result_that_is_not_used_gives_no_gradients(make):
    leaves = [t.requires_grad_() for t in (*(make.normal(2, 3, 2, 32) for _ in "qk"), *make.normal(2, 32))]
    results = turbofan.qk_norm_rope(*leaves, *reference.tables(make, [3], 16))
    both = torch.autograd.grad(results, leaves, [t.detach() for t in results], retain_graph=True)
    for used, y in enumerate(results):
        found = torch.autograd.grad(y, leaves, y.detach(), retain_graph=True, allow_unused=True)
        assert found[1 - used] is found[3 - used] is None
        torch.testing.assert_close(found[used::2], both[used::2])


def test_one_operator_for_each_pass_and_rope_keeps_no_heads(make):
    x, tables, saved = make.normal(2, 3, 2, 32).requires_grad_(), reference.tables(make, [3], 16), []
    with (
        Watcher() as watcher,
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        turbofan.rope(x, *tables).backward(x.detach())
    assert len(watcher.turbofan_calls) == 2
    assert [t.shape for t in saved] == [t.shape for t in tables]


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_long_positions_keep_their_own_angles(make):
    """Also under autocast, which would round a position to 16 bits if it came near one."""
    angles = torch.arange(32768.0, device=make.device)[:, None]
    x = torch.tensor([1.0, 0.0]).to(make.device, make.dtype).expand(4, 1, 2)
    with torch.autocast(make.device, make.dtype):
        y = turbofan.rope(x, angles.cos(), angles.sin(), positions=make.ints([256, 257, 32766, 32767]))
    expected = torch.tensor([[-0.040, -0.999], [0.819, -0.573], [0.689, -0.725], [0.982, 0.188]])
    torch.testing.assert_close(y[:, 0].float().cpu(), expected, rtol=0, atol=3e-3)


@pytest.mark.parametrize("position", [-1, 4, 2**32 + 1, -(2**63)])
def test_a_position_that_is_no_row_is_refused_on_the_cpu(position):
    x, table = torch.ones(3, 1, 8), torch.ones(4, 4)
    with pytest.raises(ValueError, match=f"positions has {position} for token 1 .* 4 rows"):
        turbofan.rope(x, table, table, positions=torch.tensor([0, position, 3]))


@on_gpu
@pytest.mark.parametrize("r", [16, 6])
def test_a_position_that_is_no_row_gives_nan_on_a_gpu(make, r):
    x, tables = make.normal(6, 2, 32).requires_grad_(), reference.tables(make, [4], r // 2)
    positions = torch.tensor([0, -1, 4, 2**32 + 1, -(2**63), 3], device=make.device)
    y = turbofan.rope(x, *tables, positions=positions)
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[1:5, :, :r] = True
    normed = turbofan.qk_norm_rope(x, x, None, None, *tables, positions=positions)
    for t in (y, *torch.autograd.grad(y, x, x.detach()), *normed):
        assert torch.equal(t.isnan(), expected)


@pytest.mark.parametrize(
    ("x", "table", "message"),
    [
        ((2, 5, 1, 8), (4, 4), "a row for each"),
        ((2, 5, 1, 8), (2, 6, 4), "a row for each"),
        ((2, 5, 1, 8), (3, 5, 4), "a row for each"),
        ((2, 5, 1, 8), (5, 8), "turns 16 features"),
        ((1, 1, 1, 4098), (1, 1), "at most 4096"),
    ],
)
def test_sizes_that_are_refused(make, x, table, message):
    with pytest.raises(ValueError, match=message):
        turbofan.rope(make.normal(*x), make.normal(*table), make.normal(*table))


def test_a_table_that_needs_a_gradient_is_refused():
    x, table = torch.ones(3, 1, 8), torch.ones(3, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="cos or sin needs a gradient"):
        turbofan.rope(x, table, table)


def test_a_table_from_inference_mode_serves_in_training(make):
    with torch.inference_mode():
        tables = reference.tables(make, [5], 8)
    x = make.normal(2, 3, 1, 16).requires_grad_()
    found = [
        torch.autograd.grad(turbofan.rope(x, *given), x, x.detach())
        for given in (tables, [t.clone() for t in tables])
    ]
    assert torch.equal(found[0][0], found[1][0])


@pytest.mark.parametrize(
    "shape", [(HUGE, 0, 2, 8), (0, 3, HUGE, 8), (HUGE, 3, 0, 8), (HUGE, 3, 2, 0)], ids=str
)
def test_empty_tensors(make, shape):
    q, k, weight = (make.normal(*size).requires_grad_() for size in (shape, shape, shape[-1:]))
    tables = reference.tables(make, [3], shape[-1] // 2)
    assert_all_zero(turbofan.rope(q, *tables), q)
    assert_all_zero(turbofan.qk_norm_rope(q, k, weight, weight, *tables), q, k, weight)


def test_only_one_of_q_and_k_has_heads(make):
    some, none, tables = make.normal(2, 3, 2, 32), make.normal(2, 3, 0, 32), reference.tables(make, [3], 16)
    for q, k in ((some, none), (none, some)):
        leaves = [t.detach().requires_grad_() for t in (q, k, *make.normal(2, 32))]
        found = torch.autograd.grad(turbofan.qk_norm_rope(*leaves, *tables), leaves[2:], (q, k))
        assert [bool(t.any()) for t in found] == [q is some, k is some]
