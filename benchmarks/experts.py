"""A mixture-of-experts layer in bf16: the router's product, moe_route and moe_experts, forward and backward.

It is timed by the clock, so the host's time counts, and its FLOPs are 18 T K d n. The baseline is
torch._grouped_mm with a sort, a gather and SwiGLU, under torch.compile. Products alone are timed as timing.py
says.
"""

import argparse
import functools
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import timing
import turbofan


class Shape(NamedTuple):
    tokens: int
    d: int
    n: int
    experts: int
    top_k: int
    is_gpt_oss: bool = False  # with biases and the clamped unit


SHAPES = {
    "qwen3": Shape(8192, 2048, 768, 128, 8),
    "qwen3-rank": Shape(8192, 2048, 768, 16, 8),
    "fine": Shape(24576, 1536, 256, 128, 8),
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
    "gpt-oss": Shape(8192, 2880, 2880, 32, 4, is_gpt_oss=True),
    "deepseek-lite": Shape(8192, 2048, 1408, 64, 6),
    "256": Shape(8192, 2048, 512, 256, 8),
    "short": Shape(512, 2048, 768, 128, 8),
}
ROUTINGS = {"even": "random", "half": "half of all tokens take expert 0", "few": "most experts are empty"}
RECIPES = ["bf16", "tensorwise", "rowwise", "blockwise"]
GPT_OSS = {"alpha": 1.702, "limit": 7.0, "offset": 1.0}
DEVICE = "cuda"


def normal(*sizes: int, scale: float = 1.0) -> Tensor:
    return torch.empty(sizes, device=DEVICE, dtype=torch.bfloat16).normal_(std=scale)


def layer_inputs(shape: Shape, routing: str) -> list[Tensor]:
    """x, the router's weight, and then moe_experts' parameters. The first feature steers the routing."""
    tokens, d, n, experts, top_k, is_gpt_oss = shape
    x, router = normal(tokens, d), normal(experts, d, scale=d**-0.5)
    if routing != "even":
        x[:, 0], router[:, 0] = 1, 0
        router[: 1 if routing == "half" else max(top_k, experts // 8), 0] = 12
    if routing == "half":
        x[::2, 0] = -1
    stacks = [normal(experts, 2 * n, d, scale=d**-0.5), normal(experts, d, n, scale=n**-0.5)]
    biases = [normal(experts, 2 * n), normal(experts, d)] if is_gpt_oss else []
    return [t.requires_grad_() for t in (x, router, *stacks, *biases)]


def recipe_of(name: str) -> str | None:
    return None if name == "bf16" else name


def our_layer(shape: Shape, recipe: str, x: Tensor, router: Tensor, *parameters: Tensor) -> Tensor:
    weights, experts = turbofan.moe_route(F.linear(x, router), shape.top_k)
    options = GPT_OSS if shape.is_gpt_oss else {}
    return turbofan.moe_experts(x, experts, weights, *parameters, recipe=recipe_of(recipe), **options)


def torch_experts(
    x: Tensor, experts: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, *biases: Tensor
) -> Tensor:
    """With biases it has gpt-oss's unit."""
    experts, order = experts.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True).int()
    tokens = order // weights.shape[1]
    h = torch._grouped_mm(x[tokens], gate_up.mT, ends)
    if biases:
        gate, up = (h + biases[0][experts]).chunk(2, -1)
        gate, up = gate.clamp(max=7), up.clamp(-7, 7)
        rows = (
            torch._grouped_mm(gate * (1.702 * gate).sigmoid() * (up + 1), down.mT, ends) + biases[1][experts]
        )
    else:
        gate, up = h.chunk(2, -1)
        rows = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)
    weighted = rows * weights.flatten()[order, None]
    return torch.zeros_like(x, dtype=torch.float32).index_add(0, tokens, weighted).to(x.dtype)


def torch_layer(shape: Shape, x: Tensor, router: Tensor, *parameters: Tensor) -> Tensor:
    logits, experts = F.linear(x, router).float().topk(shape.top_k)
    return torch_experts(x, experts, logits.softmax(-1), *parameters)


def both_passes(layer: Callable[..., Tensor], inputs: list[Tensor], dy: Tensor) -> list[Tensor]:
    y = layer(*inputs)
    return [y.detach(), *torch.autograd.grad(y, inputs, dy)]


def steps_of(shape: Shape, routing: str, args: argparse.Namespace) -> dict[str, Callable[[], list[Tensor]]]:
    layers = {recipe: functools.partial(our_layer, shape, recipe) for recipe in args.recipes}
    if args.baseline:
        torch.compiler.reset()
        layers["torch, compiled"] = torch.compile(functools.partial(torch_layer, shape), fullgraph=True)
    inputs, dy = layer_inputs(shape, routing), normal(shape.tokens, shape.d)
    return {name: functools.partial(both_passes, layer, inputs, dy) for name, layer in layers.items()}


