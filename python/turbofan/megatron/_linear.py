"""Megatron's tensor-parallel linear layers with our three products: unquantised, in FP8 or in MXFP4."""

import copy
import functools
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.distributed import ProcessGroup

from .._compat import Function, look_up
from .._compat.megatron import PRODUCT, may_be_sharded
from .._compat.megatron_linear import HAS_APEX_FUSION, STOCK_PRODUCT
from .._compat.torch_linear import FUNCTIONAL_COLLECTIVES
from ..ops._linear.amax_history import AmaxHistory
from ..ops._linear.chain import Layer, run_chain, under_autocast
from ..ops._linear.recipes import scaling_of
from ._extra_state import unpacked
from ._kept_weights import KeepsWeight
from ._main_grad import leave_to_the_hook, main_grad_handle
from ._precision import check_settings, fp8_choices, mxfp4_choices
from ._settings import refuse, require_settings

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_HAS_APEX = bool(look_up(HAS_APEX_FUSION.targets[0]))
_DEFERRAL = "defer_embedding_wgrad_compute"


def _multiply(x: Tensor, layer: Layer, call: dict[str, Any]) -> Tensor:
    """`call` has the other arguments of Megatron's product."""
    x, weight, bias = under_autocast(x, layer.weight, layer.bias)
    group = call["tp_group"] if call["allreduce_dgrad"] or call["sequence_parallel"] else None
    settings: tuple[Any, ...] = tuple(layer)[2:]
    return run_chain(
        x, [Layer(weight, bias, *settings)], group=group, split_tokens=call["sequence_parallel"]
    )[0]


def _unsupported(x: Tensor, call: dict[str, Any]) -> tuple[str, object, str] | None:
    """A setting of the call that our products lack: its name, its value and the remedy."""
    if call.get("grad_output_buffer") is not None:
        return _DEFERRAL, True, "use Megatron's class for the output layer, with Apex"
    if call.get("gtp_remat_size", 1) != 1:
        return "gtp_remat_size", call["gtp_remat_size"], "set gtp_weight_remat_size=1 in the config"
    if call.get("output_dtype") not in (None, x.dtype):
        return "output_dtype", call["output_dtype"], "leave it None"
    return None


def _ours_where_it_gains(stock: Function) -> Function:
    """An unquantised product is ours if it adds to main_grad, has a collective or trains its bias alone.
    Megatron's takes more dtypes and settings, and allows second derivatives."""

    @functools.wraps(stock)
    def product(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None, **call: Any) -> Tensor:
        wants_fusion, lacking = call["gradient_accumulation_fusion"], _unsupported(input, call)
        is_plain = type(weight) in (Tensor, torch.nn.Parameter) and not may_be_sharded(weight)
        if is_plain and weight.dtype in DTYPES and lacking is None:
            main_grad = main_grad_handle(weight) if wants_fusion else None
            # Megatron's gives the bias of a frozen weight no gradient.
            trains_bias_alone = bias is not None and bias.requires_grad and not weight.requires_grad
            has_collective = call["allreduce_dgrad"] or call["sequence_parallel"]
            if main_grad is not None or has_collective or trains_bias_alone:
                return _multiply(input, Layer(weight, bias, main_grad), call)
        elif wants_fusion and _HAS_APEX:
            return stock(self, input=input, weight=weight, bias=bias, **call)  # type: ignore[no-any-return]
        elif lacking is not None and lacking[0] == _DEFERRAL:
            refuse(type(self).__name__, *lacking)
        elif wants_fusion:
            leave_to_the_hook(weight)
        call["gradient_accumulation_fusion"] = False
        return stock(self, input=input, weight=weight, bias=bias, **call)  # type: ignore[no-any-return]

    return product


def install() -> None:
    """Lets Megatron's own layers take `gradient_accumulation_fusion`."""
    STOCK_PRODUCT.wrap(_ours_where_it_gains)
    HAS_APEX_FUSION.replace(True)


class FusableLinear(torch.nn.Module):
    """Goes ahead of one of Megatron's layers, which keeps the parameters and all that is not the product."""

    def __init__(self, *args: Any, config: TransformerConfig, **kwargs: Any) -> None:
        if config.gradient_accumulation_fusion:
            PRODUCT.require()
        if config.tensor_model_parallel_size > 1:
            FUNCTIONAL_COLLECTIVES.require()
        # Megatron's constructor wants Apex for the fusion, which these layers do themselves.
        unfused = copy.copy(config)
        unfused.gradient_accumulation_fusion = False
        super().__init__(*args, config=unfused, **kwargs)
        self.config = config
        self.gradient_accumulation_fusion: bool = config.gradient_accumulation_fusion

    def _describe(self, weight: Tensor, bias: Tensor | None, main_grad: Tensor | None) -> Layer:
        return Layer(weight, bias, main_grad)


