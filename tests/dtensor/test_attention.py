"""Attention on DTensors, on a 2 x 2 mesh. checks.py explains codes such as "02"."""

import os
from functools import partial
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch.distributed.tensor import Replicate
from torch.utils.checkpoint import checkpoint

import turbofan
from tests.dtensor.checks import (
    assert_same,
    compare,
    gathered,
    mesh_of,
    placements,
    randn,
    spread,
)
from turbofan.ops._attention import _flash_attn_varlen_fp8_func

DIM = 16


def qkv(device, code="02", kv_code=None, batch=4, sq=9, sk=9, heads=4, kv_heads=4):
    return {
        "q": (randn(device, batch, sq, heads, DIM), code),
        "k": (randn(device, batch, sk, kv_heads, DIM), kv_code or code),
        "v": (randn(device, batch, sk, kv_heads, DIM), kv_code or code),
    }


def padding(device, batch, sk):
    return torch.arange(sk, device=device) < torch.randint(1, sk + 1, (batch, 1, 1, 1)).to(device)


def lengths(device, batch, most):
    return torch.randint(most + 1, (batch,), dtype=torch.int32).to(device)


def every_option(device, batch=4, sq=9, sk=9, heads=4):
    return {
        "bias": (randn(device, 1, heads, sq, sk), "R1"),
        "sink": (randn(device, heads).float(), "R0"),
        "mask": (torch.rand(batch, 1, sq, sk).to(device) < 0.8, "0R"),
        "alibi_slopes": (torch.rand(batch, heads).to(device), "01"),
        "seqlens_q": (lengths(device, batch, sq), "0R"),
        "seqlens_k": (lengths(device, batch, sk), None),
    }


def with_settings(function):
    return partial(function, dropout_p=0.25, softcap=5.0, window_size=(6, 2), return_lse=True)


attend = with_settings(turbofan.flash_attn_func)


def masks_bias_and_dropout(device, sk, masks, bias, dropout_p):
    inputs = qkv(device, sk=sk)
    gradients = dict.fromkeys("qkv", "02")
    if "padding" in masks:
        inputs["mask"] = padding(device, 4, sk), "0R"
    if bias:
        inputs["bias"] = randn(device, 1, 4, 9, sk).float(), "R1"
        gradients["bias"] = "P1"
    function = partial(
        turbofan.flash_attn_func,
        dropout_p=dropout_p,
        causal="causal" in masks,
        bias_before_scale=bias == "before",
    )
    compare(function, inputs, mesh_of(device), results="02", gradients=gradients)


@pytest.mark.parametrize("dropout_p", [0, 0.3])
@pytest.mark.parametrize("bias", [None, "before", "after"])
@pytest.mark.parametrize("masks", ["none", "padding", "causal", "padding causal"])
@pytest.mark.parametrize("sk", [9, 14], ids=["self", "cross"])
def test_masks_bias_and_dropout(ranks, device, sk, masks, bias, dropout_p):
    ranks(4, device).run(masks_bias_and_dropout, device, sk, masks, bias, dropout_p)


def dropout_masks(device, seed_code):
    inputs = qkv(device)
    if seed_code != "drawn":
        inputs["dropout_seed"] = torch.randint(2**62, (4, 4)).to(device), seed_code
    function = partial(turbofan.flash_attn_func, dropout_p=0.5, return_attn_probs=True)
    kept = gathered(compare(function, inputs, mesh_of(device), results="02 01")[1]) != 0
    torch.manual_seed(1)
    assert torch.equal(kept, function(**{name: t for name, (t, _) in inputs.items()})[1].cpu() != 0)
    assert len(kept.flatten(0, 1).unique(dim=0)) == 16


@pytest.mark.parametrize("seed_code", ["drawn", None, "01"])
def test_dropout_masks_are_one_devices(ranks, device, seed_code):
    ranks(4, device).run(dropout_masks, device, seed_code)


