"""This family's rows of tests/promises/table.py."""

from tests.attention.promises import CAUSAL, FP8_HINTS, VARLEN_HINTS, attention, dense, fp8_judge, packing
from tests.promises.parts import COMMUNICATES, world_size
from tests.usp.cases import Grid

FORMAT_HINT = {"qkv_format": "Strides give the memory order"}


def usp_options(grid):
    """Deterministic, since a ring adds up rounded parts of dq, which would magnify a last bit's change."""
    return {"deterministic": True} | (grid.arguments() if world_size() > 1 else {"layout": grid.layout})


def dense_usp(grid):
    return lambda make, b, s: dense(make, b, 2 * s, 0) | {"sink": make.normal(8)} | usp_options(grid)


def varlen_usp(make, b, s):
    inputs = {name: t[0] for name, t in dense(make, 1, 2 * b * s, 0).items() if name in "qkv"}
    room = 2 * s * world_size()
    return inputs | packing(make, b, room, room) | CAUSAL | usp_options(Grid(1, 2, "zigzag"))


def usp(grid):
    fields = {"ranks": grid.size, "variant": str(grid), "exempt": COMMUNICATES}
    return attention("flash_attn_usp_func", dense_usp(grid), "q k v sink", FORMAT_HINT, **fields)


ROWS = [
    usp(Grid(1, 2, "zigzag")),
    usp(Grid(2, 1)),
    usp(Grid(2, 2, "zigzag")),
    attention(
        "flash_attn_fp8_usp_func",
        dense_usp(Grid(2, 1)),
        "q k v sink",
        FP8_HINTS,
        judge=fp8_judge,
        ranks=2,
        exempt=COMMUNICATES,
    ),
    attention("flash_attn_varlen_usp_func", varlen_usp, "q k v", VARLEN_HINTS, ranks=2, exempt=COMMUNICATES),
]
