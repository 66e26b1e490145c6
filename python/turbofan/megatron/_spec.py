"""Builds a GPT decoder spec from a provider, which Megatron's own GPT builders do not accept."""

from collections.abc import Iterator
from dataclasses import is_dataclass, replace
from functools import cache, partial, wraps
from typing import Any

from megatron.core.models.backends import BackendSpecProvider
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_decoder_layer_specs,
    get_mlp_module_spec_for_backend,
)
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import (
    TransformerLayerSubmodules,
    get_transformer_layer_offset,
)

from .._compat import Function
from .._compat import megatron as rows
from ._extra_state import SavesEnginesState
from ._flags import supported_by
from ._latent import JoinedAttention, JoinedLatentAttention, LatentAttention
from ._layer import FusedResidualLayer, runs_whole
from ._linear import TurboColumnParallelLinear
from ._mlp import FusedSharedExperts
from ._moe import HAS_OWN_LAYER, FusedMoELayer
from ._norm import TurboNorm
from ._provider import TurboFloat8LocalSpecProvider, TurboLocalSpecProvider, TurboMXFP4LocalSpecProvider
from ._self_attention import FusedSelfAttention
from ._settings import refuse, require_quantizing_provider, require_settings, setting_of, stays_in_bf16

_SUPPORTED_SETTINGS = supported_by("layer")


# In a HybridModel these only choose the kind of its gated delta nets, which stay Megatron's.
_DELTA_NETS = ("gdn", "gdn2", "gated_delta_net")
_FUSED_ATTENTION = {
    SelfAttention: FusedSelfAttention,
    JoinedAttention: JoinedLatentAttention,
    MLASelfAttention: LatentAttention,
}


def check_layer_settings(who: str, config: TransformerConfig) -> None:
    variant = setting_of(config, "experimental_attention_variant")
    is_honoured = config.is_hybrid_model and variant in _DELTA_NETS
    honoured = {"experimental_attention_variant": variant} if is_honoured else {}
    require_settings(who, config, _SUPPORTED_SETTINGS | honoured)
    if config.transformer_impl == "inference_optimized":
        refuse(who, "transformer_impl", config.transformer_impl, "set transformer_impl='local'")
    if config.num_moe_experts and config.add_bias_linear and config.sequence_parallel:
        rows.EXPERTS_BIAS.require()


def gpt_spec(
    config: TransformerConfig, provider: BackendSpecProvider | None = None, vp_stage: int | None = None
) -> TransformerBlockSubmodules:
    """The `transformer_layer_spec` for `GPTModel`: this pipeline stage's layers and the final norm.

    It has the structure and the checkpoint keys of Megatron's local spec for `config` (dense or MoE, GQA or
    MLA, q and k norms), with the modules of `provider`, by default `TurboLocalSpecProvider()`, or
    `TurboFloat8LocalSpecProvider()` if `config.fp8` is set.
    `vp_stage` is the virtual pipeline stage, where there are any.
    """
    provider = checked_provider("gpt_spec", config, provider)
    # Megatron decides which layers this stage holds, and which of them have experts.
    stock = get_gpt_decoder_block_spec(
        config,
        use_transformer_engine=False,
        qk_l2_norm=getattr(config, "qk_l2_norm", False),
        vp_stage=vp_stage,
    )
    numbered = enumerate(stock.layer_specs, start=get_transformer_layer_offset(config, vp_stage))
    layers = [_layer_of(layer, config, _provider_of(index, config, provider)) for index, layer in numbered]
    final_norm = provider.layer_norm(rms_norm=config.normalization == "RMSNorm")
    return TransformerBlockSubmodules(layer_specs=layers, layer_norm=final_norm)


def checked_provider(
    who: str, config: TransformerConfig, provider: BackendSpecProvider | None
) -> BackendSpecProvider:
    """`provider` or the default one, if a spec with the local names can honour it and `config`."""
    check_layer_settings(who, config)
    if provider is None:
        provider = _default_provider(config)
    if provider.column_parallel_linear() in (ColumnParallelLinear, TurboColumnParallelLinear):
        require_quantizing_provider(f"{who} with {type(provider).__name__}", config)
    if provider.fuse_layernorm_and_linear():
        remedy = "pass one whose norms are separate from its linear layers, such as TurboLocalSpecProvider()"
        refuse(who, "provider", type(provider).__name__, remedy)
    return provider


def _default_provider(config: TransformerConfig) -> TurboLocalSpecProvider:
    return TurboFloat8LocalSpecProvider() if setting_of(config, "fp8") else TurboLocalSpecProvider()