def entry_point(device, name):
    inputs = qkv(device, kv_heads=4 if name == "qkvpacked" else 2)
    (q, _), (k, _), (v, _) = inputs.values()
    if name == "qkvpacked":
        inputs = {"qkv": (torch.stack([q, k, v], 2), "03")}
    elif name == "kvpacked":
        inputs = {"q": (q, "02"), "kv": (torch.stack([k, v], 2), "03")}
    gradients = {name: code for name, (_, code) in inputs.items()} | {"sink": "P0"}
    options = every_option(device)
    options["bias"] = options["bias"][0].float(), "R1"
    function = with_settings(getattr(turbofan, f"flash_attn_{name}_func".replace("dense_", "")))
    compare(function, inputs | options, mesh_of(device), results="02 01", gradients=gradients)


@pytest.mark.parametrize("name", ["dense", "qkvpacked", "kvpacked", "fp8"])
def test_entry_points_with_every_option(ranks, device, name):
    ranks(4, device).run(entry_point, device, name)


def other_forms(device):
    mesh, offsets = mesh_of(device), torch.tensor([0, 5, 9], dtype=torch.int32, device=device)
    inputs = {name: (whole.transpose(1, 2), "01") for name, (whole, _) in qkv(device, sk=12).items()}
    compare(
        lambda q, k, v: (turbofan.scaled_dot_product_attention(q, k, v, is_causal=True),),
        inputs,
        mesh,
        results="01",
        collectives=0,
    )
    compare(
        lambda qkv: with_settings(turbofan.flash_attn_varlen_qkvpacked_func)(qkv, offsets, 5),
        {"qkv": (randn(device, 9, 3, 4, DIM), "R2")},
        mesh,
        results="R1 R0",
        collectives=0,
    )


def test_torchs_signature_and_a_packed_varlen_form(ranks, device):
    ranks(4, device).run(other_forms, device)


def varlen(device, fp8, code, collectives):
    offsets = torch.tensor([0, 5, 5, 12], dtype=torch.int32, device=device)
    inputs = {name: (whole[0], code) for name, (whole, _) in qkv(device, sq=14, sk=14, kv_heads=2).items()}
    inputs["sink"] = randn(device, 4).float(), "R0"
    inputs["alibi_slopes"] = torch.rand(3, 4).to(device), None
    inputs["seqlens_k"] = torch.tensor([4, 0, 7], dtype=torch.int32, device=device), "RR"
    function = with_settings(_flash_attn_varlen_fp8_func if fp8 else turbofan.flash_attn_varlen_func)
    compare(
        lambda q, k, v, **options: function(q, k, v, offsets, offsets, 7, 7, **options),
        inputs,
        mesh_of(device),
        results="R1 R0",
        collectives=collectives,
    )


@pytest.mark.parametrize(("fp8", "code", "collectives"), [(0, "R1", 0), (1, "R1", 0), (0, "01", None)])
def test_varlen_is_cut_by_heads_only(ranks, device, fp8, code, collectives):
    ranks(4, device).run(varlen, device, fp8, code, collectives)


def shapes(device, batch, heads, kv_heads, code, kv_code, result, dk, collectives):
    inputs = qkv(device, code, kv_code, batch, heads=heads, kv_heads=kv_heads)
    options = {name: (t, "RR") for name, (t, _) in every_option(device, batch, heads=heads).items()}
    options["bias"] = options["bias"][0].float(), "RR"
    out, _ = compare(
        attend,
        inputs | options,
        mesh_of(device),
        gradients={"k": dk},
        collectives=collectives,
    )
    assert out.placements == placements(result)


