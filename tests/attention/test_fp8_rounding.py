"""How flash_attn_fp8_func rounds q, k and v, bit for bit, and which arguments it takes."""

import dataclasses
import math

import pytest
import torch

import turbofan
from tests.attention.cases import (
    BF16,
    FP16,
    FP32,
    LAYOUTS,
    both_halves,
    differing,
    off_by_one,
    on_gpu,
    run,
    stored_as,
)
from tests.attention.fp8_reference import attend_fp8, rounded, with_rounded_inputs
from tests.support.watcher import Watcher
from turbofan import Float8QuantConfig, Format, ScaleDtype, ScalingGranularity

BLOCKWISE = Float8QuantConfig(granularity=ScalingGranularity.BLOCKWISE, block_size=64)


def values_as_rounded(v, **options):
    """Each query sees its own key alone, so the output is v as the kernels get it."""
    zeros = v.new_zeros(*v.shape[:3], 8)
    own = torch.eye(v.shape[1], dtype=torch.bool, device=v.device)
    return turbofan.flash_attn_fp8_func(zeros, zeros, v, mask=own, **options)


def assert_same_as_on_rounded_inputs(problem):
    with Watcher():
        actual = run(problem, attend_fp8)
    assert differing(actual, run(with_rounded_inputs(problem))) == []


def with_uneven_rows(problem):
    """Neighbouring rows differ so much that a block which began elsewhere would lose other ones."""
    for name, spread in (("q", 12), ("k", 12), ("v", 24)):
        t = problem[name]
        rare = torch.rand(*t.shape[:-1], 1) ** 8
        t *= (2 ** (spread * (rare - 1) + spread // 4)).to(t)
    return problem


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([448, 17, 19, 21.5, -27], [448, 16, 20, 22, -28]),  # ties go to even
        ([448, 2**-9, 2**-10, 3 * 2**-10, 2**-10 + 2**-17], [448, 2**-9, 0, 2**-8, 2**-9]),
        ([450, 2**-9, 2**-8], [448, 0, 2**-8]),  # one step above 448 doubles the scale
        ([0, 0], [0, 0]),
    ],
)
def test_worked_examples(device, values, expected):
    v = torch.tensor(values, dtype=BF16, device=device).view(1, -1, 1, 1)
    assert values_as_rounded(v).flatten().tolist() == expected
    assert rounded(v).flatten().tolist() == expected


@both_halves
@pytest.mark.parametrize("order", ["sorted", "shuffled"])
def test_every_finite_value(device, dtype, order):
    """Sorted, each is near its block's largest. Shuffled within runs, most lie far below it."""
    values = torch.arange(2**15, dtype=torch.int16).view(dtype)
    values = values[values.isfinite()]
    if order == "shuffled":
        values = values[(torch.arange(len(values)) + 3000 * torch.rand(len(values))).argsort()]
    v = torch.stack([values, -values]).view(2, -1, 8, 8).transpose(1, 2).to(device)
    assert torch.equal(values_as_rounded(v), rounded(v))


@pytest.mark.parametrize(("dtype", "expected"), [(FP16, 240 * 2**8), (BF16, 240 * 2.0**120)], ids=str)
def test_the_largest_value_stays_finite(device, dtype, expected):
    v = torch.full((1, 1, 1, 8), torch.finfo(dtype).min, dtype=dtype, device=device)
    assert values_as_rounded(v).unique().tolist() == [-expected]


@pytest.mark.parametrize("d", [5, 64, 250])
def test_fp32_is_rounded_once(device, d):
    """Values a hair from a tie would cross it on a way through 16 bits."""
    ties = (2 * torch.randint(8, 16, (2, 70, 2, d)) + 1) * 2.0 ** torch.randint(-8, 4, (2, 70, 2, d))
    v = (ties * (1 + 2**-22 * torch.randint(-1, 2, ties.shape))).to(device)
    v[0, 0, 0, 0] = torch.finfo(FP32).max
    assert torch.equal(values_as_rounded(v, backend="unfused"), rounded(v))


@both_halves
@pytest.mark.parametrize(("d", "dv"), [(64, 64), (128, 128), (256, 256), (40, 200), (131, 7)])
def test_dense_batch_with_every_option(make, d, dv):
    words = "seqlens+window+sink+mask+bias+softcap+alibi+dropout+probs+dlse+deterministic"
    assert_same_as_on_rounded_inputs(with_uneven_rows(make.dense(2, 131, 200, 4, 2, d, dv, words)))


@pytest.mark.parametrize("words", ["softcap+deterministic", "causal+seqlens+dropout+deterministic"])
def test_blocks_start_with_each_packed_sequence(make, words):
    problem = make.packed([5, 0, 130, 64, 1], [70, 3, 129, 0, 65], 4, 2, 64, words=words, before=3, after=70)
    assert_same_as_on_rounded_inputs(with_uneven_rows(problem))


@pytest.mark.parametrize("layout", [*LAYOUTS, "unaligned", "expanded"])
def test_blocks_follow_the_sequence_in_any_layout(make, layout):
    problem = with_uneven_rows(make.dense(3, 70, 130, 2, 2, 64, words="softcap+deterministic"))
    store = {"unaligned": off_by_one, "expanded": lambda t: t[:1].expand(t.shape)}.get(
        layout, lambda t: stored_as(t, layout)
    )
    assert_same_as_on_rounded_inputs(problem | {name: store(problem[name]) for name in ("q", "k", "v")})


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_unfused_back_end(make, packed):
    problem = (
        make.packed([5, 0, 130], [70, 3, 129], 4, 2, 20, words="seqlens+causal", before=3, backend="unfused")
        if packed
        else make.dense(2, 70, 130, 4, 2, 20, 36, "seqlens+bias", backend="unfused")
    )
    assert_same_as_on_rounded_inputs(with_uneven_rows(problem))


