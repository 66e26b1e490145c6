"""Calls of the fused collectives: what each rank passes, and what one process makes of the whole problem."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

import turbofan
from tests.norm import reference as norm_reference
from tests.quantize import reference as quantize_reference
from tests.support import reference

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# How the ranks' tensors make up the whole problem's.
SAME, SHARES, TERMS, EACH = "the same bits", "shares of the rows", "terms of a sum", "one each"


class Named(NamedTuple):
    """A group as torch.ops.turbofan takes it."""

    name: str
    rank: int
    size: int


def operator_and_group(name, group):
    if isinstance(group, Named):
        return getattr(torch.ops.turbofan, name), group
    return getattr(turbofan, name), (group,)


def deal(whole, layout, rank, size):
    if layout == SHARES:
        return whole.tensor_split(size)[rank]
    return whole if layout == SAME else whole[rank]


def assemble(parts, layout):
    if layout == SAME:
        quantize_reference.assert_same_bits(parts, [parts[0]] * len(parts))
        return parts[0]
    if layout == SHARES:
        whole = torch.cat(parts)
        assert list(map(len, parts)) == list(map(len, whole.tensor_split(len(parts))))
        return whole
    return torch.stack(parts) if layout == EACH else sum(part.double() for part in parts)


class Case:
    """Subclasses give `inputs`, `results` and `gradients`, each {name: (layout, shape, dtype)}."""

    def whole_tensors(self, table, size, seed):
        generator = torch.Generator().manual_seed(seed)
        return {
            name: torch.randn((size, *shape) if layout in (EACH, TERMS) else shape, generator=generator).to(
                dtype
            )
            for name, (layout, shape, dtype) in table.items()
        }

    def tensors_by_rank(self, table, size, device, seed):
        whole = self.whole_tensors(table, size, seed)
        return [
            {name: deal(whole[name], table[name][0], rank, size).to(device) for name in table}
            for rank in range(size)
        ]

    def tensors(self, table, rank, size, device, seed):
        return self.tensors_by_rank(table, size, device, seed)[rank]

    def run(self, group, rank, size, device, call=None, arrange=lambda t: t):
        """One rank's results, gradients and quantised results. `arrange` may change an operand's strides."""
        call = call or self.call
        inputs = self.tensors(self.inputs, rank, size, device, seed=0)
        leaves = {name: arrange(t).detach().requires_grad_() for name, t in inputs.items()}
        results = call(group, **leaves)
        incoming = self.tensors(self.incoming, rank, size, device, seed=1)
        gradients = torch.autograd.grad(
            [results[name] for name in incoming], list(leaves.values()), list(map(arrange, incoming.values()))
        )
        with torch.no_grad():
            quantized = call(group, **leaves, block_quant_fp8=True)
        assert all(map(torch.equal, leaves.values(), inputs.values())), "an input was changed"
        self.check_quantized(results, quantized)
        named_gradients = {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
        return {name: results[name].detach() for name in self.results} | named_gradients

    def check_quantized(self, results, quantized, fp8=torch.float8_e4m3fn):
        """Bit for bit the reference quantiser's codes of the plain result, and nothing else changes."""
        assert {name for name, result in results.items() if result is not None} == set(self.results)
        data, scale = quantized[self.normalised], quantized["scale"]
        expected = quantize_reference.quantize_fp8(results[self.normalised], "blockwise", data.dtype)
        quantize_reference.assert_same_bits([data, scale], expected)
        assert data.dtype == fp8
        assert data.is_contiguous()
        assert scale.stride() == (1, len(scale) + -len(scale) % 4)
        assert all(
            torch.equal(quantized[name], results[name]) for name in set(self.results) - {self.normalised}
        )

    def expected(self, size, exact, with_gradients):
        def widened(t):
            return t.double() if exact else t

        leaves = {
            name: widened(t).requires_grad_() for name, t in self.whole_tensors(self.inputs, size, 0).items()
        }
        results = self.definition(**leaves)
        if not with_gradients:
            return results
        outputs, incoming = [], []
        for name, gradient in self.whole_tensors(self.incoming, size, 1).items():
            terms = list(widened(gradient)) if self.incoming[name][0] == TERMS else [widened(gradient)]
            outputs += [results[name]] * len(terms)
            incoming += terms
        gradients = torch.autograd.grad(outputs, list(leaves.values()), incoming)
        return results | {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}

    def check(self, by_rank, with_gradients=True):
        exact, unfused = (self.expected(len(by_rank), exact, with_gradients) for exact in (True, False))
        for name, (layout, _, dtype) in (self.results | (self.gradients if with_gradients else {})).items():
            parts = [results[name].cpu() for results in by_rank]
            assert {part.dtype for part in parts} == {dtype}, name
            magnitude = reference.largest(torch.stack(parts).double().norm(dim=0)) if layout == TERMS else 0.0
            fault = reference.inaccuracy(
                name, assemble(parts, layout), exact[name].detach(), unfused[name].detach(), magnitude, dtype
            )
            assert fault is None, f"{self}: {fault}"


