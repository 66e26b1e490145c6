"""Logits that have not been computed: the head's operands, and the steps that the model took from there.

A plan gives either its logits or, without them, their cross-entropy. It holds only plain objects and tensors,
so that Dynamo can trace it and hand it out of a graph.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from .._accelerate.plain import autocast_dtype
from .._compat.torch import ASSERT_ASYNC
from .._tracing import can_wait_for
from ..ops import linear_cross_entropy

Step = tuple[Any, ...]  # the name of a method of Tensor, and its arguments

_assert_on_device = ASSERT_ASYNC.get()
_CHANGED = (
    "outputs.logits are computed on first use, and the model's head has been changed, moved or freed since "
    "their forward. Read them before the optimiser's step, for example by logits.detach(), or call the model "
    "without labels"
)


def _sums(weight: Tensor) -> Tensor:
    """Of its bits, as 64-bit words, along each row and each column. Integer sums are exact in any order.

    A version would miss edits through `.data`, through a flat buffer and by fused optimisers.
    """
    words = weight.detach().view(torch.int64)
    return torch.cat([words.sum(0), words.sum(1)])


def _has_words(weight: Tensor) -> bool:
    offset = 0 if torch.compiler.is_compiling() else weight.storage_offset()
    per_word = 8 // weight.element_size()
    return weight.is_contiguous() and weight.shape[1] % per_word == 0 and offset % per_word == 0


class Projection:
    """One call of the head. It has its own x and bias. The weight is too large to copy without need."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, may_lose_weight: bool) -> None:
        self.dtype = autocast_dtype(x) or x.dtype
        self.owns_weight = may_lose_weight or not _has_words(weight)
        self.x = x.to(self.dtype, copy=True)
        self.weight = weight.to(self.dtype, copy=True) if self.owns_weight else weight
        self.bias = None if bias is None else bias.to(self.dtype, copy=True)
        self.has_grad = torch.is_grad_enabled()
        self.is_open = True  # until the model's forward returns
        self.is_read = False  # once any of its logits exist, and so may have been edited
        self.observers: list[Projection] = []  # has this one if anyone wants the logits' gradient
        self.fingerprint: tuple[tuple[object, ...], Tensor] | None = None

    def _weight_type(self) -> tuple[object, ...]:
        return *self.weight.shape, self.weight.dtype, self.weight.device

    def close(self) -> None:
        self.is_open = False
        if not self.owns_weight:
            self.fingerprint = self._weight_type(), _sums(self.weight)

    def _check_weight(self) -> None:
        if self.fingerprint is None:
            return
        weight, (weight_type, sums) = self.weight, self.fingerprint
        is_freed = not torch.compiler.is_compiling() and weight.untyped_storage().nbytes() < weight.nbytes
        if is_freed or self._weight_type() != weight_type or not _has_words(weight):
            raise RuntimeError(_CHANGED)
        is_same = (_sums(weight) == sums).all()
        if not can_wait_for(is_same):
            _assert_on_device(is_same, _CHANGED)
        elif not is_same:
            raise RuntimeError(_CHANGED)

    def logits(self, steps: tuple[Step, ...]) -> Tensor:
        self._check_weight()
        with torch.autocast(self.x.device.type, enabled=False):
            logits = linear(self.x, self.weight.to(self.dtype), self.bias)
            for step in steps:
                logits = take(step, logits)
        return logits

    def cross_entropy(self, steps: tuple[Step, ...], target: Tensor, options: dict[str, Any]) -> Tensor:
        """torch's, of `logits(steps)`. Those are `outer * tanh(inner * logits)`, or `inner * logits`."""
        x, weight, bias = self.x, self.weight, self.bias
        inner, factor = None, 1.0
        for step in steps:
            if step[0] == "mul":
                factor = factor * step[1]
            elif step[0] == "div":
                factor = factor / step[1]
            elif step[0] == "tanh":
                inner, factor = factor, 1.0
            elif step[0] == "view":
                x = x.reshape(*step[1][:-1], x.shape[-1])
            elif step[0] == "narrow" and step[1] < x.ndim - 1:
                x = take(step, x)
            elif step[0] == "narrow":
                weight = weight.narrow(0, step[2], step[3])
                bias = None if bias is None else bias.narrow(0, step[2], step[3])
        scale, cap = (factor, 0.0) if inner is None else (inner * factor, factor)
        with torch.autocast(x.device.type, enabled=False):
            loss = linear_cross_entropy(
                x, weight.to(self.dtype), target, bias, logit_scale=scale, softcap=cap, **options
            )
        if options["reduction"] == "none":
            return loss
        # torch's mean of no tokens is NaN. Their gradient is 0 even if the sum is then divided by 0.
        has_tokens = (target != options["ignore_index"]).any()
        return torch.where(has_tokens, loss, math.nan if options["reduction"] == "mean" else 0.0)


def take(step: Step, t: Tensor) -> Tensor:
    result: Tensor = getattr(t, step[0])(*step[1:])
    return result


