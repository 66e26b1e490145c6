"""How the Megatron attention module reads mask types and mask tensors."""

from contextlib import nullcontext

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

pytest.importorskip("megatron.core")

from megatron.core import parallel_state
from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec
from megatron.core.transformer.enums import AttnMaskType

from tests.megatron import models as megatron_models
from tests.megatron.models import (
    MODELS,
    RMS,
    causal_mask,
    make_attention,
    make_config,
    make_model,
    megatron_on_group,
    relative_error,
    stock_spec,
    zigzag,
)
from turbofan import ops
from turbofan.megatron import (
    TurboNorm,
    _mask,
    gpt_spec,
)

on_cpu = megatron_models.on_cpu


def attend(mask, mask_type=AttnMaskType.causal, *, sq=4, device="cpu", attention=None):
    """With equal scores, each query gets the mean of the values that it sees, out of [1, 3, 5, 7]."""
    value = (
        torch.tensor([1, 3, 5, 7], dtype=torch.bfloat16, device=device).view(4, 1, 1, 1).repeat(1, 2, 1, 64)
    )
    query = value.new_zeros(sq, 2, 2, 64)
    # The type that it is built with is wrong on purpose: the call's must win.
    attention = attention or make_attention(mask_type=AttnMaskType.arbitrary)
    out = attention(query, torch.zeros_like(value), value, mask, attn_mask_type=mask_type)
    assert out.shape == (sq, 2, 128)
    return out[:, 0, 0].float().round(decimals=1).tolist()


CAUSAL, FULL, DOCUMENTS = [1, 2, 3, 4], [4, 4, 4, 4], [1, 2, 5, 6]


def document_mask(device="cpu"):
    """Two documents of two tokens."""
    mask = causal_mask(4, device=device)
    mask[..., 2:, :2] = True
    return mask


@pytest.mark.parametrize("mask_type", AttnMaskType)
def test_mask_type_and_tensor_hide_their_union(device, mask_type):
    by_type = CAUSAL if "causal" in mask_type.name else FULL
    no_padding = torch.zeros(2, 1, 1, 4, dtype=torch.bool, device=device)
    assert attend(None, mask_type, device=device) == by_type
    assert attend(no_padding, mask_type, device=device) == by_type
    assert attend(causal_mask(4, device=device).expand(2, 1, 4, 4), mask_type, device=device) == CAUSAL
    assert attend(document_mask(device), mask_type, device=device) == DOCUMENTS
    last_is_padding = torch.arange(4, device=device) == 3
    assert attend(last_is_padding, mask_type, device=device) == (
        [1, 2, 3, 3] if by_type == CAUSAL else [3, 3, 3, 3]
    )


def read(mask, scores_shape):
    return _mask.read_mask(make_attention(), mask, scores_shape, is_needed=True)


@pytest.mark.parametrize("shape", [(2, 1, 1, 2**20), (2, 1, 2**20, 1)], ids=["keys", "queries"])
def test_padding_is_read_without_memory_for_every_score(shape):
    """Those would take a terabyte."""
    mask = torch.zeros(shape, dtype=torch.bool)
    assert read(mask, (2, 4, 2**20, 2**20)) == (False, None)
    mask[1].fill_(True)
    assert torch.equal(read(mask, (2, 4, 2**20, 2**20)).visible, ~mask)


def test_mask_first_read_in_inference_mode_can_then_train():
    attention, qkv, mask = make_attention(), random_qkv("cpu", 4), document_mask()
    with torch.inference_mode():
        expected = attention(*qkv, mask)
    out = attention(qkv[0].requires_grad_(), *qkv[1:], mask)
    assert torch.equal(out, expected)
    assert out.requires_grad


def test_cached_keys_align_bottom_right(device):
    assert attend(None, AttnMaskType.causal_bottom_right, sq=2, device=device) == [3, 4]
    assert attend(causal_mask(2, 4, device), AttnMaskType.no_mask, sq=2, device=device) == [3, 4]
    assert attend(None, AttnMaskType.causal, sq=1, device=device) == [4]


def test_mask_type_defaults_to_the_constructors():
    assert attend(None, None, attention=make_attention(mask_type=AttnMaskType.causal)) == CAUSAL
    assert attend(None, None, attention=make_attention(mask_type=AttnMaskType.no_mask)) == FULL


def test_gpt_datasets_mask_can_separate_documents():
    def dataset_mask(reset_attention_mask):
        tokens, end_of_document = torch.tensor([5, 0, 6, 7]), 0
        masks = _get_ltor_masks_and_position_ids(
            tokens, end_of_document, False, reset_attention_mask, False, True
        )
        return masks[0][None]

    assert attend(dataset_mask(False)) == CAUSAL
    assert attend(dataset_mask(True)) == DOCUMENTS


@pytest.fixture
def mask_reads(monkeypatch):
    """Grows by one entry each time that a mask's contents are looked at."""
    reads, judge = [], _mask._judge
    monkeypatch.setattr(_mask, "_judge", lambda *arguments: reads.append(None) or judge(*arguments))
    return reads


