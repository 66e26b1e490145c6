"""The dropout mask that kernels/shared/dropout.h describes, from Philox as its authors define it."""

import math

import torch

WORD = 0xFFFFFFFF
LEVELS = 1 << 15


def philox(counter, key, rounds=7):
    """Philox4x32 on int64 tensors that hold 32-bit words. Products wrap, which keeps their 64 bits."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(rounds):
        p0, p2 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (p2 >> 32 & WORD) ^ c1 ^ k0, p2 & WORD, (p0 >> 32 & WORD) ^ c3 ^ k1, p0 & WORD
        k0, k1 = (k0 + 0x9E3779B9) & WORD, (k1 + 0xBB67AE85) & WORD
    return c0, c1, c2, c3


def kept(seeds, chance, sq, sk):
    """Bool `[batch, heads, sq, sk]`, for int64 seeds `[batch, heads]`."""
    query_blocks, key_blocks, lanes = (
        torch.arange(count, device=seeds.device) for count in (math.ceil(sq / 16), math.ceil(sk / 16), 32)
    )
    seeds = seeds[:, :, None, None, None]
    counter = key_blocks[:, None], seeds & WORD, 32 * query_blocks[:, None, None] + lanes, seeds >> 32 & WORD
    words = philox(counter, (0, 0))
    query, key = torch.arange(sq, device=seeds.device)[:, None], torch.arange(sk, device=seeds.device)
    q, k = query % 16, key % 16
    word = torch.stack(words, -1)[:, :, query // 16, key // 16, q % 8 * 4 + k % 8 // 2, q // 8 + 2 * (k // 8)]
    draw = (word >> 16 * (k % 2)) % LEVELS
    return draw >= math.floor(chance * LEVELS + 0.5)
