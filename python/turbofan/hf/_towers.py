"""One packed attention call in each layer of a vision or audio tower.

Unless an implementation has "flash" in its name, towers call it for each window or image in turn, or build an
s x s mask. That word would also change the text's masks, and have transformers load FlashAttention.
"""

import ast
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import pad

from .._accelerate.mixing import check_forward, mix_in
from .._accelerate.report import Report, Unrecognised
from .._accelerate.rewriting import Bindings, Rewritten, Rule, rewrite, stock_class, syntax_of
from .._compat.transformers_accelerate import TOWERS
from .._tracing import in_backward
from . import _layer
from ._configs import ATTENTION, NAME
from ._packing import Packing


def _offsets_in(function: ast.FunctionDef) -> list[str]:
    """What it gives FlashAttention. The model thus says itself that one packed call does the same."""
    keywords = (node for node in ast.walk(function) if isinstance(node, ast.keyword))
    return [ast.unparse(keyword.value) for keyword in keywords if keyword.arg == "cu_seq_lens_q"]


def _has_packed_route(bindings: Bindings, function: ast.FunctionDef) -> bool:
    offsets, rest = _offsets_in(function), function.args.kwarg
    is_same = len(offsets) == 1 and bindings.get("OFFSETS") in (None, *offsets)
    return is_same and rest is not None and rest.arg == "kwargs"


class PackedTower(Rewritten):
    _rules = (
        Rule(
            """
            LENGTHS = OFFSETS[1:] - OFFSETS[:-1]
            SPLITS = [torch.split(T, LENGTHS.tolist(), dim=2) for T in (Q, K, V)]
            """,
            """
            if self._packs(kwargs):
                SPLITS = [(Q,), (K,), (V,)]
                kwargs["turbofan_packing"] = self._at_offsets(OFFSETS, Q.shape[0], Q.shape[2])
            else:
                ...
            """,
            _has_packed_route,
        ),
        Rule(
            "MASK = generate_block_attention_mask(ANY_LENGTHS, X)",
            """
            if self._packs(kwargs):
                MASK = None
                kwargs["turbofan_packing"] = self._of_lengths(ANY_LENGTHS, X)
            else:
                ...
            """,
            _has_packed_route,
        ),
    )
    _gives_weights = False

    def _packs(self, keywords: dict[str, object]) -> bool:
        """Attention weights come window by window."""
        if not _uses_ours(self) or keywords.get("output_attentions"):
            return False
        if torch.compiler.is_compiling():
            return not _layer.is_recorded(self)
        if not in_backward():  # a checkpoint's second forward has no collector, yet must do the same
            self._gives_weights = _layer.is_recorded(self)
        return not self._gives_weights

    def _at_offsets(self, offsets: Tensor, batch: int, tokens: int) -> Packing:
        """They divide each row alike."""
        if batch != 1:
            rows = torch.arange(batch, device=offsets.device)[:, None] * tokens
            offsets = pad((rows + offsets[1:]).flatten(), (1, 0))
        offsets = offsets.int()
        return Packing(offsets, offsets)

    def _of_lengths(self, lengths: Sequence[int], x: Tensor) -> Packing:
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=x.device)
        return self._at_offsets(offsets, x.shape[0], x.shape[1])


def _uses_ours(module: Module) -> bool:
    return getattr(getattr(module, "config", None), ATTENTION, None) == NAME


@functools.cache
def _packs_for_flash(forward: Callable[..., Any]) -> bool:
    names = getattr(getattr(inspect.unwrap(forward), "__code__", None), "co_names", ())
    try:
        return "is_flash_attention_requested" in names and bool(_offsets_in(syntax_of(forward)))
    except Unrecognised:
        return False


def pack_towers(model: Module, report: Report) -> None:
    for name, module in model.named_modules():
        if _uses_ours(module) and _packs_for_flash(forward := stock_class(type(module)).forward):
            with report.attempt("packing", name, module):
                if not isinstance(module, PackedTower):
                    check_forward(module)
                    rewrite(forward, PackedTower._rules)
                    mix_in(module, PackedTower)


@functools.cache
def pack_new_towers() -> None:
    """For models that ask for our attention by its name."""

    def then_pack(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(model: Module, *args: Any, **kwargs: Any) -> Any:
            result = method(model, *args, **kwargs)
            pack_towers(model, Report())
            return result

        return wrapper

    TOWERS.wrap(then_pack)
