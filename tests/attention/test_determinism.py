"""The same bits on every run. A race between warps or blocks would show as a result that moves."""

import pytest
import torch

from tests.attention.cases import (
    BF16,
    FP16,
    FP32,
    TUNED_DIMS,
    attend,
    both_halves,
    check,
    differing,
    in_fp32_on_cpu,
    on_gpu,
    run,
    tuned_dims,
)
from tests.attention.fp8_reference import attend_fp8
from turbofan import attention_backend

REPEATS = 200
SUMMED_IN_ANY_ORDER = {"dq", "dbias"}


def check_twice(problem):
    problem["deterministic"] = True
    assert not differing(check(problem), run(problem))


def assert_repeats(problem, repeats=REPEATS, may_move=(), function=attend):
    """The results that may move do so by a rounding at most. Only the end waits for the GPU."""
    first = run(problem, function)
    lowest, highest = ({name: t.clone() for name, t in first.items()} for _ in range(2))
    for _ in range(repeats):
        for name, t in run(problem, function).items():
            torch.minimum(lowest[name], t, out=lowest[name])
            torch.maximum(highest[name], t, out=highest[name])
    spreads = {name: highest[name] - lowest[name] for name in set(differing(lowest, highest)) - set(may_move)}
    assert not {name: (t.abs().max().item(), (t != 0).nonzero()[:9].tolist()) for name, t in spreads.items()}
    torch.testing.assert_close(lowest, highest)


@on_gpu
def test_these_tests_reach_both_kernels(make, request):
    problem = make.dense(1, 8, 8, 1, 1, 64)
    expected = "portable" if "portable" in request.node.name else "native"
    assert attention_backend(problem["q"], problem["k"], problem["v"]) == expected


@both_halves
@tuned_dims
@pytest.mark.parametrize("words", ["causal+sink", "bias+mask+dropout"])
def test_every_kernel(make, words, d, dv):
    check_twice(make.dense(1, 200, 390, 2, 1, d, dv, words))


@pytest.mark.parametrize(("sq", "sk", "h", "hk"), [(520, 520, 1, 1), (130, 600, 4, 2), (450, 260, 3, 1)])
@pytest.mark.parametrize("words", ["plain", "causal", "window", "causal+window+seqlens"])
def test_query_tiles_that_only_some_key_tiles_reach(make, words, sq, sk, h, hk):
    check_twice(make.dense(1, sq, sk, h, hk, 64, words=words))


@pytest.mark.parametrize("words", ["plain", "causal", "window"])
def test_masks_that_skip_a_key_tiles_turn(make, words):
    tiles = make.coins(2, 1, 5, 5, chance=0.5)
    mask = tiles.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :530, :600]
    check_twice(make.dense(2, 530, 600, 2, 1, 64, words=words, mask=mask))


@pytest.mark.parametrize(("h", "hk"), [(1, 1), (4, 2)])
@pytest.mark.parametrize("words", ["causal", "window+seqlens+sink", "dropout+alibi"])
def test_packed(make, words, h, hk):
    check_twice(
        make.packed([260, 0, 3, 70, 140], [300, 130, 270, 0, 140], h, hk, 64, words=words, before=3, after=9)
    )


@pytest.mark.parametrize("words", ["plain", "causal+seqlens"])
@pytest.mark.parametrize(
    "shape", [(b, h, sq, 264) for b in (1, 2) for h in (1, 4) for sq in (1, 130)], ids=str
)
def test_gradient_of_a_broadcast_bias(make, shape, words):
    check_twice(make.dense(2, 130, 264, 4, 2, 64, words=words, bias=make.normal(*shape, dtype=FP32)))


@pytest.mark.parametrize(("sk", "frozen"), [(1, []), (200, ["bias"])], ids=["one key", "frozen"])
def test_a_bias_with_one_column(make, sk, frozen):
    check_twice(make.dense(2, 130, sk, 2, 1, 64, words="sink", bias=make.normal(130, 1), frozen=frozen))


