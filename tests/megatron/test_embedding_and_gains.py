"""The gradients that the embedding and the norms add to main_grad themselves, beside Megatron's hook's."""

import functools
import gc
from contextlib import nullcontext

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core.tensor_parallel import VocabParallelEmbedding
from megatron.core.transformer.module import MegatronModule

from tests.megatron import chains, models
from tests.megatron.chains import Block, assert_near, in_ddp, inputs_of, score_of, step, uncoalesced
from tests.megatron.models import RMS, SWIGLU, VOCABULARY, installed, make_config, make_model, roughen
from tests.support.cuda_on_cpu import cuda_on_cpu
from turbofan.megatron import TurboNorm, gpt_spec

on_cpu, on_device = models.on_cpu, models.on_device
FUSED = {"gradient_accumulation_fusion": True}
QWEN = RMS | SWIGLU | {"qk_layernorm": True, "num_query_groups": 2}
EXPERTS = models.MOE | {"moe_layer_freq": 1, "moe_grouped_gemm": True}
EMBEDDING = "embedding.word_embeddings.weight"
RECOMPUTED = models.MODELS["full_recompute"]


def watch_the_hook(module):
    """Gathers the names of the parameters of which Megatron's hook is given a dense gradient."""
    names = set()

    def note(name, _, gradients):
        if gradients[0] is not None and not gradients[0].is_sparse:
            names.add(name)

    for name, weight in module.named_parameters():
        if weight.requires_grad:
            torch.autograd.graph.get_gradient_edge(weight).node.register_hook(functools.partial(note, name))
    return names


# ---- Whole models


def train(device, settings, is_tied, options=(), edit=lambda model: None, penalty=lambda model: 0):
    """The main_grads of the second of two steps, which have two microbatches each."""
    config = make_config(num_layers=1, kv_channels=16, **settings)
    model = make_model(
        gpt_spec, config, device, share_embeddings_and_output_weights=is_tied, parallel_output=True
    )
    ddp = in_ddp(roughen(model), **dict(options))
    edit(model)
    dense, generator = watch_the_hook(model), torch.Generator().manual_seed(1)
    positions = torch.arange(12, device=device).expand(2, -1)
    with cuda_on_cpu() if device == "cpu" else nullcontext():
        for _ in range(2):
            ddp.zero_grad_buffer()
            for syncing in (ddp.no_sync, nullcontext):
                tokens, labels = (
                    torch.randint(VOCABULARY // 4, (2, 2, 12), generator=generator).to(device) * 4
                )
                with syncing():
                    (ddp(tokens, positions, None, labels=labels).mean() + penalty(model)).backward()
            with nullcontext() if ddp.ddp_config.overlap_grad_reduce else uncoalesced():
                ddp.finish_grad_sync()
    return {name: weight.main_grad for name, weight in model.named_parameters()}, dense


def compare(device, settings, is_tied, *rest, **more):
    """Gives the names of the embedding and the norms' vectors that were left to the hook."""
    expected, _ = train(device, settings, is_tied, *rest, **more)
    with installed():
        actual, dense = train(device, settings | FUSED, is_tied, *rest, **more)
    assert_near(actual, expected, 1e-4)
    return {name for name in dense if name == EMBEDDING or "norm" in name}


@models.needs_install
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("settings", [QWEN, QWEN | RECOMPUTED, {}], ids=["qwen", "recomputed", "gpt"])
def test_the_hook_is_left_nothing_to_add(on_device, settings, is_tied):
    assert compare(on_device, settings, is_tied) == set()


@models.needs_install
@pytest.mark.parametrize("overlaps", [False, True])
def test_other_uses_of_a_parameter_count(on_cpu, overlaps):
    def penalty(model):
        return sum(
            w.square().sum() for name, w in model.named_parameters() if name == EMBEDDING or w.dim() == 1
        )

    assert EMBEDDING in compare("cpu", QWEN, True, {"overlap_grad_reduce": overlaps}, penalty=penalty)


@models.needs_install
def test_hooks_on_parameters_get_their_gradients(on_cpu):
    def edit(model):
        attention, norm = model.decoder.layers[0].self_attention, model.decoder.final_layernorm
        attention.k_layernorm.weight.register_hook(torch.sin)
        norm.weight.register_post_accumulate_grad_hook(lambda weight: [weight.grad.sin_(), None][1])
        gain = model.decoder.layers[0].input_layernorm.weight
        torch.autograd.graph.get_gradient_edge(gain).node.register_prehook(lambda grads: (grads[0].sin(),))
        model.embedding.word_embeddings.weight.register_hook(lambda _: None)

    left = {name.split(".")[-2] for name in compare("cpu", QWEN, True, edit=edit)}
    assert left == {"q_layernorm", "k_layernorm", "final_layernorm", "input_layernorm", "word_embeddings"}


@models.needs_install
@pytest.mark.parametrize("is_tied", [False, True])
def test_no_hook_is_shown_a_sparse_placeholder(on_cpu, is_tied):
    layouts = set()

    def edit(model):
        for weight in model.parameters():
            weight.register_hook(lambda gradient: layouts.add(gradient.layout))

    with installed():
        train("cpu", EXPERTS | FUSED, is_tied, edit=edit)
    assert layouts == {torch.strided}


@models.needs_install
@pytest.mark.parametrize("settings", [QWEN, EXPERTS], ids=["dense", "experts"])
def test_placeholders_pass_through_autocasts_casts(on_cpu, settings):
    def edit(model):
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)

    with installed():
        expected, _ = train("cpu", settings, True)
        actual, _ = train("cpu", settings | FUSED, True, edit=edit)
    assert_near(actual, expected, 0.2)


