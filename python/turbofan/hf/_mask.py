"""The mask function that transformers calls once in a forward, and the object that each layer then gets."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import causal_mask_function, sdpa_mask

from .._compat.torch import TREE_MAP_ONLY
from .._tracing import can_wait_for
from . import _packing
from ._pattern import Pattern, read_pattern

Options = dict[str, Any]

_tree_map_only = TREE_MAP_ONLY.get()


class Found(NamedTuple):
    """The documents that the first layer found, which spares the others a host sync."""

    layer: torch.nn.Module
    markers: tuple[Tensor | None, ...]
    sizes: tuple[int, ...]
    packing: _packing.Packing | None


class Mask:
    """Stands for eager attention's additive mask `[batch, 1, sq, sk]`, without building it.

    The attention function reads `options`. Model code that computes with the mask gets the real tensor,
    and since it may then edit that, the attention function uses it from there on.
    """

    ndim = 4

    def __init__(
        self,
        shape: torch.Size,
        dtype: torch.dtype,
        device: torch.device,
        visible: Callable[[], Tensor],
        options: Options,
        packing: _packing.Packing | None = None,
        may_restart: bool = False,
    ) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.visible = visible  # builds the boolean form
        self.options = options  # for flash_attn_func; with `packing`, they say the same as `visible`
        self.packing = packing
        self.may_restart = may_restart  # whether position_ids can still reveal documents
        self.built: Tensor | None = None
        self.found: Found | None = None
        self.is_recorded = False  # a checkpoint's second forward has no collector, yet must do the same

    def tensor(self) -> Tensor:
        if self.built is None:
            zero = torch.zeros((), dtype=self.dtype, device=self.device)
            self.built = zero.where(self.visible().to(self.device), torch.finfo(self.dtype).min)
        return self.built

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> "Mask | Tensor":
        """A device map calls this before each layer."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self.built is not None or target.dtype != self.dtype:
            return self.tensor().to(*args, **kwargs)
        if target.device == self.device:
            return self
        moved = copy.copy(self)
        moved.device = target.device
        return moved

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = _tree_map_only(Mask, Mask.tensor, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)


def _on_the_tensor(name: str) -> Callable[..., Any]:
    def method(self: Mask, *args: Any) -> Any:
        return getattr(self.tensor(), name)(*args)

    return method


# Python looks operators up on the class, past __getattr__.
for _name in (
    *("getitem", "setitem", "neg", "add", "radd", "sub", "rsub", "mul", "rmul", "truediv"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
):
    setattr(Mask, f"__{_name}__", _on_the_tensor(f"__{_name}__"))


def band(left: int | None, right: int | None) -> Options:
    if right == 0:
        return {"causal": True} if left is None else {"causal": True, "window_size": (left, 0)}
    if left is None and right is None:
        return {}
    return {"window_size": (-1 if left is None else left, -1 if right is None else right)}


def _alignment(
    pattern: Pattern, end: int | Tensor, is_on_device: bool, shape: torch.Size, device: torch.device
) -> Options | None:
    """Puts the last query's diagonal on key `end - 1`, or returns None if lengths cannot.

    A static cache has unused keys after that one, and keeps `end` on the device.
    """
    batch, _, _, sk = shape
    if (pattern.left is None and pattern.right is None) or (not is_on_device and end == sk):
        return {}
    if pattern.right != 0 or not (is_on_device or 0 <= end < sk):
        return None
    return {"seqlens_k": (torch.zeros(batch, dtype=torch.int32, device=device) + end).int()}


def _padding(real: Tensor, options: Options, sq: int) -> Options:
    """Hides the keys that are not `real`, `[batch, sk]`, in the cheapest way that is exact.

    Padded queries are computed like the others, since some models use their results.
    """
    by_mask = {"mask": real[:, None, None, :]}
    # Decoding runs the kernel that reads masks in any case.
    if sq == 1 or not can_wait_for(real):
        return by_mask
    keys = torch.arange(real.shape[1], device=real.device)
    unused = keys >= options["seqlens_k"][:, None] if "seqlens_k" in options else False
    lengths = real.sum(1, dtype=torch.int32)
    hides_nothing, is_on_the_right = torch.stack(
        [(real | unused).all(), (real == (keys < lengths[:, None])).all()]
    ).tolist()
    if hides_nothing:
        return {}
    # Lengths would move a band's diagonal.
    return {"seqlens_k": lengths} if is_on_the_right and not options else by_mask


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., object] = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    # These only help other implementations to leave their mask out.
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    config: object = None,
) -> Mask:
    if isinstance(attention_mask, Mask):
        return attention_mask  # generate() made it ahead of the forward, as it does for a static cache
    if attention_mask is not None and attention_mask.ndim != 2:
        raise ValueError(
            f"attention_mask has shape {list(attention_mask.shape)}; it must have 2 or 4 dimensions"
        )
    shape, device = torch.Size((batch_size, 1, q_length, kv_length)), torch.device(device)
    is_on_device = isinstance(q_offset, Tensor)  # `end` does not tell: torch.jit.trace makes sizes tensors
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # the cache advances it in place
    visible: Callable[[], Any] = functools.partial(
        sdpa_mask,
        *(batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask),
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )
    end = q_offset + q_length - kv_offset
    pattern = read_pattern(mask_function)
    alignment = None if pattern is None else _alignment(pattern, end, is_on_device, shape, device)
    is_whole = not alignment and q_length == kv_length and kv_offset == 0
    # Only transformers' own documents, which come without vmap, are known to be runs of tokens.
    documents_fit = is_whole and not use_vmap
    if pattern is None or alignment is None or (pattern.documents is not None and not documents_fit):
        return Mask(shape, dtype, device, visible, {"mask": visible()})

    options = band(pattern.left, pattern.right) | alignment
    if attention_mask is not None:
        # As in transformers, keys past the end of the padding mask are hidden.
        real = attention_mask.bool()[:, kv_offset : kv_offset + kv_length]
        real = pad(real, (0, kv_length - real.shape[1])).expand(batch_size, -1)
        options = options | _padding(real, options, q_length)
    packing = None if pattern.documents is None else _packing.from_labels(pattern.documents)
    may_restart = is_whole and pattern.right == 0 and attention_mask is None and pattern.documents is None
    return Mask(shape, dtype, device, visible, options, packing, may_restart)
