"""One linear layer of all of a rank's experts, and the parameters that its stacked ones stand for.

Whatever is stored has a parameter for each expert, with the names and in the order of Megatron's
`SequentialMLP` or of Transformer Engine's grouped layers. `unstacked` gives that order.
"""

import re
import weakref
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

import torch
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn import Module, Parameter

from ..ops._experts.stacks import Precision, Stack, run_grouped
from ..ops._linear.chain import under_autocast
from ._kept_weights import KeepsWeight
from ._main_grad import main_grad_handle
from ._plain import know
from ._scattered import sharded_stack

_layers: "weakref.WeakSet[StackedLinear]" = weakref.WeakSet()


def precision_of(layer: Any) -> Precision:
    if not hasattr(layer, "recipe"):
        return Precision()
    return Precision(layer.recipe, layer.format, layer.quantized_wgrad)


def _stacked(parameters: list[Any]) -> Parameter:
    """With the marks that Megatron reads. A bias stays a vector, as rules for weight decay and rates ask."""
    first = parameters[0]
    stack: Any = Parameter(join_stack([parameter.detach() for parameter in parameters]))
    vars(stack).update(vars(first))
    if first.dim() > 1:
        stack.partition_dim += 1
    elif hasattr(first, "partition_stride"):
        stack.partition_stride *= len(parameters)
    return stack  # type: ignore[no-any-return]


class StackedLinear(KeepsWeight):
    """The layer `name` of each of `experts`, which stay as the pattern of what is stored."""

    weight: Parameter

    def __init__(self, experts: SequentialMLP, name: str, engines_names: bool) -> None:
        super().__init__()
        layers = [getattr(expert, name) for expert in experts.local_experts]
        first = layers[0]
        self.name, self.count, self.engines_names = name, len(layers), engines_names
        self.config, self.precision = first.config, precision_of(first)
        self.gradient_accumulation_fusion: bool = first.gradient_accumulation_fusion
        self.weight = _stacked([layer.weight for layer in layers])
        self.bias = None if first.bias is None else _stacked([layer.bias for layer in layers])
        vars(self)["pattern"] = experts  # which is no submodule
        _layers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy is a stack too."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _layers.add(self)

    def as_stack(self) -> Stack:
        weight, bias = under_autocast(self.weight, self.bias)
        return Stack(
            weight,
            None if bias is None else bias.view(self.count, -1),
            main_grad_handle(self.weight) if self.gradient_accumulation_fusion else None,
            None if self.precision.recipe is None else self._keeper_of(self.weight),
        )

    def forward(self, rows: Tensor, tokens_per_expert: Tensor) -> tuple[Tensor, None]:
        """With the bias added."""
        return run_grouped(under_autocast(rows)[0], tokens_per_expert, self.as_stack(), self.precision), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Optimizers find a parameter's entry by its identity, so each stack has one entry."""
        outer = prefix.removesuffix(f"{self.name}.")
        entries = vars(self)["pattern"].sharded_state_dict(outer, sharded_offsets, metadata)
        state = {name: entry for name, entry in entries.items() if name.split(".")[-2] == self.name}
        for kind, stack in self.named_parameters(recurse=False):
            own = [state.pop(f"{outer}local_experts.{e}.{self.name}.{kind}") for e in range(self.count)]
            state[prefix + kind] = sharded_stack(stack, own, f"{outer}experts.", f"{self.name}.{kind}")
        return state

    def extra_repr(self) -> str:
        return (
            f"weight={list(self.weight.shape)}, bias={self.bias is not None}, recipe={self.precision.recipe}"
        )


know(StackedLinear, "as_stack")


class Piece(NamedTuple):
    """One expert's part of a stack, or with no `layer` the whole of an ordinary parameter."""

    parameter: Tensor
    layer: StackedLinear | None = None
    expert: int = 0

    @property
    def size(self) -> int:
        return self.parameter.numel() // (self.layer.count if self.layer else 1)

    def name(self, of_parameter: str) -> str:
        if self.layer is None:
            return of_parameter
        if self.layer.engines_names:
            return f"{of_parameter}{self.expert}"
        return re.sub(r"[^.]+\.[^.]+$", rf"local_experts.{self.expert}.\g<0>", of_parameter)


