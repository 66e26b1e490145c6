"""Megatron's MLA layer, with the right gradients under tensor parallelism.

Megatron's is written for Transformer Engine's down projections, which every rank holds whole. With its own,
split ones it loses the other ranks' share of the rotary key's gradient. Without sequence parallelism it also
sums the q norm's gradient over ranks that each have all of it.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor

from .._compat.megatron import AVERAGED_GRADIENT


class SplitLatentAttention(MLASelfAttention):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A hook, because Megatron checks the projection's class by identity.
        self.linear_kv_down_proj.register_forward_hook(_as_if_whole)
        if not self.config.sequence_parallel and self.config.q_lora_rank is not None:
            AVERAGED_GRADIENT.require()
            for weight in self.q_layernorm.parameters():
                setattr(weight, AVERAGED_GRADIENT.names[0], True)


def _as_if_whole(projection: Any, _: object, outputs: tuple[Tensor, object]) -> tuple[Tensor, object]:
    """What an unsplit projection would return: the latent and the rotary key, for this rank's tokens."""
    config, group = projection.config, projection.tp_group
    whole = tensor_parallel.gather_from_tensor_model_parallel_region(outputs[0], group=group)
    if config.sequence_parallel:
        # Megatron gathers the rotary key again, and that sums its gradient.
        return tensor_parallel.scatter_to_sequence_parallel_region(whole, group=group), outputs[1]
    latent, rotary_key = whole.split([config.kv_lora_rank, config.qk_pos_emb_head_dim], -1)
    # Flat, because 0.16 sums only a contiguous gradient.
    shared = tensor_parallel.copy_to_tensor_model_parallel_region(rotary_key.flatten(), group=group)
    return torch.cat([latent, shared.view(rotary_key.shape)], -1), outputs[1]
