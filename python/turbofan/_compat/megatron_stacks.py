"""The rows by which stacked experts' optimizer state is stored as if each expert had its own parameters.

Each row needs the one before, and experts are stacked only if the last one holds. Before 0.19,
`moe_grouped_gemm` means another module, with other parameters.
"""

from typing import Any

from . import Name, Patch
from .megatron import MEGATRON

_PACKAGE = "megatron.core.optimizer"
_DISTRIBUTED = f"{_PACKAGE}.distrib_optimizer:DistributedOptimizer"
_PLAIN = (f"{_PACKAGE}.optimizer:Float16OptimizerWithFloat16Params", f"{_PACKAGE}.optimizer:FP32Optimizer")
_STACKED: dict[str, Any] = {"since": (0, 19), "if_gone": "Experts are not stacked."}

BUFFER_LAYOUT = Name(
    MEGATRON,
    f"{_DISTRIBUTED}._compute_per_buffer_param_layout",
    symptom="The next rows cannot tell where an expert's own parameters would lie.",
    **_STACKED,
)
SAVED_BUCKETS = Patch(
    MEGATRON,
    f"{_DISTRIBUTED}.sharded_param_state_dp_reshardable",
    needs=BUFFER_LAYOUT,
    symptom="The distributed optimizer's default format permutes the moments of stacked experts.",
    **_STACKED,
)
SAVED_BUFFERS = Patch(
    MEGATRON,
    f"{_DISTRIBUTED}.get_parameter_state_dp_zero",
    needs=SAVED_BUCKETS,
    symptom="The distributed optimizer's own file has the moments of stacked experts in another order.",
    **_STACKED,
)
LOADED_BUFFERS = Patch(
    MEGATRON,
    f"{_DISTRIBUTED}.load_parameter_state_from_dp_zero",
    needs=SAVED_BUFFERS,
    symptom="Loading that file permutes the moments of stacked experts.",
    **_STACKED,
)
RELOADED_WEIGHTS = Patch(
    MEGATRON,
    f"{_DISTRIBUTED}._build_model_param_to_state_dict_param_map",
    needs=LOADED_BUFFERS,
    symptom="reload_model_params does not find stacked experts in a state dict.",
    **_STACKED,
)
UPCYCLED_STATE = Patch(
    MEGATRON,
    "megatron.core.transformer.moe.upcycling_utils:_convert_to_moe_state_dict",
    needs=RELOADED_WEIGHTS,
    symptom="After install(), upcycling leaves stacked experts at their initial values.",
    **_STACKED,
)
SAVED_STATES = Patch(
    MEGATRON,
    *(f"{kind}.state_dict" for kind in _PLAIN),
    needs=UPCYCLED_STATE,
    symptom="The local spec refuses a plain optimizer's state dict of stacked experts.",
    **_STACKED,
)
LOADED_STATES = Patch(
    MEGATRON,
    *(f"{kind}.load_state_dict" for kind in _PLAIN),
    needs=SAVED_STATES,
    symptom="Stacked experts refuse a plain optimizer's state dict of the local spec.",
    **_STACKED,
)
FORMATS_BY_NAME = Patch(
    MEGATRON,
    f"{_DISTRIBUTED}.sharded_param_state_fully_reshardable",
    *(f"{kind}.sharded_state_dict" for kind in _PLAIN),
    needs=LOADED_STATES,
    symptom="The formats that go by name get the earlier rows' order, and take it for the model's.",
    **_STACKED,
)
PARAMETER_GROUPS = Patch(
    MEGATRON,
    f"{_PACKAGE}:_get_param_groups",
    needs=FORMATS_BY_NAME,
    everywhere=True,
    symptom="Muon leaves stacked experts to Adam, and Megatron's FSDP saves all ranks' experts as the same.",
    **_STACKED,
)
