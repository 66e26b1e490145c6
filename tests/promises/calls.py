"""What a row of table.py holds, and how the tests of the promises call one."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

import torch
from torch import Tensor

import turbofan
from tests.support import reference


class Promise(Enum):
    """The values are the names in docs/operators.md."""

    REFUSALS = "Refusals"
    HONOURED = "Honoured"
    LAYOUTS = "Layouts"
    SIZES = "Sizes"
    SLICES = "Free slices"
    TRANSPOSES = "Free transposes"
    FINITE = "Finite"
    OVERFLOW = "Overflow"
    UNTOUCHED = "Inputs untouched"
    BACKWARD = "Backward"
    COMPILE = "Compilers"
    MODES = "Modes"
    GRAPHS = "Graphs and streams"
    RANDOMNESS = "Randomness"
    ACCURACY = "Accuracy"


@dataclass(frozen=True)
class Operator:
    name: str
    # (make, batch, length) -> the keywords of a typical call. Sizes grow in proportion to the batch.
    arguments: Callable
    # (given, found, incoming): holds what `run` found to an independent reference.
    judge: Callable | None = None
    trains: tuple = ()  # the differentiable ones among the arguments
    writes: tuple = ()
    casts: tuple = ()  # those that autocast casts
    takes_fp32_on_a_gpu: bool = True
    # (make, given) -> the options that the typical call leaves out, and that can all be added to it.
    optional: Callable = lambda make, given: {}
    # (make, given) -> a second value for each remaining argument that is no number or flag.
    others: Callable = lambda make, given: {}
    random: dict = field(default_factory=dict)  # keywords that make it draw from torch's generator
    steps: dict = field(default_factory=dict)  # for a gradient that takes several tensors of its size
    ranks: int = 1
    variant: str = ""
    like: str = ""  # the function whose keywords it takes as **options
    # Each has its reason, in the words of docs/operators.md.
    exempt: dict[Promise, str] = field(default_factory=dict)
    hints: dict[str, str] = field(default_factory=dict)  # arguments that change no result

    def __str__(self):
        return f"{self.name}-{self.variant}" if self.variant else self.name

    @property
    def parameters(self):
        return inspect.signature(getattr(turbofan, self.like or self.name)).parameters

    def __call__(self, **given):
        """The results that are there or, if it returns nothing, the arguments that it writes."""
        results = getattr(turbofan, self.name)(**given)
        if results is None:
            return tuple(given[name] for name in self.writes)
        return tuple(t for t in reference.as_tuple(results) if t is not None)


def tensors_of(given):
    return {name: value for name, value in given.items() if isinstance(value, Tensor)}


def with_tensors(change, given):
    return given | {name: change(t) for name, t in tensors_of(given).items()}


def waves(result):
    """An incoming gradient that depends only on the shape, and is exact in every floating dtype."""
    steps = torch.arange(result.numel(), device=result.device) * 37 % 127 - 63
    return (steps / 64).view(result.shape).to(result.dtype)


def copy_of(t):
    return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device).copy_(t)


def leaves_of(op, given, trained=None):
    """The arguments of a call that leaves `given` as it is."""
    trained = op.trains if trained is None else trained
    leaves = {name: given[name].detach().requires_grad_() for name in trained}
    return given | leaves | {name: copy_of(given[name]) for name in op.writes}


def run(op, given, function=None, trained=None, incoming=waves):
    """The results under their numbers, and the gradients under their arguments' names."""
    trained = op.trains if trained is None else trained
    arguments = leaves_of(op, given, trained)
    results = reference.as_tuple((function or op)(**arguments))
    found = dict(enumerate(results))
    if trained:
        used = [t for t in results if t.requires_grad]
        gradients = torch.autograd.grad(used, [arguments[name] for name in trained], [*map(incoming, used)])
        found |= zip(trained, gradients, strict=True)
    return {key: t.detach() for key, t in found.items()}


def comparable(t):
    """torch compares no FP8 tensors."""
    return t.view(torch.uint8) if t.element_size() == 1 else t


def assert_same(actual, expected, exact=None):
    """By default bit for bit only on the CPU, since a GPU adds some gradients in no fixed order."""
    assert actual.keys() == expected.keys()
    for key, t in actual.items():
        assert t.dtype == expected[key].dtype, key
        is_exact = (t.is_cpu or isinstance(key, int)) if exact is None else exact
        torch.testing.assert_close(
            comparable(t),
            comparable(expected[key]),
            **({"rtol": 0, "atol": 0} if is_exact else {}),
            msg=lambda why, key=key: f"{key}: {why}",
        )
