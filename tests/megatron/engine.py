"""Small models for which we must store what Transformer Engine stores, and that library's own on the CPU.

With Transformer Engine installed, `python -m tests.megatron.engine` writes RECORD. It needs no GPU.
"""

import json
import lzma
from contextlib import ExitStack, contextmanager
from itertools import chain
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, apply_factories
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    param_and_grad_buffer,
)
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer, _get_dtype_key

from tests import ROOT
from tests.megatron.models import MLA, RMS, SWIGLU, make_config, make_model, megatron_running
from tests.support.cuda_on_cpu import cuda_on_cpu

RECORD = ROOT / "tests" / "data" / "transformer-engine-layouts.json.xz"
BUCKET_SIZE, STEPS = 3000, 3
IN_FILES = ("state_dict", "parameter_state")  # the formats that are no distributed checkpoint

# Few parameters are multiples of the 64 elements to which the distributed optimizer aligns them.
SIZES = {"hidden_size": 24, "ffn_hidden_size": 20, "num_attention_heads": 2, "kv_channels": 8}
EXPERTS = {
    "num_moe_experts": 3,
    "moe_router_topk": 2,
    "moe_ffn_hidden_size": 12,
    "moe_grouped_gemm": True,
    "moe_token_dispatcher_type": "allgather",
}
QWEN3 = RMS | SWIGLU | EXPERTS | {"qk_layernorm": True}
GPT_OSS = QWEN3 | {"qk_layernorm": False, "add_bias_linear": True, "softmax_type": "learnable"}
DEEPSEEK = (
    MLA
    | EXPERTS
    | dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim"], 12)
    | {
        "v_head_dim": 8,
        "moe_layer_freq": [0, 1],
        "moe_shared_expert_intermediate_size": 10,
        "mtp_num_layers": 1,
    }
    | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
)
DELAYED = {"fp8": "hybrid", "fp8_recipe": "delayed", "fp8_amax_history_len": 4}
FP8_WEIGHTS = {"fp8": "e4m3", "fp8_recipe": "tensorwise", "fp8_param": True}
SINGLE = {"moe_use_grouped_tensor": True, "moe_single_grouped_weight": True}
MODELS = {
    "gpt": {},
    "llama, fp8 weights": RMS | SWIGLU | DELAYED | {"fp8_param": True},
    "qwen3, latent": QWEN3 | {"moe_latent_size": 8, "moe_use_norm_before_up_proj": True},
    "qwen3, ungrouped": QWEN3 | DELAYED | {"moe_grouped_gemm": False},
    "gpt-oss": GPT_OSS,
    "gpt-oss, delayed": GPT_OSS | DELAYED,
    "gpt-oss, single weight": GPT_OSS | SINGLE,
    "gpt-oss, single both": GPT_OSS | SINGLE | {"moe_single_grouped_bias": True},
    "deepseek": DEEPSEEK,
    "deepseek, joined": DEEPSEEK | DELAYED | {"mla_down_proj_fusion": True},
    "deepseek, fp8 weights": DEEPSEEK
    | FP8_WEIGHTS
    | {"first_last_layers_bf16": True, "num_layers_at_end_in_bf16": 0},
}


def build(settings):
    """Ours after install(), and that library's under `engine_on_cpu()`."""
    config = make_config(torch.bfloat16, **SIZES | settings, transformer_impl="transformer_engine")
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=True)
    mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, True) if config.mtp_num_layers else None
    return make_model(lambda _: spec, config, mtp_block_spec=mtp, parallel_output=True)


@contextmanager
def engine_on_cpu():
    """Its modules and its Adam can be built, saved and loaded. A weight that would be FP8 is only marked."""
    from transformer_engine.pytorch.module.base import TransformerEngineBaseModule as Base

    reset = Base.reset_parameters

    def reset_and_mark(module, *args, **kwargs):
        is_fp8, module.primary_weights_in_fp8 = module.primary_weights_in_fp8, False
        reset(module, *args, **kwargs)
        for name, weight in module.named_parameters(recurse=False):
            weight.would_be_fp8 = is_fp8 and module.param_init_meta[name].fp8_meta_index is not None

    def init(module, *args, init=Base.__init__, **kwargs):
        with mock.patch("torch.cuda.is_available", return_value=True):
            init(module, *args, **kwargs)

    with ExitStack() as patches:
        patches.enter_context(mock.patch.multiple(Base, __init__=init, reset_parameters=reset_and_mark))
        hopper = SimpleNamespace(major=9, minor=0, multi_processor_count=132)
        patches.enter_context(mock.patch("torch.cuda.get_device_properties", return_value=hopper))
        yield


