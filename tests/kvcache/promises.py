"""This family's rows of tests/promises/table.py."""

import torch

from tests.kvcache.reference import Step
from tests.promises.calls import Operator, Promise
from tests.promises.parts import activations, counting, exempt

INFERENCE = "It writes `k` and `v` to the caches, and raises if a gradient is needed"
MEAN = "Its output is a mean of the values, and so fits"


def arguments(make, b, s):
    inputs = {"q": activations(make, b, s, 8, 64)}
    inputs |= {name: make.normal(b, 2 * s + 5, 4, 64) for name in ("k_cache", "v_cache")}
    inputs |= {name: activations(make, b, s, 4, 64) for name in "kv"}
    return inputs | {
        "cache_seqlens": s + 4 - counting(make, b) % 3,
        "causal": True,
        "return_softmax_lse": True,
    }


def judge(given, found, incoming):
    Step(**given).assert_met_by(found.values())


def optional(make, given):
    b, rows = given["k_cache"].shape[:2]
    return {
        "rotary_cos": make.normal(rows, 8),
        "rotary_sin": make.normal(rows, 8),
        "cache_batch_idx": counting(make, b).flip(0),
        "cache_leftpad": counting(make, b) + 1,
        "block_table": counting(make, b).roll(1)[:, None],
        "alibi_slopes": counting(make, 8, torch.float32) / 100,
        "sink": make.normal(8),
        "window_size": (60, 2),
    }


ROWS = [
    Operator(
        "flash_attn_with_kvcache",
        arguments,
        judge,
        writes=("k_cache", "v_cache"),
        takes_fp32_on_a_gpu=False,
        optional=optional,
        others=lambda make, given: {"window_size": (2, 0)},
        exempt=exempt(INFERENCE, Promise.UNTOUCHED, Promise.BACKWARD) | exempt(MEAN, Promise.OVERFLOW),
        hints={"num_splits": "It only fixes the order of sums"},
    )
]
