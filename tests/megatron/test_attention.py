"""The options of the Megatron attention module, against Megatron's own, and what it refuses."""

import ast
import inspect
import re
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests import ROOT

pytest.importorskip("megatron.core")

from megatron.core import tensor_parallel
from megatron.core.extensions import transformer_engine
from megatron.core.models.backends import WrappedTorchNorm
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType

import turbofan.megatron
from tests.attention.fp8_reference import rounded
from tests.megatron import models as megatron_models
from tests.megatron.models import (
    MODELS,
    causal_mask,
    config_with,
    logits_and_gradients,
    make_attention,
    make_config,
    make_model,
    megatron_running,
    relative_error,
    stock_spec,
)
from tests.support import reference
from turbofan.megatron import (
    TurboFloat8LocalSpecProvider,
    TurboLocalSpecProvider,
    gpt_spec,
)
from turbofan.megatron._flags import IDLE, REFUSED

on_cpu, on_device = megatron_models.on_cpu, megatron_models.on_device

LENGTH, HEADS, SIZE = 40, 4, 64


def random_qkv(device, length=LENGTH, batch=2):
    return [torch.randn(length, batch, HEADS, SIZE).bfloat16().to(device) for _ in range(3)]


def stock_attention(config, layer_number=1):
    groups = ProcessGroupCollection.use_mpu_process_groups()
    return DotProductAttention(config, layer_number, AttnMaskType.causal, "self", pg_collection=groups)


def assert_agree(ours, stock, inputs):
    """Outputs and gradients of ours in bf16, against Megatron's own attention in float64."""
    grads = [torch.randn_like(ours(*inputs))]
    actual = reference.results_and_gradients(ours, inputs, grads)
    exact = reference.results_and_gradients(stock, inputs, grads, torch.float64)
    for found, expected in zip(actual, exact, strict=True):
        assert relative_error(found, expected) < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("pattern", ["documents", "random", "padding"])
def test_any_mask_matches_stock(on_device, pattern):
    position = torch.arange(LENGTH)
    hidden = {
        "documents": position // 13 != position[:, None] // 13,
        "random": (torch.rand(2, HEADS, LENGTH, LENGTH) < 0.5) & (position != position[:, None]),
        "padding": position >= torch.tensor([25, 33]).view(2, 1, 1, 1),
    }[pattern].to(on_device)
    both = hidden | causal_mask(LENGTH, device=on_device)
    ours, stock = make_attention(), stock_attention(make_config())
    assert_agree(lambda *qkv: ours(*qkv, hidden), lambda *qkv: stock(*qkv, both), random_qkv(on_device))


@pytest.mark.parametrize("keys", [25, 55])
@pytest.mark.parametrize("mask_type", [AttnMaskType.padding, AttnMaskType.padding_causal])
@pytest.mark.parametrize("as_pair", [False, True])
def test_cross_attention_matches_stock(on_device, keys, mask_type, as_pair):
    """Causal types align top-left here, and a pair's padded queries get 0, as in Transformer Engine."""
    query, key = torch.arange(LENGTH, device=on_device), torch.arange(keys, device=on_device)
    padded_queries = query >= torch.tensor([LENGTH, 31], device=on_device).view(2, 1, 1, 1)
    padded_keys = key >= torch.tensor([19, keys], device=on_device).view(2, 1, 1, 1)
    hidden = padded_keys | ((key > query[:, None]) & (mask_type == AttnMaskType.padding_causal))
    ours, stock = make_attention(None, mask_type, attention_type="cross"), stock_attention(make_config())
    assert_agree(
        lambda *qkv: ours(*qkv, (padded_queries, padded_keys) if as_pair else padded_keys),
        lambda *qkv: stock(*qkv, hidden) * ~(padded_queries[:, 0].permute(2, 0, 1) & as_pair),
        [random_qkv(on_device)[0], *random_qkv(on_device, keys)[1:]],
    )


