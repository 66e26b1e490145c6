"""The rows of the router."""

from . import Name, Row
from .megatron import MEGATRON

_ROUTER = "megatron.core.transformer.moe.router"
_STOCK = "The router stays Megatron's."

FUSED_ROUTER = Row(
    MEGATRON,
    f"{_ROUTER}:TopKRouter",
    since=(0, 21),
    symptom="Older routers weigh and log their losses in other ways.",
)
FP32_EXPERT_BIAS = Name(
    MEGATRON,
    f"{_ROUTER}:TopKRouter._maintain_float32_expert_bias",
    since=(0, 21),
    symptom="A 16-bit model's expert bias loses its small updates.",
    if_gone=_STOCK,
)
METRIC_SLOT = Name(
    MEGATRON,
    f"{_ROUTER}:TopKRouter._get_metric_layer_number",
    since=(0, 21),
    symptom="The losses of multi-token prediction's routers are logged as other layers'.",
    if_gone=_STOCK,
)
