"""Routing on DTensors, whose tokens may be sharded. Experts are gathered."""

from ..._dtensor import shards
from ..._dtensor.plan import over_rows

shards("moe_route", lambda arguments: [over_rows(arguments, "logits", "bias", "x x")], {"bias"})
shards("_route_bwd", lambda arguments: [over_rows(arguments, "logits experts dweights", results="x")])
