"""torch's own attention functions after activate_flash_attention_impl("turbofan")."""

import copy
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn import attention
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.profiler import profile

import turbofan
from tests.attention.cases import assert_as_close_as_unfused, expected_of, on_gpu, with_shared_parts
from tests.attention.torch_reference import torchs_attention
from tests.support.reference import assert_matches, results_and_gradients, snr

aten = torch.ops.aten
pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="the activation is refused on ROCm")


@contextmanager
def activated():
    """As the manual has it."""
    attention.activate_flash_attention_impl("turbofan")
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        attention.restore_flash_attention_impl()
        torch.backends.cuda.enable_cudnn_sdp(True)


@contextmanager
def ours_runs(passes):
    with activated(), profile() as profiler:
        yield
    events = profiler.events()
    on_host = [event.name for event in events if event.device_type.name == "CPU"]
    assert on_host.count("turbofan::flash_attention") == passes
    kernels = [event.name for event in events if event.device_type.name == "CUDA"]
    assert not passes or not [name for name in kernels if "pytorch_flash" in name or "cudnn" in name]
    assert not passes or not kernels or any("attn_fwd" in name or "portable_fwd" in name for name in kernels)


@pytest.fixture(params=["eager", pytest.param("compiled", marks=pytest.mark.compiled)])
def prepare(request):
    torch.compiler.reset()
    return (
        partial(torch.compile, fullgraph=True) if request.param == "compiled" else lambda function: function
    )


def flash(q, k, v, dropout_p=0.0, **options):
    """The dense operator, for which torch has no kernel on the CPU."""
    return aten._flash_attention_forward(q, k, v, None, None, 0, 0, dropout_p, False, False, **options)[0]


def test_importing_only_registers_it(capfd):
    assert "turbofan" in attention.list_flash_attention_impls()
    for _ in range(2):
        assert attention.current_flash_attention_impl() is None
        with pytest.raises(NotImplementedError, match="CPU"):
            flash(*torch.zeros(3, 1, 2, 2, 8))
        with ours_runs(1):
            flash(*torch.zeros(3, 1, 2, 2, 8))
    assert "Overriding" not in capfd.readouterr().err


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (20, 3)])
def test_varlen_attn(make, prepare, window):
    offsets = make.ints([0, 50, 51, 130])
    document = torch.bucketize(position := torch.arange(130, device=make.device), offsets, right=True)
    ahead = position - position[:, None]
    left, right = (130 if side < 0 else side for side in window)
    seen = (document == document[:, None]) & (-left <= ahead) & (ahead <= right)

    def packed(qkv):
        return varlen_attn(*qkv.unbind(1), offsets, offsets, 79, 79, scale=0.2, window_size=window)

    def definition(qkv):
        return torchs_attention(*qkv.permute(1, 2, 0, 3), seen, scale=0.2).transpose(0, 1)

    with ours_runs(2):
        assert_matches(prepare(packed), definition, [make.normal(130, 3, 4, 64)], [make.normal(130, 4, 64)])


def test_keys_and_values_that_share_a_vector(make):
    problem = with_shared_parts(make.dense(1, 200, 300, 2, 2, 64))
    with ours_runs(2):
        _, dq, dk, _ = results_and_gradients(flash, [problem[name] for name in "qkv"], [problem["dout"]])
    assert_as_close_as_unfused(problem, {"dq": dq, "dk": dk})


def test_a_backward_of_some_keys_takes_the_results_of_all(make):
    """As in torch's context parallelism."""
    problem = make.dense(1, 50, 200, 2, 2, 64)
    q, k, v, dout = problem.values()
    with activated():
        out, lse, state, unused, _ = aten._flash_attention_forward(
            q, k, v, None, None, 0, 0, 0.0, False, False
        )
        parts = [
            aten._flash_attention_backward(
                dout, q, *keys, out, lse, None, None, 0, 0, 0.0, False, state, unused
            )
            for keys in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
        ]
    dq, dk, dv = zip(*parts, strict=True)
    found = {"out": out, "lse": lse, "dq": sum(dq), "dk": torch.cat(dk, 1), "dv": torch.cat(dv, 1)}
    expected_of(problem).assert_met_by(found)


def test_a_backward_drops_what_its_forward_dropped(make):
    q, k, dout = make.normal(3, 2, 64, 3, 64)
    identity = torch.eye(64, dtype=make.dtype, device=make.device)[None, :, None].repeat(2, 1, 3, 1)
    with activated():
        found = results_and_gradients(partial(flash, dropout_p=0.5), [q, k, identity], [dout])
        assert not torch.equal(flash(q, k, identity, 0.5), found[0])
    kept = found[0] != 0
    assert 0.47 < kept.float().mean() < 0.53
    assert len(kept.transpose(1, 2).flatten(0, 1).unique(dim=0)) == 6

    def definition(q, k, v):
        weights = (torch.einsum("bihd,bjhd->bihj", q, k) / 8).softmax(-1) * kept * 2
        return torch.einsum("bihj,bjhd->bihd", weights, v)

    exact = results_and_gradients(definition, [q, k, identity], [dout], torch.float64)
    assert min(map(snr, found, exact)) > 35


