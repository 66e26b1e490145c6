"""A layer's linear parts, chained and one by one. The case at the end runs on two ranks."""

from contextlib import nullcontext
from unittest import mock

import torch
import torch.nn.functional as F
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    param_and_grad_buffer,
)
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.module import MegatronModule

from tests.megatron.linears import PROVIDERS
from tests.megatron.models import make_config, megatron_on_group, roughen
from tests.support.watcher import Watcher
from turbofan.megatron import TurboNorm, _chain
from turbofan.megatron._linear import TurboColumnParallelLinear, TurboRowParallelLinear
from turbofan.ops._glu import packed_glu

TOKENS, WIDTH, INNER = (20, 2), 64, 96
FUSIONS = ("norm_linear", "mlp", "residual_mlp", "norm_mlp", "residual_norm_mlp", "layer_tail", "project")
UNQUANTIZED = {
    "stock": (ColumnParallelLinear, RowParallelLinear),
    "none": (TurboColumnParallelLinear, TurboRowParallelLinear),
}
GLU = _chain.Glu(alpha=1.702, limit=2.0, offset=1.0)


def classes_of(recipe):
    if recipe in UNQUANTIZED:
        return UNQUANTIZED[recipe]
    return PROVIDERS[recipe].column_parallel_linear(), PROVIDERS[recipe].row_parallel_linear()


class Block(MegatronModule):
    """With stock layers, its norm and GLU are torch's. `recipe` may name one for each layer."""

    def __init__(self, recipe, fusion="layer_tail", is_chained=True, device="cpu", biases=True, **settings):
        super().__init__(make_config(normalization="LayerNorm" if biases else "RMSNorm", **settings))
        torch.manual_seed(0)
        self.fusion, self.is_stock = fusion, recipe == "stock"
        self.is_chained = is_chained and not self.is_stock
        proj, fc1, fc2 = map(classes_of, recipe if isinstance(recipe, tuple) else [recipe] * 3)
        options = {"config": self.config, "init_method": self.config.init_method, "bias": biases}
        row = options | {"input_is_parallel": True, "skip_bias_add": True}
        self.proj = proj[1](INNER, WIDTH, **row)
        self.norm = TurboNorm(self.config, WIDTH)
        self.fc1 = fc1[0](WIDTH, 2 * INNER, skip_bias_add=fusion != "norm_linear", **options)
        self.fc2 = fc2[1](INNER, WIDTH, **row)
        roughen(self).to(device)

    def forward(self, x, context):
        return self.chained(x, context) if self.is_chained else self.composed(x, context)

    def chained(self, x, context):
        assert _chain.can_chain(self.proj, self.fc1, self.fc2)
        norm = _chain.Norm(self.norm.weight, self.norm.bias, self.norm.eps, self.norm.zero_centered)
        if self.fusion == "norm_linear":
            return _chain.norm_linear(x, norm, self.fc1)
        if self.fusion == "project":
            return (_chain.project(context, self.proj, x),)
        if self.fusion == "layer_tail":
            return (_chain.layer_tail(context, self.proj, x, norm, self.fc1, GLU, self.fc2),)
        stages = {"norm": norm if "norm" in self.fusion else None, "residual": "residual" in self.fusion}
        return (_chain.mlp(x, self.fc1, GLU, self.fc2, **stages),)

    def composed(self, x, context):
        def added(stream, branch):
            return stream + sum(t.to(stream.dtype) for t in branch if t is not None)

        if self.fusion == "project":
            return (added(x, self.proj(context)),)
        is_tail = self.fusion == "layer_tail"
        stream = added(x, self.proj(context)) if is_tail else x
        h, bias = self.fc1(self.normed(stream) if is_tail or "norm" in self.fusion else stream)
        if self.fusion == "norm_linear":
            return h, stream
        branch = self.fc2(self.gated(h, bias))
        return (added(stream, branch) if is_tail or "residual" in self.fusion else branch[0],)

    def normed(self, x):
        if not self.is_stock:
            return self.norm(x)
        weight, bias, eps = self.norm.weight, self.norm.bias, self.norm.eps
        return (
            F.rms_norm(x, [WIDTH], weight, eps)
            if bias is None
            else F.layer_norm(x, [WIDTH], weight, bias, eps)
        )

    def gated(self, h, bias):
        if not self.is_stock:
            return packed_glu(h, bias, **GLU._asdict())
        gate, up = (h if bias is None else h + bias).chunk(2, -1)
        gate, up = gate.clamp(max=GLU.limit), up.clamp(-GLU.limit, GLU.limit)
        return gate * torch.sigmoid(GLU.alpha * gate) * (up + GLU.offset)


