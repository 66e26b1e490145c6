"""flash_attn_func: values, gradients, layouts and refusals."""

import functools
import math
import random

import pytest
import torch

import reference
from turbofan import flash_attn_func

pytestmark = [
    pytest.mark.usefixtures("nan_filled_memory"),
    pytest.mark.filterwarnings("ignore:.*does not have a deterministic implementation"),
]

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
LAYOUTS = ["bshd", "sbhd", "bhsd"]


def make(device, b, sq, sk, h, hk, d, dv=None, dtype=BF16):
    """q, k, v and the output's gradient."""
    shapes = [(b, sq, h, d), (b, sk, hk, d), (b, sk, hk, dv or d), (b, sq, h, dv or d)]
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def stored_as(t, layout):
    order = ["bshd".index(axis) for axis in layout]
    return torch.empty_permuted(t.shape, order, dtype=t.dtype, device=t.device).copy_(t)


def check(q, k, v, dout, **options):
    """Returns out, dq, dk and dv."""
    return reference.assert_matches(
        functools.partial(flash_attn_func, **options),
        functools.partial(reference.attention, **options),
        [q, k, v],
        [dout],
        reference.attention_magnitudes(q, k, v, dout, **options),
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("sq", "sk"),
    [
        (1, 1),
        (63, 63),
        (128, 128),
        (129, 129),
        (1023, 1023),
        (1, 257),
        (257, 1),
        (63, 1023),
        (513, 129),
        (193, 385),
    ],
)
def test_tile_edges(device, sq, sk, dtype, d, causal):
    batch, heads = (2, 4) if device == "cuda" or sq < 1000 else (1, 2)
    check(*make(device, batch, sq, sk, heads, heads // 2, d, dtype=dtype), causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("sq", "sk", "d", "dv"), [(1, 1, 1, 1), (63, 129, 3, 5), (129, 63, 64, 64), (200, 700, 256, 192)]
)
def test_fp32_and_any_head_dim_on_the_cpu(sq, sk, d, dv, causal):
    check(*make("cpu", 2, sq, sk, 2, 1, d, dv, FP32), causal=causal)


@pytest.mark.parametrize(("d", "dv"), [(8, 8), (32, 32), (80, 80), (96, 64), (40, 128)])
def test_head_dims_between_the_tuned_ones(device, d, dv):
    check(*make(device, 2, 150, 200, 4, 2, d, dv), causal=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("h", "hk"), [(6, 6), (6, 3), (6, 2), (7, 1)])
def test_grouped_heads(device, h, hk, causal):
    check(*make(device, 3, 300, 300, h, hk, 64), causal=causal)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize(
    ("b", "sq", "sk", "h", "hk"),
    [
        (9, 1100, 1100, 12, 12),
        (11, 700, 1500, 24, 6),
        (5, 1500, 600, 16, 16),
        (1, 3072, 3072, 8, 1),
        (70, 100, 90, 16, 8),
    ],
)
def test_blocks_that_take_many_tiles(b, sq, sk, h, hk, d, causal):
    check(*make("cuda", b, sq, sk, h, hk, d), causal=causal)


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_and_layouts(device, seed):
    pick = random.Random(seed)
    hk = pick.randint(1, 3)
    sizes = pick.randint(1, 3), pick.randint(1, 400), pick.randint(1, 400), hk * pick.randint(1, 3), hk
    tensors = make(device, *sizes, pick.choice([64, 128]), dtype=pick.choice([BF16, FP16]))
    tensors = [stored_as(t, pick.choice([*LAYOUTS, "hbsd", "bdsh"])) for t in tensors]
    check(*tensors, causal=pick.random() < 0.5, softmax_scale=pick.choice([None, 0.02, 0.3]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_keep_the_memory_order(device, layout):
    q, k, v, dout = (stored_as(t, layout) for t in make(device, 2, 33, 40, 4, 2, 64))
    for result, like in zip(check(q, k, v, dout), (q, q, k, v), strict=True):
        assert result.stride() == like.stride()


@pytest.mark.parametrize("layout", [*LAYOUTS, "fused"])
def test_usual_layouts_are_not_copied(device, layout):
    q, k, v, dout = make(device, 2, 130, 130, 4, 4, 64)
    if layout == "fused":
        q, k, v = stored_as(torch.cat([q, k, v], dim=3), "sbhd").chunk(3, dim=3)
    else:
        q, k, v, dout = (stored_as(t, layout) for t in (q, k, v, dout))
    check(q, k, v, dout)
    torch.use_deterministic_algorithms(False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        reference.results_and_gradients(flash_attn_func, [q, k, v], [dout])
    called = {event.name for event in profile.events()}
    assert {"turbofan::_attn_fwd", "turbofan::_attn_bwd"} <= called
    assert not called & {"aten::copy_", "aten::clone"}


@pytest.mark.parametrize("which", range(4))
@pytest.mark.parametrize("kind", ["offset", "expanded", "all one element", "padded rows", "every other"])
def test_awkward_tensors(device, kind, which):
    tensors = make(device, 2, 70, 70, 2, 2, 64)
    t = tensors[which]
    tensors[which] = {
        "offset": lambda: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
        "expanded": lambda: t[:1, :, :1].expand(t.shape),
        "all one element": lambda: t[0, 0, 0, 0].expand(t.shape),
        "padded rows": lambda: torch.nn.functional.pad(t, (0, 3))[..., :64],
        "every other": lambda: t.repeat_interleave(2, dim=3)[..., ::2],
    }[kind]()
    before = [t.clone() for t in tensors]
    check(*tensors, causal=True)
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("b", "sq", "sk", "h", "hk"),
    [(0, 4, 4, 2, 2), (2, 0, 4, 2, 1), (2, 4, 0, 2, 1), (2, 0, 0, 2, 2), (2, 4, 4, 0, 2), (2, 4, 4, 0, 0)],
)
def test_empty_dimensions(device, b, sq, sk, h, hk, causal):
    q, k, v, dout = make(device, b, sq, sk, h, hk, 64)
    attend = functools.partial(flash_attn_func, causal=causal, return_lse=True)
    out, lse, *gradients = reference.results_and_gradients(attend, [q, k, v], [dout, None])
    assert torch.equal(lse, torch.full((b, h, sq), -math.inf, device=device))
    for result, like in zip((out, *gradients), (dout, q, k, v), strict=True):
        assert torch.equal(result, torch.zeros_like(like))


@pytest.mark.parametrize("uses_out", [False, True])
@pytest.mark.parametrize(("sq", "sk"), [(4, 4), (200, 70)])
def test_lse_and_its_gradient(device, sq, sk, uses_out):
    q, k, v, dout = make(device, 2, sq, sk, 4, 2, 64)
    dlse = torch.randn(2, sq, 4, device=device).to(BF16).float().transpose(1, 2)
    attend = functools.partial(flash_attn_func, causal=True, return_lse=True)
    definition = functools.partial(reference.attention, causal=True, return_lse=True)
    lse = reference.assert_matches(attend, definition, [q, k, v], [dout if uses_out else None, dlse])[1]
    assert lse.dtype == FP32
    torch.testing.assert_close(
        lse.double(), definition(q.double(), k.double(), v.double())[1], atol=2e-5, rtol=0
    )


def test_a_query_without_keys_ignores_the_gradient_of_its_lse(device):
    *inputs, dout = make(device, 1, 5, 2, 1, 1, 64)
    attend = functools.partial(flash_attn_func, causal=True, return_lse=True)
    with_nan, with_zero = (
        reference.results_and_gradients(
            attend, inputs, [dout, torch.tensor([[[x, x, x, 1, 2]]], device=device)]
        )
        for x in (math.nan, 0.0)
    )
    assert all(map(torch.equal, with_nan, with_zero))


@pytest.mark.parametrize("frozen", ["q", "k", "v", "qk", "qv", "kv"])
@pytest.mark.parametrize(("h", "hk"), [(2, 2), (4, 1)])
def test_frozen_inputs_get_no_gradient(device, h, hk, frozen):
    *inputs, dout = make(device, 2, 200, 200, h, hk, 128)
    expected = check(*inputs, dout, causal=True)[1:]
    wanted = [name not in frozen for name in "qkv"]
    out, lse = flash_attn_func(*inputs, causal=True, return_lse=True)
    allocated = torch.ops.turbofan._attn_bwd(dout, None, *inputs, out, lse, None, True, False, wanted)
    assert [t is not None for t in allocated] == wanted
    flash_attn_func(*map(torch.Tensor.requires_grad_, inputs, wanted), causal=True).backward(dout)
    for t, gradient in zip(inputs, expected, strict=True):
        torch.testing.assert_close(t.grad, gradient if t.requires_grad else None)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("factor", [3, 30])
def test_peaked_softmax(device, dtype, factor):
    q, k, v, dout = make(device, 1, 300, 700, 2, 2, 64, dtype=dtype)
    check(q * factor, k * 3, v, dout, causal=True)


@pytest.mark.parametrize("slope", [-0.2, -0.02, 0.02, 0.2])
def test_maximum_that_keeps_moving(device, slope):
    q, k, v, dout = make(device, 1, 130, 1000, 1, 1, 64, dtype=FP16)
    q[..., 0], k[0, :, 0, 0] = 8, slope * torch.arange(1000)
    check(q, k, v, dout)


@pytest.mark.parametrize(("dtype", "factor"), [(FP16, 1e4), (BF16, 1e4), (BF16, 1e17)], ids=str)
def test_huge_logits_pick_the_best_key(device, dtype, factor):
    q, k, v, dout = make(device, 1, 150, 300, 2, 2, 64, dtype=dtype)
    q, k = q * factor, k * factor
    out, *gradients = reference.results_and_gradients(flash_attn_func, [q, k, v], [dout])
    torch.testing.assert_close(out, reference.attention(q.double(), k.double(), v.double()).to(dtype))
    assert all(t.isfinite().all() for t in gradients)


@pytest.mark.parametrize(("sq", "sk"), [(64, 64), (65, 65), (192, 192), (1, 128)])
def test_very_negative_logits(device, sq, sk):
    q, k, v, dout = make(device, 1, sq, sk, 1, 1, 64)
    q.zero_()[..., 0], k.zero_()[..., 0] = 1, -960
    check(q, k, v, torch.ones_like(dout))
    lse = flash_attn_func(q, k, v, return_lse=True)[1]
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(sk) - 120))


def test_scale_zero_averages_the_visible_values(device):
    check(*make(device, 1, 200, 150, 2, 2, 64), causal=True, softmax_scale=0.0)


@pytest.mark.parametrize(
    ("sq", "values", "expected"), [(5, [1, 3], [0, 0, 0, 1, 2]), (2, [0, 1, 2, 3, 4], [1.5, 2])]
)
def test_causal_aligns_bottom_right(device, sq, values, expected):
    q, k, v, dout = make(device, 1, sq, len(values), 1, 1, 64)
    v[0, :, 0] = torch.tensor(values)[:, None]
    out = check(q.zero_(), k, v, dout, causal=True)[0]
    assert out[0, :, 0, 0].tolist() == expected


@pytest.mark.parametrize("which", range(3))
def test_nan_is_not_hidden(device, which):
    tensors = make(device, 1, 40, 300, 1, 1, 64)[:3]
    tensors[which][0, 7, 0, 3] = math.nan
    assert flash_attn_func(*tensors)[0, 7, 0, 3].isnan()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("b", "sq", "h", "d"), [(65536, 2, 1, 64), (1024, 2, 64, 64), (33000, 2, 8, 128), (4100, 512, 8, 128)]
)
def test_huge_batches(b, sq, h, d):
    """In the last two, scratch and then the tensors themselves pass 2^31 elements."""
    q, k, v, dout = make("cuda", b, sq, 2, h, h, d)
    whole = reference.results_and_gradients(flash_attn_func, [q, k, v], [dout])
    for actual, alone in zip(whole, check(q[-1:], k[-1:], v[-1:], dout[-1:]), strict=True):
        torch.testing.assert_close(actual[-1:], alone)
        assert actual.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("d", [64, 128])
