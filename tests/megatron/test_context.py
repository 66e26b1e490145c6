"""The attention module on two context-parallel ranks, against the same module on whole sequences."""

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("megatron.core")

from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.enums import AttnMaskType

from tests.megatron.models import (
    causal_mask,
    make_attention,
    make_config,
    megatron_on_group,
    relative_error,
    zigzag,
)

LENGTH, BATCH, HEADS, SIZE = 48, 2, 4, 64


def shard(whole, dim=0):
    return zigzag(whole, dim, dist.group.WORLD)


def modules(mask_type=AttnMaskType.causal, layout="zigzag", arguments=None, **settings):
    """For whole sequences, and for their shards."""
    split = make_config(context_parallel_size=2, **settings)
    split.attention_cp_layout = layout
    return [
        make_attention(config, mask_type, **arguments or {}) for config in (make_config(**settings), split)
    ]


def random_qkv(device, *leading):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    return [torch.randn(*leading, heads, SIZE).to(device, dtype) for heads in (HEADS, 2, 2)]


def assert_shards_agree(whole, split, inputs, cuts, tolerance=None):
    """`cuts` has the function that gives this rank's part of each input. The output's is the first's."""

    def results(function, inputs, cut):
        inputs = [t.detach().requires_grad_() for t in inputs]
        out = function(*inputs)
        return [out, *torch.autograd.grad(out, inputs, cut(dy))]

    dy = torch.randn(inputs[0].shape).flatten(-2).to(inputs[0])
    expected = results(whole, inputs, lambda t: t)
    actual = results(split, [cut(t) for cut, t in zip(cuts, inputs, strict=True)], cuts[0])
    for found, wanted, cut in zip(actual, expected, [cuts[0], *cuts], strict=True):
        assert relative_error(found, cut(wanted)) < (
            tolerance or (2e-5 if dy.dtype == torch.float32 else 2e-2)
        )


def dense_case(device, mask_type, window, given, layout):
    def cut(whole, dim=0):
        return shard(whole, dim) if layout == "zigzag" else whole.chunk(2, dim)[dist.get_rank()]

    position = torch.arange(LENGTH)
    mask = {
        "random": (torch.rand(BATCH, 1, LENGTH, LENGTH) < 0.5) & (position != position[:, None]),
        "padding": position >= torch.tensor([25, 40]).view(BATCH, 1, 1, 1),
        "causal": causal_mask(LENGTH),
    }.get(given)
    mask = own_mask = None if mask is None else mask.to(device)
    if given in ("random", "causal"):
        own_mask = cut(mask, 2)
    inputs, cuts = random_qkv(device, LENGTH, BATCH), [cut] * 3
    if given == "bias":
        inputs.append(torch.randn(1, HEADS, LENGTH, LENGTH).to(inputs[0]))
        cuts.append(lambda bias: cut(bias, 2))

    with megatron_on_group(device, context_parallel_size=2):
        whole, split = modules(mask_type, layout, window_size=window, softmax_type="off-by-one")
        assert_shards_agree(
            lambda q, k, v, bias=None: whole(q, k, v, mask, attention_bias=bias),
            lambda q, k, v, bias=None: split(q, k, v, own_mask, attention_bias=bias),
            inputs,
            cuts,
        )


