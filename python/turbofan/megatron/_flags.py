"""The flags that Megatron leaves to Transformer Engine or Apex: each is honoured, idle or refused.

All other flags are read by Megatron's own code, which goes on running. docs/megatron.md shows these tables.
A row is asked of the launcher's arguments and of configs alike, so it names its setting under either's name.
"""

from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F

from .._compat import look_up
from .._compat.megatron_flags import FLEX_LIBRARIES, PACKED_INDICES
from ._settings import setting_of

Part = Literal["layer", "attention", "norm", "quantized linear"]

# The kinds of a HybridModel's layer that Megatron builds only from Transformer Engine.
LACKING_LAYERS = {
    "K": "Kimi delta attention",
    "D": "DeepSeek sparse attention",
    "C": "compressed sparse attention",
    "H": "heavily compressed attention",
    "W": "DeepSeek-V4's window attention",
}


class Settings:
    """Reads the launcher's arguments or a config. A setting that they lack is None."""

    def __init__(self, holder: object) -> None:
        self.holder, self.are_flags = holder, isinstance(holder, Namespace)

    def __getattr__(self, name: str) -> Any:
        return setting_of(self.holder, name)


@dataclass(frozen=True)
class Flag:
    """
    Args:
        name: As it is typed, or a config's field that has no flag.
        note: What happens, or why it cannot.
        settings: Each with the value that does without it. By default the one of its name, False.
        when: Any further condition.
        part: The kind of our modules that refuses any other value, also without `install()`.
        remedy: Flags to add, for one that is refused. By default the remedy is to leave it out.
        stays: For an idle one, that it is not switched off, since nothing that runs acts on it.
    """

    name: str
    note: str
    settings: Mapping[str, object] = field(default_factory=dict)
    when: Callable[[Settings], object] = lambda _: True
    part: Part | None = None
    remedy: str | None = None
    stays: bool = False

    @cached_property
    def off(self) -> Mapping[str, object]:
        return self.settings or {_name_in_config(self.name): False}

    def given_in(self, holder: object) -> dict[str, object]:
        """Its settings that are not off, if the row applies."""
        values = {name: setting_of(holder, name) for name in self.off}
        given = {name: value for name, value in values.items() if value not in (None, self.off[name])}
        return given if given and self.when(Settings(holder)) else {}


def _name_in_config(flag: str) -> str:
    return flag.split()[0].removeprefix("--").replace("-", "_")


def _each(names: str, note: str, **row: Any) -> list[Flag]:
    """Rows for several switches."""
    return [Flag(name, note, **row) for name in names.split()]


def _valued(name: str, note: str, default: object = None, **row: Any) -> Flag:
    """A row for a flag that takes a value, and whose setting has its name."""
    return Flag(name, note, {_name_in_config(name): default}, **row)


def _has_experts(run: Settings) -> bool:
    return bool(run.num_experts or run.num_moe_experts)


def _is_quantized(run: Settings) -> bool:
    return bool(run.fp8 or run.fp4)


def _is_stock(run: Settings) -> bool:
    """Whether the launcher builds Megatron's local spec. A config cannot tell."""
    return run.are_flags and run.spec in (None, ["local"]) and run.transformer_impl == "local"


def _loops_over_experts(run: Settings) -> bool:
    return _has_experts(run) and bool(run.fp4 or (run.fp8 and run.fp8_recipe == "delayed"))


def _stacks_experts(run: Settings) -> bool:
    return _has_experts(run) and not (_loops_over_experts(run) or _is_stock(run))


def _lacks_flex_library(run: Settings) -> bool:
    target = FLEX_LIBRARIES.get(run.moe_flex_dispatcher_backend)
    return run.moe_token_dispatcher_type == "flex" and not (target and look_up(target))


def _has_gelu(run: Settings) -> bool:
    if run.activation_func is not None:
        return run.activation_func is F.gelu
    return not (run.swiglu or run.squared_relu or run.quick_geglu)


def _splits_packs_without_engine(run: Settings) -> bool:
    is_packed = run.sft or run.dataloader_inter_document_masking or run.use_varlen_dataset
    is_split = (is_packed or run.sequence_packing_scheduler) and run.attention_cp_layout != "contiguous"
    return is_split and not look_up(PACKED_INDICES.targets[0])


