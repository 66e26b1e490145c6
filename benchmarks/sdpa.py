"""Attention under torch's signature in bf16: ours, ours behind torch's function, and torch's own.

Times are in microseconds, for a forward and a backward. torch chooses its own back end, except that cuDNN is
switched off while ours is activated. A call with a mask is then not ours.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import attention

import timing
import turbofan


class Case(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    sq: int
    sk: int
    d: int
    mask: str = ""


CASES = {
    "Llama 3 8B": Case(1, 32, 8, 8192, 8192, 128, "causal"),
    "head dim 512": Case(1, 8, 8, 4096, 4096, 512, "causal"),
    "GPT-2": Case(16, 12, 12, 1024, 1024, 64, "causal"),
    "Flux": Case(1, 24, 24, 4608, 4608, 128),
    "ViT-L": Case(64, 16, 16, 257, 257, 64),
    "cross attention": Case(4, 20, 20, 1024, 77, 64),
    "small": Case(2, 4, 4, 128, 128, 64, "causal"),
    "padding": Case(16, 16, 16, 2000, 2000, 64, "padding"),
    "additive padding": Case(16, 16, 16, 2000, 2000, 64, "additive"),
    "bias for each head": Case(8, 12, 12, 512, 512, 64, "bias"),
}


def normal(*sizes: int) -> Tensor:
    return torch.randn(sizes, device="cuda", dtype=torch.bfloat16)


def options_of(case: Case) -> dict[str, Any]:
    lengths = torch.linspace(case.sk, case.sk // 4, case.batch, device="cuda")
    padding = torch.arange(case.sk, device="cuda") < lengths.view(-1, 1, 1, 1)
    masks: dict[str, Callable[[], Tensor]] = {
        "padding": lambda: padding,
        "additive": lambda: (~padding).bfloat16() * torch.finfo(torch.bfloat16).min,
        "bias": lambda: normal(1, case.heads, case.sq, case.sk),
    }
    options: dict[str, Any] = {"is_causal": case.mask == "causal", "enable_gqa": case.heads != case.kv_heads}
    return options | ({"attn_mask": masks[case.mask]()} if case.mask in masks else {})


def measure(name: str, share: float) -> None:
    case = CASES[name]
    shapes = [(case.sq, case.heads), *[(case.sk, case.kv_heads)] * 2]
    inputs = [normal(case.batch, *shape, case.d).transpose(1, 2).requires_grad_() for shape in shapes]
    options, gradient = options_of(case), normal(case.batch, *shapes[0], case.d).transpose(1, 2)

    def step(function: Callable[..., Tensor]) -> list[Tensor]:
        out = function(*inputs, **options)
        return [out, *torch.autograd.grad(out, inputs, gradient)]

    def activated() -> None:
        attention.activate_flash_attention_impl("turbofan")
        torch.backends.cuda.enable_cudnn_sdp(False)
        step(F.scaled_dot_product_attention)
        torch.backends.cuda.enable_cudnn_sdp(True)
        attention.restore_flash_attention_impl()

    steps: dict[str, timing.Call] = {
        "direct": partial(step, turbofan.scaled_dot_product_attention),
        "activated": activated,
        "torch": partial(step, F.scaled_dot_product_attention),
    }
    timing.check_agreement(step(turbofan.scaled_dot_product_attention), step(F.scaled_dot_product_attention))
    seconds = timing.gpu_seconds(steps, share=share)
    functions = {"direct": turbofan.scaled_dot_product_attention, "torch": F.scaled_dot_product_attention}
    host = timing.host_seconds(
        {key: partial(f, *inputs, **options) for key, f in functions.items()}, calls=10
    )
    timing.print_row([name, *(f"{1e6 * s:.0f}" for s in (*seconds.values(), *host.values()))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--time-share", type=float, default=0.5, help="of the usual time for each case")
    arguments = parser.parse_args()
    timing.start()
    timing.print_header(["Case", "Ours", "Activated", "torch's", "Host, our forward", "Host, torch's"])
    for name in arguments.cases:
        timing.survives(name, partial(measure, name, arguments.time_share))


if __name__ == "__main__":
    main()
