"""The differentiable permutations that expert parallelism uses."""

import pytest
import torch

from tests.permute import reference
from tests.support.reference import assert_matches
from turbofan.ops._permute import experts_of_rows, permute, routes_of_map, unpermute

COUNT = 5


def there_and_back(x, weights, scales, experts, rows=None, weighted=True):
    permuted, row_weights, _, order = permute(x, experts, weights, COUNT, rows)
    return permuted, row_weights, unpermute(permuted * scales, order, row_weights if weighted else None)


def definition(x, weights, scales, experts, rows=None, weighted=True):
    _, tokens, places, row_weights = reference.sort_routes(experts, weights, COUNT)
    permuted = reference.rows_at(x, tokens[:rows])
    y = reference.combine(permuted * scales, places, weights if weighted else None)
    return permuted, row_weights[:rows], y


def draw(make, tokens, top_k, rows=None):
    """The inputs, the experts, and a gradient for each result."""
    rows = tokens * top_k if rows is None else rows
    inputs = [make.normal(tokens, 24), make.normal(tokens, top_k), make.normal(rows, 24)]
    experts = torch.randint(-1, COUNT + 1, (tokens, top_k), device=make.device)
    return inputs, experts, [make.normal(rows, 24), make.normal(rows), make.normal(tokens, 24)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("tokens", "top_k", "rows"), [(0, 2, None), (19, 1, None), (19, 3, None), (19, 3, 30)]
)
def test_results_and_gradients(make, tokens, top_k, rows, weighted):
    inputs, experts, grads = draw(make, tokens, top_k, rows)
    for used in (grads, [None, grads[1], None], [None, None, grads[2]]):
        assert_matches(
            lambda *t: there_and_back(t[0], t[1], t[2], experts, rows, weighted),
            lambda *t: definition(t[0], t[1], t[2], experts, rows, weighted),
            inputs,
            used,
            [0, 0, 0, 0, 24**0.5, 0],
        )


def test_compiled_with_dynamic_sizes(make, fresh_compiler):
    def layer(x, probs, routing_map, rows):
        weights, experts = routes_of_map(routing_map, probs, 2)
        permuted, row_weights, counts, order = permute(x, experts, weights, COUNT, rows)
        return unpermute(permuted * experts_of_rows(counts[None], rows), order, row_weights)

    backend = "aot_eager" if make.device == "cpu" else "inductor"
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    for tokens, stance in ((19, "default"), (11, "fail_on_recompile")):
        inputs = [make.normal(tokens, cols).requires_grad_() for cols in (24, COUNT)]
        routing_map = inputs[1].argsort(1) < 2
        routing_map[0] = False
        with torch.compiler.set_stance(stance):
            results = [f(*inputs, routing_map, 2 * tokens - 2) for f in (compiled, layer)]
        torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), inputs)] for y in results))


def test_a_dropped_slot_is_no_index(device):
    x = torch.tensor([[1.0], [2.0], [3.0]], device=device, requires_grad=True)
    experts = torch.tensor([[0, -1], [-1, 1], [-1, -1]], device=device)
    permuted, weights, counts, order = permute(x, experts, torch.ones(3, 2, device=device), 2, rows=2)
    y = unpermute(permuted, order, weights)
    y.sum().backward()
    assert [t.flatten().tolist() for t in (permuted, counts, y, x.grad)] == [
        [1, 2],
        [1, 1],
        [1, 2, 0],
        [1, 1, 0],
    ]


@pytest.mark.gpu
@pytest.mark.huge
def test_offsets_past_32_bits():
    x = torch.randn(37450, 7168, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    experts = torch.rand(len(x), 64, device="cuda").topk(8).indices
    weights = torch.full(experts.shape, 1 / 8, device="cuda", requires_grad=True)
    permuted, row_weights, _, order = permute(x, experts, weights, 64)
    y = unpermute(permuted, order, row_weights)
    assert torch.equal(y, x)
    y.backward(x.detach())
    assert torch.equal(x.grad, x)
    torch.testing.assert_close(weights.grad, x.float().square().sum(1, True).expand(-1, 8), rtol=1e-5, atol=0)
    offsets = torch.tensor([0, len(permuted) - 1, len(permuted)], device="cuda", dtype=torch.int32)
    sums = torch.ops.turbofan._group_sums(permuted.detach(), offsets, None, None, 6)
    assert torch.equal(sums[1], permuted[-1].float())
    torch.testing.assert_close(sums.sum(0), 8 * x.float().sum(0), rtol=0, atol=0.1)


def test_routes_of_a_map(device):
    marks = [[0, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 0], [1, 0, 0, 1]]
    routing_map = torch.tensor(marks, device=device, dtype=torch.bool)
    probs = torch.arange(16.0, device=device).view(4, 4).requires_grad_()
    weights, experts = routes_of_map(routing_map, probs, 2)
    assert experts.dtype == torch.int32
    assert experts.tolist() == [[1, 3], [2, 4], [4, 4], [0, 3]]
    assert weights.tolist() == [[1, 3], [6, 0], [0, 0], [12, 15]]
    assert torch.autograd.grad(weights.sum(), probs)[0].tolist() == marks


def test_experts_of_received_rows(device):
    counts = torch.tensor([[2, 0, 1], [0, 0, 0], [1, 3, 0]], device=device)
    assert experts_of_rows(counts, 7).tolist() == [[0], [0], [2], [0], [1], [1], [1]]
    assert experts_of_rows(counts * 0, 0).shape == (0, 1)


def test_refusals():
    x, experts = torch.ones(3, 4, requires_grad=True), torch.zeros(3, 2, dtype=torch.int32)
    with pytest.raises(ValueError, match="a row for each row of experts"):
        permute(x[:2], experts, None, 1)
    with pytest.raises(ValueError, match="rows is 7; it must be from 0 to the number of routes, 6"):
        permute(x, experts, None, 1, rows=7)
    permuted, _, _, order = permute(x, experts, None, 1)
    with pytest.raises(ValueError, match="one for each permuted row"):
        unpermute(permuted[1:], order)
    (dx,) = torch.autograd.grad(permuted.square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="derivative for turbofan::_combine is not implemented"):
        dx.sum().backward()