def test_repeats_agree(d, causal):
    """A race between warps would show as a result that moves."""
    torch.use_deterministic_algorithms(False)
    *inputs, dout = make("cuda", 5, 1100, 1100, 16, 8, d)
    attend = functools.partial(flash_attn_func, causal=causal)
    out, dq, dk, dv = reference.results_and_gradients(attend, inputs, [dout])
    for _ in range(100):
        again = reference.results_and_gradients(attend, inputs, [dout])
        assert all(map(torch.equal, (out, dk, dv), (again[0], *again[2:])))
        torch.testing.assert_close(again[1], dq)


def test_cpu_results_do_not_depend_on_the_threads():
    *inputs, dout = make("cpu", 2, 200, 200, 4, 2, 64, dtype=FP32)
    attend = functools.partial(flash_attn_func, deterministic=True)
    threads, results = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(reference.results_and_gradients(attend, inputs, [dout]))
    torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


@pytest.mark.gpu
def test_gpu_says_that_dq_is_not_deterministic():
    q, k, v, dout = make("cuda", 1, 8, 8, 1, 1, 64)
    out = flash_attn_func(q, k.requires_grad_(), v, deterministic=True)
    assert torch.equal(out, flash_attn_func(q, k, v))
    with pytest.raises(NotImplementedError, match="deterministic"):
        flash_attn_func(q.requires_grad_(), k, v, deterministic=True)
    with pytest.warns(UserWarning, match="deterministic"):
        flash_attn_func(q, k, v).backward(dout)
    torch.use_deterministic_algorithms(True)
    with pytest.raises(RuntimeError, match="deterministic"):
        flash_attn_func(q, k, v).backward(dout)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_autocast(device, dtype):
    q, k, v, dout = make(device, 1, 50, 50, 2, 2, 64, dtype=dtype)
    expected = check(q, k, v, dout)
    with torch.autocast(device, dtype):
        actual = reference.results_and_gradients(flash_attn_func, [q.float(), k.float(), v], [dout])
    assert [t.dtype for t in actual] == [dtype, FP32, FP32, dtype]
    torch.testing.assert_close([t.to(dtype) for t in actual], expected)


