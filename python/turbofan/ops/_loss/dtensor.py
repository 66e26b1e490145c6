"""The losses on DTensors, whose tokens may be sharded. Classes are gathered: `group` splits those."""

from ..._dtensor import composites, shards
from ..._dtensor.plan import VECTOR, Arguments, Labels, Work, broadcast, rows

MATRIX: Labels = (None, None)


def over_tokens(arguments: Arguments, first: str, results: str) -> list[Work]:
    """`results` names the input that each is labelled like."""
    row = rows(arguments[first])
    labels = {first: row, "target": row[:-1], "tokens": row, "kept": row, "weight": MATRIX, "bias": VECTOR}
    labels["dlosses"] = broadcast(arguments.get("dlosses"), row[:-1])
    return [Work(labels, [labels[name] for name in results.split()])]


def reduction(arguments: Arguments) -> list[Work]:
    """Every rank adds up all losses, so a mean has the right divisor."""
    return [Work({name: (None,) * arguments[name].dim() for name in ("losses", "tokens")}, [(), ()])]


def scaling(arguments: Arguments) -> list[Work]:
    labels = rows(arguments["gradient"])
    return [Work({"gradient": labels, "factor": ()}, [labels])]


shards("_cross_entropy_fwd", lambda arguments: over_tokens(arguments, "logits", "target tokens"), {"target"})
shards("_cross_entropy_bwd", lambda arguments: over_tokens(arguments, "logits", "logits"))
shards(
    "_linear_loss_fwd",
    lambda arguments: over_tokens(arguments, "x", "target tokens target kept x weight bias"),
    {"target"},
)
shards("_linear_loss_bwd", lambda arguments: over_tokens(arguments, "x", "x weight bias"))
shards("_reduce_losses", reduction)
shards("_scale_gradient", scaling)
composites("cross_entropy", "linear_cross_entropy", "_head_loss")
