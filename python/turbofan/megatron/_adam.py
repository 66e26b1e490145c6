"""The Adam inside Megatron's optimizers, with the precision-aware optimizer's formats of state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops._optim import Scaling, State
from ..optim import _MASTER, _MOMENTS, AdamW
from ._fused_step import deferred, scaling_of

MASTER, MOMENTS = _MASTER, _MOMENTS
_SCALES = {name: f"{name}_scales" for name in (MASTER, *MOMENTS)}  # in the operator's order


def _entry(state: Mapping[str, Any], name: str) -> State:
    return State(state[name], state.get(_SCALES[name]))


class Adam(AdamW):
    """Takes the place of Megatron's, and saves what that would: torch's has a step for each parameter, and
    Transformer Engine's and Apex's have one for each group. It loads either.

    Attributes:
        holds_masters: Whether its parameters are the model's own, which have a `decoupled_grad`. Otherwise
            they are Megatron's fp32 master weights.
        after_loading: What is left to do for a parameter once the model has surely been loaded too.
    """

    def __init__(self, stock: torch.optim.Optimizer, config: Any) -> None:
        super().__init__(stock.param_groups)
        self.holds_masters: bool = config.use_precision_aware_optimizer_no_fp8_or_ds_fp8
        self.after_loading: dict[Tensor, Callable[[], None]] = {}
        self._dtypes: dict[str, torch.dtype] = dict.fromkeys(_SCALES, torch.float32)
        if config.use_precision_aware_optimizer:
            asked = config.main_params_dtype, config.exp_avg_dtype, config.exp_avg_sq_dtype
            self._dtypes = dict(zip(_SCALES, asked, strict=True))
        self._has_remainders = config.store_param_remainders and self._dtypes[MASTER] == torch.float32
        self.defaults |= stock.defaults
        self.defaults["decoupled_weight_decay"] = config.decoupled_weight_decay
        self._follow_config()
        if config.optimizer_cuda_graph:  # the scheduler fills a tensor, which a replay then reads
            for group in self.param_groups:
                group["lr"] = torch.tensor(float(group["lr"]), device=torch.cuda.current_device())

    def _follow_config(self) -> None:
        for group in self.param_groups:
            group.update(
                self.defaults | group, decoupled_weight_decay=self.defaults["decoupled_weight_decay"]
            )
            group.pop("step", None)

    def __getstate__(self) -> dict[str, Any]:
        self.finish_loading()
        own = ("holds_masters", "_dtypes", "_has_remainders")
        return super().__getstate__() | {name: getattr(self, name) for name in own} | {"after_loading": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._follow_config()

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        states = saved["state"] = {number: dict(state) for number, state in saved["state"].items()}
        for group in saved["param_groups"]:
            stepped = [states[number] for number in group["params"] if "step" in states.get(number, ())]
            for state in stepped:
                state["step"] = state["step"].cpu()
            if stepped and "bias_correction" in self.defaults:  # which torch's does not have
                group["step"] = int(max([state.pop("step") for state in stepped]))
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        states = dict(state_dict["state"])
        for group in state_dict["param_groups"]:
            for number in filter(states.get, group["params"]):
                states[number] = states[number] | {"step": group.get("step", states[number].get("step", 0))}
        super().load_state_dict(state_dict | {"state": states})

    def finish_loading(self) -> None:
        while self.after_loading:
            self.after_loading.popitem()[1]()

    def held(self, name: str, param: Tensor) -> State:
        """A moment or the master weight itself, which is made if need be."""
        if name == MASTER and param.dtype == torch.float32:
            return State(param)
        return _entry(self._state_of(param), name)

    def _loaded(self, state: Mapping[str, Any], param: Tensor) -> dict[str, Any]:
        """Transformer Engine's has a master weight of an fp32 parameter too, which it never updates."""
        spare = (MASTER, _SCALES[MASTER]) if param.dtype == torch.float32 else ()
        return super()._loaded({name: state[name] for name in state if name not in spare}, param)

    def _dtype_of(self, name: str, param: Tensor) -> torch.dtype:
        is_split = name == MASTER and self._has_remainders and param.dtype == torch.bfloat16
        return torch.int16 if is_split else self._dtypes[name]

    def _put(self, state: dict[str, Any], name: str, values: Tensor, param: Tensor) -> None:
        dtype, given = self._dtype_of(name, param), State(values, state.pop(_SCALES[name], None))
        lacks_scales = dtype == torch.float16 and given.scales is None
        if values.dtype != dtype or lacks_scales or values is param:
            given = State.empty(param, dtype).copy_(given, param)
        state[name] = given.values
        if given.scales is not None:
            state[_SCALES[name]] = given.scales.to(param.device)

    def _scales_of(self, states: Sequence[Mapping[str, Tensor]]) -> list[Tensor] | None:
        keys = [key for name, key in _SCALES.items() if self._dtypes[name] == torch.float16]
        return [state[key] for state in states for key in keys if key in state] if keys else None

    def _having_gradients(self, params: Sequence[Tensor]) -> list[Tensor]:
        if not self.holds_masters:
            return super()._having_gradients(params)
        return [param for param in params if getattr(param, "decoupled_grad", None) is not None]

    def _gradients_of(self, params: Sequence[Any]) -> Sequence[Tensor]:
        return [p.decoupled_grad for p in params] if self.holds_masters else super()._gradients_of(params)

    def _scaling_of(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> Scaling:
        return scaling_of(grads)

    def _copies_of(self, params: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if self.holds_masters:
            return params
        step = deferred.get()
        return None if step is None else [step.copies.get(param, param) for param in params]

    def _update(self) -> None:
        self.finish_loading()
        super()._update()
