"""Places an operator's inputs and results on a mesh, given which of their dimensions belong together.

Dimensions are labelled as in einsum. Along each mesh dimension, the work is cut at the first labelled
dimension that an input is sharded on, or not at all. Inputs with that label are sharded and the others
replicated. A result without it is a sum over it, such as a weight's gradient, and so is Partial.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from .._compat.torch import NO_MODES, schema_arguments

Arguments = dict[str, Any]  # by their names in the schema
Placements = tuple[Placement, ...]
Labels = tuple[str | None, ...]  # one for each dimension; None where every rank needs all of it
Cut = set[str]  # the labels that one mesh dimension divides
Parts = Mapping[str, int]  # how many parts the earlier mesh dimensions have made of each label


class Layout(NamedTuple):
    """Of a whole tensor. A plain one has no placements."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    placements: Placements


class Plan(NamedTuple):
    inputs: dict[str, Placements]
    results: list[Layout | None]


def cut_alone(label: str, ranks: int, parts: Parts) -> Cut:
    return {label}


class Work(NamedTuple):
    """A computation that can be divided along its labels. A dual norm has two."""

    inputs: dict[str, Labels]  # the earlier ones choose the cuts
    results: Sequence[Labels]
    cut_at: Callable[[str, int, Parts], Cut] = cut_alone


Rule = Callable[[Arguments], list[Work]]
VECTOR: Labels = (None,)
_without_modes = NO_MODES.get()


def rows(x: Tensor) -> Labels:
    return (*(f"dim {dim}" for dim in range(x.dim() - 1)), None)


def broadcast(tensor: Tensor | None, labels: Labels) -> Labels:
    if tensor is None:
        return ()
    aligned = zip(tensor.shape, labels[len(labels) - tensor.dim() :], strict=True)
    return tuple(None if size == 1 else label for size, label in aligned)


def over_rows(arguments: Arguments, like_x: str, vectors: str = "", results: str = "") -> Work:
    """The strings list names. Each of `results` is "x" or "vector"."""
    names = like_x.split()
    x = rows(arguments[names[0]])
    inputs = dict.fromkeys(names, x) | dict.fromkeys(vectors.split(), VECTOR)
    return Work(inputs, [x if kind == "x" else VECTOR for kind in results.split()])


def sharded_label(placement: Placement, labels: Labels) -> str | None:
    # Not a subclass of Shard, which would deal rows out in another way.
    return labels[placement.dim] if type(placement) is Shard else None


def choose_cuts(
    work: Work, given: Mapping[str, Placements], targets: list[str], mesh: DeviceMesh
) -> list[Cut]:
    """Tensors that are written in place cannot move, so they alone choose if there are any."""
    choosers = [name for name in work.inputs if name in (targets or given)]
    chosen: list[Cut] = []
    parts: dict[str, int] = defaultdict(lambda: 1)
    for mesh_dim, ranks in enumerate(mesh.shape):
        labels = (sharded_label(given[name][mesh_dim], work.inputs[name]) for name in choosers)
        cuts = (work.cut_at(label, ranks, parts) for label in labels if label)
        chosen.append(next(filter(None, cuts), set()))
        for label in chosen[-1]:
            parts[label] *= ranks
    return chosen


def place(labels: Labels, cuts: list[Cut], if_absent: Placement) -> Placements:
    def along(cut: Cut) -> Placement:
        return next((Shard(dim) for dim, label in enumerate(labels) if label in cut), if_absent)

    return tuple(along(cut) if cut else Replicate() for cut in cuts)


def as_list(results: Any) -> list[Tensor | None]:
    return [] if results is None else [results] if isinstance(results, Tensor) else list(results)


def on_meta(value: Any) -> Any:
    if not isinstance(value, Layout):
        return value
    return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device="meta")


def make_plan(op: Any, rule: Rule, mesh: DeviceMesh, described: tuple[tuple[str, Any], ...]) -> Plan:
    """`described` has the named arguments, with a Layout in place of each tensor."""
    # Bad arguments raise here: with their whole shapes, alike on all ranks, and before any traffic.
    with _without_modes():
        arguments = {name: on_meta(value) for name, value in described}
        wholes = as_list(op(**arguments))

    given = {name: t.placements for name, t in described if isinstance(t, Layout) and t.placements}
    targets = [argument.name for argument in schema_arguments(op) if argument.is_write]
    inputs: dict[str, Placements] = {}
    placed: list[Placements] = []
    for work in rule(arguments):
        cuts = choose_cuts(work, given, targets, mesh)
        inputs |= {name: place(labels, cuts, Replicate()) for name, labels in work.inputs.items()}
        placed += [place(labels, cuts, Partial()) for labels in work.results]
    for name in targets:
        if given[name] != inputs[name]:
            raise ValueError(
                f"{name} has the placements {given[name]}; it is written in place, so it must have "
                f"{inputs[name]}. Redistribute it, or use the form that returns its result"
            )
    results = [
        None if whole is None else Layout(whole.shape, whole.stride(), whole.dtype, placements)
        for whole, placements in zip(wholes, placed, strict=True)
    ]
    return Plan(inputs, results)
