import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.linear.reference import FP8, TENSORWISE, assert_same_products, operands, products
from tests.support.reference import snr
from turbofan.nn import Float8Linear


def layer_with(weight, bias, **options):
    layer = Float8Linear(
        *weight.shape[::-1], bias is not None, device=weight.device, dtype=weight.dtype, **options
    )
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return layer


def passes(layer, x, dy, call=None):
    x = x.detach().requires_grad_()
    y = (call or layer)(x)
    return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], dy)]


def trained(device, **options):
    """A delayed layer after one step, with its x and dy."""
    x, weight, bias, dy = operands(device, torch.bfloat16, 24, 32, 48)
    layer = layer_with(weight, bias, recipe="delayed", **options)
    passes(layer, x, dy)
    torch.optim.SGD(layer.parameters()).step()
    return layer, x, dy


@pytest.mark.parametrize("recipe", FP8, ids=str)
def test_every_product(device, recipe):
    x, weight, bias, dy = operands(device, torch.bfloat16, 40, 136, 72)
    x, dy = x.view(2, 20, -1), dy.view(2, 20, -1)
    layer = layer_with(weight, bias, **recipe.options)
    assert_same_products(passes(layer, x, dy), products(recipe, x, weight, bias, dy))


def test_autocast_casts_the_operands_and_keeps_the_parameters(device):
    x, weight, _, dy = operands(device, torch.bfloat16, 24, 32, 48)
    layer = layer_with(weight.float(), None)
    y, dx, dweight = passes(layer, x.float(), dy, torch.autocast(device, torch.bfloat16)(layer))
    assert (y.dtype, dx.dtype, dweight.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert_same_products([y, dx.bfloat16(), dweight.bfloat16()], products(TENSORWISE, x, weight, None, dy))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "delayed"])
def test_it_starts_as_torchs_and_shares_its_checkpoints(recipe):
    torch.manual_seed(1)
    stock = torch.nn.Linear(8, 16)
    torch.manual_seed(1)
    layer = Float8Linear(8, 16, recipe=recipe)
    state = layer.state_dict()
    assert list(state) == ["weight", "bias", "amax_history"][: 2 + (recipe == "delayed")]
    torch.testing.assert_close(dict(layer.named_parameters()), stock.state_dict(), rtol=0, atol=0)
    layer.load_state_dict(stock.state_dict())
    layer.load_state_dict(Float8Linear(8, 16, recipe="delayed", amax_history_len=3).state_dict())
    assert isinstance(layer, torch.nn.Linear)
    assert layer.format == ("e4m3" if recipe in ("rowwise", "blockwise") else "hybrid")


def test_delayed_scaling_uses_the_last_steps_amax(device):
    layer, x, _ = trained(device)
    limit = x.abs().max()
    with torch.no_grad():
        saturated = layer(4 * x)
        assert snr(saturated, layer.eval()((4 * x).clamp(-limit, limit))) > 40
        assert snr(saturated, layer(4 * x)) < 20


@pytest.mark.parametrize(
    ("options", "saturates"),
    [
        ({}, False),
        ({"amax_compute_algo": "most_recent"}, True),
        ({"amax_history_len": 1}, True),
        ({"amax_history_len": 1, "margin": 3}, False),
    ],
    ids=str,
)
def test_the_options_of_delayed_scaling(device, options, saturates):
    layer, x, dy = trained(device, **options)
    passes(layer, x / 8, dy)
    torch.optim.SGD(layer.parameters()).step()
    assert (snr(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias)) < 20) == saturates


def test_a_resumed_layer_goes_on_alike(device):
    layer, x, dy = trained(device)
    state = copy.deepcopy(layer.state_dict())
    loaded = Float8Linear(32, 48, recipe="delayed", device=device).bfloat16()
    loaded.load_state_dict(state)
    assigned = Float8Linear(32, 48, recipe="delayed", device="meta")
    assigned.load_state_dict(copy.deepcopy(state), assign=True)
    others = [loaded, assigned, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    layer.load_state_dict(layer.state_dict())
    torch.testing.assert_close(layer.amax_history, state["amax_history"], rtol=0, atol=0)
    expected = passes(layer, 4 * x, dy)
    for other in others:
        torch.testing.assert_close(passes(other, 4 * x, dy), expected, rtol=0, atol=0)
    layer.load_state_dict({"weight": state["weight"], "bias": state["bias"]})
    assert not layer.amax_history.any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_forward_has_its_scales(device, reentrant):
    layer, x, dy = trained(device)
    twin, x = copy.deepcopy(layer), (2 * x).requires_grad_()
    checkpoint(lambda x: layer(x).sin(), x, use_reentrant=reentrant).backward(dy)
    expected = passes(twin, x, dy, lambda x: twin(x).sin())[1:]
    torch.testing.assert_close([x.grad, layer.weight.grad, layer.bias.grad], expected, rtol=0, atol=0)


def test_few_tokens_are_not_quantised_in_eval_mode(device):
    x, weight, bias, _ = operands(device, torch.bfloat16, 8, 32, 48)
    layer, exact = (
        layer_with(weight, bias, min_eval_tokens=8),
        torch.nn.functional.linear(x[:7], weight, bias),
    )
    assert not torch.equal(layer(x[:7]), exact)
    quantised = layer(x)
    assert torch.equal(layer.eval()(x[:7]), exact)
    assert torch.equal(layer(x), quantised)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"recipe": "mxfp8"}, ValueError, "recipe is 'mxfp8'; it must be one of"),
        ({"format": "e5m2"}, ValueError, "format is 'e5m2'"),
        ({"margin": 1}, ValueError, "margin need 'delayed'"),
        ({"recipe": "delayed", "margin": 200}, ValueError, "margin is 200"),
        ({"recipe": "delayed", "margin": 0.5}, TypeError, "margin is 0.5"),
        ({"recipe": "delayed", "amax_history_len": 0}, ValueError, "amax_history_len is 0"),
        ({"recipe": "delayed", "amax_compute_algo": "mean"}, ValueError, "amax_compute_algo is 'mean'"),
        ({"min_eval_tokens": -1}, ValueError, "min_eval_tokens is -1"),
        ({"dtype": torch.float8_e4m3fn}, TypeError, "dtype is torch.float8_e4m3fn"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        Float8Linear(8, 8, **options)


def test_bad_inputs():
    layer = Float8Linear(8, 8)
    with pytest.raises(ValueError, match="to match x's last size"):
        layer(torch.ones(2, 7))
    with pytest.raises(TypeError, match="weight is"):
        layer(torch.ones(2, 8, dtype=torch.bfloat16))
    with pytest.raises(TypeError, match="input is None"):
        layer(None)
