import math
import random

import pytest
import torch

import turbofan
from tests.attention.cases import BF16, FP16, FP32, both_halves, in_fp32_on_cpu, on_gpu
from tests.kvcache.cases import check, step
from tests.kvcache.reference import Step
from tests.loss.cases import reads_targets
from turbofan import flash_attn_with_kvcache

RAGGED = [300, 0, 1, 77]
LAYOUTS = {
    "plain": {},
    "indexed": {"shuffled": True},
    "padded": {"pads": [40, 0, 3, 76]},
    "paged": {"page": 16},
    "odd pages": {"page": 7, "shuffled": True, "pads": [33, 2, 0, 70]},
}
layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@both_halves
@pytest.mark.parametrize(
    ("sq", "h", "hk"), [(1, 8, 2), (3, 14, 2), (5, 14, 2)], ids=["one warp", "two", "four"]
)
@pytest.mark.parametrize(("d", "dv"), [(64, 64), (128, 128), (256, 256), (192, 128), (24, 40)])
def test_head_dims(make, sq, h, hk, d, dv):
    check(step(make, [270, 9], sq, h, hk, d, dv, new=sq, page=32, causal=True))


@layouts
@pytest.mark.parametrize(("sq", "new"), [(1, 0), (1, 1), (4, 2), (40, 40)])
def test_layouts(make, layout, sq, new):
    check(step(make, RAGGED, sq, new=new, causal=True, **layout))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("band", [{}, {"causal": True}, {"window_size": (500, 1)}], ids=str)
@pytest.mark.parametrize(("sq", "pairs", "layout"), [(1, 32, "paged"), (5, 7, "padded"), (35, 16, "plain")])
def test_rotary_embedding(make, interleaved, band, sq, pairs, layout):
    check(
        step(make, RAGGED, sq, new=3, pairs=pairs, rotary_interleaved=interleaved, **band, **LAYOUTS[layout])
    )


@pytest.mark.parametrize("sq", [1, 3, 19])
@pytest.mark.parametrize(
    "words", ["window", "window+causal", "softcap", "alibi", "sink", "alibi+softcap+sink"]
)
def test_options(make, sq, words):
    options = make.options(words.split("+"), 8, sq, 300, RAGGED, RAGGED)
    check(step(make, RAGGED, sq, new=1, page=16, softmax_scale=0.3, **options))


@pytest.mark.parametrize("seed", range(24))
def test_random_steps(make, seed):
    draw = random.Random(seed).choice
    torch.manual_seed(seed)
    ends = [draw([0, 1, 15, 64, 65, 200, 700]) for _ in range(draw([1, 2, 5]))]
    hk, sq, new = draw([1, 3]), draw([1, 1, 2, 17, 70]), draw([0, 1, 20])
    h = hk * draw([1, 2, 5, 17])
    words = [word for word in ("causal", "window", "softcap", "alibi", "sink") if draw([True, False, False])]
    options = make.options(words, h, sq, draw([0, 9, 400]), ends, ends) | {"num_splits": draw([0, 0, 1, 3])}
    layout = {"page": draw([0, 1, 16, 48, 256]), "shuffled": draw([False, True])}
    layout["pads"] = draw([None, [draw([0, 1, 66]) for _ in ends]])
    pairs = draw([0, 4]) if new else 0
    check(step(make, ends, sq, h, hk, draw([8, 64, 72, 136]), new=new, pairs=pairs, **layout, **options))


@in_fp32_on_cpu
@layouts
def test_fp32_and_any_head_dim_on_the_cpu(make, layout):
    check(step(make, RAGGED, 2, d=11, dv=3, new=2, pairs=5, **layout))


def test_more_sequences_than_the_planner_has_threads(make):
    check(step(make, [900] + [b % 5 for b in range(600)], h=2, hk=1, d=8, new=1, page=64))


@on_gpu
@pytest.mark.large
@pytest.mark.parametrize("ends", [[40000], [9000] * 8, [30000, *range(40)]], ids=len)
def test_long_sequences_in_many_splits(make, ends):
    check(step(make, ends, h=4, hk=2, d=128, new=1, page=16, sink=make.normal(4)))


@pytest.mark.parametrize("lengths", [None, 9])
def test_one_length_for_all(make, lengths):
    given = {"q": make.normal(2, 3, 4, 64), "k_cache": make.normal(3, 20, 2, 64), "cache_seqlens": lengths}
    new = {name: make.normal(2, 11, 2, 64) for name in "kv"} if lengths else {}
    check(given | new | {"v_cache": make.normal(3, 20, 2, 64), "causal": True})


