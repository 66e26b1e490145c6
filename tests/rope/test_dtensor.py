"""RoPE on DTensors, on a 2 x 2 mesh. tests/dtensor/checks.py explains codes such as "01"."""

from functools import partial

import torch

import turbofan
from tests.dtensor.checks import compare, mesh_of, randn

# q's and k's placements, the results', the gains' gradients', and the number of collectives.
PLACEMENTS = [
    ("01", "01", "PP", 0),
    ("12", "12", "PP", 0),
    ("11", "11", "PP", 0),
    ("R2", "R2", "RP", 0),
    ("03", "0R", "PR", None),
]


def every_placement(device):
    mesh, (b, s) = mesh_of(device), (4, 5)
    positions = torch.randint(9, (b, s)).to(device)
    for rows, options in (((9,), {}), ((b, s), {}), ((9,), {"positions": positions})):
        options = options | {name: randn(device, *rows, 8) for name in ("cos", "sin")}
        for code, result, gradient, collectives in PLACEMENTS:
            q, k = ((randn(device, b, s, heads, 24), code) for heads in (4, 1))
            compare(
                partial(turbofan.rope, **options), {"x": q}, mesh, results=result, collectives=collectives
            )
            gains = {name: (randn(device, 24).float(), "RR") for name in ("q_weight", "k_weight")}
            compare(
                partial(turbofan.qk_norm_rope, **options),
                {"q": q, "k": k} | gains,
                mesh,
                results=f"{result} {result}",
                gradients=dict.fromkeys(gains, gradient),
                collectives=collectives,
            )
    packed = partial(turbofan.rope, cos=randn(device, 9, 8), sin=randn(device, 9, 8))
    compare(packed, {"x": (randn(device, 7, 3, 24), "01")}, mesh, results="01")


def test_every_placement(ranks, device):
    ranks(4, device).run(every_placement, device)
