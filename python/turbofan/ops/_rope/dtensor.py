"""RoPE on DTensors, which may be sharded along any dimension but the last."""

from ..._dtensor import composites, shards
from ..._dtensor.plan import VECTOR, Arguments, Labels, Rule, Work, broadcast, rows

TABLES = {"cos", "sin", "positions"}


def over_heads(names: str, results: str) -> Rule:
    """Each of `results` is "heads" or "vector"."""

    def rule(arguments: Arguments) -> list[Work]:
        heads = rows(next(arguments[name] for name in names.split() if arguments[name] is not None))
        tokens, cos, positions = heads[:-2], arguments["cos"], arguments["positions"]
        # Any rank's positions may pick any row.
        table = broadcast(cos, (None, *tokens, None)) if positions is None else (None, None)
        inputs: dict[str, Labels] = dict.fromkeys(names.split(), heads)
        inputs |= {"q_weight": VECTOR, "k_weight": VECTOR, "cos": table, "sin": table}
        inputs |= {"positions": broadcast(positions, tokens)}
        return [Work(inputs, [heads if kind == "heads" else VECTOR for kind in results.split()])]

    return rule


shards("_rope_fwd", over_heads("q k", "heads heads heads"), TABLES)
shards("_rope_bwd", over_heads("dq dk q k", "heads heads vector vector"), TABLES)
composites("rope", "qk_norm_rope")
