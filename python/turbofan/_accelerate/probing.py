"""Runs a copy of a module on test inputs, and notes which of its settings the results depended on."""

import copy
import enum
import functools
import warnings
from collections import deque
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

_PLAIN = (bool, int, float, str, tuple, list, dict, set, enum.Enum, torch.dtype, type(None))
_CONTAINERS = (list, dict, set, deque)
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


def agree(ours: Tensor, theirs: object, tolerance: float = 1e-4) -> bool:
    """Row by row, and by default to well within fp16's precision."""
    if not (isinstance(theirs, Tensor) and theirs.shape == ours.shape):
        return False
    return bool(((ours - theirs).abs() <= tolerance * theirs.abs().amax(-1, keepdim=True)).all())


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
        self.at_first = _state_of(self.module)

    def copy(self, module: Module, path: Path, stand_ins: Mapping[str, object]) -> Any:
        twin = object.__new__(_watched(type(module)))  # type: ignore[arg-type]
        Module.__init__(twin)
        state = vars(twin)
        settings = {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}
        for name, value in settings.items():
            if isinstance(value, MethodType) and value.__self__ is module:
                settings[name] = MethodType(value.__func__, twin)
            elif isinstance(value, _CONTAINERS):
                settings[name] = copy.copy(value)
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
        """Raises if the runs have left a trace, such as an auxiliary loss, which a kernel would not leave."""
        now = _state_of(self.module)
        for name in {**now, **self.at_first}:
            if now.get(name) != self.at_first.get(name):
                raise Unrecognised(f"its forward changes its {name}")
        return facts_about(self.original, self.read)


class _Same:
    """Equals another if both hold the very same object, and keeps that alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _state_of(module: Module) -> dict[str, object]:
    state: dict[str, object] = {}
    for path, each in module.named_modules():
        for name, value in (vars(each) | BUFFERS.of(each)).items():
            if name not in _OF_EVERY_MODULE:
                state[f"{path}.{name}".lstrip(".")] = _Same(value), _contents(value, name in vars(each))
    return state


def _contents(value: object, is_setting: bool) -> object:
    if isinstance(value, Tensor) and not is_setting:
        return value.sum().item()
    if isinstance(value, _CONTAINERS):
        return [_Same(item) for item in (value.values() if isinstance(value, dict) else value)]
    return None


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
    return copy.copy(value) if isinstance(value, _CONTAINERS) else value


def _random_like(old: Tensor | None) -> Tensor | None:
    if old is None:
        return None
    return randn(*old.shape) if old.is_floating_point() else torch.zeros(old.shape, dtype=old.dtype)


class _Settings:
    """Stands for an object of settings, such as a config. A test of the whole object makes that a fact."""

    _watch: tuple[object, dict[Path, None], Path]

    def __init__(self, settings: object, read: dict[Path, None], path: Path) -> None:
        vars(self)["_watch"] = settings, read, path

    def __getattr__(self, name: str) -> object:
        settings, read, path = self._watch
        return _noted(getattr(settings, name), read, (*path, name))

    def __setattr__(self, name: str, value: object) -> None:
        raise Unrecognised(f"its forward changes its {'.'.join((*self._watch[2], name))}")

    def _whole(self) -> object:
        settings, read, path = self._watch
        read[path] = None
        return settings

    def __eq__(self, other: object) -> bool:
        return self._whole() == other

    def __hash__(self) -> int:
        return hash(self._whole())

    def __bool__(self) -> bool:
        return bool(self._whole())

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For isinstance."""
        return type(self._whole())


def _noted(value: object, read: dict[Path, None], path: Path) -> object:
    if isinstance(value, Tensor):
        raise Unrecognised(f"it reads the tensor {'.'.join(path)}, which is neither a parameter nor a buffer")
    if isinstance(value, _PLAIN) or callable(value) or not getattr(value, "__dict__", None):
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
    return name, type(module), settings, tuple((key, _shape(t)) for key, t in tensors)  # type: ignore[return-value]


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