def unstacked(parameters: Iterable[Tensor]) -> list[Piece]:
    """Of parameters in the model's order. Each expert's follow each other: in a layer, or in both layers."""
    layer_of: dict[Tensor, Any] = {stack: layer for layer in _layers for stack in layer.parameters(False)}

    def scope_of(parameter: Tensor) -> object:
        layer = layer_of.get(parameter)
        return layer if layer is None or layer.engines_names else layer.pattern

    pieces: list[Piece] = []
    for scope, run in groupby(parameters, scope_of):
        if scope is None:
            pieces += map(Piece, run)
            continue
        stacks = list(run)
        count = layer_of[stacks[0]].count
        pieces += [Piece(stack, layer_of[stack], expert) for expert in range(count) for stack in stacks]
    return pieces


def stored_parameters(module: Module, prefix: str = "") -> dict[str, Piece]:
    """`named_parameters`, as it would be without stacks."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters(prefix)}
    return {piece.name(names[piece.parameter]): piece for piece in unstacked(names)}


def with_stacks(model: Module, state: dict[str, Any]) -> dict[str, Any]:
    """A copy of a state dict, with each stack of which it has all parts. Names lose their wrappers'."""

    def bare(name: str) -> str:
        return re.sub(r"^(module\.)*", "", name)

    state = {bare(name): value for name, value in state.items()}
    parts: dict[Tensor, list[Any]] = defaultdict(list)
    for name, piece in stored_parameters(model).items():
        if piece.layer:
            parts[piece.parameter].append(state.get(bare(name)))
    return state | {
        bare(name): join_stack(parts[stack])
        for name, stack in _stacks_in(model, "").items()
        if all(part is not None for part in parts[stack])
    }


def split_stack(stack: Tensor, count: int) -> list[Tensor]:
    """Each expert's view of a stack, or of a moment of one."""
    by_expert = _viewed(stack, (count, -1) if stack.dim() == 1 else stack.shape, sharded_along=1)
    return [by_expert[expert] for expert in range(count)]


def join_stack(parts: list[Tensor]) -> Tensor:
    """A stack of one expert may be given for its part."""
    by_expert = torch.stack(parts)
    return _viewed(by_expert, (-1, *by_expert.shape[-2:]) if by_expert.dim() > 2 else (-1,), sharded_along=0)


def _viewed(t: Tensor, shape: tuple[int, ...], sharded_along: int) -> Tensor:
    """FSDP2 shards a stack by experts, and an expert's own parameter by rows."""
    if not isinstance(t, DTensor):
        return t.view(shape)
    placements = [Shard(sharded_along) if place.is_shard() else place for place in t.placements]
    whole: Any = t.redistribute(placements=[Replicate()] * len(placements)).view(shape)
    return whole.redistribute(placements=placements)  # type: ignore[no-any-return]


# ---- Hooks of the state dict of the module that holds the two layers


def save_each_expert(experts: Module, state: dict[str, Any], prefix: str, _: object) -> None:
    parts = {
        stack: split_stack(state.pop(name), experts.num_local_experts)  # type: ignore[arg-type]
        for name, stack in _stacks_in(experts, prefix).items()
        if name in state
    }
    for name, piece in stored_parameters(experts, prefix[:-1]).items():
        if piece.parameter in parts:
            state[name] = parts[piece.parameter][piece.expert]
            extra_state = f"{name.rpartition('.')[0]}._extra_state"
            state[extra_state] = state.pop(extra_state, None)  # which follows its layer's parameters


def load_each_expert(
    experts: Module, state: dict[str, Any], prefix: str, _: object, __: bool, missing: list[str], *___: object
) -> None:
    """A distributed checkpoint gives the stacks themselves."""
    for name in [name for name in state if re.search(r"linear_fc[12]\._extra_state$", name)]:
        if name.startswith(prefix):
            del state[name]
    stored = stored_parameters(experts, prefix[:-1])
    for name, stack in _stacks_in(experts, prefix).items():
        if name in state:
            continue
        names = [own for own, piece in stored.items() if piece.parameter is stack]
        given = [state[own] for own in names if own in state]
        if len(given) < len(names):
            missing += [own for own in names if own not in state]
            present = split_stack(stack.detach().to(given[0] if given else stack), len(names))
            state |= {own: state.get(own, part) for own, part in zip(names, present, strict=True)}
        state[name] = join_stack([state.pop(own).detach() for own in names])


def _stacks_in(experts: Module, prefix: str) -> dict[str, Tensor]:
    layers = [
        pair for pair in experts.named_modules(prefix=prefix[:-1]) if isinstance(pair[1], StackedLinear)
    ]
    return {name: stack for path, layer in layers for name, stack in layer.named_parameters(path, False)}
