"""Gated MLPs: `down(glu(gate(x), up(x)))`, where gate and up may be one layer."""

import functools
import itertools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..ops._linear.chain import Layer, run_chain
from .glu_probe import Gating, recognise_gating, wide_ranging
from .linear import cast, gains_from_stacking, layers_of, outweighs, stack
from .mixing import Mixin, check_forward, is_current, mix_in, python_modules
from .plain import autocast_dtype, still_hold, suits_kernels
from .probing import Facts, Twin, Verdicts, probing, running
from .report import Report, Unrecognised


class Plan(NamedTuple):
    names: tuple[str, ...]  # of the linear layers, in the order of their calls
    gating: Gating


class FusedMLP(Mixin):
    _plan: Plan
    _facts: Facts

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not self._takes(args[0]):
            return super().forward(*args, **kwargs)
        x: Tensor = args[0]
        *first, down = modules = [getattr(self, name) for name in self._plan.names]
        stays_apart = len(first) == 2 and outweighs(first[0], x)
        if not stays_apart and (chain := self._chain(layers_of(modules, x), x)):
            return run_chain(x.to(chain[0].weight.dtype), chain, glu=self._plan.gating.glu)[0]
        return down(self._plan.gating.apply([layer(x) for layer in first]))

    def _takes(self, x: Tensor) -> bool:
        return suits_kernels(x) and is_current(self) and still_hold(self._facts, self)

    def _layers(self, x: Tensor) -> list[Layer] | None:
        return layers_of([getattr(self, name) for name in self._plan.names], x)

    def _chain(self, layers: list[Layer] | None, x: Tensor) -> list[Layer] | None:
        """The two layers around the activation, if that is the better way to run it."""
        if layers is None:
            return None
        (*first, down), (_, is_gate_first, is_interleaved) = layers, self._plan.gating
        if not (gains_from_stacking(first, x) if len(first) == 2 else is_gate_first and not is_interleaved):
            return None
        dtype = autocast_dtype(x) or x.dtype
        return [stack(first if is_gate_first else first[::-1], dtype), cast(down, dtype)]


def _linear_children(module: Module) -> dict[str, tuple[int, int]]:
    """Their widths, in and out. An adapter's wrapper and a quantised layer have those too."""
    widths = {
        name: (getattr(child, "in_features", None), getattr(child, "out_features", None))
        for name, child in module.named_children()
    }
    return {name: (i, o) for name, (i, o) in widths.items() if isinstance(i, int) and isinstance(o, int)}


def _has_room_for_a_gate(widths: list[tuple[int, int]]) -> bool:
    return len(widths) in (2, 3) and any(
        len(set(first)) == 1 and len(first) * first[0][1] == 2 * down[0]
        for *first, down in itertools.permutations(widths)
    )


class _Bench:
    """The MLP's twin, whose linear layers only note their inputs and return what they are told to."""

    def __init__(self, module: Module, widths: dict[str, tuple[int, int]]) -> None:
        self.twin = Twin(module, {name: functools.partial(self.call, name) for name in widths})
        self.widths = widths
        self.inputs: list[tuple[str, Tensor]] = []
        self.results: dict[str, Tensor] = {}

    def call(self, name: str, x: Tensor) -> Tensor:
        self.inputs.append((name, x))
        return self.results[name]

    def run(self, results: dict[str, Tensor], dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """Each layer's input, in the order of the calls."""
        self.inputs = []
        self.results = {name: wide_ranging(o).to(dtype) for name, (_, o) in self.widths.items()} | results
        widths = [i for i, _ in self.widths.values()]
        x = wide_ranging(max(widths, key=widths.count)).to(dtype)
        before = {name: t.clone() for name, t in (self.results | {"": x}).items()}
        with running("a test input"):
            y = self.twin.module.forward(x)
        if sorted(name for name, _ in self.inputs) != sorted(self.widths):
            raise Unrecognised("it does not call each of its linear layers once")
        *first, (down, activated) = self.inputs
        if any(given is not x for _, given in first) or not torch.equal(x, before[""]):
            raise Unrecognised("its first layers do not get its input as it is")
        if y is not self.results[down] or not torch.equal(y, before[down]):
            raise Unrecognised("it does not return its last layer's result as it is")
        if not (isinstance(activated, Tensor) and activated.dtype == dtype):
            raise Unrecognised("its activation changes the dtype")
        return dict(self.inputs)


def _recognise(module: Module) -> tuple[Plan, Facts]:
    widths = _linear_children(module)
    if not _has_room_for_a_gate(list(widths.values())):
        raise Unrecognised("it has no gate")
    if any(name.partition(".")[0] not in widths for name, _ in module.named_parameters()):
        raise Unrecognised("it has parameters outside its linear layers")
    with probing():
        bench = _Bench(module, widths)
        *first, down = names = tuple(bench.run({}, torch.bfloat16))

        def activate(*results: Tensor) -> Tensor:
            inputs = bench.run(dict(zip(first, results, strict=True)))
            if tuple(inputs) != names:
                raise Unrecognised("the order of its layers varies")
            return inputs[down]

        gating = recognise_gating(bench.twin, [widths[name][1] for name in first], activate)
        return Plan(names, gating), bench.twin.facts


def fuse_mlps(model: Module, report: Report) -> None:
    recognised = Verdicts(_recognise)
    for name, module in python_modules(model).items():
        widths = list(_linear_children(module).values())
        is_named = bool(widths and re.search("(?i)mlp|feed_?forward|ffn|glu", type(module).__name__))
        if isinstance(module, FusedMLP):
            report.add("mlp", name, module)
        elif is_named or _has_room_for_a_gate(widths):
            with report.attempt("mlp", name, module, is_expected=is_named):
                check_forward(module)
                plan, facts = recognised(module)
                mix_in(module, FusedMLP, _plan=plan, _facts=facts)
