"""Models split over ranks, run by Megatron's own schedules, against the stock model in one piece."""

import re
from contextlib import ExitStack, nullcontext
from importlib.metadata import version
from unittest import mock

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core import parallel_state, tensor_parallel
from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.pipeline_parallel import get_forward_backward_func

from tests.megatron.hybrids import make_hybrid, name_in_gpt
from tests.megatron.models import (
    BATCH,
    MLA,
    MOE,
    NAMINGS,
    RMS,
    SWIGLU,
    VOCABULARY,
    local_name,
    make_config,
    make_model,
    megatron_on_group,
    needs_install,
    regroup,
    relative_error,
    roughen,
    spec_with_names_of,
    stock_spec,
    zigzag,
)
from tests.support.cuda_on_cpu import cuda_on_cpu
from turbofan._compat.megatron import MEGATRON
from turbofan.megatron import _context_parallel

LENGTH, MICROBATCHES = 48, 2
LLAMA = RMS | SWIGLU | {"num_query_groups": 2, "qk_layernorm": True, "softmax_type": "learnable"}
GPT = {"num_query_groups": 2, "qk_layernorm": True, "softmax_type": "learnable"}
EXPERTS = MOE | {"num_moe_experts": 4, "moe_layer_freq": 1}
BIASED_EXPERTS = EXPERTS | {"add_bias_linear": True, "moe_shared_expert_intermediate_size": None}
ALL_TO_ALL = {"moe_token_dispatcher_type": "alltoall"}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}

TP, CP = {"tensor_model_parallel_size": 2}, {"context_parallel_size": 2}
EP, PP = {"expert_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}
SP, WHOLE_EXPERTS = {"sequence_parallel": True}, {"expert_tensor_parallel_size": 1}


def batch(documents):
    """Tokens, their gradient, and GPTDataset's mask. `documents` lists where those end."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(1, VOCABULARY, (BATCH, LENGTH), generator=generator)
    tokens[0, documents] = 0
    masks = [_get_ltor_masks_and_position_ids(row, 0, False, True, False, True)[0] for row in tokens]
    return tokens, torch.randn(BATCH, LENGTH, VOCABULARY, generator=generator), torch.stack(masks)


def name_in_whole(model, name, is_hybrid=False):
    """Pipeline stages number their layers from 0, and expert-parallel ranks their experts."""
    if found := re.match(r"decoder\.layers\.(\d+)", name):
        layer = model.decoder.layers[int(found[1])]
        name = f"decoder.layers.{layer.layer_number - 1}{name[found.end() :]}"
        name = re.sub(
            r"(?<=local_experts\.)\d+", lambda n: str(layer.mlp.local_expert_indices[int(n[0])]), name
        )
    return name_in_gpt(name) if is_hybrid else local_name(name)


def share(whole, weight, is_gated):
    """This tensor-parallel rank's part. A gated layer's two halves are split one by one."""
    if whole.shape == weight.shape:
        return whole
    rank, dim = parallel_state.get_tensor_model_parallel_rank(), weight.partition_dim
    return torch.cat([half.chunk(2, dim)[rank] for half in whole.chunk(1 + is_gated, dim)], dim)


def train_step(model, tokens, dy, mask, labels):
    """The logits of each microbatch, or with labels its tokens' losses, on the last pipeline stage."""
    config = model.config
    config.finalize_model_grads_func = finalize_model_grads
    wrapped = DistributedDataParallel(config, DistributedDataParallelConfig(), model)

    def forward_step(_, model):
        output = model(tokens, None, mask, labels=labels)
        return output, lambda logits: ((logits * dy).sum(), {"logits": logits.detach()})

    with cuda_on_cpu() if tokens.is_cpu else nullcontext():
        reports = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=None,
            model=[wrapped],
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
        )
    return [report["logits"] for report in reports]


def split_matches_whole(device, *arguments, **options):
    with megatron_on_group(device), ExitStack() as until_the_end:
        return compare_with_whole(until_the_end, device, *arguments, **options)


