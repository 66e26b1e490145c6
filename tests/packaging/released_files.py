"""The small runs and tensors whose files, as a release stored them, are in tests/data/.

With that release installed, `python -m tests.packaging.released_files ARCHIVE.tar.xz` writes them. An
archive is never written again. megatron-core cannot read the checkpoints of its later releases, so each
archive names its own.
"""

import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import torch

import turbofan
from turbofan.megatron import TurboFloat8LocalSpecProvider, gpt_spec

# isort: split

from megatron.core import dist_checkpointing, package_info
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from tests.megatron.models import (
    MLA,
    MOE,
    RMS,
    SWIGLU,
    forward_and_backward,
    make_config,
    make_model,
    megatron_running,
    writers_of_older_releases,
)
from tests.support.cuda_on_cpu import cuda_on_cpu

RELEASE = (package_info.MAJOR, package_info.MINOR)
SIZES = {"hidden_size": 16, "ffn_hidden_size": 16, "num_attention_heads": 2, "kv_channels": 8}
# Before 0.19, moe_grouped_gemm needs another package.
EXPERTS = MOE | {"moe_grouped_gemm": RELEASE >= (0, 19), "moe_shared_expert_intermediate_size": 16}
LATENT = MLA | dict.fromkeys(
    ["q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"], 8
)
HISTORY = {"fp8_amax_history_len": 4, "fp8_amax_compute_algo": "max"}
# The settings, and whether the linear layers have delayed scaling.
RUNS = {
    "dense": ({"num_layers": 1}, False),
    "moe": (EXPERTS | {"qk_layernorm": True}, False),
    "mla": (LATENT | {"num_layers": 1}, False),
    "delayed": (RMS | SWIGLU | HISTORY | {"num_layers": 1}, True),
    "delayed-moe": (EXPERTS | HISTORY | {"num_layers": 1, "moe_layer_freq": 1}, True),
}
# The distributed optimizer's two formats, by position and by name; and torch.save of plain state dicts.
FORMATS = ["dp_reshardable", "fully_reshardable", "state_dict"]


class Run:
    def __init__(self, name, format):
        settings, is_delayed = RUNS[name]
        spec = partial(gpt_spec, provider=TurboFloat8LocalSpecProvider("delayed") if is_delayed else None)
        self.format, self.gpt = format, make_model(spec, make_config(torch.bfloat16, **SIZES | settings))
        options = {"use_distributed_optimizer": format != "state_dict"}
        self.model = DistributedDataParallel(
            self.gpt.config, DistributedDataParallelConfig(**options), self.gpt
        )
        adam = OptimizerConfig(lr=1e-2, bf16=True, params_dtype=torch.bfloat16, clip_grad=0.0, **options)
        self.optimizer = get_megatron_optimizer(adam, [self.model])

    def step(self):
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        logits = forward_and_backward(self.model)
        self.model.finish_grad_sync()
        self.optimizer.step()
        return logits

    def contents(self):
        """All that a checkpoint has to hold, by the parameters' names."""
        held = dict(self.gpt.state_dict())
        for optimizer in self.optimizer.chained_optimizers:
            for name, weight in self.gpt.named_parameters():
                if state := optimizer.optimizer.state.get(weight.main_param):
                    held |= {f"{name}:{key}": t for key, t in (state | {"main": weight.main_param}).items()}
        return {name: t.detach().clone() for name, t in held.items() if t is not None}

    def weights(self):
        return {name: t for name, t in self.contents().items() if name.endswith(":main")}

    def sharded(self, is_loading):
        model, metadata = self.gpt.sharded_state_dict(), {"distrib_optim_sharding_type": self.format}
        optimizer = self.optimizer.sharded_state_dict(model, is_loading=is_loading, metadata=metadata)
        return {"model": model, "optimizer": optimizer}

    def save(self, folder):
        folder.mkdir(parents=True)
        if self.format == "state_dict":
            state = {"model": self.gpt.state_dict(), "optimizer": self.optimizer.state_dict()}
            return torch.save(state, folder / "state.pt")
        with writers_of_older_releases():
            dist_checkpointing.save(self.sharded(is_loading=False), str(folder))

    def load(self, folder):
        if self.format == "state_dict":
            state = torch.load(folder / "state.pt")
        else:
            state = dist_checkpointing.load(self.sharded(is_loading=True), str(folder), strict="raise_all")
        self.gpt.load_state_dict(state["model"], strict=True)
        self.optimizer.load_state_dict(state["optimizer"])


FP8_DTYPES = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
# Each is the options of a quantiser.
FP8 = [
    {"recipe": recipe, "dtype": dtype}
    for recipe in ("tensorwise", "rowwise", "blockwise", "blockwise_2d")
    for dtype in FP8_DTYPES
]
MXFP4 = [{}, {"tiles": True}, {"scale_rule": "floor"}, {"scale_rule": "ceil"}, {"hadamard": True}]


def quantized(x):
    """For each quantiser: its options, its four results with the transpose, and what the two pairs mean."""
    rows = []
    for options in FP8 + MXFP4:
        quantize = turbofan.quantize_fp8 if "recipe" in options else turbofan.quantize_mxfp4
        results = quantize(x, with_transpose=True, **options)
        rows.append((options, results, dequantized(options, results)))
    return rows


def dequantized(options, results):
    if "recipe" in options:
        return [turbofan.dequantize_fp8(*pair, options["recipe"]) for pair in (results[:2], results[2:])]
    return [turbofan.dequantize_mxfp4(*pair) for pair in (results[:2], results[2:])]


def write(folder):
    torch.manual_seed(0)
    x = (torch.randn(3, 130) * torch.logspace(-2, 2, 130)).bfloat16()
    torch.save({"x": x, "rows": quantized(x)}, folder / "quantized.pt")
    with megatron_running("cpu"), cuda_on_cpu():
        for name in RUNS:
            for format in FORMATS:
                run = Run(name, format)
                for _ in range(3):
                    run.step()
                run.save(folder / name / format)
                expected = {"saved": run.contents(), "logits": run.step(), "stepped": run.weights()}
                torch.save(expected, folder / name / f"{format}.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(sys.argv[1], "x:xz") as archive:
        write(Path(scratch))
        archive.add(scratch, ".")
