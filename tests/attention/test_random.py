"""Seeded Hypothesis tests over shapes, strides and combinations of options, on every back end."""

import hypothesis
import pytest
import torch
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st

from tests.attention.cases import BF16, FP16, FP32, LAYOUTS, TUNED_DIMS, check, off_by_one, on_gpu, stored_as

LENGTHS = st.one_of(
    st.integers(1, 20), st.sampled_from([63, 64, 65, 127, 128, 129, 191, 192, 193, 257]), st.integers(0, 280)
)
DIMS = st.one_of(st.sampled_from(TUNED_DIMS), st.tuples(st.integers(1, 256), st.integers(1, 256)))
REACH = st.one_of(st.just(-1), st.integers(0, 5), st.integers(0, 300))

ANY_FORM = [
    "causal",
    "window",
    "seqlens_q",
    "seqlens_k",
    "sink",
    "softcap",
    "alibi",
    "dropout",
    "scale",
    "deterministic",
    "dlse",
]
DENSE_ONLY = ["mask", "bias", "probs"]
LIKELY_IN_CUDNN = ["causal", "scale", "seqlens_q", "seqlens_k"]


def restrided(draw, t):
    kind = draw(st.sampled_from([*LAYOUTS, "hbsd", "bdsh", "offset", "slice"]))
    if kind == "offset":
        return off_by_one(t)
    if kind == "slice":
        return torch.nn.functional.pad(t, (0, draw(st.sampled_from([3, 8]))), value=torch.nan)[
            ..., : t.shape[-1]
        ]
    return stored_as(t, kind)


def broadcast_matrix(draw, fill, sizes):
    shape = [size if draw(st.booleans()) else 1 for size in sizes]
    kind = draw(st.sampled_from(["dense", "aligned rows", "transposed"]))
    if kind == "aligned rows":
        return fill(*shape[:3], shape[3] + -shape[3] % 8)[..., : shape[3]]
    return fill(*shape) if kind == "dense" else fill(*shape[::-1]).permute(3, 2, 1, 0)


@st.composite
def problems(draw, make, packed, choices, dims=DIMS):
    b, hk, (d, dv) = draw(st.integers(1, 3)), draw(st.integers(1, 2)), draw(dims)
    h = hk * draw(st.integers(1, 3 if hk == 1 else 2))
    rooms = {side: [draw(LENGTHS) for _ in range(b)] if packed else [draw(LENGTHS)] * b for side in "qk"}
    sizes = (b, h, rooms["q"][0], rooms["k"][0])
    # Hypothesis varies earlier examples a little, which would leave some options almost untried.
    torch.manual_seed(hash((draw(st.integers(0, 2**32)), *sizes, d, dv)))
    words = [word for word in choices if torch.rand(()) < 0.35]

    def lengths(side):
        return make.ints([draw(st.integers(0, room)) for room in rooms[side]])

    def bias():
        dtype = draw(st.sampled_from([make.dtype, FP32]))
        values = broadcast_matrix(draw, lambda *shape: make.normal(*shape, dtype=dtype), sizes)
        if draw(st.booleans()):
            values.masked_fill_(make.coins(*values.shape, chance=0.2), torch.finfo(dtype).min)
        return {"bias": values, "bias_before_scale": draw(st.booleans())}

    drawn = {
        "window": lambda: {"window_size": (draw(REACH), draw(REACH))},
        "seqlens_q": lambda: {"seqlens_q": lengths("q")},
        "seqlens_k": lambda: {"seqlens_k": lengths("k")},
        "softcap": lambda: {"softcap": draw(st.sampled_from([1.0, 30.0]))},
        "scale": lambda: {"softmax_scale": draw(st.sampled_from([0.01, 0.1, 0.25]))},
        "dropout": lambda: {"dropout_p": draw(st.sampled_from([0.1, 0.6])), "dropout_seed": make.seeds(b, h)},
        "mask": lambda: {"mask": broadcast_matrix(draw, make.coins, sizes)},
        "bias": bias,
    }
    given = {name: value for word in words if word in drawn for name, value in drawn[word]().items()}
    given["words"] = "+".join(["plain", *(word for word in words if word not in drawn)])
    if "bias" in words and "deterministic" in words and given["bias"].shape[3] == 1:
        given["frozen"] = ["bias"]  # A GPU refuses this gradient.

    if packed:
        padding = {end: draw(st.sampled_from([0, 1, 130])) for end in ("before", "after")}
        problem = make.packed(rooms["q"], rooms["k"], h, hk, d, dv, **padding, **given)
    else:
        problem = make.dense(b, *sizes[2:], h, hk, d, dv, **given)
    return problem | {name: restrided(draw, problem[name]) for name in ("q", "k", "v", "dout")}


def summary(problem):
    return {
        name: (t.tolist() if "seqlens" in name else (t.dtype, tuple(t.shape), t.stride()))
        if torch.is_tensor(t)
        else t
        for name, t in problem.items()
    }


def for_examples(strategy, test, seed, count):
    """Failures are not shrunk: that takes hundreds of runs, and the examples are small already."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @hypothesis.given(strategy.map(lambda problem: lambda: problem))
    def each(example):
        hypothesis.note(summary(example()))
        test(example())

    each()


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [(b, dtype) for b in ("native", "portable", "unfused") for dtype in (BF16, FP16)] + [("auto", FP32)],
    ids=str,
)
def test_any_problem(make, backend, packed):
    strategy = problems(make, packed, ANY_FORM if packed else ANY_FORM + DENSE_ONLY)
    seed = [BF16, FP16, FP32].index(make.dtype)
    for_examples(strategy, lambda problem: check(problem | {"backend": backend}), seed, 30 if packed else 50)


@on_gpu
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("choices", [LIKELY_IN_CUDNN, ANY_FORM + DENSE_ONLY], ids=["usual", "any"])
def test_cudnn_is_right_or_refuses(make, choices):
    """Few examples, since cuDNN builds a plan for each."""
    accepted = []

    def right_or_refused(problem):
        try:
            accepted.append(check(problem | {"backend": "cudnn"}))
        except NotImplementedError as refusal:
            if "cudnn" not in str(refusal).lower():
                raise

    strategy = problems(make, False, choices, st.sampled_from([(64, 64), (128, 128), (96, 64)]))
    for_examples(strategy, right_or_refused, [BF16, FP16].index(make.dtype), 6)
    assert accepted or choices is not LIKELY_IN_CUDNN
