"""Routing, beside torch, and Megatron's router beside its own. See timing.py for the method.

The routers take bf16 tokens, and have fp32 logits and an auxiliary loss. Megatron's runs without Transformer
Engine.
"""

import argparse
import functools
import os
from collections.abc import Callable
from types import SimpleNamespace

import torch
import torch.distributed as dist
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

import timing
import turbofan
from turbofan.megatron._router import Router

SHAPES = ["8192x2048x128x8", "8192x2048x16x8", "24576x1536x128x8", "4096x7168x256x8", "256x2048x128x8"]

Function = Callable[..., Tensor]


def unfused(logits: Tensor, top_k: int) -> Tensor:
    return logits.topk(top_k).values.softmax(-1)


def choices(logits: Tensor, top_k: int) -> dict[str, Function]:
    def ours(logits: Tensor, **options: object) -> Tensor:
        return turbofan.moe_route(logits, top_k, **options)[0]  # type: ignore[arg-type]

    biased = functools.partial(ours, score="sigmoid", bias=torch.randn_like(logits[0]) / 10)
    return {
        "torch": functools.partial(unfused, top_k=top_k),
        "softmax": ours,
        "sigmoid, bias": biased,
        "sigmoid, bias, 4 groups of 8": functools.partial(biased, groups=8, top_groups=4),
    }


def make_router(kind: type[TopKRouter], features: int, experts: int, top_k: int, device: str) -> TopKRouter:
    config = TransformerConfig(
        num_layers=1,
        hidden_size=features,
        num_attention_heads=1,
        num_moe_experts=experts,
        moe_router_topk=top_k,
        moe_ffn_hidden_size=features,
        moe_router_dtype="fp32",
        moe_aux_loss_coeff=1e-3,
        add_bias_linear=False,
        params_dtype=torch.bfloat16,
    )
    groups = SimpleNamespace(**dict.fromkeys(("tp", "expt_tp", "cp", "tp_cp", "tp_dp_cp"), dist.group.WORLD))
    router = kind(config, groups).to(device)
    router.set_layer_number(1)
    return router


def report(name: str, function: Function, inputs: list[Tensor], copy_seconds: float) -> list[Tensor]:
    incoming = torch.rand(function(*inputs).shape, generator=torch.manual_seed(0)).to(inputs[0].device)
    forward, backward, results = timing.passes(function, inputs, [incoming])
    calls = {"fwd": forward, "bwd": backward}
    seconds = [*timing.gpu_seconds(calls, small=True).values(), copy_seconds]
    seconds += timing.host_seconds(calls, 20).values()
    timing.print_row([name, *(f"{1e6 * each:.1f}" for each in seconds)])
    return results


def measure(tokens: int, features: int, experts: int, top_k: int, device: str = "cuda") -> None:
    logits = torch.randn(tokens, experts, device=device)
    x = torch.randn(tokens, 1, features, device=device, dtype=torch.bfloat16)
    copy_logits, copy_x = (min(timing.gpu_seconds(timing.copies(t), True).values()) for t in (logits, x))
    title = f"T {tokens}, d {features}, E {experts}, K {top_k}"
    timing.print_header([title, "fwd us", "bwd us", "copy of the input", "host fwd", "host bwd"])

    results = [
        report(name, function, [logits.requires_grad_()], copy_logits)
        for name, function in choices(logits.detach(), top_k).items()
    ]
    timing.check_agreement(results[1], results[0])
    for name, kind, options in (("Megatron's router", TopKRouter, {}), ("ours", Router, {"sparse": True})):
        router = make_router(kind, features, experts, top_k, device)
        call = functools.partial(router, **options)
        report(name, lambda x, _, call=call: call(x)[0], [x.requires_grad_(), router.weight], copy_x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="as TOKENSxFEATURESxEXPERTSxTOP_K")
    args = parser.parse_args()
    timing.start()
    torch.compiler.set_stance("force_eager")  # Megatron would compile a function that does nothing here
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for shape in args.shapes:
        tokens, features, experts, top_k = map(int, shape.split("x"))
        measure(tokens, features, experts, top_k)


if __name__ == "__main__":
    main()
