"""`accelerate(model, fp8=recipe)`."""

import copy
import pickle

import pytest

pytest.importorskip("transformers")

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import turbofan
from tests.hf.models import GROUPED, Recorder, batch, build, logits_and_gradients
from tests.linear.reference import assert_same_products
from tests.support.reference import snr
from turbofan._accelerate import float8
from turbofan.nn import Float8Linear

RECIPES = ["tensorwise", "rowwise", "blockwise", "delayed"]
PROJECTIONS = {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
MILD = {"initializer_range": 0.05}


def in_fp8(model, recipe):
    """Whatever the layers' sizes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(float8, "MIN_WIDTH", 0)
        return turbofan.accelerate(model, fp8=recipe)


def llama(recipe, device, name="llama"):
    model = build(name, "eager", **MILD).to(device)
    in_fp8(model, recipe)
    return model


def from_config(name, **settings):
    config = transformers.AutoConfig.for_model(name, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def counted(model, inputs):
    with Recorder() as recorder:
        results = logits_and_gradients(model, inputs)
    return results, recorder.calls


def assert_near(actual, expected):
    """As near as FP8 leaves them, and no nearer. Small tensors are noisy, so they count together."""
    assert actual.keys() == expected.keys()
    sizes = {name: t.numel() for name, t in expected.items() if t is not None}
    ratios = {name: snr(actual[name], expected[name]) for name, size in sizes.items() if size > 256}
    small = [name for name in sizes if name not in ratios]
    ratios["small"] = snr(*(torch.cat([r[name].flatten() for name in small]) for r in (actual, expected)))
    assert min(ratios.values()) > 12, ratios
    assert ratios["logits"] < 60


def assert_equal(actual, expected):
    """To the order of attention's sums on a GPU, and the few FP8 codes that it can flip."""
    for name, t in expected.items():
        assert snr(actual[name], t) > 30 if t.is_cuda else torch.equal(actual[name], t), name


@pytest.mark.parametrize(("name", "recipe"), [*(("llama", r) for r in RECIPES), ("qwen3", "tensorwise")])
def test_the_blocks_run_in_fp8_and_the_model_stays(device, name, recipe):
    stock = build(name, "eager", tie_word_embeddings=True, **MILD).to(device)
    model, inputs = copy.deepcopy(stock), batch("none", device)
    parameters = dict(model.named_parameters())
    report = in_fp8(model, recipe)
    converted = [key for key, module in model.named_modules() if isinstance(module, Float8Linear)]
    assert converted == report.replaced["fp8"]
    assert len(converted) == 14
    assert {key.rpartition(".")[2] for key in converted} == PROJECTIONS
    assert report.left["fp8"] == {"lm_head": "it is outside the model's blocks"}
    assert all(a is b for a, b in zip(model.parameters(), parameters.values(), strict=True))
    assert list(model.state_dict()) == list(stock.state_dict())
    model.load_state_dict(stock.state_dict())
    assert in_fp8(model, recipe).entries == report.entries

    expected = logits_and_gradients(stock, inputs)
    for _ in range(2):
        actual, calls = counted(model, inputs)
        assert_near(actual, expected)
    # A layer has four products: q, k and v; o; gate and up; down. Each quantises its weight. The norm and
    # the activation write three of the other eight operands.
    assert calls.count("turbofan::_quantized_mm") == 2 * 4 * 3
    assert calls.count("turbofan::_quantize_operand") == 2 * (4 + 5)
    assert calls.count("turbofan::_record_amaxes") == (2 * 4 if recipe == "delayed" else 0)
    assert_equal(logits_and_gradients(pickle.loads(pickle.dumps(model)), inputs), counted(model, inputs)[0])


@pytest.mark.parametrize("recipe", RECIPES[:3])
def test_every_element_of_a_fused_mlp(device, recipe):
    mlp = llama(recipe, device).bfloat16().model.layers[0].mlp
    x, dy = torch.randn(2, 24, 32, device=device, dtype=torch.bfloat16)
    options = {"recipe": recipe, "format": mlp.up_proj.format}

    def composed(x):
        h = turbofan.fp8_linear(x, torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), **options)
        return turbofan.fp8_linear(turbofan.glu(*h.chunk(2, -1)), mlp.down_proj.weight, **options)

    def passes(function):
        y = function(x.requires_grad_())
        dx, gate, up, down = torch.autograd.grad(y, [x, *mlp.parameters()], dy)
        return [y, dx, torch.cat([gate, up, down.T])]

    assert_same_products(passes(mlp), [t.detach().cpu().double() for t in passes(composed)])


