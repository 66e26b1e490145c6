"""A layer of experts split over ranks, each with its own tokens, against the stock layer with all of them."""

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("megatron.core")

from tests.megatron.models import engine_spec, installed, megatron_on_group, regroup, stock_spec
from tests.megatron.moe import (
    SHARED,
    HostReads,
    assert_near,
    both_passes,
    gradients_as_in,
    gradients_of,
    load_from,
    make_layer,
    megatrons_dispatches,
    needs_own_layer,
    tokens_and_gradient,
)
from tests.megatron.test_engine import selective

pytestmark = needs_own_layer

EP, TP = {"expert_model_parallel_size": 2}, {"tensor_model_parallel_size": 2}
ETP, WHOLE = {"expert_tensor_parallel_size": 2}, {"expert_tensor_parallel_size": 1}
DISPATCHERS = pytest.mark.parametrize("dispatcher", ["alltoall", "allgather"])


def split_layer(device, dispatcher, sizes, settings=None, only_split=None, *, starves=False, hooks=False):
    """Returns whether this rank took Megatron's steps, and how often it read a tensor."""
    settings, only_split, rank, ranks = (
        settings or {},
        only_split or {},
        dist.get_rank(),
        dist.get_world_size(),
    )
    x, dy = tokens_and_gradient(device)
    with megatron_on_group(device), installed():
        whole = make_layer(stock_spec, device, **settings)
        if starves:  # the last rank's experts
            x[..., 0], whole.router.weight.data[4:, 0] = 1, -64
        expected = {name: t.chunk(ranks)[rank] for name, t in both_passes(whole, x, dy).items()}
        expected |= gradients_of(whole)

        regroup(**sizes)
        only_split = only_split | {"moe_token_dispatcher_type": dispatcher, "moe_permute_fusion": True}
        only_split |= {"sequence_parallel": "tensor_model_parallel_size" in sizes}
        split = load_from(whole, make_layer(engine_spec, device, **settings | sizes | only_split))
        if hooks and rank == 0:
            split.router.register_forward_hook(lambda *_: None)
        with megatrons_dispatches() as dispatches, HostReads() as reads:
            actual = both_passes(split, x.chunk(ranks)[rank], dy.chunk(ranks)[rank])
        gradients = gradients_as_in(whole, split)
        for gradient in gradients.values():
            dist.all_reduce(gradient)
    allowed = 0.2 if "fp8" in only_split else 0.02 if "dtype" in only_split else 2e-5
    assert_near(actual | gradients, expected, allowed)
    assert starves == (not expected["experts.local_experts.7.linear_fc2.weight"].any())
    return dispatches.called, reads.calls.total()


@DISPATCHERS
@pytest.mark.parametrize(
    ("sizes", "settings", "only_split"),
    [
        pytest.param(EP, SHARED, {}, id="expert"),
        pytest.param(
            EP, {"add_bias_linear": True, "moe_grouped_gemm": False}, {}, id="expert, biases, lists"
        ),
        pytest.param(EP, {"gated_linear_unit": False}, {}, id="expert, not gated"),
        pytest.param(EP, {"moe_router_topk": 6}, {"dtype": torch.bfloat16}, id="expert, bf16"),
        pytest.param(EP, {}, {"fp8": "e4m3", "fp8_recipe": "blockwise"}, id="expert, FP8"),
        pytest.param(ETP, {}, {}, id="expert-tensor"),
        pytest.param(TP, SHARED, {}, id="sequence, expert-tensor"),
        pytest.param(TP | EP | WHOLE, SHARED, {}, id="sequence, expert"),
    ],
)
def test_two_ranks_match_one(ranks, device, dispatcher, sizes, settings, only_split):
    results = ranks(2, device).run(split_layer, device, dispatcher, sizes, settings, only_split)
    assert results == [(False, int(dispatcher == "alltoall"))] * 2


@DISPATCHERS
def test_a_recomputed_layer_matches(ranks, device, dispatcher):
    overlap = {"moe_shared_expert_overlap": dispatcher == "alltoall"}
    ranks(2, device).run(split_layer, device, dispatcher, TP | EP | WHOLE, SHARED, selective("moe") | overlap)


@DISPATCHERS
@pytest.mark.parametrize("only_split", [{}, {"fp8": "e4m3", "fp8_recipe": "tensorwise"}], ids=["fp32", "FP8"])
def test_a_rank_may_get_no_tokens(ranks, device, dispatcher, only_split):
    ranks(2, device).run(split_layer, device, dispatcher, EP, {}, only_split, starves=True)


@DISPATCHERS
@pytest.mark.parametrize("sizes", [EP, TP], ids=["expert", "expert-tensor"])
def test_one_rank_may_take_megatrons_steps_alone(ranks, device, dispatcher, sizes):
    results = ranks(2, device).run(split_layer, device, dispatcher, sizes, SHARED, hooks=True)
    assert [takes_them for takes_them, _ in results] == [True, False]


@pytest.mark.parametrize(
    ("dispatcher", "sizes", "waits"),
    [
        ("alltoall", EP | TP, 1),
        ("allgather", EP | TP, 0),
        pytest.param("allgather", {"expert_model_parallel_size": 4}, 1, id="counting saves memory"),
    ],
)
def test_four_ranks_match_one(ranks, dispatcher, sizes, waits):
    assert ranks(4).run(split_layer, "cpu", dispatcher, sizes) == [(False, waits)] * 4
