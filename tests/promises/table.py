"""Every public operator, with a typical call. The test_promise_*.py files hold each row to each promise."""

import functools
from dataclasses import replace

import torch
import torch.distributed as dist

import turbofan
from tests.attention.cases import FP32
from tests.linear.reference import FP8, MXFP4
from tests.promises import judges
from tests.promises.calls import Operator, Promise
from tests.quantize import reference as quantize_reference
from tests.support import reference
from tests.usp.cases import Grid

# ---- Exemptions

NO_TENSORS = "They return no tensor"
IN_PLACE = "They overwrite `x` and `residual`, and raise if a gradient is needed"
CONSTANT = "Their results carry no gradient"
SATURATES = "They saturate, and a NaN or an infinity spoils the scale"
ONE_STRIDE = "Leading dimensions that do not merge into one stride are copied"
DENSE_CODES = "`data` and `scale` are copied unless they are contiguous"
TRAVELS = "What travels between ranks is copied into a dense buffer"

SPEED_ONLY = {"enable_pdl": "It only schedules the launch"}
ATTENTION_HINTS = {"deterministic": "It only fixes the order of sums"}
VARLEN_HINTS = dict.fromkeys(["max_seqlen_q", "max_seqlen_k"], "The kernels read the offsets themselves")
FP8_HINTS = {"fp8_config": "The only configs that are accepted mean the same as None"}
FORMAT_HINT = {"qkv_format": "Strides give the memory order"}


def exempt(reason, *promises):
    return dict.fromkeys(promises, reason)


NOT_AN_OPERATOR = exempt(NO_TENSORS, *(promise for promise in Promise if promise != Promise.REFUSALS))
COMMUNICATES = exempt(TRAVELS, Promise.SLICES, Promise.TRANSPOSES)

# ---- Arguments


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def own_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def activations(make, *shape):
    """With the first two dimensions swapped in memory, as Megatron has them."""
    return make.normal(shape[1], shape[0], *shape[2:]).transpose(0, 1)


def counting(make, count, dtype=torch.int32):
    return torch.arange(count, dtype=dtype, device=make.device)


def head_options(make, batch, heads):
    seeds = counting(make, batch * heads, torch.int64).view(batch, heads)
    return {
        "dropout_p": 0.2,
        "dropout_seed": seeds,
        "alibi_slopes": counting(make, heads, FP32) / 100,
        "sink": make.normal(heads),
    }


GENERAL = {"softcap": 4.0, "window_size": (90, 7), "deterministic": True}
CAUSAL = {"causal": True, "return_lse": True}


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


def usp_options(grid):
    """Deterministic, since a ring adds up rounded parts of dq, which would magnify a last bit's change."""
    return {"deterministic": True} | (grid.arguments() if world_size() > 1 else {"layout": grid.layout})


def dense_usp(grid):
    return lambda make, b, s: dense(make, b, 2 * s, 0) | {"sink": make.normal(8)} | usp_options(grid)


def varlen_usp(make, b, s):
    inputs = {name: t[0] for name, t in dense(make, 1, 2 * b * s, 0).items() if name in "qkv"}
    room = 2 * s * world_size()
    return inputs | packing(make, b, room, room) | CAUSAL | usp_options(Grid(1, 2, "zigzag"))


def score_options(make, given):
    """Those of windows, lengths and heads and, for one rank's dense batch, the matrices."""
    q, k = given.get("q", given.get("qkv")), given.get("k", given.get("kv", given.get("qkv")))
    b = len(given["cu_seqlens_q"]) - 1 if "cu_seqlens_q" in given else len(q)
    room = given.get("max_seqlen_q", q.shape[1] * world_size())
    options = head_options(make, b, q.shape[-2]) | {
        f"seqlens_{n}": room - 1 - counting(make, b) for n in "qk"
    }
    options["window_size"] = (6, 2)
    if given.keys() & {"cu_seqlens_q", "layout"}:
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
    fields = {"judge": judges.attention} | fields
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


def usp(grid):
    fields = {"ranks": grid.size, "variant": str(grid), "exempt": COMMUNICATES}
    return attention("flash_attn_usp_func", dense_usp(grid), "q k v sink", FORMAT_HINT, **fields)


