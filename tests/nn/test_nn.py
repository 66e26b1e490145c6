"""turbofan.nn: what each module returns, and what it overwrites in each mode."""

import copy
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.norm import reference as norm_reference
from tests.support import reference
from turbofan import nn

GRAD_MODE_OFF = [torch.no_grad, torch.inference_mode]


def trained(kind, device, width=64, eps=1e-2):
    module = kind(width, eps).to(device)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module


def definition(module, x):
    gemma = isinstance(module, nn.GemmaRMSNorm)
    return norm_reference.rmsnorm(x, module.weight, module.variance_epsilon, zero_centered=gemma)


def normal(device, width=64):
    return torch.randn(5, width, device=device)


def assert_same_training(actual, expected, leaves):
    torch.testing.assert_close(actual, expected)
    grads = [torch.randn_like(t) for t in reference.as_tuple(actual)]
    torch.testing.assert_close(
        *(torch.autograd.grad(results, leaves, grads) for results in (actual, expected))
    )


def test_initial_state():
    torch.set_default_dtype(torch.bfloat16)
    try:
        layer, rms, gemma = nn.LayerNorm(4), nn.RMSNorm(4), nn.GemmaRMSNorm(hidden_size=4, eps=1e-5)
    finally:
        torch.set_default_dtype(torch.float32)
    ones = torch.ones(4, dtype=torch.bfloat16)
    expected = {
        layer: {"weight": ones.float(), "bias": torch.zeros(4)},
        rms: {"weight": ones},
        gemma: {"weight": ones * 0},
    }
    for module, state in expected.items():
        torch.testing.assert_close(dict(module.state_dict()), state)
        for parameter in module.parameters():
            torch.nn.init.normal_(parameter)
        module.reset_parameters()
        torch.testing.assert_close(dict(module.state_dict()), state)
    assert [module.variance_epsilon for module in expected] == [1e-6, 1e-6, 1e-5]


def test_layernorm(device):
    module, x = trained(nn.LayerNorm, device), normal(device).requires_grad_()
    expected = torch.nn.functional.layer_norm(x, (64,), module.weight, module.bias, 1e-2)
    assert_same_training(module(x), expected, [x, *module.parameters()])
    assert module(x.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("kind", [nn.RMSNorm, nn.GemmaRMSNorm])
def test_training_overwrites_nothing(device, kind):
    module, x, residual = (
        trained(kind, device),
        normal(device).requires_grad_(),
        normal(device).requires_grad_(),
    )
    assert_same_training(module(x), definition(module, x), [x, module.weight])
    expected = definition(module, x + residual), x + residual
    assert_same_training(module(x, residual), expected, [x, residual, module.weight])
    module.requires_grad_(False)(x.detach(), residual.detach())
    assert (x._version, residual._version) == (0, 0)


@pytest.mark.parametrize("mode", GRAD_MODE_OFF)
@pytest.mark.parametrize("kind", [nn.RMSNorm, nn.GemmaRMSNorm])
def test_serving_overwrites_nothing(device, kind, mode):
    module, x, residual = trained(kind, device), normal(device), normal(device)
    before = x.clone(), residual.clone()
    expected = module(x), module(x, residual)
    with mode():
        torch.testing.assert_close((module(x), module(x, residual)), expected, rtol=0, atol=0)
        module.forward_with_allreduce_fusion(0, (0,), x, residual)
        module.forward_with_reducescatter_fusion(0, (0,), x, residual, add_in=x)
    torch.testing.assert_close((x, residual), before, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.enable_grad, *GRAD_MODE_OFF])
@pytest.mark.parametrize("kind", [nn.RMSNorm, nn.GemmaRMSNorm])
def test_inplace(device, kind, mode):
    module, x, residual = trained(kind, device), normal(device), normal(device)
    normalised = definition(module, x).detach()
    total = normalised + residual
    for inputs in ([x], [x, residual]):
        with pytest.raises(RuntimeError, match="weight requires a gradient"):
            module(*inputs, inplace=True)
    module.requires_grad_(mode is not torch.enable_grad)
    with mode():
        assert module(x, inplace=True) is x
        torch.testing.assert_close(x, normalised)
        results = module(x, residual, inplace=True)
    assert results[0] is x
    assert results[1] is residual
    torch.testing.assert_close(results, (definition(module, total), total))


def test_no_tokens(device):
    x = torch.empty(0, 64, device=device)
    rms, gemma = trained(nn.RMSNorm, device), trained(nn.GemmaRMSNorm, device)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            results = [
                trained(nn.LayerNorm, device)(x),
                *rms(x, x),
                *gemma(x, x),
                *nn.FusedRMSNorm(rms, rms)(x, x),
            ]
        assert all(result.shape == x.shape for result in results)


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assigned(module):
    module.load_state_dict({"weight": torch.ones(4)}, assign=True)
    return module


@pytest.mark.parametrize(
    "remake",
    [
        lambda m: m,
        copy.deepcopy,
        saved_and_loaded,
        lambda m: m.to("meta").to_empty(device="cpu"),
        assigned,
    ],
    ids=["as built", "deepcopy", "pickle", "to_empty", "assign"],
)
def test_gemma_weight_loader(remake):
    module, loaded = remake(nn.GemmaRMSNorm(4)), torch.randn(4)
    module.weight.weight_loader(module.weight, loaded)
    with pytest.raises(ValueError, match=r"shape \[1\]; it must have \[4\]"):
        module.weight.weight_loader(module.weight, torch.ones(1))
    assert torch.equal(module.gemma_weight, loaded + 1)
    module.weight.data.zero_()
    assert torch.equal(module.gemma_weight, torch.ones(4))


