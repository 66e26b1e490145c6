"""The two functions that `turbofan.hf.register` gives to transformers, called as a model calls them."""

import copy
import subprocess
import sys

import pytest
import torch
from transformers import masking_utils as masks
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import turbofan
from tests.hf.models import (
    TOKENS,
    assert_same,
    attention_calls,
    batch,
    build,
    logits_and_gradients,
    ours_and_eager,
)
from tests.softmax import reference as softmax_reference

BATCH, HEADS, DIM = 2, 2, 8
LABELS = torch.tensor([[0, 0, 0, 1, 1, 2, 2, 2, 2, 2, 3, 3], [0, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2]])
POSITIONS = torch.tensor([[0, 1, 2, 0, 1, 7, 8, 9, 10, 11, 0, 1], [0, 0, 1, 2, 3, 4, 5, 6, 3, 4, 5, 6]])


def attend(*args, module=None, **keywords):
    return ALL_ATTENTION_FUNCTIONS["turbofan"](module or torch.nn.Identity(), *args, **keywords)


def make_mask(sq, sk, **arguments):
    return masks.ALL_MASK_ATTENTION_FUNCTIONS["turbofan"](BATCH, sq, sk, **arguments)


def qkv(sq, sk, device):
    return [torch.randn(BATCH, HEADS, tokens, DIM, device=device) for tokens in (sq, sk, sk)]


def assert_sees(visible, tensors, result, bias=0.0):
    q, k, v = (t.double() for t in tensors)
    scores = q @ k.mT / DIM**0.5 + bias
    weights = softmax_reference.masked_softmax(scores, visible.expand_as(scores))[0]
    torch.testing.assert_close(result[0], (weights @ v).transpose(1, 2).float())
    return weights.float()


def mask_functions(device):
    """name: (the function, whether it can be served without a square mask)"""
    labels, causal = LABELS.to(device), masks.causal_mask_function
    positions, same_document = POSITIONS.to(device), masks.packed_sequence_mask_function(labels)

    def of_positions(function):
        return lambda b, h, q, k: function(b, h, positions[b, q], positions[b, k])

    def in_documents(function):
        return masks.and_masks(of_positions(function), same_document)

    return {
        "causal": (causal, True),
        "everything": (masks.bidirectional_mask_function, True),
        "window": (masks.sliding_window_causal_mask_function(3), True),
        "window of one": (masks.sliding_window_causal_mask_function(1), True),
        "two windows": (masks.and_masks(*map(masks.sliding_window_causal_mask_function, (2, 4))), True),
        "two-sided window": (masks.sliding_window_bidirectional_mask_function(2), True),
        "window with no right side": (masks.sliding_window_overlay(3), True),
        "look ahead": (lambda b, h, q, k: k <= q - -2, True),
        "one-sided difference": (lambda b, h, q, k: q - k <= 2, True),
        "documents": (masks.and_masks(causal, same_document), True),
        "documents, by positions": (in_documents(masks.bidirectional_mask_function), True),
        "window of positions": (in_documents(masks.sliding_window_causal_mask_function(3)), True),
        "positions both ways": (in_documents(masks.sliding_window_bidirectional_mask_function(2)), True),
        "positions without documents": (of_positions(causal), False),
        "a position against an index": (
            masks.and_masks(lambda b, h, q, k: k <= positions[b, q], same_document),
            False,
        ),
        "documents of positions": (of_positions(same_document), False),
        "chunks": (masks.chunked_causal_mask_function(4, torch.tensor([0, 2], device=device)), False),
        "blocks": (masks.or_masks(causal, masks.blockwise_overlay(labels - 1)), False),
        "strictly causal": (lambda b, h, q, k: k <= q - 1, False),
        "anticausal": (lambda b, h, q, k: q <= k, False),
        "not the diagonal": (masks.and_masks(causal, lambda b, h, q, k: q != k), False),
        "the diagonal": (lambda b, h, q, k: q == k, False),
        "late queries": (lambda b, h, q, k: (q - 3 >= 0) & (k >= 0), False),
        "other documents": (lambda b, h, q, k: labels[b, q] != labels[b, k], False),
        "two tables": (lambda b, h, q, k: labels[b, q] == (labels - 1)[b, k], False),
    }


