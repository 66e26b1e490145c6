"""The rows of the linear layers: their main_grad, their kept weights and their fusions."""

from . import Mention, Name, Patch, megatron
from .megatron import MEGATRON

_DDP = "megatron.core.distributed:DistributedDataParallel"

GRADIENT_BUFFERS = Patch(
    MEGATRON,
    f"{_DDP}.__init__",
    symptom="A fused weight gradient's placeholder is filled with zeros, and compiled layers do not fuse.",
)
ADDED_MARKS = Mention(
    MEGATRON,
    "megatron.core.distributed.distributed_data_parallel:grad_added_to_main_grad",
    "megatron.core.distributed.distributed_data_parallel:zero_out_wgrad",
    symptom="Megatron's hook adds a placeholder to main_grad, or leaves a gradient out.",
    if_gone="The layers leave every addition to that hook.",
)
HAS_APEX_FUSION = Patch(
    MEGATRON,
    "megatron.core.tensor_parallel.layers:_grad_accum_fusion_available",
    needs=megatron.PRODUCT,
    symptom="Without Apex, Megatron's own layers refuse gradient_accumulation_fusion.",
)
STOCK_PRODUCT = Patch(MEGATRON, *megatron.PRODUCT.targets, symptom="Megatron's own layers call Apex's GEMM.")
FUSED_EMBEDDING = Patch(
    MEGATRON,
    "megatron.core.tensor_parallel.layers:EmbeddingWithGradAccumulationFusion",
    since=(0, 21),
    symptom="With few tokens or many, the embedding makes a dense gradient.",
)
EMBEDDING_FUSION = Patch(
    MEGATRON,
    "megatron.core.tensor_parallel.layers:VocabParallelEmbedding._fuse_wgrad_accumulation",
    since=(0, 21),
    needs=FUSED_EMBEDDING,
    symptom="A tied embedding makes a dense gradient.",
)
FINISHED_GRADIENTS = Patch(
    MEGATRON,
    f"{_DDP}.finish_grad_sync",
    symptom="A quantised weight is kept through an update that no optimizer of torch's makes.",
    if_gone="No weight is kept.",
)
FIRST_MICROBATCH = Patch(
    MEGATRON,
    "megatron.core.transformer.module:MegatronModule.set_is_first_microbatch",
    needs=FINISHED_GRADIENTS,
    symptom="Each microbatch quantises the weights anew.",
)
GATHERED_PARAMETERS = Name(
    MEGATRON,
    "megatron.core.utils:ensure_params_ready",
    since=(0, 21),
    symptom="With overlap_param_gather, a fusion reads a weight that is still on its way.",
    if_gone="Linear layers that have a hook are not chained.",
)
