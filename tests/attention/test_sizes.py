"""Large problems: more tiles than SMs, offsets past 2^31, and memory that stays linear."""

import pytest
import torch

from tests.attention.cases import TUNED_DIMS, captured, check, expected_of, on_gpu, run, stored_as, tuned_dims

TENSORS = ("q", "k", "v", "dout")


def drawn_on_gpu(make, b, sq, sk, h, d):
    """Too large to draw on the CPU."""
    shapes = [(b, s, h, d) for s in (sq, sk, sk, sq)]
    return {
        n: torch.randn(shape, device="cuda", dtype=make.dtype)
        for n, shape in zip(TENSORS, shapes, strict=True)
    }


@on_gpu
@tuned_dims
@pytest.mark.parametrize(
    "words", ["plain", "causal+deterministic", "window+seqlens+sink", "mask+bias+dropout+causal"]
)
def test_blocks_that_take_many_tiles(make, words, d, dv):
    check(make.dense(6, 400, 520, 12, 6, d, dv, words))


@pytest.mark.huge
@pytest.mark.parametrize(("d", "dv"), [*TUNED_DIMS, (72, 40)])
@pytest.mark.parametrize(
    ("sq", "sk", "group", "options"),
    [
        (200, 900, 2, {}),
        (130, 1930, 1, {"causal": True}),
        (128, 1000, 1, {"window_size": (50, 0)}),  # no query sees the first keys
        (300, 200, 1, {"frozen": ["k"]}),
    ],
    ids=["plain", "causal", "window", "frozen"],
)
def test_enough_heads_for_dq_to_be_zeroed_and_rounded_on_the_way(make, sq, sk, group, options, d, dv):
    """sm_90's main kernel does that itself once each SM has several tiles of keys."""
    hk = (48000 if make.device == "cuda" else 2000) // sk
    problem = make.dense(5, sq, sk, group * hk, hk, d, dv, **options)
    check(problem | {"q": stored_as(problem["q"], "sbhd")})


@on_gpu
@pytest.mark.huge
@tuned_dims
@pytest.mark.parametrize(("b", "h", "hk"), [(1, 40, 40), (3, 20, 1)], ids=["many_heads", "split_groups"])
def test_a_graph_replays_with_dq_zeroed_on_the_way(make, b, h, hk, d, dv):
    problem = make.dense(b, 200, 3000, h, hk, d, dv)
    graph, results = captured(problem)
    for _ in range(2):
        problem["dout"].normal_()
        graph.replay()
        expected_of(problem).assert_met_by(results)


@on_gpu
@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("b", "sq", "sk", "h", "hk"), [(3, 1100, 400, 16, 16), (1, 1160, 1160, 14, 1), (70, 100, 90, 16, 8)]
)
def test_other_shapes_with_many_tiles(make, b, sq, sk, h, hk, d, causal):
    check(make.dense(b, sq, sk, h, hk, d, causal=causal))


@on_gpu
@pytest.mark.parametrize("words", ["causal", "window+seqlens+deterministic", "alibi+dropout+sink"])
def test_a_packed_batch_with_many_tiles(make, words):
    rooms = torch.randint(0, 200, (45,)).tolist()
    check(make.packed(rooms, rooms, 8, 4, 128, words=words, before=200, after=1000))


@on_gpu
@pytest.mark.parametrize(
    ("b", "sq", "h", "d"),
    [
        (65536, 2, 1, 64),
        (1024, 2, 64, 64),
        *(
            pytest.param(*sizes, marks=pytest.mark.huge)
            for sizes in [(16400, 2, 8, 128), (33000, 2, 8, 128), (4100, 512, 8, 128)]
        ),
    ],
)
def test_huge_batches(make, b, sq, h, d):
    """In the last three, scratch in whole tiles and then the tensors themselves pass 2^31 elements."""
    problem = drawn_on_gpu(make, b, sq, 2, h, d)
    whole = run(problem)
    expected_of({name: t[-1:] for name, t in problem.items()}).assert_met_by(
        {name: t[-1:] for name, t in whole.items()}
    )
    assert all(t.isfinite().all() for t in whole.values())


@pytest.mark.large
@pytest.mark.parametrize("packed", [False, True])
def test_more_than_65535_sequences(make, packed):
    rooms = [2] * 65536
    check(make.packed(rooms, rooms, 1, 1, 8) if packed else make.dense(65536, 2, 2, 1, 1, 8))


@pytest.mark.huge
@pytest.mark.parametrize("name", [*TENSORS, "bias", "mask"])
def test_strides_past_2_to_the_31(make, name):
    problem = make.dense(2, 130, 136, 2, 1, 64, words="mask", bias=make.normal(2, 2, 130, 136))
    t = problem[name]
    far_apart = torch.empty_strided(t.shape, (2**31 + 16, *t.stride()[1:]), dtype=t.dtype, device=t.device)
    expected_of(problem).assert_met_by(run(problem | {name: far_apart.copy_(t)}))


@on_gpu
@pytest.mark.parametrize("words", ["causal", "causal+deterministic+softcap"])
def test_the_last_queries_of_a_long_sequence(make, words):
    problem = make.dense(1, 80_000, 80_000, 1, 1, 64, words=words)
    problem["dout"][:, :-100] = 0
    results = run(problem)
    results |= {
        "out": results["out"][:, -100:],
        "dq": results["dq"][:, -100:],
        "lse": results["lse"][..., -100:],
    }
    expected_of(problem | {name: problem[name][:, -100:] for name in ("q", "dout")}).assert_met_by(results)


def peak_bytes(make, length, kind):
    """Beyond the inputs, in a forward and a backward."""
    if kind == "packed":
        problem = make.packed(
            [length - 100, 100], [length - 100, 100], 2, 1, 64, words="causal+deterministic"
        )
    elif kind == "key mask and bias":
        problem = make.dense(
            1,
            length,
            length,
            2,
            1,
            64,
            mask=make.coins(length),
            bias=make.normal(2, 1, length),
            window_size=(1000, 0),
        )
    else:
        problem = make.dense(1, length, length, 2, 1, 64, words=kind)
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    run(problem)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@on_gpu
@pytest.mark.parametrize(
    "kind",
    [
        "causal",
        "causal+deterministic",
        "window+seqlens+sink+softcap+alibi+dropout",
        "packed",
        "key mask and bias",
    ],
)
def test_extra_memory_is_linear(make, kind):
    short, long = (peak_bytes(make, length, kind) for length in (8192, 81920))
    q_bytes = 81920 * 2 * 64 * make.dtype.itemsize
    assert long <= 10.5 * short
    assert long <= 12 * q_bytes
