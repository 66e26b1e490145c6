"""The rows of the layer of experts, and of its dispatchers."""

from . import Name, Patch
from .megatron import MEGATRON

_TRANSFORMER = "megatron.core.transformer"
_LAYER = f"{_TRANSFORMER}.moe.moe_layer"
_DISPATCHERS = f"{_TRANSFORMER}.moe.token_dispatcher"
_ALL_TO_ALL = f"{_DISPATCHERS}:MoEAlltoAllTokenDispatcher"

RECOMPUTED_EXPERTS = Name(
    MEGATRON,
    f"{_LAYER}:precision_aware_checkpoint",
    since=(0, 21),
    symptom="Our layer of experts cannot recompute itself.",
    if_gone="Specs build Megatron's layer.",
)
LATENT_ENGINE = Patch(
    MEGATRON,
    f"{_LAYER}:HAVE_TE",
    since=(0, 21),
    symptom="moe_latent_size is refused without Transformer Engine.",
)
LATENT_LINEAR = Patch(
    MEGATRON, f"{_LAYER}:TELinear", since=(0, 21), symptom="The latent projections are Transformer Engine's."
)
LATENT_NORM = Patch(
    MEGATRON, f"{_LAYER}:TENorm", since=(0, 21), symptom="The latent norm is Transformer Engine's."
)
OBSERVED_SCOPE = Patch(
    MEGATRON,
    "megatron.core.tensor_observation:capture_tensor_observations",
    everywhere=True,
    since=(0, 21),
    symptom="Asking whether the router is observed breaks a compiled graph.",
)

# ---- install()

FP8_EXPERTS_CHECK = Patch(
    MEGATRON,
    f"{_TRANSFORMER}.transformer_config:is_te_min_version",
    since=(0, 21),
    symptom="A config with FP8 and experts is refused without Transformer Engine.",
)
FUSED_PERMUTATIONS = Patch(
    MEGATRON,
    *(f"{_DISPATCHERS}:{name}" for name in ("permute", "unpermute", "sort_chunks_by_idxs")),
    since=(0, 21),
    symptom="With moe_permute_fusion, Megatron's dispatchers ask for Transformer Engine's kernels.",
    if_gone="None of them is replaced, since one reads the order that another writes.",
)

# ---- allow_cpu

DISPATCHERS_DEVICE = Patch(
    MEGATRON, f"{_ALL_TO_ALL}.__init__", symptom="The all-to-all dispatcher names the device cuda outright."
)
DISPATCHERS_STREAM = Patch(
    MEGATRON, f"{_ALL_TO_ALL}.cuda_dtoh_stream", symptom="The all-to-all dispatcher makes a GPU's stream."
)
DISPATCHERS_WAIT = Patch(
    MEGATRON,
    f"{_ALL_TO_ALL}._maybe_dtoh_and_synchronize",
    symptom="The all-to-all dispatcher copies its sizes on a GPU's stream.",
)
UNEVEN_GATHER = Patch(
    MEGATRON,
    "megatron.core.tensor_parallel.mappings:_gather_along_first_dim",
    symptom="gloo cannot gather the unequal shares that an all-to-all leaves with tensor-parallel experts.",
)
