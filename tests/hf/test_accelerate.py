"""What `turbofan.accelerate` promises of a transformers model."""

import copy
import functools

import peft
import pytest
import torch
import transformers

import turbofan
from tests.hf.models import assert_as_accurate, assert_same, batch, logits_and_gradients
from tests.hf.sweep import assert_same_step, check, labelled, loss_and_gradients, tiny
from tests.hf.test_norms import pickled
from tests.support.watcher import Recorder

# The parts that each has, beside its norms, RoPE and attention. Phi's MLP has no gate, and no add before it.
PARTS = {
    "llama": {"mlp", "residual"},
    "mistral": {"mlp", "residual"},
    "qwen2": {"mlp", "residual"},
    "qwen3": {"mlp", "residual", "qk_norm"},
    "gemma2": {"mlp", "residual"},
    "gemma3_text": {"mlp", "residual", "qk_norm"},
    "phi": set(),
    "phi3": {"mlp", "residual"},
    "mixtral": {"experts", "residual"},
    "qwen3_moe": {"experts", "residual", "qk_norm"},
    "gpt_oss": {"experts", "residual"},
}
# Between them, these have every route.
SAMPLE = ["qwen3", "gemma3_text", "phi", "phi3", "qwen3_moe", "gpt_oss"]


@functools.cache
def _built(name):
    # With every expert chosen, rounding cannot change a route.
    return tiny(name, **({"num_experts_per_tok": 4} if "experts" in PARTS[name] else {}))


def eager_model(name, device="cpu"):
    return copy.deepcopy(_built(name)).to(device)


def ours_and_eager(name, device="cpu"):
    model = eager_model(name, device)
    turbofan.accelerate(model)
    return model, eager_model(name, device)


def many_tokens(device="cpu"):
    return labelled("right", device, rows=4) | {"use_cache": False}


def kernels_and_step(model, device="cpu"):
    with Recorder() as recorder:
        step = loss_and_gradients(model, many_tokens(device))
    return recorder.ours, step


def assert_alike(model, eager):
    """Returns the kernels that ran."""
    kernels, step = kernels_and_step(model)
    assert_same_step(step, loss_and_gradients(eager, many_tokens()))
    return kernels


@pytest.mark.parametrize("name", PARTS)
def test_the_main_models_get_every_part(name):
    report, kernels = check(name)
    assert report.replaced.keys() >= PARTS[name] | {"norm", "rope", "attention"}
    assert all(len(report.replaced[part]) == 2 for part in PARTS[name] | {"rope", "attention"})
    assert {(e.part, e.reason) for e in report.entries if e.reason} <= {("mlp", "it has no gate")}
    assert ("mlp" in report.left) == (name == "phi")
    assert kernels.count("_attn_fwd") == 2
    assert kernels.count("_rope_fwd") >= 2
    # The q and k norms run in RoPE's kernel.
    assert kernels.count("_norm_fwd") == len(report.replaced["norm"]) - 4 * ("qk_norm" in PARTS[name])
    assert ("_grouped_fwd" in kernels) == ("experts" in PARTS[name])
    assert "_glu_produce" in kernels or "mlp" not in PARTS[name]


@pytest.mark.parametrize("name", SAMPLE)
@pytest.mark.parametrize("rows", [1, 4])
def test_in_bf16(name, rows, device):
    inputs = {key: t.repeat(rows, 1) for key, t in batch("right", device).items()}
    run = functools.partial(logits_and_gradients, inputs=inputs, counted=inputs["attention_mask"])
    assert_as_accurate(*ours_and_eager(name, device), run)


@pytest.mark.parametrize("name", SAMPLE)
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
def test_under_autocast(name, weights, device):
    inputs = many_tokens(device)

    def run(model, is_cast):
        with torch.autocast(device, torch.bfloat16, enabled=is_cast), Recorder() as recorder:
            output = model(**inputs, output_hidden_states=True)
        output.loss.backward()
        gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        return gradients, [t.dtype for t in (output.loss, gradients, *output.hidden_states)], recorder.ours

    exact = run(eager_model(name, device), False)[0]
    (actual, dtypes, kernels), (unfused, eager_dtypes, _) = (
        run(model.to(weights), True) for model in ours_and_eager(name, device)
    )
    assert dtypes == eager_dtypes
    assert {"_norm_fwd", "_rope_fwd", "_attn_fwd"} <= set(kernels)
    assert (actual - exact).norm() <= 2 * (unfused - exact).norm() + 2**-7 * exact.norm()