def norm(name, definition, rows="x", vectors="weight", **options):
    def arguments(make, b, s):
        given = {name: make.normal(b, s, 64) for name in rows.split()} | {"x": activations(make, b, s, 64)}
        return given | {name: make.normal(64) for name in vectors.split()} | options

    return Operator(
        name,
        arguments,
        judges.by_formula(definition),
        trains=(*rows.split(), *vectors.split()),
        others=lambda make, given: {"out": torch.zeros_like(given["x"])},
        hints={} if "layernorm" in name else SPEED_ONLY,
    )


def in_place(name, definition):
    exemptions = exempt(IN_PLACE, Promise.UNTOUCHED, Promise.BACKWARD)
    return replace(
        norm(name, definition, "x residual"), trains=(), writes=("x", "residual"), exempt=exemptions
    )


def dual(make, b, s):
    first = {"x1": activations(make, b, s, 64), "weight1": make.normal(64)}
    return first | {"x2": activations(make, b, s, 24), "weight2": make.normal(24)}


def linear(name, recipe, others, **fields):
    def arguments(make, b, s):
        given = {"x": activations(make, b, s, 200), "weight": make.normal(136, 200), "bias": make.normal(136)}
        return given | recipe.options

    operands = ("x", "weight", "bias")
    fields |= {"trains": operands, "casts": operands, "exempt": exempt(ONE_STRIDE, Promise.TRANSPOSES)}
    return Operator(name, arguments, judges.linear(recipe), others=lambda make, given: others, **fields)


def quantizer(name, options, others, **fields):
    return Operator(
        name,
        lambda make, b, s: {"x": make.normal(b * s, 200)} | options,
        judges.bit_for_bit(getattr(judges, name)),
        others=lambda make, given: others,
        exempt=exempt(CONSTANT, Promise.BACKWARD)
        | exempt(SATURATES, Promise.OVERFLOW)
        | exempt(ONE_STRIDE, Promise.TRANSPOSES),
        **fields,
    )


def dequantizer(name, others, **options):
    def arguments(make, b, s):
        data, scale = getattr(turbofan, name.removeprefix("de"))(
            4 * make.normal(b * s, 200, dtype=FP32), **options
        )
        return {"data": data, "scale": scale, "dtype": make.dtype} | options

    return Operator(
        name,
        arguments,
        judges.bit_for_bit(getattr(quantize_reference, name)),
        others=lambda make, given: {"dtype": FP32} | others,
        exempt=exempt(CONSTANT, Promise.BACKWARD) | exempt(DENSE_CODES, Promise.SLICES, Promise.TRANSPOSES),
    )


