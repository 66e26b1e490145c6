"""Holds what operator_calls.run found to each family's independent reference, on one rank."""

import torch

from tests.attention.cases import expected_of
from tests.attention.fp8_reference import check_fp8
from tests.linear import reference as linear_reference
from tests.promises.calls import with_tensors
from tests.quantize import reference as quantize_reference
from tests.support import reference

USP_ONLY = {"layout", "ulysses_group", "ring_group"}


def trained_in(found):
    return [key for key in found if isinstance(key, str)]


def by_formula(definition):
    """`definition` takes the operator's keywords, and gives its results in plain PyTorch."""

    def judge(given, found, incoming):
        def evaluate(arguments):
            leaves = {name: arguments[name].detach().requires_grad_() for name in trained_in(found)}
            results = reference.as_tuple(definition(**arguments | leaves))
            if not leaves:
                return dict(enumerate(results))
            grads = [incoming(found[number]).to(t.dtype) for number, t in enumerate(results)]
            gradients = torch.autograd.grad(results, [*leaves.values()], grads)
            return dict(enumerate(t.detach() for t in results)) | dict(zip(leaves, gradients, strict=True))

        exact = evaluate(with_tensors(lambda t: t.double() if t.is_floating_point() else t, given))
        unfused = evaluate(given)
        assert found.keys() == exact.keys()
        for key, t in found.items():
            assert t.dtype == unfused[key].dtype, key
            reference.assert_accurate(str(key), t, exact[key], unfused[key])

    return judge


def as_attention(given, found, incoming):
    """The problem and the results, as attention_cases.py has them."""
    problem = {name: value for name, value in given.items() if name not in USP_ONLY}
    named = {{0: "out", 1: "lse"}.get(key, f"d{key}"): t for key, t in found.items()}
    for stacked in problem.keys() & {"qkv", "kv"}:
        problem |= zip(stacked, problem.pop(stacked).unbind(2), strict=True)
        if stacked in found:
            named |= zip((f"d{name}" for name in stacked), named.pop(f"d{stacked}").unbind(2), strict=True)
    problem |= {"dout": None, "return_lse": "lse" in named}
    if trained_in(found):
        problem |= {f"d{name}": incoming(named[name]) for name in named.keys() & {"out", "lse"}}
    return problem, named


def attention(given, found, incoming):
    problem, named = as_attention(given, found, incoming)
    expected_of(problem).assert_met_by(named)


def fp8_attention(given, found, incoming):
    check_fp8(*as_attention(given, found, incoming))


def linear(recipe):
    def judge(given, found, incoming):
        operands = given["x"], given["weight"], given["bias"], incoming(found[0])
        expected = linear_reference.products(recipe, *operands)
        linear_reference.assert_same_products([*found.values()], expected[: len(found)])

    return judge


def bit_for_bit(definition):
    def judge(given, found, incoming):
        quantize_reference.assert_same_bits(found.values(), reference.as_tuple(definition(**given)))

    return judge


def quantize_fp8(x, recipe, with_transpose):
    copies = (x, x.T) if with_transpose else (x,)
    return [
        t for copy in copies for t in quantize_reference.quantize_fp8(copy, recipe, quantize_reference.E4M3)
    ]


def quantize_mxfp4(x, hadamard):
    parts = quantize_reference.quantize_mxfp4(x.reshape(-1, x.shape[-1]), rotate=hadamard)
    return [t.view(*x.shape[:-1], -1) for t in parts]


def dual_rmsnorm(x1, weight1, x2, weight2):
    return reference.rmsnorm(x1, weight1), reference.rmsnorm(x2, weight2)


def reduce_norm(x, residual, weight, group, add_in=None, has_partial_norm_out=False, **_):
    y, total = reference.add_rmsnorm(x if add_in is None else x + add_in, residual, weight)
    return (y, total, y) if has_partial_norm_out else (y, total)


def gather_norm(qkv, weight_q, weight_kv, **_):
    q, kv, rest = qkv.tensor_split([len(weight_q), len(weight_q) + len(weight_kv)], 1)
    kv = reference.rmsnorm(kv, weight_kv)
    return torch.cat([q, kv, rest], 1), reference.rmsnorm(q, weight_q), kv
