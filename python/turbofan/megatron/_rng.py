"""Which generator attention draws on, how far `mimic_te_rng` moves it, and how generators are put back."""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from .._compat import Function
from .._compat.megatron_graphs import GENERATOR_IN_USE, GENERATOR_REWIND, RECOMPUTED_DRAWS
from ._settings import check_choice

_generators_now, _drawing_as_at = GENERATOR_REWIND.get_all()


def model_parallel_generator(config: TransformerConfig) -> AbstractContextManager[object]:
    """Tensor-parallel ranks hold different heads, so each needs its own random numbers.

    Under sequence parallelism Megatron's block has switched to that generator already.
    """
    return nullcontext() if config.sequence_parallel else tensor_parallel.get_cuda_rng_tracker().fork()


def mimics_te(argument: bool | None) -> bool:
    check_choice("mimic_te_rng", argument, (None, False, True))
    if argument is not None:
        return argument
    variable = os.environ.get("TURBOFAN_MIMIC_TE_RNG") or "0"
    check_choice("TURBOFAN_MIMIC_TE_RNG", variable, ("0", "1"))
    return variable == "1"


@torch.compiler.disable  # type: ignore[untyped-decorator]
def advancing_as_te(
    attend: Callable[[], Tensor], config: TransformerConfig, device: torch.device, batch: int, heads: int
) -> Tensor:
    """Calls `attend`, and leaves the generator `batch * heads * warp size` further on, dropout or not."""
    generator, warp_size = _generator_and_warp_size(device)
    # A model that is not a GPT may never have seeded Megatron's generators.
    is_tracked = tensor_parallel.get_cuda_rng_tracker().is_initialized()
    with model_parallel_generator(config) if is_tracked else nullcontext():
        start = generator.get_offset()
        out = attend()
        generator.set_offset(start + batch * heads * warp_size)
    return out


def _generator_and_warp_size(device: torch.device) -> tuple[torch.Generator, int]:
    if device.type != "cuda":
        raise NotImplementedError(
            f"TurboLocalAttention does not support mimic_te_rng=True on {device}, where Transformer Engine "
            "does not run; use a GPU, or pass mimic_te_rng=False"
        )
    return torch.cuda.default_generators[device.index], torch.cuda.get_device_properties(device).warp_size


def keeping_generators() -> AbstractContextManager[object]:
    """What is drawn inside moves no generator."""
    return _drawing_as_at(*_generators_now())  # type: ignore[no-any-return]


def generator_in_use(config: TransformerConfig) -> Callable[[], AbstractContextManager[object]]:
    """For a later block to draw on the generator that is current now."""
    tracker = tensor_parallel.get_cuda_rng_tracker()
    if not hasattr(tracker, GENERATOR_IN_USE.names[0]):  # Transformer Engine's
        return tracker.fork if config.sequence_parallel else nullcontext
    name = getattr(tracker, GENERATOR_IN_USE.names[0])
    return functools.partial(tracker.fork, name) if name in tracker.get_states() else nullcontext


def _drawing_alike(forward: Function) -> Function:
    """Of a graph-safe tracker Megatron saves the generators themselves, which move on."""

    @functools.wraps(forward)
    def wrapper(ctx: Any, *args: Any) -> Any:
        states, contents = _generators_now()
        results = forward(ctx, *args)
        if contents:
            run = ctx.run_function

            def recompute(*inputs: Any) -> Any:
                with _drawing_as_at(states, contents):
                    return run(*inputs)

            ctx.run_function = recompute
        return results

    return wrapper


def rewind_for_recompute() -> None:
    RECOMPUTED_DRAWS.wrap(lambda forward: staticmethod(_drawing_alike(forward)))
