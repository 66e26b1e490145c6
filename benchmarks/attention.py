"""flash_attn_func beside cuDNN's fused attention, in TFLOP/s. See timing.py for the method.

The forward counts 2*b*h*s*s*(d + dv) and the backward 2*b*h*s*s*(3d + 2dv); causal counts half.
"""

import argparse
import functools
import statistics
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import timing
import turbofan


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    seq: int
    heads: int
    kv_heads: int
    dim: int
    dim_v: int
    causal: bool
    sequence_first: bool = False  # as Megatron stores its tensors

    def flops(self, backward: bool) -> float:
        width = 3 * self.dim + 2 * self.dim_v if backward else self.dim + self.dim_v
        return (1 if self.causal else 2) * self.batch * self.heads * self.seq**2 * width

    def cells(self) -> list[object]:
        heads, dims = f"{self.heads}/{self.kv_heads}", f"{self.dim}/{self.dim_v}"
        return [self.name, self.batch, self.seq, heads, dims, "yes" if self.causal else "no"]


SUITE = [
    *(
        Case("grid", 16384 // seq, seq, 2048 // dim, 2048 // dim, dim, dim, causal)
        for dim in (64, 128, 256)
        for causal in (False, True)
        for seq in (1024, 4096, 16384)
    ),
    Case("llama8b", 2, 8192, 32, 8, 128, 128, True),
    Case("llama70b", 1, 8192, 8, 1, 128, 128, True),
    Case("gpt2", 16, 1024, 12, 12, 64, 64, True),
    Case("bert", 32, 512, 16, 16, 64, 64, False),
    Case("short", 32, 128, 16, 16, 64, 64, False),
    Case("flux", 4, 4608, 24, 24, 128, 128, False),
    Case("mla", 1, 4096, 128, 128, 192, 128, True),
    Case("gemma", 2, 8192, 16, 8, 256, 256, True),
]

# Lengths that are no multiple of a tile, odd batches and groups, and other strides. Nothing is tuned on them.
IRREGULAR = [
    Case("odd", 21, 777, 20, 20, 64, 64, False),
    Case("odd", 3, 6144, 24, 8, 64, 64, True),
    Case("odd", 7, 1500, 40, 8, 128, 128, True),
    Case("odd", 5, 3000, 16, 16, 128, 128, False),
    Case("odd", 3, 3000, 28, 4, 128, 128, True),
    Case("odd", 3, 3000, 10, 1, 256, 256, True),
    Case("sbhd", 3, 6144, 32, 8, 128, 128, True, sequence_first=True),
    Case("sbhd", 3, 3000, 32, 32, 192, 128, True, sequence_first=True),
]


PEERS = {"native": ("cuDNN", SDPBackend.CUDNN_ATTENTION), "portable": ("FA2", SDPBackend.FLASH_ATTENTION)}


def torch_attention(
    q: Tensor, k: Tensor, v: Tensor, backend: SDPBackend = SDPBackend.CUDNN_ATTENTION, **options: Any
) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    with sdpa_kernel(backend):
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options
        )
    return out.transpose(1, 2)


def prepare(case: Case, dtype: torch.dtype, backend: str) -> list[dict[str, timing.Call]]:
    """Checks that the two agree, and returns their forwards and their backwards."""
    shapes = [
        (case.heads, case.dim),
        (case.kv_heads, case.dim),
        (case.kv_heads, case.dim_v),
        (case.heads, case.dim_v),
    ]
    draw = functools.partial(torch.randn, device="cuda", dtype=dtype)
    *inputs, dout = (
        draw(case.seq, case.batch, *shape).transpose(0, 1)
        if case.sequence_first
        else draw(case.batch, case.seq, *shape)
        for shape in shapes
    )
    inputs = [t.requires_grad_() for t in inputs]
    ours = timing.passes(
        functools.partial(turbofan.flash_attn_func, causal=case.causal, backend=backend), inputs, [dout]
    )
    name, kernels = PEERS[backend]
    peer = timing.passes(
        functools.partial(torch_attention, backend=kernels, is_causal=case.causal), inputs, [dout]
    )
    timing.check_agreement(ours[2], peer[2])
    return [{"turbofan": ours[0], name: peer[0]}, {"turbofan": ours[1], name: peer[1]}]


def main() -> None:
    names = sorted({case.name for case in SUITE})
    parser = argparse.ArgumentParser(description=__doc__)
    rows = parser.add_mutually_exclusive_group()
    rows.add_argument("--cases", nargs="+", choices=names, default=names)
    rows.add_argument("--irregular", action="store_true", help="other shapes in place of the suite")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--backend", choices=PEERS, default="native", help="portable is timed beside FA2")
    args = parser.parse_args()
    peer = PEERS[args.backend][0]
    timing.start()

    timing.print_header(
        ["Case", "b", "s", "h/hk", "d/dv", "causal", "fwd", peer, "ratio", "bwd", peer, "ratio"]
    )
    measured: dict[Case, list[dict[str, timing.Call]]] = {}
    ratios: tuple[list[float], list[float]] = ([], [])

    def measure(case: Case) -> None:
        both, cells = prepare(case, getattr(torch, args.dtype), args.backend), case.cells()
        for backward, candidates in enumerate(both):
            ours, theirs = (
                case.flops(bool(backward)) / seconds / 1e12
                for seconds in timing.gpu_seconds(candidates).values()
            )
            ratios[backward].append(ours / theirs)
            cells += [f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}"]
        timing.print_row(cells)
        measured[case] = both

    cases = IRREGULAR if args.irregular else [case for case in SUITE if case.name in args.cases]
    if peer == "FA2":  # which has one head dim
        cases = [case for case in cases if case.dim == case.dim_v]
    failures = [case for case in cases if not timing.survives(str(case), functools.partial(measure, case))]
    if not measured:
        sys.exit("Every case failed.")

    forward, backward_mean = map(statistics.geometric_mean, ratios)
    print(f"\nGeometric mean of {len(measured)} rows: {forward:.2f} forward, {backward_mean:.2f} backward")
    smallest = min(measured, key=lambda case: case.flops(False))
    host = timing.host_seconds(measured[smallest][0], calls=100)
    print(
        "Host time of a forward call:",
        ", ".join(f"{name} {1e6 * seconds:.0f} us" for name, seconds in host.items()),
    )
    print("\nKernels that ran:")
    for name in ("turbofan", peer):
        calls = [candidates[name] for both in measured.values() for candidates in both]
        print(*(f"  {name}: {kernel}" for kernel in timing.kernel_names(*calls)), sep="\n")
    if failures:
        sys.exit(f"{len(failures)} cases failed.")


if __name__ == "__main__":
    main()