@pytest.mark.parametrize(
    "option",
    [
        {"dropout_p": 0.1},
        {"window_size": (3, 0)},
        {"window_size": (-1, 2)},
        {"softcap": 30.0},
        {"return_attn_probs": True},
        {"backend": "cudnn"},
        *(
            {name: torch.zeros(1)}
            for name in ("bias", "alibi_slopes", "sink", "mask", "seqlens_q", "seqlens_k")
        ),
    ],
    ids=lambda option: next(iter(option)),
)
def test_missing_options_are_refused(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        flash_attn_func(*make("cpu", 1, 4, 4, 1, 1, 64)[:3], **option)


def test_backend_variable_replaces_auto(monkeypatch):
    q, k, v, _ = make("cpu", 1, 4, 4, 1, 1, 64)
    expected = flash_attn_func(q, k, v)
    monkeypatch.setenv("TURBOFAN_BACKEND", "fastest")
    with pytest.raises(ValueError, match="TURBOFAN_BACKEND is 'fastest'"):
        flash_attn_func(q, k, v)
    assert torch.equal(flash_attn_func(q, k, v, backend="native"), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q, k, v: {"q": q[0]}, ValueError, "q has shape .* 4 dimensions"),
        (lambda q, k, v: {"k": k[:1]}, ValueError, "k has shape .* q's batch size"),
        (lambda q, k, v: {"k": k[..., :32]}, ValueError, "k has shape .* head dim"),
        (lambda q, k, v: {"v": v[:, :3]}, ValueError, "v has shape .* length"),
        (lambda q, k, v: {"q": q[:, :, :3]}, ValueError, "2 heads, which must divide q's 3"),
        (lambda q, k, v: {"v": v.repeat(1, 1, 1, 5)}, ValueError, "v's head dim is 320"),
        (lambda q, k, v: {"q": q[..., :0], "k": k[..., :0]}, ValueError, "q's head dim is 0"),
        (lambda q, k, v: {"k": k.to("meta")}, ValueError, "k is on meta"),
        (lambda q, k, v: {"k": k.half()}, TypeError, "k is torch.float16; it must be torch.bfloat16"),
        (
            lambda q, k, v: {"q": q.double(), "k": k.double(), "v": v.double()},
            TypeError,
            "q is torch.float64",
        ),
        (lambda q, k, v: {"v": None}, TypeError, "v is None"),
        (lambda q, k, v: {"q": [1.0]}, TypeError, "'q' but instead found type 'list"),
        (lambda q, k, v: {"softmax_scale": "1"}, TypeError, "softmax_scale"),
        (lambda q, k, v: {"softmax_scale": q[0, 0, 0, 0]}, TypeError, "softmax_scale is a tensor"),
        (lambda q, k, v: {"bias": 30.0}, TypeError, "flash-attn has softcap"),
        (lambda q, k, v: {"softmax_scale": math.nan}, ValueError, "softmax_scale is -?nan"),
        (lambda q, k, v: {"softmax_scale": -1.0}, ValueError, "softmax_scale is -1"),
        (lambda q, k, v: {"dropout_p": math.nan}, ValueError, "dropout_p"),
        (lambda q, k, v: {"window_size": (-2, 0)}, ValueError, "window_size"),
        (lambda q, k, v: {"backend": "flash"}, ValueError, "backend is 'flash'"),
    ],
)
def test_bad_arguments(device, change, error, message):
    q, k, v, _ = make(device, 2, 4, 4, 4, 2, 64)
    with pytest.raises(error, match=message):
        flash_attn_func(**{"q": q, "k": k, "v": v} | change(q, k, v))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "d", "message"), [(FP32, 64, "float32"), (BF16, 256, "256"), (BF16, 20, "multiples of 8")]
)
def test_gpu_limits(dtype, d, message):
    with pytest.raises(NotImplementedError, match=message):
        flash_attn_func(*make("cuda", 1, 4, 4, 1, 1, d, dtype=dtype)[:3])
