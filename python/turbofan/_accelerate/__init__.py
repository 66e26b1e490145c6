"""Puts Turbofan's kernels into a model that someone else wrote.

A part is a function of the model and the report. It replaces what it can show to be ours, skips what it has
replaced before, and notes every module of its kind. `hf/_parts.py` lists those that need transformers.
"""

from collections.abc import Callable

from torch.nn import Module

from ..ops._checks import check_choice
from ..ops._linear.recipes import FP8_RECIPES
from .float8 import use_fp8
from .mlps import fuse_mlps
from .norms import fuse_norms
from .report import Report
from .residuals import fuse_residuals
from .rope import fuse_rope


def accelerate(model: Module, *, fp8: str | None = None) -> Report:
    """Makes `model` run on the fused kernels, in place, wherever they are shown to compute what it does.

    Parameters, their names, checkpoints, hooks and tied weights stay as they are, and so do other models.

    Args:
        fp8: One of `Float8Linear`'s recipes, for the linear layers and experts in the model's blocks that
            are large enough to gain from it.

    Returns:
        What was replaced, and what was left and why. Print it, or read its `replaced` and `left`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    check_choice("fp8", fp8, (None, *FP8_RECIPES))
    parts: list[Callable[[Module, Report], None]] = [fuse_norms, fuse_rope, fuse_mlps, fuse_residuals]
    if any(map(_is_from_transformers, {type(module) for module in model.modules()})):
        from ..hf._parts import PARTS

        parts += PARTS
    report = Report()
    for part in parts:
        part(model, report)
    if fp8 is not None:
        use_fp8(model, report, fp8)
    return report


def _is_from_transformers(kind: type) -> bool:
    return any(base.__module__.startswith("transformers.") for base in kind.__mro__)
