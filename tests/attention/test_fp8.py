"""flash_attn_fp8_func's results: every element on the rounded inputs, and the SNR on the originals."""

import pytest
import torch

import turbofan
from tests.attention import reference as attention_reference
from tests.attention.cases import (
    BF16,
    FP16,
    LAYOUTS,
    TUNED_DIMS,
    both_halves,
    differing,
    expected_of,
    on_gpu,
    run,
    stored_as,
)
from tests.attention.fp8_reference import (
    attend_fp8,
    backward_runs_on_fp8_cores,
    check_fp8,
    in_float64,
    rounded,
    runs_on_fp8_cores,
    with_rounded_inputs,
)
from tests.support.reference import snr

fp8_dims = pytest.mark.parametrize("d", [64, 128, 256])


@fp8_dims
@pytest.mark.parametrize("words", ["plain", "causal"])
@pytest.mark.parametrize(("sq", "sk"), [(1, 1), (63, 65), (128, 128), (257, 129), (193, 641)])
def test_lengths(make, d, words, sq, sk):
    check_fp8(make.dense(2, sq, sk, 2, 1, d, words=words))


@both_halves
@pytest.mark.parametrize(("d", "dv"), [(1, 1), (20, 36), (72, 72), (192, 128), (64, 256), (250, 8)])
def test_head_dims(make, d, dv):
    check_fp8(make.dense(1, 131, 200, 4, 2, d, dv, "causal"))


@fp8_dims
@pytest.mark.parametrize(
    "words", ["window", "seqlens", "sink+dlse", "causal+window+seqlens+sink", "probs", "bias+mask+dropout"]
)
@pytest.mark.parametrize("dtype", [FP16], ids=str)
def test_options(make, d, words):
    check_fp8(make.dense(3, 200, 330, 3, 1, d, words=words))


@on_gpu
@fp8_dims
@pytest.mark.parametrize("backend", ["portable"])
def test_portable_kernels_work_on_rounded_copies(make, d, backend):
    check_fp8(make.dense(2, 200, 330, 4, 2, d, words="causal+seqlens", backend=backend))
    check_fp8(make.packed([5, 0, 130], [70, 3, 129], 4, 2, d, words="dropout", after=5, backend=backend))


@pytest.mark.parametrize("window", [(0, 0), (1, -1), (64, 63), (-1, 5)])
def test_narrow_windows(make, window):
    check_fp8(make.dense(1, 300, 270, 2, 2, 64, window_size=window))


@pytest.mark.parametrize("scale", [0.0, 0.5, 1.0])
def test_softmax_scale(make, scale):
    check_fp8(make.dense(1, 130, 300, 2, 2, 64, softmax_scale=scale))


@fp8_dims
@pytest.mark.parametrize("words", ["plain", "causal+seqlens+sink"])
def test_packed_sequences(make, d, words):
    check_fp8(
        make.packed([5, 0, 130, 64, 200], [70, 3, 129, 0, 200], 4, 2, d, words=words, before=3, after=5)
    )


@fp8_dims
@pytest.mark.parametrize(("sq", "words"), [(1, "plain"), (3, "causal+sink"), (40, "seqlens")])
def test_few_queries_with_many_keys(make, d, sq, words):
    check_fp8(make.dense(2, sq, 1700, 4, 1, d, words=words))


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts_change_nothing_and_are_kept(make, layout, d):
    problem = make.dense(3, 130, 200, 4, 2, d, words="causal+deterministic")
    stored = problem | {name: stored_as(problem[name], layout) for name in ("q", "k", "v", "dout")}
    results = check_fp8(stored)
    assert differing(results, run(problem, attend_fp8)) == []
    for result, like in {"out": "q", "dq": "q", "dk": "k", "dv": "v"}.items():
        assert results[result].stride() == stored[like].stride()


@pytest.mark.parametrize("frozen", ["q", "kv"])
def test_frozen_inputs(make, frozen):
    check_fp8(make.dense(1, 70, 130, 2, 1, 128, frozen=tuple(frozen)))


def test_broadcast_gradient(make):
    check_fp8(make.dense(2, 70, 130, 2, 1, 128) | {"dout": make.normal().expand(2, 70, 2, 128)})


@on_gpu
@fp8_dims
@pytest.mark.parametrize("words", ["plain", "causal", "window+seqlens"])
def test_more_tiles_than_sms(make, d, words):
    check_fp8(make.dense(3, 1100, 1300, 16, 4, d, words=words))


# Scales


