"""Delayed scaling's two operators, against a history that is kept in Python lists."""

import math
import struct

import pytest
import torch

import quantize_reference as formats

OPS = torch.ops.turbofan


class ListHistory:
    def __init__(self, length, most_recent, margin):
        self.in_force, self.rows = [0, 0, 0], [[0] * length for _ in range(3)]
        self.most_recent, self.margin = most_recent, margin

    def predicted(self, row):
        return (self.rows[row][0] if self.most_recent else max(self.rows[row])) * 2.0**self.margin

    def for_forward(self, weight):
        bits = (struct.unpack("i", struct.pack("f", value))[0] for value in weight.diagonal().tolist())
        checksum = sum(bits) % 16777213
        return self.in_force if checksum == self.in_force[2] else [*map(self.predicted, (0, 1)), checksum]

    def record(self, used, seen):
        for row, amax in enumerate(amax if math.isfinite(amax) else 0 for amax in seen):
            if row < 2 and used[2] == self.in_force[2]:
                self.rows[row][0] = max(self.rows[row][0], amax)
            else:
                self.rows[row] = [amax, *self.rows[row][:-1]]
        self.in_force = used

    def state(self):
        return [[first, *row] for first, row in zip(self.in_force, self.rows, strict=True)]


def check_steps(weight, length, most_recent, margin):
    """Starts from a full history. Steps have two microbatches, and the second step overflows."""
    expected = ListHistory(length, most_recent, margin)
    expected.rows = (4 * torch.randn(3, length)).exp2().tolist()
    state = torch.tensor(expected.state(), device=weight.device)
    for microbatch in range(6):
        if microbatch % 2 == 0:
            weight.mul_(0.75)
        used = OPS._amaxes_in_force(weight, state, most_recent, margin)
        assert used.tolist() == expected.for_forward(weight)
        assert state.tolist() == expected.state()

        dy = torch.randn(5, 16, device=weight.device)
        amaxes = (4 * torch.randn(2, device=weight.device)).exp2()
        if microbatch in (2, 3):
            amaxes[microbatch - 2] = math.nan if microbatch == 2 else math.inf
        scale = OPS._quantize_and_record(dy, True, False, True, state, most_recent, margin, used, *amaxes)[1]
        assert scale.item() == formats.fp8_scale(torch.tensor(expected.predicted(2)), formats.E5M2)
        expected.record(used.tolist(), [*amaxes.tolist(), dy.abs().max().item()])
        assert state.tolist() == expected.state()


@pytest.mark.parametrize(("most_recent", "margin"), [(True, 0), (False, 2), (False, -1)])
@pytest.mark.parametrize("length", [1, 2, 85, 256, 1024])
def test_lengths_and_predictions(device, length, most_recent, margin):
    check_steps(torch.randn(9, 16, device=device), length, most_recent, margin)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("view", ["whole", "transposed", "strided", "expanded", "negative", "empty"])
def test_the_checksum_of_any_weight(device, dtype, view):
    weight = torch.randn(700, 530, device=device).to(dtype)
    weight = {
        "whole": weight,
        "transposed": weight.T,
        "strided": weight[3::2, 1::5],
        "expanded": weight[:1].expand(300, 530),
        "negative": -weight.abs(),
        "empty": weight[:0],
    }[view]
    state = torch.full((3, 2), 0.5, device=device)
    checksum = ListHistory(1, True, 0).for_forward(weight)[2]
    assert OPS._amaxes_in_force(weight, state, True, 1).tolist() == [1, 1, checksum]


@pytest.mark.parametrize(
    ("state", "margin", "error", "message"),
    [
        (torch.zeros(3, 2).double(), 0, TypeError, "history is torch.float64; it must be torch.float32"),
        (torch.zeros(2, 2), 0, ValueError, r"history has shape \[2, 2\]"),
        (torch.zeros(3, 4)[:, :2], 0, ValueError, r"strides \[4, 1\]; it must be a contiguous"),
        (torch.zeros(3, 2, device="meta"), 0, ValueError, "history is on meta"),
        (torch.zeros(3, 1), 0, ValueError, "the history's length is 0"),
        (torch.zeros(3, 2), 128, ValueError, "margin is 128; it must be from -126 to 127"),
    ],
)
def test_bad_histories_are_refused(state, margin, error, message):
    with pytest.raises(error, match=message):
        OPS._amaxes_in_force(torch.ones(4, 4), state, True, margin)
