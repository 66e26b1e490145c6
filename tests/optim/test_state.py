"""AdamW on state in 16 bits: every element against float64, with the formats decoded here."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.optim.reference import draw_gradients, joined, parameters
from turbofan.ops._optim import Scaling, State, adamw
from turbofan.optim import AdamW

FP32, BF16, FP16, REMAINDERS = torch.float32, torch.bfloat16, torch.float16, torch.int16
LAST_PLACE = {FP32: 0, REMAINDERS: 0, BF16: 2**-7, FP16: 2**-10}  # at most, of a value
GROUP, CHUNK = 128, 16384
SIZES = [0, 1, 127, 129, 1024, 1027, CHUNK + 2051]
LR, BETAS, EPS, DECAY = 0.01, (0.9, 0.99), 1e-6, 0.1


def decoded(state, param):
    values, scales = state
    if values.dtype == REMAINDERS:
        return joined(param, values).double()
    return values.double() * (1 if scales is None else scales.repeat_interleave(GROUP)[: len(values)])


def encoded(values, dtype, param):
    return State.empty(param, dtype).copy_(State(values), param)


def within_a_gap(t, offset):
    """The same values at another alignment, between elements that must keep their bits."""
    flat = t.new_full((offset + len(t) + 8,), 3)
    return flat[offset:][: len(t)].copy_(t)


def assert_gaps_are_whole(t):
    assert (t._base[: t.storage_offset()] == 3).all()
    assert (t._base[-8:] == 3).all()


class Entry:
    def __init__(self, device, size, dtype, gradient, master, m, v, offset=0):
        weight = torch.randn(size).to(device)
        self.param = within_a_gap(weight.to(dtype), offset)
        self.grad = within_a_gap(weight.to(gradient), offset)
        given = [(weight, master), (weight * 0, m), (weight * 0, v)]
        states = [encoded(values, kind, self.param) for values, kind in given]
        self.states = [State(within_a_gap(values, offset), scales) for values, scales in states]
        if dtype == FP32:
            self.states[0] = State(self.param)
        self.step = torch.zeros((), device=device)

    def values(self):
        return [decoded(state, self.param) for state in self.states]


def step(entries, betas=BETAS, lr=LR, decay=DECAY, scaling=Scaling(), skip=None, trusts=True):  # noqa: B008
    adamw(
        [entry.param for entry in entries],
        [entry.grad for entry in entries],
        *([entry.states[i].values for entry in entries] for i in range(3)),
        [entry.step for entry in entries],
        [None],
        [len(entries), lr, *betas, EPS, decay, True],
        *scaling,
        skip,
        trusts,
        [state.scales for entry in entries for state in entry.states if state.scales is not None],
    )


def expected_of(weight, m, v, grad, steps):
    """By torch's AdamW."""
    weight.grad = grad
    adam = torch.optim.AdamW([weight], LR, BETAS, EPS, DECAY)
    adam.state[weight] = {"step": torch.tensor(float(steps)), "exp_avg": m, "exp_avg_sq": v}
    adam.step()
    return weight, m, v


def step_and_check(entries, loss_scale=1.0):
    expected = []
    for entry in entries:
        entry.grad.copy_(torch.randn(len(entry.grad)) * loss_scale)
        expected.append(expected_of(*entry.values(), entry.grad.double() / loss_scale, entry.step))
    step(entries, scaling=Scaling([torch.tensor(loss_scale)]))
    for entry, exact in zip(entries, expected, strict=True):
        for state, found, wanted, slack in zip(
            entry.states, entry.values(), exact, (1, 1, 0.01), strict=True
        ):
            last_place = LAST_PLACE[state.values.dtype]
            torch.testing.assert_close(found, wanted, rtol=last_place + 1e-6, atol=1e-7 * slack)
            assert_gaps_are_whole(state.values)
        weight = entry.values()[0].float()
        if entry.states[0].values.dtype == REMAINDERS:  # a tie may have gone the other way
            weight = (weight.view(torch.int32) | 1).view(FP32)
        assert torch.equal(entry.param, weight.to(entry.param.dtype))
        assert_gaps_are_whole(entry.param)


# The parameter, its gradient, its master weight, and the moments.
FORMATS = [
    (BF16, BF16, REMAINDERS, BF16, BF16),
    (BF16, FP32, REMAINDERS, FP32, FP32),
    (BF16, FP32, FP16, FP16, FP16),
    (FP16, FP16, FP32, FP16, BF16),
    (FP16, FP32, FP16, BF16, FP32),
    (FP32, BF16, FP32, FP32, FP16),
]


