"""Our patches of Megatron, its private names, and where its releases differ.

Importing this imports megatron-core. The ranges were checked in the last release of each of 0.16 to 0.21.
"""

import importlib
from contextlib import ExitStack
from pathlib import Path

from . import Mention, Name, Patch, Row, Table, look_up
from .torch import JIT_SCRIPT


def _import_core() -> str:
    """Returns its version."""
    try:
        with ExitStack() as undo:
            JIT_SCRIPT.replace(lambda function: function, undo)
            return str(importlib.import_module("megatron.core").__version__)
    except ModuleNotFoundError as error:
        # Any other missing module is one of Megatron's own dependencies, which its error names.
        if error.name not in ("megatron", "megatron.core"):
            raise
        raise ModuleNotFoundError(
            'turbofan.megatron needs megatron-core. Install it with: pip install "turbofan[megatron]"',
            name=error.name,
        ) from error


MEGATRON = Table("megatron-core", _import_core())

_PARALLEL = "megatron.core.tensor_parallel"
_TRANSFORMER = "megatron.core.transformer"
_CHECKPOINTS = "megatron.core.dist_checkpointing"
_EMBEDDINGS = "megatron.core.models.common.embeddings"
_GPT_SPECS = "megatron.core.models.gpt.gpt_layer_specs"
_MLA = f"{_TRANSFORMER}.multi_latent_attention"
_LAYER = f"{_TRANSFORMER}.transformer_layer:TransformerLayer"
_BLOCK = f"{_TRANSFORMER}.transformer_block:TransformerBlock"
_MTP_BLOCK = f"{_TRANSFORMER}.multi_token_prediction:MultiTokenPredictionBlock"
_OPTIMIZERS = "megatron.core.optimizer.distrib_optimizer"
_OPTIMIZER = f"{_OPTIMIZERS}:DistributedOptimizer"


def _is_no_class(target: str) -> bool:
    return not isinstance(look_up(target, object), type)


def _has_torchs_adam() -> bool:
    return not look_up(f"{_OPTIMIZERS}:HAVE_APEX_OR_TE")


def _has_makefile() -> bool:
    return Path(look_up("megatron.core.datasets:__file__")).with_name("Makefile").exists()


# ---- Faults without Transformer Engine and Apex

MLA_QUANTIZED_TENSOR = Patch(
    MEGATRON,
    f"{_MLA}:QuantizedTensor",
    since=(0, 20),
    when=lambda: _is_no_class(f"{_MLA}:QuantizedTensor"),
    symptom="MLA's forward passes None to isinstance.",
)
MLA_HAS_ENGINE = Patch(
    MEGATRON,
    f"{_MLA}:HAVE_TE",
    before=(0, 17),
    when=lambda: _is_no_class(f"{_MLA}:TELinear"),
    symptom="MLA takes a mock of Transformer Engine for the real one, and passes that to isinstance.",
)
MTP_INFERENCE_LINEAR = Patch(
    MEGATRON,
    f"{_TRANSFORMER}.multi_token_prediction:is_inference_column_parallel_linear",
    since=(0, 20),
    when=lambda: _is_no_class(f"{_PARALLEL}.inference_layers:InferenceColumnParallelLinear"),
    symptom="The multi-token layer passes a mock of a class to isinstance.",
)
ROUTER_GEMM = Patch(
    MEGATRON,
    f"{_TRANSFORMER}.moe.moe_utils:te_general_gemm",
    adds=True,
    before=(0, 17),
    when=lambda: not look_up(f"{_TRANSFORMER}.moe.moe_utils:te_general_gemm"),
    symptom="The router uses a name that is not defined.",
)
BERT_ENGINE_VERSION = Patch(
    MEGATRON,
    "megatron.core.models.bert.bert_model:is_te_min_version",
    before=(0, 17),
    when=lambda: look_up("megatron.core.utils:get_te_version()") is None,
    symptom="With any attention but Megatron's own, BERT compares a version of None with a number.",
)
RECOMPUTED_FP8_STATE = Patch(
    MEGATRON,
    f"{_PARALLEL}:CheckpointWithoutOutput.__init__",
    before=(0, 21),
    when=lambda: not look_up(f"{_PARALLEL}.random:HAVE_TE"),
    symptom="Recomputing a norm or an activation asks Transformer Engine for its FP8 state.",
)
UNSTEPPED_OPTIMIZER = Patch(
    MEGATRON,
    f"{_OPTIMIZER}.state_dict",
    when=_has_torchs_adam,
    symptom="Resuming fails, since it asks a new Adam for its step.",
)
SHARED_STEP = Patch(
    MEGATRON,
    f"{_OPTIMIZER}.load_state_dict",
    when=_has_torchs_adam,
    symptom="After resuming, Adam counts each step once for every parameter.",
    if_gone="Resuming raises.",
)
LOST_STEP = Patch(
    MEGATRON,
    f"{_OPTIMIZER}._set_main_param_and_optimizer_states",
    before=(0, 21),
    when=_has_torchs_adam,
    symptom="Resuming sets Adam's step to 0, which restarts its bias correction.",
    if_gone="Resuming raises.",
)