@pytest.mark.parametrize("layer_number", [1, 2])
@pytest.mark.parametrize("pattern", [2, [0, 1]], ids=["second skipped", "first skipped"])
@pytest.mark.parametrize(
    ("window", "mask_type"), [((5, 0), AttnMaskType.causal), ((5, 3), AttnMaskType.no_mask)]
)
def test_window_matches_stock(on_device, monkeypatch, window, mask_type, pattern, layer_number):
    config = make_config(window_size=window, window_attn_skip_freq=pattern)
    ours, stock = (
        make_attention(config, mask_type, layer_number=layer_number),
        stock_attention(config, layer_number),
    )
    mask = causal_mask(LENGTH, device=on_device) & (mask_type == AttnMaskType.causal)
    # Megatron builds its window on "cuda", wherever the scores are.
    ones = torch.ones
    monkeypatch.setattr(
        torch, "ones", lambda *sizes, **options: ones(*sizes, **options | {"device": on_device})
    )
    assert_agree(lambda *qkv: ours(*qkv, None), lambda *qkv: stock(*qkv, mask), random_qkv(on_device))


def test_bias_is_added_after_the_scale_and_trains(on_device):
    """Megatron's own attention takes no bias, so a hook adds it to that module's scaled scores."""
    ours, stock, mask = (
        make_attention(),
        stock_attention(make_config()),
        causal_mask(LENGTH, device=on_device),
    )

    def stock_with_bias(query, key, value, bias):
        with stock.scale_mask_softmax.register_forward_pre_hook(
            lambda _, given: (given[0] + bias, *given[1:])
        ):
            return stock(query, key, value, mask)

    bias = torch.randn(1, HEADS, LENGTH, LENGTH).bfloat16().to(on_device)
    assert_agree(
        lambda q, k, v, bias: ours(q, k, v, None, attention_bias=bias),
        stock_with_bias,
        [*random_qkv(on_device), bias],
    )


def packing(real, padded=None, device="cpu"):
    real, padded = (
        None if offsets is None else torch.tensor(offsets, dtype=torch.int32, device=device)
        for offsets in (real, padded)
    )
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=real,
        cu_seqlens_kv=real,
        cu_seqlens_q_padded=padded,
        cu_seqlens_kv_padded=padded,
    )


@pytest.mark.parametrize("padded", [None, [0, 8, 32, 40]], ids=["tight", "padded"])
def test_packed_sequences_match_stock_on_each_alone(on_device, padded):
    real = [0, 7, 27, 35]
    ours, stock, params = make_attention(), stock_attention(make_config()), packing(real, padded, on_device)

    def one_by_one(*qkv):
        out = qkv[0].new_zeros(LENGTH, HEADS * SIZE)
        for start, length in zip((padded or real)[:-1], [7, 20, 8], strict=True):
            rows = slice(start, start + length)
            out[rows] = stock(*(t[rows, None] for t in qkv), causal_mask(length, device=on_device))[:, 0]
        return out

    inputs = [t[:, 0] for t in random_qkv(on_device, batch=1)]
    assert_agree(lambda *qkv: ours(*qkv, None, packed_seq_params=params), one_by_one, inputs)


@pytest.mark.parametrize("model", ["layernorm", "selective_recompute", "mla_narrow_values"])
@pytest.mark.parametrize("mask", [None, causal_mask(30)], ids=["no mask", "the data loader's"])
def test_gpt_on_a_packed_batch_matches_stock_on_each_document(on_cpu, mask, model):
    ours, stock = (make_model(spec, make_config(**MODELS[model])) for spec in (gpt_spec, stock_spec))
    tokens, params = torch.randint(64, (1, 30)), packing([0, 12, 30])
    params.max_seqlen_q = params.max_seqlen_kv = 18
    positions = torch.cat([torch.arange(12), torch.arange(18)])[None]
    expected = [
        stock(part, torch.arange(part.shape[1])[None], causal_mask(part.shape[1]))
        for part in tokens.split([12, 18], 1)
    ]
    logits = ours(tokens, positions, mask, packed_seq_params=params), torch.cat(expected, 1)
    assert relative_error(*logits) < 2e-5
    dy = torch.randn_like(logits[0])
    torch.autograd.backward(logits, (dy, dy))
    for (name, weight), wanted in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert relative_error(weight.grad, wanted.grad) < 2e-5, name


def weights_of(attention, device):
    """With equal scores and the identity for values, the output is the weights after dropout."""
    value = torch.eye(SIZE, dtype=torch.bfloat16, device=device).view(SIZE, 1, 1, SIZE).repeat(1, 2, HEADS, 1)
    zeros = torch.zeros_like(value)
    return attention(
        zeros, zeros, value, zeros.new_zeros(1, 1, SIZE, SIZE).bool(), attn_mask_type=AttnMaskType.no_mask
    )


