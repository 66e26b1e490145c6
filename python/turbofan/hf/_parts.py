"""The parts of `turbofan.accelerate` that need transformers. They run in this order, after the others."""

from collections.abc import Callable

from torch.nn import Module

from .._accelerate.report import Report
from ._attention_probe import fuse_attention
from ._experts import fuse_experts
from ._loss import fuse_loss
from ._towers import pack_towers

PARTS: list[Callable[[Module, Report], None]] = [fuse_attention, pack_towers, fuse_experts, fuse_loss]
