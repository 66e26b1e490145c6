"""The noise that attention adds to a pretrained model's gradients, in bf16 and in FP8.

All but attention runs in fp32. The signal-to-noise ratio is of all the parameters' gradients together,
against fp32 attention, for the start of the Apache licence. It downloads the model.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import turbofan
from attention_fp8 import snr

LICENSE = Path(__file__).resolve().parent.parent / "LICENSE"
Attend = Callable[..., Tensor]


def unfused(q: Tensor, k: Tensor, v: Tensor, softmax_scale: float, causal: bool) -> Tensor:
    k, v = (t.repeat_interleave(q.size(2) // k.size(2), 2) for t in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * softmax_scale
    hidden = torch.full(scores.shape[2:], causal, device=q.device).triu(1)
    return torch.einsum("bhij,bjhd->bihd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)


def gradients(model: Any, tokens: Tensor, attend: Attend, dtype: torch.dtype) -> Tensor:
    def attention(_: Any, *inputs: Tensor, scaling: float, **unused: Any) -> tuple[Tensor, None]:
        q, k, v = (t.transpose(1, 2).to(dtype) for t in inputs[:3])
        return attend(q, k, v, softmax_scale=scaling, causal=True).float(), None

    transformers.AttentionInterface.register("measured", attention)
    model.set_attn_implementation("measured")
    loss = model(tokens, labels=tokens, use_cache=False).loss
    return torch.cat([t.flatten() for t in torch.autograd.grad(loss, list(model.parameters()))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model)
    text = " ".join(LICENSE.read_text().split())
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, : args.tokens].to(device)
    exact = gradients(model.to(device), tokens, unfused, torch.float32)
    kinds: dict[str, Attend] = {
        "unfused bf16": unfused,
        "flash_attn_func": turbofan.flash_attn_func,
        "flash_attn_fp8_func": turbofan.flash_attn_fp8_func,
    }
    for name, attend in kinds.items():
        print(f"{name}: {snr(gradients(model, tokens, attend, torch.bfloat16), exact):.1f} dB", flush=True)


if __name__ == "__main__":
    main()