@pytest.mark.parametrize("name", mask_functions("cpu"))
def test_each_mask_function_is_served_exactly(name, device):
    function, is_compact = mask_functions(device)[name]
    real = torch.tensor([[1] * 12, [0, 0, 1, 1, 0, 1, 1, 1, 1, 1, 0, 0]], dtype=torch.bool, device=device)
    geometries = [
        (12, 12, 0, 0),
        (3, 12, 9, 0),  # a dynamic cache
        (3, 7, 9, 5),  # a sliding one
        (4, 12, 3, 0),  # a static one
        (1, 12, torch.tensor(6, device=device), 0),
        (12, 5, 0, 0),  # cross attention
    ]
    for sq, sk, q_offset, kv_offset in geometries:
        for padding in (None, real, real[:, :8], real[:1].expand(2, -1)[:, :7]):
            arguments = {"q_offset": q_offset, "kv_offset": kv_offset, "mask_function": function}
            arguments |= {"attention_mask": padding, "device": device}
            visible = masks.sdpa_mask(BATCH, sq, sk, allow_is_causal_skip=False, **arguments)
            tensors = qkv(sq, sk, device)
            with attention_calls() as calls:
                assert_sees(visible, tensors, attend(*tensors, make_mask(sq, sk, **arguments)))
            if sq == sk and padding is None:
                assert ("mask" not in calls[0]) == is_compact


def test_a_callers_documents_need_not_be_runs(device):
    function = masks.packed_sequence_mask_function(LABELS.to(device) % 2)
    arguments = {"mask_function": function, "use_vmap": True, "device": device}
    tensors = qkv(12, 12, device)
    visible = masks.sdpa_mask(BATCH, 12, 12, allow_is_causal_skip=False, **arguments)
    assert_sees(visible, tensors, attend(*tensors, make_mask(12, 12, **arguments)))


@pytest.mark.parametrize("form", ["bool", "additive"])
def test_a_callers_square_mask_with_a_position_bias(form, device):
    tensors, visible = qkv(5, 7, device), torch.rand(BATCH, 1, 5, 7, device=device) < 0.6
    bias = torch.randn(1, HEADS, 5, 7, device=device)
    mask = visible if form == "bool" else torch.where(visible, 0, torch.finfo(torch.float32).min)
    assert_sees(visible, tensors, attend(*tensors, mask, is_causal=True, position_bias=bias), bias)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("source", ["module", "keyword"])
def test_without_a_mask_the_keywords_decide(source, is_causal, device):
    tensors, module = qkv(6, 6, device), torch.nn.Identity()
    module.is_causal = is_causal if source == "module" else not is_causal
    result = attend(
        *tensors, None, module=module, is_causal=is_causal if source == "keyword" else None, sliding_window=3
    )
    behind = torch.arange(6, device=device)[:, None] - torch.arange(6, device=device)
    assert_sees((behind < 3) & (behind >= (0 if is_causal else -2)), tensors, result)


@pytest.mark.parametrize("other", ["padding", "position_bias", "output_attentions"])
def test_documents_with_what_varlen_calls_lack(other, device):
    tensors, labels = qkv(12, 12, device), LABELS.to(device)
    offsets = torch.tensor([0, 3, 5, 10, 12, 13, 20, 24])
    real = torch.arange(12, device=device).expand(BATCH, -1) < (9 if other == "padding" else 12)
    bias = torch.randn(1, HEADS, 12, 12, device=device) if other == "position_bias" else None
    result = attend(
        *(*tensors, make_mask(12, 12, attention_mask=real, device=device)),
        cu_seq_lens_q=offsets,
        cu_seq_lens_k=offsets,
        position_bias=bias,
        output_attentions=other == "output_attentions",
    )
    visible = (labels[:, :, None] == labels[:, None, :]).tril() & real[:, None]
    weights = assert_sees(visible[:, None], tensors, result, 0.0 if bias is None else bias)
    if other == "output_attentions":
        torch.testing.assert_close(result[1], weights)


def test_documents_without_a_host_sync(device, monkeypatch):
    """As under CUDA graph capture."""
    monkeypatch.setattr("turbofan.hf._packing.can_wait_for", lambda tensor: False)
    tensors, labels = qkv(12, 12, device), LABELS.to(device)
    result = attend(*tensors, make_mask(12, 12, device=device), seq_idx=labels)
    assert_sees((labels[:, :, None] == labels[:, None, :]).tril()[:, None], tensors, result)


def test_only_a_return_to_the_least_position_starts_a_document(device):
    tensors = qkv(6, 6, device)
    positions = torch.tensor([[2, 3, 9, 9, 2, 3], [7, 8, 0, 1, 0, 0]], device=device)
    labels = torch.tensor([[0, 0, 0, 0, 1, 1], [0, 0, 1, 1, 2, 3]], device=device)
    mask = make_mask(6, 6, device=device)
    result = attend(*tensors, mask, position_ids=positions)
    assert_sees((labels[:, :, None] == labels[:, None, :]).tril()[:, None], tensors, result)
    result = attend(*tensors, mask, position_ids=torch.arange(6, device=device)[None])
    assert_sees(softmax_reference.causal_mask(6, 6, device), tensors, result)


