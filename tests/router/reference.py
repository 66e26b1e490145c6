"""Routing in plain PyTorch. Scores are in float64 for such logits, and else in fp32."""

import math

import torch

from tests.support import reference

SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


def best(values, count):
    return values.sort(descending=True, stable=True).indices[..., :count]


def choose(logits, top_k, score="softmax", bias=None, groups=1, top_groups=1, group_top_k=None, **_):
    if bias is None and groups == top_groups:
        return best(logits, top_k)
    values = SCORES[score](logits.double()) + (0 if bias is None else bias.double())
    by_group = values.unflatten(-1, (groups, -1))
    ranks = by_group.topk(group_top_k or max(top_k // top_groups, 1)).values.sum(-1)
    size = by_group.shape[-1]
    kept = best(ranks, top_groups).sort().values
    candidates = (kept[..., None] * size + torch.arange(size, device=logits.device)).flatten(-2)
    return candidates.gather(-1, best(values.gather(-1, candidates), top_k))


def weigh(logits, experts, score="softmax", normalize=True, scale=1.0, **_):
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if score == "softmax" and normalize:  # the same, with no sum that could underflow
        return scale * logits.gather(-1, experts).softmax(-1)
    scores = SCORES[score](logits).gather(-1, experts)
    return scale * (scores / (scores.sum(-1, keepdim=True) + 1e-20) if normalize else scores)


def judge(given, found, incoming):
    """`found` has the weights, the experts and perhaps the gradient of "logits"."""
    logits, options = given["logits"], {name: value for name, value in given.items() if name != "logits"}
    experts = choose(logits, **options)
    assert found[1].dtype == torch.int32
    assert torch.equal(found[1].long(), experts)
    dweights = incoming(found[0])
    exact, unfused = (
        reference.results_and_gradients(lambda t: weigh(t, experts, **options), [logits], [dweights], dtype)
        for dtype in (torch.float64, None)
    )
    assert found[0].dtype == torch.float32
    reference.assert_accurate("weights", found[0], exact[0], unfused[0])
    if "logits" in found:
        assert found["logits"].dtype == logits.dtype
        terms = reference.largest(exact[0] * dweights) * math.sqrt(2)  # which cancel under equal dweights
        reference.assert_accurate("dlogits", found["logits"], exact[1], unfused[1], terms)
