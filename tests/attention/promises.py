"""This family's rows of tests/promises/table.py."""

import torch
import torch.distributed as dist

import turbofan
from tests.attention.cases import FP32, expected_of
from tests.attention.fp8_reference import check_fp8
from tests.attention.torch_reference import torchs_attention
from tests.promises.calls import Operator
from tests.promises.parts import NOT_AN_OPERATOR, activations, by_formula, counting, trained_in, world_size

USP_ONLY = {"layout", "ulysses_group", "ring_group"}
ATTENTION_HINTS = {"deterministic": "It only fixes the order of sums"}
READS_OFFSETS = "The kernels read the offsets themselves"
VARLEN_HINTS = dict.fromkeys(["max_seqlen_q", "max_seqlen_k"], READS_OFFSETS)
FP8_HINTS = {"fp8_config": "The only configs that are accepted mean the same as None"}
GENERAL = {"softcap": 4.0, "window_size": (90, 7), "deterministic": True}
CAUSAL = {"causal": True, "return_lse": True}


def as_attention(given, found, incoming):
    """The problem and the results, as cases.py has them."""
    problem = {name: value for name, value in given.items() if name not in USP_ONLY}
    for shared in problem.keys() & {"cu_seqlens", "max_seqlen"}:
        problem |= dict.fromkeys([f"{shared}_q", f"{shared}_k"], problem.pop(shared))
    named = {{0: "out", 1: "lse"}.get(key, f"d{key}"): t for key, t in found.items()}
    for stacked in problem.keys() & {"qkv", "kv"}:
        problem |= zip(stacked, problem.pop(stacked).unbind(-3), strict=True)
        if stacked in found:
            named |= zip((f"d{name}" for name in stacked), named.pop(f"d{stacked}").unbind(-3), strict=True)
    problem |= {"dout": None, "return_lse": "lse" in named}
    if trained_in(found):
        problem |= {f"d{name}": incoming(named[name]) for name in named.keys() & {"out", "lse"}}
    return problem, named


def judge(given, found, incoming):
    problem, named = as_attention(given, found, incoming)
    expected_of(problem).assert_met_by(named)


def fp8_judge(given, found, incoming):
    check_fp8(*as_attention(given, found, incoming))


def head_options(make, batch, heads):
    seeds = counting(make, batch * heads, torch.int64).view(batch, heads)
    return {
        "dropout_p": 0.2,
        "dropout_seed": seeds,
        "alibi_slopes": counting(make, heads, FP32) / 100,
        "sink": make.normal(heads),
    }


def dense(make, b, s, more_keys=3):
    q, k = activations(make, b, s, 8, 64), make.normal(b, s + more_keys, 4, 64)
    return {"q": q, "k": k, "v": activations(make, *k.shape)} | CAUSAL


def qkvpacked(make, b, s):
    return {"qkv": activations(make, b, s, 3, 4, 64), "window_size": (50, 0)}


def kvpacked(make, b, s):
    inputs = {"q": activations(make, b, s, 8, 64), "kv": make.normal(b, s + 3, 2, 4, 64)}
    hiding = {"seqlens_k": s + 3 - counting(make, b) % 4, "mask": counting(make, s + 3) % 3 > 0}
    return inputs | hiding | {"bias": make.normal(s, s + 3)} | head_options(make, b, 8) | GENERAL


def packing(make, b, room_q, room_k):
    offsets = {"cu_seqlens_q": counting(make, b + 1) * room_q, "cu_seqlens_k": counting(make, b + 1) * room_k}
    return offsets | {"max_seqlen_q": room_q, "max_seqlen_k": room_k}


def varlen(make, b, s, d=20, dv=36):
    """The keys end in padding, and a GPU pads both of these head dims."""
    keys = b * (s + 3) + 9
    inputs = {"q": activations(make, b * s, 8, d), "k": make.normal(keys, 4, d)}
    inputs["v"] = activations(make, keys, 4, dv)
    return inputs | packing(make, b, s, s + 3) | head_options(make, b, 8) | GENERAL


