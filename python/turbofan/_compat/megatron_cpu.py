"""The rows with which Megatron's launcher runs on the CPU, beyond those of `allow_cpu()`."""

from . import Patch
from .megatron import MEGATRON

_LAUNCHER = (0, 19)  # the first wheel that has it

PARSED_BACKEND = Patch(
    MEGATRON,
    "megatron.training.arguments:parse_args",
    everywhere=True,
    since=_LAUNCHER,
    symptom="Without a GPU the launcher stops, whatever --distributed-backend says.",
)
CUDA_IS_REQUIRED = Patch(
    MEGATRON,
    "megatron.training.initialize:initialize_megatron",
    everywhere=True,
    since=_LAUNCHER,
    symptom="The launcher asserts that there is a GPU.",
)
PROPERTIES = Patch(
    MEGATRON, "torch.cuda:get_device_properties", symptom="The launcher asks which GPU it has."
)
DEVICE_COUNT = Patch(
    MEGATRON, "torch.cuda:device_count", symptom="The launcher makes no parallel groups, and seeds nothing."
)
DEVICE_CALLS = Patch(
    MEGATRON,
    *(f"torch.cuda:{name}" for name in ("set_device", "set_stream", "empty_cache", "check_error")),
    "torch.accelerator.memory:empty_cache",
    "torch:Tensor.record_stream",
    symptom="The launcher chooses a GPU, and manages its memory.",
)
SIDE_STREAM = Patch(MEGATRON, "torch.cuda:Stream", symptom="Megatron makes a GPU's streams.")
ON_STREAM = Patch(MEGATRON, "torch.cuda:stream", symptom="Megatron switches among a GPU's streams.")
MEMORY_STATISTICS = Patch(
    MEGATRON, "torch.cuda:memory_stats", symptom="Logging to TensorBoard looks up a GPU's memory."
)
PROFILER_SWITCH = Patch(MEGATRON, "torch.cuda:cudart", symptom="--profile starts CUDA's profiler.")
GENERATOR_SEED = Patch(MEGATRON, "torch.cuda:manual_seed", symptom="Every rank's generators start alike.")
READ_GENERATOR = Patch(MEGATRON, "torch.cuda:get_rng_state", symptom="Saving reads a GPU's generator.")
WRITE_GENERATOR = Patch(MEGATRON, "torch.cuda:set_rng_state", symptom="Resuming sets a GPU's generator.")
