"""Reads what one of transformers' mask functions means, without evaluating it for each query and key.

A mask function is a predicate of `(batch, head, query, key)`. Here it is called once, on symbols that
record what it does to them. An operation that they lack raises, and the function then counts as unknown.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor
from torch.overrides import TorchFunctionMode


class _Symbol:
    """Python would answer these three by itself, and wrongly."""

    def __bool__(self) -> NoReturn:
        raise NotImplementedError

    def __eq__(self, other: Any) -> Any:
        raise NotImplementedError

    def __ne__(self, other: Any) -> Any:
        raise NotImplementedError


class Pattern(_Symbol):
    """A query sees the keys of its own document with `-left <= key - query <= right`. None is no limit."""

    device = None

    def __init__(
        self,
        left: int | None = None,
        right: int | None = None,
        documents: Tensor | None = None,
        of_positions: bool = False,
    ) -> None:
        self.left, self.right = left, right
        self.documents = documents  # [batch, tokens]: which document each token is in
        self.of_positions = of_positions  # whether a table gave the tokens' positions for some limit

    def to(self, device: None) -> "Pattern":
        return self

    def __and__(self, other: Any) -> "Pattern":
        if not isinstance(other, Pattern) or (self.documents is not None and other.documents is not None):
            raise NotImplementedError
        return Pattern(
            _nearer(self.left, other.left),
            _nearer(self.right, other.right),
            other.documents if self.documents is None else self.documents,
            self.of_positions or other.of_positions,
        )


def _nearer(first: int | None, second: int | None) -> int | None:
    if first is None or second is None:
        return second if first is None else first
    return min(first, second)


def _reach(distance: Any) -> int:
    if not isinstance(distance, int) or distance < 0:
        raise NotImplementedError
    return distance


class _Index(_Symbol):
    """One of the four indices, or `table[batch, index]`, minus `lag`."""

    def __init__(self, name: str, lag: int = 0, table: Tensor | None = None) -> None:
        self.name, self.lag, self.table = name, lag, table

    def is_just(self, name: str) -> bool:
        return self.name == name and self.lag == 0

    def is_like(self, other: Any) -> bool:
        return isinstance(other, _Index) and other.table is self.table

    def band(self, left: int | None = None, right: int | None = None) -> Pattern:
        return Pattern(left, right, of_positions=self.table is not None)

    def new_ones(self, size: tuple[()], dtype: object) -> Pattern:
        """`and_masks` starts from this."""
        return Pattern()

    def __sub__(self, other: Any) -> "_Index | _Difference":
        if isinstance(other, int):
            return _Index(self.name, self.lag + other, self.table)
        if self.is_like(other) and self.is_just("query") and other.is_just("key"):
            return _Difference(self, absolute=False)
        raise NotImplementedError

    def __ge__(self, other: Any) -> Pattern:
        if isinstance(other, int) and other == 0 and self.lag == 0:
            return self.band()
        raise NotImplementedError

    def __le__(self, other: Any) -> Pattern:
        if self.is_like(other) and self.is_just("key") and other.name == "query":
            return self.band(right=_reach(-other.lag))
        raise NotImplementedError

    def __gt__(self, other: Any) -> Pattern:
        if self.is_like(other) and self.is_just("key") and other.name == "query":
            return self.band(left=_reach(other.lag - 1))
        raise NotImplementedError

    def __eq__(self, other: Any) -> Any:
        if self.table is not None and self.is_like(other) and self.is_just("query") and other.is_just("key"):
            return Pattern(documents=self.table)
        raise NotImplementedError


class _Difference(_Symbol):
    """`query - key`, or its absolute value."""

    def __init__(self, query: _Index, absolute: bool) -> None:
        self.query, self.absolute = query, absolute

    def __abs__(self) -> "_Difference":
        return _Difference(self.query, absolute=True)

    def __le__(self, other: Any) -> Pattern:
        return self.query.band(left=_reach(other), right=other if self.absolute else None)


class _RecordLookups(TorchFunctionMode):
    """torch.compile would not find a `__torch_function__` on the members of an index tuple."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: object = None
    ) -> _Index:
        if func.__name__ == "__getitem__" and isinstance(args[1], tuple):
            table, (batch, token) = args
            are_plain = all(isinstance(i, _Index) and i.lag == 0 and i.table is None for i in (batch, token))
            if are_plain and batch.name == "batch":
                return _Index(token.name, table=table)
        raise NotImplementedError


def read_pattern(mask_function: Callable[..., object]) -> Pattern | None:
    """None if the function is anything but a conjunction of bands and one division into documents.

    In a packed batch, transformers measures a band in `position_ids`. Its documents are the runs in which
    those rise by 1, so inside one that is the same band.
    """
    try:
        with _RecordLookups():
            pattern = mask_function(_Index("batch"), _Index("head"), _Index("query"), _Index("key"))
    except Exception:  # Whatever went wrong, evaluating the function on tensors is still right.
        return None
    if not isinstance(pattern, Pattern) or (pattern.of_positions and pattern.documents is None):
        return None
    return pattern