def test_hooks_see_their_layers(device):
    model, seen = build("llama", "eager", **MILD).to(device), {}
    inputs = batch("none", device)
    expected = logits_and_gradients(model, inputs)
    layers = [model.model.layers[0].self_attn.k_proj, model.model.layers[1].mlp.up_proj]
    for layer in layers:
        layer.register_forward_hook(lambda module, args, y: seen.update({module: (args[0], y)}))
    in_fp8(model, "rowwise")
    assert_near(logits_and_gradients(model, inputs), expected)
    for layer in layers:
        x, y = seen[layer]
        assert torch.equal(y, turbofan.fp8_linear(x, layer.weight, recipe="rowwise"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(device, reentrant):
    plain, inputs = llama("delayed", device), batch("none", device) | {"use_cache": False}
    model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (plain, model):
        each.forward = torch.autocast(device, torch.bfloat16)(each.forward)
    for _ in range(2):
        actual, expected = (logits_and_gradients(each, inputs) for each in (model, plain))
        assert actual["logits"].dtype == torch.bfloat16
        assert_equal(actual, expected)


def test_decoding_is_not_quantised(device):
    model = llama("tensorwise", device).eval()
    with Recorder() as recorder:
        tokens = model.generate(**batch("ones", device, 4), max_new_tokens=2)
    stock = build("llama", "eager", **MILD).to(device).eval()
    assert torch.equal(tokens, stock.generate(**batch("ones", device, 4), max_new_tokens=2))
    assert "turbofan::_quantize_operand" not in recorder.calls


@pytest.mark.parametrize("adapts_first", [False, True])
def test_lora(device, monkeypatch, adapts_first):
    peft = pytest.importorskip("peft")
    monkeypatch.setattr(float8, "MIN_WIDTH", 4)

    def adapted(model):
        torch.manual_seed(3)
        return peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        )

    stock, model = adapted(build("llama", "eager", **MILD)), build("llama", "eager", **MILD)
    model = adapted(model) if adapts_first else model
    turbofan.accelerate(model, fp8="delayed")
    model = model if adapts_first else adapted(model)
    converted = {key.rpartition(".")[2] for key, m in model.named_modules() if isinstance(m, Float8Linear)}
    assert converted == {"base_layer"}
    assert list(model.state_dict()) == list(stock.state_dict())
    assert_near(*(logits_and_gradients(each.to(device), batch("none", device)) for each in (model, stock)))


@pytest.mark.parametrize(("name", "recipe"), [("mixtral", "blockwise"), ("gpt_oss", "delayed")])
def test_experts_take_the_recipe_and_routers_do_not(device, name, recipe):
    """Every token takes both experts, so that rounding changes no route."""
    stock = from_config(name, **GROUPED | MILD, num_local_experts=2, num_experts_per_tok=2).to(device)
    model, inputs = copy.deepcopy(stock), batch("none", device)
    names = in_fp8(model, recipe).replaced["fp8"]
    assert {key.rpartition(".")[2] for key in names} == {"q_proj", "k_proj", "v_proj", "o_proj", "experts"}
    assert_near(*(logits_and_gradients(each, inputs) for each in (model, stock)))
    routed = torch.randn(9, 32), torch.tensor([[0, 1]]).repeat(9, 1), torch.rand(9, 2)
    ours, theirs = (m.model.layers[0].mlp.experts(*(t.to(device) for t in routed)) for m in (model, stock))
    assert 18 < snr(ours, theirs) < 40


def sized(name, width, features, heads, kv_heads, head_dim, **more):
    sizes = {"hidden_size": width, "intermediate_size": features, "head_dim": head_dim}
    with torch.device("meta"):
        return from_config(
            name,
            num_hidden_layers=1,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            **sizes,
            **more,
        )


def test_which_real_models_are_large_enough():
    report = turbofan.accelerate(sized("llama", 2048, 8192, 32, 8, 64), fp8="delayed")  # Llama-3.2-1B
    assert len(report.replaced["fp8"]) == 7

    report = turbofan.accelerate(sized("qwen3", 1024, 3072, 16, 8, 128), fp8="tensorwise")  # Qwen3-0.6B
    assert "fp8" not in report.replaced
    assert "1024 -> 4096 is too small" in report.left["fp8"]["model.layers.0.self_attn.k_proj"]
    assert "in * out / (in + out) is 768, under 1024" in str(report)

    model = sized("qwen3_moe", 2048, 6144, 32, 4, 128, moe_intermediate_size=768, num_experts=8)
    report = turbofan.accelerate(model, fp8="blockwise")  # Qwen3-30B-A3B
    assert len(report.replaced["fp8"]) == 4
    assert "2048 -> 1536 and 768 -> 2048 is too small" in report.left["fp8"]["model.layers.0.mlp.experts"]


class Block(torch.nn.Module):
    def __init__(self, embedding):
        super().__init__()
        for name in ("first", "router", "gate", "tied", "aux_head", "img_mod", "wide", "normed", "own"):
            self.add_module(name, torch.nn.Linear(8, 8))
        self.experts = torch.nn.ModuleList([torch.nn.Sequential(torch.nn.Linear(8, 8))])
        self.tied.weight, self.own = embedding.weight, Float8Linear(8, 8, recipe="rowwise")
        self.wide.double()
        torch.nn.utils.parametrizations.weight_norm(self.normed)


def test_what_is_left_in_a_plain_model():
    embedding, head = torch.nn.Embedding(8, 8), torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in "ab"))
    report = in_fp8(torch.nn.Sequential(embedding, Block(embedding), Block(embedding), head), "tensorwise")
    assert report.replaced["fp8"] == ["1.first", "1.experts.0.0", "2.first", "2.experts.0.0"]
    assert {name: why for name, why in report.left["fp8"].items() if name[0] != "2"} == {
        "1.router": "it is a router",
        "1.gate": "it is a router",
        "1.tied": "it is tied to an embedding",
        "1.aux_head": "it is a head",
        "1.img_mod": "it modulates a norm",
        "1.wide": "its weight is no plain tensor of float32, bfloat16 or float16",
        "1.normed": "it is no plain torch.nn.Linear",
        "1.own": "it already has the recipe 'rowwise'",
        "3.0": "it is outside the model's blocks",
        "3.1": "it is outside the model's blocks",
    }


