"""Megatron's routed experts on the grouped kernels, with stacked parameters or with each expert's own."""

import warnings
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.functional import gelu

from .._compat.megatron import may_be_sharded
from .._compat.megatron_stacks import PARAMETER_GROUPS
from .._compat.torch import may_be_hooked
from ..ops._experts.stacks import Precision, Stack, run_experts, run_grouped
from ..ops._linear.chain import under_autocast
from . import _linear
from ._chain import _CAN_WAIT, _wait_for
from ._looped import LAYERS, StoredAsGrouped
from ._main_grad import leave_to_the_hook
from ._mlp import glu_of
from ._plain import is_plain, know
from ._settings import require_settings
from ._stacks import StackedLinear, load_each_expert, precision_of, save_each_expert

_CAN_STACK = PARAMETER_GROUPS.applies and not PARAMETER_GROUPS.missing
_GROUPABLE = (
    *(_linear.TurboColumnParallelLinear, _linear.TurboRowParallelLinear),
    *(_linear.Float8ColumnParallelLinear, _linear.Float8RowParallelLinear),
)


class _Skipped(Module):
    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return x, None


class _Activation:
    """Stands for an expert without its linear layers, so that Megatron's code runs any activation."""

    def __init__(self, config: TransformerConfig) -> None:
        self.config, self.activation_func = config, config.activation_func
        self.linear_fc1 = self.linear_fc2 = _Skipped()

    def __call__(self, x: Tensor, probs: Tensor | None) -> Tensor:
        config = self.config
        # Megatron's fused GELU is the approximation, and wants the bias that x has already.
        is_fused_gelu = config.bias_activation_fusion and self.activation_func is gelu
        if is_fused_gelu and not config.gated_linear_unit and probs is None:
            return gelu(x, approximate="tanh")
        return MLP.forward(self, x, probs)[0]  # type: ignore[no-any-return]


def _may_be_passed_over(module: Module, kind: type[Module]) -> bool:
    return is_plain(module, kind) and (_CAN_WAIT or not may_be_hooked(module, ""))


class TurboExperts(SequentialMLP):  # type: ignore[misc]
    """With the local spec's parameters. It runs Megatron's loop over them where it has to."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "SequentialMLP is deprecated")
            super().__init__(*args, **kwargs)
        self._activation = _Activation(self.config)

    def is_grouped(self) -> bool:
        """Whether a call now runs on the grouped kernels, and so reads no count on the host."""
        return self._are_alike() and all(
            is_plain(expert, MLP)
            and _may_be_passed_over(expert.linear_fc1, Module)
            and _may_be_passed_over(expert.linear_fc2, Module)
            for expert in self.local_experts
        )

    def takes_routes(self) -> bool:
        """Whether `forward_routes` does all that permuting and calling the module would."""
        return (
            not self.config.moe_apply_probs_on_input
            and is_plain(self, TurboExperts)
            and self.is_grouped()
            and self._is_fused()
        )

    def forward_routes(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """`turbofan.moe_experts`, with the numbers that the experts have on this rank."""
        gate_up, down = (self._stack_of(name) for name in LAYERS)
        x, glu = under_autocast(x)[0], glu_of(self._activation)
        assert glu is not None
        return run_experts(x, experts, weights, gate_up, down, glu, self._precision())

    def forward(
        self, permuted_local_hidden_states: Tensor, tokens_per_expert: Tensor, permuted_probs: Tensor
    ) -> tuple[Tensor, None]:
        rows, probs = permuted_local_hidden_states, permuted_probs
        if not self.is_grouped():
            return super().forward(rows, tokens_per_expert, probs)  # type: ignore[no-any-return]
        if self.config.moe_apply_probs_on_input:
            if self.config.moe_router_topk != 1:
                raise ValueError("moe_apply_probs_on_input is True; it needs moe_router_topk=1")
            rows, probs = (probs[:, None] * rows).to(rows.dtype), torch.ones_like(probs)
        counts = _on_device_of(rows, tokens_per_expert, self.num_local_experts)
        if self._is_fused():
            experts = torch.bucketize(
                torch.arange(len(rows), device=rows.device), counts.cumsum(0), right=True
            )
            return self.forward_routes(rows, experts[:, None], probs[:, None].float()), None

        has_bias = self.config.add_bias_linear  # which the probabilities multiply too
        inner = self._activation(self._multiply("linear_fc1", rows, counts), None if has_bias else probs)
        y = self._multiply("linear_fc2", inner, counts)
        return (probs[:, None] * y).to(y.dtype) if has_bias else y, None

    def _are_alike(self) -> bool:
        """Whether one call of the kernels computes what each expert's layers would."""
        if self.config.cpu_offloading or getattr(self.config, "batch_invariant_mode", False):
            return False
        if not all(type(expert) is MLP for expert in self.local_experts):
            return False
        precision = self._precision()
        layers = [getattr(expert, name) for expert in self.local_experts for name in LAYERS]
        return (
            precision.recipe != "delayed"
            and all(expert.activation_func is self.config.activation_func for expert in self.local_experts)
            and all(
                type(layer) in _GROUPABLE
                and precision_of(layer) == precision
                and type(layer.weight) is Parameter
                and layer.weight.dtype in _linear.DTYPES
                and not may_be_sharded(layer.weight)
                and getattr(layer, "gtp_remat_size", 1) == 1
                for layer in layers
            )
        )

    def _is_fused(self) -> bool:
        return glu_of(self._activation) is not None

    def _precision(self) -> Precision:
        return precision_of(self.local_experts[0].linear_fc1)

    def _stack_of(self, name: str) -> Stack:
        layers = [getattr(expert, name) for expert in self.local_experts]
        weights = [layer.weight for layer in layers]
        biases = [] if layers[0].bias is None else [layer.bias for layer in layers]
        _wait_for(weights + biases)
        if layers[0].gradient_accumulation_fusion:
            for weight in weights:
                leave_to_the_hook(weight)
        *weights, bias = under_autocast(*weights, torch.stack(biases) if biases else None)
        return Stack(weights, bias)

    def _multiply(self, name: str, rows: Tensor, counts: Tensor) -> Tensor:
        return run_grouped(under_autocast(rows)[0], counts, self._stack_of(name), self._precision())


