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
        self, left: int | None = None, right: int | None = None, documents: Tensor | None = None
    ) -> None:
        self.left, self.right = left, right
        self.documents = documents  # [batch, tokens]: which document each token is in

    def to(self, device: None) -> "Pattern":
        return self

    def __and__(self, other: Any) -> "Pattern":
        if not isinstance(other, Pattern) or (self.documents is not None and other.documents is not None):
            raise NotImplementedError
        documents = other.documents if self.documents is None else self.documents
        return Pattern(_nearer(self.left, other.left), _nearer(self.right, other.right), documents)


def _nearer(first: int | None, second: int | None) -> int | None:
    if first is None or second is None:
        return second if first is None else first
    return min(first, second)


def _reach(distance: Any) -> int:
    if not isinstance(distance, int) or distance < 0:
        raise NotImplementedError
    return distance


class _Index(_Symbol):
    """One of the four indices, minus `lag`."""

    def __init__(self, name: str, lag: int = 0) -> None:
        self.name, self.lag = name, lag

    def is_just(self, name: str) -> bool:
        return self.name == name and self.lag == 0

    def new_ones(self, size: tuple[()], dtype: object) -> Pattern:
        """`and_masks` starts from this."""
        return Pattern()

    def __sub__(self, other: Any) -> "_Index | _Difference":
        if isinstance(other, int):
            return _Index(self.name, self.lag + other)
        if isinstance(other, _Index) and self.is_just("query") and other.is_just("key"):
            return _Difference(absolute=False)
        raise NotImplementedError

    def __ge__(self, other: Any) -> Pattern:
        if isinstance(other, int) and other == 0 and self.lag == 0:
            return Pattern()
        raise NotImplementedError

    def __le__(self, other: Any) -> Pattern:
        if isinstance(other, _Index) and self.is_just("key") and other.name == "query":
            return Pattern(right=_reach(-other.lag))
        raise NotImplementedError

    def __gt__(self, other: Any) -> Pattern:
        if isinstance(other, _Index) and self.is_just("key") and other.name == "query":
            return Pattern(left=_reach(other.lag - 1))
        raise NotImplementedError


class _Difference(_Symbol):
    """`query - key`, or its absolute value."""

    def __init__(self, absolute: bool) -> None:
        self.absolute = absolute

    def __abs__(self) -> "_Difference":
        return _Difference(absolute=True)

    def __le__(self, other: Any) -> Pattern:
        return Pattern(left=_reach(other), right=other if self.absolute else None)


class _Lookup(_Symbol):
    """`table[batch, token]`."""

    def __init__(self, table: Tensor, token: _Index) -> None:
        self.table, self.token = table, token

    def __eq__(self, other: Any) -> Any:
        same_table = isinstance(other, _Lookup) and other.table is self.table
        if same_table and self.token.is_just("query") and other.token.is_just("key"):
            return Pattern(documents=self.table)
        raise NotImplementedError


class _RecordLookups(TorchFunctionMode):
    """torch.compile would not find a `__torch_function__` on the members of an index tuple."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: object = None
    ) -> _Lookup:
        if func.__name__ == "__getitem__" and isinstance(args[1], tuple):
            table, (batch, token) = args
            if isinstance(batch, _Index) and isinstance(token, _Index) and batch.is_just("batch"):
                return _Lookup(table, token)
        raise NotImplementedError


def read_pattern(mask_function: Callable[..., object]) -> Pattern | None:
    """None if the function is anything but a conjunction of bands and one division into documents."""
    try:
        with _RecordLookups():
            pattern = mask_function(_Index("batch"), _Index("head"), _Index("query"), _Index("key"))
    except Exception:  # Whatever went wrong, evaluating the function on tensors is still right.
        return None
    return pattern if isinstance(pattern, Pattern) else None
