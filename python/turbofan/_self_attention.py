"""A self-attention layer for inference, with the weights and the options of DeepSpeed's."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module, Parameter
from torch.nn.functional import linear

from . import ops
from ._compat.torch import LOAD_STATE
from .ops._checks import check_eps, check_size, wrong_type
from .ops._group import group_arguments

# Which dimension of each parameter runs over the heads, and how many times: once each for q, k and v.
_HEAD_DIMENSIONS = {"attn_qkvw": (1, 3), "attn_qkvb": (0, 3), "attn_ow": (0, 1)}
_LARGEST_HEAD = 512


def _check_tensor(name: str, value: object, device: torch.device) -> None:
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a tensor")
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}; it must be on {device}, like the layer")


def _check_addend(name: str, value: Tensor) -> None:
    if value.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(
            f"{name} is {value.dtype}; to be added to the scores it must be float32, bfloat16 or float16"
        )


def _check_floating(name: str, weight: Tensor) -> None:
    if not weight.is_floating_point() or weight.element_size() == 1:
        raise TypeError(
            f"{name} is {weight.dtype}; it must be float32, bfloat16 or float16. Quantised weights are not "
            "supported"
        )


def _softmax_scale(head_dim: int, scaled: bool, mup: bool, by_layer: bool, layer_idx: int | None) -> float:
    if mup and not scaled:
        raise ValueError("use_mup=True chooses a scale, so it needs scale_attention=True")
    scale: float = 1.0 if not scaled else 1 / head_dim if mup else head_dim**-0.5
    if not by_layer:
        return scale
    if layer_idx is None or layer_idx < 0:
        raise ValueError(f"layer_idx is {layer_idx}; scale_attn_by_inverse_layer_idx needs it, from 0 up")
    check_size("layer_idx", layer_idx)
    return scale / (layer_idx + 1)


class SelfAttention(Module):
    """An optional LayerNorm, one QKV product, attention straight from its result, and the output projection.

    The parameters have DeepSpeed's names and its `[in, out]` layout: `attn_qkvw`, whose columns are all of
    q, then k, then v, `attn_qkvb`, `attn_ow`, `attn_ob`, `norm_w` and `norm_b`. With a group,
    `load_state_dict` takes either whole tensors or this rank's part.

    Args:
        causal: A token sees only itself and earlier ones.
        pre_layer_norm: Applies a LayerNorm, with `eps`, to the input.
        norm_parameters: False leaves out `norm_w` and `norm_b`, which each call then has to pass.
        bias: Whether the two projections have biases.
        scale_attention: Scales the scores by `1 / sqrt(d)`, or by `1 / d` with `use_mup`.
        scale_attn_by_inverse_layer_idx: Also divides them by `layer_idx + 1`.
        group: A tensor-parallel group, whose ranks take equal runs of heads. With more than one rank, the
            parameters are frozen and the layer refuses a call that needs a gradient.
        all_reduce: False returns this rank's term of the output, for the caller to sum.
        add_output_bias: False leaves `attn_ob` for the caller to add. Otherwise it is in rank 0's term.
        use_flash: False computes attention by matmul, softmax and matmul, in quadratic memory.
    """

    attn_qkvw: Parameter
    attn_qkvb: Parameter | None
    attn_ow: Parameter
    attn_ob: Parameter | None
    norm_w: Parameter | None
    norm_b: Parameter | None

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        *,
        causal: bool = True,
        pre_layer_norm: bool = False,
        norm_parameters: bool = True,
        eps: float = 1e-5,
        bias: bool = True,
        scale_attention: bool = True,
        use_mup: bool = False,
        scale_attn_by_inverse_layer_idx: bool = False,
        layer_idx: int | None = None,
        group: ProcessGroup | None = None,
        all_reduce: bool = True,
        add_output_bias: bool = True,
        use_flash: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        LOAD_STATE.require()
        _, self._rank, self._ranks = group_arguments("group", group)
        check_size("hidden_size", hidden_size)
        check_size("heads", heads)
        check_eps("eps", eps)
        if heads < 1 or hidden_size < 1 or hidden_size % heads:
            raise ValueError(
                f"hidden_size is {hidden_size}; it must be a positive multiple of heads, {heads}"
            )
        if hidden_size > heads * _LARGEST_HEAD:
            raise ValueError(
                f"hidden_size / heads is {hidden_size // heads}; it must be at most {_LARGEST_HEAD}"
            )
        if heads % self._ranks:
            raise ValueError(f"heads is {heads}; it must be a multiple of the group's size, {self._ranks}")
        _check_floating("dtype", torch.empty(0, dtype=dtype))
        self.hidden_size, self.heads, self.head_dim = hidden_size, heads, hidden_size // heads
        self.causal, self.pre_layer_norm, self.eps = causal, pre_layer_norm, eps
        self.group, self.all_reduce, self.add_output_bias = group, all_reduce, add_output_bias
        self.use_flash = use_flash
        self.softmax_scale = _softmax_scale(
            self.head_dim, scale_attention, use_mup, scale_attn_by_inverse_layer_idx, layer_idx
        )

        width, has_norm = hidden_size // self._ranks, pre_layer_norm and norm_parameters
        for name, shape, is_present in (
            ("attn_qkvw", (hidden_size, 3 * width), True),
            ("attn_qkvb", (3 * width,), bias),
            ("attn_ow", (width, hidden_size), True),
            ("attn_ob", (hidden_size,), bias),
            ("norm_w", (hidden_size,), has_norm),
            ("norm_b", (hidden_size,), has_norm),
        ):
            data = torch.empty(shape, device=device, dtype=dtype)
            self.register_parameter(name, Parameter(data, self._ranks == 1) if is_present else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.attn_qkvw, self.attn_ow):
            torch.nn.init.normal_(weight, std=self.hidden_size**-0.5)
        for vector, value in ((self.attn_qkvb, 0), (self.attn_ob, 0), (self.norm_w, 1), (self.norm_b, 0)):
            if vector is not None:
                torch.nn.init.constant_(vector, value)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.heads}, causal={self.causal}, pre_layer_norm={self.pre_layer_norm}"

    def forward(
        self,
        input: Tensor,
        input_mask: Tensor | None = None,
        *,
        layer_past: tuple[Tensor, Tensor] | None = None,
        norm_w: Tensor | None = None,
        norm_b: Tensor | None = None,
        alibi: Tensor | None = None,
        return_all: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """With sk as the number of past and new tokens together:

        Args:
            input: `[batch, tokens, hidden_size]`.
            input_mask: `[batch, sk]`, or four dimensions that broadcast to `[batch, heads, tokens, sk]`. A
                floating mask is added to the scores. In a boolean or integer one, 0 hides a key.
            layer_past: An earlier call's key and value.
            norm_w: With `norm_b`, if any, takes the place of both of the layer's own norm parameters.
            alibi: Each head's slope, `[heads]`, or BLOOM's bias `[batch * heads, 1, sk]`.
            return_all: Returns `(output, key, value, context, normalised input)` instead of the output. Key
                and value are `[batch, this rank's heads, sk, d]`, and context is the projection's input.
        """
        self._check_call(input, norm_w, norm_b)
        if norm_w is None:
            norm_w, norm_b = self.norm_w, self.norm_b
        normalised = input if norm_w is None else ops.layernorm(input, norm_w, norm_b, self.eps)
        qkv = linear(normalised, self.attn_qkvw.t(), self.attn_qkvb)
        qkv = torch.unflatten(qkv, 2, (3, self.heads // self._ranks, self.head_dim))

        q, k, v = qkv.unbind(2)
        key, value = k.transpose(1, 2), v.transpose(1, 2)
        if layer_past is not None:
            key, value = _after_past(layer_past, key, value)
        options = self._score_options(input_mask, alibi, input.shape[0], input.shape[1], key.shape[2])
        if layer_past is None:
            context = ops.flash_attn_qkvpacked_func(qkv, **options)
        else:
            context = ops.flash_attn_func(q, key.transpose(1, 2), value.transpose(1, 2), **options)
        context = context.flatten(2)

        adds_bias = self.add_output_bias and self._rank == 0
        output = linear(context, self.attn_ow.t(), self.attn_ob if adds_bias else None)
        if self._ranks > 1 and output.requires_grad:
            raise NotImplementedError("with a group, SelfAttention has no backward; call it under no_grad()")
        if self.all_reduce and self._ranks > 1:
            torch.distributed.all_reduce(output, group=self.group)
        return (output, key, value, context, normalised) if return_all else output

    def _check_call(self, input: Tensor, norm_w: Tensor | None, norm_b: Tensor | None) -> None:
        _check_tensor("input", input, self.attn_qkvw.device)
        if input.ndim != 3 or input.shape[2] != self.hidden_size:
            raise ValueError(
                f"input has shape {list(input.shape)}; it must be [batch, tokens, {self.hidden_size}]"
            )
        _check_floating("attn_qkvw", self.attn_qkvw)
        _check_floating("attn_ow", self.attn_ow)
        if input.dtype != self.attn_qkvw.dtype and not torch.is_autocast_enabled(input.device.type):
            raise TypeError(f"input is {input.dtype}; it must be {self.attn_qkvw.dtype}, like the weights")
        if norm_w is None and norm_b is not None:
            raise ValueError("norm_b is given without norm_w; it must come with it")
        if norm_w is not None and not self.pre_layer_norm:
            raise ValueError("norm_w is given; with pre_layer_norm=False it must be None")
        if self.pre_layer_norm and norm_w is None and self.norm_w is None:
            raise ValueError("norm_w is None; with norm_parameters=False each call must pass it")

    def _own_heads(self, tensor: Tensor, dim: int) -> Tensor:
        share = tensor.shape[dim] // self._ranks
        return tensor.narrow(dim, self._rank * share, share)

    def _score_options(
        self, mask: Tensor | None, alibi: Tensor | None, batch: int, tokens: int, sk: int
    ) -> dict[str, Any]:
        options: dict[str, Any] = {
            "softmax_scale": self.softmax_scale,
            "causal": self.causal,
            "backend": "auto" if self.use_flash else "unfused",
        }
        if mask is not None:
            _check_tensor("input_mask", mask, self.attn_qkvw.device)
            sizes = (batch,) if mask.ndim == 2 else (batch, self.heads, tokens)
            fits = mask.ndim in (2, 4) and all(
                size == 1 or size == wanted for size, wanted in zip(mask.shape, sizes, strict=False)
            )
            if not fits or mask.shape[-1] != sk:
                raise ValueError(
                    f"input_mask has shape {list(mask.shape)}; it must be [{batch}, {sk}] or "
                    f"[{batch}, 1 or {self.heads}, 1 or {tokens}, {sk}], and cover past tokens too"
                )
            if mask.is_floating_point():
                _check_addend("input_mask", mask)
            mask = mask[:, None, None, :] if mask.ndim == 2 else mask
            mask = mask if mask.shape[1] == 1 else self._own_heads(mask, 1)
            options |= {"bias": mask} if mask.is_floating_point() else {"mask": mask.bool()}
        if alibi is None:
            return options
        _check_tensor("alibi", alibi, self.attn_qkvw.device)
        if alibi.shape == (self.heads,):
            options["alibi_slopes"] = self._own_heads(alibi, 0).float()
        elif alibi.shape == (batch * self.heads, 1, sk):
            _check_addend("alibi", alibi)
            bias = self._own_heads(torch.unflatten(alibi, 0, (batch, self.heads)), 1)
            options["bias"] = bias + options["bias"] if "bias" in options else bias
        else:
            raise ValueError(
                f"alibi has shape {list(alibi.shape)}; it must be the slopes, [{self.heads}], or BLOOM's "
                f"bias, [{batch * self.heads}, 1, {sk}]"
            )
        return options

    @LOAD_STATE.override
    def _load(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """torch would turn int8 codes into floats without a word. `state_dict` is its own copy."""
        for name, _ in self.named_parameters(recurse=False, remove_duplicate=False):
            loaded = state_dict.get(prefix + name)
            if not isinstance(loaded, Tensor):
                continue
            _check_floating(prefix + name, loaded)
            if name in _HEAD_DIMENSIONS and self._ranks > 1:
                dim, runs = _HEAD_DIMENSIONS[name]
                if loaded.ndim > dim and loaded.shape[dim] == runs * self.hidden_size:
                    own = self._own_heads(torch.unflatten(loaded, dim, (runs, self.hidden_size)), dim + 1)
                    state_dict[prefix + name] = own.flatten(dim, dim + 1)
        LOAD_STATE.of(super())(state_dict, prefix, *args)


def _after_past(layer_past: tuple[Tensor, Tensor], key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(layer_past, tuple | list | Tensor) or len(layer_past) != 2:
        raise wrong_type("layer_past", layer_past, "a pair of tensors, the key and the value")
    past_key, past_value = layer_past[0], layer_past[1]
    batch, heads, _, head_dim = key.shape
    for name, past in (("layer_past's key", past_key), ("layer_past's value", past_value)):
        _check_tensor(name, past, key.device)
        if past.ndim != 4 or past.shape != (batch, heads, past_key.shape[2], head_dim):
            raise ValueError(
                f"{name} has shape {list(past.shape)}; both must be [{batch}, {heads}, tokens, {head_dim}], "
                "with the same tokens"
            )
        if past.dtype != key.dtype:
            raise TypeError(f"{name} is {past.dtype}; it must be {key.dtype}, like the new ones")
    return torch.cat((past_key, key), 2), torch.cat((past_value, value), 2)