# ---- Other faults

GROUP_WARNING = Patch(
    MEGATRON,
    f"{_PARALLEL}.layers:get_tensor_model_parallel_group_if_none",
    symptom="RowParallelLinear passes itself no group and then warns of that, which breaks a compiled graph.",
)
EXCHANGES = Patch(
    MEGATRON,
    *(
        f"{_PARALLEL}.mappings:{exchange}_along_{side}_dim"
        for exchange in ("_split", "_gather", "_reduce_scatter")
        for side in ("first", "last")
    ),
    symptom="Compiled by torch 2.11, the gathers and scatters between ranks give gradients of zero.",
    if_gone="Compiling our attention raises under tensor, context or expert parallelism.",
)
LONE_RANKS_SUM = Patch(
    MEGATRON,
    f"{_PARALLEL}.layers:reduce_from_tensor_model_parallel_region",
    f"{_PARALLEL}.layers:reduce_scatter_to_sequence_parallel_region",
    symptom="An expert that is not split over ranks fails when it adds its second bias.",
)
EXPERTS_BIAS = Patch(
    MEGATRON,
    f"{_PARALLEL}:RowParallelLinear.__init__",
    symptom="Under sequence parallelism, the gradient of an expert's second bias is summed once too often.",
    if_gone="gpt_spec raises for such a model.",
)
RECOMPUTED_BIAS = Patch(
    MEGATRON,
    f"{_PARALLEL}.random:CheckpointFunction.forward",
    symptom="Recomputing an MLP that has biases makes the backward recurse until memory runs out.",
)
METADATA_READER = Name(
    MEGATRON,
    f"{_CHECKPOINTS}.strategies.torch:_get_filesystem_reader",
    before=(0, 20),
    symptom="The next row cannot read a checkpoint's metadata.",
)
STORED_STRIDES = Patch(
    MEGATRON,
    f"{_CHECKPOINTS}.strategies.torch:TorchDistLoadShardedStrategy.load_tensors_metadata",
    needs=METADATA_READER,
    before=(0, 20),
    symptom="Under torch 2.16, reading a distributed checkpoint's keys fails.",
)
BUILT_HELPERS = Patch(
    MEGATRON,
    "megatron.core.datasets.utils:compile_helpers",
    when=lambda: look_up("megatron.core.datasets.helpers_cpp") and not _has_makefile(),
    symptom="The launcher runs make for a helper that the wheel has built, and has no Makefile for.",
)
AVERAGED_GRADIENT = Mention(
    MEGATRON,
    "megatron.core.distributed.finalize_model_grads:average_gradients_across_tp_domain",
    symptom="Under tensor parallelism alone, the gradient of MLA's q norm is summed once too often.",
    if_gone="Building such a layer raises.",
)

