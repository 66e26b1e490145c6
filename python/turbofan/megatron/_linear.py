"""Megatron's tensor-parallel linear layers, with their three products in FP8 or MXFP4."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.distributed import ProcessGroup

from .._compat.megatron import PRODUCT, may_be_sharded
from ..ops._dispatch import operator
from ..ops._linear.amax_history import AmaxHistory
from ._precision import check_settings, fp8_choices, mxfp4_choices
from ._settings import refuse

_fp8_layer: Callable[..., Tensor] = operator("_fp8_layer")
_mxfp4_layer: Callable[..., Tensor] = operator("_mxfp4_layer")


class _QuantizedLinear(torch.nn.Module):
    """Goes ahead of one of Megatron's layers, which keeps the parameters and all that is not the product."""

    def __init__(
        self, *args: Any, config: TransformerConfig, _placed_by_gpt_spec: bool = False, **kwargs: Any
    ) -> None:
        PRODUCT.require()
        name = type(self).__name__
        if getattr(config, "first_last_layers_bf16", False) and not _placed_by_gpt_spec:
            remedy = (
                "a linear layer cannot tell where it is, so build the spec with gpt_spec(config, provider)"
            )
            refuse(name, "first_last_layers_bf16", True, remedy)
        # Megatron's constructor wants Apex for the fusion, which these layers do themselves.
        unfused = copy.copy(config)
        unfused.gradient_accumulation_fusion = False
        super().__init__(*args, config=unfused, **kwargs)
        self.config = config
        self.gradient_accumulation_fusion: bool = config.gradient_accumulation_fusion
        self.quantized_wgrad: bool = getattr(config, "fp8_wgrad", True)

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None, main_grad: Tensor | None) -> Tensor:
        raise NotImplementedError

    @PRODUCT.override
    def _product(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gradient_accumulation_fusion: bool,
        allreduce_dgrad: bool,
        sequence_parallel: bool,
        grad_output_buffer: list[Tensor] | None = None,
        wgrad_deferral_limit: int | None = None,
        tp_group: ProcessGroup | None = None,
        gtp_remat_size: int = 1,
        output_dtype: torch.dtype | None = None,
    ) -> Tensor:
        name = type(self).__name__
        if grad_output_buffer is not None:
            refuse(name, "defer_embedding_wgrad_compute", True, "use Megatron's class for the output layer")
        if gtp_remat_size != 1:
            refuse(name, "gtp_remat_size", gtp_remat_size, "set gtp_weight_remat_size=1 in the config")
        if output_dtype not in (None, input.dtype):
            refuse(name, "output_dtype", output_dtype, "leave it None")

        # Ranks exchange unquantised values, so they need not agree on scales.
        if sequence_parallel:
            input = tensor_parallel.gather_from_sequence_parallel_region(input, group=tp_group)
        elif allreduce_dgrad:
            input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=tp_group)
        main_grad = _claim_main_grad(weight) if gradient_accumulation_fusion else None
        return self._multiply(input, weight, bias, main_grad)


def _claim_main_grad(weight: Tensor) -> Tensor | None:
    """The buffer for the backward to add to, or None to leave the addition to Megatron's gradient hook.

    A compiled backward would refuse a buffer that other passes have written since its forward, and
    Megatron's FSDP allocates it only in the backward.
    """
    if may_be_sharded(weight):
        return None
    if torch.compiler.is_compiling():
        # This makes the hook add even after an eager pass of the same step, which hands it zeros.
        weight.zero_out_wgrad = True  # type: ignore[attr-defined]
        return None
    main_grad: Tensor | None = getattr(weight, "main_grad", None)
    if main_grad is not None and weight.requires_grad and torch.is_grad_enabled():
        vars(weight)["grad_added_to_main_grad"] = True
    return main_grad


class _ShardedAmaxHistory(AmaxHistory):
    """The delayed recipe's amaxes. Megatron's linear layers ignore `_extra_state`, and save it as None."""

    is_expert: bool
    tp_group: ProcessGroup | None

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


class _Float8Linear(_ShardedAmaxHistory, _QuantizedLinear):
    def __init__(
        self,
        *args: Any,
        config: TransformerConfig,
        recipe: str | None = None,
        format: str | None = None,
        **kwargs: Any,
    ) -> None:
        check_settings(type(self).__name__, config, "fp8")
        recipe, format = fp8_choices(type(self).__name__, config, recipe, format)
        super().__init__(*args, config=config, **kwargs)
        self.recipe, self.format = recipe, format
        self._start_from_config(config, recipe == "delayed")

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None, main_grad: Tensor | None) -> Tensor:
        history, log = self._history_for(weight)
        return _fp8_layer(
            x,
            weight,
            bias,
            recipe="tensorwise" if self.recipe == "delayed" else self.recipe,
            format=self.format,
            quantized_wgrad=self.quantized_wgrad,
            main_grad=main_grad,
            history=history,
            log=log,
            most_recent=self.most_recent,
            margin=self.margin,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}, format={self.format}"


class _MXFP4Linear(_QuantizedLinear):
    def __init__(
        self,
        *args: Any,
        config: TransformerConfig,
        backward_precision: str | None = None,
        stochastic_rounding: bool | None = None,
        **kwargs: Any,
    ) -> None:
        check_settings(type(self).__name__, config, "fp4")
        choices = mxfp4_choices(config, backward_precision, stochastic_rounding)
        super().__init__(*args, config=config, **kwargs)
        self.backward_precision, self.stochastic_rounding = choices

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None, main_grad: Tensor | None) -> Tensor:
        return _mxfp4_layer(
            x,
            weight,
            bias,
            backward_precision=self.backward_precision,
            stochastic_rounding=self.stochastic_rounding,
            quantized_wgrad=self.quantized_wgrad,
            main_grad=main_grad,
        )

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, backward_precision={self.backward_precision}, "
            f"stochastic_rounding={self.stochastic_rounding}"
        )


class Float8ColumnParallelLinear(_Float8Linear, tensor_parallel.ColumnParallelLinear):  # type: ignore[misc]
    """`ColumnParallelLinear` in FP8. It also takes `TurboFloat8LocalSpecProvider`'s `recipe` and `format`."""


class Float8RowParallelLinear(_Float8Linear, tensor_parallel.RowParallelLinear):  # type: ignore[misc]
    """`RowParallelLinear` in FP8. It also takes `TurboFloat8LocalSpecProvider`'s `recipe` and `format`."""


class MXFP4ColumnParallelLinear(_MXFP4Linear, tensor_parallel.ColumnParallelLinear):  # type: ignore[misc]
    """`ColumnParallelLinear` in MXFP4. It also takes `backward_precision` and `stochastic_rounding`."""


class MXFP4RowParallelLinear(_MXFP4Linear, tensor_parallel.RowParallelLinear):  # type: ignore[misc]
    """`RowParallelLinear` in MXFP4. It also takes `backward_precision` and `stochastic_rounding`."""
