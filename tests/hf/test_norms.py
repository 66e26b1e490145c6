"""`turbofan.hf.replace_norms`, on transformers' own norm classes and on look-alikes."""

import copy
import importlib
import io
import warnings

import pytest
import torch
import transformers
from torch import nn

from tests.hf.models import Recorder, assert_same, batch, build, logits_and_gradients
from tests.norm import reference as norm_reference
from tests.support import reference
from turbofan.hf import replace_norms

WIDTH = 24


def upstream(model, name):
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)


class Unnamed(nn.Module):
    """A LayerNorm by what it computes alone, with the bias first and eps written into it."""

    def __init__(self):
        super().__init__()
        self.beta, self.gamma = nn.Parameter(torch.zeros(WIDTH)), nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.gamma + self.beta


class AlmostRMSNorm(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.weight, self.eps, self.finish = nn.Parameter(torch.ones(WIDTH)), 1e-6, finish

    def forward(self, x):
        return self.finish(self, x, x.square().mean(-1, keepdim=True)) * self.weight


REPLACED = {
    "torch LayerNorm": lambda: nn.LayerNorm(WIDTH, 1e-12),
    "torch LayerNorm without a bias": lambda: nn.LayerNorm(WIDTH, 3e-3, bias=False),
    "torch RMSNorm": lambda: nn.RMSNorm(WIDTH),
    "Llama": lambda: upstream("llama", "LlamaRMSNorm")(WIDTH, 1e-5),
    "Gemma 2, which adds 1": lambda: upstream("gemma2", "Gemma2RMSNorm")(WIDTH),
    "Gemma 4, which does not": lambda: upstream("gemma4", "Gemma4RMSNorm")(WIDTH),
    "gpt-oss": lambda: upstream("gpt_oss", "GptOssRMSNorm")(WIDTH),
    "T5's LayerNorm, an RMSNorm": lambda: upstream("t5", "T5LayerNorm")(WIDTH),
    "Cohere": lambda: upstream("cohere", "CohereLayerNorm")(WIDTH),
    "Nemotron's LayerNorm, which adds 1": lambda: upstream("nemotron", "NemotronLayerNorm1P")(WIDTH),
    "ConvNeXt with channels last": lambda: upstream("convnext", "ConvNextLayerNorm")(WIDTH),
    "unnamed": Unnamed,
    "torch LayerNorm without a weight": lambda: nn.LayerNorm(WIDTH, elementwise_affine=False),
    "torch RMSNorm without a weight": lambda: nn.RMSNorm(WIDTH, elementwise_affine=False),
    "OLMo, with no weight": lambda: upstream("olmo", "OlmoLayerNorm")(WIDTH),
    "NanoChat, with no weight or width": lambda: upstream("nanochat", "NanoChatRMSNorm")(),
}
OTHER_RESULTS = "its results are not those of"
LEFT = {
    "eps outside the root": (lambda: AlmostRMSNorm(lambda m, x, s: x / (s.sqrt() + m.eps)), OTHER_RESULTS),
    "a clamp": (lambda: AlmostRMSNorm(lambda m, x, s: x.clamp(max=5e3) / (s + m.eps).sqrt()), OTHER_RESULTS),
    "dropout": (
        lambda: AlmostRMSNorm(lambda m, x, s: torch.dropout(x, 0.1, m.training) / (s + m.eps).sqrt()).eval(),
        OTHER_RESULTS,
    ),
    "in place": (lambda: AlmostRMSNorm(lambda m, x, s: x.div_((s + m.eps).sqrt())), "one new tensor"),
    "channels first": (
        lambda: upstream("convnext", "ConvNextLayerNorm")(WIDTH, data_format="channels_first"),
        "it fails on an input",
    ),
    "a gate": (lambda: upstream("qwen3_next", "Qwen3NextRMSNormGated")(WIDTH), "also takes gate"),
    "two dimensions": (lambda: nn.LayerNorm((2, WIDTH)), r"shapes [(2, 24), (2, 24)]"),
    "batch norm": (lambda: nn.BatchNorm1d(WIDTH), "buffers"),
    "no norm at all": (lambda: upstream("mobilebert", "NoNorm")(WIDTH), OTHER_RESULTS),
}


def original_and_fused(name, device):
    original = REPLACED[name]().to(device)
    for parameter in original.parameters():
        nn.init.normal_(parameter)
    fused = copy.deepcopy(original)
    assert replace_norms(fused) == {}
    return original, fused


def runs_our_kernel(module, x):
    with Recorder() as recorder:
        module(x)
    return any(call.startswith("turbofan::") for call in recorder.calls)


@pytest.mark.parametrize("name", REPLACED)
def test_results_and_gradients(name, device):
    original, fused = original_and_fused(name, device)
    x = (torch.randn(3, 4, WIDTH) + 1) * torch.tensor([10, 1, 1e-2, 1e-3])[:, None]
    x, grad = x.to(device).requires_grad_(), torch.randn(x.shape, device=device)

    def run(module):
        y = module(x)
        return y, *torch.autograd.grad(y, [x, *module.parameters()], grad)

    assert runs_our_kernel(fused, x)
    for actual, expected in zip(run(fused), run(original), strict=True):
        assert (actual - expected).abs().le(1e-5 * expected.abs().amax(-1, keepdim=True)).all()


@pytest.mark.parametrize("name", REPLACED)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_the_result_keeps_its_dtype(name, device):
    original, fused = original_and_fused(name, device)
    wide, narrow = torch.float32, torch.bfloat16
    x = (torch.randn(2, 5, WIDTH, device=device) * 0.05).to(narrow)
    for weight_dtype in (wide, narrow):
        original.to(weight_dtype), fused.to(weight_dtype)
        exact = copy.deepcopy(original).float()(x.float()).double()
        for x_dtype, autocast in [(narrow, False), (narrow, True), (wide, False), (wide, True)]:
            with torch.autocast(device, narrow, enabled=autocast):
                try:
                    expected = original(x.to(x_dtype))
                except RuntimeError:
                    assert x_dtype != weight_dtype  # torch's LayerNorm takes few such pairs
                    continue
                actual = fused(x.to(x_dtype))
            assert actual.dtype == expected.dtype
            reference.assert_accurate("y", actual, exact, expected)


@pytest.mark.parametrize("name", LEFT)
def test_what_is_left_is_reported(name):
    make, reason = LEFT[name]
    model = nn.ModuleDict({"good": nn.LayerNorm(WIDTH), "odd": make(), "other": nn.PReLU(WIDTH)})
    kind = type(model["odd"])
    with pytest.warns(UserWarning, match=f"left 1 of the model's norms as they are. {kind.__name__}: "):
        left = replace_norms(model)
    assert list(left) == ["odd"]
    assert reason in left["odd"]
    assert (type(model["odd"]), type(model["other"])) == (kind, nn.PReLU)
    assert runs_our_kernel(model["good"], torch.randn(2, WIDTH))


def test_a_patched_forward_is_left():
    norm = nn.LayerNorm(WIDTH)
    norm.forward = torch.sin
    with pytest.warns(UserWarning, match="something else has replaced its forward"):
        assert list(replace_norms(norm)) == [""]


def test_the_model_is_otherwise_unchanged(tmp_path):
    model, inputs = build("bert", "eager"), batch("right", "cpu")
    expected, parameters = logits_and_gradients(model, inputs), dict(model.named_parameters())
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    seen = []
    hook = model.bert.embeddings.LayerNorm.register_forward_hook(lambda *_: seen.append(1))
    random_state = torch.get_rng_state()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert replace_norms(model) == replace_norms(model) == {}

    assert torch.equal(torch.get_rng_state(), random_state)
    assert [(n, id(p)) for n, p in model.named_parameters()] == [(n, id(p)) for n, p in parameters.items()]
    assert transformers.Trainer.get_decay_parameter_names(None, model) == decayed
    assert sum(repr(module).startswith("TurbofanLayerNorm") for module in model.modules()) == 6
    assert_same(logits_and_gradients(model, inputs), expected)
    assert seen == [1]
    hook.remove()
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)
    assert_same(logits_and_gradients(loaded, inputs), expected)


