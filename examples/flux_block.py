"""A double-stream diffusion block like Flux's, built from a Megatron spec provider.

    config = flux_config()
    block = FluxBlock(config, TurboFloat8LocalSpecProvider())
    image, text = block(image, text, condition, angles)

Image and text tokens have weights of their own and attend jointly. Tensors are `[tokens, batch, width]`.
`PlainFluxBlock` leaves all that lies between the provider's layers to torch. `FluxBlock` has the same
parameters, and puts Turbofan's operators there.
"""

from functools import partial
from typing import Any

import turbofan.megatron  # older Megatron releases need this first under a new torch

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

    def split_heads(self, x: Tensor) -> tuple[Tensor, ...]:
        """q, k and v, as `[tokens, batch, heads, size]` views of one projection."""
        return self.qkv(x)[0].unflatten(-1, (-1, 3, self.head_size)).unbind(-2)


class PlainFluxBlock(nn.Module):
    def __init__(self, config: TransformerConfig, provider: BackendSpecProvider) -> None:
        super().__init__()
        self.config = config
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
        q, k, v = self.joint_qkv(
            self.modulate(text, *of_text[:2]), self.modulate(image, *of_image[:2]), angles
        )
        attended = self.attention(q, k, v, None, attn_mask_type=AttnMaskType.no_mask)
        to_text, to_image = attended.split([text.shape[0], image.shape[0]])
        return (
            self.after_attention(self.image, image, to_image, *of_image[2:]),
            self.after_attention(self.text, text, to_text, *of_text[2:]),
        )

    def after_attention(self, stream: Stream, x: Tensor, attended: Tensor, *modulation: Tensor) -> Tensor:
        gate, shift, scale, mlp_gate = modulation
        modulated, x = self.add_and_modulate(gate * stream.projection(attended)[0], x, shift, scale)
        hidden = F.gelu(stream.up(modulated)[0], approximate="tanh")
        return x + mlp_gate * stream.down(hidden)[0]

    def modulate(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift

    def add_and_modulate(
        self, update: Tensor, x: Tensor, shift: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = x + update
        return self.modulate(x, shift, scale), x

    def joint_qkv(self, text: Tensor, image: Tensor, angles: Tensor) -> tuple[Tensor, ...]:
        parts = []
        for stream, x in (self.text, text), (self.image, image):
            q, k, v = stream.split_heads(x)
            parts.append((stream.q_norm(q), stream.k_norm(k), v))
        q, k, v = (torch.cat(pair) for pair in zip(*parts, strict=True))
        return rotate(q, angles), rotate(k, angles), v


class FluxBlock(PlainFluxBlock):
    def modulate(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        """One sample's modulation is a LayerNorm's zero-centred weight and its bias."""
        norm = partial(turbofan.layernorm, eps=EPS, zero_centered=True)
        if x.shape[1] == 1:
            return norm(x, scale.squeeze(0), shift.squeeze(0))
        # Each sample is read in place. Stacking moves fewer bytes than a broadcast product and its backward.
        samples = zip(x.unbind(1), scale.unbind(), shift.unbind(), strict=True)
        return torch.stack([norm(*sample) for sample in samples], 1)

    def add_and_modulate(
        self, update: Tensor, x: Tensor, shift: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        if x.shape[1] > 1:  # the sums would have to be stacked too
            return super().add_and_modulate(update, x, shift, scale)
        return turbofan.add_layernorm(update, x, scale.squeeze(0), shift.squeeze(0), EPS, zero_centered=True)

    def joint_qkv(self, text: Tensor, image: Tensor, angles: Tensor) -> tuple[Tensor, ...]:
        tables = (table.flatten(1).split([len(text), len(image)]) for table in (angles.cos(), angles.sin()))
        parts = []
        for stream, x, cos, sin in zip((self.text, self.image), (text, image), *tables, strict=True):
            # All samples turn alike, so their heads count as those of one packed token.
            q, k, v = (t.flatten(1, 2) for t in stream.split_heads(x))
            q, k = turbofan.qk_norm_rope(
                *(q, k, stream.q_norm.weight, stream.k_norm.weight, cos, sin, EPS),
                interleaved=True,
                zero_centered=self.config.layernorm_zero_centered_gamma,
            )
            parts.append((q, k, v))
        return tuple(torch.cat(pair).unflatten(1, (text.shape[1], -1)) for pair in zip(*parts, strict=True))
