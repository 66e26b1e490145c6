"""Megatron's MLA layer, with RoPE on Turbofan's kernel, and the right gradients under tensor parallelism.

Megatron's is written for Transformer Engine's down projections, which every rank holds whole. With its own,
split ones it loses the other ranks' share of the rotary key's gradient. Without sequence parallelism it also
sums the q norm's gradient over ranks that each have all of it.
"""

from types import FunctionType
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor

from .._compat.megatron import AVERAGED_GRADIENT
from ._rope import apply_latent_rope


class LatentAttention(MLASelfAttention):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.is_split():
            return
        # A hook, because Megatron checks the projection's class by identity.
        self.linear_kv_down_proj.register_forward_hook(_as_if_whole)
        if not self.config.sequence_parallel and self.config.q_lora_rank is not None:
            AVERAGED_GRADIENT.require()
            for weight in self.q_layernorm.parameters():
                setattr(weight, AVERAGED_GRADIENT.names[0], True)

    def is_split(self) -> bool:
        return bool(self.config.tensor_model_parallel_size > 1)

    def get_query_key_value_tensors(self, *args: Any, **kwargs: Any) -> Any:
        """Inductor fuses Megatron's own RoPE with the copies around it."""
        stock = MLASelfAttention.get_query_key_value_tensors
        return (stock if torch.compiler.is_compiling() else _with_our_rope(stock))(self, *args, **kwargs)


class SplitLatentAttention(LatentAttention):
    """The name in specs that version 0.1.0 pickled."""

    def is_split(self) -> bool:
        return True


def _with_our_rope(method: Any) -> Any:
    """A spec has no slot for RoPE, and a patch would reach other models. So this is a copy of the method, in
    whose view of its module one name differs. It is made for each call, and so sees every later patch."""
    if method.__globals__.get("apply_rotary_pos_emb") is not rope_utils.apply_rotary_pos_emb:
        return method
    names = method.__globals__ | {"apply_rotary_pos_emb": apply_latent_rope}
    copy = FunctionType(method.__code__, names, method.__name__, method.__defaults__, method.__closure__)
    copy.__kwdefaults__ = method.__kwdefaults__
    return copy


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
