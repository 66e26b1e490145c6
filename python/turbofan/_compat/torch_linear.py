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
_NUMBER = "turbofan_number"


@torch.compiler.disable  # type: ignore[untyped-decorator]
def number_of_function(backward: bool) -> int:
    """1 + the sequence number of the outermost `autograd.Function` in its forward, or 0.

    In a backward, the same for the outermost one that has given its number so: no other is a checkpoint.
    """
    name, outermost, frame = "backward" if backward else "forward", None, sys._getframe()
    while caller := frame.f_back:
        frame, code = caller, caller.f_code
        # A module's forward is passed over by its name for itself, since reading locals is slow.
        if code.co_name == name and code.co_argcount and code.co_varnames[0] != "self":
            node = frame.f_locals.get(code.co_varnames[0])
            if isinstance(node, BackwardCFunction) and (not backward or _NUMBER in vars(node)):
                outermost = node
    if outermost is None or NODE_NUMBERS.missing:
        return 0
    return int(vars(outermost).setdefault(_NUMBER, outermost._sequence_nr() + 1))
