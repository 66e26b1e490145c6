"""Turbofan's operators as Megatron Core modules: `GPTModel(config, gpt_spec(config), ...)`."""

try:
    import megatron.core  # noqa: F401
except ModuleNotFoundError as error:
    # Any other missing module is one of Megatron's own dependencies, which its error names.
    if error.name not in ("megatron", "megatron.core"):
        raise
    raise ModuleNotFoundError(
        'turbofan.megatron needs megatron-core. Install it with: pip install "turbofan[megatron]"',
        name=error.name,
    ) from error

from . import _repairs
from ._attention import TurboLocalAttention
from ._cpu import allow_cpu
from ._linear import (
    Float8ColumnParallelLinear,
    Float8RowParallelLinear,
    MXFP4ColumnParallelLinear,
    MXFP4RowParallelLinear,
)
from ._norm import TurboNorm
from ._provider import TurboFloat8LocalSpecProvider, TurboLocalSpecProvider, TurboMXFP4LocalSpecProvider
from ._spec import gpt_spec, layer_spec

_repairs.repair_megatron()

__all__ = [
    "Float8ColumnParallelLinear",
    "Float8RowParallelLinear",
    "MXFP4ColumnParallelLinear",
    "MXFP4RowParallelLinear",
    "TurboFloat8LocalSpecProvider",
    "TurboLocalAttention",
    "TurboLocalSpecProvider",
    "TurboMXFP4LocalSpecProvider",
    "TurboNorm",
    "allow_cpu",
    "gpt_spec",
    "layer_spec",
]