@pytest.fixture
def kernels_masks(monkeypatch):
    """What each attention call gives the kernels."""
    masks, attend = [], ops.flash_attn_func
    monkeypatch.setattr(
        ops, "flash_attn_func", lambda *qkv, **k: masks.append(k["mask"]) or attend(*qkv, **k)
    )
    return masks


RECOMPUTING = ["layernorm", "full_recompute", "selective_recompute"]


def small_gpt(spec=gpt_spec, model="layernorm"):
    return make_model(spec, make_config(**MODELS[model], kv_channels=16))


def logits(gpt, mask):
    return gpt(torch.tensor([[5, 0, 6, 7]]), None, mask)


def gradients(gpt, *outputs):
    gpt.zero_grad()
    for out in outputs:
        out.sin().sum().backward()
    return [weight.grad for weight in gpt.parameters()]


@pytest.mark.parametrize("model", RECOMPUTING)
def test_each_forward_pass_reads_the_mask_once(on_cpu, mask_reads, kernels_masks, model):
    gpt = small_gpt(model=model)
    for passes, mask in enumerate([causal_mask(4), torch.zeros(4, dtype=torch.bool)] * 2, start=1):
        gradients(gpt, logits(gpt, mask))
        assert len(mask_reads) == passes
    assert set(kernels_masks) == {None}

    kernels_masks.clear()
    out = logits(gpt, document_mask())
    assert len({mask.data_ptr() for mask in kernels_masks}) == 1  # inverted once
    gradients(gpt, out)
    assert len(mask_reads) == 5


@pytest.mark.parametrize("model", RECOMPUTING[:2])
def test_multi_token_prediction_shares_the_models_reading(on_cpu, mask_reads, kernels_masks, model):
    config = make_config(**MODELS[model], kv_channels=16, mtp_num_layers=2)
    tokens, positions = torch.tensor([[5, 0, 6, 7]]), torch.arange(4)[None]
    block = get_gpt_mtp_block_spec(config, gpt_spec(config), False)
    gpt = make_model(gpt_spec, config, mtp_block_spec=block, parallel_output=True)
    gpt(tokens, positions, causal_mask(4), labels=tokens, loss_mask=torch.ones(1, 4)).sum().backward()
    assert len(kernels_masks) >= 4
    assert (len(mask_reads), set(kernels_masks)) == (1, {None})


def test_a_call_outside_a_block_does_not_wait_for_the_mask(on_cpu, mask_reads):
    assert attend(causal_mask(4)) == CAUSAL
    assert not mask_reads


REFILLS = {
    "NumPy": lambda mask, new: mask.numpy().__setitem__(..., new.numpy()),
    "data": lambda mask, new: mask.data.copy_(new),
    "storage": lambda mask, new: mask.untyped_storage().copy_(new.untyped_storage()),
}


