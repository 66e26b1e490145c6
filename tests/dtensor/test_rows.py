"""The norms and softmax on DTensors, on a 2 x 2 mesh. checks.py explains codes such as "01"."""

from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_module
from torch.distributed.tensor.debug import CommDebugMode

import turbofan
from tests.dtensor.checks import assert_same, compare, mesh_of, placements, randn, spread

# Each with its arguments that are shaped like x, and its vectors.
NORMS = {
    "rmsnorm": ("x", "weight"),
    "gemma_rmsnorm": ("x", "weight"),
    "add_rmsnorm": ("x residual", "weight"),
    "gemma_add_rmsnorm": ("x residual", "weight"),
    "layernorm": ("x", "weight bias"),
    "add_layernorm": ("x residual", "weight bias"),
    "dual_rmsnorm": ("x1 x2", "weight1 weight2"),
}
SHAPE = (4, 5, 1, 24)  # even, uneven, and one that leaves ranks with nothing

# x's placements, the result's, the weight gradient's, and the number of collectives.
PLACEMENTS = [
    ("01", "01", "PP", 0),
    ("R1", "R1", "RP", 0),
    ("11", "11", "PP", 0),
    ("20", "20", "PP", 0),
    ("RR", "RR", "RR", 0),
    ("03", "0R", "PR", None),
    ("P1", "R1", "RP", None),
    ("S0", "R0", "RP", None),
]


def norm(device, name, code, result, gradient, collectives):
    like_x, vectors = (names.split() for names in NORMS[name])
    inputs = {name: (randn(device, *SHAPE), code) for name in like_x}
    inputs |= {name: (randn(device, 24).float(), "RR") for name in vectors}
    function, mesh = getattr(turbofan, name), mesh_of(device)
    codes = {"results": " ".join([result] * len(like_x)), "gradients": dict.fromkeys(vectors, gradient)}
    compare(function, inputs, mesh, collectives=collectives, **codes)
    with torch.inference_mode():
        actual = function(**{name: spread(t, code, mesh) for name, (t, code) in inputs.items()})
        expected = function(**{name: t for name, (t, _) in inputs.items()})
    assert_same("in inference mode", *(y[0] if len(like_x) > 1 else y for y in (actual, expected)))


@pytest.mark.parametrize(("code", "result", "gradient", "collectives"), PLACEMENTS)
@pytest.mark.parametrize("name", NORMS)
def test_norms(ranks, device, name, code, result, gradient, collectives):
    ranks(4, device).run(norm, device, name, code, result, gradient, collectives)


def norms_without_weights(device):
    def norms(x, bias):
        y = turbofan.layernorm(turbofan.rmsnorm(x, None), None, bias)
        return turbofan.dual_rmsnorm(x, None, y, None)

    inputs = {"x": (randn(device, *SHAPE), "01"), "bias": (randn(device, 24).float(), "RR")}
    compare(norms, inputs, mesh_of(device), collectives=0, results="01 01", gradients={"bias": "PP"})


def test_norms_without_weights(ranks, device):
    ranks(4, device).run(norms_without_weights, device)


def operands_that_differ(device):
    mesh, x, weight = mesh_of(device), randn(device, 4, 5, 24), randn(device, 24).float()
    inputs = {"x": (x, "0P"), "residual": (randn(device, 4, 5, 24), "01"), "weight": (weight, "0R")}
    compare(turbofan.add_rmsnorm, inputs, mesh, results="01 01", collectives=None)

    inputs = {"x1": (x, "01"), "weight1": (weight, "RR")}
    inputs |= {"x2": (randn(device, 7, 8), "R0"), "weight2": (randn(device, 8).float(), "RR")}
    compare(turbofan.dual_rmsnorm, inputs, mesh, results="01 R0", gradients={"weight2": "RP"})

    # The sum's gradient arrives replicated and expanded, and the other norm gets none.
    compare(
        lambda x, weight: turbofan.dual_rmsnorm(x, weight, x, weight)[1].float().sum(0),
        {"x": (x, "R1"), "weight": (weight, "RR")},
        mesh,
    )


