"""Every operator and module beside the plain PyTorch that it replaces, at sizes that nothing was tuned for.

A step is the forward, and the backward where there is one. Results are checked first. Steps are timed eager,
by the clock, and in a CUDA graph. The times are short, so a ratio is a lead for the family's own benchmark.
"x" is torch's time over ours. FP8 and MXFP4 stand beside 16 bits, and USP runs on one rank. The norms that
are fused with collectives need several, and are in collectives.py.
"""

import argparse
import functools
import math
import re
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import timing
import turbofan as tf
from experts import torch_experts

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
EPS, FP8, FP4 = 1e-6, 0.15, 0.4  # the last two are tolerances


class Size(NamedTuple):
    batch: int
    length: int
    heads: int
    kv_heads: int
    d: int
    ffn: int
    vocabulary: int
    experts: int
    expert_ffn: int

    @property
    def width(self) -> int:
        return self.heads * self.d


SIZES = {
    "tiny": Size(1, 5, 2, 1, 16, 48, 67, 6, 16),
    "medium": Size(2, 173, 8, 2, 80, 1120, 5027, 6, 224),
    "small": Size(3, 37, 16, 4, 80, 3584, 50257, 12, 448),
    "large": Size(3, 1367, 30, 6, 96, 5376, 50257, 24, 1120),
    "tenfold": Size(30, 1367, 30, 6, 96, 5376, 50257, 24, 1120),
}