def compare_with_whole(
    until_the_end,
    device,
    settings,
    sizes,
    only_split,
    documents=(),
    *,
    passes_mask=True,
    compiled=False,
    naming="local",
    dtype=None,
    has_labels=False,
    pattern=None,
):
    """The whole model is in fp32. By default so is the split one, except on a GPU.

    With `pattern` the split one is a HybridModel.
    """
    dtype = dtype or (torch.float32 if device == "cpu" else torch.bfloat16)
    allowed = 0.2 if "fp8" in only_split else 2e-5 if dtype == torch.float32 else 0.05
    tokens, dy, mask = (t.to(device) for t in batch(list(documents)))
    labels, dy = (tokens.roll(-1, 1), dy[..., 0].abs()) if has_labels else (None, dy)
    whole = roughen(make_model(stock_spec, make_config(**settings), device))
    expected = whole(tokens, None, mask, labels=labels)
    expected.backward(dy)

    spec = until_the_end.enter_context(spec_with_names_of(naming))
    regroup(**sizes)
    settings = settings | sizes | only_split | {"pipeline_dtype": dtype}
    is_first, is_last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    stage = {"pre_process": is_first, "post_process": is_last, "parallel_output": has_labels}
    if pattern:
        model = make_hybrid(naming, pattern, settings, device, dtype, **stage)
    else:
        model = make_model(spec, make_config(dtype, **settings), device, **stage)
    gradients, names = {}, {name: name_in_whole(model, name, pattern) for name, _ in model.named_parameters()}
    for name, weight in model.named_parameters():
        source = whole.get_parameter(names[name])
        is_gated = model.config.gated_linear_unit and "linear_fc1" in name
        weight.detach().copy_(share(source.detach(), weight, is_gated))
        gradients[name] = share(source.grad, weight, is_gated)

    if compiled:
        torch.compiler.reset()
        for layer in model.decoder.layers:
            layer.forward = torch.compiler.set_stance("default")(
                torch.compile(layer.forward, backend="aot_eager")
            )

    group = parallel_state.get_context_parallel_group()
    tokens, dy, expected = (zigzag(t, 1, group) for t in (tokens, dy, expected))
    labels = zigzag(labels, 1, group) if has_labels else None
    gather = _context_parallel.ContextGroup.attend_to_all_keys
    with mock.patch.object(
        _context_parallel.ContextGroup, gather.__name__, autospec=True, side_effect=gather
    ) as spy:
        logits = train_step(model, tokens, dy, zigzag(mask, 2, group) if passes_mask else None, labels)

    assert spy.called == bool(documents)
    assert len(logits) == MICROBATCHES * is_last
    assert all(relative_error(actual, expected) < allowed for actual in logits)
    for name, weight in model.named_parameters():
        assert relative_error(weight.main_grad, gradients[name]) < allowed, name
    return set(names.values()), {name for name, _ in whole.named_parameters()}


def check(ranks, size, *arguments, device="cpu", **options):
    results = ranks(size, device).run(split_matches_whole, device, *arguments, **options)
    checked, everything = zip(*results, strict=True)
    assert set().union(*checked) == everything[0]


