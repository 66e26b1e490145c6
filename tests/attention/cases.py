"""Makes attention problems, and checks them against the reference.

A problem is a dict of flash_attn_func's or flash_attn_varlen_func's arguments, with the incoming gradients
`dout` and `dlse`, and `frozen`, which names the inputs that need no gradient. Its padding holds NaNs.
"""

import itertools
import math
from dataclasses import dataclass

import pytest
import torch

from tests.attention import reference as attention_reference
from tests.support.watcher import Watcher

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
LAYOUTS = ["bshd", "sbhd", "bhsd"]

# (d, dv) of each family of tuned kernels.
TUNED_DIMS = [(64, 64), (128, 128), (192, 128), (256, 256)]

# Options that the base kernels take, and those that need the general ones.
BASE_OPTIONS = ["causal", "window", "seqlens", "sink"]
GENERAL_OPTIONS = ["mask", "bias", "softcap", "alibi", "dropout"]

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
on_gpu = pytest.mark.parametrize("device", [GPU])
both_halves = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
tuned_dims = pytest.mark.parametrize(("d", "dv"), TUNED_DIMS)


@dataclass
class Maker:
    """Values are drawn on the CPU, so that every device gets the same ones."""

    device: str
    dtype: torch.dtype

    def normal(self, *shape, dtype=None):
        return torch.randn(shape).to(dtype or self.dtype).to(self.device)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def seeds(self, b, h):
        return torch.randint(-(2**63), 2**63 - 1, (b, h)).to(self.device)

    def coins(self, *shape, chance=0.7):
        return (torch.rand(shape) < chance).to(self.device)

    def options(self, words, h, sq, sk, rooms_q, rooms_k):
        """A typical value for each option that `words` names. The rooms are the padded lengths."""
        b = len(rooms_q)

        def shortened(rooms):
            return self.ints([room - int(torch.randint(room // 2 + 1, ())) for room in rooms])

        def aligned_bias():
            return self.normal(1, h, sq, sk + -sk % 8)[..., :sk]

        makers = {
            "plain": dict,
            "causal": lambda: {"causal": True},
            "window": lambda: {"window_size": (sk // 3, sk // 7)},
            "seqlens": lambda: {"seqlens_q": shortened(rooms_q), "seqlens_k": shortened(rooms_k)},
            "sink": lambda: {"sink": 2 + 2 * self.normal(h, dtype=FP32)},
            "mask": lambda: {"mask": self.coins(b, 1, sq, sk)},
            "bias": lambda: {"bias": aligned_bias()},
            "scaled_bias": lambda: {"bias": aligned_bias().mul_(8), "bias_before_scale": True},
            "wide_bias": lambda: {"bias": self.normal(b, h, sq, sk, dtype=FP32)},
            "softcap": lambda: {"softcap": 1.5},
            "alibi": lambda: {"alibi_slopes": 0.05 * self.normal(b, h, dtype=FP32).abs()},
            "dropout": lambda: {"dropout_p": 0.25, "dropout_seed": self.seeds(b, h)},
            "probs": lambda: {"return_attn_probs": True},
            "deterministic": lambda: {"deterministic": True},
        }
        return {name: value for word in words for name, value in makers[word]().items()}

    def problem(self, rows_q, rows_k, rooms_q, rooms_k, h, hk, d, dv, words, given):
        words = words.split("+")
        problem = {
            "q": self.normal(*rows_q, h, d),
            "k": self.normal(*rows_k, hk, d),
            "v": self.normal(*rows_k, hk, dv or d),
            "dout": self.normal(*rows_q, h, dv or d),
        }
        if "dlse" in words:
            words.remove("dlse")
            problem["dlse"] = self.normal(*rows_q, h).float().mT
        longest = max(rooms_q, default=rows_q[-1]), max(rooms_k, default=rows_k[-1])
        return fill_padding(problem | self.options(words, h, *longest, rooms_q, rooms_k) | given)

    def dense(self, b, sq, sk, h, hk, d, dv=None, words="plain", **given):
        """`words` names options, as in "causal+sink"; `given` ones replace them."""
        return self.problem((b, sq), (b, sk), [sq] * b, [sk] * b, h, hk, d, dv, words, given)

    def packed(self, rooms_q, rooms_k, h, hk, d, dv=None, words="plain", before=0, after=0, **given):
        """`before` and `after` count the rows of padding around all the sequences."""
        cu_q, cu_k = (list(itertools.accumulate(rooms, initial=before)) for rooms in (rooms_q, rooms_k))
        packing = {
            "cu_seqlens_q": self.ints(cu_q),
            "cu_seqlens_k": self.ints(cu_k),
            "max_seqlen_q": max([0, *rooms_q]),
            "max_seqlen_k": max([0, *rooms_k]),
        }
        rows_q, rows_k = (cu_q[-1] + after,), (cu_k[-1] + after,)
        return self.problem(rows_q, rows_k, rooms_q, rooms_k, h, hk, d, dv, words, packing | given)


in_fp32_on_cpu = pytest.mark.parametrize("make", [Maker("cpu", FP32)], ids=["cpu-torch.float32"])


def fill_padding(problem):
    """Writes NaN wherever a value may not matter."""
    real = {}
    for side, names in (("q", ("q", "dout")), ("k", ("k", "v"))):
        rows = attention_reference.Rows(
            problem[side], problem.get(f"cu_seqlens_{side}"), problem.get(f"seqlens_{side}")
        )
        real[side] = rows.give(rows.real[:, None, :, None], False)
        for name in names:
            if problem[name] is not None:
                problem[name].masked_fill_(~real[side], math.nan)
    if problem.get("dlse") is not None:
        problem["dlse"].masked_fill_(~real["q"][..., 0].mT, math.nan)
    bias = problem.get("bias")
    if bias is not None and problem.keys() & {"seqlens_q", "seqlens_k"}:
        pairs = real["q"].transpose(1, 2) & real["k"].permute(0, 2, 3, 1)
        uses = pairs.expand(-1, problem["q"].shape[2], -1, -1).int().sum_to_size(bias.shape)
        bias.masked_fill_(uses == 0, math.nan)
    return problem


SHARED_PARTS = ["vector", "constant", "identical"]


def with_shared_parts(problem, kind="vector"):
    """Queries, keys and values each share a vector, as in trained models."""
    for name, size in (("q", 0.5), ("k", 4), ("v", 4)):
        t = problem[name]
        if (kind, name) == ("identical", "v"):
            t *= 0
        t += size * torch.randn(t.shape[-2:]).to(t)
    if kind == "constant":  # along the head dim, so that all of a row's rounding errors agree
        problem |= {name: problem[name][..., :1].expand_as(problem[name]).clone() for name in ("v", "dout")}
    return problem


def assert_as_close_as_unfused(problem, actual):
    """In the root mean square, with no floor: that is most of the promise where terms cancel."""
    expected = expected_of(problem)
    for name in ("dq", "dk"):
        ours, unfused = ((t - expected.exact[name]).norm() for t in (actual[name], expected.unfused[name]))
        assert ours <= 2 * unfused, f"{name} is {ours / unfused:.1f} times as far off as unfused PyTorch's"


def stored_as(t, layout):
    """A copy whose memory order is `layout`. A packed tensor has no b."""
    axes = "bshd"[-t.dim() :]
    order = [axes.index(axis) for axis in layout if axis in axes]
    return torch.empty_permuted(t.shape, order, dtype=t.dtype, device=t.device).copy_(t)


def off_by_one(t):
    """A copy that starts one element into its storage."""
    return torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)


def inputs_of(problem):
    return {name: value for name, value in problem.items() if name not in ("dout", "dlse", "frozen")}


def attend(**arguments):
    # conftest.py imports this module, also for the tests that build the package.
    import turbofan

    packed = "cu_seqlens_q" in arguments
    return (turbofan.flash_attn_varlen_func if packed else turbofan.flash_attn_func)(**arguments)


def run(problem, function=attend):
    """Results and gradients by name, lse among them."""
    return attention_reference.results(function, **{"return_lse": True} | problem)


def expected_of(problem):
    return attention_reference.Expected(**{"return_lse": True} | problem)


def check(problem, function=attend):
    """Runs with NaNs in all fresh memory, holds the results to the accuracy promise, and returns them."""
    with Watcher():
        actual = run(problem, function)
    expected_of(problem).assert_met_by(actual)
    return actual


def differing(first, second):
    """The names of the results that are not equal."""
    assert first.keys() == second.keys()
    return [name for name in first if not torch.equal(first[name], second[name])]


def captured(problem):
    """A CUDA graph of the forward and backward, and the results that it writes."""
    run(problem)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(problem)
    torch.cuda.synchronize()  # torch resets the graph's seed on the stream of the capture
    return graph, results