def inputs_of(size: Size, dtype: torch.dtype) -> dict[str, Callable[[], Any]]:
    """What makes each input. Parameters are those that get a gradient."""
    b, s, h, hk, d, ffn, vocabulary, experts, n = size
    width, tokens = size.width, b * s

    def normal(*shape: int, std: float = 1.0, dtype: torch.dtype = dtype) -> Tensor:
        return torch.empty(shape, device=DEVICE, dtype=dtype).normal_(std=std)

    def trained(*shape: int, **options: Any) -> Callable[[], Tensor]:
        return lambda: nn.Parameter(normal(*shape, **options))

    def matrix(*shape: int) -> Callable[[], Tensor]:
        return trained(*shape, std=shape[-1] ** -0.5)

    def up_to(count: int) -> Tensor:
        return torch.arange(count, device=DEVICE, dtype=torch.int32)

    def angles() -> Tensor:
        return up_to(s)[:, None] * 1e4 ** -(up_to(d // 2) / (d // 2))

    return {
        "x": trained(tokens, width),
        "sequences": trained(b, s, width),
        "frozen": partial(normal, tokens, width),
        "vector": trained(width),
        "vector3": trained(3 * width),
        "gain": trained(d),
        "q": trained(b, s, h, d),
        "k": trained(b, s, hk, d),
        "kv": trained(b, s, 2, hk, d),
        "qkv": trained(b, s, 3, h, d),
        "offsets": lambda: up_to(b + 1) * s,
        "query": partial(normal, b, 1, h, d),
        "cache": partial(normal, b, s, hk, d),
        "scores": trained(b, h, s, s),
        "future": lambda: up_to(s)[:, None] < up_to(s),
        "cos": lambda: angles().cos().to(dtype),
        "sin": lambda: angles().sin().to(dtype),
        "hidden": trained(tokens, ffn),
        "up": matrix(ffn, width),
        "down": matrix(width, ffn),
        "bias": trained(ffn),
        "square": matrix(width, width),
        "square3": trained(width, 3 * width, std=width**-0.5),
        "logits": trained(tokens, vocabulary),
        "head": matrix(vocabulary, width),
        "target": lambda: torch.randint(vocabulary, (tokens,), device=DEVICE),
        "affinities": trained(tokens, experts, dtype=torch.float32),
        "routes": lambda: normal(tokens, experts).topk(4).indices,
        "weights": trained(tokens, 4, dtype=torch.float32),
        "ups": matrix(experts, 2 * n, width),
        "downs": matrix(experts, width, n),
        "groups": lambda: (up_to(experts + 1) * tokens // experts).diff(),
        "fp8": lambda: tf.quantize_fp8(normal(tokens, width)),
        "fp4": lambda: tf.quantize_mxfp4(normal(tokens, width)),
        "fp4_values": lambda: torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=DEVICE),
        "params": lambda: [normal(*shape, dtype=torch.float32) for shape in [(ffn, width), (width,)] * b],
    }


class Built(NamedTuple):
    """A side that has state. `make` takes the size and the inputs, and gives the forward."""

    make: Callable[..., timing.Call]


def module(build: Callable[[Size], nn.Module], accelerated: bool = False) -> Built:
    """The last inputs become its parameters."""

    def make(size: Size, *inputs: Tensor) -> timing.Call:
        with torch.device(DEVICE):
            layer = build(size)
        names = [name for name, _ in layer.named_parameters()]
        for name, parameter in zip(names, inputs[-len(names) :], strict=True):
            owner, _, attribute = name.rpartition(".")
            setattr(layer.get_submodule(owner), attribute, parameter)
        if accelerated and not (report := tf.accelerate(layer)).replaced:
            raise ValueError(str(report))
        return partial(layer, *inputs[: -len(names)])

    return Built(make)


def overwriting(function: Callable[..., object]) -> Built:
    def make(_: Size, *inputs: Tensor) -> timing.Call:
        own = [t.detach().clone() for t in inputs]
        return lambda: (function(*own), own)[1]

    return Built(make)


def adamw(is_ours: bool, _: Size, values: list[Tensor]) -> timing.Call:
    params = [t.clone() for t in values]
    for param in params:
        param.grad = param.cos()
    if is_ours:
        ours = tf.optim.AdamW(params, lr=0.5, max_grad_norm=1.0)
        return lambda: ours.step() or params
    theirs = torch.optim.AdamW(params, lr=0.5, fused=True, capturable=ON_GPU)
    return lambda: (nn.utils.clip_grad_norm_(params, 1.0), theirs.step(), params)[2]


class MLP(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(size.width, size.ffn, bias=False) for _ in range(2))
        self.down_proj, self.act_fn = nn.Linear(size.ffn, size.width, bias=False), nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def rms(x: Tensor, gain: Tensor) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, EPS)


def gemma(x: Tensor, weight: Tensor) -> Tensor:
    return rms(x, 1 + weight)


def layernorm(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, gain.shape, gain, bias, EPS)


def added(norm: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    return lambda x, residual, *weights: (norm(total := x + residual, *weights), total)


def added_in_place(norm: Callable[..., Tensor]) -> Built:
    return overwriting(lambda x, residual, weight: x.copy_(norm(residual.add_(x), weight)))


def heads_first(function: Callable[..., Tensor], causal: bool = True) -> Callable[..., Tensor]:
    return lambda *qkv: function(
        *(t.transpose(1, 2) for t in qkv), is_causal=causal, enable_gqa=True
    ).transpose(1, 2)


attend = heads_first(F.scaled_dot_product_attention)


def packed(function: Callable[..., Tensor], sides: int = 2) -> Callable[..., Tensor]:
    """The sequences are equally long, so that torch can take them as a batch."""

    def call(offsets: Tensor, *qkv: Tensor) -> Tensor:
        b, s = qkv[0].shape[:2]
        out = function(*(t.flatten(0, 1) for t in qkv), *[offsets] * sides, *[s] * sides, causal=True)
        return out.unflatten(0, (b, s))

    return call


def self_attention(size: Size, x: Tensor, *weights: Tensor) -> timing.Call:
    def forward() -> Tensor:
        qkv = F.linear(x, weights[0].T, weights[1]).unflatten(-1, (3, size.heads, size.d))
        return F.linear(attend(*qkv.unbind(2)).flatten(2), weights[2].T, weights[3])

    return forward


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def route(logits: Tensor) -> tuple[Tensor, Tensor]:
    best, experts = logits.topk(4)
    return best.softmax(-1), experts


def to_fp8(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(dims, keepdim=True).float() / 448
    return (x / scale).to(torch.float8_e4m3fn), scale


def to_fp4(x: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(-1, (-1, 32))
    exponent = blocks.abs().amax(-1).log2().floor() - 2
    scaled, middles = blocks.abs() / exponent.exp2()[..., None], (values[1:] + values[:-1]) / 2
    low, high = (torch.bucketize(scaled, middles, out_int32=True, right=right) for right in (False, True))
    codes = (torch.where(low % 2 == 0, low, high) + 8 * blocks.signbit()).flatten(-2).byte()
    return codes[:, ::2] + 16 * codes[:, 1::2], (exponent + 127).byte()


def from_fp4(stored: tuple[Tensor, Tensor], values: Tensor) -> Tensor:
    data, scale = stored
    codes = torch.stack([data & 15, data >> 4], -1).view(*scale.shape, 32).int()
    return (torch.cat([values, -values])[codes] * (scale - 127.0).exp2()[..., None]).flatten(-2).bfloat16()


class Row(NamedTuple):
    name: str
    inputs: str
    ours: Callable[..., Any] | Built
    plain: Callable[..., Any] | Built
    tolerance: float = 0.03


def norm_module(kind: type, accelerated: bool = False) -> Built:
    return module(lambda size: kind(size.width, EPS), accelerated)


def linear_module(kind: type, **options: Any) -> Built:
    return module(lambda size: kind(size.width, size.ffn, **options))


def two_norms(x: Tensor, gain: Tensor, other: Tensor, other_gain: Tensor) -> tuple[Tensor, Tensor]:
    return rms(x, gain), rms(other, other_gain)


def causal(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return partial(function, causal=True)


def loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


RECIPES = ["tensorwise", "rowwise", "blockwise"]
# fmt: off
ROWS = [
    Row("rmsnorm", "x vector", tf.rmsnorm, rms),
    Row("gemma_rmsnorm", "x vector", tf.gemma_rmsnorm, gemma),
    Row("layernorm", "x vector vector", tf.layernorm, layernorm),
    Row("add_rmsnorm", "x x vector", tf.add_rmsnorm, added(rms)),
    Row("gemma_add_rmsnorm", "x x vector", tf.gemma_add_rmsnorm, added(gemma)),
    Row("add_layernorm", "x x vector vector", tf.add_layernorm, added(layernorm)),
    Row("fused_add_rmsnorm", "x x vector", overwriting(tf.fused_add_rmsnorm), added_in_place(rms)),
    Row("gemma_fused_add_rmsnorm", "x x vector", overwriting(tf.gemma_fused_add_rmsnorm),
        added_in_place(gemma)),
    Row("dual_rmsnorm", "x vector k gain", tf.dual_rmsnorm, two_norms),
    Row("RMSNorm", "x vector", norm_module(tf.nn.RMSNorm), norm_module(nn.RMSNorm)),
    Row("GemmaRMSNorm", "x vector", norm_module(tf.nn.GemmaRMSNorm), gemma),
    Row("LayerNorm", "x vector vector", norm_module(tf.nn.LayerNorm), norm_module(nn.LayerNorm)),
    Row("FusedRMSNorm", "x k vector gain",
        module(lambda size: tf.nn.FusedRMSNorm(tf.nn.RMSNorm(size.width), tf.nn.RMSNorm(size.d))),
        lambda x, k, *gains: two_norms(x, gains[0], k, gains[1])),
    Row("accelerate RMSNorm", "x vector", norm_module(nn.RMSNorm, True), norm_module(nn.RMSNorm)),
    Row("accelerate LayerNorm", "x vector vector", norm_module(nn.LayerNorm, True),
        norm_module(nn.LayerNorm)),
    Row("accelerate MLP", "x up up down", module(MLP, True), module(MLP)),
    Row("scaled_softmax", "scores future", lambda x, _: tf.scaled_softmax(x, 0.5, causal=True),
        lambda x, future: (0.5 * x).masked_fill(future, -math.inf).softmax(-1)),
    Row("rope", "q cos sin", tf.rope, rope),
    Row("qk_norm_rope", "q k gain gain cos sin", tf.qk_norm_rope,
        lambda q, k, wq, wk, *tables: (rope(rms(q, wq), *tables), rope(rms(k, wk), *tables))),
    Row("glu", "hidden hidden", tf.glu, lambda gate, up: F.silu(gate) * up),
    Row("cross_entropy", "logits target", tf.cross_entropy, loss),
    Row("linear_cross_entropy", "x head target", tf.linear_cross_entropy,
        lambda x, head, target: loss(F.linear(x, head), target)),
    Row("AdamW", "params", Built(partial(adamw, True)), Built(partial(adamw, False))),
    Row("quantize_fp8 tensorwise", "frozen", tf.quantize_fp8, partial(to_fp8, dims=(0, 1))),
    Row("quantize_fp8 rowwise", "frozen", partial(tf.quantize_fp8, recipe="rowwise"),
        partial(to_fp8, dims=(1,))),
    Row("dequantize_fp8", "fp8", lambda fp8: tf.dequantize_fp8(*fp8), lambda fp8: fp8[0].float() * fp8[1]),
    Row("quantize_mxfp4", "frozen fp4_values", lambda x, _: tf.quantize_mxfp4(x, scale_rule="floor"), to_fp4),
    Row("dequantize_mxfp4", "fp4 fp4_values", lambda fp4, _: tf.dequantize_mxfp4(*fp4), from_fp4),
    *(Row(f"fp8_linear {recipe}", "x up bias", partial(tf.fp8_linear, recipe=recipe), F.linear, FP8)
      for recipe in RECIPES),
    Row("mxfp4_linear", "x up bias", tf.mxfp4_linear, F.linear, FP4),
    *(Row(f"Float8Linear {recipe}", "x up bias", linear_module(tf.nn.Float8Linear, recipe=recipe),
          linear_module(nn.Linear), FP8) for recipe in ("tensorwise", "delayed")),
    Row("flash_attn_func", "q k k", causal(tf.flash_attn_func), attend),
    Row("flash_attn_fp8_func", "q k k", causal(tf.flash_attn_fp8_func), attend, FP8),
    Row("scaled_dot_product_attention", "q k k", heads_first(tf.scaled_dot_product_attention), attend),
    Row("flash_attn_varlen_func", "offsets q k k", packed(tf.flash_attn_varlen_func),
        lambda _, *qkv: attend(*qkv)),
    Row("flash_attn_kvpacked_func", "q kv", causal(tf.flash_attn_kvpacked_func),
        lambda q, kv: attend(q, *kv.unbind(2))),
    Row("flash_attn_varlen_kvpacked_func", "offsets q kv", packed(tf.flash_attn_varlen_kvpacked_func),
        lambda _, q, kv: attend(q, *kv.unbind(2))),
    Row("flash_attn_qkvpacked_func", "qkv", causal(tf.flash_attn_qkvpacked_func),
        lambda qkv: attend(*qkv.unbind(2))),
    Row("flash_attn_varlen_qkvpacked_func", "offsets qkv", packed(tf.flash_attn_varlen_qkvpacked_func, 1),
        lambda _, qkv: attend(*qkv.unbind(2))),
    Row("flash_attn_with_kvcache", "query cache cache", tf.flash_attn_with_kvcache,
        heads_first(F.scaled_dot_product_attention, causal=False)),
    Row("SelfAttention", "sequences square3 vector3 square vector",
        module(lambda size: tf.nn.SelfAttention(size.width, size.heads)), Built(self_attention)),
    Row("flash_attn_usp_func", "q k k", causal(tf.flash_attn_usp_func), attend),
    Row("flash_attn_fp8_usp_func", "q k k", causal(tf.flash_attn_fp8_usp_func), attend, FP8),
    Row("flash_attn_varlen_usp_func", "offsets q k k", packed(tf.flash_attn_varlen_usp_func),
        lambda _, *qkv: attend(*qkv)),
    Row("moe_route", "affinities", partial(tf.moe_route, top_k=4), route),
    Row("grouped_linear", "x ups groups", tf.grouped_linear,
        lambda x, ups, groups: torch._grouped_mm(x, ups.mT, groups.cumsum(0, dtype=torch.int32))),
    Row("moe_experts", "x routes weights ups downs", tf.moe_experts, torch_experts),
    Row("moe_experts blockwise", "x routes weights ups downs", partial(tf.moe_experts, recipe="blockwise"),
        torch_experts, FP8),
]
# fmt: on


def measure(row: Row, size: str, arguments: argparse.Namespace) -> tuple[float, list[str]]:
    """The worst ratio, and the table's cells."""
    makers = inputs_of(SIZES[size], getattr(torch, arguments.dtype))
    inputs = [makers[name]() for name in row.inputs.split()]
    leaves = [t for t in inputs if isinstance(t, nn.Parameter)]

    @functools.cache
    def gradient(index: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, device=DEVICE, dtype=dtype)

    def step(forward: timing.Call) -> list[Tensor]:
        results = forward()
        results = [results] if isinstance(results, Tensor) else list(results)
        if not (outputs := [t for t in results if t.requires_grad]):
            return results
        grads = [gradient(index, t.shape, t.dtype) for index, t in enumerate(outputs)]
        return [*results, *torch.autograd.grad(outputs, leaves, grads)]

    def checked_steps(compiled: bool = False) -> dict[str, timing.Call]:
        steps = {}
        for name, side in {"ours": row.ours, "torch": row.plain}.items():
            forward = side.make(SIZES[size], *inputs) if isinstance(side, Built) else partial(side, *inputs)
            steps[name] = partial(step, torch.compile(forward, dynamic=False) if compiled else forward)
        timing.check_agreement(steps["ours"](), steps["torch"](), row.tolerance)
        return steps

    def by_the_clock(steps: dict[str, timing.Call]) -> dict[str, float]:
        timers = {name: timing.settled_timer(call, arguments.time_share) for name, call in steps.items()}
        return timing.in_alternating_order(timers)

    steps = checked_steps()
    times, memory = [by_the_clock(steps)], []
    if ON_GPU:
        memory = [f"{1024 * timing.extra_gib(call):.0f}" for call in steps.values()]
        # A wait for the GPU inside a capture would spoil the generator for the rows that follow.
        torch.cuda.set_sync_debug_mode("error")
        try:
            for call in steps.values():
                call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        times.append(timing.gpu_seconds(steps, share=arguments.time_share))
    if arguments.compiled:
        torch.compiler.reset()
        times.append(by_the_clock(checked_steps(compiled=True)))
    ratios = [seconds["torch"] / seconds["ours"] for seconds in times]
    cells = [f"{1e6 * t['ours']:.0f} | {ratio:.2f}" for t, ratio in zip(times, ratios, strict=True)]
    return min(ratios), [row.name, size, *cells, *memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes", nargs="+", choices=SIZES, default=["small", "large"] if ON_GPU else ["tiny"]
    )
    parser.add_argument("--only", default="", metavar="PATTERN", help="the rows whose names match")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument(
        "--compiled", action="store_true", help="also compile both sides, which takes minutes"
    )
    parser.add_argument("--time-share", type=float, default=0.04, help="scales timing.py's times")
    arguments = parser.parse_args()
    if not (rows := [row for row in ROWS if re.search(arguments.only, row.name)]):
        parser.error(f"--only is {arguments.only!r}, which matches no row")
    warnings.simplefilter("ignore")
    if ON_GPU:
        timing.start()
    modes = ["Eager", *["Graph"] * ON_GPU, *["Compiled"] * arguments.compiled]
    header = ["Operator", "Size", *(cell for mode in modes for cell in (f"{mode}, us", "x"))]
    header += ["Peak MiB", "torch's"] * ON_GPU
    table, failed = [], []

    def run(row: Row, size: str) -> None:
        table.append(measure(row, size, arguments))
        timing.print_row(table[-1][1])

    timing.print_header(header)
    for row in rows:
        for size in arguments.sizes:
            if not timing.survives(name := f"{row.name}, {size}", partial(run, row, size)):
                failed.append(name)
    print("\nWorst first")
    timing.print_header(header)
    for _, cells in sorted(table):
        timing.print_row(cells)
    sys.exit(f"Failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
