"""fp8_linear and mxfp4_linear: values, shapes, layouts, what they save, and their arguments."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import turbofan
from tests.linear.reference import FP8, MXFP4, TENSORWISE, assert_same_products, operands, products, run
from tests.support.reference import snr
from tests.support.watcher import Watcher

every_recipe = pytest.mark.parametrize("recipe", FP8 + MXFP4, ids=str)
every_scaling = pytest.mark.parametrize("recipe", FP8[1::2] + MXFP4, ids=str)
stochastic = functools.partial(turbofan.mxfp4_linear, stochastic_rounding=True)


def check(recipe, *inputs):
    with Watcher():
        actual = run(recipe, *inputs)
    assert all(t.dtype == inputs[0].dtype and t.is_contiguous() for t in actual)
    assert_same_products(actual, products(recipe, *inputs))


@every_recipe
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", [(256, 640, 384), (131, 200, 77)], ids=str)
def test_products_are_those_of_the_quantised_operands(device, dtype, recipe, sizes):
    check(recipe, *operands(device, dtype, *sizes))


@every_scaling
def test_any_size_even_zero(device, dtype, recipe):
    tokens = [(rows, 128, 64) for rows in (0, 1, 3, 15, 16, 17, 127, 129)]
    for sizes in [
        *tokens,
        (5, 1, 1),
        (20, 0, 16),
        (20, 16, 0),
        (0, 0, 0),
        (16, 16, 16),
        (33, 130, 260),
        (48, 144, 512),
    ]:
        x, weight, bias, dy = operands(device, dtype, *sizes)
        check(recipe, x, weight, bias if sizes[0] % 2 == 0 else None, dy)


@every_scaling
@pytest.mark.parametrize("leading", [(), (3, 7), (2, 0, 3), (2, 3, 4)], ids=str)
def test_any_leading_dimensions(device, dtype, recipe, leading):
    x, weight, bias, dy = operands(device, dtype, torch.Size(leading).numel(), 64, 48)
    check(recipe, x.view(*leading, 64), weight, bias, dy.view(*leading, 48))


LAYOUTS = {
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "offset": lambda t: torch.cat([t[..., :1], t, t], -1)[..., 1 : 1 + t.shape[-1]],
    "every other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "one row": lambda t: t[:1].expand(t.shape),
    "one value": lambda t: t.flatten()[0].expand(t.shape),
}


@every_scaling
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_change_nothing(device, dtype, recipe, layout):
    x, weight, bias, dy = operands(device, dtype, 40, 96, 64)
    inputs = [LAYOUTS[layout](t) for t in (x.view(4, 10, 96), weight, bias, dy.view(4, 10, 64))]
    dense = [t.contiguous().clone() for t in inputs]
    actual, expected = run(recipe, *inputs), run(recipe, *dense)
    assert all(map(torch.equal, actual[:3], expected[:3]))
    torch.testing.assert_close(actual[3], expected[3])
    assert all(map(torch.equal, inputs, dense))


@every_recipe
def test_signal_to_noise_against_the_unquantised_layer(device, dtype, recipe):
    x, weight, dy = (
        torch.randn(shape, device=device).to(dtype) for shape in [(256, 512), (384, 512), (256, 384)]
    )
    exact = run(torch.nn.functional.linear, x.double(), weight.double(), None, dy.double())
    forward = 14 if recipe.forward == "mxfp4" else 28
    backward = 14 if recipe.backward == "mxfp4" else 28 if recipe.options.get("format") == "e4m3" else 24
    for actual, expected, least in zip(
        run(recipe, x, weight, None, dy), exact, (forward, backward, backward), strict=True
    ):
        assert least < snr(actual, expected) < least + 4


@pytest.mark.parametrize("recipe", FP8[::2], ids=str)
def test_long_sums_do_not_drift(device, recipe):
    """Positive terms, which a short accumulator would stop adding. Each operand is exact in E4M3."""
    for rows, features in [(16, 131072), (131072, 16)]:
        x, weight, dy = (
            torch.ones(shape, device=device) for shape in [(rows, features), (16, features), (rows, 16)]
        )
        y, _, dweight = run(recipe, x, weight, None, dy)
        torch.testing.assert_close(y, torch.full_like(y, features), rtol=1e-3, atol=0)
        torch.testing.assert_close(dweight, torch.full_like(dweight, rows), rtol=1e-3, atol=0)


@every_scaling
def test_zero_blocks_stay_finite(device, dtype, recipe):
    x, weight = (
        torch.ones(128, 256, device=device, dtype=dtype),
        torch.zeros(256, 256, device=device, dtype=dtype),
    )
    weight[0, 0] = 1
    y, dx, dweight = run(recipe, x, weight, None, torch.zeros_like(x))
    assert torch.equal(y, x @ weight.T)
    assert not dx.any()
    assert not dweight.any()


@every_scaling
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_values_that_are_not_finite_reach_the_results(device, dtype, recipe, value):
    """In y, dx and dweight: the row or column that the value takes part in."""
    reaches = {0: [(0, 3), (2, (..., 5))], 1: [(0, (..., 3)), (1, (..., 5))], 3: [(1, 3), (2, 5)]}
    for operand, places in reaches.items():
        inputs = operands(device, dtype, 40, 64, 48)
        inputs[operand][3, 5] = value
        results = run(recipe, *inputs)
        assert not any(results[result][place].isfinite().any() for result, place in places)


def test_overflow_of_the_result_is_not_clamped(device):
    x = torch.full((16, 16), 200.0, device=device, dtype=torch.float16)
    assert turbofan.fp8_linear(x, x).isinf().all()
    assert turbofan.mxfp4_linear(x, x).isinf().all()


@every_scaling
@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 1)], ids=str)
def test_only_what_is_wanted_is_saved_and_computed(device, dtype, recipe, wanted):
    *inputs, dy = operands(device, dtype, 512, 256, 128)
    expected = run(recipe, *inputs, dy)
    leaves, saved = [inputs[i].requires_grad_() for i in wanted], []
    with (
        Watcher() as watcher,
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        gradients = torch.autograd.grad(recipe(*inputs), leaves, dy)
    assert all(torch.equal(gradient, expected[1 + i]) for gradient, i in zip(gradients, wanted, strict=True))

    elements = sum(inputs[1 - i].numel() for i in wanted if i < 2)
    least, most = (0.5, 0.54) if recipe.backward == "mxfp4" else (1, 1.04)
    assert least * elements <= sum(t.untyped_storage().nbytes() for t in saved) <= most * elements
    multiplications = [call for call, *_ in watcher.turbofan_calls if "_quantized_mm" in str(call)]
    assert len(multiplications) == 1 + len({0, 1} & set(wanted))


@every_scaling
def test_saved_tensors_have_the_same_layout_on_the_meta_device(device, dtype, recipe):
    def saved_on(device):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            run(recipe, *operands(device, dtype, 131, 200, 77))
        return [(t.shape, t.stride(), t.element_size()) for t in saved]

    assert saved_on(device) == saved_on("meta") != []


@every_scaling
def test_autocast_casts_as_for_torchs_linear(device, recipe):
    x, weight, bias, dy = operands(device, torch.float32, 40, 64, 48)
    expected = run(recipe, *(t.bfloat16() for t in (x, weight, bias, dy)))
    with torch.autocast(device, torch.bfloat16):
        actual = run(recipe, x.bfloat16(), weight, bias, dy.bfloat16())
    assert [t.dtype for t in actual] == [torch.bfloat16] * 2 + [torch.float32] * 2
    assert all(torch.equal(a.bfloat16(), e) for a, e in zip(actual, expected, strict=True))


def test_the_result_can_be_edited_in_place(device, dtype):
    inputs = operands(device, dtype, 21, 64, 48)
    doubled = run(lambda *leaves: TENSORWISE(*leaves).mul_(2), *inputs)
    torch.testing.assert_close(doubled, [2 * t for t in run(TENSORWISE, *inputs)])


@every_scaling
def test_a_gradient_penalty_raises_rather_than_vanish(device, dtype, recipe):
    x, weight, _, dy = operands(device, dtype, 16, 32, 16)
    y = recipe(x.requires_grad_(), weight.requires_grad_())
    for gradient in torch.autograd.grad(y, [x, weight], dy, create_graph=True):
        with pytest.raises(RuntimeError, match=r"derivative for turbofan::\w+ is not implemented"):
            (y.sum() + gradient.square().sum()).backward(retain_graph=True)


@every_scaling
@pytest.mark.parametrize(("first", "second"), ["xw", "wx", "xd", "wd"])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_second_derivative_raises_for_named_inputs(device, recipe, first, second, recompute):
    """x, the weight or dy. The score gives each a first-order term, behind which a lost one would hide."""
    x, weight, _, dy = operands(device, torch.float32, 16, 32, 16)
    first, second = ({"x": x, "w": weight, "d": dy}[name].requires_grad_() for name in (first, second))
    y = checkpoint(recipe, x, weight, use_reentrant=False) if recompute else recipe(x, weight)
    score = (y * dy).sum()
    (gradient,) = torch.autograd.grad(score, first, create_graph=True)
    assert torch.equal(gradient, *torch.autograd.grad(score, first, retain_graph=True))
    loss = score + gradient.mul_(2).square().sum()
    for differentiate in (torch.autograd.grad, lambda loss, t, **o: loss.backward(inputs=[t], **o)):
        with pytest.raises(RuntimeError, match="derivative for turbofan::_quantized_mm is not implemented"):
            differentiate(loss, second, retain_graph=True)


def forward_over_reverse(function, t):
    y = function(t.requires_grad_())
    with forward_ad.dual_level():
        torch.autograd.grad(y, t, forward_ad.make_dual(torch.ones_like(y), torch.ones_like(y)))


def forward_mode(function, t):
    with torch.no_grad(), forward_ad.dual_level():
        function(forward_ad.make_dual(t, t))


HIGHER_ORDER = {
    "jvp": lambda f, t: torch.autograd.functional.jvp(f, t, t),
    "hvp": lambda f, t: torch.autograd.functional.hvp(lambda t: f(t).square().sum(), t, t),
    "vhp": lambda f, t: torch.autograd.functional.vhp(lambda t: f(t).square().sum(), t, t),
    "hessian": lambda f, t: torch.autograd.functional.hessian(lambda t: f(t).square().sum(), t),
    "forward mode": forward_mode,
    "forward over reverse": forward_over_reverse,
    "func.jvp": lambda f, t: torch.func.jvp(f, (t,), (t,)),
    "func.hessian": lambda f, t: torch.func.hessian(lambda t: f(t).square().sum())(t),
    "func.grad": lambda f, t: torch.func.grad(lambda t: f(t).square().sum())(t),
}


@pytest.mark.parametrize("operator", [turbofan.fp8_linear, turbofan.mxfp4_linear])
@pytest.mark.parametrize("use", HIGHER_ORDER)
def test_what_is_built_on_other_derivatives_raises(operator, use):
    x, weight, bias, _ = operands("cpu", torch.float32, 2, 4, 3)
    for function, t in [(lambda t: operator(t, weight, bias), x), (lambda t: operator(x, t, bias), weight)]:
        with pytest.raises(RuntimeError, match=r"not implemented|forward AD|functorch"):
            HIGHER_ORDER[use](function, t.clone())


@pytest.mark.parametrize("use", ["jvp", "hvp", "vhp", "hessian"])
def test_second_derivatives_in_the_bias_alone_are_right(use):
    x, weight, bias, _ = operands("cpu", torch.float32, 2, 4, 3)
    y = turbofan.fp8_linear(x, weight)
    actual = HIGHER_ORDER[use](lambda bias: turbofan.fp8_linear(x, weight, bias), bias)
    torch.testing.assert_close(actual, HIGHER_ORDER[use](lambda bias: y + bias, bias))


@pytest.mark.parametrize("recipe", [TENSORWISE, MXFP4[0]], ids=str)
@pytest.mark.compiled
def test_opcheck_of_the_helper_operators(device, dtype, recipe):
    """With the arguments that a forward and a backward really pass them."""
    with Watcher() as watcher:
        run(recipe, *operands(device, dtype, 19, 40, 24))
    calls = {
        op: call
        for op, *call in watcher.turbofan_calls
        if op.__name__.startswith(("_quantize_operand", "_quantized_mm"))
    }
    assert len(calls) == 2
    for op, call in calls.items():
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, call)
        assert set(torch.library.opcheck(op, args, kwargs).values()) == {"SUCCESS"}


def test_stochastic_rounding_follows_torchs_generator_and_averages_out(device):
    inputs = operands(device, torch.float32, 32, 64, 64)
    nearest = run(turbofan.mxfp4_linear, *inputs)
    torch.manual_seed(1)
    draws = [run(stochastic, *inputs) for _ in range(64)]
    torch.manual_seed(1)
    assert all(map(torch.equal, run(stochastic, *inputs), draws[0]))
    assert torch.equal(draws[0][0], nearest[0])

    # With x and the weight quantised as ever, and dy exact.
    x, weight, _, dy = inputs
    identity = torch.eye(64, device=device)
    rounded_weight = run(turbofan.mxfp4_linear, identity, weight, None, identity)[1]
    mean_dx = torch.stack([draw[1] for draw in draws]).mean(0)
    assert snr(mean_dx, dy @ rounded_weight) > snr(nearest[1], dy @ rounded_weight) + 6
    assert not torch.equal(draws[0][2], draws[1][2])
    assert snr(torch.stack([draw[2] for draw in draws]).mean(0), dy.T @ x) > snr(nearest[2], dy.T @ x) + 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_stochastic_rounding_is_the_same_under_checkpointing(device, dtype, reentrant):
    *inputs, dy = operands(device, dtype, 32, 64, 64)

    def block(x, weight, bias):
        return stochastic(torch.dropout(stochastic(x, weight), 0.5, True), weight, bias)

    results = []
    for function in (block, functools.partial(checkpoint, block, use_reentrant=reentrant)):
        torch.manual_seed(1)
        leaves = [t.detach().requires_grad_() for t in inputs]
        function(*leaves).backward(dy)
        results.append([*(t.grad for t in leaves), torch.rand(1, device=device)])
    assert all(map(torch.equal, *results))


@every_scaling
def test_checkpointing_changes_no_step_of_training(device, recipe):
    """The backward runs outside autocast. Each step's weight and gradient need new scales."""
    x, start, _, dy = operands(device, torch.float32, 128, 128, 128)

    def block(x, weight):
        return recipe(recipe(x, weight), weight)

    def train(function):
        weight, seen = start.clone(), []
        for step in range(3):
            leaves = [t.detach().requires_grad_() for t in (x, weight)]
            with torch.autocast(device, torch.bfloat16):
                y = function(*leaves)
            y.backward(dy.bfloat16() * 10**step)
            seen += [y.detach(), *(t.grad for t in leaves)]
            weight = 2 * weight - 0.01 * leaves[1].grad.sign()
        return seen

    expected = train(block)
    for reentrant in (False, True):
        assert all(
            map(torch.equal, train(functools.partial(checkpoint, block, use_reentrant=reentrant)), expected)
        )