def make_fused(device):
    q_norm, kv_norm = trained(nn.RMSNorm, device, 64, 1e-6), trained(nn.RMSNorm, device, 32, 3.0)
    projection = normal(device, 104)
    return nn.FusedRMSNorm(q_a_norm=q_norm, kv_a_norm=kv_norm), projection


def fused_definition(module, projection):
    return definition(module.q_a_norm, projection[:, :64]), definition(module.kv_a_norm, projection[:, 64:96])


def test_fused_trains(device):
    module, projection = make_fused(device)
    assert module.weight_q_a is module.q_a_norm.weight
    assert module.weight_kv_a is module.kv_a_norm.weight
    q, kv = projection.requires_grad_()[:, :64], projection[:, 64:96]
    assert_same_training(
        module(q, kv), fused_definition(module, projection), [projection, *module.parameters()]
    )
    with pytest.raises(RuntimeError, match="requires a gradient"):
        module(q, kv, output_q_a=torch.empty_like(q))
    assert projection._version == 0


@pytest.mark.parametrize("mode", GRAD_MODE_OFF)
@pytest.mark.parametrize("given", [(False, False), (True, False), (False, True), (True, True)], ids=str)
def test_fused_serves(device, mode, given):
    module, projection = make_fused(device)
    expected = fused_definition(module, projection)
    inputs = projection[:, :64], projection[:, 64:96]
    before = [t.clone() for t in inputs]
    outputs = [torch.empty_like(t) if is_given else None for t, is_given in zip(inputs, given, strict=True)]
    with mode():
        results = module(*inputs, *outputs)
    torch.testing.assert_close(results, expected)
    for result, x, original, output in zip(results, inputs, before, outputs, strict=True):
        assert result is (x if output is None else output)
        assert output is None or torch.equal(x, original)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_its_inputs(device, reentrant, compiled):
    fused, projection = make_fused(device)
    residual, grads = normal(device), [normal(device), normal(device, 32)]
    leaves = [projection.requires_grad_(), *fused.parameters()]
    q, kv = fused_definition(fused, projection)
    expected = torch.autograd.grad([definition(fused.q_a_norm, q + residual), kv], leaves, grads)

    def block(q, kv, residual):
        q, kv = fused(q, kv)
        return fused.q_a_norm(q, residual)[0], kv

    function = torch.compile(block, fullgraph=True) if compiled else block
    inputs = projection[:, :64] * 1, projection[:, 64:96] * 1, residual
    torch.autograd.backward(checkpoint(function, *inputs, use_reentrant=reentrant), grads)
    torch.testing.assert_close(tuple(t.grad for t in leaves), expected)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_graph_compiled_for_serving_refuses_a_reentrant_checkpoint():
    norms, q = torch.compile(make_fused("cpu")[0], fullgraph=True), normal("cpu").requires_grad_()
    with torch.no_grad():
        norms(normal("cpu"), normal("cpu", 32))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        checkpoint(lambda q: norms(q * 1, normal("cpu", 32)), q, use_reentrant=True)


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm, nn.GemmaRMSNorm])
def test_bad_arguments_are_named(kind):
    for changes, error, message in [
        ({"hidden_size": -1}, ValueError, "hidden_size is -1"),
        ({"hidden_size": (8,)}, TypeError, r"hidden_size is \(8,\); it must be an int"),
        ({"hidden_size": 8.0}, TypeError, "hidden_size is 8.0"),
        ({"eps": None}, TypeError, "eps is None"),
        ({"eps": True}, TypeError, "eps is True"),
        ({"eps": -1e-6}, ValueError, "eps is -1e-06"),
        ({"eps": torch.nan}, ValueError, "eps is nan"),
        ({"dtype": torch.int32}, TypeError, "dtype is torch.int32"),
        ({"dtype": "bfloat16"}, TypeError, "dtype is 'bfloat16'"),
    ]:
        with pytest.raises(error, match=message):
            kind(**{"hidden_size": 8} | changes)
    x = torch.ones(2, 8)
    for bad, error, message in [
        (None, TypeError, "x is None"),
        (x.double(), TypeError, "x is torch.float64"),
        (x.to("meta"), ValueError, "it must be on meta, like x"),
        (
            x[:, :7],
            ValueError,
            r"weight has shape \[8\]; it must have \[7\], the last dimension of the input",
        ),
    ]:
        with pytest.raises(error, match=message):
            kind(8)(bad)


def test_fused_refuses_other_norms():
    with pytest.raises(TypeError, match="kv_a_norm is a GemmaRMSNorm"):
        nn.FusedRMSNorm(nn.RMSNorm(4), nn.GemmaRMSNorm(4))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("mode", [torch.enable_grad, *GRAD_MODE_OFF])
def test_modules_compile(device, mode):
    fused, projection = make_fused(device)
    gemma, layer = trained(nn.GemmaRMSNorm, device), trained(nn.LayerNorm, device)

    def model(projection, residual):
        q, kv = fused(projection[:, :64], projection[:, 64:96])
        y, total = gemma(layer(q), residual, inplace=mode is not torch.enable_grad)
        return *fused.q_a_norm(y, total), kv

    eager_inputs = [projection, normal(device)]
    compiled_inputs = [t.clone() for t in eager_inputs]
    with mode():
        torch.testing.assert_close(
            torch.compile(model, fullgraph=True)(*compiled_inputs), model(*eager_inputs)
        )
    torch.testing.assert_close(compiled_inputs, eager_inputs)
