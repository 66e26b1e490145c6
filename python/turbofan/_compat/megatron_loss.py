"""The rows of the output layer and its loss."""

from . import Name, Patch
from .megatron import MEGATRON

_GPT = "megatron.core.models.gpt.gpt_model"
_HYBRID = "megatron.core.models.hybrid.hybrid_model"
_LOSSES = "megatron.core.ops.loss"
_UNFUSED = "The output layer is called as usual, and only the loss is ours."

BATCH_INVARIANCE = Name(
    MEGATRON,
    "megatron.core.transformer.custom_layers.batch_invariant_kernels:is_batch_invariant_mode_enabled",
    since=(0, 21),
    symptom="A batch-invariant loss depends on how the vocabulary is split.",
    if_gone="The loss stays Megatron's.",
)
PARALLEL_LOSS = Patch(
    MEGATRON,
    f"{_LOSSES}.cross_entropy:vocab_parallel_cross_entropy",
    everywhere=True,
    since=(0, 21),
    symptom="The loss makes fp32 copies of the logits, and smooths over one rank's classes.",
)
CHOICE_OF_LOSS = Patch(
    MEGATRON,
    f"{_LOSSES}.backends:select_cross_entropy",
    everywhere=True,
    since=(0, 21),
    symptom="cross_entropy_fusion_impl='te' needs Transformer Engine.",
)
LAUNCHERS_LOSS = Patch(
    MEGATRON,
    "megatron.training.arguments:validate_args",
    everywhere=True,
    since=(0, 21),
    symptom="--cross-entropy-fusion-impl te asks Transformer Engine for its version.",
)
PLAIN_LOSS = Name(
    MEGATRON,
    f"{_LOSSES}.cross_entropy:unfused_cross_entropy",
    since=(0, 21),
    symptom="The fused head passes over a loss of the user's.",
    if_gone=_UNFUSED,
)
LOGIT_SCALE = Name(
    MEGATRON,
    f"{_GPT}:GPTModel._scale_logits",
    since=(0, 21),
    symptom="The fused head passes over a scaling of the user's.",
    if_gone=_UNFUSED,
)
OBSERVERS = Name(
    MEGATRON,
    "megatron.core.tensor_observation:is_observing_tensor",
    since=(0, 21),
    symptom="Metrics of the logits get none.",
    if_gone=_UNFUSED,
)
HEAD = Patch(
    MEGATRON,
    *(f"{_GPT}:GPTModel._postprocess", f"{_HYBRID}:HybridModel.forward"),
    since=(0, 21),
    symptom="The output layer is not fused with the loss, which takes twice the memory.",
)
MTP_HEADS = Patch(
    MEGATRON,
    *(f"{_GPT}:process_mtp_loss", f"{_HYBRID}:process_mtp_loss"),
    since=(0, 21),
    symptom="The heads of multi-token prediction are not fused with their losses.",
)
