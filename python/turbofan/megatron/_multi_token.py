"""Multi-token prediction behind Turbofan's layers.

Megatron builds it around a layer's spec, but takes its three norms from a provider that it makes itself.
Those refuse sequence parallelism, a zero-centred gain and the launcher's default `persist_layer_norm`.
"""

import functools
from typing import Any

from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from ._layer import FusedResidualLayer
from ._norm import TurboNorm
from ._patching import Function, classes_in, wrap_everywhere
from ._provider import TurboLocalSpecProvider


def _with_our_provider(build: Function) -> Function:
    @functools.wraps(build)
    def wrapper(
        config: TransformerConfig, spec: Any, use_transformer_engine: bool, *args: Any, **kwargs: Any
    ) -> Any:
        if TurboNorm not in classes_in(spec):
            return build(config, spec, use_transformer_engine, *args, **kwargs)
        provider = TurboLocalSpecProvider()
        return gpt_layer_specs.get_gpt_mtp_block_spec_for_backend(config, spec, provider, *args, **kwargs)

    return wrapper


def _taking_our_layer(build: Function) -> Function:
    """Megatron takes a layer's spec only if that names its own class, but any block's last layer."""

    @functools.wraps(build)
    def wrapper(config: TransformerConfig, spec: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(spec, ModuleSpec) and spec.module is FusedResidualLayer:
            spec = TransformerBlockSubmodules(layer_specs=[spec])
        return build(config, spec, *args, **kwargs)

    return wrapper


def serve_multi_token_prediction() -> None:
    wrap_everywhere(gpt_layer_specs.get_gpt_mtp_block_spec, _with_our_provider)
    wrap_everywhere(gpt_layer_specs.get_gpt_mtp_block_spec_for_backend, _taking_our_layer)
