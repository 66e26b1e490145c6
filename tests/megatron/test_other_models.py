"""After `install()`, Megatron's other models and specs are built from our modules, or refused by name."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch

pytest.importorskip("megatron.core.models.vision.vit_model")

from megatron.core.datasets.t5_dataset import T5MaskedWordPieceDataset
from megatron.core.extensions import transformer_engine as engine
from megatron.core.models.bert import bert_layer_specs
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.models.gpt.heterogeneous.heterogeneous_layer_specs import get_gpt_heterogeneous_layer_spec
from megatron.core.models.multimodal import llava_spec
from megatron.core.models.multimodal.llava_model import LLaVAModel
from megatron.core.models.T5 import t5_spec
from megatron.core.models.T5.t5_model import T5Model
from megatron.core.models.vision import vit_layer_specs
from megatron.core.models.vision.clip_vit_model import CLIPViTModel
from megatron.core.models.vision.multimodal_projector import MultimodalProjector
from megatron.core.models.vision.vit_model import ViTModel
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.heterogeneous.heterogeneous_config import HeterogeneousTransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from tests.megatron import models
from tests.megatron.models import (
    MODELS,
    engine_spec,
    installed,
    local_name,
    logits_and_gradients,
    make_config,
    make_model,
    needs_install,
    roughen,
)
from tests.megatron.test_fusion import assert_same
from turbofan.megatron import TurboLocalAttention, TurboNorm

on_cpu = models.on_cpu

pytestmark = needs_install

TOKENS = torch.randint(1, 64, (2, 12), generator=torch.Generator().manual_seed(1))
IS_PADDING = torch.arange(12) >= torch.tensor([[12], [7]])
IMAGES = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(1))
IMAGE_SIZES = {"patch_dim": 4, "img_h": 8, "img_w": 8}


@pytest.fixture(autouse=True)
def clip_stays_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)


def small(is_ours, **settings):
    impl = "transformer_engine" if is_ours else "local"
    return make_config(num_layers=1, kv_channels=16, transformer_impl=impl, **settings)


def groups():
    return {"pg_collection": ProcessGroupCollection.use_mpu_process_groups()}


def bert(is_ours):
    ours = bert_layer_specs.get_bert_layer_with_transformer_engine_spec
    spec = ours() if is_ours else bert_layer_specs.bert_layer_local_spec
    model = BertModel(small(is_ours), 0, spec, 64, 12, add_binary_head=False, **groups())
    assert model.attn_mask_dimensions == ("b11s" if is_ours else "b1ss")
    return model, lambda: model(TOKENS, ~IS_PADDING)[0][~IS_PADDING]


def t5(is_ours):
    suffix = "transformer_engine_default_spec" if is_ours else "local_spec"
    layers = [getattr(t5_spec, f"{side}_model_with_{suffix}")() for side in ("encoder", "decoder")]
    blocks = [TransformerBlockSubmodules([layer]) for layer in layers]
    model = T5Model(small(is_ours), small(is_ours), *blocks, 64, 12)
    source, target = TOKENS * ~IS_PADDING, TOKENS[:, :9]
    masks = T5MaskedWordPieceDataset.config_attention_mask(
        source, target, IS_PADDING, torch.zeros(2, 9, dtype=torch.bool), use_local=not is_ours
    )
    return model, lambda: model(source, target, *masks)


def vision_layer(is_ours):
    specs = vit_layer_specs
    return (
        specs.get_vit_layer_with_transformer_engine_spec()
        if is_ours
        else specs.get_vit_layer_with_local_spec()
    )


def clip(is_ours):
    norms = {} if is_ours else {"ln_pre_impl": WrappedTorchNorm}
    model = CLIPViTModel(small(is_ours), vision_layer(is_ours), **IMAGE_SIZES, **norms, **groups())
    return model, lambda: model(IMAGES, torch.zeros(1, 1, 5, 5, dtype=torch.bool))


def projectors_layers(is_ours):
    """As Megatron-LM's examples name them."""
    if is_ours:
        return MLPSubmodules(linear_fc1=engine.TEColumnParallelLinear, linear_fc2=engine.TERowParallelLinear)
    return MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)