@pytest.mark.parametrize(
    ("settings", "sizes", "only_split"),
    [
        pytest.param(GPT, TP, {}, id="tensor, LayerNorm"),
        pytest.param(GPT, TP, SP, id="sequence, LayerNorm"),
        pytest.param(LLAMA, TP, {}, id="tensor"),
        pytest.param(LLAMA, TP, SP, id="sequence"),
        pytest.param(LLAMA, TP, SP | RECOMPUTE, id="sequence, recomputed"),
        pytest.param(MLA, TP, {}, id="tensor, MLA"),
        pytest.param(MLA, TP, SP, id="sequence, MLA"),
        pytest.param(MLA | {"q_lora_rank": None, "qk_layernorm": False}, TP, {}, id="tensor, MLA, plain q"),
        # With fewer heads, a rank's two sinks have gradients that nearly cancel, and fp32 cannot judge them.
        pytest.param(
            LLAMA | {"num_query_groups": 1, "num_attention_heads": 8}, TP, {}, id="tensor, one key head"
        ),
        pytest.param(EXPERTS, EP, {}, id="expert"),
        pytest.param(EXPERTS, TP, SP, id="sequence, MoE"),
        pytest.param(BIASED_EXPERTS, EP, {}, id="expert, biases"),
        pytest.param(BIASED_EXPERTS, TP | EP | WHOLE_EXPERTS, SP, id="sequence, expert, biases"),
        pytest.param(
            BIASED_EXPERTS,
            TP | WHOLE_EXPERTS,
            SP,
            id="sequence, MoE, biases",
            marks=pytest.mark.skipif(
                MEGATRON.release < (0, 19), reason="this release never sums these replicas"
            ),
        ),
        pytest.param(LLAMA | {"num_layers": 4}, PP, {}, id="pipeline"),
        pytest.param(
            EXPERTS | {"num_layers": 4, "moe_layer_freq": [0, 1, 1, 0]},
            PP,
            RECOMPUTE,
            id="pipeline, recomputed",
        ),
    ],
)
def test_split_model_matches_stock(ranks, settings, sizes, only_split):
    check(ranks, 2, settings, sizes, only_split)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "sizes", "only_split", "documents"),
    [
        pytest.param(LLAMA, TP, SP | RECOMPUTE, [], id="sequence"),
        pytest.param(LLAMA, CP, {}, [], id="ring"),
        pytest.param(LLAMA, CP, {"cp_comm_type": "a2a"}, [], id="Ulysses"),
        pytest.param(LLAMA, CP, RECOMPUTE, [5, 30], id="documents"),
        pytest.param(LLAMA | {"num_layers": 4}, PP, {}, [], id="pipeline"),
        # Every token goes to every expert, so that rounding cannot change the routing.
        pytest.param(BIASED_EXPERTS | {"moe_router_topk": 4}, EP, ALL_TO_ALL, [], id="expert"),
    ],
)
def test_split_model_over_nccl_is_near_stock(ranks, settings, sizes, only_split, documents):
    check(ranks, 2, settings | {"init_method_std": 0.04}, sizes, only_split, documents, device="cuda")


SPLITS = {"tensor": (TP, {}), "sequence": (TP, SP), "context": (CP, {}), "pipeline": (PP, {})}
# Small weights, so that the model does not amplify the rounding.
QWEN = (
    RMS | SWIGLU | {"num_query_groups": 2, "qk_layernorm": True, "kv_channels": 32, "init_method_std": 0.04}
)
FUSIONS = {
    "apply_rope_fusion": True,
    "gradient_accumulation_fusion": True,
    "cross_entropy_loss_fusion": True,
    "cross_entropy_fusion_impl": "te",
}


@pytest.mark.parametrize("naming", NAMINGS)
@pytest.mark.parametrize(
    ("split", "recipe"),
    [
        *((split, None) for split in SPLITS),
        *zip(SPLITS, ["blockwise", "tensorwise", "tensorwise", "delayed"], strict=True),
    ],
)
def test_fused_losses_and_gradients_are_near_stock(ranks, device, naming, split, recipe):
    sizes, only_split = SPLITS[split]
    only_split = only_split | (FUSIONS if naming == "engine" else {})
    only_split |= {"fp8": "e4m3", "fp8_recipe": recipe} if recipe else {}
    options = {"device": device, "naming": naming, "dtype": torch.bfloat16, "has_labels": True}
    check(ranks, 2, QWEN, sizes, only_split, **options)