@pytest.mark.parametrize("model", RECOMPUTING)
@pytest.mark.parametrize("refill", REFILLS)
def test_a_refilled_mask_has_its_new_meaning(on_cpu, refill, model):
    ours, stock, mask = small_gpt(model=model), small_gpt(stock_spec), causal_mask(4)
    for new in (causal_mask(4), document_mask(), causal_mask(4)):
        REFILLS[refill](mask, new)
        actual, expected = logits(ours, mask), logits(stock, new)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(gradients(ours, actual), gradients(stock, expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("refill", REFILLS)
def test_a_mask_refilled_between_layers_called_by_hand_has_its_new_meaning(on_cpu, refill):
    results, x = [], torch.randn(4, 1, 64, requires_grad=True)
    for gpt in (small_gpt(), small_gpt(stock_spec)):
        mask = causal_mask(4)
        logits(gpt, mask)
        REFILLS[refill](mask, document_mask())
        y = checkpoint(gpt.decoder.layers[0], x, mask, use_reentrant=False)[0]
        first = torch.autograd.grad(y.sin().sum(), x)
        REFILLS[refill](mask, causal_mask(4))
        results.append([y, first, gpt.decoder.layers[1](y, mask)[0]])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_block_traced_on_the_causal_mask_honours_another(on_cpu):
    block, x = small_gpt().decoder.requires_grad_(False), torch.randn(4, 1, 64)
    traced = make_fx(lambda x, mask: block(x, mask))(x, causal_mask(4))
    torch.testing.assert_close(traced(x, document_mask()), block(x, document_mask()))


def test_a_mask_edited_by_a_layers_hook_is_read_again(on_cpu):
    results = []
    for gpt in (small_gpt(), small_gpt(stock_spec)):
        mask = causal_mask(4)
        gpt.decoder.layers[1].register_forward_pre_hook(
            lambda *_, m=mask: (m.copy_(document_mask()), None)[1]
        )
        results.append(logits(gpt, mask))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("model", RECOMPUTING[1:])
def test_microbatches_in_flight_are_recomputed_with_their_own_slices_of_a_mask(
    on_cpu, mask_reads, kernels_masks, model
):
    masks, results = torch.cat([causal_mask(4), document_mask()]), []
    for gpt in (small_gpt(), small_gpt(model=model)):
        kernels_masks.clear()
        results.append(gradients(gpt, logits(gpt, masks[:1]), logits(gpt, masks[1:])))
    torch.testing.assert_close(*results)
    assert [mask is None for mask in kernels_masks] == [True, True, False, False] * 2
    assert len(mask_reads) == 4


@megatron_on_group(context_parallel_size=2)
def refilled_by_broadcast():
    gpt, tokens = make_model(gpt_spec, make_config(context_parallel_size=2)), torch.tensor([[5, 6]])
    group = parallel_state.get_context_parallel_group()
    whole, rows = causal_mask(4), zigzag(causal_mask(4), 2, group)
    before = gpt(tokens, None, rows)
    if group.rank() == 0:
        whole = document_mask()
    torch.distributed.broadcast(whole, 0)
    rows.data.copy_(zigzag(whole, 2, group))
    after = gpt(tokens, None, rows)
    assert torch.equal(after, gpt(tokens, None, rows.clone()))
    assert not torch.equal(after, before)


def test_a_refilled_mask_has_its_new_meaning_under_context_parallelism(ranks):
    ranks(2).run(refilled_by_broadcast)


def test_mask_edited_in_place_is_read_again(device):
    mask = causal_mask(4, device=device)
    assert attend(mask, AttnMaskType.arbitrary, device=device) == CAUSAL
    mask[0].zero_()
    assert attend(mask, AttnMaskType.arbitrary, device=device) == FULL
    mask.copy_(document_mask(device))
    assert attend(mask, device=device) == DOCUMENTS


def test_verdict_is_not_shared_by_views_or_by_a_reused_address():
    both = torch.cat([causal_mask(4), document_mask()])
    assert attend(both[:1]) == CAUSAL
    assert attend(both[1:]) == DOCUMENTS

    memory = causal_mask(4).numpy()
    assert attend(torch.from_numpy(memory)) == CAUSAL
    memory[:] = document_mask().numpy()
    assert attend(torch.from_numpy(memory)) == DOCUMENTS


@torch.inference_mode()
def test_inference_mask_has_no_version_but_edits_are_caught():
    mask = causal_mask(4)
    assert attend(mask, AttnMaskType.arbitrary) == attend(mask, AttnMaskType.arbitrary) == CAUSAL
    mask.copy_(document_mask())
    assert attend(mask) == DOCUMENTS


def random_qkv(device, sequence=33):
    return [torch.randn(sequence, 2, 2, 64, dtype=torch.bfloat16, device=device) for _ in range(3)]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_mask_outside_a_block_costs_no_host_sync(mode):
    with mode():
        attention, qkv, mask = make_attention(), random_qkv("cuda"), causal_mask(33, device="cuda")
        expected = attention(*qkv, mask)
        torch.cuda.set_sync_debug_mode("error")
        try:
            actual = attention(*qkv, mask)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(actual, expected)


@pytest.mark.gpu
def test_a_blocks_layers_share_one_host_sync():
    with megatron_models.megatron_running("cuda"):
        config = make_config(torch.bfloat16, **MODELS["full_recompute"], num_layers=4)
        block, mask = make_model(gpt_spec, config, "cuda").decoder, causal_mask(33, device="cuda")
        x = torch.randn(33, 2, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            block(x, mask).sum().backward()
            torch.cuda.synchronize()
    assert sum("Memcpy DtoH" in event.name for event in profile.events()) == 1


@pytest.mark.gpu
def test_cuda_graph_replays_with_another_mask():
    attention, qkv, mask = make_attention(), random_qkv("cuda"), causal_mask(33, device="cuda")
    attention(*qkv, mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention(*qkv, mask)
    qkv[2].normal_()
    mask[..., 20:, :20] = True
    graph.replay()
    assert torch.equal(out, attention(*qkv, mask))


def test_compiles_as_one_graph_that_honours_any_mask(device, fresh_compiler):
    attention, norm = make_attention(), TurboNorm(make_config(**RMS), 64).to(device)

    def layer(query, key, value, mask, mask_type=AttnMaskType.causal):
        return attention(norm(query), key, value, mask, attn_mask_type=mask_type)

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for sequence in (33, 4):
        qkv = [tensor.requires_grad_() for tensor in random_qkv(device, sequence)]
        results = []
        for function in (compiled, layer):
            out = function(*qkv, causal_mask(sequence, device=device))
            results.append((out, *torch.autograd.grad(out, qkv, qkv[2].detach().flatten(2))))
        for actual, expected in zip(*results, strict=True):
            assert relative_error(actual, expected) < 1e-2

    for arguments in ([document_mask(device)], [causal_mask(4, device=device), AttnMaskType.arbitrary]):
        assert relative_error(compiled(*qkv, *arguments), layer(*qkv, *arguments)) < 1e-2
