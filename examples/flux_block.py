"""A double-stream diffusion block like Flux's, built from a Megatron spec provider.

    config = flux_config()
    block = FluxBlock(config, TurboFloat8LocalSpecProvider())
    image, text = block(image, text, condition, angles)

Image and text tokens have weights of their own and attend jointly. Tensors are `[tokens, batch, width]`.
"""

from typing import Any

import turbofan.megatron  # noqa: F401  # older Megatron releases need this first under a new torch

# isort: split
import torch
import torch.nn.functional as F
from megatron.core.models.backends import BackendSpecProvider
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

EPS = 1e-6


def flux_config(heads: int = 24, head_size: int = 128, **settings: Any) -> TransformerConfig:
    """The default sizes are FLUX.1's."""
    width = heads * head_size
    return TransformerConfig(
        num_layers=1,
        hidden_size=width,
        ffn_hidden_size=4 * width,
        num_attention_heads=heads,
        normalization="RMSNorm",
        attention_dropout=0.0,
        **settings,
    )


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Turns each pair of neighbours in `[tokens, batch, heads, size]` by `[tokens, 1, 1, size / 2]`."""
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).to(x.dtype)


class Stream(nn.Module):
    """The weights of one kind of token."""

    def __init__(self, config: TransformerConfig, provider: BackendSpecProvider) -> None:
        super().__init__()
        width, self.head_size = config.hidden_size, config.kv_channels
        common = {"config": config, "init_method": config.init_method, "bias": True, "skip_bias_add": False}
        column, row = provider.column_parallel_linear(), provider.row_parallel_linear()
        norm = provider.layer_norm(rms_norm=True, for_qk=True)
        self.modulation = nn.Linear(width, 6 * width, dtype=config.params_dtype)
        self.qkv = column(width, 3 * width, **common)
        self.q_norm = norm(config=config, hidden_size=self.head_size, eps=EPS)
        self.k_norm = norm(config=config, hidden_size=self.head_size, eps=EPS)
        self.projection = row(width, width, input_is_parallel=True, **common)
        self.up = column(width, config.ffn_hidden_size, **common)
        self.down = row(config.ffn_hidden_size, width, input_is_parallel=True, **common)

    def before_attention(self, x: Tensor, shift: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        qkv, _ = self.qkv(modulate(x, shift, scale))
        q, k, v = qkv.unflatten(-1, (-1, 3, self.head_size)).unbind(-2)
        return self.q_norm(q), self.k_norm(k), v

    def after_attention(
        self, x: Tensor, attended: Tensor, gate: Tensor, shift: Tensor, scale: Tensor, mlp_gate: Tensor
    ) -> Tensor:
        x = x + gate * self.projection(attended)[0]
        hidden = F.gelu(self.up(modulate(x, shift, scale))[0], approximate="tanh")
        return x + mlp_gate * self.down(hidden)[0]


class FluxBlock(nn.Module):
    def __init__(self, config: TransformerConfig, provider: BackendSpecProvider) -> None:
        super().__init__()
        self.image, self.text = Stream(config, provider), Stream(config, provider)
        self.attention = provider.core_attention()(
            config=config, layer_number=1, attn_mask_type=AttnMaskType.no_mask, attention_type="self"
        )

    def forward(
        self, image: Tensor, text: Tensor, condition: Tensor, angles: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`condition` is `[batch, width]`. `angles` has the text's tokens first."""
        of_image = self.image.modulation(F.silu(condition)).chunk(6, -1)
        of_text = self.text.modulation(F.silu(condition)).chunk(6, -1)
        pairs = zip(
            self.text.before_attention(text, *of_text[:2]),
            self.image.before_attention(image, *of_image[:2]),
            strict=True,
        )
        q, k, v = (torch.cat(pair) for pair in pairs)
        attended = self.attention(
            rotate(q, angles), rotate(k, angles), v, None, attn_mask_type=AttnMaskType.no_mask
        )
        to_text, to_image = attended.split([text.shape[0], image.shape[0]])
        return (
            self.image.after_attention(image, to_image, *of_image[2:]),
            self.text.after_attention(text, to_text, *of_text[2:]),
        )
