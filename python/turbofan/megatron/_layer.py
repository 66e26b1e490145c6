"""Megatron's transformer layer, with a forward of its own for training.

A plain dense layer is four calls: norm and QKV; split, q and k norms and RoPE; attention; and the rest, with
both residual adds. A layer of a HybridModel has only the attention or only the MLP, whose last product adds
the residual. Where other code could tell that a module was not called, that module is called, and the others
are fused as far as they can be. Megatron's forward takes whatever this one does not know.
"""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.core.utils import make_viewless_tensor
from torch import Tensor

from .._compat.megatron import LAYER_HALVES
from ._chain import Glu, Norm, layer_tail, mlp, norm_linear, project
from ._mask import Mask
from ._mlp import glu_of
from ._moe import GRAPHS_OF_OUR_FORWARDS, FusedMoELayer
from ._norm import TurboNorm
from ._norm_linear import are_fusable, norm_before
from ._plain import is_plain, is_training_call, is_unpatched, know
from ._self_attention import FusedSelfAttention

Branch = tuple[Tensor, Tensor | None]  # a sublayer's output, and the bias that it has not added

# Under these Megatron schedules or offloads the parts of a layer one by one.
_SPLITTING_SETTINGS = (
    "overlap_moe_expert_parallel_comm",
    "cpu_offloading",
    "fine_grained_activation_offloading",
    "inference_fuse_tp_communication",
)


def runs_whole(config: TransformerConfig) -> bool:
    return (
        config.cuda_graph_impl in GRAPHS_OF_OUR_FORWARDS
        and not any(getattr(config, setting, False) for setting in _SPLITTING_SETTINGS)
        and getattr(config, "mlp_chunks_for_training", 1) == 1
        and not LAYER_HALVES.missing
    )


def _is_left_out(norm: Any, module: Any, add: Any) -> bool:
    """Of one half of a layer."""
    return is_plain(add, IdentityFuncOp) and is_plain(norm, IdentityOp) and is_plain(module, IdentityOp)