def provider_of_run(config: TransformerConfig, who: str = "layer_spec") -> TurboLocalSpecProvider:
    """Megatron's own FP4 is NVFP4, so MXFP4 is used only where the run names it, as Primus's flags do."""
    fp4 = setting_of(config, "fp4")
    if fp4 and "mxfp4" not in (fp4, config.fp4_recipe):
        remedy = "Turbofan's FP4 is MXFP4, so set fp4_recipe='mxfp4' or pass TurboMXFP4LocalSpecProvider()"
        refuse(who, "fp4", fp4, remedy)
    return TurboMXFP4LocalSpecProvider() if fp4 else _default_provider(config)


def layer_spec(config: Any, vp_stage: int | None = None) -> TransformerBlockSubmodules:
    """For Megatron's `--spec turbofan.megatron layer_spec`: `gpt_spec` of the run's settings.

    `config` is the launcher's `GPTModelConfig`, or a `TransformerConfig`.
    """
    if hasattr(config, "transformer"):
        config = config.transformer
        if config.mtp_num_layers:
            _give_the_launcher_our_last_layer()
    return gpt_spec(config, provider_of_run(config), vp_stage)


class _LayerOfRun(FusedResidualLayer):
    """A layer that chooses its modules when it is built, which is the first time that it sees the config."""

    def __init__(
        self, config: TransformerConfig, layer_number: int = 1, vp_stage: int | None = None, **options: Any
    ) -> None:
        submodules = (
            gpt_spec(config, provider_of_run(config), vp_stage).layer_specs[layer_number - 1].submodules
        )
        super().__init__(config, submodules, layer_number, vp_stage=vp_stage, **options)


if rows.SPEC_IS_NOT_CALLED.applies:
    layer_spec = ModuleSpec(module=_LayerOfRun)


def _provider_of(index: int, config: TransformerConfig, provider: BackendSpecProvider) -> BackendSpecProvider:
    """`index` counts the layers of all pipeline stages, from 0."""
    if not (config.first_last_layers_bf16 and isinstance(provider, TurboLocalSpecProvider)):
        return provider
    return provider._for_layer(low_precision=not stays_in_bf16(config, index))


def _layer_of(stock: ModuleSpec, config: TransformerConfig, provider: BackendSpecProvider) -> ModuleSpec:
    """A layer of the local spec, with `provider`'s modules."""
    slots = stock.submodules
    # The MLP's slot holds a partial, or in older releases of Megatron a ModuleSpec.
    has_experts = (slots.mlp.func if isinstance(slots.mlp, partial) else slots.mlp.module) is MoELayer
    norm = provider.layer_norm(rms_norm=config.normalization == "RMSNorm")
    slots = replace(
        slots,
        input_layernorm=norm,
        self_attention=_attention_spec(slots.self_attention, config, provider),
        pre_mlp_layernorm=norm,
        mlp=get_mlp_module_spec_for_backend(
            backend=provider,
            num_experts=1 if has_experts else None,  # the layer takes their number from its config
            moe_grouped_gemm=has_experts and config.moe_grouped_gemm,
        ),
    )
    module = FusedResidualLayer if runs_whole(config) else stock.module
    return replace(stock, module=module, submodules=with_fused_modules(slots))


def layer_class(stock: type, config: TransformerConfig) -> type:
    """In place of the class of a hybrid stack's layer, or of any plain one."""
    if not stock.__module__.startswith("megatron.") or not runs_whole(config):
        return stock
    # The last differs only in how Megatron would graph it.
    is_known = stock.__name__ in ("TransformerLayer", "MLPLayer", "MoETransformerLayer")
    return FusedResidualLayer if is_known else stock


def with_fused_modules(slots: TransformerLayerSubmodules) -> TransformerLayerSubmodules:
    """Names our classes where a provider has no slot for them."""
    attention, mlp = slots.self_attention, slots.mlp
    if isinstance(attention, ModuleSpec):
        attention = replace(attention, module=_FUSED_ATTENTION.get(attention.module, attention.module))
    if isinstance(mlp, partial) and mlp.func is MoELayer:
        parts = mlp.keywords["submodules"]
        shared = partial(FusedSharedExperts, **parts.shared_experts.keywords)
        keywords = mlp.keywords | {"submodules": replace(parts, shared_experts=shared)}
        mlp = partial(FusedMoELayer if HAS_OWN_LAYER else MoELayer, **keywords)
    return replace(slots, self_attention=attention, mlp=mlp)