@pytest.mark.parametrize(
    ("mask_type", "window", "given", "layout"),
    [
        (AttnMaskType.causal, (9, 0), None, "zigzag"),
        (AttnMaskType.causal, None, None, "contiguous"),
        (AttnMaskType.no_mask, None, None, "zigzag"),
        (AttnMaskType.arbitrary, None, "causal", "zigzag"),
        (AttnMaskType.arbitrary, None, "random", "zigzag"),
        (AttnMaskType.arbitrary, (9, 15), "random", "zigzag"),
        (AttnMaskType.causal, (9, 0), "random", "contiguous"),
        (AttnMaskType.padding, (30, -1), "padding", "zigzag"),
        (AttnMaskType.causal, None, "bias", "zigzag"),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_masks_windows_and_bias_use_positions_in_the_whole_sequence(
    ranks, device, mask_type, window, given, layout
):
    ranks(2, device).run(dense_case, device, mask_type, window, given, layout)


@megatron_on_group(context_parallel_size=2)
def loaders_mask_beside_contiguous_tokens():
    from megatron.core.context_parallel import utils

    def cut(whole):
        return whole.chunk(2)[dist.get_rank()]

    def as_megatron_cuts(mask):
        batch = {"attention_mask": mask}
        return utils._get_batch_on_this_cp_rank_contiguous(batch, dist.group.WORLD)["attention_mask"]

    (whole, split), qkv = modules(layout="contiguous"), random_qkv("cpu", LENGTH, BATCH)
    mask = causal_mask(LENGTH)
    assert_shards_agree(
        lambda *t: whole(*t, mask), lambda *t: split(*t, as_megatron_cuts(mask)), qkv, [cut] * 3
    )
    with (
        pytest.raises(NotImplementedError, match="inference mode with attention_cp_layout"),
        torch.inference_mode(),
    ):
        split(*map(cut, qkv), as_megatron_cuts(mask))
    mask[..., 20:, :20] = True
    with pytest.raises(NotImplementedError, match="document mask with attention_cp_layout='contiguous'"):
        split(*map(cut, qkv), as_megatron_cuts(mask))


@pytest.mark.skipif(not hasattr(make_config(), "attention_cp_layout"), reason="this Megatron has only zigzag")
def test_the_data_loaders_mask_keeps_zigzag_rows_in_the_contiguous_layout(ranks):
    ranks(2).run(loaders_mask_beside_contiguous_tokens)


def packed_case(device, comm_type, fp8, named_by_batch):
    real, padded = (
        torch.tensor(offsets, dtype=torch.int32, device=device) for offsets in ([0, 9, 38], [0, 12, 44])
    )

    def params(**more):
        return PackedSeqParams("thd", real, real, padded, padded, **more)

    def cut(whole):
        return torch.cat([shard(document) for document in whole.split([12, 32])])

    with megatron_on_group(device, context_parallel_size=2):
        whole, split = modules(arguments={"cp_comm_type": comm_type, "fp8": fp8})
        of_whole, of_split = params(), params()
        if named_by_batch:
            # Each module is told the opposite of what it was built for.
            whole, split = split, whole
            of_whole.local_cp_size, of_split.local_cp_size, of_split.cp_group = 1, 2, dist.group.WORLD
        assert_shards_agree(
            lambda *qkv: whole(*qkv, None, packed_seq_params=of_whole),
            lambda *qkv: split(*qkv, None, packed_seq_params=of_split),
            [t.bfloat16() if fp8 else t for t in random_qkv(device, 44)],
            [cut] * 3,
            tolerance=0.15 if fp8 else None,
        )


@pytest.mark.parametrize(
    ("comm_type", "fp8", "named_by_batch"),
    [("p2p", False, False), ("a2a", False, False), ("p2p", True, False), ("p2p", False, True)],
    ids=["ring", "ulysses", "fp8", "dynamic"],
)
def test_packed_sequences_are_split_one_by_one(ranks, device, comm_type, fp8, named_by_batch):
    ranks(2, device).run(packed_case, device, comm_type, fp8, named_by_batch)


@megatron_on_group(context_parallel_size=2)
def fp8_case():
    (whole, split), (_, unquantised) = (modules(arguments={"fp8": fp8}) for fp8 in (True, False))
    qkv = [t.bfloat16() for t in random_qkv("cpu", LENGTH, BATCH)]
    assert_shards_agree(lambda *t: whole(*t, None), lambda *t: split(*t, None), qkv, [shard] * 3, 0.15)
    assert not torch.equal(*(module(*map(shard, qkv), None) for module in (split, unquantised)))


def test_fp8_attention_stays_in_fp8(ranks):
    ranks(2).run(fp8_case)


@megatron_on_group(context_parallel_size=2)
def kept_weights(has_mask):
    """With equal scores and the identity for values, the output is the weights after dropout."""
    _, split = modules(AttnMaskType.no_mask, attention_dropout=0.5)
    value = shard(torch.eye(LENGTH).view(LENGTH, 1, 1, LENGTH))
    mask = torch.arange(LENGTH) == 0 if has_mask else None
    return split(torch.zeros_like(value), torch.zeros_like(value), value, mask)[:, 0, 1:] > 0


@pytest.mark.parametrize("has_mask", [False, True])
def test_every_query_on_every_rank_drops_its_own_keys(ranks, has_mask):
    kept = torch.cat(ranks(2).run(kept_weights, has_mask))
    assert len(kept.unique(dim=0)) == LENGTH
    assert kept.float().mean().item() == pytest.approx(0.5, abs=0.05)


@megatron_on_group(context_parallel_size=2)
def compiled_case(has_mask):
    whole, split = modules()
    mask = causal_mask(LENGTH) | (torch.arange(LENGTH) == 7) if has_mask else None
    torch.compiler.reset()
    split.compile(fullgraph=True, backend="aot_eager")
    with torch.compiler.set_stance("default"):
        assert_shards_agree(
            lambda *qkv: whole(*qkv, mask),
            lambda *qkv: split(*qkv, shard(mask, 2) if has_mask else None),
            random_qkv("cpu", LENGTH, BATCH),
            [shard] * 3,
        )


@pytest.mark.parametrize("has_mask", [False, True])
def test_compiles_as_one_graph(ranks, has_mask):
    ranks(2).run(compiled_case, has_mask)


@megatron_on_group(context_parallel_size=2)
def refusals():
    _, split = modules()
    q, k, v = random_qkv("cpu", LENGTH // 2, BATCH)
    with pytest.raises(ValueError, match=r"attention_mask of shape \(1, 1, 24, 24\) must broadcast"):
        split(q, k, v, causal_mask(LENGTH // 2))
    with pytest.raises(ValueError, match=r"attention_bias of shape \(24, 24\) must broadcast"):
        split(q, k, v, None, attention_bias=torch.zeros(24, 24))
    with pytest.raises(NotImplementedError, match="context parallelism with 2 queries and 24 keys"):
        split(q[:2], k, v, None)
    with pytest.raises(ValueError, match="zigzag needs an even number"):
        split(q[:3], k[:3], v[:3], causal_mask(3, 6))
    with pytest.raises(ValueError, match="hierarchical_context_parallel_sizes"):
        modules(arguments={"cp_comm_type": "a2a+p2p"})


def test_what_does_not_fit_the_shards_is_refused(ranks):
    ranks(2).run(refusals)
