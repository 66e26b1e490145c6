"""A vision tower makes one packed attention call a layer, and gives eager's results."""

import copy
import importlib
import re
from pathlib import Path

import pytest
import torch
import transformers

import turbofan
from tests.hf.models import GROUPED, TOWER, assert_as_accurate, assert_same, attention_calls
from tests.hf.test_norms import pickled
from turbofan._accelerate.rewriting import rewrite
from turbofan.hf._towers import PackedTower, _packs_for_flash

SIZES = TOWER | {"num_hidden_layers": 2, "patch_size": 2, "initializer_range": 0.2}
QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 32}
QWEN |= {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1], "initializer_range": 0.2}
GRIDS = [[1, 6, 4], [1, 2, 8]]
# name: (its class, its config, the shape of its pixels, the sizes of its images)
TOWERS = {
    "qwen2_5_vl": ("Qwen2_5_VisionTransformerPretrainedModel", QWEN, (40, 24), {"grid_thw": GRIDS}),
    "video_llama_3": ("VideoLlama3VisionModel", SIZES, (40, 12), {"grid_thw": GRIDS, "merge_sizes": [1, 1]}),
    "pixtral": ("PixtralVisionModel", SIZES, (2, 3, 12, 16), {"image_sizes": [[12, 8], [4, 16]]}),
}


def tower(name, implementation, device="cpu"):
    kind, settings, _, _ = TOWERS[name]
    kind = getattr(importlib.import_module(f"transformers.models.{name}.modeling_{name}"), kind)
    if name == "pixtral" and not _packs_for_flash(kind.forward):
        pytest.skip("this release's Pixtral has no offsets, and keeps its mask")
    config = kind.config_class(**settings) if name != "qwen2_5_vl" else _qwen_config().vision_config
    torch.manual_seed(0)
    return kind._from_config(config, attn_implementation=implementation).to(device)


def _qwen_config():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
    text = GROUPED | {"head_dim": 8, "rope_parameters": rope}
    return transformers.Qwen2_5_VLConfig(text_config=text, vision_config=dict(QWEN), image_token_id=1)


def run(name, model, **options):
    _, _, shape, sizes = TOWERS[name]
    generator, weight = torch.Generator().manual_seed(1), next(model.parameters())
    pixels = torch.randn(shape, generator=generator).to(weight)
    sizes = {key: torch.tensor(value, device=weight.device) for key, value in sizes.items()}
    model.zero_grad()
    output = model(pixels, **sizes, **options)
    states = output.last_hidden_state
    (states * torch.randn(states.shape, generator=generator).to(states)).sum().backward()
    results = {"logits": states.detach()} | {key: p.grad for key, p in model.named_parameters()}
    return (results, output.attentions) if options.get("output_attentions") else results


def accelerated(name):
    model = tower(name, "sdpa")
    assert "packing" in turbofan.accelerate(model).replaced
    return model


def switched(name):
    model = tower(name, "eager")
    model.set_attn_implementation("turbofan")
    return model


def loaded(name):
    return tower(name, "turbofan")


def loaded_accelerated_and_pickled(name):
    model = loaded(name)
    turbofan.accelerate(model)
    return pickled(model)


@pytest.mark.parametrize("make", [loaded, switched, accelerated, loaded_accelerated_and_pickled])
@pytest.mark.parametrize("name", TOWERS)
def test_one_packed_call_a_layer(name, make):
    model, expected = make(name), run(name, tower(name, "eager"))
    with attention_calls() as calls:
        assert_same(run(name, model), expected)
    assert calls == [{"varlen"}] * 2
    model.set_attn_implementation("eager")
    with attention_calls() as calls:
        assert_same(run(name, model), expected)
    assert calls == []


@pytest.mark.parametrize("name", TOWERS)
def test_in_bf16(name, device):
    assert_as_accurate(accelerated(name).to(device), tower(name, "eager", device), lambda m: run(name, m))


@pytest.mark.parametrize("name", ["video_llama_3", "pixtral"])
@pytest.mark.filterwarnings("ignore:turbofan's attention weights")
def test_weights_come_as_in_eager_attention(name):
    model = loaded(name).train()
    model.gradient_checkpointing_enable()
    (actual, weights), (expected, wanted) = (
        run(name, each, output_attentions=True) for each in (model, tower(name, "eager"))
    )
    assert_same(actual, expected)
    assert len(wanted) == 2
    torch.testing.assert_close(weights, wanted)


def test_the_texts_offsets_do_not_reach_the_tower():
    torch.manual_seed(0)
    eager = transformers.AutoModelForImageTextToText.from_config(_qwen_config(), attn_implementation="eager")
    model = copy.deepcopy(eager)
    turbofan.accelerate(model)
    # As many tokens as the tower has patches.
    ids = torch.tensor([[2, *[1] * 6, 3, *[1] * 4, *range(4, 32)]])
    inputs = {"input_ids": ids, "pixel_values": torch.randn(40, 24), "image_grid_thw": torch.tensor(GRIDS)}
    inputs["mm_token_type_ids"] = (ids == 1).int()
    offsets = torch.tensor([0, 30, 40], dtype=torch.int32)
    with attention_calls() as calls:
        logits = model(**inputs, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    assert calls[:3] == [{"varlen"}, {"varlen"}, {"varlen", "causal"}]
    assert_same({"logits": logits[:, :30]}, {"logits": eager(**inputs).logits[:, :30]})


def test_offsets_divide_each_row():
    packing = PackedTower()._at_offsets(torch.tensor([0, 2, 5]), 2, 5)
    assert packing.offsets_q.tolist() == [0, 2, 5, 7, 10]


def test_a_compiled_layer_is_one_graph(fresh_compiler):
    model, expected = loaded("qwen2_5_vl"), run("qwen2_5_vl", tower("qwen2_5_vl", "eager"))
    for block in model.blocks:
        block.attn.compile(fullgraph=True, backend="aot_eager")
    assert_same(run("qwen2_5_vl", model), expected)


@pytest.mark.programs
def test_every_tower_that_packs_for_flash_attention_has_a_known_form():
    count = 0
    for path in sorted(Path(transformers.models.__file__).parent.glob("*/modeling_*.py")):
        text = path.read_text()
        if "is_flash_attention_requested" in text and re.search(r"\bcu_seq_lens_q=cu_seqlens", text):
            source = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            for kind in vars(source).values():
                if isinstance(kind, type) and _packs_for_flash(getattr(kind, "forward", None)):
                    assert len(rewrite(kind.forward, PackedTower._rules)[1]) == 1, kind
                    count += 1
    assert count >= 10
