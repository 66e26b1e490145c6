"""Launches the GPU kernels on small, ragged shapes: a program to run under compute-sanitizer.

The tests spend most of their time in the references, which the sanitizer slows down as well.
Arguments name the families to launch; without any, all are.
"""

import contextlib
import os
import sys
from unittest import mock

import torch
import torch.distributed as dist

import turbofan
from tests.attention.cases import BF16, FP16, TUNED_DIMS, Maker, run
from tests.attention.fp8_reference import attend_fp8
from tests.collective.cases import every_option
from tests.experts.cases import RECIPES, grouped, mixture, results_of, routes_with
from tests.glu.cases import as_for_a_gemm, produce
from tests.kvcache.cases import step
from tests.support.ranks import Ranks
from tests.usp.cases import Grid, attend, own_problem
from turbofan.ops._glu import packed_glu
from turbofan.ops._linear.amax_history import LOG_BYTES
from turbofan.ops._permute import permute, unpermute
from turbofan.ops._router import balanced_route, gating

GENERAL = "mask+bias+softcap+alibi+dropout+probs+deterministic"


def plain_attention(make):
    for d in (64, 128):
        run(make.dense(2, 1, 1, 4, 2, d))
        run(make.dense(2, 63, 129, 4, 2, d, words="causal"))
        run(make.dense(2, 129, 63, 4, 2, d, words="causal+dlse"))
        run(make.dense(2, 385, 257, 4, 2, d))
    run(make.dense(1, 383, 129, 128, 128, 64))  # enough heads for tiles of 192 queries


def many_key_tiles(make):
    """Enough for the backward's main kernel to zero and round dq."""
    for d, dv in TUNED_DIMS:
        run(make.dense(1, 130, 900, 70, 70, d, dv))


def caches(make):
    for d in (40, 128, 256):
        for sq, page in ((1, 7), (9, 16), (40, 0)):
            turbofan.flash_attn_with_kvcache(**step(make, [300, 0, 77], sq, d=d, new=2, page=page, pairs=8))


def norms_and_softmax(make):
    widths = (1, 100, 128, 1536, 4096, 7168, 16384, 65536, 70001)
    ragged = [(1, 504), (1, 20008), (333, 56), (1801, 1480), (70, 20008)]
    for rows, width in [(3, width) for width in widths] + ragged:
        x, residual = (make.normal(rows, width).requires_grad_() for _ in range(2))
        weight, bias = (make.normal(width).requires_grad_() for _ in range(2))
        results = [
            turbofan.rmsnorm(x, weight),
            *turbofan.add_rmsnorm(x, residual, weight),
            *turbofan.dual_rmsnorm(x, weight, residual, bias),
            turbofan.layernorm(x, weight, bias),
            *turbofan.add_layernorm(x, residual, weight, bias),
            *turbofan.add_rmsnorm(x, residual.float(), weight),
            *turbofan.add_layernorm(x, residual.float(), weight, bias),
            turbofan.scaled_softmax(x),
        ]
        gradient = make.normal(rows, width)
        torch.autograd.backward(results, [gradient.to(result.dtype) for result in results])


def losses(make):
    for classes in (1, 13, 4099, 24400, 151936):
        x, weight, logits = (make.normal(*shape) for shape in [(3, 8), (classes, 8), (3, classes + 3)])
        target = torch.tensor([0, -100, classes - 1], device=make.device)
        turbofan.cross_entropy(logits[:, 3:].requires_grad_(), target, label_smoothing=0.1).backward()
        turbofan.linear_cross_entropy(x.requires_grad_(), weight, target).backward()


