"""What must happen when the target of a row of the layer of experts is gone."""

from megatron.core.transformer.moe import moe_utils, token_dispatcher
from megatron.core.transformer.moe.moe_layer import MoELayer

from tests.compat.without import EXPERTS, gpt, on_megatron
from turbofan.megatron import install


@on_megatron
def recomputed_experts(row):
    assert type(gpt(**EXPERTS).decoder.layers[0].mlp) is MoELayer


def fused_permutations(row):
    install()
    assert token_dispatcher.unpermute is moe_utils.unpermute
