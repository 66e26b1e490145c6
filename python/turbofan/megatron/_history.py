"""The delayed recipe's amaxes, from a Megatron config and in a distributed checkpoint."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig

from ..ops._linear.amax_history import AmaxHistory


class ShardedAmaxHistory(AmaxHistory):
    """Goes ahead of Megatron's linear layers, which ignore `_extra_state` and save it as None."""

    is_expert: bool
    tp_group: dist.ProcessGroup | None

    def _start_from_config(self, config: TransformerConfig, is_delayed: bool) -> None:
        self.most_recent: bool = getattr(config, "fp8_amax_compute_algo", "most_recent") == "most_recent"
        self.margin: int = getattr(config, "fp8_margin", 0)
        if is_delayed:
            device = torch.cuda.current_device() if self.weight is None else self.weight.device
            self._start_history(getattr(config, "fp8_amax_history_len", 1), device)

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: tuple[tuple[int, int, int], ...] = (),
        metadata: dict[str, Any] | None = None,
    ) -> Any:
        """The format keeps one rank's extra state, so the ranks first agree on their largest amaxes."""
        if self.amax_history is not None and not self.amax_history.is_meta:
            replicas = (
                parallel_state.get_expert_data_parallel_group(check_initialized=False)
                if self.is_expert
                else (metadata or {}).get("dp_cp_group")
            )
            for group in (self.tp_group, replicas):
                if group is not None and group.size() > 1:
                    dist.all_reduce(self.amax_history, dist.ReduceOp.MAX, group)
        return super().sharded_state_dict(prefix, sharded_offsets, metadata)  # type: ignore[misc]
