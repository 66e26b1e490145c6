"""The providers that tell Megatron's spec builders which modules to use."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from megatron.core.models.backends import LocalSpecProvider
from megatron.core.transformer import ModuleSpec

from ..ops._linear.recipes import FP8_FORMATS, FP8_RECIPES
from ._attention import TurboLocalAttention
from ._experts import RoutedExperts
from ._linear import (
    Float8ColumnParallelLinear,
    Float8RowParallelLinear,
    MXFP4ColumnParallelLinear,
    MXFP4RowParallelLinear,
    TurboColumnParallelLinear,
    TurboRowParallelLinear,
)
from ._mlp import FusedMLP
from ._norm import TurboNorm
from ._norm_linear import Float8NormLinear, MXFP4NormLinear, TurboNormLinear
from ._precision import BACKWARD_PRECISIONS
from ._router import router_class
from ._settings import check_choice, refuse
from ._whole_linear import WholeLinear


def _with_options(module: type, **options: object) -> type | ModuleSpec:
    """An option that is None is left for the module to read from the config."""
    given = {name: value for name, value in options.items() if value is not None}
    return ModuleSpec(module=module, params=given) if given else module


class TurboLocalSpecProvider(LocalSpecProvider):  # type: ignore[misc]
    """Megatron's `LocalSpecProvider` with Turbofan's attention, norms, linear layers, MLP and experts.

    Args:
        fp8_attention: Whether attention runs in FP8. None leaves it to `config.fp8_dot_product_attention`.
        mimic_te_rng: Whether each attention call moves the model-parallel generator as Transformer Engine's
            does. None leaves it to the variable `TURBOFAN_MIMIC_TE_RNG`.
        options: `LocalSpecProvider`'s own.
    """

    _attention: ClassVar[type] = TurboLocalAttention
    fp8_attention: bool | None = None
    mimic_te_rng: bool | None = None

    def __init__(
        self, *args: Any, fp8_attention: bool | None = None, mimic_te_rng: bool | None = None, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        check_choice("fp8_attention", fp8_attention, (None, False, True))
        check_choice("mimic_te_rng", mimic_te_rng, (None, False, True))
        self.fp8_attention, self.mimic_te_rng = fp8_attention, mimic_te_rng

    def core_attention(self) -> type | ModuleSpec:
        return _with_options(self._attention, fp8=self.fp8_attention, mimic_te_rng=self.mimic_te_rng)

    def column_parallel_linear(self) -> Any:
        return TurboColumnParallelLinear

    def row_parallel_linear(self) -> Any:
        return TurboRowParallelLinear

    def _norm_linear(self) -> Any:
        """For specs with Transformer Engine's names."""
        return TurboNormLinear

    def _whole_linear(self) -> Any:
        return WholeLinear

    def mlp_module(self, grouped: bool = False) -> type:
        return FusedMLP

    def moe_router(self) -> type | None:
        return router_class()

    def grouped_mlp_modules(self, moe_use_grouped_gemm: bool, *args: Any, **kwargs: Any) -> Any:
        linears = {"linear_fc1": self.column_parallel_linear(), "linear_fc2": self.row_parallel_linear()}
        stock = super().grouped_mlp_modules(moe_use_grouped_gemm, *args, **kwargs)
        if isinstance(stock, partial):
            submodules = replace(stock.keywords["submodules"], **linears)
            return partial(RoutedExperts, submodules=submodules, stacked=moe_use_grouped_gemm)
        # Older releases give a pair, with no submodules for experts that do their own GEMMs.
        return stock if stock[1] is None else (RoutedExperts, replace(stock[1], **linears))

    def layer_norm(
        self, rms_norm: bool = False, for_qk: bool = False, has_residual: bool = False
    ) -> type[TurboNorm]:
        # The module takes its kind from the config: some of Megatron's builders never pass rms_norm.
        return TurboNorm

    def _for_layer(self, low_precision: bool) -> "TurboLocalSpecProvider":
        """The provider of one layer under `first_last_layers_bf16`."""
        provider = copy.copy(self)
        if not low_precision:
            provider.fp8_attention = False
        return provider


