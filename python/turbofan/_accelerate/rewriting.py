"""Replaces runs of statements in a copy of a module's forward.

A fusion that spans several children needs to know that nothing lies between their calls. No test input can
show that for every setting, but the code does. The rest of the forward stays the model's own, with its
decorators, its globals and its line numbers.
"""

import ast
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, ClassVar, NamedTuple

from torch.nn import Module

from .mixing import Mixin
from .report import Unrecognised

Function = Callable[..., Any]
Bindings = dict[str, Any]

_RESULT = "turbofan_result"


class Rule(NamedTuple):
    """Two pieces of Python with the same effect.

    A name in capitals stands for a variable or an attribute, and different ones for different variables.
    One that starts with ANY stands for an expression. In `after`, `RESULT` is a new variable, and `...` the
    statements that matched.
    """

    before: str
    after: str
    condition: Callable[[Bindings, ast.FunctionDef], bool] = lambda bindings, function: True


class Rewritten(Mixin):
    """Its rules apply in order, each also within what the earlier ones wrote."""

    _rules: ClassVar[tuple[Rule, ...]]

    @classmethod
    def _members_for(cls, original: type[Module]) -> dict[str, object]:
        original, earlier = _unrewritten(original)
        stock = original.forward
        try:
            rewritten, _ = rewrite(stock, earlier + cls._rules)
        except Unrecognised:  # in a pickle's class, which has changed since
            return {}

        @functools.wraps(stock)
        def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
            current = original.forward
            return (rewritten if current is stock else current)(self, *args, **kwargs)

        return {"forward": forward}


def _unrewritten(kind: type[Module]) -> tuple[type[Module], tuple[Rule, ...]]:
    """The class under any `Rewritten` mixins, and their rules."""
    mixin, original, _ = vars(kind).get("_made_of", (Mixin, kind, None))
    if not issubclass(mixin, Rewritten):
        return kind, ()
    original, rules = _unrewritten(original)
    return original, rules + mixin._rules


def stock_class(kind: type[Module]) -> type[Module]:
    return _unrewritten(kind)[0]


@functools.cache
def syntax_of(function: Function) -> ast.FunctionDef:
    """Of the function under any decorators."""
    try:
        lines, first = inspect.getsourcelines(function)
        is_indented = lines[0][0].isspace()
        tree: Any = ast.parse("if True:\n" * is_indented + "".join(lines))
    except (OSError, TypeError, SyntaxError) as error:
        raise Unrecognised(f"its source cannot be read: {error}") from error
    node = tree.body[0].body[0] if is_indented else tree.body[0]
    if not isinstance(node, ast.FunctionDef):
        raise Unrecognised("its forward is no plain function")
    return ast.increment_lineno(node, first - 1 - is_indented)


@functools.cache
def rewrite(function: Function, rules: tuple[Rule, ...]) -> tuple[Function, list[Bindings]]:
    """The new function, and what the names stood for in each match."""
    tree, matches = copy.deepcopy(syntax_of(function)), list[Bindings]()
    for rule in rules:
        matches += _substitute(rule, tree.body, tree)
    if not matches:
        raise Unrecognised("its forward has none of the known forms")
    inner = inspect.unwrap(function)
    old = inner.__code__
    if old not in _codes_in(_compiled("".join(inspect.findsource(inner)[0]), old.co_filename)):
        raise Unrecognised("its source file is not the code that runs")
    # Outside its class, it would have no super() and no mangled names.
    is_mangled = any("__" in name.strip("_") for name in old.co_names)
    if old.co_freevars or is_mangled or old.co_varnames[0] != "self":
        raise Unrecognised("its forward depends on the scope that it was written in")
    tree.decorator_list = []
    module = compile(ast.Module([tree], []), old.co_filename, "exec", dont_inherit=True)
    new = next(code for code in _codes_in(module) if code.co_name == tree.name)
    return _with_innermost(function, new), matches


