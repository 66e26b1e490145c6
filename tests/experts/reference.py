"""Grouped layers as a loop over the experts: in the dtype of their inputs, or on FP8 operands in float64."""

import torch
import torch.nn.functional as F

from tests.glu.reference import packed_glu
from tests.linear.reference import products


def each(bias, count):
    return [None] * count if bias is None else bias.unbind()


def groups_of(x, group_sizes):
    """And last, the rows in none."""
    sizes = group_sizes.tolist()
    return x.split([*sizes, len(x) - sum(sizes)])


def grouped_linear(x, weight, group_sizes, bias=None):
    *groups, rest = groups_of(x, group_sizes)
    results = map(F.linear, groups, weight.unbind(), each(bias, len(weight)))
    return torch.cat([*results, x.new_zeros(len(rest), weight.shape[1])])


def each_expert(experts, gate_up, down, gate_up_bias, down_bias):
    """Its routes' tokens and slots, and the weight and bias of both its layers."""
    routes = ((experts == e).nonzero(as_tuple=True) for e in range(len(down)))
    first = zip(gate_up.unbind(), each(gate_up_bias, len(down)), strict=True)
    return zip(routes, first, zip(down.unbind(), each(down_bias, len(down)), strict=True), strict=True)


def moe_experts(x, experts, weights, gate_up, down, gate_up_bias=None, down_bias=None, **options):
    y = torch.zeros_like(x)
    for (tokens, slots), first, second in each_expert(experts, gate_up, down, gate_up_bias, down_bias):
        rows = F.linear(packed_glu(F.linear(x[tokens], *first), **options), *second)
        y = y.index_add(0, tokens, (weights[tokens, slots, None] * rows).to(x.dtype))
    return y


def fp8_grouped_linear(recipe, x, weight, group_sizes, bias, dy):
    """y, dx, dweight and dbias. Each group is quantised alone."""
    (*groups, rest), (*gradients, drest) = groups_of(x, group_sizes), groups_of(dy, group_sizes)
    y, dx, dweight, dbias = zip(
        *(products(recipe, *operands) for operands in zip(groups, weight, bias, gradients, strict=True)),
        strict=True,
    )
    y, dx = torch.cat([*y, torch.zeros(drest.shape)]), torch.cat([*dx, torch.zeros(rest.shape)])
    return [y, dx, torch.stack(dweight), torch.stack(dbias)]


def fp8_moe_experts(recipe, dy, x, experts, weights, gate_up, down, gate_up_bias, down_bias, **options):
    """y and the gradients, on the CPU. What passes from one product to another is rounded to x's dtype."""
    y, dx, dweights = (torch.zeros(t.shape, dtype=torch.float64) for t in (x, x, weights))
    dtype, stacks = x.dtype, []
    for (tokens, slots), first, second in each_expert(experts, gate_up, down, gate_up_bias, down_bias):
        rows, drows, s = x[tokens], dy[tokens], weights[tokens, slots, None].double()
        unused = rows.new_zeros(len(rows), gate_up.shape[1])
        h = products(recipe, rows, *first, unused)[0].to(dtype).double().requires_grad_()
        a = packed_glu(h, **options)
        results, da, *_ = products(recipe, a.detach().to(dtype), *second, drows)
        da = da.to(dtype).double()
        (dh,) = torch.autograd.grad(a, h, s * da)
        _, dgathered, dgate_up, dgate_up_bias = products(recipe, rows, *first, dh.to(dtype))
        ddown = products(recipe, (s * a).detach().to(dtype), *second, drows)[2]
        y.index_add_(0, tokens, s * results)
        dx.index_add_(0, tokens, dgathered)
        dweights[tokens, slots] = (da * a.detach()).sum(1) + drows.double() @ second[1].double()
        stacks.append((dgate_up, ddown, dgate_up_bias, (s * drows).sum(0)))
    return [y, dx, dweights, *map(torch.stack, zip(*stacks, strict=True))]
