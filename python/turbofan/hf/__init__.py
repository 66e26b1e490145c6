"""Turbofan's attention and norms in Hugging Face transformers models."""

import functools
from collections.abc import Iterable

try:
    from transformers import AttentionInterface, AttentionMaskInterface
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise ModuleNotFoundError(
        'turbofan.hf needs transformers. Install it with: pip install "turbofan[transformers]"',
        name=error.name,
    ) from error

from ._attention import UNRELATED_KEYWORDS, attention
from ._mask import make_mask
from ._norms import replace_norms
from ._towers import pack_new_towers

__all__ = ["register", "replace_norms"]


def register(*, ignore: Iterable[str] = ()) -> None:
    """Makes `attn_implementation="turbofan"` available to every model. A later call replaces this one.

    Args:
        ignore: Keywords that a model hands down to its attention layers, and that have no bearing on
            attention. A keyword that is neither known nor listed here raises `NotImplementedError`.
    """
    if isinstance(ignore, str):
        raise TypeError(f"ignore is the string {ignore!r}; it must be a list of keywords")
    AttentionInterface.register("turbofan", functools.partial(attention, UNRELATED_KEYWORDS | set(ignore)))
    AttentionMaskInterface.register("turbofan", make_mask)
    pack_new_towers()
