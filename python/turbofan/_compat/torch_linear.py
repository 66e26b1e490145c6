"""torch's private names that the linear layers' binding reaches through the dispatcher."""

import sys

import torch
from torch.autograd.function import BackwardCFunction

from . import Name
from .torch import TORCH

FUNCTIONAL_COLLECTIVES = Name(
    TORCH,
    *(
        f"torch:ops._c10d_functional.{name}"
        for name in (
            "all_gather_into_tensor",
            "reduce_scatter_tensor",
            "all_reduce",
            "all_reduce_",
            "wait_tensor",
        )
    ),
    symptom="A linear layer has no collectives that run beside its products.",
    if_gone="Building one raises under tensor parallelism.",
)
NODE_NUMBERS = Name(
    TORCH,
    "torch.autograd.function:BackwardCFunction._sequence_nr",
    symptom="A reentrant checkpoint that gets no backward holds the delayed scales of later ones like it.",
    if_gone="They share its scales, so each recompute still gives the same bits.",
)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def number_of_function(backward: bool) -> int:
    """1 + the sequence number of the outermost `autograd.Function` in its forward, or its backward, or 0.

    torch's own frame has the node as `self` in a backward, and passes it first to a forward.
    """
    number, frame, torchs = 0, sys._getframe(), vars(torch.autograd.function)
    while (caller := frame.f_back) and not NODE_NUMBERS.missing:
        if caller.f_globals is torchs and ("self" in caller.f_code.co_varnames) == backward:
            node = next(iter((caller if backward else frame).f_locals.values()), None)
            node = node[0] if isinstance(node, tuple) and node else node  # a decorator's *args
            if isinstance(node, BackwardCFunction):
                number = node._sequence_nr() + 1
        frame = caller
    return number