class Run:
    """`format` may also be "plain", the distributed checkpoint of an optimizer that is not distributed."""

    def __init__(self, gpt, format="dp_reshardable", seed=0):
        self.gpt, self.format = gpt, format
        with torch.no_grad():
            for number, weight in enumerate(gpt.parameters()):
                values = torch.randn(
                    weight.shape, generator=torch.Generator().manual_seed(1000 * seed + number)
                )
                weight.copy_(values / 8)
        options = {"use_distributed_optimizer": format not in ("state_dict", "plain")}
        buckets = {"bucket_size": BUCKET_SIZE, "overlap_grad_reduce": True, "grad_reduce_in_fp32": True}
        self.model = DistributedDataParallel(
            gpt.config, DistributedDataParallelConfig(**options | buckets), gpt
        )
        adam = OptimizerConfig(lr=0.0, bf16=True, params_dtype=torch.bfloat16, **options)
        self.optimizer = get_megatron_optimizer(adam, [self.model])

    def sharded(self, is_loading):
        model = self.gpt.sharded_state_dict()
        metadata = {"distrib_optim_sharding_type": self.format, "checkpoint_version": 3.1}
        optimizer = self.optimizer.sharded_state_dict(model, is_loading=is_loading, metadata=metadata)
        return {"model": model, "optimizer": optimizer}

    def save(self, folder, edit=lambda state: None):
        folder.mkdir(parents=True, exist_ok=True)
        mark_state(self.optimizer)
        if self.format in IN_FILES:
            state = {"model": self.gpt.state_dict(), "optimizer": self.optimizer.state_dict()}
            torch.save(state, folder / f"{dist.get_rank()}.pt")
            if self.format == "parameter_state":
                self.optimizer.save_parameter_state(folder / f"moments{dist.get_rank()}.pt")
        else:
            edit(state := self.sharded(is_loading=False))
            dist_checkpointing.save(state, str(folder))
        return self

    def load(self, folder, load=None):
        if self.format in IN_FILES:
            state = torch.load(folder / f"{dist.get_rank()}.pt", weights_only=False)
        else:
            state = (load or dist_checkpointing.load)(self.sharded(True), str(folder), strict="raise_all")
        unmatched = [*chain(*self.gpt.load_state_dict(state["model"], strict=False))]
        # Under mla_down_proj_fusion, that library's layers miss these in their own checkpoints too.
        is_excused = any(map(is_engines, self.gpt.modules()))
        assert [
            key for key in unmatched if not (is_excused and key.endswith("_down_proj._extra_state"))
        ] == []
        self.optimizer.load_state_dict(state["optimizer"])
        if self.format == "parameter_state":
            self.optimizer.load_parameter_state(folder / f"moments{dist.get_rank()}.pt")
        return self

    def weights(self):
        state = self.gpt.state_dict()
        return {
            name: torch.empty(t.shape).copy_(t) for name, t in state.items() if "_extra_state" not in name
        }


def is_engines(thing):
    return any("transformer_engine" in kind.__module__ for kind in type(thing).__mro__)


def mark_state(optimizer):
    """As after STEPS steps, with moments that tell which weight they belong to."""
    for each in optimizer.chained_optimizers:
        adam = each.optimizer
        for group in adam.param_groups:
            group.update({"step": STEPS} if is_engines(adam) else {})
            for main in group["params"]:
                state = adam.state[main]
                state.update(exp_avg=main.detach() / 64, exp_avg_sq=main.detach().square())
                state.update({} if is_engines(adam) else {"step": torch.tensor(float(STEPS))})


def assert_has_marked_state(model, optimizer):
    """Each main weight and moment is in the place of the weight that it was made from."""
    checked = 0
    for each in optimizer.chained_optimizers:
        adam = each.optimizer
        groups = {main: group for group in adam.param_groups for main in group["params"]}
        for name, weight in model.named_parameters():
            if (main := getattr(weight, "main_param", None)) not in groups:
                continue
            own, state = torch.empty(weight.shape).copy_(weight.detach()).flatten(), adam.state[main]
            if hasattr(each, "buffers"):
                held = each._get_model_param_range_map(weight)["param"]
                own = own[held.start : held.end]
            found = [t.detach().cpu().flatten() for t in (main, state["exp_avg"], state["exp_avg_sq"])]
            assert all(map(torch.equal, found, (own, own / 64, own.square()))), name
            if is_engines(adam):  # which hands these to its kernel
                step, corrects = groups[main]["step"], groups[main]["bias_correction"]
                assert (type(step), step, corrects, "step" in state) == (int, STEPS, True, False)
            else:
                assert state["step"] == STEPS
            checked += 1
    assert (
        checked == sum(getattr(weight, "main_param", None) is not None for weight in model.parameters()) > 0
    )


def keys_of(model):
    """Each key of its state dict and of its distributed checkpoint, with the shape if it is a weight's."""
    state, sharded = model.state_dict(), model.sharded_state_dict()
    apply_factories(sharded)
    return {
        "state_dict": {name: None if "_extra_state" in name else list(t.shape) for name, t in state.items()},
        "checkpoint": dict(
            (shard.unique_key, None)
            if isinstance(shard, ShardedObject)
            else (shard.key, list(shard.global_shape))
            for shard in nested_values(sharded)
        ),
    }


def buckets_of(model):
    """Where the distributed optimizer has each parameter: its bucket's key and size, and its offset."""
    names, places = {weight: name for name, weight in model.named_parameters()}, {}
    options = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    with mock.patch.object(
        param_and_grad_buffer, "_param_uses_quantized_storage", lambda w: getattr(w, "would_be_fp8", False)
    ):
        layouts = DistributedOptimizer.compute_full_param_layout(list(names), BUCKET_SIZE, 1, options).layouts
    for number, (kind, layout) in enumerate(layouts.items()):
        for weight, (start, _, bucket) in layout.param_index_map.items():
            key = f"gbuf_idx_{number}.dtype_{_get_dtype_key(kind.param_dtype)}.bucket_idx_{bucket}"
            size, offset = layout.per_bucket_numel_unpadded[bucket], start - layout.bucket_indices[bucket][0]
            places[names[weight]] = [key, size, offset]
    return {name: places[name] for name in names.values()}


def describe(name):
    with engine_on_cpu(), cuda_on_cpu():
        model = build(MODELS[name])
        return keys_of(model) | {"buckets": buckets_of(model)}


if __name__ == "__main__":
    with megatron_running("cpu"):
        RECORD.write_bytes(lzma.compress(json.dumps({name: describe(name) for name in MODELS}).encode()))
