"""A pickle names each class and function by its module, so those of 0.1.0 cannot move."""

import pytest
import torch

NAMED_BY_PICKLES = {
    "turbofan.nn": "FusedRMSNorm GemmaRMSNorm LayerNorm RMSNorm _load_weight",
    "turbofan._self_attention": "SelfAttention",
    "turbofan.ops._fp8_config": "Float8QuantConfig Format ScaleDtype ScalingGranularity ScalingStrategy",
    "turbofan.hf._norms": "_blank",
    "turbofan.hf._norm_probe": "Formula",
    "turbofan.megatron._attention": "TurboLocalAttention",
    "turbofan.megatron._latent": "SplitLatentAttention",
    "turbofan.megatron._layer": "Chain FinalNorm FusedResidualLayer",
    "turbofan.megatron._linear": "Float8ColumnParallelLinear Float8RowParallelLinear "
    "MXFP4ColumnParallelLinear MXFP4RowParallelLinear",
    "turbofan.megatron._norm": "TurboNorm",
    "turbofan.megatron._provider": "TurboFloat8LocalSpecProvider TurboLocalSpecProvider "
    "TurboMXFP4LocalSpecProvider _AttentionBesideQuantizedLinears",
}


@pytest.mark.parametrize("path", NAMED_BY_PICKLES)
def test_it_has_not_moved(path):
    module = pytest.importorskip(path)
    assert {getattr(module, name).__module__ for name in NAMED_BY_PICKLES[path].split()} == {path}


def test_a_spec_with_a_chain_builds_the_same_model():
    layer = pytest.importorskip("turbofan.megatron._layer")
    from megatron.core.transformer import ModuleSpec

    from tests.megatron.models import logits_and_gradients, make_config, make_model, megatron_running
    from turbofan.megatron import gpt_spec

    def as_pickled(config):
        spec, params = gpt_spec(config), {"chain": layer.Chain()}
        for each in spec.layer_specs:
            each.params = params
        spec.layer_norm = ModuleSpec(module=layer.FinalNorm, params=params | {"build": spec.layer_norm})
        return spec

    with megatron_running("cpu"):
        results = [logits_and_gradients(make_model(spec, make_config())) for spec in (as_pickled, gpt_spec)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
