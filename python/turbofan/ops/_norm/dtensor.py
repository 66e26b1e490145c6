"""The norms on DTensors, which may be sharded along any dimension but the last."""

from typing import Any

import torch

from ..._dtensor import composites, handles, shards
from ..._dtensor.plan import Rule, over_rows


def one_norm(like_x: str, vectors: str, results: str = "") -> Rule:
    return lambda arguments: [over_rows(arguments, like_x, vectors, results)]


def two_norms(like_x: str, results: str = "") -> Rule:
    return lambda arguments: [over_rows(arguments, like_x.format(i), f"weight{i}", results) for i in (1, 2)]


def ask_locally(op: Any, args: Any, _kwargs: Any) -> None:
    with torch.no_grad():
        op(args[0].to_local())


shards("_norm_fwd", one_norm("x residual", "weight bias", "x x"))
shards("_norm_bwd", one_norm("s dy dsum", "weight", "x vector x vector"))
shards("_rmsnorm_out", one_norm("out x", "weight"))
shards("fused_add_rmsnorm", one_norm("x residual", "weight"))
shards("gemma_fused_add_rmsnorm", one_norm("x residual", "weight"))
shards("dual_rmsnorm", two_norms("x{0}", "x"))
shards("_dual_rmsnorm_bwd", two_norms("x{0} dy{0}", "x vector"))
shards("_dual_rmsnorm_out", two_norms("out{0} x{0}"))
composites("rmsnorm", "add_rmsnorm", "gemma_rmsnorm", "gemma_add_rmsnorm", "layernorm", "add_layernorm")
handles("_refuse_custom_function", ask_locally)
