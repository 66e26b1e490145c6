"""RoPE in bf16, on slices of a fused projection, beside plain torch. See timing.py for the method.

Large tensors are reported as a percentage of a plain copy of the bytes that must move, tables left out. Few
tokens are reported in microseconds. "split" is Megatron's: from a whole projection and angles to q, k and v.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch._functorch.config
from torch import Tensor
from torch.nn.functional import rms_norm

import timing
import turbofan

EPS = 1e-6
LARGE_ELEMENTS = 1 << 26  # of q and k: 128 MiB, two to three times the L2
OPERATORS = ["rope", "qk_norm_rope", "split", "split and norm"]

Function = Callable[..., Any]


class Heads(NamedTuple):
    q: int
    k: int
    d: int
    r: int
    interleaved: bool = False

    def __str__(self) -> str:
        return f"{self.q}/{self.k} x {self.d}, r {self.r}" + ", interleaved" * self.interleaved


SHAPES = [
    Heads(32, 8, 128, 128),
    Heads(16, 8, 128, 128),
    Heads(32, 4, 128, 64, True),
    Heads(64, 8, 64, 64),
    Heads(32, 32, 96, 96),
    Heads(16, 8, 256, 256),
    Heads(16, 2, 256, 64),
    Heads(4, 1, 128, 128),
]


class Case(NamedTuple):
    ours: Function
    eager: Function
    inputs: list[Tensor]
    moved: tuple[int, int]  # heads of a token that the forward and the backward read or write


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def make_case(name: str, heads: Heads, b: int, s: int) -> Case:
    h, hk, d, r, interleaved = heads
    qkv, gains = normal(s, b, hk, (h // hk + 2) * d), [normal(d), normal(d)]
    angles = torch.arange(s, device=qkv.device)[:, None] * 1e4 ** -torch.arange(
        0, 1, 2 / r, device=qkv.device
    )
    cos, sin = angles.cos(), angles.sin()
    q, k, _ = qkv.view(b, s, -1, d).split([h, hk, hk], 2)
    doubled = angles.repeat_interleave(2, 1) if interleaved else angles.repeat(1, 2)

    def turn(x: Tensor, weight: Tensor | None = None) -> Tensor:
        x = x if weight is None else rms_norm(x, [d], weight, EPS)
        first, second = (x[..., :r:2], x[..., 1:r:2]) if interleaved else x[..., :r].chunk(2, -1)
        c, n = cos[:, None].to(x.dtype), sin[:, None].to(x.dtype)
        turned = torch.stack([first * c - second * n, second * c + first * n], -1 if interleaved else -2)
        return torch.cat([turned.flatten(-2), x[..., r:]], -1)

    def torch_split(
        qkv: Tensor, q_weight: Tensor | None = None, k_weight: Tensor | None = None
    ) -> list[Tensor]:
        q, k, v = qkv.transpose(0, 1).split([h // hk * d, d, d], -1)
        return [t.transpose(0, 1) for t in (turn(q.reshape(b, s, h, d), q_weight), turn(k, k_weight), v)]

    def split(qkv: Tensor, *weights: Tensor) -> Any:
        options: dict[str, Any] = {"reads_adjacent": interleaved, "writes_adjacent": interleaved}
        options |= {"q_weight": weights[0], "k_weight": weights[1], "eps": EPS} if weights else {}
        return torch.ops.turbofan._megatron_rope(
            qkv, doubled[:, None, None], group_queries=h // hk, **options
        )

    return {
        "rope": Case(
            lambda x: turbofan.rope(x, cos, sin, interleaved=interleaved), turn, [q], (2 * h, 2 * h)
        ),
        "qk_norm_rope": Case(
            lambda q, k, *weights: turbofan.qk_norm_rope(q, k, *weights, cos, sin, interleaved=interleaved),
            lambda q, k, *weights: (turn(q, weights[0]), turn(k, weights[1])),
            [q, k, *gains],
            (2 * (h + hk), 3 * (h + hk)),
        ),
        "split": Case(split, torch_split, [qkv], (2 * (h + 2 * hk), 2 * (h + 2 * hk))),
        "split and norm": Case(split, torch_split, [qkv, *gains], (2 * (h + hk), 3 * (h + hk) + 2 * hk)),
    }[name]


def prepare(case: Case, peer: str) -> list[dict[str, timing.Call]]:
    """Checks ours against fp32, and returns the forwards and the backwards."""
    outputs = case.ours(*case.inputs)
    grads = [normal(*t.shape) for t in ([outputs] if isinstance(outputs, Tensor) else outputs)]
    wide = [t.float().requires_grad_() for t in case.inputs]
    expected = timing.passes(case.eager, wide, [t.float() for t in grads])[2]
    inputs = [t.detach().requires_grad_() for t in case.inputs]
    ours = timing.passes(case.ours, inputs, grads)
    timing.check_agreement(ours[2], expected)
    torch.compiler.reset()
    theirs = timing.passes(torch.compile(case.eager) if peer == "compiled" else case.eager, inputs, grads)
    return [{"turbofan": ours[0], peer: theirs[0]}, {"turbofan": ours[1], peer: theirs[1]}]


def columns(peer: str) -> list[str]:
    return [f"{direction} {name}" for direction in ("fwd", "bwd") for name in ("turbofan", peer)]


def large_tensors(names: list[str], peer: str, share: float) -> None:
    source = normal(LARGE_ELEMENTS)
    copy_rate = 2 * source.nbytes / min(timing.gpu_seconds(timing.copies(source)).values())
    timing.print_header([f"% of copy ({copy_rate / 1e9:.0f} GB/s)", "heads", *columns(peer)])
    for name in names:
        for heads in SHAPES:
            s = LARGE_ELEMENTS // (2 * (heads.q + heads.k) * heads.d)
            case, cells = make_case(name, heads, 2, s), []
            for candidates, moved in zip(prepare(case, peer), case.moved, strict=True):
                copy_seconds = 2 * s * moved * heads.d * source.itemsize / copy_rate
                seconds = timing.gpu_seconds(candidates, share=share)
                cells += [f"{100 * copy_seconds / t:.0f}" for t in seconds.values()]
            timing.print_row([name, heads, *cells])


def few_tokens(names: list[str], peer: str) -> None:
    timing.print_header([f"GPU us, {SHAPES[0]}", "tokens", *columns(peer), "host us of our fwd"])
    for name in names:
        for tokens in (1, 64):
            both = prepare(make_case(name, SHAPES[0], 1, tokens), peer)
            seconds = [t for candidates in both for t in timing.gpu_seconds(candidates, small=True).values()]
            seconds += timing.host_seconds({"turbofan": both[0]["turbofan"]}, 100).values()
            timing.print_row([name, tokens, *(f"{1e6 * t:.1f}" for t in seconds)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operators", nargs="+", choices=OPERATORS, default=OPERATORS)
    parser.add_argument("--peer", choices=["eager", "compiled"], default="eager")
    parser.add_argument(
        "--time-share", type=float, default=0.15, help="of the usual time that each large case runs for"
    )
    args = parser.parse_args()
    timing.start()
    # The backward is run many times on one forward.
    torch._functorch.config.donated_buffer = False
    large_tensors(args.operators, args.peer, args.time_share)
    few_tokens(args.operators, args.peer)


if __name__ == "__main__":
    main()
