"""AdamW with clipping, beside torch's in float64."""

from functools import partial

import torch

from .. import optim
from .errors import Cases


def _steps(device: str, dtype: torch.dtype) -> float:
    """Three steps, of which each moves a weight by up to the learning rate."""
    starts = [torch.randn(size, dtype=dtype) for size in (5, 1001, 70000)]
    ours, exact = [x.to(device, copy=True) for x in starts], [x.double() for x in starts]
    optimizers = optim.AdamW(ours, 0.1, max_grad_norm=1.0), torch.optim.AdamW(exact, 0.1)
    for step in range(3):
        for own, wide in zip(ours, exact, strict=True):
            gradient = 4**step * torch.randn(own.shape, dtype=dtype)
            own.grad, wide.grad = gradient.to(device), gradient.double()
        torch.nn.utils.clip_grad_norm_(exact, 1.0)
        for optimizer in optimizers:
            optimizer.step()
    actual, expected = torch.cat(ours).cpu().double(), torch.cat(exact)
    return float(((actual - expected).abs() / (1e-5 + torch.finfo(dtype).eps * expected.abs())).max())


def cases(device: str) -> Cases:
    for dtype in (torch.bfloat16, torch.float32):
        yield "AdamW", f"{dtype}", partial(_steps, device, dtype)