class _UnquantizedLinear(FusableLinear):
    _product = PRODUCT.override(_ours_where_it_gains(PRODUCT.get()))


class _QuantizedLinear(FusableLinear, KeepsWeight):
    def __init__(
        self,
        *args: Any,
        config: TransformerConfig,
        _placed_by_gpt_spec: bool = False,
        _knows_its_layer: bool = False,
        **kwargs: Any,
    ) -> None:
        PRODUCT.require()
        if not _knows_its_layer:
            require_settings(type(self).__name__, config, {"keep_mtp_in_bf16": False})
        if getattr(config, "first_last_layers_bf16", False) and not _placed_by_gpt_spec:
            remedy = (
                "a linear layer cannot tell where it is, so build the spec with gpt_spec(config, provider)"
            )
            refuse(type(self).__name__, "first_last_layers_bf16", True, remedy)
        super().__init__(*args, config=config, **kwargs)
        self.quantized_wgrad: bool = getattr(config, "fp8_wgrad", True)

    @PRODUCT.override
    def _product(self, input: Tensor, weight: Tensor, bias: Tensor | None, **call: Any) -> Tensor:
        if (lacking := _unsupported(input, call)) is not None:
            refuse(type(self).__name__, *lacking)
        main_grad = main_grad_handle(weight) if call["gradient_accumulation_fusion"] else None
        return _multiply(input, self._describe(weight, bias, main_grad), call)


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

    def set_extra_state(self, state: object) -> None:
        super().set_extra_state(unpacked(state))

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

    def _describe(self, weight: Tensor, bias: Tensor | None, main_grad: Tensor | None) -> Layer:
        history, log = self._history_for(weight)
        return Layer(
            *(weight, bias, main_grad, self._keeper_of(weight)),
            history=history,
            log=log,
            recipe=scaling_of(self.recipe),
            variant=self.format,
            quantized_wgrad=self.quantized_wgrad,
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

    def _describe(self, weight: Tensor, bias: Tensor | None, main_grad: Tensor | None) -> Layer:
        return Layer(
            *(weight, bias, main_grad, self._keeper_of(weight)),
            recipe="mxfp4",
            variant=self.backward_precision,
            stochastic_rounding=self.stochastic_rounding,
            quantized_wgrad=self.quantized_wgrad,
        )

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, backward_precision={self.backward_precision}, "
            f"stochastic_rounding={self.stochastic_rounding}"
        )


class TurboColumnParallelLinear(_UnquantizedLinear, tensor_parallel.ColumnParallelLinear):  # type: ignore[misc]
    """`ColumnParallelLinear` that fuses with its neighbours, and adds to `main_grad` without Apex."""


class TurboRowParallelLinear(_UnquantizedLinear, tensor_parallel.RowParallelLinear):  # type: ignore[misc]
    """`RowParallelLinear` that fuses with its neighbours, and adds to `main_grad` without Apex."""


class Float8ColumnParallelLinear(_Float8Linear, tensor_parallel.ColumnParallelLinear):  # type: ignore[misc]
    """`ColumnParallelLinear` in FP8. It also takes `TurboFloat8LocalSpecProvider`'s `recipe` and `format`."""


class Float8RowParallelLinear(_Float8Linear, tensor_parallel.RowParallelLinear):  # type: ignore[misc]
    """`RowParallelLinear` in FP8. It also takes `TurboFloat8LocalSpecProvider`'s `recipe` and `format`."""


class MXFP4ColumnParallelLinear(_MXFP4Linear, tensor_parallel.ColumnParallelLinear):  # type: ignore[misc]
    """`ColumnParallelLinear` in MXFP4. It also takes `backward_precision` and `stochastic_rounding`."""


class MXFP4RowParallelLinear(_MXFP4Linear, tensor_parallel.RowParallelLinear):  # type: ignore[misc]
    """`RowParallelLinear` in MXFP4. It also takes `backward_precision` and `stochastic_rounding`."""