def _has_lacking_layers(run: Settings) -> bool:
    """A spec of the user's may have modules for them."""
    is_megatrons = not run.spec or run.spec[0].startswith("megatron.")
    pattern = run.hybrid_layer_pattern or run.hybrid_override_pattern
    return is_megatrons and not LACKING_LAYERS.keys().isdisjoint(pattern)


def _builds_variant_as_gpt(run: Settings) -> bool:
    return not (run.hybrid_layer_pattern or run.hybrid_override_pattern or run.is_hybrid_model)


HONOURED = (
    Flag("--transformer-impl transformer_engine", "Our layers, with that library's parameter names"),
    *_each(
        "apply_rope_fusion gradient_accumulation_fusion --moe-permute-fusion --moe-router-fusion "
        "--cross-entropy-loss-fusion --cross-entropy-fusion-impl --mla-down-proj-fusion",
        "On [our kernels](fusions.md). The first two are the launcher's defaults",
    ),
    Flag("--moe-grouped-gemm", "[Stacked experts](experts.md#the-experts)"),
    *_each(
        "--fp8-format --fp8-recipe --fp8-margin --fp8-amax-history-len --fp8-amax-compute-algo "
        "--no-fp8-wgrad --fp4-format --fp4-recipe --fp8-dot-product-attention --first-last-layers-bf16 "
        "--keep-mtp-in-bf16",
        "[Our recipes](#fp8-and-mxfp4), with experts and every kind of recompute",
    ),
    *_each(
        "--window-size --softmax-type --attn-logit-softcapping --cp-comm-type --deterministic-mode "
        "--sequence-packing-scheduler",
        "[Our attention](megatron-core.md#what-is-honoured)",
    ),
    Flag("--output-logit-dtype", "The output layer's product is not rounded to 16 bits, and is not fused"),
    *(
        Flag(name, "[Graphs of each layer](#cuda-graphs)")
        for name in (
            "--cuda-graph-impl local",
            "--cuda-graph-impl transformer_engine",
            "--cuda-graph-modules",
        )
    ),
    Flag("--cuda-graph-impl full_iteration", "[One graph](#cuda-graphs) of all microbatches"),
    Flag("--optimizer-cuda-graph", "[One graph](#cuda-graphs) of the optimiser's step"),
    *_each(
        "--use-precision-aware-optimizer --exp-avg-dtype --exp-avg-sq-dtype --main-params-dtype "
        "--main-grads-dtype",
        "Our Adam, with [state in 16 bits](fusions.md#state-in-16-bits)",
    ),
    *_each("--log-params-norm --log-num-zeros-in-grad", "One pass of our kernels over all tensors"),
    *_each(
        "--save-activations-interval --save-dgrads-interval",
        "In those steps, our linear layers and norms are called one by one",
    ),
)

_NO_OVERLAP = "It only overlaps communication, by a schedule that we lack"
_WHOLE_WEIGHTS = "Weights are kept and gathered in 16 bits"
_ON_DEVICE = "Activations stay on the GPU"
_OUR_KERNELS = "Our kernels run instead"
_OUR_LAYOUT = "Experts keep our own layout"
_STORED_ALIKE = "Keep it as it was when resuming"
_NO_APEX = "With `--transformer-impl local` and no Apex, torch's kernels run instead"
_UNREAD = "The recipe does not use it"

