"""The output layer and the loss under install(), against stock Megatron."""

import functools
import math
import sys
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("megatron.core.ops.loss")

from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec
from megatron.core.tensor_observation import capture_tensor_observations
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from megatron.core.utils import PARAM_READY_CALLBACK_ATTR

from tests.megatron import models
from tests.megatron.models import VOCABULARY, installed, make_config, make_model, relative_error, stock_spec
from tests.support.cuda_on_cpu import cuda_on_cpu
from turbofan.megatron import _linear, _loss, gpt_spec

on_cpu, on_device = models.on_cpu, models.on_device

SHAPE = 2, 12
ENGINE = {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "te"}
ACCUMULATES = {"gradient_accumulation_fusion": True}
TIED = {"share_embeddings_and_output_weights": True}
MTP, MUP = {"mtp_num_layers": 2}, {"use_mup": True, "mup_output_mult": 0.4}
TP = {"tensor_model_parallel_size": 2}


@contextmanager
def counting_calls():
    """Under install(). Gives the numbers of fused heads and of losses alone."""
    with (
        installed(lambda: (_linear.install(), _loss.install())),
        mock.patch.object(_loss, "_head_loss", wraps=_loss._head_loss) as heads,
        mock.patch.object(_loss, "cross_entropy", wraps=_loss.cross_entropy) as losses,
    ):
        yield lambda: (heads.call_count, losses.call_count)


def build(device, settings, options, dtype=torch.float32):
    config = make_config(dtype, num_layers=1, kv_channels=16, **settings)
    spec = gpt_spec if config.sequence_parallel else stock_spec  # whose norms refuse that
    if config.mtp_num_layers:
        options = options | {"mtp_block_spec": get_gpt_mtp_block_spec(config, spec(config), False)}
    return make_model(spec, config, device, **{"parallel_output": True} | options)


def train(model, device):
    """Two microbatches. As in fine-tuning, masked tokens have labels that are no class."""
    MTPLossLoggingHelper.tracker.clear()
    wrapped = DistributedDataParallel(
        model.config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), model
    )
    generator, found = torch.Generator().manual_seed(1), {}
    for number in range(2):
        tokens, labels = torch.randint(VOCABULARY, (2, *SHAPE), generator=generator).to(device)
        weights = torch.randn(SHAPE, generator=generator).to(device)
        labels[0, 3:5] = torch.tensor([-100, -1])
        mask = (labels >= 0).float()
        positions = torch.arange(SHAPE[1], device=device).expand(SHAPE)
        losses = wrapped(
            tokens, positions, models.causal_mask(SHAPE[1], device=device), labels=labels, loss_mask=mask
        )
        assert losses.is_contiguous()
        (losses * mask * weights).sum().backward()
        found[f"losses {number}"] = losses.detach() * mask
    metrics = {name: t for name, t in MTPLossLoggingHelper.tracker.items() if isinstance(t, torch.Tensor)}
    return found | metrics | {name: p.main_grad for name, p in model.named_parameters() if p.requires_grad}


def compare(device, settings, options, only_ours, calls, edit=lambda model: None, dtype=torch.float32):
    """`calls` are those of one microbatch. `edit` changes both models."""

    def run(more):
        model = build(device, settings | more, options, dtype)
        edit(model)
        with cuda_on_cpu() if device == "cpu" else nullcontext():
            return train(model, device)

    expected = run({})
    with counting_calls() as count:
        found = run(only_ours)
        assert count() == (2 * calls[0], 2 * calls[1])
    assert found.keys() == expected.keys()
    for name, t in found.items():
        is_same = torch.equal(t, expected[name])
        assert is_same or relative_error(t, expected[name]) < (1e-5 if dtype == torch.float32 else 2e-2), name


