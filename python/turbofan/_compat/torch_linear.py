"""torch's private operators that the linear layers' binding calls by name."""

from . import Name
from .torch import TORCH

FUNCTIONAL_COLLECTIVES = Name(
    TORCH,
    *(
        f"torch:ops._c10d_functional.{name}"
        for name in (
            "all_gather_into_tensor",
            "reduce_scatter_tensor",
            "all_reduce",
            "all_reduce_",
            "wait_tensor",
        )
    ),
    symptom="A linear layer has no collectives that run beside its products.",
    if_gone="Building one raises under tensor parallelism.",
)
