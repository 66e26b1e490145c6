"""`install()`: what Megatron would build from Transformer Engine, it builds from Turbofan."""

import functools
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, ClassVar

from megatron.core.transformer import ModuleSpec, TransformerConfig, build_module
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from .._compat import Function
from .._compat import megatron as rows
from .._compat.megatron_engine import NORMED_PROJECTION, WHOLE_PROJECTIONS
from .._compat.megatron_flags import ARGUMENT_CHECKS
from .._compat.megatron_layer import FP8_EXPERTS_CHECK, LATENT_LINEAR, LATENT_NORM
from . import (
    _dispatch,
    _embedding,
    _engines_adam,
    _graphs,
    _launcher,
    _linear,
    _loss,
    _optimizer,
    _other_models,
    _rope,
    _summary,
    _training,
    _translation,
    _waits,
)
from ._attention import TurboLocalAttention
from ._extra_state import SavesEnginesState, stand_in_for_engines
from ._layer import FusedResidualLayer
from ._norm import TurboNorm
from ._plain import know
from ._provider import QuantizingProvider, _AttentionBesideQuantizedLinears
from ._settings import setting_of, stays_in_bf16
from ._spec import check_layer_settings, provider_of_run, with_fused_modules

_UNCHECKED_SWITCHES = ("moe_permute_fusion", "moe_single_grouped_weight", "moe_single_grouped_bias")
_layer_being_built: ContextVar[TransformerLayer | None] = ContextVar("layer", default=None)


def _stays_in_bf16(layer: TransformerLayer) -> bool:
    if layer.is_mtp_layer:
        return bool(layer.config.keep_mtp_in_bf16)
    return stays_in_bf16(layer.config, layer.layer_number - 1)


class LinearOfConfig:
    """Builds a linear layer in the precision that its config asks for, which no spec's builder sees."""

    slot: ClassVar[str]

    def __new__(cls, *args: Any, config: TransformerConfig, **kwargs: Any) -> Any:
        check_layer_settings("install()", config)
        layer = _layer_being_built.get()
        in_bf16 = layer is not None and _stays_in_bf16(layer)
        provider = provider_of_run(config, "install()")._for_layer(low_precision=not in_bf16)
        if isinstance(provider, QuantizingProvider) and not in_bf16:
            kwargs["_knows_its_layer"] = True
        linear = build_module(getattr(provider, cls.slot)(), *args, config=config, **kwargs)
        stand_in_for_engines(linear, is_quantized=bool(setting_of(config, "fp8")) and not in_bf16)
        return linear


class _Column(LinearOfConfig):
    slot = "column_parallel_linear"


class _Row(LinearOfConfig):
    slot = "row_parallel_linear"


class _NormColumn(LinearOfConfig):
    slot = "_norm_linear"


class _Whole(LinearOfConfig):
    slot = "_whole_linear"


class InstalledNorm(SavesEnginesState, TurboNorm):
    pass


class InstalledAttention(SavesEnginesState, _AttentionBesideQuantizedLinears):
    pass


know(InstalledNorm)


class InstalledProvider(QuantizingProvider):
    """In place of `TESpecProvider`. Its modules store what that one's do."""

    _attention = InstalledAttention

    def __init__(self, use_te_op_fuser: bool = False, **options: Any) -> None:
        super().__init__(**options)

    def column_parallel_linear(self) -> type:
        return _Column

    def row_parallel_linear(self) -> type:
        return _Row

    def fuse_layernorm_and_linear(self) -> bool:
        return True

    def column_parallel_layer_norm_linear(self) -> type:
        return _NormColumn

    def grouped_mlp_modules(self, *args: Any, **kwargs: Any) -> Any:
        return functools.partial(super().grouped_mlp_modules(*args, **kwargs), engines_names=True)

    def linear(self) -> Any:
        return _Whole

    def layer_norm(self, *args: Any, **kwargs: Any) -> type[TurboNorm]:
        return InstalledNorm