def test_decoding_token_by_token_is_causal_attention(make):
    q, k, v = (make.normal(2, 40, heads, 64) for heads in (4, 2, 2))
    caches = torch.full((2, 10, 8, 2, 64), math.nan, dtype=make.dtype, device=make.device)
    table, outs = make.ints(list(range(10))).view(5, 2).T, []
    for start, end in [(0, 33), *((i, i + 1) for i in range(33, 40))]:
        new = [t[:, start:end] for t in (q, k, v)]
        options = {"cache_seqlens": start, "block_table": table, "causal": True}
        outs.append(flash_attn_with_kvcache(new[0], *caches, *new[1:], **options))
    Step(q, k, v, causal=True).assert_met_by([torch.cat(outs, 1)])


def test_one_split_gives_a_sequence_the_same_bits_in_any_batch(make):
    given = step(make, [900, 40, 2000], page=16, num_splits=1)
    alone = given | {name: given[name][:1] for name in ("q", "cache_seqlens", "block_table")}
    for among, by_itself in zip(
        flash_attn_with_kvcache(**given), flash_attn_with_kvcache(**alone), strict=True
    ):
        assert torch.equal(among[:1], by_itself)


def test_new_keys_may_be_views_of_the_cache(make):
    caches = make.normal(2, 1, 300, 2, 64)
    given = {"q": make.normal(1, 1, 2, 64), "k_cache": caches[0], "v_cache": caches[1], "cache_seqlens": 1}
    check(given | {"k": caches[1, :, :299], "v": caches[0, :, :299]})


def test_a_call_that_only_reads_takes_one_cache_twice_and_does_not_count_as_writing(make):
    with torch.inference_mode():
        frozen = make.normal(2, 50, 1, 96)
    check({"q": make.normal(2, 1, 20, 96), "k_cache": frozen, "v_cache": frozen[..., :64]})


# ---- Values out of range


def three_pages(make, length, new=0):
    """17 tokens, whose values count from 0, among NaNs."""
    k_cache, v_cache = torch.full((2, 3, 16, 1, 8), math.nan, dtype=make.dtype, device=make.device)
    k_cache[2], k_cache[0, 0] = 0, 0
    v_cache[2], v_cache[0, 0] = torch.arange(16)[:, None, None], 16
    given = {"q": torch.zeros_like(k_cache[:1, :1]), "k_cache": k_cache, "v_cache": v_cache}
    given |= {name: torch.ones_like(k_cache[:1, :new]) for name in "kv" if new}
    return given | {"block_table": make.ints([[2, 0]]), "cache_seqlens": make.ints([length])}


def test_unused_slots_do_not_reach_the_output(make):
    assert (flash_attn_with_kvcache(**three_pages(make, 17)) == 8).all()


def assert_refused_or_spoilt(make, given, message, sequence=0):
    """On a GPU the other sequences are as they were, and only their rows may be written."""
    before = [given[name].clone() for name in ("k_cache", "v_cache")]
    if reads_targets(make.device):
        with pytest.raises(ValueError, match=message):
            flash_attn_with_kvcache(**given)
        torch.testing.assert_close(
            [given["k_cache"], given["v_cache"]], before, rtol=0, atol=0, equal_nan=True
        )
        return None
    out, lse = flash_attn_with_kvcache(**given | {"return_softmax_lse": True})
    assert out[sequence].isnan().all()
    assert lse[sequence].isnan().all()
    return out


@pytest.mark.parametrize(("length", "new"), [(33, 0), (32, 1)])
def test_a_length_past_the_table_changes_no_page(make, length, new):
    given = three_pages(make, length, new)
    assert_refused_or_spoilt(make, given, rf"cache_seqlens\[0\] is {length}; .* in the 32 that a sequence")
    torch.testing.assert_close(given["k_cache"], three_pages(make, 0)["k_cache"], equal_nan=True)


