"""Megatron's MLA layer, with RoPE on Turbofan's kernel, and the right gradients under tensor parallelism.

Megatron's is written for sequence parallelism, and for down projections that every rank holds whole.
Otherwise it loses the other ranks' share of the rotary key's gradient. Without sequence parallelism it also
sums the q norm's gradient over ranks that each have all of it.
"""

from types import FunctionType
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor

from .._compat import look_up
from .._compat.megatron import AVERAGED_GRADIENT
from .._compat.megatron_engine import JOINED_PROJECTION
from ._rope import apply_latent_rope
from ._scattered import sharded_stack


class LatentAttention(MLASelfAttention):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.is_split():
            return
        if hasattr(self, "linear_kv_down_proj"):  # A hook, because Megatron checks its class by identity.
            self.linear_kv_down_proj.register_forward_hook(self._after_kv_down_proj)
        if not self.config.sequence_parallel and self.config.q_lora_rank is not None:
            AVERAGED_GRADIENT.require()
            for weight in self.q_layernorm.parameters():
                setattr(weight, AVERAGED_GRADIENT.names[0], True)

    def is_split(self) -> bool:
        return bool(self.config.tensor_model_parallel_size > 1)

    def _after_kv_down_proj(self, _: object, __: object, outputs: tuple[Tensor, object]) -> object:
        return self._as_if_whole(outputs[0]), outputs[1]

    def _as_if_whole(self, kv: Tensor) -> Tensor:
        """What an unsplit projection should return: the latent and the rotary key, for this rank's tokens."""
        config, group = self.config, self.linear_proj.tp_group
        widths = [config.kv_lora_rank, config.qk_pos_emb_head_dim]
        if kv.shape[-1] != sum(widths):
            kv = tensor_parallel.gather_from_tensor_model_parallel_region(kv, group=group)
            if config.sequence_parallel:
                kv = tensor_parallel.scatter_to_sequence_parallel_region(kv, group=group)
        if config.sequence_parallel:  # Megatron gathers the rotary key again, and that sums its gradient.
            return kv
        latent, rotary_key = torch.split(kv, widths, -1)
        # Flat, because 0.16 sums only a contiguous gradient.
        shared = tensor_parallel.copy_to_tensor_model_parallel_region(rotary_key.flatten(), group=group)
        return torch.cat([latent, shared.view(rotary_key.shape)], -1)

    def get_query_key_value_tensors(self, *args: Any, **kwargs: Any) -> Any:
        """Inductor fuses Megatron's own RoPE with the copies around it."""
        stock = MLASelfAttention.get_query_key_value_tensors
        return (stock if torch.compiler.is_compiling() else _with_our_rope(stock))(self, *args, **kwargs)


JoinedAttention: Any = look_up(f"{MLASelfAttention.__module__}:FusedMLASelfAttention", MLASelfAttention)


class JoinedLatentAttention(LatentAttention, JoinedAttention):  # type: ignore[misc]
    """For `mla_down_proj_fusion`: the input's norm and both down projections are one layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        JOINED_PROJECTION.require()
        super().__init__(*args, **kwargs)
        self.register_load_state_dict_pre_hook(_join_extra_states)

    @JOINED_PROJECTION.override
    def _project_down(self, x: Tensor) -> tuple[Tensor, Tensor]:
        q, kv = JOINED_PROJECTION.of(super())(x)
        return q, self._as_if_whole(kv) if self.is_split() else kv

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Optimizers find a parameter's entry by its identity, and Megatron's has one for each projection."""
        state: dict[str, Any] = super().sharded_state_dict(prefix, *args, **kwargs)
        parts = [state.pop(f"{prefix}linear_{part}_down_proj.weight") for part in ("q", "kv")]
        name = "linear_qkv_down_proj.weight"
        return state | {prefix + name: sharded_stack(self.get_parameter(name), parts, prefix, name)}


def _join_extra_states(_: object, state: dict[str, Any], prefix: str, *__: object) -> None:
    """A distributed checkpoint has the layer's for each of the two projections."""
    for part in ("q", "kv"):
        if (name := f"{prefix}linear_{part}_down_proj._extra_state") in state:
            state[f"{prefix}linear_qkv_down_proj._extra_state"] = state.pop(name)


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
