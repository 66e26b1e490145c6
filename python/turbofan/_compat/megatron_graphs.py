"""The rows of Megatron's CUDA graphs."""

from . import Mention, Name, Patch
from .megatron import MEGATRON

_TRANSFORMER = "megatron.core.transformer"
_GRAPHS = f"{_TRANSFORMER}.cuda_graphs"
_RANDOM = "megatron.core.tensor_parallel.random"

# ---- Generators

GENERATOR_REWIND = Name(
    MEGATRON,
    *(f"{_RANDOM}:_get_recompute_rng_states", f"{_RANDOM}:_replay_rng_states"),
    since=(0, 21),
    symptom="The generators of a graph-safe tracker cannot be put back.",
)
RECOMPUTED_DRAWS = Patch(
    MEGATRON,
    f"{_RANDOM}:CheckpointFunction.forward",
    since=(0, 21),
    needs=GENERATOR_REWIND,
    symptom="With a graph-safe generator tracker, a recompute draws other dropout masks than its forward.",
)
GENERATOR_IN_USE = Mention(
    MEGATRON,
    f"{_RANDOM}:_current_state_name",
    since=(0, 21),
    needs=GENERATOR_REWIND,
    symptom="Under sequence parallelism, the graphs of all tensor-parallel ranks draw the same dropout.",
)

# ---- A layer's graphs

CAPTURED_YET = Name(
    MEGATRON,
    f"{_GRAPHS}:_CudagraphGlobalRecord",
    since=(0, 21),
    needs=GENERATOR_IN_USE,
    symptom="A call that has no graph cannot tell whether it may still get one.",
)
GRAPH_CREATION = Patch(
    MEGATRON,
    f"{_GRAPHS}:_CudagraphGlobalRecord._create_cudagraphs",
    since=(0, 21),
    needs=CAPTURED_YET,
    symptom="The passes that warm a capture up move the generators, and the logs of losses and amaxes.",
)
RELEASED_BUFFERS = Patch(
    MEGATRON,
    f"{_GRAPHS}:make_weakref",
    since=(0, 21),
    needs=GRAPH_CREATION,
    symptom="Beside Transformer Engine, a graph's pool takes back an input that our backward will read.",
)
REPLAYED_MARKS = Patch(
    MEGATRON,
    f"{_GRAPHS}:_CudagraphReplayNode.backward",
    since=(0, 21),
    needs=RELEASED_BUFFERS,
    symptom="After a replay, DistributedDataParallel drops the gradients of the step's eager passes.",
)
GRAPHED_CALLS = Name(
    MEGATRON,
    f"{_TRANSFORMER}.module:GraphableMegatronModule._should_call_local_cudagraph",
    since=(0, 21),
    needs=REPLAYED_MARKS,
    symptom="Evaluation replays the graphs of training, and a layer is captured with its host syncs.",
    if_gone="cuda_graph_impl='local' is refused.",
)

# ---- install()

GRAPH_SETTINGS = Patch(
    MEGATRON,
    f"{_TRANSFORMER}:TransformerConfig.__post_init__",
    since=(0, 21),
    symptom="cuda_graph_impl='transformer_engine' needs that package, and the scope moe dropped tokens.",
)
ENGINES_TRACKER = Patch(
    MEGATRON,
    f"{_RANDOM}:initialize_rng_tracker",
    since=(0, 21),
    needs=RECOMPUTED_DRAWS,
    symptom="Without Transformer Engine, asking for its generator tracker gives one that no graph can take.",
)
ITERATION_GRAPH = Patch(
    MEGATRON,
    "megatron.core.full_cuda_graph:FullCudaGraphWrapper.__call__",
    since=(0, 21),
    symptom="An iteration's graph keeps its number of microbatches, and may lack the gather of the weights.",
)
OPTIMIZER_GRAPH_SETTINGS = Patch(
    MEGATRON,
    "megatron.core.optimizer:OptimizerConfig.validate",
    since=(0, 21),
    symptom="A step that waits for the GPU, or that has none, fails under optimizer_cuda_graph.",
)
OPTIMIZER_GRAPH = Patch(
    MEGATRON,
    "megatron.core.optimizer.optimizer_cuda_graph:OptimizerCudaGraphWrapper.__call__",
    since=(0, 21),
    symptom="The optimiser's graph goes on with the weight decay that it was captured with.",
)