@pytest.mark.parametrize("value", [-1, 10**6, -(2**31), 2**31 - 1])
@pytest.mark.parametrize(
    ("name", "sq", "layout"),
    [
        ("cache_seqlens", 1, "paged"),
        ("cache_seqlens", 40, "plain"),
        ("cache_batch_idx", 1, "indexed"),
        ("cache_leftpad", 9, "padded"),
        ("block_table", 1, "paged"),
    ],
)
def test_a_value_out_of_range_spoils_only_its_sequence(make, value, name, sq, layout):
    given = step(make, RAGGED, sq, new=1, pairs=8, **LAYOUTS[layout])
    wanted = Step(**given)
    given[name][(0, 300 // 16)[: given[name].dim()]] = value
    out = assert_refused_or_spoilt(make, given, rf"{name}\[0(, 18)?\] is {value}; it must")
    if out is not None:
        torch.testing.assert_close(out[1:].double(), wanted.expected.exact["out"][1:], atol=0.03, rtol=0.02)
        changed = (given["v_cache"].nan_to_num(7) != wanted.caches[1].nan_to_num(7)).flatten(2).any(-1)
        assert changed.sum() == (changed & wanted.written).sum() == 1


def test_a_position_past_the_rotary_tables(make):
    given = step(make, [20, 3], 4, new=1, pairs=8, causal=True)
    given |= {name: given[name][:23] for name in ("rotary_cos", "rotary_sin")}
    assert_refused_or_spoilt(
        make, given, r"rotary_cos has 23 rows; with cache_seqlens\[0\] at 20 it needs 24"
    )


def test_debugging_names_a_bad_page_on_any_device(make, monkeypatch):
    monkeypatch.setenv("TURBOFAN_DEBUG", "1")
    with pytest.raises(ValueError, match=r"block_table\[0, 1\] is 3; it must be one of k_cache's 3 pages"):
        flash_attn_with_kvcache(**three_pages(make, 17) | {"block_table": make.ints([[2, 3]])})


REFUSALS = {
    "only k is given; it needs v": lambda given: {"v": None},
    "only rotary_sin is given": lambda given: {"rotary_cos": None},
    "rotary_cos is given; it needs k and v": lambda given: {"k": None, "v": None},
    "cache_seqlens is None; with k and v": lambda given: {"cache_seqlens": None},
    "cache_seqlens is 26; it must be from 0 to 25": lambda given: {"cache_seqlens": 26},
    "cache_seqlens is -1": lambda given: {"cache_seqlens": -1},
    "num_splits is -1": lambda given: {"num_splits": -1},
    "share memory": lambda given: {"v_cache": given["k_cache"]},
    "k_cache has room for 1 sequences": lambda given: {n: given[n][:1] for n in ("k_cache", "v_cache")},
    "rotary_cos's width is 40; it must be from 0 to 32": lambda given: {
        name: given[name].repeat(1, 5) for name in ("rotary_cos", "rotary_sin")
    },
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refused_call_writes_nothing(make, message):
    given = step(make, [20, 3], new=1, pairs=8)
    before = given["k_cache"].clone()
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(**given | REFUSALS[message](given))
    torch.testing.assert_close(given["k_cache"], before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["q", "k_cache", "k"])
def test_a_gradient_is_refused(make, name):
    given = step(make, [20, 3], new=1)
    given[name].requires_grad_()
    with pytest.raises(RuntimeError, match="has no backward"):
        flash_attn_with_kvcache(**given)
    with torch.no_grad():
        flash_attn_with_kvcache(**given)


@on_gpu
@pytest.mark.parametrize(
    ("dtype", "d", "message"), [(FP32, 64, "q is float32"), (FP16, 20, "multiples of 8")]
)
def test_what_a_gpu_has_no_kernel_for(make, d, message):
    with pytest.raises(NotImplementedError, match=message):
        flash_attn_with_kvcache(**step(make, [5], d=d, new=1))


@on_gpu
def test_a_graph_is_replayed_as_the_sequences_grow(make):
    given = step(make, [500, 2], new=1, pairs=8, causal=True)
    given["cache_seqlens"] -= 2
    flash_attn_with_kvcache(**given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = flash_attn_with_kvcache(**given)
    for _ in range(4):
        given["cache_seqlens"] += 1
        given["k"].normal_()
        check(given, lambda **_: graph.replay() or results)


@pytest.mark.parametrize("dtype", [BF16], ids=str)
def test_a_compiled_step_takes_a_growing_int_and_writes_in_place(make, fresh_compiler):
    compiled = torch.compile(turbofan.flash_attn_with_kvcache, fullgraph=True)
    given = step(make, [30, 30], new=1)
    for length in (30, 31, 32):
        wanted = Step(**given | {"cache_seqlens": length})
        with torch.compiler.set_stance("fail_on_recompile" if length == 32 else "default"):
            wanted.assert_met_by(compiled(**given | {"cache_seqlens": length}))
        assert torch.equal(given["v_cache"][:, length], given["v"][:, 0])
