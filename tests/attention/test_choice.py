"""What "auto" picks on each GPU and with each cuDNN, what cuDNN refuses, and Blackwell's choice at work.

"auto" keeps what it first did with a shape, so a test that needs a new one has a batch size of its own.
"""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import turbofan
from tests.attention.cases import (
    BF16,
    FP32,
    Maker,
    attend,
    captured,
    check,
    differing,
    expected_of,
    inputs_of,
    on_gpu,
    run,
)
from tests.support.gpus import GPUS, as_if_on, cudnn_calls
from tests.usp import cases as usp_cases
from tests.usp.cases import Grid

CPU = Maker("cpu", BF16)
EVERY_OPTION = ["dropout", "window", "bias", "alibi", "deterministic", "probs", "sink", "softcap", "mask"]


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    monkeypatch.delenv("TURBOFAN_BACKEND", raising=False)
    monkeypatch.delenv("TURBOFAN_CUDNN_PLANS", raising=False)


def choice(name, cudnn=91900, b=2, sq=256, sk=256, h=4, d=128, dv=None, dtype=BF16, **options):
    def blank(*shape):
        return torch.zeros((), dtype=dtype).expand(shape)

    with as_if_on(GPUS[name]._replace(cudnn=cudnn)):
        q, k, v = blank(b, sq, h, d), blank(b, sk, 1, d), blank(b, sk, 1, dv or d)
        return turbofan.attention_backend(q.requires_grad_(), k, v, **options)


# The choice


def test_only_gpus_after_hopper_get_cudnn():
    with_cudnn = {name for name in GPUS if choice(name, 92600) == "cudnn"}
    assert with_cudnn == {"B200", "B300", "Rubin", "Thor", "RTX 5090", "GB10"}
    assert {choice(name, 92600) for name in GPUS.keys() - with_cudnn} == {"native"}
    assert {choice(name, dtype=FP32) for name in GPUS} == {"unfused"}


@pytest.mark.parametrize(
    "call",
    [
        {"causal": True},
        {"cudnn": 91501},
        {"dtype": torch.float16},
        {"sq": 4096, "sk": 512},
        {"d": 192, "dv": 128},
        {"b": 65535, "h": 65535},
        {"seqlens_k": CPU.ints([3, 256]), "return_lse": True},
        {"causal": True, "window_size": (-1, 5), "bias_before_scale": True},
        {"dropout_seed": torch.zeros(2, 4, dtype=torch.int64)},
    ],
    ids=str,
)
def test_blackwell_trains_with_cudnn(call):
    assert choice("B200", **call) == "cudnn"


@pytest.mark.parametrize(
    "call",
    [
        *({"sq": 1, "sk": sk, "cudnn": 92600} for sk in (1, 128, 4096)),  # decoding
        {"sq": 128, "sk": 1024, "causal": True},  # a chunk of a prompt
        {"sq": 257, "sk": 257},
        {"sq": 256, "sk": 77},
        {"sq": 256, "sk": 0},
        {"b": 65536},
        {"h": 65536},
        {"d": 256},
        {"d": 128, "dv": 192},
        {"softmax_scale": 0.0},
        *({"cudnn": version} for version in (0, 90900, 91000, 91001, 91002, 91400, 91500)),
    ],
    ids=str,
)
def test_blackwell_keeps_away_from_cudnn(call):
    assert choice("B200", **call) == "native"


@pytest.mark.parametrize("word", EVERY_OPTION)
def test_an_option_that_cudnn_lacks_runs_natively(word):
    assert choice("B200", **CPU.options([word], 4, 256, 256, [256] * 2, [256] * 2)) == "native"


def test_a_packed_batch_runs_natively():
    with as_if_on(GPUS["B200"]):
        assert turbofan.attention_backend(**inputs_of(CPU.packed([128], [128], 1, 1, 64))) == "native"


@contextlib.contextmanager
def without_cudnn_sdp():
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


@pytest.mark.parametrize(
    "switched_off",
    [
        without_cudnn_sdp,
        lambda: sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]),
        lambda: torch.backends.cudnn.flags(enabled=False),
    ],
    ids=["enable_cudnn_sdp", "sdpa_kernel", "cudnn.enabled"],
)
def test_torchs_switches_steer_only_auto(switched_off):
    with switched_off():
        assert (choice("B200"), choice("B200", backend="cudnn")) == ("native", "cudnn")
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert choice("B200") == "cudnn"