@pytest.mark.parametrize("formats", FORMATS, ids=lambda formats: "-".join(str(t)[6:] for t in formats))
@pytest.mark.parametrize("offset", [0, 1])
def test_sizes(device, formats, offset):
    sizes = SIZES + [4099 * 1025] * (device == "cuda")
    entries = [Entry(device, size, *formats, offset) for size in sizes]
    for loss_scale in (1.0, 64.0, 1.0):
        step_and_check(entries, loss_scale)


def test_every_format_in_one_call(device):
    moments = itertools.product([FP32, BF16, FP16], repeat=2)
    formats = itertools.product([FP32, BF16, FP16, REMAINDERS], moments)
    entries = [Entry(device, 1030, BF16, BF16, master, *pair) for master, pair in formats]
    step_and_check(entries)
    before = [entry.values() for entry in entries]
    step(entries, skip=torch.ones(()))
    torch.testing.assert_close([entry.values() for entry in entries], before, rtol=0, atol=0)
    step_and_check(entries)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_rounding_has_no_bias(device, dtype):
    """Each moment lies a quarter of the way from one neighbour to the next."""
    entry = Entry(device, 20000, BF16, FP32, FP32, dtype, dtype)
    place = LAST_PLACE[dtype]
    lower = (1 + torch.randint(int(1 / place), (20000,)) * place) * 2.0 ** torch.randint(-8, 8, (20000,))
    gap = 2 ** lower.log2().floor() * place
    entry.grad.copy_(-lower - gap * (0.2 + 0.1 * torch.rand(20000)))
    step([entry], betas=(0.0, 0.0))
    went_up = (-entry.values()[1].cpu() - lower) / gap
    assert went_up.unique().tolist() == [0, 1]
    assert went_up.mean().item() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_long_run_does_not_stall(device, dtype):
    """To nearest, neither this second moment nor this fp16 weight would ever move."""
    entry = Entry(device, 2048, BF16, FP32, FP16, dtype, dtype)
    start = 1.25 + torch.rand(2048, device=device) / 2
    entry.states[0].copy_(State(start), entry.param)
    entry.states[2].copy_(State(start), entry.param)
    entry.grad.zero_()
    before = entry.values()
    for _ in range(1000):
        step([entry], betas=(0.9, 0.9998), lr=1e-4, decay=1.0)
    for i, rate in ((0, 0.9999), (2, 0.9998)):
        ratios = entry.values()[i] / before[i] / rate**1000
        assert ratios.mean().item() == pytest.approx(1, abs=0.015)
        assert ratios.std() < 0.05


def test_the_bits_do_not_depend_on_the_sharding(device):
    whole = Entry(device, 3000, BF16, FP32, REMAINDERS, BF16, FP16)
    parts = [Entry(device, size, BF16, FP32, REMAINDERS, BF16, FP16, 1) for size in (1001, 1999)]
    for part, param, rest in zip(
        parts, whole.param.split([1001, 1999]), whole.states[0].values.split([1001, 1999]), strict=True
    ):
        part.param.copy_(param)
        part.states[0].values.copy_(rest)
    for _ in range(3):
        # Few bits, and powers of two below, so that no fused multiply-add changes a result.
        whole.grad.copy_(torch.randint(-2000, 2000, (3000,)))
        for part, grad in zip(parts, whole.grad.split([1001, 1999]), strict=True):
            part.grad.copy_(grad)
        step([whole, *parts], betas=(0.5, 0.5))
    for i in (1, 2):
        assert torch.equal(whole.values()[i], torch.cat([part.values()[i] for part in parts]))