@pytest.mark.parametrize("recipe", ["fp8", True, "mxfp4"])
def test_a_bad_recipe_changes_nothing(recipe):
    model = torch.nn.Sequential(torch.nn.RMSNorm(8))
    with pytest.raises(ValueError, match=f"fp8 is {recipe!r}; it must be one of None, 'tensorwise'"):
        turbofan.accelerate(model, fp8=recipe)
    assert type(model[0]) is torch.nn.RMSNorm


def test_compiled(device, fresh_compiler):
    plain = build("llama", "eager", num_hidden_layers=1, **MILD).to(device)
    in_fp8(plain, "delayed")
    model, inputs = copy.deepcopy(plain), batch("none", device) | {"use_cache": False}
    model.compile(fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_equal(*(logits_and_gradients(each, inputs) for each in (model, plain)))
    histories = [each.model.layers[0].mlp.down_proj.amax_history for each in (model, plain)]
    assert histories[1].any()
    torch.testing.assert_close(*histories, rtol=0.05, atol=0)


def sharded_steps(device):
    """Both ranks have one batch, so the mean of their gradients is that of each."""
    mesh, inputs = init_device_mesh(device, (dist.get_world_size(),)), batch("none", device)
    for shards_first in (False, True):
        plain, model = llama("delayed", device), build("llama", "eager", **MILD).to(device)
        if not shards_first:
            in_fp8(model, "delayed")
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        assert len(in_fp8(model, "delayed").replaced["fp8"]) == 14
        for _ in range(2):
            actual, expected = (logits_and_gradients(each, inputs) for each in (model, plain))
            assert_equal({k: t if k == "logits" else t.full_tensor() for k, t in actual.items()}, expected)


def test_fsdp2(ranks, device):
    ranks(2, device).run(sharded_steps, device)
