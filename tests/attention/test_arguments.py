"""Bad input gets an error of the right type that names the argument."""

import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, is_concrete_int

import turbofan
from tests.attention.cases import attend, in_fp32_on_cpu, inputs_of
from tests.support.watcher import Watcher

B, SQ, SK, H = 2, 4, 6, 4


def zeros(*shape, dtype=torch.float32):
    return lambda given: torch.zeros(shape, dtype=dtype, device=given["q"].device)


def ints(*shape):
    return zeros(*shape, dtype=torch.int32)


def bools(*shape):
    return zeros(*shape, dtype=torch.bool)


def elsewhere(value):
    return lambda given: value(given).to("meta")


def refused(*cases):
    """Each case is an argument, its value or a function of the good arguments, an error and a message."""
    cases = [(*case, case[0])[:4] for case in cases]
    ids = [f"{case[0]}-{number}" for number, case in enumerate(cases)]
    return pytest.mark.parametrize(("name", "value", "error", "message"), cases, ids=ids)


def assert_refused(function, given, name, value, error, message):
    with pytest.raises(error, match=message):
        function(**given | {name: value(given) if callable(value) else value})


ANY_FORM = [
    ("q", lambda g: g["q"][0], ValueError, "q has shape .* dimensions"),
    ("k", lambda g: g["k"][..., :32], ValueError, "k has shape .* head dim"),
    ("v", lambda g: g["v"][..., :3, :, :], ValueError, "v has shape .* length"),
    ("q", lambda g: g["q"][..., :3, :], ValueError, "2 heads, which must divide q's 3"),
    ("v", lambda g: torch.cat([g["v"]] * 9, -1), ValueError, "v's head dim is 576"),
    ("v", lambda g: g["v"][..., :0], ValueError, "v's head dim is 0"),
    ("k", lambda g: g["k"].to("meta"), ValueError, "k is on meta"),
    ("k", lambda g: g["k"].half(), TypeError, "k is torch.float16; it must be torch.bfloat16"),
    ("q", lambda g: g["q"].double(), TypeError, "q is torch.float64"),
    ("v", None, TypeError, "v is None"),
    ("q", [1.0], TypeError, r"q is \[1.0\]; it must be a tensor"),
    ("softmax_scale", "1", TypeError),
    ("softmax_scale", True, TypeError),
    ("dropout_p", True, TypeError, "dropout_p is True.*causal by keyword"),
    ("softmax_scale", zeros(), TypeError, "softmax_scale is a tensor"),
    ("softmax_scale", math.nan, ValueError),
    ("softmax_scale", math.inf, ValueError),
    ("softmax_scale", -1.0, ValueError, "softmax_scale is -1"),
    ("bias", 30.0, TypeError, "flash-attn has softcap"),
    ("dropout_p", math.nan, ValueError),
    ("dropout_p", -0.1, ValueError),
    ("dropout_p", 1.5, ValueError),
    ("dropout_p", 1 + 1e-12, ValueError),
    ("dropout_p", -1e-50, ValueError),
    ("dropout_seed", zeros(B, H), TypeError),
    ("dropout_seed", zeros(H, B, dtype=torch.int64), ValueError),
    ("dropout_seed", elsewhere(zeros(B, H, dtype=torch.int64)), ValueError),
    ("dropout_seed", 7, TypeError),
    ("window_size", (-2, 0), ValueError),
    ("window_size", (0, -2), ValueError),
    ("window_size", (1, 2, 3), ValueError),
    ("window_size", (1.5, 2), TypeError),
    ("softcap", -1.0, ValueError),
    ("softcap", math.nan, ValueError),
    ("softcap", math.inf, ValueError),
    ("softcap", 1e-50, ValueError, "softcap is 1e-50, which is 0 in float32"),
    ("alibi_slopes", zeros(H + 1), ValueError),
    ("alibi_slopes", zeros(B + 1, H), ValueError),
    ("alibi_slopes", zeros(1, B, H), ValueError),
    ("alibi_slopes", zeros(H, dtype=torch.bfloat16), TypeError),
    ("alibi_slopes", elsewhere(zeros(H)), ValueError),
    ("sink", zeros(H - 1), ValueError),
    ("sink", zeros(B, H), ValueError),
    ("sink", ints(H), TypeError),
    ("sink", elsewhere(zeros(H)), ValueError),
    ("seqlens_q", ints(B + 1), ValueError),
    ("seqlens_k", ints(B, 1), ValueError),
    ("seqlens_q", zeros(B, dtype=torch.int64), TypeError),
    ("seqlens_k", zeros(B), TypeError),
    ("seqlens_k", elsewhere(ints(B)), ValueError),
    ("seqlens_k", [1, 2], TypeError),
    ("backend", "flash", ValueError, "backend is 'flash'"),
]
backends = pytest.mark.parametrize("backend", ["native", "unfused"])


