"""torch's own unfused attention, as a reference."""

import math

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def torchs_attention(query, key, value, attn_mask=None, is_causal=False, **options):
    """Its math back end, kept in the inputs' dtype. That refuses a mask beside `is_causal`, so they merge."""
    if is_causal and attn_mask is not None:
        seen = torch.ones(query.size(-2), key.size(-2), dtype=torch.bool, device=query.device).tril()
        attn_mask = attn_mask & seen if attn_mask.dtype == torch.bool else attn_mask.where(seen, -math.inf)
        is_causal = False
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(
                query, key, value, attn_mask, is_causal=is_causal, **options
            )
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