@pytest.mark.usefixtures("nan_filled_memory")
@pytest.mark.parametrize(
    ("settings", "options", "only_ours", "heads"),
    [
        ({}, {}, {}, 1),
        ({}, {"parallel_output": False}, ENGINE | ACCUMULATES, 1),
        (MUP, TIED, ENGINE | ACCUMULATES, 1),
        (MTP | MUP, {}, ACCUMULATES, 3),
        (MTP | {"mtp_loss_early_backward": True}, TIED, ACCUMULATES, 3),
        (MTP | {"mtp_detach_heads": True}, {}, ACCUMULATES, 3),
    ],
    ids=["plain", "accumulating", "tied", "multi-token", "early backward", "detached heads"],
)
def test_fused_heads_match_stock(on_device, settings, options, only_ours, heads):
    compare(on_device, settings, options, only_ours, (heads, 0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits(on_device, dtype):
    compare(on_device, {}, TIED, ENGINE | ACCUMULATES, (1, 0), dtype=dtype)


def hook(model):
    model.output_layer.register_forward_hook(lambda module, inputs, results: (results[0].sin(), None))


def replace_forward(model):
    forward = model.output_layer.forward
    model.output_layer.forward = lambda x, **options: forward(2 * x, **options)


def scale_otherwise(model):
    model._scale_logits = torch.sin


def smooth(model):
    def loss(logits, labels, group):
        return tensor_parallel.vocab_parallel_cross_entropy(logits, labels, 0.1, group)

    model.vocab_parallel_cross_entropy = loss


@pytest.mark.parametrize("edit", [hook, replace_forward, scale_otherwise, smooth])
def test_a_changed_model_has_only_its_loss_fused(on_device, edit):
    compare(on_device, {}, {}, ENGINE | ACCUMULATES, (0, 1), edit)


@pytest.mark.usefixtures("on_cpu")
def test_a_patch_from_before_install_counts():
    stock = LanguageModule.compute_language_model_loss
    doubled = functools.wraps(stock)(lambda *args: 2 * stock(*args))
    with mock.patch.object(LanguageModule, stock.__name__, doubled):
        compare("cpu", {}, {}, {}, (0, 1))


@pytest.mark.usefixtures("on_cpu")
def test_distillation_gets_its_logits():
    compare("cpu", MTP | {"mtp_kl_loss_weight": 0.5}, {}, ACCUMULATES, (1, 2))


@pytest.mark.usefixtures("on_cpu")
def test_a_frozen_output_layer():
    compare("cpu", {}, {}, ACCUMULATES, (1, 0), lambda model: model.output_layer.requires_grad_(False))


@pytest.mark.usefixtures("on_cpu")
def test_the_gemm_adds_to_main_grad():
    with counting_calls():
        model = build("cpu", ACCUMULATES, {})
        model.output_layer.weight.register_hook(lambda placeholder: torch.full_like(placeholder, math.nan))
        added = train(model, "cpu")["output_layer.weight"]
    assert added.any()
    assert added.isfinite().all()


@pytest.mark.usefixtures("on_cpu")
def test_logits_and_processors_are_left_alone():
    tokens = torch.zeros(SHAPE, dtype=torch.long)
    with counting_calls() as count:
        call = functools.partial(build("cpu", ENGINE, {}), tokens, tokens, models.causal_mask(SHAPE[1]))
        assert call().shape == (*SHAPE, VOCABULARY)
        assert call(labels=tokens, output_processor=lambda labels, **_: labels) is tokens
        assert count() == (0, 0)
        seen = []
        with capture_tensor_observations(
            lambda _, name, *rest: seen.append(name), frozenset({"output_logits"})
        ):
            call(labels=tokens)
        assert (seen, count()) == (["output_logits"], (0, 1))


@pytest.mark.usefixtures("on_cpu")
def test_it_waits_for_a_weight_that_is_being_gathered():
    tokens = torch.zeros(SHAPE, dtype=torch.long)
    with counting_calls() as count:
        model = build("cpu", {}, {})
        weight = model.output_layer.weight
        setattr(weight, PARAM_READY_CALLBACK_ATTR, weight.data.zero_)
        losses = model(tokens, tokens, models.causal_mask(SHAPE[1]), labels=tokens)
        assert count() == (1, 0)
    torch.testing.assert_close(losses, torch.full(SHAPE, math.log(VOCABULARY)))


def split_matches_stock(device):
    with models.megatron_on_group(device, **TP):
        for in_sequence, settings, options in [(False, {}, {}), (True, {}, {}), (True, MTP | MUP, TIED)]:
            settings = TP | settings | {"normalization": "RMSNorm", "sequence_parallel": in_sequence}
            heads = 1 + settings.get("mtp_num_layers", 0)
            compare(device, settings, options, ENGINE | ACCUMULATES, (heads, 0))
        compare(device, TP, {}, ENGINE | ACCUMULATES, (0, 1), hook)

        # Megatron's own would smooth over one rank's two classes.
        logits = torch.full((1, 1, 2), math.log(3) * dist.get_rank(), device=device)
        with counting_calls():
            loss = tensor_parallel.vocab_parallel_cross_entropy(logits, logits.new_zeros(1, 1).long(), 0.1)
        assert loss.item() == pytest.approx(2.0062, abs=1e-4)


def test_tensor_and_sequence_parallelism(ranks, device):
    ranks(2, device).run(split_matches_stock, device)


@pytest.mark.usefixtures("on_cpu")
def test_the_launcher_takes_the_engines_flag():
    arguments = pytest.importorskip("megatron.training.arguments")
    flags = (
        "--num-layers 1 --hidden-size 8 --num-attention-heads 1 --seq-length 4 --max-position-embeddings 4 "
    )
    flags += "--micro-batch-size 1 --cross-entropy-loss-fusion --cross-entropy-fusion-impl te"
    with mock.patch.object(sys, "argv", ["", *flags.split()]), counting_calls(), cuda_on_cpu():
        args = arguments.parse_args()
        arguments.validate_args(args)
    assert args.cross_entropy_fusion_impl == "te"