def scale_blocks(t, exponents):
    """Multiplies block i of every head by 2^exponents[i]."""
    factors = (2.0 ** torch.tensor(exponents)).repeat_interleave(64)[: t.shape[1]]
    t *= factors.to(t)[:, None, None]


@fp8_dims
@pytest.mark.parametrize("words", ["plain", "causal"])
@pytest.mark.parametrize(
    ("name", "exponents"),
    [
        ("q", [0, -12, 1, -30, -3, 1]),
        ("k", [-12, 1, -30, 0, 1, -3]),
        ("v", [-20, -8, 0, 4, 15, 30]),
        ("v", [30, 15, 4, 0, -8, -20]),
        ("v", [0, 3, -2, 9, -9, 1]),
        ("v", [0, 3, -2, 2, 3, -2]),
        ("dout", [-3, 0, -20, 2, -1, -40]),
    ],
    ids=str,
)
def test_blocks_of_very_different_sizes(make, d, words, name, exponents):
    problem = make.dense(1, 370, 370, 2, 1, d, words=words)
    scale_blocks(problem[name], exponents)
    check_fp8(problem)


@pytest.mark.parametrize("exponent", [2, 20], ids=["on FP8 cores", "in 16 bits"])
def test_a_window_leaves_large_values_behind(make, exponent):
    problem = make.dense(1, 640, 640, 2, 1, 128, window_size=(40, 0))
    scale_blocks(problem["v"], [exponent * sign for sign in (1, 0, -1, 0, 1, 1, -1, -1, 0, 0)])
    check_fp8(problem)


@pytest.mark.parametrize(("dtype", "exponent"), [(BF16, 40), (FP16, 6)], ids=str)
@fp8_dims
def test_very_large_and_small_tensors(make, d, exponent):
    problem, factor = make.dense(1, 200, 200, 2, 1, d, words="causal"), 2.0**exponent
    check_fp8(problem | {"q": problem["q"] * factor, "k": problem["k"] / factor, "v": problem["v"] * factor})


@both_halves
@pytest.mark.parametrize(("d", "dv"), TUNED_DIMS, ids=str)
@pytest.mark.parametrize("words", ["causal", "probs"])
def test_huge_logits_leave_every_weight_at_most_one(make, words, d, dv):
    """FP8 products would miss such a score by far more than the exponential can take."""
    problem = make.dense(1, 128, 128, 1, 1, d, dv, words)
    q, k, dout = problem["q"] * 300, problem["k"] * 300, problem["dout"] / 1024
    results = run(problem | {"q": q, "k": k, "dout": dout}, attend_fp8)
    assert all(results[name].isfinite().all() for name in ("out", "dq", "dk", "dv"))
    assert (results["dv"].float().abs() <= 1.1 * dout.float().abs().sum(1, keepdim=True)).all()


@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
@pytest.mark.parametrize("rows", [slice(0, 64), slice(64, 192), slice(None)], ids=["first", "middle", "all"])
def test_zero_blocks(make, name, rows):
    problem = make.dense(1, 260, 260, 2, 1, 128, words="causal")
    problem[name][:, rows] = 0
    check_fp8(problem)


def test_a_zero_channel_of_v_stays_zero(make):
    problem = make.dense(1, 128, 200, 2, 2, 128)
    problem["v"][..., 0] = 0
    assert not check_fp8(problem)["out"][..., 0].any()


# Inputs that FP8 tensor cores would get wrong


def share_a_channel(problem, logit):
    """In the last head alone. It moves all of a row's scores alike."""
    size = (logit * problem["q"].shape[-1] ** 0.5) ** 0.5
    problem["q"][..., -1, 3] = problem["k"][..., -1, 3] = size


def share_a_vector(problem, logit):
    """No single term of a score is large."""
    for name in "qk":
        problem[name][..., -1, :] += (logit / problem[name].shape[-1] ** 0.5) ** 0.5


def assert_has_16_bit_accuracy(problem):
    quantised = with_rounded_inputs(problem)
    if backward_runs_on_fp8_cores(problem):
        quantised = with_rounded_inputs(quantised, ["dout"])
    expected_of(quantised).assert_met_by(run(problem, attend_fp8))


@pytest.mark.parametrize(("d", "dv"), [*TUNED_DIMS, (72, 128)], ids=str)
@pytest.mark.parametrize("share", [share_a_channel, share_a_vector])
def test_logits_of_1000(make, share, d, dv):
    problem = make.dense(2, 150, 200, 4, 2, d, dv, "causal")
    share(problem, 1000)
    assert_has_16_bit_accuracy(problem)