@models.needs_install
def test_q_and_k_may_share_a_gain_or_train_one(on_device):
    def freeze(model):
        model.decoder.layers[0].self_attention.q_layernorm.weight.requires_grad_(False)

    def share(model):
        attention = model.decoder.layers[0].self_attention
        attention.k_layernorm.weight = attention.q_layernorm.weight

    assert compare(on_device, QWEN, True, edit=freeze) == set()
    assert compare(on_device, QWEN, True, edit=share) == {
        "decoder.layers.0.self_attention.q_layernorm.weight"
    }


@models.needs_install
@pytest.mark.usefixtures("on_cpu", "fresh_compiler")
@pytest.mark.parametrize("part", ["embedding", "decoder.layers.0"])
def test_a_compiled_part_leaves_its_own_to_the_hook(part):
    def edit(model):
        if model.config.gradient_accumulation_fusion:
            model.get_submodule(part).compile(backend="aot_eager")

    with torch.compiler.set_stance("default"):
        left = compare("cpu", QWEN, True, edit=edit)
    assert left
    assert all(name.startswith(part) for name in left)


def on_two_ranks(device):
    overlapped = {"overlap_grad_reduce": True, "bucket_size": 4096}
    with models.megatron_on_group(device):
        for options in (overlapped, overlapped | {"use_distributed_optimizer": True}):
            assert compare(device, QWEN, True, options) == set()
    split = {"tensor_model_parallel_size": 2}
    with models.megatron_on_group(device, **split):
        for is_tied in (False, True):
            assert compare(device, QWEN | split | {"sequence_parallel": is_tied}, is_tied) == set()


@models.needs_install
def test_data_and_tensor_parallelism(ranks, device):
    ranks(2, device).run(on_two_ranks, device)


# ---- The parts


class Holder(MegatronModule):
    def __init__(self, config, part):
        super().__init__(config)
        self.part = part