def gated_units(make):
    for rows, n in ((1, 1), (5, 13), (70, 136), (131, 256)):
        h, bias = (make.normal(*shape, 2 * n).requires_grad_() for shape in ([rows], []))
        dy = make.normal(rows, n)
        for y in (turbofan.glu(*h.chunk(2, 1)), turbofan.glu(h[:, ::2], h[:, 1::2]), packed_glu(h, bias)):
            y.backward(dy)
        for gradient in (None, dy):
            for recipe in ("tensorwise", "rowwise", "blockwise"):
                produce(h.detach(), gradient, as_for_a_gemm(recipe))
            for amax in make.normal(2).float() * torch.arange(2, device=make.device):
                produce(h.detach(), gradient, as_for_a_gemm("tensorwise"), amax=amax.abs())


def experts(make):
    for recipe in (None, *RECIPES):
        for d, n in ((33, 17), (136, 264)):
            results_of(grouped(make, [1, 0, 130], d, n, rest=3) | {"recipe": recipe})
            results_of(mixture(make, routes_with([1, 0, 130], 2), 3, d, n) | {"recipe": recipe})


def quantizers(make):
    for shape in ((1, 1), (127, 129), (144, 272), (261, 200)):
        for x in (make.normal(*shape), make.normal(*shape).float()):
            for both in (False, True):
                for recipe in ("tensorwise", "rowwise", "blockwise", "blockwise_2d"):
                    turbofan.dequantize_fp8(
                        *turbofan.quantize_fp8(x, recipe, with_transpose=both)[:2], recipe
                    )
                for options in ({"tiles": True}, {"hadamard": True, "stochastic_rounding": True}):
                    turbofan.dequantize_mxfp4(*turbofan.quantize_mxfp4(x, with_transpose=both, **options)[:2])


def amax_history(make):
    for length in (1, 300):
        state, weight = torch.zeros(3, 1 + length, device=make.device), make.normal(300, 261)
        log = torch.zeros(LOG_BYTES, dtype=torch.uint8, device=make.device)
        for _ in range(2):
            used = torch.ops.turbofan._amaxes_in_force(weight, weight, state, log, False, 0)
            amax = torch.ops.turbofan._gradient_amax(weight, state, log, False, 0)
            torch.ops.turbofan._record_amaxes(state, log, False, 0, used, *used[:2], amax)


def attention_options(make):
    for d, dv in TUNED_DIMS:
        run(make.dense(2, 131, 259, 4, 2, d, dv, "window+seqlens+sink+deterministic"))
        run(make.dense(2, 131, 259, 4, 2, d, dv, GENERAL))
        run(make.dense(1, 129, 256, 2, 1, d, dv, "mask+wide_bias"))
        run(make.packed([0, 70, 129], [3, 0, 200], 4, 2, d, dv, "causal+dropout+seqlens", before=3, after=5))
        rooms = [*range(30), 300]
        run(make.packed(rooms, rooms, 4, 2, d, dv, "causal+dropout+alibi+sink", before=3, after=5))
        run(make.dense(1, 3, 700, 4, 1, d, dv, "causal+sink"))


def portable_attention(make):
    with mock.patch.dict(os.environ, TURBOFAN_BACKEND="portable"):
        plain_attention(make)
        attention_options(make)


def fp8_attention(make):
    for d, dv in [*TUNED_DIMS, (24, 40)]:
        for problem in (
            make.dense(2, 1, 1, 4, 2, d, dv),
            make.dense(2, 129, 63, 4, 2, d, dv, "causal"),
            make.dense(2, 131, 700, 4, 2, d, dv, "window+seqlens+sink"),
            make.dense(1, 3, 1100, 4, 1, d, dv),
            make.dense(2, 65, 129, 4, 2, d, dv, "softcap"),
            make.packed([0, 70, 129], [3, 0, 200], 4, 2, d, dv, "causal+seqlens", before=3, after=5),
        ):
            run(problem, attend_fp8)
            run(problem | {"softmax_scale": 8.0}, attend_fp8)  # too large for FP8 tensor cores


