"""Where the delayed recipe's amaxes live, and how they go into a checkpoint.

The operator reads and moves them: turbofan.h has the layout and the rules.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from torch import Tensor


class AmaxHistory(torch.nn.Module):
    """Goes ahead of one of Megatron's linear layers.

    The history is saved as the layer's `_extra_state`, which Megatron's own layers save as None and ignore.
    """

    amax_history: Tensor | None
    is_expert: bool
    tp_group: dist.ProcessGroup | None
    weight: torch.nn.Parameter | None

    def _start_history(self, config: TransformerConfig, is_delayed: bool) -> None:
        self.most_recent: bool = getattr(config, "fp8_amax_compute_algo", "most_recent") == "most_recent"
        self.margin: int = getattr(config, "fp8_margin", 0)
        history = None
        if is_delayed:
            device = torch.cuda.current_device() if self.weight is None else self.weight.device
            length = getattr(config, "fp8_amax_history_len", 1)
            history = torch.zeros(3, 1 + length, dtype=torch.float32, device=device)
        self.register_buffer("amax_history", history, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "AmaxHistory":
        """The history follows the layer to a device, but not to a dtype or to uninitialised memory."""
        before = self.amax_history
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if before is not None and self.amax_history is not None:
            device = self.amax_history.device
            self.amax_history = (
                torch.zeros_like(before, device=device) if before.is_meta else before.to(device)
            )
        return self

    def get_extra_state(self) -> Tensor | None:
        return None if self.amax_history is None else self.amax_history.to("cpu", copy=True)

    def set_extra_state(self, state: object) -> None:
        """Any other layer's state starts the history afresh, since it came with other weights."""
        if self.amax_history is None:
            return
        self.amax_history.zero_()
        if isinstance(state, Tensor) and state.dtype == torch.float32 and state.shape[:-1] == (3,):
            length = min(state.shape[1], self.amax_history.shape[1])
            self.amax_history[:, :length] = state[:, :length]

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: tuple[tuple[int, int, int], ...] = (),
        metadata: dict[str, Any] | None = None,
    ) -> Any:
        """The format keeps one rank's extra state, so the ranks first agree on their largest amaxes."""
        if self.amax_history is not None:
            replicas = (
                parallel_state.get_expert_data_parallel_group(check_initialized=False)
                if self.is_expert
                else (metadata or {}).get("dp_cp_group")
            )
            for group in (self.tp_group, replicas):
                if group is not None and group.size() > 1:
                    dist.all_reduce(self.amax_history, dist.ReduceOp.MAX, group)
        return super().sharded_state_dict(prefix, sharded_offsets, metadata)  # type: ignore[misc]
