"""The fused QKV split, Megatron's fused RoPE hooks and MLA's RoPE, against what stock Megatron computes."""

import copy
from unittest import mock

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core import parallel_state
from megatron.core.models.common.embeddings import RotaryEmbedding, rope_utils
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import attention as stock_attention

from tests.megatron import models as mc
from tests.support.reference import assert_accurate, results_and_gradients
from tests.support.watcher import Watcher
from turbofan._compat.megatron_rope import CAN_FUSE_QKV
from turbofan.megatron import _rope, gpt_spec
from turbofan.megatron._latent import LatentAttention

on_cpu, on_device = mc.on_cpu, mc.on_device
newest_only = pytest.mark.skipif(not CAN_FUSE_QKV.applies, reason="needs megatron-core 0.21")

S, B = 24, 2
GQA = mc.RMS | {"num_layers": 1, "num_attention_heads": 6, "num_query_groups": 2}
NORMED = GQA | {"qk_layernorm": True}
MLA = mc.MLA | {"num_layers": 1}
YARN = {"yarn_rotary_scaling_factor": 8.0, "yarn_mscale": 1.0, "yarn_mscale_all_dim": 0.0}


def attention_of(spec, settings, device, dtype=torch.float32, **attributes):
    """The stock core attention, which no test here runs, refuses context parallelism."""
    ranks = parallel_state.get_context_parallel_world_size() if spec is gpt_spec else 1
    config = mc.make_config(dtype, context_parallel_size=ranks, **settings)
    vars(config).update(attributes)
    return mc.roughen(mc.make_model(spec, config, device)).decoder.layers[0].self_attention


def stock_like(ours, settings, device, **attributes):
    """The stock norms cannot be zero-centred, so their weights are the gains."""
    stock = attention_of(
        mc.stock_spec, settings | {"layernorm_zero_centered_gamma": False}, device, **attributes
    )
    offset = ours.config.layernorm_zero_centered_gamma
    stock.load_state_dict(
        {name: t + (offset and mc.is_gain(name)) for name, t in ours.named_parameters()}, strict=False
    )
    return stock


def packing(device, real=(0, 5, 5, 17, 20), padded=None, longest=12, are_shared=True):
    def offsets(values):
        return values and torch.tensor(values, dtype=torch.int32, device=device)

    of_q = offsets(real), offsets(padded)
    of_k = of_q if are_shared else (offsets((0, 9, 20)), None)
    offsets_of = {"cu_seqlens_q": of_q[0], "cu_seqlens_q_padded": of_q[1]}
    offsets_of |= {"cu_seqlens_kv": of_k[0], "cu_seqlens_kv_padded": of_k[1]}
    return PackedSeqParams(qkv_format="thd", max_seqlen_q=longest, max_seqlen_kv=longest, **offsets_of)


def what_core_attention_gets(attention, hidden, angles, packed):
    stopped = mock.patch.object(attention.core_attention, "forward", side_effect=StopIteration)
    with stopped as core, pytest.raises(StopIteration):
        attention(hidden, None, rotary_pos_emb=angles, packed_seq_params=packed)
    return [t.unsqueeze(1) if packed else t for t in core.call_args.args[:3]]


def by_one_kernel(attention, hidden, angles, packed):
    assert _rope.can_split_qkv(attention, angles)
    qkv, _ = attention.linear_qkv(hidden)
    return _rope.split_qkv(attention, qkv, angles, packed, parallel_state.get_context_parallel_group())


def outcome(route, attention, hidden, *arguments):
    """q, k, v, and the gradients of the input and of every parameter that they depend on."""
    hidden = hidden.to(next(attention.parameters())).requires_grad_()
    results = route(attention, hidden, *arguments)
    leaves = {"hidden": hidden} | dict(attention.named_parameters())
    generator = torch.Generator().manual_seed(0)
    incoming = [(torch.randint(-8, 9, t.shape, generator=generator) / 8).to(t) for t in results]
    grads = torch.autograd.grad(results, [*leaves.values()], incoming, allow_unused=True)
    found = dict(zip("qkv", results, strict=True)) | dict(zip(leaves, grads, strict=True))
    return {name: t.detach() for name, t in found.items() if t is not None}


