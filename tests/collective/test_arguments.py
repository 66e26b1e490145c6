"""The modules' collective fusions, groups that are given by their ranks, and refusals."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

import turbofan
from tests.collective.cases import Gather, Reduce, each_kind
from tests.support.ranks import subgroup
from turbofan.nn import FusedRMSNorm, GemmaRMSNorm, RMSNorm

PAIRS = (0, 2), (1, 3)


def with_weight(kind, weight, eps):
    norm = kind(len(weight), eps)
    del norm.weight
    norm.weight = weight  # a plain attribute, so that the gradient is the caller's tensor's
    return norm


def through_modules(case, wrap=lambda method: method):
    """Stands in for `case.call`, with tokenspeed's arguments in its order."""

    def reduce(group, x, weight, residual=None, add_in=None, block_quant_fp8=False):
        norm = with_weight(GemmaRMSNorm if case.zero_centered else RMSNorm, weight, 1e-2)
        head = (group.index(dist.get_rank()), group, x, residual, block_quant_fp8)
        if case.kind == "scatter":
            y, residual, scale = wrap(norm.forward_with_reducescatter_fusion)(*head, add_in)
            return {"y": y, "residual": residual, "scale": scale}
        results = wrap(norm.forward_with_allreduce_fusion)(*head, case.kind != "all", 8, True, case.extra)
        return dict(zip(("y", "residual", "scale", "partial_y"), results, strict=True))

    def gather(group, qkv, weight_q, weight_kv, block_quant_fp8=False):
        norms = FusedRMSNorm(with_weight(RMSNorm, weight_q, 1e-1), with_weight(RMSNorm, weight_kv, 1e-6))
        head = (group.index(dist.get_rank()), group, qkv, case.tokens)
        results = wrap(norms.forward_with_allgather_fusion)(*head, block_quant_fp8, True)
        return dict(zip(("gathered", "q", "kv", "scale"), results, strict=True))

    return gather if isinstance(case, Gather) else reduce


def modules_in_pairs(cases):
    subgroup(*PAIRS)
    rank, pair = dist.get_rank() // 2, PAIRS[dist.get_rank() % 2]
    return [case.run(pair, rank, 2, "cpu", through_modules(case)) for case in cases]


def test_modules_in_groups_that_are_given_by_their_ranks(ranks):
    cases = each_kind(5) + [Reduce(kind, 3, zero_centered=True) for kind in ("all", "scatter")]
    cases += [Reduce(kind, 3, residual_dtype=None) for kind in ("all", "scatter")]
    by_rank = ranks(4).run(modules_in_pairs, cases)
    for pair in PAIRS:
        for case, *results in zip(cases, *(by_rank[rank] for rank in pair), strict=True):
            case.check(results)


def compiled_module(case, device):
    torch.compiler.reset()

    def wrap(method):
        return torch.compile(method, fullgraph=True, dynamic=True, backend="aot_eager")

    return case.run((0, 1), dist.get_rank(), 2, device, through_modules(case, wrap))


def test_a_module_compiles_with_a_tuple_of_ranks(ranks, device):
    case = Reduce("scatter", 7, zero_centered=True)
    case.check(ranks(2, device).run(compiled_module, case, device))


def refusals_in_a_group():
    group, rank = dist.group.WORLD, dist.get_rank()
    x, weight, before = torch.ones(4, 8), torch.ones(8), group._get_sequence_number_for_group()
    with pytest.raises(ValueError, match=r"residual has shape \[4, 8\]; it must have \[2, 8\], this rank's"):
        turbofan.reducescatter_residual_rmsnorm(x, x, weight, group)
    with pytest.raises(ValueError, match=r"residual has shape \[4, 8\]; it must have \[2, 8\]"):
        turbofan.allreduce_residual_rmsnorm(x, x, weight, group, residual_reduce_scattered=True)
    with pytest.raises(ValueError, match=r"add_in has shape \[4, 8\]; it must have \[2, 8\]"):
        turbofan.reducescatter_residual_rmsnorm(x, x[:2], weight, group, add_in=x)
    with pytest.raises(ValueError, match=r"qkv has shape \[4, 8\]; .* share of total_num_tokens"):
        turbofan.allgather_dual_rmsnorm(x, 4, weight[:2], weight[:2], group)
    with pytest.raises(ValueError, match="eps is -1"):
        turbofan.allreduce_residual_rmsnorm(x, x, weight, group, -1)
    with pytest.raises(ValueError, match=f"rank is {1 - rank}; it must be {rank}"):
        RMSNorm(8).forward_with_allreduce_fusion(1 - rank, group, x, x)
    with pytest.raises(ValueError, match=f"the call is for rank {1 - rank} of 2, but this process is rank"):
        torch.ops.turbofan.allreduce_residual_rmsnorm(x, x, weight, group.group_name, 1 - rank, 2)
    with pytest.raises(ValueError, match=r"group is \(0, 1, 2\), but rank \d is in no process group"):
        turbofan.allreduce_residual_rmsnorm(x, x, weight, (0, 1, 2))
    with pytest.raises(RuntimeError, match="peer memory needs GPUs"):
        turbofan.enable_peer_memory(group, 1 << 20)
    assert group._get_sequence_number_for_group() == before