class _AttentionBesideQuantizedLinears(TurboLocalAttention):
    _beside_quantized_linears = True


class QuantizingProvider(TurboLocalSpecProvider):
    """What the providers whose linear layers may be quantised share."""

    _attention = _AttentionBesideQuantizedLinears
    _column: ClassVar[type]
    _row: ClassVar[type]
    _norm_column: ClassVar[type]
    _linear_options: dict[str, object] | None  # None for layers in the weights' dtype

    def column_parallel_linear(self) -> Any:
        if self._linear_options is None:
            return super().column_parallel_linear()
        return _with_options(self._column, **self._linear_options)

    def row_parallel_linear(self) -> Any:
        if self._linear_options is None:
            return super().row_parallel_linear()
        return _with_options(self._row, **self._linear_options)

    def _norm_linear(self) -> Any:
        if self._linear_options is None:
            return super()._norm_linear()
        return _with_options(self._norm_column, **self._linear_options)

    def grouped_mlp_modules(self, *args: Any, **kwargs: Any) -> Any:
        experts = super().grouped_mlp_modules(*args, **kwargs)
        if isinstance(experts, tuple) and experts[1] is None:
            refuse(type(self).__name__, "moe_grouped_gemm", True, "set moe_grouped_gemm=False in the config")
        return experts

    def _for_layer(self, low_precision: bool) -> TurboLocalSpecProvider:
        provider = super()._for_layer(low_precision)
        options = (self._linear_options or {}) | {"_placed_by_gpt_spec": True}
        provider._linear_options = options if low_precision else None
        return provider


class TurboFloat8LocalSpecProvider(QuantizingProvider):
    """`TurboLocalSpecProvider` with the linear layers in FP8.

    Args:
        recipe: "tensorwise", "rowwise", "blockwise" or "delayed". None is `config.fp8_recipe` if `config.fp8`
            is set, and else "tensorwise".
        format: "e4m3" or "hybrid". None is `config.fp8` if that is set, and else "hybrid" for the tensorwise
            and delayed recipes and "e4m3" for the others.
    """

    _column, _row, _norm_column = Float8ColumnParallelLinear, Float8RowParallelLinear, Float8NormLinear

    def __init__(
        self,
        recipe: str | None = None,
        *,
        format: str | None = None,
        fp8_attention: bool | None = None,
        mimic_te_rng: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(fp8_attention=fp8_attention, mimic_te_rng=mimic_te_rng, **options)
        check_choice("recipe", recipe, (None, *FP8_RECIPES))
        check_choice("format", format, (None, *FP8_FORMATS))
        self._linear_options = {"recipe": recipe, "format": format}


class TurboMXFP4LocalSpecProvider(QuantizingProvider):
    """`TurboLocalSpecProvider` with the linear layers in MXFP4.

    `backward_precision` and `stochastic_rounding` are `mxfp4_linear`'s. None is the config's
    `mxfp4_backward_precision` or `mxfp4_gradient_stochastic_rounding` if it has that field, as Primus's has.
    """

    _column, _row, _norm_column = MXFP4ColumnParallelLinear, MXFP4RowParallelLinear, MXFP4NormLinear

    def __init__(
        self,
        *,
        backward_precision: str | None = None,
        stochastic_rounding: bool | None = None,
        fp8_attention: bool | None = None,
        mimic_te_rng: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(fp8_attention=fp8_attention, mimic_te_rng=mimic_te_rng, **options)
        check_choice("backward_precision", backward_precision, (None, *BACKWARD_PRECISIONS))
        check_choice("stochastic_rounding", stochastic_rounding, (None, False, True))
        self._linear_options = {
            "backward_precision": backward_precision,
            "stochastic_rounding": stochastic_rounding,
        }