def pickled(module):
    """Through torch: once Megatron is imported, plain pickle cannot load a tensor under torch 2.16."""
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_uses_its_own_weight(duplicate):
    fused, x = original_and_fused("Llama", "cpu")[1], torch.randn(2, WIDTH)
    other = duplicate(fused)
    other.weight.data *= 2
    assert runs_our_kernel(other, x)
    assert torch.equal(other(x), 2 * fused(x))


def test_before_the_weights_exist():
    with torch.device("meta"):
        norm = REPLACED["Gemma 2, which adds 1"]()
        assert replace_norms(norm) == {}
    norm.load_state_dict({"weight": torch.randn(WIDTH)}, assign=True)
    x = torch.randn(2, WIDTH)
    assert runs_our_kernel(norm, x)
    torch.testing.assert_close(norm(x), norm_reference.rmsnorm(x, norm.weight, zero_centered=True))


@torch.no_grad()
def test_an_offloaded_model(device):
    from accelerate import cpu_offload

    model, inputs = build("llama", "turbofan"), batch("left", "cpu")
    expected = model(**inputs).logits
    cpu_offload(model, torch.device(device))
    assert replace_norms(model) == {}
    with Recorder() as recorder:
        assert_same({"logits": model(**inputs).logits}, {"logits": expected})
    assert sum("turbofan::" in call and "norm" in call for call in recorder.calls) == 5


def test_other_calls_go_to_the_original():
    original, fused = original_and_fused("torch LayerNorm", "cpu")
    x = torch.randn(2, WIDTH)
    assert torch.equal(fused(input=x), original(x))
    assert torch.equal(fused.double()(x.double()), original.double()(x.double()))


def test_only_a_module_is_taken():
    with pytest.raises(TypeError, match="model is a dict"):
        replace_norms({})
