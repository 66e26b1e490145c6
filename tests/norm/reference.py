"""The norms in plain PyTorch, in the dtype of their inputs."""

import torch


def gain(weight, zero_centered, dtype):
    return 1 if weight is None else weight.to(dtype) + 1 if zero_centered else weight.to(dtype)


def rmsnorm(x, weight, eps=1e-6, zero_centered=False):
    """As torch's own, this keeps its statistics in at least fp32."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normalised = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (normalised * gain(weight, zero_centered, wide.dtype)).to(x.dtype)


def rounded_sum(x, residual, sum_dtype):
    """`sum_dtype` is the residual's real dtype, to which the sum is rounded even in float64."""
    total = x.to(residual.dtype) + residual
    return total if sum_dtype is None else total + (total.to(sum_dtype).to(total.dtype) - total).detach()


def add_rmsnorm(x, residual, weight, eps=1e-6, zero_centered=False, sum_dtype=None):
    total = rounded_sum(x, residual, sum_dtype)
    return rmsnorm(total, weight, eps, zero_centered).to(x.dtype), total


def layernorm(x, weight, bias=None, eps=1e-6, zero_centered=False):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - wide.mean(-1, keepdim=True)
    y = rmsnorm(centred, weight, eps, zero_centered)
    return (y if bias is None else y + bias).to(x.dtype)


def add_layernorm(x, residual, weight, bias=None, eps=1e-6, zero_centered=False, sum_dtype=None):
    total = rounded_sum(x, residual, sum_dtype)
    return layernorm(total, weight, bias, eps, zero_centered).to(x.dtype), total
