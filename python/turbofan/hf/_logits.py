"""Tensors that stand for a plan's logits, and compute them when something needs their values.

The model's own code runs on them. Steps that the plan knows give another such tensor, and torch's
`cross_entropy` gives the fused loss. Any other call gets the real logits, so unknown code is right.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import cross_entropy

from .._compat.torch import ASSERT_ASYNC, TREE_MAP_ONLY
from .._compat.torch_subclass import AS_PLAIN_TENSORS, COMPILATION, WRAPPER
from ._logit_plan import Plan, Projection, loss_arguments, loss_dtype, take

Function = Callable[..., Any]
Arguments = tuple[Any, ...]

_make_wrapper = WRAPPER.get()
_as_plain_tensors = AS_PLAIN_TENSORS.get()
_tree_map_only = TREE_MAP_ONLY.get()
_assert_on_device = ASSERT_ASYNC.get()
_compiler_at_work = COMPILATION.get()

_BYPASSED = (
    "A compiled model's logits went straight into an autograd function, such as that of DDP's "
    "find_unused_parameters, and their gradient cannot be passed on. Give the function logits.clone(), or "
    "call the model without labels"
)
_DESCRIBING = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "layout")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.element_size, Tensor.__hash__),
    *(Tensor.is_floating_point, torch.is_floating_point, Tensor.is_complex, torch.is_complex),
)
_SHARING_STORAGE = tuple(getattr(Tensor, name).__get__ for name in ("data", "__cuda_array_interface__"))
_WANTING_THE_GRADIENT = (Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad)
_REFUSING_SUBCLASSES = (
    *(Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__repr__, Tensor.__format__),
    *(Tensor.__reduce_ex__, Tensor.__deepcopy__),
)


def defer(projection: Projection) -> Tensor:
    shape = (*projection.x.shape[:-1], projection.weight.shape[0])
    plan = Plan(projection, shape, projection.dtype)
    return _traced(plan) if torch.compiler.is_compiling() else _lazy(plan)


# ---- In eager code


class LazyLogits(Tensor):
    """Autograd treats it as it would the logits. Only its storage comes late."""

    plan: Plan
    is_filled = False
    next_plan: Plan | None = None  # while autograd records a step

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _fill(self) -> "LazyLogits":
        if not self.is_filled:
            with _as_plain_tensors(), torch.inference_mode(self.is_inference()), torch.no_grad():
                logits = self.plan.logits()
                self.is_filled = True
                self.data = logits
        return self

    def _then(self, plan: Plan) -> Tensor:
        self.next_plan = plan
        try:
            return take(plan.steps[-1], self)
        finally:
            self.next_plan = None

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Function, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        with _as_plain_tensors():
            if func in _DESCRIBING or (func.__name__ == "__get__" and func not in _SHARING_STORAGE):
                return func(*args, **kwargs)
            if func in _WANTING_THE_GRADIENT:
                if not (func is Tensor.register_hook and _is_fsdps(*args[1:], **kwargs)):
                    _tree_map_only(cls, _observe, (args, kwargs))
                return func(*args, **kwargs)
            if isinstance(first, cls):
                if func is cross_entropy and (found := loss_arguments(first.plan, *args[1:], **kwargs)):
                    return _fused_loss(first, *found)
                if plan := first.plan.after(func, args[1:], kwargs):
                    return first if plan is first.plan else first._then(plan)
            _tree_map_only(cls, cls._fill, (args, kwargs))
            if func not in _REFUSING_SUBCLASSES and all(kind in (cls, Tensor) for kind in types):
                return func(*args, **kwargs)
            with torch.enable_grad():
                args, kwargs = _tree_map_only(cls, lambda t: t.view_as(t), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, func: Function, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        """Sees what comes from C++, such as a backward's operators."""
        if args and isinstance(first := args[0], cls) and not first.is_filled:
            if first.next_plan is not None:
                return _empty(first.next_plan)
            if func is torch.ops.aten.detach.default:  # autograd saves a result so
                return _empty(first.plan)
        _tree_map_only(cls, cls._fill, (args, kwargs))
        return super().__torch_dispatch__(func, types, args, kwargs or {})


def _empty(plan: Plan) -> LazyLogits:
    logits: LazyLogits = _make_wrapper(
        LazyLogits, plan.shape, dtype=plan.dtype, device=plan.projection.x.device
    )
    logits.plan = plan
    return logits


def _lazy(plan: Plan) -> LazyLogits:
    projection = plan.projection
    logits: LazyLogits = _Head.apply(projection.x, projection.weight, projection.bias, plan)  # type: ignore[no-untyped-call]
    return logits


def _is_fsdps(hook: Function) -> bool:
    """Its hooks only mark the start of a backward, and ignore the gradient."""
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(
        "torch.distributed.fsdp"
    )


def _observe(logits: LazyLogits) -> None:
    logits.plan.projection.observers[:] = [logits.plan.projection]


