"""A mixture's experts, through transformers' experts interface."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .. import ops
from .._accelerate.float8 import options_of_experts
from .._accelerate.glu_probe import Gating, recognise_gating, wide_ranging
from .._accelerate.mixing import check_forward
from .._accelerate.plain import autocast_dtype, is_ordinary, still_hold
from .._accelerate.probing import Facts, Twin, Verdicts, agree, have_same_gradients, probing, randn, running
from .._accelerate.report import Report, Unrecognised
from .._compat.transformers_accelerate import EXPERTS_GATE
from ..ops._permute import permute, unpermute
from ._configs import EXPERTS, NAME, implementation_of, switch

_GATE = EXPERTS_GATE.names[0]
_WEIGHTS, _BIASES = ("gate_up_proj", "down_proj"), ("gate_up_proj_bias", "down_proj_bias")
_STOCK = ("eager", "auto", "grouped_mm", "batched_mm", NAME)
_MOST_EXPERTS = 2**16


class Plan(NamedTuple):
    gating: Gating
    facts: Facts
    fallback: str  # the implementation for calls that the kernels do not take

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, tuple(self)


def _unpickled(*fields: Any) -> Plan:
    register_experts()
    return Plan(*fields)


def register_experts() -> None:
    ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)


def experts_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    if not (hasattr(module, "turbofan_plan") or torch.compiler.is_compiling()):
        _plan_late(module)
    plan = getattr(module, "turbofan_plan", None)
    if plan is not None and len(args) == 3 and not kwargs and still_hold(plan.facts, module):
        x, tensors = args[0], _tensors_of(module)
        casts = is_ordinary(x) and autocast_dtype(x) is not None
        if is_ordinary(x) and all(
            t is None or (is_ordinary(t) and (casts or t.dtype == x.dtype)) for t in tensors
        ):
            fp8 = options_of_experts(module, x)
            return _run(plan.gating, module.is_transposed, *args, *tensors, **fp8).to(x.dtype)
    fallback = ALL_EXPERTS_FUNCTIONS.get_interface(
        "eager" if plan is None else plan.fallback, _eager_of(module)
    )
    return fallback(module, *args, **kwargs)


def _plan_late(module: Module) -> None:
    """For a model that was built from an accelerated one's config."""
    try:
        vars(module)["turbofan_plan"] = Plan(*_recognise(module), "eager")
    except Unrecognised:
        vars(module)["turbofan_plan"] = None


def _eager_of(module: Module) -> Any:
    return type(module).forward.__wrapped__  # type: ignore[attr-defined]


def _tensors_of(module: Any) -> list[Any]:
    biases = [getattr(module, name) if module.has_bias else None for name in _BIASES]
    return [getattr(module, name) for name in _WEIGHTS] + biases


def _run(
    gating: Gating,
    is_transposed: bool,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    **fp8: Any,
) -> Tensor:
    if is_transposed:
        gate_up, down = gate_up.mT, down.mT
    if gating.is_gate_first and not gating.is_interleaved:
        activation, alpha, limit, offset = gating.glu
        tensors = x, experts, weights, gate_up, down, gate_up_bias, down_bias
        return ops.moe_experts(
            *tensors, activation=activation, alpha=alpha, limit=limit, offset=offset, **fp8
        )
    # moe_experts would need a copy of gate_up in another order, and would keep it for the backward.
    rows, row_weights, counts, order = permute(
        x.to(autocast_dtype(x) or x.dtype), experts, weights, len(down)
    )
    activated = gating.apply([ops.grouped_linear(rows, gate_up, counts, gate_up_bias, **fp8)])
    return unpermute(ops.grouped_linear(activated, down, counts, down_bias, **fp8), order, row_weights)


def _small_twin(module: Any, width: int, features: int) -> Twin:
    count, shapes = module.gate_up_proj.shape[0], [(2 * features, width), (width, features)]
    weights = [randn(count, *(shape[::-1] if module.is_transposed else shape)) / 3 for shape in shapes]
    biases = [randn(count, rows) for rows, _ in shapes]
    return Twin(module, dict(zip(_WEIGHTS + _BIASES, weights + biases, strict=True)))


def _recognise(module: Any) -> tuple[Gating, Facts]:
    if EXPERTS_GATE.missing:
        raise Unrecognised(str(EXPERTS_GATE))
    if not module.has_gate:
        raise Unrecognised("they have no gate")
    names = sorted(name for name, _ in (*module.named_parameters(), *module.named_buffers()))
    if names != sorted((*_WEIGHTS, *_BIASES) if module.has_bias else _WEIGHTS):
        raise Unrecognised(f"their tensors are {', '.join(names)}")
    count = module.gate_up_proj.shape[0]
    if module.gate_up_proj.ndim != 3 or not module.gate_up_proj.is_floating_point() or count > _MOST_EXPERTS:
        raise Unrecognised(f"their weights are not stacks of up to {_MOST_EXPERTS} floating matrices")
    with probing(), running("a test input"):
        width, features = 8, 12
        twin = _small_twin(module, width, features)
        gating = recognise_gating(twin, [2 * features], getattr(twin.module, _GATE))
        x = wide_ranging(width).flatten(0, 1)
        choices = torch.tensor([0, count // 2, count - 1]).unique()  # type: ignore[no-untyped-call]
        routes = choices[torch.rand(len(x), len(choices)).argsort()[:, :2]]
        weights = randn(*routes.shape)

        def ours() -> Tensor:
            return _run(gating, module.is_transposed, x, routes, weights, *_tensors_of(twin.module))

        def theirs() -> Tensor:
            return _eager_of(module)(twin.module, x, routes, weights)  # type: ignore[no-any-return]

        if not all(agree(ours(), theirs()) for _ in twin.modes()):
            raise Unrecognised("their results are not those of gated MLPs")
        x = randn(*x.shape)
        if not have_same_gradients(ours, theirs, [x, weights, *twin.module.parameters()]):
            raise Unrecognised("their gradients are not those of gated MLPs")
        return gating, twin.facts


def _uses_interface(module: Module) -> bool:
    """Quantised experts have an interface of their own."""
    cells = getattr(type(module).forward, "__closure__", None) or ()
    return hasattr(module, "has_gate") and any(cell.cell_contents is ALL_EXPERTS_FUNCTIONS for cell in cells)


def fuse_experts(model: Module, report: Report) -> None:
    recognised = Verdicts(_recognise)

    def check(module: Module) -> None:
        if not _uses_interface(module):
            raise Unrecognised("they do not use transformers' experts interface")
        check_forward(module)
        current = implementation_of(module, EXPERTS)
        if current not in _STOCK:
            raise Unrecognised(f"their implementation is {current!r}")
        if current != NAME or getattr(module, "turbofan_plan", None) is None:
            vars(module)["turbofan_plan"] = Plan(*recognised(module), "eager" if current == NAME else current)

    layers = {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "is_concatenated") or type(module).__name__.endswith("Experts")
    }
    register_experts()
    switch(model, layers, check, EXPERTS, "experts", report)
