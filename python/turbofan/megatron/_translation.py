"""After `install()`, a spec that names Transformer Engine's classes builds our modules in their place.

Such a spec has not asked our provider: Megatron makes its hybrid specs at import, and users write their own.
It is translated where a model, a block or a layer is built from it, and is itself left as it is.
"""

import functools
import sys
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.multi_latent_attention import MLASelfAttentionSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

from .._compat import Function, look_up
from .._compat import megatron_hybrid as rows
from ._experts import RoutedExperts
from ._latent import JoinedLatentAttention, LatentAttention
from ._mlp import FusedMLP
from ._self_attention import FusedSelfAttention
from ._spec import check_layer_settings, layer_class, parts_of, with_fused_modules

_ENGINE = "megatron.core.extensions.transformer_engine"
_INFERENCE = "megatron.core.tensor_parallel.inference_layers"


def _is_engines(part: object) -> bool:
    """Without that package, what Megatron derives from its classes are mocks."""
    if isinstance(part, type):
        return any("transformer_engine" in base.__module__ for base in part.__mro__)
    return type(part).__module__ == "unittest.mock"


def _engines_parts(spec: object) -> list[object]:
    return [part for part in parts_of(spec) if _is_engines(part)]


def _name_of(part: object) -> str:
    names = (
        name for module in (_ENGINE, _INFERENCE) for name, v in vars(sys.modules[module]).items() if v is part
    )
    return next(names, getattr(part, "__name__", "a subclass of one of its layers"))


class _Translator:
    def __init__(self, provider: Any) -> None:
        self.provider = provider
        self.stand_ins = [
            (look_up(f"{_ENGINE}:TEColumnParallelLinear"), provider.column_parallel_linear()),
            (look_up(f"{_ENGINE}:TERowParallelLinear"), provider.row_parallel_linear()),
            (
                look_up(f"{_ENGINE}:TELayerNormColumnParallelLinear"),
                provider.column_parallel_layer_norm_linear(),
            ),
            (look_up(f"{_ENGINE}:TEDotProductAttention"), provider.core_attention()),
            (look_up(f"{_ENGINE}:TEActivationOp"), provider.activation_func()),
            (look_up(f"{_ENGINE}:TENorm"), provider.layer_norm()),
            (rows.RESIDUAL_NORM.get(), provider.layer_norm()),
            # Without that package, its provider gives Apex's for q and k.
            (look_up("megatron.core.ops.norm.fused_layer_norm:FusedLayerNorm"), provider.layer_norm()),
        ]

    def __call__(self, spec: Any, config: TransformerConfig) -> Any:
        """Anything that names none of those classes is returned as it is."""
        if not _engines_parts(spec):
            return spec
        check_layer_settings("install()", config)
        spec = self._translate(spec, config)
        if left := _engines_parts(spec):
            raise NotImplementedError(
                f"install() has no module in place of Transformer Engine's "
                f"{', '.join(dict.fromkeys(map(_name_of, left)))}, which this spec names; name a module of "
                "Megatron's own or of TurboLocalSpecProvider there"
            )
        return spec

    def _translate(self, spec: Any, config: TransformerConfig) -> Any:
        for theirs, ours in self.stand_ins:
            if spec is theirs and spec is not None:
                return ours
        if not _engines_parts(spec):
            return spec
        if isinstance(spec, list):
            return [self._translate(part, config) for part in spec]
        if isinstance(spec, partial):
            keywords = {name: self._translate(part, config) for name, part in spec.keywords.items()}
            build = FusedMLP.as_mlp_submodule if spec.func == MLP.as_mlp_submodule else spec.func
            return partial(self._translate(build, config), *spec.args, **keywords)
        if isinstance(spec, type) or not is_dataclass(spec):
            return spec
        if isinstance(spec, TransformerLayerSubmodules):
            spec = with_fused_modules(replace(spec, mlp=self._with_our_experts(spec.mlp, config)))
        slots = {field.name: self._translate(getattr(spec, field.name), config) for field in fields(spec)}
        return replace(spec, **slots | self._special_slots(spec, slots, config))

    def _special_slots(self, spec: Any, slots: dict[str, Any], config: TransformerConfig) -> dict[str, Any]:
        """`slots` are the spec's own, translated."""
        if isinstance(spec, ModuleSpec) and isinstance(spec.submodules, TransformerLayerSubmodules):
            attention = slots["submodules"].self_attention
            # Another kind of mixer stays in Megatron's layer.
            is_known = getattr(attention, "module", attention) in (
                IdentityOp,
                FusedSelfAttention,
                LatentAttention,
                JoinedLatentAttention,
            )
            return {"module": layer_class(spec.module, config)} if is_known else {}
        if isinstance(spec, MLASelfAttentionSubmodules):
            whole = look_up(f"{_ENGINE}:TELinear")
            names = ("linear_q_down_proj", "linear_kv_down_proj")
            return {name: self.provider.linear() for name in names if slots[name] is whole}
        if "mla_fused_down_proj_layer" in slots:
            # A hybrid stack's spec has every kind of layer, and only those in a model's pattern are refused.
            lacking = [
                name for name, slot in slots.items() if name.endswith("layer") and _engines_parts(slot)
            ]
            return dict.fromkeys(lacking)
        return {}

    def _with_our_experts(self, mlp: Any, config: TransformerConfig) -> Any:
        if not (isinstance(mlp, partial) and mlp.func is MoELayer):
            return mlp
        parts = mlp.keywords["submodules"]
        experts, kind = parts.experts, getattr(parts.experts, "func", None)
        if kind in (TEGroupedMLP, SequentialMLP, RoutedExperts):
            # Without that package, a spec that asks for groups gets Megatron's own layers, one by one.
            is_apart = (
                _engines_parts(experts)
                if kind is SequentialMLP
                else not experts.keywords.get("stacked", True)
            )
            experts = self.provider.grouped_mlp_modules(config.moe_grouped_gemm and not is_apart)
        router = self.provider.moe_router() if parts.router is TopKRouter else None
        parts = replace(parts, experts=experts, router=router or parts.router)
        return partial(MoELayer, **mlp.keywords | {"submodules": parts})


def _translating(translate: _Translator, init: Function) -> Function:
    @functools.wraps(init)
    def wrapper(self: Any, config: TransformerConfig, *args: Any, **kwargs: Any) -> None:
        kwargs = {name: translate(value, config) for name, value in kwargs.items()}
        init(self, config, *(translate(value, config) for value in args), **kwargs)

    return wrapper


def _translating_the_stack(translate: _Translator, init: Function) -> Function:
    @functools.wraps(init)
    def wrapper(
        model: Any, config: TransformerConfig, hybrid_stack_spec: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if hybrid_stack_spec is None:
            from megatron.core.models.hybrid import hybrid_layer_specs as stock

            hybrid_stack_spec = stock.with_norm_backend(stock.hybrid_stack_spec, config.rmsnorm_impl)
        init(model, config, translate(hybrid_stack_spec, config), *args, **kwargs)

    return wrapper


def install(provider: Any) -> None:
    rows.SPEC_TAKERS.require()
    translate = _Translator(provider)
    rows.SPEC_TAKERS.wrap(partial(_translating, translate))
    rows.DEFAULT_STACK.wrap(partial(_translating_the_stack, translate))
