"""Whole layers under torch.compile, and a diffusion block under that and FSDP2."""

import functools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

pytest.importorskip("megatron.core")

from megatron.core.models.backends import LocalSpecProvider

import turbofan
from examples.flux_block import FluxBlock, PlainFluxBlock, flux_config
from tests.megatron import models as megatron_models
from tests.megatron.models import (
    MOE,
    RMS,
    SWIGLU,
    causal_mask,
    logits_and_gradients,
    make_config,
    make_model,
    megatron_on_group,
    relative_error,
    stock_spec,
)
from turbofan.megatron import (
    TurboFloat8LocalSpecProvider,
    TurboLocalSpecProvider,
    TurboMXFP4LocalSpecProvider,
    gpt_spec,
)

on_cpu, on_device = megatron_models.on_cpu, megatron_models.on_device

PROVIDERS = {
    "16-bit": TurboLocalSpecProvider,
    "fp8": TurboFloat8LocalSpecProvider,
    "mxfp4": TurboMXFP4LocalSpecProvider,
}
LLAMA = RMS | SWIGLU | {"num_query_groups": 2, "qk_layernorm": True}


def backend_for(device):
    return "inductor" if device == "cuda" else "aot_eager"


def allowed_error(device, provider):
    """Inductor rounds less often than eager does, and a quantiser turns a last bit into a step."""
    return 1e-5 if device == "cpu" else {"16-bit": 0.03, "fp8": 0.15, "mxfp4": 0.5}[provider]


@pytest.mark.parametrize(
    ("provider", "settings", "has_mask"),
    [("16-bit", LLAMA, True), ("16-bit", {}, False), ("fp8", LLAMA, False), ("mxfp4", LLAMA, False)],
    ids=["llama", "gpt", "fp8", "mxfp4"],
)
def test_layer_compiles_as_one_graph(on_device, fresh_compiler, provider, settings, has_mask):
    dtype = torch.float32 if on_device == "cpu" else torch.bfloat16
    spec = functools.partial(gpt_spec, provider=PROVIDERS[provider]())
    gpt = make_model(spec, make_config(dtype, **settings, init_method_std=0.04), on_device)
    layer, x = gpt.decoder.layers[0], torch.randn(64, 2, 64).to(on_device, dtype).requires_grad_()
    options = {
        "attention_mask": causal_mask(64, device=on_device) if has_mask else None,
        "rotary_pos_emb": gpt.rotary_pos_emb(64),
    }
    calls = []

    def backend(graph, inputs):
        calls.extend(str(node.target) for node in graph.graph.nodes if "turbofan." in str(node.target))
        return torch._dynamo.lookup_backend(backend_for(on_device))(graph, inputs)

    def results(function):
        y, _ = function(x, **options)
        return [y, *torch.autograd.grad(y, [x, *layer.parameters()], x.detach())]

    expected = results(layer)
    with torch.compiler.set_stance("default"):
        actual = results(torch.compile(layer, fullgraph=True, backend=backend))
    for found, wanted in zip(actual, expected, strict=True):
        assert relative_error(found, wanted) < allowed_error(on_device, provider)
    if settings:
        assert [call.split(".")[1] for call in calls] == [
            "_linear_chain",
            "_megatron_rope",
            "flash_attn_func",
            "_linear_chain",
        ]


def test_only_megatrons_code_breaks_the_graph_of_a_layer_with_limited_experts(on_cpu, fresh_compiler):
    layer = make_model(gpt_spec, make_config(**MOE, moe_expert_capacity_factor=1.0)).decoder.layers[1]
    with torch.compiler.set_stance("default"):
        breaks = torch._dynamo.explain(layer)(torch.randn(8, 2, 64, requires_grad=True), None).break_reasons
    assert breaks
    for reason in breaks:
        assert not Path(reason.user_stack[-1].filename).is_relative_to(Path(turbofan.__file__).parent)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("provider", ["16-bit", "fp8"])
def test_layers_compiled_one_by_one_by_inductor_match_eager(fresh_compiler, provider, device):
    spec = functools.partial(gpt_spec, provider=PROVIDERS[provider]())
    with megatron_models.megatron_running(device):
        config = make_config(torch.bfloat16, **LLAMA, init_method_std=0.04)
        ours, eager = (make_model(spec, config, device) for _ in range(2))
        expected = logits_and_gradients(eager, device)
        for layer in ours.decoder.layers:
            layer.layer_number = 1  # a label, for which 0.21 would compile each layer anew
            layer.compile(fullgraph=True)
        with torch.compiler.set_stance("default"):
            actual = logits_and_gradients(ours, device)
    for name in expected:
        assert relative_error(actual[name], expected[name]) < allowed_error("cuda", provider), name


def test_layers_with_experts_compiled_one_by_one_match_eager(on_cpu, fresh_compiler):
    ours, eager = (make_model(gpt_spec, make_config(**MOE)) for _ in range(2))
    layer = ours.decoder.layers[1]
    layer.compile(backend="eager")
    # Only that layer, and not Megatron's small fused functions elsewhere.
    layer._compiled_call_impl = torch.compiler.set_stance("default")(layer._compiled_call_impl)
    actual = logits_and_gradients(ours)
    for name, expected in logits_and_gradients(eager).items():
        assert relative_error(actual[name], expected) < 1e-5, name


