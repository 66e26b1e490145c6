"""flash_attn_fp8_func beside bf16 attention: its speed, quantising included, and its noise.

Speeds are in TFLOP/s, counted as in attention.py; see timing.py for the method. The signal-to-noise ratio is
against float64 attention on the unquantised inputs. With outliers, as in the FlashAttention-3 paper, 0.1% of
the entries of q, k and v get an extra term from N(0, 100).
"""

import argparse
import functools
import sys

import torch
from torch import Tensor

import timing
import turbofan
from attention import Case, torch_attention

DIMS, CASES = (64, 128, 256), ("full", "causal", "snr")
WIDTH, SEQ, SNR_SEQ = 2048, 16384, 4096


def snr(actual: Tensor, exact: Tensor) -> float:
    return 20 * (exact.double().norm() / (actual.double() - exact).norm()).log10().item()


def normal_tensors(seq: int, heads: int, dim: int) -> list[Tensor]:
    """q, k, v and the output's gradient."""
    return [torch.randn(1, seq, heads, dim, device="cuda").bfloat16() for _ in range(4)]


def measure_speed(dim: int, causal: bool) -> None:
    case = Case("", 1, SEQ, WIDTH // dim, WIDTH // dim, dim, dim, causal)
    *inputs, dout = normal_tensors(case.seq, case.heads, dim)
    inputs = [t.requires_grad_() for t in inputs]
    fp8, bf16 = (
        timing.passes(functools.partial(function, causal=causal, backend="native"), inputs, [dout])
        for function in (turbofan.flash_attn_fp8_func, turbofan.flash_attn_func)
    )
    if not all((found := snr(*pair)) > 20 for pair in zip(fp8[2], bf16[2], strict=True)):
        raise ValueError(f"a result has an SNR of {found:.1f} dB against bf16's")

    cudnn = functools.partial(torch_attention, *inputs, is_causal=causal)
    seconds = timing.gpu_seconds({"fp8": fp8[0], "bf16": bf16[0], "cuDNN": cudnn})
    cells = [f"{case.heads} x {dim}", "yes" if causal else "no"]
    cells += [f"{case.flops(False) / time / 1e12:.0f}" for time in seconds.values()]
    cells += [f"{seconds[name] / seconds['fp8']:.2f}" for name in ("bf16", "cuDNN")]
    if causal:
        timing.print_row([*cells, "", ""])
        return
    seconds = timing.gpu_seconds({"fp8": fp8[1], "bf16": bf16[1]})
    cells += [f"{case.flops(True) / seconds['fp8'] / 1e12:.0f}"]
    timing.print_row([*cells, f"{seconds['fp8'] / seconds['bf16']:.3f}"])


def exact_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return ((q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v).transpose(1, 2)


def measure_noise(dim: int, outliers: bool) -> None:
    *inputs, dout = normal_tensors(SNR_SEQ, 4, dim)
    if outliers:
        inputs = [
            t + 10 * torch.randn_like(t) * (torch.rand(t.shape, device=t.device) < 1e-3) for t in inputs
        ]
    exact = timing.passes(exact_attention, [t.double().requires_grad_() for t in inputs], [dout.double()])[2]
    fp8, bf16 = (
        timing.passes(function, [t.requires_grad_() for t in inputs], [dout])[2]
        for function in (turbofan.flash_attn_fp8_func, turbofan.flash_attn_func)
    )
    ratios = [*map(snr, fp8, exact), snr(bf16[0], exact[0])]
    timing.print_row([dim, "outliers" if outliers else "normal", *(f"{ratio:.1f}" for ratio in ratios)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dims", nargs="+", type=int, choices=DIMS, default=DIMS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()
    timing.start()

    passed = []
    if masks := [name == "causal" for name in args.cases if name != "snr"]:
        print(f"\nBatch 1, {SEQ} tokens")
        forward = ["FP8 fwd", "our bf16", "cuDNN bf16", "over ours", "over cuDNN"]
        timing.print_header(["Heads", "causal", *forward, "FP8 bwd", "time over our bf16's"])
        passed += [
            timing.survives(f"d={dim}, causal={causal}", functools.partial(measure_speed, dim, causal))
            for causal in masks
            for dim in args.dims
        ]
    if "snr" in args.cases:
        print(f"\nSNR in dB, {SNR_SEQ} tokens")
        timing.print_header(["d", "Inputs", "out", "dq", "dk", "dv", "bf16's out"])
        passed += [
            timing.survives(f"SNR at d={dim}", functools.partial(measure_noise, dim, outliers))
            for outliers in (False, True)
            for dim in args.dims
        ]
    if not all(passed):
        sys.exit(f"{passed.count(False)} cases failed.")


if __name__ == "__main__":
    main()
