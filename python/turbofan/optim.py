"""Optimisers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ._compat.torch_optim import UnscalesInItsStep
from .ops._checks import check_real
from .ops._optim import Scaling, adamw, shards

__all__ = ["AdamW"]

_MOMENTS, _MASTER = ("exp_avg", "exp_avg_sq"), "master_param"
_FOR_ALL_GROUPS = ("max_grad_norm", "moment_dtype")
_LACKING = ("amsgrad", "maximize", "differentiable")


def _check_group(group: Mapping[str, Any]) -> None:
    for name in _LACKING:
        if group.get(name):
            raise NotImplementedError(f"{name} is {group[name]}; turbofan's AdamW has only {name}=False")
    for name in _FOR_ALL_GROUPS:
        if group.get(name) is not None:
            raise ValueError(f"a parameter group has {name}; it is for all groups, so pass it to AdamW")
    if len(group["betas"]) != 2:
        raise ValueError(f"betas are {group['betas']}; there must be two")
    for beta in group["betas"]:
        check_real("a beta", beta)


def _is_captured(param: Tensor) -> bool:
    return param.is_cuda and torch.cuda.is_current_stream_capturing()


def _rate_of(group: Mapping[str, Any], params: Sequence[Tensor]) -> tuple[float, Tensor | None]:
    """As a number, or else as a tensor for the kernel to read."""
    lr = group["lr"]
    if not isinstance(lr, Tensor):
        return lr, None
    if not (lr.is_cpu and params) or params[0].is_cpu:
        return 0.0, lr
    if _is_captured(params[0]):
        raise ValueError(f"lr is on the CPU, where no replay reads it; it must be on {params[0].device}")
    return float(lr), None


class AdamW(UnscalesInItsStep, torch.optim.AdamW):
    """`torch.optim.AdamW` with clipping, in two passes over the gradients and without waiting for the GPU.

    16-bit parameters get fp32 moments and master weights. An element that is edited or loaded replaces its
    master weight at the next step. Gradients are only read: they stay scaled and unclipped.

    Args:
        max_grad_norm: Clips as `clip_grad_norm_` over all groups would, after `GradScaler`'s unscaling.
        moment_dtype: `torch.bfloat16` halves the moments' memory. They are then rounded stochastically.
        options: torch's others. `foreach`, `fused` and `capturable` change nothing. `amsgrad`, `maximize`
            and `differentiable` are refused.

    Attributes:
        grad_norm: The last step's norm before clipping, as a tensor; None without `max_grad_norm`.
    """

    grad_norm: Tensor | None = None

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float | None = None,
        moment_dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> None:
        if max_grad_norm is not None:
            check_real("max_grad_norm", max_grad_norm)
            if not max_grad_norm > 0:
                raise ValueError(f"max_grad_norm is {max_grad_norm}; it must be above 0, or None")
        if moment_dtype not in (torch.float32, torch.bfloat16):
            raise TypeError(f"moment_dtype is {moment_dtype!r}; it must be torch.float32 or torch.bfloat16")
        self.max_grad_norm, self.moment_dtype = max_grad_norm, moment_dtype
        super().__init__(params, lr, betas, eps, weight_decay, **options)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in _FOR_ALL_GROUPS}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self.param_groups.pop()
        _check_group(param_group)
        if len(set(param_group["params"])) != len(param_group["params"]):
            raise ValueError("a parameter group has the same parameter twice; it must have each once")
        for param in param_group["params"]:
            shards.check_placements(param)
        self.param_groups.append(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._by_parameter(saved)):
            super().load_state_dict(state_dict)

    def _by_parameter(self, saved: dict[str, Any]) -> dict[str, Any]:
        """torch casts what is saved under a parameter's number to its dtype, and takes the rest as it is."""
        states, groups = dict(saved["state"]), list(map(dict, saved["param_groups"]))
        for group, saved_group in zip(self.param_groups, groups, strict=False):
            _check_group(saved_group)
            if isinstance(lr := group["lr"], Tensor):  # it stays where a captured step can read it
                saved_group["lr"] = torch.as_tensor(saved_group["lr"], dtype=lr.dtype, device=lr.device)
            for param, number in zip(group["params"], saved_group["params"], strict=False):
                if number in states:
                    states[param] = self._loaded(states.pop(number), param)
        return saved | {"state": states, "param_groups": groups}

    def _loaded(self, state: Mapping[str, Any], param: Tensor) -> dict[str, Any]:
        """In our dtypes, and on the parameter's device. Others may share the saved step."""
        loaded = dict(state)
        for name in state.keys() & {*_MOMENTS, _MASTER}:
            self._put(loaded, name, shards.placed_like(state[name], param).to(param.device), param)
        if state:
            step = torch.as_tensor(state["step"], dtype=torch.float32)
            loaded["step"] = step.to(param.device, copy=True).reshape(())
        return loaded

    def _dtype_of(self, name: str, param: Tensor) -> torch.dtype:
        return torch.float32 if name == _MASTER else self.moment_dtype

    def _put(self, state: dict[str, Any], name: str, values: Tensor, param: Tensor) -> None:
        state[name] = values.to(self._dtype_of(name, param))

    def _state_of(self, param: Tensor) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[param]
        if "step" in state and (param.itemsize != 2 or _MASTER in state):
            return state
        if _is_captured(param):
            raise RuntimeError("a parameter has no state, which each replay would reset; take a step first")
        for name in _MOMENTS:
            if name not in state:
                self._put(state, name, torch.zeros_like(param, dtype=self._dtype_of(name, param)), param)
        if param.itemsize == 2 and _MASTER not in state:
            self._put(state, _MASTER, param, param)
        if "step" not in state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
        return state

    def _scaling_of(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> Scaling:
        unscaling = Scaling([getattr(self, "grad_scale", None)])
        owned = [param for group in self.param_groups for param in group["params"]]
        if self.max_grad_norm is None or not owned:
            return unscaling
        self.grad_norm = shards.total_norm(owned, params, grads, unscaling)
        return Scaling(unscaling.loss_scales, [self.grad_norm], [self.max_grad_norm])

    def _copies_of(self, params: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """For a subclass whose parameters are master weights: the tensors to round them into."""
        return None

    def _having_gradients(self, params: Sequence[Tensor]) -> list[Tensor]:
        return [param for param in params if param.grad is not None]

    def _gradients_of(self, params: Sequence[Tensor]) -> Sequence[Tensor]:
        return shards.local_gradients(params)

    def _scales_of(self, states: Sequence[Mapping[str, Tensor]]) -> list[Tensor] | None:
        """For a subclass that has state in fp16."""
        return None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One step, as torch's. Returns what `closure` does."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            self._update()
        return loss

    def _update(self) -> None:
        by_group = [self._having_gradients(group["params"]) for group in self.param_groups]
        params = list(chain.from_iterable(by_group))
        grads = self._gradients_of(params)
        scaling = self._scaling_of(params, grads)  # first, so that the GPU works while the host goes on
        if not params:
            return
        rates, settings = [], []
        for group, members in zip(self.param_groups, by_group, strict=True):
            _check_group(group)
            lr, rate = _rate_of(group, members)
            rates.append(rate)
            settings += [len(members), lr, *group["betas"], group["eps"], group["weight_decay"]]
            settings.append(group["decoupled_weight_decay"])
        states = list(map(self._state_of, params))
        weights = [state[_MASTER] if p.itemsize == 2 else p for p, state in zip(params, states, strict=True)]
        copies = self._copies_of(params)
        adamw(
            shards.local(copies or params),
            grads,
            shards.local(weights),
            *(shards.local([state[name] for state in states]) for name in _MOMENTS),
            [state["step"] for state in states],
            rates,
            settings,
            *scaling,
            getattr(self, "found_inf", None),
            copies is not None,
            self._scales_of(states),
        )
        torch.autograd.graph.increment_version(params)
