"""A step of AdamW with clipping, beside torch's fused AdamW after clip_grad_norm_. timing.py has the method.

The percentage is of a plain copy of the bytes that must move: 32 for a parameter, in fp32 or in bf16 with
fp32 state. torch has bf16 moments and no master weight for a bf16 parameter, so there it moves only 20.

`--state` times the update alone, of bf16 parameters with state in each format of Megatron's precision-aware
optimizer. There the percentage is of the format's own bytes.
"""

import argparse
import functools
import math
import sys

import torch
from torch import Tensor

import timing
import turbofan
from turbofan.ops._optim import Scaling, State, adamw, squares_and_zeros


def transformer(layers: int, hidden: int, qkv: int, mlp: int, vocabulary: int) -> list[int]:
    layer = [hidden, hidden * qkv, hidden * hidden, hidden, 2 * hidden * mlp, hidden * mlp]
    return [vocabulary * hidden, *layer * layers, hidden]


# The tensors' sizes, and whether they are views of one buffer.
MODELS = {
    "0.5B": (transformer(28, 1024, 4096, 3072, 151936), False),
    "30M": (transformer(6, 512, 1536, 1408, 16384), False),
    "4096 experts": ([256 * 128] * 4096, False),
    "unaligned": ([size + 1 for size in transformer(12, 768, 2304, 2048, 50304)], True),
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
BYTES = 32
# The dtypes of the master weights, of which int16 is remainders, and of the moments.
STATES = {
    "fp32": (torch.float32, torch.float32),
    "remainders, fp32 moments": (torch.int16, torch.float32),
    "fp32 masters, bf16 moments": (torch.float32, torch.bfloat16),
    "remainders, bf16 moments": (torch.int16, torch.bfloat16),
    "remainders, fp16 moments": (torch.int16, torch.float16),
    "fp16": (torch.float16, torch.float16),
}


def normal(sizes: list[int], are_views: bool, dtype: torch.dtype, device: str) -> list[Tensor]:
    pieces = torch.randn(sum(sizes), dtype=dtype, device=device).split_with_sizes(sizes)
    return [piece if are_views else piece.clone() for piece in pieces]


def prepare(sizes: list[int], are_views: bool, dtype: torch.dtype, device: str) -> dict[str, timing.Call]:
    params, grads = (normal(sizes, are_views, dtype, device) for _ in range(2))
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    theirs = torch.optim.AdamW(params, fused=True, capturable=device == "cuda")

    def clip_and_step() -> None:
        torch.nn.utils.clip_grad_norm_(params, math.sqrt(sum(sizes)) / 2)
        theirs.step()

    return {
        "turbofan": turbofan.optim.AdamW(params, max_grad_norm=1.0).step,
        "norm": functools.partial(squares_and_zeros, grads, Scaling(), params[0].device),
        "torch": clip_and_step,
    }


def measure(model: str, dtype: str) -> None:
    sizes, are_views = MODELS[model]
    candidates = prepare(sizes, are_views, DTYPES[dtype], "cuda")
    # A copy of that many bytes, or of 2 GiB where it is more.
    source = torch.empty(min(BYTES * sum(sizes) // 8, 2**28), device="cuda")
    gpu = timing.gpu_seconds(candidates | timing.copies(source), share=0.3)
    rate = 2 * source.nbytes / min(gpu["memcpy"], gpu["kernel"])
    host = timing.host_seconds({name: candidates[name] for name in ("turbofan", "torch")}, calls=1)
    timing.print_row(
        [
            *(model, dtype, len(sizes), f"{rate / 1e9:.0f}"),
            f"{100 * BYTES * sum(sizes) / rate / gpu['turbofan']:.0f}",
            f"{100 * DTYPES[dtype].itemsize * sum(sizes) / rate / gpu['norm']:.0f}",
            *(f"{1e3 * seconds:.2f}" for seconds in (gpu["turbofan"], gpu["torch"], *host.values())),
        ]
    )


def update_of(
    params: list[Tensor], grads: list[Tensor], master: torch.dtype, moment: torch.dtype
) -> timing.Call:
    states = [
        [
            State.empty(param, dtype).copy_(State(values), param)
            for dtype, values in ((master, param), (moment, grad), (moment, grad.square()))
        ]
        for param, grad in zip(params, grads, strict=True)
    ]
    return functools.partial(
        adamw,
        params,
        grads,
        *([state.values for state in kind] for kind in zip(*states, strict=True)),
        [param.new_zeros((), dtype=torch.float32) for param in params],
        [None],
        [len(params), 1e-3, 0.9, 0.95, 1e-8, 0.1, True],
        *Scaling(),
        None,
        True,
        [state.scales for own in states for state in own if state.scales is not None],
    )


def measure_states() -> None:
    sizes = MODELS["0.5B"][0]
    params, grads = (normal(sizes, False, torch.bfloat16, "cuda") for _ in range(2))
    source = torch.empty(2**28, device="cuda")
    updates = {name: update_of(params, grads, *dtypes) for name, dtypes in STATES.items()}
    gpu = timing.gpu_seconds(updates | timing.copies(source), share=0.2)
    rate = 2 * source.nbytes / min(gpu["memcpy"], gpu["kernel"])
    timing.print_header(["state", "bytes held", "bytes moved", "update %", "GPU ms"])
    for name, (master, moment) in STATES.items():
        held = master.itemsize + 2 * moment.itemsize
        moved = 2 * held + (6 if master == torch.int16 else 4)  # only remainders need the old parameter
        share = 100 * moved * sum(sizes) / rate / gpu[name]
        timing.print_row([name, held, moved, f"{share:.0f}", f"{1e3 * gpu[name]:.2f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--state", action="store_true", help="time the formats of 16-bit state instead")
    args = parser.parse_args()
    timing.start()
    if args.state:
        measure_states()
        return
    timing.print_header(
        ["model", "dtype", "tensors", "copy GB/s", "step %", "norm alone %"]
        + [f"{where} ms {name}" for where in ("GPU", "host") for name in ("turbofan", "torch")]
    )
    cases = [(model, dtype) for model in args.models for dtype in args.dtypes]
    survived = [timing.survives(" ".join(case), functools.partial(measure, *case)) for case in cases]
    sys.exit(not all(survived))


if __name__ == "__main__":
    main()