@pytest.mark.parametrize(
    "build",
    [
        lambda make: make.packed([5, 0, 130], [70, 3, 129], 4, 2, 128, words="seqlens", before=3, after=5),
        lambda make: make.dense(2, 3, 1700, 4, 1, 128, words="sink"),
        lambda make: make.dense(2, 200, 330, 2, 2, 128, words="window+seqlens+deterministic+dlse"),
        lambda make: make.dense(1, 70, 130, 2, 1, 128, words="probs", frozen=("v",)),
        lambda make: make.dense(1, 20, 20, 40, 40, 128),
    ],
    ids=["packed", "split keys", "padded", "probs", "many heads"],
)
def test_large_logits_in_every_kind_of_call(make, build):
    problem = build(make)
    share_a_channel(problem, 1000)
    assert_has_16_bit_accuracy(problem)


@on_gpu
@fp8_dims
def test_large_logits_in_more_tiles_than_sms(make, d):
    problem = make.dense(3, 1100, 1300, 16, 4, d, words="causal")
    share_a_channel(problem, 1000)
    assert_has_16_bit_accuracy(problem)


@fp8_dims
def test_logits_just_within_what_fp8_cores_take(make, d):
    problem = make.dense(1, 256, 256, 1, 1, d)
    share_a_channel(problem, 36)
    exact = run(in_float64(with_rounded_inputs(problem)), attention_reference.attention)
    actual = run(problem, attend_fp8)
    assert 27 < snr(actual["out"], exact["out"]) < (35 if runs_on_fp8_cores(problem) else 60)


def test_the_backward_of_normal_inputs_stays_on_fp8_tensor_cores(make):
    """A value that grows after the forward sends the backward to 16 bits, which shows in the other head."""
    problem = make.dense(1, 256, 256, 2, 2, 128)
    q, k, v = (problem[name].requires_grad_() for name in "qkv")
    out = turbofan.flash_attn_fp8_func(q, k, v, deterministic=True)
    (before,) = torch.autograd.grad(out, q, problem["dout"], retain_graph=True)
    v.data[0, 7, 1, 0] = 1e4
    (after,) = torch.autograd.grad(out, q, problem["dout"])
    assert torch.equal(before[:, :, 0], after[:, :, 0]) != backward_runs_on_fp8_cores(problem)


@fp8_dims
@pytest.mark.parametrize("size", [1e4, 1e12])
def test_a_large_value_leaves_the_other_weights_alone(make, d, size):
    problem = make.dense(1, 64, 300, 2, 2, d)
    problem["v"][0, 7, 1, 0] = size
    out = run(problem, attend_fp8)["out"]
    exact = run(in_float64(with_rounded_inputs(problem)), attention_reference.attention)["out"]
    assert snr(out[:, :, 1, 1:], exact[:, :, 1, 1:]) > 40


@fp8_dims
def test_a_nan_in_v_leaves_lse_alone(make, d):
    problem = make.dense(1, 130, 130, 2, 2, d, words="causal")
    exact = run(in_float64(with_rounded_inputs(problem)), attention_reference.attention)["lse"]
    problem["v"][0, 100, 1, 0] = torch.nan
    torch.testing.assert_close(run(problem, attend_fp8)["lse"].double(), exact, rtol=0, atol=1e-4)


# Against unquantised attention


@pytest.mark.parametrize(
    ("dtype", "sizes", "words", "layout"),
    [
        (BF16, (2, 256, 256, 2, 2, 64), "plain", "bshd"),
        (FP16, (1, 321, 517, 4, 1, 128), "plain", "sbhd"),
        (BF16, (1, 200, 200, 2, 2, 256), "plain", "bhsd"),
        (FP16, (1, 515, 515, 4, 2, 64), "causal", "bhsd"),
        (BF16, (2, 190, 321, 4, 2, 128), "causal", "sbhd"),
        (FP16, (1, 333, 333, 2, 1, 256), "window", "bshd"),
        (BF16, (3, 130, 260, 4, 2, 37), "window", "sbhd"),
        (BF16, (8, 1, 77, 32, 8, 128), "plain", "bshd"),
        pytest.param(BF16, (1, 2048, 2048, 1, 1, 128), "plain", "bshd", marks=pytest.mark.large),
    ],
    ids=str,
)
def test_signal_to_noise(make, sizes, words, layout):
    problem = make.dense(*sizes, words=words)
    problem |= {name: stored_as(problem[name], layout) for name in ("q", "k", "v")}
    actual, exact = run(problem, attend_fp8), run(in_float64(problem), attention_reference.attention)
    found = {name: snr(actual[name], exact[name]) for name in ("out", "dq", "dk", "dv")}
    assert min(exact[name].numel() for name in found) >= 2**15
    assert 24 < found["out"] < 30, found
    assert min(found.values()) > 20, found


