"""Context parallelism: which tokens a rank holds, and how its queries reach the other ranks' keys.

USP does that wherever the options say who sees whom. It takes no mask and no bias, so with one of those
each rank gathers all keys instead, as `cp_comm_type="all_gather"` does in Transformer Engine.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.distributed import ProcessGroup

from ._settings import check_choice, refuse

# Megatron's command line spells it "allgather".
_COMM_TYPES = (None, "p2p", "all_gather", "allgather", "a2a", "a2a+p2p")


class ContextGroup:
    """The ranks that share each sequence."""

    def __init__(
        self,
        group: ProcessGroup,
        comm_type: str | None,
        layout: str,
        hierarchy: Sequence[ProcessGroup] | None = None,
    ) -> None:
        self.group, self.layout = group, layout
        self.rank: int = group.rank()
        self.size: int = group.size()
        ulysses, ring = (group, None) if comm_type == "a2a" else (None, group)
        if comm_type == "a2a+p2p":
            if hierarchy is None or len(hierarchy) != 2:
                raise ValueError(
                    "cp_comm_type is 'a2a+p2p'; it needs the two groups that initialize_model_parallel makes "
                    "from hierarchical_context_parallel_sizes, and takes no packed_seq_params.cp_group"
                )
            ulysses, ring = hierarchy
        self.usp_options: dict[str, Any] = {"ulysses_group": ulysses, "ring_group": ring, "layout": layout}

    def chunks(self, rank: int) -> tuple[int, ...]:
        """Which of a sequence's equal chunks `rank` holds, in its order."""
        return (rank, 2 * self.size - 1 - rank) if self.layout == "zigzag" else (rank,)

    def spans(self, tokens: int) -> list[tuple[int, int]]:
        """Where in the sequence this rank's `tokens` tokens are: the start and the end of each chunk."""
        chunks = self.chunks(self.rank)
        if tokens % len(chunks):
            raise ValueError(f"each context-parallel rank has {tokens} tokens; zigzag needs an even number")
        length = tokens // len(chunks)
        return [(chunk * length, (chunk + 1) * length) for chunk in chunks]

    def _gather(self, shard: Tensor) -> Tensor:
        """`[b, s / size, ...]` -> `[b, s, ...]` in the sequence's order. The backward reduce-scatters."""
        held = [chunk for rank in range(self.size) for chunk in self.chunks(rank)]
        by_rank = tensor_parallel.gather_from_sequence_parallel_region(
            shard.transpose(0, 1), group=self.group
        )
        parts = by_rank.chunk(len(held))
        return torch.cat([parts[held.index(chunk)] for chunk in range(len(held))]).transpose(0, 1)

    def attend_to_all_keys(
        self,
        attend: Callable[..., Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: bool,
        window_size: tuple[int, int],
        mask: Tensor | None,
        bias: Tensor | None,
        **options: Any,
    ) -> Tensor:
        """`attend` on each chunk of q. `mask` and `bias` have this rank's queries and all ranks' keys."""
        spans = self.spans(q.shape[1])
        k, v = self._gather(k), self._gather(v)
        left, right = window_size[0], 0 if causal else window_size[1]
        outputs = []
        for index, (start, end) in enumerate(spans):
            rows = slice(index * (end - start), (index + 1) * (end - start))
            # The kernels align the last query with the last key, which is `beyond` tokens after it.
            keys = k.shape[1] if right < 0 else min(end + right, k.shape[1])
            beyond = keys - end
            if options["dropout_p"] > 0:
                # Context-parallel ranks are seeded alike.
                seeds = torch.randint(2**62, (q.shape[0], q.shape[2]), device=q.device)
                options["dropout_seed"] = seeds + self.rank
            out = attend(
                q[:, rows],
                k[:, :keys],
                v[:, :keys],
                window_size=(-1 if left < 0 else left + beyond, -1 if right < 0 else right - beyond),
                mask=_part(mask, rows, keys),
                bias=_part(bias, rows, keys),
                **options,
            )
            outputs.append(out.transpose(0, 1))
        return torch.cat(outputs).transpose(0, 1)


def _part(scores: Tensor | None, rows: slice, keys: int) -> Tensor | None:
    if scores is None:
        return None
    scores = torch.atleast_2d(scores)  # type: ignore[no-untyped-call]
    return scores[..., rows if scores.shape[-2] > 1 else slice(None), :keys]


def _layout(config: TransformerConfig) -> str:
    layout: str = getattr(config, "attention_cp_layout", "zigzag")
    check_choice("attention_cp_layout", layout, ("zigzag", "contiguous"))
    return layout


def group_of_layer(
    config: TransformerConfig, comm_type: str | None, groups: ProcessGroupCollection | None
) -> ContextGroup | None:
    """None without context parallelism."""
    check_choice("cp_comm_type", comm_type, _COMM_TYPES)
    group, hierarchy = getattr(groups, "cp", None), getattr(groups, "hcp", None)
    if group is None and config.context_parallel_size > 1:
        group = parallel_state.get_context_parallel_group(check_initialized=False)
    size = 1 if group is None else group.size()
    # Megatron's rotary embedding takes the number of ranks from the config, and this rank from the group.
    if size != config.context_parallel_size:
        remedy = f"set context_parallel_size={size}, which is the size of the context-parallel group"
        refuse("TurboLocalAttention", "context_parallel_size", config.context_parallel_size, remedy)
    if group is None or size == 1:
        return None
    if hierarchy is None:
        hierarchy = parallel_state.get_hierarchical_context_parallel_groups(check_initialized=False)
    return ContextGroup(group, comm_type, _layout(config), hierarchy)


def group_of_call(
    config: TransformerConfig, comm_type: str | None, usual: ContextGroup | None, params: PackedSeqParams
) -> ContextGroup | None:
    """Under dynamic context parallelism, each packed microbatch names its own ranks."""
    group, size = getattr(params, "cp_group", None), getattr(params, "local_cp_size", None)
    if group is None and size == 1:
        return None
    if group is None or (usual is not None and group is usual.group):
        chosen = usual
    else:
        chosen = ContextGroup(group, comm_type, _layout(config)) if group.size() > 1 else None
    ranks = 1 if chosen is None else chosen.size
    if size not in (None, ranks):
        raise ValueError(f"packed_seq_params.local_cp_size is {size}; it must be its group's size, {ranks}")
    return chosen