@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "code", "kv_code", "result", "dk", "collectives"),
    [
        pytest.param(3, 3, 3, "02", "02", "02", "02", 0, id="uneven"),
        pytest.param(1, 1, 1, "02", "02", "02", "02", 0, id="ranks with nothing"),
        pytest.param(5, 4, 2, "00", "00", "00", "00", 0, id="batch twice"),
        pytest.param(2, 8, 4, "22", "22", "22", "22", 0, id="heads twice"),
        pytest.param(2, 3, 1, "02", "0R", "02", "0P", 0, id="one KV head"),
        pytest.param(2, 3, 1, "22", "RR", "22", "PP", 0, id="one KV head and a rank with no query head"),
        pytest.param(2, 6, 2, "22", "2R", "22", "2P", 0, id="one KV head after the first cut"),
        pytest.param(2, 4, 2, "RR", "02", "02", "02", 0, id="only k and v are sharded"),
        pytest.param(2, 4, 2, "RR", "RR", "RR", "RR", 0, id="replicated"),
        pytest.param(2, 4, 1, "02", "02", "02", "0P", None, id="one KV head, sharded"),
        pytest.param(2, 6, 3, "02", "02", "0R", "0R", None, id="a cut would split a group"),
        pytest.param(2, 4, 4, "01", "01", "0R", "0R", None, id="sequence"),
        pytest.param(2, 4, 4, "32", "32", "R2", "R2", None, id="head dim"),
        pytest.param(3, 4, 4, "02", "20", "02", "02", None, id="q and k disagree"),
        pytest.param(3, 4, 4, "P2", "0P", "02", "02", None, id="partial"),
    ],
)
def test_shapes_and_placements(ranks, device, batch, heads, kv_heads, code, kv_code, result, dk, collectives):
    ranks(4, device).run(shapes, device, batch, heads, kv_heads, code, kv_code, result, dk, collectives)


def broadcast_bias(device, shape, code, gradient, collectives):
    inputs = qkv(device, sq=4, sk=4) | {"bias": (randn(device, *shape).float(), code)}
    inputs["mask"] = torch.rand(shape).to(device) < 0.8, None
    compare(
        turbofan.flash_attn_func,
        inputs,
        mesh_of(device),
        gradients={"bias": gradient},
        collectives=collectives,
    )


@pytest.mark.parametrize(
    ("shape", "code", "gradient", "collectives"),
    [
        ((4, 4, 4, 4), "01", "01", 0),
        ((4, 1, 1, 4), "0R", "0P", 0),
        ((4, 4, 4), "R0", "P0", 0),
        ((4, 4), "RR", "PP", 0),
        ((4, 4), "01", "PP", None),
        ((1, 1, 4, 4), "01", "PP", None),
        ((4, 4, 4, 4), "PP", "01", None),
    ],
)
def test_broadcast_bias(ranks, device, shape, code, gradient, collectives):
    ranks(4, device).run(broadcast_bias, device, shape, code, gradient, collectives)


def sequence_first(device, code, collectives):
    def function(q, k, v):
        out = turbofan.flash_attn_func(*(t.transpose(0, 1) for t in (q, k, v)), causal=True)
        return out.transpose(0, 1).view(6, 4, -1)

    compare(function, qkv(device, code, batch=6, sq=4, sk=4), mesh_of(device), collectives=collectives)


@pytest.mark.parametrize(("code", "collectives"), [("12", 0), ("0R", None)])
def test_the_output_keeps_the_memory_order_of_q(ranks, device, code, collectives):
    ranks(4, device).run(sequence_first, device, code, collectives)


def modes(device):
    mesh = mesh_of(device)
    inputs = qkv(device) | every_option(device)
    compare(partial(checkpoint, attend, use_reentrant=False), inputs, mesh, collectives=None)

    inputs = {name: (t.float(), code) for name, (t, code) in qkv(device).items()}
    inputs["mask"] = padding(device, 4, 9), None
    wholes = {name: t for name, (t, _) in inputs.items()}
    sharded = {name: spread(t, code, mesh) for name, (t, code) in inputs.items()}
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), torch.autocast(device, torch.bfloat16):
            out, expected = turbofan.flash_attn_func(**sharded), turbofan.flash_attn_func(**wholes)
            assert turbofan.attention_backend(**sharded) == turbofan.attention_backend(**wholes)
        assert out.dtype == torch.bfloat16
        assert_same("out", out, expected)


