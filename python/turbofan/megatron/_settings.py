"""Reading Megatron's settings, and one wording for those that Turbofan refuses."""

from collections.abc import Mapping
from typing import Any, NoReturn

from megatron.core.transformer import TransformerConfig

from ..ops._checks import check_choice as check_choice


def refuse(who: str, setting: str, value: object, remedy: str) -> NoReturn:
    raise NotImplementedError(f"{who} does not support {setting}={value!r}; {remedy}")


def setting_of(config: TransformerConfig, name: str) -> Any:
    """What was asked for, even where _engine.py hides it from Megatron. None if this release lacks it."""
    return vars(config).get(name, getattr(config, name, None))


def require_settings(who: str, config: TransformerConfig, supported: Mapping[str, object]) -> None:
    """Refuse a config in which a setting differs from its one supported value.

    A setting that is None, or that this release of Megatron lacks, is off.
    """
    for setting, wanted in supported.items():
        value = setting_of(config, setting)
        if value is not None and value != wanted:
            refuse(who, setting, value, f"set {setting}={wanted!r} in the config")


def require_quantizing_provider(who: str, config: TransformerConfig) -> None:
    """For a model with Megatron's own linear layers, which would ignore `fp8` and `fp4`."""
    for switch, provider in (("fp8", "TurboFloat8LocalSpecProvider"), ("fp4", "TurboMXFP4LocalSpecProvider")):
        if value := setting_of(config, switch):
            refuse(who, switch, value, f"set {switch}=None in the config, or pass {provider}()")


def stays_in_bf16(config: TransformerConfig, index: int) -> bool:
    """Whether `first_last_layers_bf16` names this layer. `index` counts over all stages, from 0."""
    end = config.num_layers - config.num_layers_at_end_in_bf16
    return bool(config.first_last_layers_bf16) and not config.num_layers_at_start_in_bf16 <= index < end