# These change neither the model nor what a checkpoint holds of it.
IDLE = (
    Flag("--tp-comm-overlap", _NO_OVERLAP),
    _valued("--symmetric-ar-type", "The all-reduce is NCCL's"),
    *_each(
        "--overlap-moe-expert-parallel-comm --ep-overlap-early-attn-memory-release "
        "--high-priority-a2a-comm-stream",
        _NO_OVERLAP,
    ),
    *_each(
        "--delay-wgrad-compute --overlap-dispatch-backward-with-experts-wgrad "
        "--defer-embedding-wgrad-compute",
        "Weight gradients are computed at once",
    ),
    Flag(
        "--fp8-param-gather",
        f"{_WHOLE_WEIGHTS}. {_STORED_ALIKE}",
        {"fp8_param": False, "fp8_param_gather": False},
        stays=True,
    ),
    Flag(
        "--fp4-param-gather",
        _WHOLE_WEIGHTS,
        {"fp4_param": False, "fp4_param_gather": False},
        part="quantized linear",
    ),
    *_each("--keep-fp8-transpose-cache --stream-ckpt-dequant", _WHOLE_WEIGHTS),
    Flag(
        "--moe-token-dispatcher-type flex",
        "Unless DeepEP or HybridEP is there, tokens go through the all-to-all dispatcher",
        {
            "moe_token_dispatcher_type": "alltoall",
            "moe_flex_dispatcher_backend": "deepep",
            "moe_enable_deepep": False,
        },
        when=_lacks_flex_library,
    ),
    Flag(
        "--moe-shared-expert-overlap",
        "With the all-to-all dispatcher, shared experts run ahead of the router",
        when=lambda run: run.moe_token_dispatcher_type == "alltoall",
        stays=True,
    ),
    Flag("--moe-router-fusion", "With `--transformer-impl local`, the router is Megatron's", when=_is_stock),
    Flag(
        "gradient_accumulation_fusion",
        "With `--use-megatron-fsdp`, gradients are added after their product",
        when=lambda run: run.use_megatron_fsdp,
    ),
    Flag(
        "persist_layer_norm",
        _NO_APEX,
        {"no_persist_layer_norm": True},
        when=lambda run: _is_stock(run) and not look_up("apex"),
    ),
    Flag(
        "masked_softmax_fusion",
        _NO_APEX,
        when=lambda run: _is_stock(run) and not look_up("scaled_masked_softmax_cuda"),
    ),
    Flag("--moe-virtual-expert-load-balance", "Each expert stays on its own rank"),
    Flag(
        "--moe-megakernel-backend",
        _OUR_KERNELS,
        {"moe_megakernel_backend": None, "moe_megakernel_backend_config": None},
    ),
    *_each(
        "--moe-router-padding-for-quantization --moe-router-padding-for-fp8",
        "Our products take any number of rows",
    ),
    Flag(
        "--cpu-offloading-num-layers", _ON_DEVICE, {"cpu_offloading": False, "cpu_offloading_num_layers": 0}
    ),
    Flag(
        "--fine-grained-activation-offloading",
        _ON_DEVICE,
        {
            "fine_grained_activation_offloading": False,
            "offload_modules": [],
            "fine_grained_offloading_buffer_size_gib": 0.0,
        },
    ),
    Flag("--moe-paged-stash", _ON_DEVICE),
    Flag("--init-model-with-meta-device", "Weights are initialised as they are made"),
    Flag("--use-transformer-engine-op-fuser", _OUR_KERNELS, part="layer"),
    Flag("--use-te-activation-func", _OUR_KERNELS, when=lambda run: not _has_gelu(run), part="layer"),
    *_each(
        "--use-grouped-gemm-for-dense-mlp --use-grouped-gemm-for-shared-expert "
        "use_fused_mla_q_uproj use_fused_mla_kv_rope_quant",
        _OUR_KERNELS,
    ),
    Flag("memory_efficient_layer_norm", _OUR_KERNELS, part="norm"),
    _valued("--rmsnorm-impl", _OUR_KERNELS, "te"),
    *_each("--use-flash-attn --fused-residual-rmsnorm", _OUR_KERNELS, stays=True),
    _valued("--flash-attention-version", _OUR_KERNELS, stays=True),
    _valued(
        "--attention-backend",
        _OUR_KERNELS,
        when=lambda run: getattr(run.attention_backend, "name", None) not in ("auto", "local"),
        stays=True,
    ),
    Flag("--no-persist-layer-norm", _OUR_KERNELS, stays=True),
    Flag(
        "--no-masked-softmax-fusion",
        _OUR_KERNELS,
        {"masked_softmax_fusion": True},
        when=lambda run: run.are_flags,  # a config's default is the other
        stays=True,
    ),
    *_each(
        "--moe-single-grouped-weight --moe-single-grouped-bias", f"{_OUR_LAYOUT}. {_STORED_ALIKE}", stays=True
    ),
    Flag("--moe-use-grouped-tensor", _OUR_LAYOUT, stays=True),
    _valued("--moe-mlp-glu-interleave-size", _OUR_LAYOUT),
    _valued("--moe-shared-expert-glu-interleave-size", _OUR_LAYOUT),
    Flag(
        "--te-rng-tracker",
        "Megatron's own tracker has the same seeds",
        when=lambda run: run.cuda_graph_impl == "none",
    ),
    _valued("--save-tokens-per-expert-interval", "Our experts do not record their counts"),
    Flag("--cuda-graph-pair-hybrid-layers", "Each layer has its own graphs"),
    _valued("--fp8-interval", _UNREAD, 1, part="quantized linear"),
    Flag("tp_only_amax_red", _UNREAD, part="quantized linear"),
    _valued(
        "--fp8-margin",
        "Only the delayed recipe has a margin",
        0,
        when=lambda run: run.fp4 or (run.fp8 and run.fp8_recipe != "delayed"),
    ),
)

