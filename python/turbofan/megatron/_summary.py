"""The table that rank 0 prints at start-up. It is read off the built model, so it holds for any spec."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.models.common.language_module.language_module import LanguageModule
from torch.nn import Module

from .._compat import Function
from .._compat.megatron_flags import MODEL_SETUP
from .._compat.megatron_loss import HEAD
from ._attention import TurboLocalAttention
from ._experts import TurboExperts
from ._launcher import idle_flags
from ._loss import _can_fuse

Line = tuple[str, str]  # a part of the model, and what runs it

_PARTS = ("attention", "norms", "linear layers", "experts", "other layers", "loss", "optimizer")
_OWNERS = {
    "turbofan": "Turbofan",
    "transformer_engine": "Transformer Engine",
    "apex": "Apex",
    "megatron": "Megatron",
}
_DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def _is_ours(thing: object) -> bool:
    return type(thing).__module__.startswith("turbofan.")


def _named(thing: object) -> str:
    path = type(thing).__module__.split(".")
    owner = next((name for package, name in _OWNERS.items() if package in path), path[0])
    return f"{owner}'s {type(thing).__name__}"


def _precision_of(linear: Any) -> str:
    if hasattr(linear, "backward_precision"):
        rounding = ", stochastic rounding" if linear.stochastic_rounding else ""
        return f"MXFP4 with a backward in {linear.backward_precision.upper()}{rounding}"
    chosen = getattr(linear, "precision", linear)  # a stack's, or a layer's own
    if recipe := getattr(chosen, "recipe", None):
        return f"FP8 {recipe} ({chosen.format})"
    return _DTYPES.get(linear.weight.dtype, "unquantised")


def _attention(module: TurboLocalAttention) -> str:
    dtype = module.config.params_dtype
    if module.fp8:
        return "Turbofan, FP8"
    if torch.cuda.is_available() and dtype == torch.float32:
        return "unfused, since it is in fp32"
    may_be_cudnn = (
        torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability() > (9, 0)
    )
    return f"Turbofan{' or cuDNN, by the shape' if may_be_cudnn else ''}, {_DTYPES[dtype]}"


def _experts(experts: TurboExperts) -> str:
    linear = next(module for name, module in experts.named_modules() if name.endswith("linear_fc1"))
    how = "grouped" if experts.is_grouped() else "one by one"
    return f"Turbofan, {how}, {_precision_of(linear)}, {experts.config.moe_token_dispatcher_type} dispatcher"


def _loss(model: LanguageModule) -> str:
    has_fused_head = any(
        f":{kind.__name__}." in target for kind in type(model).mro() for target in HEAD.targets
    )
    if has_fused_head and _can_fuse(model, "output_logits"):
        return "Turbofan, fused with the output layer"
    return "Turbofan, after the output layer"


def _lines_of_model(module: Module, slot: str = "") -> Iterator[Line]:
    kind, is_ours = type(module).__name__, _is_ours(module)
    if slot == "experts":
        yield "experts", _experts(module) if isinstance(module, TurboExperts) else _named(module)
        return
    if slot == "core_attention":
        yield "attention", _attention(module) if isinstance(module, TurboLocalAttention) else _named(module)
        return
    if slot == "mixer" or (slot == "self_attention" and _is_other_attention(module)):
        yield "other layers", _named(module)
    if isinstance(module, LanguageModule) and module.post_process:
        yield "loss", _loss(module)
    if "Norm" in kind:
        yield "norms", "Turbofan" if is_ours else _named(module)
    if "Linear" in kind and slot != "output_layer":
        yield "linear layers", f"Turbofan, {_precision_of(module)}" if is_ours else _named(module)
    for name, child in module.named_children():
        yield from _lines_of_model(child, name)


def _is_other_attention(module: Module) -> bool:
    """Such as a gated delta net, as opposed to a slot that is left empty."""
    return not hasattr(module, "core_attention") and next(module.parameters(), None) is not None


def _lines_of_optimizer(wrapper: Any) -> Iterator[Line]:
    if hasattr(wrapper, "chained_optimizers"):
        for one in wrapper.chained_optimizers:
            yield from _lines_of_optimizer(one)
    elif (optimizer := getattr(wrapper, "optimizer", None)) is not None:
        moments = dict.fromkeys((wrapper.config.exp_avg_dtype, wrapper.config.exp_avg_sq_dtype))
        names = " and ".join(_DTYPES.get(dtype, "FP8") for dtype in moments)
        yield "optimizer", _named(optimizer) + ("" if names == "fp32" else f", moments in {names}")


def _table(lines: list[Line], device: str) -> str:
    runs = {part: [text for name, text in dict.fromkeys(lines) if name == part] for part in _PARTS}
    rows = [(part, "; ".join(texts)) for part, texts in runs.items() if texts]
    has_our_layers = any(text.startswith("Turbofan") for text in runs["linear layers"])
    rows += [
        ("no effect", f"{flag.name}: {flag.note}")
        for flag in idle_flags.values()
        if has_our_layers or not flag.stays
    ]
    return "\n".join([f"Turbofan runs on {device}:", *(f"  {part:<15}{text}" for part, text in rows)])


def _printing_the_table(set_up: Function) -> Function:
    @functools.wraps(set_up)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        built = chunks, optimizer, _ = set_up(*args, **kwargs)
        lines = [line for chunk in chunks for line in _lines_of_model(chunk)]
        lines = list(dict.fromkeys([*lines, *_lines_of_optimizer(optimizer)]))
        of_ranks: list[Any] = [None] * dist.get_world_size()  # rank 0 may hold only the first stage
        dist.all_gather_object(of_ranks, lines)
        if dist.get_rank() == 0:
            device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
            print(_table([line for own in of_ranks for line in own or ()], device), flush=True)
        return built

    return wrapper


def install() -> None:
    MODEL_SETUP.wrap(_printing_the_table)
