"""Small inputs on which other attention libraries have gone wrong, with results worked out by hand."""

import math

import pytest
import torch

from tests.attention.cases import FP32, attend, check, inputs_of, off_by_one, on_gpu

pytestmark = pytest.mark.parametrize("backend", ["native", "portable", "unfused"])


def averaging(make, sq, values, **options):
    """With q = 0, a query's output is the mean of the values that it sees."""
    problem = make.dense(1, sq, len(values), 1, 1, 64, **options)
    problem["q"].zero_()
    problem["v"][0, :, 0] = torch.tensor(values)[:, None]
    return problem


def assert_outputs(problem, expected):
    out = check(problem)["out"][0, -len(expected) :, 0, 0]
    torch.testing.assert_close(out, out.new_tensor(expected), atol=0, rtol=2**-7)


@pytest.mark.parametrize(
    ("sq", "values", "expected"), [(5, [1, 3], [0, 0, 0, 1, 2]), (2, [0, 1, 2, 3, 4], [1.5, 2])]
)
def test_causal_aligns_bottom_right(make, backend, sq, values, expected):
    assert_outputs(averaging(make, sq, values, causal=True, backend=backend), expected)


@pytest.mark.parametrize(("left", "expected"), [(3, 5.5), (0, 7), (-1, 3.5), (7, 3.5)])
def test_a_window_is_inclusive(make, backend, left, expected):
    assert_outputs(
        averaging(make, 8, range(8), causal=True, window_size=(left, 0), backend=backend), [expected]
    )


def test_causal_does_not_drop_a_document_mask(make, backend):
    document = torch.arange(4, device=make.device) // 2
    mask = document[:, None] == document
    assert_outputs(averaging(make, 4, [1, 1, 5, 5], causal=True, mask=mask, backend=backend), [1, 1, 5, 5])


def test_alibi_measures_from_the_bottom_right_diagonal(make, backend):
    """The weights are 1/4, 1/2, 1, 1/2 and then 1/8, 1/4, 1/2, 1."""
    slopes = torch.tensor([math.log(2)], device=make.device)
    assert_outputs(averaging(make, 2, [0, 0, 9, 0], alibi_slopes=slopes, backend=backend), [4, 2.4])


def test_a_sink_is_not_scaled_and_has_no_value(make, backend):
    sink = torch.tensor([math.log(6)], device=make.device)
    assert_outputs(averaging(make, 1, [3, 5], sink=sink, backend=backend), [1])


@pytest.mark.parametrize("offset", [False, True])
def test_a_bias_whose_rows_are_not_aligned(make, backend, offset):
    problem = make.dense(1, 43, 43, 2, 2, 64, bias=make.normal(1, 2, 43, 43))
    check({name: off_by_one(t) if offset else t for name, t in problem.items()} | {"backend": backend})


@pytest.mark.timeout(120)
@pytest.mark.parametrize("d", [128, 256])
@pytest.mark.parametrize("rooms_q", [[0, 0, 2, 1], [0, 0, 1, 1]], ids=str)
def test_empty_sequences_in_a_pack(make, backend, rooms_q, d):
    results = check(make.packed(rooms_q, [0, 1, 0, 3], 4, 1, d, backend=backend))
    assert not any(
        t.any() for t in (results["out"][:-1], results["dq"][:-1], results["dk"][0], results["dv"][0])
    )


def test_padding_after_the_last_sequence(make, backend):
    results = check(make.packed([3, 5], [3, 5], 1, 1, 64, after=2, backend=backend))
    assert not any(results[name][8:].any() for name in ("out", "dq", "dk", "dv"))


def test_queries_with_every_key_hidden(make, backend):
    bias = torch.zeros(8, 8, dtype=make.dtype, device=make.device)
    bias[4:] = -math.inf
    results = check(make.dense(1, 8, 8, 1, 1, 64, bias=bias, backend=backend))
    assert not results["out"][:, 4:].any()
    assert results["lse"][..., 4:].isneginf().all()


def test_a_first_tile_hidden_by_the_lowest_finite_bias(make, backend):
    bias = torch.zeros(256, device=make.device)
    bias[:128] = torch.finfo(FP32).min
    assert_outputs(averaging(make, 256, [100] * 128 + [1, 3] * 64, bias=bias, backend=backend), [2] * 256)


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize(("sq", "sk"), [(64, 64), (65, 65), (192, 192), (1, 128)])
def test_very_negative_logits(make, backend, sq, sk, with_bias):
    problem = make.dense(
        1, sq, sk, 1, 1, 64, backend=backend, bias=make.normal(sq, sk) * 0 if with_bias else None
    )
    problem["q"].zero_()[..., 0], problem["k"].zero_()[..., 0], problem["dout"][:] = 1, -960, 1
    results = check(problem)
    torch.testing.assert_close(results["lse"], torch.full_like(results["lse"], math.log(sk) - 120))
    torch.testing.assert_close(results["dv"], torch.full_like(results["dv"], sq / sk))


def test_a_loss_on_lse_alone_trains(make, backend):
    problem = make.dense(1, 4, 4, 1, 1, 64, backend=backend)
    q, k = (problem[name][0, :, 0].float() for name in "qk")
    results = check(problem | {"dout": None, "dlse": torch.ones(1, 1, 1, device=make.device).expand(1, 1, 4)})
    torch.testing.assert_close(
        results["dq"][0, :, 0].float(), (q @ k.T / 8).softmax(1) @ k / 8, atol=4e-3, rtol=0
    )


@on_gpu
def test_the_callers_stream_is_used(make, backend):
    inputs = inputs_of(make.dense(1, 128, 128, 1, 1, 64, backend=backend))
    busy = torch.ones(2048, 2048, device="cuda")
    attend(**inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            inputs["v"].zero_()
            torch.mm(busy, busy)
            inputs["v"].fill_(1)
            torch.testing.assert_close(attend(**inputs), torch.ones_like(inputs["q"]))