def _on_device_of(rows: Tensor, counts: Tensor, experts: int) -> Tensor:
    is_known = counts.is_cpu and not torch.compiler.is_compiling()
    if counts.shape != (experts,) or (is_known and (counts.min() < 0 or counts.sum() > len(rows))):
        raise ValueError(
            f"tokens_per_expert is {counts}; it must share {len(rows)} rows among {experts} experts"
        )
    return counts.to(rows.device, non_blocking=True)


def _take_over(new: TurboExperts, experts: TurboExperts) -> None:
    MegatronModule.__init__(new, experts.config)
    for name in ("num_local_experts", "ep_group", "tp_group", "dp_group", "_activation"):
        setattr(new, name, getattr(experts, name))


class LoopedExperts(StoredAsGrouped, TurboExperts):
    """Takes over `experts`, which cannot be stacked, and stores what Transformer Engine's grouped ones do."""

    def __init__(self, experts: TurboExperts) -> None:
        singles = dict.fromkeys(["moe_single_grouped_weight", "moe_single_grouped_bias"], False)
        require_settings("Megatron's loop over experts", experts.config, singles)
        _take_over(self, experts)
        self.local_experts = experts.local_experts
        self._store_as_grouped()


class StackedExperts(TurboExperts):
    """Takes over the parameters of `experts`, and stores what they would."""

    def __init__(self, experts: TurboExperts, engines_names: bool) -> None:
        _take_over(self, experts)
        self.linear_fc1, self.linear_fc2 = (StackedLinear(experts, name, engines_names) for name in LAYERS)
        experts.to("meta")
        self.register_state_dict_post_hook(save_each_expert)
        self.register_load_state_dict_pre_hook(load_each_expert)

    def is_grouped(self) -> bool:
        return True

    def _is_fused(self) -> bool:
        layers = self.linear_fc1, self.linear_fc2
        return super()._is_fused() and all(_may_be_passed_over(layer, StackedLinear) for layer in layers)

    def _precision(self) -> Precision:
        return self.linear_fc1.precision

    def _stack_of(self, name: str) -> Stack:
        layer: StackedLinear = getattr(self, name)
        _wait_for((layer.weight, layer.bias))
        return layer.as_stack()

    def _multiply(self, name: str, rows: Tensor, counts: Tensor) -> Tensor:
        return getattr(self, name)(rows, counts)[0]  # type: ignore[no-any-return]

    def backward_dw(self) -> None:
        """No weight's gradient is put off."""

    sharded_state_dict = MegatronModule.sharded_state_dict


know(TurboExperts)
know(LoopedExperts)
know(StackedExperts)


class RoutedExperts:
    """Builds the experts from `SequentialMLP`'s arguments, so with its initial values and settings."""

    def __new__(cls, *args: Any, stacked: bool = False, engines_names: bool = False, **kwargs: Any) -> Any:
        experts = TurboExperts(*args, **kwargs)
        if stacked and _CAN_STACK and experts._are_alike():
            return StackedExperts(experts, engines_names)
        return LoopedExperts(experts) if stacked and engines_names else experts