@models.needs_install
def test_an_embeddings_rows_are_summed_in_fp32(on_device, dtype):
    config = make_config(dtype, **FUSED)
    embedding = VocabParallelEmbedding(300, 40, init_method=config.init_method, config=config).to(on_device)
    ddp = in_ddp(Holder(config, embedding), grad_reduce_in_fp32=True)
    total = ddp.module.part.weight.main_grad.normal_()
    tokens = torch.randint(300, (200, 3), device=on_device).clamp(min=150).t()
    with installed():
        y = embedding(tokens)
    assert torch.equal(y, embedding.weight[tokens])
    dy = torch.randn_like(y)
    expected = total.double().index_add(0, tokens.flatten(), dy.flatten(0, 1).double())
    y.backward(dy)
    torch.testing.assert_close(total.double(), expected, rtol=1e-5, atol=1e-4)


def lone_norm(device, dtype, kind, cols, **options):
    config = make_config(dtype, normalization=kind, **FUSED)
    return in_ddp(Holder(config, roughen(TurboNorm(config, cols)).to(device)), **options)


@pytest.mark.parametrize("kind", ["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize("in_fp32", [False, True])
def test_a_norm_adds_to_what_is_there(on_device, dtype, kind, in_fp32):
    """With the bits of the gradient that it would have returned, which the norms' own tests check."""
    for rows, cols in [(0, 64), (1, 64), (3, 37), (3, 64), (20, 256), (300, 136)]:
        ddp = lone_norm(on_device, dtype, kind, cols, grad_reduce_in_fp32=in_fp32)
        norm, dense = ddp.module.part, watch_the_hook(ddp)
        x, residual, dy = torch.randn(3, rows, cols, device=on_device).to(dtype)
        leaves = [x.requires_grad_(), *norm.parameters()]
        for y in (norm(x), norm(x, _residual=residual)[0]):
            dx, *returned = torch.autograd.grad(y, leaves, dy, retain_graph=True)
            expected = [
                w.main_grad.normal_().clone().add_(dw) for w, dw in zip(leaves[1:], returned, strict=True)
            ]
            x.grad = None
            y.backward(dy)
            assert all(map(torch.equal, [x.grad, *(w.main_grad for w in leaves[1:])], [dx, *expected]))
        assert not dense


@pytest.mark.parametrize("recipe", ["none", "delayed", "blockwise"])
@pytest.mark.parametrize("fusion", ["norm_linear", "layer_tail"])
def test_a_chains_norm_adds_its_own(on_device, monkeypatch, recipe, fusion):
    if on_device == "cuda":  # enough for the norm's own kernel to quantise
        monkeypatch.setattr(chains, "TOKENS", (2**17 + 2**15, 2))
    blocks = (Block(recipe, fusion, device=on_device, dtype=torch.bfloat16, **more) for more in (FUSED, {}))
    fused, unfused = (in_ddp(block, grad_reduce_in_fp32=True) for block in blocks)
    dense = watch_the_hook(fused.module)
    actual, expected = step(fused), step(unfused)
    assert_near(actual, expected, 1e-2)
    assert all(torch.equal(actual[name], expected[name]) for name in ("norm.weight", "norm.bias"))
    assert not dense & {"norm.weight", "norm.bias"}


def test_gradients_that_are_asked_for_are_returned(on_cpu):
    ddp = in_ddp(Block("none", "norm_linear", **FUSED))
    block, expected = ddp.module, step(ddp, microbatches=1)
    ddp.zero_grad_buffer()
    vectors = {"norm.weight": block.norm.weight, "norm.bias": block.norm.bias}
    found = torch.autograd.grad(score_of(block(*inputs_of(block))), list(vectors.values()))
    assert_near(dict(zip(vectors, found, strict=True)), {name: expected[name] for name in vectors}, 1e-6)
    assert not any(vector.main_grad.any() for vector in vectors.values())


def test_a_norm_outside_its_wrapper_has_a_gradient_again(on_cpu):
    norm = lone_norm("cpu", torch.float32, "LayerNorm", 8).module.part
    gc.collect()
    norm(torch.randn(3, 8)).sum().backward()
    assert (norm.bias.grad == 3).all()
    assert not norm.bias.main_grad.any()
