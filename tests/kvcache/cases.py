"""Makes steps over a cache, and checks them. Whatever a step may not read holds NaN, or a page of -1."""

import math

import torch

import turbofan
from tests.kvcache.reference import Step
from tests.rope.reference import tables
from tests.support.reference import as_tuple
from tests.support.watcher import Watcher


def step(
    make, ends, sq=1, h=8, hk=2, d=64, dv=None, new=0, page=0, pads=None, pairs=0, shuffled=False, **options
):
    """`ends` are the cache_seqlens, `page` is a page's size or 0, and `pairs` how many the rotation turns."""
    batch, dv = len(ends), dv or d
    slots, room = batch + 2 * shuffled, max([*ends, *(pads or [])], default=0) + new + 5
    size = page or room
    width = -(-room // size)
    table = (torch.randperm(slots * width) if page else torch.arange(slots)).view(slots, width)
    index = torch.randperm(slots)[:batch] if shuffled else torch.arange(batch)

    caches = [torch.full((slots * width, size, hk, dim), math.nan) for dim in (d, dv)]
    used = torch.zeros(slots, width, dtype=torch.bool)
    left = options.get("window_size", (-1, -1))[0]
    for b, end in enumerate(ends):
        first = max(pads[b] if pads else 0, end + new - sq - left if left >= 0 else 0)
        old = torch.arange(min(first, end), end)
        used[index[b], torch.arange(min(first, end), end + new) // size] = True
        for cache in caches:
            cache[table[index[b], old // size], old % size] = torch.randn(len(old), *cache.shape[2:])

    given = {"q": make.normal(batch, sq, h, d), "cache_seqlens": make.ints(ends), "return_softmax_lse": True}
    given["k_cache"], given["v_cache"] = (cache.to(make.device, make.dtype) for cache in caches)
    if new:
        given |= {"k": make.normal(batch, new, hk, d), "v": make.normal(batch, new, hk, dv)}
    if pairs:
        given["rotary_cos"], given["rotary_sin"] = tables(make, [room + sq], pairs, make.dtype)
    if page:
        given["block_table"] = table.where(used, -1).to(make.device, torch.int32)
    if pads:
        given["cache_leftpad"] = make.ints(pads)
    if shuffled:
        given["cache_batch_idx"] = make.ints(index.tolist())
    return given | options


def check(given, function=turbofan.flash_attn_with_kvcache):
    """Holds the results to the accuracy promise, and the caches to their bits, but for turns' rounding."""
    wanted = Step(**given)
    with Watcher():
        results = as_tuple(function(**given))
    wanted.assert_met_by(results)
    keys = given["k_cache"].clone()
    if "rotary_cos" in given:
        eps = torch.finfo(keys.dtype).eps
        torch.testing.assert_close(
            keys[wanted.written], wanted.caches[0][wanted.written], rtol=eps, atol=1e-6
        )
        keys[wanted.written] = wanted.caches[0][wanted.written]
    torch.testing.assert_close([keys, given["v_cache"]], wanted.caches, rtol=0, atol=0, equal_nan=True)
    return results