class Plan:
    """The logits after some steps."""

    def __init__(
        self,
        projection: Projection,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        steps: tuple[Step, ...] = (),
        is_dense: bool = True,
        base: "Plan | None" = None,
    ) -> None:
        self.projection, self.shape, self.dtype = projection, shape, dtype
        self.steps, self.is_dense = steps, is_dense
        self.base = base  # of which these are a view, by the last step
        self.computed: Tensor | None = None

    def logits(self) -> Tensor:
        """Only a view starts from earlier logits, since those may have been edited in place."""
        if self.computed is None:
            if self.base is None:
                self.computed = self.projection.logits(self.steps)
            else:
                self.computed = take(self.steps[-1], self.base.logits())
            self.projection.is_read = True
        return self.computed

    def _copied(self, step: Step, dtype: torch.dtype | None = None) -> "Plan":
        return Plan(self.projection, self.shape, dtype or self.dtype, (*self.steps, step))

    def _viewed(self, step: Step, shape: tuple[int, ...], is_dense: bool) -> "Plan":
        return Plan(self.projection, shape, self.dtype, (*self.steps, step), is_dense, self)

    def can_fuse(self) -> bool:
        projection = self.projection
        is_private = projection.is_open and not projection.is_read and not projection.observers
        return is_private and torch.is_grad_enabled() == projection.has_grad

    def after(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Plan | None":
        """The plan of `func(logits, *args, **kwargs)`, or None if that call needs the logits."""
        if self.projection.is_read:
            return None
        # Wrappers of the forward do these two to every output: accelerate's and FSDP's cast, DDP's clone.
        if func is Tensor.float and not kwargs:
            return self._cast(torch.float32)
        if func is Tensor.to and len(args) + len(kwargs) == 1:
            dtype = args[0] if args else kwargs.get("dtype")
            return self._cast(dtype) if isinstance(dtype, torch.dtype) else None
        if func is Tensor.clone and not kwargs and self.projection.has_grad and not torch.is_grad_enabled():
            return None if self.projection.is_open else self._copied(("clone",))
        return self._after_the_head(func, args) if self.can_fuse() and not kwargs else None

    def _cast(self, dtype: torch.dtype) -> "Plan | None":
        if dtype == self.dtype:
            return self
        is_exact = dtype in (torch.float32, self.projection.dtype)
        if not is_exact or (self.projection.is_open and not self.can_fuse()):
            return None
        return self._copied(("to", dtype), dtype)

    def _after_the_head(self, func: Callable[..., Any], args: tuple[Any, ...]) -> "Plan | None":
        if func in (Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul):
            return self._scaled("mul", args)
        if func in (Tensor.div, Tensor.__truediv__, torch.div):
            return self._scaled("div", args)
        if func in (Tensor.tanh, torch.tanh) and not any(step[0] == "tanh" for step in self.steps):
            return self._copied(("tanh",))
        if func is Tensor.contiguous:
            return self if self.is_dense else self._copied(("clone",))
        if func in (Tensor.view, Tensor.reshape):
            return self._as_matrix(args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args)
        return self._sliced(args[0]) if func is Tensor.__getitem__ else None

    def _scaled(self, name: str, args: tuple[Any, ...]) -> "Plan | None":
        if len(args) == 1 and isinstance(args[0], int | float) and 1e-6 <= args[0] <= 1e6:
            return self._copied((name, args[0]))
        return None

    def _as_matrix(self, sizes: Any) -> "Plan | None":
        rows, classes = math.prod(self.shape[:-1]), self.shape[-1]
        if len(sizes) != 2 or not all(isinstance(size, int) for size in sizes) or not self.is_dense:
            return None
        if ((sizes[0] == -1 or sizes[0] == rows) and sizes[1] == classes) or tuple(sizes) == (rows, -1):
            return self._viewed(("view", (rows, classes)), (rows, classes), True)
        return None

    def _sliced(self, index: Any) -> "Plan | None":
        """By one range, of tokens or of classes."""
        index = index if isinstance(index, tuple) else (index,)
        missing = len(self.shape) - len(index)
        if index and index[0] is Ellipsis and missing >= -1:
            index = (slice(None),) * (missing + 1) + index[1:]
        if len(index) > len(self.shape) or not all(isinstance(part, slice) for part in index):
            return None
        bounds = [(part.start, part.stop, part.step) for part in index]
        cuts = [dim for dim, given in enumerate(bounds) if not all(bound is None for bound in given)]
        if len(cuts) != 1:
            return None
        dim, size = cuts[0], self.shape[cuts[0]]
        start, stop, stride = bounds[dim]
        if stride is not None or not all(bound is None or isinstance(bound, int) for bound in (start, stop)):
            return None
        start, stop = _place(start, 0, size), _place(stop, size, size)
        if not 0 <= start < stop <= size:
            return None
        shape = (*self.shape[:dim], stop - start, *self.shape[dim + 1 :])
        is_dense = self.is_dense and (stop - start == size or math.prod(self.shape[:dim]) == 1)
        return self._viewed(("narrow", dim, start, stop - start), shape, is_dense)


def _place(bound: int | None, default: int, size: int) -> int:
    return default if bound is None else bound + size if bound < 0 else bound


def loss_arguments(
    plan: Plan,
    target: object,
    weight: object = None,
    size_average: object = None,
    ignore_index: int = -100,
    reduce: object = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **unknown: object,
) -> tuple[Tensor, dict[str, Any]] | None:
    """Takes those of torch's `cross_entropy`. Returns the target and the options, if it can be fused."""
    if unknown or weight is not None or size_average is not None or reduce is not None:
        return None
    if not (
        plan.can_fuse() and len(plan.shape) == 2 and isinstance(target, Tensor) and type(target) is Tensor
    ):
        return None
    if (
        target.dtype != torch.int64
        or target.shape != plan.shape[:1]
        or target.device != plan.projection.x.device
    ):
        return None
    if reduction not in ("mean", "sum", "none"):
        return None
    return target, {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}


def loss_dtype(plan: Plan) -> torch.dtype:
    return plan.dtype if autocast_dtype(plan.projection.x) is None else torch.float32