@backends
@refused(
    *ANY_FORM,
    ("k", lambda g: g["k"][:1], ValueError, "k has shape .* q's batch size"),
    ("bias", zeros(SK, SQ), ValueError),
    ("bias", zeros(B, 2, SQ, SK), ValueError),
    ("bias", zeros(1, B, H, SQ, SK), ValueError),
    ("bias", bools(SQ, SK), TypeError),
    ("bias", ints(SQ, SK), TypeError),
    ("bias", elsewhere(zeros(SK)), ValueError),
    ("mask", bools(B, SK), ValueError),
    ("mask", bools(1, B, H, SQ, SK), ValueError),
    ("mask", zeros(SQ, SK), TypeError),
    ("mask", zeros(SQ, SK, dtype=torch.uint8), TypeError),
    ("mask", elsewhere(bools(SK)), ValueError),
)
def test_dense(make, backend, name, value, error, message):
    given = inputs_of(make.dense(B, SQ, SK, H, 2, 64, dropout_p=0.5, backend=backend))
    assert_refused(attend, given, name, value, error, message)


@backends
@refused(
    *ANY_FORM,
    ("cu_seqlens_q", zeros(B + 1, dtype=torch.int64), TypeError),
    ("cu_seqlens_q", ints(1, B + 1), ValueError),
    ("cu_seqlens_q", ints(0), ValueError),
    ("cu_seqlens_k", ints(B + 2), ValueError),
    ("cu_seqlens_k", None, TypeError),
    ("cu_seqlens_k", elsewhere(ints(B + 1)), ValueError),
    ("max_seqlen_q", "4", TypeError),
    ("bias", zeros(1), (ValueError, NotImplementedError)),
    ("mask", bools(1), (ValueError, NotImplementedError)),
    ("return_attn_probs", True, (ValueError, NotImplementedError)),
)
def test_packed(make, backend, name, value, error, message):
    given = inputs_of(make.packed([SQ] * B, [SK] * B, H, 2, 64, dropout_p=0.5, backend=backend))
    assert_refused(attend, given, name, value, error, message)


@pytest.mark.parametrize("name", ["softmax_scale", "softcap"])
@pytest.mark.parametrize("backend", ["auto", "native", "portable", "cudnn", "unfused"])
def test_a_factor_has_one_limit_on_every_back_end_and_on_meta_tensors(make, backend, name):
    """Kernels multiply it by log2(e) in fp32."""
    x = make.normal(1, 4, 1, 64)
    for q in (x, x.to("meta")):
        with pytest.raises(ValueError, match=rf"{name} is 2.36e\+38; .* up to about 2.35e38"):
            turbofan.flash_attn_func(q, q, q, backend=backend, **{name: 2.36e38})
    assert turbofan.flash_attn_func(q, q, q, backend=backend, **{name: 2.35e38}).is_meta


def symbolic(*shapes):
    mode = FakeTensorMode(shape_env=ShapeEnv(duck_shape=False))
    return [mode.from_tensor(torch.empty(shape), static_shapes=False) for shape in shapes]


def test_checks_leave_symbolic_sizes_symbolic():
    q, k, v = symbolic((2, 5, 6, 32), (2, 7, 3, 32), (2, 7, 3, 16))
    out = turbofan.flash_attn_func(q, k, v, softcap=30.0)
    assert not any(is_concrete_int(size) for t in (q, k, v, out) for size in t.shape)


@pytest.mark.parametrize(
    ("kv_heads", "d", "dv", "message"),
    [
        (4, 8, 8, "4 heads, which must divide q's 6"),
        (3, 513, 8, "q's head dim is 513"),
        (3, 8, 600, "is 600"),
    ],
)
def test_symbolic_sizes_are_checked(kv_heads, d, dv, message):
    with pytest.raises(ValueError, match=message):
        turbofan.flash_attn_func(*symbolic((2, 5, 6, d), (2, 7, kv_heads, d), (2, 7, kv_heads, dv)))


