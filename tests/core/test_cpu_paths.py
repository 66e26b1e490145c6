"""Each of the CPU's paths that this machine can run. Other tests take the default one."""

import math
import platform
import re
from functools import partial
from pathlib import Path

import pytest
import torch

import turbofan
from tests.attention.cases import BF16, FP16, FP32, Maker, check, differing, run
from tests.norm import reference as norm_reference
from tests.support import reference

# What each path needs besides the needs of those before it, as Linux names the features.
NEEDS = {
    "portable": "",
    "avx2": "avx2 fma f16c",
    "avx512": "avx512f avx512dq avx512bw avx512vl",
    "avx512_bf16": "avx512_bf16",
    "amx": "amx_tile amx_bf16",
}
PATHS = list(NEEDS)
VARIABLE = "TURBOFAN_CPU_PATH"


def runs_here(path):
    features = set(Path("/proc/cpuinfo").read_text().split()) if platform.machine() == "x86_64" else set()
    return all(features.issuperset(NEEDS[name].split()) for name in PATHS[: PATHS.index(path) + 1])


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    if not runs_here(request.param):
        pytest.skip(f"this CPU cannot run {request.param}")
    monkeypatch.setenv(VARIABLE, request.param)
    return request.param


@pytest.fixture(params=[FP32, BF16], ids=str)
def make(request):
    return Maker("cpu", request.param)


def on_threads(count, function):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return function()
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("sq", "sk", "d", "dv", "words"),
    [
        (128, 192, 64, 64, "plain"),
        (1, 67, 1, 3, "dlse"),
        (35, 1, 256, 17, "sink"),
        (81, 98, 33, 256, "causal+dropout"),
        (300, 270, 80, 48, "window+seqlens+dlse"),
        (70, 133, 24, 40, "mask+bias+softcap+alibi+dropout+probs+seqlens"),
    ],
)
def test_attention(path, make, sq, sk, d, dv, words):
    check(make.dense(1, sq, sk, 2, 1, d, dv, words))


def test_attention_in_fp16(path):
    check(Maker("cpu", FP16).dense(1, 70, 90, 2, 1, 40, words="causal"))


@pytest.mark.parametrize("frozen", ["q", "k", "v", "qk"])
def test_frozen_inputs_leave_the_other_gradients_as_they_were(path, make, frozen):
    problem = make.dense(1, 70, 90, 2, 1, 16, words="causal")
    everything, some = run(problem), run(problem | {"frozen": list(frozen)})
    assert not differing({name: everything[name] for name in some}, some)


@pytest.mark.parametrize("packed", [False, True])
def test_one_pass_and_two_give_the_same_bits(path, make, packed):
    """One thread takes whole key heads, in tall spans. Three, with one key head, take two passes."""
    words = "window+seqlens+dropout"
    problem = (
        make.packed([290, 0, 5, 70], [530, 9, 0, 70], 2, 1, 24, words=words, before=3, after=70)
        if packed
        else make.dense(1, 530, 600, 2, 1, 24, words=words)
    )
    assert not differing(on_threads(1, lambda: check(problem)), on_threads(3, lambda: run(problem)))


@pytest.mark.parametrize("scale", [0.0, 1e30])
def test_extreme_scales_stay_finite(path, make, scale):
    results = run(make.dense(1, 70, 90, 1, 1, 16, causal=True, softmax_scale=scale))
    assert all(results[name].isfinite().all() for name in ("out", "lse", "dv"))


def test_a_nan_reaches_only_the_queries_that_see_it(path, make):
    problem = make.dense(1, 100, 100, 1, 1, 16, causal=True)
    problem["k"][0, 70, 0, 3] = math.nan
    out = run(problem)["out"][0]
    assert out[:70].isfinite().all()
    assert out[70:].isnan().all()


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
@pytest.mark.parametrize("cols", [7, 1100])
def test_norms_have_the_same_bits_on_every_path(path, monkeypatch, dtype, cols):
    x, residual, dy, dsum = torch.randn(4, 40, cols, dtype=dtype)
    weight, bias = torch.randn(2, cols, dtype=dtype)

    def results():
        return [
            *reference.assert_matches(turbofan.rmsnorm, norm_reference.rmsnorm, [x, weight], [dy]),
            *reference.assert_matches(turbofan.layernorm, norm_reference.layernorm, [x, weight, bias], [dy]),
            *reference.results_and_gradients(turbofan.add_rmsnorm, [x, residual, weight], [dy, dsum]),
        ]

    on_this_path = results()
    monkeypatch.setenv(VARIABLE, "portable")
    assert all(map(torch.equal, on_this_path, results()))