@on_gpu
def test_a_gpu_refuses_to_sum_the_gradient_of_a_bias_along_the_keys(make):
    problem = make.dense(2, 130, 200, 2, 1, 64, bias=make.normal(2, 2, 130, 1), deterministic=True)
    check(problem | {"dout": None})
    with pytest.raises(NotImplementedError, match="deterministic"):
        run(problem)


@in_fp32_on_cpu
@pytest.mark.parametrize("shape", [(1, 4, 200, 200), (1, 1, 1, 200), (2, 1, 200, 1)], ids=str)
def test_cpu_results_do_not_depend_on_the_threads(make, shape):
    problem = make.dense(2, 200, 200, 4, 2, 64, words="sink+dropout+deterministic", bias=make.normal(*shape))
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(run(problem))
    finally:
        torch.set_num_threads(threads)
    assert not differing(*results)


@on_gpu
@pytest.mark.usefixtures("deterministic_algorithms")
def test_torchs_switch_is_obeyed(make):
    assert_repeats(make.dense(2, 1000, 1000, 8, 2, 64, bias=make.normal(1000, 1000, dtype=FP32)), repeats=20)


@on_gpu
@pytest.mark.parametrize("words", ["causal+sink", "window+mask+bias+dropout"])
@pytest.mark.parametrize(
    ("dtype", "d", "dv"),
    [(dtype, *dims) for dtype, dims in zip([FP16, BF16] * 2, TUNED_DIMS, strict=True)],
    ids=str,
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_repeats(make, deterministic, words, d, dv):
    problem = make.dense(3, 700, 900, 12, 4, d, dv, words, deterministic=deterministic)
    assert_repeats(problem, may_move=() if deterministic else SUMMED_IN_ANY_ORDER)


@on_gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("kind", ["packed", "decoding", "one key head"])
def test_repeats_of_uneven_work(make, kind, deterministic):
    rooms = [1500, 0, 3, 700, 129, 64, 1000]
    problem = {
        "packed": lambda: make.packed(rooms, rooms, 8, 2, 128, words="causal+seqlens", after=50),
        "decoding": lambda: make.dense(3, 2, 5000, 8, 2, 128, words="causal+seqlens+sink"),
        "one key head": lambda: make.dense(1, 1000, 1000, 16, 1, 128, words="causal"),
    }[kind]()
    problem["deterministic"] = deterministic
    assert_repeats(problem, may_move=() if deterministic else SUMMED_IN_ANY_ORDER)


@on_gpu
@pytest.mark.parametrize("function", [attend, attend_fp8], ids=["16 bits", "fp8"])
@pytest.mark.parametrize("d", [64, 128, 256])
@pytest.mark.parametrize("words", ["plain", "causal"])
def test_repeats_of_long_sequences(make, words, d, function):
    """Only in a long run of steps do the products keep shared memory busy enough to delay a warp's loads."""
    problem = make.dense(1, 8192, 8192, 8, 4, d, words=words, deterministic=True)
    assert_repeats(problem, repeats=20, function=function)


@on_gpu
@pytest.mark.parametrize(
    ("d", "words"), [(64, "causal"), (128, "causal"), (128, "causal+seqlens"), (256, "causal")]
)
def test_repeats_while_another_stream_loads_the_memory(make, d, words):
    """Additions could then overtake each other. Keys that share an offset show it: dq's terms cancel."""
    problem = make.dense(3, 700, 900, 12, 4, d, words=words, deterministic=True)
    problem["k"] = problem["k"] + 100
    side, large = torch.cuda.Stream(), torch.ones(1 << 27, device="cuda")
    side.wait_stream(torch.cuda.current_stream())

    def attend_under_load(**inputs):
        with torch.cuda.stream(side):
            large.neg_().neg_()
        return attend(**inputs)

    assert_repeats(problem, repeats=500, function=attend_under_load)
    side.synchronize()