def _known_to_its_linears(init: Function) -> Function:
    @functools.wraps(init)
    def wrapper(layer: TransformerLayer, config: TransformerConfig, *args: Any, **kwargs: Any) -> None:
        _launcher.switch_off_and_tell(config)  # what was set after the config's checks
        outside = _layer_being_built.set(layer)
        try:
            init(layer, config, *args, **kwargs)
        finally:
            _layer_being_built.reset(outside)
        for attention in layer.modules() if _stays_in_bf16(layer) else ():
            if isinstance(attention, TurboLocalAttention):
                attention.fp8 = False

    return wrapper


def _with_our_modules(build: Function) -> Function:
    @functools.wraps(build)
    def wrapper(*args: Any, **kwargs: Any) -> TransformerLayerSubmodules:
        return with_fused_modules(build(*args, **kwargs))

    return wrapper


def _with_our_layer(build: Function) -> Function:
    @functools.wraps(build)
    def wrapper(*args: Any, **kwargs: Any) -> ModuleSpec:
        return replace(build(*args, **kwargs), module=FusedResidualLayer)

    return wrapper


def _passing_ours(require: Function) -> Function:
    """Our provider's requirement is None."""

    @functools.wraps(require)
    def wrapper(requirement: str | None, *args: Any, **kwargs: Any) -> None:
        if requirement is not None:
            require(requirement, *args, **kwargs)

    return wrapper


def _allowing_what_we_do(validate: Function) -> Function:
    """It judges some settings by what Transformer Engine can do, so it is not shown them."""

    @functools.wraps(validate)
    def wrapper(config: TransformerConfig) -> None:
        asked = list(config.recompute_modules or ())
        hidden = {"layernorm", "moe_act"}.intersection(asked) if config.fp8 else set()
        if hidden:
            config.recompute_modules = [name for name in asked if name not in hidden]
        switches = {name: getattr(config, name) for name in _UNCHECKED_SWITCHES}
        vars(config).update(dict.fromkeys(switches, False))
        validate(config)
        vars(config).update(switches)
        if hidden:
            config.recompute_modules = list(dict.fromkeys(asked + config.recompute_modules))

    return wrapper


def _allowing_our_kernels(has_engine: Function) -> Function:
    """The config asks for these releases of Transformer Engine only for FP8 experts and packed sequences."""

    @functools.wraps(has_engine)
    def wrapper(version: str, *args: Any, **kwargs: Any) -> Any:
        return version in ("1.7.0.dev0", "1.11.0", "2.9.0") or has_engine(version, *args, **kwargs)

    return wrapper


@functools.cache
def install() -> None:
    """Has Megatron build from Turbofan what it would have built from Transformer Engine or Apex.

    Call it before making a config. It holds for the whole process, and calling it again does nothing.
    """
    if not rows.ENGINES_PROVIDER.applies:
        raise RuntimeError(
            f"turbofan.megatron.install() needs megatron-core 0.21 or later, not {rows.MEGATRON.version}. "
            "Upgrade it, or build the model with gpt_spec(config)."
        )
    rows.ENGINES_PROVIDER.require()
    rows.LAYER_BEING_BUILT.require()
    ARGUMENT_CHECKS.require()
    rows.ENGINES_PROVIDER.replace(InstalledProvider)
    rows.LAYER_BEING_BUILT.wrap(_known_to_its_linears)
    rows.ENGINES_SUBMODULES.wrap(_with_our_modules)
    rows.ENGINES_LAYER.wrap(_with_our_layer)
    rows.ENGINES_NORMS.replace(InstalledNorm)
    LATENT_NORM.replace(InstalledNorm)
    LATENT_LINEAR.replace(_Whole)
    WHOLE_PROJECTIONS.replace(_Whole)
    NORMED_PROJECTION.replace(_NormColumn)
    rows.ENGINE_IS_REQUIRED.wrap(_passing_ours)
    rows.CONFIG_CHECKS.wrap(_allowing_what_we_do)
    FP8_EXPERTS_CHECK.wrap(_allowing_our_kernels)
    _translation.install(InstalledProvider())
    _other_models.install(InstalledProvider())
    for feature in (_linear, _rope, _dispatch, _loss, _optimizer, _launcher, _summary, _training, _graphs):
        feature.install()
    _embedding.install()
    _engines_adam.install()
    _waits.install()