def cloned_results(dtype, cols):
    torch.manual_seed(0)
    x, up, dy = 20 * torch.randn(3, 6, cols, dtype=dtype)
    gain, (cos, sin), target = torch.randn(cols), torch.randn(2, 3, cols // 2), torch.randint(cols, (6,))
    calls = [
        *(partial(turbofan.glu, activation=name) for name in ("silu", "gelu", "gelu_tanh")),
        lambda x, bias: turbofan.scaled_softmax(x, bias=bias, causal=True),
        lambda x, up: (
            turbofan.cross_entropy(x + up, target, reduction="none")[:, None].to(dtype).expand_as(x)
        ),
        lambda q, k: sum(
            turbofan.qk_norm_rope(q.view(3, 2, -1), k.view(3, 2, -1), gain, None, cos, sin)
        ).view_as(q),
    ]
    results = [t for call in calls for t in reference.results_and_gradients(call, [x, up], [dy])]
    for fp8 in (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz):
        results += [t.float() for t in turbofan.quantize_fp8(x, "blockwise", fp8, with_transpose=True)]
    x.grad = dy
    turbofan.optim.AdamW([x], lr=1.0, max_grad_norm=1.0).step()
    return [*results, *turbofan.quantize_mxfp4(up), x]


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
@pytest.mark.parametrize("cols", [7, 1100])
def test_clones_have_the_same_bits_on_every_path(path, monkeypatch, dtype, cols):
    on_this_path = cloned_results(dtype, cols)
    monkeypatch.setenv(VARIABLE, "portable")
    assert all(map(torch.equal, on_this_path, cloned_results(dtype, cols)))


def test_the_exponential_is_within_two_steps_down_to_the_subnormals(path):
    """Below -17 the row's sum rounds to 1, so the softmax is the exponential itself."""
    x = torch.linspace(-110, -17, 20001)
    actual = turbofan.scaled_softmax(torch.stack([x, torch.zeros_like(x)], 1))[:, 0]
    torch.testing.assert_close(actual.double(), x.double().exp(), rtol=2**-22, atol=2**-149)


def test_the_variable_chooses_the_code_and_the_default_is_the_best(monkeypatch):
    """Fused multiply-adds change the last bits in fp32, and rounded weights those in bf16."""
    problems = {dtype: Maker("cpu", dtype).dense(1, 64, 64, 1, 1, 64) for dtype in (FP32, BF16)}

    def results(name, dtype):
        monkeypatch.setenv(VARIABLE, name)
        return run(problems[dtype])

    usable = [name for name in PATHS if runs_here(name)]
    is_intels = "GenuineIntel" in Path("/proc/cpuinfo").read_text()
    default = "avx512" if usable[-1] == "avx512_bf16" and is_intels else usable[-1]
    for one, other, dtype in [("portable", "avx2", FP32), ("avx512", "avx512_bf16", BF16)]:
        assert not differing(results("", dtype), results(default, dtype))
        assert other not in usable or differing(results(one, dtype), results(other, dtype))


@pytest.mark.parametrize("value", ["AVX2", "neon", " ", "x" * 1000], ids=lambda value: value[:5])
def test_an_unknown_path_is_refused(monkeypatch, value):
    monkeypatch.setenv(VARIABLE, value)
    x = torch.ones(1, 1, 1, 8)
    message = f"{VARIABLE} is '{re.escape(value[:60])}'; it must be {', '.join(PATHS)} or empty"
    for call in (lambda: turbofan.rmsnorm(x, x.view(8)), lambda: turbofan.flash_attn_func(x, x, x)):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("name", [name for name in PATHS if not runs_here(name)])
def test_a_path_that_cannot_run_is_refused(monkeypatch, name):
    best = [name for name in PATHS if runs_here(name)][-1]
    monkeypatch.setenv(VARIABLE, name)
    x = torch.ones(1, 1, 1, 8)
    for call in (lambda: turbofan.rmsnorm(x, x.view(8)), lambda: turbofan.flash_attn_func(x, x, x)):
        with pytest.raises(NotImplementedError, match=f"{VARIABLE} is '{name}', but .* is '{best}'"):
            call()