def test_results_have_the_strides_that_compilers_expect(make):
    wide = make.normal(2, 4, 10, 3, 32)[:, :, :, 1].transpose(1, 2)
    for q in (wide, wide[:1].expand_as(wide), wide[:, :, :1].expand_as(wide)):
        leaves = [q.detach().requires_grad_() for _ in range(3)]
        with activated():
            out = flash(*leaves)
            results = [out, *torch.autograd.grad(out, leaves, out.detach())]
        assert {t.stride() for t in results} == {torch.empty_like(q).stride()}
        assert torch.equal(out, turbofan.flash_attn_func(q, q, q))


def test_an_argument_that_we_lack_is_refused_where_torch_has_no_kernel():
    with activated(), pytest.raises(NotImplementedError, match="alibi_slopes"):
        flash(*torch.zeros(3, 1, 2, 2, 8), alibi_slopes=torch.zeros(2))


@on_gpu
@pytest.mark.parametrize(("kv_heads", "dim", "is_causal"), [(4, 64, False), (2, 128, True), (4, 36, True)])
def test_sdpa(make, prepare, kv_heads, dim, is_causal):
    inputs = [make.normal(2, 200, heads, dim).transpose(1, 2) for heads in (4, kv_heads, kv_heads)]

    def call(function, *inputs):
        return function(*inputs, is_causal=is_causal, enable_gqa=True)

    sdpa = prepare(lambda *inputs: call(F.scaled_dot_product_attention, *inputs))
    with ours_runs(2):
        out, *_ = assert_matches(sdpa, partial(call, torchs_attention), inputs, [make.normal(2, 4, 200, dim)])
    assert dim % 8 or torch.equal(out, call(turbofan.scaled_dot_product_attention, *inputs))


@on_gpu
def test_sdpa_with_dropout(make, prepare):
    q, k, dout = make.normal(3, 2, 3, 64, 64)
    identity = torch.eye(64, dtype=make.dtype, device=make.device).repeat(2, 3, 1, 1)
    sdpa = prepare(lambda *inputs: F.scaled_dot_product_attention(*inputs, dropout_p=0.5))
    with ours_runs(2):
        weights, _, _, dv = results_and_gradients(sdpa, [q, k, identity], [dout])
    assert snr(dv, weights.double().mT @ dout.double()) > 35


@on_gpu
def test_a_lower_right_bias_and_nested_tensors(make):
    query, key = make.normal(2, 2, 9, 64), make.normal(2, 2, 30, 64)
    pieces = [make.normal(length, 2, 64) for length in (5, 40)]
    nested = torch.nested.nested_tensor(pieces, layout=torch.jagged).transpose(1, 2)
    with ours_runs(2):
        out = F.scaled_dot_product_attention(query, key, key, causal_lower_right(9, 30))
        outs = F.scaled_dot_product_attention(nested, nested, nested).unbind()
    assert torch.equal(out, turbofan.scaled_dot_product_attention(query, key, key, causal_lower_right(9, 30)))
    for piece, found in zip(pieces, outs, strict=True):
        assert snr(found, torchs_attention(*[piece.transpose(0, 1).double()] * 3)) > 35


@on_gpu
def test_an_argument_that_we_lack_leaves_the_call_to_torch(make):
    inputs = make.normal(3, 2, 40, 2, 64)
    expected = flash(*inputs, scale=-0.1)  # which torch's kernel may answer with NaNs
    with ours_runs(0):
        torch.testing.assert_close(flash(*inputs, scale=-0.1), expected, rtol=0, atol=0, equal_nan=True)


@on_gpu
def test_a_switch_between_the_passes_never_changes_the_dropout(make):
    q, k = make.normal(2, 1, 64, 2, 64)
    v = make.normal(1, 64, 2, 64).requires_grad_()
    out = flash(q, k, v, 0.5)
    expected = torch.autograd.grad(out, v, q, retain_graph=True)
    with activated():
        torch.testing.assert_close(torch.autograd.grad(out, v, q), expected)
        out = flash(q, k, v, 0.5)
    with pytest.raises(RuntimeError, match="scalar type"):
        out.backward(q)


@on_gpu
def test_a_diffusers_model(make):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "joint_attention_dim": 32}
    model = diffusers.FluxTransformer2DModel(pooled_projection_dim=32, **sizes).to(make.device, make.dtype)
    inputs = {
        "hidden_states": make.normal(2, 256, 64),
        "encoder_hidden_states": make.normal(2, 40, 32),
        "pooled_projections": make.normal(2, 32),
        "timestep": torch.tensor([0.125, 0.25], device=make.device),  # 1000 times these are exact in bf16
        "img_ids": make.normal(256, 3),
        "txt_ids": make.normal(40, 3),
    }

    def step(model):
        out = model(**{name: t.to(model.dtype) for name, t in inputs.items()}).sample
        gradients = torch.autograd.grad(out.float().square().sum(), list(model.parameters()))
        return out, torch.cat([gradient.flatten() for gradient in gradients])

    exact = step(copy.deepcopy(model).float())
    with ours_runs(4):
        assert min(map(snr, step(model), exact)) > 40
