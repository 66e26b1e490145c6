"""What attention's options cost, each beside a baseline: bf16, and 16 heads of 128 unless stated.

See timing.py for the method. Rates count the FLOPs of the pairs that a query sees: 4 * dim each in the
forward and 10 * dim in the backward. Results are checked first, against attention in fp32.
"""

import argparse
import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import spot_check
import timing
import turbofan
from attention import torch_attention

HEADS, DIM = 16, 128
PASSES = ("fwd", "bwd")


@dataclass(frozen=True)
class Candidate:
    name: str
    calls: dict[str, timing.Call]  # by pass
    pairs: int  # of a query and a key that it sees, over all heads

    def teraflops(self, direction: str, seconds: float) -> float:
        return (4 if direction == "fwd" else 10) * DIM * self.pairs / seconds / 1e12


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def tensors(*rows: int, heads: int = HEADS, kv_heads: int = HEADS) -> list[Tensor]:
    """q, k, v and the output's gradient."""
    return [
        *(normal(*rows, h, DIM).requires_grad_() for h in (heads, kv_heads, kv_heads)),
        normal(*rows, heads, DIM),
    ]


def band(length: int, reach: int | None = None) -> Tensor:
    """The causal mask, or that of a window that sees `reach` keys back."""
    return torch.ones(length, length, dtype=torch.bool, device="cuda").tril().triu(-(reach or length))


def candidate(
    name: str, function: Callable[..., Tensor], operands: Sequence[Tensor], visible: Tensor, **meaning: Any
) -> Candidate:
    """`operands` ends with the output's gradient. `visible` and `meaning` say what `function` should do."""
    forward, backward, results = timing.passes(function, operands[:-1], operands[-1:])
    spot_check.last_group(results, operands, visible, **meaning)
    pairs = int(visible.sum()) * operands[0].shape[0] * operands[0].shape[2]
    return Candidate(name, {"fwd": forward, "bwd": backward}, pairs)


def ours(**options: Any) -> Callable[..., Tensor]:
    return functools.partial(turbofan.flash_attn_func, backend="native", **options)


def race(
    contenders: Sequence[Candidate], baselines: Sequence[Candidate], passes: Sequence[str] = PASSES
) -> None:
    """Prints each contender's rate over the best baseline's."""
    for direction in passes:
        everyone = [*contenders, *baselines]
        seconds = timing.gpu_seconds({c.name: c.calls[direction] for c in everyone})
        rates = {c.name: c.teraflops(direction, seconds[c.name]) for c in everyone}
        best = max((c.name for c in baselines), key=rates.__getitem__)
        for name in (c.name for c in contenders):
            cells = [name, direction, f"{rates[name]:.0f}", best, f"{rates[best]:.0f}"]
            timing.print_row([*cells, f"{rates[name] / rates[best]:.2f}"])


def dropout(batch: int = 4, length: int = 4096) -> None:
    operands, visible = tensors(batch, length), band(length)
    seeds = torch.randint(2**62, (batch, HEADS), device="cuda")
    function = ours(causal=True, dropout_p=0.1)

    # The mask depends only on the seed, and the weights after dropout show it.
    *head, _ = (t[-1:, :, -1:].detach() for t in operands)
    kept = function(*head, dropout_seed=seeds[-1:, -1:], return_attn_probs=True)[1][0, 0] != 0
    if abs(kept.sum() / visible.sum() - 0.9) > 0.01:
        raise ValueError("dropout does not keep nine weights in ten")
    seeded = functools.partial(function, dropout_seed=seeds)
    pairs = candidate("seeded", seeded, operands, visible, gain=kept / 0.9).pairs

    # As in training, the timed calls draw their own seeds. cuDNN's mask is not known, so cannot be checked.
    cudnn = functools.partial(torch_attention, is_causal=True, dropout_p=0.1)
    contender, baseline = (
        Candidate(name, dict(zip(PASSES, timing.passes(f, operands[:3], operands[3:]), strict=False)), pairs)
        for name, f in (("dropout 0.1, causal", function), ("cuDNN", cudnn))
    )
    race([contender], [baseline])


def bias(batch: int = 4, length: int = 4096) -> None:
    operands, values = tensors(batch, length), normal(1, HEADS, length, length)
    visible = torch.ones(length, length, dtype=torch.bool, device="cuda")
    contender, baseline = (
        candidate(name, function, operands, visible, bias=values)
        for name, function in (
            ("bias", ours(bias=values)),
            ("cuDNN", functools.partial(torch_attention, attn_mask=values)),
        )
    )
    race([contender], [baseline])


def bias_gradient(batch: int = 4, length: int = 4096) -> None:
    *inputs, dout = tensors(batch, length)
    values = normal(1, HEADS, length, length).requires_grad_()
    visible = torch.ones(length, length, dtype=torch.bool, device="cuda")

    def with_bias(name: str, function: Callable[..., Tensor], keyword: str) -> Candidate:
        def call(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
            return function(q, k, v, **{keyword: bias})

        return candidate(name, call, [*inputs, values, dout], visible, bias=values)

    # torch's math back end is tried only if no fused one gives the gradient: it is several times slower.
    baselines = []
    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH):
        if backend == SDPBackend.MATH and baselines:
            break
        try:
            baselines.append(
                with_bias(
                    f"torch {backend.name}", functools.partial(torch_attention, backend=backend), "attn_mask"
                )
            )
        except (RuntimeError, ValueError) as error:
            print(f"{backend.name} gives no gradient of a bias: {error!r:.200}", file=sys.stderr)
    race([with_bias("bias with its gradient", ours(), "bias")], baselines)


