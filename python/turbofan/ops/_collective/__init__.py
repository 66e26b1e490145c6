"""RMSNorms fused with collectives. Inputs are [tokens, features], and are left alone.

`group` is a process group, or the global ranks of one that exists. T tokens are dealt out in order:
each of n ranks has a share of T // n, and the first T % n have one more. With `block_quant_fp8` the
norm's result is E4M3 in blocks of 1 x 128, with fp32 scales `[tokens, blocks]` that are stored column
by column; that form raises if a gradient is needed. Results that were not asked for are None.
"""

__all__ = ["allgather_dual_rmsnorm", "allreduce_residual_rmsnorm", "reducescatter_residual_rmsnorm"]

from collections.abc import Callable

from torch import Tensor

from .._checks import number
from .._dispatch import call
from .._group import Group, name_group
from .._ordering import communicating_operator

MaybeTensor = Tensor | None

_allreduce: Callable[..., tuple[Tensor, MaybeTensor, MaybeTensor, MaybeTensor]]
_reducescatter: Callable[..., tuple[Tensor, MaybeTensor, MaybeTensor]]
_allgather: Callable[..., tuple[Tensor, Tensor, Tensor, MaybeTensor]]
_allreduce = communicating_operator("allreduce_residual_rmsnorm")
_reducescatter = communicating_operator("reducescatter_residual_rmsnorm")
_allgather = communicating_operator("allgather_dual_rmsnorm")
for _helper in ("_reduce_norm_fwd", "_reduce_norm_bwd", "_gather_norm_fwd", "_gather_norm_bwd"):
    communicating_operator(_helper)


def allreduce_residual_rmsnorm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    group: Group,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    block_quant_fp8: bool = False,
    residual_reduce_scattered: bool = False,
    has_partial_norm_out: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """`add_rmsnorm` of the ranks' sum of x, as `(y, residual, scale, partial_y)`.

    With `residual_reduce_scattered` the residual, in and out, is the rank's share. `partial_y` is the
    rank's share of y, never quantised. The backward takes the same gradient of y on every rank.
    """
    return call(
        _allreduce,
        *(x, residual, weight, *name_group(group, x), number("eps", eps)),
        zero_centered=zero_centered,
        block_quant_fp8=block_quant_fp8,
        residual_reduce_scattered=residual_reduce_scattered,
        has_partial_norm_out=has_partial_norm_out,
    )


def reducescatter_residual_rmsnorm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    group: Group,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    block_quant_fp8: bool = False,
    add_in: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`add_rmsnorm` of this rank's share of the ranks' sum of x, plus `add_in`, as `(y, residual, scale)`.

    x has all tokens and every other tensor the rank's share. The weight's gradient is a partial sum.
    """
    return call(
        _reducescatter,
        *(x, residual, weight, *name_group(group, x), number("eps", eps)),
        zero_centered=zero_centered,
        block_quant_fp8=block_quant_fp8,
        add_in=add_in,
    )


def allgather_dual_rmsnorm(
    qkv: Tensor,
    total_num_tokens: int,
    weight_q: Tensor | None,
    weight_kv: Tensor | None,
    group: Group,
    eps_q: float = 1e-6,
    eps_kv: float = 1e-6,
    *,
    block_quant_fp8: bool = False,
    q_size: int | None = None,
    kv_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Gathers the ranks' shares of `[q | kv | the rest]`, and returns `(gathered, q, kv, scale)`.

    q is a new tensor, and the only one that is quantised. kv is a view of `gathered`, whose other
    columns stay as they came. The backward adds up the ranks' gradients; the weights' are partial sums.
    A part has as many columns as its weight. One without a weight needs its `q_size` or `kv_size`.
    """
    return call(
        _allgather,
        *(qkv, number("total_num_tokens", total_num_tokens), weight_q, weight_kv, *name_group(group, qkv)),
        *(number("eps_q", eps_q), number("eps_kv", eps_kv)),
        block_quant_fp8=block_quant_fp8,
        q_size=number("q_size", q_size),
        kv_size=number("kv_size", kv_size),
    )