# ---- Transformer Engine's checkpoints

CHECKPOINT_TOOLS = Name(
    MEGATRON,
    f"{_CHECKPOINTS}.serialization:load_sharded_metadata",
    *(f"{_CHECKPOINTS}.dict_utils:nested_values", f"{_CHECKPOINTS}.dict_utils:dict_list_map_outplace"),
    symptom="The next row cannot compare a model's keys with a checkpoint's.",
)
LOAD_CHECKPOINT = Patch(
    MEGATRON,
    f"{_CHECKPOINTS}:load",
    needs=CHECKPOINT_TOOLS,
    everywhere=True,
    symptom="Transformer Engine's weights are not found, and its optimizer's state loads in the wrong order.",
    if_gone="Loading the distributed optimizer's state raises.",
)
UNCHECKED_RESUME = Patch(
    MEGATRON,
    f"{_OPTIMIZER}.load_state_dict",
    when=lambda: LOAD_CHECKPOINT.missing,
    symptom="Without the previous row, an optimizer's state loads in an order that nothing has checked.",
)
OPTIMIZERS_SHARDS = Patch(
    MEGATRON,
    f"{_OPTIMIZER}.sharded_state_dict",
    symptom="A checkpoint does not say in which order its optimizer's state has the parameters.",
)
_CHAIN = "megatron.core.optimizer:ChainedOptimizer"
LOAD_OPTIMIZER = Patch(
    MEGATRON,
    *(f"{_CHAIN}.load_state_dict", f"{_CHAIN}.load_parameter_state"),
    symptom="Outside a distributed checkpoint, an optimizer takes state that was saved in another order.",
)
END_OF_LOADING = Patch(
    MEGATRON,
    f"{_CHAIN}.step",
    symptom="A run that began with weights of other names cannot go back to its own optimizer's state.",
)
SPARE_STATES = Patch(
    MEGATRON,
    f"{_CHECKPOINTS}.validation:_determine_missing_and_unexpected_keys",
    symptom="A strict load refuses the extra states of Transformer Engine's norms and attention.",
)
LOAD_LAYER = Patch(
    MEGATRON,
    f"{_LAYER}._load_from_state_dict",
    symptom="load_state_dict reports Transformer Engine's norms and experts as missing keys.",
)
LOAD_MAMBA_LAYER = Patch(
    MEGATRON,
    "megatron.core.ssm.mamba_layer:MambaLayer._load_from_state_dict",
    since=(0, 21),
    symptom="load_state_dict reports the norm of a Mamba layer under its other name as a missing key.",
)

# ---- What our modules need beyond their slots

PRODUCT = Name(
    MEGATRON,
    *(f"{_PARALLEL}:ColumnParallelLinear._forward_impl", f"{_PARALLEL}:RowParallelLinear._forward_impl"),
    symptom="Our FP8 and MXFP4 layers multiply in the weights' dtype.",
    if_gone="Building one raises.",
)
LAYER_HALVES = Name(
    MEGATRON,
    *(f"{_LAYER}._forward_attention", f"{_LAYER}._forward_mlp"),
    symptom="The layer's own forward passes over code that has been put in place of half a layer.",
    if_gone="Layers run Megatron's forward, in which the residual adds are not fused.",
)
RECOMPUTED_ATTENTION = Name(
    MEGATRON,
    f"{_TRANSFORMER}.attention:Attention._checkpointed_attention_forward",
    symptom="The fused self attention ignores the selective recompute of its core.",
    if_gone="Such a layer runs Megatron's attention forward.",
)
FSDP_MARK = Mention(
    MEGATRON,
    f"{_PARALLEL}.layers:__fsdp_param__",
    symptom="Fusions read a weight or a main_grad that Megatron's FSDP has not gathered.",
    if_gone="Every parameter counts as sharded: neither the residual add nor main_grad's is fused.",
)
_MARK_IS_HIDDEN = bool(FSDP_MARK.missing)


