"""Takes the waits for the GPU out of the launcher's steps, since after each the GPU idles for the host.

One remains, before the update, when the checks for NaNs are due. The host then does the step's bookkeeping
and starts the next while Adam runs, unless there is a line to log or other model-parallel ranks to ask.
"""

import functools
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.rerun_state_machine import RerunMode
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import Function
from .._compat import megatron_waits as rows
from .._compat.torch import VERSION


class _Readback:
    """A scalar's present value on its way to the host. Reading it waits for no later work."""

    def __init__(self, scalar: Tensor) -> None:
        self._copy = scalar.detach().to("cpu", non_blocking=True, copy=True)
        self._arrival = torch.cuda.current_stream(scalar.device).record_event() if scalar.is_cuda else None

    @staticmethod
    def takes(value: object) -> bool:
        if type(value) is not Tensor or value.numel() != 1:
            return False
        return not torch.cuda.is_current_stream_capturing() if value.is_cuda else value.is_cpu

    def read(self) -> Tensor:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy


# ---- Checks for NaNs

# For each rerun state machine, Megatron's own checks with the results that they have yet to see.
_put_off: WeakKeyDictionary[Any, list[tuple[Function, _Readback]]] = WeakKeyDictionary()


def _catch_up(machine: Any) -> None:
    for check, result in _put_off.pop(machine, ()):
        check(machine, result.read())


def _at_the_end_of_the_run(validate: Function) -> Function:
    """In this mode and state a check raises nothing. It asks for a rerun, which is decided at the end."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @functools.wraps(validate)
    def wrapper(machine: Any, result: Any, rejection_func: Function, *args: Any, **kwargs: Any) -> None:
        if (
            machine.get_mode() == RerunMode.VALIDATE_RESULTS
            and machine.state.name in rows.FIRST_RUN.names
            and rejection_func in (torch.isnan, torch.isinf)  # another may read what changes until then
            and _Readback.takes(result)
            and result.dim() == 0  # or the log would name its device
            and not (args[1:] or kwargs.get("comparison_func"))  # which would get tensors on two devices
        ):

            def check(machine: Any, value: Tensor) -> None:
                validate(machine, value, rejection_func, *args, **kwargs)

            _put_off.setdefault(machine, []).append((check, _Readback(result)))
        else:
            _catch_up(machine)  # only the first rejection counts
            validate(machine, result, rejection_func, *args, **kwargs)

    return wrapper  # type: ignore[no-any-return]


def _after_the_checks(should_run: Function) -> Function:
    @functools.wraps(should_run)
    def wrapper(machine: Any, *args: Any, **kwargs: Any) -> Any:
        _catch_up(machine)
        return should_run(machine, *args, **kwargs)

    return wrapper


def _unless_the_run_is_one_rank(vote: Function) -> Function:
    @functools.wraps(vote)
    def wrapper(machine: Any, value: Any) -> Any:
        return value if type(value) is bool and dist.get_world_size() == 1 else vote(machine, value)

    return wrapper


# ---- What is logged

_sent_ahead: Any = WeakIdKeyDictionary()  # for a statistic, its version and its value then
_are_tensors_logged = False


def send_ahead(statistic: Any) -> None:
    """So that logging it will not wait for what is queued from now on."""
    if _are_tensors_logged and _Readback.takes(statistic) and statistic not in _sent_ahead:
        _sent_ahead[statistic] = VERSION.of(statistic), _Readback(statistic)


def _as_logged(statistic: Any) -> float | None:
    global _are_tensors_logged
    if isinstance(statistic, Tensor) and not VERSION.missing:
        _are_tensors_logged = True
        version, value = _sent_ahead.pop(statistic, (None, None))
        if value and version == VERSION.of(statistic):
            statistic = value.read()
    return None if statistic is None else torch.as_tensor(statistic, dtype=torch.float32).item()


def _unless_alone(own: Function, reduce: Function) -> Function:
    """`own` gives what the reduction would over one rank."""

    @functools.wraps(reduce)
    def wrapper(value: Any, group: Any = None) -> Any:
        is_alone = (group or parallel_state.get_model_parallel_group()).size() == 1
        return own(value) if is_alone else reduce(value, group)

    return wrapper


def _only_among_ranks(reduce: Function) -> Function:
    @functools.wraps(reduce)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        if dist.get_world_size() > 1:
            reduce(*args, **kwargs)

    return wrapper


class _One(torch.nn.Parameter):
    """A 1 that the host knows. Operators on a `Parameter`'s subclass give plain tensors at no cost."""

    def item(self) -> Any:
        return super().item() if VERSION.of(self) else 1.0


def know_loss_scale(optimizer: Any) -> None:
    """For a new optimizer, which has this tensor if it does not scale the loss."""
    (name,) = rows.NO_LOSS_SCALE.names
    if name in vars(optimizer) and not VERSION.missing and (scale := vars(optimizer)[name]).item() == 1:
        setattr(optimizer, name, _One(scale.clone(), requires_grad=False))


class _ZerosInPlace(TorchFunctionMode):
    """`torch.tensor([0.0], device="cuda")` waits for all that is queued."""

    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        match args:
            case ([float(0.0)],) if function is torch.tensor:
                return torch.zeros(1, **kwargs or {})
        return function(*args, **kwargs or {})


def _with_zeros_in_place(log: Function) -> Function:
    @functools.wraps(log)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _ZerosInPlace():
            return log(*args, **kwargs)

    return wrapper


def install() -> None:
    rows.END_OF_RUN.wrap(_after_the_checks)
    rows.RESULT_CHECK.wrap(_at_the_end_of_the_run)
    rows.RERUN_VOTE.wrap(_unless_the_run_is_one_rank)
    rows.STEP_SUCCESS.wrap(functools.partial(_unless_alone, lambda flag: flag is True))
    rows.STEP_STATISTIC.wrap(functools.partial(_unless_alone, _as_logged))
    rows.EXPERT_METRICS.wrap(_only_among_ranks)
    rows.STEP_LOG.wrap(_with_zeros_in_place)