def _attention_spec(
    stock: ModuleSpec, config: TransformerConfig, provider: BackendSpecProvider
) -> ModuleSpec:
    if stock.module is MLASelfAttention:
        # The down projections stay stock: Megatron checks their class by identity.
        linears = ["linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj"]
        norms = ["q_layernorm", "kv_layernorm"]
        lacks_q_rank = config.multi_latent_attention and config.q_lora_rank is None
        if config.qk_layernorm and lacks_q_rank and rows.MLA_NEEDS_Q_RANK.applies:
            remedy = (
                "Megatron builds that only with Transformer Engine, so set q_lora_rank or qk_layernorm=False"
            )
            refuse("gpt_spec or hybrid_spec with qk_layernorm=True", "q_lora_rank", None, remedy)
    else:
        linears = ["linear_qkv"]
        norms = ["q_layernorm", "k_layernorm"]

    slots = dict.fromkeys(linears, provider.column_parallel_linear())
    # qk_l2_norm wins over qk_layernorm, and keeps Megatron's module, which has no parameters.
    if config.qk_layernorm and not getattr(config, "qk_l2_norm", False):
        norm = provider.layer_norm(rms_norm=config.normalization == "RMSNorm", for_qk=True)
        slots |= dict.fromkeys(norms, norm)
    slots |= {"core_attention": provider.core_attention(), "linear_proj": provider.row_parallel_linear()}
    return replace(stock, submodules=replace(stock.submodules, **slots))


def parts_of(spec: object) -> Iterator[object]:
    """All that a spec names, at any depth."""
    if isinstance(spec, partial):
        parts = [spec.func, *spec.keywords.values()]
    elif isinstance(spec, list):
        parts = spec
    elif is_dataclass(spec) and not isinstance(spec, type | TransformerConfig):
        parts = list(vars(spec).values())
    else:
        yield spec
        return
    for part in parts:
        yield from parts_of(part)


def classes_in(spec: object) -> Iterator[type]:
    return (part for part in parts_of(spec) if isinstance(part, type))


# ---- Multi-token prediction behind Turbofan's layers


def _with_our_provider(build: Function) -> Function:
    """Megatron builds it around a layer's spec, but takes its three norms from a provider of its own."""

    @wraps(build)
    def wrapper(
        config: TransformerConfig, spec: Any, use_transformer_engine: bool, *args: Any, **kwargs: Any
    ) -> Any:
        classes = set(classes_in(spec))
        if any(issubclass(kind, SavesEnginesState) for kind in classes):  # which install()'s provider made
            return build(config, spec, True, *args, **kwargs)
        if classes.isdisjoint({TurboNorm, FusedResidualLayer}):
            return build(config, spec, use_transformer_engine, *args, **kwargs)
        provider = TurboLocalSpecProvider()
        return gpt_layer_specs.get_gpt_mtp_block_spec_for_backend(config, spec, provider, *args, **kwargs)

    return wrapper


def _taking_our_layer(build: Function) -> Function:
    """Megatron takes a layer's spec only if that names its own class, but any block's last layer."""

    @wraps(build)
    def wrapper(config: TransformerConfig, spec: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(spec, ModuleSpec) and spec.module is FusedResidualLayer:
            spec = TransformerBlockSubmodules(layer_specs=[spec])
        return build(config, spec, *args, **kwargs)

    return wrapper


def serve_multi_token_prediction() -> None:
    rows.MTP_SPEC.wrap(_with_our_provider)
    rows.MTP_SPEC_FOR_PROVIDER.wrap(_taking_our_layer)


def _with_our_last_layer(build: Function) -> Function:
    """The launcher takes a stock layer in 0.19, and later in a stage of its own."""

    @wraps(build)
    def wrapper(run: Any, spec: Any, *args: Any, **kwargs: Any) -> Any:
        config = run.transformer
        is_ours = run.transformer_layer_spec is layer_spec and getattr(run, "mtp_layer_spec", None) is None
        if not (is_ours and config.mtp_num_layers):
            return build(run, spec, *args, **kwargs)
        stock = get_gpt_decoder_layer_specs(config, False, qk_l2_norm=config.qk_l2_norm)[-1]
        last = _layer_of(stock, config, _provider_of(config.num_layers - 1, config, provider_of_run(config)))
        return gpt_layer_specs.get_gpt_mtp_block_spec(config, last, False, *args, **kwargs)

    return wrapper


@cache
def _give_the_launcher_our_last_layer() -> None:
    rows.LAUNCHERS_MTP_SPEC.require()
    rows.LAUNCHERS_MTP_SPEC.wrap(_with_our_last_layer)