def may_be_sharded(parameter: object) -> bool:
    return _MARK_IS_HIDDEN or hasattr(parameter, "__fsdp_param__")


ENGINE_SWITCHES = Patch(
    MEGATRON,
    *(f"{_BLOCK}.__init__", f"{_MTP_BLOCK}.__init__", f"{_LAYER}.__init__"),
    symptom="With fp8 or fp4 set, Megatron takes our linear layers for Transformer Engine's, or fails.",
)
FORWARD_PASSES = Patch(
    MEGATRON,
    *("megatron.core.models.gpt:GPTModel.forward", f"{_BLOCK}.forward", f"{_MTP_BLOCK}.forward"),
    symptom="The kernels read even a plain causal mask, which is slower.",
)
MAMBA_PASSES = Patch(
    MEGATRON,
    "megatron.core.ssm.mamba_block:MambaStack.forward",
    before=(0, 18),
    symptom="In a hybrid model the kernels read even a plain causal mask.",
)
HYBRID_PASSES = Patch(
    MEGATRON,
    "megatron.core.models.hybrid.hybrid_block:HybridStack.forward",
    "megatron.core.models.hybrid.hybrid_model:HybridModel.forward",
    since=(0, 18),
    symptom=MAMBA_PASSES.symptom,
)

# ---- Specs

MTP_SPEC_FOR_PROVIDER = Patch(
    MEGATRON,
    f"{_GPT_SPECS}:get_gpt_mtp_block_spec_for_backend",
    everywhere=True,
    symptom="Multi-token prediction refuses the spec of a FusedResidualLayer.",
)
MTP_SPEC = Patch(
    MEGATRON,
    f"{_GPT_SPECS}:get_gpt_mtp_block_spec",
    needs=MTP_SPEC_FOR_PROVIDER,
    everywhere=True,
    symptom="Multi-token prediction takes stock norms, which refuse sequence parallelism and other settings.",
)
LAUNCHERS_MTP_SPEC = Patch(
    MEGATRON,
    "megatron.training.models.gpt:mtp_block_spec",
    needs=MTP_SPEC,
    since=(0, 19),
    symptom="The launcher builds multi-token prediction from a stock layer, whatever --spec says.",
    if_gone="layer_spec raises for a run with multi-token prediction.",
)
SPEC_IS_NOT_CALLED = Row(
    MEGATRON,
    "megatron.core.models.gpt:GPTModel",
    before=(0, 19),
    symptom="The launcher does not call what --spec names, but hands it to the model as it is.",
)
MLA_NEEDS_Q_RANK = Row(
    MEGATRON,
    f"{_MLA}:MLASelfAttention",
    since=(0, 19),
    symptom="With qk_layernorm and no q_lora_rank, MLA asks for Transformer Engine's fused norm.",
)

# ---- install()

ENGINES_PROVIDER = Patch(
    MEGATRON,
    "megatron.core.extensions.transformer_engine_spec_provider:TESpecProvider",
    everywhere=True,
    since=(0, 21),
    symptom="Specs are built from Transformer Engine.",
    if_gone="install() raises.",
)
LAYER_BEING_BUILT = Patch(
    MEGATRON,
    *(f"{_LAYER}.__init__", "megatron.core.ssm.mamba_layer:MambaLayer.__init__"),
    since=(0, 21),
    symptom="A linear layer cannot tell whether first_last_layers_bf16 means it.",
    if_gone="install() raises.",
)
ENGINES_SUBMODULES = Patch(
    MEGATRON,
    f"{_GPT_SPECS}:get_gpt_layer_with_transformer_engine_submodules",
    everywhere=True,
    since=(0, 21),
    symptom="The attention and the layer of experts are Megatron's, with less fused.",
)
ENGINES_LAYER = Patch(
    MEGATRON,
    f"{_GPT_SPECS}:get_gpt_layer_with_transformer_engine_spec",
    everywhere=True,
    since=(0, 21),
    symptom="The layer is Megatron's, whose residual adds are not fused.",
)
ENGINES_NORMS = Patch(
    MEGATRON,
    *(f"{_TRANSFORMER}.transformer_block:LayerNormImpl", f"{_TRANSFORMER}.attention:TENorm"),
    since=(0, 21),
    symptom="A final norm, or a q or k norm, that the spec does not name is another library's.",
)
ENGINE_IS_REQUIRED = Patch(
    MEGATRON,
    "megatron.core.models.backends:require",
    everywhere=True,
    since=(0, 21),
    symptom="The specs of BERT and T5 refuse our provider.",
)
CONFIG_CHECKS = Patch(
    MEGATRON,
    f"{_TRANSFORMER}:TransformerConfig.__post_init__",
    since=(0, 21),
    symptom="A config with moe_permute_fusion, or with FP8 and recomputed norms or activations, is refused.",
)