class FusedResidualLayer(TransformerLayer):  # type: ignore[misc]
    def __init__(self, *args: Any, chain: "Chain | None" = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._runs_whole = runs_whole(self.config)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._knows_the_call(args, kwargs):
            return super().forward(*args, **kwargs)
        y = self._forward_whole(*args, **kwargs)
        return make_viewless_tensor(y, requires_grad=y.requires_grad, keep_graph=True), None

    def _knows_the_call(self, args: tuple[object, ...], kwargs: dict[str, Any]) -> bool:
        return (
            self._runs_whole
            and is_training_call(args, kwargs)
            and (not self.is_moe_layer or self._routes_pack_as_it_is(kwargs.get("packed_seq_params")))
            and not (self.recompute_input_layernorm or self.recompute_pre_mlp_layernorm)
            and self._knows_the_halves()
            and is_unpatched(self, FusedResidualLayer)
            and is_plain(self.pre_cross_attn_layernorm, IdentityOp)
            and is_plain(self.cross_attention, IdentityOp)
            and is_plain(self.cross_attn_bda, IdentityFuncOp)
            and not getattr(self.input_layernorm, "returns_residual", False)
            and not getattr(self.pre_mlp_layernorm, "returns_residual", False)
        )

    def _knows_the_halves(self) -> bool:
        attends = self.self_attn_bda is get_bias_dropout_add
        if self.mlp_bda is not get_bias_dropout_add:
            return attends and _is_left_out(self.pre_mlp_layernorm, self.mlp, self.mlp_bda)
        return not self.recompute_mlp and (
            attends or _is_left_out(self.input_layernorm, self.self_attention, self.self_attn_bda)
        )

    def _routes_pack_as_it_is(self, pack: PackedSeqParams | None) -> bool:
        """Megatron first reshapes one that was a batch."""
        return pack is None or (isinstance(self.mlp, FusedMoELayer) and pack.tokens_per_sample is None)

    def _forward_whole(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        *,
        padding_mask: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        attention, residual = self.self_attention, hidden_states
        options = {
            name: others.get(name) for name in ("rotary_pos_emb", "attention_bias", "packed_seq_params")
        }
        pack = options["packed_seq_params"]
        if self.self_attn_bda is not get_bias_dropout_add:
            return self._mlp_alone(hidden_states, padding_mask, pack)
        has_mlp = self.mlp_bda is get_bias_dropout_add
        if is_plain(attention, FusedSelfAttention) and attention.can_attend(options["rotary_pos_emb"]):
            mixed_qkv, residual = self._qkv_and_residual(hidden_states)
            context = attention.attend(mixed_qkv, attention_mask, **options)
            if (y := self._fused_tail(context, residual, has_mlp)) is not None:
                return y
            branch = attention.linear_proj(context)
        else:
            branch = attention(self.input_layernorm(hidden_states), attention_mask=attention_mask, **options)
        if not has_mlp:
            return self._add(branch, self._as_stream(residual))
        normed, residual = self._add_and_norm(branch, self._as_stream(residual))
        return self._add(self._call_mlp(normed, padding_mask, pack), residual)

    def _mlp_alone(self, x: Tensor, padding_mask: Tensor | None, pack: PackedSeqParams | None) -> Tensor:
        if not self._drops() and (parts := self._mlp_for_chain(x)) is not None:
            norm, fc1, glu, fc2 = parts
            return mlp(self._as_stream(x), fc1, glu, fc2, norm=norm, residual=True)
        return self._add(self._call_mlp(self.pre_mlp_layernorm(x), padding_mask, pack), self._as_stream(x))

    def _call_mlp(self, normed: Tensor, padding_mask: Tensor | None, pack: PackedSeqParams | None) -> Branch:
        options = {"packed_seq_params": pack} if isinstance(self.mlp, FusedMoELayer) else {}
        return self.mlp(normed, padding_mask=padding_mask, **options)  # type: ignore[no-any-return]

    def _qkv_and_residual(self, x: Tensor) -> tuple[Tensor, Tensor]:
        slot, linear = self.input_layernorm, self.self_attention.linear_qkv
        if are_fusable(linear) and (norm := norm_before(slot, linear, x)) is not None:
            return norm_linear(x, norm, linear)
        return linear(slot(x))[0], x

    def _fused_tail(self, context: Tensor, residual: Tensor, has_mlp: bool) -> Tensor | None:
        """All that follows the attention, if that can be one call."""
        proj = self.self_attention.linear_proj
        parts = self._mlp_for_chain(residual) if has_mlp else None
        if self._drops() or (has_mlp and parts is None) or not are_fusable(proj):
            return None
        stream = self._as_stream(residual)
        return project(context, proj, stream) if parts is None else layer_tail(context, proj, stream, *parts)

    def _mlp_for_chain(self, x: Tensor) -> tuple[Norm, Any, Glu, Any] | None:
        """The MLP's norm, first layer, activation and second layer, if a chain can take them."""
        if not is_plain(self.mlp, MLP) or (glu := glu_of(self.mlp)) is None:
            return None
        fc1, fc2 = self.mlp.linear_fc1, self.mlp.linear_fc2
        if not are_fusable(fc1, fc2) or (norm := norm_before(self.pre_mlp_layernorm, fc1, x)) is None:
            return None
        return norm, fc1, glu, fc2

    def _add_and_norm(self, branch: Branch, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The MLP's input and the new residual, from one kernel if that saves one."""
        norm, (x, bias) = self.pre_mlp_layernorm, branch
        is_bare = bias is None and not self._drops()
        if not (
            # With this setting, Megatron has the add in one kernel with the bias and the dropout.
            (is_bare or not self.config.bias_dropout_fusion)
            and is_plain(norm, TurboNorm)
            and norm.is_whole(x)
            and x.shape == residual.shape
            and residual.dtype == (torch.float32 if norm.fp32_residual else x.dtype)
        ):
            total = self._add(branch, residual)
            return norm(total), total
        if not is_bare:
            x = x.to(residual.dtype)
            x = torch.nn.functional.dropout(
                x if bias is None else x + bias, self.hidden_dropout, self.training
            )
        return norm(x, _residual=residual)  # type: ignore[no-any-return]

    def _add(self, branch: Branch, residual: Tensor) -> Tensor:
        """`residual + dropout(x + bias)`. A bare add gains nothing from Megatron's compiled function."""
        is_compiled = self.config.bias_dropout_fusion and (branch[1] is not None or self._drops())
        add = get_bias_dropout_add(self.training, is_compiled)
        return add(branch, residual, self.hidden_dropout)  # type: ignore[no-any-return]

    def _drops(self) -> bool:
        return bool(self.training and self.hidden_dropout > 0)

    def _as_stream(self, residual: Tensor) -> Tensor:
        return residual.float() if self.config.fp32_residual_connection else residual


know(IdentityFuncOp)
know(FusedResidualLayer, *LAYER_HALVES.names)


# ---- Named by the specs that 0.1.0 pickled, which also give each layer a `chain`


class Chain:
    """Is ignored."""


class FinalNorm:
    def __new__(cls, *, chain: Chain, build: Callable[..., Any], **options: Any) -> Any:
        return build(**options)
