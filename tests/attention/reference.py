"""Attention with every option in plain PyTorch, and the accuracy promise that is measured against it.

As in reference.py, the one definition is the reference in float64 and the "unfused" result in the
operator's dtype. It takes flash_attn_func's keywords, and flash_attn_varlen_func's for a packed batch.
Results travel in dicts whose keys are out, lse, probs, dq, dk, dv, dbias and dsink.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tests.attention import dropout_reference
from tests.softmax import reference as softmax_reference
from tests.support import reference

# They choose how a result is computed, or whether it is returned, but not its value.
WITHOUT_EFFECT = {
    "backend",
    "deterministic",
    "max_seqlen_q",
    "max_seqlen_k",
    "return_lse",
    "return_attn_probs",
}


class Rows:
    """The queries, or the keys, of a dense or packed batch, seen as `[batch, heads, length, ...]`."""

    def __init__(self, t, offsets, lengths):
        self.packed, self.total = offsets is not None, len(t)
        room = offsets.diff() if self.packed else torch.full((len(t),), t.shape[1], device=t.device)
        self.lengths = (room if lengths is None else lengths).long()
        longest = max([0, *room.tolist()]) if self.packed else t.shape[1]
        self.positions = torch.arange(longest, device=t.device)
        self.real = self.positions < self.lengths[:, None]
        if self.packed:
            self.index = (offsets[:-1, None] + self.positions).where(self.real, 0)

    def take(self, t, heads):
        """From the caller's `[..., length, heads, dim]`. Padding becomes 0, whatever it held."""
        t = (t[self.index] if self.packed else t).where(self.real[:, :, None, None], 0)
        return t.repeat_interleave(heads // t.shape[2], dim=2).transpose(1, 2)

    def give(self, t, padding):
        """The way back."""
        t = t.transpose(1, 2)
        if self.packed:
            return t.new_full((self.total, *t.shape[2:]), padding).index_put(
                (self.index[self.real],), t[self.real]
            )
        return t.where(self.real[:, :, None, None], padding)


@dataclass
class Steps:
    """The forward's intermediate values, each `[batch, heads, rows, columns]`."""

    queries: Rows
    keys: Rows
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    bias_scale: float
    visible: Tensor
    cap_slope: Tensor | float
    weights: Tensor
    sink_weight: Tensor
    dropout_gain: Tensor | float
    probs: Tensor
    out: Tensor
    lse: Tensor


def matmul(a, b):
    """Sums in at least fp32 and rounds once, as torch's own does, which is slow for 16 bits on a CPU."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return (a.to(wide) @ b.to(wide)).to(a.dtype)


def steps(
    q,
    k,
    v,
    *,
    dropout_p=0.0,
    dropout_seed=None,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    bias=None,
    bias_before_scale=False,
    alibi_slopes=None,
    sink=None,
    softcap=0.0,
    mask=None,
    seqlens_q=None,
    seqlens_k=None,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    **others,
):
    assert others.keys() <= WITHOUT_EFFECT, f"unknown options: {others.keys() - WITHOUT_EFFECT}"
    queries, keys, heads = Rows(q, cu_seqlens_q, seqlens_q), Rows(k, cu_seqlens_k, seqlens_k), q.shape[-2]
    q, k, v = queries.take(q, heads), keys.take(k, heads), keys.take(v, heads)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    bias_scale = scale if bias_before_scale else 1.0

    # How far a key lies to the right of its query's diagonal, which ends in the bottom-right corner.
    ahead = keys.positions - queries.positions[:, None] - (keys.lengths - queries.lengths).view(-1, 1, 1, 1)
    left, right = window_size[0], 0 if causal else window_size[1]
    visible = queries.real[:, None, :, None] & keys.real[:, None, None, :]
    if left >= 0:
        visible = visible & (ahead >= -left)
    if right >= 0:
        visible = visible & (ahead <= right)
    if mask is not None:
        visible = visible & mask

    scores, cap_slope = matmul(q, k.mT) * scale, 1.0
    if softcap:
        squashed = torch.tanh(scores / softcap)
        scores, cap_slope = softcap * squashed, 1 - squashed**2
    if bias is not None:
        visible = visible & ~softmax_reference.hides(bias)
        scores = scores + bias.where(visible, 0) * bias_scale
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * ahead.abs().to(
            torch.promote_types(q.dtype, torch.float32)
        )

    # The sink is one more column, which only a call with a sink can see.
    column = (*scores.shape[:3], 1)
    sink_scores = scores.new_zeros(column) if sink is None else sink[:, None, None].expand(column)
    sink_visible = visible.new_zeros(column) if sink is None else sink_scores != -math.inf
    visible = visible.expand(scores.shape)
    weights, lse = softmax_reference.masked_softmax(
        torch.cat([scores, sink_scores], -1), torch.cat([visible, sink_visible], -1)
    )
    weights, sink_weight = weights[..., :-1], weights[..., -1:]

    probs, gain = weights, 1.0
    if dropout_p:
        kept = dropout_reference.kept(dropout_seed, dropout_p, *scores.shape[2:])
        gain = kept.to(torch.promote_types(weights.dtype, torch.float32)) / (1 - dropout_p or 1)
        probs = (weights * gain).to(weights.dtype)
    out = matmul(probs.to(v.dtype), v)
    return Steps(
        queries,
        keys,
        q,
        k,
        v,
        scale,
        bias_scale,
        visible,
        cap_slope,
        weights,
        sink_weight,
        gain,
        probs,
        out,
        lse[..., None],
    )


def attention(q, k, v, return_lse=False, return_attn_probs=False, **options):
    """What flash_attn_func returns or, given `cu_seqlens_q` and `cu_seqlens_k`, flash_attn_varlen_func."""
    s = steps(q, k, v, **options)
    results = [s.queries.give(s.out, 0)]
    if return_lse:
        results.append(s.queries.give(s.lse, -math.inf)[..., 0].mT)
    if return_attn_probs:
        results.append(s.probs.detach())
    return tuple(results) if len(results) > 1 else results[0]


def over_groups(t, kv_heads):
    return t.unflatten(1, (kv_heads, -1)).sum(2)


def magnitudes(s, dout, dlse, bias, kv_heads):
    """For each result, the largest root-sum-square of the terms that one of its elements sums."""
    heads = s.q.shape[1]
    dout = torch.zeros_like(s.out) if dout is None else s.queries.take(dout, heads)
    dlse = 0.0 if dlse is None else s.queries.take(dlse.mT[..., None], heads).where(s.lse.isfinite(), 0)

    row_term = dlse - (dout * s.out).sum(-1, keepdim=True)
    dscores = s.weights * (dout @ s.v.mT * s.dropout_gain + row_term)
    out_squares = s.probs**2 @ s.v**2 + s.out**2
    row_term_squares = (dout**2 * out_squares).sum(-1, keepdim=True)
    dscore_squares = dscores**2 + s.weights**2 * row_term_squares
    to_logits = s.scale * s.cap_slope

    squares = {
        "out": out_squares,
        "lse": (s.weights * (1 + s.scale**2 * s.q**2 @ s.k.mT**2)).sum(-1),
        "dq": (dscores * to_logits) ** 2 @ s.k**2 + row_term_squares * (s.weights * to_logits @ s.k) ** 2,
        "dk": over_groups((dscore_squares * to_logits**2).mT @ s.q**2, kv_heads),
        "dv": over_groups(s.probs.mT**2 @ dout**2, kv_heads),
        "dsink": (s.sink_weight**2 * (row_term**2 + row_term_squares)).sum((0, 2, 3)),
    }
    if bias is not None:
        squares["dbias"] = s.bias_scale**2 * dscore_squares.sum_to_size(bias.shape)
    return {name: math.sqrt(reference.largest(t)) for name, t in squares.items()}


def certain_zeros(s, bias, kv_heads):
    """For each result, the elements to which nothing contributes. These allow no error."""
    blind_queries = s.queries.give(~s.visible.any(-1, keepdim=True), True)
    unseen_keys = s.keys.give(over_groups(s.visible.any(-2)[..., None], kv_heads) == 0, True)
    zeros = {
        "out": blind_queries,
        "dq": blind_queries,
        "dk": unseen_keys,
        "dv": unseen_keys,
        "probs": s.probs == 0,
    }
    if bias is not None:
        zeros["dbias"] = s.visible.int().sum_to_size(bias.shape) == 0
    return zeros


def results(function, q, k, v, dout, dlse=None, *, frozen=(), **options):
    """Calls `function`, and differentiates it for each of q, k, v, bias and sink that is not `frozen`.

    `dout` or `dlse` is None where the loss does not use that result. `dlse` implies `return_lse`.
    """
    options |= {"q": q, "k": k, "v": v} | ({} if dlse is None else {"return_lse": True})
    trained = [n for n in ("q", "k", "v", "bias", "sink") if options.get(n) is not None and n not in frozen]
    options |= {name: options[name].detach().requires_grad_() for name in trained}
    names = [
        "out",
        *(["lse"] * options.get("return_lse", False)),
        *(["probs"] * options.get("return_attn_probs", False)),
    ]
    found = dict(zip(names, reference.as_tuple(function(**options)), strict=True))
    grads = {name: grad for name, grad in (("out", dout), ("lse", dlse)) if grad is not None}
    if grads and trained:
        gradients = torch.autograd.grad(
            [found[name] for name in grads],
            [options[name] for name in trained],
            [grad.to(found[name].dtype) for name, grad in grads.items()],
            materialize_grads=True,
        )
        found |= {f"d{name}": gradient for name, gradient in zip(trained, gradients, strict=True)}
    return {name: t.detach() for name, t in found.items()}


def in_float64(name, value):
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return value
    wide = value.detach().double()
    # A dtype's minimum hides its key only in that dtype.
    return wide.masked_fill(softmax_reference.hides(value), -math.inf) if name == "bias" else wide


class Expected:
    """The accuracy promise for one call, whose arguments are those of `results`."""

    def __init__(self, q, k, v, dout, dlse=None, *, frozen=(), **options):
        arguments = {"q": q, "k": k, "v": v, "dout": dout, "dlse": dlse} | options
        wide = {name: in_float64(name, value) for name, value in arguments.items()}
        self.dtype = q.dtype
        self.exact = results(attention, frozen=frozen, **wide)
        self.unfused = results(attention, frozen=frozen, **arguments)
        dout, dlse = wide.pop("dout"), wide.pop("dlse")
        s, bias, kv_heads = steps(**wide), wide.get("bias"), k.shape[-2]
        self.magnitudes = magnitudes(s, dout, dlse, bias, kv_heads)
        self.zeros = certain_zeros(s, bias, kv_heads)

    def assert_met_by(self, actual, without=()):
        assert actual.keys() == self.exact.keys() - set(without)
        faults = []
        for name, t in actual.items():
            dtype = torch.float32 if name in ("lse", "probs") else self.unfused[name].dtype
            assert t.dtype == dtype, f"{name} is {t.dtype}, not {dtype}"
            # An fp32 result of a 16-bit call is still made from 16-bit values.
            coarsest = max(dtype, self.dtype, key=lambda candidate: torch.finfo(candidate).eps)
            faults.append(
                reference.inaccuracy(
                    name, t, self.exact[name], self.unfused[name], self.magnitudes.get(name, 0.0), coarsest
                )
            )
            if name in self.zeros and ((t != 0) & self.zeros[name]).any():
                faults.append(f"{name} is not 0 everywhere that nothing contributes to it")
        assert not any(faults), "\n".join(filter(None, faults))


def assert_matches(function, *tensors, **options):
    """Checks every result and gradient of `function`, and returns them. Arguments as for `results`."""
    actual = results(function, *tensors, **options)
    Expected(*tensors, **options).assert_met_by(actual)
    return actual
