"""This family's rows of tests/promises/table.py."""

import torch
import torch.distributed as dist

from tests.norm import reference as norm_reference
from tests.promises.calls import Operator
from tests.promises.parts import COMMUNICATES, NOT_AN_OPERATOR, by_formula, own_rank, world_size


def reduce_norm(x, residual, weight, group, add_in=None, has_partial_norm_out=False, **_):
    y, total = norm_reference.add_rmsnorm(x if add_in is None else x + add_in, residual, weight)
    return (y, total, y) if has_partial_norm_out else (y, total)


def gather_norm(qkv, weight_q, weight_kv, **_):
    q, kv, rest = qkv.tensor_split([len(weight_q), len(weight_q) + len(weight_kv)], 1)
    kv = norm_reference.rmsnorm(kv, weight_kv)
    return torch.cat([q, kv, rest], 1), norm_reference.rmsnorm(q, weight_q), kv


def collective(name, definition, shapes, variant="", **options):
    """`shapes` gives the tensors' from the number of all tokens and of this rank's."""

    def arguments(make, b, s):
        size = world_size()
        tensors = shapes(b * s, (b * s + size - 1 - own_rank()) // size)
        counted = {"total_num_tokens": b * s} if "qkv" in tensors else {}
        given = {name: make.normal(*shape) for name, shape in tensors.items()}
        return given | counted | {"group": dist.group.WORLD if size > 1 else (0,)} | options

    return Operator(
        name,
        arguments,
        by_formula(definition),
        trains=tuple(shapes(1, 1)),
        others=lambda make, given: {"group": (own_rank(),), "q_size": 8, "kv_size": 8},
        ranks=2,
        variant=variant,
        exempt=COMMUNICATES,
    )


ROWS = [
    collective(
        "allreduce_residual_rmsnorm",
        reduce_norm,
        lambda tokens, own: {"x": (tokens, 264), "residual": (tokens, 264), "weight": (264,)},
    ),
    collective(
        "allreduce_residual_rmsnorm",
        reduce_norm,
        lambda tokens, own: {"x": (tokens, 264), "residual": (own, 264), "weight": (264,)},
        "scattered",
        residual_reduce_scattered=True,
        has_partial_norm_out=True,
    ),
    collective(
        "reducescatter_residual_rmsnorm",
        reduce_norm,
        lambda tokens, own: {
            "x": (tokens, 264),
            "residual": (own, 264),
            "weight": (264,),
            "add_in": (own, 264),
        },
    ),
    collective(
        "allgather_dual_rmsnorm",
        gather_norm,
        lambda tokens, own: {"qkv": (own, 280), "weight_q": (200,), "weight_kv": (64,)},
    ),
    Operator(
        "enable_peer_memory", lambda make, b, s: {"group": (0,), "max_bytes": 1024}, exempt=NOT_AN_OPERATOR
    ),
]
