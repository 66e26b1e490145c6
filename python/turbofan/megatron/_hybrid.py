"""The spec of a HybridModel, whose layers are halves of `gpt_spec`'s, and the check of its pattern.

Older releases of Megatron lack most of what is named here, so functions import it.
"""

import functools
import inspect
from dataclasses import replace
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import BackendSpecProvider
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import ModuleSpec, TransformerConfig, build_module
from megatron.core.transformer import multi_token_prediction as mtp
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from .._compat import Function
from .._compat import megatron_hybrid as rows
from .._compat.megatron import MEGATRON
from ._flags import LACKING_LAYERS
from ._provider import TurboLocalSpecProvider
from ._settings import refuse, setting_of, stays_in_bf16
from ._spec import _layer_of, checked_provider, classes_in, layer_class

_NAMES = LACKING_LAYERS | {"M": "Mamba", "G": "gated delta net", "*": "attention", "+": "MLA"}
_NAMES |= {"-": "MLP", "E": "MoE"}
_SLOTS = {"M": "mamba_layer", "G": "gdn_layer", "K": "kda_layer", "D": "dsa_layer", "*": "attention_layer"}
_SLOTS |= {"+": "mla_layer", "-": "mlp_layer", "E": "moe_layer"} | dict.fromkeys("CHW", "csa_layer")

# The settings that decide which modules a spec names: in every layer, and in attention.
_OF_LAYERS = ("fp8", "fp4", "first_last_layers_bf16")
_OF_ATTENTION = ("qk_layernorm", "qk_l2_norm")
_MADE_FOR = "turbofan_settings"


def hybrid_spec(config: TransformerConfig, provider: BackendSpecProvider | None = None) -> ModuleSpec:
    """The `hybrid_stack_spec` for `HybridModel`, for any pattern and any pipeline stage.

    Attention (`*`), MLA (`+`), MLP (`-`) and MoE (`E`) layers are `gpt_spec`'s, as are `provider` and the
    parameters' names. Mamba (`M`) and gated delta net (`G`) layers are Megatron's, around the provider's
    linear layers and norms. A distributed checkpoint has the keys of Megatron's `hybrid_stack_spec`.
    """
    if not rows.HYBRID_PATTERN.applies:
        raise RuntimeError(
            f"turbofan.megatron.hybrid_spec needs the HybridModel of megatron-core 0.21 or later, not "
            f"{MEGATRON.version}. Upgrade it, or build a GPTModel with gpt_spec(config)."
        )
    rows.HYBRID_PATTERN.require()
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules

    provider = checked_provider("hybrid_spec", config, provider)
    if config.first_last_layers_bf16 and isinstance(provider, TurboLocalSpecProvider):
        inner, outer = (
            _layers(config, provider._for_layer(low_precision)) for low_precision in (True, False)
        )
        layers = {
            slot: replace(
                layer, module=_LayerByPosition, params={"kind": layer.module, "in_bf16": outer[slot]}
            )
            for slot, layer in inner.items()
        }
    else:
        layers = _layers(config, provider)
    is_rms = config.normalization == "RMSNorm"
    depth = mtp.get_mtp_layer_spec_for_backend(None, TurboLocalSpecProvider(), is_rms)
    depths = mtp.MultiTokenPredictionBlockSubmodules(layer_specs=[depth])
    submodules = HybridStackSubmodules(
        **layers,
        mtp_block_spec=ModuleSpec(mtp.MultiTokenPredictionBlock, submodules=depths),
        final_norm=provider.layer_norm(rms_norm=is_rms),
    )
    settings = {name: setting_of(config, name) for name in _OF_LAYERS + _OF_ATTENTION}
    return ModuleSpec(HybridStack, submodules=submodules, metainfo={_MADE_FOR: settings})


class _LayerByPosition:
    """A stack has one spec for each kind of layer, wherever `first_last_layers_bf16` finds that."""

    def __new__(cls, *, kind: type, in_bf16: ModuleSpec, submodules: object, **call: Any) -> Any:
        is_outer = not call["is_mtp_layer"] and stays_in_bf16(call["config"], call["layer_number"] - 1)
        return build_module(in_bf16 if is_outer else ModuleSpec(kind, submodules=submodules), **call)


