"""Any tensor that torch can make, the usual ones without a copy, and the packed qkv and kv forms."""

import itertools

import pytest
import torch

import turbofan
from tests.attention.cases import (
    FP16,
    FP32,
    LAYOUTS,
    both_halves,
    check,
    differing,
    expected_of,
    off_by_one,
    run,
    stored_as,
)
from tests.support.watcher import Watcher

TENSORS = ("q", "k", "v", "dout")
COPIES = {
    "copy_",
    "clone",
    "_to_copy",
    "cat",
    "stack",
    "add",
    "add_",
    "constant_pad_nd",
    "select_backward",
    "slice_backward",
}


def assert_no_copy(watcher):
    assert len(watcher.turbofan_calls) >= 2
    assert not watcher.names & COPIES


@pytest.mark.parametrize("words", ["plain", "mask+bias"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_keep_the_memory_order(make, layout, words):
    problem = make.dense(2, 33, 40, 4, 2, 64, words=words)
    problem |= {name: stored_as(problem[name], layout) for name in TENSORS}
    results = check(problem)
    assert [results[name].stride() for name in ("out", "dq", "dk", "dv")] == [
        problem[name].stride() for name in "qqkv"
    ]


@pytest.mark.parametrize("words", ["plain", "window+seqlens+sink+mask+bias+alibi+dropout"])
@pytest.mark.parametrize("layout", [*LAYOUTS, "fused"])
def test_usual_layouts_are_not_copied(make, layout, words):
    problem = make.dense(2, 130, 130, 4, 4, 64, words=words, frozen=["bias"])
    if layout == "fused":
        fused = stored_as(torch.cat([problem[name] for name in "qkv"], dim=3), "sbhd")
        problem |= dict(zip("qkv", fused.chunk(3, dim=3), strict=True))
    else:
        problem |= {name: stored_as(problem[name], layout) for name in TENSORS}
    with Watcher() as watcher:
        results = run(problem)
    expected_of(problem).assert_met_by(results)
    assert_no_copy(watcher)


@both_halves
@pytest.mark.parametrize("turn", range(4))
@pytest.mark.parametrize("step", [1, 2])
def test_each_tensor_in_a_layout_of_its_own(make, turn, step):
    problem, layouts = make.dense(2, 32, 32, 4, 1, 128), [*LAYOUTS, "bhds"]
    check(
        problem
        | {name: stored_as(problem[name], layouts[(turn + step * i) % 4]) for i, name in enumerate(TENSORS)}
    )


@pytest.mark.large
@pytest.mark.parametrize("dtype", [FP16], ids=str)
def test_every_combination_of_layouts(make):
    problem = make.dense(2, 32, 32, 4, 1, 128)
    expected = expected_of(problem)
    for layouts in itertools.product([*LAYOUTS, "bhds"], repeat=len(TENSORS)):
        print(layouts)  # pytest shows it on a failure
        stored = {n: stored_as(problem[n], layout) for n, layout in zip(TENSORS, layouts, strict=True)}
        with Watcher():
            results = run(stored)
        expected.assert_met_by(results)


@pytest.mark.parametrize("name", TENSORS)
@pytest.mark.parametrize("kind", ["offset", "expanded", "all one element", "padded rows", "every other"])
def test_awkward_tensors(make, kind, name):
    problem = make.dense(2, 70, 70, 2, 2, 64)
    t = problem[name]
    problem[name] = {
        "offset": off_by_one(t),
        "expanded": t[:1, :, :1].expand(t.shape),
        "all one element": t[0, 0, 0, 0].expand(t.shape),
        "padded rows": torch.nn.functional.pad(t, (0, 3))[..., :64],
        "every other": t.repeat_interleave(2, dim=3)[..., ::2],
    }[kind]
    before = {name: t.clone() for name, t in problem.items()}
    check(problem | {"causal": True})
    assert not differing(problem, before)


@pytest.mark.parametrize("words", ["plain", "causal+seqlens+mask+bias+alibi+dropout+probs"])
@pytest.mark.parametrize(
    ("b", "sq", "sk", "h", "hk"),
    [(0, 4, 4, 2, 2), (2, 0, 4, 2, 1), (2, 4, 0, 2, 1), (2, 0, 0, 2, 2), (2, 4, 4, 0, 2), (2, 4, 4, 0, 0)],
)
def test_empty_dimensions(make, b, sq, sk, h, hk, words):
    problem = make.dense(b, sq, sk, h, hk, 64, words=words)
    with Watcher():
        results = run(problem)
    expected = {
        "out": torch.zeros_like(problem["dout"]),
        "lse": torch.full((b, h, sq), -torch.inf, device=make.device),
    }
    expected |= {
        f"d{name}": torch.zeros_like(problem[name]) for name in ("q", "k", "v", "bias") if name in problem
    }
    if "probs" in words:
        expected["probs"] = torch.zeros(b, h, sq, sk, device=make.device)
    assert not differing(results, expected)


@pytest.mark.parametrize(("h", "hk"), [(2, 2), (4, 1)])
@pytest.mark.parametrize("words", ["causal", "bias+sink+deterministic"])
def test_any_inputs_may_be_frozen(make, words, h, hk):
    problem = make.dense(1, 130, 140, h, hk, 64, words=words)
    expected = expected_of(problem)
    names = [name for name in ("q", "k", "v", "bias", "sink") if name in problem]
    for frozen in (*itertools.combinations(names, 1), *itertools.combinations(names, len(names) - 1)):
        with Watcher():
            results = run(problem | {"frozen": frozen})
        expected.assert_met_by(results, without=[f"d{name}" for name in frozen])


@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_a_frozen_inputs_gradient_is_not_allocated(make, name):
    problem = make.dense(1, 30, 40, 2, 1, 64, 32, "bias")
    for frozen in ([], [name]):
        with Watcher() as watcher:
            run(problem | {"frozen": frozen})
        assert (problem[name].shape in watcher.allocations) != bool(frozen)


@both_halves
@pytest.mark.parametrize("words", ["plain", "wide_bias+sink+alibi"])
def test_autocast(make, words):
    problem = make.dense(1, 50, 50, 2, 2, 64, words=words)
    with torch.autocast(make.device, make.dtype):
        results = run(problem | {"q": problem["q"].float(), "k": problem["k"].float()})
    assert [results[name].dtype for name in ("out", "dq", "dk", "dv")] == [make.dtype, FP32, FP32, make.dtype]
    expected_of(problem).assert_met_by(
        results | {name: results[name].to(make.dtype) for name in ("dq", "dk")}
    )


def run_stacked(problem, names, order):
    """Results of the form that takes `names` as one tensor in memory order `order`.

    Also returns whether its gradient keeps that order, and the call's watcher.
    """
    stacked = torch.stack([problem[name] for name in names], dim=2)
    stacked = torch.empty_permuted(stacked.shape, order, dtype=stacked.dtype, device=stacked.device).copy_(
        stacked
    )
    stacked.requires_grad_()
    others = {name: value for name, value in problem.items() if name not in (*names, "dout")}
    leaves = {
        name: others[name].detach().requires_grad_() for name in ("q", "bias", "sink") if name in others
    }
    function = getattr(turbofan, f"flash_attn_{names}packed_func")
    with Watcher() as watcher:
        out, lse = function(**others | leaves | {names: stacked}, return_lse=True)
        gradient, *gradients = torch.autograd.grad(out, [stacked, *leaves.values()], problem["dout"])
    results = {"out": out.detach(), "lse": lse.detach()}
    results |= {
        f"d{name}": t for name, t in zip([*names, *leaves], [*gradient.unbind(2), *gradients], strict=True)
    }
    return results, gradient.stride() == stacked.stride(), watcher


@pytest.mark.parametrize("words", ["causal", "window+seqlens+sink+softcap+alibi+dropout+mask"])
@pytest.mark.parametrize(
    "order", [(0, 1, 2, 3, 4), (1, 0, 3, 2, 4), (2, 0, 3, 1, 4)], ids=["bs3hd", "sbh3d", "3bhsd"]
)
@pytest.mark.parametrize(("names", "sk", "hk"), [("qkv", 130, 4), ("kv", 150, 2)])
def test_stacked_inputs_and_their_gradient_are_not_copied(make, names, sk, hk, order, words):
    problem = make.dense(2, 130, sk, 4, hk, 64, words=words)
    results, keeps_order, watcher = run_stacked(problem, names, order)
    expected_of(problem).assert_met_by(results)
    assert keeps_order
    assert_no_copy(watcher)


@pytest.mark.parametrize(
    ("d", "order"), [(20, (0, 1, 2, 3, 4)), (128, (0, 1, 3, 4, 2)), (256, (0, 1, 2, 3, 4))], ids=str
)
@pytest.mark.parametrize("names", ["qkv", "kv"])
def test_stacked_inputs_of_any_size_and_layout(make, names, d, order):
    problem = make.dense(2, 70, 70, 2, 2, d, words="scaled_bias+causal")
    expected_of(problem).assert_met_by(run_stacked(problem, names, order)[0])
