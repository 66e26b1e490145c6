"""Stands in for Transformer Engine and Apex, which need a GPU to import, on a machine that lacks them.

Megatron finds every module and name that it asks for, and so takes the branches of a machine with both. The
stand-ins compute nothing: they only note who calls them.
"""

import sys
from contextlib import contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Protocol

import torch

PACKAGES = {
    *("transformer_engine", "transformer_engine_torch", "apex", "amp_C", "fused_weight_gradient_mlp_cuda"),
    *("scaled_softmax_cuda", "scaled_masked_softmax_cuda", "scaled_upper_triang_masked_softmax_cuda"),
}
# What Megatron asks whenever it can, and Transformer Engine's answers where nothing of its own is in use.
ANSWERS = {"get_cpu_offload_context": (nullcontext(), None)}
_calls = set()  # each as "NAME in CALLER"


class FusedAdam(torch.optim.Optimizer):
    """Megatron builds it, and ours takes over its groups. It cannot step."""

    def __init__(self, params, lr, betas, eps, weight_decay, **_):
        defaults = {"lr": lr, "bias_correction": True, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay})


def _member(owner, path, name):
    if name == "FusedAdam":
        return FusedAdam
    if name.startswith("__") or name in ("_is_protocol", "_is_runtime_protocol"):
        raise AttributeError(name)
    setattr(owner, name, _Name(name, (), {"__module__": path}))
    return getattr(owner, name)


class _Name(type(Protocol)):
    """A class, so that Megatron can derive from it. It also serves as a function or a namespace."""

    def __getattr__(cls, name):
        return _member(cls, f"{cls.__module__}.{cls.__name__}", name)

    def __call__(cls, *args, **kwargs):
        if cls.__name__ not in ANSWERS:
            _calls.add(f"{cls.__name__} in {sys._getframe(1).f_code.co_qualname}")
        return ANSWERS.get(cls.__name__)


class _Module(ModuleType):
    __version__ = "2.21.0"

    def __getattr__(self, name):
        return _member(self, self.__name__, name)


class _Importer:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in PACKAGES else None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


def make_importable():
    """Call it before Megatron is imported."""
    sys.meta_path.insert(0, _Importer())


@contextmanager
def calls_of_bystanders():
    """A probe for launcher.py."""
    _calls.clear()
    yield _calls
