"""Offsets of groups, and the sort of routes."""

import pytest
import torch
import torch.nn.functional as F

import turbofan  # noqa: F401
from tests.permute import reference

ops = torch.ops.turbofan
pytestmark = pytest.mark.usefixtures("nan_filled_memory")

BAD_SIZES = [
    ([3, -1, 2], r"group_sizes\[1\] is -1; it must not be negative", [0, 3, 3, 5]),
    ([6, 5, 1], r"group_sizes\[1\] is 5; it must be at most 4", [0, 6, 10, 10]),
    ([1, 2**32 + 1], r"group_sizes\[1\] is 4294967297", [0, 1, 10]),
    ([2**63 - 1, 2**63 - 1, 4], r"group_sizes\[0\] is 9223372036854775807", [0, 10, 10, 10]),
]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("count", [1, 7, 1024, 2500])
def test_offsets(device, dtype, count):
    sizes = torch.randint(0, 9, (count, 3), device=device, dtype=dtype)[:, 1]
    expected = F.pad(sizes.cumsum(0), (1, 0)).int()
    for spare in (0, 5):
        assert torch.equal(ops._group_offsets(sizes, int(sizes.sum()) + spare), expected)


@pytest.mark.large
@pytest.mark.parametrize(("sizes", "message", "_"), BAD_SIZES)
def test_a_bad_size_is_named(device, sizes, message, _, monkeypatch):
    if device != "cpu":
        monkeypatch.setenv("TURBOFAN_DEBUG", "1")
    with pytest.raises(ValueError, match=message):
        ops._group_offsets(torch.tensor(sizes, device=device), 10)


@pytest.mark.gpu
def test_a_gpu_keeps_bad_sizes_in_order_and_range():
    for sizes, _, offsets in BAD_SIZES:
        assert ops._group_offsets(torch.tensor(sizes, device="cuda"), 10).tolist() == offsets
    sizes = torch.full((65536,), 2**31 - 1, device="cuda", dtype=torch.int32)
    assert ops._group_offsets(sizes, 2**30).tolist() == [0] + [2**30] * 65536


def assert_sorts(experts, count):
    weights = torch.randn(experts.shape, device=experts.device)
    expected = reference.sort_routes(experts, weights, count)
    torch.testing.assert_close(ops._sort_routes(experts, weights, count), expected, rtol=0, atol=0)
    torch.testing.assert_close(ops._sort_routes(experts, None, count)[:3], expected[:3], rtol=0, atol=0)


ROUTINGS = {
    "even": lambda experts, count: experts,
    "one expert": lambda experts, count: torch.full_like(experts, count - 1),
    "some dropped": lambda experts, count: experts * 2 - count // 2 - 1,
    "all dropped": lambda experts, count: experts + count,
    "int32 and strided": lambda experts, count: (experts.int() - 1).t().contiguous().t(),
    "past 32 bits": lambda experts, count: experts + (torch.randint_like(experts, -1, 2) << 32),
}


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(
    ("tokens", "top_k", "count"), [(0, 2, 4), (5, 0, 4), (1, 1, 1), (171, 3, 16), (128, 8, 5), (700, 2, 300)]
)
def test_sort(device, tokens, top_k, count, routing):
    assert_sorts(ROUTINGS[routing](torch.randint(count, (tokens, top_k), device=device), count), count)


@pytest.mark.large
@pytest.mark.parametrize("routing", ["one expert", "some dropped"])
@pytest.mark.parametrize(("tokens", "top_k", "count"), [(24576, 8, 128), (9001, 3, 8192), (262147, 5, 64)])
def test_sort_of_many(device, tokens, top_k, count, routing):
    test_sort(device, tokens, top_k, count, routing)


def test_refusals():
    experts = torch.zeros(3, 2, dtype=torch.int32)
    for count in (0, 8193):
        with pytest.raises(ValueError, match=f"number of experts is {count}; it must be from 1 to 8192"):
            ops._sort_routes(experts, None, count)
    with pytest.raises(ValueError, match="number of routes is 2147483648"):
        ops._sort_routes(experts[:1].expand(2**30, 2), None, 4)
    with pytest.raises(TypeError, match=r"experts is torch\.int16; it must be int32 or int64"):
        ops._sort_routes(experts.short(), None, 4)
    with pytest.raises(ValueError, match=r"weights has shape \[2, 3\]; it must have \[3, 2\]"):
        ops._sort_routes(experts, torch.ones(2, 3), 4)
    with pytest.raises(ValueError, match="there are 0 groups"):
        ops._group_offsets(experts[0, :0], 4)
