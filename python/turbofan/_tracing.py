"""Whether Python may look at a tensor's values."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode


def traces_any_size() -> bool:
    """Whether a graph is being traced in which a tensor's size may depend on the data."""
    return bool(torch.compiler.is_compiling() or torch.jit.is_tracing())  # type: ignore[attr-defined,no-untyped-call]


def can_wait_for(tensor: Tensor) -> bool:
    """Whether the host may read the tensor's values and branch on them. A trace would keep one branch."""
    if traces_any_size() or get_proxy_mode() is not None or tensor.is_meta or is_fake(tensor):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
