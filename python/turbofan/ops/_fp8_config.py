"""`flash_attn_fp8_func`'s `fp8_config`, with the fields and defaults that Primus-Turbo gives it."""

__all__ = ["Float8QuantConfig", "Format", "ScaleDtype", "ScalingGranularity", "ScalingStrategy"]

from dataclasses import dataclass
from enum import Enum, auto


class Format(Enum):
    """The FP8 encoding. HYBRID is E4M3 forward and E5M2 backward."""

    E4M3 = auto()
    E5M2 = auto()
    HYBRID = auto()


class ScalingGranularity(Enum):
    """Which elements share a scale."""

    TENSORWISE = auto()
    ROWWISE = auto()
    BLOCKWISE = auto()
    MX_BLOCKWISE = auto()


class ScalingStrategy(Enum):
    """DYNAMIC takes each scale from the values at hand."""

    DYNAMIC = auto()


class ScaleDtype(Enum):
    """What a scale must fit. Attention's are powers of two, which fit both."""

    FP32 = auto()
    E8M0 = auto()


@dataclass(unsafe_hash=True)
class Float8QuantConfig:
    """How to quantise to FP8.

    Attention takes `Float8QuantConfig(granularity=ScalingGranularity.BLOCKWISE, block_size=64)`, with either
    `scale_dtype`, and refuses the rest.
    """

    format: Format = Format.E4M3
    granularity: ScalingGranularity = ScalingGranularity.TENSORWISE
    strategy: ScalingStrategy = ScalingStrategy.DYNAMIC
    scale_dtype: ScaleDtype = ScaleDtype.FP32
    block_size: int | None = None


def check_attention_config(config: object) -> None:
    if config is None:
        return
    if not isinstance(config, Float8QuantConfig):
        raise TypeError(
            f"fp8_config is a {type(config).__name__}; it must be a turbofan.Float8QuantConfig or None"
        )
    for name, value, allowed in (
        ("format", config.format, (Format.E4M3,)),
        ("granularity", config.granularity, (ScalingGranularity.BLOCKWISE,)),
        ("strategy", config.strategy, (ScalingStrategy.DYNAMIC,)),
        ("scale_dtype", config.scale_dtype, (ScaleDtype.FP32, ScaleDtype.E8M0)),
        ("block_size", config.block_size, (64,)),
    ):
        if value not in allowed:
            choices = " or ".join(map(str, allowed))
            raise ValueError(f"fp8_config.{name} is {value!r}; attention takes {choices}, or fp8_config=None")