@dataclass(frozen=True)
class Reduce(Case):
    kind: str  # "all", "scattered_residual" or "scatter"
    tokens: int
    width: int = 264
    dtype: torch.dtype = BF16
    residual_dtype: torch.dtype | None = BF16
    weight_dtype: torch.dtype | None = BF16
    zero_centered: bool = False
    extra: bool = False  # add_in for a reduce-scatter, and else partial_y

    normalised = "y"

    def matrix(self, layout, dtype=None):
        return layout, (self.tokens, self.width), dtype or self.dtype

    @property
    def _residual(self):
        layout = SAME if self.kind == "all" else SHARES
        return {"residual": self.matrix(layout, self.residual_dtype)} if self.residual_dtype else {}

    @property
    def inputs(self):
        add_in = {"add_in": self.matrix(SHARES)} if self.extra and self.kind == "scatter" else {}
        weight = {"weight": (SAME, (self.width,), self.weight_dtype)} if self.weight_dtype else {}
        return {"x": self.matrix(EACH)} | weight | self._residual | add_in

    @property
    def results(self):
        partial = {"partial_y": self.matrix(SHARES)} if self.extra and self.kind != "scatter" else {}
        return {"y": self.matrix(SHARES if self.kind == "scatter" else SAME)} | self._residual | partial

    incoming = results

    @property
    def gradients(self):
        is_partial = self.kind == "scatter" and self.weight_dtype
        partial = {"dweight": (TERMS, (self.width,), self.weight_dtype)} if is_partial else {}
        return {f"d{name}": entry for name, entry in self.inputs.items()} | partial

    def call(self, group, x, weight=None, residual=None, **options):
        scatters = self.kind == "scatter"
        name = "reducescatter_residual_rmsnorm" if scatters else "allreduce_residual_rmsnorm"
        operator, group = operator_and_group(name, group)
        if not scatters:
            options["residual_reduce_scattered"] = self.kind == "scattered_residual"
            options["has_partial_norm_out"] = self.extra
        results = operator(x, residual, weight, *group, 1e-2, zero_centered=self.zero_centered, **options)
        return dict(
            zip(("y", "residual", "scale", "partial_y")[: 3 if scatters else 4], results, strict=True)
        )

    def definition(self, x, weight=None, residual=None, add_in=None):
        total = functools.reduce(torch.add, [*x, *([] if add_in is None else [add_in])])
        residual = torch.zeros_like(total) if residual is None else residual
        y, total = norm_reference.add_rmsnorm(total, residual, weight, 1e-2, self.zero_centered)
        return {"y": y, "residual": total, "partial_y": y}


@dataclass(frozen=True)
class Gather(Case):
    tokens: int
    widths: tuple[int, int, int] = (200, 64, 16)  # q, kv and the rest
    dtype: torch.dtype = BF16
    weight_dtype: torch.dtype = BF16
    without: str = ""  # the parts that have no weight

    normalised = "q"

    @property
    def inputs(self):
        weights = {
            "q": (SAME, self.widths[:1], self.weight_dtype),
            "kv": (SAME, self.widths[1:2], self.dtype),
        }
        given = {
            f"weight_{part}": entry for part, entry in weights.items() if part not in self.without.split()
        }
        return {"qkv": (SHARES, (self.tokens, sum(self.widths)), self.dtype)} | given

    @property
    def results(self):
        widths = {"gathered": sum(self.widths), "q": self.widths[0], "kv": self.widths[1]}
        return {name: (SAME, (self.tokens, width), self.dtype) for name, width in widths.items()}

    @property
    def incoming(self):
        return {name: (TERMS, *entry[1:]) for name, entry in self.results.items()}

    @property
    def gradients(self):
        return {
            f"d{name}": (SHARES if name == "qkv" else TERMS, *entry[1:])
            for name, entry in self.inputs.items()
        }

    def call(self, group, qkv, weight_q=None, weight_kv=None, **options):
        if self.without:
            options |= {"q_size": self.widths[0], "kv_size": self.widths[1]}
        operator, group = operator_and_group("allgather_dual_rmsnorm", group)
        results = operator(qkv, self.tokens, weight_q, weight_kv, *group, 1e-1, 1e-6, **options)
        return dict(zip(("gathered", "q", "kv", "scale"), results, strict=True))

    def definition(self, qkv, weight_q=None, weight_kv=None):
        q, kv, rest = qkv.split(self.widths, 1)
        kv = norm_reference.rmsnorm(kv, weight_kv, 1e-6)
        return {
            "gathered": torch.cat([q, kv, rest], 1),
            "q": norm_reference.rmsnorm(q, weight_q, 1e-1),
            "kv": kv,
        }


KINDS = ["all", "scattered_residual", "scatter"]


def every_option(tokens):
    """Each option and dtype at least once with each kind."""
    return [
        *(Reduce(kind, tokens) for kind in KINDS),
        *(Reduce(kind, tokens, 1160, BF16, FP32, FP32, zero_centered=True, extra=True) for kind in KINDS),
        *(Reduce(kind, tokens, 128, FP16, FP16, FP16, extra=True) for kind in KINDS),
        *(Reduce(kind, tokens, 8, FP16, FP32) for kind in KINDS),
        *(Reduce(kind, tokens, 520, FP32, FP32, FP32) for kind in KINDS),
        *(Reduce(kind, tokens, residual_dtype=None, extra=True) for kind in KINDS),
        *(Reduce(kind, tokens, weight_dtype=None) for kind in KINDS),
        Gather(tokens),
        Gather(tokens, without="q"),
        Gather(tokens, without="q kv"),
        Gather(tokens, (1536, 512, 64), FP16, FP32),
        Gather(tokens, (8, 136, 0), FP32),
    ]


def each_kind(tokens):
    return [*(Reduce(kind, tokens, extra=kind != "all") for kind in KINDS), Gather(tokens)]


def misaligned(t):
    """The same values, one element into rows that are longer than they."""
    return torch.nn.functional.pad(t, (1, 2))[..., 1:-2]


def by_columns(t):
    return t.t().contiguous().t()