def test_operands_with_different_placements(ranks):
    ranks(4).run(operands_that_differ, "cpu")


def written(form, x, residual, weight):
    if form == "out":
        assert turbofan.rmsnorm(x, weight, out=residual) is residual
    elif form == "dual":
        return turbofan.dual_rmsnorm(x, weight, residual, weight, out1=x)
    else:
        getattr(turbofan, form)(x, residual, weight)
    return x, residual


def in_place(device, form, compiled):
    torch.compiler.reset()
    mesh = mesh_of(device)
    wholes = randn(device, 3, 5, 24), randn(device, 3, 5, 24), randn(device, 24)
    x, residual, weight = map(partial(spread, mesh=mesh), wholes, ("01", "01", "RR"))
    if compiled:
        actual = torch.compile(written, backend="aot_eager", fullgraph=True)(form, x, residual, weight)
    else:
        versions = x._version + residual._version
        with CommDebugMode() as traffic:
            actual = written(form, x, residual, weight)
        assert traffic.get_total_counts() == 0
        assert x._version + residual._version > versions
    expected = written(form, *wholes)
    for result, whole in zip((*actual, x, residual), (*expected, *wholes[:2]), strict=True):
        assert result.placements == placements("01")
        assert_same(form, result, whole)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("form", ["out", "dual", "fused_add_rmsnorm", "gemma_fused_add_rmsnorm"])
def test_forms_that_write_in_place(ranks, device, form, compiled):
    ranks(4, device).run(in_place, device, form, compiled)


def targets(device):
    mesh, x, weight = mesh_of(device), randn(device, 4, 6, 24), randn(device, 24)
    sharded, gain = partial(spread, x, mesh=mesh), spread(weight, "RR", mesh)
    for source, target in (("0P", "01"), ("02", "0R"), ("10", "01")):
        out = turbofan.rmsnorm(sharded(source), gain, out=sharded(target))
        assert out.placements == placements(target)
        assert_same("out", out, turbofan.rmsnorm(x, weight))
    for code in ("02", "0P"):
        with pytest.raises(ValueError, match=r"out has the placements .* written in place"):
            turbofan.rmsnorm(sharded("0R"), gain, out=sharded(code))
    untouched = sharded("01")
    with pytest.raises(ValueError, match="residual has the placements"):
        turbofan.fused_add_rmsnorm(untouched, sharded("0R"), gain)
    assert_same("x", untouched, x)
    with pytest.raises(TypeError, match="out is a plain tensor"):
        turbofan.rmsnorm(sharded("01"), gain, out=x)
    with pytest.raises(TypeError, match="x is a plain tensor; it must be a DTensor, like weight"):
        turbofan.rmsnorm(x, gain)
    with pytest.raises(RuntimeError, match="x requires a gradient"):
        turbofan.rmsnorm(sharded("01").requires_grad_(), gain, out=sharded("01"))

    # A replicated target stays so, and a second result that is not given is placed like its input.
    y1, y2 = turbofan.dual_rmsnorm(sharded("01"), gain, sharded("10"), gain, out1=sharded("RR"))
    assert (y1.placements, y2.placements) == (placements("RR"), placements("10"))
    for y in (y1, y2):
        assert_same("y", y, turbofan.rmsnorm(x, weight))


def test_targets_never_move(ranks):
    ranks(4).run(targets, "cpu")


def serving_module(device):
    torch.compiler.reset()
    mesh, wholes = mesh_of(device), (randn(device, 4, 5, 24), randn(device, 4, 5, 24))
    module = turbofan.nn.RMSNorm(24, device=device)
    expected = turbofan.add_rmsnorm(*wholes, module.weight.detach())
    distribute_module(module, mesh)
    for function in (module, torch.compile(module, backend="aot_eager", fullgraph=True)):
        x, residual = (spread(t, "01", mesh) for t in wholes)
        with torch.no_grad():
            function(x, residual, inplace=True)
        assert_same("x", x, expected[0])
        assert_same("residual", residual, expected[1])
    fused = turbofan.nn.FusedRMSNorm(module, module)
    for function in (fused, torch.compile(fused, backend="aot_eager", fullgraph=True)):
        inputs = [spread(t, "01", mesh) for t in wholes]
        with torch.no_grad():
            function(*inputs)
        for written, whole in zip(inputs, wholes, strict=True):
            assert_same("input", written, turbofan.rmsnorm(whole, torch.ones_like(whole[0, 0])))


