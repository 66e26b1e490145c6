"""The rows by which models after `install()` have Transformer Engine's parameters, and save what it loads."""

from . import Name, Patch
from .megatron import MEGATRON

_MLA = "megatron.core.transformer.multi_latent_attention"
_OPTIMIZERS = "megatron.core.optimizer"

WHOLE_PROJECTIONS = Patch(
    MEGATRON,
    f"{_MLA}:TELinear",
    since=(0, 21),
    symptom="MLA refuses our down projections, whose class it checks by identity.",
)
NORMED_PROJECTION = Patch(
    MEGATRON,
    f"{_MLA}:TELayerNormColumnParallelLinear",
    since=(0, 21),
    symptom="Under mla_down_proj_fusion, MLA refuses our down projection likewise.",
)
JOINED_PROJECTION = Name(
    MEGATRON,
    f"{_MLA}:FusedMLASelfAttention._qkv_down_projection",
    since=(0, 21),
    symptom="Under mla_down_proj_fusion and tensor parallelism, gradients lack part of the rotary key's.",
    if_gone="Building such a layer raises.",
)
STORED_STEPS = Patch(
    MEGATRON,
    f"{_OPTIMIZERS}.distrib_optimizer:DistributedOptimizer.state_dict",
    f"{_OPTIMIZERS}.optimizer:Float16OptimizerWithFloat16Params.state_dict",
    f"{_OPTIMIZERS}.optimizer:FP32Optimizer.state_dict",
    since=(0, 21),
    symptom="Transformer Engine's Adam fails on state that was saved on a machine without it.",
)