# ---- allow_cpu

CURRENT_DEVICE = Patch(MEGATRON, "torch.cuda:current_device", symptom="Megatron allocates on a GPU.")
CURRENT_STREAM = Patch(MEGATRON, "torch.cuda:current_stream", symptom="Megatron asks for a GPU's stream.")
SYNCHRONIZE = Patch(MEGATRON, "torch.cuda:synchronize", symptom="Saving a checkpoint waits for a GPU.")
IS_CAPTURING = Patch(
    MEGATRON,
    "torch.cuda:is_current_stream_capturing",
    symptom="A pipeline asks whether it is being captured.",
)
FORK_GENERATOR = Patch(
    MEGATRON,
    f"{_PARALLEL}.random:CudaRNGStatesTracker.fork",
    symptom="Dropout asks for a GPU's generator.",
)
GENERATOR_STATE = Patch(
    MEGATRON,
    *(f"{_PARALLEL}.random:_get_cuda_rng_state", f"{_PARALLEL}.random:_set_cuda_rng_state"),
    symptom="Recompute saves and restores a GPU's generator.",
)
ENGINES_ROUTER_GEMM = Patch(
    MEGATRON,
    *ROUTER_GEMM.targets,
    symptom="Where Transformer Engine is installed, the router calls it on CPU tensors.",
)
ENGINES_RECOMPUTE = Patch(
    MEGATRON,
    *RECOMPUTED_FP8_STATE.targets,
    symptom="Where Transformer Engine is installed, recomputing a norm on the CPU calls it.",
)
OPTIMIZERS_DEVICE = Patch(
    MEGATRON,
    f"{_OPTIMIZER}.__init__",
    "megatron.core.optimizer:Float16OptimizerWithFloat16Params.__init__",
    *("megatron.core.optimizer:FP32Optimizer.__init__", "megatron.core.optimizer:ChainedOptimizer.step"),
    symptom="The optimizers name the device cuda outright.",
)
ANGLES_OF_RANK = Patch(
    MEGATRON,
    f"{_EMBEDDINGS}.rotary_pos_embedding:get_pos_emb_on_this_cp_rank",
    symptom="Cutting rotary angles for context parallelism pins memory.",
)
YARNS_ANGLES_OF_RANK = Patch(
    MEGATRON,
    f"{_EMBEDDINGS}.yarn_rotary_pos_embedding:get_pos_emb_on_this_cp_rank",
    before=(0, 21),
    symptom=ANGLES_OF_RANK.symptom,
)
_ROTARY = f"{_EMBEDDINGS}.rotary_pos_embedding:RotaryEmbedding"
ANGLES = Name(
    MEGATRON,
    f"{_ROTARY}._get_emb_and_scale",
    since=(0, 21),
    symptom="The next row cannot compute the angles.",
)
CACHED_ANGLES = Patch(
    MEGATRON,
    f"{_ROTARY}._get_cached_emb",
    needs=ANGLES,
    since=(0, 21),
    symptom="The cache of rotary angles asks for the index of a CUDA device.",
)
