"""The reference itself: it agrees with torch where torch has the option, and its bound catches faults."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.attention import dropout_reference
from tests.attention import reference as attention_reference
from tests.attention.cases import BF16, FP16, FP32, Maker, expected_of, run
from tests.support.watcher import Watcher


def test_philox_gives_its_published_answers():
    zero = torch.tensor(0)
    for rounds, words in (
        (7, [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]),
        (10, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ):
        assert [int(word) for word in dropout_reference.philox([zero] * 4, [zero] * 2, rounds)] == words


def test_the_reference_agrees_with_torch():
    problem = Maker("cpu", torch.float64).dense(2, 30, 41, 4, 2, 16, 24, "mask+bias", softmax_scale=0.3)

    def torchs(q, k, v, bias, mask, softmax_scale):
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        bias = bias.masked_fill(~mask, -math.inf)
        return scaled_dot_product_attention(q, k, v, bias, scale=softmax_scale, enable_gqa=True).transpose(
            1, 2
        )

    ours, theirs = (
        attention_reference.results(f, **problem) for f in (attention_reference.attention, torchs)
    )
    torch.testing.assert_close(ours, theirs)


def test_a_packed_batch_is_its_sequences_one_by_one():
    problem = Maker("cpu", torch.float64).packed([5, 9], [7, 3], 2, 1, 8, words="causal", before=2, after=1)
    whole = run(problem, attention_reference.attention)
    for queries, keys in ((slice(2, 7), slice(2, 9)), (slice(7, 16), slice(9, 12))):
        rows = {"q": queries, "dout": queries, "k": keys, "v": keys}
        alone = run(
            {n: problem[n][None, r] for n, r in rows.items()} | {"causal": True},
            attention_reference.attention,
        )
        for name, r in {"out": queries, "dq": queries, "dk": keys, "dv": keys}.items():
            torch.testing.assert_close(whole[name][r], alone[name][0])


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_the_bound_catches_a_small_error_in_any_result(dtype):
    problem = Maker("cpu", dtype).dense(2, 70, 90, 4, 2, 64, words="causal+bias+sink+dropout+probs+dlse")
    expected = expected_of(problem)
    rounded = {
        n: t.to(FP32 if n in ("lse", "probs") else expected.unfused[n].dtype)
        for n, t in expected.exact.items()
    }
    expected.assert_met_by(rounded)
    assert len(rounded) == 8
    for name, t in rounded.items():
        for wrong in (t * 1.05, t.masked_fill(t == t.max(), math.nan)):
            with pytest.raises(AssertionError, match=f"^{name}: error"):
                expected.assert_met_by(rounded | {name: wrong})


def test_the_watcher_reaches_the_operators_own_memory(make):
    with Watcher() as watcher:
        assert torch.empty(3, device=make.device).isnan().all()
        results = run(make.dense(1, 5, 7, 2, 1, 64))
    assert {t.shape for t in results.values()} <= set(watcher.allocations)