def test_widening_warns_once(capfd, recwarn):
    def warnings_from(operator):
        operator(torch.ones(32, 32), torch.ones(32, 32))
        messages = [capfd.readouterr().err, *(str(recwarn.pop().message) for _ in range(len(recwarn)))]
        return "".join(messages).count("no FP4 tensor cores")

    # An earlier test may have had the one.
    assert [warnings_from(turbofan.mxfp4_linear) for _ in range(2)] in ([1, 0], [0, 0])
    torch.set_warn_always(True)
    try:
        assert [warnings_from(turbofan.mxfp4_linear), warnings_from(turbofan.fp8_linear)] == [1, 0]
    finally:
        torch.set_warn_always(False)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    "recipe", [TENSORWISE, FP8[2], MXFP4[1], stochastic], ids=["tensorwise", "rowwise", "fp8", "stochastic"]
)
def test_one_graph_serves_any_token_count_under_autocast(device, recipe):
    """promises/test_machinery.py has the other recipes, with Inductor."""
    function = torch.autocast(device, torch.bfloat16)(lambda *inputs: recipe(*inputs))
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, rows in enumerate([50, 7, 256, 0]):
        *inputs, dy = operands(device, torch.float32, rows, 72, 40)
        results = []
        with torch.compiler.set_stance("fail_on_recompile" if number and rows else "default"):
            for layer in (compiled, function):
                torch.manual_seed(1)
                results.append(run(layer, *inputs, dy.bfloat16()))
        assert all(map(torch.equal, *results))