def test_dropout_keeps_the_share_and_gain_that_stock_does(on_device):
    config = make_config(torch.bfloat16, attention_dropout=0.25)
    ours, stock = make_attention(config), stock_attention(config)
    found, expected = weights_of(ours, on_device), weights_of(stock, on_device)
    torch.testing.assert_close(found.unique(), expected.unique())
    shares = [(weights == 0).float().mean().item() for weights in (found, expected)]
    assert shares[0] == pytest.approx(shares[1], abs=0.02)
    assert not torch.equal(weights_of(ours, on_device), found)
    assert torch.equal(weights_of(ours.eval(), on_device), weights_of(stock.eval(), on_device))


def test_dropout_argument_overrides_the_config(on_cpu):
    assert weights_of(make_attention(make_config(attention_dropout=0.5), attention_dropout=0.0), "cpu").all()
    assert not weights_of(make_attention(attention_dropout=0.5), "cpu").all()


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_dropout_draws_from_the_generator_that_stock_does(on_cpu, monkeypatch, sequence_parallel):
    tracker = type(tensor_parallel.get_cuda_rng_tracker())
    monkeypatch.setattr(tracker, "fork", lambda _: torch.random.fork_rng(devices=[]))
    config = make_config(attention_dropout=0.5)
    config.sequence_parallel = sequence_parallel
    for attention in (make_attention(config), stock_attention(config)):
        before = torch.get_rng_state()
        weights_of(attention, "cpu")
        assert torch.equal(torch.get_rng_state(), before) != sequence_parallel


@pytest.mark.gpu
def test_dropout_advances_only_megatrons_tensor_parallel_generator():
    with megatron_running("cuda"):
        attention, before = make_attention(attention_dropout=0.5), torch.cuda.get_rng_state()
        assert not torch.equal(weights_of(attention, "cuda"), weights_of(attention, "cuda"))
        assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("recompute", ["full_recompute", "selective_recompute"])
def test_recompute_drops_the_same_weights(on_cpu, recompute):
    plain, recomputed = (
        logits_and_gradients(make_model(gpt_spec, make_config(attention_dropout=0.3, **settings)))
        for settings in ({}, MODELS[recompute])
    )
    torch.testing.assert_close(recomputed, plain)


def test_deterministic_mode_repeats_its_gradients(device):
    attention = make_attention(config_with("deterministic_mode", True))
    qkv = random_qkv(device, length=700, batch=1)
    first, second = (
        reference.results_and_gradients(lambda *t: attention(*t, None), qkv, [qkv[2].flatten(2)])
        for _ in range(2)
    )
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_mode_reaches_the_operator(deterministic):
    """The CPU's kernels repeat their bits either way."""
    with mock.patch.object(turbofan.ops, "flash_attn_func", wraps=turbofan.ops.flash_attn_func) as spy:
        make_attention(config_with("deterministic_mode", deterministic))(*random_qkv("cpu", 4), None)
    assert spy.call_args.kwargs["deterministic"] is deterministic


def test_value_heads_may_be_narrower_than_key_heads():
    query, value = torch.zeros(4, 1, 2, 48), torch.arange(1.0, 8, 2).view(4, 1, 1, 1).expand(4, 1, 2, 32)
    out = make_attention(k_channels=48, v_channels=32)(query, query, value, None)
    torch.testing.assert_close(out, torch.arange(1.0, 5).view(4, 1, 1).expand(4, 1, 64))


# mimic_te_rng


