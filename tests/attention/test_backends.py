"""Which back end runs a call, what each refuses, and cuDNN against the float64 reference.

cuDNN takes about a second to compile each shape, so its tests share shapes where they can.
"""

import math

import pytest
import torch

import turbofan
from tests.attention import reference as attention_reference
from tests.attention.cases import (
    BF16,
    FP16,
    FP32,
    SHARED_PARTS,
    assert_as_close_as_unfused,
    attend,
    both_halves,
    captured,
    check,
    differing,
    expected_of,
    inputs_of,
    off_by_one,
    on_gpu,
    run,
    stored_as,
    with_shared_parts,
)
from tests.support.gpus import cudnn_calls
from tests.support.watcher import Watcher
from turbofan import attention_backend


@pytest.fixture(autouse=True)
def no_backend_variable(monkeypatch):
    monkeypatch.delenv("TURBOFAN_BACKEND", raising=False)


def runs_unfused(inputs):
    with Watcher() as watcher:
        attend(**inputs)
    return "scaled_softmax" in watcher.names


# The choice


def test_auto_picks_a_fused_kernel(make):
    inputs = inputs_of(make.dense(2, 8, 8, 2, 1, 64, causal=True))
    assert attention_backend(**inputs) == "native"
    assert attention_backend(**inputs, backend="unfused") == "unfused"


@pytest.mark.parametrize("dtype", [FP32], ids=str)
def test_auto_runs_fp32_unfused_only_on_a_gpu_without_autocast(make, device):
    inputs = inputs_of(make.dense(2, 8, 8, 2, 1, 64))
    assert attention_backend(**inputs) == ("unfused" if device == "cuda" else "native")
    assert runs_unfused(inputs) == (device == "cuda")
    with torch.autocast(device, BF16):
        assert attention_backend(**inputs) != "unfused"


@on_gpu
@pytest.mark.parametrize("dtype", [FP32], ids=str)
def test_fp32_on_a_gpu_warns_once(make, capfd, recwarn):
    problem = make.dense(2, 8, 8, 2, 1, 64)

    def warnings_from(**options):
        check(problem | options)
        text = capfd.readouterr().err + "".join(str(warning.message) for warning in recwarn)
        recwarn.clear()
        return text.count("quadratic memory")

    # Whichever test ran first has had the one warning, unless torch is told to repeat them.
    assert warnings_from() <= 1
    assert warnings_from() == 0
    torch.set_warn_always(True)
    try:
        assert (warnings_from(), warnings_from(backend="unfused")) == (1, 0)
    finally:
        torch.set_warn_always(False)
    with pytest.raises(NotImplementedError, match="float32"):
        attention_backend(**inputs_of(problem), backend="native")


def test_the_variable_replaces_only_auto(make, monkeypatch):
    inputs = inputs_of(make.dense(2, 8, 8, 2, 1, 64))
    monkeypatch.setenv("TURBOFAN_BACKEND", "unfused")
    assert attention_backend(**inputs) == "unfused"
    assert runs_unfused(inputs)
    assert attention_backend(**inputs, backend="native") == "native"
    assert not runs_unfused(inputs | {"backend": "native"})
    for unset in ("", "auto"):
        monkeypatch.setenv("TURBOFAN_BACKEND", unset)
        assert attention_backend(**inputs) != "unfused"


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_reads_the_variable_on_each_call(monkeypatch):
    compiled = torch.compile(turbofan.flash_attn_func, fullgraph=True, backend="aot_eager")
    x = torch.randn(1, 4, 1, 8)
    compiled(x, x, x)
    monkeypatch.setenv("TURBOFAN_BACKEND", "portable")
    with pytest.raises(NotImplementedError, match="portable back end is for GPUs"):
        compiled(x, x, x)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_asking_copies_and_draws_nothing(make, device, packed):
    words = "seqlens+alibi"
    problem = (
        make.packed([3, 5], [4, 4], 2, 1, 20, words=words)
        if packed
        else make.dense(2, 8, 8, 2, 1, 20, words=words + "+bias+probs")
    )
    inputs = inputs_of(problem) | {"q": off_by_one(problem["q"]), "sink": make.normal(2), "dropout_p": 0.5}
    with Watcher() as watcher:
        assert attention_backend(**inputs) == "native"
    assert watcher.names <= {"empty", "unsqueeze"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "flash"}, ValueError, "backend is 'flash'"),
        ({"softmax_scale": 3e38, "backend": "native"}, ValueError, "softmax_scale is 3e"),
        ({"window_size": (1, 2, 3)}, ValueError, "window_size"),
        ({"bias": 30.0}, TypeError, "softcap"),
        ({"softcap": "1"}, TypeError, "softcap"),
        ({"casual": True}, TypeError, "casual"),
    ],
)
def test_asking_raises_what_the_call_does(make, options, error, message):
    inputs = inputs_of(make.dense(2, 8, 8, 2, 1, 64)) | options
    for function in (attend, attention_backend):
        with pytest.raises(error, match=message):
            function(**inputs)


