"""Chooses the linear layers and the experts that run in FP8.

An m x k x n layer's three products save about 3.7 fs for each of m k n on an H100, and quantising costs 2 ps
for each of m k + m n + k n. So FP8 breaks even where 1/m + 1/k + 1/n is about 1/530. The layer's *width*,
k n / (k + n), is its share of that.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Embedding, Linear, Module, ModuleDict, ModuleList, Sequential

from .._float8_linear import HISTORY_LENGTH, Float8Linear, has_fewer_tokens
from ..ops._linear.recipes import default_format, scaling_of
from .linear import is_stock_linear
from .mixing import change_class
from .mlps import FusedMLP
from .plain import is_ordinary, suits_kernels
from .report import Report, Unrecognised
from .rewriting import rewrite
from .rope import FusedRope
from .rope_rules import RULES

# Twice what breaks even, which leaves as much again for the weight's copies and the added launches.
MIN_WIDTH = 1024
MIN_EVAL_TOKENS = 1024

# By a part of the layer's path. A modulation has one row for each sample, and not for each token.
_ROLES = {
    "it is a head": re.compile(r"((?!multi_)\w+_)?(heads?|classifier)"),
    "it is an embedding": re.compile(r"(\w+_)?embed(dings?)?"),
    "it is a router": re.compile(r"\w*router\w*"),
    "it modulates a norm": re.compile(r"norm\d*(_context)?|adaln\w*|\w+_mod|modulation"),
}


class ExpertsPrecision(NamedTuple):
    """Experts keep no history, so under delayed scaling they measure their own amaxes."""

    recipe: str
    min_eval_tokens: int


def options_of_experts(module: Module, x: Tensor) -> dict[str, Any]:
    """For `moe_experts` and `grouped_linear`."""
    precision = getattr(module, "turbofan_fp8", None)
    if precision is None or (not module.training and has_fewer_tokens(x, precision.min_eval_tokens)):
        return {}
    return {"recipe": scaling_of(precision.recipe), "format": default_format(precision.recipe)}


def _is_like_a_linear(module: Module) -> bool:
    """An adapter's wrapper is too, and so is GPT-2's transposed layer."""
    return hasattr(module, "in_features") or type(module).__name__ == "Conv1D"


def _count_products(module: Module) -> int:
    return 1 if _is_like_a_linear(module) else sum(map(_count_products, module.children()))


def _blocks_of(model: Module) -> Iterator[str]:
    """A container's repeated or numbered members with several products. A `Sequential` numbers heads too."""
    for name, container in model.named_modules():
        if isinstance(container, ModuleList | ModuleDict | Sequential):
            counts = Counter(type(member) for member in container.children())
            for key, member in container.named_children():
                is_layer = counts[type(member)] > 1 or (
                    key.isdigit() and not isinstance(container, Sequential)
                )
                if is_layer and _count_products(member) > 1:
                    yield f"{name}.{key}".lstrip(".")


def _stacks_of(module: Module) -> Iterator[Sequence[str]]:
    """The children that a fusion runs as one product."""
    if isinstance(module, FusedMLP):
        yield module._plan.names[:-1]
    if isinstance(module, FusedRope):
        for match in rewrite(module._made_of[1].forward, RULES)[1]:
            if "Q_PROJ" in match:
                yield match["Q_PROJ"], match["K_PROJ"], match["V_PROJ"]


def _check_width(shapes: Sequence[tuple[int, int]]) -> None:
    """Of products with these features, in and out."""
    width = sum(k * n for k, n in shapes) // max(sum(k + n for k, n in shapes), 1)
    if width < MIN_WIDTH:
        sizes = " and ".join(f"{k} -> {n}" for k, n in shapes)
        raise Unrecognised(
            f"{sizes} is too small to repay the quantising: in * out / (in + out) is {width}, "
            f"under {MIN_WIDTH}"
        )


