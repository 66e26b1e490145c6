"""Switches a model's attention to ours, if its layers ask for nothing more than ours does.

A layer's code shows which keywords it passes to the attention interface. Its eager function defines what
they mean, and is run beside ours.
"""

import ast
import functools
import inspect
import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from transformers import AttentionInterface, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .._accelerate.probing import Facts, Twin, Verdicts, agree, probing, randn, running
from .._accelerate.report import Report, Unrecognised
from .._accelerate.rewriting import syntax_of
from ._attention import UNRELATED_KEYWORDS, attention
from ._configs import ATTENTION, NAME, family, implementation_of, switch

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_KNOWN = UNRELATED_KEYWORDS | set(inspect.signature(attention).parameters)
_STOCK = re.compile(r"sdpa|flex_attention|flash_attention_\d")
_MOST_FEATURES = 512


class _Probed:
    """Marks a layer whose eager attention reads no keyword that ours lacks. A copy registers ours too."""

    def __init__(self) -> None:
        from . import register

        if NAME not in AttentionInterface():
            register()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Probed, ()


@functools.cache
def _callers_in(kind: type) -> list[Any]:
    """The methods that use the interface."""
    bases = [base for base in reversed(kind.__mro__) if base not in PreTrainedModel.__mro__]
    members = {name: member for base in bases for name, member in vars(base).items()}
    functions = [inspect.unwrap(member) for member in members.values() if inspect.isfunction(member)]
    return [function for function in functions if _INTERFACE in function.__code__.co_names]


def _strings_in(tree: ast.AST) -> set[str]:
    return {n.value for n in ast.walk(tree) if isinstance(n, ast.Constant) and isinstance(n.value, str)}


def _makes_masks(method: Any) -> bool:
    """Whether its file has transformers make them, in the implementation's form."""
    return any(re.fullmatch(r"create_\w+_mask", name) for name in method.__globals__)


def _calls_in(method: Any) -> Iterator[tuple[Any, dict[str, ast.expr]]]:
    """The eager function and the keywords of each call."""
    tree = syntax_of(method)
    if "sdpa" in _strings_in(tree):
        raise Unrecognised("its code takes another route for sdpa than for other implementations")
    if re.search(r"isinstance\(\w*mask,", ast.unparse(tree)):
        raise Unrecognised("its code asks whether its mask is a tensor, and ours is none")
    if re.search(r"attention_mask\.logical_not\(|~attention_mask\b", ast.unparse(tree)) and _makes_masks(
        method
    ):
        raise Unrecognised("its code takes its mask for a boolean one, and ours is additive")
    eager = {}
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if ast.unparse(value).startswith(_INTERFACE):
                    default = ast.unparse(value.args[-1]) if isinstance(value, ast.Call) else ""
                    scope = method.__globals__
                    eager[name] = scope.get(default) or scope.get("eager_attention_forward")
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in eager:
            if eager[node.func.id] is None:
                raise Unrecognised("it has no eager attention to compare with")
            yield (
                eager[node.func.id],
                {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg},
            )


def _read_by(eager: Any) -> set[str]:
    """The keywords that it names, also as keys of its `**kwargs`."""
    tree = syntax_of(eager)
    names = {argument.arg for argument in (*tree.args.args[5:], *tree.args.kwonlyargs)}
    rest = tree.args.kwarg
    for node in ast.walk(tree) if rest else ():
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner)), [ast.Constant(str(key)), *_]) | ast.Subscript(
                ast.Name(owner), ast.Constant(str(key))
            ) if rest and owner == rest.arg:
                names.add(key)
    return names


