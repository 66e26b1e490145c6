"""The parts of `turbofan.accelerate` that need transformers. They run in this order, after the others."""

from collections.abc import Callable

from torch.nn import Module

from .._accelerate.report import Report

PARTS: list[Callable[[Module, Report], None]] = []
