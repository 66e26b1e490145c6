"""torch's private names that the optimiser uses."""

from typing import Any

from . import Mention, Name, look_up
from .torch import TORCH

UNSCALING_STEP = Mention(
    TORCH,
    "torch.amp.grad_scaler:_step_supports_amp_scaling",
    symptom="GradScaler unscales the gradients itself, and waits for the GPU to learn of an overflow.",
)


class UnscalesInItsStep:
    """Around each step, GradScaler then sets the attributes `grad_scale` and `found_inf`."""

    _step_supports_amp_scaling = True


STEP_HOOKS = Name(
    TORCH,
    "torch.optim.optimizer:_global_optimizer_pre_hooks",
    "torch.optim.optimizer:_global_optimizer_post_hooks",
    symptom="A hook on Megatron's Adam sees unclipped gradients, or its edit of a weight misses the model.",
    if_gone="Megatron clips and copies in passes of their own.",
)
_OWN_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
OWN_STEP_HOOKS = Mention(
    TORCH,
    *(f"torch.optim.optimizer:{name}" for name in _OWN_STEP_HOOKS),
    symptom=STEP_HOOKS.symptom,
    if_gone=STEP_HOOKS.if_gone,
)


def may_have_step_hooks(optimizer: Any) -> bool:
    """Other than torch's and ours, which touch neither gradients nor weights."""
    if STEP_HOOKS.missing or OWN_STEP_HOOKS.missing:
        return True
    tables = [*map(look_up, STEP_HOOKS.targets), *(getattr(optimizer, name) for name in _OWN_STEP_HOOKS)]
    modules = (getattr(hook, "__module__", None) or "" for hooks in tables for hook in hooks.values())
    return not all(module.startswith(("torch.", "turbofan.")) for module in modules)
