"""The forms that modules call: lists of weights, main_grad, and unquantised weight gradients."""

import pytest
import torch

from tests.experts.cases import RECIPES, floating, results_of, small
from tests.promises.calls import assert_same, waves
from tests.support.reference import snr
from turbofan.ops._experts.stacks import Precision, Stack, run_experts, run_grouped

pytestmark = pytest.mark.parametrize("name", ["grouped_linear", "moe_experts"])
WEIGHTS = {"grouped_linear": ["weight"], "moe_experts": ["gate_up", "down"]}


def call(precision, stack=Stack):
    def function(x, **given):
        if "weight" in given:
            return run_grouped(x, given["group_sizes"], stack(given["weight"], given["bias"]), precision)
        stacks = [stack(given[key], given[f"{key}_bias"]) for key in ("gate_up", "down")]
        return run_experts(x, given["experts"], given["weights"], *stacks, precision=precision)

    return function


@pytest.mark.parametrize("recipe", [None, "rowwise"])
def test_a_list_is_stacked_in_each_pass(make, name, recipe):
    given, saved = small(make, name), []
    function = call(Precision(recipe), lambda weight, bias: Stack(weight.unbind(), bias))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found = results_of(given, function)
    assert_same(found, results_of(given | {"recipe": recipe}), exact=True)
    assert not [t for t in saved if t.dim() == 3 and t.dtype == make.dtype]


@pytest.mark.parametrize("recipe", RECIPES)
def test_unquantised_weight_gradients(make, name, recipe):
    given = small(make, name)
    found = results_of(given, call(Precision(recipe, quantized_wgrad=False)))
    quantized, plain = results_of(given | {"recipe": recipe}), results_of(given)
    for key, t in found.items():
        if key == "weight":
            assert torch.equal(t, plain[key])
        elif key in WEIGHTS[name]:
            assert snr(t, plain[key]) > snr(quantized[key], plain[key])
        else:
            assert torch.equal(t, quantized[key])


def add_twice(given, names, compile=lambda function: function, recipe=None, in_ddp=False):
    """Two backward passes into each main_grad. Returns the leaves."""
    handles = pytest.importorskip("turbofan.megatron._handles")
    leaves = given | {key: torch.nn.Parameter(given[key]) for key in floating(given)}
    for key in names:
        leaves[key].main_grad = torch.ones_like(given[key], dtype=torch.float32)
        handles.make_handle(leaves[key]).is_in_ddp = in_ddp
    function = compile(call(Precision(recipe), lambda w, bias: Stack(w, bias, handles.find_handle(w).number)))
    for y in [function(**leaves), function(**leaves)]:
        y.backward(waves(y))
    expected = results_of(given | {"recipe": recipe})
    for key in names:
        assert snr((leaves[key].main_grad - 1) / 2, expected[key]) > 50
        assert leaves[key].grad_added_to_main_grad
        assert not leaves[key].grad.to_dense().any()
    assert torch.equal(leaves["x"].grad, 2 * expected["x"])
    return leaves


@pytest.mark.parametrize("recipe", [None, "blockwise"])
@pytest.mark.parametrize("in_ddp", [False, True])
def test_main_grad(make, name, recipe, in_ddp):
    """A placeholder that nobody reads takes no memory."""
    leaves = add_twice(small(make, name), WEIGHTS[name], recipe=recipe, in_ddp=in_ddp)
    assert all(leaves[key].grad.is_sparse == in_ddp for key in WEIGHTS[name])


@pytest.mark.usefixtures("fresh_compiler")
def test_main_grad_when_compiled(make, name):
    add_twice(small(make, name), WEIGHTS[name], torch.compile(fullgraph=True, backend="aot_eager"))
