"""`torch.nn.Linear` with its three products in FP8."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ._compat.torch import LOAD_STATE
from .ops._checks import check_choice, check_int, check_size, wrong_type
from .ops._linear.amax_history import KeepsAmaxes
from .ops._linear.chain import Layer, run_chain, under_autocast
from .ops._linear.recipes import FP8_FORMATS, FP8_RECIPES, check_delayed, default_format, scaling_of

HISTORY_LENGTH = 16


def has_fewer_tokens(x: Tensor, count: int) -> bool:
    """False for a compiled size that depends on the data."""
    return x.ndim > 0 and guard_or_false(x.numel() < count * x.shape[-1])


class Float8Linear(KeepsAmaxes, torch.nn.Linear):
    """`torch.nn.Linear` on `fp8_linear`. Its parameters keep their dtype, and each call quantises them.

    Args:
        recipe: One of `fp8_linear`'s, or "delayed": tensorwise, with scales from earlier amaxes. Those are
            the state dict's `amax_history`. A state dict without them starts the history afresh.
        format: `fp8_linear`'s. By default "hybrid" where a whole gradient has one scale, and else "e4m3".
        amax_history_len: How many amaxes delayed scaling keeps for each operand.
        amax_compute_algo: It predicts their "max", or the "most_recent".
        margin: Its prediction is multiplied by `2 ** margin`.
        min_eval_tokens: In `eval()` mode, a call with fewer tokens is not quantised. A decoding step would
            take longer to quantise the weight than to multiply by it.
    """

    weight: torch.nn.Parameter

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        recipe: str = "tensorwise",
        format: str | None = None,
        amax_history_len: int = HISTORY_LENGTH,
        amax_compute_algo: str = "max",
        margin: int = 0,
        min_eval_tokens: int = 0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_size("in_features", in_features)
        check_size("out_features", out_features)
        check_size("min_eval_tokens", min_eval_tokens)
        check_choice("recipe", recipe, FP8_RECIPES)
        check_choice("format", format, (None, *FP8_FORMATS))
        check_choice("amax_compute_algo", amax_compute_algo, ("max", "most_recent"))
        check_int("amax_history_len", amax_history_len)
        check_int("margin", margin)
        check_delayed(("amax_history_len", amax_history_len), ("margin", margin))
        if recipe != "delayed" and (amax_history_len, amax_compute_algo, margin) != (
            HISTORY_LENGTH,
            "max",
            0,
        ):
            raise ValueError(
                f"recipe is {recipe!r}; amax_history_len, amax_compute_algo and margin need 'delayed'"
            )
        if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise wrong_type("dtype", dtype, "float32, bfloat16 or float16")
        super().__init__(in_features, out_features, bias, device, dtype)
        self._set_recipe(recipe, format, min_eval_tokens, amax_history_len, is_saved=True)
        self.amax_compute_algo, self.margin = amax_compute_algo, int(margin)

    def _set_recipe(
        self, recipe: str, format: str | None, min_eval_tokens: int, length: int, *, is_saved: bool
    ) -> None:
        """All that the layer has beyond a `torch.nn.Linear`, which `accelerate` turns into one in place."""
        self.recipe, self.format = recipe, format or default_format(recipe)
        self.amax_compute_algo, self.margin, self.min_eval_tokens = "max", 0, int(min_eval_tokens)
        self._saves_history = is_saved and recipe == "delayed"
        self._make_room_for_history(self._saves_history)
        if recipe == "delayed":
            self._start_history(length, self.weight.device)

    def _describe(self, x: Tensor) -> Layer:
        """What a call would do, before autocast."""
        if not self.training and has_fewer_tokens(x, self.min_eval_tokens):
            return Layer(self.weight, self.bias)
        history, log = self._history_for(self.weight)
        return Layer(
            *(self.weight, self.bias),
            history=history,
            log=log,
            recipe=scaling_of(self.recipe),
            variant=self.format,
            most_recent=self.amax_compute_algo == "most_recent",
            margin=self.margin,
        )

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise wrong_type("input", input, "a tensor")
        layer = self._describe(input)
        if layer.recipe == "none":
            return super().forward(input)
        x, weight, bias = under_autocast(input, layer.weight, layer.bias)
        return run_chain(x, [layer._replace(weight=weight, bias=bias)])[0]

    @LOAD_STATE.override
    def _load(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Takes a history of any length, or none, whatever the recipe. `state_dict` is its own copy."""
        key = prefix + "amax_history"
        stored = state_dict.pop(key, None)
        if self._saves_history:
            state_dict[key] = self.amax_history
        LOAD_STATE.of(super())(state_dict, prefix, *args)
        if stored is not None or prefix + "weight" in state_dict:
            self._restore_history(stored)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}, format={self.format}"