def test_a_module_overwrites_its_inputs_when_serving(ranks, device):
    ranks(4, device).run(serving_module, device)


def softmax(device, code, causal, bias_shape, bias_code, result, collectives):
    inputs = {"x": (randn(device, 4, 3, 7, 5), code), "bias": (randn(device, *bias_shape).float(), bias_code)}
    function = partial(turbofan.scaled_softmax, scale=0.7, causal=causal)
    compare(function, inputs, mesh_of(device), results=result, collectives=collectives)
    inputs["mask"] = torch.rand(4, 1, 7, 5).to(device) < 0.8, None
    compare(function, inputs, mesh_of(device), results=result, collectives=collectives)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("code", "bias_shape", "bias_code", "result", "collectives"),
    [
        ("01", (4, 3, 7, 5), "01", "01", 0),
        ("01", (1, 3, 1, 5), "R1", "01", 0),
        ("02", (7, 5), "RR", "02", 0),
        ("22", (5,), "RR", "22", 0),
        ("03", (3, 7, 5), "RR", "0R", None),
        ("P1", (4, 3, 7, 5), "RP", "R1", None),
    ],
)
def test_softmax(ranks, device, code, causal, bias_shape, bias_code, result, collectives):
    ranks(4, device).run(softmax, device, code, causal, bias_shape, bias_code, result, collectives)


def softmax_of_unusual_shards():
    mesh = DeviceMesh("cpu", [0, 1, 2, 3])
    shard = torch.ones(10, 12).tensor_split(4)[mesh.get_rank()]
    x = DTensor.from_local(shard, mesh, [Shard(0)], shape=(10, 12), stride=(12, 1))
    try:
        turbofan.scaled_softmax(x, causal=True)
    except ValueError as error:
        return str(error)


def test_causal_softmax_refuses_shards_that_are_not_chunks(ranks):
    refusals = [f"x has 2 of its 10 rows here; its placements mean {rows}" for rows in (3, 1)]
    assert ranks(4).run(softmax_of_unusual_shards) == [None, None, *refusals]


def outside_the_mesh(device):
    mesh, x, weight = DeviceMesh(device, [1, 2]), randn(device, 5, 24), randn(device, 24)
    y = turbofan.rmsnorm(spread(x, "0", mesh), spread(weight, "R", mesh))
    assert y.shape == x.shape
    if mesh.get_coordinate() is not None:
        assert_same("y", y, turbofan.rmsnorm(x, weight))
    return y.to_local().numel()


def test_ranks_outside_the_mesh_hold_nothing(ranks):
    assert ranks(4).run(outside_the_mesh, "cpu") == [0, 3 * 24, 2 * 24, 0]


def chain(x, residual, weight, bias):
    y, total = turbofan.add_rmsnorm(x, residual, weight)
    y, total = turbofan.dual_rmsnorm(turbofan.layernorm(y, weight, bias), weight, total, weight)
    return turbofan.scaled_softmax(y, bias=bias, causal=True), total


def compiled(device, dynamic):
    torch.compiler.reset()
    function = torch.compile(chain, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for rows in (6, 10) if dynamic else (5,):
        inputs = {name: (randn(device, 4, rows, 24), "01") for name in ("x", "residual")}
        inputs |= {name: (randn(device, 24).float(), "RR") for name in ("weight", "bias")}
        compare(chain, inputs, mesh_of(device), results="01 01", compiled=function)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(ranks, device, dynamic):
    ranks(4, device).run(compiled, device, dynamic)