def offsets():
    """Of the default generator and of the model-parallel one."""
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    with tensor_parallel.get_cuda_rng_tracker().fork():
        model_parallel = generator.get_offset()
    return torch.tensor([generator.get_offset(), model_parallel])


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("how", ["eager", "compiled", "packed"])
def test_mimic_te_rng_moves_the_model_parallel_generator(fresh_compiler, dropout, how):
    qkv, options, batch = random_qkv("cuda"), {}, 2
    if how == "packed":
        qkv, options, batch = (
            [t[:, 0] for t in qkv],
            {"packed_seq_params": packing([0, 7, 9, 40], None, "cuda")},
            3,
        )
    with megatron_running("cuda"), torch.compiler.set_stance("default"):
        attention = make_attention(attention_dropout=dropout, mimic_te_rng=True)
        if how == "compiled":
            attention.compile(backend="aot_eager")
        before = offsets()
        first, second = (attention(*qkv, None, **options) for _ in range(2))
        warp_size = torch.cuda.get_device_properties().warp_size
        assert (offsets() - before).tolist() == [0, 2 * batch * HEADS * warp_size]
        assert torch.equal(first, second) == (dropout == 0)

        before = offsets()
        assert torch.equal(make_attention()(*qkv, None, **options), first) == (dropout == 0)
        assert torch.equal(offsets(), before)


@pytest.mark.parametrize(
    ("variable", "argument", "mimics"),
    [("", None, False), ("0", None, False), ("1", None, True), ("1", False, False), ("0", True, True)],
)
@pytest.mark.parametrize("provider", [TurboLocalSpecProvider, TurboFloat8LocalSpecProvider])
def test_mimic_te_rng_follows_the_argument_and_else_the_variable(
    monkeypatch, provider, variable, argument, mimics
):
    monkeypatch.setenv("TURBOFAN_MIMIC_TE_RNG", variable)
    build = provider(mimic_te_rng=argument).core_attention()
    attention = build(
        config=make_config(), layer_number=1, attn_mask_type=AttnMaskType.causal, attention_type="self"
    )
    with pytest.raises(NotImplementedError, match="mimic_te_rng=True on cpu") if mimics else nullcontext():
        attention(*random_qkv("cpu", 4), None)


def test_mimic_te_rng_refuses_other_values(monkeypatch):
    monkeypatch.setenv("TURBOFAN_MIMIC_TE_RNG", "yes")
    with pytest.raises(ValueError, match="TURBOFAN_MIMIC_TE_RNG is 'yes'"):
        make_attention()


# FP8


@pytest.mark.parametrize(
    ("setting", "argument", "quantises"), [(True, None, True), (False, True, True), (True, False, False)]
)
def test_fp8_follows_the_argument_and_else_the_config(setting, argument, quantises):
    qkv = random_qkv("cpu", length=70)
    seen = [rounded(t.transpose(0, 1)).transpose(0, 1) for t in qkv] if quantises else qkv
    attention = make_attention(config_with("fp8_dot_product_attention", setting), fp8=argument)
    assert torch.equal(attention(*qkv, None), make_attention()(*seen, None))


@pytest.mark.parametrize("packed", [False, True])
def test_fp8_honours_every_option(on_cpu, packed):
    config = make_config(attention_dropout=0.2, window_size=(30, 0), softmax_type="off-by-one")
    config.attn_logit_softcapping = 3.0
    if packed:
        qkv = [t[:, 0] for t in random_qkv("cpu", length=100, batch=1)]
        params = packing([0, 7, 87], [0, 9, 100])
        seen = [rounded(t, params.cu_seqlens_q_padded, params.cu_seqlens_q.diff()) for t in qkv]
        options = {"attention_mask": None, "packed_seq_params": params}
    else:
        qkv = random_qkv("cpu", length=100)
        seen = [rounded(t.transpose(0, 1)).transpose(0, 1) for t in qkv]
        options = {
            "attention_mask": torch.rand(2, 1, 100, 100) < 0.3,
            "attention_bias": torch.randn(100, 100),
        }

    def results(inputs, fp8):
        torch.manual_seed(1)
        attention = make_attention(config, fp8=fp8, softmax_scale=0.2)
        return reference.results_and_gradients(
            lambda *t: attention(*t, **options), inputs, [qkv[2].flatten(-2)]
        )

    assert all(map(torch.equal, results(qkv, True), results(seen, False)))


def test_fp8_must_be_a_bool():
    with pytest.raises(TypeError, match="fp8 is 'e4m3'"):
        make_attention(fp8="e4m3")


# Refusals


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("softmax_type", "sparsemax"),
        ("qk_clip", True),
        ("log_max_attention_logit", True),
        ("context_parallel_size", 2),
        ("fp8_multi_head_attention", True),
        ("batch_invariant_mode", True),
    ],
)
def test_attention_refuses_setting_when_built(setting, value):
    with pytest.raises(NotImplementedError, match=f"support {setting}=.*; set {setting}="):
        make_attention(config_with(setting, value))


