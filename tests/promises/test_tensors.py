"""Any tensor works, the usual ones without a copy, and the results are accurate and touch nothing else."""

import functools
import math
from dataclasses import dataclass, replace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.attention.cases import BF16, FP16, FP32, Maker, on_gpu
from tests.promises.calls import (
    Promise,
    assert_same,
    comparable,
    copy_of,
    leaves_of,
    run,
    tensors_of,
    waves,
    with_tensors,
)
from tests.promises.promise import promise
from tests.support.watcher import Watcher


def check(op, given, incoming=waves):
    """Fresh memory holds NaNs, so this also shows that every element is written."""
    with Watcher():
        found = run(op, given, incoming=incoming)
    op.judge(given, found, incoming)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@promise(Promise.ACCURACY)
def test_results_and_gradients_match_the_reference(op, make):
    given = op.arguments(make, 2, 35)
    is_unfused = make.dtype == FP32 and make.device == "cuda" and "backend" in op.parameters
    if make.dtype == FP32 and make.device == "cuda" and not op.takes_fp32_on_a_gpu:
        with pytest.raises(NotImplementedError, match="float32"):
            run(op, given)
    else:
        check(op, given | ({"backend": "unfused"} if is_unfused else {}))


# ---- Layouts


def stored(t, strides, offset=0):
    """The same values. What lies between them is never written, nor brought into memory."""
    span = sum((size - 1) * stride for size, stride in zip(t.shape, strides, strict=True)) + 1
    return t.new_empty(offset + span).as_strided(t.shape, strides, offset).copy_(t)


def dense_strides(shape):
    return list(torch.empty(shape, device="meta").stride())


LAYOUTS = {
    "offset": lambda t: stored(t, dense_strides(t.shape), 1),
    "every other element": lambda t: stored(t, [2 * stride for stride in dense_strides(t.shape)]),
    "dimensions reversed": lambda t: stored(t, dense_strides(t.shape[::-1])[::-1]),
    "one slice": lambda t: t[:1].expand(t.shape),
    "one column": lambda t: t[..., :1].expand(t.shape),
}


@promise(Promise.LAYOUTS)
def test_strided_offset_and_expanded_tensors(op, make):
    for name, arrange in LAYOUTS.items():
        print(name)  # pytest shows it on a failure
        given = op.arguments(make, 2, 10)
        # A target cannot be expanded, and constant offsets would leave no tokens.
        spared = (*op.writes, "cu_seqlens", "cu_seqlens_q", "cu_seqlens_k") if name.startswith("one") else ()
        check(op, given | {n: arrange(t) for n, t in tensors_of(given).items() if n not in spared})
        if op.trains:
            check(op, given, lambda result, arrange=arrange: arrange(waves(result)))
    check(op, op.arguments(make, 2, 10), lambda result: result.new_ones(()).expand(result.shape))


@promise(Promise.LAYOUTS, most_ranks=2)
def test_empty_tensors(op, make):
    for sizes in ((0, 5), (2, 0)):
        given = op.arguments(make, *sizes)
        with Watcher():
            found = run(op, given)
        assert found[0].numel() == 0
        assert all(t.float().isfinite().all() for t in found.values())
        assert all(torch.equal(found[name], torch.zeros_like(given[name])) for name in op.trains)


