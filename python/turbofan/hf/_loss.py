"""The part of `accelerate` that fuses a language model's head with its loss.

In a forward that has labels, the head returns lazy logits. The rest is the model's own code.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module
from transformers import GenerationMixin, PreTrainedModel

from .._accelerate.mixing import Mixin, check_forward, mix_in
from .._accelerate.plain import autocast_dtype, is_ordinary, is_unobserved
from .._accelerate.report import Report, Unrecognised
from .._compat.torch import CLASS_NAME
from .._compat.torch_subclass import AS_PLAIN_TENSORS, COMPILATION, FSDP_MARK, WRAPPER
from .._tracing import can_wait_for, is_exporting
from ._logit_plan import Projection
from ._logits import defer

_FSDP_MARK = FSDP_MARK.names[0]


class _Head(Mixin):
    weight: Tensor
    bias: Tensor | None
    _projections: list[Projection] | None  # a list during a forward that has labels

    def forward(self, input: Tensor) -> Any:
        if self._projections is None or not _can_defer(input, self.weight, self.bias):
            return super().forward(input)
        # FSDP, ZeRO-3 and offloading free the weight once the head or the model has returned.
        may_lose_weight = not is_unobserved(self) or getattr(self, _FSDP_MARK, False)
        projection = Projection(input, self.weight, self.bias, may_lose_weight)
        self._projections.append(projection)
        return defer(projection)


def _can_defer(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    operands = (x, weight) if bias is None else (x, weight, bias)
    if not all(is_ordinary(t) and t.device == x.device for t in operands):
        return False
    if autocast_dtype(x) is None and any(t.dtype != x.dtype for t in operands):
        return False
    if x.ndim < 2 or x.shape[-1] != weight.shape[1] or x.numel() == 0 or x.is_meta:
        return False
    if torch.compiler.is_compiling():
        return not is_exporting()
    # A replay of a trace or of a CUDA graph would not run this code, and torch.func wraps its tensors.
    return can_wait_for(x) and all(torch.func.debug_unwrap(t) is t for t in operands)


def _layers_of(head: Module | None) -> list[Module]:
    """The head itself, or the copies of it in a wrapper such as PEFT's `modules_to_save`."""
    if head is None:
        return []
    layers = [layer for layer in head.modules() if isinstance(layer, _Head) or type(layer) is Linear]
    return [layer for layer in layers if layer.weight.shape == layers[0].weight.shape]


def _adopt(head: Module | None) -> None:
    for layer in _layers_of(head):
        if not isinstance(layer, _Head):
            mix_in(layer, _Head, _projections=None)


class _Model(Mixin):
    @classmethod
    def _members_for(cls, original: type[Module]) -> dict[str, object]:
        parameters = inspect.signature(original.forward).parameters
        positional = [name for name, given in parameters.items() if given.kind != given.KEYWORD_ONLY]
        place = positional.index("labels") - 1 if "labels" in positional else len(positional)

        # Trainer and generate read the signature. PEFT calls this directly, past any hook.
        @functools.wraps(original.forward)
        def forward(self: _Model, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("labels", args[place] if place < len(args) else None) is None:
                return original.forward(self, *args, **kwargs)
            heads = self._idle_heads()
            projections: list[Projection] = []
            for head in heads:
                head._projections = projections
            try:
                return original.forward(self, *args, **kwargs)
            finally:
                for head in heads:
                    head._projections = None
                for projection in projections:
                    projection.close()

        return {"forward": forward}

    def _head(self) -> Module | None:
        head: Module | None = self.get_output_embeddings()  # type: ignore[operator]
        return head

    def _follow_head(self) -> None:
        """It may have been replaced since `accelerate`."""
        try:
            _adopt(self._head())
        except Unrecognised:
            return

    def _idle_heads(self) -> list[_Head]:
        """A model within a model may share its head."""
        if not torch.compiler.is_compiling():
            self._follow_head()
        layers = _layers_of(self._head())
        return [layer for layer in layers if isinstance(layer, _Head) and layer._projections is None]

    def set_output_embeddings(self, *args: Any, **kwargs: Any) -> None:
        super().set_output_embeddings(*args, **kwargs)  # type: ignore[misc]
        self._follow_head()

    @CLASS_NAME.override
    def _printed_name(self) -> str:
        """Trainer's label smoothing shifts the labels only for the names that it knows."""
        return type(self).__name__


def fuse_loss(model: Module, report: Report) -> None:
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and isinstance(module, GenerationMixin):
            with report.attempt("loss", name, module):
                _fuse(module)


def _fuse(model: PreTrainedModel) -> None:
    for row in (WRAPPER, AS_PLAIN_TENSORS, COMPILATION, FSDP_MARK):
        if row.missing:
            raise Unrecognised(str(row))
    if "labels" not in inspect.signature(type(model).forward).parameters:
        raise Unrecognised("its forward takes no labels")
    head = model.get_output_embeddings()
    if head is None:
        raise Unrecognised("it has no output embeddings")
    if not (layers := _layers_of(head)):
        raise Unrecognised(f"its head is a {type(head).__name__}, not a torch.nn.Linear")
    if {*head.parameters()} != {parameter for layer in layers for parameter in layer.parameters()}:
        raise Unrecognised("its head has more than a linear layer, such as an adapter")
    if not isinstance(model, _Model):
        check_forward(model)
    _adopt(head)
    if not isinstance(model, _Model):
        mix_in(model, _Model)
