"""AdamW's kernels: every element against torch's in float64."""

import pytest
import torch

from tests.optim.reference import Reference, assert_near, draw_gradients, parameters
from turbofan.ops._optim import Scaling, scale_in_place, squares_and_zeros
from turbofan.optim import AdamW

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
CHUNK = 16384
SIZES = [(0,), (), (3,), (0, 5), (7, 9), (1027,), (CHUNK,), (CHUNK + 1,), (3, CHUNK - 5), (0,)]


@pytest.mark.parametrize("max_grad_norm", [None, 0.5, 1e6])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sizes(device, dtype, max_grad_norm):
    params = parameters(SIZES + [(4099, 4097)] * (device == "cuda"), dtype, device)
    reference = Reference(AdamW(params, lr=0.1, eps=1e-4, weight_decay=0.3, max_grad_norm=max_grad_norm))
    for _ in range(3):
        draw_gradients(params)
        before = [p.grad.clone() for p in params]
        reference.step_both()
        torch.testing.assert_close([p.grad for p in params], before, rtol=0, atol=0)


def test_groups_dtypes_and_gradients_that_come_and_go(device):
    settings = [
        {"lr": 0.05, "betas": (0.0, 0.0), "eps": 1e-2},
        {"lr": torch.tensor(0.25, device=device), "weight_decay": 0.0},
        {"lr": torch.tensor([0.125], dtype=torch.float64), "betas": (0.5, 0.99999)},
        {"weight_decay": 0.5, "decoupled_weight_decay": False, "eps": 1e-2},
    ]
    groups = [{"params": [parameters([(5, 7)], t, device)[0] for t in DTYPES]} | one for one in settings]
    params = [param for group in groups for param in group["params"]]
    reference = Reference(AdamW([*groups, {"params": []}], lr=0.1, max_grad_norm=2.0))
    for step in range(1, 5):
        draw_gradients(params)
        for param in params[:: step + 1]:
            param.grad = None
        reference.step_both()
    assert {state["step"].item() for state in reference.ours.state.values() if state} == {2, 3, 4}


def test_a_beta_of_0_forgets_a_large_gradient(device):
    params = parameters([(5,)], torch.float32, device)
    reference = Reference(AdamW(params, lr=0.1, betas=(0.0, 0.0)))
    for scale in (1e4, 1e-4):
        draw_gradients(params, scale)
        reference.step_both()


def test_many_tensors(device):
    count = 5000 if device == "cuda" else 70
    params = parameters([(size % 11 * 3,) for size in range(count)], torch.bfloat16, device)
    draw_gradients(params)
    Reference(AdamW(params, lr=0.1, max_grad_norm=1.0)).step_both()


