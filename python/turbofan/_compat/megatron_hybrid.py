"""The rows of HybridModel, and of specs that name Transformer Engine's classes outright."""

from . import Name, Patch
from .megatron import ENGINE_SWITCHES, MEGATRON

_MODEL = "megatron.core.models.hybrid.hybrid_model:HybridModel"
_STACK = "megatron.core.models.hybrid.hybrid_block:HybridStack"
_MAMBA_LAYER = "megatron.core.ssm.mamba_layer:MambaLayer"

HYBRID_PATTERN = Patch(
    MEGATRON,
    f"{_MODEL}.__init__",
    since=(0, 21),
    symptom="A layer whose own config differs from the spec's is built with the spec's precision and norms.",
    if_gone="hybrid_spec raises.",
)
HYBRID_SWITCHES = Patch(
    MEGATRON, f"{_STACK}.__init__", f"{_MAMBA_LAYER}.__init__", since=(0, 21), symptom=ENGINE_SWITCHES.symptom
)
PROJECTORS_SWITCHES = Patch(
    MEGATRON,
    "megatron.core.models.vision.multimodal_projector:MultimodalProjector.__init__",
    since=(0, 21),
    symptom="With fp8 set, a multimodal projector runs our layers under Transformer Engine's autocast.",
)
STACKS_CONTEXTS = Patch(
    MEGATRON,
    "megatron.core.models.hybrid.hybrid_block:get_fp8_context",
    since=(0, 21),
    symptom="With fp8_param, our layers are built inside Transformer Engine's context for FP8 parameters.",
)

# ---- install()

DEFAULT_STACK = Patch(
    MEGATRON,
    f"{_MODEL}.__init__",
    since=(0, 21),
    symptom="The model's pattern is not checked against Megatron's own stack spec.",
)
SPEC_TAKERS = Patch(
    MEGATRON,
    *ENGINE_SWITCHES.targets,
    *HYBRID_SWITCHES.targets,
    *PROJECTORS_SWITCHES.targets,
    since=(0, 21),
    symptom="A spec that names Transformer Engine's classes builds those, beside ours.",
    if_gone="install() raises.",
)
RESIDUAL_NORM = Name(
    MEGATRON,
    "megatron.core.extensions.transformer_engine_spec_provider:_TENormWithResidual",
    since=(0, 21),
    symptom="A spec that was made before install(), for MLA or for experts, is refused.",
)
