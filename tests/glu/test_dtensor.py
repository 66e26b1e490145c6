"""Gated linear units on DTensors, on a 2 x 2 mesh. dtensor/checks.py explains codes such as "01"."""

from functools import partial

import turbofan
from tests.dtensor.checks import compare, mesh_of, randn
from turbofan.ops._glu import packed_glu


def shardings(device):
    mesh, gate, up = mesh_of(device), randn(device, 4, 1, 21), randn(device, 4, 1, 21)
    for code in ("02", "22", "R1"):
        inputs = {"gate": (gate, code), "up": (up, code)}
        compare(partial(turbofan.glu, limit=1.0), inputs, mesh, results=code, gradients={"up": code})
    compare(turbofan.glu, {"gate": (gate, "P2"), "up": (up, "0R")}, mesh, results="02", collectives=None)

    h, bias = randn(device, 4, 5, 24), (randn(device, 24), "RR")
    compare(packed_glu, {"h": (h, "01"), "bias": bias}, mesh, results="01", gradients={"bias": "PP"})
    compare(packed_glu, {"h": (h, "02")}, mesh, results="0R", collectives=None)


def test_shardings(ranks, device):
    ranks(4, device).run(shardings, device)
