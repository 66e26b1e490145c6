"""Keeps Transformer Engine away from blocks whose linear layers are ours.

Where `config.fp8` or `config.fp4` is set, Megatron takes every linear layer for that library's. It enters its
autocast, recomputes through it and sets flags on its modules, or fails for want of it. So Megatron's part of
such a block gets a config in which both are None, and only Turbofan's modules read what was asked.
"""

import copy
import functools
from contextvars import ContextVar
from typing import Any

from megatron.core.transformer import TransformerConfig

from .._compat import Function
from .._compat.megatron import ENGINE_SWITCHES
from .._compat.megatron_hybrid import HYBRID_SWITCHES, PROJECTORS_SWITCHES, STACKS_CONTEXTS
from ._install import LinearOfConfig
from ._linear import _QuantizedLinear
from ._provider import _AttentionBesideQuantizedLinears
from ._spec import _LayerOfRun, classes_in

_OURS = (_QuantizedLinear, _AttentionBesideQuantizedLinears, _LayerOfRun, LinearOfConfig)
# A hybrid stack gives each layer a config of its own, also a layer that stays in 16 bits.
_is_in_our_block: ContextVar[bool] = ContextVar("is_in_our_block", default=False)


def _reads_as_none(name: str) -> property:
    return property(lambda _: None, lambda config, value: vars(config).update({name: value}))


@functools.cache
def _class_without_switches(kind: type) -> type:
    class View(kind):  # type: ignore[misc]
        __slots__ = ("whole",)
        fp8, fp4 = _reads_as_none("fp8"), _reads_as_none("fp4")
        fp8_param = _reads_as_none("fp8_param")
        # Our products take any number of rows.
        moe_router_padding_for_quantization = _reads_as_none("moe_router_padding_for_quantization")

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:  # for dataclasses.replace
            return kind(*args, **kwargs)

        def __reduce_ex__(self, protocol: object) -> tuple[Function, tuple[TransformerConfig]]:
            return _without_switches, (self.whole,)

        def __copy__(self) -> TransformerConfig:
            return _without_switches(copy.copy(self.whole))

    return View


def _without_switches(config: TransformerConfig) -> TransformerConfig:
    """It shares its fields with `config`, since training loops go on setting them once the model is built."""
    kind: type = type(config)
    view: TransformerConfig = object.__new__(_class_without_switches(kind))
    view.__dict__, view.whole = vars(config), config
    return view


def _quantizes_without_engine(spec: object) -> bool:
    classes = set(classes_in(spec))
    has_engines = any("transformer_engine" in kind.__module__ for kind in classes)
    return not has_engines and any(issubclass(kind, _OURS) for kind in classes)


def _hiding_the_switches(init: Function) -> Function:
    @functools.wraps(init)
    def wrapper(self: Any, config: TransformerConfig, *args: Any, **kwargs: Any) -> None:
        spec = args[0] if args else kwargs.get("spec", kwargs.get("submodules"))  # a block's, or a layer's
        specs = [spec, kwargs.get("hybrid_submodules")]
        if not ((config.fp8 or config.fp4) and (_is_in_our_block.get() or _quantizes_without_engine(specs))):
            return init(self, config, *args, **kwargs)  # type: ignore[no-any-return]
        outside = _is_in_our_block.set(True)
        try:
            init(self, _without_switches(config), *args, **kwargs)
        finally:
            _is_in_our_block.reset(outside)

    return wrapper


def _told_no_switches(make_context: Function) -> Function:
    """A hybrid stack goes by the exact class of each layer's config, so it holds no views of those."""

    @functools.wraps(make_context)
    def wrapper(config: TransformerConfig, *args: Any, **kwargs: Any) -> Any:
        return make_context(_without_switches(config) if _is_in_our_block.get() else config, *args, **kwargs)

    return wrapper


def keep_engine_out() -> None:
    for row in (ENGINE_SWITCHES, HYBRID_SWITCHES, PROJECTORS_SWITCHES):
        row.wrap(_hiding_the_switches)
    STACKS_CONTEXTS.wrap(_told_no_switches)