def collective(name, definition, shapes, variant="", **options):
    """`shapes` gives the tensors' from the number of all tokens and of this rank's."""

    def arguments(make, b, s):
        size = world_size()
        tensors = shapes(b * s, (b * s + size - 1 - own_rank()) // size)
        counted = {"total_num_tokens": b * s} if "qkv" in tensors else {}
        given = {name: make.normal(*shape) for name, shape in tensors.items()}
        return given | counted | {"group": dist.group.WORLD if size > 1 else (0,)} | options

    return Operator(
        name,
        arguments,
        judges.by_formula(definition),
        trains=tuple(shapes(1, 1)),
        others=lambda make, given: {"group": (own_rank(),)},
        ranks=2,
        variant=variant,
        exempt=COMMUNICATES,
    )


gemma_rmsnorm = functools.partial(reference.rmsnorm, zero_centered=True)
gemma_add_rmsnorm = functools.partial(reference.add_rmsnorm, zero_centered=True)

TABLE = [
    attention("flash_attn_func", dense, "q k v"),
    attention("flash_attn_qkvpacked_func", qkvpacked, "qkv"),
    attention("flash_attn_kvpacked_func", kvpacked, "q kv bias sink"),
    attention("flash_attn_varlen_func", varlen, "q k v sink", VARLEN_HINTS),
    attention(
        "flash_attn_fp8_func",
        lambda make, b, s: dense(make, b, s) | {"deterministic": True},
        "q k v",
        FP8_HINTS,
        judge=judges.fp8_attention,
    ),
    usp(Grid(1, 2, "zigzag")),
    usp(Grid(2, 1)),
    usp(Grid(2, 2, "zigzag")),
    attention(
        "flash_attn_fp8_usp_func",
        dense_usp(Grid(2, 1)),
        "q k v sink",
        FP8_HINTS,
        judge=judges.fp8_attention,
        ranks=2,
        exempt=COMMUNICATES,
    ),
    attention("flash_attn_varlen_usp_func", varlen_usp, "q k v", VARLEN_HINTS, ranks=2, exempt=COMMUNICATES),
    Operator(
        "attention_backend",
        dense,
        optional=score_options,
        others=other_attention,
        like="flash_attn_func",
        exempt=NOT_AN_OPERATOR,
    ),
    norm("rmsnorm", reference.rmsnorm),
    norm("gemma_rmsnorm", gemma_rmsnorm),
    norm("add_rmsnorm", reference.add_rmsnorm, "x residual"),
    norm("gemma_add_rmsnorm", gemma_add_rmsnorm, "x residual"),
    norm("layernorm", reference.layernorm, vectors="weight bias", zero_centered=True),
    norm("add_layernorm", reference.add_layernorm, "x residual", "weight bias"),
    in_place("fused_add_rmsnorm", reference.add_rmsnorm),
    in_place("gemma_fused_add_rmsnorm", gemma_add_rmsnorm),
    Operator(
        "dual_rmsnorm",
        dual,
        judges.by_formula(judges.dual_rmsnorm),
        trains=("x1", "weight1", "x2", "weight2"),
        others=lambda make, given: {f"out{n}": torch.zeros_like(given[f"x{n}"]) for n in (1, 2)},
        hints=SPEED_ONLY,
    ),
    Operator(
        "scaled_softmax",
        lambda make, b, s: {"x": activations(make, b, s, s + 3), "scale": 3.0, "causal": True},
        judges.by_formula(reference.scaled_softmax),
        trains=("x",),
        optional=lambda make, given: {
            "bias": make.normal(*given["x"].shape[1:]),
            "mask": make.coins(given["x"].shape[-1]),
        },
    ),
    linear("fp8_linear", FP8[-1], {"recipe": "rowwise", "format": "e4m3"}),
    linear("mxfp4_linear", MXFP4[0], {"backward_precision": "fp8"}, random={"stochastic_rounding": True}),
    quantizer(
        "quantize_fp8",
        {"recipe": "rowwise", "with_transpose": True},
        {"recipe": "blockwise", "dtype": torch.float8_e5m2},
    ),
    quantizer(
        "quantize_mxfp4", {"hadamard": True}, {"scale_rule": "floor"}, random={"stochastic_rounding": True}
    ),
    dequantizer("dequantize_fp8", {"recipe": "rowwise"}, recipe="blockwise_2d"),
    dequantizer("dequantize_mxfp4", {}),
    collective(
        "allreduce_residual_rmsnorm",
        judges.reduce_norm,
        lambda tokens, own: {"x": (tokens, 264), "residual": (tokens, 264), "weight": (264,)},
    ),
    collective(
        "allreduce_residual_rmsnorm",
        judges.reduce_norm,
        lambda tokens, own: {"x": (tokens, 264), "residual": (own, 264), "weight": (264,)},
        "scattered",
        residual_reduce_scattered=True,
        has_partial_norm_out=True,
    ),
    collective(
        "reducescatter_residual_rmsnorm",
        judges.reduce_norm,
        lambda tokens, own: {
            "x": (tokens, 264),
            "residual": (own, 264),
            "weight": (264,),
            "add_in": (own, 264),
        },
    ),
    collective(
        "allgather_dual_rmsnorm",
        judges.gather_norm,
        lambda tokens, own: {"qkv": (own, 280), "weight_q": (200,), "weight_kv": (64,)},
    ),
    Operator(
        "enable_peer_memory", lambda make, b, s: {"group": (0,), "max_bytes": 1024}, exempt=NOT_AN_OPERATOR
    ),
]
