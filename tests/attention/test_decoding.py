"""Few queries against many keys, where a GPU splits the keys and folds a group's heads into one tile."""

import pytest

from tests.attention.cases import (
    BASE_OPTIONS,
    GENERAL_OPTIONS,
    both_halves,
    check,
    on_gpu,
    stored_as,
    tuned_dims,
)


@both_halves
@tuned_dims
@pytest.mark.parametrize(
    ("sq", "words"),
    [(1, "plain"), (5, "causal+window+seqlens+sink"), (3, "causal+mask+bias+softcap+alibi+dropout")],
)
def test_every_kernel(make, sq, words, d, dv):
    check(make.dense(1, sq, 1100, 2, 1, d, dv, words))


@pytest.mark.parametrize(
    ("sq", "h", "hk"),
    [
        (1, 1, 1),
        (1, 8, 2),
        (1, 7, 1),
        (2, 6, 2),
        (16, 4, 1),
        (17, 4, 1),
        (33, 6, 1),
        (63, 3, 1),
        (64, 4, 2),
        (65, 2, 1),
    ],
)
def test_group_sizes(make, sq, h, hk):
    check(make.dense(1, sq, 900, h, hk, 64, words="causal+sink"))


def test_a_group_with_more_heads_than_a_tile_has_rows(make):
    check(make.dense(1, 1, 600, 200, 1, 64, words="sink") | {"dout": None})


@pytest.mark.parametrize(("b", "hk", "sq"), [(1, 1, 1), (2, 2, 7)])
@pytest.mark.parametrize(
    "words", [*BASE_OPTIONS, *GENERAL_OPTIONS, "wide_bias", "probs", "deterministic+dlse"]
)
def test_each_option(make, words, b, hk, sq):
    check(make.dense(b, sq, 1000 // hk + 1, 3 * hk, hk, 64, words=words))


@pytest.mark.parametrize("words", ["plain", "sink"])
@pytest.mark.parametrize("length", [0, 1, 3, 128, 129, 1025])
def test_a_cache_that_is_mostly_unused(make, length, words):
    """Most splits, or all, then have no key."""
    check(make.dense(1, 4, 2048, 2, 1, 64, words=f"causal+{words}", seqlens_k=make.ints([length])))


@pytest.mark.parametrize("window", [(0, 0), (127, 0), (700, 2)], ids=str)
def test_windows_at_the_end_of_a_cache(make, window):
    lengths = {"seqlens_q": make.ints([4, 2, 0]), "seqlens_k": make.ints([1500, 777, 900])}
    check(make.dense(3, 4, 1500, 2, 1, 64, words="sink", window_size=window, **lengths))


def test_each_head_of_a_group_has_its_own_mask(make):
    mask = make.coins(1, 4, 2, 1500)
    mask[:, 0], mask[:, 1, :, :1000], mask[:, 2, :, 300:] = False, False, False
    check(make.dense(1, 2, 1500, 4, 1, 64, mask=mask))


@pytest.mark.parametrize("layout", ["sbhd", "bhsd", "hbsd"])
def test_layouts(make, layout):
    problem = make.dense(2, 3, 600, 4, 2, 64, words="causal")
    check(problem | {name: stored_as(problem[name], layout) for name in ("q", "k", "v")})


@on_gpu
@pytest.mark.parametrize("words", ["plain", "causal+seqlens+sink", "window+softcap"])
@pytest.mark.parametrize(
    ("b", "sq", "sk", "h", "hk"), [(1, 1, 32768, 4, 1), (1, 4, 100_001, 1, 1), (40, 1, 500, 8, 4)]
)
def test_long_caches(make, b, sq, sk, h, hk, words):
    check(make.dense(b, sq, sk, h, hk, 128, words=words))
