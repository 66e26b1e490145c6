"""What torch is doing around a call: whether it traces, captures or runs a backward."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from ._compat.torch import IS_FAKE, PROXY_MODE

is_fake: Callable[[Tensor], bool] = IS_FAKE.get(lambda t: type(t) not in (Tensor, torch.nn.Parameter))
_proxy_mode = PROXY_MODE.get(lambda: "unknown")
_tracker = ModuleTracker()


def in_backward() -> bool:
    return bool(_tracker.is_bw)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Traced, torch 2.11's function would say True under `torch.compile` too."""
    return torch.compiler.is_exporting()


def traces_any_size() -> bool:
    """Whether a graph is being traced in which a tensor's size may depend on the data."""
    return bool(torch.compiler.is_compiling() or torch.jit.is_tracing())  # type: ignore[attr-defined,no-untyped-call]


def can_wait_for(tensor: Tensor) -> bool:
    """Whether the host may read the tensor's values and branch on them. A trace would keep one branch."""
    if traces_any_size() or _proxy_mode() is not None or tensor.is_meta or is_fake(tensor):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