def settings_read_by(module, *classes):
    found = [
        node for node in ast.walk(ast.parse(inspect.getsource(module))) if isinstance(node, ast.ClassDef)
    ]
    code = "\n".join(ast.unparse(node) for node in found if node.name in classes)
    return set(re.findall(r"\bconfig\.(\w+)", code))


def test_no_setting_of_megatrons_attention_or_norms_is_overlooked():
    """Each is read or refused by name in our code, or the manual says why it need not be."""
    read = settings_read_by(transformer_engine, "TEDotProductAttention", "TENorm")
    for stock in (DotProductAttention, WrappedTorchNorm):
        read |= settings_read_by(inspect.getmodule(stock), stock.__name__)
    assert {"qk_clip", "masked_softmax_fusion", "persist_layer_norm"} < read
    seen_in_the_tensors = {"bf16", "fp16", "kv_channels", "num_query_groups"}
    code = "".join(path.read_text() for path in Path(turbofan.megatron.__file__).parent.glob("*.py"))
    manual = (ROOT / "docs/megatron-core.md").read_text()
    known = set(re.findall(r'(?:config\.|")(\w+)', code)) | set(re.findall(r"`(\w+)`", manual))
    known |= {name for row in (*IDLE, *REFUSED) for name in row.off}
    assert read - known - seen_in_the_tensors == set()


def test_attention_refuses_a_context_parallel_group_that_the_config_does_not_mention():
    groups = ProcessGroupCollection(cp=torch.distributed.ProcessGroup(0, 2))  # rank 0 of 2, with no transport
    with pytest.raises(NotImplementedError, match="context_parallel_size=1; set context_parallel_size=2"):
        make_attention(pg_collection=groups)


def packed_call(**arguments):
    tensors = dict.fromkeys(["query", "key", "value"], torch.zeros(4, 2, 64))
    return tensors | {"packed_seq_params": packing([0, 4])} | arguments


def test_attention_refuses_a_packed_batch_split_over_ranks_that_it_is_not_given():
    arguments = packed_call(attention_mask=None)
    arguments["packed_seq_params"].local_cp_size = 2
    with pytest.raises(ValueError, match="local_cp_size is 2; it must be its group's size, 1"):
        make_attention()(**arguments)


def test_attention_refuses_an_unknown_way_to_communicate():
    with pytest.raises(ValueError, match="cp_comm_type is 'ring'; it must be one of"):
        make_attention(cp_comm_type="ring")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"attention_bias": torch.zeros(1, 3, 4, 4)}, ValueError, "bias has shape"),
        ({"packed_seq_params": packing([0, 4])}, ValueError, "must be .tokens, heads"),
        (packed_call(attention_mask=~causal_mask(4)), NotImplementedError, "attention_mask with packed"),
        (
            packed_call(attention_mask=(torch.zeros(1, 1, 1, 4, dtype=torch.bool),) * 2),
            NotImplementedError,
            "attention_mask with packed",
        ),
        (packed_call(attention_bias=torch.zeros(4, 4)), NotImplementedError, "attention_bias with packed"),
        (
            packed_call(packed_seq_params=PackedSeqParams(qkv_format="sbhd")),
            NotImplementedError,
            "qkv_format",
        ),
        (packed_call(packed_seq_params=PackedSeqParams(qkv_format="thd")), ValueError, "cu_seqlens_kv"),
        ({"query": torch.zeros(2, 2, 2, 64)}, NotImplementedError, "causal_bottom_right"),
        ({"query": torch.zeros(4, 2, 64)}, ValueError, "dimensions"),
        ({"attention_mask": causal_mask(4).float()}, TypeError, "torch.float32"),
        ({"attention_mask": (causal_mask(4),) * 3}, TypeError, "tuple"),
        ({"attention_mask": (causal_mask(4),) * 2}, ValueError, "padding of the queries and of the keys"),
        ({"attention_mask": causal_mask(5)}, ValueError, "broadcast"),
    ],
)
def test_attention_refuses_call(arguments, error, message):
    plain = dict.fromkeys(["query", "key", "value"], torch.zeros(4, 2, 2, 64)) | {"attention_mask": None}
    with pytest.raises(error, match=message):
        make_attention()(**plain | arguments)