def test_the_cpu_refuses_the_portable_back_end():
    x = torch.randn(1, 4, 1, 8)
    for function in (attend, attention_backend):
        with pytest.raises(NotImplementedError, match="portable back end is for GPUs"):
            function(q=x, k=x, v=x, backend="portable")


@on_gpu
def test_a_gpu_takes_the_portable_back_end(make):
    inputs = inputs_of(make.dense(2, 8, 8, 2, 1, 64))
    assert attention_backend(**inputs, backend="portable") == "portable"


@pytest.mark.parametrize("layout", ["sbhd", "bhsd"])
def test_results_have_the_same_strides_on_each_back_end(make, layout):
    problem = make.dense(2, 9, 11, 4, 2, 20, 12, words="bias+sink+probs")
    problem |= {name: stored_as(problem[name], layout) for name in ("q", "v")}
    native, unfused = (
        {name: t.stride() for name, t in run(problem | {"backend": backend}).items()}
        for backend in ("native", "unfused")
    )
    assert native == unfused


# What cuDNN refuses


def assert_cudnn_refuses(problem, message):
    inputs = inputs_of(problem) | {"backend": "cudnn"}
    inputs["q"].requires_grad_()
    for function in (attend, attention_backend):
        with pytest.raises(NotImplementedError, match=f"backend 'cudnn' .*{message}"):
            function(**inputs)


@pytest.mark.parametrize(
    "word", ["dropout", "window", "bias", "alibi", "deterministic", "probs", "sink", "softcap", "mask"]
)
def test_cudnn_names_the_option_that_it_lacks(make, word):
    assert_cudnn_refuses(make.dense(2, 8, 8, 2, 1, 64, words=word), word)


def test_cudnn_refuses_packing_fp32_and_a_scale_of_zero(make):
    assert_cudnn_refuses(make.packed([3, 5], [3, 5], 2, 1, 64), "cu_seqlens")
    assert_cudnn_refuses(make.dense(2, 8, 8, 2, 1, 64, softmax_scale=0.0), "softmax_scale of 0")
    assert_cudnn_refuses({name: t.float() for name, t in make.dense(2, 8, 8, 2, 1, 64).items()}, "float32")


@pytest.mark.parametrize("device", ["cpu"])
def test_cudnn_refuses_the_cpu(make):
    assert_cudnn_refuses(make.dense(2, 8, 8, 2, 1, 64), "needs an NVIDIA GPU, but q is on cpu")


# What cuDNN computes


@pytest.fixture
def plain(make):
    return make.dense(2, 256, 256, 4, 2, 64, causal=True, softmax_scale=0.2, backend="cudnn")


def padded(make, lengths_q, lengths_k, **given):
    lengths = {"seqlens_q": make.ints(lengths_q), "seqlens_k": make.ints(lengths_k)}
    return make.dense(4, 150, 140, 2, 1, 64, backend="cudnn", **lengths, **given)