@pytest.mark.parametrize("flag", ["causal", "bias_before_scale", "deterministic"])
def test_each_option_reaches_its_own_argument_in_both_passes(make, flag):
    given = inputs_of(make.dense(B, SQ, SK, H, 2, 64, words="mask+alibi+sink+seqlens+dropout"))
    given |= {"dropout_p": 0.25, "softmax_scale": 0.5, "softcap": 2.0, "window_size": (3, 4)}
    given |= {"causal": False, "bias_before_scale": False, "deterministic": False, flag: True}
    given["q"].requires_grad_()
    with Watcher() as watcher:
        turbofan.flash_attn_func(**given | {"return_lse": False}).sum().backward()
    renamed = {"dropout_p": "dropout", "softmax_scale": "scale", "alibi_slopes": "slopes"}
    renamed |= {"dropout_seed": "seed", "seqlens_q": "lengths_q", "seqlens_k": "lengths_k"}
    expected = {renamed.get(name, name): value for name, value in given.items() if name != "return_lse"}
    expected["window_left"], expected["window_right"] = expected.pop("window_size")
    assert [op.name() for op, _, _ in watcher.turbofan_calls] == [
        "turbofan::_attn_fwd",
        "turbofan::_attn_bwd",
    ]
    for op, args, _ in watcher.turbofan_calls:
        passed = {argument.name: value for argument, value in zip(op._schema.arguments, args, strict=True)}
        torch.testing.assert_close(
            {name: passed[name] for name in expected}, expected, rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("shape", [(2, 4, 2, 64), (2, 4, 4, 2, 64), (2, 4, 1, 2, 64)], ids=str)
def test_stacked(make, shape):
    with pytest.raises(ValueError, match="qkv has shape"):
        turbofan.flash_attn_qkvpacked_func(make.normal(*shape))
    with pytest.raises(ValueError, match="kv has shape"):
        turbofan.flash_attn_kvpacked_func(make.normal(2, 4, 2, 64), make.normal(*shape))


malformed = pytest.mark.parametrize(
    ("name", "values", "entry"),
    [
        ("cu_seqlens_q", [0, 5, 3], 2),
        ("cu_seqlens_q", [-1, 4, 8], 0),
        ("cu_seqlens_k", [0, 6, 13], 2),
        ("seqlens_q", [5, 4], 0),
        ("seqlens_k", [6, -1], 1),
    ],
    ids=str,
)


def assert_entry_is_named(function, given, name, values, entry):
    every_other = values.repeat_interleave(2)[::2]
    assert_refused(function, given, name, every_other, ValueError, rf"{name}\[{entry}\] is {values[entry]}")


@in_fp32_on_cpu
@backends
@malformed
def test_the_cpu_checks_offsets_and_lengths(make, backend, name, values, entry):
    given = inputs_of(make.packed([SQ] * B, [SK] * B, H, 2, 64, backend=backend))
    assert_entry_is_named(attend, given, name, make.ints(values), entry)


@malformed
def test_debugging_checks_offsets_and_lengths_on_the_host(make, monkeypatch, name, values, entry):
    """That comes before the back end, or cuDNN would refuse the call for another reason."""
    given = inputs_of(make.packed([SQ] * B, [SK] * B, H, 2, 64, words="seqlens"))
    expected = attend(**given)
    monkeypatch.setenv("TURBOFAN_DEBUG", "1")
    assert torch.equal(attend(**given), expected)
    for backend in ("native", "unfused", "cudnn"):
        assert_entry_is_named(attend, given | {"backend": backend}, name, make.ints(values), entry)


@pytest.mark.parametrize("name", ["seqlens_q", "seqlens_k"])
def test_debugging_checks_the_lengths_of_every_dense_form(make, monkeypatch, name):
    qkv = make.normal(B, SQ, 3, H, 64)
    q, k, v = qkv.unbind(2)
    monkeypatch.setenv("TURBOFAN_DEBUG", "1")
    for function, given in [
        (turbofan.flash_attn_qkvpacked_func, {"qkv": qkv}),
        (turbofan.flash_attn_kvpacked_func, {"q": q, "kv": qkv[:, :, 1:]}),
        *(
            (f, {"q": q, "k": k, "v": v})
            for f in (attend, turbofan.flash_attn_fp8_func, turbofan.flash_attn_usp_func)
        ),
    ]:
        assert function(**given, **{name: make.ints([0, SQ])}).shape == q.shape
        assert_entry_is_named(function, given | {"backend": "cudnn"}, name, make.ints([0, SQ + 1]), 1)
        assert_entry_is_named(function, given, name, make.ints([-1, SQ]), 0)


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "mask", "sink", "seqlens_k", "dropout_seed"])
def test_editing_an_input_before_the_backward_raises(make, name):
    inputs = inputs_of(make.dense(1, 8, 8, 1, 1, 64, words="bias+mask+sink+seqlens+dropout"))
    inputs["q"].requires_grad_()
    loss = attend(**inputs).sum()
    inputs[name].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_backend_variable_replaces_auto(make, monkeypatch):
    inputs = inputs_of(make.dense(1, 4, 4, 1, 1, 64))
    expected = attend(**inputs)
    monkeypatch.setenv("TURBOFAN_BACKEND", "fastest")
    with pytest.raises(ValueError, match="TURBOFAN_BACKEND is 'fastest'"):
        attend(**inputs)
    assert torch.equal(attend(**inputs, backend="native"), expected)
