"""Where a training step's kernel time goes."""

import collections
import re

import torch

import timing

# The first that matches a kernel's name. Inductor names a kernel after the operators in it.
KINDS = {
    "GLU": r"silu|gelu|glu",
    "RoPE": r"rope|triton.*_(cos|sin|neg|stack)_",
    "optimiser": r"adam|multi_tensor|gradient_",
    "loss": r"cross_entropy",
    "norms": r"norm|sum_partials|triton.*rsqrt",
    "other compiled": r"triton",
    "routing": r"scatter|gather|index|topk|sort|nonzero|masked_select|cub::",
    "attention": r"attn|attention|sdpa|fmha|flash|cudnn|softmax",
    "quantisers": r"quant|amax|cast_transpose",
    "GEMMs": r"nvjet|gemm|cutlass|cublas|splitk|mm$",
    "copies": r"copy|memcpy|cat|clone",
    "other": r"",
}


class Profile:
    """Of one call. Without a GPU, it has the CPU's operators."""

    def __init__(self, step: timing.Call) -> None:
        on_gpu, activity = torch.cuda.is_available(), torch.profiler.ProfilerActivity
        with torch.profiler.profile(activities=[activity.CUDA if on_gpu else activity.CPU]) as profile:
            step()
            if on_gpu:
                torch.cuda.synchronize()
        self.kernels = [
            (
                (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e3,
                event.count,
                event.key,
            )
            for event in profile.key_averages()
        ]
        self.milliseconds: float = sum(milliseconds for milliseconds, _, _ in self.kernels)

    def print(self, title: str, step_milliseconds: float) -> None:
        kinds: dict[str, float] = collections.defaultdict(float)
        lines = []
        for milliseconds, count, name in sorted(self.kernels, reverse=True):
            kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, name, re.IGNORECASE))
            kinds[kind] += milliseconds
            short = re.sub(r"^void |at::native::", "", name)[:120]
            lines.append(f"  {milliseconds:6.2f} in {count:4} | {kind} | {short}")
        shares = ", ".join(f"{kind} {kinds[kind]:.2f}" for kind in sorted(kinds, key=kinds.get, reverse=True))
        print(f"\n{title}, ms: {shares}; step less kernels {step_milliseconds - self.milliseconds:.2f}")
        print(*lines[:28], sep="\n", flush=True)
