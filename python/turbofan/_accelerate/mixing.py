"""Changes one module's behaviour, by giving it a subclass of its class.

The module stays an instance of that class, by which Trainer exempts norms from weight decay, and keeps its
parameters, children and hooks. No other module notices.
"""

import functools
from types import MethodType
from typing import Any

from torch.jit import ScriptModule
from torch.nn import Module

from .._compat.torch import CLASS_NAME
from .plain import is_unobserved
from .report import Unrecognised


class Mixin(Module):
    """Comes ahead of a module's own class, whose forward is `super().forward`."""

    _made_of: tuple[type["Mixin"], type[Module], object]  # the mixin, the original, and its forward then

    @classmethod
    def _members_for(cls, original: type[Module]) -> dict[str, object]:
        """Further attributes of the class that is made of this one and `original`."""
        return {}

    @CLASS_NAME.override
    def _printed_name(self) -> str:
        return f"Turbofan{type(self).__name__}"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """pickle cannot find the mixed class by its name."""
        return blank, _ingredients(type(self)), self.__getstate__()  # type: ignore[no-untyped-call]


def _ingredients(kind: type[Module]) -> tuple[type[Module], ...]:
    if "_made_of" not in vars(kind):
        return (kind,)
    mixin, original, _ = vars(kind)["_made_of"]
    return *_ingredients(original), mixin


def blank(original: type[Module], *mixins: type[Mixin]) -> Module:
    for mixin in mixins:
        original = _mixed(mixin, original, original.forward)  # type: ignore[arg-type]
    return object.__new__(original)


@functools.cache
def _mixed(mixin: type[Mixin], original: type[Module], forward: object) -> type[Module]:
    """`forward` is the original's, which may have been patched since the last call."""

    @functools.wraps(original.__init__)
    def build_original(self: Module, *args: Any, **kwargs: Any) -> None:
        """Nothing has probed what `type(module)(...)` builds."""
        if "_made_of" in vars(type(self)):
            self.__class__ = original
        original.__init__(self, *args, **kwargs)

    # transformers initialises, shards and records modules by their class's name.
    names = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__init__": build_original,
    }
    members = names | {"_made_of": (mixin, original, forward)} | mixin._members_for(original)
    return type(original.__name__, (mixin, original), members)


def python_modules(model: Module) -> dict[str, Module]:
    """By name. TorchScript's have no forward in their class, and would not run another."""
    return {name: module for name, module in model.named_modules() if not isinstance(module, ScriptModule)}


def is_current(module: Mixin) -> bool:
    """False once the forward that was probed has been patched in its class."""
    _, original, forward = module._made_of
    return original.forward is forward


def is_passable(module: Module, mixin: type[Mixin]) -> bool:
    """Whether a fusion may do the mixin's work for it, without calling the module."""
    return isinstance(module, mixin) and type(module).forward is mixin.forward and is_unobserved(module)


def check_forward(module: Module) -> list[str]:
    """Raises unless a call reaches the class's forward. Returns the attributes that hold that, bound.

    A device map's hook wraps the bound method, and calls it through another attribute.
    """
    state = vars(module)
    if "forward" not in state:
        return []
    bound = MethodType(type(module).forward, module)
    holders = [name for name, value in state.items() if isinstance(value, MethodType) and value == bound]
    # The wrapper's __wrapped__ is the method from before any mixin.
    wrapped = getattr(state["forward"], "__wrapped__", None)
    if not ("forward" in holders or (holders and getattr(wrapped, "__self__", None) is module)):
        raise Unrecognised("something else has replaced its forward")
    return holders


def mix_in(module: Module, mixin: type[Mixin], **state: object) -> None:
    """Also sets the attributes `state`. If it raises `Unrecognised`, the module is unchanged."""
    original = type(module)
    change_class(module, _mixed(mixin, original, original.forward))  # type: ignore[arg-type]
    vars(module).update(state)


def change_class(module: Module, kind: type[Module]) -> None:
    holders = check_forward(module)
    module.__class__ = kind
    vars(module).update(dict.fromkeys(holders, MethodType(kind.forward, module)))