def projector(is_ours):
    model = MultimodalProjector(small(is_ours), projectors_layers(is_ours), "mlp", 8)
    return model, lambda: model(IMAGES[0])


def results_of(model, call):
    y = call()
    (y * torch.randn(y.shape, generator=torch.Generator().manual_seed(2))).sum().backward()
    return {"y": y} | {local_name(name): weight.grad for name, weight in model.named_parameters()}


def assert_has_only_our_layers(model):
    kinds = {type(module) for module in model.modules()}
    assert [kind for kind in kinds if "transformer_engine" in kind.__module__] == []
    assert any(kind.__module__.startswith("turbofan.") for kind in kinds)


@pytest.mark.parametrize("build", [bert, t5, clip, projector])
def test_a_model_matches_its_local_spec(on_cpu, build):
    stock, call = build(False)
    expected = results_of(roughen(stock), call)
    with installed():
        ours, call = build(True)
        ours.load_state_dict(stock.state_dict(), strict=True)
        actual = results_of(ours, call)
    assert_has_only_our_layers(ours)
    # The keys' bias has no true gradient, so each error is held against the largest gradient.
    scale = max(t.abs().max().item() for t in expected.values() if t is not None)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6 * scale)


def test_a_vits_own_norms_are_ours(on_cpu):
    with installed():
        options = IMAGE_SIZES | groups() | {"use_merger": True, "pos_emb_type": "learned_absolute"}
        model = ViTModel(small(True), vision_layer(True), **options)
        results = results_of(model, lambda: model(IMAGES))
    assert isinstance(model.ln_pre, TurboNorm)
    assert isinstance(model.merger.pre_norm, TurboNorm)
    assert all(t.isfinite().all() and t.any() for t in results.values())


def test_llava_trains(on_cpu):
    with installed():
        language, vision = small(True), small(True)
        language.language_model_type, vision.vision_model_type = "llama", "clip"
        model = LLaVAModel(
            *(language, llava_spec.decoder_model_with_transformer_engine_default_spec(), 64, 32),
            *(vision, vision_layer(True), False, small(True), projectors_layers(True)),
            **IMAGE_SIZES | groups(),
            image_token_index=0,
        )
        tokens = TOKENS * (torch.arange(12) != 3)
        call = partial(
            model, IMAGES, tokens, tokens // 2, None, TOKENS, torch.ones(2, 12), image_token_index=0
        )
        results = results_of(model, lambda: call(num_image_tiles=torch.ones(2, dtype=torch.int))[0])
    assert_has_only_our_layers(model)
    assert sum(isinstance(module, TurboLocalAttention) for module in model.modules()) == 2
    assert all(t.isfinite().all() and t.any() for t in results.values())


@pytest.mark.parametrize("name", ["qk_rmsnorm", "moe", "mla"])
def test_a_spec_that_was_made_before_install_builds_the_same(on_cpu, name):
    config = make_config(**MODELS[name], transformer_impl="transformer_engine")
    early = engine_spec(config)
    with installed():
        actual, expected = make_model(lambda _: early, config), make_model(engine_spec, config)
        assert list(map(type, actual.modules())) == list(map(type, expected.modules()))
        assert_same(logits_and_gradients(actual), logits_and_gradients(expected))


def test_a_class_that_we_have_nothing_for_is_refused_by_name(on_cpu):
    with installed():
        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
        layer = replace(layer, submodules=replace(layer.submodules, pre_mlp_layernorm=engine.TELinear))
        with pytest.raises(NotImplementedError, match="in place of Transformer Engine's TELinear"):
            make_model(lambda _: layer, small(True))


def test_heterogeneous_layers_are_refused(on_cpu):
    halves = {"attention": {"n_heads_in_group": None}, "ffn": {"ffn_mult": None}}
    block = {name: half | {"no_op": False, "replace_with_linear": True} for name, half in halves.items()}
    config = HeterogeneousTransformerConfig(
        num_layers=1,
        hidden_size=64,
        num_attention_heads=4,
        heterogeneous_layers_config_encoded_json=json.dumps({"block_configs": [block]}),
    )
    with installed(), pytest.raises(NotImplementedError, match="heterogeneous"):
        get_gpt_heterogeneous_layer_spec(config, use_te=True)
