"""Attention on DTensors, which may be sharded along the batch and the heads."""

from functools import partial

from ..._dtensor import composites, shards
from ..._dtensor.plan import VECTOR, Arguments, Cut, Labels, Parts, Work, broadcast

BATCH, HEADS, KV_HEADS = "batch", "heads", "kv heads"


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
    remainder = (*lse, None)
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
        "remainder": remainder,
    }
    results = list(differentiable.values()) if is_backward else [out, lse, scores, remainder]
    return [Work(differentiable | others, results, partial(cut_attention, q.size(-2), k.size(-2)))]


MAY_BE_PLAIN = {"mask", "slopes", "seed", "offsets_q", "offsets_k", "lengths_q", "lengths_k"}
shards("_attn_fwd", partial(attention, is_backward=False), MAY_BE_PLAIN)
shards("_attn_bwd", partial(attention, is_backward=True), MAY_BE_PLAIN)
composites(
    *("flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_kvpacked_func", "flash_attn_fp8_func"),
    *("flash_attn_varlen_func", "_flash_attn_varlen_fp8_func", "attention_backend"),
    *("flash_attn_varlen_qkvpacked_func", "flash_attn_varlen_kvpacked_func"),
    *("scaled_dot_product_attention", "_lower_right_attention"),
)