def test_checkpointing_autocast_and_inference_mode(ranks, device):
    ranks(4, device).run(modes, device)


def refusals(device):
    mesh = mesh_of(device)
    q, k, v = (spread(t, code, mesh) for t, code in qkv(device).values())
    with pytest.raises(TypeError, match="k is a plain tensor; it must be a DTensor, like q"):
        turbofan.flash_attn_func(q, k.full_tensor(), v)
    with pytest.raises(ValueError, match=r"v is on DeviceMesh.* like q"):
        turbofan.flash_attn_func(q, k, spread(v.full_tensor(), "0", mesh_of(device, (4,))))
    with pytest.raises(ValueError, match=r"mask has shape \[2, 1, 9, 9\].* \[4, 4, 9, 9\]"):
        turbofan.flash_attn_func(q, k, v, mask=torch.ones(2, 1, 9, 9, dtype=torch.bool, device=device))
    out = turbofan.flash_attn_func(q.requires_grad_(), k, v)
    (dq,) = torch.autograd.grad(out, q, torch.ones_like(out), create_graph=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        dq.sum().redistribute(placements=[Replicate()] * 2).backward()


def test_refusals(ranks):
    ranks(4).run(refusals, "cpu")


def compiled(device, batch, dynamic):
    torch.compiler.reset()
    function = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for sk in (12, 15) if dynamic else (12,):
        inputs = qkv(device, batch=batch, sk=sk, heads=8) | every_option(device, batch, sk=sk, heads=8)
        with torch.compiler.set_stance("default" if sk == 12 else "fail_on_recompile"):
            compare(attend, inputs, mesh_of(device), results="02 01", compiled=function)


@pytest.mark.parametrize(("batch", "dynamic", "collectives"), [(1, False, 2), (6, True, 0)])
def test_compiled(ranks, device, batch, dynamic, collectives):
    """A mask whose batch is 1 is broadcast, so its shards are gathered."""
    ranks(4, device).run(compiled, device, batch, dynamic)


def compiled_in_16_bits(device):
    torch.compiler.reset()
    inputs = {name: (t.bfloat16(), code) for name, (t, code) in qkv(device, batch=6, heads=8).items()}
    function = torch.compile(turbofan.flash_attn_func, backend="aot_eager", fullgraph=True, dynamic=True)
    compare(turbofan.flash_attn_func, inputs, mesh_of(device), compiled=function)


def test_the_remainders_strides_can_be_traced(ranks, device):
    ranks(4, device).run(compiled_in_16_bits, device)


def block(x, weight, mask, sink):
    y = turbofan.rmsnorm(x, weight)
    return turbofan.flash_attn_func(y, y, y, dropout_p=0.25, mask=mask, sink=sink)


def shared_cache(device, folder):
    """Each rank cuts its own part out of the mask and the seed, so it must not load another's graph."""
    inputs = {"x": (randn(device, 4, 9, 4, DIM), "0"), "weight": (randn(device, DIM).float(), "R")}
    inputs |= {"mask": (padding(device, 4, 9), None), "sink": (randn(device, 4).float(), "R")}
    hits = []
    with (
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder),
        torch._inductor.config.patch({"fallback_random": True, "cpp.vec_isa_ok": False}),
    ):
        for _ in range(2):
            torch.compiler.reset()
            counters.clear()
            compare(block, inputs, mesh_of(device, (2,)), compiled=torch.compile(block, fullgraph=True))
            hits.append(counters["inductor"]["fxgraph_cache_hit"])
    return hits[1]


def test_inductor_with_a_warm_cache_that_ranks_share(ranks, device, tmp_path):
    assert ranks(2, device).run(shared_cache, device, str(tmp_path)) == [2, 2]
