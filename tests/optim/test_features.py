"""AdamW among torch's tools: state dicts, schedulers, GradScaler, graphs and the compiler. Its refusals."""

import copy
import io

import pytest
import torch

from tests.optim.reference import Reference, assert_near, draw_gradients, parameters
from turbofan.optim import AdamW

SIZES = [(3, 5), (9,)]


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), "cpu")


def train(optimizer, steps):
    torch.manual_seed(steps)
    params = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        draw_gradients(params)
        optimizer.step()
    return params


def assert_same(first, second):
    for ours, theirs in zip(first.param_groups[0]["params"], second.param_groups[0]["params"], strict=True):
        torch.testing.assert_close((ours, first.state[ours]), (theirs, second.state[theirs]), rtol=0, atol=0)


@pytest.mark.parametrize("moment_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_resumed_run_has_the_same_bits(device, dtype, moment_dtype):
    """The model is loaded after the optimiser, and the master weights keep their low bits all the same."""
    options = {"max_grad_norm": 1.0, "moment_dtype": moment_dtype}
    first, second = (AdamW(parameters(SIZES, dtype, device), lr=lr, **options) for lr in (0.01, 1.0))
    train(second, 1)
    saved = train(first, 3)
    second.load_state_dict(stored(first.state_dict()))
    for param, value in zip(second.param_groups[0]["params"], saved, strict=True):
        param.data.copy_(value)
    third = copy.deepcopy(first)
    for optimizer in (first, second, third):
        train(optimizer, 2)
    assert_same(first, second)
    assert_same(first, third)
    assert {state["exp_avg_sq"].dtype for state in second.state.values()} == {moment_dtype}


@pytest.mark.parametrize("kinds", [(AdamW, torch.optim.AdamW), (torch.optim.AdamW, AdamW)])
def test_state_goes_to_and_from_torch(device, kinds):
    first = kinds[0](parameters(SIZES, torch.float32, device), lr=0.1, betas=(0.8, 0.9), weight_decay=0.2)
    second = kinds[1](copy.deepcopy(train(first, 3)))
    second.load_state_dict(stored(first.state_dict()))
    for actual, expected in zip(train(second, 2), train(first, 2), strict=True):
        assert_near(actual, expected)
    assert first.state_dict()["param_groups"] == second.state_dict()["param_groups"]


def test_16_bit_state_goes_to_and_from_torch(device):
    theirs = torch.optim.AdamW(parameters(SIZES, torch.bfloat16, device), lr=0.1)
    ours = AdamW(train(theirs, 2))
    saved = stored(theirs.state_dict())
    saved["state"][1]["step"] = saved["state"][0]["step"]  # one tensor, which must not count twice
    ours.load_state_dict(saved)
    reference = Reference(ours)
    reference.theirs.load_state_dict(stored(theirs.state_dict()))
    reference.step_both()
    theirs.load_state_dict(stored(ours.state_dict()))
    train(theirs, 1)
    assert [state["step"].item() for state in theirs.state.values()] == [4, 4]


def test_a_step_saved_as_a_number_ignores_the_default_dtype(device):
    optimizer = AdamW(parameters(SIZES, torch.bfloat16, device))
    params, saved = train(optimizer, 1), stored(optimizer.state_dict())
    saved["state"][0]["step"] = 301.0
    torch.set_default_dtype(torch.bfloat16)
    try:
        optimizer.load_state_dict(saved)
    finally:
        torch.set_default_dtype(torch.float32)
    assert optimizer.state[params[0]]["step"].item() == 301


def test_a_model_may_be_cast_between_steps(device):
    model = torch.nn.Linear(3, 4, bias=False, device=device)
    reference = Reference(AdamW(model.parameters(), lr=0.1))
    for dtype in (torch.float32, torch.bfloat16):
        reference.twins[model.weight].copy_(model.to(dtype).weight.data)
        draw_gradients(model.parameters())
        reference.step_both()


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_scheduler_and_a_closure(device, as_tensor):
    params = parameters(SIZES, torch.bfloat16, device)
    optimizer = AdamW(params, lr=torch.tensor(0.1, device=device) if as_tensor else 0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=6)  # it moves beta1 too
    optimizer.load_state_dict(stored(optimizer.state_dict()))
    assert not as_tensor or optimizer.param_groups[0]["lr"].device == params[0].device
    reference = Reference(optimizer)

    def closure():
        optimizer.zero_grad()
        (loss := sum(param.square().sum() for param in params)).backward()
        reference.step()
        return loss

    for _ in range(4):
        assert optimizer.step(closure) > 0
        reference.check()
        scheduler.step()


@pytest.mark.parametrize(
    ("dtype", "scale", "unscales_first"),
    [(torch.float16, 2.0**8, False), (torch.float32, 2.0**100, False), (torch.float32, 2.0**8, True)],
)
def test_grad_scaler(device, dtype, scale, unscales_first):
    params = parameters(SIZES, dtype, device)
    reference = Reference(AdamW(params, lr=0.1, max_grad_norm=1.0))
    scaler = torch.amp.GradScaler(device, init_scale=scale)
    scaler.scale(torch.ones((), device=device))
    for overflows in (False, True, False):
        draw_gradients(params, scaler.get_scale())
        if overflows:
            params[1].grad[4] = torch.inf
        else:
            reference.step(scaler.get_scale())
        before = copy.deepcopy(reference.ours)
        if unscales_first:
            scaler.unscale_(reference.ours)
        scaler.step(reference.ours)
        scaler.update()
        assert_same(reference.ours, before) if overflows else reference.check()
    assert scaler.get_scale() == scale / 2


def test_a_backward_notices_the_step(device):
    (param,) = parameters([(3,)], torch.bfloat16, device)
    loss = param.square().sum()
    train(AdamW([param]), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_compiled_step(device, fresh_compiler):
    params = parameters(SIZES, torch.bfloat16, device)
    reference = Reference(AdamW(params, lr=0.1, max_grad_norm=1.0))
    step = torch.compile(lambda: reference.ours.step(), backend="aot_eager")
    for _ in range(3):
        draw_gradients(params)
        reference.step()
        step()
        reference.check()


@pytest.mark.gpu
def test_a_captured_step_follows_its_gradients_and_its_rate():
    params = parameters([*SIZES, (40000,)], torch.bfloat16, "cuda")
    reference = Reference(AdamW(params, lr=torch.tensor(0.1, device="cuda"), max_grad_norm=1.0))
    other, graph = AdamW(parameters([*SIZES, (7,)], torch.float32, "cuda")), torch.cuda.CUDAGraph()
    draw_gradients(params)
    reference.step_both()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="take a step first"):
            AdamW(params).step()
        with pytest.raises(ValueError, match="lr is on the CPU"):
            AdamW(params, lr=torch.tensor(0.1)).step()
        reference.ours.step()
    for _ in range(3):
        train(other, 2)  # would take the graph's pinned memory, if that were free
        reference.ours.param_groups[0]["lr"].mul_(0.5)
        for param in params:
            param.grad.normal_()
        reference.step()
        graph.replay()
        reference.check()


@pytest.mark.gpu
def test_parameters_on_two_devices():
    params = [p for device in ("cpu", "cuda", "cpu") for p in parameters(SIZES, torch.bfloat16, device)]
    draw_gradients(params)
    Reference(AdamW(params, lr=0.1, max_grad_norm=1.0)).step_both()


def test_the_meta_device_and_no_gradients():
    params = parameters(SIZES, torch.bfloat16, "meta")
    optimizer = AdamW(params, max_grad_norm=1.0)
    optimizer.step()
    assert not optimizer.state
    train(optimizer, 1)
    assert optimizer.state[params[0]]["master_param"].is_meta


@pytest.mark.parametrize("name", ["amsgrad", "maximize", "differentiable"])
def test_options_that_it_lacks(name):
    params = parameters(SIZES, torch.float32, "cpu")
    optimizer = AdamW(params, fused=True)
    before = optimizer.state_dict()
    for attempt in (
        lambda: AdamW(params, **{name: True}),
        lambda: optimizer.add_param_group({"params": torch.ones(2), name: True}),
        lambda: optimizer.load_state_dict(torch.optim.AdamW(params, **{name: True}).state_dict()),
    ):
        with pytest.raises(NotImplementedError, match=name):
            attempt()
    assert optimizer.state_dict() == before
    optimizer.param_groups[0][name] = True
    with pytest.raises(NotImplementedError, match=name):
        train(optimizer, 1)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda p: AdamW([p], max_grad_norm=0), ValueError, "max_grad_norm is 0"),
        (lambda p: AdamW([p], max_grad_norm=torch.nan), ValueError, "max_grad_norm is nan"),
        (lambda p: AdamW([p], max_grad_norm=True), TypeError, "max_grad_norm"),
        (lambda p: AdamW([{"params": p, "max_grad_norm": 1.0}]), ValueError, "for all groups"),
        (lambda p: AdamW([p], betas=(torch.tensor(0.9), torch.tensor(0.9))), TypeError, "beta"),
        (lambda p: AdamW([p], moment_dtype=torch.float16), TypeError, "moment_dtype is torch.float16"),
        (lambda p: AdamW([{"params": p, "moment_dtype": torch.bfloat16}]), ValueError, "for all groups"),
        (lambda p: AdamW([p, p]), ValueError, "twice"),
    ],
)
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_bad_arguments(make, error, words):
    with pytest.raises(error, match=words):
        make(torch.ones(2))


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda group, p, state: group.update(lr=-1.0), ValueError, "lr is -1"),
        (lambda group, p, state: group.update(lr=torch.ones(2).to(p)), ValueError, "lr has shape"),
        (lambda group, p, state: group.update(betas=(0.9, 1.0)), ValueError, "betas are"),
        (lambda group, p, state: group.update(betas=(0.9,)), ValueError, "betas"),
        (lambda group, p, state: group.update(eps=torch.nan), ValueError, "eps is nan"),
        (lambda group, p, state: state.update(exp_avg=p.data[1:]), ValueError, "exp_avg has shape"),
        (lambda group, p, state: state.update(exp_avg_sq=p.half()), TypeError, "exp_avg_sq is torch.float16"),
        (lambda group, p, state: setattr(p, "data", p.double()), TypeError, "parameter is torch.float64"),
        (lambda group, p, state: setattr(p, "data", p[:1].expand(9)), ValueError, "expanded"),
        (lambda group, p, state: setattr(p, "grad", p.grad.to_sparse()), NotImplementedError, "Sparse"),
    ],
)
def test_a_refused_step_writes_nothing(device, spoil, error, words):
    good, bad = params = parameters(SIZES, torch.float32, device)
    optimizer = AdamW([{"params": [param]} for param in params], max_grad_norm=1.0)
    draw_gradients(params)
    optimizer.step()
    before = copy.deepcopy(optimizer)
    spoil(optimizer.param_groups[1], bad, optimizer.state[bad])
    with pytest.raises(error, match=words):
        optimizer.step()
    assert_same(optimizer, before)
    assert optimizer.state[good]["step"] == 1
