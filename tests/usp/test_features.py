"""Attention over many ranks in the hard cases for compilers, and what it refuses."""

import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch._inductor.utils import clear_caches
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import turbofan
from tests.attention import reference as attention_reference
from tests.attention.cases import FP32, Maker, expected_of, on_gpu
from tests.support.ranks import collectives_of
from tests.support.watcher import Watcher
from tests.usp.cases import Grid, attend, own_problem, with_same_sequences

FEW_GRIDS = [Grid(1, 2, "zigzag"), Grid(2, 1), Grid(2, 2, "zigzag")]
few_grids = pytest.mark.parametrize("grid", FEW_GRIDS, ids=str)


def counting_exchanges(grid, function, shard):
    """The results, and how many collectives they took."""
    groups = [group for name, group in grid.arguments().items() if name != "layout"]
    before = sum(map(collectives_of, groups))
    results = attention_reference.results(function, **shard)
    return results, sum(map(collectives_of, groups)) - before


def compiled_shards(grid, problems, backend, dynamic=True):
    """All but the first problem must find the graph there. No exchange is dropped or repeated."""
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic, backend=backend)
    results = []
    for problem in problems:
        shard = own_problem(grid, problem)
        with torch.compiler.set_stance("fail_on_recompile" if results else "default"):
            found, exchanges = counting_exchanges(grid, compiled, shard)
        assert exchanges == counting_exchanges(grid, attend, shard)[1]
        assert exchanges > 0 or shard["q"].numel() == 0
        results.append(found)
    return results


def check_compiled(ranks, grid, problems, case=compiled_shards, *arguments):
    by_rank = ranks(grid.size, problems[0]["q"].device.type).run(case, grid, problems, *arguments)
    for problem, results in zip(problems, zip(*by_rank, strict=True), strict=True):
        expected_of(problem).assert_met_by(grid.join(problem, results))


@pytest.mark.parametrize("grid", [Grid(1, 4), Grid(1, 2, "zigzag")], ids=str)
def test_packs_compile_with_a_rank_that_has_no_tokens(ranks, make, grid):
    problems = []
    for rooms, lengths in [([16] * 5, [2, 1, 0, 0, 0]), ([24, 8, 56], [3, 0, 0])]:
        same = dict.fromkeys(["seqlens_q", "seqlens_k"], make.ints(lengths))
        problem = make.packed(rooms, rooms, 4, 2, 32, words="causal+alibi", return_lse=False, **same)
        problems.append(with_same_sequences(problem))
    check_compiled(ranks, grid, problems, compiled_shards, "aot_eager")


def with_a_shared_cache(grid, problems, folder):
    """No rank may load another's graph, and in the second round each must find its own.

    Shapes are static, since Dynamo's names for symbolic sizes, which are part of the key, can vary.
    """
    no_probing = torch._inductor.config.patch({"cpp.vec_isa_ok": True})
    with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(folder)), no_probing:
        for is_warm in (False, True):
            clear_caches()
            counters.clear()
            results = [compiled_shards(grid, [problem], "inductor", dynamic=False)[0] for problem in problems]
            hits, misses = (counters["inductor"][f"fxgraph_cache_{kind}"] for kind in ("hit", "miss"))
            assert (hits > 0, misses > 0) == (is_warm, not is_warm), counters
    clear_caches()
    return results


def test_inductor_with_a_warm_cache_and_empty_shards(ranks, make, tmp_path):
    grid = Grid(2, 2, "zigzag") if make.device == "cpu" else Grid(1, 2, "zigzag")
    problems = [make.dense(3, s, s, 4, 2, 16, words="causal+alibi+sink") for s in (40, 0)]
    check_compiled(ranks, grid, problems, with_a_shared_cache, tmp_path)


def checkpointed(q, **others):
    """torch restores the generators only of devices that its positional tensors are on."""
    return checkpoint(lambda q: attend(q=q, **others), q, use_reentrant=False)


def checkpointed_in_a_graph(grid, problems):
    torch.compiler.reset()
    compiled = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")
    return [attention_reference.results(compiled, **own_problem(grid, problem)) for problem in problems]


def test_checkpointing_compiles(ranks, make):
    problem = make.dense(2, 40, 40, 4, 2, 16, words="causal")
    check_compiled(ranks, Grid(1, 2, "zigzag"), [problem], checkpointed_in_a_graph)


def opcheck_helpers(grid, problem):
    with Watcher() as watcher:
        attention_reference.results(attend, **own_problem(grid, problem))
    assert [call[0].name() for call in watcher.turbofan_calls] == ["turbofan::_usp_fwd", "turbofan::_usp_bwd"]
    for helper, *arguments in watcher.turbofan_calls:
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        assert set(torch.library.opcheck(helper, args, kwargs).values()) == {"SUCCESS"}


@pytest.mark.parametrize("grid", FEW_GRIDS[:2], ids=str)
def test_opcheck(ranks, make, grid):
    problem = make.dense(2, 12, 12, 4, 1, 16, words="causal+sink+dlse+dropout")
    ranks(grid.size, make.device).run(opcheck_helpers, grid, problem)


