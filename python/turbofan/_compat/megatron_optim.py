"""Where `install()` puts our optimiser into Megatron."""

from typing import Any

from . import Name, Patch
from .megatron import MEGATRON

_PACKAGE = "megatron.core.optimizer"
_CLASSES, _STATISTICS = f"{_PACKAGE}.optimizer", f"{_PACKAGE}.clip_grads"
_DISTRIBUTED = f"{_PACKAGE}.distrib_optimizer:DistributedOptimizer"
_FLOAT16 = f"{_CLASSES}:Float16OptimizerWithFloat16Params"
_INSTALLED: dict[str, Any] = {"since": (0, 21)}

ADAM_BUILDER = Patch(
    MEGATRON,
    f"{_PACKAGE}:_get_megatron_optimizer_based_on_param_groups",
    symptom="Adam is torch's unfused one, or Transformer Engine's or Apex's.",
    **_INSTALLED,
)

# Each row from here on needs the one before, so a step is fused only if all its parts are.

GRADIENT_NORM = Patch(
    MEGATRON,
    f"{_STATISTICS}:get_grad_norm_fp32",
    everywhere=True,
    symptom="Without Transformer Engine and Apex, the gradients' norm waits for each tensor.",
    **_INSTALLED,
)
GRADIENT_CLIP = Patch(
    MEGATRON,
    f"{_STATISTICS}:clip_grad_by_total_norm_fp32",
    needs=GRADIENT_NORM,
    everywhere=True,
    symptom="Clipping takes a pass of its own, and may refuse a norm that is a tensor.",
    **_INSTALLED,
)
PADDING_ZEROS = Name(
    MEGATRON,
    f"{_STATISTICS}:_gtp_pad_zero_count",
    needs=GRADIENT_CLIP,
    symptom="The next row counts a weight's padding among the zeros.",
    **_INSTALLED,
)
ZERO_COUNT = Patch(
    MEGATRON,
    f"{_STATISTICS}:count_zeros_fp32",
    needs=PADDING_ZEROS,
    everywhere=True,
    symptom="Counting the gradients' zeros takes several launches for each tensor.",
    **_INSTALLED,
)
GRADIENT_SHARD = Name(
    MEGATRON,
    f"{_DISTRIBUTED}._model_grad_shard",
    needs=ZERO_COUNT,
    symptom="The next row cannot find this rank's part of a gradient.",
    **_INSTALLED,
)
GRADIENT_COPY = Patch(
    MEGATRON,
    *(f"{kind}._copy_model_grads_to_main_grads" for kind in (_DISTRIBUTED, _FLOAT16)),
    needs=GRADIENT_SHARD,
    symptom="16-bit gradients are copied to fp32, one by one.",
    **_INSTALLED,
)
GRADIENT_UNSCALE = Patch(
    MEGATRON,
    f"{_CLASSES}:MixedPrecisionOptimizer._unscale_main_grads_and_check_for_nan",
    needs=GRADIENT_COPY,
    symptom="Loss scaling rewrites the gradients, which must be fp32 for that.",
    **_INSTALLED,
)
WEIGHT_COPY = Patch(
    MEGATRON,
    *(f"{kind}._copy_main_params_to_model_params" for kind in (_DISTRIBUTED, _FLOAT16)),
    needs=GRADIENT_UNSCALE,
    symptom="The master weights are read again, and copied to the model one by one.",
    **_INSTALLED,
)
OPTIMIZER_STEPS = Patch(
    MEGATRON,
    *(f"{_CLASSES}:{kind}Optimizer.step" for kind in ("Chained", "MixedPrecision", "FP32")),
    needs=WEIGHT_COPY,
    symptom="Unscaling, clipping and the copies each take a pass of their own.",
    **_INSTALLED,
)

# The precision-aware optimizer is ours only if the last of these holds, which needs all the others.

SAVED_STATE = Patch(
    MEGATRON,
    f"{_DISTRIBUTED}._get_main_param_and_optimizer_states",
    needs=OPTIMIZER_STEPS,
    symptom="Checkpoints take 16-bit state from Transformer Engine's Adam, or without its scales.",
    **_INSTALLED,
)
LOADED_STATE = Patch(
    MEGATRON,
    f"{_DISTRIBUTED}._set_main_param_and_optimizer_states",
    needs=SAVED_STATE,
    symptom="The same for loading, and a checkpoint's remainders are taken for master weights.",
    **_INSTALLED,
)
SAVED_REMAINDERS = Patch(
    MEGATRON,
    f"{_DISTRIBUTED}.sharded_param_state_dp_reshardable",
    needs=LOADED_STATE,
    symptom="The default format has whole master weights, where Transformer Engine expects remainders.",
    **_INSTALLED,
)
RELOADED_MASTERS = Patch(
    MEGATRON,
    f"{_DISTRIBUTED}._copy_model_params_to_main_params",
    needs=SAVED_REMAINDERS,
    symptom="reload_model_params leaves the master weights that Adam holds as they were.",
    **_INSTALLED,
)
OFFLOADED_SHARDS = Patch(
    MEGATRON,
    f"{_CLASSES}:MegatronOptimizer.offload_to_cpu",
    needs=RELOADED_MASTERS,
    symptom="After offloading, Adam updates copies of the model's parameters.",
    **_INSTALLED,
)
PRECISION_CHECKS = Patch(
    MEGATRON,
    f"{_PACKAGE}:OptimizerConfig.validate",
    needs=OFFLOADED_SHARDS,
    symptom="The precision-aware optimizer needs Transformer Engine.",
    **_INSTALLED,
)
PRECISION_DEFAULTS = Patch(
    MEGATRON,
    f"{_PACKAGE}:OptimizerConfig.finalize_optimizer_config",
    needs=PRECISION_CHECKS,
    symptom="Without Transformer Engine, store_param_remainders is switched off.",
    **_INSTALLED,
)

WEIGHTS_FOR_NORM = Patch(
    MEGATRON,
    "megatron.training.utils.common_utils:_get_param_data",
    symptom="With the precision-aware optimizer, --log-params-norm leaves out all bf16 parameters.",
    **_INSTALLED,
)
