"""Adam's state for a model with Transformer Engine's names is stored as that library's Adam stores it.

That has one step for each group, an int, and reads `bias_correction` from the groups that it has loaded.
Without the library, Megatron would store a step for each parameter, or a float.
"""

import functools
from typing import Any

from .._compat import Function
from .._compat.megatron_engine import STORED_STEPS
from .._compat.megatron_optim import ADAM_BUILDER
from ..optim import AdamW
from ._extra_state import stands_in_for_engines


def _noting_the_names(build: Function) -> Function:
    @functools.wraps(build)
    def wrapper(config: Any, model_chunks: Any, *args: Any, **kwargs: Any) -> Any:
        built = build(config, model_chunks, *args, **kwargs)
        if isinstance(getattr(built, "optimizer", None), AdamW):
            built.stores_as_engine = any(map(stands_in_for_engines, model_chunks))
        return built

    return wrapper


def _with_steps_in_groups(state_dict: Function) -> Function:
    @functools.wraps(state_dict)
    def wrapper(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        saved = state_dict(optimizer, *args, **kwargs)
        if getattr(optimizer, "stores_as_engine", False):
            adam = saved.get("optimizer", saved)
            holders = [*adam["param_groups"], *adam.get("state", {}).values()]
            steps = [int(holder.pop("step")) for holder in holders if "step" in holder]
            for group in adam["param_groups"]:
                group.update({"step": max(steps)} if steps else {}, bias_correction=True)
        return saved

    return wrapper


def install() -> None:
    """After our Adam's, whose state dicts are copies."""
    ADAM_BUILDER.wrap(_noting_the_names)
    STORED_STEPS.wrap(_with_steps_in_groups)