@needs_install
@pytest.mark.parametrize(
    ("settings", "sizes", "only_split"),
    [
        pytest.param(GPT | SWIGLU | {"add_bias_linear": True}, TP, FUSIONS, id="tensor, biases"),
        pytest.param(GPT | SWIGLU | {"add_bias_linear": True}, TP, SP | FUSIONS, id="sequence, biases"),
        pytest.param(GPT, TP, SP | RECOMPUTE, id="sequence, not gated"),
        pytest.param(LLAMA, CP, FUSIONS, id="context"),
        pytest.param(MLA, TP, {}, id="tensor, MLA"),
        pytest.param(MLA, TP, SP, id="sequence, MLA"),
        pytest.param(EXPERTS, TP, SP, id="sequence, MoE"),
    ],
)
def test_installed_model_matches_stock(ranks, settings, sizes, only_split):
    only_split = only_split | {"transformer_impl": "transformer_engine"}
    check(ranks, 2, settings, sizes, only_split, naming="engine", has_labels=True)


def test_compiled_layer_under_sequence_parallelism_matches_stock(ranks):
    check(ranks, 2, LLAMA | {"num_layers": 1}, TP, SP, compiled=True)


@megatron_on_group(**TP)
def compiled_exchanges():
    group, x = parallel_state.get_tensor_model_parallel_group(), torch.randn(4, 4, requires_grad=True)
    for exchange in (
        tensor_parallel.copy_to_tensor_model_parallel_region,
        tensor_parallel.reduce_from_tensor_model_parallel_region,
        tensor_parallel.gather_from_tensor_model_parallel_region,
        tensor_parallel.scatter_to_tensor_model_parallel_region,
        tensor_parallel.gather_from_sequence_parallel_region,
        tensor_parallel.scatter_to_sequence_parallel_region,
        tensor_parallel.reduce_scatter_to_sequence_parallel_region,
    ):

        def loss(x, exchange=exchange):
            return exchange(2 * x, group=group).sin().sum()

        torch.compiler.reset()
        with torch.compiler.set_stance("default"):
            actual = torch.autograd.grad(torch.compile(loss, fullgraph=True, backend="aot_eager")(x), x)
        torch.testing.assert_close(actual, torch.autograd.grad(loss(x), x))


def test_megatrons_exchanges_keep_their_gradients_when_compiled(ranks):
    ranks(2).run(compiled_exchanges)


@pytest.mark.parametrize("comm_type", [None, "p2p", "all_gather", "a2a", ["a2a", "p2p"]], ids=str)
def test_context_parallel_model_takes_usp_under_the_data_loaders_causal_mask(ranks, comm_type):
    if isinstance(comm_type, list) and version("megatron-core").startswith("0.16."):
        pytest.skip("megatron-core 0.16 reads past the end of the list")
    check(ranks, 2, LLAMA, CP, {"cp_comm_type": comm_type})


@pytest.mark.parametrize(
    ("settings", "only_split"),
    [(MLA, {"cp_comm_type": "a2a"}), (EXPERTS, {}), (LLAMA, RECOMPUTE)],
    ids=["mla", "moe", "recomputed"],
)
def test_context_parallel_model_without_a_mask(ranks, settings, only_split):
    check(ranks, 2, settings, CP, only_split, passes_mask=False)


@pytest.mark.parametrize("documents", [[5, 30], [43]], ids=["on both ranks", "in one rank's rows"])
def test_context_parallel_model_honours_the_data_loaders_document_mask(ranks, documents):
    check(ranks, 2, LLAMA, CP, {}, documents)


@pytest.mark.parametrize(
    ("sizes", "only_split"),
    [
        (
            {"context_parallel_size": 4, "hierarchical_context_parallel_sizes": [2, 2]},
            {"cp_comm_type": "a2a+p2p"},
        ),
        (TP | CP, SP | {"cp_comm_type": "a2a"}),
    ],
    ids=["a2a+p2p", "with sequence parallelism"],
)
def test_context_parallel_model_on_four_ranks(ranks, sizes, only_split):
    check(ranks, 4, LLAMA, sizes, only_split)
