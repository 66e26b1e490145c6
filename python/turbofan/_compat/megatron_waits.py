"""Where a step of the launcher's waits for the GPU."""

from typing import Any

from . import Mention, Patch
from .megatron import MEGATRON

_RERUNS = "megatron.core.rerun_state_machine"
_INSTALLED: dict[str, Any] = {"since": (0, 21)}

FIRST_RUN = Mention(
    MEGATRON,
    f"{_RERUNS}:INITIAL_RUN",
    symptom="The next two rows cannot tell a step's first run from a rerun.",
    **_INSTALLED,
)
END_OF_RUN = Patch(
    MEGATRON,
    f"{_RERUNS}:RerunStateMachine.should_run_forward_backward",
    needs=FIRST_RUN,
    symptom="What the next row puts off is never checked.",
    **_INSTALLED,
)
RESULT_CHECK = Patch(
    MEGATRON,
    f"{_RERUNS}:RerunStateMachine.validate_result",
    needs=END_OF_RUN,
    symptom="Each check of a loss or of a bucket of gradients waits for the GPU.",
    **_INSTALLED,
)
RERUN_VOTE = Patch(
    MEGATRON,
    f"{_RERUNS}:RerunStateMachine._reduce_any",
    symptom="Each step sends a flag through the GPU and waits for it, though the run is one rank.",
    **_INSTALLED,
)
STEP_SUCCESS = Patch(
    MEGATRON,
    "megatron.training.utils.common_utils:logical_and_across_model_parallel_group",
    everywhere=True,
    symptom="Likewise for the step's success, where the model-parallel group is one rank.",
    **_INSTALLED,
)
STEP_STATISTIC = Patch(
    MEGATRON,
    "megatron.training.utils.common_utils:reduce_max_stat_across_model_parallel_group",
    everywhere=True,
    symptom="Likewise for the gradients' norm and the learning rate.",
    **_INSTALLED,
)
EXPERT_METRICS = Patch(
    MEGATRON,
    "megatron.core.transformer.moe.moe_logging:MoEMetricsTracker._sync_metrics",
    symptom="Each of the routers' losses takes three reductions a step, though the run is one rank.",
    **_INSTALLED,
)
NO_LOSS_SCALE = Mention(
    MEGATRON,
    "megatron.core.optimizer.optimizer:_scale_one",
    symptom="The launcher waits for Adam to end, to read a loss scale that is always 1.",
    **_INSTALLED,
)
STEP_LOG = Patch(
    MEGATRON,
    "megatron.training.training:training_log",
    everywhere=True,
    symptom="The launcher waits for Adam to end, to copy a zero to the GPU.",
    **_INSTALLED,
)
