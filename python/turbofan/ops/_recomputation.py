"""Keeps a compiled backward from repeating what can be done only once.

AOTAutograd takes every operator for a pure function, which the backward may call again in place of saving
its results. With `activation_memory_budget` below 1 it does that even to random draws, and at 0 it heeds no
tag or effect. So this adds to its saved values, just before it cuts the joint graph in two. The cut drops
those that the backward does not use. Graphs with none of our operators are left alone.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from torch import Tag, Tensor
from torch.fx import GraphModule, Node

from .._compat.torch import JOINT_GRAPH, PARTITIONER, is_impure, keep_in_forward, schema_arguments
from ._dispatch import by_name, overload

_is_tangent, _is_tagged_backward, _is_checkpointed, *_IN_PLACE = JOINT_GRAPH.get_all()
_unless_checkpointed: dict[object, bool] = {}


def run_once(name: str, *, unless_checkpointed: bool) -> None:
    """Has the results of a forward's calls saved, or those of the calls outside `torch.utils.checkpoint`."""
    _unless_checkpointed[overload(name)] = unless_checkpointed


def _is_ours(op: object) -> bool:
    return getattr(op, "namespace", None) == "turbofan"


def _operator_of(node: Node) -> object:
    return node.args[0] if node.target in _IN_PLACE else node.target


def _arguments_of(node: Node) -> dict[str, Any]:
    defaults = {argument.name: argument.default_value for argument in schema_arguments(node.target)}
    return defaults | by_name(node.target, node.args, node.kwargs)


def _seed_of(node: Node) -> Any:
    return _arguments_of(node).get("seed") if _is_ours(node.target) else None


def _draws(node: Node) -> bool:
    """torch's attention has the tag even with no dropout."""
    is_tagged = Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_tagged and _arguments_of(node).get("dropout_p") != 0


def _runs_once(node: Node, module: GraphModule, is_checkpointed: bool) -> bool:
    if node.target in _unless_checkpointed:
        return not (is_checkpointed and _unless_checkpointed[node.target])
    if _draws(node):  # a repeated draw of torch's own would spoil our operators' inputs too
        return not is_checkpointed  # there torch replays the generator
    if node.target in _IN_PLACE:  # a second call would read what the first one wrote
        return _is_ours(_operator_of(node))
    # A subgraph, such as a nested compile region, can only be repeated whole.
    attributes = (
        operator.attrgetter(str(n.target))(module) for n in node.all_input_nodes if n.op == "get_attr"
    )
    return any(
        _seed_of(inner) is not None or _runs_once(inner, subgraph, is_checkpointed)
        for subgraph in attributes
        if isinstance(subgraph, GraphModule)
        for inner in subgraph.graph.nodes
    )


def _results_of(node: Node) -> list[Node]:
    results = [node, *(user for user in node.users if user.target is operator.getitem)]
    return [result for result in results if isinstance(result.meta.get("val"), Tensor)]


def _pin_to_forward(joint: GraphModule) -> Iterator[Node]:
    """Yields the values to save."""
    backward: set[Node] = set()
    for node in joint.graph.nodes:
        # All of a nested region's inputs have the backward's tag.
        is_tagged = node.op == "call_function" and _is_tagged_backward(node)
        if is_tagged or _is_tangent(node) or not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
        elif _runs_once(node, joint, _is_checkpointed(node)):
            if is_impure(node, impure_random=False):  # the backward would keep it even if unused
                keep_in_forward(node)
            yield from _results_of(node)
        if (seed := _seed_of(node)) is not None and seed not in backward:
            yield seed


def _saving_first(cut_in_two: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(cut_in_two)
    def wrapper(joint_module: GraphModule, saved_values: list[Node], *args: Any, **kwargs: Any) -> Any:
        graphs = [module.graph for module in joint_module.modules() if isinstance(module, GraphModule)]
        if any(_is_ours(_operator_of(node)) for graph in graphs for node in graph.nodes):
            # Under a budget, selective checkpointing can choose a whole tuple, which cannot be saved.
            chosen = (_results_of(node) if _is_ours(node.target) else [node] for node in saved_values)
            saved_values[:] = dict.fromkeys(chain(*chosen, _pin_to_forward(joint_module)))
        return cut_in_two(joint_module, saved_values, *args, **kwargs)

    return wrapper


PARTITIONER.wrap(_saving_first)