@on_gpu
class TestCudnn:
    def test_forward(self, plain):
        check(plain | {"dout": None})

    def test_backward(self, plain):
        check(plain)

    def test_gradient_of_lse(self, make, plain):
        dlse = make.normal(2, 4, 256, dtype=FP32)
        check(plain | {"dlse": dlse})
        check(plain | {"dlse": dlse, "dout": None})

    @both_halves
    @pytest.mark.parametrize("kind", SHARED_PARTS)
    def test_keys_and_values_that_share_a_part(self, make, kind):
        problem = with_shared_parts(make.dense(2, 256, 256, 4, 2, 64, 61, "causal", backend="cudnn"), kind)
        assert_as_close_as_unfused(problem, check(problem))

    def test_a_sink_that_lacks_what_the_others_share(self, make):
        problem = with_shared_parts(
            make.dense(2, 256, 256, 2, 2, 64, None, "causal+seqlens", backend="cudnn")
        )
        problem["q"] -= 0.06 * problem["k"][:1, 1:2]
        problem["k"][:, 0], problem["v"][:, 0] = 0.3, 0.02
        assert_as_close_as_unfused(problem, check(problem))

    def test_frozen_inputs(self, plain):
        check(plain | {"frozen": "qv"})

    def test_misaligned_inputs(self, plain):
        check(plain | {name: off_by_one(plain[name]) for name in ("q", "v", "dout")})

    def test_head_dims_are_padded(self, make):
        check(make.dense(2, 256, 256, 4, 2, 59, 61, causal=True, softmax_scale=0.2, backend="cudnn"))

    @pytest.mark.parametrize("dtype", [FP16], ids=str)
    def test_fp16_in_any_memory_order_without_a_copy(self, make, monkeypatch):
        monkeypatch.setenv("TURBOFAN_CUDNN_ROUNDED", "1")
        problem = make.dense(2, 128, 256, 2, 2, 128, backend="cudnn")
        problem |= {"q": stored_as(problem["q"], "sbhd"), "k": stored_as(problem["k"], "bhsd")}
        with Watcher() as watcher:
            results = run(problem)
        expected_of(problem).assert_met_by(results)
        assert not watcher.names & {"copy_", "clone", "gather"}
        assert results["out"].stride() == results["dq"].stride() == problem["q"].stride()

    def test_narrower_values_and_causal_with_more_keys(self, make):
        check(make.dense(1, 70, 200, 2, 2, 192, 128, causal=True, backend="cudnn"))

    def test_causal_with_more_queries(self, make):
        results = check(make.dense(4, 150, 140, 2, 1, 64, causal=True, backend="cudnn"))
        assert (results["lse"][..., :10] == -math.inf).all()

    @pytest.mark.parametrize("causal", [False, True])
    def test_lengths(self, make, causal):
        check(padded(make, [150, 1, 130, 77], [140, 129, 3, 77], causal=causal, words="dlse"))

    def test_empty_sequences(self, make):
        check(padded(make, [0, 9, 0, 150], [5, 0, 0, 1], causal=True))

    def test_a_single_key(self, make):
        check(make.dense(2, 1, 1, 2, 2, 64, backend="cudnn"))

    @pytest.mark.parametrize(("b", "sq", "sk"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
    def test_empty_tensors(self, make, b, sq, sk):
        check(make.dense(b, sq, sk, 2, 1, 64, backend="cudnn"))

    @pytest.mark.parametrize(("sq", "sk"), [(64, 64), (65, 65), (192, 192), (1, 128)])
    def test_very_negative_logits(self, make, sq, sk):
        """exp(0 - lse) overflows, so the padding of a tile must not count."""
        problem = make.dense(1, sq, sk, 1, 1, 64, backend="cudnn")
        problem["q"].zero_()[..., 0] = 1
        problem["k"].zero_()[..., 0] = -960
        problem["dout"].fill_(1)
        results = run(problem)
        torch.testing.assert_close(results["lse"], torch.full_like(results["lse"], math.log(sk) - 120))
        torch.testing.assert_close(results["dv"], torch.full_like(results["dv"], sq / sk))
        assert all(t.isfinite().all() for t in results.values())

    def test_a_lone_query(self, make):
        check(make.dense(1, 1, 128, 1, 1, 64, causal=True, backend="cudnn"))

    def test_lengths_take_linear_memory(self, make):
        problem = make.dense(1, 16384, 16384, 1, 1, 64, seqlens_k=make.ints([16000]), backend="cudnn")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = run(problem)
        # One byte for each score would be 128 times q's size.
        assert torch.cuda.max_memory_allocated() - before < 32 * problem["q"].nbytes
        assert all(t.isfinite().all() for t in results.values())

    def test_a_graph_replays_with_other_lengths(self, make):
        problem = padded(make, [150] * 4, [140] * 4, causal=True)
        graph, results = captured(problem)
        other = padded(make, [3, 150, 0, 64], [140, 20, 7, 64], causal=True)
        for name in ("q", "k", "v", "dout", "seqlens_q", "seqlens_k"):
            problem[name].copy_(other[name])
        graph.replay()
        expected_of(other).assert_met_by(results)

    def test_the_callers_stream_is_used(self, plain):
        inputs = inputs_of(plain)
        attend(**inputs)
        busy = torch.randn(4096, 4096, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            for value in range(1, 11):
                torch.cuda.synchronize()
                torch.mm(busy, busy)
                inputs["v"].fill_(value)
                out = attend(**inputs)
                torch.testing.assert_close(out, torch.full_like(out, value))

    @pytest.mark.usefixtures("deterministic_algorithms")
    def test_dq_is_not_passed_off_as_deterministic(self, plain):
        with pytest.raises(RuntimeError, match="cuDNN sums dq in no fixed order"):
            attention_reference.results(attend, **plain)

    def test_the_cache_keeps_recent_and_captured_plans(self, make, monkeypatch):
        first, second = (make.dense(1, s, s, 1, 1, 64, dout=None, backend="cudnn") for s in (128, 256))

        def compiles(problem):
            with cudnn_calls() as calls:
                run(problem)
            return "compile" in calls

        monkeypatch.setenv("TURBOFAN_CUDNN_PLANS", "1")
        assert [compiles(p) for p in (first, first, second, first)] == [True, False, True, True]
        graph, results = captured(first)
        assert [compiles(p) for p in (second, first)] == [True, False]
        graph.replay()
        assert not differing(results, run(first))
