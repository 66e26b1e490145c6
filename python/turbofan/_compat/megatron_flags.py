"""Where `install()` reads the launcher's flags and a run's configs, and reports on them."""

from typing import Any

from . import Name, Patch, Row, look_up
from .megatron import MEGATRON

_ARGUMENTS = "megatron.training.arguments"
_EXCHANGES = "megatron.core.transformer.moe.fused_a2a"
_INSTALLED: dict[str, Any] = {"since": (0, 21)}

ARGUMENT_CHECKS = Patch(
    MEGATRON,
    f"{_ARGUMENTS}:validate_args",
    everywhere=True,
    symptom="The launcher acts on flags that need Transformer Engine, and refusals come one at a time.",
    if_gone="install() raises.",
    when=lambda: look_up("megatron.training"),
    **_INSTALLED,
)
FP4_CHECK = Patch(
    MEGATRON,
    f"{_ARGUMENTS}:is_te_min_version",
    symptom="--fp4-format is refused without Transformer Engine.",
    **_INSTALLED,
)
PARSERS_FLAGS = Name(
    MEGATRON,
    "argparse:ArgumentParser()._option_string_actions",
    symptom="The next row cannot find a flag of the parser's.",
    **_INSTALLED,
)
PARSE_ARGUMENTS = Patch(
    MEGATRON,
    f"{_ARGUMENTS}:parse_args",
    needs=PARSERS_FLAGS,
    everywhere=True,
    symptom="The command line cannot name rowwise FP8, MXFP4 or FP8 attention.",
    **_INSTALLED,
)
WEIGHT_QUANTIZERS = Patch(
    MEGATRON,
    *(f"megatron.core.optimizer.distrib_optimizer:quantize_{kind}param_shard" for kind in ("", "nvfp4_")),
    symptom="With fp8_param_gather, the optimizer calls Transformer Engine although no weight is quantised.",
    **_INSTALLED,
)
NEEDED_EXTRA_STATE = Patch(
    MEGATRON,
    "megatron.training.checkpointing:_fp8_extra_state_is_persistent",
    symptom="--ckpt-drop-redundant-extra-state drops our amax histories, so delayed scaling starts afresh.",
    **_INSTALLED,
)
MODEL_SETUP = Patch(
    MEGATRON,
    "megatron.training.training:setup_model_and_optimizer",
    everywhere=True,
    symptom="The launcher does not print what runs.",
    **_INSTALLED,
)
PARAMETERS_NORM = Patch(
    MEGATRON,
    "megatron.training.utils.common_utils:_compute_norm_2",
    symptom="Without Transformer Engine and Apex, --log-params-norm waits for each parameter.",
    **_INSTALLED,
)
WIDER_PRODUCT = Patch(
    MEGATRON,
    "megatron.core.tensor_parallel.layers:_linear_forward",
    symptom="With --output-logit-dtype fp32, the first forward asks for Transformer Engine's GEMM.",
    **_INSTALLED,
)
LOGGED_MODULES = Patch(
    MEGATRON,
    *(f"megatron.training.{kind}_logging:LINEAR_TYPES" for kind in ("activation", "dgrad")),
    symptom="--save-activations-interval and --save-dgrads-interval fail without Transformer Engine.",
    **_INSTALLED,
)
FLEX_BACKENDS = Name(
    MEGATRON,
    *(f"{_EXCHANGES}:HAVE_{library}" for library in ("DEEP_EP", "DEEP_EP_V2", "HYBRIDEP")),
    symptom="The flex dispatcher gives way to the all-to-all one, although its library is there.",
    **_INSTALLED,
)
FLEX_LIBRARIES = dict(zip(("deepep", "deepepv2", "hybridep"), FLEX_BACKENDS.targets, strict=True))
PACKED_INDICES = Row(
    MEGATRON,
    "megatron.core.utils:tex",
    symptom="Only Transformer Engine's kernel splits a packed batch over context-parallel ranks.",
    **_INSTALLED,
)
