"""One linear layer of all of a rank's experts, and the parameters that its stacked ones stand for.

Whatever is stored has a parameter for each expert, with the names and in the order of Megatron's
`SequentialMLP` or of Transformer Engine's grouped layers. `unstacked` gives that order.
"""

import functools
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
from ._extra_state import packed
from ._kept_weights import KeepsWeight
from ._looped import StoredAsGrouped, grouped_name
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
        self.engine_quantizes = getattr(first, "engine_quantizes", None)
        self.weight = _stacked([layer.weight for layer in layers])
        self.bias = None if first.bias is None else _stacked([layer.bias for layer in layers])
        vars(self)["pattern"] = experts  # which is no submodule
        _layers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy is a stack too."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _layers.add(self)

    def is_single(self, stack: Tensor) -> bool:
        """Whether Transformer Engine too would have one parameter for all experts."""
        kind = "weight" if stack is self.weight else "bias"
        return self.engines_names and getattr(self.config, f"moe_single_grouped_{kind}", False)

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
    """One expert's part of a stack, or with no `expert` a whole parameter. Only a stack has a `layer`."""

    parameter: Tensor
    layer: StackedLinear | None = None
    expert: int | None = None

    @property
    def is_part(self) -> bool:
        return self.expert is not None

    @property
    def size(self) -> int:
        return self.parameter.numel() // (self.layer.count if self.layer and self.is_part else 1)

    @property
    def start(self) -> int:
        return (self.expert or 0) * self.size

    def name(self, of_parameter: str) -> str:
        if self.layer is None or not self.is_part:
            return of_parameter
        if self.layer.engines_names:
            return f"{of_parameter}{self.expert}"
        return re.sub(r"[^.]+\.[^.]+$", rf"local_experts.{self.expert}.\g<0>", of_parameter)


def unstacked(parameters: Iterable[Tensor], by_expert: bool = False) -> list[Piece]:
    """Of parameters in the model's order. Each expert's follow each other: in a layer, or in both layers.

    Single stacks come after those, and whole, unless `by_expert` is set.
    """
    layer_of: dict[Tensor, Any] = {stack: layer for layer in _layers for stack in layer.parameters(False)}

    def scope_of(parameter: Tensor) -> object:
        layer = layer_of.get(parameter)
        return layer if layer is None or layer.engines_names else layer.pattern

    pieces: list[Piece] = []
    for scope, run in groupby(parameters, scope_of):
        if scope is None:
            pieces += map(Piece, run)
            continue
        stacks = {stack: not by_expert and layer_of[stack].is_single(stack) for stack in run}
        experts, cut = range(layer_of[next(iter(stacks))].count), [s for s in stacks if not stacks[s]]
        pieces += [Piece(stack, layer_of[stack], expert) for expert in experts for stack in cut]
        pieces += [Piece(stack, layer_of[stack]) for stack, is_single in stacks.items() if is_single]
    return pieces


def stored_parameters(module: Module, prefix: str = "", by_expert: bool = False) -> dict[str, Piece]:
    """`named_parameters`, as it would be in the spec whose names the model has."""
    grouped = {
        own for each in module.modules() if isinstance(each, StoredAsGrouped) for own in each.parameters()
    }
    names: dict[Tensor, str] = {
        own: grouped_name(name) if own in grouped else name for name, own in module.named_parameters(prefix)
    }
    return {piece.name(names[piece.parameter]): piece for piece in unstacked(names, by_expert)}


def under_own_names(model: Module, state: dict[str, Any]) -> dict[str, Any]:
    """A copy of a state dict, with each parameter of which it has all parts. Names lose their wrappers'."""

    def bare(name: str) -> str:
        return re.sub(r"^(module\.)*", "", name)

    state = {bare(name): value for name, value in state.items()}
    parts: dict[Tensor, list[Any]] = defaultdict(list)
    for name, piece in stored_parameters(model, by_expert=True).items():
        parts[piece.parameter].append(state.get(bare(name)))
    stacks = stacks_in(model, "")
    state |= {own: _as_stack(state[own], t) for name, t in stacks.items() if (own := bare(name)) in state}
    return state | {
        bare(name): join_stack(parts[own]) if name in stacks else parts[own][0]
        for name, own in model.named_parameters()
        if all(part is not None for part in parts[own])
    }


def _as_stack(single: Tensor, stack: Tensor) -> Tensor:
    """A single bias is stored with a row for each expert."""
    return single.flatten() if single.dim() > stack.dim() else single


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
    count: int = experts.num_local_experts  # type: ignore[assignment]
    stacks = {stack: state.pop(name) for name, stack in stacks_in(experts, prefix).items() if name in state}
    parts = functools.cache(lambda stack: split_stack(stacks[stack], count))
    for name, (stack, layer, expert) in stored_parameters(experts, prefix[:-1]).items():
        if layer and stack in stacks:
            whole = stacks[stack]
            state[name] = (
                whole.view(count, *whole.shape[1:] or [-1]) if expert is None else parts(stack)[expert]
            )
            extra_state = f"{name.rpartition('.')[0]}._extra_state"
            state.pop(extra_state, None)  # It follows its layer's parameters.
            state[extra_state] = packed(None) if layer.engines_names else None


def load_each_expert(
    experts: Module, state: dict[str, Any], prefix: str, _: object, __: bool, missing: list[str], *___: object
) -> None:
    """A distributed checkpoint gives the stacks themselves."""
    for name in [name for name in state if re.search(r"linear_fc[12]\._extra_state$", name)]:
        if name.startswith(prefix):
            del state[name]
    stored = stored_parameters(experts, prefix[:-1], by_expert=True)
    for name, stack in stacks_in(experts, prefix).items():
        if name in state:
            state[name] = _as_stack(state[name], stack)
            continue
        names = [own for own, piece in stored.items() if piece.parameter is stack]
        given = [state[own] for own in names if own in state]
        if len(given) < len(names):
            missing += [own for own in names if own not in state]
            present = split_stack(stack.detach().to(given[0] if given else stack), len(names))
            state |= {own: state.get(own, part) for own, part in zip(names, present, strict=True)}
        state[name] = join_stack([state.pop(own).detach() for own in names])


def stacks_in(experts: Module, prefix: str) -> dict[str, Tensor]:
    layers = [
        pair for pair in experts.named_modules(prefix=prefix[:-1]) if isinstance(pair[1], StackedLinear)
    ]
    return {name: stack for path, layer in layers for name, stack in layer.named_parameters(path, False)}
