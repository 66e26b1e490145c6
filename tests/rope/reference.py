"""RoPE in plain PyTorch."""

import torch


def tables(make, rows, pairs, dtype=torch.float32):
    angles = 100 * torch.rand(*rows, pairs)
    return angles.cos().to(make.device, dtype), angles.sin().to(make.device, dtype)


def rope(x, cos, sin, *, positions=None, interleaved=False):
    if cos.dim() == 2:
        rows = slice(x.shape[-3]) if positions is None else positions
        cos, sin = cos[rows], sin[rows]
    cos, sin, r = cos[..., None, :].to(x.dtype), sin[..., None, :].to(x.dtype), 2 * cos.shape[-1]
    a, b = (x[..., :r:2], x[..., 1:r:2]) if interleaved else (x[..., : r // 2], x[..., r // 2 : r])
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2).reshape(*x.shape[:-1], r), x[..., r:]], -1)


def head_norm(x, weight, eps, zero_centered):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normalised = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    gain = 1 if weight is None else weight.to(wide.dtype) + zero_centered
    return (normalised * gain).to(x.dtype)


def qk_norm_rope(q, k, q_weight, k_weight, cos, sin, eps=1e-6, *, zero_centered=False, **options):
    return tuple(
        rope(head_norm(x, weight, eps, zero_centered), cos, sin, **options)
        for x, weight in ((q, q_weight), (k, k_weight))
    )