def on_each_rank(dtype):
    make, group = Maker("cuda", dtype), dist.group.WORLD
    for grid in (Grid(1, 2, "zigzag"), Grid(2, 1, "zigzag"), Grid(1, 2)):
        for problem in (
            make.dense(2, 140, 140, 4, 2, 64, words="causal+sink+dropout"),
            make.packed([24, 0, 136], [40, 16, 8], 4, 2, 64, None, "causal+seqlens", 8, 16),
        ):
            run(own_problem(grid, problem), attend)
    with turbofan.enable_peer_memory(group, 1 << 21, timeout=120):
        for case in every_option(5):
            case.call(
                group, **case.tensors(case.inputs, group.rank(), 2, "cuda", seed=0), block_quant_fp8=True
            )
        torch.cuda.synchronize()


def optimizer(make):
    params = [make.normal(size)[offset:] for size in (1, 1030, 16390) for offset in (0, 1)]
    for param in params:
        param.grad = torch.randn_like(param)
    for moment_dtype in (torch.float32, torch.bfloat16):
        turbofan.optim.AdamW(params, max_grad_norm=1.0, moment_dtype=moment_dtype).step()


def rotary_embeddings(make):
    for d, r, heads in ((128, 128, 40), (80, 32, 3), (7, 6, 2)):
        q, k, weight = (t.requires_grad_() for t in (*make.normal(2, 2, 9, heads, d), make.normal(d)))
        table, positions = make.normal(5, r // 2), make.ints([[-1, 0, 1, 2, 3, 4, 5, 0, 1]])
        results = [turbofan.rope(q, table, table, positions=positions, interleaved=True)]
        results += turbofan.qk_norm_rope(q, k, weight, weight, table, table, positions=positions)
        torch.autograd.backward(results, [t.detach() for t in results])


def permutations(make):
    ops = torch.ops.turbofan
    for tokens, top_k, count, d in ((1, 1, 1, 8), (333, 2, 5, 1064), (77, 9, 300, 40), (130, 3, 2, 37)):
        x, weights = (make.normal(tokens, cols).requires_grad_() for cols in (d, top_k))
        experts = torch.randint(-1, count + 1, weights.shape, device=make.device)
        rows, row_weights, counts, order = permute(x, experts, weights, count)
        unpermute(rows, order, row_weights).backward(x.detach())
        ops._group_sums(rows, ops._group_offsets(counts, len(rows)), None, None, 6)
        ops._add_rows(torch.zeros(count, d, device=make.device), experts[:, 0].int(), x.detach())


def routers(make):
    for experts in (5, 100, 250, 1000):
        x, weight = (t.requires_grad_() for t in (make.normal(9, 3, 24), make.normal(experts, 24)))
        logits, history = gating(x, weight, None), make.normal(experts).abs()
        results = [turbofan.moe_route(logits, 3)[0]]
        choice = (2, "sigmoid", False, history, 5, 2, 1.0, True, make.coins(9, 3), True)
        losses = ([1.0] * 4, False, 1, "", 1, "", history, history[0])
        results += balanced_route(logits, *choice, *losses)[:4:3]
        torch.autograd.backward(results, [t.detach() for t in results])


def many_ranks(make):
    """Ranks are processes, since the sanitizer may run one kernel of a process at a time."""
    with contextlib.closing(Ranks(2, "cuda")) as ranks:
        ranks.run(on_each_rank, make.dtype)


FAMILIES = {
    launch.__name__: launch
    for launch in (
        plain_attention,
        many_key_tiles,
        attention_options,
        portable_attention,
        fp8_attention,
        caches,
        norms_and_softmax,
        losses,
        gated_units,
        experts,
        quantizers,
        amax_history,
        optimizer,
        rotary_embeddings,
        permutations,
        routers,
        many_ranks,
    )
}

if __name__ == "__main__":
    for dtype in (BF16, FP16):
        for name in sys.argv[1:] or FAMILIES:
            FAMILIES[name](Maker("cuda", dtype))
            torch.cuda.synchronize()
            print(f"ran {name} in {dtype}", flush=True)
