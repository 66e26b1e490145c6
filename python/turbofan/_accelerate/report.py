"""What `accelerate` did."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch.nn import Module


class Unrecognised(Exception):
    """A module cannot be shown to compute what we do. The message is the reason."""


class Entry(NamedTuple):
    part: str
    name: str  # as in named_modules()
    kind: str  # the name of the module's class
    reason: str | None  # why it was left, or None if it was replaced


class Report:
    """An entry for each module that a part of `accelerate` has considered."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []

    @property
    def replaced(self) -> dict[str, list[str]]:
        """For each part, the names of the modules that have it."""
        names: dict[str, list[str]] = {}
        for part, name, _, reason in self.entries:
            if reason is None:
                names.setdefault(part, []).append(name)
        return names

    @property
    def left(self) -> dict[str, dict[str, str]]:
        """For each part, the reason for each module that was left without it."""
        reasons: dict[str, dict[str, str]] = {}
        for part, name, _, reason in self.entries:
            if reason is not None:
                reasons.setdefault(part, {})[name] = reason
        return reasons

    def add(self, part: str, name: str, module: Module, reason: str | None = None) -> None:
        self.entries.append(Entry(part, name, type(module).__name__, reason))

    @contextmanager
    def attempt(self, part: str, name: str, module: Module, *, is_expected: bool = True) -> Iterator[None]:
        """Notes the module as replaced, or as left if the block raises `Unrecognised`.

        Args:
            is_expected: False for a module that nobody would take for this part, which is left in silence.
        """
        try:
            yield
        except Unrecognised as reason:
            if is_expected:
                self.add(part, name, module, str(reason))
        else:
            self.add(part, name, module)

    def __repr__(self) -> str:
        groups: dict[tuple[str, str, str | None], list[str]] = {}
        for part, name, kind, reason in self.entries:
            groups.setdefault((part, kind, reason), []).append(name)
        width = max((len(entry.part) for entry in self.entries), default=0)
        replaced, left = [], []
        for (part, kind, reason), names in groups.items():
            line = f"  {part:{width}}  {len(names)} x {kind}"
            if reason is None:
                replaced.append(line)
            else:
                left.append(f"{line} ({_places(names)}): {reason}")
        return "\n".join(
            ["Replaced:" if replaced else "Replaced nothing.", *replaced, *(left and ["Left:", *left])]
        )


def _places(names: list[str]) -> str:
    """Names that differ only in a layer's number count as one."""
    if len(names) == 1:
        return names[0] or "the model"
    places = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in names))
    return ", ".join(places if len(places) <= 3 else [*places[:2], "..."])
