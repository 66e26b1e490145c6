"""Turbofan in Megatron Core: `install()`, or `GPTModel(config, gpt_spec(config), ...)`."""

from . import _script  # noqa: F401

# isort: split

from .._compat import megatron as _rows  # noqa: F401

# isort: split

from . import _checkpoints, _engine, _hybrid, _layer_graphs, _mask, _repairs, _rng, _spec, _stacked_moments
from ._attention import TurboLocalAttention
from ._cpu import allow_cpu
from ._hybrid import hybrid_spec
from ._install import install
from ._linear import (
    Float8ColumnParallelLinear,
    Float8RowParallelLinear,
    MXFP4ColumnParallelLinear,
    MXFP4RowParallelLinear,
    TurboColumnParallelLinear,
    TurboRowParallelLinear,
)
from ._norm import TurboNorm
from ._provider import TurboFloat8LocalSpecProvider, TurboLocalSpecProvider, TurboMXFP4LocalSpecProvider
from ._spec import gpt_spec, layer_spec

_repairs.repair_megatron()
_checkpoints.read_engines_checkpoints()
_stacked_moments.store_moments_by_expert()
_engine.keep_engine_out()
_mask.watch_forward_passes()
_layer_graphs.graph_our_layers()
_rng.rewind_for_recompute()
_spec.serve_multi_token_prediction()
_hybrid.check_hybrid_models()

__all__ = [
    "Float8ColumnParallelLinear",
    "Float8RowParallelLinear",
    "MXFP4ColumnParallelLinear",
    "MXFP4RowParallelLinear",
    "TurboColumnParallelLinear",
    "TurboFloat8LocalSpecProvider",
    "TurboLocalAttention",
    "TurboLocalSpecProvider",
    "TurboMXFP4LocalSpecProvider",
    "TurboNorm",
    "TurboRowParallelLinear",
    "allow_cpu",
    "gpt_spec",
    "hybrid_spec",
    "install",
    "layer_spec",
]