@functools.lru_cache(4)
def _compiled(source: str, file: str) -> CodeType:
    try:
        return compile(source, file, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise Unrecognised(f"its source cannot be read: {error}") from error


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes_in(constant)


def _with_innermost(function: Any, code: CodeType) -> Function:
    """A copy of the function and of each decorator's wrapper, which finds what it wraps in its closure."""
    if not isinstance(function, FunctionType):
        raise Unrecognised("its forward has a decorator that cannot be copied")
    closure = None
    if (wrapped := getattr(function, "__wrapped__", None)) is not None:
        cells = function.__closure__ or ()
        # A cell compares as its content does, and can be empty.
        holders = [cell != CellType() and cell.cell_contents is wrapped for cell in cells]
        if not any(holders):
            raise Unrecognised("its forward has a decorator that cannot be copied")
        new_cell, code = CellType(_with_innermost(wrapped, code)), function.__code__
        closure = tuple(new_cell if holds else cell for cell, holds in zip(cells, holders, strict=True))
    result = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


@functools.cache
def _parsed(source: str) -> list[ast.stmt]:
    return ast.parse(inspect.cleandoc(source)).body


def _substitute(rule: Rule, block: list[ast.stmt], function: ast.FunctionDef) -> Iterator[Bindings]:
    """Not in loops, where a later line can run earlier."""
    pattern, at = _parsed(rule.before), 0
    while at < len(block):
        old, bindings = block[at : at + len(pattern)], Bindings()
        if _matches(pattern, old, bindings) and rule.condition(bindings, function):
            new = _filled(rule.after, bindings, old)
            if not _is_read_later(
                _assigned(old) - _assigned(_filled(rule.after, bindings, [])), old, function
            ):
                block[at : at + len(old)] = new
                at += len(new)
                yield bindings
                continue
        if isinstance(branch := block[at], ast.If):
            yield from _substitute(rule, branch.body, function)
            yield from _substitute(rule, branch.orelse, function)
        at += 1


def _matches(pattern: Any, node: Any, bindings: Bindings) -> bool:
    if isinstance(pattern, list):
        is_alike = isinstance(node, list) and len(pattern) == len(node)
        return is_alike and all(_matches(p, n, bindings) for p, n in zip(pattern, node, strict=True))
    if isinstance(pattern, ast.Name) and pattern.id.startswith("ANY"):
        return isinstance(node, ast.expr) and ast.dump(bindings.setdefault(pattern.id, node)) == ast.dump(
            node
        )
    if type(pattern) is not type(node):
        return False
    if isinstance(pattern, ast.AST):
        return all(
            _matches(value, getattr(node, field), bindings) for field, value in ast.iter_fields(pattern)
        )
    if isinstance(pattern, str) and pattern.isupper():
        if pattern not in bindings and node in bindings.values():
            return False
        return bool(bindings.setdefault(pattern, node) == node)
    return bool(pattern == node)


def _filled(template: str, bindings: Bindings, old: list[ast.stmt]) -> list[ast.stmt]:
    names = bindings | {"RESULT": _RESULT}

    class Filler(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            if isinstance(node, ast.Expr) and ast.unparse(node) == "...":
                return old
            if isinstance(node, ast.Name) and isinstance(names.get(node.id), ast.expr):
                return copy.deepcopy(names[node.id])
            if isinstance(node, ast.Name):
                node.id = names.get(node.id, node.id)
            elif isinstance(node, ast.Attribute):
                node.attr = names.get(node.attr, node.attr)
            if old:
                ast.copy_location(node, old[-1])
            return self.generic_visit(node)

    return [Filler().visit(statement) for statement in copy.deepcopy(_parsed(template))]


def names_in(nodes: Sequence[ast.AST], context: type[ast.expr_context]) -> list[ast.Name]:
    walked = (node for root in nodes for node in ast.walk(root))
    return [node for node in walked if isinstance(node, ast.Name) and isinstance(node.ctx, context)]


def _assigned(statements: list[ast.stmt]) -> set[str]:
    return {name.id for name in names_in(statements, ast.Store)}


def _is_read_later(variables: set[str], old: list[ast.stmt], function: ast.FunctionDef) -> bool:
    """Also by `+=`, by `del` or from an inner function, wherever that is."""
    end = old[-1].end_lineno or 0, old[-1].end_col_offset or 0
    inner = [
        n for n in ast.walk(function) if isinstance(n, ast.FunctionDef | ast.Lambda) and n is not function
    ]
    later = [name for name in names_in([function], ast.expr_context) if (name.lineno, name.col_offset) >= end]
    return any(name.id in variables for name in (*later, *names_in(inner, ast.Load)))
