"""Every operator under torch's machinery: compilers, modes, graphs, streams and the generator."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import turbofan
from tests.attention.cases import BF16, FP16, FP32, Maker, on_gpu
from tests.linear.reference import FP8, MXFP4
from tests.promises.calls import (
    Promise,
    assert_same,
    comparable,
    copy_of,
    leaves_of,
    run,
    tensors_of,
    waves,
    with_tensors,
)
from tests.promises.promise import promise
from tests.promises.table import TABLE
from tests.support.reference import as_tuple
from tests.support.watcher import Watcher

SIZES = 3, 67


def seeded(seed, *arguments, **options):
    torch.manual_seed(seed)
    return run(*arguments, **options)


def assert_close(actual, expected):
    torch.testing.assert_close(with_tensors(comparable, actual), with_tensors(comparable, expected))


def assert_passes_opcheck(*call):
    assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


# ---- Compilers


class PublicCall(TorchFunctionMode):
    """torch.ops takes a group as several arguments. This catches them."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "namespace", None) == "turbofan":
            self.call = func, args, kwargs or {}
        return func(*args, **kwargs or {})


@pytest.mark.usefixtures("fp8_allclose")
@pytest.mark.compiled
@promise(Promise.COMPILE, most_ranks=2)
def test_opcheck(op, make):
    """The quantisers take an x that requires a gradient, too."""
    given = op.arguments(make, 2, 19)
    arguments = leaves_of(op, given, op.trains or (given.keys() & {"x"}) - set(op.writes))
    if op.ranks == 1:
        return assert_passes_opcheck(getattr(torch.ops.turbofan, op.name).default, (), arguments)
    with PublicCall() as public:
        op(**arguments)
    assert public.call[0].name() == f"turbofan::{op.name}"
    assert_passes_opcheck(*public.call)


def opcheck_helpers(op, given):
    """With the arguments that a forward and a backward really pass them."""
    with Watcher() as watcher:
        run(op, given)
    assert len(watcher.turbofan_calls) >= 2
    for call in tree_map_only(torch.Tensor, torch.Tensor.detach, watcher.turbofan_calls):
        assert_passes_opcheck(*call)


@pytest.mark.compiled
@promise(Promise.COMPILE, only=lambda op: op.ranks == 1 and "backend" in op.parameters)
def test_opcheck_of_attentions_helpers(op, make):
    for backend in ("native", "unfused", *["portable"] * (make.device == "cuda")):
        opcheck_helpers(op, op.arguments(make, 2, 19) | {"backend": backend})


@pytest.mark.compiled
@promise(Promise.COMPILE, most_ranks=2, only=lambda op: "group" in op.parameters)
def test_opcheck_of_the_collectives_helpers(op, make):
    opcheck_helpers(op, op.arguments(make, 1, 5))


def exchanges(given):
    groups = [value for value in given.values() if isinstance(value, dist.ProcessGroup)]
    return sum(group._get_sequence_number_for_group() for group in groups)


@pytest.mark.usefixtures("fresh_compiler")
@promise(Promise.COMPILE, most_ranks=2)
def test_compiles_once_for_all_sizes(op, make):
    """No exchange is dropped or repeated. Each family's own tests have Inductor on several ranks."""

    def varying(given):
        return {name: value for name, value in given.items() if type(value) in (torch.Tensor, int)}

    name, writes, first = op.name, op.writes, op.arguments(make, 1, 1)
    fixed = {name: value for name, value in first.items() if name not in varying(first)}
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=True, backend="inductor" if op.ranks == 1 else "aot_eager")
    def function(arguments):
        results = getattr(turbofan, name)(**arguments, **fixed)
        return [arguments[target] for target in writes] if results is None else results

    def compiled(**given):
        results = function(varying(given))
        return results if isinstance(results, torch.Tensor) else [t for t in results if t is not None]

    # Dynamo takes sizes that are equal in the first call to be one size, so its batch is like no other.
    for number, sizes in enumerate([(13, 128), (3, 196), (2, 257)] if op.ranks == 1 else [(13, 22), (3, 37)]):
        given = op.arguments(make, *sizes)
        start = exchanges(given)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            actual = run(op, given, compiled)
        middle = exchanges(given)
        assert_close(actual, run(op, given))
        assert exchanges(given) - middle == middle - start


def at_budget(budget, function):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    return torch._functorch.config.patch(activation_memory_budget=budget)(compiled)


@pytest.mark.usefixtures("fresh_compiler")
@promise(Promise.COMPILE, most_ranks=2, only=lambda op: op.random or op.writes or op.ranks > 1)
def test_a_memory_budget_repeats_no_draw_write_or_exchange(op, make):
    """The gradient of `gain` needs every result, and every input, which a compiler may then take as a reason
    to call the operator again. aot_eager draws what eager draws."""
    given = op.arguments(make, 2, 18) | op.random | {"gain": make.normal(1, dtype=FP32)}
    name, writes = op.name, op.writes
    trained = (*op.trains, "gain")

    def block(gain, **arguments):
        results = getattr(turbofan, name)(**arguments)
        results = [arguments[target] for target in writes] if results is None else as_tuple(results)
        used = [t for t in (*results, *arguments.values()) if isinstance(t, torch.Tensor)]
        return tuple(gain * t.float() for t in used)

    def step(function):
        start = exchanges(given)
        found = seeded(1, op, given, function, trained)
        return found | {"next draw": torch.rand(4, device=make.device)}, exchanges(given) - start

    expected, count = step(block)
    for budget in (1.0, 0.5, 0.0):
        actual, compiled_count = step(at_budget(budget, block))
        torch.testing.assert_close(actual, expected)
        assert compiled_count == count


