"""Calls of grouped_linear and moe_experts, as keywords."""

import torch

import turbofan
from tests.experts import reference
from tests.promises.calls import Operator, run, tensors_of, waves
from tests.promises.parts import by_formula

# On either side of a GPU's tiles and of the FP8 bands.
EDGES = [1, 63, 0, 64, 65, 128, 129, 300]
RECIPES = ["tensorwise", "rowwise", "blockwise"]
GPT_OSS = {"alpha": 1.702, "limit": 1.5, "offset": 1.0}


def transposed(stack):
    return stack.mT.contiguous().mT


def stack_of(make, count, n, k):
    return make.normal(count, n, k) / max(k, 1) ** 0.5


def grouped(make, sizes, k, n, rest=0):
    return {
        "x": make.normal(sum(sizes) + rest, k),
        "weight": stack_of(make, len(sizes), n, k),
        "group_sizes": make.ints(sizes),
        "bias": make.normal(len(sizes), n),
    }


def routes_with(sizes, top_k):
    """Each expert has that many routes, in random places. Some tokens take one expert twice."""
    experts = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    experts = torch.cat([experts, torch.full((-len(experts) % top_k,), -1)])
    return experts[torch.randperm(len(experts))].view(-1, top_k).int()


def mixture(make, experts, count, d, n, biases=True):
    given = {
        "x": make.normal(len(experts), d),
        "experts": experts.to(make.device),
        "weights": make.normal(*experts.shape, dtype=torch.float32),
        "gate_up": stack_of(make, count, 2 * n, d),
        "down": stack_of(make, count, d, n),
    }
    if biases:
        given |= {"gate_up_bias": make.normal(count, 2 * n), "down_bias": make.normal(count, d)}
    return given


def small(make, name):
    """With an empty expert, and rows in no group."""
    if name == "grouped_linear":
        return grouped(make, [5, 0, 19], 40, 24, rest=3)
    return mixture(make, routes_with([5, 0, 19], 5), 3, 40, 24)


def name_of(given):
    return "grouped_linear" if "group_sizes" in given else "moe_experts"


def floating(given):
    return tuple(name for name, t in tensors_of(given).items() if t.is_floating_point())


def results_of(given, function=None, trained=None, incoming=waves):
    """y under 0, and each gradient under its argument's name."""
    op = Operator(name_of(given), None, trains=floating(given))
    return run(op, given, function or getattr(turbofan, op.name), trained, incoming)


def assert_accurate(given):
    found = results_of(given)
    by_formula(getattr(reference, name_of(given)))(given, found, waves)
    return found
