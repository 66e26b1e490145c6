"""FP8 attention's rounding in plain PyTorch, and what its results are held to.

Problems are those of attention/cases.py.
"""

import math
import os

import torch

import turbofan
from tests.attention import reference as attention_reference
from tests.attention.cases import expected_of, inputs_of, run
from tests.support.watcher import Watcher
from turbofan.ops._attention import _flash_attn_varlen_fp8_func

BLOCK_ROWS = 64
E4M3 = torch.float8_e4m3fn
ON_ORDINARY_KERNELS = {"bias", "mask", "alibi_slopes", "softcap", "dropout_p", "return_attn_probs"}


def attend_fp8(**arguments):
    packed = "cu_seqlens_q" in arguments
    return (_flash_attn_varlen_fp8_func if packed else turbofan.flash_attn_fp8_func)(**arguments)


def rounded_sequence(rows):
    """Of `[rows, heads, dim]`."""
    padded = torch.cat([rows, rows.new_zeros(-len(rows) % BLOCK_ROWS, *rows.shape[1:])])
    blocks = padded.double().unflatten(0, (-1, BLOCK_ROWS))
    amax = blocks.abs().amax((1, 3), keepdim=True)
    scales = torch.tensor([2.0**e for e in range(-64, 122)], dtype=torch.float64).to(rows.device)
    scale = scales[(448 * scales[:-1] < amax[..., None]).sum(-1)]
    codes = (blocks / scale).float().to(E4M3)
    overflows = (codes.double() * scale).abs() > torch.finfo(rows.dtype).max
    exact = (codes.view(torch.uint8) - overflows.to(torch.uint8)).view(E4M3).double() * scale
    stored = exact.to(rows.dtype)
    assert ((stored == exact) | ~amax.isfinite()).all()
    return stored.where(amax.isfinite(), math.nan).flatten(0, 1)[: len(rows)]


def rounded(t, offsets=None, lengths=None):
    """Of q, k or v, dense or packed. Padding is left as it is."""
    result = t.detach().clone()
    rooms = list(result) if offsets is None else result.tensor_split(offsets.tolist())[1:-1]
    for index, room in enumerate(rooms):
        real = room if lengths is None else room[: int(lengths[index])]
        if real.numel():
            real.copy_(rounded_sequence(real))
    return result


def with_rounded_inputs(problem, names=("q", "k", "v")):
    sides = {name: "k" if name in ("k", "v") else "q" for name in names}
    return problem | {
        name: rounded(problem[name], problem.get(f"cu_seqlens_{side}"), problem.get(f"seqlens_{side}"))
        for name, side in sides.items()
    }


def runs_on_fp8_cores(problem):
    q = problem["q"]
    on_sm90 = (
        torch.cuda.get_device_capability() == (9, 0)
        if q.is_cuda
        else "TURBOFAN_EMULATOR_LIBRARY" in os.environ
    )
    is_plain = problem.get("backend", "native") == "native" and not problem.keys() & ON_ORDINARY_KERNELS
    return (
        on_sm90 and q.dtype != torch.float32 and is_plain and max(q.shape[-1], problem["v"].shape[-1]) <= 256
    )


def backward_runs_on_fp8_cores(problem):
    """It then rounds dout as it does q."""
    widest = max(problem["q"].shape[-1], problem["v"].shape[-1])
    without_probs = {name: value for name, value in problem.items() if name != "return_attn_probs"}
    return 64 < widest <= 128 and runs_on_fp8_cores(without_probs)


def in_float64(problem):
    return {name: attention_reference.in_float64(name, value) for name, value in problem.items()}


def allowed_errors(s, dtype):
    """For each element of out and of lse on FP8 tensor cores, from the reference's steps `s`."""
    # The short accumulator cuts each term of a score at 2^-13 of the largest partial sum.
    term_sums = (s.q.abs() @ s.k.abs().mT).where(s.visible & (s.weights > 2**-20), 0)
    of_scores = 2**-10 * s.scale * term_sums.amax(-1, keepdim=True)

    # A weight is off by at most 1/16 of itself. Those errors are independent, so many of them stay
    # within six standard deviations of a uniform error of that size.
    terms, squares = s.weights @ s.v.abs(), s.weights**2 @ s.v**2
    of_weights = (1 / 16 + 2 * of_scores) * torch.minimum(terms, 6 * (squares / 3).sqrt())
    # Weights far below their row's largest are subnormal in E4M3, or 0.
    tiny = 2**-13 * s.weights.amax(-1, keepdim=True)
    of_tiny_weights = 4 * (torch.minimum(s.weights, tiny) ** 2 @ s.v**2).sqrt()
    # The accumulator also shrinks the sum over keys.
    of_sum = (0.02 + torch.finfo(dtype).eps) * s.out.abs() + 2**-10 * terms

    out = of_weights + of_tiny_weights + of_sum + torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    lse = of_scores + 1e-5 * (1 + s.lse.abs().nan_to_num(posinf=0))
    return {"out": s.queries.give(out, 0), "lse": s.queries.give(lse, 0)[..., 0].mT}


def assert_forward_is_within_rounding(problem, actual):
    """Returns the exact out and lse."""
    s = attention_reference.steps(**inputs_of(in_float64(problem)))
    exact = {"out": s.queries.give(s.out, 0), "lse": s.queries.give(s.lse, -math.inf)[..., 0].mT}
    for name, allowed in allowed_errors(s, problem["q"].dtype).items():
        error = (actual[name] - exact[name]).abs().where(actual[name] != exact[name], 0)
        off = ~(error <= allowed)
        assert not off.any(), (
            f"{name}: {int(off.sum())} of {list(off.shape)} are off, by up to "
            f"{(error / allowed)[off].max():.3g} times the bound; the first is {off.nonzero()[0].tolist()}"
        )
    return exact


def given_forward(problem, actual, exact):
    """The problem whose exact gradients are what a backward makes of the `actual` out and lse.

    A backward has weights = exp(score - lse) and dscore = weights * (dout.v - dout.out + dlse), so an error
    in out acts as a dlse, and one in lse as a factor on both incoming gradients.
    """
    dout = problem["dout"].double()
    factor = (exact["lse"] - actual["lse"]).exp().nan_to_num(1)
    dlse = problem.get("dlse", 0) + (dout * (exact["out"] - actual["out"])).sum(-1).mT
    return problem | {"dout": dout * factor.mT[..., None], "dlse": dlse * factor}


def check_fp8(problem, actual=None):
    """Holds every element of every result to float64 attention on the rounded inputs, and returns them."""
    if actual is None:
        with Watcher():
            actual = run(problem, attend_fp8)
    quantised = with_rounded_inputs(problem)
    if backward_runs_on_fp8_cores(problem):
        quantised = with_rounded_inputs(quantised, ["dout"])
    if not runs_on_fp8_cores(problem):
        expected_of(quantised).assert_met_by(actual)
        return actual
    assert (actual["out"].dtype, actual["lse"].dtype) == (problem["q"].dtype, torch.float32)
    exact = assert_forward_is_within_rounding(quantised, actual)
    gradients = {name: t for name, t in actual.items() if name not in exact}
    expected_of(given_forward(quantised, actual, exact)).assert_met_by(gradients, without=exact)
    return actual