# ---- Inductor's C++ wrappers. Compiling one is slow, so one graph holds every call.

QUICK = {"aot_inductor.compile_wrapper_opt_level": "O0"}


def variants(op, make, given):
    """Options that change which results a private operator has, or the kinds of its arguments."""
    yield {}
    if optional := op.optional(make, given):
        yield optional
    if op.ranks == 1 and given.keys() & {"k", "v", "k_cache", "cu_seqlens_q"} == {"k", "v"}:
        yield {"return_attn_probs": True, "softmax_scale": 0.2, "backend": "unfused"}
    if "enable_pdl" in op.parameters:
        yield {"enable_pdl": False}
    yield from (recipe.options for recipe in {"fp8_linear": FP8, "mxfp4_linear": MXFP4}.get(op.name, []))
    if op.name == "moe_experts":
        yield FP8[-1].options
    if op.name == "quantize_fp8":
        for recipe in ("tensorwise", "rowwise", "blockwise", "blockwise_2d"):
            yield {"recipe": recipe, "with_transpose": False, "dtype": torch.float8_e5m2}
    if op.name == "quantize_mxfp4":
        yield {"tiles": True, "hadamard": False, "with_transpose": True}


class EveryCall(torch.nn.Module):
    """Takes the tensors of each call, and gives its results."""

    def __init__(self, make, trains):
        super().__init__()
        self.calls, self.inputs = [], []
        for op in (op for op in TABLE if Promise.COMPILE not in op.exempt and op.ranks <= 2):
            typical = op.arguments(make, 2, 18)
            more = [] if trains or "block_quant_fp8" not in op.parameters else [{"block_quant_fp8": True}]
            more += [
                {name: torch.zeros_like(typical["x"])}
                for name in {"out"} & op.parameters.keys()
                if not trains
            ]
            for options in [*variants(op, make, typical), *more]:
                given = leaves_of(op, with_tensors(copy_of, typical | options), None if trains else ())
                fixed = {name: value for name, value in given.items() if name not in tensors_of(given)}
                self.calls.append((op.name, fixed, (*op.writes, *given.keys() & {"out"})))
                self.inputs.append(tensors_of(given))

    def forward(self, inputs):
        found = {}
        for number, (name, fixed, writes) in enumerate(self.calls):
            given = inputs[number] | {target: inputs[number][target].clone() for target in writes}
            results = getattr(turbofan, name)(**given, **fixed)
            results = [given[target] for target in writes] if results is None else as_tuple(results)
            found |= {f"{number}: {name}[{i}]": t for i, t in enumerate(results) if t is not None}
        return found


@pytest.mark.usefixtures("fresh_compiler")
def test_aot_inductor(make, tmp_path):
    model = EveryCall(make, trains=False)
    exported = torch.export.export(model, (model.inputs,))
    path = str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(exported, package_path=path, inductor_configs=dict(QUICK))
    inputs = EveryCall(make, trains=False).inputs
    assert_close(torch._inductor.aoti_load_package(path)(inputs), model(inputs))


@pytest.mark.usefixtures("fresh_compiler")
def test_cpp_wrapper(make):
    model = EveryCall(make, trains=True)
    leaves = {
        f"{number}: {name}": t
        for number, given in enumerate(model.inputs)
        for name, t in given.items()
        if t.requires_grad
    }

    def step(function):
        results = function(model.inputs)
        used = [t for t in results.values() if t.requires_grad]
        gradients = torch.autograd.grad(used, [*leaves.values()], [*map(waves, used)])
        return results | dict(zip(leaves, gradients, strict=True))

    # In one file with the CPU's kernels, the wrapper would be optimised as they are.
    options = QUICK | {"cpp_wrapper": True, "cpp_wrapper_build_separate": make.device == "cpu"}
    # Not as options of the call, which torch 2.11 gives only in part to a GPU's backward.
    with torch._inductor.config.patch(options):
        assert_close(step(torch.compile(model, fullgraph=True)), step(model))


# ---- Modes


@promise(Promise.MODES, most_ranks=4)
def test_inference_mode_and_the_meta_device(op, make):
    given = op.arguments(make, *SIZES)
    expected = run(op, given)
    on_meta = run(op, with_tensors(lambda t: t.to("meta"), given))
    assert [(t.shape, t.stride(), t.dtype) for t in on_meta.values()] == [
        (t.shape, t.stride(), t.dtype) for t in expected.values()
    ]
    with torch.inference_mode():
        found = run(op, with_tensors(torch.clone, given), trained=())
    assert_same(found, {key: t for key, t in expected.items() if key not in op.trains})