@pytest.mark.usefixtures("deterministic_algorithms")
def test_deterministic_algorithms_run_natively():
    assert choice("B200") == "native"


# backend="cudnn"


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        *(
            (name, {"sq": 1, "cudnn": version}, "wrong results for a single query")
            for name in ("B200", "B300", "Thor")
            for version in (91900, 92400, 92500)
        ),
        *(("H100", {"cudnn": version}, "cuDNN 9.10.2 or later") for version in (0, 90900, 91000, 91001)),
        ("Rubin", {"cudnn": 92401}, "9.25 or later on sm_107"),
        ("H100", {"b": 65536}, "up to 65535 batch entries"),
        ("H100", {"h": 65536}, "as many heads"),
        ("H100", {"softmax_scale": 1e-50}, "softmax_scale of 0"),
        ("H100", {"d": 256, "dv": 128}, "head dims of 256 and 128"),
        ("H100", {"d": 121, "dv": 192}, "head dims of 121 and 192"),
        ("H100", {"d": 160, "dv": 96, "cudnn": 91200}, "head dims of 160 and 96"),
        ("B200", {"d": 192, "dv": 128, "cudnn": 91002}, "head dims of 192 and 128"),
        ("B200", {"d": 256}, "head dims of 256 and 256"),
        ("RTX 5090", {"d": 192, "dv": 128}, "head dims of 192 and 128"),
        ("L40S", {"d": 136}, "head dims of 136 and 136"),
        ("T4", {}, "is sm_75"),
        ("unknown", {}, "is sm_130"),
        ("MI300", {}, "needs an NVIDIA GPU"),
    ],
    ids=str,
)
def test_cudnn_refuses_what_is_known_to_go_wrong(name, call, message):
    with pytest.raises(NotImplementedError, match=f"backend 'cudnn' .*{message}"):
        choice(name, backend="cudnn", **call)
    assert choice(name, **call | {"softmax_scale": 1.0}) == "native"


@pytest.mark.parametrize(
    ("name", "call"),
    [
        *(("B200", {"sq": 1, "cudnn": version}) for version in (91801, 92401, 92501)),
        *((name, {"sq": 1}) for name in ("A100", "H100", "RTX 5090")),
        ("B200", {"sq": 77, "sk": 1000, "cudnn": 91002}),
        *(("H100", {"d": d, "dv": dv}) for d, dv in [(256, 256), (160, 160), (192, 128), (160, 96)]),
    ],
    ids=str,
)
def test_cudnn_takes_more_than_auto_gives_it(name, call):
    assert choice(name, backend="cudnn", **call) == "cudnn"


# Blackwell's choice, run


def steady(make, b, **given):
    return make.dense(b, 128, 128, 2, 1, 64, causal=True, **given)


def as_if_on_blackwell():
    return as_if_on(GPUS["B200"])


@pytest.mark.parametrize(
    ("b", "words", "function"),
    [(1, "plain", attend), (2, "seqlens+dlse", attend), (3, "plain", turbofan.flash_attn_fp8_func)],
    ids=["plain", "lengths", "fp8"],
)
def test_a_plan_that_fails_runs_natively_and_is_not_tried_again(b, words, function):
    problem = steady(CPU, b, words=words)
    expected = run(problem, function)
    for attempts in (["compile"] * 2, []):
        with as_if_on_blackwell(), cudnn_calls() as calls:
            assert not differing(run(problem, function), expected)
        assert calls == attempts


def test_only_so_many_plans_are_attempted(monkeypatch):
    monkeypatch.setenv("TURBOFAN_CUDNN_PLANS", "1")
    with as_if_on_blackwell():
        run(steady(CPU, 4))
        with cudnn_calls() as calls:
            check(steady(CPU, 5))
    assert not calls


def attend_without_cudnn(**arguments):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return attend(**arguments)


@pytest.mark.usefixtures("fresh_compiler")
def test_sdpa_kernel_reaches_the_backward_and_a_compiled_graph():
    problem = steady(CPU, 6)
    compiled = torch.compile(attend_without_cudnn, fullgraph=True, backend="aot_eager")
    run(problem, compiled)
    with as_if_on_blackwell(), cudnn_calls() as calls:
        assert not differing(check(problem, attend_without_cudnn), run(problem, compiled))
    assert not calls