def varlen_qkvpacked(make, b, s):
    inputs = {"qkv": activations(make, b * s, 3, 4, 64), "cu_seqlens": counting(make, b + 1) * s}
    return inputs | {"max_seqlen": s} | CAUSAL


def varlen_kvpacked(make, b, s):
    inputs = {"q": activations(make, b * s, 8, 64), "kv": make.normal(b * (s + 3), 2, 4, 64)}
    return inputs | packing(make, b, s, s + 3) | GENERAL


def as_in_torch(make, b, s):
    query, key, value = (activations(make, b, heads, s, 64) for heads in (8, 4, 4))
    return {"query": query, "key": key, "value": value, "is_causal": True, "enable_gqa": True}


def score_options(make, given):
    """Those of windows, lengths and heads and, for one rank's dense batch, the matrices."""
    q, k = given.get("q", given.get("qkv")), given.get("k", given.get("kv", given.get("qkv")))
    offsets = given.get("cu_seqlens_q", given.get("cu_seqlens"))
    b = len(q) if offsets is None else len(offsets) - 1
    room = given.get("max_seqlen_q", given.get("max_seqlen", q.shape[1] * world_size()))
    options = head_options(make, b, q.shape[-2]) | {
        f"seqlens_{n}": room - 1 - counting(make, b) for n in "qk"
    }
    options["window_size"] = (6, 2)
    if offsets is not None or "layout" in given:
        return options
    return options | {"bias": make.normal(q.shape[1], k.shape[1]), "mask": make.coins(k.shape[1])}


def other_attention(make, given):
    blocks = turbofan.Float8QuantConfig(granularity=turbofan.ScalingGranularity.BLOCKWISE, block_size=64)
    world = dist.group.WORLD
    return {
        "window_size": (2, 0),
        "bias": make.normal(1),
        "mask": make.coins(1),
        "backend": "cudnn",
        "fp8_config": blocks,
        "qkv_format": "sbhd",
        "layout": "contiguous" if given.get("layout") == "zigzag" else "zigzag",
        **{name: None if name in given else world for name in ("ulysses_group", "ring_group")},
    }


def attention(name, arguments, trains, hints=None, **fields):
    fields = {"judge": judge} | fields
    return Operator(
        name,
        arguments,
        trains=tuple(trains.split()),
        casts=tuple(name for name in trains.split() if name not in ("bias", "sink")),
        optional=score_options,
        others=other_attention,
        random={"dropout_p": 0.3, "dropout_seed": None},
        hints=ATTENTION_HINTS | (hints or {}),
        **fields,
    )


ROWS = [
    attention("flash_attn_func", dense, "q k v"),
    attention("flash_attn_qkvpacked_func", qkvpacked, "qkv"),
    attention("flash_attn_kvpacked_func", kvpacked, "q kv bias sink"),
    attention("flash_attn_varlen_func", varlen, "q k v sink", VARLEN_HINTS),
    attention("flash_attn_varlen_qkvpacked_func", varlen_qkvpacked, "qkv", {"max_seqlen": READS_OFFSETS}),
    attention("flash_attn_varlen_kvpacked_func", varlen_kvpacked, "q kv", VARLEN_HINTS),
    Operator(
        "scaled_dot_product_attention",
        as_in_torch,
        by_formula(torchs_attention),
        trains=("query", "key", "value"),
        casts=("query", "key", "value"),
        optional=lambda make, given: {"attn_mask": make.coins(*given["query"].shape[2:3] * 2)},
        random={"dropout_p": 0.3},
    ),
    attention(
        "flash_attn_fp8_func",
        lambda make, b, s: dense(make, b, s) | {"deterministic": True},
        "q k v",
        FP8_HINTS,
        judge=fp8_judge,
    ),
    Operator(
        "attention_backend",
        dense,
        optional=score_options,
        others=other_attention,
        like="flash_attn_func",
        exempt=NOT_AN_OPERATOR,
    ),
]