@pytest.mark.parametrize("operator", [turbofan.fp8_linear, turbofan.mxfp4_linear])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(4, 8).double()}, TypeError, "x is torch.float64"),
        ({"x": torch.tensor(1.0)}, ValueError, "x is a scalar"),
        ({"x": [1.0]}, TypeError, r"x is \[1.0\]; it must be a tensor"),
        ({"weight": None}, TypeError, "weight"),
        ({"weight": torch.ones(6, 8).half()}, TypeError, "weight is torch.float16; it must be torch.float32"),
        ({"weight": torch.ones(8)}, ValueError, r"weight has shape \[8\]"),
        ({"weight": torch.ones(8, 6)}, ValueError, r"weight has shape \[8, 6\]; it must have \[8, 8\]"),
        ({"weight": torch.ones(6, 8, device="meta")}, ValueError, "weight is on meta"),
        ({"bias": torch.ones(8)}, ValueError, r"bias has shape \[8\]; it must have \[6\]"),
        ({"bias": torch.ones(6).half()}, TypeError, "bias is torch.float16"),
    ],
)
def test_bad_tensors_are_refused(operator, change, error, message):
    with pytest.raises(error, match=message):
        operator(**{"x": torch.ones(4, 8), "weight": torch.ones(6, 8)} | change)


@pytest.mark.parametrize(
    ("operator", "options", "message"),
    [
        (turbofan.fp8_linear, {"recipe": "delayed"}, "recipe is 'delayed'; it must be 'tensorwise'"),
        (turbofan.fp8_linear, {"recipe": "mxfp4"}, "recipe is 'mxfp4'"),
        (turbofan.fp8_linear, {"format": "e5m2"}, "format is 'e5m2'; it must be 'e4m3' or 'hybrid'"),
        (turbofan.mxfp4_linear, {"backward_precision": "bf16"}, "backward_precision is 'bf16'"),
        (stochastic, {"backward_precision": "fp8"}, "stochastic_rounding is True; it needs"),
    ],
)
def test_bad_options_are_refused(operator, options, message):
    with pytest.raises(ValueError, match=message):
        operator(torch.ones(4, 8), torch.ones(6, 8), **options)