def _layers(config: TransformerConfig, provider: BackendSpecProvider) -> dict[str, ModuleSpec]:
    from megatron.core.transformer.transformer_layer import MoETransformerLayer

    def whole(**kind: Any) -> TransformerLayerSubmodules:
        stock = get_gpt_layer_local_spec(normalization=config.normalization, **kind)
        return _layer_of(stock, config, provider).submodules

    def half(slots: object, names: tuple[str, ...], stock: type, keys: dict[str, str]) -> ModuleSpec:
        kept = {name: getattr(slots, name) for name in names}
        submodules = TransformerLayerSubmodules(**kept, sharded_state_dict_keys_map=keys)
        return ModuleSpec(layer_class(stock, config), submodules=submodules)

    dense, latent = whole(qk_l2_norm=config.qk_l2_norm), whole(multi_latent_attention=True, num_experts=1)
    first, second = (
        ("input_layernorm", "self_attention", "self_attn_bda"),
        ("pre_mlp_layernorm", "mlp", "mlp_bda"),
    )
    latent_keys = {
        f"self_attention.{name}_layernorm.": f"self_attention.linear_{name}_up_proj.layer_norm_"
        for name in ("q", "kv")
    }
    mla = half(latent, first, TransformerLayer, latent_keys)
    return _mixers(config, provider) | {
        "attention_layer": half(dense, first, TransformerLayer, dense.sharded_state_dict_keys_map),
        "mla_layer": mla,
        "mla_fused_down_proj_layer": mla,
        "mlp_layer": half(dense, second, TransformerLayer, dense.sharded_state_dict_keys_map),
        "moe_layer": half(latent, second, MoETransformerLayer, {}),
    }


def _mixers(config: TransformerConfig, provider: BackendSpecProvider) -> dict[str, ModuleSpec]:
    from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNet2, GatedDeltaNetSubmodules
    from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
    from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules

    norm = provider.layer_norm(rms_norm=config.normalization == "RMSNorm")
    linears = {"in_proj": provider.column_parallel_linear(), "out_proj": provider.row_parallel_linear()}

    def delta_net(kind: type) -> ModuleSpec:
        slots = TransformerLayerSubmodules(
            input_layernorm=norm,
            self_attention=ModuleSpec(kind, submodules=GatedDeltaNetSubmodules(out_norm=norm, **linears)),
            self_attn_bda=get_bias_dropout_add,
            sharded_state_dict_keys_map={"input_layernorm.": "self_attention.in_proj.layer_norm_"},
        )
        return ModuleSpec(TransformerLayer, submodules=slots)

    mamba = MambaLayerSubmodules(
        norm=norm,
        mixer=ModuleSpec(MambaMixer, submodules=MambaMixerSubmodules(**linears)),
        mamba_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map={"norm.": "mixer.in_proj.layer_norm_"},
    )
    return {
        "mamba_layer": ModuleSpec(MambaLayer, submodules=mamba),
        "gdn_layer": delta_net(GatedDeltaNet),
        "gdn2_layer": delta_net(GatedDeltaNet2),
    }


# ---- Before a model makes any weights


def _layers_of_model(arguments: dict[str, Any]) -> list[tuple[str, TransformerConfig]]:
    """The symbol and the config of each of Megatron's kinds of layer, on all stages."""
    from megatron.core.models.hybrid.layers.utils import get_custom_layer_type, get_layer_symbol_from_config

    pattern = arguments.get("hybrid_layer_pattern") or arguments.get("hybrid_override_pattern") or ""
    return [(symbol, arguments["config"]) for symbol in dict.fromkeys(pattern) if symbol in _SLOTS] + [
        (get_layer_symbol_from_config(entry), entry)
        for entry in arguments.get("hybrid_layer_config_list") or ()
        if isinstance(entry, TransformerConfig) and get_custom_layer_type(entry) is None
    ]


def _check_layers(spec: ModuleSpec, layers: list[tuple[str, TransformerConfig]]) -> None:
    slots = {symbol: _SLOTS[symbol] for symbol, _ in layers}
    if lacking := [symbol for symbol, slot in slots.items() if getattr(spec.submodules, slot) is None]:
        kinds = ", ".join(f"{symbol!r} ({_NAMES[symbol]})" for symbol in lacking)
        empty = ", ".join(dict.fromkeys(slots[symbol] for symbol in lacking))
        raise NotImplementedError(
            f"Turbofan does not support {kinds} with this HybridModel's spec; leave such layers out of the "
            f"pattern, or give the spec a {empty} of your own, without Transformer Engine's classes"
        )
    made_for = spec.metainfo.get(_MADE_FOR)
    for symbol, config in layers if made_for else ():
        for name in _OF_LAYERS + (_OF_ATTENTION if symbol in "*+" else ()):
            if (value := setting_of(config, name)) != made_for[name]:
                who = f"A hybrid_spec for {name}={made_for[name]!r}"
                refuse(who, name, value, "give all layers one value, or call install() and pass no spec")


def _checking_the_layers(init: Function) -> Function:
    signature = inspect.signature(init)

    @functools.wraps(init)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        arguments = signature.bind(*args, **kwargs).arguments
        spec = arguments.get("hybrid_stack_spec")
        if any(kind.__module__.startswith("turbofan.") for kind in classes_in(spec)):
            _check_layers(spec, _layers_of_model(arguments))
        init(*args, **kwargs)

    return wrapper


def check_hybrid_models() -> None:
    rows.HYBRID_PATTERN.wrap(_checking_the_layers)
