"""`output_attentions`, however it is asked for."""

import pytest
import torch
from transformers import Pix2StructVisionConfig, Pix2StructVisionModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.falcon import modeling_falcon

from tests.hf.models import TOKENS, assert_same, attention_calls, batch, build, logits_and_gradients

NAMES = ["llama", "gpt2", "gpt_bigcode", "nemotron", "persimmon", "stablelm", "granite_swa", "gpt_oss"]
if hasattr(modeling_falcon, "ALL_ATTENTION_FUNCTIONS"):  # not yet in transformers 5.17
    NAMES.append("falcon")


def assert_same_weights(ours, eager, layers=2):
    assert len(eager) == layers
    torch.testing.assert_close(ours, eager, rtol=0, atol=1e-5)


@pytest.mark.parametrize("asked_by", ["keyword", "config"])
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_the_weights_are_eager_attentions(name, asked_by, device):
    inputs = batch("right", device) | ({"output_attentions": True} if asked_by == "keyword" else {})
    inputs["attention_mask"][1:, :-3] = 1  # each window has a key
    changes = {"output_attentions": True} if asked_by == "config" else {}
    ours, eager = (build(name, kind, **changes).to(device)(**inputs) for kind in ("turbofan", "eager"))
    assert_same_weights(ours.attentions, eager.attentions)
    assert_same({"logits": ours.logits}, {"logits": eager.logits})


def gradients_of_a_loss_on_the_weights(model, inputs):
    model.zero_grad()
    weights = torch.stack(model(**inputs, output_attentions=True).attentions)
    factors = torch.randn(weights.shape, generator=torch.Generator().manual_seed(2))
    (weights * factors.to(weights)).sum().backward()
    return {"weights": weights.detach()} | {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "granite_swa", "t5"])
def test_a_loss_on_the_weights_has_eager_attentions_gradients(name, device):
    """Those have grouped heads, softcap, sinks inside and outside the weights, and a trained bias."""
    inputs = batch("right", device)
    inputs["attention_mask"][1:, :-3] = 1  # each window has a key
    models = [build(name, kind).to(device) for kind in ("turbofan", "eager")]
    if name == "t5":
        models = [model.get_encoder() for model in models]
    assert_same(*(gradients_of_a_loss_on_the_weights(model, inputs) for model in models))


def test_a_loss_on_dropped_weights(device):
    q, k, v = torch.randn(3, 2, 2, 9, 16, device=device).unbind()
    attend = ALL_ATTENTION_FUNCTIONS["turbofan"]
    _, ours = attend(
        torch.nn.Identity(), q.requires_grad_(), k.requires_grad_(), v, dropout=0.5, output_attentions=True
    )
    exact = (q @ k.mT / 4).softmax(-1) * (ours != 0) * 2
    assert (ours == 0).any()
    factors = torch.randn_like(exact)
    torch.testing.assert_close(*((w, *torch.autograd.grad(w, (q, k), factors)) for w in (ours, exact)))


@torch.no_grad()
def test_cross_attention_and_generation(device):
    inputs = batch("right", device, 9) | {"encoder_hidden_states": torch.randn(3, 5, 32, device=device)}
    ours, eager = (
        build("gpt2", kind, add_cross_attention=True)
        .to(device)
        .generate(**inputs, max_new_tokens=2, output_attentions=True, return_dict_in_generate=True)
        for kind in ("turbofan", "eager")
    )
    assert_same_weights(ours.attentions[1], eager.attentions[1])
    ours, eager = (
        build("gpt2", kind, add_cross_attention=True).to(device)(**inputs, output_attentions=True)
        for kind in ("turbofan", "eager")
    )
    assert_same_weights(ours.cross_attentions, eager.cross_attentions)


def test_no_weights_are_made_unasked(device):
    model, inputs = build("gpt2", "turbofan").to(device), batch("none", device)
    model(**inputs, output_attentions=True)
    with attention_calls() as calls:
        model(**inputs, output_hidden_states=True)
    assert calls == [{"causal"}, {"causal"}]


@torch.no_grad()
def test_weights_without_the_sink_show_the_outputs_dropout(device):
    model = build("granite_swa", "turbofan", attention_dropout=0.5, num_hidden_layers=1).to(device)
    layer, seen = model.model.layers[0].self_attn, {}
    layer.sinks.fill_(-50)  # the output is then the weights times the values
    layer.v_proj.register_forward_hook(lambda _, args, result: seen.update(v=result))
    layer.o_proj.register_forward_pre_hook(lambda _, args: seen.update(out=args[0]))
    (weights,) = model(**batch("none", device), output_attentions=True).attentions
    values = seen["v"].view(3, TOKENS, 2, 16).transpose(1, 2).repeat_interleave(2, 1)
    assert (weights.diagonal(0, 2, 3) == 0).any()
    assert_same({"out": seen["out"]}, {"out": (weights @ values).transpose(1, 2).flatten(2)})