@pytest.mark.parametrize("size", [0, 1, 300, CHUNK + 5])
def test_fp16_has_the_range_of_fp32(device, size):
    exponents = torch.randint(-100, 100, (size // GROUP + 1,)).repeat_interleave(GROUP)[:size]
    signs = torch.randn(size).sign()
    values = (signs * (1 + torch.rand(size)) * 2.0 ** (exponents + torch.randint(-25, 1, (size,)))).to(device)
    state = encoded(values, FP16, values)
    largest = F.pad(values.abs(), (0, -size % GROUP)).view(-1, GROUP).amax(1)
    assert torch.equal(
        state.scales, torch.ldexp(torch.ones_like(largest).double(), largest.frexp()[1] - 15).float()
    )
    assert torch.equal(state.values, (values / state.scales.repeat_interleave(GROUP)[:size]).half())
    widened = State.empty(values, FP32).copy_(state, values).values
    assert torch.equal(widened.double(), decoded(state, values))
    assert torch.equal(decoded(encoded(widened, FP16, values), values), widened.double())


def test_fp16_keeps_what_is_tiny_or_not_finite_apart(device):
    values = torch.tensor([1.0, 1e-30, -1e-30, 0.0, torch.inf, torch.nan], device=device)
    expected = torch.tensor([1.0, 2.0**-38, -(2.0**-38), 0.0, torch.inf, torch.nan]).double()
    found = decoded(encoded(values, FP16, values), values).cpu()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_remainders_are_the_weights_low_bits(device):
    bits = torch.randint(-(2**31), 2**31, (5000,)).int()
    bits[::3] = bits[::3] & ~0xFFFF | 0x8000  # ties
    weight = bits.view(FP32).nan_to_num(1.0, 1.0, 1.0).to(device)
    bits = weight.view(torch.int32)
    away = ((bits + 0x8000) >> 16).short().view(BF16)
    state = encoded(weight, REMAINDERS, away)
    assert torch.equal(state.values, bits.short())
    assert torch.equal(State.empty(away, FP32).copy_(state, away).values, weight)
    # Beside a parameter that a plain optimiser has rounded, half of the ties lose their last bit.
    even = weight.bfloat16()
    lost = bits - joined(even, encoded(weight, REMAINDERS, even).values).view(torch.int32)
    assert torch.equal(lost, (even != away).int())


def test_an_edit_beside_a_remainder_stays_a_number(device):
    entry = Entry(device, 6, BF16, FP32, REMAINDERS, BF16, BF16)
    entry.param.copy_(torch.tensor([0.0, -0.0, -torch.inf, 7.0, 1.0, 1.0]))
    entry.states[0].values.copy_(torch.tensor([-5, -5, 5, -5, 0, 0]))
    entry.grad.copy_(torch.tensor([0, 0, 0, 0, torch.nan, torch.inf]))
    step([entry], decay=0.0)
    assert entry.param[:4].tolist() == [0, 0, -torch.inf, 7]
    assert entry.param[4:].isnan().all()


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
def test_adamw_with_bf16_moments(device, dtype):
    """With a transposed parameter, and an edit."""
    params = parameters([(40, 33), (1030,)], dtype, device)
    params[0].data = params[0].data.mT
    optimizer = AdamW(params, LR, BETAS, EPS, DECAY, moment_dtype=BF16)
    draw_gradients(params)
    optimizer.step()

    def values(param):
        state = optimizer.state[param]
        return [
            state.get(name, param).detach().double() for name in ("master_param", "exp_avg", "exp_avg_sq")
        ]

    draw_gradients(params)
    before = [values(param) for param in params]
    params[1].data[5::2] = before[1][0][5::2] = 0.375
    optimizer.step()
    for param, earlier in zip(params, before, strict=True):
        (weight, *moments), exact = values(param), expected_of(*earlier, param.grad.double(), 1)
        torch.testing.assert_close(weight, exact[0], rtol=1e-6, atol=1e-7)
        torch.testing.assert_close(moments, list(exact[1:]), rtol=2**-7, atol=1e-7)
        assert optimizer.state[param]["exp_avg"].dtype == optimizer.state[param]["exp_avg_sq"].dtype == BF16


@pytest.mark.parametrize(
    ("index", "spoil", "error", "words"),
    [
        (1, lambda s: State(s.values.short()), TypeError, "exp_avg is torch.int16"),
        (2, lambda s: State(s.values), TypeError, "float16 with scales"),
        (2, lambda s: State(s.values, s.scales[1:]), ValueError, "scales has shape"),
        (2, lambda s: State(s.values, s.scales.half()), TypeError, "scales is torch.float16"),
        (0, lambda s: State(s.values.short()), TypeError, "a weight is torch.int16"),
    ],
)
def test_a_refused_state_writes_nothing(index, spoil, error, words):
    good, bad = entries = [Entry("cpu", 300, FP16, FP32, FP32, BF16, FP16) for _ in range(2)]
    bad.states[index] = spoil(bad.states[index])
    with pytest.raises(error, match=words):
        step(entries)
    assert good.step == 0