# Long contexts


def long_problem(make, d, keys, uniform):
    """A GPU gets more tiles of queries than it has SMs, so that nothing splits the keys."""
    heads = 160 if make.device == "cuda" else 1
    q, k, v = make.normal(1, 128, heads, d), make.normal(1, keys, 1, d), make.normal(1, keys, 1, d)
    return {"q": q * 0, "k": k, "v": torch.ones_like(v)} if uniform else {"q": q, "k": k, "v": v + 1}


def relative_errors(problem):
    out = attend_fp8(**problem)[0].double()
    q, k, v = (rounded(problem[name])[0].double() for name in "qkv")
    for head in range(q.shape[1]):
        out[:, head] /= (q[:, head] @ k[:, 0].T / q.shape[-1] ** 0.5).softmax(-1) @ v[:, 0]
    return out - 1


@pytest.mark.parametrize("dtype", [FP16], ids=str)
@pytest.mark.parametrize(
    ("device", "d"), [("cpu", 64), *(pytest.param("cuda", d, marks=pytest.mark.gpu) for d in (64, 128, 256))]
)
@pytest.mark.parametrize("uniform", [True, False], ids=["uniform", "random"])
def test_128k_keys_do_not_drift(make, d, uniform):
    """An FP8 product's accumulator has 14 bits and cuts toward 0, so a long sum in it stops growing."""
    problem = long_problem(make, d, 2**17, uniform)
    short, long = relative_errors(long_problem(make, d, 2**12, uniform)), relative_errors(problem)
    allowed = 0.02 if runs_on_fp8_cores(problem) and not uniform else 2e-3
    assert long.abs().max() < allowed
    assert abs(long.mean() - short.mean()) < 0.15 * allowed


def test_wide_heads_work_on_rounded_copies(make):
    check_fp8(make.dense(1, 70, 130, 2, 1, 512, 264, "causal"))


@fp8_dims
@pytest.mark.parametrize("large_value", [0, 1])
def test_no_order_of_keys_loses_the_small_weights(make, d, large_value):
    """In each head, one key stands above the others by a gap, in nats, that differs from query to query."""
    keys, gaps = 2**17 if make.device == "cuda" else 2**12, torch.arange(4.0, 20)
    places = [0, keys // 2 + 77, keys - 200, keys - 1]
    # So many queries on a GPU that the keys are not split.
    q = torch.zeros(1, 4480 if make.device == "cuda" else 16, len(places), d)
    k = torch.zeros(1, keys, len(places), d)
    v = torch.ones_like(k)
    q[0, :, :, 0] = gaps.repeat(q.shape[1] // 16)[:, None]
    for head, place in enumerate(places):
        k[0, place, head, 0], v[0, place, head] = 1, large_value
    q, k, v = (t.to(make.device, make.dtype) for t in (q, k, v))
    out = turbofan.flash_attn_fp8_func(q, k, v, softmax_scale=1.0)
    large = rounded(q)[..., :1].double().exp()
    exact = (keys - 1 + large * large_value) / (keys - 1 + large)
    # Equal weights round alike, by up to 1/16, and the large key's own tile loses up to 127 of them.
    assert (out / exact - 1).abs().max() < 1 / 16 + 128 / keys


@pytest.mark.gpu
@fp8_dims
@pytest.mark.parametrize("causal", [False, True])
def test_normal_inputs_stay_on_fp8_tensor_cores(d, causal):
    """Only there are the weights rounded to E4M3."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    q, k, v = torch.randn(3, 1, 16384, 4, d, device="cuda", dtype=BF16)
    in_16_bits = turbofan.flash_attn_func(rounded(q), rounded(k), rounded(v), causal=causal)
    assert 29 < snr(turbofan.flash_attn_fp8_func(q, k, v, causal=causal), in_16_bits.double()) < 42


@pytest.mark.gpu
def test_a_graph_chooses_its_route_in_each_replay():
    q, k, v = torch.randn(3, 1, 256, 2, 128, device="cuda", dtype=BF16)
    graph = torch.cuda.CUDAGraph()
    turbofan.flash_attn_fp8_func(q, k, v)
    with torch.cuda.graph(graph):
        out = turbofan.flash_attn_fp8_func(q, k, v)
    for logit in (0, 1000, 0):
        share_a_channel({"q": q, "k": k}, logit)
        graph.replay()
        assert torch.equal(out, turbofan.flash_attn_fp8_func(q, k, v))