def assert_agree(actual, expected):
    assert actual.keys() == expected.keys()
    for name, t in actual.items():
        assert t.shape == expected[name].shape, name
        assert (t - expected[name]).abs().max() <= 2e-5 * expected[name].abs().max(), name


def check_split(device, settings, angles, packed=None, **attributes):
    ours = attention_of(gpt_spec, settings, device, **attributes)
    hidden = torch.randn(S, 1 if packed else B, 64)
    angles = None if angles is None else angles.to(device)
    stock = stock_like(ours, settings, device, **attributes)
    assert_agree(
        outcome(by_one_kernel, ours, hidden, angles, packed),
        outcome(what_core_attention_gets, stock, hidden, angles, packed),
    )


def table(rows, percent=1.0, interleaved=False):
    return RotaryEmbedding(64, percent, interleaved, use_cpu_initialization=True).get_emb(rows, 30000)


@pytest.mark.parametrize("settings", [GQA, NORMED], ids=["plain", "normed"])
def test_the_split_of_dense_batches(on_device, settings):
    centred = {"layernorm_zero_centered_gamma": True, "layernorm_epsilon": 0.1}
    check_split(on_device, settings, table(S))
    check_split(on_device, settings, None)
    check_split(on_device, settings | centred, table(S, 0.5), **YARN)
    check_split(on_device, settings | {"rotary_interleaved": True}, table(S, 0.25, True))
    # As in mRoPE, a table for each sequence, in which the two sides of a pair need not have one angle.
    for interleaved, r in ((False, 64), (True, 32), (False, 10)):
        check_split(on_device, settings | {"rotary_interleaved": interleaved}, 1e6 * torch.rand(S, B, 1, r))


@newest_only  # older releases take no tokens after the last sequence
@pytest.mark.parametrize("settings", [GQA, NORMED], ids=["plain", "normed"])
def test_the_split_of_packed_sequences(on_device, settings):
    for rows, options in (
        (12, {}),
        (12, {"padded": (0, 8, 8, 24, 24)}),
        (24, {}),
        (20, {"longest": None}),
        (21, {"longest": None}),
        (12, {"are_shared": False}),
    ):
        check_split(on_device, settings, table(rows, 0.5), packing(on_device, **options))


