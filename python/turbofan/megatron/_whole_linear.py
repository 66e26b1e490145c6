"""A linear layer of which every tensor-parallel rank has all, as Transformer Engine's duplicated one."""

from collections.abc import Callable

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from ..ops._linear.chain import Layer, run_chain, under_autocast
from ._checkpoints import DropsEnginesState
from ._linear import DTYPES
from ._main_grad import main_grad_handle
from ._norm import replicated_parameter


class WholeLinear(DropsEnginesState):
    """For `moe_latent_size` and MLA's down projections. It multiplies in the weights' dtype."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: TransformerConfig,
        init_method: Callable[[Tensor], object],
        bias: bool,
        **_: object,
    ) -> None:
        super().__init__()
        self.gradient_accumulation_fusion: bool = config.gradient_accumulation_fusion
        self.weight = replicated_parameter(config, output_size, input_size)
        self.bias = replicated_parameter(config, output_size) if bias else None
        if config.perform_initialization:
            init_method(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        is_fused = self.gradient_accumulation_fusion and self.weight.dtype in DTYPES
        if not is_fused or (main_grad := main_grad_handle(self.weight)) is None:
            return torch.nn.functional.linear(x, self.weight, self.bias), None
        x, weight, bias = under_autocast(x, self.weight, self.bias)
        return run_chain(x, [Layer(weight, bias, main_grad)])[0], None

    def backward_dw(self) -> None:
        """No gradient is deferred."""