class _Survey:
    """Where each linear layer sits in the model."""

    def __init__(self, model: Module) -> None:
        self.modules = dict(model.named_modules())
        self.blocks = set(_blocks_of(model))
        self.embeddings = {id(m.weight) for m in self.modules.values() if isinstance(m, Embedding)}
        self.stacks: dict[Module, list[Any]] = {}
        for module in self.modules.values():
            for names in _stacks_of(module):
                layers = [getattr(module, name, None) for name in names]
                if all(isinstance(layer, Linear) for layer in layers):
                    self.stacks |= dict.fromkeys(layers, layers)  # type: ignore[arg-type]

    def check_place(self, name: str, layer: Module) -> None:
        parts = name.split(".")
        ancestors = [".".join(parts[:count]) for count in range(len(parts))]
        if self.blocks.isdisjoint(ancestors):
            raise Unrecognised("it is outside the model's blocks")
        for reason, pattern in _ROLES.items():
            if any(pattern.fullmatch(part.lower()) for part in parts):
                raise Unrecognised(reason)
        for parent, part in zip(ancestors, parts, strict=True):
            if part == "gate" and any("expert" in key for key, _ in self.modules[parent].named_children()):
                raise Unrecognised("it is a router")
        if type(layer) is not Float8Linear and not is_stock_linear(layer):
            raise Unrecognised("it is no plain torch.nn.Linear")
        if id(layer.weight) in self.embeddings:
            raise Unrecognised("it is tied to an embedding")
        # FSDP2 gives a forward the whole weight.
        is_gathered = any(_is_fully_sharded(self.modules[parent]) for parent in ancestors)
        if not (is_ordinary(layer.weight) or (is_gathered and suits_kernels(layer.weight))):
            raise Unrecognised("its weight is no plain tensor of float32, bfloat16 or float16")

    def shape_of(self, layer: Any) -> tuple[int, int]:
        return layer.in_features, sum(each.out_features for each in self.stacks.get(layer, [layer]))


def _is_fully_sharded(module: Module) -> bool:
    if not torch.distributed.is_available():
        return False
    from torch.distributed.fsdp import FSDPModule

    return isinstance(module, FSDPModule)


def _convert_layer(layer: Any, shape: tuple[int, int], recipe: str) -> None:
    if isinstance(layer, Float8Linear):
        if layer.recipe != recipe:
            raise Unrecognised(f"it already has the recipe {layer.recipe!r}")
        return
    _check_width([shape])
    change_class(layer, Float8Linear)
    # A stored history would be a new key in the model's checkpoints.
    layer._set_recipe(recipe, None, MIN_EVAL_TOKENS, HISTORY_LENGTH, is_saved=False)


def _convert_experts(module: Any, is_fused: bool, recipe: str) -> None:
    if not is_fused:
        raise Unrecognised("they do not run on our kernels")
    stacks = module.gate_up_proj, module.down_proj
    _check_width([tuple(stack.shape[1:])[:: 1 if module.is_transposed else -1] for stack in stacks])
    precision = vars(module).setdefault("turbofan_fp8", ExpertsPrecision(recipe, MIN_EVAL_TOKENS))
    if precision.recipe != recipe:
        raise Unrecognised(f"they already have the recipe {precision.recipe!r}")


def use_fp8(model: Module, report: Report, recipe: str) -> None:
    """After the other parts, whose fusions decide which layers count as one."""
    survey = _Survey(model)
    experts = {entry.name: entry.reason is None for entry in report.entries if entry.part == "experts"}
    for name, module in survey.modules.items():
        if name in experts and any(True for _ in module.parameters(recurse=False)):
            with report.attempt("fp8", name, module):
                _convert_experts(module, experts[name], recipe)
        elif _is_like_a_linear(module) and not any(map(_count_products, module.children())):
            with report.attempt("fp8", name, module):
                survey.check_place(name, module)
                _convert_layer(module, survey.shape_of(module), recipe)