def refusals(device):
    """Only the first rank calls, so any exchange would hang."""
    if dist.get_rank() > 0:
        return
    world, make = dist.group.WORLD, Maker(device, torch.bfloat16)
    q, odd = make.normal(1, 4, 4, 8), make.normal(1, 5, 3, 8)
    dense = {"q": q, "k": q, "v": q, "ulysses_group": world}
    ring = {"ulysses_group": None, "ring_group": world}
    packed = dict.fromkeys("qkv", q[0]) | {"max_seqlen_q": 8, "max_seqlen_k": 8}

    def offsets(*values):
        return packed | dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], make.ints(values))

    cases = [
        ({"ulysses_group": None}, ValueError, "both None in a job of 2 ranks"),
        ({"ring_group": world}, ValueError, "the same group"),
        ({"ring_group": (0, 1)}, TypeError, "ring_group is a tuple"),
        ({"layout": "striped"}, ValueError, "layout is 'striped'"),
        ({"qkv_format": "thd"}, ValueError, "qkv_format is 'thd'"),
        ({"bias": make.normal(8, 8)}, ValueError, "bias is given"),
        ({"bias": 30.0}, TypeError, "softcap"),
        ({"return_attn_probs": True}, ValueError, "return_attn_probs is True"),
        (dict.fromkeys("qkv", odd), ValueError, "q has 3 heads; that must be a multiple of the 2 ranks"),
        (dict.fromkeys("qkv", odd) | ring | {"layout": "zigzag"}, ValueError, "q has 5 rows on each rank"),
        ({"v": q[:, :3]}, ValueError, "v has shape"),
        ({"k": q.half()}, TypeError, "k is torch.float16"),
        ({"sink": make.normal(2)}, ValueError, "one logit for each head"),
        ({"alibi_slopes": make.normal(2, dtype=FP32)}, ValueError, "alibi_slopes has shape"),
        ({"window_size": (-2, 0)}, ValueError, "window_size"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        ({"softmax_scale": 3e38}, ValueError, "softmax_scale"),
        (ring | {"backend": "cudnn"}, NotImplementedError, "cannot run a ring"),
        ({"backend": "cudnn", "softcap": 1.0}, NotImplementedError, "does not support softcap"),
        ({"fp8": True, "fp8_config": turbofan.Float8QuantConfig()}, ValueError, "fp8_config.granularity"),
    ]
    if device == "cpu":
        cases += [
            (offsets(0, 9), ValueError, "cu_seqlens_q[1] is 9; it must be from 0 to the 8 rows"),
            (offsets(0, 6, 8) | {"layout": "zigzag"}, ValueError, "cu_seqlens_q[1] is 6; layout 'zigzag'"),
            ({"seqlens_k": make.ints([9])}, ValueError, "seqlens_k[0] is 9"),
        ]
    for changes, error, words in cases:
        with pytest.raises(error, match=re.escape(words)):
            attend(**dense | changes)
    with pytest.raises(ValueError, match="the call is for rank 1 of 2"):
        torch.ops.turbofan.flash_attn_usp_func(q, q, q, world.group_name, 1, 2, "", 0, 1, "contiguous")


def test_what_a_rank_can_see_raises_before_any_exchange(ranks, device):
    ranks(2, device).run(refusals, device, timeout=60)


def debugging(grid, device):
    make, is_odd_one = Maker(device, torch.bfloat16), dist.get_rank() == 0
    q, groups = make.normal(1, 4, 4, 8), grid.arguments()
    messages = []

    def message_of(function, *args, **kwargs):
        with pytest.raises(ValueError, match=r"must be the same on all|needs a multiple") as raised:
            function(*args, **kwargs)
        messages.append(str(raised.value).partition("\n")[0])

    with mock.patch.dict(os.environ, TURBOFAN_DEBUG="1"):
        message_of(turbofan.flash_attn_usp_func, *[make.normal(1, 4 + is_odd_one, 4, 8)] * 3, **groups)
        message_of(turbofan.flash_attn_usp_func, q, q, q, causal=is_odd_one, **groups)
        k = q.clone().requires_grad_(is_odd_one)
        message_of(turbofan.flash_attn_usp_func(q.clone().requires_grad_(), k, q, **groups).sum().backward)
        packing = [make.ints([0, 3])] * 2 + [3, 3]
        message_of(
            turbofan.flash_attn_varlen_usp_func, *[q[0]] * 3, *packing, **groups | {"layout": "zigzag"}
        )
        checked = turbofan.flash_attn_usp_func(q, q, q, **groups)
    assert torch.equal(checked, turbofan.flash_attn_usp_func(q, q, q, **groups))
    return messages


@few_grids
def test_debugging_gives_every_rank_the_same_error(ranks, device, grid):
    first, *others = ranks(grid.size, device).run(debugging, grid, device, timeout=60)
    assert all(messages == first for messages in others)
    rest = grid.size - 1
    starts = [
        f"q's sequence length is {[5] + [4] * rest}",
        f"causal is {[1] + [0] * rest}",
        f"k.requires_grad is {[1] + [0] * rest}",
        "cu_seqlens_q[1] is 3",
    ]
    assert [message[: len(start)] for message, start in zip(first, starts, strict=True)] == starts


def with_offsets(grid, problem, offsets):
    bad = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], offsets)
    return attention_reference.results(attend, **own_problem(grid, problem) | bad)["out"].cpu().shape


@on_gpu
@pytest.mark.parametrize("offsets", [[0, 7, 30], [20, 4, 32], [-9, 16, 2**31 - 1]], ids=str)
def test_a_gpu_stays_within_the_tensors_whatever_the_offsets(ranks, make, offsets):
    problem = make.packed([16, 16], [16, 16], 2, 2, 64, words="causal")
    for grid in (Grid(1, 2), Grid(1, 2, "zigzag"), Grid(2, 1, "zigzag")):
        assert ranks(2, "cuda").run(with_offsets, grid, problem, make.ints(offsets)) == [(16, 2, 64)] * 2