def sharded(blocks, root, device):
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    for module in (*blocks, root):
        fully_shard(module, mesh=mesh)
    return root


@megatron_on_group()
def gpt_under_fsdp():
    ours, stock = (make_model(spec, make_config(**LLAMA)) for spec in (gpt_spec, stock_spec))
    actual, expected = map(logits_and_gradients, (sharded(ours.decoder.layers, ours, "cpu"), stock))
    assert relative_error(actual.pop("logits"), expected.pop("logits")) < 2e-5
    for name, gradient in expected.items():
        assert relative_error(actual[name].full_tensor(), gradient) < 2e-5, name


def test_gpt_with_each_layer_sharded_matches_stock(ranks):
    ranks(2).run(gpt_under_fsdp)


def flux_results(block, inputs, angles, grads):
    weight = next(block.parameters())
    inputs = [t.to(weight).requires_grad_() for t in inputs]
    outputs = block(*inputs, angles.to(weight.device))
    leaves = dict(zip(["image", "text", "condition"], inputs, strict=True)) | dict(block.named_parameters())
    gradients = torch.autograd.grad(outputs, list(leaves.values()), [t.to(weight) for t in grads])
    return dict(zip(["image's output", "text's output", *leaves], [*outputs, *gradients], strict=True))


@pytest.mark.parametrize("batch", [1, 3])
def test_flux_block_matches_the_plain_block_on_stock_layers(on_device, batch):
    torch.manual_seed(0)
    config = flux_config(2, 32, use_cpu_initialization=True)
    plain = PlainFluxBlock(config, LocalSpecProvider()).to(on_device)
    with torch.no_grad():
        for weight in plain.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    dtype = torch.float32 if on_device == "cpu" else torch.bfloat16
    block = FluxBlock(config, TurboLocalSpecProvider()).to(on_device, dtype)
    block.load_state_dict(plain.state_dict())
    image, text, *grads = (torch.randn(tokens, batch, 64) for tokens in (13, 5, 13, 5))
    arguments = [image, text, torch.randn(batch, 64)], torch.randn(18, 1, 1, 16), grads
    actual, expected = flux_results(block, *arguments), flux_results(plain, *arguments)
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert relative_error(actual[name], wanted) < (1e-5 if on_device == "cpu" else 0.05), name


class Denoiser(torch.nn.Module):
    def __init__(self, provider, device):
        super().__init__()
        torch.manual_seed(0)
        self.dtype = torch.float32 if device == "cpu" else torch.bfloat16
        config = flux_config(
            2, 64, params_dtype=self.dtype, bf16=device != "cpu", use_cpu_initialization=True
        )
        kind = PlainFluxBlock if provider is LocalSpecProvider else FluxBlock
        self.blocks = torch.nn.ModuleList(kind(config, provider()) for _ in range(2)).to(device, self.dtype)
        self.device = device

    def forward(self, sample):
        """The loss on one sample."""
        torch.manual_seed(sample)
        image, text, target = (
            torch.randn(tokens, 1, 128).to(self.device, self.dtype) for tokens in (48, 16, 48)
        )
        condition, angles = torch.randn(1, 128).to(image), torch.randn(64, 1, 1, 32).to(self.device)
        image.requires_grad_(), text.requires_grad_()
        for block in self.blocks:
            image, text = block(image, text, condition, angles)
        return (image - target).float().square().mean() + text.float().square().mean()


def train(model, samples):
    """Each step's loss on the first of `samples`, and the first step's gradients."""
    optimizer, losses, gradients = torch.optim.Adam(model.parameters(), lr=4e-3), [], None
    for _ in range(3):
        optimizer.zero_grad()
        step = [model(sample) for sample in samples]
        (sum(step) / len(step)).backward()
        gradients = gradients or [weight.grad.clone() for weight in model.parameters()]
        optimizer.step()
        losses.append(step[0].item())
    return losses, gradients


def flux_under_fsdp(device, provider):
    rank = dist.get_rank()
    with megatron_on_group(device):
        # Only the stock provider's results are independent of ours, and it does not quantise.
        unsharded = Denoiser(LocalSpecProvider if provider == "16-bit" else PROVIDERS[provider], device)
        expected_losses, expected = train(unsharded, [rank, 1 - rank])
        model = Denoiser(PROVIDERS[provider], device)
        torch.compiler.reset()
        for index, block in enumerate(model.blocks):
            model.blocks[index] = torch.compile(block, fullgraph=True, backend=backend_for(device))
        with torch.compiler.set_stance("default"):
            losses, actual = train(sharded(model.blocks, model, device), [rank])
    assert losses == pytest.approx(expected_losses, rel=0.02)
    assert losses[-1] < 0.95 * losses[0]
    for found, wanted in zip(actual, expected, strict=True):
        assert relative_error(found.to_local(), wanted.chunk(2)[rank]) < allowed_error(device, provider)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_flux_block_trains_compiled_and_sharded(ranks, device, provider):
    ranks(2, device).run(flux_under_fsdp, device, provider)
