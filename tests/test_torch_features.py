"""Every operator under torch's machinery: opcheck, compile, graphs, streams and checkpointing."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import reference
import turbofan
from watcher import Watcher

OPS = torch.ops.turbofan


@dataclass
class Operator:
    name: str
    shapes: Callable  # of the tensor arguments, for a batch size and a length
    options: tuple = ()
    writes: bool = False
    keywords: tuple = ()  # the names of the last tensor arguments, which cannot go by position
    extras: Callable = lambda *inputs: {}  # more keywords, which have no gradient and follow the sizes

    def inputs(self, device, batch=2, length=128):
        """Matrices and above are stored with their first two dimensions swapped, except the second."""
        tensors = [torch.randn(shape, device=device).bfloat16() for shape in self.shapes(batch, length)]
        return [
            t if t.dim() < 3 or i == 1 else t.transpose(0, 1).contiguous().transpose(0, 1)
            for i, t in enumerate(tensors)
        ]

    def arguments(self, inputs):
        """Positional and keyword, but for the options."""
        count = len(inputs) - len(self.keywords)
        return inputs[:count], dict(zip(self.keywords, inputs[count:], strict=True)) | self.extras(*inputs)

    def __call__(self, *inputs):
        """What it returns or, for those that return nothing, its inputs."""
        positional, keywords = self.arguments(inputs)
        results = getattr(turbofan, self.name)(*positional, **keywords, **dict(self.options))
        return inputs if results is None else results


def rows_and_vectors(rows, vectors):
    return lambda b, s: [(b, s, 64)] * rows + [(64,)] * vectors


def linear_shapes(batch, length):
    return [(batch, length, 200), (136, 200), (136,)]


def counting(like, count, dtype=torch.int32):
    return torch.arange(count, dtype=dtype, device=like.device)


def head_options(q, batch):
    heads = q.shape[-2]
    return {
        "alibi_slopes": counting(q, heads, torch.float32) / 100,
        "dropout_seed": counting(q, batch * heads, torch.int64).view(batch, heads),
    }


def dense_options(q, kv, *_):
    batch, sk = kv.shape[:2]
    lengths = {"seqlens_k": sk - counting(q, batch), "mask": counting(q, sk) % 3 > 0}
    return head_options(q, batch) | lengths


def packing(q, k, *_):
    """Four or more sequences, as the length decides, and a little padding."""
    batch = 4 + len(q) % 3
    rooms = {side: len(t) // batch for side, t in (("q", q), ("k", k))}
    offsets = {f"cu_seqlens_{side}": counting(q, batch + 1) * room for side, room in rooms.items()}
    return offsets | {f"max_seqlen_{side}": room for side, room in rooms.items()} | head_options(q, batch)


GENERAL_ATTENTION = (("dropout_p", 0.2), ("softcap", 4.0), ("window_size", (90, 7)), ("deterministic", True))

DIFFERENTIABLE = [
    Operator(
        "flash_attn_func",
        lambda b, s: [(b, s, 8, 64), (b, s + 3, 4, 64), (b, s + 3, 4, 64)],
        (("causal", True), ("return_lse", True)),
    ),
    Operator("flash_attn_qkvpacked_func", lambda b, s: [(b, s, 3, 4, 64)], (("window_size", (50, 0)),)),
    Operator(
        "flash_attn_kvpacked_func",
        lambda b, s: [(b, s, 8, 64), (b, s + 3, 2, 4, 64), (s, s + 3), (8,)],
        GENERAL_ATTENTION,
        keywords=("bias", "sink"),
        extras=dense_options,
    ),
    Operator(
        "flash_attn_varlen_func",
        lambda b, s: [(b * s, 8, 20), (b * s + 9, 4, 20), (b * s + 9, 4, 36), (8,)],
        GENERAL_ATTENTION,
        keywords=("sink",),
        extras=packing,
    ),
    Operator(
        "flash_attn_fp8_func",
        lambda b, s: [(b, s, 8, 64), (b, s + 3, 4, 64), (b, s + 3, 4, 64)],
        (("causal", True), ("return_lse", True), ("deterministic", True)),
    ),
    Operator("rmsnorm", rows_and_vectors(1, 1)),
    Operator("gemma_rmsnorm", rows_and_vectors(1, 1)),
    Operator("add_rmsnorm", rows_and_vectors(2, 1)),
    Operator("gemma_add_rmsnorm", rows_and_vectors(2, 1)),
    Operator("layernorm", rows_and_vectors(1, 2), (("zero_centered", True),)),
    Operator("dual_rmsnorm", lambda b, s: [(b, s, 64), (64,), (b, s, 24), (24,)]),
    Operator("scaled_softmax", lambda b, s: [(b, s, s + 3)], (("scale", 0.5), ("causal", True))),
    Operator("fp8_linear", linear_shapes, (("recipe", "blockwise"), ("format", "hybrid"))),
    Operator("mxfp4_linear", linear_shapes),
]
WRITING = [
    Operator(name, rows_and_vectors(2, 1), writes=True)
    for name in ("fused_add_rmsnorm", "gemma_fused_add_rmsnorm")
]

every_operator = pytest.mark.parametrize("op", DIFFERENTIABLE + WRITING, ids=lambda op: op.name)
differentiable = pytest.mark.parametrize("op", DIFFERENTIABLE, ids=lambda op: op.name)


def run(op, function, inputs):
    """Results and, where there are any, gradients. The inputs are left alone."""
    if op.writes:
        return list(function(*(t.clone() for t in inputs)))
    leaves = [t.detach().requires_grad_() for t in inputs]
    results = reference.as_tuple(function(*leaves))
    gradients = torch.autograd.grad(results, leaves, [t.detach().sin() for t in results])
    return [t.detach() for t in (*results, *gradients)]


FP8_CONFIG_TYPES = {"Float8QuantConfig", "Format", "ScaleDtype", "ScalingGranularity", "ScalingStrategy"}


# test_collectives.py has these, which need a group.
COLLECTIVES = {"allreduce_residual_rmsnorm", "reducescatter_residual_rmsnorm", "allgather_dual_rmsnorm"}
# And test_usp_features.py these.
USP = {"flash_attn_usp_func", "flash_attn_fp8_usp_func", "flash_attn_varlen_usp_func"}
ELSEWHERE = COLLECTIVES | USP | {"enable_peer_memory", "attention_backend"}


def test_every_public_operator_is_listed():
    """test_quantize_features.py has the quantisers, which neither have gradients nor write."""
    quantizers = {"quantize_fp8", "dequantize_fp8", "quantize_mxfp4", "dequantize_mxfp4"}
    assert (
        {op.name for op in DIFFERENTIABLE + WRITING} | quantizers | ELSEWHERE | FP8_CONFIG_TYPES
        == set(turbofan.ops.__all__)
        == set(turbofan.__all__) - {"nn"}
    )


@every_operator
def test_opcheck(device, op):
    inputs = [t.requires_grad_(not op.writes) for t in op.inputs(device, length=19)]
    positional, keywords = op.arguments(inputs)
    verdicts = torch.library.opcheck(getattr(OPS, op.name).default, positional, keywords | dict(op.options))
    assert set(verdicts.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["native", "portable", "unfused"])
@pytest.mark.parametrize("op", DIFFERENTIABLE[:5], ids=lambda op: op.name)
def test_opcheck_of_attentions_helper_operators(device, op, backend):
    """With the arguments that a forward and a backward really pass them."""
    op = replace(op, options=(*op.options, ("backend", backend)))
    with Watcher() as watcher:
        run(op, op, op.inputs(device, length=19))
    assert len(watcher.turbofan_calls) >= 2
    for helper, *arguments in watcher.turbofan_calls:
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        assert set(torch.library.opcheck(helper, args, kwargs).values()) == {"SUCCESS"}


def test_opcheck_of_helper_operators(device):
    x, other, weight = WRITING[0].inputs(device, length=19)
    trained = [t.detach().requires_grad_() for t in (x, weight, other.float())]
    calls = [
        (OPS._norm_fwd, (*trained, None, 1e-6, False, False, None)),
        (OPS._norm_bwd, (x, None, other, weight, 1e-6, False, True, [True, True, False], torch.float32)),
        (OPS._dual_rmsnorm_bwd, (x, other, other, weight, x, weight, 1e-6, 1e-5, [True, False, True, True])),
        (OPS._softmax_bwd, (x, other, 0.5, True, torch.float32)),
        (OPS._rmsnorm_out, (x, weight, other, 1e-6, False, None)),
        (OPS._dual_rmsnorm_out, (x, weight, x, weight, other, other.clone(), 1e-6, None, None)),
    ]
    for helper, arguments in calls:
        assert set(torch.library.opcheck(helper.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.usefixtures("fresh_compiler")
@every_operator
def test_compiles_once_for_all_sizes(device, op):
    name, options = op.name, dict(op.options)

    @torch.compile(fullgraph=True, dynamic=True)
    def function(positional, keywords):
        results = getattr(turbofan, name)(*positional, **keywords, **options)
        return positional if results is None else results

    def compiled(*inputs):
        return function(*op.arguments(inputs))

    # Dynamo takes sizes that are equal in the first call to be one size, so its batch is like no other.
    for number, (batch, length) in enumerate([(7, 128), (3, 196), (2, 257)]):
        inputs = op.inputs(device, batch, length)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            torch.testing.assert_close(run(op, compiled, inputs), run(op, op, inputs))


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
    expected = WRITING[0].inputs(device)
    actual = [t.clone() for t in expected]
    torch.testing.assert_close([compiled(*actual), *actual], [function(*expected), *expected])


@every_operator
def test_inference_mode_and_the_meta_device(device, op):
    inputs = op.inputs(device)
    expected = run(op, op, inputs)
    on_meta = run(op, op, [t.to("meta") for t in inputs])
    assert [(t.shape, t.dtype) for t in on_meta] == [(t.shape, t.dtype) for t in expected]
    with torch.inference_mode():
        results = reference.as_tuple(op(*(t.clone() for t in inputs)))
    assert all(map(torch.equal, results, expected))


@differentiable
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, op, reentrant):
    inputs = [t.requires_grad_() for t in op.inputs(device)]
    results = reference.as_tuple(checkpoint(op, *inputs, use_reentrant=reentrant))
    torch.autograd.backward(results, [t.detach().sin() for t in results])
    torch.testing.assert_close([*results, *(t.grad for t in inputs)], run(op, op, inputs))


@differentiable
def test_double_backward_and_forward_mode_raise(device, op):
    inputs = [t.requires_grad_() for t in op.inputs(device, length=9)]
    (gradient,) = torch.autograd.grad(
        reference.as_tuple(op(*inputs))[0].square().sum(), inputs[0], create_graph=True
    )
    with pytest.raises(RuntimeError, match=r"derivative for turbofan::\w+ is not implemented"):
        gradient.sum().backward()
    first, *rest = (t.detach() for t in inputs)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        op(torch.autograd.forward_ad.make_dual(first, first), *rest)


@pytest.mark.gpu
@every_operator
def test_cuda_graph_replays_on_new_values(op):
    """Large enough for attention to need its tile counter, which each replay has to reset."""
    make_inputs = functools.partial(op.inputs, "cuda", 6, 1000)
    inputs = make_inputs()
    run(op, op, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(op, op, inputs)
    for _ in range(3):
        torch._foreach_copy_(inputs, make_inputs())
        graph.replay()
        torch.testing.assert_close(captured, run(op, op, inputs))


@pytest.mark.gpu
@every_operator
def test_side_stream_and_no_host_sync(op):
    fresh = op.inputs("cuda")
    expected = run(op, op, fresh)
    busy = torch.randn(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            inputs = [torch.zeros_like(t) for t in fresh]
            torch.cuda.set_sync_debug_mode("error")
            try:
                torch.mm(busy, busy)
                torch._foreach_copy_(inputs, fresh)
                actual = run(op, op, inputs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            torch.testing.assert_close(actual, expected)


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
