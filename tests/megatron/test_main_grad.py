"""Weight gradients that the GEMM adds to main_grad, in our layers and in Megatron's own."""

import copy
import pickle

import pytest
import torch

pytest.importorskip("megatron.core")

from tests.megatron import models as megatron_models
from tests.megatron.chains import Block, assert_near, in_ddp, inputs_of, score_of, step, uncoalesced
from tests.megatron.linears import CALM, main_grads
from tests.megatron.models import MLA, installed, make_config, make_model, stock_spec
from tests.support.watcher import Watcher
from turbofan.megatron import _linear

on_cpu, on_device = megatron_models.on_cpu, megatron_models.on_device
FUSED = {"gradient_accumulation_fusion": True}


@pytest.mark.parametrize("recipe", ["none", "rowwise"])
@pytest.mark.parametrize("is_chained", [False, True])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_placeholder_is_filled_only_if_it_is_read(on_device, recipe, is_chained, is_tied):
    """The watcher fills uninitialised memory with NaNs."""
    ddp = in_ddp(Block(recipe, is_chained=is_chained, device=on_device, **FUSED))
    ddp.module.fc2.weight.zero_out_wgrad = is_tied
    placeholders = []
    ddp.module.fc2.weight.register_hook(placeholders.append)
    with Watcher():
        actual = step(ddp)
    assert_near(actual, step(in_ddp(Block(recipe, is_chained=is_chained, device=on_device))), 2e-3)
    assert [bool((t == 0).all() if is_tied else t.isnan().all()) for t in placeholders] == [True] * 2


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_detection_finds_nothing_in_a_placeholder(on_device):
    ddp = in_ddp(Block("none", device=on_device, **FUSED))
    expected = step(ddp)
    with Watcher(), torch.autograd.detect_anomaly():
        assert_near(step(ddp), expected, 1e-6)


def test_16_bit_gradients_are_summed_in_fp32(on_device, dtype):
    ddp = in_ddp(Block("none", device=on_device, dtype=dtype, **FUSED), grad_reduce_in_fp32=True)
    layer, (x, _) = ddp.module.fc1, inputs_of(ddp.module)
    layer.weight.main_grad.fill_(1)
    dy = torch.randn_like(y := layer(x)[0])
    y.backward(dy)
    expected = 1 + dy.flatten(0, 1).double().T @ x.detach().flatten(0, 1).double()
    torch.testing.assert_close(layer.weight.main_grad.double(), expected, rtol=1e-5, atol=1e-4)


def test_the_buffer_may_be_zeroed_or_moved_after_the_forward(on_cpu):
    ddp = in_ddp(Block("none", **FUSED))
    expected, weight = step(ddp, microbatches=1), ddp.module.fc1.weight
    score = score_of(ddp(*inputs_of(ddp.module)))
    ddp.zero_grad_buffer()
    weight.main_grad = torch.zeros_like(weight)
    with Watcher():
        score.backward()
    assert torch.equal(weight.main_grad, expected["fc1.weight"])


@pytest.mark.parametrize(
    ("main_grad", "error", "message"),
    [
        (None, RuntimeError, "has none in the backward"),
        (torch.zeros(3, 3), ValueError, r"main_grad has shape \[3, 3\]"),
        (torch.zeros(192, 64).double(), TypeError, "main_grad is torch.float64"),
    ],
)
def test_a_bad_main_grad_is_refused(on_cpu, main_grad, error, message):
    block = in_ddp(Block("none", **FUSED)).module
    score = score_of(block(*inputs_of(block)))
    block.fc1.weight.main_grad = main_grad
    with pytest.raises(error, match=message):
        score.backward()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_copy_of_a_weight_adds_to_its_own(on_cpu, duplicate):
    block = in_ddp(Block("none", **FUSED)).module
    original = block.fc1.weight
    block.fc1.weight = duplicate(original)
    block.fc1.weight.main_grad = torch.zeros_like(original)
    score_of(block(*inputs_of(block))).backward()
    assert block.fc1.weight.main_grad.any()
    assert not original.main_grad.any()


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiler_merges_no_two_additions(on_cpu):
    ddp = in_ddp(Block("none", **FUSED))

    def twice(x, _):
        return [ddp.module.fc1(x)[0] + ddp.module.fc1(x)[0]]

    with torch.compiler.set_stance("default"):
        actual = step(ddp, torch.compile(twice, fullgraph=True, backend="aot_eager_decomp_partition"))
    assert_near(actual, step(ddp, twice), 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_autocast_and_float64_reach_main_grad(on_cpu, dtype):
    block = in_ddp(Block("none", **FUSED).to(dtype)).module
    x, weight = inputs_of(block)[0].to(dtype), block.fc1.weight
    with torch.autocast("cpu"):
        y, expected = block.fc1(x)[0], torch.nn.functional.linear(x, weight)
    y.backward(dy := torch.randn_like(y))
    (dweight,) = torch.autograd.grad(expected, weight, dy)
    assert_near({"y": y, "dweight": weight.main_grad}, {"y": expected, "dweight": dweight}, 1e-2)


@pytest.mark.parametrize("is_tied", [False, True])
def test_install_fuses_megatrons_own_layers(on_device, is_tied):
    def gradients(fused):
        config = make_config(**CALM | MLA | {"kv_channels": 64}, gradient_accumulation_fusion=fused)
        model = make_model(stock_spec, config, on_device, share_embeddings_and_output_weights=is_tied)
        with uncoalesced():
            return model, main_grads(model, on_device, microbatches=2)

    with installed(_linear.install):
        model, actual = gradients(True)
    assert_near(actual, gradients(False)[1], 1e-4)
    layers = [m for m in model.modules() if "ParallelLinear" in type(m).__name__ and m.weight is not None]
    assert all(layer.weight.grad_added_to_main_grad for layer in layers)
    embedding = model.embedding.word_embeddings
    assert embedding.weight.grad_added_to_main_grad == (
        is_tied or hasattr(embedding, "_fuse_wgrad_accumulation")
    )


def test_a_deterministic_embedding_keeps_its_gradient_beside_a_tied_layers(on_cpu):
    def gradients(fused):
        config = make_config(**CALM, deterministic_mode=True, gradient_accumulation_fusion=fused)
        model = make_model(stock_spec, config, share_embeddings_and_output_weights=True)
        # As on the last of several pipeline stages, where multi-token prediction has an embedding.
        del model.embedding.word_embeddings.weight.zero_out_wgrad
        return main_grads(model)

    with installed(_linear.install):
        actual = gradients(True)
    assert_near(actual, gradients(False), 1e-4)


def test_the_bias_of_a_frozen_weight_learns(on_cpu):
    layer = Block("none").fc1
    layer.skip_bias_add = False
    layer.weight.requires_grad_(False)
    layer(torch.ones(3, 1, 64))[0].sum().backward()
    assert (layer.bias.grad == 3).all()


def test_deferring_the_output_layers_gradient_is_refused_without_apex(on_cpu):
    layer = Block("none", **FUSED).fc1
    layer.config.defer_embedding_wgrad_compute = True
    layer.embedding_activation_buffer, layer.grad_output_buffer = [], []
    with pytest.raises(NotImplementedError, match="defer_embedding_wgrad_compute=True"):
        layer(torch.ones(2, 1, 64))