def measure_layer(title: str, shape: Shape, routing: str, args: argparse.Namespace) -> None:
    steps = steps_of(shape, routing, args)
    flops = 18 * shape.tokens * shape.top_k * shape.d * shape.n
    seconds = timing.in_alternating_order({name: timing.settled_timer(step) for name, step in steps.items()})
    first = next(iter(steps.values()))()[0].float()
    for name, step in steps.items():
        host = min(timing.seconds_by_the_clock(step, 4, until_done=False) for _ in range(3))
        difference = (step()[0] - first).norm() / first.norm()
        figures = f"{1e3 * seconds[name]:.3f}", f"{flops / seconds[name] / 1e12:.0f}", f"{1e3 * host:.2f}"
        timing.print_row([title, name, *figures, f"{timing.extra_gib(step):.2f}", f"{difference:.3f}"])


def profile_layer(title: str, shape: Shape, routing: str, args: argparse.Namespace) -> None:
    """Of the last of several steps. A kernel may start early, and wait for the one before it."""
    for name, step in steps_of(shape, routing, args).items():
        step()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            timing.seconds_by_the_clock(step, 8)
        kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        kernels.sort(key=lambda event: event.time_range.start)
        kernels = kernels[-(len(kernels) // 8) - 1 :]
        timing.print_header([f"{title}, {name}", "us from the last one's end", "us from its own start"])
        for before, kernel in itertools.pairwise(kernels):
            spans = kernel.time_range.end - before.time_range.end, kernel.time_range.elapsed_us()
            short = re.sub(r"^void |at::native::|\([^()]*\)$", "", kernel.name)[:70]
            timing.print_row([short, *(f"{span:.1f}" for span in spans)])


def three_products(
    product: Callable[..., Tensor], x: Tensor, weight: Tensor, dy: Tensor
) -> dict[str, timing.Call]:
    leaves = [t.detach().requires_grad_() for t in (x, weight)]
    return {
        "fwd": lambda: product(x, weight),
        "dgrad": timing.passes(lambda leaf: product(leaf, weight), leaves[:1], [dy])[1],
        "wgrad": timing.passes(lambda leaf: product(x, leaf), leaves[1:], [dy])[1],
    }


def measure_products(title: str, shape: Shape, routing: str, args: argparse.Namespace) -> None:
    """Each layer's, on sorted rows. In FP8 they include the quantisers that they need."""
    x, router, gate_up, down, *_ = (t.detach() for t in layer_inputs(shape, routing))
    sizes = F.linear(x, router).topk(shape.top_k).indices.flatten().bincount(minlength=shape.experts)
    ends = sizes.cumsum(0).int()
    products: dict[str, Callable[..., Tensor]] = {
        recipe: functools.partial(turbofan.grouped_linear, group_sizes=sizes, recipe=recipe_of(recipe))
        for recipe in args.recipes
    }
    products["torch._grouped_mm"] = lambda rows, weight: torch._grouped_mm(rows, weight.mT, ends)
    for layer, weight in {"gate_up": gate_up, "down": down}.items():
        dy, rows = (normal(shape.tokens * shape.top_k, width) for width in weight.shape[1:])
        for name, product in products.items():
            seconds = timing.gpu_seconds(three_products(product, rows, weight, dy), share=0.3)
            rates = (f"{2 * rows.numel() * dy.shape[1] / t / 1e12:.0f}" for t in seconds.values())
            timing.print_row([f"{title}, {layer}", name, *rates])


def parse_shape(name: str) -> Shape:
    if name in SHAPES:
        return SHAPES[name]
    tokens, d, n, experts, top_k = map(int, name.split("x"))
    return Shape(tokens, d, n, experts, top_k)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", default=[*SHAPES][:4], help=f"{', '.join(SHAPES)} or TxDxNxExK"
    )
    parser.add_argument("--recipes", nargs="+", default=["bf16", "blockwise"], choices=RECIPES)
    parser.add_argument("--routings", nargs="+", default=["even"], choices=ROUTINGS, help=str(ROUTINGS))
    parser.add_argument("--baseline", action="store_true", help="also compile torch's layer, which is slow")
    parser.add_argument("--products", action="store_true", help="time grouped_linear's products instead")
    parser.add_argument("--profile", action="store_true", help="then list each kernel, in launch order")
    args = parser.parse_args()
    timing.start()
    if args.products:
        timing.print_header(["TFLOP/s", "", "fwd", "dgrad", "wgrad"])
    else:
        timing.print_header(["Layer", "", "ms", "TFLOP/s", "host ms", "peak GiB", "y beside the first's"])
    for measure in [measure_products if args.products else measure_layer, *[profile_layer] * args.profile]:
        for name in args.shapes:
            for routing in args.routings:
                title = f"{name}, {routing}"
                timing.survives(title, functools.partial(measure, title, parse_shape(name), routing, args))


if __name__ == "__main__":
    main()