@pytest.mark.parametrize("normed", [False, True])
def test_the_split_in_bf16_is_one_operator_each_way_and_keeps_little(on_device, normed):
    ours = attention_of(gpt_spec, NORMED if normed else GQA, on_device, torch.bfloat16)
    qkv, angles, saved = torch.randn(S, B, 640).to(on_device, torch.bfloat16), table(S).to(on_device), []

    def plain(qkv):
        q, k, v = qkv.view(S, B, 2, 5, 64).split([3, 1, 1], 3)
        heads = q.flatten(2, 3), k[:, :, :, 0]
        if normed:
            norms = zip(heads, (ours.q_layernorm, ours.k_layernorm), strict=True)
            heads = [torch.rms_norm(t, [64], norm.weight.detach().to(t), norm.eps) for t, norm in norms]
        return *(rope_utils.apply_rotary_pos_emb(t, angles, ours.config) for t in heads), v[:, :, :, 0]

    def fused(qkv):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            return _rope.split_qkv(ours, qkv, angles, None, None)

    grads = [torch.randn_like(t) for t in plain(qkv)]
    with Watcher() as watcher:
        actual = results_and_gradients(fused, [qkv], grads)
    references = (results_and_gradients(plain, [qkv], grads, dtype) for dtype in (torch.float64, None))
    for case in zip(("q", "k", "v", "dqkv"), actual, *references, strict=True):
        assert_accurate(*case)
    assert len(watcher.turbofan_calls) == 2
    kept = {t.untyped_storage().data_ptr() for t in (*saved, *actual[:3]) if t.numel() > angles.numel() // 2}
    assert len(kept) == 4  # the table, q, k, and either v or the projection that holds it
    assert (qkv.untyped_storage().data_ptr() in kept) == normed


@pytest.mark.usefixtures("on_cpu")
def test_what_the_split_leaves_to_megatron():
    angles = table(S)
    for settings in ({"normalization": "LayerNorm"}, {"attention_output_gate": True}):
        assert not _rope.can_split_qkv(attention_of(gpt_spec, NORMED | settings, "cpu"), angles)
    ours = attention_of(gpt_spec, NORMED, "cpu")
    assert _rope.can_split_qkv(ours, (angles, angles))
    for other in ((angles, angles + 1), (angles, None), angles.clone().requires_grad_(), angles.double()):
        assert not _rope.can_split_qkv(ours, other)
    with mock.patch.object(stock_attention, "apply_rotary_pos_emb", lambda t, *args, **kwargs: t):
        assert not _rope.can_split_qkv(ours, angles)
    with ours.k_layernorm.register_forward_hook(lambda *args: None):
        assert not _rope.can_split_qkv(ours, angles)


@pytest.mark.usefixtures("on_cpu", "fresh_compiler")
@pytest.mark.parametrize("settings", [GQA, NORMED], ids=["plain", "normed"])
def test_the_split_compiles_as_one_graph(settings):
    ours, hidden = attention_of(gpt_spec, settings, "cpu"), torch.randn(S, 1, 64)
    arguments = ours, hidden, table(12), packing("cpu")
    with torch.compiler.set_stance("default"):
        actual = outcome(torch.compile(by_one_kernel, fullgraph=True, backend="aot_eager"), *arguments)
    assert_agree(actual, outcome(by_one_kernel, *arguments))


# ---- Context parallelism


def rows_of_packed_tokens(device):
    """Row i of each table has the angle i / 10, which a pair (1, 0) then shows."""
    with mc.megatron_on_group(device, context_parallel_size=2):
        group = parallel_state.get_context_parallel_group()
        ours = attention_of(gpt_spec, GQA, device)
        qkv = torch.zeros(4, 1, 10, 64, device=device).index_fill(-1, torch.tensor(0, device=device), 1)
        found = []
        for rows, real in ((8, (0, 4, 8)), (4, (0, 4, 8)), (4, (0, 3, 7))):
            angles = (torch.arange(rows, device=device) / 10).view(-1, 1, 1, 1).expand(-1, 1, 1, 64)
            packed = packing(device, real, (0, 4, 8), 4)
            q, k, _ = _rope.split_qkv(ours, qkv.flatten(-2), angles, packed, group)
            heads = torch.cat([q, k], 2)
            (taken,) = (10 * heads[..., 32].atan2(heads[..., 0])).round().view(4, 8).T.unique(dim=0).tolist()
            found.append(taken)

        packed = packing(device, (0, 7, 7, 38), (0, 8, 8, 48), 40)
        for rows in (40, 48):
            check_split(device, NORMED, table(rows), packed)
        check_latent(device, "yarn", packed)
        return found


def test_packed_sequences_under_context_parallelism(ranks, device):
    assert ranks(2, device).run(rows_of_packed_tokens, device) == [
        [[0, 3, 4, 7], [0, 3, 0, 3], [0, 3, 0, 3]],
        [[1, 2, 5, 6], [1, 2, 1, 2], [1, 2, 1, 2]],
    ]


# ---- MLA


def latent_qkv(attention, hidden, packed):
    return attention.get_query_key_value_tensors(hidden, None, None, packed)[:3]


def check_latent(device, rope_type, packed):
    """By the spec alone, and with apply_rope_fusion after install()."""
    settings = MLA | {"rope_type": rope_type}
    ours, hidden = attention_of(gpt_spec, settings, device), torch.randn(S, 1 if packed else B, 64)
    stock = stock_like(ours, settings, device)
    with Watcher() as watcher:
        expected = outcome(latent_qkv, stock, hidden, packed)
    assert not watcher.turbofan_calls

    def check():
        with Watcher() as watcher:
            assert_agree(outcome(latent_qkv, ours, hidden, packed), expected)
        assert sum("rope" in str(call[0]) for call in watcher.turbofan_calls) == 4

    ours.__class__ = LatentAttention
    check()
    if rope_type == "yarn" and CAN_FUSE_QKV.applies:
        ours.config.apply_rope_fusion = True
        with mc.installed(_rope.install):
            check()


@pytest.mark.parametrize("rope_type", ["rope", "yarn"])
def test_latent_attention(on_device, rope_type):
    check_latent(on_device, rope_type, None)
    check_latent(on_device, rope_type, packing(on_device, (0, 5, 17, 24)))


# ---- install()


@newest_only
@pytest.mark.parametrize("interleaved", [False, True])
def test_apply_rope_fusion(on_device, interleaved):
    plain = mc.make_config(rotary_interleaved=interleaved)
    angles, offsets = table(S, 0.5, interleaved).to(on_device), packing(on_device, (0, 5, 24)).cu_seqlens_q
    dense, packed = torch.randn(S, B, 3, 64).to(on_device), torch.randn(S, 3, 64).to(on_device)

    def found(function, t):
        return dict(enumerate(results_and_gradients(function, [t], [t.sin()])))

    def applied(config, t, **options):
        return found(lambda t: stock_attention.apply_rotary_pos_emb(t, angles, config, **options), t)

    cases = [
        (dense, {}),
        (packed, {"cu_seqlens": offsets, "max_seqlen": S}),
        (packed, {"cu_seqlens": offsets, "max_seqlen": 19, "mscale": 1.2}),
        (dense, {"mscale": 1.2}),
        (dense, {"mla_rotary_interleaved": not interleaved}),
    ]
    expected = [applied(plain, t, **options) for t, options in cases]
    inverse = applied(plain, dense, inverse=True)
    with mc.installed(_rope.install):
        fused = mc.make_config(rotary_interleaved=interleaved, apply_rope_fusion=True)
        assert fused.apply_rope_fusion
        for (t, options), wanted in zip(cases, expected, strict=True):
            with Watcher() as watcher:
                assert_agree(applied(fused, t, **options), wanted)
            assert len(watcher.turbofan_calls) == 2
        assert_agree(applied(fused, dense, inverse=True), inverse)
        of_dense, of_packed = rope_utils.fused_apply_rotary_pos_emb, rope_utils.fused_apply_rotary_pos_emb_thd
        assert_agree(found(lambda t: of_dense(t, angles, interleaved=interleaved), dense), expected[0])
        assert_agree(
            found(lambda t: of_packed(t, offsets, angles, interleaved=interleaved), packed), expected[1]
        )


@newest_only
@pytest.mark.parametrize("settings", [GQA, NORMED], ids=["plain", "normed"])
def test_fused_single_qkv_rope(on_device, settings):
    ours, arguments = (
        attention_of(gpt_spec, settings, on_device),
        (torch.randn(S, B, 64), table(S).to(on_device), None),
    )
    expected = outcome(what_core_attention_gets, stock_like(ours, settings, on_device), *arguments)
    ours.__class__, ours.config = stock_attention.SelfAttention, copy.copy(ours.config)
    ours.config.fused_single_qkv_rope = True
    with mc.installed(_rope.install):
        assert_agree(outcome(what_core_attention_gets, ours, *arguments), expected)
        ours.config.rotary_interleaved = True
        with pytest.raises(AssertionError, match="fused_single_qkv_rope requested but not"):
            outcome(what_core_attention_gets, ours, *arguments)


@pytest.mark.parametrize("offsets", [[1, 4], [0, 6, 4], [0, 3, 8]], ids=str)
def test_offsets_that_the_cpu_refuses(offsets):
    with pytest.raises(ValueError, match=r"offsets\[\d\] is"):
        _rope._fused_packed(torch.ones(4, 1, 8), torch.tensor(offsets), torch.ones(8, 1, 1, 8), 2)
