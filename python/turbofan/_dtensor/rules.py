"""Which dimensions can be sharded, for each operator below autograd. The public ones are made of these."""

from functools import partial

from torch import Tensor

from .plan import Arguments, Cut, Labels, Parts, Rule, Work

BATCH, HEADS, KV_HEADS = "batch", "heads", "kv heads"
VECTOR: Labels = (None,)


def rows(x: Tensor) -> Labels:
    return (*(f"dim {dim}" for dim in range(x.dim() - 1)), None)


def broadcast(tensor: Tensor | None, labels: Labels) -> Labels:
    if tensor is None:
        return ()
    aligned = zip(tensor.shape, labels[len(labels) - tensor.dim() :], strict=True)
    return tuple(None if size == 1 else label for size, label in aligned)


# ---- Attention


def cut_attention(heads: int, kv_heads: int, label: str, ranks: int, parts: Parts) -> Cut:
    """Each rank's query heads must be whole groups, or all share one KV head."""
    if label == BATCH:
        return {BATCH}
    kv_heads_left = kv_heads // parts[KV_HEADS]
    if heads == kv_heads or kv_heads_left % ranks == 0:
        return {HEADS, KV_HEADS}
    return {HEADS} if kv_heads_left == 1 else set()


def attention(arguments: Arguments, is_backward: bool) -> list[Work]:
    q = arguments["q"]
    k = q if arguments["k"] is None else arguments["k"]
    # Sequences that lie end to end have no batch dimension to cut.
    is_varlen = arguments["offsets_q"] is not None
    batch = None if is_varlen else BATCH

    def operand(rank: int, heads: str) -> Labels:
        return (batch, *[None] * (rank - 3), heads, None)

    scores = (batch, HEADS, None, None)
    out = operand(3 if is_varlen else 4, HEADS)
    lse = (HEADS, None) if is_varlen else (batch, HEADS, None)
    differentiable = {
        "q": operand(q.dim(), HEADS),
        "k": operand(k.dim(), KV_HEADS),
        "v": operand(k.dim(), KV_HEADS),
        "bias": broadcast(arguments["bias"], scores),
        "sink": (HEADS,),
    }
    slopes = arguments["slopes"]
    others: dict[str, Labels] = {
        "mask": broadcast(arguments["mask"], scores),
        "slopes": (HEADS,) if slopes is None or slopes.dim() == 1 else (batch, HEADS),
        "seed": (batch, HEADS),
        **dict.fromkeys(["offsets_q", "offsets_k"], VECTOR),
        **dict.fromkeys(["lengths_q", "lengths_k"], (batch,)),
        **dict.fromkeys(["out", "dout"], out),
        **dict.fromkeys(["lse", "dlse"], lse),
    }
    results = list(differentiable.values()) if is_backward else [out, lse, scores]
    return [Work(differentiable | others, results, partial(cut_attention, q.size(-2), k.size(-2)))]


# ---- Norms and softmax


def over_rows(arguments: Arguments, like_x: str, vectors: str = "", results: str = "") -> Work:
    """The strings list names. Each of `results` is "x" or "vector"."""
    names = like_x.split()
    x = rows(arguments[names[0]])
    inputs = dict.fromkeys(names, x) | dict.fromkeys(vectors.split(), VECTOR)
    return Work(inputs, [x if kind == "x" else VECTOR for kind in results.split()])


def one_norm(like_x: str, vectors: str, results: str = "") -> Rule:
    return lambda arguments: [over_rows(arguments, like_x, vectors, results)]


def two_norms(like_x: str, results: str = "") -> Rule:
    return lambda arguments: [over_rows(arguments, like_x.format(i), f"weight{i}", results) for i in (1, 2)]


def softmax(arguments: Arguments) -> list[Work]:
    x = rows(arguments["x"])
    return [Work({"x": x} | {name: broadcast(arguments.get(name), x) for name in ("bias", "mask")}, [x])]


RULES: dict[str, Rule] = {
    "_attn_fwd": partial(attention, is_backward=False),
    "_attn_bwd": partial(attention, is_backward=True),
    "_norm_fwd": one_norm("x residual", "weight bias", "x x"),
    "_norm_bwd": one_norm("s dy dsum", "weight", "x vector x vector"),
    "_rmsnorm_out": one_norm("out x", "weight"),
    "fused_add_rmsnorm": one_norm("x residual", "weight"),
    "gemma_fused_add_rmsnorm": one_norm("x residual", "weight"),
    "dual_rmsnorm": two_norms("x{0}", "x"),
    "_dual_rmsnorm_bwd": two_norms("x{0} dy{0}", "x vector"),
    "_dual_rmsnorm_out": two_norms("out{0} x{0}"),
    "scaled_softmax": softmax,
    "_softmax_bwd": one_norm("y dy", "", "x x"),
}