@pytest.mark.parametrize(
    "parameters",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "yarn", "factor": 2.0},
        {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4},
    ],
    ids=lambda parameters: parameters["rope_type"],
)
def test_scaled_rope(parameters):
    rope = parameters | {"rope_theta": 1e4, "original_max_position_embeddings": 8}
    eager = tiny("llama", rope_parameters=rope, max_position_embeddings=16)
    model = copy.deepcopy(eager)
    turbofan.accelerate(model)
    assert "_rope_fwd" in assert_alike(model, eager)


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
def test_only_that_model_changes(name):
    model = eager_model(name)
    other = type(model)(model.config)
    classes, (_, before) = [type(module) for module in other.modules()], kernels_and_step(other)
    random_state = torch.get_rng_state()
    turbofan.accelerate(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    kernels, after = kernels_and_step(other)
    assert kernels == []
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert [type(module) for module in type(other)(other.config).modules()] == classes


@pytest.mark.parametrize("name", ["gemma3_text", "gpt_oss"])
def test_parameters_names_ties_and_checkpoints_stay(name, tmp_path):
    def identities():
        tensors = model.state_dict(keep_vars=True) | dict(model.named_modules())
        return [(key, id(value)) for key, value in tensors.items()]

    model = tiny(name, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "before")
    before, decayed = identities(), transformers.Trainer.get_decay_parameter_names(None, model)
    turbofan.accelerate(model)
    assert identities() == before
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert transformers.Trainer.get_decay_parameter_names(None, model) == decayed
    model.save_pretrained(tmp_path / "after")
    files = [{f.name: f.read_bytes() for f in (tmp_path / each).iterdir()} for each in ("before", "after")]
    assert files[0] == files[1]
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    assert_alike(model, type(model).from_pretrained(tmp_path / "after", **options))


def test_a_second_call_changes_nothing():
    for name in ("qwen3", "gpt_oss"):
        model = eager_model(name)
        first = turbofan.accelerate(model)
        classes, config = [type(module) for module in model.modules()], model.config
        assert turbofan.accelerate(model).entries == first.entries
        assert [type(module) for module in model.modules()] == classes
        assert model.config is config
        assert_alike(model, eager_model(name))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("name", ["gemma3_text", "gpt_oss"])
def test_a_copy_is_accelerated_and_has_its_own_weights(name, duplicate):
    model, eager = ours_and_eager(name)
    kernels, other = assert_alike(model, eager), duplicate(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert assert_alike(other, eager) == kernels


def _scaled(value):
    if isinstance(value, tuple):
        return value and (_scaled(value[0]), *value[1:])
    return value * 1.1 if torch.is_tensor(value) and value.is_floating_point() else value


HOOKS = {
    "forward": lambda module: module.register_forward_hook(lambda _, x, y: _scaled(y)),
    "pre": lambda module: module.register_forward_pre_hook(lambda _, x: _scaled(x)),
    "backward": lambda module: module.register_full_backward_pre_hook(lambda _, grads: _scaled(grads)),
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe"])
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_hook_on_any_module_takes_effect(name, hook):
    """On one module at a time, since one hook can switch off the fusion that would miss another."""
    model, eager = ours_and_eager(name)
    kernels = assert_alike(model, eager)
    for path, _ in eager.model.layers[0].named_modules():
        modules = [each.model.layers[0].get_submodule(path) for each in (model, eager)]
        with HOOKS[hook](modules[0]), HOOKS[hook](modules[1]):
            assert_same_step(*(loss_and_gradients(each, many_tokens()) for each in (model, eager)))
    assert assert_alike(model, eager) == kernels


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe"])
def test_hooks_from_before_stay(name):
    model, eager = eager_model(name), eager_model(name)
    for module in (*model.model.layers[0].modules(), *eager.model.layers[0].modules()):
        HOOKS["forward"](module)
    assert turbofan.accelerate(model).left == {}
    assert_alike(model, eager)


ADAPTERS = {
    "LoRA": ("qwen3", lambda: peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1)),
    "DoRA on some layers": (
        "qwen3",
        lambda: peft.LoraConfig(target_modules=["v_proj", "up_proj"], use_dora=True),
    ),
    "trained norms": (
        "qwen3",
        lambda: peft.LoraConfig(
            target_modules=["o_proj"], modules_to_save=["q_norm", "post_attention_layernorm"]
        ),
    ),
    "IA3": ("phi3", lambda: peft.IA3Config(target_modules=["gate_up_proj"], feedforward_modules=[])),
    "LoRA on experts": (
        "gpt_oss",
        lambda: peft.LoraConfig(
            target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"]
        ),
    ),
}


@pytest.mark.parametrize("is_wrapped_first", [True, False])
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_adapters_stay(adapter, is_wrapped_first):
    name, config = ADAPTERS[adapter]

    def wrapped(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, config())
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
        return model.train()

    model = wrapped(eager_model(name)) if is_wrapped_first else eager_model(name)
    turbofan.accelerate(model)
    model, eager = model if is_wrapped_first else wrapped(model), wrapped(eager_model(name))
    kernels = set(assert_alike(model, eager))
    assert kernels >= {"_norm_fwd", "_rope_fwd", "_attn_fwd"}
    assert kernels & {"_glu_produce", "glu"}
    assert ("_grouped_fwd" in kernels) == (name == "gpt_oss")
    with torch.no_grad(), model.disable_adapter():
        inputs = batch("none", "cpu")
        assert_same(*({"logits": each(**inputs).logits} for each in (model, eager_model(name))))
    assert_alike(*(each.merge_and_unload().requires_grad_() for each in (model, eager)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model, eager = ours_and_eager("qwen3")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert assert_alike(model, eager).count("_attn_fwd") == 4


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", SAMPLE)
def test_generate(name, cache, device):
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "disable_compile": True}
    options |= {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    models = ours_and_eager(name, device)
    with Recorder() as recorder:
        actual, expected = (model.eval().generate(**batch("left", device), **options) for model in models)
    assert recorder.ours.count("_attn_fwd") == 6
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(*({"logits": torch.stack(each.logits)} for each in (actual, expected)))


@pytest.mark.parametrize(("name", "rows"), [("qwen3", 4), ("gemma3_text", 1), ("phi", 1), ("gpt_oss", 4)])
def test_it_compiles_as_one_graph(name, rows, device, fresh_compiler):
    model, eager = ours_and_eager(name, device)
    inputs = {key: t.repeat(rows, 1) for key, t in batch("right", device).items()} | {"use_cache": False}
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(*(logits_and_gradients(each, inputs, inputs["attention_mask"]) for each in (compiled, eager)))


def test_attention_that_asks_for_more_is_left():
    report, kernels = check("deepseek_v32")
    (reason,) = set(report.left["attention"].values())
    assert reason == "its attention also takes indices" or "another route for sdpa" in reason  # as in 5.17
    assert "_attn_fwd" not in kernels


def test_attention_with_another_formula_is_left(monkeypatch):
    source = transformers.models.qwen3.modeling_qwen3
    stock = source.eager_attention_forward

    def sharper(module, query, key, value, attention_mask, **kwargs):
        return stock(module, 1.01 * query, key, value, attention_mask, **kwargs)

    monkeypatch.setattr(source, "eager_attention_forward", sharper)
    model = eager_model("qwen3")
    assert "other results" in turbofan.accelerate(model).left["attention"]["model.layers.0.self_attn"]
    assert_alike(model, eager_model("qwen3"))


def test_attention_that_negates_its_mask_keeps_the_results_of_sdpa():
    """This model's eager attention hides the keys that it should see."""
    if not hasattr(transformers, "NemotronAsrStreamingEncoder"):
        pytest.skip("this release lacks the model")
    kind = transformers.NemotronAsrStreamingEncoder
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = kind(kind.config_class(**sizes, subsampling_conv_channels=4)).eval()
    features = torch.randn(1, 256, model.config.num_mel_bins)
    expected = model(features).last_hidden_state
    assert "boolean" in turbofan.accelerate(model).left["attention"]["layers.0.self_attn"]
    torch.testing.assert_close(model(features).last_hidden_state, expected, rtol=1e-4, atol=1e-4)


def test_a_model_in_float64_keeps_its_attention():
    model = eager_model("qwen3").double()
    assert "float64" in turbofan.accelerate(model).left["attention"]["model.layers.0.self_attn"]
    assert not assert_alike(model, eager_model("qwen3").double())


def test_attention_is_left_without_the_model_that_makes_its_mask():
    model = eager_model("qwen3")
    assert "makes its mask" in turbofan.accelerate(model.model.layers).left["attention"]["0.self_attn"]
    assert "_attn_fwd" not in assert_alike(model, eager_model("qwen3"))


def test_attention_is_left_if_the_config_asks_for_weights(tmp_path):
    model = eager_model("qwen3")
    model.config.output_attentions = True
    assert "attention" not in turbofan.accelerate(model).replaced
    assert model(**batch("none", "cpu")).attentions[0].requires_grad
    model.save_pretrained(tmp_path)


def test_experts_with_another_activation_are_left():
    eager = tiny("mixtral", hidden_act="relu")
    model = copy.deepcopy(eager)
    assert "activation" in turbofan.accelerate(model).left["experts"]["model.layers.0.mlp.experts"]
    assert "_grouped_fwd" not in assert_alike(model, eager)


def test_a_later_change_of_the_experts_is_honoured():
    models = ours_and_eager("gpt_oss")
    for model in models:
        model.model.layers[0].mlp.experts.limit = 0.5
    assert assert_alike(*models).count("_grouped_fwd") == 2


def test_a_replaced_modules_class_builds_the_original():
    models = model, eager = ours_and_eager("qwen3")
    for each in models:
        torch.manual_seed(0)
        layer = each.model.layers[0]
        layer.self_attn, layer.mlp = type(layer.self_attn)(each.config, 0), type(layer.mlp)(each.config)
        each.model.norm = type(each.model.norm)(each.config.hidden_size)
        each.lm_head = type(each.lm_head)(each.config.hidden_size, each.config.vocab_size)
    assert type(model.model.norm) is type(eager.model.norm)
    assert_alike(*models)


def test_a_model_from_the_same_config():
    model, eager = ours_and_eager("gpt_oss")
    other = type(model)(model.config)
    other.load_state_dict(model.state_dict())
    assert {"_attn_fwd", "_grouped_fwd"} <= set(assert_alike(other, eager))


@pytest.mark.parametrize("casts", [False, True])
def test_the_backward_keeps_no_stacked_copy_of_the_weights(device, casts):
    model, _ = ours_and_eager("qwen3", device)
    layer, saved = model.model.layers[0], []
    attention, mlp = layer.self_attn, layer.mlp
    stacks = [(attention.q_proj, attention.k_proj, attention.v_proj), (mlp.gate_proj, mlp.up_proj)]
    shapes = {(sum(part.out_features for part in parts), parts[0].in_features) for parts in stacks}
    tokens = torch.randint(10, (16, 63), device=device)
    with (
        Recorder() as recorder,
        torch.autocast(device, enabled=casts),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        model.model(tokens, use_cache=False)
    assert shapes <= recorder.shapes
    parameters = {p.data_ptr() for p in model.parameters()}
    assert not shapes & {t.shape for t in saved if t.data_ptr() not in parameters}
    assert {part.weight.data_ptr() for parts in stacks for part in parts} <= {t.data_ptr() for t in saved}


def test_gemma_4s_global_layers_at_their_real_head_dim(device):
    layers = {"global_head_dim": 512, "layer_types": ["sliding_attention", "full_attention"]}
    eager = tiny("gemma4_text", num_hidden_layers=2, **layers).to(device)
    model = copy.deepcopy(eager)
    turbofan.accelerate(model)
    assert model.model.layers[1].self_attn.head_dim == 512
    kernels, step = kernels_and_step(model, device)
    assert kernels.count("_attn_fwd") == 2
    assert_same_step(step, loss_and_gradients(eager, many_tokens(device)))
