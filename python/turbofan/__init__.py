"""Fused transformer operators for PyTorch training."""

import importlib
from typing import TYPE_CHECKING

from . import nn as nn
from . import ops as ops
from . import optim as optim
from ._accelerate import accelerate as accelerate
from .ops import *  # noqa: F403

__version__ = "0.1.0"

if TYPE_CHECKING:
    from . import hf as hf
else:
    __all__ = [*ops.__all__, "accelerate", "nn"]

    def __getattr__(name):
        """`turbofan.hf` imports transformers, so it waits for its first use."""
        if name == "hf":
            return importlib.import_module(".hf", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
