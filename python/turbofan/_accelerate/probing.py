"""Runs a copy of a module on test inputs, and notes which of its settings the results depended on."""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .._compat.torch import BUFFERS, PARAMETERS, SUBMODULES
from .report import Unrecognised

Result = TypeVar("Result")
Path = tuple[str, ...]
# The attributes that a probed forward read, with their values. A submodule's value is its class.
Facts = tuple[tuple[Path, object], ...]

_PLAIN = (bool, int, float, str, tuple, list, dict, torch.Size, torch.dtype, type(None))
_OF_EVERY_MODULE = frozenset(vars(Module())) | {"forward"}


@contextmanager
def probing() -> Iterator[None]:
    """On the CPU, with a fixed seed, and with no effect on the caller's random numbers."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng([]),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def agree(ours: Tensor, theirs: object) -> bool:
    """Row by row, to well within fp16's precision."""
    if not (isinstance(theirs, Tensor) and theirs.shape == ours.shape):
        return False
    return bool(((ours - theirs).abs() <= 1e-4 * theirs.abs().amax(-1, keepdim=True)).all())


def have_same_gradients(
    ours: Callable[[], Tensor], theirs: Callable[[], Tensor], inputs: Sequence[Tensor]
) -> bool:
    """Equal results can hide a `detach()`. The inputs should be of ordinary sizes."""
    with torch.enable_grad(), running("a backward"):
        for t in inputs:
            t.requires_grad_()
        results = ours(), theirs()
        weights = randn(*results[0].shape)
        actual, wanted = (torch.autograd.grad((y * weights).sum(), inputs) for y in results)
    return all(agree(a.flatten(), b.flatten()) for a, b in zip(actual, wanted, strict=True))


@contextmanager
def running(what: str) -> Iterator[None]:
    """Around a call of the model's own code, which may raise anything on inputs that it was not made for."""
    try:
        yield
    except Unrecognised:
        raise
    except Exception as error:
        raise Unrecognised(f"it fails on {what}: {error}") from error


class Twin:
    """A copy of a module, with random fp32 weights on the CPU and no hooks.

    The real weights could be on any device or none, and their initial ones and zeros would hide a lot.

    Args:
        stand_ins: What it has in place of these parameters and children.
    """

    def __init__(self, module: Module, stand_ins: Mapping[str, object] | None = None) -> None:
        for row in (PARAMETERS, BUFFERS, SUBMODULES):
            if row.missing:
                raise Unrecognised(str(row))
        self.original = module
        self.read: dict[Path, None] = {}
        self.module = self.copy(module, (), stand_ins or {})

    def copy(self, module: Module, path: Path, stand_ins: Mapping[str, object]) -> Any:
        twin = object.__new__(_watched(type(module)))
        Module.__init__(twin)
        state = vars(twin)
        settings = {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}
        for name, value in settings.items():
            if isinstance(value, MethodType) and value.__self__ is module:
                settings[name] = MethodType(value.__func__, twin)
        state.update(settings, _watch=(self.read, path, settings))
        for name, old in PARAMETERS.of(module).items():
            new = stand_ins[name] if name in stand_ins else _random_like(old)
            PARAMETERS.of(twin)[name] = Parameter(new) if isinstance(new, Tensor) else None
        BUFFERS.of(twin).update({name: _random_like(old) for name, old in BUFFERS.of(module).items()})
        for name, child in SUBMODULES.of(module).items():
            if name in stand_ins or child is None:
                state[name] = stand_ins.get(name)
            else:
                SUBMODULES.of(twin)[name] = self.copy(child, (*path, name), {})
                self.read[(*path, name)] = None
        return twin

    def modes(self) -> Iterator[Any]:
        """The copy in training, and then not."""
        for training in (True, False):
            for each in self.module.modules():
                each.training = training
            yield self.module

    @property
    def facts(self) -> Facts:
        return facts_about(self.original, self.read)


def look_up(module: Module, path: Path) -> object:
    value: object = module
    for name in path:
        value = getattr(value, name, None)
    return value


def facts_about(module: Module, paths: Iterable[Path]) -> Facts:
    values = ((path, look_up(module, path)) for path in paths)
    return tuple((path, _as_fact(value)) for path, value in values)


def _as_fact(value: object) -> object:
    if isinstance(value, Module):
        return type(value)
    return value.copy() if isinstance(value, list | dict) else value


def _random_like(old: Tensor | None) -> Tensor | None:
    if old is None:
        return None
    return randn(*old.shape) if old.is_floating_point() else torch.zeros(old.shape, dtype=old.dtype)


class _Settings:
    """Stands for an object of settings, such as a config."""

    def __init__(self, settings: object, read: dict[Path, None], path: Path) -> None:
        self._watch = settings, read, path

    def __getattr__(self, name: str) -> object:
        settings, read, path = self._watch
        return _noted(getattr(settings, name), read, (*path, name))


def _noted(value: object, read: dict[Path, None], path: Path) -> object:
    if isinstance(value, Tensor):
        raise Unrecognised(f"it reads the tensor {'.'.join(path)}, which is neither a parameter nor a buffer")
    if isinstance(value, _PLAIN) or callable(value) or not hasattr(value, "__dict__"):
        read[path] = None
        return value
    return _Settings(value, read, path)


@functools.cache
def _watched(kind: type[Module]) -> type[Module]:
    def get(self: Module, name: str) -> object:
        value = kind.__getattribute__(self, name)
        read, path, settings = object.__getattribute__(self, "__dict__").get("_watch", ({}, (), {}))
        is_setting = name in settings or (isinstance(value, bool | int | float) and name != "training")
        return _noted(value, read, (*path, name)) if is_setting and not hasattr(Module, name) else value

    return type(kind.__name__, (kind,), {"__getattribute__": get, "__module__": kind.__module__})


class Verdicts(Generic[Result]):
    """Probes only one of each set of modules that are alike in all but their weights' values."""

    def __init__(self, recognise: Callable[[Module], tuple[Result, Facts]]) -> None:
        self.recognise = recognise
        self.known: dict[Hashable, tuple[Result, Facts] | Unrecognised] = {}

    def __call__(self, module: Module) -> tuple[Result, Facts]:
        key = tuple(_likeness(name, each) for name, each in module.named_modules())
        if key not in self.known:
            try:
                self.known[key] = self.recognise(module)
            except Unrecognised as reason:
                self.known[key] = reason
        verdict = self.known[key]
        if isinstance(verdict, Unrecognised):
            raise verdict
        return verdict[0], facts_about(module, dict(verdict[1]))


def _likeness(name: str, module: Module) -> Hashable:
    state = vars(module)
    settings = tuple((key, _token(state[key], module)) for key in state if key not in _OF_EVERY_MODULE)
    tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return name, type(module), settings, tuple((key, _shape(t)) for key, t in tensors)


def _shape(t: Tensor) -> torch.Size:
    if torch.nn.parameter.is_lazy(t):
        raise Unrecognised("its weights have no shape yet")
    return t.shape


def _token(value: object, owner: Module) -> Hashable:
    if isinstance(value, MethodType) and value.__self__ is owner:
        return value.__func__
    if isinstance(value, functools.partial):
        value = (value.func, *value.args, *value.keywords.items())
    if isinstance(value, tuple):
        return tuple(_token(item, owner) for item in value)
    return repr(value) if isinstance(value, bool | int | float | str) else id(value)
