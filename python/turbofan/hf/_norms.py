"""The norms' part of `turbofan.accelerate`, by itself."""

import warnings

from torch.nn import Module

from .._accelerate.mixing import blank
from .._accelerate.norms import FusedNorm, fuse_norms
from .._accelerate.report import Report


def _blank(original: type[Module]) -> Module:
    """A name in the norms that version 0.1.0 pickled."""
    return blank(original, FusedNorm)


def replace_norms(model: Module) -> dict[str, str]:
    """Makes every LayerNorm and RMSNorm in `model` run on the fused kernels, in place.

    A module is recognised by what it computes on test inputs, whatever its class. It keeps its parameters,
    their names, its hooks and the dtype of its result, so checkpoints and optimisers are unaffected.

    Returns:
        The norms that were left as they are, as a dict from each one's name to its class and the reason.
        If there are any, one warning sums them up.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    report = Report()
    fuse_norms(model, report)
    left = {name: f"{kind}: {reason}" for _, name, kind, reason in report.entries if reason is not None}
    if left:
        reasons = "; ".join(dict.fromkeys(left.values()))
        warnings.warn(f"turbofan left {len(left)} of the model's norms as they are. {reasons}", stacklevel=2)
    return left