_ENGINES_ADAM = "transformer_engine.pytorch.optimizers:FusedAdam"
_OTHER_LAYERS = "It needs layers that we lack"
_ENGINES_RECIPES = "It describes a recipe of Transformer Engine's"
_NO_MAXIMUM = "Our attention does not report its largest logit"
_PLAIN_HEAD = "The output layer is not quantised"
_SPLIT_PACKS = "With packed sequences, which Megatron splits only where Transformer Engine is installed"
_SHARDED_WEIGHTS = "Our linear layers do not gather a weight's shards"

REFUSED = (
    *(
        _valued(
            f"--fp8-recipe {recipe}",
            "Our FP8 recipes are delayed, tensorwise, rowwise and blockwise",
            "blockwise",
            when=lambda run, recipe=recipe: run.fp8 and run.fp8_recipe == recipe,
            remedy="--fp8-recipe blockwise",
        )
        for recipe in ("mxfp8", "custom")
    ),
    *(
        _valued(
            f"--fp4-recipe {recipe}",
            "Our FP4 recipe is MXFP4",
            "mxfp4",
            when=lambda run, recipe=recipe: run.fp4 not in (None, "mxfp4") and run.fp4_recipe == recipe,
            remedy="--fp4-recipe mxfp4",
        )
        for recipe in ("nvfp4", "custom")
    ),
    *(
        _valued(name, _ENGINES_RECIPES, when=_is_quantized, part="quantized linear")
        for name in ("--fp8-quantizer-factory", "--fp4-quantizer-factory", "fp8_recipe_attrs")
    ),
    Flag(
        "--mxfp4-backward-precision",
        "It needs `--fp4-format`",
        {"mxfp4_backward_precision": None},
        when=lambda run: run.are_flags and not run.fp4,
    ),
    Flag(
        "--mxfp4-gradient-stochastic-rounding",
        "It needs `--fp4-format`, and a backward in MXFP4",
        when=lambda run: run.are_flags and (not run.fp4 or run.mxfp4_backward_precision == "fp8"),
    ),
    Flag(
        "--te-precision-config-file",
        _ENGINES_RECIPES,
        {"te_precision_config_file": None, "quant_recipe": None},
        part="layer",
    ),
    Flag("use_kitchen", _OTHER_LAYERS, part="layer"),
    _valued("--kitchen-config-file", _OTHER_LAYERS),
    _valued("--kitchen-recipe-number", _OTHER_LAYERS),
    Flag("--use-kitchen-attention", _OTHER_LAYERS),
    Flag("--fp8-output-proj", _PLAIN_HEAD, part="quantized linear"),
    Flag("--cross-entropy-mxfp8-grad", _PLAIN_HEAD),
    Flag("fp8_multi_head_attention", "Our FP8 attention takes and gives 16 bits", part="attention"),
    _valued("--moe-dispatch-fwd-dtype", "Tokens are sent unquantised", "bf16"),
    _valued("--moe-combine-bwd-dtype", "Tokens are sent unquantised", "bf16"),
    *_each(
        "--moe-single-grouped-weight --moe-single-grouped-bias",
        "With delayed scaling or MXFP4, each expert has its own parameters",
        when=_loops_over_experts,
    ),
    _valued("--moe-expert-rank-capacity-factor", "No token is dropped for a rank's budget"),
    Flag(
        "--use-te-activation-func",
        "With GELU it means the tanh approximation",
        when=_has_gelu,
    ),
    *_each("--qk-clip --log-max-attention-logit", _NO_MAXIMUM, part="attention"),
    Flag("--batch-invariant-mode", "Our kernels are chosen by the batch's shape", part="attention"),
    _valued("--experimental-attention-variant", _OTHER_LAYERS, when=_builds_variant_as_gpt, part="layer"),
    Flag(
        "--hybrid-layer-pattern",
        "We lack " + ", ".join(f"{name} ({symbol})" for symbol, name in LACKING_LAYERS.items()),
        {"hybrid_layer_pattern": None, "hybrid_override_pattern": None},
        when=_has_lacking_layers,
        remedy="--hybrid-layer-pattern with * in their place",
    ),
    *_each("--enable-mhc-connections --moe-shortcut-connection", _OTHER_LAYERS, part="layer"),
    Flag(
        "--wide-residual",
        _OTHER_LAYERS,
        {"wide_residual_num_streams": None, "wide_residual": None},
        part="layer",
    ),
    Flag(
        "--heterogeneous-layers-config-path",
        _OTHER_LAYERS,
        {"heterogeneous_layers_config_path": None, "heterogeneous_block_specs": False},
        part="layer",
    ),
    _valued(
        "--transformer-impl inference_optimized",
        _OTHER_LAYERS,
        "transformer_engine",
        when=lambda run: run.transformer_impl == "inference_optimized",
        remedy="--transformer-impl transformer_engine",
    ),
    _valued(
        "--transformer-impl local",
        "With FP8 or FP4, Megatron's own linear layers would stay unquantised",
        "transformer_engine",
        when=lambda run: _is_stock(run) and _is_quantized(run),
        remedy="--transformer-impl transformer_engine",
    ),
    Flag(
        "--keep-mtp-in-bf16",
        "With `--spec turbofan.megatron layer_spec`, those layers are built like the model's last",
        when=lambda run: _is_quantized(run) and run.spec == ["turbofan.megatron", "layer_spec"],
    ),
    *(
        Flag(
            f"--{kind.replace('_', '-')}tensor-parallel-num-weight-shards",
            _SHARDED_WEIGHTS,
            {f"{kind}tensor_parallel_num_weight_shards": None},
            when=is_more,
        )
        for kind, is_more in {
            "": lambda run: run.tensor_parallel_num_weight_shards > run.tensor_model_parallel_size,
            "expert_": lambda run: (
                run.expert_tensor_parallel_num_weight_shards
                > (run.expert_tensor_parallel_size or run.tensor_model_parallel_size)
            ),
        }.items()
    ),
    _valued(
        "--context-parallel-size",
        _SPLIT_PACKS,
        1,
        when=_splits_packs_without_engine,
        remedy="--context-parallel-size 1",
    ),
    Flag("--dynamic-context-parallel", _SPLIT_PACKS, when=lambda _: not look_up(PACKED_INDICES.targets[0])),
    *(
        _valued(
            f"{flag} fp8",
            "Our moments have at least 16 bits",
            "bf16",
            when=lambda run, flag=flag: getattr(run, _name_in_config(flag)) in ("fp8", torch.uint8),
            remedy=f"{flag} bf16",
        )
        for flag in ("--exp-avg-dtype", "--exp-avg-sq-dtype")
    ),
    Flag(
        "--use-precision-aware-optimizer",
        "With `--use-megatron-fsdp` it needs Transformer Engine's Adam",
        when=lambda run: run.use_megatron_fsdp and not (run.optimizer_cpu_offload or look_up(_ENGINES_ADAM)),
    ),
    Flag(
        "--optimizer",
        "With experts, any but adam, sgd and lion would take their stack for one matrix",
        {"moe_grouped_gemm": False},
        when=lambda run: run.optimizer not in (None, "adam", "sgd", "lion") and _stacks_experts(run),
        remedy="--no-moe-grouped-gemm",
    ),
    Flag(
        "--use-megatron-fsdp",
        "With experts, whose stack it cannot shard",
        {"moe_grouped_gemm": False},
        when=lambda run: run.use_megatron_fsdp and _stacks_experts(run),
        remedy="--no-moe-grouped-gemm",
    ),
)


def supported_by(part: Part) -> dict[str, object]:
    """For `require_settings`."""
    return {name: off for row in (*REFUSED, *IDLE) if row.part == part for name, off in row.off.items()}
