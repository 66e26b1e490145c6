"""scaled_dot_product_attention against torch's."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from tests.attention.cases import BF16, FP16, FP32, in_fp32_on_cpu
from tests.attention.torch_reference import torchs_attention
from tests.support.reference import assert_matches
from turbofan import scaled_dot_product_attention as ours


def check(make, query, key, value=None, bias=None, theirs=torchs_attention, **options):
    """Takes the inputs' shapes. `bias` is a mask that has a gradient."""
    inputs = [make.normal(*shape) for shape in (query, key, value or key)] + ([] if bias is None else [bias])
    shape = theirs(*inputs, **options).shape
    # With a single key, terms of about 1 cancel in the gradients.
    magnitudes = [0.0] + [1.0] * len(inputs)
    functions = partial(ours, **options), partial(theirs, **options)
    assert_matches(*functions, inputs, [make.normal(*shape)], magnitudes)


@pytest.mark.parametrize("mask", ["none", "boolean", "floating", "row", "column"])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("sq", "sk"), [(70, 70), (33, 150), (150, 33), (1, 40), (40, 1)])
def test_masks_align_top_left(make, sq, sk, is_causal, mask):
    masks = {
        "none": {},
        "boolean": {"attn_mask": make.coins(2, 1, sq, sk)},
        "floating": {"bias": make.normal(3, sq, sk)},
        "row": {"bias": make.normal(2, 1, 1, sk)},
        "column": {"attn_mask": make.coins(sq, 1)},
    }
    check(make, (2, 3, sq, 64), (2, 3, sk, 64), is_causal=is_causal, **masks[mask])


@pytest.mark.parametrize("seed", range(40))
def test_leading_dimensions_broadcast(make, seed):
    draw = random.Random(seed)
    leading = [draw.randint(1, 3) for _ in range(draw.randint(0, 4))]

    def part(shape):
        return [draw.choice([1, size, size]) for size in shape[draw.choice([0, 0, draw.randint(0, 4)]) :]]

    query, key, value = part(leading), part(leading), part(leading)
    bias = make.normal(*part(torch.broadcast_shapes(query, key)), 9, 12) if seed % 2 else None
    check(make, (*query, 9, 16), (*key, 12, 16), (*value, 12, 24), bias)


@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 2), (1, 1), (6, 6), (2, 3), (1, 6)])
@pytest.mark.parametrize("batch", [(), (2,), (2, 2)])
def test_grouped_heads(make, batch, key_heads, value_heads):
    shapes = [(*batch, heads, 20, 32) for heads in (6, key_heads, value_heads)]
    check(make, *shapes, enable_gqa=True, is_causal=True)


@pytest.mark.parametrize("scale", [0.3, -0.3])
def test_scales_of_either_sign(make, scale):
    check(make, (2, 2, 30, 32), (2, 2, 30, 32), scale=scale)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_row_that_is_all_padding_gets_torchs_result(make, is_causal):
    """Masks are made of -inf, of the dtype's minimum or of a large number, and torch tells them apart."""
    query, key, value = make.normal(3, 1, 2, 6, 32)
    fills = [-math.inf, torch.finfo(make.dtype).min, -6e4, -1e4, 0]
    for fill in fills + ([-2e9] if make.dtype == BF16 else []):
        mask = torch.zeros(6, 6, dtype=make.dtype, device=make.device)
        mask[:, :2] = mask[4] = fill
        expected = torchs_attention(query.float(), key.float(), value.float(), mask.float(), is_causal)
        actual = ours(query, key, value, mask, is_causal=is_causal)
        torch.testing.assert_close(actual.float(), expected, atol=0.02, rtol=0, msg=f"with {fill}")


