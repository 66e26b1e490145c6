"""Brings tokens to their experts and back, over our permutation kernels.

The two exchanges send what Megatron's dispatchers send, in the same order and dtypes. So a rank may run
Megatron's forward, say for a hook of its own, while the others run ours.
"""

import functools
from typing import Any

import torch
from megatron.core.tensor_parallel import (
    all_to_all,
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from megatron.core.transformer.moe.token_dispatcher import (
    MoEAllGatherTokenDispatcher,
    MoEAlltoAllTokenDispatcher,
)
from torch import Tensor

from .._compat import Function
from .._compat.megatron_layer import FUSED_PERMUTATIONS
from ..ops._permute import Order, experts_of_rows, permute, routes_of_map, unpermute
from ._experts import TurboExperts
from ._plain import know

DISPATCHERS = (MoEAllGatherTokenDispatcher, MoEAlltoAllTokenDispatcher)
for _kind in DISPATCHERS:
    know(
        _kind,
        *("wrap_layer_input", "dispatch_preprocess", "preprocess", "token_dispatch", "dispatch_postprocess"),
        *("combine_preprocess", "token_combine", "combine_postprocess", "finalize_layer_output"),
    )

# The all-gather makes room for every route that could be local, while that is at most so many times the mean.
_MOST_ROOM = 2


def run_local_experts(
    module: TurboExperts, x: Tensor, experts: Tensor, weights: Tensor, count: int | None = None
) -> Tensor:
    """Each token's weighted sum over its local experts. `count`, the number of those routes, saves memory."""
    if count is None and module.takes_routes():
        return module.forward_routes(x, experts, weights)
    x, probs, sizes, order = permute(x, experts, weights, module.num_local_experts, count)
    return unpermute(module(x, sizes, probs)[0], order)


def through_all_gather(
    dispatcher: MoEAllGatherTokenDispatcher,
    module: TurboExperts,
    x: Tensor,
    routing_map: Tensor,
    probs: Tensor,
) -> Tensor:
    """Every rank gets every token. The host waits once, if that spares much memory, and else not at all."""
    config, group, held = dispatcher.config, dispatcher.tp_ep_group, module.num_local_experts
    routing_map, probs, x = [
        gather_from_sequence_parallel_region(mine, group=group) for mine in (routing_map, probs, x)
    ]
    routing_map, probs = [every.narrow(1, dispatcher.ep_rank * held, held) for every in (routing_map, probs)]
    top_k = min(config.moe_router_topk, held)
    weights, experts = routes_of_map(routing_map, probs, top_k)
    is_wasteful = dispatcher.ep_size * top_k > _MOST_ROOM * config.moe_router_topk
    count = int(routing_map.sum()) if is_wasteful and config.cuda_graph_impl != "full_iteration" else None
    y = run_local_experts(module, x, experts, weights, count)
    return reduce_scatter_to_sequence_parallel_region(y.to(probs.dtype), group).to(x.dtype)  # type: ignore[no-any-return]


def through_all_to_all(
    dispatcher: MoEAlltoAllTokenDispatcher, module: TurboExperts, x: Tensor, experts: Tensor, weights: Tensor
) -> Tensor:
    """Each route is a row, sent to its expert's rank. The host waits once, for the numbers of rows."""
    config, ranks, rank = dispatcher.config, dispatcher.ep_size, dispatcher.ep_rank
    x, probs, counts, order = permute(x, experts, weights, config.num_moe_experts)
    assert probs is not None
    probs = probs if config.moe_router_dtype else probs.to(x.dtype)
    counts = gather_from_sequence_parallel_region(counts.long(), group=dispatcher.tp_ep_group)
    # [tensor-parallel rank, sender, receiver, the receiver's expert]
    counts = counts.view(ranks, dispatcher.tp_size, ranks, -1).transpose(0, 1)
    sizes = counts.sum(3).tolist()
    sent = sizes[dispatcher.tp_rank][rank]
    received = [sender[rank] for sender in sizes[dispatcher.tp_rank]]
    shares = [sum(sender[rank] for sender in senders) for senders in sizes]

    x, probs = [all_to_all(dispatcher.ep_group, mine, received, sent) for mine in (x, probs)]
    if dispatcher.tp_size > 1:
        x, probs = [
            gather_from_sequence_parallel_region(mine, group=dispatcher.tp_group, output_split_sizes=shares)
            for mine in (x, probs)
        ]
    experts = experts_of_rows(counts[:, :, rank].flatten(0, 1), sum(shares))
    y = run_local_experts(module, x, experts, probs[:, None])
    if dispatcher.tp_size > 1:
        y = reduce_scatter_to_sequence_parallel_region(y.to(probs.dtype), dispatcher.tp_group, shares)
    return unpermute(all_to_all(dispatcher.ep_group, y.to(x.dtype), sent, received), order)


# ---- moe_permute_fusion, wherever Megatron's own dispatchers run


def _permute(
    tokens: Tensor,
    routing_map: Tensor,
    probs: Tensor | None = None,
    *,
    num_out_tokens: int | Tensor,
    tokens_per_expert: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, Tensor | None, Tensor, None, Tensor | None]:
    """A map may mark any number of experts. The order is one tensor, which Megatron's CUDA graphs pass on."""
    count = routing_map.shape[1]
    experts = torch.arange(count, dtype=torch.int32, device=tokens.device).where(routing_map.bool(), count)
    x, weights, order = _sorted(tokens, experts, probs, count, int(num_out_tokens))
    return x, weights, torch.cat([order.places.flatten(), order.tokens]), None, tokens_per_expert


def _unpermute(permuted: Tensor, both: Tensor, *, routing_map: Tensor, **_: object) -> Tensor:
    places, tokens = torch.split(both, [routing_map.numel(), len(permuted)])
    return unpermute(permuted, Order(places.view(routing_map.shape), tokens))


def _sort_chunks(
    x: Tensor, sizes: Tensor, chunks: Tensor, probs: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """`chunks` lists them in their new order."""
    places = chunks.argsort().repeat_interleave(sizes, output_size=len(x))
    return _sorted(x, places[:, None], None if probs is None else probs[:, None], len(chunks), len(x))[:2]


def _sorted(
    x: Tensor, keys: Tensor, probs: Tensor | None, key_count: int, row_count: int
) -> tuple[Tensor, Tensor | None, Order]:
    x, weights, _, order = permute(x, keys, None if probs is None else probs.float(), key_count, row_count)
    return x, None if probs is None or weights is None else weights.to(probs.dtype), order


def _ours_where_fused(stock: Function) -> Function:
    ours: dict[str, Function] = {
        "permute": _permute,
        "unpermute": _unpermute,
        "sort_chunks_by_idxs": _sort_chunks,
    }

    @functools.wraps(stock)
    def wrapper(*args: Any, fused: bool = False, **kwargs: Any) -> Any:
        return (ours[stock.__name__] if fused else stock)(*args, **kwargs)

    return wrapper


def install() -> None:
    if not FUSED_PERMUTATIONS.missing:
        FUSED_PERMUTATIONS.wrap(_ours_where_fused)
