"""An attention layer's RoPE, with the q and k norms and the projections that lead up to it."""

import inspect
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .. import ops
from .._compat.torch import ASSERT_ASYNC
from ..ops._linear.chain import Layer, run_chain
from ..ops._rope import rotate_fused
from .linear import gains_from_stacking, layers_of, stack
from .mixing import check_forward, is_passable, mix_in, python_modules
from .norms import FusedNorm, is_called_a_norm
from .plain import autocast_dtype, is_ordinary
from .report import Report, Unrecognised
from .rewriting import Rewritten, rewrite, stock_class
from .rope_probe import Rotation, has_layout, layouts_made_by, makes_tables, our_columns, rotations_of
from .rope_rules import ROPE_NAME, RULES

_assert_on_device = ASSERT_ASYNC.get()
_OTHER_TABLES = (
    "cos and sin give the two features of a pair different angles, unlike the tables that "
    "turbofan.accelerate probed. Make such a change before that call, in the module that makes the tables"
)


class FusedRope(Rewritten):
    _rules = RULES
    _rotation: Rotation
    _checks_tables = False
    _probed: tuple[object, ...] = ()  # the function, which would be bound as a method if it stood alone

    @classmethod
    def _members_for(cls, original: type[Module]) -> dict[str, object]:
        try:
            return super()._members_for(original) | {"_probed": (_function_of(original),)}
        except Unrecognised:
            return {}

    def _tables(
        self, function: object, cos: Tensor, sin: Tensor, like: Tensor, shape: Sequence[int]
    ) -> tuple[Tensor, Tensor] | None:
        """Ours, if the kernel takes them for heads of `[b, s, d]`, with `like`'s dtype and device."""
        if not (function is self._probed[0] and is_ordinary(cos) and is_ordinary(sin) and cos.ndim == 3):
            return None
        # Under autocast the model's own results are wider, until attention casts them.
        may_be_wide = self._rotation.keeps_dtype or autocast_dtype(like) == like.dtype
        is_fit = (
            (cos.dtype == like.dtype or (cos.dtype == torch.float32 and may_be_wide))
            and (cos.shape, cos.dtype, cos.device) == (sin.shape, sin.dtype, like.device)
            and (cos.shape[0] == 1 or cos.shape[0] == shape[0])
            and cos.shape[1] == shape[1]
            and not (cos.requires_grad or sin.requires_grad)
        )
        if not is_fit:
            return None
        if self._checks_tables and self._rotation.layout != "once":
            _assert_on_device(has_layout(torch.stack([cos, sin]), self._rotation.layout), _OTHER_TABLES)
        cos, sin = our_columns(cos, self._rotation.layout), our_columns(sin, self._rotation.layout)
        return (cos, sin) if 2 * cos.shape[2] <= shape[2] else None

    def _rotate(
        self,
        q: Tensor,
        k: Tensor,
        function: object,
        cos: Tensor,
        sin: Tensor,
        width: int | None = None,
        norms: Sequence[Any] = (),
    ) -> tuple[Tensor, Tensor] | None:
        """Takes and gives `[b, h, s, d]`. Only the first `width` features turn, if that is given."""
        if not (is_ordinary(q) and is_ordinary(k) and q.ndim == k.ndim == 4 and q.dtype == k.dtype):
            return None
        if q.shape[0] != k.shape[0] or q.shape[2:] != k.shape[2:] or not _keep_dtype(norms, q, q.shape[3]):
            return None
        tables = self._tables(function, cos, sin, q, (q.shape[0], *q.shape[2:]))
        if tables is None or (width is not None and width != 2 * tables[0].shape[2]):
            return None
        q, k, interleaved = q.transpose(1, 2), k.transpose(1, 2), self._rotation.interleaved
        if norms:
            (q_weight, k_weight), (_, zero_centered, eps, _, _) = _weights(norms), norms[0]._formula
            q, k = ops.qk_norm_rope(
                q, k, q_weight, k_weight, *tables, eps, interleaved=interleaved, zero_centered=zero_centered
            )
        else:
            q, k = (
                ops.rope(q, *tables, interleaved=interleaved),
                ops.rope(k, *tables, interleaved=interleaved),
            )
        return q.transpose(1, 2), k.transpose(1, 2)

    def _fuses_norms(self, norms: Sequence[Any]) -> bool:
        return _are_one_kernel(norms) and all(_is_plain(norm) for norm in norms)

    def _norm_and_rotate(
        self, q: Tensor, k: Tensor, norms: Sequence[Any], function: Any, cos: Tensor, sin: Tensor
    ) -> Any:
        if norms:
            turned = self._rotate(q, k, function, cos, sin, norms=norms) if self._fuses_norms(norms) else None
            if turned is not None:
                return turned
            q, k = norms[0](q), norms[1](k)
        return self._rotate(q, k, function, cos, sin) or function(q, k, cos, sin)

    def _heads(
        self,
        x: Tensor,
        shape: Sequence[int],
        projections: Sequence[Module],
        norms: Sequence[Any],
        function: Any,
        tables: Sequence[Tensor],
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """q, k and v, as `[b, h, s, d]`."""
        if norms and not self._fuses_norms(norms):
            return None
        cos, sin = tables
        layers = layers_of(projections, x)
        if layers is not None and gains_from_stacking(layers, x):
            heads = self._from_one_product(x, shape, layers, norms, function, cos, sin)
            if heads is not None:
                return heads
        q, k, v = (projection(x).view(shape).transpose(1, 2) for projection in projections)
        q, k = self._norm_and_rotate(q, k, norms, function, cos, sin)
        return q, k, v

    def _from_one_product(
        self,
        x: Tensor,
        shape: Sequence[int],
        layers: list[Layer],
        norms: Sequence[Any],
        function: object,
        cos: Tensor,
        sin: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """The kernel's backward then writes the product's gradient in one piece."""
        if x.ndim != 3 or tuple(shape[:-1]) != (*x.shape[:2], -1):
            return None
        (queries, keys, values), dim = [layer.weight.shape[0] for layer in layers], shape[3]
        x = x.to(autocast_dtype(x) or x.dtype)
        if keys != values or keys % dim or queries % keys or not _keep_dtype(norms, x, dim):
            return None
        tables = self._tables(function, cos, sin, x, (*x.shape[:2], dim))
        if tables is None:
            return None
        qkv = run_chain(x, [stack(layers, x.dtype, keys // dim)])[0].unflatten(2, (keys // dim, -1))  # type: ignore[no-untyped-call]
        eps, zero_centered = (
            (norms[0]._formula.eps, norms[0]._formula.zero_centered) if norms else (None, False)
        )
        q_weight, k_weight = _weights(norms) or (None, None)
        q, k, v = rotate_fused(
            qkv, queries // keys, q_weight, k_weight, *tables, eps, self._rotation.interleaved, zero_centered
        )
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _are_one_kernel(norms: Sequence[Any]) -> bool:
    if not all(isinstance(norm, FusedNorm) for norm in norms):
        return False
    first, second = (norm._formula for norm in norms)
    is_same = (first.eps, first.zero_centered) == (second.eps, second.zero_centered)
    return is_same and not (first.subtracts_mean or second.subtracts_mean)


def _is_plain(norm: Any) -> bool:
    weight = norm._formula.weight(norm)
    return is_passable(norm, FusedNorm) and norm._is_as_probed() and (weight is None or is_ordinary(weight))


def _keep_dtype(norms: Sequence[Any], like: Tensor, dim: int) -> bool:
    """Of heads with `like`'s dtype. Under autocast, attention would cast a wider result back."""
    return autocast_dtype(like) == like.dtype or all(n._result_dtype(like, dim) == like.dtype for n in norms)


def _weights(norms: Sequence[Any]) -> list[Tensor | None]:
    return [norm._formula.weight(norm) for norm in norms]


def _function_of(kind: type[Module]) -> Any:
    _, matches = rewrite(stock_class(kind).forward, RULES)
    names = {bindings["ROPE"] for bindings in matches if "ROPE" in bindings}
    if len(names) != 1:
        raise Unrecognised("its forward has none of the known forms")
    return inspect.unwrap(kind.forward).__globals__.get(names.pop())


def _calls_rope(module: Module) -> bool:
    forward = inspect.unwrap(type(module).forward)
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    has_children = any(True for _ in module.children())
    return has_children and any(
        ROPE_NAME.search(name) and callable(forward.__globals__.get(name)) for name in names
    )


def _makers_for(name: str, makers: Iterable[str]) -> list[str]:
    """The children of the layer's nearest parent that has any. Those of another branch serve that branch."""
    nearest: list[str] = []
    while name and not nearest:
        name = name.rpartition(".")[0]
        nearest = [maker for maker in makers if re.sub(r"(\.\d+)+$", "", maker).rpartition(".")[0] == name]
    return nearest


def _recognise(module: Module, layouts: list[set[str]]) -> Rotation:
    """`layouts` are those of each module that may make its tables."""
    function = _function_of(type(module))
    if not (rotations := rotations_of(function)):
        raise Unrecognised("its RoPE function is none of turbofan.rope's")
    if "once" in rotations:
        return rotations["once"]
    if ASSERT_ASYNC.missing:
        raise Unrecognised(str(ASSERT_ASYNC))
    for layout, rotation in rotations.items():
        if layouts and all(layout in made for made in layouts):
            return rotation
    raise Unrecognised("its tables cannot be shown to give both features of a pair one angle")


def _report_norms(module: Module, name: str, report: Report) -> None:
    """They are left to their own kernels, if the norms' part has replaced them."""
    norms = [key for key, child in module.named_children() if is_called_a_norm(child)]
    if not all(any(re.match(side, key) for key in norms) for side in ("(q|query)_", "(k|key)_")):
        return
    with report.attempt("qk_norm", name, module):
        if not isinstance(module, FusedRope):
            raise Unrecognised("its RoPE is left")
        _, matches = rewrite(stock_class(type(module)).forward, RULES)
        pairs = [
            [getattr(module, m[key], None) for key in ("Q_NORM", "K_NORM")] for m in matches if "Q_NORM" in m
        ]
        if not pairs:
            raise Unrecognised("its norms do not lie straight between its heads' projections and RoPE")
        if not all(map(_are_one_kernel, pairs)):
            raise Unrecognised("its norms are not two RMSNorms with one eps")


def _layouts_made_by(module: Module) -> set[str]:
    try:
        return layouts_made_by(module)
    except Unrecognised:
        return set()


def fuse_rope(model: Module, report: Report) -> None:
    modules = python_modules(model)
    layers = {name: module for name, module in modules.items() if _calls_rope(module)}
    layouts = {
        name: _layouts_made_by(module) for name, module in modules.items() if layers and makes_tables(module)
    }
    # Code or a hook between a maker and its layers could edit the tables, so one layer of each kind checks.
    checked = set()
    for name, module in layers.items():
        makers = _makers_for(name, layouts)
        kind = (*makers, stock_class(type(module)), getattr(module, "layer_type", None))
        with report.attempt("rope", name, module):
            if not isinstance(module, FusedRope):
                check_forward(module)
                rotation = _recognise(module, [layouts[maker] for maker in makers])
                mix_in(module, FusedRope, _rotation=rotation, _checks_tables=kind not in checked)
            checked.add(kind)
        _report_norms(module, name, report)