@on_gpu
@pytest.mark.parametrize("words", ["causal", "seqlens"])
def test_cudnn_back_end(make, words):
    """cuDNN sums dq in no fixed order."""
    problem = with_uneven_rows(make.dense(2, 130, 130, 4, 2, 64, words=words, backend="cudnn"))
    actual, expected = run(problem, attend_fp8), run(with_rounded_inputs(problem))
    assert set(differing(actual, expected)) <= {"dq"}
    torch.testing.assert_close(actual["dq"], expected["dq"])


@pytest.mark.parametrize(("d", "words"), [(64, "plain"), (128, "plain"), (64, "softcap")])
@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_nan_or_infinity_spoils_its_block_and_no_other_head(make, d, words, name, value):
    problem = make.dense(2, 150, 150, 2, 2, d, words=words)
    problem[name][1, 100, 0, 5] = value
    spoilt = torch.zeros_like(problem["dout"], dtype=torch.bool)
    spoilt[1, slice(64, 128) if name == "q" else slice(None), 0] = True
    results = run(problem, attend_fp8)
    assert torch.equal(~results["out"].isfinite(), spoilt)
    assert not results["dq"][spoilt].isfinite().any()


@pytest.mark.parametrize(
    "sizes", [(0, 5, 5, 2, 2), (2, 0, 5, 2, 2), (2, 5, 0, 2, 2), (2, 5, 5, 0, 0), (2, 5, 5, 0, 2)]
)
@pytest.mark.parametrize("d", [64, 128])
def test_empty_tensors(make, sizes, d):
    problem = make.dense(*sizes, d)
    with Watcher():
        assert differing(run(problem, attend_fp8), run(problem)) == []


@pytest.mark.parametrize("d", [64, 128])
def test_an_overflowed_gradient_is_not_hidden(make, d):
    problem = make.dense(1, 70, 70, 2, 2, d)
    problem["dout"][0, 3, 1, 5] = math.inf
    results = run(problem, attend_fp8)
    for name in ("dq", "dk", "dv"):
        assert results[name].isfinite().all((0, 1, 3)).tolist() == [True, False]


def test_no_rounded_copy_is_saved_and_the_inputs_are_left_alone(make):
    inputs = [make.normal(1, 70, 2, 64).requires_grad_() for _ in range(3)]
    before, saved = [t.detach().clone() for t in inputs], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out, lse = turbofan.flash_attn_fp8_func(*inputs, return_lse=True)
    out.sum().backward()
    known = [t.data_ptr() for t in (*inputs, out, lse)]
    (remainder,) = (t for t in saved if t.data_ptr() not in known)
    assert (len(saved), remainder.nbytes) == (len(known) + 1, out.numel())
    assert all(map(torch.equal, inputs, before))


# fp8_config


@pytest.mark.parametrize("scale_dtype", ScaleDtype)
def test_a_config_of_blocks_of_64_is_the_default(scale_dtype):
    q, config = torch.randn(1, 70, 2, 8), dataclasses.replace(BLOCKWISE, scale_dtype=scale_dtype)
    by_position = (0.0, None, True, (-1, -1), None, None, False, False, False, config)
    assert torch.equal(
        turbofan.flash_attn_fp8_func(q, q, q, *by_position),
        turbofan.flash_attn_fp8_func(q, q, q, causal=True),
    )


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("format", Format.E5M2),
        ("format", Format.HYBRID),
        ("format", "e4m3"),
        ("granularity", Float8QuantConfig().granularity),
        ("granularity", ScalingGranularity.ROWWISE),
        ("granularity", ScalingGranularity.MX_BLOCKWISE),
        ("strategy", None),
        ("scale_dtype", torch.float16),
        ("block_size", 128),
        ("block_size", None),
    ],
)
def test_other_configs_are_refused(field, value):
    q = torch.zeros(1, 4, 2, 8)
    with pytest.raises(ValueError, match=f"fp8_config.{field} is .*; attention takes"):
        turbofan.flash_attn_fp8_func(q, q, q, fp8_config=dataclasses.replace(BLOCKWISE, **{field: value}))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fp8_config": torch.zeros(2)}, TypeError, "fp8_config is a Tensor"),
        ({"q": torch.zeros(1, 4, 2, 8).to(torch.float8_e4m3fn)}, TypeError, "q is torch.float8_e4m3fn"),
        ({"seqlens_k": torch.tensor([5], dtype=torch.int32)}, ValueError, r"seqlens_k\[0\] is 5"),
        ({"backend": "cudnn"}, NotImplementedError, "backend 'cudnn'"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        turbofan.flash_attn_fp8_func(**dict.fromkeys("qkv", torch.zeros(1, 4, 2, 8)) | arguments)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiles_with_a_config_from_outside_or_inside():
    def function(q, config):
        own = Float8QuantConfig(granularity=ScalingGranularity.BLOCKWISE, block_size=64)
        out = turbofan.flash_attn_fp8_func(q, q, q, fp8_config=config)
        return turbofan.flash_attn_fp8_func(out, q, q, fp8_config=own)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    q = torch.randn(3, 70, 2, 8)
    assert torch.equal(compiled(q, BLOCKWISE), function(q, None))
    with pytest.raises(ValueError, match="block_size is 128"):
        torch.compile(function, backend="aot_eager")(q, dataclasses.replace(BLOCKWISE, block_size=128))