class _Head(torch.autograd.Function):
    """A linear layer without its forward. It gets a gradient only if the logits are used."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)
        return _empty(plan)

    @staticmethod
    def backward(ctx: Any, dlogits: Tensor | None) -> tuple[Tensor | None, ...]:
        if dlogits is None:
            return None, None, None, None
        (x, weight), rows = ctx.saved_tensors, dlogits.reshape(-1, dlogits.shape[-1])
        with torch.autocast(rows.device.type, enabled=False):
            return (
                dlogits @ weight.to(rows.dtype) if ctx.needs_input_grad[0] else None,
                rows.t() @ x.reshape(-1, x.shape[-1]) if ctx.needs_input_grad[1] else None,
                rows.sum(0) if ctx.needs_input_grad[2] else None,
                None,
            )


def _fused_loss(logits: LazyLogits, target: Tensor, options: dict[str, Any]) -> Tensor:
    loss = logits.plan.projection.cross_entropy(logits.plan.steps, target, options)
    if loss.requires_grad:
        loss = _Bypass.apply(loss, logits, target, options)  # type: ignore[no-untyped-call]
    return loss.to(loss_dtype(logits.plan))


class _Bypass(torch.autograd.Function):
    """Sends the gradient to the fused loss, or through the logits if someone has since asked to see it there.

    Either way the backward visits the logits, which FSDP's hook on them needs.
    """

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, logits: LazyLogits, target: Tensor, options: dict[str, Any]
    ) -> Tensor:
        # A loss that is kept must not keep the projection.
        ctx.observers, ctx.steps, ctx.options = logits.plan.projection.observers, logits.plan.steps, options
        ctx.save_for_backward(target)
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.observers:
            return dloss, None, None, None
        logits = ctx.observers[0].logits(ctx.steps).requires_grad_()
        with torch.enable_grad():
            loss = cross_entropy(logits.float(), *ctx.saved_tensors, **ctx.options)
        return None, *torch.autograd.grad(loss, logits, dloss), None, None


# ---- Under torch.compile


class TracedLogits(Tensor):
    """What Dynamo traces instead. Once eager code uses it, it hands every call to a `LazyLogits`.

    A compiled backward gets zeros for each differentiable output that was not used. So this is a view of one
    row, the anchor, and torch makes the view outside the graph.
    """

    plan: Plan
    anchor: Tensor
    parent: "TracedLogits | None"
    twin: Tensor | None

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        # Dynamo examines a graph's inputs, and must find what its guards will.
        if func in _DESCRIBING or (not torch.compiler.is_compiling() and _compiler_at_work()):
            with _as_plain_tensors():
                return func(*args, **kwargs)
        if not torch.compiler.is_compiling() or (isinstance(first, cls) and first.twin is not None):
            return _on_twins(func, args, kwargs)
        if isinstance(first, cls):
            if func is cross_entropy and (found := loss_arguments(first.plan, *args[1:], **kwargs)):
                loss = first.plan.projection.cross_entropy(first.plan.steps, *found)
                return loss.to(loss_dtype(first.plan))
            plan = first.plan.after(func, args[1:], kwargs)
            if plan is not None:
                return first if plan is first.plan else _traced(plan, first)
        args, kwargs = _tree_map_only(cls, _in_the_graph, (args, kwargs))
        return func(*args, **kwargs)


class _Anchor(torch.autograd.Function):
    """Only another autograd function can send it a gradient: that takes its inputs without asking them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, size: int, dtype: Any) -> Tensor:
        return x.new_full((size,), math.nan, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        _assert_on_device((gradient == 0).all(), _BYPASSED)
        return None, None, None, None, None


def _traced(plan: Plan, parent: TracedLogits | None = None) -> Tensor:
    projection = plan.projection
    anchor = _Anchor.apply(projection.x, projection.weight, projection.bias, plan.shape[-1], plan.dtype)  # type: ignore[no-untyped-call]
    logits: TracedLogits = anchor.expand(plan.shape).as_subclass(TracedLogits)
    logits.plan, logits.anchor, logits.parent, logits.twin = plan, anchor, parent, None
    return logits


def _in_the_graph(logits: TracedLogits) -> Tensor:
    if logits.twin is not None:
        return logits.twin
    with torch.set_grad_enabled(logits.plan.projection.has_grad):
        return logits.plan.logits()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _on_twins(func: Function, args: Arguments, kwargs: dict[str, Any]) -> Any:
    args, kwargs = _tree_map_only(TracedLogits, _twin, (args, kwargs))
    return func(*args, **kwargs)


def _twin(logits: TracedLogits) -> Tensor:
    plan = logits.plan
    if logits.twin is not None:
        return logits.twin
    if plan.computed is not None:  # by the graph, with its gradient
        return plan.computed
    with _as_plain_tensors(), torch.set_grad_enabled(plan.projection.has_grad):
        if logits.parent is None:
            logits.twin = _lazy(plan)
        elif isinstance(parent := _twin(logits.parent), LazyLogits) and not parent.is_filled:
            logits.twin = parent._then(plan)
        else:
            return plan.logits()
    return logits.twin