def inputs_of(block, seed=0):
    """x and the context, as this rank has them."""
    config, weight, generator = block.config, block.proj.weight, torch.Generator().manual_seed(seed)
    x, context = (torch.randn(*TOKENS, size, generator=generator) * 2**seed for size in (WIDTH, INNER))
    ranks, rank = block.proj.tp_group.size(), block.proj.tp_group.rank()
    x = x.chunk(ranks)[rank] if config.sequence_parallel else x
    x = x.to(weight.device, torch.float32 if config.fp32_residual_connection else weight.dtype)
    return x.requires_grad_(), context.chunk(ranks, -1)[rank].to(weight).requires_grad_()


def score_of(results):
    generator = torch.Generator().manual_seed(1)
    return sum((t * torch.randn(t.shape, generator=generator).to(t)).sum() for t in results)


def run(block, function=None, seed=0):
    """The results, and each gradient that there is."""
    x, context = inputs_of(block, seed)
    block.zero_grad()
    results = (function or block)(x, context)
    score_of(results).backward()
    leaves = {"x": x, "context": context} | dict(block.named_parameters())
    found = {f"result {i}": t.detach() for i, t in enumerate(results)}
    return found | {name: t.grad for name, t in leaves.items() if t.grad is not None}


def assert_near(actual, expected, tolerance):
    """Each element, beside the largest of its tensor."""
    assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
    for name, wanted in expected.items():
        room = tolerance * wanted.abs().max().item()
        torch.testing.assert_close(
            actual[name], wanted, rtol=0, atol=room, msg=lambda why, n=name: f"{n}: {why}"
        )


def in_ddp(block, **options):
    return DistributedDataParallel(block.config, DistributedDataParallelConfig(**options), block)


def uncoalesced():
    """Sums each bucket alone, since gloo cannot coalesce sums on a GPU. Not with overlap_grad_reduce."""
    return mock.patch.object(param_and_grad_buffer, "_coalescing_manager", return_value=nullcontext())


def step(ddp, function=None, microbatches=2, signals=True):
    """With all the microbatches in flight at once. Their results and x's gradients, and the main_grads."""
    block, found = ddp.module, {}
    ddp.zero_grad_buffer()
    if signals:
        ddp.set_is_first_microbatch()
    inputs = [inputs_of(block, seed) for seed in range(microbatches)]
    for i, results in enumerate([(function or ddp)(*pair) for pair in inputs]):
        score_of(results).backward()
        found |= {f"result {i}": results[0].detach(), f"x {i}": inputs[i][0].grad}
    with uncoalesced():
        ddp.finish_grad_sync()
    return found | {name: weight.main_grad.clone() for name, weight in block.named_parameters()}


class Timeline(Watcher):
    """The order of the products, and of the starts and ends of the collectives."""

    WORDS = ("gather", "reduce", "wait", "quantized_mm")

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.events += [word for word in self.WORDS if word in func.__name__]
        return super().__torch_dispatch__(func, types, args, kwargs)


def split_blocks(device, sequence_parallel):
    """For each case, our results and those to expect. Also a backward's order, and what its forward saved."""
    with megatron_on_group(device, tensor_model_parallel_size=2):
        split = {"tensor_model_parallel_size": 2, "sequence_parallel": sequence_parallel, "device": device}
        pairs = {}
        for fusion in FUSIONS:
            stock = run(Block("stock", fusion, **split))
            pairs["none", fusion] = run(Block("none", fusion, **split)), stock
        stock = pairs["none", "layer_tail"][1]
        pairs["none", "unchained"] = run(Block("none", is_chained=False, **split)), stock
        for recipe in ("delayed", "blockwise"):
            fused = Block(recipe, gradient_accumulation_fusion=True, **split)
            pairs[recipe, "main_grad"] = (
                step(in_ddp(fused)),
                step(in_ddp(Block(recipe, is_chained=False, **split))),
            )
        block = Block("tensorwise", "norm_linear", **split)
        with torch.compiler.set_stance("default"):
            compiled = torch.compile(block.forward, fullgraph=True, backend="aot_eager")
            pairs["tensorwise", "compiled"] = run(block, compiled), run(block)

        block.zero_grad()
        saved, (x, _) = [], inputs_of(block)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
            score = score_of(block(x, None))
        with Timeline() as timeline:
            score.backward()
        on_host = {
            case: [{n: t.cpu() for n, t in side.items()} for side in pair] for case, pair in pairs.items()
        }
        return {"pairs": on_host, "events": timeline.events, "saved": saved}