@pytest.mark.parametrize("gradient_offset", [0, 1, 4])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_views_of_flat_buffers(device, dtype, gradient_offset):
    """With gaps between them, which keep their bits."""
    sizes = [5, 1, 2, 1, CHUNK + 1030, 1, 8, 2, 2051, 3]
    flat, gradients = (torch.randn(sum(sizes) + n).to(device, dtype) for n in (0, gradient_offset))
    before, pieces = flat.clone(), flat.split(sizes)
    params = [torch.nn.Parameter(piece) for piece in pieces[::2]]
    for param, gradient in zip(params, gradients[gradient_offset:].split(sizes)[::2], strict=True):
        param.grad = gradient
    Reference(AdamW(params, lr=0.1, max_grad_norm=1.0)).step_both()
    torch.testing.assert_close(pieces[1::2], before.split(sizes)[1::2], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_layouts(device, dtype):
    layouts = [torch.clone, lambda t: t.mT.contiguous().mT, lambda t: torch.stack([t, t], -1)[..., 0]]
    params = [torch.nn.Parameter(lay(torch.randn(4, 6).to(device, dtype))) for lay in layouts]
    reference = Reference(AdamW(params, lr=0.1, max_grad_norm=1.0))
    for lay in [*layouts, lambda t: t[0].expand(4, 6)]:
        for param in params:
            param.grad = lay(torch.randn(4, 6).to(param))
        reference.step_both()
        params[0].data = layouts[1](params[0].data)  # its state keeps the earlier order


@pytest.mark.parametrize(
    ("dtype", "gradient_dtype"),
    [(torch.bfloat16, torch.float32), (torch.float16, torch.float32), (torch.float32, torch.float16)],
)
def test_gradients_of_another_dtype(device, dtype, gradient_dtype):
    (param,) = parameters([(1031,)], dtype, device)
    param.grad_dtype = gradient_dtype
    param.grad = torch.randn(1031).to(device, gradient_dtype)
    Reference(AdamW([param], lr=0.1, max_grad_norm=1.0)).step_both()


def test_small_steps_add_up_in_the_master_weight(device):
    param = torch.nn.Parameter(torch.ones(9, dtype=torch.bfloat16, device=device))
    param.grad = torch.ones_like(param)
    optimizer = AdamW([param], lr=1e-3, weight_decay=0.0)
    for _ in range(8):
        optimizer.step()
    assert param.tolist() == [1 - 2**-7] * 9


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_an_edit_replaces_the_master_weight(device, dtype):
    """Through `.data`, which leaves no trace, and only where it was made."""
    (param,) = parameters([(1031,)], dtype, device)
    reference = Reference(AdamW([param], lr=0.01))
    for edited in (slice(0), slice(3, 700, 2), slice(1029, None)):
        param.data[edited] = reference.twins[param][edited] = 7.0
        draw_gradients([param])
        reference.step_both()


def test_what_is_not_finite_behaves_as_in_torch(device):
    mask = torch.nn.Parameter(torch.tensor([-torch.inf, 1.0], device=device))
    mask.grad = torch.zeros_like(mask)
    AdamW([mask], weight_decay=0.0, max_grad_norm=1.0).step()
    assert mask.tolist() == [-torch.inf, 1.0]
    mask.grad[0] = torch.nan
    AdamW([mask], max_grad_norm=1.0).step()
    assert mask.isnan().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_scan(device, dtype):
    sizes = [1, 6, CHUNK + 11, 0, 3, 300] + [8200 * CHUNK] * (device == "cuda")
    grads = torch.randn(sum(sizes), device=device).relu().to(dtype).split(sizes)
    scale, norm = torch.tensor(4.0, device=device), torch.tensor(2.0**10, device=device)
    scaling = Scaling([scale], [None, *[norm] * (len(sizes) - 1)], [2.0**9])
    expected = [grad.double() / (8 if i else 4) for i, grad in enumerate(grads)]
    squares, zeros = squares_and_zeros(grads, scaling, device)
    assert_near(squares, sum(g.dot(g) for g in expected))
    assert zeros == sum(len(g) - g.count_nonzero() for g in expected)
    assert squares_and_zeros(grads, scaling, device) == (squares, zeros)
    scale_in_place(grads, scaling)
    assert all(torch.equal(grad, g.to(dtype)) for grad, g in zip(grads, expected, strict=True))


@pytest.mark.gpu
@pytest.mark.huge
def test_a_tensor_of_more_than_2_to_the_31_elements():
    param = torch.nn.Parameter(torch.ones(2**31 + CHUNK + 3, dtype=torch.bfloat16, device="cuda"))
    param.grad = torch.zeros_like(param)
    param.grad[-4:] = 2.0
    optimizer = AdamW([param], lr=0.5, weight_decay=0.0, max_grad_norm=1.0)
    optimizer.step()
    assert optimizer.grad_norm == 4
    assert param[-4:].tolist() == [0.5] * 4
    assert (param[:-4] == 1).all()


@pytest.mark.gpu
def test_launches_do_not_grow_with_the_tensors_and_nothing_waits():
    def launches(count):
        params = [p for dtype in DTYPES for p in parameters([(5,)] * count, dtype, "cuda")]
        draw_gradients(params)
        optimizer = AdamW([{"params": [param]} for param in params], max_grad_norm=1.0)
        optimizer.step()
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            torch.cuda.set_sync_debug_mode("error")
            try:
                optimizer.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
        return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())

    assert 0 < launches(1) == launches(400) < 10
