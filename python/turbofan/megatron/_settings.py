"""One wording for the Megatron settings that Turbofan refuses."""

from collections.abc import Mapping
from typing import NoReturn

from megatron.core.transformer import TransformerConfig


def refuse(who: str, setting: str, value: object, remedy: str) -> NoReturn:
    raise NotImplementedError(f"{who} does not support {setting}={value!r}; {remedy}")


def require_settings(who: str, config: TransformerConfig, supported: Mapping[str, object]) -> None:
    """Refuse a config in which a setting differs from its one supported value.

    A setting that is None, or that this release of Megatron lacks, is off.
    """
    for setting, wanted in supported.items():
        value = getattr(config, setting, None)
        if value is not None and value != wanted:
            refuse(who, setting, value, f"set {setting}={wanted!r} in the config")
