"""A layer's residual adds: the first in the next norm's kernel, and the second in the MLP's last product."""

from typing import Any

from torch import Tensor
from torch.nn import Module

from ..ops._linear.chain import Norm, run_chain
from .mixing import check_forward, is_passable, mix_in, python_modules
from .mlps import FusedMLP
from .norms import FusedNorm
from .plain import autocast_dtype, is_ordinary
from .report import Report, Unrecognised
from .rewriting import Rewritten, Rule, rewrite


class FusedResiduals(Rewritten):
    _rules = (
        Rule(
            """
            X = STREAM + ANY_BRANCH
            STREAM = X
            X = self.NORM(X)
            X = self.MLP(X)
            X = STREAM + X
            """,
            "X = self._add_mlp(STREAM, ANY_BRANCH, self.NORM, self.MLP)",
        ),
        Rule(
            """
            X = STREAM + ANY_BRANCH
            STREAM = X
            X = self.NORM(X)
            """,
            "X, STREAM = self._add_norm(STREAM, ANY_BRANCH, self.NORM)",
        ),
    )

    def _add_norm(self, stream: Tensor, branch: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
        """The sum's norm, and the sum."""
        if _can_add(stream, branch, norm) and norm._result_dtype(stream) == branch.dtype:
            return norm._formula.apply_to_sum(norm, branch, stream)  # type: ignore[no-any-return]
        stream = stream + branch
        return norm(stream), stream

    def _add_mlp(self, stream: Tensor, branch: Tensor, norm: Any, mlp: Any) -> Any:
        """With s for the sum, `s + mlp(norm(s))`."""
        is_plain = _can_add(stream, branch, norm) and is_passable(mlp, FusedMLP) and mlp._takes(branch)
        layers = mlp._layers(branch) if is_plain else None
        # Under autocast, the norm writes what the linear layers would have cast its result to.
        if layers is None or branch.dtype != (autocast_dtype(branch) or norm._result_dtype(stream)):
            x, stream = self._add_norm(stream, branch, norm)
            return stream + mlp(x)
        formula = norm._formula
        weight, bias = formula.weight(norm), formula.bias(norm)
        fits_chain = weight is not None and formula.subtracts_mean == (bias is not None)
        chain = mlp._chain(layers, branch) if fits_chain else None
        if chain is None:
            x, stream = formula.apply_to_sum(norm, branch, stream)
            return stream + mlp(x)
        adds = stream.dtype == branch.dtype and chain[1].weight.shape[0] == stream.shape[-1]
        results = run_chain(
            branch,
            chain,
            residual=stream,
            norm=Norm(weight, bias, formula.eps, formula.zero_centered),
            glu=mlp._plan.gating.glu,
            adds_stream=adds,
            returns_stream=not adds,
        )
        return results[0] if adds else results[1] + results[0]


def _can_add(stream: Tensor, branch: Tensor, norm: Any) -> bool:
    return (
        is_ordinary(stream)
        and is_ordinary(branch)
        and stream.shape == branch.shape
        and (stream.dtype == branch.dtype or stream.dtype.itemsize > branch.dtype.itemsize)
        and is_passable(norm, FusedNorm)
        and norm._takes(stream)
    )


def fuse_residuals(model: Module, report: Report) -> None:
    for name, module in python_modules(model).items():
        if isinstance(module, FusedResiduals):
            report.add("residual", name, module)
        elif not isinstance(module, Rewritten) and any(isinstance(c, FusedNorm) for c in module.children()):
            is_layer = any(isinstance(child, FusedMLP) for child in module.children())
            with report.attempt("residual", name, module, is_expected=is_layer):
                check_forward(module)
                _, matches = rewrite(type(module).forward, FusedResiduals._rules)
                if not any(isinstance(getattr(module, match["NORM"], None), FusedNorm) for match in matches):
                    raise Unrecognised("the norm after its add is left")
                mix_in(module, FusedResiduals)
