"""`python -m turbofan --check`: the kernels on one device against plain PyTorch in float64."""

import torch

from . import adamw, attention, products, rows
from .errors import Cases


def cases(device: str) -> Cases:
    """Sizes end inside a tile."""
    for module in (attention, rows, products, adamw):
        yield from module.cases(device)


def passes(device: str) -> bool:
    """Prints a line for each failure and for each family."""
    outcomes: dict[str, list[bool]] = {}
    for family, name, case in cases(device):
        torch.manual_seed(0)
        try:
            share = case()
            failure = "" if share <= 1 else f"its error is {share:.3g} times what is allowed"
        except (RuntimeError, ValueError) as error:
            failure = f"{type(error).__name__}: {error}"
        if failure:
            print(f"  FAILED {family} ({name}): {failure}", flush=True)
        outcomes.setdefault(family, []).append(not failure)
    for family, passed in outcomes.items():
        print(f"  {family}: {sum(passed)} of {len(passed)} checks passed")
    return all(map(all, outcomes.values()))
