"""Megatron's core-attention slot, filled by `flash_attn_func`."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import is_layer_window_attention, make_sharded_tensors_for_checkpoint

from .. import ops
from .._compat.megatron import EXCHANGES
from ..ops._attention import _flash_attn_varlen_fp8_func
from ..ops._usp import _flash_attn_varlen_fp8_usp_func
from ._checkpoints import DropsEnginesState
from ._context_parallel import ContextGroup, group_of_call, group_of_layer
from ._flags import supported_by
from ._mask import Mask, check_broadcast, hide_later_keys, is_causal, read_mask, split_pair
from ._rng import advancing_as_te, mimics_te, model_parallel_generator
from ._settings import refuse, require_quantizing_provider, require_settings, stays_in_bf16

_NAME = "TurboLocalAttention"

_SUPPORTED_SETTINGS = supported_by("attention")
_COMPILES_ACROSS_RANKS = not EXCHANGES.missing


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _refuse_ranks(*sizes: int) -> None:
    """Raised in traced code, the error would only break the graph."""
    if max(sizes) > 1:
        EXCHANGES.refuse()


class TurboLocalAttention(DropsEnginesState):
    """Fused attention in place of Megatron's `DotProductAttention`, with the same arguments.

    What the kernels cannot honour raises NotImplementedError: here if the config asks for it, else in
    the call. Head counts and head sizes are read from the tensors, so tensor parallelism and MLA's
    `k_channels` and `v_channels` need no set-up.

    With `fp8`, which None takes from `config.fp8_dot_product_attention`, it is `flash_attn_fp8_func`,
    except in the layers that `first_last_layers_bf16` names. With `mimic_te_rng`, which None takes from the
    variable `TURBOFAN_MIMIC_TE_RNG`, each call moves the model-parallel generator as far as Transformer
    Engine's attention does.
    """

    _beside_quantized_linears = False

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        cp_comm_type: str | None = None,
        pg_collection: ProcessGroupCollection | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
        *,
        fp8: bool | None = None,
        mimic_te_rng: bool | None = None,
    ) -> None:
        super().__init__()
        require_settings(_NAME, config, _SUPPORTED_SETTINGS)
        if fp8 is not None and not isinstance(fp8, bool):
            raise TypeError(f"fp8 is {fp8!r}; it must be True, False or None")
        self.fp8: bool = config.fp8_dot_product_attention if fp8 is None else fp8
        if fp8 is None and not self.fp8 and not self._beside_quantized_linears:
            require_quantizing_provider(_NAME, config)
        self.fp8 = self.fp8 and not stays_in_bf16(config, layer_number - 1)
        self.softmax_type: str = getattr(config, "softmax_type", "vanilla")
        if self.softmax_type not in ("vanilla", "off-by-one", "learnable"):
            refuse(
                _NAME,
                "softmax_type",
                self.softmax_type,
                "set softmax_type='vanilla', 'off-by-one' or 'learnable'",
            )
        self.mimic_te_rng = mimics_te(mimic_te_rng)
        self.cp_comm_type = cp_comm_type
        self.context_group = group_of_layer(config, cp_comm_type, pg_collection)

        self.config = config
        self.layer_number = layer_number
        self.attn_mask_type = attn_mask_type
        self.attention_type = attention_type
        # apply_query_key_layer_scaling divides by the layer number and multiplies back: no net effect.
        self.softmax_scale = softmax_scale
        self.deterministic: bool = config.deterministic_mode
        self.dropout: float = config.attention_dropout if attention_dropout is None else attention_dropout
        self.softcap: float = getattr(config, "attn_logit_softcapping", None) or 0.0
        has_window = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        self.window_size = tuple(config.window_size) if has_window else (-1, -1)
        self.tp_group = getattr(pg_collection, "tp", None)
        self.softmax_offset = self._new_softmax_offset() if self.softmax_type == "learnable" else None

    def _new_softmax_offset(self) -> torch.nn.Parameter:
        """One sink for each local head, made as Megatron makes it, so that a seed gives the same."""
        config = self.config
        ranks = config.tensor_model_parallel_size if self.tp_group is None else self.tp_group.size()
        offset = torch.nn.Parameter(
            torch.empty(
                config.num_attention_heads // ranks,
                dtype=config.params_dtype,
                device=torch.cuda.current_device(),
            )
        )
        if config.perform_initialization:
            config.init_method(offset)
        tensor_parallel.set_tensor_model_parallel_attributes(offset, True, 0, 1)
        return offset

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: tuple[tuple[int, int, int], ...] = (),
        metadata: dict[str, Any] | None = None,
    ) -> Any:
        if self.softmax_offset is None:
            return {}
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {"softmax_offset": 0},
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=(metadata or {}).get("dp_cp_group"),
        )

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Mask,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: torch.Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> torch.Tensor:
        """query `[sq, b, h, d]`, key `[sk, b, hk, d]`, value `[sk, b, hk, dv]` -> `[sq, b, h * dv]`.

        With `packed_seq_params`, none of them has b.
        """
        if not _COMPILES_ACROSS_RANKS and torch.compiler.is_compiling():
            config = self.config
            _refuse_ranks(
                config.tensor_model_parallel_size,
                config.context_parallel_size,
                config.expert_model_parallel_size,
                config.expert_tensor_parallel_size,
            )
        rank, layout = (4, "sequence, batch") if packed_seq_params is None else (3, "tokens")
        if not query.dim() == key.dim() == value.dim() == rank:
            raise ValueError(
                f"query, key and value must be [{layout}, heads, head size], but have "
                f"{query.dim()}, {key.dim()} and {value.dim()} dimensions"
            )
        heads = query.shape[-2]
        mask_type = self.attn_mask_type if attn_mask_type is None else attn_mask_type
        options: dict[str, Any] = {
            "dropout_p": self.dropout if self.training else 0.0,
            "softmax_scale": self.softmax_scale,
            "window_size": self.window_size,
            "deterministic": self.deterministic,
            "softcap": self.softcap,
            "sink": query.new_zeros(heads, dtype=torch.float32)
            if self.softmax_type == "off-by-one"
            else self.softmax_offset,
        }
        arguments = (query, key, value, attention_mask, mask_type, attention_bias, options)
        if packed_seq_params is None:
            batch, attend = query.shape[1], partial(self._attend, *arguments)
        else:
            packing = _packing(packed_seq_params)
            ranks = group_of_call(self.config, self.cp_comm_type, self.context_group, packed_seq_params)
            batch = len(packing["cu_seqlens_q"]) - 1
            attend = partial(self._attend_packed, *arguments, packing, ranks)

        if self.mimic_te_rng:
            out: torch.Tensor = advancing_as_te(attend, self.config, query.device, batch, heads)
        else:
            with model_parallel_generator(self.config) if options["dropout_p"] > 0 else nullcontext():
                out = attend()
        return torch.flatten(out, -2)

    def _attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: Mask,
        mask_type: AttnMaskType,
        bias: torch.Tensor | None,
        options: dict[str, Any],
    ) -> torch.Tensor:
        ranks, is_cross = self.context_group, self.attention_type == "cross"
        sq, batch, heads, _ = query.shape
        sk = key.shape[0]
        if ranks is not None and sq != sk:
            raise NotImplementedError(
                f"{_NAME} does not support context parallelism with {sq} queries and {sk} keys on each rank; "
                "make them equal, or use context_parallel_size=1"
            )
        if mask_type == AttnMaskType.no_mask and is_causal(self.attn_mask_type) and sq < sk and not is_cross:
            # Megatron drops the causal type once keys are cached, though a step may have several tokens.
            mask_type = AttnMaskType.causal_bottom_right
        scores_shape = (batch, heads, sq, sk if ranks is None else sk * ranks.size)
        padded_queries, mask = split_pair(mask, batch, *scores_shape[2:])
        causal, visible = hide_later_keys(
            mask_type, read_mask(self, mask, scores_shape, ranks), query, sk, is_cross
        )

        # The kernels follow the strides and the output keeps query's memory order: no copies.
        qkv = (query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1))
        attend = ops.flash_attn_fp8_func if self.fp8 else ops.flash_attn_func
        out: torch.Tensor
        if ranks is None:
            out = attend(*qkv, causal=causal, mask=visible, bias=bias, **options)
        elif visible is None and bias is None:
            usp: Callable[..., torch.Tensor]
            usp = ops.flash_attn_fp8_usp_func if self.fp8 else ops.flash_attn_usp_func
            out = usp(*qkv, causal=causal, **ranks.usp_options | options)
        else:
            if bias is not None:
                check_broadcast("attention_bias", bias, scores_shape)
            out = ranks.attend_to_all_keys(attend, *qkv, causal=causal, mask=visible, bias=bias, **options)
        out = out.transpose(0, 1)
        return out if padded_queries is None else torch.where(padded_queries, 0, out)

    def _attend_packed(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: Mask,
        mask_type: AttnMaskType,
        bias: torch.Tensor | None,
        options: dict[str, Any],
        packing: dict[str, torch.Tensor],
        ranks: ContextGroup | None,
    ) -> torch.Tensor:
        sq, sk = query.shape[0], key.shape[0]
        if bias is not None:
            _refuse_with_packing("attention_bias")
        if isinstance(mask, tuple | list):
            _refuse_with_packing("attention_mask")
        # The data loader's plain causal mask of the whole pack is causal within each sequence too.
        if mask is not None and (ranks is not None or self.attention_type == "cross" or sq != sk):
            _refuse_with_packing("attention_mask")
        verdict = read_mask(self, mask, (1, query.shape[1], sq, sk), is_needed=True)
        if verdict.visible is not None:
            _refuse_with_packing("attention_mask")
        causal = hide_later_keys(mask_type, verdict, query, sk, is_cross=False).causal

        options = options | packing | {"causal": causal}
        offsets = options.pop("cu_seqlens_q"), options.pop("cu_seqlens_k")
        attend: Callable[..., torch.Tensor]
        if ranks is None:
            attend = _flash_attn_varlen_fp8_func if self.fp8 else ops.flash_attn_varlen_func
        else:
            attend = _flash_attn_varlen_fp8_usp_func if self.fp8 else ops.flash_attn_varlen_usp_func
            options |= ranks.usp_options
            sq, sk = sq * ranks.size, sk * ranks.size
        out: torch.Tensor = attend(query, key, value, *offsets, sq, sk, **options)
        return out


def _refuse_with_packing(name: str) -> NoReturn:
    raise NotImplementedError(
        f"{_NAME} does not support this {name} with packed_seq_params; pass {name}=None"
    )


def _packing(params: PackedSeqParams) -> dict[str, torch.Tensor]:
    """flash_attn_varlen_func's offsets and lengths."""
    if params.qkv_format != "thd":
        refuse(_NAME, "packed_seq_params.qkv_format", params.qkv_format, "use 'thd', or no packed_seq_params")
    if params.cu_seqlens_q is None or params.cu_seqlens_kv is None:
        raise ValueError("packed_seq_params must have both cu_seqlens_q and cu_seqlens_kv")

    arguments = {}
    for side, real, padded in (
        ("q", params.cu_seqlens_q, params.cu_seqlens_q_padded),
        ("k", params.cu_seqlens_kv, params.cu_seqlens_kv_padded),
    ):
        arguments[f"cu_seqlens_{side}"] = real if padded is None else padded
        if padded is not None and padded is not real:
            # One tensor for both sides lets a causal ring skip the blocks that it hides.
            is_shared = side == "k" and real is params.cu_seqlens_q and "seqlens_q" in arguments
            arguments[f"seqlens_{side}"] = arguments["seqlens_q"] if is_shared else real.diff()
    return arguments