@promise(Promise.MODES, most_ranks=4)
def test_autocast_casts_only_the_operands_of_products(op, make):
    widest = FP32 if make.device == "cpu" or op.takes_fp32_on_a_gpu else FP16
    for dtype, lower in ((widest, BF16), (BF16, FP16)):
        given = op.arguments(Maker(make.device, dtype), *SIZES)
        given |= {"deterministic": True} if "deterministic" in op.parameters else {}

        def cast_by_hand(lower=lower, **arguments):
            return op(**arguments | {name: arguments[name].to(lower) for name in op.casts})

        under_autocast = torch.autocast(make.device, lower)(op.__call__)
        assert_same(run(op, given, under_autocast), run(op, given, cast_by_hand))


@promise(Promise.MODES, most_ranks=4)
def test_activation_checkpointing(op, make):
    """`gain`'s gradient shows the recomputed results, also of an operator that has no backward."""
    given = op.arguments(make, *SIZES) | op.random

    def block(gain, *trained):
        results = op(**leaves_of(op, given, ()) | dict(zip(op.trains, trained, strict=True)))
        return tuple(gain * t.float() for t in results)

    def step(function):
        torch.manual_seed(1)
        gain = torch.ones((), device=make.device)
        leaves = [t.detach().requires_grad_() for t in (gain, *(given[name] for name in op.trains))]
        results = function(*leaves)
        torch.autograd.backward(results, [t.detach().sin() for t in results])
        gradients = {name: t.grad for name, t in zip(("gain", *op.trains), leaves, strict=True)}
        return dict(enumerate(results)) | gradients

    expected = step(block)
    for reentrant in (False, True):
        assert_same(step(functools.partial(checkpoint, block, use_reentrant=reentrant)), expected)


@promise(Promise.BACKWARD, most_ranks=4)
def test_double_backward_and_forward_mode_raise(op, make):
    given = op.arguments(make, 2, 9)
    arguments, name = leaves_of(op, given), op.trains[0]
    (gradient,) = torch.autograd.grad(op(**arguments)[0].square().sum(), arguments[name], create_graph=True)
    with pytest.raises(RuntimeError, match=r"derivative for turbofan::\w+ is not implemented"):
        gradient.sum().backward()
    # With a constant incoming gradient and named inputs, only the saved tensors lead back to those.
    result = op(**arguments)[0]
    score = (result * result.detach()).sum()
    (gradient,) = torch.autograd.grad(score, arguments[name], create_graph=True)
    with pytest.raises(RuntimeError, match=r"derivative for turbofan::\w+ is not implemented"):
        torch.autograd.grad(score + gradient.square().sum(), arguments[name])
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        op(**given | {name: torch.autograd.forward_ad.make_dual(given[name], given[name])})


# ---- Graphs and streams. gloo waits for the device, so usp/test_schedule.py and test_collectives.py have
# the graphs of larger groups.


def overwrite(targets, sources):
    for name, t in tensors_of(targets).items():
        t.copy_(sources[name])


@on_gpu
@promise(Promise.GRAPHS)
def test_cuda_graph_replays_on_new_values(op, make):
    """Large enough for attention to need its tile counter, which each replay has to reset."""
    given = op.arguments(make, 6, 1000)
    run(op, given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(op, given)
    for _ in range(3):
        overwrite(given, op.arguments(make, 6, 1000))
        graph.replay()
        assert_same(captured, run(op, given))


@on_gpu
@promise(Promise.GRAPHS)
def test_side_stream_and_no_host_sync(op, make):
    fresh = op.arguments(make, 2, 128)
    expected = run(op, fresh)
    busy = torch.randn(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            given = with_tensors(torch.zeros_like, fresh)
            torch.cuda.set_sync_debug_mode("error")
            try:
                torch.mm(busy, busy)
                overwrite(given, fresh)
                actual = run(op, given)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert_same(actual, expected)


# ---- Randomness


@promise(Promise.RANDOMNESS, most_ranks=4)
def test_only_random_options_draw_and_from_torchs_generator(op, make):
    state = torch.cuda.get_rng_state if make.device == "cuda" else torch.get_rng_state
    given = op.arguments(make, *SIZES)
    before = state()
    run(op, given)
    assert torch.equal(state(), before)
    if op.random:
        first = seeded(1, op, given | op.random)
        second = run(op, given | op.random)
        key = op.trains[0] if "linear" in op.name else 0  # only its backward is random
        assert not torch.equal(second[key], first[key])
        assert_same(seeded(1, op, given | op.random), first)


@promise(Promise.RANDOMNESS, most_ranks=2)
def test_torchs_deterministic_switch_is_obeyed(op, make):
    given = op.arguments(make, *((6, 1000) if make.device == "cuda" else SIZES))
    given.pop("deterministic", None)
    threads = torch.get_num_threads()
    torch.use_deterministic_algorithms(True)
    try:
        first = run(op, given)
        for count in (3, 1, 2) if make.device == "cuda" else (3,):
            torch.set_num_threads(count)
            assert_same(run(op, given), first, exact=True)
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(False)