def test_model_code_sees_eager_attentions_mask(device):
    real = torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]], dtype=torch.bool, device=device)
    arguments = {"attention_mask": real, "dtype": torch.bfloat16, "device": device}
    expected = masks.eager_mask(BATCH, 4, 4, **arguments)
    for use in (
        lambda m: 1 + m,
        lambda m: torch.ones(4, device=device) + m,
        lambda m: m[:, 0, 1:],
        lambda m: m == 0,
        lambda m: m.repeat(1, 2, 1, 1),
        lambda m: m.to(torch.float32),
        lambda m: torch.cat([m, m], dim=-1),
        lambda m: torch.tensor([*m.shape, m.size(-1), m.dim(), m.ndim]),
    ):
        torch.testing.assert_close(use(make_mask(4, 4, **arguments)), use(expected), rtol=0, atol=0)


def test_an_edit_of_the_mask_counts(device):
    tensors, mask = qkv(4, 4, device), make_mask(4, 4, device=device)
    mask[:, :, 0, 3] = 0
    visible = softmax_reference.causal_mask(4, 4, device)
    visible[0, 3] = True
    assert_sees(visible, tensors, attend(*tensors, mask))


def test_moving_or_copying_the_mask_builds_nothing():
    mask = make_mask(4, 4)
    assert mask.to("cpu", non_blocking=True) is mask
    assert mask.to("meta").device.type == "meta"
    assert mask.to("meta").built is copy.copy(mask).built is mask.built is None


@torch.no_grad()
def test_output_attentions(device):
    inputs = batch("none", device) | {"output_attentions": True}
    ours, eager = (model(**inputs).attentions for model in ours_and_eager("gemma2", device))
    assert len(ours) == 2
    torch.testing.assert_close(ours, eager, rtol=0, atol=1e-5)


def test_dropout_is_applied_and_survives_checkpointing(device):
    model, inputs = build("llama", "turbofan", attention_dropout=0.5).to(device), batch("left", device)

    def run(seed):
        torch.manual_seed(seed)
        return logits_and_gradients(model, inputs | {"use_cache": False})

    first = run(1)
    assert not torch.allclose(first["logits"], run(2)["logits"], atol=0.1)
    model.gradient_checkpointing_enable()
    assert_same(run(1), first)


def test_deterministic_is_passed_on():
    with attention_calls() as calls:
        attend(*qkv(2, 2, "cpu"), None, deterministic=True)
    assert calls == [{"deterministic"}]


def test_autocast_with_fp32_weights(device):
    ours, eager = ours_and_eager("qwen3", device)
    inputs = batch("right", device)
    exact = eager(**inputs).logits
    with torch.autocast(device, torch.bfloat16):
        actual, unfused = ours(**inputs).logits, eager(**inputs).logits
    assert actual.dtype == unfused.dtype
    assert (actual - exact).norm() <= 2 * (unfused - exact).norm()


def test_a_loaded_model_can_switch():
    model, inputs = build("gpt_oss", "eager"), batch("right", "cpu")
    expected = logits_and_gradients(model, inputs)
    model.set_attn_implementation("turbofan")
    with attention_calls() as calls:
        assert_same(logits_and_gradients(model, inputs), expected)
    assert len(calls) == 2


def test_an_unknown_keyword_is_refused_until_it_is_listed():
    model, inputs = build("llama", "turbofan"), batch("none", "cpu")
    assert model(**inputs, indices=None).logits.shape[1] == TOKENS
    with pytest.raises(NotImplementedError, match=r"LlamaAttention passes 'task'.*ignore=\['task'\]"):
        model(**inputs, task=3)
    try:
        turbofan.hf.register(ignore=["task"])
        assert torch.equal(model(**inputs, task=3).logits, model(**inputs).logits)
    finally:
        turbofan.hf.register()
    with pytest.raises(TypeError, match="ignore is the string 'task'"):
        turbofan.hf.register(ignore="task")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: attend(*t, make_mask(4, 5, q_offset=1)), ValueError, "4 queries and 5 keys.*4 and 4"),
        (lambda t: attend(*t, make_mask(1, 4, q_offset=3)), ValueError, "1 queries and 4 keys.*4 and 4"),
        (lambda t: attend(*t, {"full_attention": None}), TypeError, "attention_mask is a dict"),
        (lambda t: attend(*t, torch.ones(2, 1, 4, 4, dtype=torch.long)), TypeError, "bias is torch.int64"),
        (lambda t: attend(*t, None, cu_seq_lens_q=torch.tensor([0, 8])), ValueError, "each needs the other"),
        (lambda t: attend(*t, None, seq_idx=torch.zeros(2, 3)), ValueError, r"seq_idx has shape \[2, 3\]"),
        (lambda t: make_mask(4, 4, attention_mask=torch.ones(2, 4, 4)), ValueError, "2 or 4 dimensions"),
        (lambda t: make_mask(4, 4, stride=2), TypeError, "stride"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(qkv(4, 4, "cpu"))


def test_without_transformers_the_error_names_the_extra():
    code = "import sys, turbofan; sys.modules['transformers'] = None; turbofan.hf.register()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install "turbofan[transformers]"' in result.stderr
