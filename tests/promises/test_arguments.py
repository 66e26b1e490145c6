"""Each argument of each operator is honoured or refused. The cases come from its signature."""

import contextlib
import math
import re
import typing

import pytest
import torch
from torch import Tensor

import turbofan
from tests.promises.calls import Promise, comparable, leaves_of, run, tensors_of, waves
from tests.promises.promise import promise

on_cpu = pytest.mark.parametrize("device", ["cpu"])


def fullest_call(op, make):
    given = op.arguments(make, 2, 10)
    return given | op.optional(make, given)


def kind_of(parameter):
    """Tensor for `Tensor | None`, and tuple for `tuple[int, int]`."""
    annotation = parameter.annotation
    return tuple if typing.get_origin(annotation) is tuple else (*typing.get_args(annotation), annotation)[0]


def bad_values(op, name, make):
    """Each with its error, for all that does not depend on the other arguments."""
    parameter, tensor = op.parameters[name], make.normal()
    is_optional = type(None) in typing.get_args(parameter.annotation)
    kind = kind_of(parameter)
    wrong_types, wrong_values = {
        Tensor: ([[1.0], 1.0], []),
        float: (
            ["1", True, tensor],
            [math.nan, math.inf, -math.inf, *[-1.0] * (name not in ("scale", "offset"))],
        ),
        int: (["1", 1.5, True, tensor], [-1] * (name != "ignore_index")),
        bool: (["no"], []),
        str: ([1], ["unheard of"]),
        tuple: ([3, (1.5, 2), (1, None)], [(-2, 0), (1, 2, 3)]),
        torch.dtype: ([23, "float32", torch.int32], []),
        torch.distributed.ProcessGroup: (["world", 0], []),
        turbofan.Float8QuantConfig: ([{}], [turbofan.Float8QuantConfig()]),
    }[kind]
    if not is_optional and kind is not bool:  # torch takes None for False
        wrong_types.append(None)
    return [(value, TypeError) for value in wrong_types] + [(value, ValueError) for value in wrong_values]


@contextlib.contextmanager
def refused(error, names, case):
    try:
        with pytest.raises(error, match=rf"\b({'|'.join(names)})\b"):
            yield
    except BaseException:
        print("the case:", case)  # pytest shows it
        raise


@promise(Promise.REFUSALS)
def test_bad_types_and_values(op, make):
    given = fullest_call(op, make)
    for name in op.parameters:
        for value, error in bad_values(op, name, make):
            for trained in ((), op.trains):
                with refused(error, [name], (name, value)):
                    op(**leaves_of(op, given, trained) | {name: value})


@promise(Promise.REFUSALS, only=lambda op: op.name != "enable_peer_memory")
def test_wrong_dtypes_and_devices(op, make):
    given = fullest_call(op, make)
    targets = {name: t for name, t in op.others(make, given).items() if re.fullmatch(r"out\d?", name)}
    tensors = tensors_of(given) | {name: t for name, t in targets.items() if name in op.parameters}
    for name, t in tensors.items():
        for dtype in (torch.complex64, torch.int16, *[torch.float64] * (name != "sink")):
            with refused(TypeError, [name], (name, dtype)):
                op(**leaves_of(op, given, ()) | {name: t.new_zeros(t.shape, dtype=dtype)})
        # The first tensor says where the others have to be.
        for device in {"meta", "cpu"} - {make.device} if len(tensors) > 1 else ():
            with refused(
                ValueError, tensors if t is given[next(iter(op.parameters))] else [name], (name, device)
            ):
                op(**leaves_of(op, given, ()) | {name: t.to(device)})


def misshapen(t):
    """With one dimension more, less or none, and with each one a little longer."""
    yield from (t[None], t[0], t.flatten()[0])
    for dim in range(t.dim()):
        yield torch.cat([comparable(t), comparable(t).narrow(dim, -1, 1)], dim).view(t.dtype)


@promise(Promise.REFUSALS, only=lambda op: op.judge)
def test_wrong_ranks_and_sizes(op, make):
    """A call that is not refused has to be one that the reference takes too, with the same results."""
    given, refusals = fullest_call(op, make), 0
    for name, t in tensors_of(given).items():
        for value in misshapen(t):
            changed = given | {name: value}
            try:
                found = run(op, changed, trained=())
            except ValueError as error:
                refusals += 1
                words = set(re.findall(r"\w+", str(error)))
                assert words & tensors_of(given).keys(), f"{name} of {value.shape}: {error}"  # noqa: PT017
            else:
                op.judge(changed, found, waves)
    assert refusals


def another_value(op, name, given, others):
    value = given.get(name, op.parameters[name].default)
    if name in others and not isinstance(value, Tensor):
        return others[name]
    if isinstance(value, Tensor):
        return comparable(value).roll(1).view(value.dtype)
    return {bool: lambda: not value, int: lambda: 2 * value, float: lambda: (value or 0) / 2 + 0.25}[
        kind_of(op.parameters[name])
    ]()


@on_cpu
@promise(Promise.HONOURED, most_ranks=2)
def test_no_argument_is_ignored(op, make):
    """Another value changes a result or a gradient, or is written to, or is refused. A hint's does none."""
    given = fullest_call(op, make)
    others = op.others(make, given)

    def outcome(arguments, trained):
        torch.manual_seed(1)
        found = run(op, arguments, trained=trained)
        own = [(t.dtype, comparable(t).tolist()) for t in found.values()]
        by_rank = [own] * op.ranks
        if op.ranks > 1:
            torch.distributed.all_gather_object(by_rank, own)
        return by_rank

    forward, both_passes = outcome(given, ()), outcome(given, op.trains)
    for name in op.parameters:
        if name == "bias_before_scale" and "bias" not in given:
            continue
        value = another_value(op, name, given, others)
        was_blank = isinstance(value, Tensor) and not comparable(value).any()
        try:
            has_effect = (
                outcome(given | {name: value}, ()) != forward
                or (was_blank and bool(value.any()))
                or outcome(given | {name: value}, op.trains) != both_passes
            )
        except (ValueError, NotImplementedError):
            has_effect = True
        assert has_effect != (name in op.hints), name