def test_refusals_come_before_any_exchange(ranks):
    ranks(2).run(refusals_in_a_group)


X, WEIGHT, ALONE = torch.ones(4, 8), torch.ones(8), (0,)
allreduce, gather = turbofan.allreduce_residual_rmsnorm, turbofan.allgather_dual_rmsnorm


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (allreduce, (X[None], X[None], WEIGHT, ALONE), ValueError, "x has shape .* two dimensions"),
        (allreduce, (X.double(), X, WEIGHT, ALONE), TypeError, "x is torch.float64"),
        (allreduce, (None, X, WEIGHT, ALONE), TypeError, "x is None"),
        (allreduce, (X, X.half(), WEIGHT, ALONE), TypeError, "residual is torch.float16"),
        (allreduce, (X, X.to("meta"), WEIGHT, ALONE), ValueError, "residual is on meta"),
        (allreduce, (X, X, WEIGHT[:7], ALONE), ValueError, r"weight has shape \[7\]"),
        (allreduce, (X, X, WEIGHT, None), TypeError, "group is None"),
        (allreduce, (X, X, WEIGHT, "tp"), TypeError, "group is 'tp'"),
        (allreduce, (X, X, WEIGHT, ()), ValueError, r"group is \(\)"),
        (allreduce, (X, X, WEIGHT, ALONE, float("nan")), ValueError, "eps is nan"),
        (gather, (X, 4, WEIGHT, WEIGHT[:1], ALONE), ValueError, "at least the 9 columns"),
        (gather, (X, 4, X, WEIGHT[:1], ALONE), ValueError, "weight_q has shape .* one dimension"),
        (gather, (X, 4, None, WEIGHT[:1], ALONE), ValueError, "weight_q and q_size are both None"),
        (partial(gather, kv_size=-1), (X, 4, WEIGHT, None, ALONE), ValueError, "kv_size is -1"),
        (partial(gather, q_size=2), (X, 4, WEIGHT[:1], WEIGHT[:1], ALONE), ValueError, "weight_q has shape"),
        (gather, (X, -1, WEIGHT[:1], WEIGHT[:1], ALONE), ValueError, "total_num_tokens is -1"),
        (gather, (X, torch.tensor(4), WEIGHT, WEIGHT, ALONE), TypeError, "total_num_tokens is a tensor"),
        (gather, (X, 4, WEIGHT[:1], WEIGHT[:1], ALONE, 0.0, -1.0), ValueError, "eps_kv is -1"),
        (turbofan.enable_peer_memory, (ALONE, 0), ValueError, "max_bytes is 0"),
        (turbofan.enable_peer_memory, (ALONE, 1e6), TypeError, "max_bytes"),
    ],
)
def test_refusals(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)


def test_modules_without_weights_know_their_widths():
    norms = FusedRMSNorm(RMSNorm(2, elementwise_affine=False), RMSNorm(4, elementwise_affine=False))
    _, q, kv, _ = norms.forward_with_allgather_fusion(0, ALONE, 3 * X, 4)
    torch.testing.assert_close([q, kv], [X[:, :2], X[:, :4]])


def test_a_timeout_must_be_positive():
    with pytest.raises(ValueError, match="timeout is 0"):
        turbofan.enable_peer_memory(ALONE, 1 << 20, timeout=0)