def test_a_checkpoint_repeats_a_recorded_packed_forward(device):
    """The second forward runs outside the call that asked for weights."""
    ours, eager = (build("gpt2", kind).to(device) for kind in ("turbofan", "eager"))
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    positions = (torch.arange(TOKENS, device=device) % 9).expand(3, -1)
    inputs = batch("none", device) | {
        "position_ids": positions,
        "use_cache": False,
        "output_attentions": True,
    }
    assert_same(logits_and_gradients(ours, inputs), logits_and_gradients(eager, inputs))


@pytest.mark.parametrize("part", ["whole", "each layer"])
@pytest.mark.usefixtures("fresh_compiler")
@torch.no_grad()
def test_compiled(part, device):
    ours, eager = (build("gpt2", kind, num_hidden_layers=1).to(device) for kind in ("turbofan", "eager"))
    inputs = batch("right", device) | {"use_cache": False}
    ours(**inputs, output_attentions=True)  # installs transformers' hooks, which a compiler cannot
    if part == "each layer":
        ours.transformer.h[0].compile(backend="eager")
    else:
        ours.compile(backend="eager", fullgraph=part == "whole")
    assert ours(**inputs).attentions is None
    assert_same_weights(*(model(**inputs, output_attentions=True).attentions for model in (ours, eager)), 1)


@pytest.mark.usefixtures("fresh_compiler")
@torch.no_grad()
def test_compiled_before_any_weights_were_asked_for(device):
    ours, eager = (build("gpt2", kind, num_hidden_layers=1).to(device) for kind in ("turbofan", "eager"))
    ids, compiled = batch("none", device)["input_ids"], torch.compile(ours, backend="eager")
    assert compiled(ids).attentions is None
    assert_same_weights(*(model(ids, output_attentions=True).attentions for model in (compiled, eager)), 1)


def without_collector(name, kind, device):
    """The model, its layer and its inputs."""
    if name == "falcon":
        model = build(name, kind, num_hidden_layers=1).to(device)
        return model, model.transformer.h[0], batch("none", device) | {"use_cache": False}
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "patch_embed_hidden_size": 8,
        "d_ff": 32,
        "d_kv": 16,
        "num_attention_heads": 2,
    }
    config = Pix2StructVisionConfig(
        **sizes, num_hidden_layers=1, initializer_range=0.2, attn_implementation=kind
    )
    model = Pix2StructVisionModel(config).to(device).eval()
    return model, model.encoder.layer[0], {"flattened_patches": 1 + torch.rand(2, 7, 10).to(device)}


@pytest.mark.parametrize("part", ["whole", "with graph breaks", "each layer"])
@pytest.mark.parametrize("name", ["pix2struct", *{"falcon"} & {*NAMES}])
@pytest.mark.usefixtures("fresh_compiler")
@torch.no_grad()
def test_compiled_models_that_have_no_collector(name, part, device):
    (ours, layer, inputs), (eager, _, _) = (without_collector(name, k, device) for k in ("turbofan", "eager"))
    made_weights = []

    def backend(graph, _):
        calls = [node for node in graph.graph.nodes if "flash_attn" in str(node.target)]

        def run(*arguments):
            made_weights.extend(len(call.meta["example_value"]) > 1 for call in calls)
            return graph(*arguments)

        return run

    if part == "with graph breaks":
        next(m for m in layer.modules() if isinstance(m, torch.nn.Linear)).register_forward_hook(
            lambda *_: torch._dynamo.graph_break()
        )
    (layer if part == "each layer" else ours).compile(backend=backend, fullgraph=part != "with graph breaks")
    for _ in range(2):
        assert ours(**inputs).attentions is None
        assert_same_weights(*(m(**inputs, output_attentions=True).attentions for m in (ours, eager)), 1)
    assert made_weights == [False, True] * 2


@pytest.mark.usefixtures("fresh_compiler")
def test_a_layer_that_is_not_recorded_compiles_whole(device):
    ours, eager = (build("gpt2", kind, num_hidden_layers=1).to(device) for kind in ("turbofan", "eager"))
    ours.transformer.h[0].compile(backend="eager", fullgraph=True)
    inputs = batch("right", device) | {"use_cache": False}
    assert_same(logits_and_gradients(ours, inputs), logits_and_gradients(eager, inputs))