class Tally(Watcher):
    """Also records the memory that copies read, and the sizes of what Turbofan's operators and sums give."""

    def __init__(self):
        super().__init__()
        self.copied, self.sizes = set(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = super().__torch_dispatch__(func, types, args, kwargs), func.overloadpacket.__name__
        if name in ("copy_", "clone", "_to_copy", "cat", "constant_pad_nd", "index_select"):
            sources = tree_leaves(args[1] if name == "copy_" else args[0])
            self.copied |= {t.untyped_storage().data_ptr() for t in sources}
        if func.namespace == "turbofan" or name == "sum":
            self.sizes += [t.numel() for t in tree_leaves(result) if t is not None]
        return result


def assert_not_copied(op, make, arrange):
    """A GPU's attention pads head dims that are no multiple of 8."""
    given = op.arguments(make, 2, 10)
    watched = [
        name
        for name, t in tensors_of(given).items()
        if t.is_floating_point() and t.dim() > 1 and (t.is_cpu or t.shape[-1] % 8 == 0)
    ]
    given = leaves_of(op, given | {name: arrange(given[name]) for name in watched})
    with Tally() as tally:
        for result in op(**given)[: len(op.trains) > 0]:
            result.backward(waves(result))
    assert tally.turbofan_calls
    assert not [name for name in watched if given[name].untyped_storage().data_ptr() in tally.copied]


@promise(Promise.SLICES)
def test_columns_of_a_fused_projection_are_not_copied(op, make):
    assert_not_copied(op, make, lambda t: torch.cat([t.contiguous()] * 3, -1).chunk(3, -1)[1])


@promise(Promise.TRANSPOSES)
def test_transposed_tensors_are_not_copied(op, make):
    def swapped(first):
        def arrange(t):
            dims = (first, first + 1) if t.dim() > first + 2 else (0, 0)
            return t.transpose(*dims).contiguous().transpose(*dims)

        return arrange

    for first in (0, 1):  # sbhd and bhsd
        assert_not_copied(op, make, swapped(first))


# ---- Sizes


class Blank(Maker):
    def normal(self, *shape, dtype=None):
        return torch.zeros((), dtype=dtype or self.dtype, device=self.device).expand(shape)


def tail(t, shape):
    return t[tuple(slice(size - kept, None) for size, kept in zip(t.shape, shape, strict=True))]


def after_zeros(t, shape):
    whole = t.new_zeros(shape)
    tail(whole, t.shape).copy_(t)
    return whole


def check_last_entries(op, make, length, more_entries):
    """The batch has zeros before two real entries, which have to come out as if they were alone.

    `more_entries` gets one entry's shape. A multiple of 128 keeps the quantisers' blocks where they were.
    """
    small = op.arguments(make, 2, length)
    entry = next(iter(tensors_of(op.arguments(make, 1, length)).values())).shape
    large = op.arguments(
        Blank(make.device, make.dtype), 2 + 128 * math.ceil(more_entries(entry) / 128), length
    )
    padded = {n: t for n, t in tensors_of(small).items() if not n.startswith(("cu_seqlens", "group_sizes"))}
    large |= {n: after_zeros(t, large[n].shape) for n, t in padded.items()}
    alone = run(op, small)
    incoming = (waves(t) for key, t in alone.items() if isinstance(key, int))
    found = run(op, large, incoming=lambda result: after_zeros(next(incoming), result.shape))
    op.judge(small, {key: tail(t, alone[key].shape) for key, t in found.items()}, waves)
    assert not any(comparable(t).isnan().any() for t in found.values())


@pytest.mark.huge
@promise(Promise.SIZES)
def test_more_than_65535_rows(op, make):
    """On a GPU, whose grids have that limit, the batch alone is larger."""
    check_last_entries(op, make, 8, lambda entry: 65536 / (entry[:-1].numel() if make.device == "cpu" else 1))


@on_gpu
@pytest.mark.huge
@promise(Promise.SIZES)
def test_more_than_2_to_the_31_elements(op, make):
    if op.name == "flash_attn_varlen_func":  # padding its narrow heads would take 126 GiB
        op = replace(op, arguments=functools.partial(op.arguments, d=64, dv=64))
    check_last_entries(op, make, 128, lambda entry: 2**31 / entry.numel())


@pytest.mark.huge
@promise(Promise.SIZES)
def test_strides_past_2_to_the_31(op, make):
    given = op.arguments(make, 2, 10)
    name, t = next(iter(tensors_of(given).items()))
    far = 8 * math.ceil(2**31 / (len(t) - 1) / 8) + 8
    given[name] = stored(t, [far, *dense_strides(t.shape[1:])])
    op.judge(given, run(op, given), waves)


# ---- Range


@dataclass
class Scaled(Maker):
    """The values are exact in both 16-bit dtypes."""

    factor: float = 1

    def normal(self, *shape, dtype=None):
        values = (16 * torch.randn(shape).clamp(-3, 3)).round() / 16
        return (self.factor * values).to(self.device, dtype or self.dtype)


def in_fp16_and_bf16(op, make, factor, incoming=waves):
    """As fractions of fp16's largest number. bf16 has fp32's range, so its results say what fits."""
    found = []
    for dtype in (FP16, BF16):
        torch.manual_seed(0)
        found.append(run(op, op.arguments(Scaled(make.device, dtype, factor), 2, 10), incoming=incoming))
    return [(t.float() / 65504, found[1][key].float() / 65504) for key, t in found[0].items()]


@promise(Promise.FINITE)
def test_results_that_fit_are_finite(op, make):
    """With inputs of 0, and with some whose squares and products are past fp16's range."""
    for factor in (0, 128):
        for narrow, wide in in_fp16_and_bf16(op, make, factor):
            assert wide.isfinite().all()
            assert narrow[wide.abs() < 0.5].isfinite().all()


@promise(Promise.OVERFLOW)
def test_overflow_is_not_clamped(op, make):
    """Loss scaling relies on it: the incoming gradients, or else the inputs, are as large as fp16 holds."""
    pairs = in_fp16_and_bf16(op, make, 1 if op.trains else 2**14, lambda t: waves(t).sign() * 65280)
    overflowed = torch.cat([narrow[wide.abs() > 1.05] for narrow, wide in pairs])
    assert len(overflowed)
    assert not overflowed.isfinite().any()


# ---- What else is written


@promise(Promise.UNTOUCHED, most_ranks=2)
def test_inputs_and_incoming_gradients_are_left_alone(op, make):
    given, gradients = op.arguments(make, 3, 19), []
    before = with_tensors(copy_of, given)
    run(op, given, incoming=lambda result: gradients.append(waves(result)) or gradients[-1])
    assert_same(tensors_of(given), tensors_of(before), exact=True)
    assert all(torch.equal(t, waves(t)) for t in gradients)


@promise(Promise.BACKWARD, most_ranks=2)
def test_only_the_wanted_gradient_is_made(op, make):
    given = op.arguments(make, 3, 19)
    expected = run(op, given)
    for name in op.trains:
        arguments = leaves_of(op, given, [name])
        results = [t for t in op(**arguments) if t.requires_grad]
        with Tally() as tally:
            (gradient,) = torch.autograd.grad(results, arguments[name], [*map(waves, results)])
        assert_same({name: gradient}, {name: expected[name]})
        for size in {given[other].numel() for other in op.trains}:
            assert tally.sizes.count(size) <= (size == gradient.numel()) * op.steps.get(name, 1), name