def shard_on_blackwell(grid, problem):
    with as_if_on_blackwell(), cudnn_calls() as calls:
        return usp_cases.run_shard(grid, problem), calls


@pytest.mark.parametrize("grid", [Grid(1, 2, "zigzag"), Grid(2, 1)], ids=str)
def test_a_ring_runs_natively_and_ulysses_tries_cudnn(ranks, make, grid):
    if make.device == "cuda" and torch.version.hip:
        pytest.skip("needs cuDNN")
    problem = make.dense(1, 256, 256, 2, 2, 64, causal=True, return_lse=False)
    results, calls = zip(*ranks(2, make.device).run(shard_on_blackwell, grid, problem), strict=True)
    expected_of(problem).assert_met_by(grid.join(problem, results))
    each_pass = [] if grid.ring > 1 else ["compile", "run"] if make.device == "cuda" else ["compile"]
    assert [sorted(found) for found in calls] == [sorted(each_pass * 2)] * 2


@on_gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="needs cuDNN")
class TestBlackwellsChoiceOnThisGpu:
    @pytest.fixture(autouse=True)
    def blackwell(self):
        with as_if_on_blackwell():
            yield

    def launches(self, problem, function=attend):
        with cudnn_calls() as calls:
            results = run(problem, function)
        expected_of(problem).assert_met_by(results)
        return calls.count("run")

    @pytest.mark.parametrize(("words", "count"), [("plain", 2), ("seqlens+dlse", 3)])
    def test_training(self, make, words, count):
        assert self.launches(steady(make, 1, words=words)) == count

    def test_a_growing_cache_compiles_nothing(self, make):
        with cudnn_calls() as calls:
            for sq, sk in [(127, 127), (1, 128), (1, 129), (128, 256), (128, 384)]:
                check(make.dense(2, sq, sk, 2, 1, 64, causal=True, dout=None))
        assert not calls

    def test_a_native_backward_after_cudnns_forward(self, make):
        def attend_and_switch_off(**arguments):
            results = attend(**arguments)
            switches.enter_context(without_cudnn_sdp())
            return results

        with contextlib.ExitStack() as switches:
            assert self.launches(steady(make, 1), attend_and_switch_off) == 1

    def test_cudnns_backward_after_a_native_forward(self, make):
        assert self.launches(steady(make, 1, words="probs")) == 1

    def test_a_plan_outlasts_the_limit_so_a_recomputed_forward_has_the_same_bits(self, make, monkeypatch):
        problem, outs = steady(make, 1), []
        run(problem)
        monkeypatch.setenv("TURBOFAN_CUDNN_PLANS", "1")
        assert self.launches(steady(make, 2)) == 0

        def forward(q, **others):
            outs.append(attend(q=q, **others))
            return outs[-1][0] * torch.ones_like(q), outs[-1][1]

        def checkpointed(q, **others):
            return checkpoint(forward, q, **others, use_reentrant=False)

        assert self.launches(problem, checkpointed) == 3
        assert torch.equal(outs[0][0], outs[1][0])

    def test_a_graph_replays_the_plans_of_its_warm_up(self, make):
        problem = steady(make, 1)
        with cudnn_calls() as calls:
            graph, results = captured(problem)
        assert calls.count("run") == 4
        graph.replay()
        expected_of(problem).assert_met_by(results)

    def test_a_shape_first_met_in_a_capture_stays_native(self, make):
        problem, graph = steady(make, 3), torch.cuda.CUDAGraph()
        run(problem | {"backend": "native"})
        with torch.cuda.graph(graph):
            results = run(problem)
        graph.replay()
        expected_of(problem).assert_met_by(results)
        assert self.launches(problem) == 0

    @pytest.mark.usefixtures("fresh_compiler")
    def test_one_compiled_graph_serves_both_choices(self, make):
        compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
        # A compiled backward has a gradient for lse, if only of zeros, and that takes a second pass.
        assert self.launches(make.dense(5, 128, 128, 4, 2, 64, causal=True), compiled) == 3
        with torch.compiler.set_stance("fail_on_recompile"):
            assert self.launches(make.dense(5, 77, 77, 4, 2, 64, causal=True), compiled) == 0