def deterministic(batch: int = 2, length: int = 8192) -> None:
    operands, visible = tensors(batch, length, heads=32, kv_heads=8), band(length)
    contender = candidate("deterministic, llama8b", ours(causal=True, deterministic=True), operands, visible)
    race([contender], [candidate("default", ours(causal=True), operands, visible)], ["bwd"])


def packed_batch(mean: int, longest: int, count: int = 32) -> Candidate:
    """Seeded exponential lengths, scaled so that their mean and their longest are as given."""
    draws = torch.empty(count, dtype=torch.float64).exponential_(generator=torch.Generator().manual_seed(0))
    others = draws.sort().values[:-1]
    lengths = (draws * (mean * count - longest) / others.sum()).round().clamp(1, longest).int()
    lengths[draws.argmax()] = longest
    return pack(f"{count} packed, causal", lengths)


def pack(name: str, lengths: Tensor) -> Candidate:
    longest = int(lengths.max())
    offsets = [0, *lengths.cumsum(0).tolist()]
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device="cuda")

    def function(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return turbofan.flash_attn_varlen_func(
            q, k, v, cu_seqlens, cu_seqlens, longest, longest, causal=True, backend="native"
        )

    operands = tensors(offsets[-1])
    forward, backward, results = timing.passes(function, operands[:3], operands[3:])
    for number in {0, int(lengths.argmax()), len(lengths) - 1}:
        rows = slice(offsets[number], offsets[number + 1])
        results_there, operands_there = ([t[None, rows] for t in group] for group in (results, operands))
        spot_check.last_group(results_there, operands_there, band(rows.stop - rows.start))
    pairs = HEADS * sum(n * (n + 1) // 2 for n in lengths.tolist())
    return Candidate(name, {"fwd": forward, "bwd": backward}, pairs)


def sparse(batch: int = 4, length: int = 4096) -> None:
    reach = length // 4 - 1
    window = candidate(
        f"window ({reach}, 0)",
        ours(window_size=(reach, 0)),
        tensors(batch // 2, 2 * length),
        band(2 * length, reach),
    )
    dense = candidate("dense causal", ours(causal=True), tensors(batch, length), band(length))
    race([packed_batch(length // 4, 2 * length), window], [dense])


def short_documents(tokens: int = 16384) -> None:
    """Causal packs of about as many tokens. Rates would say little, so it prints times."""
    everyone = [pack(f"{tokens // n} x {n}", torch.full([tokens // n], n)) for n in (2, 30, 80, 120, tokens)]
    *packs, whole = (c.name for c in everyone)
    for direction in PASSES:
        seconds = timing.gpu_seconds({c.name: c.calls[direction] for c in everyone})
        for name in packs:
            own, baseline = (f"{seconds[n] * 1e6:.0f} us" for n in (name, whole))
            timing.print_row([name, direction, own, whole, baseline, f"{seconds[whole] / seconds[name]:.2f}"])


def mask(batch: int = 2, length: int = 8192) -> None:
    operands, visible = tensors(batch, length), band(length)
    contender = candidate("causal mask tensor", ours(mask=visible), operands, visible)
    race([contender], [candidate("causal=True", ours(causal=True), operands, visible)])


def decoding(batch: int = 8, length: int = 32768) -> None:
    """A copy of k moves as many bytes as reading k and v."""
    q, k, v = normal(batch, 1, 32, DIM), normal(batch, length, 8, DIM), normal(batch, length, 8, DIM)
    call = functools.partial(ours(), q, k, v)
    spot_check.last_group([call()], [q, k, v], torch.ones(1, length, dtype=torch.bool, device="cuda"))
    rates = {
        name: 2 * k.nbytes / seconds / 1e9
        for name, seconds in timing.gpu_seconds({"ours": call} | timing.copies(k)).items()
    }
    rate, copy = rates.pop("ours"), max(rates.values())
    timing.print_row(
        ["decoding", "fwd", f"{rate:.0f} GB/s", "copy", f"{copy:.0f} GB/s", f"{rate / copy:.2f}"]
    )


def extra_bytes(length: int, options: dict[str, Any]) -> int:
    """The peak of a forward and a backward, beyond their inputs, the output and the gradients."""
    *inputs, dout = tensors(1, length)
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    out = ours(**options)(*inputs)
    results = [out, *torch.autograd.grad(out, inputs, dout)]
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - sum(t.nbytes for t in results)


def memory(length: int = 8192) -> None:
    """Linear growth is a ratio of 10, and quadratic growth one of 100."""
    heads = torch.ones(HEADS, device="cuda")
    kinds: dict[str, dict[str, Any]] = {
        "causal": {"causal": True},
        "deterministic": {"causal": True, "deterministic": True},
        "dropout, window, ALiBi, softcap, sink": {
            "dropout_p": 0.1,
            "window_size": (1023, 0),
            "alibi_slopes": heads / 100,
            "softcap": 30.0,
            "sink": heads,
        },
    }
    timing.print_header(["Extra MiB", length, 10 * length, "ratio"])
    for name, options in kinds.items():
        short, long = (extra_bytes(n, options) / 2**20 for n in (length, 10 * length))
        ratio = long / short if short else math.inf
        timing.print_row([name, f"{short:.1f}", f"{long:.1f}", f"{ratio:.1f}"])


CASES: dict[str, Callable[[], None]] = {
    case.__name__: case
    for case in (dropout, bias, deterministic, sparse, short_documents, mask, decoding, bias_gradient, memory)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    timing.start()
    timing.print_header(["Case", "pass", "TFLOP/s", "against", "TFLOP/s", "ratio"])
    failures = [name for name in args.cases if not timing.survives(name, CASES[name])]
    if failures:
        sys.exit(f"Failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
