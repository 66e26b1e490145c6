"""The fence around all that we patch in other projects, or use although they do not promise it.

Each project has a table here, with a row for each such thing. Code elsewhere goes through the rows, and names
nothing private. Making a row looks nothing up, and no look-up raises: a row's `if_gone` says what its users
do instead, which is never to give a wrong result.
"""

import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any, NoReturn

Function = Callable[..., Any]
Release = tuple[int, ...]

_ABSENT = object()


def look_up(target: str, default: object = None) -> Any:
    """The object at `"package.module:Class.name"`. A part that ends in `()` is called."""
    module, _, path = target.partition(":")
    try:
        found = importlib.import_module(module)
        for part in filter(None, path.split(".")):
            found = getattr(found, part[:-2])() if part.endswith("()") else getattr(found, part)
    except (ImportError, AttributeError):
        return default
    return found


def _split(target: str) -> tuple[str, str]:
    """The target that has this one as an attribute, and the attribute's name."""
    module, _, path = target.partition(":")
    parents, _, name = path.rpartition(".")
    return f"{module}:{parents}", name


class Table:
    """The rows of one project, at its installed version."""

    def __init__(self, project: str, version: str) -> None:
        self.project, self.version = project, version
        self.release: Release = tuple(map(int, re.findall(r"\d+", version)[:2]))
        self.rows: list[Row] = []


class Row:
    """Something that we rely on. A plain row marks where releases differ: branch on its `applies`.

    Args:
        targets: Where it is, as `look_up` takes that.
        symptom: What goes wrong without the row.
        if_gone: What happens in a release that lacks a target.
        since: The first release that the row is for.
        before: The first that it is no longer for.
        when: Any further condition, which is asked once.
        needs: Another row, without whose targets this one is of no use.
    """

    def __init__(
        self,
        table: Table,
        *targets: str,
        symptom: str,
        if_gone: str = "The row is skipped.",
        since: Release = (),
        before: Release = (sys.maxsize,),
        when: Callable[[], object] = lambda: True,
        needs: "Row | None" = None,
    ) -> None:
        self.table, self.targets, self.symptom, self.if_gone = table, targets, symptom, if_gone
        self.since, self.before, self.when, self.needs = since, before, when, needs
        self.names = tuple(_split(target)[1] for target in targets)
        table.rows.append(self)

    @functools.cached_property
    def applies(self) -> bool:
        return self.since <= self.table.release < self.before and bool(self.when())

    @functools.cached_property
    def missing(self) -> list[str]:
        """The targets that should be there and are not."""
        if not self.applies:
            return []
        own = [target for target in self.targets if not self.finds(target)]
        return own + self.needs.missing if self.needs else own

    def finds(self, target: str) -> bool:
        return look_up(target, _ABSENT) is not _ABSENT

    def require(self) -> None:
        """For a feature that would be wrong without this row."""
        if self.missing:
            self.refuse()

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(f"{self} Install a newer turbofan, or an older {self.table.project}.")

    def __str__(self) -> str:
        return (
            f"{self.table.project} {self.table.version} lacks {', '.join(self.missing)}, a row of "
            f"turbofan._compat. What it prevents: {self.symptom} {self.if_gone}"
        )


class Name(Row):
    """A private function, class or attribute."""

    def get(self, fallback: Function | None = None) -> Any:
        """The target itself, so that calling it costs nothing more. By default, a missing one raises then."""
        return look_up(self.targets[0], fallback or self.refuse)

    def get_all(self) -> list[Any]:
        return [look_up(target, self.refuse) for target in self.targets]

    def of(self, instance: object) -> Any:
        return getattr(instance, self.names[0])

    def override(self, method: Function) -> Any:
        """Gives a method the target's name in its class. The inherited one is `of(super())`."""
        name = self.names[0]

        class Renamed:
            def __set_name__(self, owner: type, written: str) -> None:
                delattr(owner, written)
                setattr(owner, name, method)

        return Renamed()


class Mention(Row):
    """A name that only a module's source shows, such as an attribute that it puts on tensors."""

    def finds(self, target: str) -> bool:
        module, _, word = target.partition(":")
        try:
            return re.search(rf"{word}\b", inspect.getsource(look_up(module))) is not None
        except (OSError, TypeError):
            return False


class Patch(Row):
    """Targets that we replace, each if it is there.

    Args:
        everywhere: Also replaces the function in the modules that have already imported it by name.
        adds: The target is new, and only what will hold it has to exist.
    """

    def __init__(
        self, table: Table, *targets: str, everywhere: bool = False, adds: bool = False, **row: Any
    ) -> None:
        super().__init__(table, *targets, **row)
        self.everywhere, self.adds = everywhere, adds

    def finds(self, target: str) -> bool:
        return super().finds(_split(target)[0] if self.adds else target)

    def wrap(self, wrap: Callable[[Any], object], undo: ExitStack | None = None) -> None:
        """Puts `wrap(target)` in each target's place, until `undo` is closed."""
        if not self.applies or (self.needs and self.needs.missing):
            return
        for target in filter(self.finds, self.targets):
            holder, name = _split(target)
            old = look_up(target, _ABSENT)
            places = _imports_of(old) if self.everywhere else [(look_up(holder), name)]
            new = wrap(old)
            for owner, attribute in places:
                setattr(owner, attribute, new)
                if undo is not None and old is _ABSENT:
                    undo.callback(delattr, owner, attribute)
                elif undo is not None:
                    undo.callback(setattr, owner, attribute, old)

    def replace(self, value: object, undo: ExitStack | None = None) -> None:
        self.wrap(lambda _: value, undo)


def _imports_of(function: object) -> list[tuple[object, str]]:
    return [
        (module, name)
        for module in list(sys.modules.values())
        if issubclass(type(module), ModuleType)
        # vars() would load a lazy module.
        for name, value in list(object.__getattribute__(module, "__dict__").items())
        if value is function
    ]
