"""Chooses an implementation of attention or of the experts for one model, whose config others may share."""

import copy
from collections.abc import Callable, Iterator

from torch.nn import Module
from transformers import PreTrainedConfig

from .._accelerate.report import Report, Unrecognised
from .._compat.transformers_accelerate import IMPLEMENTATION

NAME = "turbofan"
ATTENTION, EXPERTS = IMPLEMENTATION.names


def implementation_of(module: Module, setting: str) -> str:
    if IMPLEMENTATION.missing:
        raise Unrecognised(str(IMPLEMENTATION))
    if not isinstance(getattr(module, "config", None), PreTrainedConfig):
        raise Unrecognised("it has no config that chooses its implementation")
    return getattr(module.config, setting, None) or "eager"


def _configs_in(model: Module) -> Iterator[tuple[Module, str, PreTrainedConfig]]:
    for module in model.modules():
        yield from ((module, name, v) for name, v in vars(module).items() if isinstance(v, PreTrainedConfig))


def family(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for child in vars(config).values():
        if isinstance(child, PreTrainedConfig):
            yield from family(child)


def _own_configs(model: Module) -> None:
    """What was one object within the model stays one, sub-configs included."""
    copies: dict[int, object] = {}
    for module, name, config in list(_configs_in(model)):
        vars(module)[name] = copy.deepcopy(config, copies)


def switch(
    model: Module,
    layers: dict[str, Module],
    check: Callable[[Module], None],
    setting: str,
    part: str,
    report: Report,
) -> None:
    """Makes a config choose ours if `check` passes all the layers that it governs, its sub-configs' too."""
    reasons = {}
    for name, layer in layers.items():
        try:
            implementation_of(layer, setting)
            check(layer)
        except Unrecognised as reason:
            reasons[name] = str(reason)
    blocked = {id(getattr(layers[name], "config", None)): name for name in reversed(reasons)}
    for name, layer in layers.items():
        if name not in reasons and id(layer.config) in blocked:
            reasons[name] = f"its config also serves {blocked[id(layer.config)] or 'the model'}"
        report.add(part, name, layer, reasons.get(name))
    chosen = [layer for name, layer in layers.items() if name not in reasons]
    if all(implementation_of(layer, setting) == NAME for layer in chosen):
        return
    _own_configs(model)
    ours = {id(layer.config) for layer in chosen}
    left = {id(getattr(layers[name], "config", None)) for name in reasons}
    for config in {id(config): config for _, _, config in _configs_in(model)}.values():
        members = set(map(id, family(config)))
        if id(config) in ours or (members & ours and not members & left):
            setattr(config, setting, NAME)