def _compare(layer: Any, eager: Any, keywords: dict[str, ast.expr]) -> None:
    options: dict[str, Any] = {"dropout": 0.0}
    for name in keywords.keys() & {"scaling", "softcap", "s_aux"}:
        source = ast.unparse(keywords[name])
        if re.fullmatch(r"self(\.\w+)+", source):
            options[name] = operator.attrgetter(source.removeprefix("self."))(layer)
        elif source != "None":
            options[name] = randn(2) if name == "s_aux" else 0.7
    groups, sinks = getattr(layer, "num_key_value_groups", 1), options.get("s_aux")
    heads = len(sinks) if sinks is not None else groups * max(2 // groups, 1)
    dim = getattr(layer, "head_dim", 8)
    # The later queries' scores are large enough to meet a cap.
    q = randn(2, heads, 5, dim) * torch.tensor([0.1, 1.0, 1.0, 3.0, 30.0], dtype=torch.float32)[:, None]
    k, v = randn(2, heads // groups, 7, dim), randn(2, heads // groups, 7, dim)
    mask = randn(2, 1, 5, 7).masked_fill(torch.ones(5, 7).triu(3).bool(), torch.finfo(torch.float32).min)
    if "position_bias" in keywords:
        options["position_bias"] = randn(1, heads, 5, 7)
    theirs = eager(layer, q, k, v, mask, **options)[0]
    if not agree(
        attention(UNRELATED_KEYWORDS, layer, q, k, v, mask, **options)[0].flatten(1), theirs.flatten(1)
    ):
        raise Unrecognised("its eager attention gives other results than ours")


def _recognise(module: Module) -> tuple[None, Facts]:
    calls = [call for method in _callers_in(type(module)) for call in _calls_in(method)]  # type: ignore[arg-type]
    if not calls:
        raise Unrecognised("its call of the attention interface cannot be found")
    for name, size in vars(module).items():
        if re.search("head_(dim|size)$", name) and isinstance(size, int) and size > _MOST_FEATURES:
            raise Unrecognised(f"its {name} is {size}, and at most {_MOST_FEATURES} is supported")
    for eager, keywords in calls:
        if unknown := (keywords.keys() | _read_by(eager)) - _KNOWN:
            raise Unrecognised(f"its attention also takes {', '.join(sorted(unknown))}")
    heavy = [name for name, child in module.named_children() if any(True for _ in child.parameters())]
    with probing(), running("a test input"):
        layer = Twin(module, dict.fromkeys(heavy)).module.eval()
        for eager, keywords in calls:
            _compare(layer, eager, keywords)
    return None, ()


def fuse_attention(model: Module, report: Report) -> None:
    recognised = Verdicts(_recognise)
    models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    governed = {id(config) for each in models for config in family(each.config)}

    def check(module: Module) -> None:
        current = implementation_of(module, ATTENTION)
        source = getattr(ALL_ATTENTION_FUNCTIONS.get(current), "__module__", "")
        if not (
            current in ("eager", NAME) or (_STOCK.fullmatch(current) and source.startswith("transformers."))
        ):
            raise Unrecognised(f"its implementation, {current!r}, is not one of transformers' own")
        if current != NAME and id(module.config) not in governed:
            raise Unrecognised("the model that makes its mask is not within the one that was given")
        if getattr(module.config, "output_attentions", False) and current != NAME:
            raise Unrecognised("its config asks for attention weights")
        for weight in module.parameters():
            if weight.dtype == torch.float64 or weight.device.type not in ("cuda", "cpu", "meta"):
                raise Unrecognised(f"we have no kernels for {weight.dtype} on {weight.device.type}")
        recognised(module)
        vars(module)["turbofan_probed"] = _Probed()

    modules = dict(model.named_modules())
    layers = {name: module for name, module in modules.items() if _callers_in(type(module))}  # type: ignore[arg-type]
    switch(model, layers, check, ATTENTION, "attention", report)
    for name, module in modules.items():
        if type(module).__name__.endswith("Attention"):
            inner = [each for each in module.modules() if each is not module]
            if name not in layers and not any(type(m).__name__.endswith("Attention") for m in inner):
                report.add("attention", name, module, "it does not use transformers' attention interface")
