"""What a call keeps, skips and launches, also under torch's compilers and in a CUDA graph."""

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import turbofan
from tests.attention.cases import FP32, on_gpu
from tests.experts.cases import (
    RECIPES,
    floating,
    grouped,
    mixture,
    results_of,
    routes_with,
    small,
    transposed,
)
from tests.promises.calls import assert_same, tensors_of, waves
from tests.support.watcher import Watcher

each_operator = pytest.mark.parametrize("name", ["grouped_linear", "moe_experts"])
each_precision = pytest.mark.parametrize("recipe", [None, *RECIPES])


def trainable(given, trained=None):
    return given | {name: given[name].detach().requires_grad_() for name in trained or floating(given)}


def saved_by(given):
    """The names of the arguments that the forward saves, and the shapes of its own floating tensors."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        turbofan.moe_experts(**given)
    names = {t.data_ptr(): name for name, t in tensors_of(given).items()}
    own = [tuple(t.shape) for t in saved if t.data_ptr() not in names and t.dtype != torch.int32]
    return {names[t.data_ptr()] for t in saved if t.data_ptr() in names}, own


def test_the_backward_keeps_x_the_pre_activations_and_the_routing(make):
    given = mixture(make, routes_with([10, 0, 20], 2), 3, 40, 24, biases=False)
    h, routing = (30, 48), (30,)
    assert saved_by(trainable(given)) == ({"x", "gate_up", "down"}, [h, routing])
    assert saved_by(trainable(given, ["x", "weights"])) == ({"gate_up", "down"}, [h, routing])
    assert saved_by(trainable(given, ["down"])) == (set(), [h, routing])
    transposed_copies = [(3, 40, 48), (3,), (3, 24, 48), (3,)]
    assert saved_by(trainable(given) | {"recipe": "tensorwise"}) == ({"x"}, [h, routing, *transposed_copies])


def test_no_pre_activations_without_a_backward(make):
    given = trainable(mixture(make, routes_with([10, 0, 20], 2), 3, 40, 24))
    with torch.no_grad(), Watcher() as watcher:
        y = turbofan.moe_experts(**given)
    assert (30, 48) not in watcher.allocations
    assert torch.equal(y, turbofan.moe_experts(**given))


@each_operator
@each_precision
def test_each_gradient_alone(make, name, recipe):
    given = small(make, name) | {"recipe": recipe}
    expected = results_of(given)
    for trained in floating(given):
        found = results_of(given, trained=[trained])
        assert_same(found, {key: expected[key] for key in found})


@pytest.mark.parametrize(
    ("trained", "products"),
    [(None, 6), (["x", "weights"], 3), (["weights"], 1), (["gate_up"], 3), (["down"], 1), (["down_bias"], 0)],
)
@pytest.mark.parametrize("recipe", [None, "blockwise"])
def test_flops_count_the_products_that_run(make, recipe, trained, products):
    """In units of down's product, which is half of gate_up's."""
    given, unit = trainable(small(make, "moe_experts"), trained), 2 * 25 * 40 * 24
    with FlopCounterMode(display=False) as forward:
        y = turbofan.moe_experts(**given, recipe=recipe)
    with FlopCounterMode(display=False) as backward:
        y.backward(waves(y))
    assert (forward.get_total_flops(), backward.get_total_flops()) == (3 * unit, products * unit)


@each_operator
@pytest.mark.parametrize("recipe", [None, "blockwise"])
def test_a_retained_graph_runs_again(make, name, recipe):
    given = trainable(small(make, name))
    y, leaves = getattr(turbofan, name)(**given, recipe=recipe), [given[key] for key in floating(given)]
    first = torch.autograd.grad(y, leaves, waves(y), retain_graph=True)
    assert all(map(torch.equal, torch.autograd.grad(y, leaves, waves(y)), first))


@each_operator
def test_transposed_weights_are_not_copied(make, name):
    given = trainable({key: transposed(t) if t.dim() == 3 else t for key, t in small(make, name).items()})
    with Watcher() as watcher:
        y = getattr(turbofan, name)(**given)
        torch.autograd.grad(y, [t for t in given.values() if t.dim() == 3], y.detach())
    assert not watcher.names & {"clone", "copy_", "_to_copy"}


@each_operator
@pytest.mark.parametrize("dtype", [FP32], ids=str)
def test_autocast_casts_the_biases_too(make, name):
    given = small(make, name)
    cast = given | {key: given[key].bfloat16() for key in set(floating(given)) - {"weights"}}
    with torch.autocast(make.device, torch.bfloat16):
        y = getattr(turbofan, name)(**given)
    assert torch.equal(y, getattr(turbofan, name)(**cast))


# ---- Compilers, with the options that the table of promises leaves out


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_fp8_compiles_once_for_all_sizes(make, recipe):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def compiled(**given):
        return turbofan.moe_experts(**given, recipe=recipe)

    for number, sizes in enumerate([[100, 0, 203], [7, 9, 0, 5], [300, 1]]):
        given = mixture(make, routes_with(sizes, 7), len(sizes), 136, 144)
        given["down"] = transposed(given["down"])
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_same(results_of(given, compiled), results_of(given | {"recipe": recipe}), exact=True)


@pytest.mark.compiled
@pytest.mark.parametrize("recipe", [None, "blockwise"])
def test_meta_kernels_give_the_real_shapes(make, recipe):
    for name in ("grouped_linear", "moe_experts"):
        with Watcher() as watcher:
            results_of(small(make, name) | {"recipe": recipe})
        for call in tree_map_only(torch.Tensor, torch.Tensor.detach, watcher.turbofan_calls):
            assert torch.library.opcheck(*call, test_utils="test_faketensor") == {
                "test_faketensor": "SUCCESS"
            }


# ---- On a GPU


@on_gpu
@each_precision
def test_launches_do_not_grow_with_the_experts(make, recipe):
    def launches(count):
        given = mixture(make, torch.randint(count, (512, 2)), count, 128, 128) | {"recipe": recipe}
        results_of(given)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            results_of(given, incoming=torch.Tensor.detach)
            torch.cuda.synchronize()
        return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())

    assert 0 < launches(128) <= launches(4)


@on_gpu
@each_operator
@each_precision
def test_a_graph_replays_with_new_routing(make, name, recipe):
    def call(sizes):
        if name == "grouped_linear":
            return grouped(make, sizes, 136, 264, rest=600 - sum(sizes)) | {"recipe": recipe}
        experts = routes_with([*sizes, 600 - sum(sizes)], 2)  # the last are out of range
        return mixture(make, experts, len(sizes), 136, 128) | {"recipe": recipe}

    given, graph = call([150] * 4), torch.cuda.CUDAGraph()
    results_of(given)
    with torch.cuda.graph(graph):
        captured = results_of(given)
    for sizes in ([0, 600, 0, 0], [1, 129, 0, 300], [0] * 4, [150] * 4):
        for key, t in tensors_of(call(sizes)).items():
            given[key].copy_(t)
        graph.replay()
        assert_same(captured, results_of(given), exact=True)


@pytest.mark.parametrize("recipe", RECIPES)
def test_empty_weights_take_no_memory_in_fp8(make, recipe):
    def empty(*shape):
        return torch.empty(shape, dtype=make.dtype, device=make.device, requires_grad=True)

    x, sizes, routes = empty(0, 0), make.ints([0] * 512), make.ints([]).view(0, 2)
    tall, wide = empty(512, 2**30, 0), empty(512, 0, 2**29)
    y = turbofan.grouped_linear(x, tall, sizes, recipe=recipe)
    z = turbofan.moe_experts(x, routes, empty(0, 2), tall, wide, recipe=recipe)
    (y.sum() + z.sum()).backward()
    assert [t.shape for t in (y, z, tall.grad, wide.grad)] == [(0, 2**30), (0, 0), tall.shape, wide.shape]