@pytest.mark.parametrize(("sq", "sk"), [(20, 20), (9, 30)])
@pytest.mark.parametrize("variant", [causal_upper_left, causal_lower_right])
def test_torchs_causal_biases(make, variant, sq, sk):
    seen = torch.ones(sq, sk, dtype=torch.bool, device=make.device)
    seen = seen.tril(sk - sq if variant is causal_lower_right else 0)

    def theirs(*inputs, attn_mask):
        return torchs_attention(*inputs, seen)

    check(make, (2, 2, sq, 32), (2, 2, sk, 32), theirs=theirs, attn_mask=variant(sq, sk))
    with pytest.raises(ValueError, match="is_causal"):
        ours(*make.normal(3, 2, sq, 32), variant(sq, sq), is_causal=True)


def test_dropout_drops_weights_and_scales_the_rest(make):
    query, key = make.normal(2, 2, 4, 64, 32)
    identity = torch.eye(64, dtype=make.dtype, device=make.device)
    weights, dropped = ours(query, key, identity), ours(query, key, identity, dropout_p=0.5)
    assert 0.47 < (dropped == 0).float().mean() < 0.53
    torch.testing.assert_close(dropped, (2 * weights).where(dropped != 0, 0))


@in_fp32_on_cpu
def test_it_takes_torchs_place_in_a_module(make, monkeypatch):
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
    x, padding = make.normal(2, 10, 32), torch.arange(10) >= torch.tensor([[10], [6]])
    expected = layer(x, src_key_padding_mask=padding)
    calls = []
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *given: calls.append(1) or ours(*given))
    torch.testing.assert_close(layer(x, src_key_padding_mask=padding), expected)
    assert calls


def test_autocast_takes_mixed_dtypes(make):
    query, key, value = make.normal(3, 2, 2, 10, 32)
    with torch.autocast(make.device, BF16):
        assert torch.equal(ours(query.float(), key, value.float()), ours(query, key, value))
    with pytest.raises(TypeError, match=r"key is torch\.bfloat16; it must be torch\.float32, like query"):
        ours(query.float(), key, value.float())


@pytest.mark.parametrize(
    ("key", "options", "words"),
    [
        ((2, 2, 5, 8), {}, "pass enable_gqa=True"),
        ((2, 3, 5, 8), {"enable_gqa": True}, "key has 3 heads; they must divide query's 4"),
        ((3, 4, 5, 8), {}, "must broadcast"),
        ((2, 4, 5, 9), {}, "query's head dim, 8"),
        ((8,), {}, "must end in a sequence and a head dim"),
        ((2, 4, 5, 8), {"attn_mask": torch.zeros(3, 5, 5)}, r"attn_mask .* to \[2, 4, 5, 5\]"),
    ],
)
def test_shapes_that_torch_refuses_too(key, options, words):
    inputs = torch.zeros(2, 4, 5, 8), torch.zeros(key), torch.zeros(key)
    with pytest.raises(ValueError, match=words):
        ours(*inputs, **options)
    with pytest.raises((RuntimeError, ValueError)):
        F.scaled_dot_product_attention(*inputs, **options)


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("dtype", [FP32], ids=str)
def test_a_compiled_call_follows_the_lengths(make, fresh_compiler):
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for sq, sk in ((7, 7), (5, 9), (6, 11), (9, 5), (12, 5)):
        inputs = [make.normal(2, 3, length, 8) for length in (sq, sk, sk)] + [make.normal(sq, sk)]
        functions = (partial(function, is_causal=True) for function in (compiled, torchs_attention))
        assert_matches(*functions, inputs, [make.normal(2, 3, sq, 8)])
    query, key = inputs[1], inputs[0]
    bias = causal_lower_right(5, 12)
    assert torch.equal(compiled(query, key, key, bias), ours(query, key, key, bias))


@in_fp32_on_cpu
def test_a_length_that_depends_on_data(make, fresh_compiler):
    def attend(function, query, key, length):
        length = length.item()
        torch._check(length >= 0)
        torch._check(length <= query.size(2))
        return function(query[:, :, :length], key, key, is_causal=True)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    for length in (3, 5, 8):
        functions = (
            partial(f, g, length=torch.tensor(length))
            for f, g in [(compiled, ours), (attend, torchs_attention)]
        )
        assert_matches(*functions, [make.normal(1, 2, s, 8) for s in (9, 5)], [make.normal(1, 2, length, 8)])
