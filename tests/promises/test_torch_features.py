"""What the table of operators leaves out under torch's machinery: helpers, `out=` forms and chains."""

import pytest
import torch

import turbofan
from tests.support import reference

OPS = torch.ops.turbofan


def rows_and_weight(device, length):
    x, other, weight = (
        torch.randn(shape, device=device).bfloat16() for shape in [(length, 2, 64), (2, length, 64), (64,)]
    )
    return [x.transpose(0, 1), other, weight]


@pytest.mark.compiled
def test_opcheck_of_helper_operators(device):
    x, other, weight = rows_and_weight(device, 19)
    trained = [t.detach().requires_grad_() for t in (x, weight, other.float())]
    calls = [
        (OPS._norm_fwd, (*trained, None, 1e-6, False, "rms", None)),
        (OPS._norm_bwd, (x, None, other, weight, 1e-6, False, True, [True, True, False], torch.float32)),
        (OPS._dual_rmsnorm_bwd, (x, other, other, weight, x, weight, 1e-6, 1e-5, [True, False, True, True])),
        (OPS._softmax_bwd, (x, other, 0.5, [True, True], torch.float32)),
        (OPS._causal_softmax_of_slice, (x, 3, 0.5)),
        (OPS._amaxes_in_force, (x[0], x[1], torch.rand(3, 5, device=device), None, False, 1)),
        (OPS._rmsnorm_out, (x, weight, other, 1e-6, False, None)),
        (OPS._dual_rmsnorm_out, (x, weight, x, weight, other, other.clone(), 1e-6, None, None)),
    ]
    for helper, arguments in calls:
        assert set(torch.library.opcheck(helper.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.usefixtures("fresh_compiler")
def test_a_block_compiles_under_autocast(device):
    def block(x, weight, projection, bias):
        y, total = turbofan.add_rmsnorm(x, x.cos(), weight)
        q, k, v = (y @ projection).float().unflatten(2, (3, 2, 64)).transpose(0, 1).unbind(2)
        out = turbofan.flash_attn_func(q, k, v, causal=True).transpose(0, 1).view(x.shape)
        return turbofan.scaled_softmax(turbofan.layernorm(out + total, weight), 0.2, mask=x < 1, bias=bias)

    inputs = [torch.randn(shape, device=device) for shape in [(70, 3, 128), (128,), (128, 384), (128,)]]
    inputs[2] /= 12
    grads = [torch.randn_like(inputs[0])]
    results = []
    for function in (block, torch.compile(block, fullgraph=True, dynamic=True)):
        results.append(
            reference.results_and_gradients(torch.autocast(device, torch.bfloat16)(function), inputs, grads)
        )
    for eager, compiled in zip(*results, strict=True):
        assert (compiled - eager).norm() < 2e-2 * eager.norm()


@pytest.mark.usefixtures("fresh_compiler")
def test_out_forms_compile(device):
    def function(x, other, weight):
        turbofan.rmsnorm(x, weight, out=x)
        turbofan.gemma_rmsnorm(x + 1, weight, out=other)
        return turbofan.dual_rmsnorm(x, weight, other, weight, out2=other)[0]

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    expected = rows_and_weight(device, 128)
    actual = [t.clone() for t in expected]
    torch.testing.assert_close([compiled(*actual), *actual], [function(*expected), *expected])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 128), (3000, 128), (1, 4096), (64, 4096), (3000, 4096)], ids=str)
def test_dependent_launches_wait_for_each_other(shape):
    """Each kernel of the chain reads what the last one wrote, and overwrites what that one read."""
    start = [torch.randn(size, device="cuda").bfloat16() for size in (shape, shape, shape[1:])]
    results = []
    for enable_pdl in (False, True):
        x, residual, weight = (t.clone() for t in start)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(50):
                turbofan.fused_add_rmsnorm(x, residual, weight, enable_pdl=enable_pdl)
                turbofan.rmsnorm(residual, x[0], out=residual, enable_pdl=enable_pdl)
                turbofan.gemma_rmsnorm(residual[-1], weight, out=weight, enable_pdl=enable_pdl)
                turbofan.rmsnorm(weight, torch.ones_like(weight), out=weight, enable_pdl=enable_pdl)
        graph.replay()
        results.append((x, residual, weight))
    assert all(map(torch.equal, *results))
