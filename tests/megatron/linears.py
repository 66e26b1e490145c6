"""Quantised Megatron layers for the tests. The cases at the end run on two ranks."""

import copy
import functools

import torch
import torch.distributed as dist
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

from tests.linear.reference import operands, run
from tests.megatron.models import (
    MOE,
    copy_through_files,
    forward_and_backward,
    make_config,
    make_model,
    megatron_on_group,
    regroup,
    roughen,
    stock_spec,
)
from turbofan.megatron import (
    Float8ColumnParallelLinear,
    Float8RowParallelLinear,
    MXFP4ColumnParallelLinear,
    MXFP4RowParallelLinear,
    TurboFloat8LocalSpecProvider,
    TurboMXFP4LocalSpecProvider,
    gpt_spec,
)

QUANTIZED = (
    Float8ColumnParallelLinear,
    Float8RowParallelLinear,
    MXFP4ColumnParallelLinear,
    MXFP4RowParallelLinear,
)
PROVIDERS = {
    recipe: TurboFloat8LocalSpecProvider(recipe)
    for recipe in ("tensorwise", "rowwise", "blockwise", "delayed")
} | {"mxfp4": TurboMXFP4LocalSpecProvider()}
# Small weights, so that the model does not amplify the quantisation's noise.
CALM = {"init_method_std": 0.04, "kv_channels": 16}
EXPERTS = MOE | {"num_moe_experts": 4, "moe_layer_freq": 1}


def make_linear(provider, side="column", config=None, sizes=(64, 48), device="cpu", **options):
    torch.manual_seed(0)
    options |= {"config": config or make_config(), "init_method": torch.nn.init.normal_, "bias": True}
    if side == "column":
        layer = provider.column_parallel_linear()(*sizes, **options)
    else:
        layer = provider.row_parallel_linear()(*sizes, input_is_parallel=True, skip_bias_add=False, **options)
    return layer.to(device)


def make_gpt(provider, config, device="cpu"):
    """`provider` is a key of PROVIDERS, or None for the stock spec. Sequence parallelism needs our norms."""
    spec = functools.partial(gpt_spec, provider=PROVIDERS.get(provider))
    if provider is None and not config.sequence_parallel:
        spec = stock_spec
    model = make_model(spec, config, device)
    for layer in model.decoder.layers:
        if hasattr(layer.mlp, "router"):
            starve_two_experts(layer.mlp.router)
    return model


def starve_two_experts(router):
    """Every token goes to the first and last, whatever the rounding."""
    gating = router.gating
    router.gating = lambda x: gating(x) + torch.tensor([0, -1e3, -1e3, 0], device=x.device)


def kinds_of_linear(module):
    return {type(m) for m in module.modules() if isinstance(m, ColumnParallelLinear | RowParallelLinear)}


def main_grads(model, device="cpu", microbatches=1, **options):
    wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(**options), model)
    for _ in range(microbatches - 1):
        with wrapped.no_sync():
            forward_and_backward(wrapped, device)
    logits = forward_and_backward(wrapped, device)
    finalize_model_grads([wrapped])
    return {"logits": logits} | {name: weight.main_grad.clone() for name, weight in model.named_parameters()}


def train(model, steps):
    """Plain SGD. The last step's logits and gradients."""
    for _ in range(steps):
        model.zero_grad()
        results = [forward_and_backward(model), *(weight.grad for weight in model.parameters())]
        for weight in model.parameters():
            if getattr(weight, "sequence_parallel", False):
                dist.all_reduce(weight.grad)
            weight.data.sub_(weight.grad, alpha=1e-3)
    return results


@megatron_on_group()
def split_layers():
    """Blocks end where shards do, so the shards' quantised values are those of one process."""
    rank = dist.get_rank()
    x, weight, bias, dy = operands("cpu", torch.float32, 256, 256, 256)

    def results_of(layer, x, weight, bias, dy):
        return run(
            lambda x, w, b: torch.func.functional_call(layer, {"weight": w, "bias": b}, x)[0],
            x,
            weight,
            bias,
            dy,
        )

    results = {}
    for name in ("blockwise", "mxfp4"):
        regroup()
        whole = results_of(make_linear(PROVIDERS[name], sizes=(256, 256)), x, weight, bias, dy)
        regroup(tensor_model_parallel_size=2)
        for sequence_parallel in (False, True):
            config = make_config(tensor_model_parallel_size=2, sequence_parallel=sequence_parallel)
            tokens = 0 if sequence_parallel else None
            # How x, weight, bias and y are split.
            for side, dims in (("column", (tokens, 0, 0, 1)), ("row", (1, 1, None, tokens))):
                inputs, expected = (
                    [
                        t if dim is None else t.chunk(2, dim)[rank]
                        for t, dim in zip(tensors, dims, strict=True)
                    ]
                    for tensors in ((x, weight, bias, dy), (*whole[1:], whole[0]))
                )
                y, *gradients = results_of(make_linear(PROVIDERS[name], side, config, (256, 256)), *inputs)
                if side == "row" and sequence_parallel:
                    dist.all_reduce(gradients[2])
                results[name, side, sequence_parallel] = ([*gradients, y], expected)
    return results


SPLIT_MODELS = {
    "tensor": ({"tensor_model_parallel_size": 2}, {}),
    "sequence": ({"tensor_model_parallel_size": 2}, {"sequence_parallel": True}),
    "experts by tensor": ({"tensor_model_parallel_size": 2}, EXPERTS | {"sequence_parallel": True}),
    "experts by expert": ({"expert_model_parallel_size": 2}, EXPERTS),
}


def split_model(name, folder):
    sizes, settings = SPLIT_MODELS[name]
    with megatron_on_group(**sizes):
        config = make_config(**CALM | sizes | settings)
        gradients = [main_grads(roughen(make_gpt(provider, config))) for provider in ("delayed", None)]
        return {"gradients": gradients, "resumed": resume(config, folder)}


def resume(config, folder):
    """Trains on from a distributed checkpoint: in the model that saved it, in a new one, and in a new one
    from a stock model's checkpoint of the same weights, which has no history."""

    first = make_gpt("delayed", config)
    train(first, 2)
    second = copy_through_files(first, make_gpt("delayed", config), folder / "ours")
    stock = copy_through_files(first, make_gpt(None, config), folder / "to stock")
    third = copy_through_files(stock, make_gpt("delayed", config), folder / "from stock")
    weights = [copy.deepcopy([*model.parameters()]) for model in (first, stock, third)]
    return {"weights": weights, "results": [train(model, 2) for model in (first, second, third)]}


@megatron_on_group(pipeline_model_parallel_size=2)
def pipeline_stage():
    config = make_config(
        num_layers=6,
        pipeline_model_parallel_size=2,
        pipeline_dtype=torch.float32,
        first_last_layers_bf16=True,
        num_layers_at_end_in_bf16=2,
    )
    layers = make_gpt("tensorwise", config).decoder.layers
    return {layer.layer_number: bool(kinds_of_linear(layer) & set(QUANTIZED)) for layer in layers}
